"""The report's account of what trips a controller, and what it then does."""

from collections.abc import Sequence

from leeway.data.task import Task
from leeway.reporting.formatting import Table, append_unit, format_number, format_quantity, get_unit
from leeway.runs.comparison import SensorLimits


def describe_fallback(task: Task) -> str:
    """Return what a trip does to the actions, as a predicate."""
    parts = [
        f"sets {name} to {format_quantity(spec.fallback, spec.unit, 6)}"
        for name, spec in task.actions.items()
        if isinstance(spec.fallback, float)
    ]
    if held := [x for x, spec in task.actions.items() if spec.fallback in (None, "hold")]:
        parts.append(f"holds {', '.join(held)} at the last value")
    return " and ".join(parts)


def describe_failure_response(task: Task, has_dial: bool) -> str:
    """Return what the controller does while the failure rule holds, as a predicate."""
    stated = {name: spec for name, spec in task.actions.items() if spec.fallback is not None}
    parts = [describe_fallback(task.model_copy(update={"actions": stated}))] if stated else []
    if others := ", ".join(name for name in task.actions if name not in stated):
        parts.append(f"moves {others} as at dial 0" if has_dial else f"keeps controlling {others}")
    return " and ".join(parts)


def tabulate_sensor_limits(sensors: Sequence[SensorLimits], task: Task) -> Table:
    def format_range(bounds: tuple[float, float]) -> str:
        return " to ".join(format_number(bound, 4) for bound in bounds)

    rows = [
        [
            append_unit(x.name, get_unit(x.name, task)),
            format_range(x.logged_range),
            format_range(x.valid_range),
            "not checked" if x.max_jump is None else format_number(x.max_jump, 2),
            "not checked" if x.freeze_rows is None else f"{x.freeze_rows} repeats",
        ]
        for x in sensors
    ]
    return ["Sensor", "Logged", "Faulty outside", "Jump limit", "Frozen at"], rows
