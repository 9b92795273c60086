"""The size of the unmeasured loads with which a controller is tested."""

import numpy as np

from leeway.data.log import Log

# All chosen empirically.
_LOAD_STDS = 1.5  # Standard deviations of an action's block means, which reflect the logged loads.
_MIN_LOAD = 0.08  # Fraction of half an action's range. Equal to the typical bias in training.
_MIN_BLOCK_COUNT = 10


def estimate_load_size(log: Log, horizon: int) -> np.ndarray:
    """Return [actions] loads in plant units, from the variation of means over `horizon` rows."""
    block_size = max(1, min(horizon, len(log) // _MIN_BLOCK_COUNT))
    actions = log.actions[: len(log) // block_size * block_size].astype(float)
    block_means = actions.reshape(-1, block_size, actions.shape[1]).mean(axis=1)
    half_range = (log.task.high - log.task.low) / 2
    min_size = np.minimum(_MIN_LOAD * half_range, _LOAD_STDS * actions.std(axis=0))
    return np.maximum(_LOAD_STDS * block_means.std(axis=0), min_size)
