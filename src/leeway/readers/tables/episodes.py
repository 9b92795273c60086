"""Segments a table's rows into episodes. A missing value or a gap ends an episode."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from leeway.data.labeling import NoTransitionError, label_transitions
from leeway.data.log import Log
from leeway.data.task import Task
from leeway.readers.fault_evidence import SignalRows
from leeway.readers.faults import count_faults, find_faults
from leeway.readers.left_out_failures import LEFT_OUT_FAILURES, count_left_out_failures
from leeway.readers.precision import check_precision
from leeway.readers.saturation import clip_demands
from leeway.readers.tables.columns import TableColumns
from leeway.readers.tables.spacing import analyze_spacing
from leeway.readers.tables.timestamps import MAX_EPOCH_SECONDS, MIN_EPOCH_SECONDS


class RowHashes(NamedTuple):
    """A table's time range and row hashes, which identify its rows in another table."""

    start_time: float
    end_time: float
    hashes: np.ndarray


def build_log(table: TableColumns, task: Task, earlier_tables: list[RowHashes] | None) -> Log:
    """Return a table's transitions, under a task that has the table's period.

    Args:
        table: Its values are overwritten.
        task: Gives the rewards and the failures.
        earlier_tables: Transitions that these tables hold are dropped, and this table is appended.
            None skips that check.
    """
    try:
        return _build_log(table, task, earlier_tables)
    except NoTransitionError as error:
        error.labels = table.labels
        raise


def _build_log(table: TableColumns, task: Task, earlier_tables: list[RowHashes] | None) -> Log:
    row_count, counts = len(table.rows), Counter[str]()
    if table.times is None:
        is_linked, is_near_duplicate = _mark_same_episode(table), np.zeros(row_count, bool)
    else:
        table = _sort_rows(table)
        counts["missing"] = row_count - len(table.rows)
        table, counts["repeated"] = _drop_duplicate_rows(table)
        assert table.times is not None
        is_same_episode = _mark_same_episode(table)
        spacing = analyze_spacing(
            table.times, is_same_episode, _evaluate_rule(table, task, is_same_episode), table.rows
        )
        if spacing.is_event.any():
            table, counts["events"] = (
                table.take(np.flatnonzero(~spacing.is_event)),
                int(spacing.is_event.sum()),
            )
        task = task.with_period(spacing.period)
        is_linked, is_near_duplicate = spacing.is_linked, spacing.is_near_duplicate
        counts["gaps"] = spacing.gap_count

    values, signal_count, action_count = table.values, len(task.signals), len(task.actions)
    has_episode = True if table.episodes is None else table.episodes.is_not_null().to_numpy()
    is_complete = np.isfinite(values).all(axis=1) & has_episode
    counts.update(
        missing=int((~is_complete).sum()), crowded=int((is_complete & is_near_duplicate).sum())
    )
    is_linked &= ~is_near_duplicate[:-1] & ~is_near_duplicate[1:]
    is_previously_read = _mark_previously_read_rows(table, earlier_tables)
    if any(spec.shift for spec in (task.signals | task.actions).values()):
        _shift_columns(table, task, is_linked)
        is_complete = np.isfinite(values).all(axis=1) & has_episode
    is_valid = _mark_valid_rows(table, task, is_linked)
    counts["invalid"] = int((is_complete & ~is_near_duplicate & ~is_valid).sum())
    readings, actions = (
        values[:, :signal_count],
        values[:, signal_count : signal_count + action_count],
    )
    faults = find_faults(SignalRows(task, readings, actions, is_linked, is_valid), table.word_cells)
    for fault in faults:
        values[fault.rows, fault.column], is_complete[fault.rows] = np.nan, False
    clipped = clip_demands(task, readings, actions, is_linked)
    # A last row needs only its readings, since its action starts no transition.
    has_next = is_linked & is_complete[:-1] & np.isfinite(readings[1:]).all(axis=1)
    has_previous = np.append(False, is_linked & np.isfinite(actions[:-1]).all(axis=1))[:-1]
    applied = np.where(has_previous[:, None], np.roll(actions[:-1], 1, axis=0), actions[:-1])
    ends = ~has_next | np.append(~has_next[1:], True)
    recorded_rewards = (
        values[:-1, table.names.index(task.reward_column)] if task.reward_column else None
    )
    is_usable = has_next & is_valid[:-1] & (has_previous | (not task.uses_applied_actions))
    if task.validity_formula and task.validity_formula.names & task.failure_names:
        is_usable &= is_valid[1:]  # A reading that `valid` rejects must not count as a failure.
    counts["repeated"] += int(is_previously_read.sum())
    timestamps = _compute_timestamps(table.times) if table.is_date_certain else None
    counts[LEFT_OUT_FAILURES] = count_left_out_failures(task, values, is_usable, is_valid)
    placeholder = np.zeros_like(ends)
    unlabeled_log = Log(
        task,
        readings=readings[:-1],
        actions=actions[:-1],
        applied=applied,
        rewards=placeholder,
        next_readings=readings[1:],
        has_next=has_next,
        failures=placeholder,
        ends=ends,
        timestamps=None if timestamps is None else timestamps[:-1],
        faults=count_faults(faults, is_valid),
    )
    log = label_transitions(
        unlabeled_log,
        recorded_rewards,
        is_usable,
        # A failure often causes the switch to manual mode, so it still counts.
        failures_only=~is_valid[1:],
        row_numbers=table.rows,
        duplicates=is_previously_read[:-1] & is_previously_read[1:],
    )
    check_precision(log, table.casts)
    return replace(
        log,
        left_out=row_count - len(log),
        defect_counts=log.defect_counts + counts,
        labels=table.labels,
        storage=table.storage,
        clipped=clipped,
    )


def _compute_timestamps(times: np.ndarray | None) -> np.ndarray | None:
    """Convert seconds since 1970 to int64 nanoseconds, or return None for elapsed times."""
    if times is None or not MIN_EPOCH_SECONDS <= times.min() <= times.max() < MAX_EPOCH_SECONDS:
        return None
    return np.round(times * 1e6).astype(np.int64) * 1000  # float64 resolves microseconds here.


def _sort_rows(table: TableColumns) -> TableColumns:
    """Sort the rows by episode and time, and drop those that have no time."""
    assert table.times is not None
    if table.episodes is None and (np.diff(table.times) >= 0).all():
        return table
    keys = pl.DataFrame({"time": table.times}).with_row_index("index")
    order: list[Any] = ["time"]
    if table.episodes is not None:
        keys, name = keys.with_columns(name=table.episodes), pl.col("name").cast(pl.String)
        order = [pl.col("time").min().over("name"), name.str.len_bytes(), name, "time"]
    keys = keys.filter(pl.col("time").is_finite()).sort(order, maintain_order=True)
    return table.take(keys["index"].to_numpy())


def _drop_duplicate_rows(table: TableColumns) -> tuple[TableColumns, int]:
    """Return the table without the rows that overlapping exports repeat, and their count."""
    assert table.times is not None
    candidates = np.flatnonzero((np.diff(table.times) == 0) & _mark_same_episode(table)) + 1
    is_equal = np.isclose(
        table.values[candidates], table.values[candidates - 1], 0, 0, equal_nan=True
    )
    duplicates = candidates[is_equal.all(axis=1)]
    if len(duplicates):
        table = table.take(np.delete(np.arange(len(table.rows)), duplicates))
    return table, len(duplicates)


def _mark_previously_read_rows(
    table: TableColumns, earlier_tables: list[RowHashes] | None
) -> np.ndarray:
    """Mark the rows that are in `earlier_tables`, and append this table's hashes to that list."""
    if earlier_tables is None or table.times is None or table.times.min() < MIN_EPOCH_SECONDS:
        return np.zeros(len(table.rows), bool)
    rows = pl.DataFrame(table.values, orient="row").with_columns(time=table.times)
    current = RowHashes(table.times.min(), table.times.max(), rows.hash_rows().to_numpy())
    overlapping = [
        x.hashes
        for x in earlier_tables
        if x.start_time <= current.end_time and current.start_time <= x.end_time
    ]
    earlier_tables.append(current)
    return np.isin(current.hashes, np.concatenate([current.hashes[:0], *overlapping]))


def _shift_columns(table: TableColumns, task: Task, is_linked: np.ndarray) -> None:
    """Move each column that has a `shift` within its run of consecutive rows, in place."""
    for i, (name, spec) in enumerate((task.signals | task.actions).items()):
        if not spec.shift:
            continue
        runs = np.append(0, np.cumsum(~is_linked))
        sources = np.arange(len(runs)) - spec.shift
        is_known = (
            (sources >= 0) & (sources < len(runs)) & (runs.take(sources, mode="clip") == runs)
        )
        for column in (table.values[:, i], table.rule_values.get(name), table.word_cells.get(name)):
            if column is not None:
                filler = False if column.dtype == bool else np.nan
                column[:] = np.where(is_known, column.take(sources, mode="clip"), filler)


def _mark_same_episode(table: TableColumns) -> np.ndarray:
    """Return [rows - 1] whether each row has the same episode label as the next."""
    if table.episodes is None:
        return np.ones(len(table.rows) - 1, bool)
    return table.episodes[1:].eq_missing(table.episodes[:-1]).to_numpy()


def _evaluate_rule(table: TableColumns, task: Task, is_linked: np.ndarray) -> np.ndarray:
    """Return [rows] whether the task's `valid` rule holds."""
    if task.validity_formula is None:
        return np.ones(len(table.rows), bool)
    values, is_first = table.rule_values, np.append(True, ~is_linked)
    previous_values = {
        x: np.where(is_first, values[x], np.roll(values[x], 1))
        for x in task.validity_formula.differenced_names
    }
    return np.broadcast_to(
        task.validity_formula.evaluate_condition(values, previous_values), is_first.shape
    )


def _mark_valid_rows(table: TableColumns, task: Task, is_linked: np.ndarray) -> np.ndarray:
    is_valid = _evaluate_rule(table, task, is_linked)
    if not is_valid.any():
        examples = "".join(f" {x} holds {', '.join(sorted(y))}." for x, y in table.labels.items())
        raise NoTransitionError(
            f"no row of it is valid ({task.valid}).{examples} Check that rule's values."
        )
    return is_valid
