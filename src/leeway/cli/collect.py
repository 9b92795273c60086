"""The `leeway collect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leeway.cli.options import PLANT_HELP, Json, Seed
from leeway.cli.output import format_value, print_json


def collect(
    plant: Annotated[str, Argument(metavar="PLANT", description=PLANT_HELP)],
    policy: Annotated[
        str,
        Option(
            description="The policy to run: a built-in policy's name, random, a trained "
            "controller, or a D4RL or .npz file with policy weights."
        ),
    ],
    rows: Annotated[int, Option(description="Number of transitions to record.")],
    out: Annotated[
        Path, Option(metavar="LOG", description="Output file (.npz or .hdf5). Must not exist.")
    ],
    epsilon: Annotated[
        float, Option(description="Probability of a uniformly random action.")
    ] = 0.0,
    noise: Annotated[
        float,
        Option(description="Standard deviation of Gaussian action noise, in half action ranges."),
    ] = 0.0,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Run a policy on a simulated plant and record a log."""
    from leeway.api import collect as api

    log = api.collect(
        plant, policy=policy, rows=rows, epsilon=epsilon, noise=noise, seed=seed, out=out
    )
    mean_return = float(log.returns.mean())
    if json:
        counts = {"transitions": len(log), "episodes": log.episode_count}
        print_json({"path": out, **counts, "mean_return": mean_return})
    else:
        print(f"Wrote {len(log)} transitions in {log.episode_count} episodes to {out}")
        print(f"Mean total reward per episode: {format_value(mean_return)}")
