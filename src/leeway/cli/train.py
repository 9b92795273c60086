"""The `leeway train` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leeway.cli.options import Json, Logs, Seed, SimulatorName, TaskName
from leeway.cli.output import print_json, show_progress_bars
from leeway.errors import InputError
from leeway.methods import METHODS

if TYPE_CHECKING:
    from leeway.api.train import Run

# Why a method that accepts a simulator did not use it, by method name.
_UNUSED_SIMULATOR_REASONS = {
    "leeway": "its outputs cannot be predicted from its inputs",
    "hydro": "none of its transitions passed the filter",
}


def train(
    logs: Logs,
    out: Annotated[
        Path, Option(metavar="RUN", description="The run directory to create or resume.")
    ],
    task: TaskName = None,
    simulator: SimulatorName = None,
    method: Annotated[
        str, Option(description=f"One of {', '.join(METHODS)}, or a Python file.")
    ] = "leeway",
    preset: Annotated[str, Option(description="fast (minutes) or paper (as published).")] = "fast",
    steps: Annotated[
        int | None, Option(description="Number of gradient updates. Default: set by --preset.")
    ] = None,
    seed: Seed = 0,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", description="Override one setting. Repeatable."),
    ] = None,
    report: Annotated[
        bool,
        Option(description="Evaluate the controller on validation models, and write report.html."),
    ] = True,
    snapshots: Annotated[
        int, Option(description="Number of evenly spaced controllers to keep, with the final one.")
    ] = 1,
    json: Json = False,
) -> None:
    """Train a controller from logs. Repeat the command to resume."""
    settings = dict(map(_parse_assignment, assignments or []))
    from leeway.api import train as api  # Imports JAX, so it follows the argument check.

    with show_progress_bars() as on_progress:
        run = api.train(
            logs,
            out=out,
            task=task,
            simulator=simulator,
            method=method,
            preset=preset,
            steps=steps,
            seed=seed,
            settings=settings,
            report=report,
            snapshots=snapshots,
            on_progress=on_progress,
        )
    for note in [finding.message for finding in run.findings] + run.notes:
        print(f"Note: {note}", file=sys.stderr)
    if simulator and not run.used_simulator:
        reason = _UNUSED_SIMULATOR_REASONS.get(
            run.method, f"{run.method} learns from the log alone"
        )
        print(f"The simulator was not used: {reason}.", file=sys.stderr)
    if json:
        print_json(run)
    else:
        resumed = f", resumed from {run.resumed_from}" if run.resumed_from else ""
        print(f"Trained {run.method}: {run.updates} updates{resumed}, in {run.seconds:.0f} s.")
        print(f"The controller is {run.controller}")
        for line in run.description:
            print(line)
        _print_verdict(run)


def _print_verdict(run: Run) -> None:
    from leeway.runs.assessment import format_recommendation  # Pydantic would slow --help down.

    if run.verdict:
        print(
            f"Verdict: {run.verdict}. {format_recommendation(run.recommended_dial)}",
            *run.reasons,
            sep="\n- ",
        )
    if run.report:
        print(f"The report is {run.report}")


def _parse_assignment(assignment: str) -> tuple[str, str]:
    key, separator, value = assignment.partition("=")
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, not '{assignment}'.")
    return key.strip().replace("-", "_"), value.strip()
