"""Behavior cloning of the logged controller, and the residual policy that corrects the clone.

Actions are normalized to [-1, 1] throughout.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.window import Window
from leeway.methods.common.dial import (
    CLONE_ACTION_SCALE,
    PolicyOutput,
    compute_clone_weight,
    compute_saturation,
    standardize_dial,
)
from leeway.models.features import FeatureSet, RegressionBatch
from leeway.models.regression import FitConfig, RegressionSettings, ResidualRegressor
from leeway.nn.networks import MLP
from leeway.sysid import least_squares
from leeway.sysid.control_law import ControlLaw
from leeway.training.normalization import Normalizer
from leeway.training.settings import Count, LayerSizes, SmallCount

# The thresholds and sizes were chosen empirically.
_SATURATION_LIMIT = 0.9999  # A normalized action of this magnitude is at its actuator limit.
_EXACT_FIT_STD = 1e-4  # Normalized. A linear fit with a smaller residual needs no network.
_MIN_NETWORK_IMPROVEMENT = 0.01  # Fraction of the linear fit's error that networks must remove.
_CLONE_ENSEMBLE_SIZE = 3
_MAX_INTEGRATOR_LEAK = 0.02  # Per period. Up to this leak, a control law has integral action.
# A control law is linear if its residual is below this fraction of the action's moves, both as
# standard deviations.
_MAX_RESIDUAL_PER_MOVE = 0.5
# Below this regression slope of the logged actions on the clone's, many actions were random.
_MIN_DETERMINISTIC_SLOPE = 0.85
_POOLING_GROWTH = 1.3  # Ratio of the lags of consecutive blocks in the actor's pooled history.
_CORRECTION_STDS = 2  # Standard deviations of the logged action per unit of actor output.
# Regularization of each whitening. See `Whitening.fit`.
_LINEAR_WHITENING_FLOOR, _CLONE_WHITENING_FLOOR, _ACTOR_WHITENING_FLOOR = 1e-3, 1, 0.1

_IDENTITY_CALIBRATION = np.array([[1], [0]])  # Slope 1 and offset 0.


class CloneSettings(RegressionSettings):
    """The settings of behavior cloning (BC)."""

    bc_history: SmallCount = 1  # Rows that the clone takes as input.
    bc_hidden_sizes: LayerSizes = (128, 128)
    bc_steps: Count = 3000  # Maximum updates. Early stopping may use fewer.


class ResidualPolicy(NamedTuple):
    """The fixed part of the policy: the clone, and the scaling of the actor's input and output.

    Attributes:
        clone: Predicts the median logged action from the state.
        whitening: Maps the state to the input of the actor and the critic.
        correction_scale: [actions], the factor on the actor's output. It is 0 for an action that
            must stay the clone's.
        calibration: [2, actions], the slope and the offset from the clone's action to the mean
            logged action.
    """

    clone: ResidualRegressor
    whitening: least_squares.Whitening
    correction_scale: Array
    calibration: Array

    @classmethod
    def from_clone(
        cls,
        clone: ResidualRegressor,
        held_out: RegressionBatch,
        features: FeatureSet,
        is_correctable: np.ndarray,
        integral_columns: list[np.ndarray],
    ) -> Self:
        """Build the policy around a trained clone.

        Args:
            clone: The result of the `clone` stage.
            held_out: States and logged actions that `clone` was not trained on.
            features: The log's regressors.
            is_correctable: [actions], whether the actor may change each action.
            integral_columns: The result of `find_integral_columns`, for the actions whose
                integral action is to be preserved.
        """
        basis = features.state_lag_index.build_pooling_basis(_POOLING_GROWTH)
        # An actor that observes an action's increments but not its level cannot cancel integral
        # action: the steady-state measurements do not depend on the action that the plant needs.
        for columns in integral_columns:
            basis[columns[-1]] -= basis[columns].sum(axis=0)
        whitening = least_squares.Whitening.fit(
            features.sample.state, basis, floor=_ACTOR_WHITENING_FLOOR
        )
        correction_scale = is_correctable * np.minimum(_CORRECTION_STDS * features.action_std, 1)
        # A control law with integral action is not rescaled, since its integrator would leak.
        calibration = (
            _IDENTITY_CALIBRATION if integral_columns else _fit_calibration(clone, held_out)
        )
        return cls(clone, *jax.tree.map(jnp.float32, (whitening, correction_scale, calibration)))

    def select_action(self, actor: MLP, state: Array, dial: Array) -> PolicyOutput:
        """Return the clone's action plus the actor's correction, weighted by 1 - (1 - dial)**4.

        Args:
            actor: Maps the whitened state and the dial to a correction before the tanh.
            state: [batch, state size], normalized.
            dial: [batch], in [0, 1].
        """
        slope, offset = self.calibration[0], self.calibration[1]
        clone_action = jnp.clip(slope * _predict_median(self.clone, state) + offset, -1, 1)
        pre_tanh = self.correction_scale * actor(self.whitening(state), standardize_dial(dial))
        pre_tanh += jnp.arctanh(CLONE_ACTION_SCALE * clone_action)
        # Subtract the scaled action, so that this is 0 if the actor's output is 0. A remainder
        # proportional to `clone_action` would make the clone's integrator leak.
        correction = jnp.tanh(pre_tanh) - CLONE_ACTION_SCALE * clone_action
        action = clone_action + (1 - compute_clone_weight(dial)) * correction
        return PolicyOutput(action, clone_action, compute_saturation(pre_tanh))


def build_clone_config(
    settings: CloneSettings,
    features: FeatureSet,
    law: ControlLaw | None = None,
    rows: np.ndarray | None = None,
) -> FitConfig:
    """Fit the clone's linear part, and return the configuration that trains its networks.

    Both parts estimate the median action, so that exploration noise and periods of manual control
    do not bias the estimate of the control law. If the linear fit is exact, no network is trained.

    Args:
        settings: The clone's settings.
        features: The log and its regressors.
        law: If given, its usable loops replace the fit, which noisy measurements would shrink.
        rows: The log rows to imitate. The default is all.
    """
    if rows is not None:
        features = FeatureSet(features.log, features.normalizer, rows, features.roles.replayed)
    state, action = features.sample.state, features.sample.action
    basis = features.state_lag_index.build_selection_basis(settings.bc_history)
    # Exclude constant signals, whose weights would keep their random initial values.
    basis = basis * (np.ptp(state, axis=0) > 0)[:, None]
    linear_whitening = least_squares.Whitening.fit(state, basis, _LINEAR_WHITENING_FLOOR)
    network_whitening = least_squares.Whitening.fit(state, basis, _CLONE_WHITENING_FLOOR)
    inputs = least_squares.append_intercept(settings.use_linear_fit * linear_whitening(state))
    fit = np.column_stack(
        [
            least_squares.fit_least_absolute_deviations(inputs, target, _SATURATION_LIMIT)
            for target in action.T
        ]
    )
    residual_std = np.maximum((np.clip(inputs @ fit, -1, 1) - action).std(axis=0), _EXACT_FIT_STD)
    if law:
        residual_std[law.is_usable] = _EXACT_FIT_STD
    is_exact = bool((residual_std == _EXACT_FIT_STD).all())
    member_count = 1 if is_exact else _CLONE_ENSEMBLE_SIZE
    coefficients = linear_whitening.fold_coefficients(np.stack([fit] * member_count))
    if law:
        exact = _linearize_law(law, features.normalizer, linear_whitening.center)
        coefficients[..., law.is_usable] = exact[:, law.is_usable]
    return FitConfig(
        "clone",
        lambda batch: RegressionBatch(batch.state, batch.action),
        np.arange(len(features.log)) if rows is None else rows,
        ResidualRegressor(network_whitening, coefficients, residual_std, None),
        (1,) if is_exact else settings.bc_hidden_sizes,
        0 if is_exact else settings.pretrain_budget.cap_steps(settings.bc_steps),
        settings.use_soap,
        min_improvement=_MIN_NETWORK_IMPROVEMENT,
        clip_limit=_SATURATION_LIMIT,
    )


def _linearize_law(law: ControlLaw, normalizer: Normalizer, center: np.ndarray) -> np.ndarray:
    """Return [state size + 1, actions]: `law` on centered states, with the intercept last."""
    states = center + np.eye(len(center) + 1, len(center))
    readings, applied = normalizer.split_rows(states)
    readings = readings * normalizer.reading_std + normalizer.reading_mean
    actions = law.compute_action(Window(readings, normalizer.denormalize_action(applied)))
    actions = normalizer.normalize_action(actions, np)
    return np.vstack([actions[:-1] - actions[-1], actions[-1]])


def find_integral_columns(clone: ResidualRegressor, features: FeatureSet) -> Iterator[np.ndarray]:
    """Find the actions for which the linear part of `clone` has integral action.

    In such a control law, the coefficients on the action's own past values sum to 1.

    Yields:
        For each such action, the indices of its past values in the state, oldest first.
    """
    state, action = features.sample.state, features.sample.action
    for index in range(features.normalizer.applied_width):
        signal_index = features.get_action_signal_index(index)
        columns = np.flatnonzero(features.state_lag_index.signals == signal_index)
        # Manual control also holds the previous action, but no linear law explains its moves.
        move_std = (action[:, index] - state[:, columns[-1]]).std()
        is_linear = clone.scale[index] < _MAX_RESIDUAL_PER_MOVE * move_std
        leak = abs(clone.coefficients[0, columns, index].sum() - 1)
        if is_linear and leak < _MAX_INTEGRATOR_LEAK:
            yield columns


def _predict_median(clone: ResidualRegressor, state: Array) -> Array:
    return jnp.clip(clone.predict_ensemble_mean(state), -1, 1)


def _fit_calibration(clone: ResidualRegressor, held_out: RegressionBatch) -> Array:
    """Regress the logged action on the clone's, and return [2, actions]: slope and offset.

    If many logged actions were random, the control law alone would act far more aggressively than
    the logged policy did on average. In any other log, the result is the identity.
    """
    median, action = _predict_median(clone, held_out.inputs), held_out.targets
    centered = median - median.mean(axis=0)
    covariance = (centered * action).mean(axis=0) + 1e-9
    variance = jnp.square(centered).mean(axis=0) + 1e-9
    slope = jnp.clip(covariance / variance, 0, 1)
    calibration = jnp.stack([slope, (action - slope * median).mean(axis=0)])
    has_random_actions = covariance.sum() / variance.sum() < _MIN_DETERMINISTIC_SLOPE
    return jnp.where(has_random_actions, calibration, _IDENTITY_CALIBRATION)
