"""Converts the result given to `tell`, a number or a log, into a trial's score."""

from collections import Counter
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from leeway.data.constraints import Constraint
from leeway.data.labeling import NoTransitionError
from leeway.data.log import Log
from leeway.data.recording import is_recording
from leeway.data.task import Task
from leeway.diagnostics import Finding, FindingKind, diagnose_signals, require_no_refusal
from leeway.errors import InputError
from leeway.files import StrPath
from leeway.readers.left_out_failures import LEFT_OUT_FAILURES
from leeway.readers.reading import (
    Source,
    Sources,
    group_sources,
    list_sources,
    prefix_errors,
    read_log,
)
from leeway.tuning.ask_tell import TrialResult
from leeway.tuning.content_fingerprint import hash_rows
from leeway.tuning.dial_column import read_dial_column, select_trial_dial
from leeway.tuning.failures import find_failure_onsets
from leeway.tuning.paired_estimate import MIN_PAIR_COUNT, estimate_paired_effect
from leeway.tuning.row_identity import RowKeys, RowSet, TrialRows, find_duplicates
from leeway.tuning.schedule import BlockTiming
from leeway.tuning.source_rows import read_source_rows
from leeway.tuning.store import Search
from leeway.tuning.violations import ViolationRate, measure_violation_rates

_MAX_SCORE = 1e30  # In magnitude. The square of a score must fit in float64 with a margin.
# Findings about a log's value as training data. They do not affect its mean reward.
_TRAINING_FINDINGS = {
    FindingKind.SKEWED_REWARD,
    FindingKind.RARE_MOVES,
    FindingKind.REVERSED_REWARD,
}
_FAILURE_HINT = "It also shows a failure: if the plant failed, use --tell SCORE --failed."
_UNCOUNTED_FINDING = Finding(
    FindingKind.UNCOUNTED_VIOLATIONS,
    None,
    "A typed score does not show violations of the task's constraints. Give --tell the trial's "
    "log, or add --failed to a trial that broke one.",
)


@dataclass(frozen=True)
class TypedResult:
    result: TrialResult
    findings: list[Finding]

    def score_trial(self, search: Search, timing: BlockTiming) -> tuple[TrialResult, list[Finding]]:
        return self.result, self.findings


class _FailedSource(NamedTuple):
    """All rows of a source that shows a failure, and the mask [rows] of where each one begins."""

    keys: RowKeys
    is_onset: np.ndarray


@dataclass(frozen=True)
class LogResult:
    logs: list[Log]  # One for each source that holds a transition.
    dial_columns: list[np.ndarray]  # [rows] for each of `logs`. Empty if they have no such column.
    failed_sources: list[_FailedSource]
    dial: float | None  # As the operator gave it.
    failed: bool  # Known without `failed_sources`.
    constraints: dict[str, Constraint]  # Of the trained task.

    def score_trial(self, search: Search, timing: BlockTiming) -> tuple[TrialResult, list[Finding]]:
        """Check and score the rows that no trial of `search` had."""
        (log, dials), earlier_rows = self._join_logs(), search.trial_rows.values()
        keys = _compute_keys(log)
        is_new = ~find_duplicates(keys, (rows.transitions for rows in earlier_rows))
        earlier_failures = [source for rows in earlier_rows for source in rows.failed_sources]
        new_failures = [
            source
            for source in self.failed_sources
            if (source.is_onset & ~find_duplicates(source.keys, earlier_failures)).any()
        ]
        if not is_new.any():
            raise InputError(
                "Every row of that log was already scored in an earlier trial. Export the rows of "
                f"this trial, or --undo that one. {_FAILURE_HINT if new_failures else ''}".strip()
            )
        new_log = log.filter_rows(is_new)
        # One export may hold several trials, each selected by its own `valid` rule.
        has_failed_step = bool(self.failed_sources and new_log.failures.any())
        failed = self.failed or bool(new_failures) or has_failed_step
        findings = [x for x in diagnose_signals(new_log) if x.kind not in _TRAINING_FINDINGS]
        if not failed:
            require_no_refusal(findings)
        # A refusal must not lose a failure.
        average = np.median if any(finding.refused for finding in findings) else np.mean
        rewards, dial, paired = new_log.rewards.astype(float), self.dial, None
        asked_dial = search.asked.dial if search.asked else None
        if dials is not None:
            dial, dials = select_trial_dial(dials[is_new], dial, asked_dial, failed)
            if dial and not failed:
                exogenous = new_log.readings[:, len(log.task.observations) :]
                paired = estimate_paired_effect(rewards, dials, exogenous, dial, timing)
            rewards = rewards[dials == dial]
        run_dial = asked_dial if dial is None else dial
        task = log.task.model_copy(update={"constraints": self.constraints})
        violations = _count_violations(
            replace(new_log, task=task), dials, run_dial or 0.0, timing if paired else None
        )
        if run_dial and not (paired or failed):
            findings.append(_describe_unpaired_log(dials is not None, timing))
        if duplicate_count := sum(map(len, self.logs)) - len(new_log):
            message = f"{duplicate_count} rows were already scored, and are left out of this trial."
            findings.append(Finding(FindingKind.ALREADY_SCORED, None, message))
        rows = TrialRows(
            scored_count=len(new_log) if paired else len(rewards),
            transitions=RowSet.from_keys(keys, is_new),
            failed_sources=[RowSet.from_keys(source.keys) for source in new_failures],
        )
        return TrialResult(
            float(average(rewards)), dial, failed, rows, paired, violations
        ), findings

    def _join_logs(self) -> tuple[Log, np.ndarray | None]:
        """Return the logs as one, and its dials. A row that several of them hold occurs once."""
        parts, masks, row_sets = [], [], []
        for log in self.logs:
            keys = _compute_keys(log)
            masks.append(is_new := ~find_duplicates(keys, row_sets))
            if is_new.any():
                parts.append(log.filter_rows(is_new))
            if is_new.any() and log is not self.logs[-1]:
                row_sets.append(RowSet.from_keys(keys))
        if not self.dial_columns:
            return read_log(parts), None
        return read_log(parts), np.concatenate(self.dial_columns)[np.concatenate(masks)]


def read_trial_result(
    result: float | Sources,
    task: Task | StrPath | None,
    trained_task: Task,
    dial: float | None,
    failed: bool,
    start: tuple[int, float] | None = None,
) -> TypedResult | LogResult:
    """Validate a typed score, or read a trial's log.

    Args:
        result: A score, or the sources of a log.
        task: The task with which to read the log. The default is `trained_task`.
        trained_task: The task of the controller that ran the trial.
        dial: The dial that the operator names, if any.
        failed: The operator reports a failure.
        start: In a recording, the segment and the seconds since 1970 at which the trial began.
    """
    if isinstance(result, int | float | Real):
        if isinstance(result, bool) or not -_MAX_SCORE < result < _MAX_SCORE:  # ty: ignore[unsupported-operator]
            raise InputError(f"A result must be a finite number within ±1e30, not {result}.")
        findings = [_UNCOUNTED_FINDING] if trained_task.constraints and not failed else []
        return TypedResult(TrialResult(float(result), dial, failed), findings)
    given_task = None if task is None else Task.load(task)
    logs, dial_columns, failed_sources, empty_errors = [], [], [], []
    for source in group_sources(list_sources(result), given_task or trained_task):
        source_task = given_task or (source.task if isinstance(source, Log) else trained_task)
        if (source_task.reward, source_task.failure) != (trained_task.reward, trained_task.failure):
            raise InputError(
                "That task has another reward or failure rule. Use the trained task's."
            )
        if is_recording(source):
            from leeway.readers.recording import open_trial_rows  # Polars is slow to import.

            with prefix_errors(source):
                source, source_task = open_trial_rows(
                    Path(cast(StrPath, source)), source_task, start
                )
        if missing := trained_task.constraint_names - {*source_task.signals, *source_task.actions}:
            raise InputError(
                f"That task lacks {', '.join(sorted(missing))}, which the trained task's "
                "constraints use. Add it to that task."
            )
        try:
            log, dials = _read_log_and_dials(source, source_task, dial)
            logs.append(log)
            dial_columns += [] if dials is None else [dials]
            failed_source = _find_failures(source, log.task, log.timestamps is not None)
        except NoTransitionError as error:  # One of several files may be all manual operation.
            empty_errors.append(error)
            failed_source = _find_failures(source, source_task, has_timestamps=False)
        if failed_source:
            failed_sources.append(failed_source)
        elif isinstance(source, Log):  # The reader may have left out the rows, and counted them.
            failed |= source.defect_counts[LEFT_OUT_FAILURES] > 0
            failed |= source.defect_counts[FindingKind.FAILED_ROW] > 0 and not source.failures.any()
    if not logs:
        raise InputError(f"{empty_errors[0]} {_FAILURE_HINT if failed_sources else ''}".strip())
    if empty_errors:
        logs[0] = replace(
            logs[0], defect_counts=logs[0].defect_counts + Counter(idle=len(empty_errors))
        )
    if 0 < len(dial_columns) < len(logs):
        raise InputError(
            f"Only {len(dial_columns)} of these {len(logs)} logs have a dial column. Add it to all."
        )
    return LogResult(logs, dial_columns, failed_sources, dial, failed, trained_task.constraints)


def _read_log_and_dials(
    source: Source, task: Task, dial: float | None
) -> tuple[Log, np.ndarray | None]:
    """Read `source` and its dial column. Given `dial`, an unreadable column is ignored."""
    log = read_log(source, task)
    try:
        return read_dial_column(source, log)
    except InputError as error:
        if dial is not None:
            return log, None
        raise InputError(f"{error} To score every row as one dial, name it with --dial.") from None


def _count_violations(
    log: Log, dials: np.ndarray | None, dial: float, timing: BlockTiming | None
) -> tuple[ViolationRate, ...]:
    """Return the violation rates at `dial` and, for a paired trial, at dial 0.

    Args:
        log: The trial's rows.
        dials: [rows] The dial in force, or None if it is `dial` throughout.
        dial: The trial's dial.
        timing: None unless the trial is paired. A violation in a washout may be due to the
            previous dial. So washouts never count for dial 0, and count for `dial` only for the
            constraints that dial 0 meets.
    """
    is_at_dial = slice(None) if dials is None else dials == dial
    rates = measure_violation_rates(log.task, log.violations[is_at_dial], dial)
    if timing is None or dials is None:
        return rates
    indices = np.arange(len(dials))

    def measure_settled_rates(value: float) -> tuple[ViolationRate, ...]:
        last_other_indices = np.maximum.accumulate(np.where(dials != value, indices, -np.inf))
        is_settled = indices - last_other_indices > timing.washout_rows
        return measure_violation_rates(log.task, log.violations[is_settled], value)

    baselines = measure_settled_rates(0.0)
    triples = zip(rates, measure_settled_rates(dial), baselines, strict=True)
    return (*(settled if x.rate > x.max_rate else rate for rate, settled, x in triples), *baselines)


def _describe_unpaired_log(has_dials: bool, timing: BlockTiming) -> Finding:
    cause = "The log has no dial column"
    if has_dials:
        cause = (
            f"The log has fewer than {MIN_PAIR_COUNT} pairs of blocks at dial 0 and at its dial "
            f"that outlast the washout of {timing.washout_rows} rows"
        )
    message = (
        f"{cause}, so its score includes the disturbances of its day, and has no standard error. "
        "To separate them, follow the schedule of --ask, and log the dial in a column named dial."
    )
    return Finding(FindingKind.UNPAIRED, None, message)


def _find_failures(source: Source, task: Task, has_timestamps: bool) -> _FailedSource | None:
    try:
        rows = read_source_rows(source, task, has_timestamps)
    except NoTransitionError:
        return None
    if not (is_onset := find_failure_onsets(rows)).any():
        return None
    readings = np.column_stack([rows.columns[name] for name in sorted(task.signals)])
    return _FailedSource(RowKeys(hash_rows(readings), rows.timestamps), is_onset)


def _compute_keys(log: Log) -> RowKeys:
    """Return the keys of the transitions, independent of the order of the task's signals."""
    signals, actions = (np.argsort([*names]) for names in (log.task.signals, log.task.actions))
    columns = log.readings[:, signals], log.actions[:, actions], log.next_readings[:, signals]
    return RowKeys(hash_rows(np.hstack(columns)), log.timestamps)
