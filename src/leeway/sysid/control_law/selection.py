"""Selects the terms of a PID, and imposes the parameters that the task states."""

import math
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.equation import Term
from leeway.sysid.control_law.moments import Estimate, Moments

_MIN_T_STATISTIC = 3.5
# Dropping the setpoint term forces a weight of 1, which can shrink the gain.
_MIN_T_STATISTICS: dict[int, float] = {Term.SETPOINT: 2.0}
_MIN_INTEGRAL_T_STATISTIC = 3.0
_MAX_INTEGRAL_TIME = 1e5  # Periods.
_PURE_INTEGRAL_TIME = 0.01  # Periods. Represents a controller with no proportional action.


class Tolerances(NamedTuple):
    """The smallest effects that an estimator tells apart from its own bias."""

    derivative_time: float  # Periods.
    setpoint_weight: float
    max_setpoint_weight: float  # A larger estimate indicates a shrunken gain.
    feedforward_share: float  # Of the standard deviation of the filtered moves.


class Restrictions(NamedTuple):
    """Fixed parameters, with times in periods. None leaves a parameter free."""

    gain: float | None = None
    integral_time: float | None = None  # inf: no integral action.
    derivative_time: float | None = None


def select_terms(
    moments: Moments,
    tolerances: Tolerances,
    fixed: Restrictions,
    kept_terms: Set[Term] = frozenset(),
) -> Estimate:
    """Return the estimate after backward elimination of the terms that the log does not support.

    Args:
        moments: Of the regressors of `Term`, the disturbances and the move.
        tolerances: Smaller terms are dropped even if they are statistically significant.
        fixed: The parameters that are not estimated.
        kept_terms: Terms that are not eliminated.
    """
    free_terms = {*range(Term.INTEGRAL, len(moments.covariance) - 1)}
    # Each term that is tied to the gain, and its coefficient for a gain of 1.
    ratios: dict[int, float] = {Term.PROPORTIONAL: 1.0}
    if fixed.integral_time is not None:
        ratios[Term.INTEGRAL] = 1 / fixed.integral_time
    if fixed.derivative_time is not None:
        ratios[Term.DERIVATIVE] = fixed.derivative_time
    free_terms -= ratios.keys()
    if fixed.derivative_time == 0:
        free_terms.remove(Term.SETPOINT_DERIVATIVE)
    while True:
        estimate = _solve_restricted(moments, free_terms, ratios, fixed.gain)
        coefficients, errors = estimate.coefficients, estimate.standard_errors
        statistics = np.abs(coefficients) / np.maximum(errors, 1e-300)
        unsupported = [
            term
            for term in free_terms - {Term.INTEGRAL, Term.INTERCEPT, *kept_terms}
            if statistics[term] < _MIN_T_STATISTICS.get(term, _MIN_T_STATISTIC)
            or _is_negligible(term, coefficients, moments, tolerances)
        ]
        if unsupported:
            free_terms.remove(term := min(unsupported, key=lambda x: statistics[x]))
            if term == Term.DERIVATIVE:
                free_terms.discard(Term.SETPOINT_DERIVATIVE)
            continue
        gain, integral_gain = coefficients[: Term.DERIVATIVE]
        is_significant = statistics[Term.INTEGRAL] >= _MIN_INTEGRAL_T_STATISTIC
        is_proportional = is_significant and gain * integral_gain > gain**2 / _MAX_INTEGRAL_TIME
        if Term.INTEGRAL not in free_terms or is_proportional:
            return estimate
        free_terms.remove(Term.INTEGRAL)
        # If the two signs differ, the more significant term is kept.
        is_stronger = statistics[Term.INTEGRAL] > statistics[Term.PROPORTIONAL]
        if fixed.gain is None and is_significant and is_stronger:
            ratios[Term.INTEGRAL] = 1 / _PURE_INTEGRAL_TIME
            free_terms -= {Term.DERIVATIVE, Term.SETPOINT, Term.SETPOINT_DERIVATIVE}


def _is_negligible(
    term: int, coefficients: np.ndarray, moments: Moments, tolerances: Tolerances
) -> bool:
    gain, value = coefficients[Term.PROPORTIONAL], coefficients[term]
    if term == Term.DERIVATIVE:  # A negative derivative time is no PID.
        return value * gain <= tolerances.derivative_time * gain**2
    if term == Term.SETPOINT:
        is_too_large = value * gain > (tolerances.max_setpoint_weight - 1) * gain**2
        return is_too_large or abs(value) <= tolerances.setpoint_weight * abs(gain)
    if term == Term.SETPOINT_DERIVATIVE:
        derivative_gain = coefficients[Term.DERIVATIVE]
        return value * derivative_gain <= 2 * tolerances.setpoint_weight * derivative_gain**2
    variances = np.diag(moments.covariance)
    return value**2 * variances[term] <= tolerances.feedforward_share**2 * variances[-1]


def _solve_restricted(
    moments: Moments, free_terms: set[int], ratios: dict[int, float], gain: float | None
) -> Estimate:
    identity = np.eye(len(moments.covariance) - 1)
    direction = identity[:, [*ratios]] @ np.array([*ratios.values()])
    basis = identity[:, sorted(free_terms)]
    if gain is None:
        return moments.solve(np.column_stack([direction, basis]))
    return moments.solve(basis, gain * direction)


def estimate_ratio(estimate: Estimate, numerator: Term, denominator: Term) -> tuple[float, float]:
    """Return the ratio of two coefficients, and its standard error by the delta method."""
    top, bottom = estimate.coefficients[[numerator, denominator]]
    if not bottom:
        return math.inf, 0.0
    gradient = np.zeros(len(estimate.coefficients))
    gradient[[numerator, denominator]] = 1 / bottom, -top / bottom**2
    return float(top / bottom), math.sqrt(max(gradient @ estimate.covariance @ gradient, 0))
