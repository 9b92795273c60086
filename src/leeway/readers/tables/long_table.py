"""Parses a long table, which has a row for each sample of a tag, in batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.task import Task
from leeway.readers.tables import limits
from leeway.readers.tables.cells import (
    NumberCells,
    ParsedColumn,
    ParsedTable,
    RowIndex,
    encode_labels,
)
from leeway.readers.tables.column_requests import TaskColumns
from leeway.readers.tables.formats import ROW, SAMPLE_ROWS, RawTable, require_no_extra_cells
from leeway.readers.tables.header import Header, strip_name
from leeway.readers.tables.index_columns import IndexColumns
from leeway.readers.tables.long_layout import LongLayout
from leeway.readers.tables.numbers import detect_number_formats, strip_cells, strip_values
from leeway.readers.tables.quality import mark_good_samples, mark_questionable_samples
from leeway.readers.tables.repeated_headers import find_repeated_headers

# The selected rows are parsed in groups, because each call of Polars compiles its patterns again.
_BATCHES_PER_GROUP = 8


class TagSamples(NamedTuple):
    """The rows of one tag, in the order of the file."""

    index: RowIndex
    texts: pl.Series  # The values, not yet parsed.
    is_good: np.ndarray  # [rows] By the quality column.


class LongScan(NamedTuple):
    tags: list[str]  # All of the table's.
    samples: dict[str, TagSamples]  # Of the selected tags.


# Given a batch's column of tags and its distinct values, it returns a mask of the rows to keep.
RowSelector = Callable[[pl.Series, list[str]], pl.Series]


def read_long_table(
    raw_table: RawTable,
    index_columns: IndexColumns,
    layout: LongLayout,
    request: TaskColumns,
    file_stem: str,
) -> ParsedTable:
    """Read the requested tags. A file of one tag is named by its column, stem or title."""
    task, expected_tags, is_expected = request.task, list_expected_tags(request), {}

    def select_rows(tags: pl.Series, distinct: list[str]) -> pl.Series:
        is_expected.update(
            {x: strip_name(x) in expected_tags for x in distinct if x not in is_expected}
        )
        return tags.is_in([x for x in distinct if is_expected[x]])

    if layout.tag_indices:
        scan = scan_long_table(raw_table, index_columns, layout, select_rows, task)
        header = Header(scan.tags, 0, 0, "tag")
        candidates = Header([*scan.samples], 0, 0, "tag")
        tags = {key: candidates.names[i] for key, i in _find_tags(request, candidates).items()}
        own_names = tags
    else:
        names = [raw_table.header.names[layout.value_indices[0]], file_stem]
        if expected_tags.isdisjoint(map(strip_name, names)):
            names += [x for x in raw_table.header.titles if strip_name(x) in expected_tags][:1]
        header = Header([*filter(None, dict.fromkeys(names))], 0, 0)
        own_names = {key: x for x in header.names for key in _find_tags(request, Header([x], 0, 0))}
        tags = dict.fromkeys(own_names, "")
        if not tags:
            return ParsedTable(header, {}, is_wide=False)
        scan = scan_long_table(raw_table, index_columns, layout, None, task)
    samples = {key: scan.samples[tag] for key, tag in tags.items() if tag in scan.samples}
    heads = {key: x.texts.head(SAMPLE_ROWS) for key, x in samples.items()}
    formats = detect_number_formats(heads, heads.values(), task.decimal, raw_table.separator)
    columns = {}
    for key, (index, texts, is_good) in samples.items():
        label = f"tag '{own_names[key]}'"
        if request.requests[key].is_text and task.validity_formula:
            cells = encode_labels(texts, task.validity_formula.codes, pl.Series(is_good))
        else:
            numbers = NumberCells.parse(texts, formats[key])
            numbers.require_well_formed(pl.Series(is_good), pl.Series(index.rows), label)
            cells = numbers.to_cells(request.requests[key].is_precise)
        # A row with no value is a bad sample, and not an absent one.
        cells.values[~is_good | cells.is_empty] = np.nan
        cells = replace(cells, is_empty=np.zeros_like(is_good), is_word=cells.is_word & is_good)
        columns[key] = ParsedColumn(index, cells, label)
    return ParsedTable(header, columns, is_wide=False)


def list_expected_tags(request: TaskColumns) -> set[str]:
    return {strip_name(str(x)) for y in request.requests.values() for x in y.spellings} - {""}


def _find_tags(request: TaskColumns, header: Header) -> dict[str, int]:
    """As `find_columns`, without the positions, which mean nothing among tags."""
    requests = {
        key: x._replace(spellings=tuple(map(str, x.spellings)))
        for key, x in request.requests.items()
    }
    return replace(request, requests=requests).find_columns(header)


def scan_long_table(
    raw_table: RawTable,
    index_columns: IndexColumns,
    layout: LongLayout,
    select_rows: RowSelector | None,
    task: Task | None,
) -> LongScan:
    """Read the selected rows in one pass. In a file of one tag, that tag is the empty text."""
    used_columns = [str(i) for i in sorted({*index_columns.indices, *layout.indices})]
    header_names = {strip_name(x) for x in raw_table.header.names} - {""}
    is_header_name: dict[str, bool] = {}  # By tag, as the cell spells it.
    last_tag = None

    def select_batch(batch: pl.DataFrame) -> pl.DataFrame:
        nonlocal last_tag
        tags = _join_tag_columns(batch, layout.tag_indices)
        if layout.has_blank_tags and len(batch):
            tags = strip_cells(tags).forward_fill().fill_null(pl.lit(last_tag, pl.String))
            last_tag = tags[-1]
        distinct = tags.unique().drop_nulls().to_list()
        new_tags = [x for x in distinct if x not in is_header_name]
        limits.check_tag_count(len(is_header_name) + len(new_tags))
        is_header_name.update({x: strip_name(x) in header_names for x in new_tags})
        if suspects := [x for x in distinct if is_header_name[x]]:
            _check_repeated_headers(batch.filter(tags.is_in(suspects)), used_columns, index_columns)
        batch = batch.with_columns(tag=tags)
        return batch.filter(select_rows(tags, distinct)) if select_rows else batch

    parts, index_parts, row_count = [], [], 0
    batches = map(select_batch, raw_table.iterate_batches(used_columns, is_long=True))
    for group in batched(batches, _BATCHES_PER_GROUP, strict=False):
        batch = pl.concat(group, rechunk=True)
        limits.check_row_count(row_count := row_count + len(batch))
        parts.append(_extract_samples(batch, layout))
        require_no_extra_cells(batch, parts[-1]["value"].is_not_null())
        index_parts.append(index_columns.split_cells(batch))
    rows = pl.concat(parts).with_row_index("position")
    has_digit = rows["value"].cast(pl.String).str.contains(r"^\W*\d").fill_null(False)
    index = index_columns.build_index(index_parts, has_digit.to_numpy(), task)
    assert index.times is not None
    rows = rows.filter(pl.Series(np.isfinite(index.times.seconds)))
    good_codes = task.long_table.good if task and task.long_table else None
    rows = rows.with_columns(
        is_good=mark_good_samples(rows["quality"], good_codes) & ~rows["is_questionable"]
    )
    respelled = _find_respelled_tags(rows, index.times.seconds)
    if respelled:
        rows = rows.with_columns(pl.col("tag").cast(pl.String).replace(respelled))
    samples = {
        str(tag): TagSamples(
            index.take(part["position"].to_numpy()), part["value"], part["is_good"].to_numpy()
        )
        for (tag,), part in rows.partition_by("tag", as_dict=True).items()
    }
    tags = [x.strip() for x, is_name in is_header_name.items() if not is_name]
    return LongScan([x for x in tags if x not in respelled], samples)


def _find_respelled_tags(rows: pl.DataFrame, seconds: np.ndarray) -> dict[str, str]:
    """Map each tag that continues another one in a different letter case to the earliest spelling.

    Spellings whose spans of time overlap are different tags, as `T` and `t` may be.
    """
    tags = rows["tag"].unique().cast(pl.String)
    similar_tags = tags.filter(tags.str.to_lowercase().is_duplicated()).to_list()
    rows = rows.filter(pl.col("tag").is_in(similar_tags))
    times = pl.Series("time", seconds[rows["position"].to_numpy()])
    spans = (
        pl.DataFrame([rows["tag"].cast(pl.String), times])
        .group_by("tag")
        .agg(start=pl.col("time").min(), end=pl.col("time").max())
        .sort("start")
    )
    respelled = {}
    for _, group in spans.group_by(pl.col("tag").str.to_lowercase().alias("folded")):
        if (group["start"][1:] > group["end"][:-1]).all():
            respelled |= dict.fromkeys(group["tag"][1:], group["tag"][0])
    return respelled


def _join_tag_columns(batch: pl.DataFrame, indices: Sequence[int]) -> pl.Series:
    if not indices:
        return pl.repeat("", len(batch), eager=True)
    if len(indices) == 1 and batch[str(indices[0])].dtype == pl.String:
        return batch[str(indices[0])]  # Only the selected rows are stripped.
    columns = [strip_cells(batch[str(index)]) for index in indices]
    return pl.select(pl.concat_str(columns, separator=".")).to_series()


def _check_repeated_headers(
    rows: pl.DataFrame, used_columns: list[str], index_columns: IndexColumns
) -> None:
    assert index_columns.time is not None
    header, time_column = index_columns.header, str(index_columns.time.index)
    find_repeated_headers(rows.select(used_columns), rows[ROW], header, time_column, range(0))


def _extract_samples(batch: pl.DataFrame, layout: LongLayout) -> pl.DataFrame:
    values = [batch[str(index)] for index in layout.value_indices]
    if len(values) > 1:
        values = [*map(strip_values, values)]
    elif not values[0].dtype.is_numeric():
        values = [strip_cells(values[0])]
    qualities = pl.lit("").cast(pl.Categorical)
    if layout.quality_index is not None:
        qualities = _encode_categories(batch[str(layout.quality_index)])
    is_questionable = pl.lit(False)
    if layout.questionable_index is not None:
        is_questionable = mark_questionable_samples(batch[str(layout.questionable_index)])
    return pl.select(
        is_questionable=is_questionable,
        tag=_encode_categories(batch["tag"]),
        value=pl.coalesce(values),
        quality=qualities,
    )


def _encode_categories(cells: pl.Series) -> pl.Series:
    """Return the stripped cells as a Categorical. Only the distinct ones are usually stripped."""
    distinct = cells.unique()
    is_stripped = cells.dtype == pl.String and strip_cells(distinct).equals(distinct)
    return (cells if is_stripped else strip_cells(cells)).fill_null("").cast(pl.Categorical)
