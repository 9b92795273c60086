"""An exothermic continuous stirred-tank reactor, whose concentration is set by the coolant flow.

The equations and constants are those of the textbook CSTR benchmark with a first-order reaction.
Time is in minutes, and the residence time is one minute.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.optimize import brentq

from leeway.plants.field.dynamics import Channel, Channels, DelayLine, Perturbation, Stepper

CONCENTRATION_RANGE = (0.0, 0.5)  # mol/L
COOLANT_RANGE = (70.0, 120.0)  # L/min
_CONCENTRATION_SPAN, _COOLANT_SPAN = np.ptp([CONCENTRATION_RANGE, COOLANT_RANGE], axis=1)
_FEED_CONCENTRATION = 1.0  # mol/L
_FEED_TEMPERATURE = 350.0  # K, of the feed and of the coolant.
_RATE_FACTOR = 7.2e10  # 1/min
_ACTIVATION_TEMPERATURE = 1e4  # K
_ADIABATIC_RISE = 200.0  # K per mol/L
_HEAT_TRANSFER = 700.0  # L/min
_VOLUME = 100.0  # L
_SUBSTEP_COUNT = 5


def _compute_cooling_rate(coolant: np.ndarray | float) -> np.ndarray:
    """Return the heat removal, in 1/min, at a coolant flow in L/min."""
    return -coolant / _VOLUME * np.expm1(-_HEAT_TRANSFER / coolant)


def solve_steady_state(concentration: float) -> tuple[float, float]:
    """Return the temperature and the coolant flow that hold `concentration`."""
    rate = _FEED_CONCENTRATION / concentration - 1
    temperature = _ACTIVATION_TEMPERATURE / np.log(_RATE_FACTOR / rate)
    cooling = _ADIABATIC_RISE * rate * concentration / (temperature - _FEED_TEMPERATURE) - 1
    return temperature, brentq(lambda flow: _compute_cooling_rate(flow) - cooling, 1, 1000)


@dataclass(frozen=True)
class Reactor:
    """The reactor, at rest at `concentration`."""

    has_valves: ClassVar[bool] = True
    concentration: float  # mol/L
    period_minutes: float
    dead_time: int

    def create_stepper(self, perturbation: Perturbation) -> Stepper:
        resting_temperature, resting_coolant = solve_steady_state(self.concentration)
        dt = self.period_minutes / _SUBSTEP_COUNT / (1 + perturbation.lag[:, None])
        input_gain = _COOLANT_SPAN * (1 + perturbation.gain[:, None])
        concentration = np.full_like(dt, self.concentration)
        temperature = np.full_like(dt, resting_temperature)
        delay_line = DelayLine([self.dead_time], perturbation.dead_time)
        feed, dilution, rate_factor = dt * _FEED_CONCENTRATION, 1 + dt, dt * _RATE_FACTOR

        def step(inputs: np.ndarray) -> np.ndarray:
            nonlocal concentration, temperature
            coolant = np.maximum(resting_coolant + input_gain * delay_line.delay_values(inputs), 1)
            heat_loss = dt * (1 + _compute_cooling_rate(coolant))
            for _ in range(_SUBSTEP_COUNT):  # Implicit in the concentration, which is stiff.
                rate = rate_factor * np.exp(-_ACTIVATION_TEMPERATURE / temperature)
                concentration = (concentration + feed) / (dilution + rate)
                temperature += _ADIABATIC_RISE * rate * concentration - heat_loss * (
                    temperature - _FEED_TEMPERATURE
                )
            return (concentration - self.concentration) / _CONCENTRATION_SPAN

        return step

    def linearize(self, output: float = 0) -> Channels:
        concentration = self.concentration + output * _CONCENTRATION_SPAN
        temperature, coolant = solve_steady_state(concentration)
        rate = _FEED_CONCENTRATION / concentration - 1
        sensitivity = rate * concentration * _ACTIVATION_TEMPERATURE / temperature**2
        heat_loss = 1 + _compute_cooling_rate(coolant)
        jacobian = np.array(
            [
                [-1 - rate, -sensitivity],
                [_ADIABATIC_RISE * rate, _ADIABATIC_RISE * sensitivity - heat_loss],
            ]
        )
        # The poles are those of the integration scheme, which is implicit in the first row.
        dt = self.period_minutes / _SUBSTEP_COUNT
        implicit = np.eye(2) - dt * jacobian * [1, 0]
        poles = np.linalg.eigvals(np.linalg.solve(implicit, np.eye(2) + dt * jacobian * [0, 1]))
        lags = -1 / (_SUBSTEP_COUNT * np.log(poles.astype(complex)))
        delta = 1e-4 * concentration
        coolant_change = solve_steady_state(concentration + delta)[1] - coolant
        gain = delta / coolant_change * _COOLANT_SPAN / _CONCENTRATION_SPAN
        return ((Channel(gain, self.dead_time, tuple(lags)),),)
