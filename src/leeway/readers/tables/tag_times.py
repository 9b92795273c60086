"""Tables in which each tag has a time column of its own, so that a row is not one instant."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.errors import InputError
from leeway.readers.tables import time_names
from leeway.readers.tables.time_column import TimeColumn
from leeway.readers.tables.timestamps import are_absolute_times, compute_steps, estimate_step

_SAMPLE_ROWS = 200


class TagTime(NamedTuple):
    """A time column, other than the task's, that seems to belong to a value column."""

    column: TimeColumn
    is_certain: bool  # The names or the layout show it. Otherwise it is only adjacent.


def find_tag_times(
    sample: pl.DataFrame, names: Sequence[str], main: TimeColumn, value_indices: Collection[int]
) -> dict[int, TagTime]:
    """Return the time column of each value column that has one other than `main`.

    Args:
        sample: The first rows, with columns named by index.
        names: The header.
        main: The task's time column.
        value_indices: The columns that the task reads.
    """
    others = _find_other_time_columns(sample.head(_SAMPLE_ROWS), names, main, value_indices)
    if not others:
        return {}
    columns = dict(sorted((others | {main.index: main}).items()))
    spacings = set(np.diff([*columns]))
    is_periodic = len(columns) > 2 and len(spacings) == 1
    times_follow = min(value_indices) < min(columns) and max(value_indices) < max(columns)
    by_tag = {time_names.extract_tag(column.name): column for column in columns.values()}
    tag_times = {}
    for index in value_indices:
        tag = time_names.extract_tag(names[index])
        if is_named := any(map(str.isalpha, tag)) and tag in by_tag:
            column = by_tag[tag]
        else:
            column = _find_neighbor(columns, index, times_follow, main)
        is_certain = is_named or is_periodic or _have_same_base_name(column.name, main.name)
        # Otherwise it is a run-time counter, or the same time in another zone.
        is_suspect = not column.is_numeric and not time_names.is_zone_name(column.name)
        if column is not main and (is_certain or is_suspect):
            tag_times[index] = TagTime(column, is_certain)
    return tag_times


def _find_other_time_columns(
    sample: pl.DataFrame, names: Sequence[str], main: TimeColumn, value_indices: Collection[int]
) -> dict[int, TimeColumn]:
    """Return the columns whose times are of the same kind as those of `main`, and advance."""
    unread = [i for i in range(len(names)) if i not in (*value_indices, *main.indices)]
    if not unread or (main_times := main.infer_seconds(sample)) is None:
        return {}
    found = {}
    for index in unread:
        is_named = time_names.is_time_name(names[index]) or _have_same_base_name(
            names[index], main.name
        )
        if not is_named and (main.is_numeric or not _may_hold_dates(sample[str(index)])):
            continue
        for date_index in (None, *([index - 1] if index - 1 in unread else [])):
            column = TimeColumn.from_sample(
                sample, names, index, date_index=date_index, decimal_mark=main.decimal_mark
            )
            times = column.infer_seconds(sample) if column.is_numeric == main.is_numeric else None
            if times is None or are_absolute_times(times) != are_absolute_times(main_times):
                continue
            steps, times_count = compute_steps(times), np.isfinite(times).sum()
            if 2 * max((steps > 0).sum(), (steps < 0).sum()) > len(steps) or (
                is_named and times_count == 1
            ):
                found[index] = column
            break
    return found


def _may_hold_dates(cells: pl.Series) -> bool:
    if cells.dtype != pl.String:
        return cells.dtype.is_temporal()
    return cells.str.contains(r"\d:\d|\d[-/.]\w+[-/.]\d|^\d{14}$").any()


def _have_same_base_name(name: str, other: str) -> bool:
    """Return whether two names differ only in numbering, as "Time" and "Time.1" do."""
    return len({re.sub(r"[\W\d_]|duplicated", "", x).casefold() for x in (name, other)}) == 1


def _find_neighbor(
    columns: dict[int, TimeColumn], index: int, times_follow: bool, main: TimeColumn
) -> TimeColumn:
    """Return the nearest time column on the side where the table keeps them.

    Adjacent time columns spell one time in several ways, so those next to `main` count as it.
    """
    side = [i for i in columns if (i > index) == times_follow]
    if not side:
        return main
    nearest = min(side, key=lambda i: abs(i - index))
    time_indices = {i for column in columns.values() for i in column.indices}
    between = range(min(nearest, main.index), max(nearest, main.index))
    return main if time_indices.issuperset(between) else columns[nearest]


def has_own_times(
    main_times: np.ndarray, tag_times: np.ndarray, tag: TagTime, main: TimeColumn, can_join: bool
) -> bool:
    """Return whether a tag must be joined on its own times, and not paired by row.

    Args:
        main_times: [rows] Seconds in the task's time column, NaN where there is none.
        tag_times: [rows] The same in the tag's.
        tag: The tag's time column.
        main: The task's.
        can_join: False if times may repeat, as across episodes.
    """
    if np.isnan(tag_times).all() or np.array_equal(tag_times, main_times, equal_nan=True):
        return False
    overlaps = np.nanmin(tag_times) <= np.nanmax(main_times) and np.nanmin(main_times) <= np.nanmax(
        tag_times
    )
    if (
        tag.column.is_numeric
        and not overlaps
        and not _have_same_base_name(tag.column.name, main.name)
    ):
        return False  # A run-time counter.
    if tag.is_certain and can_join:
        return True
    offset = np.fmax.reduce(np.abs(tag_times - main_times))
    if not offset >= (estimate_step(main_times) or np.inf) / 2:
        return False
    raise InputError(
        f"its time columns '{main.name}' and '{tag.column.name}' (column {tag.column.index + 1}) "
        f"disagree by up to {offset:g} s within a row. Export all tags on one time column, or "
        "delete the second if it is not the time of the values beside it."
    )
