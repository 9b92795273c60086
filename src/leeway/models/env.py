"""The model environment: differentiable model rollouts under domain randomization.

Each rollout starts at a logged row, with its own perturbation of the plant and its own draw from
the ensemble. It replays the logged setpoints and disturbances from that row on.
"""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.models.base import StepInputs
from leeway.models.features import FeatureSet
from leeway.models.ood import KnnSupport
from leeway.models.randomization import Perturbation, PerturbationScales, PerturbationSettings
from leeway.models.residual import ResidualDynamics
from leeway.models.setpoint_sampling import SetpointSample
from leeway.models.task_step import TaskStep
from leeway.models.termination import FAILURE_RANGE_MARGIN, get_fitted_hazard
from leeway.nn.networks import MLP
from leeway.sysid.log_statistics import select_start_rows
from leeway.training.replay import Dataset
from leeway.training.stage import State

# Both chosen empirically.
_INITIAL_ROWS = 30  # At the start of each episode. Rollouts start more often at these rows.
_ACTION_NOISE_STD = 0.25  # In the action's logged standard deviations.


class EnvState(NamedTuple):
    """The part of the rollouts' state that a step updates."""

    state: Array  # [rollouts, state size], normalized.
    perturbed_actions: Array  # [rollouts, periods * actions]: past actions, before their delay.
    row: Array  # [rollouts], the log row that supplies the setpoints and disturbances.


class RolloutState(NamedTuple):
    """A batch of rollouts: their current state, and what was sampled at their reset."""

    env_state: EnvState
    perturbation: Perturbation
    member_weights: Array  # [rollouts, members]. See `ResidualDynamics.sample_targets`.
    setpoint: SetpointSample | None = None


class StepNoise(NamedTuple):
    """The random inputs of one step."""

    action_noise: Array  # [rollouts, actions], added to the normalized action.
    residual: Array  # [rollouts, targets], from `ResidualDynamics.residuals`.
    key: Array | None  # See `TaskStep.compute_survival`.


class StepResult(NamedTuple):
    """The next state, and arrays of shape [rollouts]."""

    env_state: EnvState
    reward: Array  # In plant units.
    survival: Array  # The probability that the step does not fail.
    disagreement: Array  # The cube of the ensemble's. See `ResidualDynamics.sample_targets`.
    ood_distance: Array  # Of the next observations. See `KnnSupport`.


class ModelEnv(eqx.Module):
    """A batched environment over a fitted dynamics model, with the task's reward and failures."""

    model: ResidualDynamics
    hazard: MLP | None  # The failure classifier, if the task's failure rule is not sufficient.
    support: KnnSupport  # For the out-of-distribution penalty.
    perturbation_scales: PerturbationScales
    start_rows: Array  # The log rows at which a rollout may start.
    has_next_row: Array  # [log rows]: whether the row's episode continues.
    observation_bounds: Array  # [2, observations]: standardized minima and maxima of predictions.
    action_noise_std: Array  # [actions]
    noise_scale: float = eqx.field(static=True)

    @classmethod
    def from_model(
        cls,
        model: ResidualDynamics,
        stage_states: Mapping[str, State],
        data: Dataset,
        settings: PerturbationSettings,
        key: Array,
        *,
        arx_order: int,
        has_arx_fit: bool,
    ) -> ModelEnv:
        """Build the environment around a fitted dynamics model.

        Args:
            model: The fitted dynamics model.
            stage_states: The final states of the previous stages, for the hazard model.
            data: The normalized log.
            settings: The scales of the perturbations and of the noise.
            key: Selects the reference points of the out-of-distribution distance.
            arx_order: The rows that the ARX fit of `model` takes as input.
            has_arx_fit: Whether the linear part of `model` is more than an intercept.
        """
        features = model.features
        task, normalizer = features.task, features.normalizer
        start_rows = select_start_rows(features.log, _INITIAL_ROWS)[1]
        observation_count = len(task.observations)
        logged_min, logged_max = (bound[:observation_count] for bound in features.support_bounds)
        is_in_failure_rule = np.isin([*task.observations], [*task.failure_names])
        # Predictions may exceed the logged range, by enough to reach a failure or any setpoint.
        margin = (logged_max - logged_min) * np.where(is_in_failure_rule, FAILURE_RANGE_MARGIN, 1)
        observation_std = normalizer.reading_std[:observation_count]
        for name, (low, high) in task.setpoint_ranges.items():
            unit = task.setpoints[name].unit
            has_same_unit = [spec.unit == unit for spec in task.observations.values()]
            margin = np.maximum(margin, (high - low) / observation_std * has_same_unit)
        logged_observations = features.roles.select_active(data.transitions.state, data.normalizer)
        support = KnnSupport.from_points(logged_observations[start_rows], key)
        arx_coefficients = model.regressor.coefficients.mean(axis=0)[:-1] if has_arx_fit else None
        is_movable = normalizer.action_half_range > 0
        return cls(
            model,
            get_fitted_hazard(stage_states),
            support,
            PerturbationScales.from_features(features, settings, arx_order, arx_coefficients),
            jnp.asarray(start_rows),
            jnp.asarray(~features.log.ends),
            jnp.float32(np.stack([logged_min - margin, logged_max + margin])),
            jnp.float32(_ACTION_NOISE_STD * features.action_std * is_movable),
            settings.noise_scale,
        )

    def reset(self, data: Dataset, rollout_count: int, key: Array) -> RolloutState:
        """Start rollouts at random logged rows. Each perturbation acts from there as a step."""
        row_key, perturbation_key, member_key = jax.random.split(key, 3)
        rows = jax.random.choice(row_key, self.start_rows, (rollout_count,))
        return self.reset_at_rows(data, rows, perturbation_key, member_key)

    def reset_at_rows(
        self, data: Dataset, rows: Array, perturbation_key: Array, member_key: Array
    ) -> RolloutState:
        """Start one rollout at each log row in `rows`, [rollouts]."""
        rollout_count, observation_count = len(rows), self.observation_bounds.shape[1]
        ensemble_size, _, target_count = self.model.regressor.coefficients.shape
        state, past_actions = data.transitions.state[rows], data.transitions.action[rows]
        if data.normalizer.has_applied_actions:
            past_actions = data.normalizer.split_rows(state)[1].reshape(rollout_count, -1)
        perturbation = Perturbation.sample(
            perturbation_key, rollout_count, data.sizes[1], target_count, observation_count
        )
        member_weights = jax.random.normal(member_key, (rollout_count, ensemble_size))
        return RolloutState(EnvState(state, past_actions, rows), perturbation, member_weights)

    def sample_noise(self, step_count: int, rollout_count: int, key: Array) -> StepNoise:
        """Return the noise of `step_count` steps, stacked on a leading axis."""
        action_key, residual_key, failure_key = jax.random.split(key, 3)
        action_count = len(self.action_noise_std)
        unit_noise = jax.random.normal(action_key, (step_count, rollout_count, action_count))
        return StepNoise(
            self.noise_scale * self.action_noise_std * unit_noise,
            jax.random.choice(residual_key, self.model.residuals, (step_count, rollout_count)),
            jax.random.split(failure_key, step_count),
        )

    def step(
        self,
        features: FeatureSet,
        data: Dataset,
        rollouts: RolloutState,
        requested_action: Array,
        noise: StepNoise,
    ) -> StepResult:
        """Advance every rollout by one period, differentiably in the state and the action.

        The model receives the perturbed and delayed actions. The reward, the failure rule and the
        next state receive the controller's own action, so the policy cannot observe a perturbation
        directly.

        Args:
            features: The feature set on which the model was fitted.
            data: The normalized log.
            rollouts: The rollouts before the step.
            requested_action: [rollouts, actions], normalized, before the task's action limits.
            noise: The noise of this step.
        """
        (state, past_actions, row), perturbation = rollouts.env_state, rollouts.perturbation
        task, normalizer, scales = features.task, data.normalizer, self.perturbation_scales
        observation_count, action_count = len(task.observations), requested_action.shape[1]
        task_step = TaskStep.from_action(task, normalizer, state, requested_action)

        perturbed_action = scales.perturb_action(
            perturbation,
            task_step.action + noise.action_noise,
            normalizer.get_latest_readings(state, observation_count),
        )
        perturbed_actions = jnp.concatenate([past_actions, perturbed_action], axis=1)
        delayed_actions = scales.delay_actions(
            perturbation, perturbed_actions.reshape(len(perturbed_actions), -1, action_count)
        )
        past_delayed_actions, delayed_action = jnp.split(
            delayed_actions.reshape(perturbed_actions.shape), [past_actions.shape[1]], axis=1
        )
        model_state = state
        if normalizer.has_applied_actions:
            past_readings = state[:, : -past_delayed_actions.shape[1]]
            model_state = jnp.concatenate([past_readings, past_delayed_actions], axis=1)

        inputs = StepInputs(model_state, delayed_action, task_step.declared_readings)
        targets, disagreement = self.model.sample_targets(
            inputs, rollouts.member_weights, noise.residual, self.noise_scale
        )
        target_offsets = features.get_target_offsets(state, jnp)
        targets += target_offsets + scales.compute_disturbance(perturbation)

        prediction = self.model.scatter_targets(targets)
        observations = jnp.clip(
            prediction[:, :observation_count],
            self.observation_bounds[0],
            self.observation_bounds[1],
        )
        next_readings, reward, _ = task_step.evaluate_prediction(
            jnp.column_stack([observations, prediction[:, observation_count]])
        )

        exogenous = normalizer.gather_latest_readings(data.transitions.next_state, row)
        if rollouts.setpoint:
            exogenous = rollouts.setpoint.override_setpoints(exogenous)
        next_observations = normalizer.normalize_readings(next_readings)[:, :observation_count]
        if replayed := features.roles.replayed:
            is_replayed = np.isin(range(observation_count), replayed)
            next_observations = jnp.where(
                is_replayed, exogenous[:, :observation_count], next_observations
            )
        next_row = jnp.concatenate([next_observations, exogenous[:, observation_count:]], axis=1)
        env_state = EnvState(
            normalizer.advance_state(state, next_row, task_step.action),
            perturbed_actions[:, action_count:],
            row + self.has_next_row[row],
        )
        ood_distance = self.support.compute_ood_distance(
            features.roles.select_active(env_state.state, normalizer)
        )
        survival = task_step.compute_survival(next_readings, self.hazard, noise.key)
        return StepResult(env_state, reward, survival, disagreement, ood_distance)
