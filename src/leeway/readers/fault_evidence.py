"""Tests whether other signals confirm a jump to a suspect value, such as 0 (analytical redundancy).

A real event shows in other signals: a flow is 0 while its valve is shut, and a level falls when
its pump stops. A fault code shows in none. The thresholds are chosen empirically.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.data.task import Task

SAMPLE_ROWS = 20_000  # Rows from which a signal's normal behavior is estimated.
_LAGS = 0, 1, 2, 4, 8, 16, 32, 64, 128  # Rows after a jump at which a response is looked for.
_DEAD_TIME_ROWS = 8  # Lags up to this many rows beyond a run's end still count.
_MIN_Z_SCORE = 4.5  # Of a response. Chance gives it about once in 1,000 logs, over all lags.
_MIN_MEAN_SCORE = 0.3  # Standard deviations. Less may come from how the runs were selected.
_MAX_SCORE = 10.0  # Of one jump, so that a single coincidence cannot decide for many.
_TAIL_QUANTILE, _TAIL_Z_SCORE = 0.998, 2.9  # The same point of a normal distribution.
_TAIL_SPANS = 50  # A log of only this many lags has an uncertain tail, which is then doubled.
_MIN_REFERENCE_ROWS = 20
_OFF_FRACTION = 0.3  # An input is off within this fraction of the way from 0 to its median.
# An input confirms a value if it is off in this fraction of the runs' starts and rows, and in more
# than the margin plus the factor times its fraction of the other rows. Chosen empirically.
_MIN_OFF_RUN_FRACTION, _OFF_MARGIN, _OFF_BASELINE_FACTOR = 0.5, 0.25, 2
_MAX_SHARED_RUN_FRACTION = 0.5  # A sensor with the same value in most runs is not independent.
_MAX_TRACKING_ERROR = 0.15  # Of the distance from a setpoint to the suspect value.
_MIN_APPROACH = 0.3  # Of that distance, for a measurement that follows its setpoint.


@dataclass(frozen=True)
class SignalRows:
    """A source's rows in time order. Columns are numbered: the signals, then the actions."""

    task: Task
    readings: np.ndarray  # [rows, signals] NaN where a value is missing.
    actions: np.ndarray  # [rows, actions]
    is_linked: np.ndarray  # [rows - 1] The next row is one period later.
    is_valid: np.ndarray  # [rows] By the task's `valid`.

    def __len__(self) -> int:
        return len(self.readings)

    @cached_property
    def segments(self) -> np.ndarray:
        """[rows] The index of each row's run of linked, valid rows."""
        is_continued = self.is_linked & self.is_valid[:-1] & self.is_valid[1:]
        return np.append(0, np.cumsum(~is_continued))

    def get_column(self, column: int) -> np.ndarray:
        signal_count = self.readings.shape[1]
        if column < signal_count:
            return self.readings[:, column]
        return self.actions[:, column - signal_count]

    def sample_rows(self, is_eligible: np.ndarray) -> np.ndarray:
        """Return up to SAMPLE_ROWS evenly spread indices of valid rows that are eligible."""
        rows = np.flatnonzero(is_eligible & self.is_valid)
        return rows[:: (len(rows) // SAMPLE_ROWS + 1) | 1]

    def compute_changes(self, column: int, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return the change from each row `first` to row `last`, or NaN across a segment's end."""
        is_inside = (first >= 0) & (last < len(self))
        first, last = np.where(is_inside, first, 0), np.where(is_inside, last, 0)
        values = self.get_column(column)
        is_inside &= self.segments[first] == self.segments[last]
        with np.errstate(invalid="ignore"):
            return np.where(is_inside, values[last].astype(float) - values[first], np.nan)


class Runs(NamedTuple):
    """Runs of consecutive rows on which one column holds one suspect value."""

    starts: np.ndarray
    stops: np.ndarray  # Exclusive.

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def select(self, is_selected: np.ndarray) -> Runs:
        return Runs(self.starts[is_selected], self.stops[is_selected])

    def list_rows(self) -> np.ndarray:
        offsets = self.starts - (np.cumsum(self.lengths) - self.lengths)
        return np.repeat(offsets, self.lengths) + np.arange(self.lengths.sum())


def is_confirmed(table: SignalRows, column: int, value: float, runs: Runs) -> bool:
    """Return whether other signals show that `column` really had `value` during `runs`."""
    task = table.task
    observations = range(len(task.observations))
    actions = range(len(task.signals), len(task.signals) + len(task.actions))
    is_suspect = table.get_column(column) == value

    def has_response(columns: Iterable[int], max_lag: int = _LAGS[-1]) -> bool:
        return any(_has_response(table, x, runs, is_suspect, max_lag) for x in columns)

    if column in actions:
        return has_response(observations)
    if column not in observations:
        is_tracked = column >= task.measurement_count and _is_setpoint_tracked(
            table, column, value, runs
        )
        return is_tracked or has_response([*observations, *actions])
    if any(
        _is_input_off(table, x, runs, is_suspect) for x in range(len(observations), actions.stop)
    ):
        return True
    # Sensors on one card fail together, so those that show the same value confirm nothing.
    independent_columns = [
        other
        for other in range(task.measurement_count)
        if (table.get_column(other)[runs.starts] == value).mean() < _MAX_SHARED_RUN_FRACTION
    ]
    # A controller that reacts to a false reading moves the other signals too, but a row later.
    return has_response(independent_columns, 0) or (
        has_response(independent_columns) and not has_response(actions)
    )


def find_tracking_observation(
    table: SignalRows, setpoint: int, value: float
) -> tuple[int, float] | None:
    """Return the observation that tracks a setpoint, and its median error away from `value`."""
    rows = table.sample_rows(table.get_column(setpoint) != value)
    setpoints = table.get_column(setpoint)[rows].astype(float)
    errors = [
        _compute_median(np.abs(table.get_column(i)[rows] - setpoints))
        for i in range(len(table.task.observations))
    ]
    best = int(np.argmin(np.nan_to_num(errors, nan=np.inf)))
    is_tracking = errors[best] < _MAX_TRACKING_ERROR * _compute_median(np.abs(setpoints - value))
    return (best, errors[best]) if is_tracking else None


def _is_setpoint_tracked(table: SignalRows, setpoint: int, value: float, runs: Runs) -> bool:
    if not (tracking := find_tracking_observation(table, setpoint, value)):
        return False
    typical_setpoint = _compute_median(
        table.get_column(setpoint)[table.get_column(setpoint) != value]
    )
    final = table.get_column(tracking[0])[runs.stops - 1]
    return _compute_median(np.abs(final - value)) < (1 - _MIN_APPROACH) * abs(
        typical_setpoint - value
    )


def _is_input_off(table: SignalRows, column: int, runs: Runs, is_suspect: np.ndarray) -> bool:
    """Return whether an input is off or shut from the start of the runs, and seldom otherwise."""
    task, values = table.task, table.get_column(column)
    normal_values = values[table.sample_rows(~is_suspect)]
    median, previous_rows = _compute_median(normal_values), np.maximum(runs.starts - 1, 0)
    # A controller may react to a false 0 with its maximum in the same row, but not a row earlier.
    off_states = [(0.0, (previous_rows, runs.starts))]
    if column >= len(task.signals):
        spec = [*task.actions.values()][column - len(task.signals)]
        off_value = float(np.clip(0, spec.min, spec.max))
        off_states = [(off_value, (previous_rows, runs.starts)), (spec.max, (previous_rows,))]
    for off_value, start_rows in off_states:
        is_off = np.abs(values - off_value) <= _OFF_FRACTION * abs(median - off_value)
        start_off_fraction = np.any([is_off[rows] for rows in start_rows], axis=0).mean()
        run_rows = runs.list_rows()
        run_off_fraction = (is_off[run_rows] | is_off[np.maximum(run_rows - 1, 0)]).mean()
        baseline_off_fraction = is_off[~is_suspect].mean() if len(normal_values) else 1
        threshold = _OFF_MARGIN + _OFF_BASELINE_FACTOR * baseline_off_fraction
        if min(start_off_fraction, run_off_fraction) >= max(_MIN_OFF_RUN_FRACTION, threshold):
            return True
    return False


def _has_response(
    table: SignalRows, column: int, runs: Runs, is_suspect: np.ndarray, max_lag: int
) -> bool:
    """Return whether `column` changes at the runs' edges, in one direction, more than normal."""
    suspect_counts = np.cumsum(is_suspect)
    sample = table.sample_rows(~is_suspect)
    run_length = float(np.median(runs.lengths))
    for lag in (x for x in _LAGS if x <= min(max_lag, run_length + _DEAD_TIME_ROWS)):
        ends = np.minimum(sample + lag + 1, len(table) - 1)
        rows = sample[suspect_counts[ends] == suspect_counts[sample]]
        reference = np.sort(_keep_finite(table.compute_changes(column, rows, rows + lag + 1)))
        if len(reference) < _MIN_REFERENCE_ROWS:
            continue
        entries, exits = (
            _keep_finite(table.compute_changes(column, edges - 1, edges + lag)) for edges in runs
        )
        # After a run that is longer than the lag, the response reverses.
        samples = [entries, exits, np.append(entries, -exits)] if lag < run_length else [entries]
        tail_margin = 1 + _TAIL_SPANS * lag / len(table)
        if any(_is_significant(changes, reference, tail_margin) for changes in samples):
            return True
    return False


def _is_significant(changes: np.ndarray, reference: np.ndarray, tail_margin: float) -> bool:
    """Test `changes` against the sorted `reference`: by size for a few, and by rank for many."""
    from scipy.special import ndtri  # Slow to import, and most logs never come here.

    if not len(changes):
        return False
    ranks = sum(np.searchsorted(reference, changes, side) for side in ("left", "right")) / 2
    rank_scores = ndtri((ranks + 0.5) / (len(reference) + 1))
    low, median, high = np.quantile(reference, [1 - _TAIL_QUANTILE, 0.5, _TAIL_QUANTILE])
    tails = tail_margin * np.where(changes > median, high - median, median - low)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        size_scores = np.nan_to_num(_TAIL_Z_SCORE * (changes - median) / tails)
    for scores in (rank_scores, size_scores.clip(-_MAX_SCORE, _MAX_SCORE)):
        mean = abs(scores.mean())
        # Scores that scatter, as at unrelated setpoint steps, need a larger mean.
        std = max(1.0, scores.std() if len(scores) > 2 else 0.0)
        if mean >= _MIN_MEAN_SCORE and mean * np.sqrt(len(scores)) >= _MIN_Z_SCORE * std:
            return True
    return False


def _keep_finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _compute_median(values: np.ndarray) -> float:
    finite = _keep_finite(values)
    return float(np.median(finite.astype(float))) if len(finite) else np.nan
