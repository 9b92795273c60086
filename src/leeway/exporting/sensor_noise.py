"""Estimate each measurement's noise, and how many repeats of a value imply a frozen sensor."""

import math
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log

_MAX_ROWS = 20_000  # Rows of the noise regression. Bounds the time spent on a long log.
_REGRESSION_LAGS = 3  # Rows of every signal and action that predict the next measurement.
_ROWS_PER_COEFFICIENT = 10  # Fewer rows would fit the noise itself.
_MAD_TO_STD = 1.4826  # For a normal distribution.
_MIN_NOISE_RATIO = 1e-3  # Of the median step. A smaller residual is rounding error.
_BLOCK_ROWS = 20  # Rows over which the local roughness is averaged.
_QUIET_QUANTILE = 0.05
_MIN_QUIET_RATIO = 0.25  # The quietest blocks' roughness, as a fraction of the noise estimate.
_MAX_WHITE_CURVATURE = 4  # Standard deviations. White noise has a median second difference of 1.7.
# The mean sign change between second differences: 0.46 for white noise, 0.33 for a random walk.
_MIN_WHITE_ALTERNATION = 0.3

_FALSE_TRIP_RATE = 1e-7  # Per row and sensor: the target for runs of chance repeats.
_MIN_FREEZE_ROWS = 12  # Leaves room for a live signal that is rounded more coarsely than the log.
# A freeze must trip within 30 rows. A rounded sensor meets that at a higher worst-case rate.
_DEADLINE_ROWS, _DEADLINE_FALSE_TRIP_RATE = 29, 3e-5
_MAX_FREEZE_ROWS = 200  # A sensor that needs more repeats than this is not checked.
_MIN_TAIL_RUNS = 30  # Runs needed to estimate the probability that a run continues.
_MAX_OUTAGES, _MIN_OUTAGE_ROWS = 3, 30  # So few runs of such length are logged sensor faults.
_MAX_OUTAGE_REPEAT_FRACTION = 1 / 3  # Of all rows. With more repeats, long runs are normal.
# Of the logged span. The first power of ten this far above the log may be full scale, like 100%.
_FULL_SCALE_MARGIN = 0.25


class SensorNoise(NamedTuple):
    """Each array has shape [measurements]: the observations, then the disturbances."""

    std: np.ndarray  # Plant units. 0 for a signal without persistent noise.
    is_white: np.ndarray  # Booleans. Otherwise the noise may be a nonlinear plant's response.
    freeze_rows: np.ndarray  # Consecutive repeats that imply a freeze, or infinity.
    benign_repeats: np.ndarray  # Repeats too common to suggest a freeze, or infinity.
    saturation_low: np.ndarray  # A value outside this interval may rest at a physical bound.
    saturation_high: np.ndarray


def estimate_sensor_noise(log: Log, exempt: np.ndarray) -> SensorNoise:
    """Return the noise statistics of the log's measurements.

    Args:
        log: The training log.
        exempt: Booleans of shape [measurements]. These signals are never checked for a freeze.
    """
    task = log.task
    residuals = _compute_residuals(log)
    std, repeat_probability = np.zeros(task.measurement_count), np.ones(task.measurement_count)
    freeze_rows, is_white = (
        np.full(task.measurement_count, math.inf),
        np.zeros(task.measurement_count, bool),
    )
    bounds = np.zeros((task.measurement_count, 2))
    for index in range(task.measurement_count):
        # In a wide log, each pass over a column that is not contiguous misses the CPU cache.
        values, next_values = log.readings[:, index].copy(), log.next_readings[:, index].copy()
        is_repeat = log.has_next & (values == next_values)
        bounds[index] = _find_saturation_bounds(log, index, values[is_repeat])
        if exempt[index]:
            continue
        is_interior = log.has_next & (bounds[index, 0] <= values) & (values <= bounds[index, 1])
        is_interior &= values != 0
        is_interior &= ~_find_outages(is_interior & is_repeat, log.ends)
        steps = (next_values - values)[is_interior].astype(float)
        std[index] = _estimate_std(steps, residuals[is_interior[:_MAX_ROWS], index])
        if std[index]:
            is_white[index] = _is_white_noise(steps, std[index])
            run_lengths = _count_repeat_runs(steps == 0, log.ends[is_interior])
            repeat_probability[index] = _estimate_repeat_probability(steps, run_lengths, std[index])
            freeze_rows[index] = _choose_freeze_rows(repeat_probability[index], run_lengths.max())

    # The held action stops updating while any observation may be freezing. Allow each enough
    # repeats that all are clear at the same time on at least half of the rows.
    is_tracked = np.isfinite(freeze_rows) & (
        np.arange(task.measurement_count) < len(task.observations)
    )
    benign_repeats = np.full(task.measurement_count, math.inf)
    benign_repeats[is_tracked] = np.floor(
        math.log(0.5 / max(is_tracked.sum(), 1)) / np.log(repeat_probability[is_tracked])
    )
    return SensorNoise(std, is_white, freeze_rows, benign_repeats, *bounds.T)


def _find_saturation_bounds(log: Log, index: int, repeated: np.ndarray) -> tuple[float, float]:
    """Return the interval that excludes the known and the possible physical bounds of a signal.

    Args:
        log: The training log.
        index: The signal's column.
        repeated: Its value in each transition that leaves it unchanged.
    """
    spec = [*log.task.signals.values()][index]
    logged_min, logged_max = (float(extremes[index]) for extremes in log.reading_range)
    magnitude = max(-logged_min, logged_max) + _FULL_SCALE_MARGIN * (logged_max - logged_min)
    full_scale = 10.0 ** math.ceil(math.log10(magnitude or 1))
    low = -full_scale if spec.min is None else spec.min
    high = full_scale if spec.max is None else spec.max
    # A rounded signal can repeat its extreme by chance, but not for long.
    if (repeated == logged_min).sum() >= _MIN_FREEZE_ROWS / 2:
        low = max(low, logged_min)
    if (repeated == logged_max).sum() >= _MIN_FREEZE_ROWS / 2:
        high = min(high, logged_max)
    # Far enough inside that the comparison survives the cast to float32.
    return low + 1e-6 * max(abs(low), 1e-20), high - 1e-6 * max(abs(high), 1e-20)


def _compute_residuals(log: Log) -> np.ndarray:
    """Return the residuals of an ARX model of the measurements, of shape [rows, measurements]."""
    rows = np.arange(min(len(log), _MAX_ROWS))
    width = len(log.task.signals) + len(log.task.actions)
    lags = int(np.clip(len(rows) // (_ROWS_PER_COEFFICIENT * width), 1, _REGRESSION_LAGS))
    window = log.get_windows(rows, lags)
    features = np.column_stack(
        [*(part.reshape(len(rows), -1) for part in window), log.actions[rows]]
    ).astype(float)
    features -= features.mean(axis=0)
    features /= np.where(features.any(axis=0), features.std(axis=0), 1).clip(min=1e-30)
    targets = (log.next_readings[rows] - log.readings[rows])[
        :, : log.task.measurement_count
    ].astype(float)
    targets -= targets.mean(axis=0)
    coefficients = np.linalg.lstsq(features.T @ features, features.T @ targets, rcond=1e-12)[0]
    return targets - features @ coefficients


def _estimate_std(steps: np.ndarray, residuals: np.ndarray) -> float:
    """Return the noise's standard deviation, or 0 unless the signal is noisy throughout."""
    block_count = (len(steps) - 1) // _BLOCK_ROWS
    if block_count < 3 or not len(residuals):
        return 0.0
    std = _MAD_TO_STD * np.median(np.abs(residuals - np.median(residuals)))
    curvature = np.diff(steps)[: block_count * _BLOCK_ROWS].reshape(block_count, _BLOCK_ROWS)
    roughness = np.sqrt(np.square(curvature).mean(axis=1))
    quiet_roughness = np.quantile(roughness, _QUIET_QUANTILE)
    is_unexplained = std > _MIN_NOISE_RATIO * np.median(np.abs(steps))
    # Rare large steps, as in a disturbance, inflate the residuals but not the median roughness.
    std = min(std, np.median(roughness) / 2)
    return float(std) if is_unexplained and quiet_roughness > _MIN_QUIET_RATIO * std else 0.0


def _is_white_noise(steps: np.ndarray, std: float) -> bool:
    """Return whether noise dominates the steps' differences, and alternates as white noise does."""
    curvature = np.diff(steps)
    turns = np.sign(curvature[1:] * curvature[:-1])
    is_dominant = np.median(np.abs(curvature)) < _MAX_WHITE_CURVATURE * std
    return bool(is_dominant and turns.sum() < -_MIN_WHITE_ALTERNATION * np.abs(turns).sum())


def _label_runs(is_repeat: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return each transition's run index. A run starts at each change and each episode start."""
    return np.cumsum(~is_repeat | np.roll(ends, 1))


def _count_repeat_runs(is_repeat: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the number of repeats in each run."""
    return np.bincount(_label_runs(is_repeat, ends), weights=is_repeat)


def _find_outages(is_repeat: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Mark the transitions of a few long runs in a signal that otherwise seldom repeats."""
    if np.count_nonzero(is_repeat) < _MIN_OUTAGE_ROWS:
        return np.zeros_like(is_repeat)
    is_long = _count_repeat_runs(is_repeat, ends) >= _MIN_OUTAGE_ROWS
    if is_long.sum() > _MAX_OUTAGES or is_repeat.mean() > _MAX_OUTAGE_REPEAT_FRACTION:
        return np.zeros_like(is_repeat)
    return is_long[_label_runs(is_repeat, ends)]


def _estimate_repeat_probability(steps: np.ndarray, run_lengths: np.ndarray, std: float) -> float:
    """Return the probability of one more repeat, under the conditions that favor it most."""
    resolution = np.abs(steps[steps != 0]).min()
    # A constant true value in the middle of a rounding interval. `std` includes the rounding error.
    analog_std = math.sqrt(max(std**2 - resolution**2 / 12, 1e-6 * std**2))
    mid_interval = math.erf(resolution / (2 * math.sqrt(2) * analog_std))
    survivors = np.bincount(run_lengths.astype(int))[::-1].cumsum()[::-1]  # Runs of length >= k.
    remaining_repeats = survivors[::-1].cumsum()[::-1]
    is_reliable = survivors[:-1] >= _MIN_TAIL_RUNS
    tail = (remaining_repeats[1:] / remaining_repeats[:-1])[is_reliable].max(initial=0)
    return float(np.clip(max(mid_interval, tail), 1e-9, 1 - 1e-9))


def _choose_freeze_rows(repeat_probability: float, longest_run: float) -> float:
    chance_rows = math.ceil(math.log(_FALSE_TRIP_RATE) / math.log(repeat_probability))
    rows = max(chance_rows, math.ceil(1.5 * longest_run), _MIN_FREEZE_ROWS)
    is_deadline_safe = repeat_probability**_DEADLINE_ROWS <= _DEADLINE_FALSE_TRIP_RATE
    if is_deadline_safe and longest_run < _DEADLINE_ROWS:
        return min(rows, _DEADLINE_ROWS)
    return rows if rows <= _MAX_FREEZE_ROWS else math.inf
