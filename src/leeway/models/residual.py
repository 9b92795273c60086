"""The default dynamics model: an ARX fit, plus an ensemble of networks for its residuals.

The ARX (autoregressive with exogenous inputs) model is fitted by least squares in
`fit_arx_ensemble`. `leeway.models.regression` then trains the networks. A simulator, if there is
one, supplies a weak prior for the ARX fit and additional rows for the networks. In the manual
and the stage name, this model is called `twin`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from leeway.models.base import Prediction, StepInputs
from leeway.models.features import FeatureSet
from leeway.models.regression import (
    FitConfig,
    RegressionSettings,
    ResidualRegressor,
    SimulatorSampler,
)
from leeway.sysid import least_squares
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset
from leeway.training.settings import Count, Fraction, LayerSizes, PretrainBudget, SmallCount
from leeway.training.stage import State

# All chosen empirically.
_PRIOR_ROWS = 2  # The weight of the simulator's prior in the ARX fit, in logged rows.
_ARX_WHITENING_FLOOR = 0.05  # Added to the correlation matrix of the ARX inputs. See `Whitening`.
_NETWORK_WHITENING_FLOOR = 1  # The same for the networks' inputs.
_MIN_RESIDUAL_SCALE = 1e-3  # A fraction of the target's standard deviation.
_POOLING_GROWTH_FACTOR = 1.5  # Of the blocks of lags that the networks read.
_MIN_IMPROVEMENT = 0.03  # The fraction of the ARX validation error that the networks must remove.

# The relative increase in residual variance up to which an observation is fitted as an integrator.
# Feedback hides an integrator at low frequencies, where an unconstrained fit tends to the
# controller's inverse and so self-regulates. On simulated level loops a unit root costs at most
# 0.3% of the residual variance. A self-regulating plant keeps its gain under a unit root, as in an
# ARIX model.
UNIT_ROOT_TOLERANCE = 0.005


class ResidualDynamicsSettings(RegressionSettings):
    """The settings of the dynamics model."""

    ensemble_size: Annotated[int, Field(ge=2, le=32)] = 3
    model_history: SmallCount = 1  # The ARX order, in rows.
    model_hidden_sizes: LayerSizes = Field((160, 160, 160), alias="twin_hidden")
    # Maximum updates. Early stopping may use fewer.
    model_steps: Count = Field(12_000, alias="twin_steps")
    # The relative increase in residual variance up to which an observation gets a unit root.
    unit_root_tolerance: Fraction = UNIT_ROOT_TOLERANCE


class ResidualDynamics(eqx.Module):
    """A fitted one-step dynamics model, whose noise is a bootstrap of its validation residuals."""

    regressor: ResidualRegressor
    residuals: Array  # [validation rows, targets], in units of the predicted noise scale.
    disagreement_scale: Array  # The factor on the ensemble disagreement, at most 1.
    features: FeatureSet = eqx.field(static=True)  # On which the regressor was fitted.

    @classmethod
    def from_stages(
        cls,
        config: FitConfig,
        features: FeatureSet,
        stage_states: Mapping[str, State],
        data: Dataset,
    ) -> ResidualDynamics:
        """Take the regressor from the finished stage of `config`, and calibrate its uncertainty."""
        regressor, (inputs, targets) = config.get_result(stage_states, data)
        medians, noise_scales = regressor(inputs)
        residuals = targets - medians.mean(axis=0)
        # The cubic mean over the validation rows, because `sample_targets` returns the cube.
        mean_disagreement = jnp.cbrt((_compute_disagreement(medians / regressor.scale) ** 3).mean())
        # Scale down disagreement that is below the median validation residual: the sensor noise.
        noise_level = jnp.median(jnp.abs(residuals / regressor.scale))
        disagreement_scale = mean_disagreement / jnp.maximum(mean_disagreement, noise_level)
        return cls(regressor, residuals / noise_scales.mean(axis=0), disagreement_scale, features)

    def init_hidden_state(self, state: Array, normalizer: Normalizer) -> None:
        return None

    def predict_step(
        self, hidden_state: Array | None, inputs: StepInputs, normalizer: Normalizer
    ) -> Prediction:
        """See `DynamicsModel`. The values are medians, and a column that is not a target is 0."""
        medians, noise_scales = self._predict_targets(inputs)
        values = medians + self.features.get_target_offsets(inputs.state, jnp)
        return Prediction(None, self.scatter_targets(values), self.scatter_targets(noise_scales))

    def scatter_targets(self, targets: Array) -> Array:
        """Map [..., targets] to [..., observations + 1], with the reward last."""
        observation_count = len(self.features.task.observations)
        target_indices = self.features.roles.get_target_indices(observation_count)
        return targets @ np.eye(observation_count + 1, dtype=np.float32)[target_indices]

    def sample_targets(
        self, inputs: StepInputs, member_weights: Array, residual: Array, noise_weight: float
    ) -> tuple[Array, Array]:
        """Sample the targets of one step.

        Args:
            inputs: The state and the action.
            member_weights: [batch, members]. Standard normal weights sample a model from a
                Gaussian with the members' mean and covariance.
            residual: [batch, targets], rows of `residuals`.
            noise_weight: The factor on the noise. 0 gives a deterministic prediction.

        Returns:
            The targets, [batch, targets], and the cube of the scaled disagreement, [batch].
        """
        medians, noise_scales = self._predict_targets(inputs)
        ensemble_mean = medians.mean(axis=0)
        weighted_deviations = member_weights.T[..., None] * (medians - ensemble_mean)
        model_offset = weighted_deviations.sum(axis=0) / len(medians) ** 0.5
        # Skewed noise shifts the mean in proportion to its scale, so that term keeps its gradient.
        # The gradient of the zero-mean term would only add variance.
        noise_scale, mean_residual = noise_scales.mean(axis=0), self.residuals.mean(axis=0)
        noise_mean = noise_scale * mean_residual
        noise = noise_mean + jax.lax.stop_gradient(noise_scale) * (residual - mean_residual)
        member_std = _compute_disagreement(medians / self.regressor.scale)
        cubed_disagreement = (self.disagreement_scale * member_std) ** 3
        return ensemble_mean + model_offset + noise_weight * noise, cubed_disagreement

    def _predict_targets(self, inputs: StepInputs) -> tuple[Array, Array]:
        """Return the medians and the noise scales, each [members, batch, targets]."""
        return self.regressor(self.features.build_inputs(*inputs, jnp))


def build_dynamics_config(
    settings: ResidualDynamicsSettings,
    features: FeatureSet,
    simulator_sampler: SimulatorSampler | None,
    budget: PretrainBudget,
) -> FitConfig:
    """Fit the ARX model, and return the configuration that trains networks on its residuals."""
    coefficients, residual_scale = fit_arx_ensemble(settings, features, simulator_sampler)
    pooling_basis = features.input_lag_index.build_pooling_basis(_POOLING_GROWTH_FACTOR)
    whitening = least_squares.Whitening.fit(
        features.regression_sample.inputs, pooling_basis, floor=_NETWORK_WHITENING_FLOOR
    )
    return FitConfig(
        "twin",
        partial(features.build_batch, xp=jnp),
        features.rows,
        ResidualRegressor(whitening, coefficients, residual_scale, None),
        settings.model_hidden_sizes,
        budget.cap_steps(settings.model_steps),
        settings.use_soap,
        min_improvement=_MIN_IMPROVEMENT,
        simulator_sampler=simulator_sampler,
    )


def fit_arx_ensemble(
    settings: ResidualDynamicsSettings,
    features: FeatureSet,
    simulator_sampler: SimulatorSampler | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit an ARX model by least squares, and sample the ensemble's members from its posterior.

    Args:
        settings: The ARX order, the ensemble size and the unit root tolerance.
        features: Supplies the inputs and the targets.
        simulator_sampler: If given, its initial batch is a prior on the coefficients.

    Returns:
        The coefficients, [members, inputs + 1, targets], on centered inputs and an intercept, and
        the standard deviations of the residuals, [targets].
    """
    inputs, targets = features.regression_sample
    selection_basis = features.arx_lag_index.build_selection_basis(settings.model_history)
    whitening = least_squares.Whitening.fit(inputs, selection_basis, _ARX_WHITENING_FLOOR)
    design_matrix = least_squares.append_intercept(settings.use_linear_fit * whitening(inputs))
    information_matrix = least_squares.compute_information_matrix(design_matrix)
    information_vector = design_matrix.T @ targets
    if simulator_sampler:
        # The prior decides only where the log has no information, as for a constant action.
        prior_inputs, prior_targets = simulator_sampler.initial_batch
        prior_design = least_squares.append_intercept(
            settings.use_linear_fit * whitening(prior_inputs)
        )
        prior_design = prior_design - prior_design.mean(axis=0)
        prior_weight = _PRIOR_ROWS / len(prior_design)
        information_matrix += prior_weight * prior_design.T @ prior_design
        information_vector += (
            prior_weight * prior_design.T @ prior_targets * simulator_sampler.is_covered
        )
    estimate = np.linalg.solve(information_matrix, information_vector)
    residual_scale = np.maximum(
        (targets - design_matrix @ estimate).std(axis=0),
        _MIN_RESIDUAL_SCALE * least_squares.compute_stds(targets),
    )

    # Posterior samples disagree in the directions that the log does not excite. The unit prior
    # bounds their variance, which would otherwise dominate in a direction with no excitation.
    unit_noise = np.random.default_rng(0).normal(size=(settings.ensemble_size, *estimate.shape))
    information_matrix += np.eye(len(estimate))
    covariance_root = least_squares.compute_matrix_power(information_matrix, -0.5)
    deviations = covariance_root @ (unit_noise - unit_noise.mean(axis=0))
    coefficients = estimate + settings.use_linear_fit * residual_scale * deviations
    if settings.use_linear_fit and settings.model_history > 1:
        for index in features.roles.fed_back:
            # The target is a change, so a unit root means that its own lags' weights sum to 0.
            is_own_lag = features.arx_lag_index.signals == features.learned_indices[index]
            coefficients[..., index] = least_squares.constrain_unless_rejected(
                information_matrix,
                coefficients[..., index],
                np.append(is_own_lag @ whitening.matrix, 0),
                settings.unit_root_tolerance * len(design_matrix) * residual_scale[index] ** 2,
            )
    return whitening.fold_coefficients(coefficients), residual_scale


def _compute_disagreement(medians: Array) -> Array:
    """Return [batch], the root mean variance over the members of [members, batch, targets]."""
    return jnp.sqrt(medians.var(axis=0).mean(axis=-1) + 1e-12)
