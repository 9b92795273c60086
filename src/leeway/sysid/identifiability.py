"""Decides which of an output's fitted responses the log really determines."""

from typing import NamedTuple

import numpy as np

from leeway.sysid.plant_model import INTERVAL_QUANTILES
from leeway.sysid.prediction_error import (
    OutputFit,
    OutputProblem,
    orthonormalize,
    solve_normal_equations,
)
from leeway.sysid.transfer_function import (
    A1,
    B0,
    DELAY,
    compute_gain,
    compute_step_response,
    evaluate_transfer_function,
)
from leeway.sysid.uncertainty import sample_parameters

# All chosen empirically.
# What exogenous signals must explain of an action's response, for it to be identifiable or usable.
_MIN_EXOGENOUS_DEVIANCE, _MIN_USABLE_DEVIANCE = 25, 7
# Bounds on an interval's half width, relative to the estimate.
_MAX_GAIN_HALF_WIDTH, _MAX_EARLY_HALF_WIDTH = 0.6, 0.8
_EARLY_SAMPLE_COUNT, _MAX_EARLY_TIME = 80, 600  # For the start of a step response. Periods.
_MIN_ONSET_DEVIANCE, _ONSET_TIME = 200, 50  # Periods.
_MAX_SHORTFALL, _MIN_SHORTFALL_T_STATISTIC = 0.5, 3  # The first is a fraction of the response.
_MIN_SIGN_AGREEMENT = 0.7  # The mean sign of the sampled gains.


class OutputModel(NamedTuple):
    """One row of each array of `PlantModel`, and whether exogenous signals excite each response."""

    parameters: np.ndarray
    samples: np.ndarray
    is_identifiable: np.ndarray
    is_usable: np.ndarray
    residual_std: float
    is_excited: np.ndarray


def assess_fit(
    problem: OutputProblem,
    fit: OutputFit,
    exogenous: np.ndarray,
    has_feedback: np.ndarray,
    feedback_signs: np.ndarray,
) -> OutputModel:
    """Sample the parameters, and decide which responses are identifiable.

    Under feedback alone, the inverse of the controller fits the log as well as the plant does. So
    the response to an action counts only as far as `exogenous` signals have caused it.
    """
    rng, segments = np.random.default_rng(0), problem.segments
    samples = sample_parameters(problem, fit, rng)
    variance = problem.get_residual_variance(fit)
    undelayed = fit.parameters * (np.arange(5) != DELAY)
    filters = evaluate_transfer_function(undelayed, segments.transform)
    filters *= problem.get_whitening_filter(fit)
    basis = problem.lag_basis / segments.transform.backshift  # From lag 0.
    instruments = segments.invert(basis[:, None] * exogenous[:, None])
    instruments = orthonormalize(instruments.reshape(-1, segments.row_count))
    deviances = np.full(len(fit.parameters), np.inf)
    projections = {}
    for index in np.flatnonzero(has_feedback & fit.is_free[: len(has_feedback)].any(axis=1)):
        response = segments.invert(filters[index] * problem.inputs[index])
        projections[index] = instruments @ response / variance**0.5
        explained = variance * np.square(projections[index]).sum()
        by_chance = 2 * len(instruments) * (response @ response - explained) / len(response)
        deviances[index] = max(explained - by_chance, 0) / variance
        if fit.parameters[index, B0] * feedback_signs[index] < 0:
            deviances[index] = -1
    if projections:
        errors = instruments @ fit.residuals / variance**0.5
        is_overstated = _detect_overstated_responses(np.array([*projections.values()]), errors)
        deviances[np.array([*projections])[is_overstated]] = -1
    is_credible = deviances > _MIN_USABLE_DEVIANCE
    is_gain_unknown = np.isnan([known.gain_std for known in problem.constraints])
    for index in np.flatnonzero(~is_credible & is_gain_unknown):  # Its interval then includes 0.
        samples[:, index, :DELAY] *= 1 + rng.normal(size=(len(samples), 1))
    is_excited = deviances > _MIN_EXOGENOUS_DEVIANCE
    is_identifiable = is_excited & _is_precise(
        compute_gain(fit.parameters), compute_gain(samples), _MAX_GAIN_HALF_WIDTH
    )
    estimates = np.concatenate([fit.parameters[None], samples[:_EARLY_SAMPLE_COUNT]])
    delays = fit.parameters[:, DELAY]
    rise_times = np.maximum(delays, 3 / fit.parameters[:, A1])
    # The second time is for an inverse response, which may cross 0 near the first.
    spans = np.outer([1, 2.5], rise_times)
    # A servo's lag can be far slower than its closed loop, and the log then shows only the onset.
    onsets = np.where(deviances > _MIN_ONSET_DEVIANCE, np.maximum(delays, _ONSET_TIME), np.inf)
    spans = np.vstack([spans, np.minimum(rise_times, onsets)])
    times = (1 + delays + spans).clip(0, _MAX_EARLY_TIME).astype(int)
    early = compute_step_response(estimates, times.max() + 1)[:, range(len(delays)), times]
    has_sign = np.sign(samples[..., B0]).mean(axis=0) * np.sign(early[0]) > _MIN_SIGN_AGREEMENT
    is_known = has_sign & _is_precise(early[0], early[1:], _MAX_EARLY_HALF_WIDTH)
    is_usable = is_identifiable | (is_credible & is_known.any(axis=0))
    return OutputModel(
        fit.parameters, samples, is_identifiable, is_usable, variance**0.5, is_excited
    )


def _detect_overstated_responses(projections: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return [responses], whether the exogenous signals alone show a far smaller response.

    This is a Hausman test. Two loops that reject one load move together, and the fit can then give
    both too large a gain, with effects that cancel except after a setpoint's step.

    Args:
        projections: [responses, instruments], of the whitened responses on orthonormal instruments.
        errors: [instruments], of the residuals. Both are in the residuals' standard deviations.
    """
    covariance = solve_normal_equations(projections @ projections.T, np.eye(len(projections)))
    shortfalls = -covariance @ projections @ errors
    thresholds = _MIN_SHORTFALL_T_STATISTIC * np.sqrt(covariance.diagonal())
    return shortfalls > np.maximum(thresholds, _MAX_SHORTFALL)


def _is_precise(estimates: np.ndarray, samples: np.ndarray, max_half_width: float) -> np.ndarray:
    """Return whether each estimate's interval is narrow, and excludes 0."""
    low, high = np.quantile(samples, INTERVAL_QUANTILES, axis=0)
    return (low * high > 0) & (high - low < 2 * max_half_width * abs(estimates))
