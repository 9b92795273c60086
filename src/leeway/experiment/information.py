"""The uncertainty of a loop's plant where control depends on it: now, and after a test.

It is the standard deviation of the relative error of the frequency response, as a root mean square
over three frequencies up to the bandwidth that a new controller could reach.
"""

import numpy as np

from leeway.experiment.spectra import BIN_FRACTIONS, FREQUENCIES

# All chosen empirically.
_BANDWIDTH_PHASE = -np.radians(120)  # Of the plant.
_MIN_LOOP_GAIN = 0.2  # Of the existing loop at that bandwidth. Noise limits a faster controller.
_BIN_OFFSETS = np.array([-8, -4, 0])  # From the bandwidth: factors of 6, 2.4 and 1.
_LAG_MULTIPLES = 1, 4, 16  # Of the inverse of the bandwidth: the time constants that may be wrong.


def find_control_bins(plants: np.ndarray, loop_gains: np.ndarray) -> np.ndarray:
    """Return [samples, 3] frequency indices, from responses of shape [samples, frequencies]."""
    phases = np.unwrap(np.angle(plants * np.sign(plants[:, :1].real - plants[:, :1].imag)))
    gains = abs(loop_gains)
    is_beyond = (phases < _BANDWIDTH_PHASE) | (gains < _MIN_LOOP_GAIN * gains[:, :1].clip(max=1))
    is_beyond[:, -1] = True
    return (is_beyond.argmax(axis=1)[:, None] + _BIN_OFFSETS).clip(0)


def measure_uncertainty(estimate: np.ndarray, samples: np.ndarray, bins: np.ndarray) -> float:
    """Return the uncertainty of `estimate`, [frequencies], from its `samples`, at `bins`."""
    return float(np.sqrt(np.mean(abs(samples[:, bins] / estimate[bins] - 1) ** 2)))


def predict_uncertainties(
    signal_to_noise: np.ndarray, bins: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """Return [row counts, samples], the Cramér-Rao bound on the uncertainty after a test.

    The unknowns are the gain, the dead time and three lags, each with a prior error of 100%.

    Args:
        signal_to_noise: [samples, frequencies], the power that a unit relative error of the plant
            adds to the measurement during the test, over the power of the loop's own error.
        bins: [samples, 3], from `find_control_bins`.
        row_counts: The lengths of the test.
    """
    scaled = 1j * FREQUENCIES / FREQUENCIES[bins[:, -1:]]
    lags = [k * scaled / (1 + k * scaled) for k in _LAG_MULTIPLES]
    jacobians = np.stack([np.ones_like(scaled), scaled, *lags], axis=1)
    weights = (signal_to_noise * BIN_FRACTIONS)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(((jacobians * weights) @ jacobians.conj().mT).real)
    effects = abs(eigenvectors.mT @ np.take_along_axis(jacobians, bins[:, None], axis=2)) ** 2
    variances = 1 / (1 + np.multiply.outer(row_counts, eigenvalues.clip(0)))
    return np.sqrt((variances * effects.mean(axis=2)).sum(axis=-1))
