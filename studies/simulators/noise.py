"""A simulator that knows nothing: each signal is drawn at random from the batch's range."""

from collections.abc import Mapping

import numpy as np

Signals = Mapping[str, np.ndarray]


def step(state: Signals, action: Signals) -> Signals:
    return {name: np.random.normal(x.mean(), x.std(), x.shape) for name, x in state.items()}
