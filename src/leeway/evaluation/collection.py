"""Data collection: run a behavior policy on a plant and record the episodes as a log."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.evaluation.rollout import RolloutStep, run_episodes
from leeway.plants.base import Plant, Policy, apply_epsilon_greedy
from leeway.readers import d4rl


def collect_log(
    plant: Plant,
    policy: Policy,
    history: int,
    row_count: int,
    epsilon: float,
    noise: float,
    seed: int,
) -> Log:
    """Run whole episodes on the nominal plant and return them as a log.

    Args:
        plant: The plant.
        policy: The behavior policy. It is given a generator, so a stochastic policy samples.
        history: The number of rows in the window that `policy` receives.
        row_count: The number of transitions. The last episode is truncated to fit.
        epsilon: The probability of replacing an action by a uniform random one.
        noise: The standard deviation of Gaussian action noise, as a fraction of half the
            action range.
        seed: The seed of the plant, the policy and the exploration noise.
    """
    task, rng = plant.task, np.random.default_rng(seed)

    def compute_actions(window: Window) -> np.ndarray:
        actions = policy(window, rng)
        if noise:
            action_noise = rng.normal(0, noise * (task.high - task.low) / 2, actions.shape)
            actions = np.clip(actions + action_noise, task.low, task.high)
        return apply_epsilon_greedy(actions, epsilon, task, rng)

    batches: list[dict[str, np.ndarray]] = []
    collected_rows, started_episodes = 0, 0
    while collected_rows < row_count:
        mean_length = (
            collected_rows / started_episodes if started_episodes else task.time_limit or row_count
        )
        batch_size = min(
            math.ceil((row_count - collected_rows) / mean_length), plant.max_batch_size
        )
        env = plant.reset(None, np.zeros(batch_size), rng)
        steps = run_episodes(env, plant, compute_actions, history)
        batches.append(_order_by_episode(islice(steps, row_count)))
        collected_rows, started_episodes = (
            collected_rows + len(batches[-1]["rewards"]),
            started_episodes + batch_size,
        )
    return d4rl.from_arrays(
        {key: column[:row_count] for key, column in _concatenate_parts(batches).items()}, task
    )


def _order_by_episode(steps: Iterator[RolloutStep]) -> dict[str, np.ndarray]:
    """Return the steps as D4RL columns in which each episode's rows are contiguous."""
    arrays = _concatenate_parts([*map(_extract_columns, steps)])
    episode_indices = arrays.pop("episode")
    order = np.argsort(episode_indices, kind="stable")
    arrays = {key: column[order] for key, column in arrays.items()}
    return arrays | {"timeouts": np.diff(episode_indices[order], append=-1) != 0}


def _extract_columns(step: RolloutStep) -> dict[str, np.ndarray]:
    columns = {
        "observations": step.readings,
        "actions": step.actions,
        "previous_actions": step.applied,
        "next_observations": step.outcome.readings,
        "rewards": step.outcome.rewards,
        "terminals": step.outcome.failures,
    }
    return {key: np.array(column, np.float32) for key, column in columns.items()} | {
        "episode": step.active_indices
    }


def _concatenate_parts(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the parts key by key, removing each array from its part to free memory."""
    return {key: np.concatenate([part.pop(key) for part in parts]) for key in [*parts[0]]}
