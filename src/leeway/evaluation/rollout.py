"""Closed-loop rollouts of a batch of episodes on a plant."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from leeway.data.window import Window
from leeway.errors import InputError
from leeway.plants.base import BatchedEnv, EpisodeWindow, Outcome, Plant, Policy, PreviewEnv

_MAX_EPISODE_LENGTH = 100_000  # Periods, for an environment that has no time limit.


class RolloutStep(NamedTuple):
    """One period of the episodes that were active in it."""

    active_indices: np.ndarray  # [active]: each episode's index in the batch.
    readings: np.ndarray  # [active, signals], before the step.
    applied: np.ndarray  # [active, actions]: the previous actions.
    actions: np.ndarray  # [active, actions]
    outcome: Outcome


def run_episodes(
    env: BatchedEnv,
    plant: Plant,
    compute_actions: Callable[[EpisodeWindow], np.ndarray],
    history: int,
) -> Iterator[RolloutStep]:
    """Yield one step per period until every episode has failed or been truncated.

    Args:
        env: A batch of episodes that has just been reset.
        plant: The plant that created `env`. It gives the time limit and the initial action.
        compute_actions: Maps the active episodes' window to actions of shape [active, actions].
        history: The number of rows in the window.
    """
    task = plant.task
    active_indices = np.arange(len(env.first_readings))
    initial_actions = np.tile(
        np.clip(plant.resting_action, task.low, task.high), (len(active_indices), 1)
    )
    window = Window.from_initial_row(env.first_readings, initial_actions, history)
    policy_states: dict[Policy, np.ndarray] = {}
    for _ in range(task.time_limit or _MAX_EPISODE_LENGTH):
        preview = env.get_preview(active_indices) if isinstance(env, PreviewEnv) else None
        actions = compute_actions(EpisodeWindow.from_window(window, policy_states, preview))
        outcome = env.step(active_indices, actions)
        yield RolloutStep(
            active_indices, window.readings[:, -1], window.applied[:, -1], actions, outcome
        )
        is_running = ~(outcome.failures | outcome.truncations)
        if not is_running.any():
            return
        window = window.append_row(outcome.readings, actions)
        if not is_running.all():
            active_indices, window = active_indices[is_running], window.select_batch(is_running)
            policy_states = {policy: state[is_running] for policy, state in policy_states.items()}
    if task.time_limit is None:
        raise InputError(
            f"An episode of {plant.name} did not end in {_MAX_EPISODE_LENGTH:,} steps. Wrap it in "
            "gymnasium.wrappers.TimeLimit, or register it with max_episode_steps."
        )
