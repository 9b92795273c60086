"""Estimates the sampling period from a table's times, and unwraps cyclic times."""

import numpy as np

SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
    "d": 86_400.0,
}
MAX_GAP_PERIODS = 1.5  # A longer interval is nearer to a skipped row, and ends the episode.
MIN_EPOCH_SECONDS = 1e8  # The year 1973. Smaller times count from a file's own start.
MAX_EPOCH_SECONDS = 9e9  # The year 2255. int64 nanoseconds overflow at 9.22e9 seconds.
# The next three are chosen empirically.
_MIN_WHOLE_PERIOD = 0.9  # Seconds. A longer period is rounded to whole seconds.
_ROUNDING_TOLERANCE = 0.02  # Relative to the period.
_MIN_ORDERED_FRACTION = 0.8  # Of the steps, in one direction. With fewer, the rows are shuffled.
# Seconds. The sampling periods that loggers offer.
COMMON_PERIODS = np.outer([1, 60, 3600], [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 24, 30]).ravel()
# A scan's interval is this quantile of the intervals, if that fraction of them are its multiples
# to within that many scans. These are chosen empirically.
_SCAN_QUANTILE, _MIN_MULTIPLE_FRACTION, _SCAN_TOLERANCE = 0.1, 0.9, 0.05


def compute_steps(times: np.ndarray) -> np.ndarray:
    """Return the differences between consecutive finite entries of `times`."""
    return np.diff(times[np.isfinite(times)])


def are_absolute_times(times: np.ndarray) -> bool:
    """Return whether `times` count from 1970, and not from a file's own start."""
    return bool(np.nanmax(times) >= MIN_EPOCH_SECONDS)


def estimate_interval(intervals: np.ndarray) -> float:
    """Return the mean of the intervals near the median, which cancels jitter and omits gaps."""
    median = float(np.median(intervals))
    near = intervals[np.abs(intervals - median) < median / 2]
    return float(near.mean()) if len(near) else median


def estimate_period(intervals: np.ndarray) -> float:
    """Return the typical interval, rounded to a plain number if one is within 2%."""
    mean = estimate_interval(intervals)
    rounded = round(mean) if mean > _MIN_WHOLE_PERIOD else float(f"{mean:.2g}")
    return float(rounded if abs(rounded - mean) <= _ROUNDING_TOLERANCE * mean else f"{mean:.3g}")


def find_scan_interval(intervals: np.ndarray) -> float | None:
    """Return a short and frequent interval of which nearly all are multiples, if there is one."""
    shortest = float(np.quantile(intervals, _SCAN_QUANTILE, method="lower"))
    if shortest <= 0:
        return None
    scan = estimate_period(intervals[np.abs(intervals - shortest) < shortest / 4])
    is_multiple = np.abs(intervals / scan - np.round(intervals / scan)) <= _SCAN_TOLERANCE
    return scan if is_multiple.mean() >= _MIN_MULTIPLE_FRACTION else None


def round_to_common_period(seconds: float) -> float:
    """Return the nearest period that loggers offer, or one significant digit of a short one."""
    if seconds < COMMON_PERIODS[0]:
        return float(f"{seconds:.1g}")
    return float(COMMON_PERIODS[np.abs(np.log(COMMON_PERIODS / seconds)).argmin()])


def estimate_step(times: np.ndarray) -> float:
    """Return the typical interval between distinct times, in any row order, or 0 if none."""
    steps = compute_steps(times)
    if not len(steps := steps[steps != 0]):
        return 0.0
    is_shuffled = max((steps > 0).mean(), (steps < 0).mean()) < _MIN_ORDERED_FRACTION
    return estimate_interval(compute_steps(np.unique(times)) if is_shuffled else np.abs(steps))


def count_irregular_steps(times: np.ndarray) -> int:
    """Count the steps that are gaps, or that run against the usual direction."""
    steps = compute_steps(times)
    if not len(steps := steps[steps != 0]):
        return 0
    ratios = steps / np.quantile(steps, 0.5, method="lower")
    return int(((ratios < 0) | (ratios > MAX_GAP_PERIODS)).sum())


def unwrap_times(times: np.ndarray, cycle: float) -> np.ndarray:
    """Continue times that restart every `cycle` seconds, if the rows are in either time order."""
    known = np.flatnonzero(np.isfinite(times))
    if not len(known) or times[known].max() >= cycle:
        return times
    steps = np.diff(times[known], prepend=times[known[0]])
    direction = -1 if (steps < 0).sum() > (steps > 0).sum() + 1 else 1
    forward_steps = direction * steps
    if ((forward_steps < 0) & (forward_steps >= -cycle / 2)).any():
        return times
    cycles = direction * np.cumsum(forward_steps < 0)
    times = times.copy()
    times[known] += cycle * (cycles - cycles.min())
    return times
