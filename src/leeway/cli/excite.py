"""The `leeway excite` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leeway.cli.options import Json, Logs, TaskName
from leeway.cli.output import print_json, print_table

if TYPE_CHECKING:
    from leeway.api.excite import Excitation


def excite(
    logs: Logs,
    out: Annotated[
        Path, Option(metavar="PLAN.csv", description="The plan to write, if a test is needed.")
    ],
    task: TaskName = None,
    max_error_increase: Annotated[
        float,
        Option(description="The fraction by which the test may raise the mean absolute error."),
    ] = 0.15,
    json: Json = False,
) -> None:
    """Plan the smallest plant test that the log still needs, or say that none is needed."""
    from leeway.api import excite as api

    result = api.excite(logs, task=task, max_error_increase=max_error_increase, out=out)
    if json:
        print_json({key: value for key, value in asdict(result).items() if key != "plan"})
        return
    print("A test is needed." if result.needed else "No test is needed.", result.reason)
    if (reduction := result.potential_cost_reduction) is None:
        print("How far the task's cost could fall is unknown.")
    else:
        print(f"The task's cost could fall by about {reduction:.0%}.")
    if result.plan:
        _print_plan(result)
    for note in result.warnings + [finding.message for finding in result.findings]:
        print(f"\nNote: {note}")
    print(f"\n{result.next_step}")


def _print_plan(result: Excitation) -> None:
    from leeway.experiment.manual_test import format_duration

    period, increase = result.period, result.expected_error_increase
    cost = "Its effect on the error is unknown."
    if increase is not None:
        cost = f"Meanwhile the mean absolute error is expected to rise by {increase:.0%}."
    print(f"\nWrote {result.path}: {result.rows} rows, {format_duration(result.rows, period)}.")
    print(cost, end="\n\n")
    print_table(
        ["offset of", "low", "high", "unit", "mean hold", "limited by"],
        [
            (
                signal.name,
                signal.low,
                signal.high,
                signal.unit,
                format_duration(signal.mean_hold / (period or 1), period),
                signal.limited_by,
            )
            for signal in result.signals
        ],
    )
    print()
    for signal in result.signals:
        if signal.abort_error is not None:
            print(
                f"Remove all offsets if {signal.measurement} is more than {signal.abort_error:g} "
                "from its usual setpoint."
            )
    if result.manual_steps:
        order = ", one after the other" if len(result.manual_steps) > 1 else ""
        print(f"\nBy hand instead{order}:", *result.manual_steps, sep="\n  ")
