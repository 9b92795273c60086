"""Infers from a signal's samples whether it was sampled periodically or stored on change."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from leeway.readers.tables.timestamps import (
    MAX_GAP_PERIODS,
    estimate_interval,
    estimate_period,
    find_scan_interval,
    round_to_common_period,
)

# All of these are chosen empirically.
_MAX_SAMPLES = 200_000  # The first ones decide.
_MIN_INTERVAL_COUNT = 3
# Fractions of the intervals that are within half of the median.
_MIN_REGULAR_FRACTION, _MIN_REGULAR_FRACTION_WITHOUT_REPEATS = 1 / 2, 2 / 3
_MAX_REPEAT_FRACTION = 0.002  # Of the regular intervals. More repeated values imply sampling.
_MIN_SMALL_STEPS = 8  # With so many, a sampled signal would be expected to repeat a value twice.
_MAX_SMALL_STEPS_PER_GAP = 15  # A deadband gives about 1, and quantization about 4.
_MAX_SMALL_STEP_FRACTION = 0.9  # A signal with more is a ramp, whose steps say nothing.
_MAX_ACTION_INTERVAL_RATIO = 15  # An action that is this much slower than the rest is a step test.


class Role(Enum):
    OBSERVATION = auto()
    DISTURBANCE = auto()
    ACTION = auto()
    STATUS = auto()  # A setpoint or a mode, which is piecewise constant.


class Storage(NamedTuple):
    role: Role
    is_on_change: bool
    # Seconds: the sampling period or, on change, the scan's or else the typical interval.
    # Infinite for a single sample.
    interval: float


def infer_storage(
    times: np.ndarray, values: np.ndarray, role: Role, base_interval: float, declared: str | None
) -> Storage:
    """Classify one signal.

    Args:
        times: [samples] Strictly increasing.
        values: [samples] NaN where a sample is bad.
        role: The signal's role in the task.
        base_interval: The typical interval of the log's signal with the most samples.
        declared: The signal's `storage` key, which overrides the inference.
    """
    intervals, values = np.diff(times[:_MAX_SAMPLES]), values[:_MAX_SAMPLES]
    if not len(intervals):
        return Storage(role, declared != "sampled", np.inf)
    if declared == "on_change" or (
        declared is None and _is_stored_on_change(intervals, values, role, base_interval)
    ):
        interval = find_scan_interval(intervals) or round_to_common_period(np.median(intervals))
        return Storage(role, True, interval)
    return Storage(role, False, find_scan_interval(intervals) or estimate_period(intervals))


def _is_stored_on_change(
    intervals: np.ndarray, values: np.ndarray, role: Role, base_interval: float
) -> bool:
    interval = estimate_interval(intervals)
    is_slow = interval > MAX_GAP_PERIODS * base_interval
    if len(intervals) < _MIN_INTERVAL_COUNT:
        return is_slow
    is_regular = np.abs(intervals - interval) < interval / 2
    if is_regular.mean() < _MIN_REGULAR_FRACTION:
        return True
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.abs(np.diff(values))
    is_repeat = steps == 0
    if is_repeat[is_regular].mean() > _MAX_REPEAT_FRACTION:
        # With a heartbeat, the regular samples repeat a value and the early ones change it.
        is_early = intervals <= interval / 2
        has_heartbeat = is_slow and is_early.any() and is_repeat[is_regular].mean() > 0.5
        return bool(has_heartbeat and is_repeat[is_early].mean() < 0.5)
    if is_regular.mean() < _MIN_REGULAR_FRACTION_WITHOUT_REPEATS or (
        is_slow and role is Role.STATUS
    ):
        return True
    if role is Role.ACTION and interval > _MAX_ACTION_INTERVAL_RATIO * base_interval:
        return True
    is_gap = intervals >= MAX_GAP_PERIODS * interval
    if not is_gap.any() or not (steps > 0).any():
        return False
    is_saturated = np.isin(values[:-1][is_gap], (np.nanmin(values), np.nanmax(values)))
    if role is Role.ACTION and is_saturated.mean() > 0.5:
        return True
    return _has_deadband(steps[steps > 0], int(is_gap.sum()), is_slow)


def _has_deadband(steps: np.ndarray, gap_count: int, is_slow: bool) -> bool:
    """Return whether the steps pile up at a minimum size, in proportion to the gaps."""
    small_count = int((steps <= 2.01 * steps.min()).sum())
    is_ramp = not is_slow and small_count > _MAX_SMALL_STEP_FRACTION * len(steps)
    return not is_ramp and _MIN_SMALL_STEPS <= small_count <= _MAX_SMALL_STEPS_PER_GAP * gap_count


def derive_period(storages: Collection[Storage]) -> float | None:
    """Return the period of the fastest observation, or of the actions if they are slower."""
    known = [x for x in storages if np.isfinite(x.interval)]
    observations = [x for x in known if x.role is Role.OBSERVATION]
    if not observations:  # As without a task.
        sampled = sorted(x.interval for x in known if not x.is_on_change)
        fastest = min((x.interval for x in known), default=None)
        return sampled[(len(sampled) - 1) // 2] if sampled else fastest
    observation = min(observations, key=lambda x: (x.interval, x.is_on_change))
    actions = [x for x in known if x.role is Role.ACTION]
    action = min(actions, key=lambda x: (x.interval, x.is_on_change), default=observation)
    if action.interval < observation.interval:
        return action.interval if observation.is_on_change else observation.interval
    is_limiting = action.interval <= _MAX_ACTION_INTERVAL_RATIO * observation.interval
    return action.interval if is_limiting and not action.is_on_change else observation.interval
