"""The `leeway evaluate` command."""

from typing import Annotated

from typer import Argument, Option

from leeway.cli.options import PLANT_HELP, Json, Seed
from leeway.cli.output import format_with_error, print_json, print_table


def evaluate(
    run: Annotated[
        str, Argument(metavar="RUN", description="A run directory, or any --policy of collect.")
    ],
    plant: Annotated[str, Option(description=PLANT_HELP)],
    sweep: Annotated[
        str | None,
        Option(
            description="Plant parameter to vary, such as gravity, or with values of your own, "
            "such as gravity=-0.2,0,0.2. Default: the nominal plant."
        ),
    ] = None,
    dial: Annotated[
        float,
        Option(
            description="From 0 (imitates the logged policy) to 1 (deviates most from it). "
            "Methods without a dial ignore it."
        ),
    ] = 0.0,
    episodes: Annotated[int, Option(description="Number of episodes at each sweep point.")] = 10,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Run the exported controller on a simulated plant, or across a parameter sweep."""
    from leeway.api import evaluate as api

    result = api.evaluate(run, plant=plant, sweep=sweep, dial=dial, episodes=episodes, seed=seed)
    if json:
        print_json(result)
        return
    rows = [
        (
            "nominal" if point.value is None else point.value,
            point.mean_return,
            point.std,
            point.failures,
        )
        for point in result.points
    ]
    headings = [result.meaning or "plant", "total reward", "std", f"failures in {episodes}"]
    print_table(headings, rows)
    mean_return = format_with_error(result.mean_return, result.standard_error)
    print(f"Mean total reward per episode: {mean_return} (higher is better)")
    if result.normalized_score is not None:
        print(f"D4RL-normalized score: {result.normalized_score:.1f}")
    if result.dial == 0:
        print("This is at dial 0, which imitates the logged policy. Set another with --dial.")
