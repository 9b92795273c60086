"""A version of a test with few steps, for an operator to follow by hand."""

import numpy as np

from leeway.experiment.design import Designer, InfeasibleTestError

# The lengths of alternating high and low steps. Both levels get the same time.
_STEP_MULTIPLES = np.array([1, 2, 3, 1, 2, 3])
_MAX_CYCLE_COUNT = 4
# Seconds. The shortest is about what an operator can keep to.
_ROUND_DURATIONS = np.r_[30, 60 * np.array([1, 2, 3, 5, 10, 15, 20, 30]), 3600 * 2 ** np.arange(8)]
_MAX_SIMULATED_ROW_COUNT = 10_000
_DURATION_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)


def format_duration(row_count: float, period: float | None) -> str:
    """Return a number of periods in the largest unit of time of which it is at least 2."""
    if period is None:
        return f"{row_count:.0f} periods"
    seconds = row_count * period
    unit, size = next((x for x in _DURATION_UNITS if seconds >= 2 * x[1]), ("s", 1))
    return f"{seconds / size:.3g} {unit}"


def describe_manual_test(designer: Designer, index: int, row_count: int, hold: float) -> str | None:
    """Return the instructions for one channel alone.

    It is None if the limits leave no room for them, or the plant is too fast for an operator.

    Args:
        designer: It sizes these slower steps again, to the same limits.
        index: Of the channel.
        row_count: The length of the full test, which these steps take at least.
        hold: The full test's mean periods at one level.
    """
    task, channel = designer.ensemble.analysis.log.task, designer.ensemble.channels[index]
    cycle_length = _STEP_MULTIPLES.sum()
    unit = max(row_count / (cycle_length * _MAX_CYCLE_COUNT), hold / _STEP_MULTIPLES.mean())
    durations = _ROUND_DURATIONS / task.period if task.period else 10 * np.arange(1, 100)
    unit = float(durations[min(np.searchsorted(durations, unit), len(durations) - 1)])
    if unit * _STEP_MULTIPLES[:2].sum() > _MAX_SIMULATED_ROW_COUNT:
        return None
    cycle_count = int(np.ceil(row_count / (cycle_length * unit)))
    ends = unit * np.tile(_STEP_MULTIPLES, cycle_count).cumsum()
    rows = np.arange(min(int(ends[-1]), _MAX_SIMULATED_ROW_COUNT))
    try:
        design = designer.size_sequences({index: 1 - 2.0 * (np.searchsorted(ends, rows) % 2)})
    except InfeasibleTestError:
        return None
    signal, spec = design.signals[0], (task.setpoints | task.actions)[channel.name]
    high, low = (f"{x:+g} {spec.unit or ''}".strip() for x in (signal.high, signal.low))
    *steps, last = (format_duration(x * unit, task.period) for x in _STEP_MULTIPLES)
    repetition = f" Do that {cycle_count} times." if cycle_count > 1 else ""
    return (
        f"Offset {channel.name} from its usual value by {high} and {low} in turn, for "
        f"{', '.join(steps)} and {last}.{repetition} Then remove the offset."
    )
