"""Converts a recording of `leeway serve` into a table of readings and of their actions."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data import recording
from leeway.data.labeling import NoTransitionError
from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS

_SEGMENT_COLUMN = "service.segment"
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"
# Keys that describe a historian's table, which a recording does not follow.
_TABLE_KEYS = {"time_unit", "day_first", "decimal", "encoding", "long_table"}
_SIGNAL_TABLE_KEYS = ("column", "value", "clock", "storage", "shift", "clip")
# Of the test for a late readback. All chosen empirically.
_LAG_COUNT = 3
_ROWS_PER_REGRESSOR = 10
_MAX_UNEXPLAINED_SHARE = 0.1
_MAX_RESIDUAL_RATIO = 2


class RecordingTable(NamedTuple):
    frame: pl.DataFrame  # Has a `dial` column, which is empty unless Leeway was in charge.
    table_task: Task  # Reads `frame`.
    task: Task  # The given one, or else the recording's.


def open_recording(
    path: Path, task: Task | None, start: tuple[int, float] | None = None
) -> RecordingTable:
    """Read a recording's directory, or one of its tables.

    Args:
        path: One for which `is_recording` holds.
        task: Its signals and actions must be in the recording. None selects the stored task.
        start: The segment and the seconds since 1970 of the first row to read. None reads all.
    """
    directory = path if path.is_dir() else path.parent
    manifest = recording.RecordingManifest.read(directory / recording.MANIFEST_NAME)
    task = task or manifest.task
    paths = sorted(directory.glob(recording.TABLE_PATTERN)) if path.is_dir() else [path]
    first_name = recording.format_table_name(*start) if start else ""
    tables = [
        _read_table(each, segment)
        for each in paths
        if (segment := recording.parse_segment(each)) and each.name >= first_name
    ]
    if not (tables := [table for table in tables if table is not None and len(table)]):
        raise NoTransitionError("it holds no rows yet. Let `leeway serve` run for longer.")
    # A table may have been copied beside itself, or sorted by another column.
    keys = [_SEGMENT_COLUMN, recording.TIME_COLUMN]
    frame = pl.concat(tables, how="diagonal").unique(keys, keep="first").sort(keys)
    if start:
        seconds = pl.col(recording.TIME_COLUMN).dt.epoch("us") / 1e6
        frame = frame.filter((pl.col(_SEGMENT_COLUMN) > start[0]) | (seconds > start[1] - 1e-5))
    constants = {name: x.value for name, x in task.setpoints.items() if x.value is not None}
    frame = frame.with_columns(**{x: pl.lit(y) for x, y in constants.items() if x not in frame})
    if missing := [name for name in [*task.signals, *task.actions] if name not in frame]:
        raise InputError(
            f"it has no signal {', '.join(missing)}. Omit --task, or use the recording's names."
        )
    period = manifest.task.period or np.inf
    return RecordingTable(_align_rows(frame, task, period), _build_table_task(task), task)


def open_trial_rows(
    path: Path, task: Task, start: tuple[int, float] | None
) -> tuple[pl.DataFrame, Task]:
    """Return the rows in which Leeway was in charge, and the task that reads them.

    The row after each is included, since it shows the outcome. See `open_recording` for the
    arguments.
    """
    frame, table_task, _ = open_recording(path, task, start)
    if "dial" not in frame:
        raise NoTransitionError("it has no period at a dial. Record in trial or control mode.")
    has_dial = pl.col("dial").is_not_null()
    return frame.filter(has_dial | has_dial.shift(fill_value=False)), table_task


def _read_table(path: Path, segment: int) -> pl.DataFrame | None:
    """Return the complete lines of one file, or None if it is empty."""
    text = path.read_bytes()
    if b"\n" not in text and b"\r" not in text:  # A crash came before the header was written.
        return None

    def build_error(cause: str) -> InputError:
        return InputError(
            f"{path.name} is not as `leeway serve` wrote it: {cause}. Restore or remove it."
        )

    try:
        frame = pl.read_csv(
            text,
            infer_schema=False,
            quote_char=None,
            truncate_ragged_lines=True,
            encoding="utf8-lossy",
        )
    except pl.exceptions.PolarsError:
        raise build_error("it is not a CSV table") from None
    words = recording.STATE_COLUMN, recording.STATUS_COLUMN, recording.MODE_COLUMN
    for name in (recording.TIME_COLUMN, recording.DIAL_COLUMN, *words):
        if name not in frame:
            raise build_error(f"its first line has no column {name} between commas")
    # The mode is the last cell, so a line that a crash cut short lacks it.
    complete = frame.with_columns(
        pl.col(recording.TIME_COLUMN).str.to_datetime(_TIME_FORMAT, time_unit="us", strict=False),
        pl.exclude(recording.TIME_COLUMN, *words).cast(pl.Float64, strict=False),
        pl.lit(segment).alias(_SEGMENT_COLUMN),
    ).drop_nulls([recording.TIME_COLUMN, recording.MODE_COLUMN])
    if len(frame) > 1 and not len(complete):
        raise build_error("no row has a mode and a time such as 2027-01-31T08:00:00.000000Z")
    return complete


def _align_rows(frame: pl.DataFrame, task: Task, period: float) -> pl.DataFrame:
    """Replace each readback by the action chosen on its row, and complete the setpoints."""
    seconds = frame[recording.TIME_COLUMN].dt.epoch("us").to_numpy() / 1e6
    follows = np.zeros(len(frame), bool)
    follows[1:] = (np.diff(frame[_SEGMENT_COLUMN].to_numpy()) == 0) & (
        np.diff(seconds) <= MAX_GAP_PERIODS * period
    )
    is_active = (
        (frame[recording.STATE_COLUMN] == recording.ACTIVE_STATE).fill_null(False).to_numpy()
    )

    def shift_back(values: np.ndarray) -> np.ndarray:
        return np.where(follows, np.roll(values, 1), np.nan)

    def shift_forward(values: np.ndarray) -> np.ndarray:
        return np.roll(np.where(follows, values, np.nan), -1)

    def get_written(column: str) -> np.ndarray:
        values = frame[column].to_numpy() if column in frame else np.full(len(frame), np.nan)
        return np.where(is_active, values, np.nan)

    columns = {name: frame[name].to_numpy() for name in [*task.signals, *task.actions]}
    demands = {name: get_written(name + recording.DEMAND_SUFFIX) for name in task.actions}
    # The plant's watchdog arms in the first period of a takeover.
    has_demand = np.isfinite(np.array([*demands.values()])).any(axis=0)
    is_remote = has_demand & follows & np.roll(has_demand, 1)
    offsets = {
        name: np.nan_to_num(get_written(name + recording.OFFSET_SUFFIX)) for name in task.setpoints
    }
    for name, offset in offsets.items():
        applied_offset = np.nan_to_num(shift_back(offset))
        if not _includes_offset(columns[name], applied_offset):
            columns[name] = columns[name] + applied_offset
    is_own_loop = ~has_demand & follows & ~np.roll(has_demand, 1)
    is_late = _is_readback_late(columns, task, is_own_loop)
    for name, demand in demands.items():
        next_readback = shift_forward(columns[name])
        remote_action = np.where(np.isnan(next_readback), demand, next_readback)
        own_action = next_readback if is_late else columns[name]
        columns[name] = np.where(is_remote, remote_action, own_action)
    for name, offset in offsets.items() if is_late else ():
        columns[name] = columns[name] + offset - np.nan_to_num(shift_back(offset))
    dials = np.where(is_remote, frame[recording.DIAL_COLUMN].to_numpy(), np.nan)
    columns = ({"dial": dials} if np.isfinite(dials).any() else {}) | columns
    return frame.select(recording.TIME_COLUMN, _SEGMENT_COLUMN).with_columns(
        pl.Series(name, values, nan_to_null=True) for name, values in columns.items()
    )


def _includes_offset(setpoints: np.ndarray, offsets: np.ndarray) -> bool:
    """Return whether the node of a setpoint shows its offset. Both arrays have shape [rows]."""
    # Differences over several rows allow for a plant that shows it a period sooner or later.
    changes, offset_changes = (x[_LAG_COUNT:] - x[:-_LAG_COUNT] for x in (setpoints, offsets))
    is_usable = (offset_changes != 0) & np.isfinite(changes)
    return not is_usable.any() or np.median(changes[is_usable] / offset_changes[is_usable]) > 0.5


def _is_readback_late(columns: dict[str, np.ndarray], task: Task, is_usable: np.ndarray) -> bool:
    """Return whether the plant's loop answers a row only in the next row's readback.

    A PLC's readback already answers the measurements beside it. A simulator that steps once a
    period shows the action that led to them. Then the earlier rows alone explain each move.

    Args:
        columns: [rows] for each signal and action.
        task: Names them.
        is_usable: [rows] The plant's own loop was in charge in this row and the one before.
    """
    signals, actions = (
        np.column_stack([columns[x] for x in y]) for y in (task.signals, task.actions)
    )
    count = task.measurement_count
    moves = actions - np.roll(actions, 1, axis=0)
    earlier = [np.roll(signals, lag, axis=0) for lag in range(1, _LAG_COUNT + 1)]
    # The present measurements come last.
    regressors = np.hstack(
        [*earlier, np.roll(moves, 1, axis=0), signals[:, count:], signals[:, :count]]
    )
    rows = np.isfinite(regressors.sum(axis=1) + moves.sum(axis=1))
    for lag in range(_LAG_COUNT):
        rows &= np.roll(is_usable, lag)
    if rows.sum() < _ROWS_PER_REGRESSOR * regressors.shape[1]:
        return False
    regressors, moves = (x[rows] - x[rows].mean(axis=0) for x in (regressors, moves))
    moves /= np.where(moves.any(axis=0), moves.std(axis=0), 1)
    late_residual, residual = (
        np.square(moves - x @ np.linalg.lstsq(x, moves)[0]).sum()
        for x in (regressors[:, :-count], regressors)
    )
    total = np.square(moves).sum()
    return bool(
        late_residual < _MAX_UNEXPLAINED_SHARE * total
        and late_residual <= _MAX_RESIDUAL_RATIO * residual + 1e-9 * total
    )


def _build_table_task(task: Task) -> Task:
    keys = task.model_dump(exclude=_TABLE_KEYS)
    for table in ("observations", "disturbances", "setpoints", "actions"):
        for spec in keys[table].values():
            for key in _SIGNAL_TABLE_KEYS:
                spec.pop(key, None)
    rule = task.validity_formula
    if rule and not rule.names <= {*task.signals, *task.actions}:
        keys["valid"] = None
    return Task.model_validate(keys | {"time": recording.TIME_COLUMN, "episode": _SEGMENT_COLUMN})
