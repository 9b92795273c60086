"""Detects spikes: single rows in which a transmitter or a historian recorded a false value."""

import numpy as np

# Both chosen so that Gaussian noise has no spike: the threshold is 14 of its standard deviations.
_SCALE_QUANTILE = 0.95  # Of the magnitudes of the nonzero changes.
_MIN_SPIKE_RATIO = 5  # To that scale, and to the changes of the neighboring rows.


def mark_spikes(values: np.ndarray) -> np.ndarray:
    """Return whether each of `values`, [..., rows], is far from neighbors that agree."""
    changes = np.diff(values)
    if values.shape[-1] < 5 or not changes.any():
        return np.zeros(values.shape, bool)
    scale = np.quantile(abs(changes[changes != 0]), _SCALE_QUANTILE)
    before, rise, fall, after = (changes[..., i : i - 3 or None] for i in range(4))
    neighbors = np.max(np.abs([before, rise + fall, after]), axis=0)
    is_spike = np.minimum(abs(rise), abs(fall)) > _MIN_SPIKE_RATIO * np.maximum(neighbors, scale)
    return np.pad(is_spike, [(0, 0)] * (values.ndim - 1) + [(2, 2)])


def remove_spikes(values: np.ndarray) -> np.ndarray:
    """Return `values`, [..., rows], with each spike replaced by the mean of its neighbors."""
    means = (np.roll(values, 1, axis=-1) + np.roll(values, -1, axis=-1)) / 2
    return np.where(mark_spikes(values), means, values)
