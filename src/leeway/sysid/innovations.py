"""Innovations of the logged signals: what each one's past and the other signals do not explain.

A historian seldom stores the samples that the controller read. An action's innovation then carries
information on the disturbance that the logged measurement lacks, and a direct fit mistakes that
information for the action's effect. Past innovations therefore enter the fit as nuisance
regressors. What remains to identify the plant is exogenous: setpoint changes, and the moves that
are too large to be noise, such as an operator's.
"""

from typing import NamedTuple

import numpy as np

from leeway.sysid.prediction_error import solve_normal_equations
from leeway.sysid.segments import Segments, build_lag_basis, compute_increments

# All chosen empirically.
_MAX_LAG = 30  # Periods.
_KNOT_RATIO = 2
_ROWS_PER_LAG = 40
_OUTLIER_STDS = 5
_UPSET_STDS = 4  # Of an observation's innovation. An action's outlier in that row is its response.
_MIN_OUTLIER_ENERGY = 0.02  # Of that of the other moves. A heavy-tailed noise gives less.
_MIN_FEEDBACK_DEVIANCE = 2  # For each regressor on the innovations. Chance gives 1.
_SCALE_QUANTILE, _SCALE_QUANTILE_STDS = 0.99, 2.58  # Robust to a compressed action's many zeros.


class Innovations(NamedTuple):
    """Arrays of shape [signals, segments, length].

    Attributes:
        outputs: Of the observations, given the past of every signal.
        small_moves: Of the actions, given the present readings too, without the outliers.
        large_moves: The outliers that neither an upset nor chance explains: an operator's moves.
        has_feedback: [actions], whether the observations' innovations help to predict each action.
    """

    outputs: np.ndarray
    small_moves: np.ndarray
    large_moves: np.ndarray
    has_feedback: np.ndarray


def compute_innovations(
    segments: Segments, outputs: np.ndarray, actions: np.ndarray, exogenous: np.ndarray
) -> Innovations:
    """Fit a vector autoregression to signals of shape [signals, segments, length]."""
    transform = segments.transform
    levels = np.concatenate([outputs, exogenous, actions])
    increments = compute_increments(levels)
    max_lag = min(_MAX_LAG, segments.row_count // (_ROWS_PER_LAG * len(levels)))
    filters = build_lag_basis(max_lag, _KNOT_RATIO)
    basis = transform.forward(filters)
    lags = transform.inverse(basis[:, None, None] * transform.forward(increments))
    past = np.concatenate([*lags, levels - increments, np.ones((1, *levels.shape[1:]))])
    reading_count = len(levels) - len(actions)
    columns = np.concatenate([past, increments]).reshape(len(past) + len(levels), -1)
    is_fitted = segments.is_fitted.ravel()
    fitted = columns[:, is_fitted]
    gram = fitted @ fitted.T

    def compute_residuals(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
        block = gram[regressors]
        coefficients = solve_normal_equations(block[:, regressors], block[:, targets])
        weights = np.eye(len(columns))[targets]
        weights[:, regressors] = -coefficients.T
        return weights @ columns

    indices = np.arange(len(columns))
    output_residuals = compute_residuals(indices[: len(past)], indices[len(past) :][: len(outputs)])
    regressors, action_indices = np.split(indices, [len(past) + reading_count])
    moves = compute_residuals(regressors, action_indices)
    signal_indices = np.arange(len(levels))
    is_output = np.r_[np.tile(signal_indices, len(basis) + 1), -1, signal_indices][regressors]
    is_output = (is_output >= 0) & (is_output < len(outputs))
    # Feedback passes the observations' innovations on to the action. Their levels would not do
    # here: they remember a periodic test signal's past, and so predict it.
    spectra = transform.forward(output_residuals.reshape(outputs.shape))
    probes = transform.inverse(np.concatenate([spectra, *basis[:, None, None] * spectra]))
    probes = probes.reshape(-1, len(is_fitted))[:, is_fitted]
    own = regressors[~is_output]
    probes -= solve_normal_equations(gram[own][:, own], fitted[own] @ probes.T).T @ fitted[own]
    open_loop = compute_residuals(own, action_indices)[:, is_fitted]
    explained = solve_normal_equations(probes @ probes.T, probes @ open_loop.T).T @ probes
    open_loop_error, error = (
        np.square(x).sum(axis=1) + 1e-10 * gram.diagonal()[action_indices] + 1e-300
        for x in (open_loop, open_loop - explained)
    )
    deviance = segments.row_count * np.log(open_loop_error / error)
    is_large = _compute_z_scores(moves, is_fitted) > _OUTLIER_STDS
    is_upset = (_compute_z_scores(output_residuals, is_fitted) > _UPSET_STDS).any(axis=0)
    is_recorded = np.diff(segments.rows, prepend=segments.rows[:, :1]).ravel() > 0
    arrays = output_residuals, moves * ~is_large, moves * (is_large & ~is_upset)
    outputs, small_moves, large_moves = (
        (x * is_recorded).reshape(-1, *levels.shape[1:]) for x in arrays
    )
    # A segment's first rows lack their lags, so an outlier there is not an exogenous move.
    large_moves[..., : min(filters.shape[1] + 1, transform.length // 2)] = 0
    large, small = (np.square(x).sum(axis=(1, 2)) for x in (large_moves, small_moves))
    large_moves[large < _MIN_OUTLIER_ENERGY * small] = 0
    has_feedback = deviance > _MIN_FEEDBACK_DEVIANCE * (len(probes) + 10)
    return Innovations(outputs, small_moves, large_moves, has_feedback)


def _compute_z_scores(residuals: np.ndarray, is_fitted: np.ndarray) -> np.ndarray:
    """Return the magnitudes of `residuals`, [signals, rows], in robust standard deviations."""
    scales = np.quantile(abs(residuals[:, is_fitted]), _SCALE_QUANTILE, axis=1, keepdims=True)
    return _SCALE_QUANTILE_STDS * abs(residuals) / (scales + 1e-30)
