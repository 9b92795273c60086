"""The layout of a controller's `preview` input, and its values on a log.

A preview is one row: the next `preview` values of each signal that has the key, nearest first, in
the order of the task's signals. The present values are in the window.
"""

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task


def get_preview_layout(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's index in `task.signals` and its lead in periods, both [preview size]."""
    names = [*task.signals]
    entries = [
        (names.index(name), lead)
        for name, count in task.previews.items()
        for lead in range(1, count + 1)
    ]
    columns, leads = np.array(entries, int).reshape(-1, 2).T
    return columns, leads


def get_logged_previews(log: Log, rows: np.ndarray) -> np.ndarray:
    """Return [batch, preview size], the values that followed `rows`, held at an episode's end."""
    columns, leads = get_preview_layout(log.task)
    last_rows = log.find_episode_ends(rows)[:, None]
    return log.next_readings[np.minimum(rows[:, None] + leads - 1, last_rows), columns]
