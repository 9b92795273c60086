"""Power spectra and controller responses on one logarithmic grid of frequencies."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law import PIDLoop
from leeway.sysid.segments import ZTransform

# Radians per period. The lowest is a cycle of 6,000 periods, and each bin is 25% wide.
_BIN_EDGES = np.geomspace(1e-3, np.pi * (1 + 1e-9), 37)
FREQUENCIES = np.sqrt(_BIN_EDGES[1:] * _BIN_EDGES[:-1])
_TAPER_FRACTION = 0.1  # Of a segment, at each end.


class _UnitCircle(ZTransform):
    """Evaluates transfer functions at `FREQUENCIES`. It transforms no sequences."""

    @cached_property
    def log_backshift(self) -> np.ndarray:
        return -1j * FREQUENCIES


GRID = _UnitCircle(len(FREQUENCIES))
BIN_FRACTIONS = np.diff(_BIN_EDGES) / np.pi  # White noise has this share of its variance in each.


class Spectrum(NamedTuple):
    """A binned periodogram. Both arrays have shape [frequencies]."""

    power: np.ndarray  # White noise has its variance in every bin. An empty bin is interpolated.
    counts: np.ndarray  # The periodogram's ordinates in each bin.


def estimate_spectrum(segments: list[np.ndarray]) -> Spectrum:
    """Return the spectrum of a signal, given contiguous `segments` of it, each [rows]."""
    totals, counts = np.zeros((2, len(FREQUENCIES)))
    for values in segments:
        edge_distances = np.minimum(*np.linspace([0, 1], [1, 0], len(values) + 2)[1:-1].T)
        taper = np.sin(np.pi / 2 * np.minimum(edge_distances / _TAPER_FRACTION, 1)) ** 2
        power = abs(np.fft.rfft(taper * (values - values.mean()))) ** 2 / (taper @ taper)
        frequencies = 2 * np.pi * np.fft.rfftfreq(len(values))
        totals += np.histogram(frequencies, _BIN_EDGES, weights=power)[0]
        counts += np.histogram(frequencies, _BIN_EDGES)[0]
    filled = np.flatnonzero(counts)
    log_power = np.log(np.maximum(totals[filled] / counts[filled], 1e-200))
    return Spectrum(np.exp(np.interp(np.arange(len(counts)), filled, log_power)), counts)


def evaluate_controller(
    loop: PIDLoop, period: float, transform: ZTransform
) -> tuple[np.ndarray, np.ndarray]:
    """Return the action's responses to the negated measurement and to the setpoint."""
    backshift = transform.backshift
    difference = 1 - backshift
    integral = period / loop.integral_time / difference
    derivative = loop.derivative_time * difference / (period + loop.filter_time * difference)
    derivative *= (1 + backshift) / 2 if loop.derivative_span == 2 else 1
    reference = loop.setpoint_weight + integral + loop.derivative_setpoint_weight * derivative
    return loop.gain * (1 + integral + derivative), loop.gain * reference
