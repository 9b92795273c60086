"""Finds the columns of a table that hold its times, its episodes and its row numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import polars as pl

from leeway.readers.tables.numbers import strip_cells
from leeway.readers.tables.time_column import TimeColumn
from leeway.readers.tables.time_names import find_time_unit, is_counter_name, is_time_name
from leeway.readers.tables.time_units import is_row_counter
from leeway.readers.tables.timestamps import (
    SECONDS_PER_UNIT,
    are_absolute_times,
    compute_steps,
    estimate_step,
)
from leeway.task_template.tags import Role, Tag

# Chosen empirically. A step is even if it is within the tolerance, relative to the median step.
_STEP_TOLERANCE, _MIN_EVEN_STEP_FRACTION = 0.25, 0.8
_MAX_STAGE = 9  # An integer column that stays at or below this is a signal, and not a row counter.
_DETECTION_ROWS = 5000
_MIN_RELATIVE_RESOLUTION = 0.9  # Of the most distinct times in any column.


@dataclass(frozen=True, eq=False)
class Clock:
    time_indices: tuple[int, ...]  # The time column, after any separate date column. May be empty.
    episode_index: int | None
    reserved_indices: frozenset[int]  # Every column of times, row numbers or episodes.
    times: np.ndarray | None  # [rows] In seconds if `is_in_seconds`, and NaN where there is none.
    is_in_seconds: bool


def find_clock(
    cells: pl.DataFrame, headers: Sequence[str], tags: Sequence[Tag], decimal_mark: str | None
) -> Clock:
    """Detect the time columns of `cells`, whose columns are named by their index from 0."""
    head = cells.head(_DETECTION_ROWS)
    columns = [
        TimeColumn.from_sample(head, headers, i, decimal_mark=decimal_mark)
        for i in range(len(headers))
    ]
    times = {x: seconds for x in columns if (seconds := _read_monotonic(x, head)) is not None}
    counters = [x for x in times if x.is_numeric and _is_counter(times[x], x.name, tags[x.index])]
    # Other numbers that rise evenly, such as a meter's, are signals.
    candidates = {
        x: times[x]
        for x in times
        if x not in counters and (not x.is_numeric or not x.name or is_time_name(x.name))
    }
    candidates |= _join_dates_and_times(head, headers, candidates)
    reserved = {i for column in (*counters, *candidates) for i in column.indices}
    time = _select_time_column(candidates)
    order = time or next(iter(counters), None)
    seconds = order.infer_seconds(cells) if order else None
    episode_index = None if seconds is None else _find_episode_column(cells, len(headers), seconds)
    is_in_seconds = time is not None and not time.is_numeric
    if time and time.is_numeric and seconds is not None and (unit := find_time_unit(time.name)):
        seconds, is_in_seconds = seconds * SECONDS_PER_UNIT[unit], True
    return Clock(
        () if time is None else tuple(x for x in (time.date_index, time.index) if x is not None),
        episode_index,
        frozenset(reserved if episode_index is None else {*reserved, episode_index}),
        None if time is None else seconds,
        is_in_seconds,
    )


def _join_dates_and_times(
    head: pl.DataFrame, headers: Sequence[str], times: dict[TimeColumn, np.ndarray]
) -> dict[TimeColumn, np.ndarray]:
    """Return each column of whole days joined with a column of times of day."""
    day = SECONDS_PER_UNIT["d"]
    dates = [x.index for x, y in times.items() if are_absolute_times(y) and not np.nansum(y % day)]
    # Digits such as 60500 do not rise evenly, so only their name shows that they are times.
    clocks = {x.index for x, y in times.items() if not x.is_numeric and not are_absolute_times(y)}
    clocks |= {i for i, x in enumerate(headers) if is_time_name(x) and i - 1 in dates} - {*dates}
    joined = {}
    for date_index, index in product(dates, sorted(clocks)):
        if not all(headers[i] and headers.count(headers[i]) == 1 for i in (date_index, index)):
            continue  # "DATE + TIME" takes names only.
        column = TimeColumn.from_sample(head, headers, index, date_index=date_index)
        if (seconds := column.infer_seconds(head)) is not None:
            joined[column] = seconds
    return joined


def _select_time_column(candidates: dict[TimeColumn, np.ndarray]) -> TimeColumn | None:
    """Prefer a column that tells the rows apart, then one with dates, then a single column."""
    counts = {column: len(np.unique(times)) for column, times in candidates.items()}
    min_count = _MIN_RELATIVE_RESOLUTION * max(counts.values(), default=0)
    return min(
        candidates,
        key=lambda x: (
            counts[x] < min_count,
            x.is_numeric,
            not are_absolute_times(candidates[x]),
            x.date_index is not None,
            not is_time_name(x.name),
        ),
        default=None,
    )


def _read_monotonic(column: TimeColumn, head: pl.DataFrame) -> np.ndarray | None:
    """Return the column's times, if it holds dates, or numbers that mostly run one way evenly."""
    times = column.infer_seconds(head)
    if times is None or not column.is_numeric:
        return times
    steps = compute_steps(times)
    median = np.median(steps) if len(steps) else 0
    is_even = np.abs(steps - median) < _STEP_TOLERANCE * abs(median)
    return times if median and is_even.mean() > _MIN_EVEN_STEP_FRACTION else None


def _is_counter(counts: np.ndarray, header: str, tag: Tag) -> bool:
    """Return whether a column counts rows: by its name, or by rising from 0 or 1 in steps of 1."""
    if is_counter_name(header):
        return is_row_counter(counts, header)
    if is_time_name(header) or tag.role in (Role.SETPOINT, Role.ACTION):
        return False
    return (
        np.nanmin(counts) in (0, 1)
        and estimate_step(counts) == 1
        and np.nanmax(counts) > _MAX_STAGE
    )


def _find_episode_column(cells: pl.DataFrame, column_count: int, times: np.ndarray) -> int | None:
    """Return the index of a column that changes exactly where the time restarts."""
    is_restart = np.diff(times) < 0
    if not is_restart.any() or 2 * is_restart.sum() > len(is_restart):  # Or newest first.
        return None
    for i in range(column_count):
        labels = strip_cells(cells[str(i)])
        if np.array_equal(labels[1:].ne_missing(labels[:-1]), is_restart):
            return i
    return None
