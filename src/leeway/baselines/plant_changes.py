"""Domain randomization of an identified plant: the changes that a controller must tolerate."""

import numpy as np

from leeway.sysid.transfer_function import replace_delay_with_zero

# All chosen empirically, and for a robustness of 1.
GAIN_CHANGE = 0.33
# The usual requirement on a PID. An identified gain at high frequencies can be low by a quarter.
_GAIN_MARGIN = 2
# A row has the logarithms of the factors on the gain, the dead time and the time constants, and the
# fraction of the dead time that is really an inverse response, which noise or stiction can hide.
PLANT_CHANGES = np.array(
    [
        (0, 0, 0, 0),
        (0, 0, 0, 0),
        (GAIN_CHANGE, 0, 0, 0),
        (-GAIN_CHANGE, 0, 0, 0),
        (0, 0.25, 0, 0),
        (0, 0, -0.25, 0),
        (0, 0, 0, 0.5),
        (np.log(_GAIN_MARGIN), 0, 0, 0),
    ]
)
NOMINAL_PLANT_COUNT = 2  # The first rows. Every plant also has its own identification error.
PLANT_WEIGHTS = np.array([0.33, 0.33, 0.06, 0.07, 0.07, 0.06, 0.04, 0.04])
_DELAY_OFFSET = 4  # Periods that a relative change of a dead time also applies to.


# What a low-order fit may have missed. Sampled plants take these changes in turn.
_STRUCTURAL_ERRORS = np.array([(0, 0.06, 0, 0), (0, -0.03, 0, 0.25)])


def add_structural_errors(plants: np.ndarray) -> np.ndarray:
    """Return `plants`, [plants, outputs, actions, 5], with small errors at high frequencies."""
    return change_plants(plants, np.resize(_STRUCTURAL_ERRORS, (len(plants), 1, 4)))


def change_plants(plants: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return changed transfer functions.

    Args:
        plants: [plants, outputs, actions, 5].
        changes: [plants, actions or 1, 4], like the rows of `PLANT_CHANGES`.
    """
    log_gain, log_delay, log_lag, inverse_fraction = np.moveaxis(changes[:, None], -1, 0)
    b0, b1, delay, a0, a1 = np.moveaxis(replace_delay_with_zero(plants, inverse_fraction), -1, 0)
    delay = np.maximum((delay + _DELAY_OFFSET) * np.exp(log_delay) - _DELAY_OFFSET, 0)
    new_a1 = np.where(a1 < 1, np.minimum(a1 / np.exp(log_lag), 1), 1)
    new_a0 = np.minimum(a0 * new_a1 / a1 / np.exp(log_lag), 1)
    factor = np.exp(log_gain) * np.where(a0 > 0, new_a0 / np.maximum(a0, 1e-300), new_a1 / a1)
    return np.stack([factor * b0, factor * b1, delay, new_a0, new_a1], axis=-1)
