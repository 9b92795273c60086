"""Estimates the live sensor's noise, and detects dither."""

import math

import numpy as np

from leeway.sysid.control_law.equation import DerivativeFilter, Term
from leeway.sysid.control_law.fitting import LoopFit, LoopRegression
from leeway.sysid.control_law.series import StoredSeries, filter_derivative
from leeway.sysid.control_law.spectrum import (
    Spectrum,
    compute_move_response,
    estimate_logged_variance,
)
from leeway.sysid.spikes import mark_spikes

# The constants were chosen on simulated loops.
_IMPULSE_LENGTH = 128  # Rows.
_DITHER_HORIZONS = (1, 8)  # Rows.
# The residual's variance, in multiples of the law's response to the logged measurement's noise.
# An independent sample of the same sensor gives 2.
_DITHER_VARIANCE_RATIO = 6.0
_MIN_DITHER_SHARE = 0.01  # Of the variance of the moves.
_ISOLATED_EVENT_SHARE = 0.003  # Of the rows. Rarer jumps are an operator's, and no dither.
_SPIKE_RESPONSE_LENGTH = 8  # Rows in which the law responds to a spike that it never read.


def estimate_noise(
    regression: LoopRegression, fit: LoopFit, is_automatic: np.ndarray
) -> tuple[float, bool]:
    """Return the standard deviation of the live sensor's white noise, and whether there is dither.

    The controller passes the live noise to the action, where a historian's treatment of the
    measurement cannot hide it. If the action is dithered or heavily compressed, the logged
    measurement's noise is returned instead, and NaN if that is heavily compressed too.

    Args:
        regression: The loop's signals.
        fit: Its law.
        is_automatic: [rows] The rows outside manual spells.
    """
    series, coefficients = regression.series, fit.estimate.coefficients
    variables = series.build_variables(fit.derivative, is_interpolated=False)
    is_valid = regression.is_valid & is_automatic
    has_dither = _detect_dither(regression, fit, variables, is_valid)
    moves = series.remove_exogenous_moves(variables, coefficients)
    spectrum = Spectrum.from_changes(series.action, moves, is_valid & regression.is_inlier)
    if has_dither or not spectrum:
        return math.sqrt(estimate_logged_variance(series.measurement)), has_dither
    gain, integral_gain = coefficients[: Term.DERIVATIVE]
    response = compute_move_response(
        gain, integral_gain, coefficients[[Term.DERIVATIVE]], fit.derivative
    )
    return math.sqrt(spectrum.fit_noise(response)[0][0]), False


def _detect_dither(
    regression: LoopRegression, fit: LoopFit, variables: np.ndarray, is_valid: np.ndarray
) -> bool:
    """Return whether the law's residual far exceeds what the historian's errors can cause."""
    series, coefficients = regression.series, fit.estimate.coefficients
    spikes = np.convolve(mark_spikes(series.measurement.values), np.ones(_SPIKE_RESPONSE_LENGTH))
    is_valid = is_valid & (spikes[: len(is_valid)] == 0)
    residuals = np.append(-coefficients, 1) @ variables * is_valid
    sizes = np.abs(residuals)
    is_isolated = (sizes > np.quantile(sizes, 1 - _ISOLATED_EVENT_SHARE)) & ~regression.is_inlier
    residuals[is_isolated] = 0
    impulse_response = _compute_impulse_response(coefficients, fit.derivative)
    measurement_variance = _bound_error_variance(series.measurement)
    for horizon in _DITHER_HORIZONS:
        energy, residual_energy, move_energy = (
            np.sum(np.convolve(x, np.ones(horizon)) ** 2)
            for x in (impulse_response, residuals, variables[-1] * is_valid)
        )
        explained = energy * measurement_variance + series.action.deadband**2 / 3
        threshold = _DITHER_VARIANCE_RATIO * explained * is_valid.sum()
        if residual_energy > max(threshold, _MIN_DITHER_SHARE * move_energy):
            return True
    return False


def _bound_error_variance(series: StoredSeries) -> float:
    """Return a rough bound on the variance of the white noise and the deadband error."""
    # White noise has 20 times its variance in a third difference. The median ignores transients.
    noise_std = np.median(np.abs(np.diff(series.changes, 2))) / 0.6745
    return float(noise_std**2 / 20 + series.deadband**2 / 3)


def _compute_impulse_response(coefficients: np.ndarray, derivative: DerivativeFilter) -> np.ndarray:
    """Return the moves that follow a unit impulse of the error, in the measurement."""
    impulse = np.eye(1, _IMPULSE_LENGTH)[0]
    changes = np.diff(impulse, prepend=0)
    curvature = np.diff(filter_derivative(changes, *derivative), prepend=0)
    return coefficients[: Term.SETPOINT] @ np.stack([changes, impulse, curvature])
