"""The `leeway study` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leeway.cli.options import Json
from leeway.cli.output import print_json
from leeway.errors import LeewayError


def study(
    path: Annotated[Path, Argument(metavar="STUDY.toml", description="The study file.")],
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", description="Dask scheduler. Default: local processes."),
    ] = None,
    workers: Annotated[
        int | None, Option(description="Number of local processes. Default: one per core.")
    ] = None,
    work: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            description="Directory for logs, runs, tables and plots. "
            "Default: leeway-work beside the study file.",
        ),
    ] = None,
    train: Annotated[
        bool,
        Option(description="Run the missing jobs first, or only summarize the stored results."),
    ] = True,
    json: Json = False,
) -> None:
    """Train and evaluate a grid of runs, and summarize them. Repeat the command to resume."""
    from leeway.studies import run as api

    outcome = api.study(
        path, scheduler=scheduler, workers=workers, work=work, train=train, on_run=_print_run_status
    )
    if json:
        print_json(outcome)
    else:
        print(outcome.tables.read_text(encoding="utf-8"))
        print("Written:", outcome.tables, *outcome.pictures)
    if outcome.failed:
        raise LeewayError(f"{len(outcome.failed)} runs failed. Repeat the command to retry them.")


def _print_run_status(name: str, error_message: str | None) -> None:
    status = "done" if error_message is None else f"failed. {error_message}"
    print(f"{name}: {status}", file=sys.stderr, flush=True)
