"""Rollouts in each member of a dynamics ensemble, under a policy that runs outside JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.window import Window
from leeway.models.env import ModelEnv, RolloutState, StepNoise
from leeway.models.features import FeatureSet
from leeway.nn.trees import select_rows
from leeway.training.replay import Dataset

# Standard deviations from the logged mean at which a rollout has diverged, and counts as failed.
_DIVERGENCE_LIMIT = 1000

# Maps the period index and the rollouts' windows to actions [rollouts, actions], in plant units.
RolloutPolicy = Callable[[int, Window], np.ndarray]


class Trajectory(NamedTuple):
    """A batch of rollouts, in plant units.

    Attributes:
        observations: [periods, rollouts, observations], or empty without `keep_observations`.
        rewards: [periods, rollouts].
        survivals: [periods, rollouts], the probability of no failure in each period.
        disagreement: [periods, rollouts], the cubed ensemble disagreement.
        is_clipped: [periods, rollouts], whether an observation is at a bound of the model, which
            the plant does not have.
        extremes: [2, rollouts, observations + 1], the minima and maxima before a failure. The last
            column is the reward.
    """

    observations: Any
    rewards: Any
    survivals: Any
    disagreement: Any
    is_clipped: Any
    extremes: Any = None

    @property
    def alive(self) -> np.ndarray:
        """The probability of no failure before each period, [periods, rollouts]."""
        return np.insert(self.survivals[:-1], 0, 1, axis=0).cumprod(axis=0, dtype=float)

    @property
    def failure_probability(self) -> np.ndarray:
        """The probability of a failure in any period, [rollouts]."""
        return 1 - self.survivals.prod(axis=0, dtype=float)

    def compute_expected_rewards(self, reward_floor: np.ndarray) -> np.ndarray:
        """Return [periods, rollouts], where a plant that has failed earns `reward_floor`."""
        return reward_floor + self.alive * (self.rewards - reward_floor)


class RolloutRunner:
    """Alternates a compiled step of `env` with calls to a policy, such as an ONNX controller."""

    def __init__(self, features: FeatureSet, env: ModelEnv, data: Dataset) -> None:
        self._normalizer, self._env, self._data = features.normalizer, env, data
        self._step = jax.jit(partial(_step_rollouts, features), static_argnames="copy_count")

    def run_policy(
        self,
        start_rows: np.ndarray,
        copy_count: int,
        period_count: int,
        policy: RolloutPolicy,
        loads: np.ndarray | None = None,
        keep_observations: bool = False,
    ) -> Trajectory:
        """Return rollouts, ordered by copy, then by member, then by start.

        Args:
            start_rows: [starts], the rows of the log at which rollouts begin.
            copy_count: How often each rollout is repeated, with the same noise and load.
            period_count: The length of each rollout.
            policy: Selects the actions of all rollouts in one period.
            loads: [segments, members * starts, actions], unmeasured offsets on the normalized
                actions. Each segment lasts an equal part of `period_count`.
            keep_observations: Whether to return every period's observations.
        """
        rollouts, window, keys = _reset_rollouts(
            self._env, self._data, start_rows, copy_count, period_count
        )
        steps, alive, extremes = [], np.ones(len(window.readings)), None
        loads = np.zeros((1, 1, 1)) if loads is None else np.tile(loads, (1, copy_count, 1))
        loads = loads.astype(np.float32)
        for period, key in enumerate(np.asarray(keys)):
            plant_action = policy(period, jax.tree.map(np.asarray, window))
            action = self._normalizer.normalize_action(plant_action, np)
            load = loads[period * len(loads) // period_count]
            rollouts, window, step = self._step(
                self._env, self._data, rollouts, action, load, key, copy_count
            )
            step = jax.tree.map(np.asarray, step)
            outputs = np.column_stack([step.observations, step.rewards])
            extremes = np.stack([outputs, outputs]) if extremes is None else extremes
            is_running = (alive > 0.5)[:, None]
            np.minimum(extremes[0], outputs, out=extremes[0], where=is_running)
            np.maximum(extremes[1], outputs, out=extremes[1], where=is_running)
            alive *= step.survivals
            observations = step.observations if keep_observations else np.zeros(0)
            steps.append(step._replace(observations=observations))
        return jax.tree.map(lambda *rows: np.stack(rows), *steps)._replace(extremes=extremes)


@partial(jax.jit, static_argnames=("copy_count", "period_count"))
def _reset_rollouts(
    env: ModelEnv, data: Dataset, start_rows: Array, copy_count: int, period_count: int
) -> tuple[RolloutState, Window, Array]:
    """Return rollouts that each follow one member, their windows, and a key for each period."""
    member_count = len(env.model.regressor.coefficients)
    rows = jnp.tile(start_rows, copy_count * member_count)
    rollouts = env.reset_at_rows(data, rows, *jax.random.split(jax.random.key(0)))
    member_indices = jnp.arange(len(rows)) // len(start_rows) % member_count
    one_hot = jax.nn.one_hot(member_indices, member_count)
    keys = jax.random.key_data(jax.random.split(jax.random.key(1), period_count))
    window = data.normalizer.decode_state(rollouts.env_state.state)
    # `ResidualDynamics.sample_targets` divides the weights by the square root of the member count.
    return rollouts._replace(member_weights=member_count**0.5 * one_hot), window, keys


def _step_rollouts(
    features: FeatureSet,
    env: ModelEnv,
    data: Dataset,
    rollouts: RolloutState,
    action: Array,
    load: Array,
    key: Array,
    copy_count: int,
) -> tuple[RolloutState, Window, Trajectory]:
    """Advance by one period. `load` replaces the action noise, and a failed rollout is frozen."""
    observation_count = len(features.task.observations)
    noise = env.sample_noise(1, len(action) // copy_count, jax.random.wrap_key_data(key))
    residual = jnp.tile(noise.residual[0], (copy_count, 1))
    result = env.step(features, data, rollouts, action, StepNoise(load, residual, None))
    normalized = data.normalizer.get_latest_readings(result.env_state.state, observation_count)
    low, high = env.observation_bounds
    is_at_bound = ((normalized <= low) | (normalized >= high)) & (low < high)
    is_clipped = is_at_bound[:, features.learned_indices].any(axis=1)
    survival = jnp.where((jnp.abs(normalized) < _DIVERGENCE_LIMIT).all(axis=1), result.survival, 0)
    env_state = select_rows(survival > 0, result.env_state, rollouts.env_state)
    window = data.normalizer.decode_state(env_state.state)
    observations = window.readings[:, -1, :observation_count]
    step = Trajectory(observations, result.reward, survival, result.disagreement, is_clipped)
    return rollouts._replace(env_state=env_state), window, step
