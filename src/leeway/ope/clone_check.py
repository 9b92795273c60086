"""Finds the actions for which a behavior clone cannot stand in for the logged controller.

Validation models cannot show this: they are fitted to the same distorted log as the clone.
"""

from collections.abc import Callable

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window

# All chosen empirically.
_MAX_HELD_MOVE_FRACTION = 0.2  # Of the rows. A compressed action changes in fewer.
_MAX_UNEXPLAINED_FRACTION = 0.5  # Of the logged moves' sum of squares.
_MAX_ROW_COUNT = 4000


def detect_missed_moves(log: Log, compute_actions: Callable[[Window], np.ndarray]) -> np.ndarray:
    """Return [actions], whether each seldom changes in `log`, and the clone misses its moves.

    The clone of an action that a historian stored only on large changes learns to hold it.

    Args:
        log: The training log, with a history of at least the clone's.
        compute_actions: The clone. It returns [rows, actions].
    """
    moves = log.actions - log.applied
    fractions = (moves != 0).mean(axis=0)
    is_held = (fractions > 0) & (fractions < _MAX_HELD_MOVE_FRACTION)
    if not is_held.any():
        return is_held
    rows = np.flatnonzero(moves[:, is_held].any(axis=1))
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_ROW_COUNT]
    errors = (compute_actions(log.get_windows(rows)) - log.actions[rows]) * (moves[rows] != 0)
    unexplained, total = (np.square(x).sum(axis=0) for x in (errors, moves[rows]))
    return is_held & (unexplained > _MAX_UNEXPLAINED_FRACTION * total)
