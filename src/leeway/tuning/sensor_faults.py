"""Distinguishes a sensor fault from a reading that shows a plant failure.

Both lie outside the usual values, and a missed failure is the worse error. So a value is a fault
only if there is a cause to suspect it, and the signal also jumps to it. The reader's
faults are one cause. The others cover what it cannot judge, such as a code in a log's last row.
"""

import re

import numpy as np

from leeway.data.fault_codes import LARGE_CODES, SMALL_CODES
from leeway.data.formula import Formula
from leeway.data.interval_logic import decide_formula
from leeway.data.signals import MIN_FAULT_CODE
from leeway.data.task import Task
from leeway.readers.fault_evidence import SignalRows
from leeway.readers.faults import find_faults
from leeway.tuning.source_rows import SourceRows

# A small positive code such as 99 is also a plausible level just before a failure.
_FAULT_CODES = np.float32(
    [*SMALL_CODES, *LARGE_CODES[(LARGE_CODES < 0) | (LARGE_CODES >= MIN_FAULT_CODE)]]
)
_MAX_FLAG_VALUE = 9  # A signal of whole numbers up to this size is a state, and 0 or -1 is no code.
# Fraction of a stated range by which a reading may exceed it, if a failure lies only beyond it.
_RANGE_MARGIN = 0.1
# Multiples of a signal's scale, beyond which a distance from its median is suspect. The scale is
# at least the largest number in the failure rule, so a value near a threshold never is.
_MAX_SCALES = 4
_NOMINAL_QUANTILES = 0.05, 0.5, 0.95  # The lower bound, median and upper bound of normal values.
# A step is a jump if it exceeds this multiple of both the signal's large step and its last step.
_MAX_STEP_RATIO = 3
_LARGE_STEP_QUANTILE = 0.99


def mask_sensor_faults(rows: SourceRows, rule: Formula) -> dict[str, np.ndarray]:
    """Return each column [rows] that the failure `rule` reads, with NaN in place of a fault."""
    task, columns = rows.task, {}
    readings, actions = (
        np.column_stack([rows.columns[name] for name in names])
        for names in (task.signals, task.actions)
    )
    all_valid = np.ones(len(rows), bool)  # Invalid rows can show a failure, so check them too.
    table = SignalRows(task, readings, actions, rows.follows_previous[1:], all_valid)
    reader_faults = find_faults(table, {})
    for name in rule.names:
        values = rows.columns[name]
        is_fault = ~np.isfinite(values)
        if len(present := np.flatnonzero(~is_fault)):
            is_suspect = _find_suspects(task, rule, name, values[present])
            is_suspect &= ~_find_enclosed_zeros(rows, values)[present]
            is_suspect |= _find_rejected_by_valid(rows, name)[present]
            for fault in reader_faults:
                if fault.key.name == name and fault.key.cause == "code":
                    is_suspect |= np.isin(present, fault.rows)
            is_suspect &= ~np.isin(values[present], np.float32(task.real_values.get(name, ())))
            is_fault[present] = _keep_jumps(values[present].astype(float), is_suspect)
        columns[name] = np.where(is_fault, np.nan, values)
    return columns


def _find_suspects(task: Task, rule: Formula, name: str, values: np.ndarray) -> np.ndarray:
    """Return which of the finite `values` [cells] are codes, out of range or extreme outliers."""
    spec = (task.signals | task.actions)[name]
    bounds = np.array([spec.min, spec.max], float)  # NaN where the task states none.
    if name in task.signals and not task.has_instrument_range(name):
        bounds[:] = np.nan
    has_range = np.isfinite(bounds).all()
    width = np.ptp(bounds) if has_range else np.abs(bounds)
    fails_at_bound = decide_formula(rule, {name: bounds}, {}, len(bounds)).is_true
    low, high = bounds + np.where(fails_at_bound, 0, _RANGE_MARGIN) * width * [-1, 1]
    is_suspect = (values < np.float32(low)) | (values > np.float32(high))
    if name in task.actions:  # An action may jump to any value within its limits.
        return is_suspect
    is_code = np.isin(values.astype(np.float32), _FAULT_CODES)
    is_small = np.abs(values) <= _MAX_FLAG_VALUE
    if (is_code | (is_small & (values == np.round(values)))).all() or name in task.setpoints:
        is_code &= ~is_small
    nominal = values[~is_code & ~is_suspect]
    if not len(nominal):
        return is_suspect | is_code
    nominal_low, median, nominal_high = np.quantile(nominal.astype(float), _NOMINAL_QUANTILES)
    numbers = re.findall(r"(?<![\w.])\d*\.?\d+(?:[eE][-+]?\d+)?", rule.text)
    scale = max(nominal_high - nominal_low, abs(median), *map(float, numbers), 1e-30)
    is_outlier = np.abs(values - median) > _MAX_SCALES * scale
    if has_range or is_small.all():  # A stated range or a state needs no estimate of its scale.
        is_outlier[:] = False
    return is_suspect | is_outlier | (is_code & ((values < nominal_low) | (values > nominal_high)))


def _find_enclosed_zeros(rows: SourceRows, values: np.ndarray) -> np.ndarray:
    """Return the runs of 0 in `values` [rows] that have a known value before and after them.

    The reader judges these, by whether other signals respond as they do when a flow really stops.
    """
    is_zero, run_ids = values == 0, np.cumsum(values != 0)
    has_previous = np.isfinite(rows.shift_to_previous(values))
    has_next = np.roll(rows.follows_previous & np.isfinite(values), -1)
    return is_zero & ~np.isin(run_ids, run_ids[is_zero & ~(has_previous & has_next)])


def _find_rejected_by_valid(rows: SourceRows, name: str) -> np.ndarray:
    """Return the rows that the task's `valid` rule rejects for the value of `name` alone."""
    rule, values = rows.task.validity_formula, rows.columns[name]
    if rule is None or name not in rule.names:
        return np.zeros(len(rows), bool)
    previous = rows.shift_to_previous(values)
    return decide_formula(rule, {name: values}, {name: previous}, len(rows)).is_false


def _keep_jumps(values: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
    """Return `is_suspect` [cells], less the values that the signal reaches in plausible steps."""
    steps = np.abs(np.diff(values))[~is_suspect[1:] & ~is_suspect[:-1]]
    large_step = np.quantile(steps, _LARGE_STEP_QUANTILE) if len(steps) else 0.0
    is_fault = is_suspect.copy()
    for index in np.flatnonzero(is_suspect).tolist():
        if index > 0 and not is_fault[index - 1]:
            has_last_step = index > 1 and not is_fault[index - 2]
            last_step = abs(values[index - 1] - values[index - 2]) if has_last_step else 0.0
            max_step = _MAX_STEP_RATIO * max(large_step, last_step)
            is_fault[index] = abs(values[index] - values[index - 1]) > max_step
    return is_fault
