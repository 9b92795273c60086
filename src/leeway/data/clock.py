"""The values of a `clock` signal: hours since midnight, or since the start of Monday."""

from types import ModuleType
from typing import Any

import numpy as np

from leeway.data.signals import CLOCK_HOURS

_SECONDS_PER_HOUR = 3600
_EPOCH_HOUR_OF_WEEK = 72  # 1970-01-01 was a Thursday.
# Keeps a time that should be exactly on a formula's threshold from being rounded below it.
_ROUNDING_HOURS = 1e-4


def compute_clock(epoch_seconds: Any, clock: str) -> Any:
    """Return the hours of the "day" or "week" clock at `epoch_seconds` since 1970."""
    offset, cycle = (_SECONDS_PER_HOUR * x for x in (_EPOCH_HOUR_OF_WEEK, CLOCK_HOURS[clock]))
    return (epoch_seconds + offset) % cycle / _SECONDS_PER_HOUR


def advance_clock(hours: Any, seconds: np.ndarray, clock: str, xp: ModuleType = np) -> Any:
    """Return the values of a clock that shows `hours` now, after each of `seconds`."""
    later = hours + (seconds / _SECONDS_PER_HOUR + _ROUNDING_HOURS).astype(hours.dtype)
    return later - CLOCK_HOURS[clock] * xp.floor(later / CLOCK_HOURS[clock])
