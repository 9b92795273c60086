"""Numbers, durations and units as the report prints them."""

from leeway.data.task import Task

type Table = tuple[list[str], list[list[str]]]  # The headings and the rows.

_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "days": 86400}
_MIN_UNIT_COUNT = 2  # Of a duration, in the unit that is chosen for it.


def format_number(value: float, digits: int = 3) -> str:
    """Round to `digits` significant digits, with an exponent only for extreme magnitudes."""
    return f"{float(f'{value:.{digits}g}'):,.10g}".replace("-", "−")


def format_percent(fraction: float, specification: str = "+z.1%") -> str:
    return format(fraction, specification).replace("-", "−")


def format_saving(fraction: float) -> str:
    """Return whole percents, with a decimal below 10%."""
    return format_percent(fraction, "z.1%" if abs(fraction) < 0.1 else "z.0%")


def format_quantity(value: float, unit: str | None, digits: int = 3) -> str:
    return f"{format_number(value, digits)} {unit or ''}".strip()


def choose_time_unit(periods: float, task: Task) -> tuple[str, float]:
    """Return the unit that suits a duration of `periods`, and the length of a period in it."""
    if not task.period:
        return "periods", 1
    seconds = periods * task.period
    units = [x for x, size in _SECONDS_PER_UNIT.items() if seconds >= _MIN_UNIT_COUNT * size]
    unit = units[-1] if units else "s"
    return unit, task.period / _SECONDS_PER_UNIT[unit]


def format_duration(periods: float, task: Task) -> str:
    unit, scale = choose_time_unit(periods, task)
    return f"{format_number(periods * scale, 2)} {unit}"


def get_unit(name: str, task: Task) -> str | None:
    return (task.signals | task.actions)[name].unit


def append_unit(label: str, unit: str | None) -> str:
    return f"{label} ({unit})" if unit else label
