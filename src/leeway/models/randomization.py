"""Domain randomization: persistent perturbations of the dynamics model, sampled per rollout.

There are five kinds: actuator gain, actuator bias, delay, a constant disturbance, and a coupling
from the observations to the actions. Each acts on the model's inputs or outputs and is scaled from
the log, so none needs a physical parameter of the plant.
"""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from leeway.models.features import FeatureSet
from leeway.sysid import least_squares
from leeway.training.settings import NonNegative, Settings

# The scale of each kind at a robustness of 1. All chosen empirically.
_LOG_GAIN_SCALE = 0.12
_BIAS_SCALE = 0.08  # A fraction of the action's half range.
_MAX_BIAS_STDS = 1.6  # Bounds the bias scale, in the action's logged standard deviations.
_BASE_DELAY_SCALE = 0.1  # Periods.
_DELAY_SCALE_PER_ORDER = 0.04  # Periods that are added for each lag of the ARX fit.
_DISTURBANCE_SCALE = 0.3  # Standard deviations of the targets, given the state.

# The distribution of a perturbation. All chosen empirically.
_ACTIVE_PROBABILITY = 0.7  # That a kind is nonzero in a rollout.
_NEGATIVE_DELAY_PROBABILITY = 0.4  # That a delay shortens the dead time.
_MAX_MAGNITUDE = 2.5  # In units of the kind's scale.
_MAX_DIRECTION_STDS = 2  # Clips each normal component of a kind's direction.
_MAX_PERTURBED_ACTION = 1.2  # Normalized. A stronger actuator exceeds the limits of ±1.


class PerturbationSettings(Settings):
    """The settings of domain randomization."""

    robustness: Annotated[float, Field(ge=0, le=5)] = 1  # Scales every perturbation.
    # The coupling scale: standard deviations of an action per standard deviation of observations.
    coupling_scale: NonNegative = 0.2
    noise_scale: NonNegative = 1  # Scales the action noise and the model residuals of each step.


class Perturbation(NamedTuple):
    """One perturbation per rollout, in units of `PerturbationScales`."""

    log_gain: Array  # [rollouts, actions]
    bias: Array  # [rollouts, actions]
    delay: Array  # [rollouts, 1]
    disturbance: Array  # [rollouts, targets]
    coupling: Array  # [rollouts, actions, observations]

    @classmethod
    def sample(
        cls,
        key: Array,
        rollout_count: int,
        action_count: int,
        target_count: int,
        observation_count: int,
    ) -> Perturbation:
        """Sample each kind as a magnitude times a random direction.

        A magnitude is 0 with probability 1 − `_ACTIVE_PROBABILITY` and otherwise exponential, so
        most perturbations are small and a few are large.
        """
        magnitude_key, sign_key, direction_key = jax.random.split(key, 3)
        magnitudes = jax.random.exponential(magnitude_key, (len(cls._fields), rollout_count, 1))
        # A unit exponential exceeds -log(p) with probability p, and its excess is exponential.
        magnitudes = jnp.clip(magnitudes + np.log(_ACTIVE_PROBABILITY), 0, _MAX_MAGNITUDE)
        # The first axis of `magnitudes` follows the order of the fields.
        coupling_size = action_count * observation_count
        end_indices = np.cumsum([action_count, action_count, target_count, coupling_size])
        directions = jax.random.normal(direction_key, (rollout_count, end_indices[-1]))
        directions = jnp.clip(directions, -_MAX_DIRECTION_STDS, _MAX_DIRECTION_STDS)
        log_gain, bias, disturbance, coupling = jnp.split(directions, end_indices[:-1], axis=1)
        coupling = magnitudes[4] * coupling / observation_count**0.5
        coupling = coupling.reshape(rollout_count, action_count, observation_count)
        is_negative = jax.random.bernoulli(
            sign_key, _NEGATIVE_DELAY_PROBABILITY, (rollout_count, 1)
        )
        delay = jnp.where(is_negative, -1, 1) * magnitudes[2]
        return cls(
            magnitudes[0] * log_gain,
            magnitudes[1] * bias,
            delay,
            magnitudes[3] * disturbance,
            coupling,
        )

    @property
    def critic_features(self) -> Array:
        """[rollouts, features], the privileged inputs of an asymmetric critic.

        The coupling is omitted, because it has too many coefficients to learn from.
        """
        return jnp.column_stack([self.log_gain, self.bias, self.delay, self.disturbance])


class PerturbationScales(NamedTuple):
    """The factors from a `Perturbation` to normalized actions, periods and targets."""

    mean_action: Array  # [actions], the operating point about which a gain acts.
    log_gain: Array
    bias: Array  # [actions]
    delay: Array  # Periods.
    disturbance: Array  # [targets, targets]
    coupling: Array  # [actions]

    @classmethod
    def from_features(
        cls,
        features: FeatureSet,
        settings: PerturbationSettings,
        arx_order: int,
        arx_coefficients: Array | None,
    ) -> PerturbationScales:
        """Derive the scales from the log.

        Args:
            features: The feature set on which the dynamics model was fitted.
            settings: The robustness and the coupling scale.
            arx_order: The rows that the ARX fit takes as input.
            arx_coefficients: [inputs, targets], the ensemble's mean, without the intercept. None
                if the model has no ARX fit.
        """
        sample, is_movable = features.sample, features.normalizer.action_half_range > 0
        # A disturbance has the covariance of the targets given the state, which comes from the
        # actions and the noise. Disturbing each target independently would give infeasible states.
        targets = features.regression_sample.targets
        residuals = least_squares.compute_residuals(sample.state, targets)
        covariance = residuals.T @ residuals / len(residuals)
        disturbance = least_squares.compute_matrix_power(covariance, 0.5)
        if features.roles.actions and arx_coefficients is not None:
            # On a slow plant the residuals are mostly sensor noise, and no action could reject a
            # disturbance of that size.
            action_gains = jnp.stack(
                [features.get_action_mask(i) @ arx_coefficients for i in features.roles.actions]
            )
            relative_gains = action_gains / least_squares.compute_stds(residuals)
            control_authority = jnp.square(relative_gains).sum(axis=0).max() ** 0.5
            disturbance = disturbance * jnp.minimum(control_authority, 1)
        bias = is_movable * np.minimum(_BIAS_SCALE, _MAX_BIAS_STDS * features.action_std)
        delay = _BASE_DELAY_SCALE + _DELAY_SCALE_PER_ORDER * arx_order
        coupling = settings.coupling_scale * is_movable * features.action_std
        base_scales = _LOG_GAIN_SCALE, bias, delay, _DISTURBANCE_SCALE * disturbance, coupling
        scales = (settings.robustness * scale for scale in base_scales)
        return cls(*map(jnp.float32, (sample.action.mean(axis=0), *scales)))

    def perturb_action(
        self, perturbation: Perturbation, action: Array, observations: Array
    ) -> Array:
        """Return `action` after the gain, the bias and the coupling, but before the delay.

        Args:
            perturbation: The rollouts' perturbations.
            action: [rollouts, actions], normalized.
            observations: [rollouts, observations], standardized.
        """
        deviation = jnp.exp(self.log_gain * perturbation.log_gain) * (action - self.mean_action)
        coupling = self.coupling * (perturbation.coupling * observations[:, None]).sum(axis=-1)
        perturbed_action = self.mean_action + deviation + self.bias * perturbation.bias + coupling
        return jnp.clip(perturbed_action, -_MAX_PERTURBED_ACTION, _MAX_PERTURBED_ACTION)

    def delay_actions(self, perturbation: Perturbation, actions: Array) -> Array:
        """Shift `actions`, [rollouts, periods, actions], in time by linear interpolation.

        A low-pass filter in place of the shift would let a high-gain policy go unpenalized.
        """
        periods = np.arange(actions.shape[1])
        source_periods = jnp.clip(periods - self.delay * perturbation.delay, 0, periods[-1])
        return jax.nn.relu(1 - jnp.abs(source_periods[..., None] - periods)) @ actions

    def compute_disturbance(self, perturbation: Perturbation) -> Array:
        """Return [rollouts, targets], the constant offset on the model's predictions."""
        return perturbation.disturbance @ self.disturbance
