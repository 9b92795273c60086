"""`leeway.evaluate`: closed-loop evaluation on a simulated plant."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from leeway.errors import InputError, require_fraction, require_seed
from leeway.evaluation.store import save_evaluation
from leeway.evaluation.sweeps import Evaluation, run_sweep
from leeway.plants import PLANTS
from leeway.plants.policies import PolicySource, find_policy, find_policy_task, load_policy
from leeway.plants.registry import PlantSource, load_plant
from leeway.plants.sweeps import SweepSource, format_sweep
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import Controller

MAX_EPISODES = 100_000


def require_episode_count(episodes: int) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes must be from 1 to {MAX_EPISODES:,}, not {episodes}.")


def evaluate(
    run: PolicySource,
    *,
    plant: PlantSource,
    sweep: SweepSource | None = None,
    dial: float = 0.0,
    episodes: int = 10,
    seed: int = 0,
) -> Evaluation:
    """Run a policy for `episodes` on the plant, or on each plant of a sweep.

    Args:
        run: A run directory, which stores the result for its report, or any policy that `collect`
            accepts. A stochastic policy takes its mean action.
        plant: Any plant that `collect` accepts.
        sweep: The name of one of the plant's sweeps, or a parameter with its values, as
            `"mass=1,2"` or `{"mass": [1, 2]}`. The default is the nominal plant alone.
        dial: The dial, from 0 to 1.
        episodes: The number of episodes on each plant.
        seed: The random seed of the episodes.
    """
    require_episode_count(episodes)
    require_fraction("The dial", dial)
    require_seed(seed)
    true_plant = load_plant(plant, partial(find_policy_task, run))
    policy = find_policy(run, true_plant)
    loaded_policy = load_policy(policy, true_plant, dial, seed)
    result = run_sweep(true_plant, *loaded_policy, format_sweep(sweep), episodes, seed)
    # A variant, such as tanks:steady, has its plant's name.
    if isinstance(plant, str) and plant.lower() in PLANTS:
        result = replace(result, plant=plant.lower())
    if not isinstance(policy, Controller):
        return result
    if policy.metadata["has_dial"]:
        result = replace(result, dial=float(dial))
    if isinstance(run, str | os.PathLike):
        directory = RunDirectory(Path(run))
        if directory.record.is_file() and os.access(directory.path, os.W_OK):
            save_evaluation(
                directory.evaluations,
                "controller" if result.dial is None else f"dial {dial:g}",
                result,
            )
    return result
