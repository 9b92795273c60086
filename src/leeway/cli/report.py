"""The `leeway report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from leeway.cli.options import Json
from leeway.cli.output import print_json


def report(
    run: Annotated[Path, Argument(metavar="RUN", description="The run directory.")],
    json: Json = False,
) -> None:
    """Regenerate the run's report.html, including its evaluations and tuning trials."""
    from leeway.api import report as api

    result = api.report(run)
    if json:
        print_json(result)
    else:
        print(f"The report is {result.path}")
