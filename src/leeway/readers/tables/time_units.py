"""The unit of times that do not state one: plain numbers, and texts such as 03:59."""

import re

import numpy as np

from leeway.data.task import Task, is_same_period
from leeway.errors import InputError
from leeway.readers.tables import time_names
from leeway.readers.tables.timestamps import (
    COMMON_PERIODS,
    SECONDS_PER_UNIT,
    compute_steps,
    count_irregular_steps,
    estimate_step,
    unwrap_times,
)

_DAY = SECONDS_PER_UNIT["d"]
_DATE_RANGE = 6.3e8, 2.6e9  # Seconds since 1970: the years 1990 to 2052.
# 1970-01-01 as a day number of a spreadsheet, MATLAB, the Julian count and its modified form.
_DAY_EPOCHS = 25_569, 719_529, 2_440_587.5, 40_587
_TICK = 1e-7  # Seconds.
_TICK_EPOCHS = 621_355_968 * 10**9, 116_444_736 * 10**9  # 1970-01-01 in .NET and as a FILETIME.
_WINCC_UNIT = 1e-6  # Days. Siemens WinCC's Time_ms is a spreadsheet's day number times a million.
_MAX_PLAIN_SECONDS = 1e10  # Three centuries.
_EXACT_TOLERANCE, _JITTER_TOLERANCE = 1e-3, 0.02  # Relative to a period.
_MIN_HHMMSS = 10_000  # 01:00:00. Smaller numbers have two fields.
_MAX_PLAIN_DAY_STEP = 0.05  # Days, or 72 minutes. A longer step must be a common period. Empirical.
_INTEGER_TOLERANCE = 1e-6  # Absolute. It covers float64's rounding of 100 times a decimal.
_MIN_IRREGULARITY_RATIO = 4  # Irregular steps as plain numbers, per one as clock digits. Empirical.


def convert_counts(counts: np.ndarray, name: str, task: Task) -> np.ndarray:
    """Convert a time column of plain numbers to seconds, since 1970 if they are dates.

    Args:
        counts: [rows] NaN where a cell is empty. At least one is finite.
        name: The column's name.
        task: Its `time_unit` or `period` determines a unit that is otherwise ambiguous.
    """
    named_unit = time_names.find_time_unit(name)
    if (seconds := _convert_clock_digits(counts, name, task)) is not None:
        return seconds
    if task.time_unit:
        return _scale_counts(counts, task.time_unit)
    step = estimate_step(counts)
    if not step:
        return _scale_counts(counts, named_unit or "s")
    if named_unit in (None, "ms") and (seconds := _convert_wincc(counts, step, task)) is not None:
        return seconds
    if named_unit and not time_names.has_unknown_unit(name):
        return _scale_counts(counts, named_unit)
    if is_row_counter(counts, name):
        if not task.period:
            raise InputError(
                f"its time column '{name}' only counts rows. Add period to the task: the seconds "
                "from one row to the next."
            )
        return (counts - np.nanmin(counts)) * (task.period / step)
    for epoch in _TICK_EPOCHS:
        if _are_dates(seconds := (counts - epoch) * _TICK):
            return seconds
    if not (alternative_unit := _find_alternative_unit(counts, step, name)):
        return counts
    return _resolve_unit(counts, step, alternative_unit, name, task)


def is_row_counter(counts: np.ndarray, name: str) -> bool:
    """Return whether a column of evenly rising numbers counts rows, as its name shows."""
    known = counts[np.isfinite(counts)]
    if time_names.find_time_unit(name) or (known % 1).any() or _are_dates(known):
        return False
    if time_names.is_counter_name(name):
        return True
    return bool(name) and not time_names.is_time_name(name) and estimate_step(counts) == 1


def _find_alternative_unit(counts: np.ndarray, step: float, name: str) -> str | None:
    """Return a unit other than seconds that the numbers may have, or None if none is plausible."""
    for unit in ("ns", "us", "ms"):
        if _are_dates(counts * SECONDS_PER_UNIT[unit]):
            return unit
    if _find_day_epoch(counts) and (
        step < _MAX_PLAIN_DAY_STEP or (step <= 1 and _is_common_period(step * _DAY))
    ):
        return "d"
    if np.nanmax(np.abs(counts)) > _MAX_PLAIN_SECONDS:
        return "ms"
    if step < 1 and not _is_round_step(step):  # Such as 0.0104167: a quarter of an hour, in days.
        for unit in ("d", "h", "min"):
            if _is_common_period(step * SECONDS_PER_UNIT[unit], _EXACT_TOLERANCE):
                return unit
    return "min" if time_names.has_unknown_unit(name) else None


def _resolve_unit(
    counts: np.ndarray, step: float, alternative_unit: str, name: str, task: Task
) -> np.ndarray:
    """Convert by the task's period, or as day numbers if nothing else fits. Otherwise refuse."""
    if task.period:
        for unit, seconds in SECONDS_PER_UNIT.items():
            if is_same_period(step * seconds, task.period):
                return _scale_counts(counts, unit)
        return counts * (task.period / step) if time_names.has_unknown_unit(name) else counts
    if time_names.has_unknown_unit(name):
        raise InputError(
            f"the unit in the name of its time column, '{name}', is unknown. Add time_unit or "
            "period to the task."
        )
    if _find_day_epoch(counts) and _is_common_period(step * _DAY) and not _is_round_step(step):
        return _scale_counts(counts, "d")
    is_elapsed = alternative_unit in ("d", "h", "min") and not _find_day_epoch(counts)
    units = '"d", "h", "min"' if is_elapsed else f'"{alternative_unit}"'
    raise InputError(
        f"its times, such as {np.nanmax(counts):.15g}, may not be seconds. Add time_unit = "
        f'{units} or "s" to the task.'
    )


def _convert_wincc(counts: np.ndarray, step: float, task: Task) -> np.ndarray | None:
    """Return the seconds, or None if the numbers are not WinCC's."""
    seconds = np.round((counts * _WINCC_UNIT - _DAY_EPOCHS[0]) * _DAY, 3)
    if not _are_dates(seconds):
        return None
    period = step * _WINCC_UNIT * _DAY
    if task.period:
        return seconds if is_same_period(period, task.period) else None
    if _is_round_step(step):
        return None
    if _is_common_period(period):
        return seconds
    raise InputError(
        f"its times, such as {np.nanmax(counts):.15g}, may be milliseconds or WinCC's millionths "
        f"of a day. Add period = {step / 1000:.3g} or {period:.3g} to the task."
    )


def _scale_counts(counts: np.ndarray, unit: str) -> np.ndarray:
    if unit == "d" and (epoch := _find_day_epoch(counts)):
        return np.round((counts - epoch) * _DAY, 3)
    return counts * SECONDS_PER_UNIT[unit]


def _find_day_epoch(counts: np.ndarray) -> float | None:
    extremes = np.array([np.nanmin(counts), np.nanmax(counts)])
    return next((x for x in _DAY_EPOCHS if _are_dates((extremes - x) * _DAY)), None)


def _are_dates(seconds: np.ndarray) -> bool:
    return bool(_DATE_RANGE[0] < np.nanmin(seconds) and np.nanmax(seconds) < _DATE_RANGE[1])


def _is_round_step(step: float) -> bool:
    """Return whether `step` has two significant digits, or is a round fraction such as 0.125."""
    return any(abs(float(f"{x:.2g}") - x) <= _EXACT_TOLERANCE * x for x in (step, 4 * step))


def _is_common_period(period: float, tolerance: float = _JITTER_TOLERANCE) -> bool:
    return bool((np.abs(period / COMMON_PERIODS - 1) <= tolerance).any())


def _convert_clock_digits(counts: np.ndarray, name: str, task: Task) -> np.ndarray | None:
    """Read 60005 as 06:00:05, and 659 or 6.59 as 6:59. None unless they carry at 60."""
    known = counts[np.isfinite(counts)]
    if known.min() < 0 or known.max() > 24 * _MIN_HHMMSS:
        return None
    digits = counts * (100 if (known % 1).any() else 1)
    rounded = np.round(digits)
    upper, last_field = np.divmod(rounded, 100)
    if (last_field >= 60).any() or (np.abs(digits - rounded) > _INTEGER_TOLERANCE).any():
        return None
    has_seconds = np.nanmax(rounded) >= _MIN_HHMMSS and not (upper % 100 >= 60).any()
    decoded = last_field + 60 * (upper % 100 + 60 * (upper // 100) if has_seconds else upper)
    irregular_count = count_irregular_steps(unwrap_times(decoded, _DAY))
    if _MIN_IRREGULARITY_RATIO * irregular_count >= count_irregular_steps(rounded):
        return None
    if has_seconds:
        return unwrap_times(decoded, _DAY)
    return resolve_two_fields(60 * decoded, decoded, name, task)


def resolve_two_fields(
    as_hours: np.ndarray, as_minutes: np.ndarray, name: str, task: Task | None
) -> np.ndarray:
    """Choose between hours:minutes and minutes:seconds for times such as 03:59.

    Args:
        as_hours: [rows] The seconds if the first field counts hours.
        as_minutes: [rows] The seconds if it counts minutes.
        name: The column's name.
        task: Its `time_unit`, that of the last field, or its `period` resolves an ambiguity. With
            None, ambiguous times are read as hours and not refused.
    """
    as_hours, as_minutes = (
        unwrap_times(as_hours, _DAY),
        unwrap_times(as_minutes, SECONDS_PER_UNIT["h"]),
    )
    if task and task.time_unit:
        return as_hours if task.time_unit in ("min", "h") else as_minutes
    if re.search(r"(?<![a-z:])(m+|min)[:._ ]?(ss|sec|sek)|(?<![a-z:])m:s", name, re.I):
        return as_minutes
    if re.search(r"\bh+[:._ ]?m|hh|of.?day|uhrzeit", name, re.I):
        return as_hours
    if (unit := time_names.find_time_unit(name)) in ("h", "s"):
        return as_hours if unit == "h" else as_minutes
    # The correct interpretation continues evenly after 23:59 or 59:59.
    irregular_hours, irregular_minutes = map(count_irregular_steps, (as_hours, as_minutes))
    if irregular_hours != irregular_minutes:
        return as_hours if irregular_hours < irregular_minutes else as_minutes
    step = estimate_step(as_hours)
    if task and task.period:
        return as_hours if is_same_period(step, task.period) else as_minutes
    covers_full_day = len(compute_steps(as_hours)) and np.nanmax(as_hours) + step == _DAY
    if task is None or covers_full_day or not step:
        return as_hours
    raise InputError(
        f"the times in its column '{name}' may be hours:minutes or minutes:seconds. Add "
        f'time_unit = "min" to the task if the rows are {step:g} s apart, or time_unit = "s" if '
        f"they are {estimate_step(as_minutes):g} s apart."
    )
