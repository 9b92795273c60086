"""The `leeway serve` and `leeway plant` commands."""

import logging
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leeway.cli.options import PLANT_HELP, Json, Seed
from leeway.cli.output import print_json, print_table

Periods = Annotated[int | None, Option(description="Exit after this many periods.")]


def serve(
    config: Annotated[Path, Argument(metavar="CONFIG.toml", description="The controllers.")],
    periods: Periods = None,
    until_done: Annotated[
        bool, Option("--until-done", description="Exit once every plan and search has ended.")
    ] = False,
    json: Json = False,
) -> None:
    """Run controllers on a plant over OPC UA: in shadow, in a test, in trials or in control."""
    from leeway.api import serve as api

    with _log_events():
        result = api.serve(config, periods=periods, until_done=until_done)
    if json:
        print_json(result)
        return
    statuses = result.controllers
    print_table(
        ["Controller", "Mode", "Last state", "Periods", "Dial"],
        ([x.name, x.mode, x.state, x.periods, x.dial] for x in statuses),
    )
    comparisons = [
        [x.name, y.action, y.rms_difference, y.rms_plant_move, y.rms_controller_move]
        for x in statuses
        for y in x.shadow or []
        if x.mode == "shadow" and y.periods
    ]
    if comparisons:
        print("\nBeside the plant's own loop, as root mean squares:")
        print_table(
            ["Controller", "Action", "Difference", "Plant's move", "Controller's move"], comparisons
        )
    for status in statuses:
        if (monitor := status.monitor) and None not in (monitor.cost, monitor.baseline_cost):
            print(
                f"\n{status.name}: the cost is {monitor.cost:.3g} a period, and the plant's own "
                f"loop had {monitor.baseline_cost:.3g}."
            )
        for alarm in status.alarms:
            print(f"\n{status.name}: {alarm}")
    print(f"\nEach directory in {result.recordings} is a log.")


def plant(
    name: Annotated[str, Argument(metavar="PLANT", description=PLANT_HELP)],
    out: Annotated[
        Path | None, Option(description="A directory for its task and configurations of serve.")
    ] = None,
    speed: Annotated[float, Option(description="The plant's seconds per real second.")] = 1.0,
    port: Annotated[int, Option(description="The TCP port. 0 selects a free one.")] = 4840,
    sweep: Annotated[str | None, Option(description="The parameter to change.")] = None,
    value: Annotated[float | None, Option(description="Its value in that sweep.")] = None,
    seed: Seed = 0,
    periods: Periods = None,
    json: Json = False,
) -> None:
    """Serve a simulated plant over OPC UA on 127.0.0.1, with its own loop and watchdog."""
    from leeway.api import serve as api

    def print_endpoint(served: api.ServedPlant) -> None:
        if json:
            print_json(served)
        else:
            print(f"The simulated plant {name} is at {served.endpoint}. Press Ctrl+C to stop it.")
            if served.files:
                print(f"{out} has {', '.join(path.name for path in served.files)}.")
        sys.stdout.flush()

    api.serve_plant(
        name,
        out=out,
        speed=speed,
        port=port,
        sweep=sweep,
        value=value,
        seed=seed,
        periods=periods,
        on_ready=print_endpoint,
    )


@contextmanager
def _log_events() -> Generator[None]:
    """Write the service's events to standard error, one JSON object to a line."""
    from leeway.serving.events import JsonFormatter, logger

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
