"""LION's pessimistic model environment: a differentiable step under the worst ensemble member.

The reward is the minimum over the members, e(s, a) in equation 1 of AutoLION.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from leeway.data.task import Task
from leeway.models.base import DynamicsModel, StepInputs
from leeway.models.ood import KnnSupport
from leeway.models.signal_roles import SignalRoles
from leeway.models.task_step import TaskStep
from leeway.models.termination import FAILURE_RANGE_MARGIN, get_fitted_hazard
from leeway.models.trainer import get_fitted_ensemble
from leeway.nn.networks import MLP
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset
from leeway.training.settings import NonNegative, Settings
from leeway.training.stage import State


class PessimisticEnvSettings(Settings):
    """The defaults are LION's."""

    optimistic_clipping: bool = (
        True  # Whether clipping a prediction to the log's range may raise a reward.
    )
    # The OOD penalty, in standard deviations of the reward per standard deviation of distance.
    ood_weight: NonNegative = Field(0, alias="caution")
    noise_scale: NonNegative = 0  # On the next readings, in the predicted standard deviations.


class EnvState(NamedTuple):
    state: Array  # [rollouts, state size], normalized.
    hidden_state: Array | None  # See `DynamicsModel`.


class StepResult(NamedTuple):
    """The next state, and arrays of shape [rollouts]."""

    env_state: EnvState
    reward: Array  # In plant units.
    ood_penalty: Array  # For out-of-distribution observations, in the reward's unit.
    survival: Array  # The probability that the step does not fail.


class PessimisticModelEnv(eqx.Module):
    """A batched environment over a fitted ensemble, with the task's reward and failures."""

    ensemble: DynamicsModel
    hazard: MLP | None
    # [observations + 1]: bounds on the standardized observations, then the normalized reward.
    prediction_min: Array
    prediction_max: Array
    support: KnnSupport
    reward_std: Array  # In plant units.
    settings: PessimisticEnvSettings = eqx.field(static=True)

    @classmethod
    def from_stages(
        cls,
        stage_states: Mapping[str, State],
        data: Dataset,
        task: Task,
        settings: PessimisticEnvSettings,
        support_rows: np.ndarray,
        key: Array,
    ) -> Self:
        """Build the environment from the fitted ensemble and hazard model.

        Args:
            stage_states: The final states of the previous stages, by name.
            data: The normalized log.
            task: The log's task.
            settings: The clipping, OOD penalty and noise settings.
            support_rows: The log rows that define which observations are in distribution.
            key: Selects the reference points among `support_rows`.
        """
        transitions, normalizer = data.transitions, data.normalizer
        observation_count = len(task.observations)
        logged_values = jnp.concatenate(
            [
                jnp.column_stack(
                    [normalizer.get_latest_readings(state, observation_count), transitions.reward]
                )
                for state in (transitions.state, transitions.next_state)
            ]
        )
        low, high = logged_values.min(axis=0), logged_values.max(axis=0)
        is_in_failure_rule = np.isin([*task.observations], [*task.failure_names])
        margin = FAILURE_RANGE_MARGIN * (high - low) * np.append(is_in_failure_rule, False)
        logged_observations = SignalRoles.from_task(task).select_active(
            transitions.state, normalizer
        )
        support = KnnSupport.from_points(logged_observations[support_rows], key)
        reward_std = normalizer.reward_scale * transitions.reward.std()
        ensemble, hazard = get_fitted_ensemble(stage_states, data), get_fitted_hazard(stage_states)
        return cls(ensemble, hazard, low - margin, high + margin, support, reward_std, settings)

    def reset(self, state: Array, normalizer: Normalizer) -> EnvState:
        """Start one rollout at each normalized state in `state`, [rollouts, state size]."""
        return EnvState(state, self.ensemble.init_hidden_state(state, normalizer))

    def step(
        self,
        env_state: EnvState,
        requested_action: Array,
        task: Task,
        normalizer: Normalizer,
        key: Array,
    ) -> StepResult:
        """Advance every rollout by one period under its worst member.

        The worst member is one that predicts a failure or, if none does, the one with the lowest
        reward. It supplies both the reward and the next readings.

        Args:
            env_state: The rollouts before the step.
            requested_action: [rollouts, actions], normalized, before the task's action limits.
            task: Supplies the action limits, the reward and the failure rule.
            normalizer: The log's normalizer.
            key: For the smoothed failure rule and the observation noise.
        """
        task_step = TaskStep.from_action(task, normalizer, env_state.state, requested_action)
        observation_count = len(task.observations)
        inputs = StepInputs(env_state.state, task_step.action, task_step.declared_readings)
        hidden_state, predictions, stds = self.ensemble.predict_step(
            env_state.hidden_state, inputs, normalizer
        )
        evaluate_members = jax.vmap(task_step.evaluate_prediction)
        member_readings, rewards, failures = evaluate_members(
            jnp.clip(predictions, self.prediction_min, self.prediction_max)
        )
        if not self.settings.optimistic_clipping:
            rewards = jnp.minimum(rewards, evaluate_members(predictions)[1])
        scores = jnp.where(failures, -jnp.inf, rewards)
        is_worst = jax.nn.one_hot(scores.argmin(axis=0), len(rewards), axis=0)
        next_readings = (is_worst[..., None] * member_readings).sum(axis=0)
        reward = (is_worst * rewards).sum(axis=0)

        survival = task_step.compute_survival(next_readings, self.hazard, key)
        if self.settings.noise_scale:
            worst_std = (is_worst[..., None] * stds).sum(axis=0)
            noise_std = jax.lax.stop_gradient(worst_std[:, :observation_count])
            noise = noise_std * jax.random.normal(jax.random.fold_in(key, 1), noise_std.shape)
            noise *= self.settings.noise_scale * normalizer.reading_std[:observation_count]
            next_readings = task_step.complete_readings(
                next_readings[:, :observation_count] + noise
            )
        next_state = normalizer.advance_state(
            env_state.state, normalizer.normalize_readings(next_readings), task_step.action
        )
        ood_penalty = jnp.zeros_like(reward)
        if self.settings.ood_weight:
            # Far from the log all members saturate alike, so their minimum is not pessimistic.
            ood_distance = self.support.compute_ood_distance(
                SignalRoles.from_task(task).select_active(next_state, normalizer)
            )
            ood_penalty = self.settings.ood_weight * self.reward_std * ood_distance
        return StepResult(EnvState(next_state, hidden_state), reward, ood_penalty, survival)
