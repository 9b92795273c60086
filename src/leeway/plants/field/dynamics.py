"""Batched process dynamics.

Time is in periods. Inputs and outputs are deviations from the resting point, as fractions of their
ranges. The inputs are the actions, then the measured disturbances.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

# Maps one period's inputs, [batch, inputs], to the outputs at its end, [batch, outputs].
Stepper = Callable[[np.ndarray], np.ndarray]
_MAX_MODE_COUNT = 3


class Perturbation(NamedTuple):
    """Changes from the nominal plant, each of shape [batch]. All but `stiction` are relative."""

    gain: np.ndarray
    dead_time: np.ndarray
    lag: np.ndarray
    stiction: np.ndarray  # Added, as a fraction of the action's range.
    load: np.ndarray

    @classmethod
    def from_sweeps(cls, sweeps: Sequence[str | None], values: Sequence[float]) -> Perturbation:
        """Return the batch whose element i has the value `values[i]` of the sweep `sweeps[i]`."""
        names = np.array([(sweep or "").replace("-", "_") for sweep in sweeps])
        return cls(*(np.where(names == name, values, 0.0) for name in cls._fields))


@dataclass(frozen=True)
class Channel:
    """The transfer function gain (1 + lead s) exp(-dead_time s) / Π(1 + lag s).

    An integrating channel has a further factor 1 / s. The lags must be distinct. A complex
    conjugate pair of lags is an underdamped mode, and a negative `lead` an inverse response.
    """

    gain: float
    dead_time: int
    lags: tuple[complex, ...]
    lead: float = 0
    is_integrating: bool = False

    def discretize(self, lag_factor: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the exact zero-order-hold modes x' = a x + b u, whose sum is the output.

        Args:
            lag_factor: Multiplies every lag and the lead.

        Returns:
            `a` and `b`, complex, each of shape [_MAX_MODE_COUNT]. Unused modes are zero.
        """
        lags = lag_factor * np.array(self.lags, complex)
        a, b = np.zeros((2, _MAX_MODE_COUNT), complex)
        for i, lag in enumerate(lags):
            mode_gain = (1 - lag_factor * self.lead / lag) / np.prod(1 - np.delete(lags, i) / lag)
            a[i] = np.exp(-1 / lag)
            b[i] = self.gain * mode_gain * (-lag if self.is_integrating else 1) * (1 - a[i])
        if self.is_integrating:
            a[len(lags)], b[len(lags)] = 1, self.gain
        return a, b

    def compute_frequency_response(self, z: np.ndarray) -> np.ndarray:
        """Return the sampled transfer function at the points `z` of the unit circle."""
        a, b = self.discretize()
        return (b / (z[:, None] - a)).sum(axis=1) * z**-self.dead_time

    def compute_step_response(self, period_count: int) -> np.ndarray:
        """Return [period_count] the outputs 1, 2, ... periods after a unit step."""
        a, b = self.discretize()
        impulse = (b * a ** np.arange(period_count)[:, None]).sum(axis=1).real
        return np.r_[np.zeros(self.dead_time), impulse.cumsum()][:period_count]

    @property
    def time_constant(self) -> float:
        """The time from the end of the dead time to 63% of the final value, or slope."""
        if not self.lags:
            return 0
        lag = Channel(1, 0, self.lags, self.lead)
        response = np.r_[0, lag.compute_step_response(int(5 * np.abs(self.lags).sum()) + 5)]
        level = 1 - np.exp(-1)
        index = int(np.argmax(response >= level))
        return float(index - (response[index] - level) / (response[index] - response[index - 1]))


Channels = tuple[tuple[Channel, ...], ...]  # [outputs][inputs]


class Dynamics(Protocol):
    """A process that starts at rest."""

    has_valves: ClassVar[bool]  # If not, the dynamics apply `Perturbation.stiction` themselves.

    def create_stepper(self, perturbation: Perturbation) -> Stepper:
        """Return the step function of a batch at rest."""

    def linearize(self, output: float = 0) -> Channels:
        """Return the linearization at the steady state with the given first output."""


class DelayLine:
    """A ring buffer that delays each channel of each batch element by its own dead time."""

    def __init__(self, dead_times: Sequence[int], changes: np.ndarray) -> None:
        """Take [channels] dead times and [batch] relative changes. A change is 1 period or more."""
        nominal = np.array(dead_times)
        added = np.sign(changes)[:, None] * np.maximum(np.abs(changes[:, None] * nominal), 1)
        delays = np.maximum(nominal + added.round().astype(int), 0)
        self._buffer = np.zeros((delays.max() + 1, *delays.shape))
        self._offsets = np.arange(delays.size).reshape(delays.shape) - delays * delays.size
        self._index = 0

    def delay_values(self, values: np.ndarray) -> np.ndarray:
        """Store `values`, [batch, channels], and return the delayed values."""
        self._index = (self._index + 1) % len(self._buffer)
        self._buffer[self._index] = values
        return self._buffer.take(self._offsets + self._index * self._offsets.size)


class Curve(NamedTuple):
    """An increasing static nonlinearity through the origin, as a table."""

    inputs: np.ndarray
    outputs: np.ndarray

    def compute_slope(self, output: float) -> float:
        """Return the derivative where the curve has the value `output`."""
        return float(np.interp(output, self.outputs, np.gradient(self.outputs, self.inputs)))


@dataclass(frozen=True, eq=False)
class TransferMatrix:
    """Linear channels. A single loop may have a curve on its action or on its output."""

    has_valves: ClassVar[bool] = True
    channels: Channels
    action_curve: Curve | None = None
    output_curve: Curve | None = None

    def create_stepper(self, perturbation: Perturbation) -> Stepper:
        output_count, input_count = len(self.channels), len(self.channels[0])
        channels = [channel for row in self.channels for channel in row]
        sources = np.tile(np.arange(input_count), output_count)
        lag_changes, inverse = np.unique(perturbation.lag, return_inverse=True)
        modes = np.array([[x.discretize(1 + change) for x in channels] for change in lag_changes])
        modes = np.real_if_close(modes)[inverse]
        a, b = modes[:, :, 0].copy(), modes[:, :, 1].copy()
        b[:, sources < output_count] *= 1 + perturbation.gain[:, None, None]
        delay_line = DelayLine([x.dead_time for x in channels], perturbation.dead_time)
        state = np.zeros_like(a)
        summation = np.repeat(np.eye(output_count), input_count * _MAX_MODE_COUNT, axis=0)

        def step(inputs: np.ndarray) -> np.ndarray:
            nonlocal state
            inputs = inputs[:, sources]
            if self.action_curve:
                inputs[:, 0] = np.interp(inputs[:, 0], *self.action_curve)
            state = a * state + b * delay_line.delay_values(inputs)[..., None]
            outputs = state.real.reshape(len(state), -1) @ summation
            return np.interp(outputs, *self.output_curve) if self.output_curve else outputs

        return step

    def linearize(self, output: float = 0) -> Channels:
        if not (self.action_curve or self.output_curve):
            return self.channels
        slopes = np.ones(len(self.channels[0]))
        if self.output_curve:
            slopes *= self.output_curve.compute_slope(output)
        if self.action_curve:
            slopes[0] *= self.action_curve.compute_slope(output / self.channels[0][0].gain)
        return (
            tuple(
                Channel(slope * x.gain, x.dead_time, x.lags, x.lead)
                for slope, x in zip(slopes, self.channels[0], strict=True)
            ),
        )


@dataclass(frozen=True)
class Servo:
    """A mass with viscous and Coulomb friction. The output is its position."""

    has_valves: ClassVar[bool] = False
    acceleration: float  # Per unit of input.
    lag: float  # The mass divided by the viscous friction coefficient.
    friction: float  # The Coulomb friction, as an input.
    dead_time: int = 0

    def create_stepper(self, perturbation: Perturbation) -> Stepper:
        lag = self.lag * (1 + perturbation.lag[:, None])  # A change of mass.
        decay = np.exp(-1 / lag)
        input_gain = self.acceleration * self.lag * (1 - decay)
        friction = input_gain * (self.friction + perturbation.stiction[:, None])
        input_gain = input_gain * (1 + perturbation.gain[:, None])
        delay_line = DelayLine([self.dead_time], perturbation.dead_time)
        position, velocity = np.zeros((2, *lag.shape))

        def step(inputs: np.ndarray) -> np.ndarray:
            nonlocal position, velocity
            free = decay * velocity + input_gain * delay_line.delay_values(inputs)
            next_velocity = free - np.minimum(np.maximum(free, -friction), friction)
            position, velocity = position + (velocity + next_velocity) / 2, next_velocity
            return position

        return step

    def linearize(self, output: float = 0) -> Channels:
        return ((Channel(self.acceleration * self.lag, self.dead_time, (self.lag,), 0, True),),)
