"""Clips an action that was logged as the controller's demand, before the actuator's limits."""

from collections import Counter

import numpy as np

from leeway.data.labeling import mark_out_of_range
from leeway.data.task import Task

# These are chosen empirically.
_MIN_OUTSIDE_FRACTION = 0.05  # Of the rows. Fewer may be faults, and do not get a log refused.
_MAX_RESIDUAL_RATIO = 0.7  # Of an observation's variance with the clipped action to that without.
_LAG_COUNT, _MAX_ROWS, _MIN_ROWS_PER_REGRESSOR = 8, 20_000, 4


def clip_demands(
    task: Task, readings: np.ndarray, actions: np.ndarray, is_linked: np.ndarray
) -> Counter[str]:
    """Clip in place each action with `clip = true`, or whose plant responds as if it were clipped.

    Args:
        task: Gives the limits.
        readings: [rows, signals] NaN where missing.
        actions: [rows, actions] NaN where missing.
        is_linked: [rows - 1] The next row is one period later.

    Returns:
        The number of rows outside the limits, for each action that was clipped.
    """
    counts = Counter[str]()
    for i, (name, spec) in enumerate(task.actions.items()):
        if spec.clip is False or not (is_outside := mark_out_of_range(actions[:, i], spec)).any():
            continue
        clipped = np.clip(actions[:, i], spec.min, spec.max)
        if spec.clip or (
            is_outside.mean() > _MIN_OUTSIDE_FRACTION
            and _is_response_clipped(task, readings, actions, is_linked, i, clipped)
        ):
            actions[:, i], counts[name] = clipped, int(is_outside.sum())
    return counts


def _is_response_clipped(
    task: Task,
    readings: np.ndarray,
    actions: np.ndarray,
    is_linked: np.ndarray,
    action_index: int,
    clipped: np.ndarray,
) -> bool:
    """Return whether an ARX model predicts some observation much better from `clipped`."""
    is_complete = np.isfinite(readings).all(axis=1) & np.isfinite(actions).all(axis=1)
    break_counts = np.append(0, np.cumsum(~(is_linked & is_complete[:-1] & is_complete[1:])))
    rows = np.flatnonzero(break_counts[_LAG_COUNT:] == break_counts[:-_LAG_COUNT]) + _LAG_COUNT
    rows = rows[:: len(rows) // _MAX_ROWS + 1]
    windows = rows[:, None] - np.arange(1, _LAG_COUNT + 1)
    past = np.dstack([actions[windows], readings[windows, : task.measurement_count]]).astype(float)
    if len(rows) < _MIN_ROWS_PER_REGRESSOR * _LAG_COUNT * past.shape[2]:
        return False
    targets = readings[rows, : len(task.observations)].astype(float)
    targets -= targets.mean(axis=0)

    def compute_residuals() -> np.ndarray:
        regressors = (past - past.mean(axis=0)).reshape(len(rows), -1)
        regressors /= np.where((scale := regressors.std(axis=0)) > 0, scale, 1)
        return (targets - regressors @ np.linalg.lstsq(regressors, targets)[0]).var(axis=0)

    unclipped_residuals = compute_residuals()
    past[:, :, action_index] = clipped[windows]
    return bool((compute_residuals() < _MAX_RESIDUAL_RATIO * unclipped_residuals).any())
