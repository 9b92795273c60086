"""The JSON documents that the console's page displays."""

import re
from collections.abc import Iterable
from typing import Any

from leeway.data.task import Task
from leeway.serving.loop import Loop
from leeway.serving.status import FAULT_STATES

_SEVERITIES = "fault", "warning", "normal"  # In the order of the overview.
_DIFFERENCE = re.compile(r"\b(\w+)\s*-\s*(?=(\w+))")


def build_overview(loops: Iterable[Loop]) -> list[dict[str, Any]]:
    """Return each controller's summary, with those in trouble first."""
    return sorted(
        map(build_summary, loops),
        key=lambda each: (_SEVERITIES.index(each["severity"]), each["status"].name.casefold()),
    )


def build_summary(loop: Loop) -> dict[str, Any]:
    """Return a controller's status, its severity, its charts and its newest period."""
    status = loop.get_status()
    is_faulty = status.state in FAULT_STATES
    newest = loop.get_trend(1)
    return {
        "status": status,
        "severity": "fault" if is_faulty else "warning" if status.alarms else "normal",
        "charts": list_charts(loop.task),
        "latest": newest[-1] if newest else None,
    }


def build_detail(loop: Loop) -> dict[str, Any]:
    return build_summary(loop) | {"trend": loop.get_trend(), "trials": loop.get_trials()}


def list_charts(task: Task) -> list[dict[str, Any]]:
    """Return one chart for each signal and action. A tracked setpoint shares its measurement's."""
    setpoints = _pair_setpoints(task)
    unpaired = {x: spec for x, spec in task.setpoints.items() if x not in setpoints.values()}
    groups = {
        "measurement": dict(sorted(task.observations.items(), key=lambda x: x[0] not in setpoints)),
        "action": task.actions,
        "setpoint": unpaired,
        "disturbance": task.disturbances,
    }
    return [
        {"kind": kind, "name": name, "unit": spec.unit, "setpoint": setpoints.get(name)}
        for kind, specs in groups.items()
        for name, spec in specs.items()
    ]


def _pair_setpoints(task: Task) -> dict[str, str]:
    """Return each measurement's setpoint, from `[[loops]]` or from a difference in the reward."""
    differences = _DIFFERENCE.findall(task.reward)
    pairs = [*differences, *(pair[::-1] for pair in differences)]
    pairs += [(loop.measurement, loop.setpoint) for loop in task.loops]
    return {
        measurement: setpoint
        for measurement, setpoint in pairs
        if measurement in task.observations and setpoint in task.setpoints
    }
