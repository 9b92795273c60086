"""Recovers the present settings of a loop that was retuned during the log."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from leeway.data.log import Log
from leeway.sysid.control_law.estimation import estimate_control_law
from leeway.sysid.control_law.law import ControlLaw, PIDLoop

# All chosen empirically.
MAX_GAIN_RATIO = 1.3  # By which the proportional or integral gains of one tuning may differ.
_TOLERATED_STANDARD_ERRORS = 3
_DIVISORS = 2, 4, 8  # Of the log's length, for the parts at its two ends.
_MIN_ROW_COUNT = 300


def select_latest_tuning(log: Log, law: ControlLaw) -> ControlLaw:
    """Return `law`, in which each unmatched loop that was retuned has its latest settings.

    A loop was retuned if a PID matches the end of `log`, and either the task states that PID or a
    different one matches the start.
    """
    sizes = [len(log) // x for x in _DIVISORS if len(log) // x >= _MIN_ROW_COUNT]

    @cache
    def estimate_part(size: int, is_end: bool) -> ControlLaw:
        is_selected = np.arange(len(log)) < size
        return estimate_control_law(log.filter_rows(is_selected[::-1] if is_end else is_selected))

    def find_matched_loop(index: int, is_end: bool) -> tuple[PIDLoop | None, int]:
        """Return the loop of the longest part that a PID matches, and that part's row count."""
        for size in sizes:
            if (loop := estimate_part(size, is_end).loops[index]) and loop.is_matched:
                return loop, size
        return None, 0

    loops, noise_std = [*law.loops], law.sensor_noise_std.copy()
    for index, pooled in enumerate(law.loops):
        if pooled is None or pooled.is_usable:
            continue
        latest, size = find_matched_loop(index, is_end=True)
        if latest is None or latest.measurement != pooled.measurement:
            continue
        if not latest.is_stated:
            earliest, _ = find_matched_loop(index, is_end=False)
            if earliest is None or is_same_loop(earliest, latest, MAX_GAIN_RATIO):
                continue
        loops[index] = replace(latest, latest_row_count=size)
        column = [*log.task.observations].index(latest.measurement)
        noise_std[column] = estimate_part(size, True).sensor_noise_std[column]
    return replace(law, loops=tuple(loops), sensor_noise_std=noise_std)


def is_same_loop(first: PIDLoop, second: PIDLoop, max_ratio: float) -> bool:
    """Return whether two loops have one structure, and gains within a factor of `max_ratio`."""
    if first.measurement != second.measurement or first.gain * second.gain <= 0:
        return False
    if first.has_integral != second.has_integral:
        return False
    error = math.hypot(*(x.gain_standard_error / x.gain for x in (first, second)))
    ratios = [first.gain / second.gain]
    if first.has_integral:
        ratios.append(ratios[0] * second.integral_time / first.integral_time)
    tolerance = math.log(max_ratio) + min(_TOLERATED_STANDARD_ERRORS * error, math.log(max_ratio))
    return all(x > 0 and abs(math.log(x)) <= tolerance for x in ratios)
