"""Irregular clocks: truncated stamps, event rows, and the hour that daylight saving repeats."""

from collections.abc import Sequence

import numpy as np

from leeway.data.task import is_same_period
from leeway.readers.tables.timestamps import (
    MAX_GAP_PERIODS,
    MIN_EPOCH_SECONDS,
    SECONDS_PER_UNIT,
    compute_steps,
)

_HOUR, _DAY = SECONDS_PER_UNIT["h"], SECONDS_PER_UNIT["d"]
_RESOLUTIONS = np.array([0.001, 0.01, 0.1, 1, 60])  # Seconds. What stamps are truncated to.
_FIRST_SUNDAY = 3 * _DAY  # 1970-01-04.
_LATEST_CLOCK_CHANGE = 4 * _HOUR  # After Sunday's midnight.
# These are chosen empirically.
_MIN_STAMP_COUNT = 10
_MIN_DISTINCT_FRACTION = 0.2  # Of the rows that repeat a stamp. With fewer, they are duplicates.
_MAX_BACKWARD_FRACTION = 0.02  # Of the steps between stamps. With more, the rows are shuffled.
_MAX_BREAK_FRACTION = 0.2  # Of the stamps.
_MIN_UNJITTERED_RATE = 1.1  # Rows per stamp. Below it, only jitter explains a repeated stamp.
_SMOOTHING_STAMPS = 10
_MAX_SMOOTHED_JITTER = 0.3  # Periods.
# Ratios of a signal's mean change over one row to that over one stamp.
_MAX_MEDIAN_CHANGE_RATIO, _MAX_CHANGE_RATIO = 0.9, 1.25
_MAX_EVENT_INTERVAL = 0.75  # Periods. An event row is at least this close to another row.
_MIN_EVENT_OFFSET, _MAX_EVENT_OFFSET = 0.002, 0.2  # Periods. They bound 4 times the jitter.


def is_descending(times: np.ndarray) -> bool:
    steps = compute_steps(times)
    return bool((steps < 0).sum() > (steps > 0).sum())


def repair_truncated_times(
    times: np.ndarray, columns: Sequence[np.ndarray], period: float | None
) -> np.ndarray:
    """Restore the spacing of periodic rows whose stamps were cut to seconds or minutes.

    Args:
        times: [rows] Finite, in the order of the file, which tells rows of one stamp apart.
        columns: The signals, each of shape [rows].
        period: The task's period, if it has one.

    Returns:
        [rows] `times` itself if truncation does not explain the repeated stamps. Otherwise new
        times, with NaN for the rows whose position is unknown because rows near them are absent.
    """
    steps = np.diff(times)
    if not (is_tied := steps == 0).any() or (~is_tied).sum() < _MIN_STAMP_COUNT:
        return times
    if is_descending(times):
        return repair_truncated_times(times[::-1], [x[::-1] for x in columns], period)[::-1]
    resolution = float(np.quantile(steps[steps > 0], 0.25, method="lower"))
    is_distinct = np.any(
        [~np.isclose(x[1:][is_tied], x[:-1][is_tied], 0, 0, equal_nan=True) for x in columns],
        axis=0,
    )
    if (
        not np.isclose(resolution, _RESOLUTIONS, rtol=1e-3, atol=0).any()
        or is_distinct.mean() < _MIN_DISTINCT_FRACTION
        or (steps[~is_tied] < 0).mean() > _MAX_BACKWARD_FRACTION
    ):
        return times
    counts = np.diff(np.flatnonzero(np.append(True, ~is_tied)), append=len(times))
    if not (found := _find_breaks(counts, np.round(steps[~is_tied] / resolution))):
        return times
    rate, is_break, is_incomplete = found
    row_period = resolution / rate
    is_stated = period is not None and is_same_period(row_period, period)
    if rate >= MAX_GAP_PERIODS and not is_stated and not _are_continuous(columns, round(rate)):
        return times
    is_start = np.append(True, np.zeros(len(steps), bool))
    is_start[1:][~is_tied] = is_break
    repaired = _smooth_times(times, is_start, row_period, _SMOOTHING_STAMPS * round(rate))
    intervals = np.diff(repaired) / row_period
    if (np.abs(intervals[~is_start[1:]] - 1) > _MAX_SMOOTHED_JITTER).any():
        return times
    is_unknown = np.repeat(is_incomplete, counts)
    is_unknown[1:] |= is_start[1:] & (steps > 0) & (intervals <= MAX_GAP_PERIODS)
    return np.where(is_unknown, np.nan, np.round(repaired + (resolution - row_period) / 2, 6))


def _find_breaks(
    counts: np.ndarray, ticks: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray] | None:
    """Tell absent rows from jitter, which moves a row from one stamp to the next.

    Args:
        counts: [stamps] The rows of each stamp.
        ticks: [stamps - 1] The step to the next stamp, in units of the resolution.

    Returns:
        The rows per tick, [stamps - 1] whether rows are absent before the next stamp, and
        [stamps] whether they are absent within it. None if the rows are not periodic.
    """
    typical_count = np.quantile(counts, 0.5, method="lower")
    is_gap = (ticks < 1) | (ticks > (2 if typical_count == 1 else 1))
    is_edge = np.append(True, is_gap) | np.append(is_gap, True)
    if not (is_full := (~is_edge & (counts >= typical_count - 1))[:-1]).any():
        return None
    rate = float(counts[:-1][is_full].sum() / ticks[is_full].sum())
    surplus = np.zeros(2 * len(counts) - 1)  # Of rows: in each stamp, then between it and the next.
    surplus[::2] = counts - max(1, int(rate + 0.05))
    surplus[::2][is_edge] = np.maximum(surplus[::2][is_edge], 0)
    surplus[1::2] = np.where(is_gap, -np.inf, 1 - ticks)
    uneven = np.flatnonzero(surplus)
    padded = np.pad(surplus[uneven], 1)
    neighbors = np.array([padded[:-2], padded[2:]])
    is_jitter = (padded[1:-1] == -1) & (neighbors > 0).any(axis=0) & (neighbors != -1).all(axis=0)
    is_absent = surplus < 0
    is_absent[uneven[is_jitter]] = False
    is_incomplete = is_absent[::2]
    is_break = is_absent[1::2] | is_incomplete[:-1] | is_incomplete[1:]
    is_explained = rate >= _MIN_UNJITTERED_RATE or is_jitter.any()
    if not is_explained or is_break.mean() > _MAX_BREAK_FRACTION:
        return None
    return rate, is_break, is_incomplete


def _are_continuous(columns: Sequence[np.ndarray], rows_per_stamp: int) -> bool:
    """Return whether the rows of a stamp are successive, and not those of several units."""
    ratios = []
    for values in columns:
        values = np.where(np.isfinite(values), values, np.nan).astype(float)
        over_row, over_stamp = (
            np.nansum(np.abs(values[lag:] - values[:-lag])) for lag in (1, rows_per_stamp)
        )
        if over_row:
            ratios.append(over_row / over_stamp if over_stamp else np.inf)
    return bool(
        ratios and np.median(ratios) < _MAX_MEDIAN_CHANGE_RATIO and max(ratios) < _MAX_CHANGE_RATIO
    )


def _smooth_times(
    times: np.ndarray, is_start: np.ndarray, period: float, window: int
) -> np.ndarray:
    """Replace each time's offset from an even spacing with its moving average in its segment."""
    rows, starts = np.arange(len(times)), np.flatnonzero(is_start)
    segments = np.cumsum(is_start) - 1
    start, stop = starts[segments], np.append(starts[1:], len(times))[segments]
    even = times[start] + period * (rows - start)
    sums = np.append(0, np.cumsum(times - even))
    low = np.clip(rows - window // 2, start, np.maximum(start, stop - window))
    high = np.minimum(low + window, stop)
    return even + (sums[high] - sums[low]) / (high - low)


def mark_event_rows(times: np.ndarray, period: float) -> np.ndarray:
    """Mark the extra rows between two periodic ones. `times`, of shape [rows], is sorted."""
    intervals = np.diff(times)
    if not (intervals < _MAX_EVENT_INTERVAL * period).any():
        return np.zeros(len(times), bool)
    jitter = np.quantile(np.abs(intervals - period), 0.4)
    tolerance = np.clip(4 * jitter, _MIN_EVENT_OFFSET * period, _MAX_EVENT_OFFSET * period)
    is_periodic = np.any(
        [
            times.searchsorted(times + x + tolerance) > times.searchsorted(times + x - tolerance)
            for x in (-period, period)
        ],
        axis=0,
    )
    previous = np.maximum.accumulate(np.where(is_periodic, times, -np.inf))
    following = np.minimum.accumulate(np.where(is_periodic, times, np.inf)[::-1])[::-1]
    return ~is_periodic & (np.abs(following - previous - period) <= _MAX_EVENT_OFFSET * period)


def find_repeated_hours(times: np.ndarray) -> np.ndarray:
    """Return the start of each hour of a Sunday night in which local `times` go back."""
    steps = np.diff(times)
    if not len(steps) or (steps < 0).mean() > _MAX_BACKWARD_FRACTION:
        return np.zeros(0)
    restarts = times[1:][(steps <= -_HOUR / 6) & (steps >= -_HOUR)]
    is_sunday_night = (restarts - _FIRST_SUNDAY) % (7 * _DAY) < _LATEST_CLOCK_CHANGE
    return (restarts - restarts % _HOUR)[is_sunday_night & (restarts >= MIN_EPOCH_SECONDS)]


def mark_superseded_samples(times: np.ndarray, repeated_hours: np.ndarray) -> np.ndarray:
    """Mark the samples of a repeated hour that sorting would put after more recent ones.

    Args:
        times: [samples] Local times, oldest first.
        repeated_hours: From `find_repeated_hours`.
    """
    is_superseded = np.zeros(len(times), bool)
    for start in repeated_hours:
        within = np.flatnonzero((start <= times) & (times < start + _HOUR))
        is_superseded[within] = times[within] > np.minimum.accumulate(times[within][::-1])[::-1]
    return is_superseded
