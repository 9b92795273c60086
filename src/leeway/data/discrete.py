"""Restricts discrete actions to their `values`, in NumPy or JAX."""

from types import ModuleType
from typing import Any

import numpy as np

from leeway.data.task import Task

_EXCLUDED = 1e30  # Larger than any distance between two values, and finite in float32.
_STEP_TOLERANCE = 1e-5  # Relative. Covers the float32 rounding of a difference of two values.


def find_discrete_actions(task: Task) -> np.ndarray:
    """Return [actions], whether each has `values`."""
    return np.array([spec.values is not None for spec in task.actions.values()])


def round_action(task: Task, action: Any, previous: Any = None, xp: ModuleType = np) -> Any:
    """Return `action` with each discrete action at its nearest value. A tie takes the higher one.

    Args:
        task: The task.
        action: [batch, actions], finite.
        previous: [batch, actions]. If given, only the values within `max_step` of it qualify.
        xp: The array namespace.
    """
    if not task.discrete_actions:
        return action
    specs = task.actions.values()
    width = max(map(len, task.discrete_actions.values()))
    rows = [spec.values or (0.0,) for spec in specs]
    values = np.array([np.pad(row, (0, width - len(row)), "edge") for row in rows], action.dtype)
    distances = abs(action[..., None] - values)
    if previous is not None and any(spec.values and spec.max_step for spec in specs):
        max_steps = np.array([[spec.max_step or _EXCLUDED] for spec in specs], action.dtype)
        is_reachable = abs(previous[..., None] - values) <= max_steps * (1 + _STEP_TOLERANCE)
        distances = xp.where(is_reachable, distances, _EXCLUDED)
    is_nearest = distances == distances.min(axis=-1, keepdims=True)
    rounded = xp.where(is_nearest, values, -_EXCLUDED).max(axis=-1)
    is_discrete = find_discrete_actions(task)
    return rounded if is_discrete.all() else xp.where(is_discrete, rounded, action)


def enforce_dwell(
    task: Task, requested: Any, previous: Any, wait: Any, xp: ModuleType = np
) -> tuple[Any, Any]:
    """Return the action that respects `values` and `min_dwell`, and the next period's `wait`.

    Args:
        task: The task.
        requested: [batch, actions], finite.
        previous: [batch, actions], the last action, whose discrete entries are among their values.
        wait: [batch, actions], the periods for which each action must still keep its value.
        xp: The array namespace.
    """
    action = round_action(task, requested, previous, xp)
    if task.dwell_periods.max() == 1:
        return action, wait
    action = xp.where((wait > 0) & (task.dwell_periods > 1), previous, action)
    dwell = task.dwell_periods.astype(action.dtype)
    return action, xp.clip(xp.where(action == previous, wait, dwell) - 1, 0, dwell - 1)
