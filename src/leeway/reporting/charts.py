"""The report's charts."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from leeway.data.reward_terms import find_constant_limits, find_setpoints
from leeway.data.task import Task
from leeway.evaluation.store import EvaluationEntry
from leeway.reporting.comparison import ComparisonView
from leeway.reporting.formatting import append_unit, choose_time_unit, get_unit
from leeway.reporting.svg import (
    BLACK,
    BLUE,
    EDGES,
    GRAY,
    ORANGE,
    THIN_LINE,
    Chart,
    Mark,
    Panel,
    render_chart,
)
from leeway.runs.assessment import Trace, Verdict
from leeway.runs.comparison import ResponseCurve, Scenario
from leeway.tuning.store import Search

_RED = "#b3261e"
_SERIES_COLORS = (BLUE, ORANGE, "#1a7f45", _RED, "#7b4fa6", "#8c564b", "#17a2b8", "#777777")
_TRACE_HEIGHT, SMALL_HEIGHT, LARGE_HEIGHT = 90, 100, 220  # Pixels.
_MAX_COLUMN_COUNT = 5
_MIN_IMPROVEMENT = 5e-5  # A smaller fraction prints as 0.00%.
_RESPONSE_COLORS = {"identifiable": BLUE, "start only": ORANGE, "not identifiable": GRAY}


def plot_traces(traces: Sequence[Trace], task: Task) -> Chart:
    """Plot one panel per signal, with its logged values and the series compared with them.

    A setpoint shares its measurement's panel. More than two compared series are validation models'
    predictions, and share one legend entry.
    """
    by_name, panels = {trace.name: trace for trace in traces}, []
    setpoints = {x: y for x, y in find_setpoints(task).items() if {x, y} <= by_name.keys()}
    traces = [trace for trace in traces if trace.name not in setpoints.values()]
    column_count = 1 + (len(traces) > 4)
    for index, trace in enumerate(traces):
        times, x_label = _convert_to_time(np.arange(len(trace.logged)), task)
        marks = [Mark("line", times, trace.logged, BLACK, "logged" if trace.others else "")]
        if setpoint := setpoints.get(trace.name):
            marks.append(Mark("dashed", times, by_name[setpoint].logged, ORANGE, "setpoint"))
        for name, values in trace.others.items():
            color = ORANGE if name == "dial 0" else BLUE
            label = "predicted" if len(trace.others) > 2 else name
            marks.append(Mark("line", times[: len(values)], values, color, label, THIN_LINE))
        title = append_unit(trace.name, get_unit(trace.name, task))
        panels.append(Panel(marks, title, x_label * (index >= len(traces) - column_count)))
    return render_chart(panels, _TRACE_HEIGHT, column_count)


def plot_scenario(scenario: Scenario, view: ComparisonView, shows_limits: bool = False) -> Chart:
    """Plot each signal and action under the existing controller and at the dial of `view`."""
    task, before, after = view.task, scenario.runs[0], scenario.runs[view.dial_index]
    setpoints = find_setpoints(task)
    names = [*before, *(name for name in scenario.exogenous if name in task.disturbances)]
    column_count, panels = 1 + (len(names) > 3), []
    times, x_label = _convert_to_time(scenario.stride * np.arange(len(before[names[0]])), task)
    for index, name in enumerate(names):
        if name in before:
            marks = [
                Mark("line", times, before[name], ORANGE, "existing", THIN_LINE),
                Mark("line", times, after[name], BLUE, view.label),
            ]
        else:
            marks = [Mark("line", times, scenario.exogenous[name], GRAY)]
        if setpoint := scenario.exogenous.get(setpoints.get(name, "")):
            marks.append(Mark("dashed", times, setpoint, BLACK, "setpoint", THIN_LINE))
        marks += [
            Mark("dashed", EDGES, (limit, limit), _RED, "limit", THIN_LINE)
            for limit in find_constant_limits(task, name) * shows_limits
        ]
        marks += [
            Mark("dashed", times, limit, _RED, "limit", THIN_LINE)
            for limit in scenario.limits.get(name, []) * shows_limits
        ]
        title = append_unit(name, get_unit(name, task))
        panels.append(Panel(marks, title, x_label * (index >= len(names) - column_count)))
    return render_chart(panels, SMALL_HEIGHT, column_count)


def plot_step_responses(curves: Sequence[ResponseCurve], task: Task) -> Chart:
    """Plot each response to a unit step with its band, in a row for each output."""
    unit, scale = choose_time_unit(min(x.periods[-1] for x in curves), task)
    panels = []
    for curve in curves:
        times = scale * np.array(curve.periods)
        marks = [Mark("line", times[[0, -1]], (0, 0), line_width=THIN_LINE)]
        color = _RESPONSE_COLORS.get(curve.status, BLACK)
        marks += [
            Mark("area", [*times, *times[::-1]], [*curve.low, *curve.high[::-1]], color),
            Mark("line", times, curve.estimate, color, curve.status),
        ]
        x_label = f"time ({unit})" * (curve.output == curves[-1].output)
        panels.append(Panel(marks, f"{curve.input} → {curve.output}", x_label, ".3g"))
    height = LARGE_HEIGHT if len(panels) <= 2 else SMALL_HEIGHT
    return render_chart(panels, height, min(len({x.input for x in curves}), _MAX_COLUMN_COUNT))


def has_visible_improvements(verdict: Verdict) -> bool:
    """Return False if every dial acts as dial 0 does, so that the estimates are rounding errors."""
    return any(max(-x.low, x.high) > _MIN_IMPROVEMENT for x in verdict.gains)


def plot_improvements(verdict: Verdict) -> Chart:
    """Plot the estimated improvement and its interval against the dial."""
    dials, estimates, lows, highs = np.array(
        [(x.dial, x.estimate, x.low, x.high) for x in verdict.gains]
    ).T
    marks = [
        Mark("line", EDGES, (0, 0), line_width=THIN_LINE),
        Mark("area", [*dials, *dials[::-1]], [*lows, *highs[::-1]], BLUE, "interval"),
        Mark("line", dials, estimates, BLUE, "estimate"),
        Mark("dots", dials, estimates, BLUE),
    ]
    if verdict.recommended_dial is not None:
        marks.append(Mark("dashed", [verdict.recommended_dial] * 2, EDGES, ORANGE, "recommended"))
    if verdict.max_safe_dial is not None:
        boundary = verdict.max_safe_dial + (dials[1] - dials[0]) / 2
        corners = np.repeat([boundary, np.inf], 2), [*EDGES, *EDGES[::-1]]
        marks.append(Mark("area", *corners, BLACK, "refused"))
    y_format = ".0%" if max(highs.max(), 0) - min(lows.min(), 0) >= 0.1 else ".2%"
    panel = Panel(marks, "improvement over the logged policy", "dial", y_format)
    return render_chart([panel], LARGE_HEIGHT)


def plot_sweep(entries: Sequence[EvaluationEntry]) -> Chart:
    """Plot the mean return at each sweep point, for `entries` that share a plant and a sweep."""
    marks = []
    for entry, color in zip(entries, cycle(_SERIES_COLORS)):
        values, means, errors = np.array(
            [(x.value, x.mean_return, x.standard_error or 0) for x in entry.evaluation.points]
        ).T
        marks += [
            Mark("line", values, means, color, entry.label),
            Mark("dots", values, means, color),
            _build_error_bars(values, means, errors, color),
        ]
    panel = Panel(marks, "mean total reward per episode", entries[0].evaluation.meaning or "")
    return render_chart([panel], LARGE_HEIGHT)


def plot_trials(search: Search) -> Chart:
    """Plot each trial's score against its dial, numbered in order. A cross marks a failure."""
    marks = [Mark("line", (0, 1), (np.nan, np.nan))]  # Extends the axis to the dial's range.
    for number, trial in enumerate(search.trials, 1):
        color = ORANGE if trial.failed else BLUE
        marks += [
            Mark("crosses" if trial.failed else "dots", trial.dial, trial.score, color),
            Mark("text", trial.dial, trial.score, label=str(number)),
            _build_error_bars(trial.dial, trial.score, trial.error or 0, color),
        ]
    return render_chart([Panel(marks, "score", "dial")], LARGE_HEIGHT)


def _build_error_bars(x: ArrayLike, y: ArrayLike, errors: ArrayLike, color: str) -> Mark:
    ends = np.reshape(y, (-1, 1)) + np.reshape(errors, (-1, 1)) * [-1, 1, np.nan]
    return Mark("line", np.repeat(x, 3), ends, color)


def _convert_to_time(periods: np.ndarray, task: Task) -> tuple[np.ndarray, str]:
    """Return ascending `periods` in a unit that suits them, and the label of their axis."""
    unit, scale = choose_time_unit(periods[-1], task)
    return scale * periods, f"time ({unit})"
