"""Every row of a trial's log, including those that make no transition."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.readers import converters, d4rl, minari
from leeway.readers.archives import open_archive
from leeway.readers.reading import Source, get_table, list_tables, prefix_errors, read_log
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS


@dataclass(frozen=True)
class SourceRows:
    """Rows in time order. Every array has shape [rows].

    Attributes:
        task: The task under which they were read.
        columns: Each signal, action and name in the `valid` rule. NaN where a cell is missing.
        follows_previous: The row is one period after the row before it, in the same episode.
        is_terminal: The source itself marks a failure, which the failure rule may not show.
        timestamps: Nanoseconds since 1970, or None if the source has no absolute times.
    """

    task: Task
    columns: dict[str, np.ndarray]
    follows_previous: np.ndarray
    is_terminal: np.ndarray
    timestamps: np.ndarray | None

    def __len__(self) -> int:
        return len(self.follows_previous)

    def shift_to_previous(self, values: np.ndarray) -> np.ndarray:
        """Return `values` [rows] as they were one period earlier, or NaN where that is unknown."""
        return np.where(self.follows_previous, np.roll(values, 1), np.nan)


def read_source_rows(source: Source, task: Task, has_timestamps: bool) -> SourceRows:
    """Read `source` without leaving out any row. A `Log` gives only the rows that it kept.

    Args:
        source: One file, data frame, mapping of arrays or `Log`.
        task: The task with which to read it, with the source's period if that is known.
        has_timestamps: `read_log` found that its times are absolute, and not elapsed.
    """
    if isinstance(source, Log):
        return _expand_transitions(source, task)
    if (table := get_table(source)) is not None:
        with prefix_errors(source):
            return _read_table_rows(table, task, has_timestamps)
    assert isinstance(source, Mapping | str | PathLike)
    # Without the rule, the rows after a failure stay, and `failures` holds only recorded flags.
    task_without_rule = Task.model_validate(task.model_dump() | {"failure": None})
    if not isinstance(source, Mapping) and minari.find_data_directory(Path(source)):
        return _expand_transitions(read_log(source, task_without_rule), task)
    opened = nullcontext(source) if isinstance(source, Mapping) else open_archive(Path(source))
    with (
        opened as arrays,
        prefix_errors(source),
    ):  # `read_log` would leave out rows with a fault code.
        log = d4rl.from_arrays(converters.convert_to_d4rl(arrays), task_without_rule)
    return _expand_transitions(log, task)


def _read_table_rows(table: Any, task: Task, has_timestamps: bool) -> SourceRows:
    from leeway.readers.tables.table_set import read_columns  # Polars is slow to import.

    cells = read_columns(list_tables(table), task)
    row_count = len(cells.rows)
    episodes, times = np.zeros(row_count), np.arange(row_count, dtype=float)
    if cells.episodes is not None:
        episodes = cells.episodes.rle_id().to_numpy()
    period, timestamps = 1.0, None
    if cells.times is not None:
        has_time = np.isfinite(cells.times)
        # A row with no time takes that of the row before it in the file.
        times = cells.times[np.maximum.accumulate(np.where(has_time, np.arange(row_count), 0))]
        if cells.episodes is not None:  # Rows of several episodes may alternate.
            episodes = cells.episodes.cast(str).rank("dense").fill_null(0).to_numpy()
        order = np.lexsort([times, episodes])
        cells, times, episodes = cells.take(order), times[order], episodes[order]
        period = task.period or np.inf
        timestamps = (times * 1e9).astype(np.int64) if has_timestamps else None
    follows_previous = (episodes[1:] == episodes[:-1]) & (
        np.diff(times) <= MAX_GAP_PERIODS * period
    )
    return SourceRows(
        task,
        columns=dict(zip(cells.names, cells.values.T, strict=True)),
        follows_previous=np.append(False, follows_previous),
        is_terminal=np.zeros(row_count, bool),
        timestamps=timestamps,
    )


def _expand_transitions(log: Log, task: Task) -> SourceRows:
    """Return one row for each transition, and one more for each episode's final readings."""
    ends = np.flatnonzero(log.ends)
    final_readings = np.where(log.has_next[ends, None], log.next_readings[ends], np.nan)
    readings = np.insert(log.readings, ends + 1, final_readings, axis=0)
    actions = np.insert(log.actions, ends + 1, np.nan, axis=0)
    is_final = np.insert(np.zeros(len(log), bool), ends + 1, True)
    # A `Log` that was read under the rule also has the rule's failures, fault codes included.
    step = log.get_windows(ends, history=2), log.actions[ends], log.next_readings[ends]
    is_terminal = np.zeros_like(is_final)
    is_terminal[is_final] = log.failures[ends] & ~log.task.detect_failures(*step)
    timestamps = log.timestamps
    if timestamps is not None:
        period_ns = round(1e9 * (log.task.period or 0))
        timestamps = np.insert(timestamps, ends + 1, timestamps[ends] + period_ns)
    names = [*task.signals, *task.actions]
    return SourceRows(
        task,
        columns=dict(zip(names, [*readings.T, *actions.T], strict=True)),
        follows_previous=~np.roll(is_final, 1),
        is_terminal=is_terminal,
        timestamps=timestamps,
    )
