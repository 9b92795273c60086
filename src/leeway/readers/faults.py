"""Sensor fault detection in a log: fault codes (sentinel values), and out-of-range measurements.

The thresholds are chosen empirically.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.data.fault_codes import LARGE_CODES, SMALL_CODES
from leeway.data.labeling import mark_out_of_range
from leeway.data.log import FaultCause, FaultKey
from leeway.data.signals import MIN_FAULT_CODE
from leeway.data.window import Window
from leeway.readers.fault_evidence import (
    SAMPLE_ROWS,
    Runs,
    SignalRows,
    find_tracking_observation,
    is_confirmed,
)

_MIN_DEAD_SENSOR_CODE = 99  # In magnitude. A negative code of this size is no constant of a plant.
_MIN_OVERFLOW = 1e30  # Such as 9.9e37 from SCPI instruments, or float32's maximum.

# The thresholds below are chosen empirically.
_LARGE_CHANGE_QUANTILE = 0.9  # Of a signal's nonzero changes from row to row: a large change.
_JUMP_FACTOR = 8  # Times a large change: an implausible jump.
_MAX_CHANGE_FACTOR = 1.5  # Times the largest change: the same.
_TRACKING_FACTOR = 4  # Times a setpoint's median tracking error: a step that must show.
_MIN_GAP = 0.1  # Of a signal's range: the empty interval that isolates a value.
_MAX_NEIGHBOR_GAP = 0.001  # The same: a value this near to others is one of them.
_UNKNOWN_CODE_GAP = 10  # The same: it isolates a value that is no known code.
_MIN_ANALOG_LEVELS = 20  # Distinct values. A signal with fewer may be a stage or a flag.
_MAX_STAGE = 9  # An integer action up to this value may be a stage, for which OFF is 0.
_MAX_NEGATIVE_NOISE = 0.1  # Plant units below 0 that a nonnegative signal may read. A tenth of -1.
_MIN_RUNS, _MIN_ROWS = 5, 30  # Either is enough to test a jump of ordinary size.
_MIN_OPEN_RUN_ROWS = 10  # With one edge. A shorter run may be an episode's initial state.
_MAX_SHORT_RUN_ROWS = 5  # Dropouts and longer runs are tested separately, as a log may have both.
# A jump follows an upset if, in the rows before it, the signal moves by this many large changes
# and by this fraction of the jump. The jumps are real if this fraction of them does.
_UPSET_ROWS, _UPSET_FACTOR, _MIN_UPSET_SIZE, _MIN_UPSET_FRACTION = 3, 2, 0.1, 0.4
_MAX_OVERSHOOT = 0.1  # Of a stated limit or range, for a failure reached in one step.


class Fault(NamedTuple):
    key: FaultKey
    column: int  # Among the signals, then the actions.
    rows: np.ndarray  # Indices.


def find_faults(table: SignalRows, word_cells: Mapping[str, np.ndarray]) -> list[Fault]:
    """Return the faulty cells of a source.

    Args:
        table: The source's rows.
        word_cells: By name, [rows] true where a 1 or 0 was a word such as ON or OFF.
    """
    return [
        Fault(FaultKey(name, cause, value), column, rows)
        for column, name in enumerate(table.task.signals | table.task.actions)
        for cause, value, rows in _ColumnFaultDetector(table, column, name).find_faults(
            word_cells.get(name)
        )
        if len(rows)
    ]


def count_faults(faults: list[Fault], is_valid: np.ndarray) -> Counter[FaultKey]:
    """Count each fault's rows, other than those that `valid` already leaves out."""
    return +Counter({fault.key: int(is_valid[fault.rows].sum()) for fault in faults})


class _SignalStatistics(NamedTuple):
    """A signal's statistics on the rows that hold no suspect value."""

    min: float
    max: float
    median: float
    is_analog: bool
    is_integer: bool
    large_change: float  # Infinite, like the next, if it never changes.
    max_change: float

    def compute_gap(self, value: float) -> float:
        """Return the distance from `value` to the range, which is negative inside it."""
        return max(self.min - value, value - self.max)


class _ColumnFaultDetector:
    def __init__(self, table: SignalRows, column: int, name: str) -> None:
        task = table.task
        self._table, self._column, self._name = table, column, name
        self._spec = (task.signals | task.actions)[name]
        self._is_measured, self._is_action = column < task.measurement_count, name in task.actions
        self._values = table.get_column(column).copy()  # Each fault found becomes NaN.
        self._real_values = np.float32(task.real_values.get(name, ()))

    def find_faults(
        self, is_word: np.ndarray | None
    ) -> Iterator[tuple[FaultCause, float | None, np.ndarray]]:
        """Yield the cause, the value and the rows of each kind of fault in the column."""
        if is_word is not None:
            yield "word", None, self._mask_rows(self._find_words(is_word))
        for value in self._suspect_values:
            yield "code", value, self._mask_rows(self._find_code(value))
        if self._is_measured and self._table.task.has_instrument_range(self._name):
            yield "range", None, self._mask_rows(self._find_out_of_range())

    def _mask_rows(self, rows: np.ndarray) -> np.ndarray:
        self._values[rows] = np.nan
        return rows

    @cached_property
    def _suspect_values(self) -> list[float]:
        """The known codes in the column and its repeated extremes, largest magnitude first."""
        values = self._values
        low, high = self._extremes
        codes = (x for x in (*LARGE_CODES, *SMALL_CODES) if low <= x <= high)
        suspects = {float(x) for x in codes if (values == x).any()}
        for extreme in {low, high} - suspects:
            is_eligible = self._is_measured or abs(extreme) >= MIN_FAULT_CODE
            if abs(extreme) >= _MIN_OVERFLOW or (
                is_eligible and self._is_isolated(extreme, suspects)
            ):
                suspects.add(extreme)
        suspects = {float(x) for x in suspects if np.isfinite(x) and x not in self._real_values}
        return sorted(suspects, key=lambda x: (-abs(x), x))

    def _is_isolated(self, value: float, codes: set[float]) -> bool:
        """Return whether `value` recurs, and is further from a sample's values than they span."""
        sample = self._values[:: len(self._values) // SAMPLE_ROWS + 1].astype(float)
        sample = sample[np.isfinite(sample) & ~np.isin(sample, [value, *codes])]
        if not len(sample) or np.abs(sample - value).min() <= np.ptp(sample):
            return False
        return bool(np.count_nonzero(self._values == value) >= _MIN_RUNS)

    def _mark_fault_free_rows(self, value: float | None) -> np.ndarray:
        """Mark the valid rows that hold neither `value` nor a known code."""
        is_fault_free = np.isfinite(self._values)
        for suspect in self._suspect_values:
            if suspect == value or _is_known_code(suspect):
                is_fault_free &= self._values != suspect
        return is_fault_free & self._table.is_valid

    def _compute_statistics(self, value: float | None) -> _SignalStatistics | None:
        """Return the column's statistics on its fault-free rows, or None if it has none."""
        is_fault_free = self._mark_fault_free_rows(value)
        if not len(fault_free_values := self._values[is_fault_free]):
            return None
        sample = fault_free_values[:: len(fault_free_values) // SAMPLE_ROWS + 1].astype(float)
        with np.errstate(over="ignore", invalid="ignore"):
            changes = np.abs(np.diff(self._values))
        changes = changes[
            self._table.is_linked & is_fault_free[:-1] & is_fault_free[1:] & (changes > 0)
        ]
        change_sample = changes[:: len(changes) // SAMPLE_ROWS + 1]
        return _SignalStatistics(
            float(fault_free_values.min()),
            float(fault_free_values.max()),
            float(np.median(sample)),
            is_analog=len(np.unique(sample)) >= _MIN_ANALOG_LEVELS,
            is_integer=not (sample % 1).any(),
            large_change=float(np.quantile(change_sample, _LARGE_CHANGE_QUANTILE, method="lower"))
            if len(changes)
            else np.inf,
            max_change=float(changes.max()) if len(changes) else np.inf,
        )

    def _find_words(self, is_word: np.ndarray) -> np.ndarray:
        """Return the faulty word cells of an analog column: every ON, and unconfirmed OFFs."""
        numbers = self._values[~is_word & np.isfinite(self._values)]
        if np.isin(numbers, (0, 1)).all():
            return np.zeros(0, int)
        is_off = is_word & (self._values == 0)
        is_stage = self._is_action and not (numbers % 1).any() and numbers.max() <= _MAX_STAGE
        if is_stage:
            return np.zeros(0, int)
        if 0 in self._real_values:
            return np.flatnonzero(is_word & ~is_off)
        runs = self._find_runs(is_off & self._table.is_valid)
        unconfirmed = self._list_unconfirmed_rows(0.0, runs)[0]
        return np.union1d(np.flatnonzero(is_word & ~is_off), unconfirmed)

    def _find_code(self, value: float) -> np.ndarray:
        is_value = self._values == value
        if not is_value.any() or self._is_normal_value(value):
            return np.zeros(0, int)
        statistics = self._compute_statistics(value)
        if abs(value) >= _MIN_OVERFLOW or (statistics and self._is_certain_code(value, statistics)):
            return np.flatnonzero(is_value)
        if (
            statistics is None
        ):  # The column holds nothing else, as in a file of a dead sensor's day.
            is_allowed = None not in (self._spec.min, self._spec.max) and not mark_out_of_range(
                np.array(value), self._spec
            )
            is_dead = (
                value <= -_MIN_DEAD_SENSOR_CODE or value > MIN_FAULT_CODE + 1
            ) and not is_allowed
            return np.flatnonzero(is_value & is_dead)
        runs = self._find_runs(is_value & self._table.is_valid)
        suspects = runs.select(self._mark_suspect_runs(value, runs, statistics))
        if not len(suspects.starts):
            return np.zeros(0, int)
        if self._are_preceded_by_upsets(value, suspects, statistics):
            return np.zeros(0, int)
        if not _is_known_code(value) and self._mark_failures(suspects.starts).any():
            return np.zeros(0, int)  # It may be a real excursion that saturates the sensor.
        rows, is_any_confirmed = self._list_unconfirmed_rows(value, suspects)
        has_edge = np.isfinite(self._measure_jumps(runs)).any(axis=0)
        is_typical = (
            2 * len(rows) >= runs.lengths[has_edge].sum() > 0 or len(rows) == is_value.sum()
        )
        is_typical &= not is_any_confirmed
        if is_typical and statistics.compute_gap(value) > 0:
            return runs.list_rows()
        # The value is also a real one, so a few jumps to it prove nothing.
        is_conclusive = is_typical and self._name in self._table.task.observations
        return (
            rows if is_conclusive or np.isin(suspects.starts, rows).sum() >= _MIN_RUNS else rows[:0]
        )

    def _is_normal_value(self, value: float) -> bool:
        """Return whether a sample shows that no jump to `value` can be implausible.

        This skips the full check on a long log, for example of a torque that often saturates.
        """
        values, table = self._values, self._table
        is_setpoint = self._name in table.task.setpoints
        if (
            value not in SMALL_CODES
            or is_setpoint
            or mark_out_of_range(np.array(value), self._spec)
        ):
            return False
        rows = np.arange(0, len(values) - 1, len(values) // SAMPLE_ROWS + 1)
        pairs = values[rows[table.is_linked[rows], None] + [0, 1]].astype(float)
        pairs = pairs[(np.isfinite(pairs) & ~np.isin(pairs, self._suspect_values)).all(axis=1)]
        if not len(pairs) or np.abs(pairs - value).min() > _MAX_NEIGHBOR_GAP * np.ptp(pairs):
            return False
        changes = np.abs(np.diff(pairs))
        threshold = min(
            _JUMP_FACTOR * np.quantile(changes, _LARGE_CHANGE_QUANTILE),
            _MAX_CHANGE_FACTOR * changes.max(),
        )
        is_sign_change = value == -1 and pairs.min() > -_MAX_NEGATIVE_NOISE
        return not is_sign_change and bool(
            np.abs(np.array(self._extremes) - value).max() <= threshold
        )

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        return float(np.fmin.reduce(self._values)), float(np.fmax.reduce(self._values))

    def _is_certain_code(self, value: float, statistics: _SignalStatistics) -> bool:
        """Return whether `value` is a code on its own evidence, whatever other signals do."""
        gap, span = statistics.compute_gap(value), statistics.max - statistics.min
        spec = self._spec
        is_outside, is_stated = (
            mark_out_of_range(np.array(value), spec),
            None not in (spec.min, spec.max),
        )
        if value == 0 or gap <= 0 or (is_stated and not is_outside and value != -1):
            return False
        if not _is_known_code(value):
            return (
                abs(value) >= MIN_FAULT_CODE
                and statistics.is_analog
                and gap > _UNKNOWN_CODE_GAP * span
            )
        if self._is_action:
            return bool(
                is_outside and not mark_out_of_range(np.array(statistics[:2]), spec).any()
            ) or (bool(is_outside) and gap > span)
        if value == -1:  # The only negative value of an analog signal.
            return (
                statistics.is_analog
                and not statistics.is_integer
                and statistics.min > -_MAX_NEGATIVE_NOISE
            )
        if not span and 0 < value < MIN_FAULT_CODE:  # It may be the other level of a step.
            return False
        return gap > span or (statistics.is_analog and gap > _JUMP_FACTOR * statistics.max_change)

    def _find_runs(self, is_member: np.ndarray) -> Runs:
        rows = np.flatnonzero(is_member)
        is_break = (np.diff(rows) > 1) | ~self._table.is_linked[rows[:-1]]
        return Runs(
            rows[np.append(True, is_break)[: len(rows)]],
            rows[np.append(is_break, True)[: len(rows)]] + 1,
        )

    def _measure_jumps(self, runs: Runs) -> np.ndarray:
        """Return [2, runs]: the jumps into and out of each run, NaN where it has no neighbor."""
        changes = [self._table.compute_changes(self._column, edges - 1, edges) for edges in runs]
        return np.abs(changes)

    def _mark_suspect_runs(
        self, value: float, runs: Runs, statistics: _SignalStatistics
    ) -> np.ndarray:
        """Mark the runs that the signal both enters and leaves by an implausible jump."""
        jumps = self._measure_jumps(runs)
        is_observation = self._name in self._table.task.observations
        if is_observation and statistics.is_analog:  # A run that fills an episode has no edge.
            jumps[0, np.isnan(jumps).all(axis=0)] = statistics.compute_gap(value)
        is_assessable = np.isfinite(jumps).all(axis=0) | (runs.lengths >= _MIN_OPEN_RUN_ROWS)
        smaller_jumps = np.where(is_assessable, np.fmin(*jumps), np.nan)
        gap, span = statistics.compute_gap(value), statistics.max - statistics.min
        if not _is_known_code(value) and not (
            self._is_measured and statistics.is_analog and gap > span
        ):
            return np.zeros(len(smaller_jumps), bool)
        is_suspect = smaller_jumps > _JUMP_FACTOR * statistics.large_change
        # Smaller jumps are suspect only where there are enough of them to test.
        threshold = np.inf
        if statistics.is_analog:
            threshold = _MAX_CHANGE_FACTOR * statistics.max_change
            if gap > _MIN_GAP * span:
                threshold = min(
                    threshold, max(abs(statistics.median - value) / 2, statistics.large_change)
                )
        is_flag = (value, statistics.min, statistics.max) == (0, 1, 1)
        is_setpoint = self._name in self._table.task.setpoints and not is_flag
        if is_setpoint and (
            tracking := find_tracking_observation(self._table, self._column, value)
        ):
            threshold = min(threshold, _TRACKING_FACTOR * tracking[1])
        is_unusual = is_suspect | (smaller_jumps > threshold)
        is_testable = is_unusual.sum() >= _MIN_RUNS or runs.lengths[is_unusual].sum() >= _MIN_ROWS
        # An input that is briefly off may move a slow plant too little to be confirmed.
        return is_unusual if is_testable else is_suspect & (is_observation or value != 0)

    def _are_preceded_by_upsets(
        self, value: float, runs: Runs, statistics: _SignalStatistics
    ) -> bool:
        """Return whether a measurement already swings before its jumps, as a choking flow does.

        A fault code interrupts normal behavior.
        """
        if not self._is_measured:
            return False
        rows = runs.starts[:, None] - np.arange(1, _UPSET_ROWS + 1)
        changes = np.abs(self._table.compute_changes(self._column, rows - 1, rows))
        is_fault_free = self._mark_fault_free_rows(value)
        is_counted = is_fault_free[np.maximum(rows, 0)] & is_fault_free[np.maximum(rows - 1, 0)]
        max_changes = np.where(is_counted & np.isfinite(changes), changes, 0).max(axis=1)
        is_upset = max_changes > _UPSET_FACTOR * statistics.large_change
        is_upset &= max_changes > _MIN_UPSET_SIZE * self._measure_jumps(runs)[0]
        return bool(is_upset.mean() >= _MIN_UPSET_FRACTION)

    def _list_unconfirmed_rows(self, value: float, runs: Runs) -> tuple[np.ndarray, bool]:
        """Return the rows of the runs that no other signal confirms, and whether any other is."""
        is_dropout = self._mark_dropouts(runs.starts) & (value == 0)
        is_short = runs.lengths <= _MAX_SHORT_RUN_ROWS
        is_real = np.zeros(len(is_short), bool)
        for is_member in (is_short & ~is_dropout, ~is_short & ~is_dropout):
            if is_member.any() and is_confirmed(
                self._table, self._column, value, runs.select(is_member)
            ):
                is_real |= is_member
        return runs.select(~is_real).list_rows(), bool(is_real.any())

    def _mark_dropouts(self, rows: np.ndarray) -> np.ndarray:
        """Mark the rows that are 0 throughout, as when a logger loses its connection.

        One loop that is shut down looks the same, so the task must have several measurements.
        """
        table, task = self._table, self._table.task
        is_zero = ~table.readings[rows].any(axis=1) & ~table.actions[rows].any(axis=1)
        return is_zero & (task.measurement_count > 1 and bool(task.setpoints))

    def _find_out_of_range(self) -> np.ndarray:
        """Return the out-of-range rows, except those that plausibly lead to a failure."""
        spec, values = self._spec, self._values
        is_outside = mark_out_of_range(values, spec) & ~np.isin(values, self._real_values)
        is_checked = self._table.is_valid & np.isfinite(values)
        if 2 * np.count_nonzero(is_outside & is_checked) > np.count_nonzero(is_checked):
            return np.zeros(0, int)  # The log does not fit the task, which is reported as such.
        runs = self._find_runs(is_outside)
        if not len(runs.starts) or self._name not in self._table.task.failure_names:
            return runs.list_rows()
        limits = np.array([x for x in (spec.min, spec.max) if x is not None])
        overshoots = np.abs(values[runs.starts, None] - limits).min(axis=1)
        is_plausible = overshoots <= _MAX_OVERSHOOT * (np.ptp(limits) or abs(limits[0]))
        if statistics := self._compute_statistics(None):
            is_plausible |= self._measure_jumps(runs)[0] <= _JUMP_FACTOR * statistics.large_change
        return runs.select(~(is_plausible & self._mark_failures(runs.starts))).list_rows()

    def _mark_failures(self, rows: np.ndarray) -> np.ndarray:
        """Mark the rows on which a failure rule that reads this column holds."""
        table = self._table
        if self._name not in table.task.failure_names:
            return np.zeros(len(rows), bool)
        pairs = np.maximum(rows[:, None] + [-1, 0], 0)
        applied = table.actions[np.maximum(pairs - 1, 0)]
        return table.task.has_failed(Window(table.readings[pairs], applied))


def _is_known_code(value: float) -> bool:
    return value in SMALL_CODES or np.float32(value) in LARGE_CODES
