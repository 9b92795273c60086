"""The schedule of a paired trial: blocks at dial 0 and at the candidate, in randomized pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leeway.data.task import Task
from leeway.tuning.strategy import Trial

# Chosen empirically, on the plants of benchmarks/trials.py.
_MIN_WASHOUT_ROWS = 10
_WASHOUTS_PER_BLOCK = 3  # Longer blocks lose fewer rows, and cancel less of a drift.
# A new dial gets the shortest exposure, and each repeat doubles it. The sizes do not depend on the
# scores, which `saving.py` assumes.
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 8, 512
_MAX_DURATION = 14 * 86_400  # Seconds, unless `_MIN_PAIR_COUNT` pairs take longer.
_BASELINE_BLOCK_COUNT = 4  # Of a trial at dial 0.


@dataclass(frozen=True)
class BlockTiming:
    """The time scale of a plant's trials.

    Attributes:
        washout_rows: The periods after a change of the dial that are not scored.
        period: Seconds, or None if the task has no period.
    """

    washout_rows: int
    period: float | None

    @classmethod
    def from_task(cls, task: Task, settling_periods: int | None) -> BlockTiming:
        """Use the assessment's `settling_periods`, or else the task's horizon or history."""
        horizon_rows = round(task.horizon / task.period) if task.horizon and task.period else 0
        rows = settling_periods or max(horizon_rows, task.history or 0)
        return cls(max(rows, _MIN_WASHOUT_ROWS), task.period)

    @property
    def block_rows(self) -> int:
        return _WASHOUTS_PER_BLOCK * self.washout_rows


@dataclass(frozen=True)
class Schedule:
    """The dial to run in each period of one trial.

    Attributes:
        dials: The dial of each block, in order.
        block_rows: The periods in a block.
        washout_rows: The periods after a change of the dial that are not scored.
        rows: The periods in the trial.
        duration: The trial's length in seconds, or None if the task has no period.
    """

    dials: list[float]
    block_rows: int
    washout_rows: int
    rows: int
    duration: float | None

    def get_dial(self, row: int) -> float:
        """Return the dial of the period with index `row`, or 0 after the end of the trial."""
        return self.dials[row // self.block_rows] if row < self.rows else 0.0


def build_schedule(
    dial: float, trials: Sequence[Trial], timing: BlockTiming, seed: int
) -> Schedule:
    """Return the schedule of the next trial. Equal arguments give an equal schedule.

    Args:
        dial: The candidate.
        trials: The search's earlier trials.
        timing: The length of a block.
        seed: The search's seed.
    """
    dials = [0.0] * _BASELINE_BLOCK_COUNT
    if dial:
        repeat_count = sum(trial.dial == dial and trial.is_paired for trial in trials)
        pair_count = min(_MIN_PAIR_COUNT * 2**repeat_count, _MAX_PAIR_COUNT)
        if timing.period:
            max_count = int(_MAX_DURATION / (2 * timing.block_rows * timing.period))
            pair_count = max(min(pair_count, max_count), _MIN_PAIR_COUNT)
        rng = np.random.default_rng([seed, len(trials)])
        dials = rng.permuted(np.tile([0.0, dial], (pair_count, 1)), axis=1).ravel().tolist()
    row_count = len(dials) * timing.block_rows
    duration = timing.period and row_count * timing.period
    return Schedule(dials, timing.block_rows, timing.washout_rows, row_count, duration)
