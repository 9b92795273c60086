"""Converts between flat arrays under D4RL's keys and a `Log`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from leeway.data.labeling import label_transitions
from leeway.data.log import Log, iterate_blocks
from leeway.data.signals import find_misplaced_names
from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.archives import Archive
from leeway.readers.array_faults import exclude_faults
from leeway.readers.precision import CastSummary, check_precision, summarize_casts

# Relative and absolute, for two copies of one observation. About 100 and 1 float32 epsilons.
_SAME_ROW_RTOL, _SAME_ROW_ATOL = 1e-5, 1e-7


def to_arrays(log: Log) -> dict[str, Any]:
    """Return the log under D4RL's keys, with `previous_actions` and the task as JSON."""
    return {
        "observations": log.readings,
        "actions": log.actions,
        "previous_actions": log.applied,
        log.task.reward_column or "rewards": log.rewards,
        "next_observations": log.next_readings,
        "terminals": log.failures,
        "timeouts": log.ends & ~log.failures,
        "task": np.bytes_(log.task.model_dump_json(exclude_defaults=True).encode()),
    }


def resolve_task(arrays: Mapping[str, Any], given: Task | None) -> Task:
    """Return `given`, or else the task stored in `arrays`. The two must agree on column order."""
    if "task" not in arrays:
        if given is None:
            raise InputError("it names no task. Give --task a built-in name or a TOML file.")
        return given
    try:
        stored = Task.model_validate_json(np.asarray(arrays["task"]).item())
    except ValueError:
        if given is None:
            raise InputError("its 'task' cannot be read. Give one with --task.") from None
        return given
    if given is not None:
        for names, stored_names in (
            (given.signals, stored.signals),
            (given.actions, stored.actions),
        ):
            if misplaced := find_misplaced_names(list(names), list(stored_names)):
                raise InputError(
                    f"it does not fit the task, which puts {misplaced[0]} in another column. Use "
                    f"the log's order: {', '.join(stored_names)}."
                )
    return given or stored


def from_arrays(arrays: Mapping[str, Any], task: Task, may_have_faults: bool = False) -> Log:
    """Check the arrays against the task, and keep the rows that make a transition.

    Args:
        arrays: Under D4RL's keys.
        task: The task to check them against.
        may_have_faults: True for a user's arrays, and false for a simulation's output. Fault
            codes are then left out, and a signal that float32 cannot resolve is refused.
    """
    casts: dict[str, CastSummary] = {}
    log, is_marked_end = _build_unlabeled_log(arrays, task, casts)
    recorded_rewards, is_usable = None, np.ones(len(log), bool)
    if column := task.reward_column:
        key = "rewards" if column == "reward" and column not in arrays else column
        recorded_rewards = _read_matrix(arrays, key, [key], len(log))[:, 0]
    if task.uses_applied_actions and "previous_actions" not in arrays:
        is_usable = ~np.roll(log.ends, 1)  # An episode's first applied action is unknown.
    if not may_have_faults:
        return label_transitions(log, recorded_rewards, is_usable)
    log, is_fault_free = exclude_faults(log, is_marked_end, "next_observations" in arrays)
    log = label_transitions(log, recorded_rewards, is_usable & is_fault_free)
    check_precision(log, casts)
    return log


def _build_unlabeled_log(
    arrays: Mapping[str, Any], task: Task, casts: dict[str, CastSummary]
) -> tuple[Log, np.ndarray]:
    """Return every row, before the task's formulas are applied, and fill in `casts` by name.

    The second result, [rows], marks the episode ends that are not inferred from a mismatch.
    """
    readings = _read_matrix(arrays, "observations", list(task.signals), casts=casts)
    row_count = len(readings)
    actions = _read_matrix(arrays, "actions", list(task.actions), row_count, casts)
    terminals = _read_flags(arrays, "terminals", row_count)
    ends = terminals | (np.arange(row_count) == row_count - 1)
    if "timeouts" in arrays:
        ends |= _read_flags(arrays, "timeouts", row_count)
    elif "next_observations" not in arrays:
        _check_unrecognized_end_keys(arrays)
        if task.time_limit:
            ends |= _mark_timeouts(ends, task.time_limit)
    is_marked_end = ends.copy()
    if "next_observations" in arrays:
        next_readings = _read_matrix(arrays, "next_observations", list(task.signals), row_count)
        # An episode is truncated wherever `next_observations` differs from the following row.
        for block in iterate_blocks(following_rows := readings[1:]):
            is_close = np.isclose(
                next_readings[block], following_rows[block], _SAME_ROW_RTOL, _SAME_ROW_ATOL
            )
            ends[block] |= ~is_close.all(axis=1)
        has_next = ~_mark_reset_successors(readings, next_readings, terminals)
    else:
        has_next, next_readings = ~ends, np.roll(readings, -1, axis=0)
    next_readings[~has_next] = readings[~has_next]
    if "previous_actions" in arrays:
        applied = _read_matrix(arrays, "previous_actions", list(task.actions), row_count)
    else:
        applied = np.where(np.roll(ends, 1)[:, None], actions, np.roll(actions, 1, axis=0))
    log = Log(
        task,
        readings,
        actions,
        applied,
        np.zeros(row_count),
        next_readings,
        has_next,
        terminals,
        ends,
    )
    return log, is_marked_end


def _mark_reset_successors(
    readings: np.ndarray, next_readings: np.ndarray, terminals: np.ndarray
) -> np.ndarray:
    """Mark the terminal rows whose successor is a reset state, as in D4RL's `qlearning_dataset`.

    Such a step is larger than any other, and ends nearer to the next episode than to its own.
    """
    rows, is_reset = np.flatnonzero(terminals), np.zeros_like(terminals)
    steps = (
        np.abs(next_readings[x] - readings[x])[~terminals[x]] for x in iterate_blocks(readings)
    )
    max_step = np.array([step.max(axis=0, initial=0) for step in steps]).max(axis=0)
    if max_step.any():
        current_distance, following_distance = (
            np.abs(next_readings[rows] - readings[reference_rows])[:, max_step > 0]
            / max_step[max_step > 0]
            for reference_rows in (rows, (rows + 1) % len(readings))
        )
        is_reset[rows] = (current_distance > 1).any(axis=1) & (
            following_distance.sum(axis=1) < current_distance.sum(axis=1)
        )
    return is_reset


def _check_unrecognized_end_keys(arrays: Mapping[str, Any]) -> None:
    """Refuse episode ends under another key, because transitions would cross them unnoticed."""
    for key in arrays:
        if re.search("done|episode|next|time_?out|trunc", key, re.IGNORECASE):
            raise InputError(
                f"'{key}' seems to mark where episodes end, but only 'timeouts' and "
                "'next_observations' are read. Give one of those."
            )


def _read_matrix(
    arrays: Mapping[str, Any],
    key: str,
    columns: list[str],
    row_count: int | None = None,
    casts: dict[str, CastSummary] | None = None,
) -> np.ndarray:
    """Return `arrays[key]` as finite float32 of shape [rows, columns], safe to overwrite.

    Args:
        arrays: The source's arrays.
        key: The array to read.
        columns: The names of the expected columns.
        row_count: The expected number of rows, or None for any.
        casts: If given, it receives each column's summary from before the cast to float32.
    """
    if key not in arrays:
        raise InputError(f"it has no array '{key}', only: {', '.join(arrays) or 'none'}. Add it.")
    try:
        array = np.asarray(arrays[key])
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"'{key}' is a pickle of Python objects, which is never loaded. Save it as one "
                "numeric array, with a row of equal length for each step."
            ) from None
        array = np.empty((0, 0), object)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"'{key}' is ragged or not numeric. Give one row of equal length for each step."
        )
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or len(array) == 0:
        raise InputError(f"'{key}' has shape {array.shape}. Give one row of numbers for each step.")
    if row_count is not None and len(array) != row_count:
        raise InputError(
            f"'{key}' has {len(array)} rows, and 'observations' has {row_count}. Give arrays of "
            "equal length."
        )
    if array.shape[1] != len(columns):
        raise InputError(
            f"it does not fit the task: '{key}' has {array.shape[1]} columns, not "
            f"{len(columns)}. Check the task."
        )
    if casts is not None:
        casts |= zip(columns, summarize_casts(array), strict=True)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=not isinstance(arrays, Archive))
    _require_finite(array, f"'{key}'", columns)
    return array


def _require_finite(array: np.ndarray, subject: str, columns: list[str]) -> None:
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        raise InputError(
            f"{subject} is not finite in row {row} ({columns[column]} = {array[row, column]}). "
            "Correct the row, or end the episode before it."
        )


def _read_flags(arrays: Mapping[str, Any], key: str, row_count: int) -> np.ndarray:
    flags = _read_matrix(arrays, key, [key], row_count)[:, 0]
    if not np.isin(flags, (0, 1)).all():
        raise InputError(f"'{key}' must hold only 0 and 1, or true and false.")
    return flags == 1


def _mark_timeouts(ends: np.ndarray, time_limit: int) -> np.ndarray:
    """Mark the rows that reach `time_limit`, for the oldest D4RL files, which lack `timeouts`."""
    timeouts = np.zeros_like(ends)
    stops = np.flatnonzero(ends) + 1
    for start, stop in zip((0, *stops), stops, strict=False):
        timeouts[start + time_limit - 1 : stop : time_limit] = True
    return timeouts
