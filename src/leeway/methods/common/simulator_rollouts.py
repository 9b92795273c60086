"""Short simulator rollouts that start from logged states. They run on the host."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from pydantic import model_validator

from leeway.training.replay import Dataset, PriorityBuffer, Transitions
from leeway.training.settings import BatchSize, Count, Settings, SmallCount
from leeway.training.stage import Problem

_MAX_BUFFER_SIZE = 1_000_000  # Transitions.


class RolloutSettings(Settings):
    rollouts: BatchSize = 400
    rollout_length: SmallCount = 5  # h in the HYDRO paper.
    rollout_interval: Count = 1000

    @model_validator(mode="after")
    def _validate_rollout_size(self) -> Self:
        if self.rollouts * self.rollout_length > _MAX_BUFFER_SIZE:
            raise ValueError(
                f"rollouts × rollout_length must be at most {_MAX_BUFFER_SIZE:,}, but is "
                f"{self.rollouts:,} × {self.rollout_length:,}. Reduce either setting"
            )
        return self

    def create_buffer(self, data: Dataset) -> PriorityBuffer:
        """Return an empty buffer for all of a run's rollouts, up to `_MAX_BUFFER_SIZE`."""
        row_count = (
            math.ceil(self.steps / self.rollout_interval) * self.rollouts * self.rollout_length
        )
        return PriorityBuffer.create(data.transitions, min(row_count, _MAX_BUFFER_SIZE))


class RolloutBatch(NamedTuple):
    """Rollouts in time-major order, padded to `length` × `count` rows to avoid recompilation."""

    transitions: Transitions
    is_valid: Any  # False on the padding after a rollout's failure.
    has_reward: Any  # False if neither a reward formula nor the simulator gave the reward.


def create_rng(key: Array) -> np.random.Generator:
    """Return a NumPy generator that is seeded by a JAX PRNG key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def collect_rollouts(
    problem: Problem,
    policy: Callable[[np.ndarray], Any],
    count: int,
    length: int,
    rng: np.random.Generator,
) -> RolloutBatch:
    """Run `policy` in the simulator, from uniformly sampled logged states.

    Args:
        problem: A problem with a simulator.
        policy: Maps [count, state_size] states to [count, action_size] normalized actions.
        count: The number of rollouts.
        length: The number of steps per rollout.
        rng: Samples the initial states and the simulator's seeds.
    """
    log, normalizer, simulator = problem.log, problem.normalizer, problem.simulator
    assert simulator is not None
    window = log.get_windows(rng.integers(len(log), size=count))
    is_alive, steps = np.ones(count, bool), []
    for _ in range(length):
        state = normalizer.encode_window(window, np)
        requested_action = normalizer.denormalize_action(np.asarray(policy(state)))
        action = log.task.clip_action(requested_action, window.applied[:, -1])
        next_readings, reward = window.readings[:, -1].copy(), np.zeros(count, np.float32)
        has_reward = np.zeros(count, bool)
        # The simulator never receives the state of a failed rollout.
        if is_alive.any():
            result = simulator.step(
                window.select_batch(is_alive), action[is_alive], int(rng.integers(2**32))
            )
            next_readings[is_alive] = result.readings
            if result.rewards is not None:
                reward[is_alive], has_reward = result.rewards, is_alive
        has_failed = log.task.detect_failures(window, action, next_readings)
        transitions = Transitions.from_plant_units(
            normalizer, window, action, reward, next_readings, has_failed
        )
        steps.append(RolloutBatch(transitions, is_alive, has_reward))
        window, is_alive = window.append_row(next_readings, action), is_alive & ~has_failed
    return jax.tree.map(lambda *columns: np.concatenate(columns), *steps)
