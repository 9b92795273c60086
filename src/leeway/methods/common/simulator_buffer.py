"""The replay buffer of simulated transitions that H2O, PAR and VGDF fill during training."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from leeway.errors import InputError
from leeway.methods.common.sac import SACSettings, sample_action
from leeway.methods.common.simulator_rollouts import RolloutSettings, collect_rollouts, create_rng
from leeway.nn.networks import MLP
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.replay import Dataset, PriorityBuffer, Transitions
from leeway.training.settings import BatchSize, SmallCount
from leeway.training.stage import Problem, Stage


class HybridSACSettings(SACSettings, RolloutSettings):
    rollouts: BatchSize = 40
    rollout_length: SmallCount = 50


# These give the same total number of simulator steps as HYDRO's `fast` preset.
FAST_SETTINGS = {"rollout_interval": 250, "rollouts": 60, "rollout_length": 25}


def build_problem(
    settings: HybridSACSettings, analysis: LogAnalysis, simulator: Simulator | None
) -> Problem:
    """Return the problem with its simulator. Raise `InputError` if that gives no rewards."""
    log = analysis.log
    if simulator and simulator.step(log.get_windows(np.arange(1)), log.actions[:1]).rewards is None:
        raise InputError(
            f"This method needs the simulator's rewards. Return '{log.task.reward_column}' from "
            "it, or give the task a reward formula."
        )
    return Problem.from_log(log, simulator)


def sample_batches(
    settings: HybridSACSettings, data: Dataset, buffer: PriorityBuffer, key: Array
) -> tuple[Transitions, Transitions]:
    """Sample a logged batch and a simulated batch uniformly, each of `batch_size` transitions."""
    logged_key, buffer_key = jax.random.split(key)
    indices = jax.random.randint(buffer_key, (settings.batch_size,), 0, buffer.size)
    return data.sample(logged_key, settings.batch_size), buffer.transitions.take(indices)


def build_hybrid_stage(
    settings: HybridSACSettings,
    problem: Problem,
    start: Callable,
    update: Callable,
    get_exploration_actor: Callable[[Any], MLP] = lambda state: state.agent.actor.params,
) -> Stage:
    """Return the "improve" stage, which runs simulator rollouts every `rollout_interval` updates.

    Args:
        settings: The method's settings.
        problem: A problem with a simulator.
        start: As in `Stage`. The state must have a `buffer` from `settings.create_buffer`.
        update: As in `Stage`.
        get_exploration_actor: Maps the stage's state to the actor that runs in the simulator.
    """

    def fill_buffer(state: Any, data: Dataset, key: Array) -> Any:
        rng, actor = create_rng(key), get_exploration_actor(state)

        def sample_actions(states: np.ndarray) -> Array:
            noise = rng.normal(size=(len(states), data.sizes[1]))
            return _jit_sample_action(actor, states, noise)[0]

        rollouts = collect_rollouts(
            problem, sample_actions, settings.rollouts, settings.rollout_length, rng
        )
        buffer = _jit_add_transitions(state.buffer, rollouts.transitions, rollouts.is_valid)
        return state._replace(buffer=buffer)

    return Stage("improve", settings.steps, start, update, fill_buffer, settings.rollout_interval)


_jit_sample_action = jax.jit(sample_action)
_jit_add_transitions = jax.jit(PriorityBuffer.add)
