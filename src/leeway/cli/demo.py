"""The `leeway demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from leeway.cli.options import Json
from leeway.cli.output import print_json, print_table, show_progress_bars


def demo(
    out: Annotated[Path, Option(metavar="DIR", description="Output directory.")] = Path(
        "leeway-demo"
    ),
    json: Json = False,
) -> None:
    """Take a simulated plant from a steady log, through a test, to a tuned controller."""
    from leeway.api import demo as api

    with show_progress_bars() as on_progress:
        result = api.demo(out, on_progress)
    if json:
        print_json(result)
        return
    print(f"On the steady log, the verdict is: {result.steady_run.verdict}.")
    print(
        f"`leeway excite` planned a test of {result.test.duration / 3600:.1f} hours, expected to "
        f"raise the error by {result.test.expected_error_increase:.0%} meanwhile."
    )
    print(f"Verdict: {result.run.verdict}. Trials on the plant then selected dial {result.dial:g}.")
    rows = [
        (plant, cost.logged, cost.controller, f"{1 - cost.controller / cost.logged:.0%}")
        for plant, cost in (("nominal plant", result.nominal), ("worn pumps", result.worn))
    ]
    print_table(["tracking cost", "PI loop", "controller", "cost reduction"], rows)
    print(f"Open {result.run.report}")
    print(f"For your own plant, copy task.toml and simulator.py from {out}")
