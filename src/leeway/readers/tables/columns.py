"""Builds a task's signals from the parsed columns of its tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from leeway.data.clock import compute_clock
from leeway.data.log import SignalStorage, iterate_blocks
from leeway.errors import InputError
from leeway.readers.precision import CastSummary
from leeway.readers.tables.cells import Cells, ParsedTable, select_labels
from leeway.readers.tables.column_requests import TaskColumns
from leeway.readers.tables.header import Header
from leeway.readers.tables.joining import JoinedColumns, join_tables
from leeway.readers.tables.timestamps import MIN_EPOCH_SECONDS


@dataclass(frozen=True)
class TableColumns:
    """A table's rows of data. Each array has one entry for each row."""

    rows: np.ndarray  # The row numbers, as a text editor counts them.
    values: np.ndarray  # [rows, names] float32, NaN where a cell is missing.
    names: list[str]  # The signals, the actions, then the other columns that the task names.
    times: np.ndarray | None  # Seconds.
    episodes: pl.Series | None
    rule_values: dict[str, np.ndarray]  # The columns of `valid`, in the source's precision.
    word_cells: dict[str, np.ndarray]  # True at ON, OFF and the like, for columns that have any.
    labels: dict[str, frozenset[str]]  # As `Log.labels`.
    casts: dict[str, CastSummary]
    is_date_certain: bool
    storage: tuple[SignalStorage, ...]

    def take(self, indices: np.ndarray | slice) -> TableColumns:
        return replace(
            self,
            rows=self.rows[indices],
            values=self.values[indices],
            times=None if self.times is None else self.times[indices],
            episodes=None if self.episodes is None else self.episodes[indices],
            rule_values={name: x[indices] for name, x in self.rule_values.items()},
            word_cells={name: x[indices] for name, x in self.word_cells.items()},
        )


def build_columns(tables: Sequence[ParsedTable], request: TaskColumns) -> TableColumns:
    """Join `tables` on time, and compute the signals. The tables' columns are released."""
    names = [*dict.fromkeys(name for table in tables for name in table.header.names)]
    header = Header(names, 0, 0, tables[0].header.noun) if len(tables) > 1 else tables[0].header
    keys = {key for table in tables for key in table.columns}
    if missing := request.find_missing_request(keys, header):
        if (index := header.find_column(tuple(map(str, missing.spellings)))) is not None:
            raise InputError(f"{header.format_column(index)} has no sample. Export it again.")
        raise header.build_missing_column_error(missing.owner, missing.spellings)
    joined, rule = join_tables(tables, request), request.task.validity_formula
    for table in tables:
        table.columns.clear()
    index, cells = joined.index, {x: _build_signal(x, joined, request) for x in request.names}
    values = np.empty((len(index.rows), len(cells)), np.float32)
    with np.errstate(over="ignore"):
        for rows in iterate_blocks(values):
            values[rows] = np.array([x.values[rows] for x in cells.values()], np.float32).T
    return TableColumns(
        index.rows,
        values,
        request.names,
        None if index.times is None else index.times.seconds,
        index.episodes,
        rule_values={name: cells[name].values for name in (rule.names if rule else ())},
        word_cells={name: x.is_word for name, x in cells.items() if x.is_word.any()},
        labels={x: select_labels(cells[x].labels, rule.codes) for x in rule.text_names}
        if rule
        else {},
        casts={name: x.cast for name, x in cells.items()},
        is_date_certain=index.times is None or index.times.is_date_certain,
        storage=joined.storage,
    )


def _build_signal(name: str, joined: JoinedColumns, request: TaskColumns) -> Cells:
    """Return a name's own column, or else its formula's value, its clock or its constant."""
    if name in joined.cells:
        return joined.cells[name]
    task, formula, row_count = request.task, request.formulas.get(name), len(joined.index.rows)
    if formula and joined.cells.keys() >= {*formula.operands.values()}:
        operands = {
            x: joined.cells[key].values.astype(float) for x, key in formula.operands.items()
        }
        is_known = np.all([np.isfinite(x) for x in operands.values()], axis=0)
        values = np.where(is_known, formula.formula(operands, {}), np.nan)
    elif name in task.clocks:
        values = _compute_clock(name, task.clocks[name], joined)
    else:
        values = np.full(row_count, task.setpoints[name].value, float)
    no_cells = np.zeros(row_count, bool)
    return Cells(values, no_cells, no_cells, CastSummary().add_values(values))


def _compute_clock(name: str, clock: str, joined: JoinedColumns) -> np.ndarray:
    """Return [rows] the local hours since midnight, or since Monday's midnight."""
    times = joined.index.times
    if times is None or np.nanmin(times.seconds) < MIN_EPOCH_SECONDS:
        raise InputError(
            f'{name} has clock = "{clock}", which needs times with dates. Name such a column as '
            f"the task's time, or give {name} a column."
        )
    if clock == "week" and not times.is_date_certain:
        raise InputError(
            f'{name} has clock = "week", and its dates may have the day or the month first. Add '
            "day_first = true or false to the task."
        )
    return compute_clock(times.to_local(), clock)
