"""Finds the tag, value and quality columns of a long table, or of a file that holds one tag."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.signals import LongTable, list_spellings
from leeway.errors import InputError
from leeway.readers.tables.column_requests import find_column_pair
from leeway.readers.tables.header import Header, strip_name
from leeway.readers.tables.long_names import IGNORED_NAMES, TAG_NAMES, VALUE_NAMES
from leeway.readers.tables.numbers import (
    detect_decimal_mark,
    parse_values,
    strip_cells,
    strip_values,
)
from leeway.readers.tables.quality import QUALITY_NAMES, QUESTIONABLE_NAMES, holds_qualities
from leeway.readers.tables.time_names import is_counter_name, is_time_name


class LongLayout(NamedTuple):
    tag_indices: list[int]  # Their cells are joined with a dot. Empty for a file of one tag.
    value_indices: list[int]  # Several where each type has its own, of which a row fills one.
    quality_index: int | None
    questionable_index: int | None
    has_blank_tags: bool = False  # Only the first row of each tag names it.

    @property
    def indices(self) -> list[int]:
        flags = (self.quality_index, self.questionable_index)
        return [*self.tag_indices, *self.value_indices, *(i for i in flags if i is not None)]


def find_long_layout(
    header: Header,
    sample: pl.DataFrame,
    reserved: Collection[int],
    expected_tags: Collection[str] = (),
    keys: LongTable | None = None,
) -> LongLayout | None:
    """Return the layout, or None if the table is wide.

    Args:
        header: The table's header.
        sample: Its first rows.
        reserved: The indices of the time and episode columns.
        expected_tags: The tags that the task reads, as `strip_name` returns them.
        keys: The columns that the task states.
    """
    keys = keys or LongTable()
    texts = {i: strip_cells(sample[str(i)]) for i in range(len(header.names)) if i not in reserved}
    remaining = [i for i, x in texts.items() if header.names[i] or x.count()]

    def claim_columns(indices: list[int]) -> list[int]:
        remaining[:] = [i for i in remaining if i not in indices]
        return indices

    def find_named(patterns: Sequence[str]) -> list[int]:
        names = {i: strip_name(re.sub(r"[(\[].*", "", header.names[i])) for i in remaining}
        matches = ([i for i, x in names.items() if re.fullmatch(y, x)] for y in patterns)
        return next(filter(None, matches), [])

    tags = claim_columns(find_column_pair(header, "the tag", keys.tag) if keys.tag else [])
    values, qualities = (
        claim_columns([header.require_column(name, list_spellings(column))] if column else [])
        for name, column in (("the value", keys.value), ("the quality", keys.quality))
    )
    if len(remaining) == 1 and not values:
        values = claim_columns([*remaining])
    tags = tags or claim_columns(
        [i for i in remaining if holds_tags(texts[i], expected_tags)][:1]
        or find_named(TAG_NAMES)[:1]
    )
    values = values or claim_columns(find_named(VALUE_NAMES))
    qualities = qualities or claim_columns(
        [i for i in remaining if holds_qualities(texts[i])][:1] or find_named(QUALITY_NAMES)[:1]
    )
    questionable = claim_columns(find_named(QUESTIONABLE_NAMES)[:1])
    claim_columns([i for i in remaining if any(texts[i].equals(texts[x]) for x in values)])
    claim_columns(find_named(IGNORED_NAMES))
    claim_columns([i for i in remaining if is_time_name(header.names[i])])
    claim_columns([i for i in remaining if is_counter_name(header.names[i])])
    mark = detect_decimal_mark(sample)
    numbers = {i: parse_values(sample[str(i)], mark).drop_nulls() for i in remaining}
    numeric = [i for i in remaining if 2 * len(numbers[i]) > texts[i].count()]
    others = [i for i in remaining if i not in numeric and texts[i].count()]
    analog = [i for i in numeric if (numbers[i] % 1 != 0).any()]
    if values and not tags and len(others) == 1 and _has_repeated_times(sample, reserved):
        tags = others
    elif not values and len(candidates := analog or numeric) == 1:
        values, analog = candidates, []
        if not tags and others and (expected_tags or _has_repeated_times(sample, reserved)):
            tags = others[:1]
        if not tags and (others or len(numeric) > 1):
            return None
        if not any(header.names):  # Time, tag, value, quality.
            qualities = [i for i in remaining if i > values[0] and i not in tags][:1]
    is_certain = keys.columns or any(holds_tags(texts[i], expected_tags) for i in tags)
    if not values or (analog and not is_certain):
        if is_certain:
            raise InputError(
                'its column of values is unclear. Add long_table = { value = "NAME" } to the task.'
            )
        return None
    if np.sum([strip_values(texts[i]).is_not_null() for i in values], axis=0).max(initial=0) > 1:
        if not tags:
            return None
        raise InputError(
            f"its columns '{header.names[values[0]]}' and '{header.names[values[1]]}' may both "
            'hold the values. Add long_table = { value = "NAME" } to the task.'
        )
    has_blank_tags = any(2 * texts[i].count() < len(sample) and texts[i][0] for i in tags)
    quality_index, questionable_index = (next(iter(x), None) for x in (qualities, questionable))
    return LongLayout(tags, values, quality_index, questionable_index, has_blank_tags)


def has_generic_name(name: str) -> bool:
    """Return whether a column's name, such as "Value (°F)", does not say which tag it holds."""
    stripped = strip_name(re.sub(r"[(\[].*", "", name))
    return not stripped or any(re.fullmatch(x, stripped) for x in VALUE_NAMES[::2])


def holds_tags(texts: pl.Series, expected_tags: Collection[str]) -> bool:
    candidates = texts.filter(texts.str.contains(r"\p{L}")).unique()
    return bool(expected_tags) and any(strip_name(x) in expected_tags for x in candidates)


def _has_repeated_times(sample: pl.DataFrame, time_indices: Collection[int]) -> bool:
    return 2 * sample.select(map(str, time_indices)).n_unique() <= len(sample)
