"""One loop's logged signals, and the velocity-form PID equation on them."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.series import (
    StoredSeries,
    delay_series,
    difference_series,
    filter_derivative,
)

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_JUMP_MEDIANS = 10.0  # Multiples of the median move.
# An outlier exceeds both multiples.
_OUTLIER_MEDIANS = 7.5  # Five standard deviations of a normal distribution.
_OUTLIER_RESOLUTIONS = 2.5


class Term(IntEnum):
    """The regressors of an action's move. Each measured disturbance's change follows them."""

    PROPORTIONAL = 0  # The change of the error.
    INTEGRAL = 1  # The error.
    DERIVATIVE = 2  # The change of the measurement's filtered derivative, negated.
    SETPOINT = 3  # The change of the setpoint. Its coefficient is gain * (setpoint_weight - 1).
    SETPOINT_DERIVATIVE = 4  # The change of the setpoint's filtered derivative.
    INTERCEPT = 5


DERIVATIVE_TERMS = [Term.DERIVATIVE, Term.SETPOINT_DERIVATIVE]


class DerivativeFilter(NamedTuple):
    time: float = 0.0  # Periods.
    span: int = 1

    @classmethod
    def from_pole(cls, pole: float) -> DerivativeFilter:
        return cls(pole / (1 - pole))

    @property
    def pole(self) -> float:
        return self.time / (self.time + 1)


@dataclass(frozen=True, eq=False)
class LoopSeries:
    """The signals of one candidate loop, in float64."""

    action: StoredSeries
    measurement: StoredSeries
    setpoint: np.ndarray  # [rows] The measurement's mean, where the setpoint is in no column.
    has_setpoint: bool
    disturbances: np.ndarray  # [disturbances, rows] The candidates for feedforward.
    other_signals: np.ndarray  # [signals, rows] Signals that a PID would not use.
    is_unlimited: np.ndarray  # [rows] The move is within an episode, and no limit affected it.

    @cached_property
    def error(self) -> np.ndarray:
        return self.setpoint - self.measurement.values

    @cached_property
    def setpoint_changes(self) -> np.ndarray:
        return difference_series(self.setpoint, self.action.is_start)

    @property
    def regressor_count(self) -> int:
        return len(Term) + len(self.disturbances)

    def build_variables(self, derivative: DerivativeFilter, is_interpolated: bool) -> np.ndarray:
        """Return [regressors + 1, rows]: the regressors of `Term`, then the action's move.

        Args:
            derivative: The filter of the derivative terms.
            is_interpolated: Interpolate the measurement and the action between stored values.
        """
        measurement, action = (
            x.interpolated if is_interpolated else x.values for x in (self.measurement, self.action)
        )
        is_start = self.action.is_start
        changes = difference_series(measurement, is_start)
        variables = np.empty((self.regressor_count + 1, len(action)))
        variables[Term.PROPORTIONAL] = self.setpoint_changes - changes
        variables[Term.INTEGRAL] = self.setpoint - measurement
        variables[Term.SETPOINT] = self.setpoint_changes
        variables[DERIVATIVE_TERMS] = self.build_derivative_terms(derivative, changes)
        variables[Term.INTERCEPT] = 1
        variables[len(Term) : -1] = difference_series(self.disturbances, is_start)
        variables[-1] = difference_series(action, is_start)
        return variables

    def build_derivative_terms(
        self, derivative: DerivativeFilter, measurement_changes: np.ndarray
    ) -> np.ndarray:
        """Return [2, rows] the regressors of `DERIVATIVE_TERMS`."""
        sources = -measurement_changes, self.setpoint_changes
        derivatives = np.stack([filter_derivative(x, *derivative) for x in sources])
        return difference_series(derivatives, self.action.is_start)

    def remove_exogenous_moves(self, variables: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return [rows] the logged moves, without the law's response to the exogenous signals."""
        exogenous = coefficients[Term.SETPOINT :] @ variables[Term.SETPOINT : -1]
        kicks = coefficients[Term.PROPORTIONAL] * self.setpoint_changes
        return self.action.changes - exogenous - kicks

    def compute_biases(self, coefficients: np.ndarray, derivative: DerivativeFilter) -> np.ndarray:
        """Return [rows] the action minus a positional law, given its `coefficients`."""
        sources = -self.measurement.changes, self.setpoint_changes
        derivatives = np.stack([filter_derivative(x, *derivative) for x in sources])
        return (
            self.action.values
            - coefficients[Term.PROPORTIONAL] * self.error
            - coefficients[Term.SETPOINT] * self.setpoint
            - coefficients[DERIVATIVE_TERMS] @ derivatives
            - coefficients[len(Term) :] @ self.disturbances
        )

    def mark_typical_moves(self, is_valid: np.ndarray) -> np.ndarray:
        """Return `is_valid`, [rows], without the jumps that no change of the setpoint explains.

        They are random exploration or an operator's steps, and would dominate a first estimate.
        """
        sizes = np.abs(self.action.changes)
        moving = sizes[is_valid & (sizes > 0)]
        threshold = _JUMP_MEDIANS * np.median(moving) if len(moving) else 0
        return is_valid & ((sizes <= threshold) | (self.setpoint_changes != 0))

    def compute_outlier_threshold(self, sizes: np.ndarray, coefficients: np.ndarray) -> float:
        """Return the size of a move's residual beyond which it is an outlier.

        Args:
            sizes: [moves] The absolute residuals.
            coefficients: [regressors] The law, which amplifies the measurement's deadband.
        """
        measurement_step, action_step = (
            x.deadband + _FLOAT32_EPSILON * np.abs(x.values).max()
            for x in (self.measurement, self.action)
        )
        resolution = action_step + measurement_step * np.abs(coefficients[: Term.SETPOINT]).sum()
        return float(max(_OUTLIER_MEDIANS * np.median(sizes), _OUTLIER_RESOLUTIONS * resolution))


def mark_unlimited_moves(
    action: StoredSeries, low: float, high: float, max_step: float | None
) -> np.ndarray:
    """Return [rows] whether each move is within an episode and free of the action's limits.

    The move after a limited one is also excluded: a positional controller catches up in it. So are
    an episode's first moves, whose derivative depends on rows that were not logged.
    """
    margin = 1e-6 * (high - low) + min(action.deadband, 0.01 * (high - low))
    is_limited = (action.values <= low + margin) | (action.values >= high - margin)
    if max_step:
        is_limited |= np.abs(action.changes) >= 0.999 * max_step - min(margin, 0.2 * max_step)
    is_early = action.is_start | delay_series(action.is_start, 1) | delay_series(action.is_start, 2)
    return ~(is_limited | delay_series(is_limited, 1) | is_early)
