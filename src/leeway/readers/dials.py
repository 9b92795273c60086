"""Reads a table's `dial` column, which marks the rows in which Leeway was in charge."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.errors import InputError

DIAL_COLUMN = "dial"
NO_DIAL_COLUMN = -2.0  # What the reader gives on every row of a table without the column.
DIAL_DECIMALS = 4  # Undoes the cast to float32.


def add_dial_signal(task: Task) -> Task:
    """Return `task` with the dial column as the last of its readings."""
    keys = task.model_dump()
    keys["setpoints"][DIAL_COLUMN] = {"value": NO_DIAL_COLUMN}
    keys["real_values"][DIAL_COLUMN] = (NO_DIAL_COLUMN, 0, 1)
    return Task.model_validate(keys)


def attach_dials(log: Log, read_table: Callable[[Task], Log]) -> Log:
    """Return `log` with `dials`, which are 0 where the column is empty.

    A column that holds anything but numbers from 0 to 1 is not Leeway's, and is ignored.

    Args:
        log: A table with a dial column, as read without it.
        read_table: Reads the same table under another task.
    """
    if DIAL_COLUMN in {*log.task.signals, *log.task.actions}:
        return log
    try:
        extended = read_table(add_dial_signal(log.task))
    except InputError:
        return log
    values = extended.readings[:, -1].astype(float).round(DIAL_DECIMALS)
    if values.min() < 0 or not 0 < values.max() <= 1:
        return log
    # `extended` lacks the rows without a dial, so the transitions are matched by their content.
    rows = np.vstack(
        [
            np.hstack([x.readings[:, : len(log.task.signals)], x.actions, x.applied])
            for x in (extended, log)
        ]
    )
    keys = np.unique(rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel(), return_inverse=True)[1]
    dials = np.full(len(rows), np.nan)
    dials[keys[: len(extended)]] = values
    dials = dials[keys[len(extended) :]]
    # It also lacks the last row with a dial before an empty cell.
    dials = np.where(np.isnan(dials) & (log.episode_steps > 0), np.roll(dials, 1), dials)
    return replace(log, dials=np.nan_to_num(dials))
