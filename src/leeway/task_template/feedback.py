"""Applies the control-law recovery of `sysid` to the columns of a sample."""

from collections.abc import Sequence

import numpy as np

from leeway.data.log import Log
from leeway.data.signals import Action, Observation, Setpoint
from leeway.data.task import Task
from leeway.sysid.control_law import ControlLaw, estimate_control_law
from leeway.sysid.control_law.equation import LoopSeries, mark_unlimited_moves
from leeway.sysid.control_law.modes import mark_long_holds
from leeway.sysid.control_law.pairing import detect_feedback
from leeway.sysid.control_law.series import StoredSeries
from leeway.task_template.sample import SampleColumn, TableSample

_MIN_MOVE_SHARE = 0.005  # Of the rows. Chosen on public loops.
_MAX_MOVE_MEDIANS = 4
# Chi-squared: with a setpoint that moves, whose transients inflate it, and with a constant one.
_MIN_STATISTICS = 60.0, 46.0


def fit_loops(
    sample: TableSample,
    measurements: Sequence[SampleColumn],
    setpoints: Sequence[SampleColumn],
    actions: Sequence[SampleColumn],
) -> ControlLaw:
    """Return the loop of each of `actions`, which must not be constant, on the given signals."""
    readings = np.stack([x.values for x in (*measurements, *setpoints)], axis=1, dtype=np.float32)
    moves = np.stack([x.values for x in actions], axis=1, dtype=np.float32)
    task = Task(
        reward="0",
        period=sample.period,
        observations={x.name: Observation() for x in measurements},
        setpoints={x.name: Setpoint() for x in setpoints},
        actions={x.name: Action(min=x.values.min(), max=x.values.max()) for x in actions},
    )
    log = Log(
        task,
        readings=readings,
        actions=moves,
        applied=np.roll(moves, 1, axis=0),
        rewards=np.zeros(len(moves), np.float32),
        next_readings=np.roll(readings, -1, axis=0),
        has_next=~sample.ends,
        failures=np.zeros_like(sample.ends),
        ends=sample.ends,
    )
    return estimate_control_law(log)


def mark_free_moves(sample: TableSample, action: SampleColumn) -> np.ndarray:
    """Return [rows] the rows in which `action` is neither at an extreme nor in a long hold."""
    series = _build_series(sample, action)
    is_unlimited = mark_unlimited_moves(series, action.values.min(), action.values.max(), None)
    return is_unlimited & ~mark_long_holds(series)


def has_feedback(
    sample: TableSample, measurement: SampleColumn, setpoint: SampleColumn, action: SampleColumn
) -> bool:
    """Return whether the control error predicts the action's moves, by any law."""
    is_free, no_signals = mark_free_moves(sample, action), np.zeros((0, len(sample.ends)))
    series = LoopSeries(
        action=_build_series(sample, action),
        measurement=_build_series(sample, measurement),
        setpoint=setpoint.values,
        has_setpoint=True,
        disturbances=no_signals,
        other_signals=no_signals,
        is_unlimited=is_free,
    )
    # In manual mode an operator responds to the error too, but seldom.
    sizes = np.abs(series.action.changes)
    if np.mean(is_moving := is_free & (sizes > 0)) < _MIN_MOVE_SHARE:
        return False
    # A few large transients, as when several setpoints step at once, would dominate the test.
    is_small = sizes <= _MAX_MOVE_MEDIANS * np.median(sizes[is_moving])
    return detect_feedback(series, is_free & is_small, _MIN_STATISTICS[setpoint.is_constant])


def _build_series(sample: TableSample, column: SampleColumn) -> StoredSeries:
    return StoredSeries(column.values, np.roll(sample.ends, 1))
