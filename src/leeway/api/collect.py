"""`leeway.collect`: records an offline dataset from a behavior policy on a simulated plant."""

from functools import partial
from pathlib import Path

from leeway.data.log import Log
from leeway.errors import InputError, require_fraction, require_seed
from leeway.evaluation.collection import collect_log
from leeway.files import StrPath
from leeway.plants.policies import PolicySource, find_policy_task, load_policy
from leeway.plants.registry import PlantSource, load_plant
from leeway.readers import d4rl
from leeway.readers.archives import check_destination, write_archive

MAX_ROWS = 10_000_000


def collect(
    plant: PlantSource,
    *,
    policy: PolicySource,
    rows: int,
    epsilon: float = 0.0,
    noise: float = 0.0,
    seed: int = 0,
    out: StrPath | None = None,
) -> Log:
    """Log `rows` transitions of a policy on the nominal plant, and save them to `out` if given.

    Args:
        plant: A built-in name, a Gymnasium id, `module:Id`, a Python file, a Gymnasium
            environment, or a function that returns one.
        policy: A built-in name, "random", a run, a `Controller`, a file of weights, or a function
            from one observation to one action. A stochastic policy samples its actions.
        rows: The number of transitions.
        epsilon: The probability of a uniformly random action.
        noise: The standard deviation of Gaussian noise on the other actions, in half action ranges.
        seed: The random seed.
        out: The archive file to write, in D4RL format.
    """
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"rows must be from 1 to {MAX_ROWS:,}, not {rows}.")
    require_fraction("epsilon", epsilon)
    require_fraction("noise", noise)
    require_seed(seed)
    if out is not None:
        check_destination(Path(out))
    true_plant = load_plant(plant, partial(find_policy_task, policy))
    log = collect_log(
        true_plant, *load_policy(policy, true_plant, dial=0), rows, epsilon, noise, seed
    )
    if out is not None:
        write_archive(Path(out), d4rl.to_arrays(log))
    return log
