"""Reads several tables: each on its own if it is a whole log, and the others joined on time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from leeway.data.task import Task
from leeway.readers.tables.cells import ParsedTable
from leeway.readers.tables.column_requests import TaskColumns
from leeway.readers.tables.columns import TableColumns, build_columns
from leeway.readers.tables.dates import AmbiguousDateError
from leeway.readers.tables.parsing import parse_table
from leeway.readers.tables.time_column import Times
from leeway.readers.tables.timestamps import MIN_EPOCH_SECONDS


class TableGroup(NamedTuple):
    """The tables of one log."""

    positions: list[int]  # Among the sources.
    tables: list[ParsedTable]
    request: TaskColumns


def group_tables(
    sources: Sequence[Any], task: Task, prefix_errors: Callable[[Any], AbstractContextManager]
) -> Iterator[TableGroup]:
    """Parse the sources one at a time, and yield each whole log and then the group of the rest.

    The rest are the tables that have only some of the task's columns, and the long tables with
    dates, in which a value stored on change carries over from one file to the next.

    Args:
        sources: Paths or data frames.
        task: Names the columns.
        prefix_errors: Returns a context that names a source in any error.
    """
    request, parts = TaskColumns.from_task(task), dict[int, ParsedTable | AmbiguousDateError]()
    for position, source in enumerate(sources):
        try:
            with prefix_errors(source):
                table = parse_table(source, request, may_be_partial=len(sources) > 1)
        except AmbiguousDateError as error:
            parts[position] = error
            continue
        if _is_whole_log(table, request):
            yield TableGroup([position], [table], request)
        else:
            parts[position] = table
    # The dates of a tag with few samples may leave open what another file decides.
    tables = [x for x in parts.values() if isinstance(x, ParsedTable)]
    orders = {x.day_first for table in tables for x in _list_times(table)} - {None}
    group = TableGroup([], [], request)
    for position, table in parts.items():
        is_certain = isinstance(table, ParsedTable) and all(
            x.is_date_certain for x in _list_times(table)
        )
        if not is_certain and len(orders) == 1:
            decided = TaskColumns.from_task(
                task.model_copy(update={"day_first": next(iter(orders))})
            )
            with prefix_errors(sources[position]):
                table = parse_table(sources[position], decided, may_be_partial=True)
        if isinstance(table, AmbiguousDateError):
            raise table
        group.positions.append(position)
        group.tables.append(table)
    if parts:
        yield group


def read_columns(sources: Sequence[Any], task: Task) -> TableColumns:
    """Read the task's columns from paths or data frames that make one log."""
    (group,) = group_tables(sources, task, nullcontext)
    return build_columns(group.tables, group.request)


def _is_whole_log(table: ParsedTable, request: TaskColumns) -> bool:
    if request.find_missing_request(table.columns, table.header):
        return False
    return table.is_wide or any(x.seconds.min() < MIN_EPOCH_SECONDS for x in _list_times(table))


def _list_times(table: ParsedTable) -> list[Times]:
    return [x.index.times for x in table.columns.values() if x.index.times is not None]
