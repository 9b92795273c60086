"""Decides whether a fitted law explains the logged action. Each check returns why not, or ""."""

import math
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.equation import DerivativeFilter, LoopSeries, Term
from leeway.sysid.control_law.instruments import compute_unexplained_share
from leeway.sysid.control_law.moments import Estimate, Moments
from leeway.sysid.control_law.selection import estimate_ratio

# The constants were chosen on simulated loops, on other control laws and on open-loop tests.
_MAX_UNEXPLAINED_SHARE = 0.03
_MAX_GAIN_ERROR = 0.1  # Relative standard error.
_MAX_INTEGRAL_ERROR = 0.25  # Relative standard error.
_MAX_SETPOINT_OFFSET = 0.5  # Standard deviations of the error.
_MAX_BIAS_DRIFT = 0.5  # Standard deviations of the action.
_MAX_LAG = 0.5  # Periods, beyond what the deadbands explain.
_MIN_LAG_T_STATISTIC = 3.0
_MIN_OFFSET_T_STATISTIC = 4.0
_CLUSTER_LAG = 5  # Rows. Dither and random actions cause no outliers in pairs this far apart.
_MAX_CLUSTERED_SHARE = 0.02  # Of the rows.
_MAX_DROPPED_STEP_SHARE = 0.25  # Of the setpoint's steps.
_MIN_DROPPED_STEP_COUNT = 3
_MIN_SIGN_AGREEMENT = 0.8
_MIN_ROWS_PER_SPELL = 150  # Operators switch to manual mode less often than a gap holds the action.
_MIN_GAP_SHARE = 0.1  # Of the rows.


class Evidence(NamedTuple):
    """What the checks need to know of one loop, apart from its law."""

    series: LoopSeries
    test_moments: Moments  # From `Instruments.build_test_moments`.
    is_outlier: np.ndarray  # [rows] Moves in automatic mode that the fit dropped.
    is_manual: np.ndarray  # [rows]
    is_identity: bool  # Least squares leaves a negligible residual.


def compute_first_move(estimate: Estimate) -> tuple[float, float]:
    """Return the sum of the proportional and the integral gain, and its standard error."""
    terms = slice(Term.DERIVATIVE)
    variance = estimate.covariance[terms, terms].sum()
    return float(estimate.coefficients[terms].sum()), math.sqrt(max(variance, 0))


def may_invert_plant(evidence: Evidence, estimate: Estimate) -> bool:
    """Return whether the law could be the plant's own response, read backward.

    The inverse of a lag is a PD law with positive feedback, which fits an open-loop test. It has no
    integral action and ignores the setpoint.
    """
    coefficients = estimate.coefficients
    if coefficients[Term.INTEGRAL] or (evidence.is_identity and not coefficients[Term.DERIVATIVE]):
        return False
    setpoint_weight = 1 + coefficients[Term.SETPOINT] / coefficients[Term.PROPORTIONAL]
    return not (evidence.series.setpoint_changes.any() and setpoint_weight > 0.5)


def find_mismatch(evidence: Evidence, estimate: Estimate, derivative: DerivativeFilter) -> str:
    """Return why the log does not confirm the law, or an empty string."""
    share = compute_unexplained_share(evidence.test_moments, estimate.coefficients)
    if share > _MAX_UNEXPLAINED_SHARE:
        return f"it leaves {share:.0%} of the predictable moves unexplained"
    return (
        _check_precision(estimate)
        or _check_steady_state(evidence, estimate, derivative)
        or _check_lag(evidence, estimate)
        or _check_outliers(evidence, estimate, derivative)
        or _check_holds(evidence.is_manual)
    )


def _check_precision(estimate: Estimate) -> str:
    first_move, error = compute_first_move(estimate)
    if error >= _MAX_GAIN_ERROR * abs(first_move):
        return "the gain is too uncertain"
    integral_error = estimate.standard_errors[Term.INTEGRAL]
    if integral_error > _MAX_INTEGRAL_ERROR * abs(estimate.coefficients[Term.INTEGRAL]):
        return "the integral time is too uncertain"
    return ""


def _check_steady_state(
    evidence: Evidence, estimate: Estimate, derivative: DerivativeFilter
) -> str:
    series = evidence.series
    integral_gain, intercept = estimate.coefficients[[Term.INTEGRAL, Term.INTERCEPT]]
    if not integral_gain:
        is_used = series.is_unlimited & ~evidence.is_manual & ~evidence.is_outlier
        biases = series.compute_biases(estimate.coefficients, derivative)[is_used]
        is_drifting = biases.std() > _MAX_BIAS_DRIFT * series.action.values.std()
        return "the action drifts, and no integral time explains it" if is_drifting else ""
    tolerance = _MAX_SETPOINT_OFFSET * abs(integral_gain) * series.error.std()
    tolerance += _MIN_OFFSET_T_STATISTIC * estimate.standard_errors[Term.INTERCEPT]
    if series.has_setpoint and abs(intercept) > tolerance:
        return f"the action is at rest at an error of {-intercept / integral_gain:.3g}"
    return ""


def _check_lag(evidence: Evidence, estimate: Estimate) -> str:
    """Detect a filter on the measurement, which appears as a negative derivative time."""
    gain, integral_gain, derivative_gain = estimate.coefficients[: Term.SETPOINT]
    if derivative_gain or abs(integral_gain) > abs(gain):
        return ""
    is_free = estimate.coefficients != 0
    is_free[: len(Term)] = True
    extended = evidence.test_moments.solve(np.eye(len(is_free))[:, is_free])
    time, error = estimate_ratio(extended, Term.DERIVATIVE, Term.PROPORTIONAL)
    series, is_used = evidence.series, evidence.series.is_unlimited & ~evidence.is_manual
    hold_age = sum(x.ages[is_used].mean() for x in (series.measurement, series.action))
    if -time - hold_age > max(_MAX_LAG, _MIN_LAG_T_STATISTIC * error):
        return "the action lags the measurement, as it does behind a filter"
    return ""


def _check_outliers(evidence: Evidence, estimate: Estimate, derivative: DerivativeFilter) -> str:
    """Detect a second law in the moves that the fit dropped as outliers."""
    series, is_outlier = evidence.series, evidence.is_outlier
    reason = "part of the log follows another law, as after retuning"
    clustered_share = np.mean(is_outlier[_CLUSTER_LAG:] & is_outlier[:-_CLUSTER_LAG])
    if clustered_share - is_outlier.mean() ** 2 > _MAX_CLUSTERED_SHARE:
        return reason
    is_step = (series.setpoint_changes != 0) & series.is_unlimited & ~evidence.is_manual
    rows = np.flatnonzero(is_step & is_outlier)
    if len(rows) < max(_MAX_DROPPED_STEP_SHARE * is_step.sum(), _MIN_DROPPED_STEP_COUNT):
        return ""
    # Another gain misses successive steps in the same direction, and dither does not.
    variables = series.build_variables(derivative, is_interpolated=False)[:, rows]
    signs = np.sign(np.append(-estimate.coefficients, 1) @ variables * variables[Term.SETPOINT])
    return reason if np.mean(signs[1:] == signs[:-1]) >= _MIN_SIGN_AGREEMENT else ""


def _check_holds(is_manual: np.ndarray) -> str:
    """Detect a gap or a deadband in the controller, whose holds look like manual spells."""
    spell_count = np.sum(is_manual[1:] & ~is_manual[:-1])
    if is_manual.mean() > _MIN_GAP_SHARE and spell_count * _MIN_ROWS_PER_SPELL > len(is_manual):
        return f"the action is held {spell_count} times, as by a gap around the setpoint"
    return ""
