"""Finds the period of a table's sorted rows, and the rows that do not keep to it."""

from typing import NamedTuple

import numpy as np

from leeway.data.labeling import NoTransitionError
from leeway.errors import InputError
from leeway.readers.tables.clocks import mark_event_rows
from leeway.readers.tables.timestamps import (
    MAX_GAP_PERIODS,
    estimate_period,
    find_scan_interval,
    round_to_common_period,
)

# These limits are chosen empirically.
# Periods. Rows this close have no reliable order, as at the end of daylight saving time.
_NEAR_DUPLICATE_PERIODS = 0.5
_MAX_NEAR_DUPLICATE_FRACTION = 0.25  # Of the rows.
_SEGMENT_ROWS = 20  # Rows over which the mean interval is compared with the period.
_SEGMENT_PERIOD_TOLERANCE = 0.1  # Relative to the period.
_MAX_OFF_PERIOD_FRACTION = 0.05  # Of the segments.
_MAX_THINNED_MODE_FRACTION = 0.5  # Of the intervals. With more equal ones, rows are not thinned.


class Spacing(NamedTuple):
    period: float  # Seconds.
    is_event: np.ndarray  # [rows] An extra row between two periodic ones.
    # These are over the rows that are no events.
    is_linked: np.ndarray  # [rows - 1] The next row follows in the same episode, without a gap.
    is_near_duplicate: np.ndarray  # [rows] A row's time nearly equals a neighbor's.
    gap_count: int


def analyze_spacing(
    times: np.ndarray, is_same_episode: np.ndarray, is_valid: np.ndarray, row_numbers: np.ndarray
) -> Spacing:
    """Estimate the sampling period, and find the events, gaps and near-duplicate times.

    Args:
        times: [rows] Seconds, sorted within each episode.
        is_same_episode: [rows - 1] The next row belongs to the same episode.
        is_valid: [rows] By the task's `valid` rule. The clock may stand still in other rows.
        row_numbers: [rows] For error messages.
    """
    if not is_same_episode.any():
        raise NoTransitionError("it holds no transition. Give episodes of several rows.")
    if not (is_same_episode & is_valid[:-1] & is_valid[1:]).any():
        is_valid = np.ones_like(is_valid)
    intervals = np.diff(times)
    period = _estimate_row_period(intervals[is_same_episode & is_valid[:-1] & is_valid[1:]])
    is_event = np.zeros(len(times), bool)
    if period:
        steps = np.where(is_same_episode, intervals, 10 * period)  # Any gap separates episodes.
        is_event = mark_event_rows(np.append(0, np.cumsum(steps)), period)
    if is_event.any():
        intervals, is_same_episode = np.diff(times[~is_event]), is_same_episode[~is_event[:-1]]
        is_valid, row_numbers = is_valid[~is_event], row_numbers[~is_event]
        period = _estimate_row_period(intervals[is_same_episode & is_valid[:-1] & is_valid[1:]])
    is_timed = is_same_episode & is_valid[:-1] & is_valid[1:]
    is_short = intervals <= _NEAR_DUPLICATE_PERIODS * period
    is_near_duplicate = np.append(is_timed & is_short, False) | np.append(
        False, is_timed & is_short
    )
    if is_near_duplicate.sum() > _MAX_NEAR_DUPLICATE_FRACTION * is_valid.sum():
        raise _build_spacing_error(intervals, is_timed, is_short, row_numbers)
    is_gap = is_same_episode & (intervals > MAX_GAP_PERIODS * period)
    is_linked = is_same_episode & ~is_gap & ~is_short
    _require_constant_period(intervals[is_linked & is_timed], period)
    return Spacing(period, is_event, is_linked, is_near_duplicate, int(is_gap.sum()))


def _estimate_row_period(intervals: np.ndarray) -> float:
    """Return the usual interval or, if most rows are absent, that between adjacent ones."""
    period = estimate_period(intervals)
    is_usual = np.abs(intervals - period) < _SEGMENT_PERIOD_TOLERANCE * period
    if is_usual.mean() < _MAX_THINNED_MODE_FRACTION and intervals.min() > 0:
        scan = find_scan_interval(intervals) or period
        return scan if MAX_GAP_PERIODS * scan <= period else period
    return period


def _build_spacing_error(
    intervals: np.ndarray, is_timed: np.ndarray, is_short: np.ndarray, row_numbers: np.ndarray
) -> InputError:
    is_tied = is_timed & (intervals == 0)
    if 2 * is_tied.sum() > (is_timed & is_short).sum():
        first_row, second_row = row_numbers[is_tied.argmax() :][:2]
        return InputError(
            f"{is_tied.sum() / is_timed.sum():.0%} of its rows, such as {first_row} and "
            f"{second_row}, have the time of the row before but other values. If they are of "
            "several units, give the task the episode column. If the stamps are cut short, give "
            'period or time = "DATE + TIME", or export finer ones.'
        )
    low, median, high = np.quantile(intervals[is_timed], [0.1, 0.5, 0.9])
    return InputError(
        f"its rows are unevenly spaced, mostly {low:.3g} to {high:.3g} s apart. To resample them, "
        f"add period = {round_to_common_period(3 * median):g} to the task, or storage = "
        '"on_change" to each signal that is written only when it changes.'
    )


def _require_constant_period(intervals: np.ndarray, period: float) -> None:
    """Refuse a change of sampling rate, which, unlike jitter, shifts a segment's mean interval."""
    interval_count = len(intervals) // _SEGMENT_ROWS * _SEGMENT_ROWS
    means = intervals[:interval_count].reshape(-1, _SEGMENT_ROWS).mean(axis=1)
    is_off_period = np.abs(means - period) > _SEGMENT_PERIOD_TOLERANCE * period
    if is_off_period.sum() > _MAX_OFF_PERIOD_FRACTION * len(means):
        raise InputError(
            f"its rows are {means.min():.3g} s apart in one segment and {means.max():.3g} s in "
            "another. Export it at one period, or give the task a period of twice the longer."
        )
