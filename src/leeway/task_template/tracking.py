"""Tests whether a measurement tracks a setpoint."""

from enum import IntEnum

import numpy as np

# The constants were chosen on the public logs of `examples/` and on simulated loops.
_SAMPLE_COUNT = 2000
_MIN_ROW_COUNT = 20
_MAX_SHUFFLED_ERROR_RATIO = 0.5  # Of the error, to that with the setpoint's rows shuffled.
_MAX_CENTERED_ERROR_RATIO = 1.3  # Of the error, to the measurement's deviation from its median.
_MIN_CROSSING_COUNT = 8
_MAX_NEAR_DEVIATIONS = 4
# A plant that is often stopped tracks only in part: this share of the rows, within this band.
_MIN_IN_BAND_SHARE, _BAND_DEVIATIONS = 0.25, 0.05
_MIN_COPY_SHARE = 0.5  # Of the measurement's changes.


class Tracking(IntEnum):
    COPIED = 0  # The setpoint is written from the measurement.
    NONE = 1
    NEAR = 2  # The setpoint is constant, and within a few standard deviations.
    CENTERED = 3  # The measurement fluctuates around the setpoint.
    FOLLOWING = 4  # It also follows the setpoint's moves.


def classify_tracking(measurement: np.ndarray, setpoint: np.ndarray) -> Tracking:
    """Compare two series of shape [rows], in time order."""
    tracking = Tracking.NONE
    if len(measurement) >= _MIN_ROW_COUNT:
        tracking = _compare_series(measurement, setpoint)
    if tracking == Tracking.NONE and len(setpoint) and not np.ptp(setpoint):
        is_near = abs(measurement.mean() - setpoint[0]) < _MAX_NEAR_DEVIATIONS * measurement.std()
        return Tracking.NEAR if is_near else tracking
    return tracking


def _compare_series(measurement: np.ndarray, setpoint: np.ndarray) -> Tracking:
    rows = np.arange(1, len(measurement), -(-len(measurement) // _SAMPLE_COUNT))
    has_changed = [x[rows] != x[rows - 1] for x in (measurement, setpoint)]
    measurement, setpoint = measurement[rows], setpoint[rows]
    errors = measurement - setpoint
    copy_count = np.sum((errors == 0) & has_changed[0] & has_changed[1])
    if copy_count > _MIN_COPY_SHARE * has_changed[0].sum():
        return Tracking.COPIED
    signs = np.sign(errors[errors != 0])
    if (
        np.count_nonzero(np.diff(signs)) + np.sum(has_changed[0] & (errors == 0))
        < _MIN_CROSSING_COUNT
    ):
        return Tracking.NONE
    sizes = np.abs(errors)
    shuffled = np.abs(measurement - np.random.default_rng(0).permutation(setpoint))
    if any(f(sizes) < _MAX_SHUFFLED_ERROR_RATIO * f(shuffled) for f in (np.mean, np.median)):
        return Tracking.FOLLOWING
    deviation = np.abs(measurement - np.median(measurement)).mean()
    is_centered = (
        sizes.mean() < _MAX_CENTERED_ERROR_RATIO * deviation
        and np.ptp(np.quantile(setpoint, [0.1, 0.9])) < deviation  # It would have to be followed.
    )
    is_often_in_band = np.mean(sizes < _BAND_DEVIATIONS * deviation) > _MIN_IN_BAND_SHARE
    return Tracking.CENTERED if is_centered or is_often_in_band else Tracking.NONE
