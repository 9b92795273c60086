"""Parses a wide table, which has a column for each signal, in batches."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.tables.cells import (
    Cells,
    NumberCells,
    ParsedColumn,
    ParsedTable,
    RowIndex,
    encode_labels,
)
from leeway.readers.tables.column_requests import TaskColumns
from leeway.readers.tables.formats import ROW, RawTable, require_no_extra_cells
from leeway.readers.tables.index_columns import IndexColumns, IndexParts
from leeway.readers.tables.numbers import detect_number_formats, strip_cells
from leeway.readers.tables.quality import find_quality_columns
from leeway.readers.tables.repeated_headers import find_repeated_headers
from leeway.readers.tables.tag_times import find_tag_times, has_own_times
from leeway.readers.tables.time_column import TimeColumn
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS, compute_steps


class _Batch(NamedTuple):
    is_filled: np.ndarray  # [rows] The row has a value in a column that is read as numbers.
    cells: dict[str, Cells]
    index_parts: list[IndexParts]  # For the task's time column, then for each tag's own.


class WideTableReader:
    def __init__(
        self,
        raw_table: RawTable,
        sample: pl.DataFrame,
        request: TaskColumns,
        indices: dict[str, int],
    ) -> None:
        """Detect the formats in `sample`. `indices` has the column of each request, by key."""
        self._raw_table, self._request, self._indices = raw_table, request, indices
        task, header = request.task, raw_table.header
        main = IndexColumns.from_task(raw_table, sample, task)
        columns = {key: sample[str(index)] for key, index in indices.items()}
        self._formats = detect_number_formats(columns, sample, task.decimal, raw_table.separator)
        self._tag_times = {}
        if main.time:
            self._tag_times = find_tag_times(sample, header.names, main.time, {*indices.values()})
        else:
            _check_unread_times(sample, header.names, task, {*indices.values()})
        tag_times = dict.fromkeys(tag.column for tag in self._tag_times.values())
        self._index_columns = [main, *(IndexColumns(header, x, None) for x in tag_times)]
        self._qualities = find_quality_columns(header.names, sample, indices)
        used = {
            *indices.values(),
            *(x.column_index for x in self._qualities.values()),
            *(i for x in self._index_columns for i in x.indices),
        }
        self._used_columns = [str(index) for index in sorted(used)]

    def read_table(self) -> ParsedTable:
        task, header = self._request.task, self._raw_table.header
        batches = [*self._parse_batches()]
        is_filled = np.concatenate([batch.is_filled for batch in batches])
        row_indices = {
            columns.time: columns.build_index([x.index_parts[i] for x in batches], is_filled, task)
            for i, columns in enumerate(self._index_columns)
        }
        main_time = self._index_columns[0].time
        main = row_indices[main_time]
        data_rows = self._find_data_rows(main, is_filled)
        trimmed, columns = main.take(data_rows), {}
        for key, index in self._indices.items():
            cells = Cells.concatenate([batch.cells.pop(key) for batch in batches])
            label = header.format_column(index)
            columns[key] = ParsedColumn(trimmed, cells.take(data_rows), label)
            if main_time and main.times and (tag := self._tag_times.get(index)):
                own = row_indices[tag.column]
                assert own.times is not None
                can_join = main.episodes is None
                if has_own_times(main.times.seconds, own.times.seconds, tag, main_time, can_join):
                    columns[key] = ParsedColumn(own, cells, label)
        return ParsedTable(header, columns, is_wide=True)

    def _parse_batches(self) -> Iterator[_Batch]:
        # With no time, any cell may tell a missing row from a blank one.
        columns = self._used_columns if self._index_columns[0].time else None
        return map(self._parse_batch, self._raw_table.iterate_batches(columns, is_long=False))

    def _parse_batch(self, batch: pl.DataFrame) -> _Batch:
        task, requests = self._request.task, self._request.requests
        numbers = {
            key: NumberCells.parse(batch[str(index)], self._formats[key])
            for key, index in self._indices.items()
            if not requests[key].is_text
        }
        is_header = self._mark_headers(
            batch, _mark_any(batch, [x.numbers for x in numbers.values()])
        )
        values = [x.values for x in numbers.values()]
        is_filled = _mark_any(batch, values) & ~is_header
        require_no_extra_cells(batch, is_filled)
        for key, column in numbers.items():
            label = self._raw_table.header.format_column(self._indices[key])
            column.require_well_formed(is_filled, batch[ROW], label)
        cells = {key: x.to_cells(requests[key].is_precise) for key, x in numbers.items()}
        for key in self._indices.keys() - cells.keys():
            assert task.validity_formula is not None
            texts = batch[str(self._indices[key])]
            cells[key] = encode_labels(texts, task.validity_formula.codes, ~is_header)
        for key, quality in self._qualities.items():
            is_bad = quality.mark_bad_cells(batch).to_numpy()
            cells[key].values[is_bad] = np.nan
            cells[key] = replace(
                cells[key],
                is_empty=cells[key].is_empty & ~is_bad,
                is_word=cells[key].is_word & ~is_bad,
            )
        # With no time, a header is the only sign of the break between two exports.
        has_time = self._index_columns[0].time is not None
        is_kept = ~_mark_blank_rows(batch, is_filled) & ~(is_header & has_time)
        if not is_kept.all():
            batch, cells = (
                batch.filter(is_kept),
                {k: x.take(is_kept.to_numpy()) for k, x in cells.items()},
            )
        index_parts = [columns.split_cells(batch) for columns in self._index_columns]
        return _Batch(is_filled.filter(is_kept).to_numpy(), cells, index_parts)

    def _mark_headers(self, batch: pl.DataFrame, has_number: pl.Series) -> pl.Series:
        time = self._index_columns[0].time
        time_column = str(time.index) if time else None
        is_candidate = ~has_number
        if time and batch[str(time.index)].dtype == pl.String:  # Other names may be numbers.
            is_candidate |= batch[str(time.index)].eq_missing(time.name)
        candidates, data_rows = batch.filter(is_candidate), batch[ROW].filter(~is_candidate)
        header_rows = find_repeated_headers(
            candidates.select(self._used_columns),
            candidates[ROW],
            self._raw_table.header,
            time_column,
            range(data_rows[0], data_rows[-1]) if len(data_rows) else range(0),
        )
        return batch[ROW].is_in(header_rows)

    def _find_data_rows(self, index: RowIndex, is_filled: np.ndarray) -> slice:
        """Return the rows without the units under the header and the notes under the table."""
        is_data = is_filled if index.times is None else np.isfinite(index.times.seconds)
        if not is_data.any():
            if (time := self._index_columns[0].time) and is_filled.any():
                label = self._raw_table.header.format_column(time.index)
                raise InputError(f"{label} holds no time. Correct the task's time.")
            raise InputError("it has no rows of numbers under its header. Export it again.")
        return slice(is_data.argmax(), len(is_data) - is_data[::-1].argmax())


def _mark_any(batch: pl.DataFrame, columns: list[pl.Series]) -> pl.Series:
    """Mark the rows in which any of `columns` is not null."""
    none = pl.repeat(False, len(batch), eager=True)
    return pl.select(pl.any_horizontal(none, *(x.is_not_null() for x in columns))).to_series()


def _mark_blank_rows(batch: pl.DataFrame, is_filled: pl.Series) -> pl.Series:
    unfilled = batch.drop(ROW).filter(~is_filled)
    is_blank = np.all([strip_cells(column).is_null() for column in unfilled], axis=0)
    return (~is_filled).scatter((~is_filled).arg_true(), is_blank)


def _check_unread_times(
    sample: pl.DataFrame, names: list[str], task: Task, value_indices: Collection[int]
) -> None:
    """Refuse a date column that contradicts a task with no `time`.

    Such a task assumes that the rows are ordered and evenly spaced, and that each is one instant.
    """
    is_first = True
    for index, name in enumerate(names):
        column = TimeColumn.from_sample(sample, names, index)
        if column.is_numeric or (times := column.infer_seconds(sample)) is None:
            continue
        steps = compute_steps(times)
        median = np.median(steps) if len(steps) else 0
        if median < 0 or (not task.episode and median and (steps > MAX_GAP_PERIODS * median).any()):
            raise InputError(
                f"its column '{name}' {'runs backwards' if median < 0 else 'has gaps'}. Name it "
                "as the task's time."
            )
        if median and is_first:
            is_first = False
            for tag in find_tag_times(sample, names, column, value_indices).values():
                tag_times = tag.column.infer_seconds(sample)
                if tag_times is not None and has_own_times(times, tag_times, tag, column, True):
                    raise InputError(
                        f"its time columns '{name}' and '{tag.column.name}' disagree. Name one as "
                        "the task's time, so that the tags are joined on time."
                    )
