"""Selects the rows from which a plant is identified, where a test follows a long steady log.

Rows under feedback alone say little about the plant, but they bias its fit: the fit uses the plant
to make up for whatever the disturbance model cannot represent.
"""

import numpy as np

from leeway.data.log import Log
from leeway.sysid.control_law import ControlLaw

# All chosen empirically, on the field benchmark's development cases.
_MIN_STEP_COUNT = 10  # Of the setpoints in a test.
_MIN_STEP_INTERVAL = 3  # Periods. Setpoints that move more often follow a ramp or a cascade.
_MIN_STEADY_LENGTH, _MIN_STEADY_INTERVALS = 1000, 10  # Periods, and median step intervals.
_ROWS_BEFORE_MOVE, _ROWS_AFTER_MOVE = 200, 500
_MIN_STEADY_FRACTION = 0.25  # Of the log. Fewer steady rows do no harm.
_MIN_DISTURBANCE_RATIO = 0.3  # Of a disturbance's moves in the selected rows to those in all rows.


def mark_excited_rows(log: Log, law: ControlLaw) -> np.ndarray:
    """Return [rows], false in the long stretches without a setpoint step or a manual move.

    It is true everywhere unless the other rows have enough steps to identify the plant alone.
    """
    rows, task = np.arange(len(log)), log.task
    every_row, count = np.ones(len(log), bool), task.measurement_count
    changes = log.readings - log.previous_readings
    is_step = changes[:, count:].any(axis=1)
    intervals = np.diff(np.flatnonzero(is_step))
    if is_step.sum() < _MIN_STEP_COUNT or law.has_dither.any():
        return every_row
    if (interval := np.median(intervals)) < _MIN_STEP_INTERVAL:
        return every_row
    is_move = is_step | (~law.is_automatic & (log.actions != log.applied)).any(axis=1)
    previous_moves = np.maximum.accumulate(np.where(is_move, rows, -1))
    next_moves = np.minimum.accumulate(np.where(is_move, rows, len(log))[::-1])[::-1]
    starts, ends = rows - log.episode_steps, log.find_episode_ends(rows)
    is_excited = (
        (next_moves - previous_moves < max(_MIN_STEADY_LENGTH, _MIN_STEADY_INTERVALS * interval))
        | ((previous_moves >= starts) & (rows - previous_moves < _ROWS_AFTER_MOVE))
        | ((next_moves <= ends) & (next_moves - rows < _ROWS_BEFORE_MOVE))
    )
    moves = changes[:, len(task.observations) : count]
    if is_excited.mean() > 1 - _MIN_STEADY_FRACTION or np.any(
        moves[is_excited].std(axis=0) < _MIN_DISTURBANCE_RATIO * moves.std(axis=0)
    ):
        return every_row
    return is_excited
