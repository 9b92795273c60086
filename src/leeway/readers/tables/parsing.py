"""Opens one table, recognizes its layout, and parses the columns or tags that a task reads."""

from pathlib import Path
from typing import Any

from leeway.errors import InputError
from leeway.readers.tables.cells import ParsedTable
from leeway.readers.tables.column_requests import TaskColumns
from leeway.readers.tables.formats import RawTable, get_file_stem, open_table
from leeway.readers.tables.header import strip_name
from leeway.readers.tables.index_columns import IndexColumns
from leeway.readers.tables.long_layout import find_long_layout, holds_tags
from leeway.readers.tables.long_table import list_expected_tags, read_long_table
from leeway.readers.tables.numbers import strip_cells
from leeway.readers.tables.repeated_headers import ReorderedHeaderError
from leeway.readers.tables.wide_table import WideTableReader


def parse_table(source: Any, request: TaskColumns, may_be_partial: bool) -> ParsedTable:
    """Parse a path or a data frame.

    Args:
        source: The table.
        request: What the task reads.
        may_be_partial: Other tables may hold the columns that this one lacks.
    """
    task = request.task
    literals = [*task.validity_formula.text_comparisons.values()] if task.validity_formula else []
    arguments = source, request.list_spellings(), task.encoding, literals
    try:
        with open_table(*arguments) as raw_table:
            return _parse_raw_table(raw_table, request, get_file_stem(source), may_be_partial)
    except ReorderedHeaderError:
        if not isinstance(source, Path):
            raise
    with open_table(*arguments, align_headers=True) as raw_table:
        return _parse_raw_table(raw_table, request, get_file_stem(source), may_be_partial)


def _parse_raw_table(
    raw_table: RawTable, request: TaskColumns, file_stem: str, may_be_partial: bool
) -> ParsedTable:
    task, header, sample = request.task, raw_table.header, raw_table.read_sample()
    indices = request.find_columns(header)
    missing = request.find_missing_request(indices, header)
    has_time = bool(task.time) or raw_table.time_index is not None
    signal_count = len({indices[x] for x in indices if not request.requests[x].is_text})
    if missing and (signal_count < 2 or task.long_table):
        expected_tags = list_expected_tags(request)
        if has_time:
            index_columns = IndexColumns.from_task(raw_table, sample, task)
            layout = find_long_layout(
                header, sample, index_columns.indices, expected_tags, task.long_table
            )
            is_named = bool(indices) or strip_name(file_stem) in expected_tags
            if layout and may_be_partial and is_named and not task.long_table:
                tags = [strip_cells(sample[str(i)]) for i in layout.tag_indices]
                if not any(holds_tags(x, expected_tags) for x in tags):  # Notes, or its full path.
                    layout = layout._replace(tag_indices=[])
            is_one_tag = (
                layout and may_be_partial and {*indices.values()} <= {*layout.value_indices}
            )
            if layout and (layout.tag_indices or is_one_tag):
                return read_long_table(raw_table, index_columns, layout, request, file_stem)
        elif any(holds_tags(strip_cells(column), expected_tags) for column in sample):
            raise InputError("it has a row for each sample of a tag. Name its time in the task.")
    if missing and not (may_be_partial and has_time):
        raise header.build_missing_column_error(missing.owner, missing.spellings)
    if not indices:
        return ParsedTable(header, {}, is_wide=True)
    return WideTableReader(raw_table, sample, request, indices).read_table()
