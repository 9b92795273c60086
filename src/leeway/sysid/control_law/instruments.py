"""Instrumental variables for a log whose measurement differs from what the controller read.

That difference shrinks least squares. It is independent of the past, so lagged signals are valid
instruments. The equation is filtered forward in time, which whitens its moving-average residual
without correlating it with the past.
"""

from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.equation import DerivativeFilter, LoopSeries, Term
from leeway.sysid.control_law.modes import mark_manual_moves
from leeway.sysid.control_law.moments import Moments
from leeway.sysid.control_law.series import (
    average_past,
    delay_series,
    select_decay,
    sum_forward,
)

# The constants were chosen on simulated loops.
_MIN_LAG = 3  # Rows. A PID's move depends on the two previous measurements.
_MAX_LAG = 40
_LAG_PER_HOLD_AGE = 3  # A deadband's error lasts for about as long as its holds.
_SCALE_RANGE = 3, 8  # The instruments reach up to 2**7 rows further back.
_ROWS_PER_INSTRUMENT_SPAN = 30  # A short log has fewer scales.
_INITIAL_DECAY = 0.9
_OTHER_SIGNAL_SCALES = [0, 3, 5]
_CHANCE_MARGIN = 1.5  # Multiples of the energy that the instruments explain by chance.


class ForwardFilter(NamedTuple):
    """Whitens the equation's residual, and keeps it uncorrelated with the instruments."""

    is_inlier: np.ndarray  # [rows] The moves that it includes.
    pole: float  # Of the derivative filter, whose tail would otherwise reach the instruments' lags.
    decays: tuple[float, ...] = ()

    def apply(self, series: np.ndarray) -> np.ndarray:
        """Return the filtered `series`, of shape [..., rows]."""
        series = series * self.is_inlier
        if self.pole:
            series -= self.pole * delay_series(series, 1)
        for decay in self.decays:
            series = sum_forward(series, decay)
        return series


class FilteredEquation(NamedTuple):
    unfiltered: np.ndarray  # [regressors + 1, rows]
    forward_filter: ForwardFilter
    variables: np.ndarray  # [regressors + 1, rows]
    instruments: np.ndarray  # [instruments, rows]
    is_manual: np.ndarray  # [rows] The holds that the preliminary law does not explain.


class Instruments:
    """The lagged signals of one loop."""

    def __init__(self, series: LoopSeries, is_valid: np.ndarray) -> None:
        """`is_valid`, [rows], marks the moves that the controller made freely."""
        self._series, self._is_valid = series, is_valid
        hold_age = max(x.ages[is_valid].mean() for x in (series.measurement, series.action))
        self._lag = min(_MIN_LAG + round(_LAG_PER_HOLD_AGE * hold_age), _MAX_LAG)
        span = is_valid.sum() / _ROWS_PER_INSTRUMENT_SPAN
        scale_count = int(np.clip(np.log2(span), *_SCALE_RANGE))
        action = series.action.values - series.action.values.mean()
        past = [average_past(x, self._lag, scale_count) for x in (series.error, action)]
        if series.setpoint_changes.any():
            past.append(average_past(series.setpoint_changes, 0, scale_count))
        self._past = np.concatenate([*past, np.ones((1, len(action)))]) * is_valid

    def filter_equation(
        self, derivative: DerivativeFilter, coefficients: np.ndarray | None
    ) -> FilteredEquation:
        """Return the equation, without outliers and filtered so that its residual is about white.

        Args:
            derivative: The filter of the derivative terms.
            coefficients: [regressors] A preliminary law, or None for a default filter.
        """
        series = self._series
        unfiltered = series.build_variables(derivative, is_interpolated=True)
        if coefficients is None:
            is_manual = np.zeros_like(self._is_valid)
            is_typical = series.mark_typical_moves(self._is_valid)
            forward_filter = ForwardFilter(is_typical, derivative.pole, (_INITIAL_DECAY,))
        else:
            predicted = coefficients @ unfiltered[:-1]
            residuals = unfiltered[-1] - predicted
            sizes = np.abs(residuals)
            threshold = series.compute_outlier_threshold(sizes[self._is_valid], coefficients)
            is_inlier = self._is_valid & (sizes <= threshold)
            is_manual = mark_manual_moves(
                series.action, predicted * series.is_unlimited, residuals[is_inlier].std()
            )
            forward_filter = ForwardFilter(is_inlier & ~is_manual, derivative.pole)
            for _ in range(2 if coefficients[Term.DERIVATIVE] else 1):  # One for each of its zeros.
                decays = (*forward_filter.decays, select_decay(forward_filter.apply(residuals)))
                forward_filter = forward_filter._replace(decays=decays)
        variables = forward_filter.apply(unfiltered)
        instruments = np.concatenate([self._past, variables[Term.SETPOINT : -1] * self._is_valid])
        return FilteredEquation(unfiltered, forward_filter, variables, instruments, is_manual)

    def build_test_moments(self, equation: FilteredEquation) -> Moments:
        """Return moments with further instruments, which a time-invariant PID leaves unused.

        They detect retuning, gain scheduling, a nonlinear error and the use of other signals.
        """
        series, lag = self._series, self._lag
        errors = average_past(series.error, lag, 6)
        error, slope = errors[2], errors[2] - errors[5]
        level = delay_series(series.measurement.values, lag)
        time = np.linspace(-1, 1, len(error))
        modulators = [time, np.sign(time), np.abs(error), level - level.mean()]
        carriers = [error, slope, equation.variables[Term.SETPOINT]]
        extra = [np.sign(error), *(x * y for x in carriers for y in modulators)]
        for signal in series.other_signals:
            extra += [*average_past(signal - signal.mean(), lag, 6)[_OTHER_SIGNAL_SCALES]]
        instruments = np.concatenate([equation.instruments, np.stack(extra) * self._is_valid])
        return Moments.from_series(equation.variables, instruments)


def compute_unexplained_share(test_moments: Moments, coefficients: np.ndarray) -> float:
    """Return the share of the moves' predictable variance that stays in the law's residual."""
    energy, chance = test_moments.compute_predictable_energy(coefficients)
    total, _ = test_moments.compute_predictable_energy(np.zeros_like(coefficients))
    return min(max(energy - _CHANCE_MARGIN * chance, 0) / max(total, 1e-300), 1)
