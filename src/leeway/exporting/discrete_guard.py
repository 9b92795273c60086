"""Keeps each discrete action on its `values` and its `min_dwell`, whatever the inputs are."""

from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.discrete import enforce_dwell, round_action
from leeway.data.task import Task


def guard_discrete_actions(
    task: Task,
    requested: Array,
    applied: Array,
    last_action: Array,
    readbacks: Array,
    wait: Array,
    follows_readback: Array,
) -> tuple[Array, Array]:
    """Return the action and the next `wait`, both [batch, actions].

    The controller's own outputs always keep the dwell. If something else has switched the actuator
    within the dwell, the output also goes to the readback's value, so that the actuator rests too.

    Args:
        task: The task.
        requested: [batch, actions], within the limits.
        applied: [batch, actions], the latest valid readbacks.
        last_action: [batch, actions], the previous output, or `applied` on a first call.
        readbacks: [batch, history, actions], as given.
        wait: As in `enforce_dwell`.
        follows_readback: [batch, 1]. False in a trip, where a faulty readback must not delay the
            fallback.
    """
    if (row_count := min(task.dwell_periods.max(), readbacks.shape[1])) > 1:
        ages = np.arange(row_count)[::-1, None]
        half_gaps = [
            min(high - low for low, high in pairwise(spec.values)) / 2 if spec.values else np.inf
            for spec in task.actions.values()
        ]
        is_checked = (ages < task.dwell_periods) & (task.dwell_periods > 1)
        tolerances = np.where(is_checked, half_gaps, np.inf).astype(np.float32)
        applied = round_action(task, applied, None, jnp)
        has_switched = (abs(readbacks[:, -row_count:] - applied[:, None]) > tolerances).any(axis=1)
        requested = jnp.where(has_switched & follows_readback, applied, requested)
    previous = round_action(task, task.clip_action(last_action, last_action, jnp), None, jnp)
    return enforce_dwell(task, requested, previous, wait, jnp)
