"""The `leeway identify` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from leeway.cli.options import Json, Logs, TaskName
from leeway.cli.output import print_json, print_table


def identify(
    logs: Logs,
    task: TaskName = None,
    out: Annotated[
        Path | None,
        Option(description="A directory for a page of plots, and a model for python-control."),
    ] = None,
    json: Json = False,
) -> None:
    """Estimate the plant's gains, dead times and time constants, and its existing controller."""
    from leeway.api import identify as api
    from leeway.reporting.identification_tables import tabulate_responses, tabulate_validation

    result = api.identify(logs, task=task, out=out)
    if json:
        print_json(result)
        return
    print_table(*tabulate_responses(result.responses, result.period))
    print("\nThe existing controller:", *result.controller, sep="\n  ")
    if result.validation:
        print("\nPrediction errors on held-out rows, relative to predicting no change:")
        print_table(*tabulate_validation(result.validation, result.period))
    for finding in result.findings:
        print(f"\nNote: {finding.message}")
    if result.report_path:
        print(f"\nWrote {result.report_path} and {result.model_path}.")
    print(f"\n{result.next_step}")
