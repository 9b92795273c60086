"""Labels a source's rows with the task's rewards and failures, and drops the unusable ones."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from leeway.data.log import Log, iterate_blocks
from leeway.data.signals import Action, Signal
from leeway.errors import InputError

# The tolerances are chosen empirically.
_NEXT_FORMULA_TOLERANCE = 0.1  # Fraction of a signal's change in one step.
_RELATIVE_ROUNDING_TOLERANCE = 1e-6  # Fraction of a signal's magnitude.
_RANGE_TOLERANCE = 1e-3  # Fraction of a stated range. Allows for rounding in a file.
_SAMPLE_ROWS = 100_000  # Rows on which the log is checked against the task.
_CLIP_HINT = " If a table holds the demand before clipping, add clip = true to the action."


class NoTransitionError(InputError):
    """A source is well formed, but none of its rows is a usable transition."""

    labels: Mapping[str, frozenset[str]] = {}  # As `Log.labels`.


def label_transitions(
    log: Log,
    recorded_rewards: np.ndarray | None,
    is_usable: np.ndarray,
    *,
    failures_only: np.ndarray | None = None,
    row_numbers: np.ndarray | None = None,
    duplicates: np.ndarray | None = None,
) -> Log:
    """Return the usable transitions, with the task's rewards, failures and episode ends.

    Args:
        log: Every row of the source. Its `readings` are overwritten.
        recorded_rewards: [rows] The source's rewards, or None to use the task's formula.
        is_usable: [rows] The reader found no reason to drop the row.
        failures_only: [rows] The row is kept only if it ends in a failure.
        row_numbers: [rows] The row numbers for error messages. The default is the index.
        duplicates: [rows] The row is also in another source. It is checked with the rest, and
            then dropped.

    Raises:
        NoTransitionError: No row remains.
        InputError: The log does not fit the task.
    """
    task = log.task
    if not is_usable.any():
        raise _make_no_transition_error(log)
    rewards, has_failed, failures = _evaluate_formulas(log, recorded_rewards)
    # A trial may fail and stay failed. Unlike a log of another task, it does not start failed.
    is_start = is_usable & ~np.roll(is_usable & ~log.ends, 1) if len(log) > 1 else is_usable
    failed_fraction = has_failed[is_usable].mean()
    if failed_fraction > 0.5 and has_failed[is_start].mean() > 0.5:
        raise InputError(
            f"it does not fit the task: the failure rule ({task.failure}) holds on "
            f"{failed_fraction:.0%} of its rows. Check the task and the order of the columns."
        )
    failures = log.failures | (log.has_next & failures)
    ends = log.ends | failures
    starts_failed = has_failed & np.roll(ends, 1)
    defect_counts = +Counter(failed=int((is_usable & starts_failed).sum()))
    # A truncated row with no successor is no transition, and a failed plant is not under control.
    is_usable = is_usable & (log.has_next | failures) & ~starts_failed
    if failures_only is not None:
        is_usable &= failures | ~failures_only
    if not is_usable.any():
        raise _make_no_transition_error(log)
    if (is_non_finite := is_usable & ~np.isfinite(rewards)).any():
        row = is_non_finite.argmax() if row_numbers is None else row_numbers[is_non_finite.argmax()]
        raise InputError(
            f"the reward formula ({task.reward}) is not finite in row {row}. Correct the formula "
            "or the row."
        )
    log = replace(log, rewards=rewards, failures=failures, ends=ends, defect_counts=defect_counts)
    log = log.filter_rows(is_usable, overwrite=True)
    sample = slice(None, None, math.ceil(len(log) / _SAMPLE_ROWS))
    _check_ranges(log, sample)
    _check_next_formulas(log, np.arange(len(log))[sample][log.has_next[sample]])
    if duplicates is None or not (duplicates := duplicates[is_usable]).any():
        return log
    if duplicates.all():
        raise _make_no_transition_error(log)
    return log.filter_rows(~duplicates, overwrite=True)


def _evaluate_formulas(log: Log, recorded_rewards: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Return [rows] each: the reward, and the failure rule before the step and after it."""
    task, rewards = log.task, np.zeros(len(log), np.float32)
    has_failed, failures = np.zeros((2, len(log)), bool)
    for rows in iterate_blocks(log.readings):
        windows = log.get_windows(np.r_[rows], history=2)  # No formula looks further back.
        step = windows, log.actions[rows], log.next_readings[rows]
        has_failed[rows], failures[rows] = task.has_failed(windows), task.detect_failures(*step)
        with np.errstate(over="ignore"):
            rewards[rows] = (
                task.compute_rewards(*step) if recorded_rewards is None else recorded_rewards[rows]
            )
    return rewards, has_failed, failures


def mark_out_of_range(values: np.ndarray, spec: Signal | Action) -> np.ndarray:
    """Mark the values outside the stated range by more than a file's rounding error."""
    low, high = _get_stated_range(spec)
    tolerance = _RANGE_TOLERANCE * (high - low) if np.isfinite(high - low) else 0
    return (values < low - tolerance) | (values > high + tolerance)


def _get_stated_range(spec: Signal | Action) -> tuple[float, float]:
    return -np.inf if spec.min is None else spec.min, np.inf if spec.max is None else spec.max


def _make_no_transition_error(log: Log) -> InputError:
    for (name, _, value), row_count in log.faults.most_common(1):
        if 2 * row_count >= len(log):
            return NoTransitionError(
                f"it holds no transition: {name} is a fault{f' ({value:g})' if value else ''} on "
                f"{row_count} rows. Check its sensor and its column, or remove it from the task."
            )
    return NoTransitionError(
        "it holds no transition. Give episodes of several complete, valid rows, in time order."
    )


def _check_ranges(log: Log, rows: slice) -> None:
    columns = np.column_stack([log.readings[rows], log.actions[rows]]).T
    for values, (name, spec) in zip(
        columns, (log.task.signals | log.task.actions).items(), strict=True
    ):
        low, high = _get_stated_range(spec)
        if mark_out_of_range(values, spec).mean() > 0.5:
            raise InputError(
                f"it does not fit the task: {name} is mostly outside {low:g} to {high:g}. Check "
                f"the task's units and columns.{_CLIP_HINT if name in log.task.actions else ''}"
            )


def _check_next_formulas(log: Log, rows: np.ndarray) -> None:
    """Check each `next` formula against the log, because training takes it as exact."""
    task = log.task
    if not any(spec.next for spec in task.observations.values()):
        return
    readings = log.readings[rows]
    next_observations = log.next_readings[rows, : len(task.observations)]
    predicted = task.apply_next_formulas(readings, log.actions[rows], next_observations)
    for i, name in enumerate(task.observations):
        error, change, magnitude = (
            np.linalg.norm(next_observations[:, i] - other)
            for other in (predicted[:, i], readings[:, i], 0)
        )
        if not error <= _NEXT_FORMULA_TOLERANCE * change + _RELATIVE_ROUNDING_TOLERANCE * magnitude:
            raise InputError(
                f"it does not fit the task: {name} does not follow its next formula. Correct the "
                "formula, or remove it so that it is learned."
            )
