"""A decentralized PID controller as a stateless linear function of a window.

With measurement y, setpoint r and disturbances d, and with time in periods, one loop is

    u = gain * (b r - y + Σ(r - y) / integral_time + derivative_time * F Δ(c r - y)) + f · d + bias

where b and c are the setpoint's weights, F is the derivative filter and f is the feedforward. The
sum includes the current row. A loop with integral action is evaluated in velocity form, as a move
from the applied action, so it has no bias and no windup.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window

_FILTER_TOLERANCE = 1e-3  # The share of the derivative filter's impulse response that is cut off.
_MAX_TAP_COUNT = 98  # Keeps `history` within 100 rows.


class PIDParameters(NamedTuple):
    """The parameters of every loop. Each has shape [..., actions], or broadcasts to it.

    Leading axes index candidate controllers. Times are in periods.
    """

    gain: Any  # Action units per unit of setpoint minus measurement.
    integral_time: Any = math.inf  # Ignored where `PIDForm.is_incremental` is false.
    derivative_time: Any = 0.0
    filter_time: Any = 0.0  # The time constant of the derivative's backward Euler filter.
    derivative_span: Any = 1  # The derivative is a difference over this many periods: 1 or 2.
    setpoint_weight: Any = 1.0
    derivative_setpoint_weight: Any = 0.0
    feedforward: Any = 0.0  # [..., actions, disturbances] Action units per disturbance unit.
    constant_setpoint: Any = 0.0  # For a loop whose setpoint is in no column.
    bias: Any = 0.0  # Ignored where `PIDForm.is_incremental` is true.


class PIDCoefficients(NamedTuple):
    """The affine map from a `PIDForm`'s terms to the actions."""

    term_offsets: Any  # [..., terms] Added to the terms before `weights` is applied.
    weights: Any  # [..., terms, actions]
    bias: Any  # [..., actions]


@dataclass(frozen=True, eq=False)
class PIDForm:
    """The structure that candidate controllers share: the pairing and the length of the window.

    The terms are each loop's error, the differences between consecutive rows, and the levels that
    a positional loop needs. They are formed before any scaling, by a matrix of 0 and ±1, so they
    are accurate in float32 even where the signals are far larger than their differences.
    """

    task: Task
    # For each action, an index into `task.signals`. With no measurement the action is held, apart
    # from feedforward. With no setpoint the loop uses `PIDParameters.constant_setpoint`.
    measurement_indices: tuple[int | None, ...]
    setpoint_indices: tuple[int | None, ...]
    is_incremental: tuple[bool, ...]  # For each action: use the velocity form.
    tap_count: int = 0  # Of the derivative filter, from `count_derivative_taps`. 0: no derivative.

    @property
    def history(self) -> int:
        """The rows of a window that the controller reads."""
        return self.tap_count + 2

    def compute_coefficients(self, parameters: PIDParameters) -> PIDCoefficients:
        """Return the coefficients of `parameters`, as NumPy arrays with the same leading axes."""
        action_count, disturbance_count = len(self.task.actions), len(self.task.disturbances)
        values = {name: np.asarray(value, float) for name, value in parameters._asdict().items()}
        feedforward = values.pop("feedforward")
        shape = np.broadcast_shapes(
            (action_count,), feedforward.shape[:-1], *(x.shape for x in values.values())
        )
        parameters = PIDParameters(
            **{name: np.broadcast_to(value, shape) for name, value in values.items()},
            feedforward=np.broadcast_to(feedforward, (*shape, disturbance_count)),
        )
        taps = compute_derivative_taps(
            parameters.filter_time, parameters.derivative_span, self.tap_count
        )
        taps *= (parameters.gain * parameters.derivative_time)[..., None]
        term_count = self._selection.shape[1]
        term_offsets = np.zeros((*shape[:-1], term_count))
        weights = np.zeros((*shape[:-1], term_count, action_count))
        for i in range(action_count):
            self._add_loop_weights(weights[..., i], parameters, taps[..., i, :], i)
            if self.setpoint_indices[i] is None:
                term_offsets[..., i] = parameters.constant_setpoint[..., i]
        return PIDCoefficients(term_offsets, weights, np.where(self._is_held, 0, parameters.bias))

    def compute_action(
        self, coefficients: PIDCoefficients, window: Window, xp: ModuleType = np
    ) -> Any:
        """Return [batch, actions] the unclipped action, in plant units.

        Args:
            coefficients: Of one controller, or with a leading axis of one for each window.
            window: At least `history` rows.
            xp: The array namespace: NumPy or jax.numpy.
        """
        if (row_count := window.readings.shape[1]) < self.history:
            raise ValueError(f"window has {row_count} rows, and history is {self.history}")
        dtype = window.readings.dtype
        term_offsets, weights, bias = (x.astype(dtype) for x in coefficients)
        readings = window.readings[:, -self.history :].reshape(-1, len(self._selection))
        terms = readings @ self._selection.astype(dtype)
        if None in self.setpoint_indices:
            terms = terms + term_offsets
        action = terms @ weights if weights.ndim == 2 else xp.einsum("bt,bta->ba", terms, weights)
        if self._is_held.all():
            return action + window.applied[:, -1]
        if self._is_held.any():
            action = action + window.applied[:, -1] * self._is_held.astype(dtype)
        return action + bias

    @cached_property
    def _is_held(self) -> np.ndarray:
        """[actions] Whether the action is a move from the applied action."""
        has_no_loop = [index is None for index in self.measurement_indices]
        return np.logical_or(self.is_incremental, has_no_loop)

    @cached_property
    def _disturbance_indices(self) -> range:
        return range(len(self.task.observations), self.task.measurement_count)

    @cached_property
    def _term_indices(self) -> dict[tuple[int, int | None], int]:
        """The index of each term after the errors, by (signal index, lag).

        The term is the signal's difference at that lag, or its newest value for a lag of None.
        """
        loop_signals = {*self.measurement_indices, *self.setpoint_indices}
        keys: list[tuple[int, int | None]] = [
            (signal, lag)
            for signal in sorted(x for x in loop_signals if x is not None)
            for lag in range(self.history - 1)
        ]
        keys += [(signal, 0) for signal in self._disturbance_indices]
        if not self._is_held.all():
            signals = [*self.setpoint_indices, *self._disturbance_indices]
            keys += [(signal, None) for signal in signals if signal is not None]
        return {key: len(self.task.actions) + i for i, key in enumerate(dict.fromkeys(keys))}

    @cached_property
    def _selection(self) -> np.ndarray:
        """[history * signals, terms] The matrix that maps a flattened window to the terms."""
        term_count = len(self.task.actions) + len(self._term_indices)
        selection = np.zeros((self.history, len(self.task.signals), term_count))
        for sign, indices in ((-1, self.measurement_indices), (1, self.setpoint_indices)):
            for term, signal in enumerate(indices):
                if signal is not None:
                    selection[-1, signal, term] = sign
        for (signal, lag), term in self._term_indices.items():
            selection[-1 - (lag or 0), signal, term] = 1
            if lag is not None:
                selection[-2 - lag, signal, term] = -1
        return selection.reshape(-1, term_count)

    def _add_loop_weights(
        self, weights: np.ndarray, parameters: PIDParameters, taps: np.ndarray, i: int
    ) -> None:
        """Add the weights of action `i` to `weights`, [..., terms]. `taps` is [..., tap_count]."""
        terms, gain = self._term_indices, parameters.gain[..., i]
        measurement, setpoint = self.measurement_indices[i], self.setpoint_indices[i]
        lag = 0 if self._is_held[i] else None
        for j, signal in enumerate(self._disturbance_indices):
            weights[..., terms[signal, lag]] += parameters.feedforward[..., i, j]
        if measurement is None:
            return
        setpoint_weight = parameters.setpoint_weight[..., i]
        if self.is_incremental[i]:
            weights[..., i] = gain / parameters.integral_time[..., i]
            weights[..., terms[measurement, 0]] -= gain
            taps = np.diff(taps, prepend=0, append=0) if self.tap_count else taps
        else:
            weights[..., i] = gain
            setpoint_weight = setpoint_weight - 1  # The error holds the rest.
        lags = range(taps.shape[-1])
        weights[..., [terms[measurement, j] for j in lags]] -= taps
        if setpoint is not None:
            weights[..., terms[setpoint, lag]] += gain * setpoint_weight
            derivative_weight = parameters.derivative_setpoint_weight[..., i, None]
            weights[..., [terms[setpoint, j] for j in lags]] += derivative_weight * taps


def count_derivative_taps(filter_time: float, derivative_span: int = 1) -> int:
    """Return the length of the derivative filter's truncated impulse response.

    Args:
        filter_time: The filter's time constant, in periods.
        derivative_span: The periods over which the difference is taken.
    """
    if filter_time <= 0:
        return derivative_span
    count = math.ceil(math.log(_FILTER_TOLERANCE) / math.log(filter_time / (filter_time + 1)))
    return min(count + derivative_span - 1, _MAX_TAP_COUNT)


def compute_derivative_taps(filter_time: Any, derivative_span: Any, tap_count: int) -> np.ndarray:
    """Return [..., tap_count] the derivative filter's impulse response, which sums to 1.

    Args:
        filter_time: [...] The time constant, in periods.
        derivative_span: [...] The periods over which the difference is taken: 1 or 2.
        tap_count: The number of taps.
    """
    pole = np.asarray(filter_time / (filter_time + 1), float)
    taps = pole[..., None] ** np.arange(tap_count)
    taps[..., 1:] += (np.asarray(derivative_span)[..., None] == 2) * taps[..., :-1]
    return taps / taps.sum(axis=-1, keepdims=True)
