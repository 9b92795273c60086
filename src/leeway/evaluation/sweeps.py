"""Policy evaluation on the nominal plant, or on each perturbed plant of a parameter sweep."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from leeway.evaluation.rollout import RolloutStep, run_episodes
from leeway.plants.base import Plant, Policy
from leeway.plants.sweeps import get_parameter_name


@dataclass(frozen=True)
class Point:
    """Return statistics at one sweep value.

    `std` and `standard_error` are None if there is only one episode.
    """

    value: float | None  # None on the nominal plant.
    mean_return: float
    std: float | None
    standard_error: float | None
    failures: int
    returns: list[float]


@dataclass(frozen=True)
class Evaluation:
    """Return statistics of one policy at every value of a sweep."""

    plant: str
    sweep: str | None
    meaning: str | None  # The description of the swept parameter.
    episodes: int  # The number of episodes per point.
    mean_return: float  # The mean over all points.
    standard_error: float | None
    points: list[Point]
    dial: float | None = None  # None for a policy without a dial.
    normalized_score: float | None = None  # D4RL's score of `mean_return`, on its three robots.


def run_sweep(
    plant: Plant,
    policy: Policy,
    history: int,
    sweep: str | None,
    episodes: int,
    seed: int,
    on_step: Callable[[RolloutStep], None] = lambda step: None,
) -> Evaluation:
    """Evaluate `policy` deterministically at every value of a sweep.

    Args:
        plant: The plant. Its `scoring` defines the return.
        policy: The policy.
        history: The number of rows in the window that `policy` receives.
        sweep: `NAME` or `NAME=V1,V2,...`, or None for the nominal plant.
        episodes: The number of episodes per sweep value.
        seed: The seed of the plant's noise and initial states.
        on_step: Called with each scored period of each batch of episodes.
    """
    sweep_values = plant.get_sweep_values(sweep)
    values = np.repeat(sweep_values, episodes)
    returns, has_failed = np.zeros(len(values)), np.zeros(len(values), bool)
    rng = np.random.default_rng(seed)
    for batch_start in range(0, len(values), plant.max_batch_size):
        batch_values = values[batch_start : batch_start + plant.max_batch_size]
        env = plant.reset(get_parameter_name(sweep), batch_values, rng)
        steps = run_episodes(env, plant, lambda window: policy(window, None), history)
        for period, step in enumerate(islice(steps, plant.scoring.steps)):
            returns[batch_start + step.active_indices] += (
                plant.scoring.discount**period * step.outcome.rewards
            )
            has_failed[batch_start + step.active_indices] = step.outcome.failures
            on_step(step)
    point_results = zip(
        sweep_values,
        np.split(returns, len(sweep_values)),
        np.split(has_failed, len(sweep_values)),
        strict=True,
    )
    points = [
        summarize_point(value if sweep else None, *results) for value, *results in point_results
    ]
    standard_errors = [point.standard_error for point in points if point.standard_error is not None]
    mean_return, references = float(returns.mean()), plant.reference_returns
    return Evaluation(
        plant=plant.name,
        sweep=sweep,
        meaning=plant.find_sweep(sweep).description if sweep else None,
        episodes=episodes,
        mean_return=mean_return,
        # The points are fixed, not sampled, so only within-point variance contributes.
        standard_error=float(np.linalg.norm(standard_errors)) / len(standard_errors)
        if standard_errors
        else None,
        points=points,
        normalized_score=references.compute_score(mean_return) if references else None,
    )


def summarize_point(value: float | None, returns: np.ndarray, has_failed: np.ndarray) -> Point:
    """Return the statistics of `returns` and `has_failed`, each of shape [episodes]."""
    std = float(returns.std(ddof=1)) if len(returns) > 1 else None
    standard_error = None if std is None else std / len(returns) ** 0.5
    return Point(
        value, float(returns.mean()), std, standard_error, int(has_failed.sum()), returns.tolist()
    )
