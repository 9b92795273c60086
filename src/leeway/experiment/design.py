"""The smallest closed-loop test that determines each action's effect."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import floor, log10
from typing import NamedTuple

import numpy as np

from leeway.experiment.channels import Channel
from leeway.experiment.closed_loop import ClosedLoopEnsemble, Deviations
from leeway.experiment.information import find_control_bins, predict_uncertainties
from leeway.experiment.limits import LimitCheck
from leeway.experiment.sequences import generate_sequence, generate_uncorrelated_sequences
from leeway.experiment.spectra import BIN_FRACTIONS, FREQUENCIES, estimate_spectrum
from leeway.sysid.responses import estimate_settling_times

# All chosen empirically, on the field benchmark's development cases. Times are in periods.
_TARGET_UNCERTAINTY = 0.06
_MIN_ROW_COUNT, _USUAL_MAX_ROW_COUNT, _MAX_ROW_COUNT = 1000, 3000, 10_000
_MAX_SETTLING_TIMES = 45  # A test of a slow plant may last this long.
# A plant that settles within fewer integral times of its controller is taken for an integrator.
_MIN_INTEGRAL_TIMES = 3
_HOLDS = np.geomspace(5, 550, 11)
_MIN_SWITCH_COUNT = 12
_HOLD_TOLERANCE = 1.05  # A longer hold is preferred if its uncertainty is within this factor.
# A hold is considered only if these quantiles of its error increase, over the plants, are within
# this factor. The response to a faster signal depends more on what is unknown.
_SPREAD_QUANTILES, _MAX_SPREAD = (0.85, 0.15), 6
_SCAN_LENGTH = 3072
_CAUTIOUS_QUANTILE = 0.75  # Over the plants, of the error increase and of the uncertainty.
# A loop attenuates a fast signal. Its offset may be this multiple of the one that would use up the
# permitted error increase if it were tracked exactly.
_MAX_AMPLITUDE_FACTOR = 3
_BIASES = 0.5, -0.5, 1, -1  # Amplitudes by which both levels may be shifted, away from a limit.
_MIN_SCALE, _BISECTION_COUNT = 0.02, 8
_HOLD_PER_CORRELATION_TIME = 3  # For a loop without a model.
_BLIND_AMPLITUDE_RANGE = 0.01, 0.05  # Of the range of an action whose effect cannot be predicted.


class Signal(NamedTuple):
    """The two levels of one channel's offset, in plant units, and its mean periods at each."""

    index: int  # Of the channel.
    low: float
    high: float
    hold: float
    limited_by: str | None  # The limit that keeps it below the permitted error increase.


class Design(NamedTuple):
    signals: list[Signal]
    deviations: Deviations  # Its `offsets` have a row of zeros for a channel that is not excited.
    error_increase: float | None  # Of the loop with the largest. None if it cannot be predicted.


class InfeasibleTestError(Exception):
    """Even a very small test exceeds the limit that the message names."""


@dataclass(frozen=True, eq=False)
class Designer:
    """Sizes tests on `ensemble`, so that no loop's mean absolute error rises by over the limit."""

    ensemble: ClosedLoopEnsemble
    max_error_increase: float

    def design_test(self, uncertainties: dict[int, float]) -> Design:
        """Return the test of the channels in `uncertainties`, which are their present ones.

        Raises:
            InfeasibleTestError: If a limit leaves no room for a test.
        """
        timings = [self._choose_timing(*item) for item in uncertainties.items()]
        holds, row_counts = zip(*timings, strict=True)
        sequences = generate_uncorrelated_sequences(max(row_counts), [*holds])
        return self.size_sequences(dict(zip(uncertainties, sequences, strict=True)))

    def size_sequences(self, sequences: dict[int, np.ndarray]) -> Design:
        """Return the largest test within the limits, from sequences of ±1 by channel index."""
        check = LimitCheck(self.ensemble.analysis.original_log, self._channels)
        try:
            return self._size_sequences(sequences, check)
        except InfeasibleTestError:
            return self._size_sequences(sequences, replace(check, uses_allowance=True))

    @property
    def _channels(self) -> list[Channel]:
        return self.ensemble.channels

    def _size_sequences(self, sequences: dict[int, np.ndarray], check: LimitCheck) -> Design:
        sized = [self._size_channel(*item, check) for item in sequences.items()]
        joint = self.ensemble.simulate_offsets(np.sum([offsets for offsets, _ in sized], axis=0))
        scale = self._find_error_scale(joint)
        scale, joint_limit = _find_limit_scale(_scale_deviations(joint, scale), check, scale)
        offsets, signals = scale * joint.offsets, []
        for (index, sequence), (_, limit) in zip(sequences.items(), sized, strict=True):
            low, high = (_round_toward_zero(f(offsets[index])) for f in (np.min, np.max))
            offsets[index] = np.where(sequence > 0, high, low)
            hold = len(sequence) / (1 + np.count_nonzero(np.diff(sequence)))
            signals.append(Signal(index, low, high, float(hold), limit or joint_limit))
        deviations = self.ensemble.simulate_offsets(offsets)
        increase = None
        if all(self._channels[index].measurement for index in sequences):
            increase = float(np.median(self._predict_increases(deviations), axis=1).max())
        return Design(signals, deviations, increase)

    def _size_channel(
        self, index: int, sequence: np.ndarray, check: LimitCheck
    ) -> tuple[np.ndarray, str | None]:
        """Return the largest offsets [channels, periods] of one channel alone, and their limit."""
        candidates, failure = [], None
        for bias in (0, *_BIASES):
            deviations = self._simulate_largest(index, sequence + bias)
            try:
                scale, limit = _find_limit_scale(deviations, check)
            except InfeasibleTestError as error:
                failure = failure or error
                continue
            if not (bias or limit):
                return deviations.offsets, None
            candidates.append((scale * deviations.offsets, limit))
        if not candidates:
            assert failure is not None
            raise failure
        offsets, limit = max(candidates, key=lambda x: np.ptp(x[0][index]))
        return offsets, limit or candidates[0][1] or str(failure)

    def _simulate_largest(self, index: int, pattern: np.ndarray) -> Deviations:
        """Return the response to the largest multiple of `pattern` that the error permits."""
        offsets = np.zeros((len(self._channels), len(pattern)))
        offsets[index] = self._max_amplitudes[index] * pattern
        deviations = self.ensemble.simulate_offsets(offsets)
        return _scale_deviations(deviations, self._find_error_scale(deviations))

    def _find_error_scale(self, deviations: Deviations) -> float:
        """Return the largest factor on `deviations`, up to 1, within the permitted increase."""
        thinned = deviations._replace(observations=deviations.observations[..., ::7])

        def is_permitted(scale: float) -> bool:
            increases = self._predict_increases(thinned, scale)
            largest = np.quantile(increases, _CAUTIOUS_QUANTILE, axis=1).max(initial=0)
            return largest <= self.max_error_increase

        return _find_largest_scale(is_permitted, _MIN_SCALE**2)

    def _predict_increases(self, deviations: Deviations, scale: float = 1) -> np.ndarray:
        """Return [loops, samples], for the loops that have an error."""
        increases = [
            channel.predict_error_increase(
                scale * deviations.observations[:, self.ensemble.get_output_index(index)]
            )
            for index, channel in enumerate(self._channels)
            if channel.measurement
        ]
        return np.reshape(increases, (-1, len(deviations.observations)))

    @cached_property
    def _max_amplitudes(self) -> list[float]:
        """For each channel, a bound that does not rely on the ensemble's plants."""
        log, amplitudes = self.ensemble.analysis.log, []
        for index, channel in enumerate(self._channels):
            if not channel.measurement:
                span = (log.task.high - log.task.low)[index]
                size = self.max_error_increase**0.5 * log.actions[:, index].std(dtype=float)
                amplitudes.append(float(np.clip(size, *span * np.array(_BLIND_AMPLITUDE_RANGE))))
                continue
            levels = channel.mean_error * (2 + self.max_error_increase) * np.array([-1, 1])
            amplitude = levels[1] * _find_largest_scale(
                lambda scale, channel=channel, levels=levels: bool(
                    channel.predict_error_increase(scale * levels) <= self.max_error_increase
                ),
                _MIN_SCALE**2,
            )
            amplitude *= _MAX_AMPLITUDE_FACTOR if self.ensemble.is_trusted[index] else 1
            if channel.loop and not channel.is_setpoint:
                amplitude *= abs(channel.loop.gain)
            amplitudes.append(float(amplitude))
        return amplitudes

    def _choose_timing(self, index: int, uncertainty: float) -> tuple[float, int]:
        """Return the mean hold and the row count at which one loop reaches the target soonest."""
        ensemble, channel = self.ensemble, self._channels[index]
        if not (channel.measurement and ensemble.has_model[index]):
            return _guess_hold(channel), _USUAL_MAX_ROW_COUNT
        plants, loop_gains, responses = ensemble.compute_frequency_responses(index)
        bins = find_control_bins(plants, loop_gains)
        gains = abs(responses / (1 + loop_gains)) ** 2 / channel.spectrum.power
        max_row_count = self._choose_max_row_count(index)
        row_counts = np.arange(_MIN_ROW_COUNT, max_row_count + 1, 100)
        holds, predictions = _HOLDS[max_row_count >= _MIN_SWITCH_COUNT * _HOLDS], []
        spreads = []
        for hold in holds:
            sequence = generate_sequence(_SCAN_LENGTH, hold, np.random.default_rng(0))
            deviations = self._simulate_largest(index, sequence)
            increases = self._predict_increases(deviations).max(axis=0).clip(1e-6)
            spreads.append(np.divide(*np.quantile(increases, _SPREAD_QUANTILES)))
            power = estimate_spectrum([deviations.offsets[index]]).power
            added = predict_uncertainties(gains * power, bins, row_counts)
            added = np.quantile(added, _CAUTIOUS_QUANTILE, axis=1)
            predictions.append((added**-2 + uncertainty**-2) ** -0.5)
        is_predictable = np.array(spreads) <= max(_MAX_SPREAD, min(spreads))
        finals = np.where(is_predictable, np.array(predictions)[:, -1], np.inf)
        best = np.flatnonzero(finals <= _HOLD_TOLERANCE * finals.min())[-1]
        is_enough = predictions[best] <= _TARGET_UNCERTAINTY
        is_enough &= row_counts >= _MIN_SWITCH_COUNT * holds[best]
        is_enough[-1] = True
        return float(holds[best]), int(row_counts[is_enough.argmax()])

    def _choose_max_row_count(self, index: int) -> float:
        ensemble, loop = self.ensemble, self._channels[index].loop
        settling_times = estimate_settling_times(
            ensemble.plants[:, ensemble.get_output_index(index), index]
        )
        settling_time = np.quantile(settling_times, 1 - _CAUTIOUS_QUANTILE)
        if loop and loop.has_integral and not ensemble.is_identified[index]:
            period = ensemble.analysis.log.task.period or 1
            settling_time *= settling_time * period > _MIN_INTEGRAL_TIMES * loop.integral_time
        return np.clip(_MAX_SETTLING_TIMES * settling_time, _USUAL_MAX_ROW_COUNT, _MAX_ROW_COUNT)


def _guess_hold(channel: Channel) -> float:
    """Return a mean hold for a channel without a model, from its error's median frequency."""
    max_hold = _USUAL_MAX_ROW_COUNT / (2 * _MIN_SWITCH_COUNT)
    if not channel.errors:
        return max_hold / 2
    variances = np.cumsum(channel.spectrum.power * BIN_FRACTIONS)
    frequency = FREQUENCIES[np.searchsorted(variances, variances[-1] / 2)]
    return float(np.clip(_HOLD_PER_CORRELATION_TIME / frequency, 4 * _HOLDS[0], max_hold))


def _find_limit_scale(
    deviations: Deviations, check: LimitCheck, factor: float = 1
) -> tuple[float, str | None]:
    """Return `factor` times the largest scale of `deviations` within the limits, and that limit."""
    limits = []

    def is_permitted(scale: float) -> bool:
        if limit := check.find_exceeded_limit(_scale_deviations(deviations, scale)):
            limits.append(limit)
        return limit is None

    scale = _find_largest_scale(is_permitted, _MIN_SCALE)
    if scale == _MIN_SCALE:
        raise InfeasibleTestError(limits[-1])
    return factor * scale, limits[-1] if limits else None


def _find_largest_scale(is_permitted: Callable[[float], bool], low: float) -> float:
    """Bisect the logarithm of a scale from `low` to 1. Return `low` if none is permitted."""
    high = 1.0
    if is_permitted(high):
        return high
    for _ in range(_BISECTION_COUNT):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if is_permitted(middle) else (low, middle)
    return low


def _scale_deviations(deviations: Deviations, scale: float) -> Deviations:
    return Deviations(*(scale * x for x in deviations))


def _round_toward_zero(value: float) -> float:
    """Keep two significant digits, so that an operator can enter the value."""
    if not value:
        return 0.0
    digits = 1 - floor(log10(abs(value)))
    return round(float(np.trunc(value * 10**digits)) / 10**digits, digits)
