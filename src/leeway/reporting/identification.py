"""Renders `identification.html`: the step-response matrix and the validation of a model."""

from collections.abc import Sequence

import numpy as np

from leeway.data.task import Task
from leeway.diagnostics import Finding
from leeway.reporting.charts import LARGE_HEIGHT, SMALL_HEIGHT, plot_step_responses
from leeway.reporting.identification_tables import (
    get_time_unit,
    tabulate_responses,
    tabulate_validation,
)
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
from leeway.reporting.templates import render_page
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.response_curves import compute_response_curves
from leeway.sysid.responses import Response
from leeway.sysid.validation import Validation

_POINT_COUNT = 200  # Of a curve.
_MAX_ERROR_RATIO = 2


def render_identification(
    task: Task,
    model: PlantModel,
    responses: Sequence[Response],
    validation: Validation,
    controller: Sequence[str],
    findings: Sequence[Finding],
    next_step: str,
) -> bytes:
    """Return the page. `controller` holds the lines that describe the existing controller."""
    return render_page(
        "identification.html",
        next_step=next_step,
        controller=controller,
        findings=findings,
        response_table=tabulate_responses(responses, task.period),
        response_chart=plot_step_responses(compute_response_curves(model, _POINT_COUNT), task),
        validation_table=tabulate_validation(validation.errors, task.period),
        validation_chart=plot_validation(validation, task) if validation.errors else None,
    )


def plot_validation(validation: Validation, task: Task) -> Chart:
    """Plot a row for each output: its errors against the horizon, and a predicted excerpt."""
    panels, unit = [], get_time_unit(task.period)
    for trace in validation.traces:
        errors = [x for x in validation.errors if x.output == trace.output]
        error_marks = [
            Mark("line", EDGES, (0, 0), line_width=THIN_LINE),
            Mark("dashed", EDGES, (1, 1), GRAY, "no change"),
        ]
        for label, color, ratios in (
            ("model", BLUE, [x.ratio for x in errors]),
            ("model, at setpoint changes", ORANGE, [x.setpoint_ratio for x in errors]),
        ):
            values = np.minimum(np.array(ratios, float), _MAX_ERROR_RATIO)  # None becomes NaN.
            points = [x.horizon for x in errors], values
            error_marks += [Mark("line", *points, color, label), Mark("dots", *points, color)]
        times = np.arange(len(trace.logged)) * (task.period or 1)
        trace_marks = [
            Mark("line", times, trace.logged, BLACK, "logged"),
            Mark("line", times, trace.predicted, BLUE, "model", THIN_LINE),
        ]
        x_label = unit * (trace is validation.traces[-1])
        panels += [
            Panel(
                error_marks,
                f"{trace.output}: relative error, capped at {_MAX_ERROR_RATIO}",
                x_label,
            ),
            Panel(trace_marks, f"{trace.output}, {trace.horizon:g} {unit} ahead", x_label),
        ]
    return render_chart(panels, LARGE_HEIGHT if len(panels) == 2 else SMALL_HEIGHT, 2)
