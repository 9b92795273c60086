"""Finds holds of the action that its law does not explain: manual spells, and holds at a limit."""

import numpy as np

from leeway.sysid.control_law.series import StoredSeries

# The constants were chosen on simulated loops.
_MIN_LONG_HOLD = 8  # Rows.
_LONG_HOLD_FACTOR = 4  # Multiples of the 90th percentile of the holds' lengths.
_MIN_SPELL_LENGTH = 3  # Rows.
_NOISE_FACTOR = 6.0  # Standard deviations of the law's one-step residual.
_LIMIT_MARGIN, _MIN_INTEGRAL_DRIFT = 1e-3, 0.01  # Fractions of the action's range.
_MIN_HELD_FRACTION = 0.01  # Of the rows.


def mark_long_holds(action: StoredSeries) -> np.ndarray:
    """Return [rows] the moves within unusually long holds, and the moves that end them."""
    return _expand_runs(action, _is_long(action))


def mark_manual_moves(
    action: StoredSeries, predicted_moves: np.ndarray, residual_std: float
) -> np.ndarray:
    """Return [rows] the moves of the holds in which the law would have left the deadband.

    Args:
        action: The logged action.
        predicted_moves: [rows] The law's moves, and 0 where a limit applies.
        residual_std: The standard deviation of the law's error in one move.
    """
    sums = np.cumsum(predicted_moves)
    drifts = np.abs(sums - np.repeat(sums[action.run_starts], action.run_lengths))
    excesses = np.maximum.reduceat(drifts, action.run_starts) - action.deadband
    tolerances = np.where(
        _is_long(action), residual_std, _NOISE_FACTOR * residual_std + action.deadband
    )
    return _expand_runs(action, (excesses > tolerances) & (action.run_lengths >= _MIN_SPELL_LENGTH))


def detect_limit_holds(
    action: StoredSeries, integral_moves: np.ndarray, low: float, high: float
) -> bool:
    """Return whether the action often stays at a limit while its integral term would leave it.

    Args:
        action: The logged action.
        integral_moves: [rows] The integral gain times the error.
        low: The action's lower limit.
        high: Its upper limit.
    """
    values, span, held_count = action.values, high - low, 0
    directions = 1 * (values <= low + _LIMIT_MARGIN * span) - (
        values >= high - _LIMIT_MARGIN * span
    )
    edges = np.flatnonzero((np.diff(directions, prepend=0) != 0) | action.is_start)
    threshold = _MIN_INTEGRAL_DRIFT * span + action.deadband
    for moves in np.split(directions * integral_moves, edges):
        sums = np.cumsum(moves)
        held_count += np.sum(sums - np.minimum.accumulate(sums) > threshold)
    return bool(held_count > _MIN_HELD_FRACTION * len(values))


def _is_long(action: StoredSeries) -> np.ndarray:
    """Return [runs] whether each hold is far longer than most."""
    threshold = max(_MIN_LONG_HOLD, _LONG_HOLD_FACTOR * np.quantile(action.run_lengths, 0.9))
    return action.run_lengths > threshold


def _expand_runs(action: StoredSeries, is_marked: np.ndarray) -> np.ndarray:
    """Return [rows] the rows that follow a row of a marked run, in the same episode."""
    is_in_run = np.repeat(is_marked, action.run_lengths)
    return np.where(action.is_start, is_in_run, np.roll(is_in_run, 1))
