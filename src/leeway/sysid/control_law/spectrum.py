"""The white noise of a sensor, from the high-frequency spectrum of a series that it drives.

The sensor's signal is modeled as white noise, a random walk and an integrated random walk. A
controller shapes all three by its frequency response, so the action's spectrum gives the noise of
the live sensor. It also gives the derivative term, which alone makes that spectrum rise.
"""

import math
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.equation import DerivativeFilter
from leeway.sysid.control_law.series import StoredSeries

# The constants were chosen on simulated loops.
_BAND_EDGES = np.pi * np.linspace(0.25, 1, 21) ** 2  # Radians per period.
_MIN_NOISE_SHARE = 0.3  # Of the highest band. Below it, the process hides the noise.
_MIN_ROW_COUNT = 400
# Relative, in each band's power. The loop's own feedback shapes the lowest bands.
_MODEL_ERRORS = 0.05 + 0.02 / _BAND_EDGES[1:] ** 2
_MAX_HOLD_SHARE = 0.6  # A deadband that drops more rows distorts the spectrum too much.
# The factor by which a deadband reduces the estimated standard deviation, by the share of rows that
# it drops. Measured on simulated white noise with a random walk.
_HOLD_SHARES, _DEADBAND_ATTENUATIONS = (0.3, 0.52, 0.71, 0.83, 0.92), (1.0, 0.97, 0.87, 0.73, 0.5)
_COMPONENT_SUBSETS = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 1], [1, 0, 0], [0, 1, 1], [0, 1, 0]])
_DELAY = np.exp(-0.5j * (_BAND_EDGES[1:] + _BAND_EDGES[:-1]))  # At each band's center.
_DIFFERENCE_RESPONSE = 1 - _DELAY  # [bands]


class Spectrum(NamedTuple):
    """The power of a series' changes in each band, with shape [bands]."""

    power: np.ndarray  # Corrected for the historian's rounding or deadband.
    standard_errors: np.ndarray

    @classmethod
    def from_changes(
        cls,
        series: StoredSeries,
        changes: np.ndarray,
        is_valid: np.ndarray,
        max_hold_share: float = _MAX_HOLD_SHARE,
    ) -> Spectrum | None:
        """Return the spectrum, or None if the series is too short or too compressed.

        Args:
            series: Gives the deadband.
            changes: [rows] The changes of `series`, without the parts that have a known cause.
            is_valid: [rows] The rows to use.
            max_hold_share: The largest share of those rows that may repeat a value.
        """
        if (row_count := is_valid.sum()) < _MIN_ROW_COUNT:
            return None
        if (hold_share := 1 - series.is_stored[is_valid].mean()) > max_hold_share:
            return None
        size = 2 ** int(np.ceil(np.log2(len(changes))))
        periodogram = np.abs(np.fft.rfft(changes * is_valid, size)) ** 2 / row_count
        edges = np.round(_BAND_EDGES * size / (2 * np.pi)).astype(int)
        power = np.diff(np.cumsum(periodogram)[edges]) / np.diff(edges)
        if not power.all():
            return None
        relative_variances = size / row_count / np.diff(edges) + _MODEL_ERRORS**2
        standard_errors = power * np.sqrt(relative_variances)
        if series.is_quantized:
            rounding = series.deadband**2 / 12 * np.abs(_DIFFERENCE_RESPONSE) ** 2
            return cls(power - rounding, standard_errors)
        attenuation = np.interp(hold_share, _HOLD_SHARES, _DEADBAND_ATTENUATIONS) ** 2
        return cls(power / attenuation, standard_errors / attenuation)

    def fit_noise(self, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return [candidates] each: the white noise's variance, and the fit's chi-squared.

        Args:
            responses: [candidates, bands] Frequency responses from the sensor to the changes.
        """
        shapes = np.abs(_DIFFERENCE_RESPONSE) ** np.array([[0], [-2], [-4]])
        gains = np.abs(responses) ** 2 / self.standard_errors
        scales = gains.max(axis=1)
        # Nonnegative least squares by enumeration: [subsets, candidates, components, bands].
        design = _COMPONENT_SUBSETS[:, None, :, None] * shapes * (gains / scales[:, None])[:, None]
        target = self.power / self.standard_errors
        gram = design @ design.swapaxes(-1, -2) + 1e-12 * np.eye(len(shapes))
        variances = np.linalg.solve(gram, (design @ target)[..., None]).clip(min=0)
        costs = np.sum(((variances * design).sum(axis=2) - target) ** 2, axis=-1)
        best = costs.argmin(axis=0), np.arange(len(responses))
        return variances[best][:, 0, 0] / scales, costs[best]


def estimate_logged_variance(series: StoredSeries) -> float:
    """Return the variance of the white noise in a logged measurement, or NaN if it is unknown."""
    spectrum = Spectrum.from_changes(series, series.changes, ~series.is_start, _HOLD_SHARES[-1])
    if not spectrum:
        return math.nan
    variance = float(spectrum.fit_noise(_DIFFERENCE_RESPONSE[None])[0][0])
    noise_power = variance * abs(_DIFFERENCE_RESPONSE[-1]) ** 2
    return variance if noise_power >= _MIN_NOISE_SHARE * spectrum.power[-1] else math.nan


def compute_move_response(
    gain: float, integral_gain: float, derivative_gains: np.ndarray, derivative: DerivativeFilter
) -> np.ndarray:
    """Return [candidates, bands] a PID's response from the error to its moves.

    Args:
        gain: The proportional gain.
        integral_gain: Per period.
        derivative_gains: [candidates] The gain times the derivative time in periods.
        derivative: The derivative's filter.
    """
    smoothing = (1 - derivative.pole) / (1 - derivative.pole * _DELAY)
    smoothing = smoothing * ((1 + _DELAY) / 2 if derivative.span == 2 else 1)
    derivative_response = np.outer(derivative_gains, smoothing * _DIFFERENCE_RESPONSE**2)
    return gain * _DIFFERENCE_RESPONSE + integral_gain + derivative_response
