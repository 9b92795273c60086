"""Finds the plant failures in a trial's log."""

import numpy as np

from leeway.data.formula import Formula
from leeway.data.interval_logic import Decision, decide_formula
from leeway.tuning.sensor_faults import mask_sensor_faults
from leeway.tuning.source_rows import SourceRows


def find_failure_onsets(rows: SourceRows) -> np.ndarray:
    """Return a boolean mask [rows] of the rows at which a failure begins.

    The failure rule is evaluated on every row in which the known values decide it. A missing cell
    and a sensor fault are unknown. A failure lasts until a row in which the rule does not hold.
    """
    if rows.task.failure is None:
        return rows.is_terminal
    is_failed, is_healthy = _decide_rule(Formula(rows.task.failure), rows)
    decided = np.flatnonzero(is_failed | is_healthy)
    is_onset = is_failed.copy()
    is_onset[decided[1:]] &= ~(is_failed[decided[:-1]] & rows.follows_previous[decided[1:]])
    return is_onset | rows.is_terminal


def _decide_rule(rule: Formula, rows: SourceRows) -> Decision:
    """Evaluate `rule` at each row, as `Task.has_failed` and `Task.failures` both align it."""
    task, shift = rows.task, rows.shift_to_previous
    known = mask_sensor_faults(rows, rule)
    # At a row, the action in force is the previous row's. If that is unknown, it is the row's own.
    at_row = known | {
        name: np.where(np.isnan(shift(values)), values, shift(values))
        for name, values in known.items()
        if name in task.actions
    }
    # In the step into a row, all but the observations are the previous row's.
    in_step = {
        x: values if x in task.observations else shift(values) for x, values in known.items()
    }
    # The last action before a gap, or the end, starts a step whose observations are unknown.
    from_row = {x: values for x, values in known.items() if x not in task.observations}
    row_decision, step_decision, open_decision = (
        decide_formula(rule, values, {x: shift(y) for x, y in values.items()}, len(rows))
        for values in (at_row, in_step, from_row)
    )
    is_failed = row_decision.is_true | step_decision.is_true | open_decision.is_true
    return Decision(is_failed, row_decision.is_false & ~is_failed)
