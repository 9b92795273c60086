"""Measures a loop's error, oscillation and valve travel."""

from dataclasses import dataclass

import numpy as np

from leeway.diagnostics.stages import find_stages
from leeway.readers.tables.timestamps import SECONDS_PER_UNIT
from leeway.task_template.feedback import mark_free_moves
from leeway.task_template.pairing import CandidateLoop
from leeway.task_template.sample import TableSample

# An oscillation is regular if the mean interval between the autocorrelation's zero crossings
# exceeds three standard deviations. The other constants were chosen on simulated and public loops.
_INTERVAL_COUNT, _MIN_INTERVAL_COUNT = 10, 4
_REGULARITY_DEVIATIONS = 3
_MIN_PEAK_CORRELATION = 0.2  # After one period. Noise has regular crossings too.
_MIN_PEAK_SHARE = 0.1  # The same peak, relative to the variance before detrending.
_DETRENDING_WINDOWS = 0, 512, 128, 32  # Rows of a moving average. A drift hides the crossings.
_CLIPPING_QUANTILE = 0.99  # Of the error's size, so that a trip does not dominate.
_MIN_ACTIVE_ROWS = 20


@dataclass(frozen=True)
class LoopPerformance:
    """One loop of a table. The figures cover the rows in which its controller was acting."""

    measurement: str
    setpoint: str | None  # None: a constant that is in no column.
    action: str
    confirmed: bool
    active_share: float  # Of the rows: not in manual mode, at a limit or in a long hold.
    error: float | None  # The mean absolute error, in the measurement's unit.
    relative_error: float | None  # Divided by the measurement's mean magnitude.
    oscillation_period: float | None  # Seconds, or rows without times. None if there is none.
    travel: float | None  # The action's units per hour, or per row without times.


def measure_loop(sample: TableSample, loop: CandidateLoop) -> LoopPerformance:
    """Measure `loop`, which must have an action."""
    assert loop.action
    is_active = ~np.roll(sample.ends, 1) & (loop.mode.is_automatic if loop.mode else True)
    if not find_stages(loop.action.values):  # A staged action is mostly held, or at a limit.
        is_active &= mark_free_moves(sample, loop.action)
    error = relative_error = period = travel = None
    if is_active.sum() >= _MIN_ACTIVE_ROWS:
        error = float(np.abs(loop.errors[is_active]).mean())
        magnitude = float(np.abs(loop.measurement.values[is_active]).mean())
        relative_error = error / magnitude if magnitude else None
        period = estimate_oscillation_period(loop.errors, is_active)
        period = period and period * (sample.period or 1)
        travel = float(np.abs(np.diff(loop.action.values))[is_active[1:]].mean())
        travel *= SECONDS_PER_UNIT["h"] / sample.period if sample.period else 1
    return LoopPerformance(
        loop.measurement.name,
        loop.setpoint.name if loop.setpoint else None,
        loop.action.name,
        loop.is_confirmed,
        float(is_active.mean()),
        error,
        relative_error,
        period,
        travel,
    )


def estimate_oscillation_period(errors: np.ndarray, is_active: np.ndarray) -> float | None:
    """Return the period in rows, if the autocorrelation of `errors` crosses zero regularly.

    Args:
        errors: Shape [rows].
        is_active: [rows] The rows to use.
    """
    deviations = errors[is_active] - np.median(errors[is_active])
    limit = np.quantile(np.abs(deviations), _CLIPPING_QUANTILE)
    series = np.zeros(len(errors))
    series[is_active] = (clipped := deviations.clip(-limit, limit)) - clipped.mean()
    for window in _DETRENDING_WINDOWS:
        if window > len(series):
            continue
        trend = np.convolve(series, np.ones(window) / window, "same") if window else 0
        power = np.abs(np.fft.rfft((series - trend) * is_active, 2 * len(series))) ** 2
        covariances = np.fft.irfft(power)[: len(series) // 2]
        min_peak = max(_MIN_PEAK_CORRELATION * covariances[0], _MIN_PEAK_SHARE * series @ series)
        period = _find_regular_period(covariances)
        # Detrending gives a random walk a spurious period near the window's length.
        if period and period <= (window or np.inf) / 2 and covariances[round(period)] > min_peak:
            return period
    return None


def _find_regular_period(covariances: np.ndarray) -> float | None:
    """Return twice the interval between the zero crossings of `covariances`, if it is regular."""
    lags = np.flatnonzero(np.diff(covariances > 0))[: _INTERVAL_COUNT + 1]
    crossings = lags + covariances[lags] / (covariances[lags] - covariances[lags + 1])
    # The autocorrelation of a noisy oscillation decays, so only its first intervals are regular.
    for count in range(len(crossings), _MIN_INTERVAL_COUNT, -1):
        intervals = np.diff(crossings[:count])
        if intervals.mean() > max(_REGULARITY_DEVIATIONS * intervals.std(ddof=1), crossings[0]):
            return 2 * float(intervals.mean())
    return None
