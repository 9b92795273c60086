"""Fits one loop's PID with the estimator that suits its log."""

import math
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.crossings import regress_crossings
from leeway.sysid.control_law.derivative import (
    DEFAULT_FILTER_RATIO,
    DerivativeEstimate,
    estimate_derivative,
)
from leeway.sysid.control_law.equation import DerivativeFilter, LoopSeries, Term
from leeway.sysid.control_law.instruments import (
    FilteredEquation,
    Instruments,
    compute_unexplained_share,
)
from leeway.sysid.control_law.matching import (
    Evidence,
    compute_first_move,
    find_mismatch,
    may_invert_plant,
)
from leeway.sysid.control_law.modes import mark_long_holds
from leeway.sysid.control_law.moments import Estimate, Moments
from leeway.sysid.control_law.pairing import detect_feedback
from leeway.sysid.control_law.selection import Restrictions, Tolerances, select_terms
from leeway.sysid.control_law.stored_rows import StoredRowFit, regress_stored_rows

# The constants were chosen on simulated loops and the EMPS servo.
_MAX_EXACT_RESIDUAL_SHARE = 0.03  # Beyond it, least squares is not used.
_NEGLIGIBLE_RESIDUAL_SHARE = 1e-4  # Beyond it, instrumental variables must agree.
_MAX_UNCOMPRESSED_HOLD_SHARE = 0.3
_LAG_PER_HOLD_AGE = 0.25  # The delay that interpolation leaves in a compressed action.
_CONSISTENCY_TOLERANCE = 0.03  # Relative, on top of three standard errors.
_EXACT_TOLERANCES = Tolerances(
    derivative_time=0.05, setpoint_weight=0.03, max_setpoint_weight=math.inf, feedforward_share=0.02
)
_NOISY_TOLERANCES = Tolerances(
    derivative_time=0.5, setpoint_weight=0.2, max_setpoint_weight=1.0, feedforward_share=0.1
)
# An unmatched loop is evident below these shares of unexplained moves: with a setpoint that moves,
# and without one.
_MAX_EVIDENT_SHARES = {True: 0.6, False: 0.1}
_MIN_DIRECTION_T_STATISTIC = 4.0


class LoopFit(NamedTuple):
    estimate: Estimate
    derivative: DerivativeFilter
    is_evident: bool  # The log shows feedback in this direction, whether or not a PID matches it.
    mismatch_reason: str  # Empty if the law explains the action.


class LoopRegression:
    """The moments of one loop, from the estimator that suits its log."""

    def __init__(
        self, series: LoopSeries, is_valid: np.ndarray, crossings: Moments | None = None
    ) -> None:
        """Choose the estimator.

        Args:
            series: The loop's signals.
            is_valid: [rows] The moves that the controller made freely.
            crossings: The result of `regress_crossings`.
        """
        self.series, self.is_valid = series, is_valid
        stored, instruments = regress_stored_rows(series, is_valid), Instruments(series, is_valid)
        if stored and stored.residual_share > _MAX_EXACT_RESIDUAL_SHARE:
            stored = None
        is_identity = stored is not None and _is_identity(series, stored)
        self._may_have_derivative = True
        self._uses_crossings = crossings is not None and not is_identity
        if crossings and not is_identity:
            stored, self._moments = None, crossings
            self._derivative = DerivativeEstimate(0.0, 0.0, DerivativeFilter())
            estimate = select_terms(crossings, _NOISY_TOLERANCES, Restrictions(derivative_time=0))
            equation = instruments.filter_equation(DerivativeFilter(), estimate.coefficients)
        elif not is_identity:
            equation, self._moments, self._derivative = _regress_instruments(series, instruments)
            # A deadband selects the stored rows by their noise, which mimics a derivative.
            self._may_have_derivative = bool(self._derivative.time)
            if stored and not _is_consistent(stored.moments, self._moments):
                stored = None
        self.is_exact = stored is not None  # The log holds the samples that the controller read.
        if stored:
            equation = instruments.filter_equation(stored.derivative, stored.coefficients)
            self._moments = stored.moments
            self._derivative = DerivativeEstimate(math.nan, 0.0, stored.derivative)
        self.is_inlier = equation.forward_filter.is_inlier
        is_outlier = is_valid & ~self.is_inlier & ~equation.is_manual
        is_manual = equation.is_manual | (series.is_unlimited & ~is_valid)
        # The moves between two crossings are unknown, so the instruments cannot test them.
        test_moments = (
            self._moments if self._uses_crossings else instruments.build_test_moments(equation)
        )
        self._evidence = Evidence(series, test_moments, is_outlier, is_manual, is_identity)

    @classmethod
    def from_series(cls, series: LoopSeries) -> LoopRegression | None:
        """Return the regression, or None if the action does not respond to the error."""
        if crossings := regress_crossings(series):
            return cls(series, series.is_unlimited, crossings)
        is_valid = series.is_unlimited & ~mark_long_holds(series.action)
        is_responsive = detect_feedback(series, series.mark_typical_moves(is_valid))
        return cls(series, is_valid) if is_responsive else None

    def fit(self, fixed: Restrictions, is_pairing_stated: bool = False) -> LoopFit | None:
        """Return the law that best explains the action, or None if it has no gain.

        Args:
            fixed: The parameters that are not estimated.
            is_pairing_stated: The task states that the action controls this measurement.
        """
        time, time_error, derivative = self._derivative
        if fixed.derivative_time is not None:
            # The estimated filter applies only to about the estimated derivative time.
            if not (self.is_exact or time / 2 < fixed.derivative_time < 2 * time):
                derivative = DerivativeFilter(DEFAULT_FILTER_RATIO * fixed.derivative_time)
            time_error = 0.0
        elif not self.is_exact:
            fixed = fixed._replace(derivative_time=time)
        elif not self._may_have_derivative:
            fixed = fixed._replace(derivative_time=0.0)
        tolerances = _EXACT_TOLERANCES if self.is_exact else _NOISY_TOLERANCES
        estimate = select_terms(self._moments, tolerances, fixed)
        gain = estimate.coefficients[Term.PROPORTIONAL]
        if not gain:
            return None
        estimate.covariance[Term.DERIVATIVE, Term.DERIVATIVE] += (gain * time_error) ** 2
        if may_invert_plant(self._evidence, estimate) and not is_pairing_stated:
            reason = "it cannot be told from the plant's own response"
            return LoopFit(estimate, derivative, False, reason)
        reason = find_mismatch(self._evidence, estimate, derivative)
        share = compute_unexplained_share(self._evidence.test_moments, estimate.coefficients)
        first_move, error = compute_first_move(estimate)
        is_evident = not reason or (
            abs(first_move) > _MIN_DIRECTION_T_STATISTIC * error
            and share <= _MAX_EVIDENT_SHARES[bool(self.series.setpoint_changes.any())]
        )
        if fixed.gain is None and not (self.is_exact or self._uses_crossings):
            # A delay of the logged action trades proportional for integral gain.
            lag = _LAG_PER_HOLD_AGE * self.series.action.ages[self.is_inlier].mean()
            bias = lag * estimate.coefficients[Term.INTEGRAL]
            estimate.covariance[Term.PROPORTIONAL, Term.PROPORTIONAL] += bias**2
        return LoopFit(estimate, derivative, is_evident, reason)


def _regress_instruments(
    series: LoopSeries, instruments: Instruments
) -> tuple[FilteredEquation, Moments, DerivativeEstimate]:
    """Alternate between the law, the forward filter that it implies, and the derivative term."""

    def regress(
        derivative: DerivativeFilter, coefficients: np.ndarray | None, fixed: Restrictions
    ) -> tuple[FilteredEquation, Moments, np.ndarray]:
        equation = instruments.filter_equation(derivative, coefficients)
        moments = Moments.from_series(equation.variables, equation.instruments)
        # With a wrong setpoint weight, the setpoint's steps would be dropped as outliers.
        estimate = select_terms(moments, _NOISY_TOLERANCES, fixed, kept_terms={Term.SETPOINT})
        return equation, moments, estimate.coefficients

    _, _, coefficients = regress(DerivativeFilter(), None, Restrictions())
    equation, moments, coefficients = regress(DerivativeFilter(), coefficients, Restrictions())
    for _ in range(2):
        derivative = estimate_derivative(series, equation, moments, coefficients)
        if not (derivative.time or coefficients[Term.DERIVATIVE]):
            break
        coefficients[Term.DERIVATIVE] = coefficients[Term.PROPORTIONAL] * derivative.time
        fixed = Restrictions(derivative_time=derivative.time)
        equation, moments, coefficients = regress(derivative.filter, coefficients, fixed)
    return equation, moments, derivative


def _is_identity(series: LoopSeries, stored: StoredRowFit) -> bool:
    """Return whether least squares leaves too small a residual to be biased."""
    hold_share = max(1 - x.is_stored.mean() for x in (series.measurement, series.action))
    is_compressed = hold_share > _MAX_UNCOMPRESSED_HOLD_SHARE
    share = stored.residual_share if is_compressed else stored.filtered_residual_share
    return share <= _NEGLIGIBLE_RESIDUAL_SHARE


def _is_consistent(least_squares: Moments, instrumented: Moments) -> bool:
    """Return whether the two estimators agree on the proportional and the integral gain."""
    first, second = (
        select_terms(x, _EXACT_TOLERANCES, Restrictions()) for x in (least_squares, instrumented)
    )
    tolerances = _CONSISTENCY_TOLERANCE * np.abs(first.coefficients) + 3 * second.standard_errors
    is_close = np.abs(first.coefficients - second.coefficients) <= tolerances
    return bool((is_close | (second.coefficients == 0))[: Term.DERIVATIVE].all())
