"""The benchmark command line."""

import json
import os
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import jax
import typer

from benchmarks import (
    actions,
    baselines,
    bounds,
    commands,
    faults,
    long_table,
    returns,
    simulator_errors,
    updates,
)
from benchmarks.context import BenchmarkContext, Rows, describe_environment
from leeway.studies.markdown import format_number, format_table
from leeway.training.jax_config import use_default_numerics

RESULTS_DIRECTORY = Path(__file__).with_name("results")
CASES: dict[str, Callable[[BenchmarkContext], Rows]] = {
    "start": commands.measure_startup,
    **{
        f"commands-{width}-{rows}": partial(commands.measure_commands, width, rows)
        for width in ("narrow", "wide")
        for rows in (1000, 100_000, 1_000_000)
    },
    "table": commands.measure_large_table,
    "long-table": long_table.measure_long_table,
    "updates": updates.measure_updates,
    "baseline-utilization": updates.measure_baseline_utilization,
    "simulator-errors": simulator_errors.measure_simulator_errors,
    "peer-updates": updates.compare_updates,
    "peer-actions": actions.compare_action_latency,
    **{
        f"peer-returns-{robot}": partial(returns.compare_returns, robot) for robot in returns.ROBOTS
    },
    "peer-baselines": baselines.compare_baselines,
    "bounds": bounds.measure_bounds,
    "faults": faults.measure_trained_controllers,
    "false-trips": faults.measure_sensor_variants,
}


def main(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(description=f"Glob patterns over: {', '.join(CASES)}. Default: all."),
    ] = None,
    peer: Annotated[
        Path | None,
        typer.Option(description="A Python interpreter with d3rlpy.", exists=True, dir_okay=False),
    ] = None,
) -> None:
    """Run benchmarks, print their tables and save them in benchmarks/results.

    This needs an otherwise idle Linux machine.

    The robots' logs are regenerated from the policies under LEEWAY_DATA.
    """
    selected = [name for name in CASES if any(fnmatch(name, x) for x in patterns or "*")]
    if not selected:
        raise typer.BadParameter(f"No case matches {patterns}. Choose from {', '.join(CASES)}.")
    if peer is None and any(name.startswith("peer") for name in selected):
        raise typer.BadParameter("The cases named peer-* need --peer.")
    if "LEEWAY_DATA" not in os.environ and any(
        x.startswith(("peer", "updates", "simulator")) for x in selected
    ):
        raise typer.BadParameter(
            "The cases named updates, simulator-errors and peer-* need LEEWAY_DATA."
        )
    # A GPU is shared with the peers and with the commands that the cases start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    suffix = f"-{jax.default_backend()}".removesuffix("-cpu")
    for name in selected:
        partial_results_path = RESULTS_DIRECTORY / f"{name}.unfinished"
        with TemporaryDirectory() as directory, use_default_numerics():
            rows = CASES[name](BenchmarkContext(Path(directory), peer, partial_results_path))
        rounded = {x: {k: float(f"{y:.4g}") for k, y in row.items()} for x, row in rows.items()}
        document = json.dumps({**describe_environment(), "rows": rounded}, indent=1)
        (RESULTS_DIRECTORY / f"{name}{suffix}.json").write_text(document + "\n")
        partial_results_path.unlink(missing_ok=True)
        print(_format_rows(name, rounded), end="\n\n", flush=True)


def _format_rows(name: str, rows: Rows) -> str:
    columns = [*{key: None for row in rows.values() for key in row}]
    cells = (
        [x, *(format_number(row[k]) if k in row else "" for k in columns)]
        for x, row in rows.items()
    )
    return format_table([name, *columns], cells)


typer.run(main)
