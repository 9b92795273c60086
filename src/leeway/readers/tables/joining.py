"""Brings the columns of one or several tables to common rows, resampling them where needed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.labeling import NoTransitionError
from leeway.data.log import SignalStorage
from leeway.errors import InputError
from leeway.readers.tables.cells import Cells, ParsedColumn, ParsedTable, RowIndex
from leeway.readers.tables.clocks import repair_truncated_times
from leeway.readers.tables.column_requests import ColumnRequest, TaskColumns
from leeway.readers.tables.resampling import (
    OrderedStream,
    Stream,
    order_streams,
    resample_streams,
)
from leeway.readers.tables.storage import Role, infer_storage
from leeway.readers.tables.time_column import Times, choose_utc
from leeway.readers.tables.timestamps import (
    MAX_EPOCH_SECONDS,
    MAX_GAP_PERIODS,
    MIN_EPOCH_SECONDS,
    SECONDS_PER_UNIT,
    estimate_step,
)

_MIN_DOWNSAMPLING_RATIO = 1.9  # Below it, the samples would be unevenly spaced among the rows.
_MAX_CONFLICT_FRACTION = 0.25  # Of a signal's times. Chosen empirically.
_EPISODE_SEPARATION = 10 * SECONDS_PER_UNIT["d"]  # On the time axis that strings episodes together.
_DETECTION_ROWS = 200_000


class JoinedColumns(NamedTuple):
    index: RowIndex
    cells: dict[str, Cells]  # By the key of the request.
    storage: tuple[SignalStorage, ...] = ()  # Empty unless the columns were resampled.


def join_tables(tables: Sequence[ParsedTable], request: TaskColumns) -> JoinedColumns:
    """Return a wide table's own rows if every signal is sampled in them, and else resample."""
    parts: dict[str, list[ParsedColumn]] = {}
    for table in tables:
        for key, column in table.columns.items():
            parts.setdefault(key, []).append(column)
    for key, columns in parts.items():
        if all(np.isnan(x.cells.values).all() for x in columns):
            remedy = f"Correct the task's column for {request.requests[key].owner}"
            if not tables[0].is_wide:
                remedy += ', or list the valid qualities as long_table = { good = ["CODE"] }'
            raise InputError(f"{columns[0].label} holds no number. {remedy}.")
    if len(tables) > 1 or len({id(x.index) for (x, *_) in parts.values()}) > 1:
        return _resample_columns(parts, request)
    index, cells = (
        next(iter(parts.values()))[0].index,
        {key: x.cells for key, (x,) in parts.items()},
    )
    if index.times is None:
        return JoinedColumns(index, cells)
    order = _order_rows(index)
    is_sparse = {key: _is_sparse(x.take(order), request.requests[key]) for key, x in cells.items()}
    for key in (x for x in cells if request.requests[x].is_text and not is_sparse[x]):
        cells[key] = replace(cells[key], is_empty=np.zeros(len(index.rows), bool))
    period, repaired = request.task.period, _repair_times(index, cells, request)
    if not any(is_sparse.values()) and not (
        period and 0 < _MIN_DOWNSAMPLING_RATIO * estimate_step(repaired.seconds) <= period
    ):
        return JoinedColumns(index._replace(times=repaired), cells)
    parts = {key: [x._replace(cells=cells[key])] for key, (x,) in parts.items()}
    return _resample_columns(parts, request)


def _order_rows(index: RowIndex) -> np.ndarray:
    """Return the positions of the first timed rows, by episode and time."""
    assert index.times is not None
    seconds = index.times.seconds[:_DETECTION_ROWS]
    keys = [] if index.episodes is None else [_encode_episodes(index.episodes)[:_DETECTION_ROWS]]
    order = np.lexsort([seconds, *keys])
    return order[np.isfinite(seconds[order])]


def _encode_episodes(episodes: pl.Series) -> np.ndarray:
    return episodes.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()


def _is_sparse(cells: Cells, request: ColumnRequest) -> bool:
    """Return whether a wide table's column, in time order, is stored less often than its rows."""
    if request.storage == "on_change":
        return True
    if not len(stored := np.flatnonzero(~cells.is_empty)) or len(stored) == len(cells.values):
        return False
    values = cells.values[stored]
    if request.is_text and stored[0] and (values == values[0]).all():
        return False  # It marks single rows, and is otherwise empty.
    storage = infer_storage(stored.astype(float), values, request.role, 1, request.storage)
    return storage.is_on_change or storage.interval > MAX_GAP_PERIODS


def _repair_times(index: RowIndex, cells: Mapping[str, Cells], request: TaskColumns) -> Times:
    assert index.times is not None
    seconds = index.times.seconds
    if not (np.diff(seconds) == 0).any():
        return index.times
    order = np.flatnonzero(np.isfinite(seconds))
    if index.episodes is not None:  # Rows of several episodes may alternate.
        order = order[np.argsort(_encode_episodes(index.episodes)[order], kind="stable")]
    columns = [x.values[order] for x in cells.values()]
    seconds = seconds.copy()
    seconds[order] = repair_truncated_times(seconds[order], columns, request.task.period)
    return index.times._replace(seconds=seconds)


class _EpisodeAxis(NamedTuple):
    """One time axis on which the episodes follow each other, though their own times may restart."""

    labels: pl.Series
    starts: np.ndarray  # [episodes] On the axis.
    offsets: np.ndarray  # [episodes] From an episode's own time to the axis.

    @classmethod
    def from_columns(cls, columns: Sequence[ParsedColumn]) -> _EpisodeAxis:
        samples = pl.concat(
            pl.DataFrame({"label": x.index.episodes, "time": _get_times(x).seconds})
            for x in columns
        )
        spans = samples.group_by("label").agg(first=pl.min("time"), last=pl.max("time"))
        spans = spans.sort("first", pl.col("label").cast(pl.String))
        lengths = (spans["last"] - spans["first"]).to_numpy().round() + _EPISODE_SEPARATION
        starts = np.cumsum(lengths) - lengths
        return cls(spans["label"], starts, starts - spans["first"].to_numpy())

    def convert_times(self, column: ParsedColumn) -> np.ndarray:
        assert column.index.episodes is not None
        offsets = column.index.episodes.replace_strict(self.labels, pl.Series(self.offsets))
        return _get_times(column).seconds + offsets.to_numpy()


def _resample_columns(
    parts: Mapping[str, Sequence[ParsedColumn]], request: TaskColumns
) -> JoinedColumns:
    task = request.task
    all_times = [_get_times(x) for columns in parts.values() for x in columns]
    is_zoned = choose_utc(all_times)
    columns = {key: _concatenate_samples(x, is_zoned) for key, x in parts.items()}
    for column in columns.values():
        if not len(column.index.rows):
            raise InputError(f"{column.label} has no value with a time. Check its time column.")
    axis = _EpisodeAxis.from_columns([*columns.values()]) if task.episode else None
    streams = {
        key: Stream(
            axis.convert_times(x) if axis else _get_times(x).seconds,
            x.cells.values,
            request.requests[key].role,
            request.requests[key].storage,
        )
        for key, x in columns.items()
    }
    ordered = order_streams(streams, task.period)
    _check_streams(ordered, columns, request)
    times, indices = resample_streams(ordered, task.period, axis.starts if axis else None)
    if len(times) < 2 and task.period:
        raise NoTransitionError(
            f"it spans under two rows at the task's period of {task.period:g} s. Correct the "
            "period, or export a longer span."
        )
    storage = tuple(
        _summarize_storage(request.requests[key].owner, columns[key], ordered[key], indices[key])
        for key in columns
    )
    rows = _find_common_rows(indices, columns, request)
    times, indices, episodes = times[rows], {key: x[rows] for key, x in indices.items()}, None
    if axis:
        positions = np.maximum(axis.starts.searchsorted(times + 1, "right") - 1, 0)
        times, episodes = times - axis.offsets[positions], axis.labels.gather(positions)
    cells = {key: x.cells.take(indices[key]) for key, x in columns.items()}
    for key, taken in cells.items():
        taken.values[indices[key] < 0], taken.is_word[indices[key] < 0] = np.nan, False
    key = next(iter(columns))
    nearest = columns[key].index._replace(episodes=None).take(np.maximum(indices[key], 0))
    assert nearest.times is not None
    is_date_certain = all(x.is_date_certain for x in all_times)
    joined_times = Times(times, is_date_certain, nearest.times.utc_offsets)
    return JoinedColumns(RowIndex(nearest.rows, joined_times, episodes), cells, storage)


def _get_times(column: ParsedColumn) -> Times:
    assert column.index.times is not None
    return column.index.times


def _concatenate_samples(parts: Sequence[ParsedColumn], is_zoned: bool) -> ParsedColumn:
    """Return the stored samples of one key from all of its tables, the earliest table first."""
    samples = []
    for index, cells, label in parts:
        assert index.times is not None
        is_sample = ~cells.is_empty & np.isfinite(index.times.seconds)
        if index.episodes is not None:
            is_sample &= index.episodes.is_not_null().to_numpy()
        kept = slice(None) if is_sample.all() else np.flatnonzero(is_sample)
        samples.append(ParsedColumn(index.take(kept), cells.take(kept), label))
    samples.sort(key=lambda x: _get_times(x).seconds.min(initial=np.inf))
    times = [*map(_get_times, samples)]
    episodes = [x.index.episodes for x in samples if x.index.episodes is not None]
    offsets = [x.utc_offsets for x in times if x.utc_offsets is not None]
    index = RowIndex(
        np.concatenate([x.index.rows for x in samples]),
        Times(np.concatenate([x.seconds for x in times]), utc_offsets=np.concatenate(offsets))
        if is_zoned
        else Times(np.concatenate([x.to_local() for x in times])),
        pl.concat(episodes) if episodes else None,
    )
    return ParsedColumn(index, Cells.concatenate([x.cells for x in samples]), samples[0].label)


def _check_streams(
    streams: Mapping[str, OrderedStream], columns: Mapping[str, ParsedColumn], request: TaskColumns
) -> None:
    for key, stream in streams.items():
        if stream.is_conflict.mean() > _MAX_CONFLICT_FRACTION and stream.is_conflict.sum() > 1:
            row = columns[key].index.rows[stream.indices[stream.is_conflict.argmax()]]
            raise InputError(
                f"{columns[key].label} has several different values at "
                f"{stream.is_conflict.mean():.0%} of its times, such as that of row {row}. Give "
                'the task the episode column or long_table = { tag = "UNIT + TAG" }, or export '
                "finer times."
            )
    observations = [x.storage for x in streams.values() if x.storage.role is Role.OBSERVATION]
    if (period := request.task.period) and not any(x.is_on_change for x in observations):
        interval = min(x.interval for x in observations)
        if period < _MIN_DOWNSAMPLING_RATIO * interval < np.inf:
            request.task.with_period(interval)  # Raises if the two differ.


def _find_common_rows(
    indices: Mapping[str, np.ndarray], columns: Mapping[str, ParsedColumn], request: TaskColumns
) -> slice:
    """Return the rows from the first with every signal to the last with all but the actions."""
    is_complete = np.all([x >= 0 for x in indices.values()], axis=0)
    if not is_complete.any():
        spans = {key: _get_times(x).seconds for key, x in columns.items()}
        latest = max(spans, key=lambda key: spans[key].min())
        sampled = [key for key in spans if request.requests[key].role is not Role.STATUS]
        earliest = min(sampled, key=lambda key: spans[key].max())
        raise NoTransitionError(
            f"its signals have no time in common: {request.requests[latest].owner} starts at "
            f"{_format_time(spans[latest].min())}, and {request.requests[earliest].owner} ends at "
            f"{_format_time(spans[earliest].max())}. Export the same span of each, in one zone."
        )
    readings = [x for key, x in indices.items() if request.requests[key].role is not Role.ACTION]
    has_readings = np.all([x >= 0 for x in readings], axis=0)
    last_row = np.flatnonzero(is_complete)[-1]
    return slice(
        is_complete.argmax(), last_row + 1 + has_readings[last_row + 1 : last_row + 2].sum()
    )


def _format_time(seconds: float) -> str:
    if MIN_EPOCH_SECONDS <= seconds < MAX_EPOCH_SECONDS:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    return f"{seconds:g} s"


def _summarize_storage(
    name: str, column: ParsedColumn, stream: OrderedStream, indices: np.ndarray
) -> SignalStorage:
    values = column.cells.values[stream.indices].astype(float)
    good, held = values[np.isfinite(values)], column.cells.values[indices[indices >= 0]]
    held = held[np.isfinite(held)].astype(float)
    steps = np.abs(np.diff(good))
    with np.errstate(all="ignore"):
        spread = held.std() if len(held) else 0
        relative_step = np.median(steps[steps > 0]) / spread if spread and steps.any() else 0
    return SignalStorage(
        name,
        column.label,
        interval=None if stream.storage.is_on_change else stream.storage.interval,
        sample_count=len(values),
        bad_count=len(values) - len(good),
        row_count=len(indices),
        fresh_count=int(((np.diff(indices, prepend=-1) != 0) & (indices >= 0)).sum()),
        missing_count=len(indices) - len(held),
        relative_step=float(relative_step),
    )
