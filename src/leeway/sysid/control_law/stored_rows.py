"""Least squares for a log that holds the very samples that the controller read.

The PID equation is then exact between rows at which both the measurement and the action were
stored, whatever a deadband dropped in between.
"""

from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.derivative import search_filter
from leeway.sysid.control_law.equation import (
    DERIVATIVE_TERMS,
    DerivativeFilter,
    LoopSeries,
    Term,
)
from leeway.sysid.control_law.moments import Moments, solve_least_squares
from leeway.sysid.control_law.series import DECAYS, find_valid_intervals, select_decay, sum_forward

# The constants were chosen on simulated loops and the EMPS servo.
_MIN_INTERVALS_PER_REGRESSOR = 4
_TRIMMING_ITERATION_COUNT = 6
_MAX_INITIAL_SHARE = 0.3  # No derivative filter makes a fit with a larger residual exact.
_ROUNDING_SHARE = 1e-6  # A smaller residual leaves nothing for a filter to explain.
_MIN_FILTER_GAIN = 1.05  # The factor by which a filter must reduce the sum of squared residuals.


class StoredRowFit(NamedTuple):
    moments: Moments
    derivative: DerivativeFilter
    coefficients: np.ndarray  # [regressors] With every term.
    # The residual's share of the variance of the moves that the exogenous signals do not explain.
    residual_share: float
    filtered_residual_share: float  # The same after the filter that whitens the residual.


def regress_stored_rows(series: LoopSeries, is_valid: np.ndarray) -> StoredRowFit | None:
    """Fit the equation, summed between rows that store both signals.

    Returns None if there are too few such rows, or if the fit is far from exact.

    Args:
        series: The loop's signals.
        is_valid: [rows] The moves that the controller made freely.
    """
    is_stored = series.action.is_stored & series.measurement.is_stored
    starts, stops = find_valid_intervals(is_stored, is_valid)
    if len(starts) < _MIN_INTERVALS_PER_REGRESSOR * series.regressor_count:
        return None

    def sum_intervals(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values, axis=-1)
        return sums.take(stops, axis=-1) - sums.take(starts, axis=-1)

    def build_derivative_terms(derivative: DerivativeFilter) -> np.ndarray:
        return sum_intervals(series.build_derivative_terms(derivative, series.measurement.changes))

    variables = sum_intervals(series.build_variables(DerivativeFilter(), is_interpolated=False))
    is_inlier = _mark_inliers(variables, series)
    residual_share = _compute_residual_share(variables * is_inlier)
    if residual_share > _MAX_INITIAL_SHARE:
        return None

    def search_at_decay(decay: float) -> tuple[float, float, DerivativeFilter]:
        filtered = sum_forward(variables * is_inlier, decay)

        def compute_cost(candidate: DerivativeFilter) -> float:
            terms = build_derivative_terms(candidate) * is_inlier
            filtered[DERIVATIVE_TERMS] = sum_forward(terms, decay)
            return float(np.sum(solve_least_squares(filtered)[1] ** 2))

        best = search_filter(compute_cost, _MIN_FILTER_GAIN)
        return compute_cost(best), decay, best

    decay, derivative = 0.0, DerivativeFilter()
    if residual_share > _ROUNDING_SHARE:
        # A wrong filter hides whether the residual is white in the move or in the action itself.
        _, decay, derivative = min(search_at_decay(x) for x in (DECAYS[0], DECAYS[-1]))
        variables[DERIVATIVE_TERMS] = build_derivative_terms(derivative)
        is_inlier = _mark_inliers(variables, series)
    variables *= is_inlier
    coefficients, _ = solve_least_squares(sum_forward(variables, decay))
    filtered = sum_forward(variables, select_decay(np.append(-coefficients, 1) @ variables))
    return StoredRowFit(
        Moments.from_series(filtered, filtered[:-1]),
        derivative,
        coefficients,
        *map(_compute_residual_share, (variables, filtered)),
    )


def _compute_residual_share(variables: np.ndarray) -> float:
    residuals, feedback = (solve_least_squares(variables[i:])[1] for i in (0, Term.SETPOINT))
    return float(residuals @ residuals / max(feedback @ feedback, 1e-300))


def _mark_inliers(variables: np.ndarray, series: LoopSeries) -> np.ndarray:
    """Return [intervals] a mask without outliers: random actions, or a binary dither's switches."""
    is_inlier = np.ones(variables.shape[1], bool)
    for _ in range(_TRIMMING_ITERATION_COUNT):
        coefficients, _ = solve_least_squares(variables * is_inlier)
        sizes = np.abs(np.append(-coefficients, 1) @ variables)
        was_inlier = is_inlier
        is_inlier = sizes <= series.compute_outlier_threshold(sizes, coefficients)
        if (was_inlier == is_inlier).all():
            break
    return is_inlier
