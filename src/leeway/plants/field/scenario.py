"""The exogenous signals of a plant: setpoints, loads, measured disturbances and sensor noise.

Time is in periods. Values are deviations from the resting point, as fractions of their ranges.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

Values = np.ndarray | float


@dataclass(frozen=True, eq=False)
class RandomSignal:
    """The sum of an offset, random steps and a first-order autoregressive drift."""

    low: Values = 0  # Each step goes to a level that is uniform from `low` to `high`.
    high: Values = 0
    step_rate: float = 0  # The probability of a step in each period.
    drift_std: Values = 0
    drift_time: float = 1
    ramp_time: int = 1  # Steps are smoothed by two moving averages of this length.
    offset: float = 0
    resolution: float = 0  # If positive, the levels are this far apart, from `low`.

    def sample_values(
        self, shape: tuple[int, int, int], rng: np.random.Generator, has_initial_step: bool
    ) -> np.ndarray:
        """Return samples of shape [periods, episodes, columns].

        Args:
            shape: The shape of the result.
            rng: The generator.
            has_initial_step: Step in the first period, so that the level is stationary after it.
        """
        values = np.zeros(shape)
        if self.step_rate:
            is_step = rng.random(shape) < self.step_rate
            is_step[1] |= has_initial_step
            margin = self.resolution / 2
            levels = rng.uniform(self.low - margin, self.high + margin, shape)
            if self.resolution:
                levels = (
                    self.low + self.resolution * ((levels - self.low) / self.resolution).round()
                )
            levels[0] = 0
            indices = np.maximum.accumulate(is_step * np.arange(shape[0])[:, None, None])
            values = np.take_along_axis(levels, indices, axis=0)
        if self.ramp_time > 1:
            average = np.full(self.ramp_time, 1 / self.ramp_time)
            values = lfilter(np.convolve(average, average), [1], values, axis=0)
        if np.any(self.drift_std):
            decay = np.exp(-1 / self.drift_time)
            innovations = np.sqrt(1 - decay**2) * self.drift_std * rng.standard_normal(shape)
            values += lfilter([1], [1, -decay], innovations, axis=0)
        return values + self.offset


class Scenario(NamedTuple):
    """One draw of every exogenous signal. Each array has shape [periods, episodes, columns]."""

    setpoints: np.ndarray
    input_loads: np.ndarray  # Unmeasured, added to each valve position.
    output_loads: np.ndarray  # Unmeasured, added to each output.
    disturbances: np.ndarray  # Measured.
    noise: np.ndarray  # Of the observations, then of the measured disturbances.
    # Of each signal's preview at its longest lead, in plant units. None for exact previews.
    forecast_errors: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Conditions:
    """The distribution of a plant's scenarios, which is the same in its log and its evaluation."""

    setpoints: RandomSignal
    input_loads: RandomSignal
    noise_std: np.ndarray  # [observations + disturbances]
    output_loads: RandomSignal = RandomSignal()
    disturbances: RandomSignal = RandomSignal()

    def sample_scenario(
        self,
        period_count: int,
        episode_count: int,
        loop_count: int,
        rng: np.random.Generator,
        has_initial_step: bool = False,
    ) -> Scenario:
        """Return `period_count + 1` rows. See `RandomSignal.sample_values`."""
        size, measurement_count = (period_count + 1, episode_count), len(self.noise_std)
        setpoints, input_loads, output_loads = (
            signal.sample_values((*size, loop_count), rng, has_initial_step)
            for signal in (self.setpoints, self.input_loads, self.output_loads)
        )
        disturbances = self.disturbances.sample_values(
            (*size, measurement_count - loop_count), rng, has_initial_step
        )
        noise = self.noise_std * rng.standard_normal((*size, measurement_count))
        return Scenario(setpoints, input_loads, output_loads, disturbances, noise)
