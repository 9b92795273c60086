"""Reads a trial table's `dial` column, which records the dial in force at each row."""

from dataclasses import replace

import numpy as np

from leeway.data.log import Log
from leeway.errors import InputError
from leeway.readers.dials import DIAL_COLUMN, DIAL_DECIMALS, NO_DIAL_COLUMN, add_dial_signal
from leeway.readers.reading import Source, get_table, read_log

_MATCH_TOLERANCE = 0.005  # Dial units. A historian may store two decimals.
_MIN_ROW_FRACTION = 0.02  # A rarer dial is a ramp, or the end of an earlier trial.


def read_dial_column(source: Source, log: Log) -> tuple[Log, np.ndarray | None]:
    """Return the transitions of `source` that have a dial, and those dials [rows].

    Args:
        source: Any source of a log.
        log: `source` as read without the column. It is returned with None if there is no column.
    """
    task = log.task
    if get_table(source) is None or DIAL_COLUMN in {*task.signals, *task.actions}:
        return log, None
    extended = read_log(source, add_dial_signal(task))
    dials = extended.readings[:, -1].astype(float).round(DIAL_DECIMALS)
    if (dials == NO_DIAL_COLUMN).all():
        return log, None
    if (is_invalid := (dials < 0) | (dials > 1)).any():
        raise InputError(f"The dial column holds {dials[is_invalid][0]:g}, outside 0 to 1.")
    readings, next_readings = extended.readings[:, :-1], extended.next_readings[:, :-1]
    return replace(extended, task=task, readings=readings, next_readings=next_readings), dials


def select_trial_dial(
    dials: np.ndarray, given_dial: float | None, asked_dial: float | None, has_failed: bool
) -> tuple[float, np.ndarray]:
    """Return the dial that a log tried, and `dials` with its rounded values made exact.

    Args:
        dials: [rows] The log's dial column.
        given_dial: The value of `--dial`, which must be in the column.
        asked_dial: The dial of the pending trial, which decides between several.
        has_failed: The trial failed. It may then have been aborted after a few rows at its dial.
    """
    expected = asked_dial if given_dial is None else given_dial
    if expected:
        dials = np.where((dials > 0) & (abs(dials - expected) <= _MATCH_TOLERANCE), expected, dials)
    values, counts = np.unique(dials, return_counts=True)
    common = values[counts >= _MIN_ROW_FRACTION * len(dials)].tolist()
    candidates = [dial for dial in common if dial]
    if has_failed and not candidates and expected != 0:
        candidates = [dial for dial in values.tolist() if dial]
        common = [*common, *candidates]
    candidates = candidates or common
    if expected in candidates or given_dial in values.tolist():
        return expected or 0.0, dials
    if given_dial is None and len(candidates) == 1:
        return candidates[0], dials
    listed = ", ".join(f"{dial:g}" for dial in common) or "no constant dial"
    conflict = "" if given_dial is None else f", and not {given_dial:g}"
    raise InputError(
        f"The dial column holds {listed}{conflict}. Name the one to score with --dial."
    )
