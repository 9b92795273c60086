"""`Log`: the offline data set of transitions, in plant units, with its task."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window

_BLOCK_ELEMENTS = 2**17  # Array elements: 512 KiB of float32, which fits a processor's cache.


FaultCause = Literal["code", "word", "range"]


class FaultKey(NamedTuple):
    """One kind of faulty cell in one signal or action."""

    name: str
    cause: FaultCause  # A fault code, a word such as OFF, or a value outside the stated range.
    value: float | None  # The code.


class SignalStorage(NamedTuple):
    """How a table stored one column or tag that was resampled."""

    name: str  # Of the signal, the action or the name in `valid` that reads it.
    label: str  # Such as "tag 'LT1'".
    interval: float | None  # Seconds between samples. None if it was stored on change.
    sample_count: int
    bad_count: int  # Of the samples.
    row_count: int  # Over the span of the whole table.
    fresh_count: int  # The rows with a new sample.
    missing_count: int  # The rows with no valid sample.
    relative_step: float  # The median change between samples, in standard deviations.


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """One row for each transition, with episodes concatenated. `read_log` builds and checks one."""

    task: Task
    readings: np.ndarray  # [rows, signals]
    actions: np.ndarray  # [rows, actions]
    applied: np.ndarray  # [rows, actions] The action in force when the row was read.
    rewards: np.ndarray  # [rows]
    next_readings: np.ndarray  # [rows, signals] Repeats `readings` where `has_next` is false.
    has_next: np.ndarray  # [rows] False on a failure whose next readings were not recorded.
    failures: np.ndarray  # [rows] The transition is terminal.
    ends: np.ndarray  # [rows] The last row of each episode: a failure, or else a truncation.
    left_out: int = 0  # Rows of the source that make no transition.
    defect_counts: Counter[str] = field(default_factory=Counter)  # By finding kind.
    # [rows] int64 nanoseconds since 1970-01-01 UTC at which `readings` were taken. A time with no
    # zone counts as UTC. None if any source has no absolute time. It is not part of `digest()`.
    timestamps: np.ndarray | None = None
    faults: Counter[FaultKey] = field(default_factory=Counter)  # Rows left out as faulty.
    # For each column that `valid` compares with text: the texts that it matched, and a few others.
    labels: dict[str, frozenset[str]] = field(default_factory=dict)
    storage: tuple[SignalStorage, ...] = ()  # For each source that was resampled.
    clipped: Counter[str] = field(default_factory=Counter)  # By action: rows clipped to its limits.
    # [rows] The dial of the Leeway controller in charge, and 0 under the plant's own. None if no
    # source records a dial above 0.
    dials: np.ndarray | None = None
    source_indices: np.ndarray | None = None  # [rows] None unless there are several sources.

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"<Log of {len(self)} transitions in {self.episode_count} episodes>"

    @classmethod
    def concatenate(cls, logs: Sequence[Log]) -> Log:
        """Return the rows of `logs` in order, under the first log's task."""
        arrays = {
            name: np.concatenate([getattr(log, name) for log in logs]) for name in _ARRAY_FIELDS
        }
        defect_counts = sum((log.defect_counts for log in logs), Counter[str]())
        timestamps = [log.timestamps for log in logs if log.timestamps is not None]
        if len(timestamps) == len(logs):
            arrays["timestamps"] = np.concatenate(timestamps)
        if any(log.dials is not None for log in logs):
            dials = [np.zeros(len(log)) if log.dials is None else log.dials for log in logs]
            arrays["dials"] = np.concatenate(dials)
        arrays["source_indices"] = np.arange(len(logs)).repeat([*map(len, logs)])
        return cls(
            logs[0].task,
            **arrays,
            left_out=sum(log.left_out for log in logs),
            defect_counts=defect_counts,
            faults=sum((log.faults for log in logs), Counter[FaultKey]()),
            labels=merge_labels([log.labels for log in logs]),
            storage=tuple(x for log in logs for x in log.storage),
            clipped=sum((log.clipped for log in logs), Counter[str]()),
        )

    def filter_rows(self, is_kept: np.ndarray, overwrite: bool = False) -> Log:
        """Return the selected rows. An episode ends wherever the next row is dropped.

        Args:
            is_kept: A mask of shape [rows].
            overwrite: Reuse the memory of this log's `readings`, which become invalid.
        """
        if is_kept.all():
            return self
        arrays = {
            name: getattr(self, name)[is_kept] for name in _ARRAY_FIELDS if name != "readings"
        }
        arrays["readings"] = (
            _compact_in_place(self.readings, is_kept) if overwrite else self.readings[is_kept]
        )
        arrays["ends"] = (self.ends | ~np.roll(is_kept, -1))[is_kept]
        for name in ("timestamps", "dials", "source_indices"):
            if (values := getattr(self, name)) is not None:
                arrays[name] = values[is_kept]
        return replace(self, **arrays, left_out=self.left_out + int((~is_kept).sum()))

    def with_history(self, rows: int) -> Log:
        """Return the log for a controller whose window has `rows` rows.

        Where the source did not record the applied action, an episode's first row repeats its own
        action there. That would leak the action into the controller's input, so the row is dropped.
        """
        log = replace(self, task=self.task.with_history(rows))
        if self.task.uses_applied_actions or not log.task.uses_applied_actions:
            return log
        return log.filter_rows(
            (self.episode_steps > 0) | (self.applied != self.actions).any(axis=1)
        )

    @cached_property
    def previous_readings(self) -> np.ndarray:
        """[rows, signals] The readings one period earlier. An episode's first row repeats."""
        return self.readings[np.arange(len(self)) - (self.episode_steps > 0)]

    @property
    def episode_count(self) -> int:
        return int(self.ends.sum())

    @property
    def mean_reward(self) -> float:
        return float(self.rewards.mean(dtype=float))

    @cached_property
    def violations(self) -> np.ndarray:
        """[rows, constraints] Whether each transition violates each of the task's constraints."""
        windows = self.get_windows(np.arange(len(self)), history=2)
        return self.task.detect_violations(windows, self.actions, self.next_readings)

    @property
    def returns(self) -> np.ndarray:
        """[episodes] The undiscounted return of each episode."""
        return np.add.reduceat(self.rewards.astype(float), np.unique(self._episode_start_rows))

    @property
    def episode_steps(self) -> np.ndarray:
        """[rows] The index of each row within its episode."""
        return np.arange(len(self)) - self._episode_start_rows

    @property
    def remaining_transitions(self) -> np.ndarray:
        """[rows] The transitions with recorded next readings from each row to its episode's end."""
        rows = np.arange(len(self))
        end_rows = self.find_episode_ends(rows)
        return end_rows - rows + self.has_next[end_rows]

    def find_episode_ends(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of the last row in the episode of each of `rows`."""
        ends = np.flatnonzero(self.ends)
        return ends[np.searchsorted(ends, rows)]

    @cached_property
    def reading_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and the maximum of each signal, both of shape [signals]."""
        arrays = self.readings, self.next_readings
        extremes = np.array([(x.min(axis=0), x.max(axis=0)) for x in arrays])
        return extremes.min(axis=(0, 1)), extremes.max(axis=(0, 1))

    @property
    def move_variance_ratio(self) -> np.ndarray:
        """[actions] The variance of each action's moves, divided by that of the action."""
        move_variance, action_variance = (
            x.var(axis=0, dtype=float) for x in (self.actions - self.applied, self.actions)
        )
        return move_variance / np.where(action_variance > 0, action_variance, 1)

    def get_windows(self, rows: np.ndarray, history: int | None = None) -> Window:
        """Return the controller's input at `rows`, padded with each episode's first row.

        Args:
            rows: [batch] Row indices.
            history: The number of rows in a window. The default is `task.window_rows`.
        """
        offsets = np.arange(1 - (history or self.task.window_rows), 1)
        indices = np.maximum(rows[:, None] + offsets, self._episode_start_rows[rows, None])
        return Window(self.readings[indices], self.applied[indices])

    def digest(self) -> str:
        """Return the SHA-256 of the arrays, which does not depend on the source's file format."""
        digest = hashlib.sha256()
        for name in _ARRAY_FIELDS:
            digest.update(np.ascontiguousarray(getattr(self, name)).data)
        if self.dials is not None:
            digest.update((self.dials != 0).tobytes())
        return digest.hexdigest()

    @cached_property
    def _episode_start_rows(self) -> np.ndarray:
        is_start = np.roll(self.ends, 1)
        return np.maximum.accumulate(np.where(is_start, np.arange(len(self)), 0))


def merge_labels(parts: Sequence[Mapping[str, frozenset[str]]]) -> dict[str, frozenset[str]]:
    """Return the union of several sources' `Log.labels`."""
    names = {name for part in parts for name in part}
    return {name: frozenset(x for part in parts for x in part.get(name, ())) for name in names}


def iterate_blocks(array: np.ndarray) -> Iterator[slice]:
    """Yield row slices of `array`, [rows, columns], whose intermediate results fit the cache."""
    block_rows = max(1, _BLOCK_ELEMENTS // array.shape[1])
    return (
        slice(start, min(start + block_rows, len(array)))
        for start in range(0, len(array), block_rows)
    )


def _compact_in_place(array: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Move the kept rows to the start of `array`, and return a view of them."""
    row_count = 0
    for block in iterate_blocks(array):
        part = array[block][is_kept[block]]
        array[row_count : row_count + len(part)] = part
        row_count += len(part)
    return array[:row_count]


_ARRAY_FIELDS = [x.name for x in fields(Log) if x.type is np.ndarray]
