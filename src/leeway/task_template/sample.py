"""Reads the first rows of a table without a task, as named columns in time order."""

import keyword
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from leeway.data.formula import FUNCTIONS
from leeway.readers.precision import CastSummary, describe_precision_loss
from leeway.readers.tables.numbers import detect_decimal_mark, parse_values, strip_cells
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS, estimate_step
from leeway.readers.tables.wide_view import open_wide_view
from leeway.task_template.clock import Clock, find_clock
from leeway.task_template.tags import Role, Tag, fold_text, parse_tags, split_unit

# These bound the time and the memory.
_MAX_ROWS, _MAX_CELLS, _MIN_ROWS = 100_000, 5_000_000, 2000
_DECIMAL_MARK_ROWS = 2000
_MAX_LABEL_COUNT = 20  # A column with more distinct texts holds no controller mode.


@dataclass(frozen=True, eq=False)
class SampleColumn:
    """One column. Its arrays have shape [rows], with a missing cell held from the one before."""

    name: str  # An identifier, unique in the table.
    key: str | int  # The value of the task's `column`: the header, or else the position from 1.
    tag: Tag
    is_numeric: bool  # False if most cells are text.
    values: np.ndarray  # 0 unless it is numeric.
    labels: np.ndarray | None  # The cells as text, if the column may hold modes.

    @cached_property
    def is_constant(self) -> bool:
        return not len(self.values) or not np.ptp(self.values)

    @cached_property
    def is_binary(self) -> bool:
        return not self.is_constant and bool(np.isin(self.values, (0, 1)).all())

    @cached_property
    def precision_loss(self) -> str | None:
        """Why float32 cannot hold the signal, or None if it can."""
        with np.errstate(over="ignore"):
            rounded = self.values.astype(np.float32)
        if not np.isfinite(rounded).all():
            return "exceeds the range of float32."
        cast = CastSummary().add_values(self.values)
        return describe_precision_loss(rounded[:-1], rounded[1:], cast, is_differenced=False)

    @cached_property
    def is_usable(self) -> bool:
        """Whether the column can be a signal of a task. Only a setpoint may be constant."""
        is_informative = not self.is_constant or self.tag.role == Role.SETPOINT
        return self.is_numeric and is_informative and not self.precision_loss


@dataclass(frozen=True, eq=False)
class TableSample:
    columns: list[SampleColumn]  # Without those of the clock.
    time: str | int | list[str] | None  # The task's `time`.
    episode: str | int | None
    period: float | None  # Seconds. None if there are no times, or their unit is unknown.
    ends: np.ndarray  # [rows] The last row before a gap, a new episode or the end.
    is_truncated: bool  # The table has more rows.


def read_sample(sources: Sequence[Any], encoding: str | None) -> TableSample:
    """Read paths or data frames: the first if it is a wide table, and else the tags of all."""
    with open_wide_view(sources, encoding) as view:
        headers = view.names
        max_rows = min(_MAX_ROWS, max(_MAX_CELLS // max(len(headers), 1), _MIN_ROWS))
        cells = view.cells.head(max_rows + 1).collect()
    mark, tags = detect_decimal_mark(cells.head(_DECIMAL_MARK_ROWS)), parse_tags(headers)
    clock = find_clock(cells, headers, tags, mark)
    rows, ends, step = _order_rows(clock, len(cells))
    keys = [x if x and headers.count(x) == 1 else i + 1 for i, x in enumerate(headers)]
    columns: dict[str, SampleColumn] = {}
    for i in sorted({*range(len(headers))} - clock.reserved_indices):
        name, series = _build_identifier(headers[i], i, columns), cells[str(i)].gather(rows)
        values = _parse_column(series, mark)
        labels = _read_labels(series) if values is None or tags[i].role == Role.MODE else None
        columns[name] = SampleColumn(
            name,
            keys[i],
            tags[i],
            values is not None,
            np.zeros(len(rows)) if values is None else values,
            labels,
        )
    time_keys = [keys[i] for i in clock.time_indices]
    time = " + ".join(map(str, time_keys)) if len(time_keys) > 1 else next(iter(time_keys), None)
    return TableSample(
        [*columns.values()],
        [*view.time_names] if len(view.time_names) > 1 else time,
        None if clock.episode_index is None else keys[clock.episode_index],
        step if step and clock.is_in_seconds else None,
        ends,
        len(cells) > max_rows,
    )


def _order_rows(clock: Clock, row_count: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the indices of the rows in time order, `TableSample.ends`, and the usual step."""
    rows = np.arange(row_count)
    if clock.times is None:
        return rows, rows == row_count - 1, 0.0
    rows = rows[np.isfinite(clock.times)]
    if clock.episode_index is None:
        rows = rows[np.argsort(clock.times[rows], kind="stable")]
    step, steps = estimate_step(clock.times[rows]), np.diff(clock.times[rows], append=np.inf)
    return rows, (steps < 0) | (steps > MAX_GAP_PERIODS * step), step


def _parse_column(cells: pl.Series, decimal_mark: str | None) -> np.ndarray | None:
    values = parse_values(cells, decimal_mark).replace([np.inf, -np.inf], None).fill_nan(None)
    if (
        values.null_count() > cells.null_count()
        and 2 * values.count() <= strip_cells(cells).count()
    ):
        return None
    return _fill_missing(values).to_numpy() if values.count() else None


def _read_labels(cells: pl.Series) -> np.ndarray | None:
    labels = _fill_missing(strip_cells(cells))
    return labels.to_numpy() if labels.count() and labels.n_unique() <= _MAX_LABEL_COUNT else None


def _fill_missing(series: pl.Series) -> pl.Series:
    return series.forward_fill().backward_fill()


def _build_identifier(header: str, index: int, used_names: Collection[str]) -> str:
    """Return an unused snake_case name that keeps the header's tag, or else `column_N`."""
    name = "_".join(re.findall("[a-z0-9]+", fold_text(split_unit(header)[0])))
    if not re.search("[a-z]", name):
        name = f"column_{index + 1}"
    elif name[0].isdigit() or keyword.iskeyword(name) or name in FUNCTIONS:
        name = f"tag_{name}"
    while name in used_names:
        name += f"_{index + 1}"
    return name
