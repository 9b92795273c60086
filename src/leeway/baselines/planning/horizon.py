"""The time grid of a plan: each action's blocks, and the points at which limits are checked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.data.task import Task

# All chosen empirically. The growth of a block's length, within the lookahead and beyond it.
_FINE_RATIO, _COARSE_RATIO = 1.35, 1.7


@dataclass(frozen=True, eq=False)
class Horizon:
    """A variable of the plan is one action's change over one block.

    A continuous action ramps through the block, and a discrete one steps at its start.

    Attributes:
        task: The task.
        length: The periods that are predicted.
        lookahead: The periods over which disturbances and setpoints are known.
        point_delays: [directions], the periods before a move can reach each limited quantity.
    """

    task: Task
    length: int
    lookahead: int
    point_delays: np.ndarray

    @cached_property
    def _blocks(self) -> np.ndarray:
        """[3, variables]: the action's index, the block's first period and its length."""
        blocks = []
        for index, dwell in enumerate(self.task.dwell_periods):
            edges = self._build_edges(dwell, self.length // 2)
            blocks += zip([index] * len(edges), edges, np.diff(edges), strict=False)
        return np.array(blocks).T

    @property
    def action_indices(self) -> np.ndarray:
        return self._blocks[0]

    @property
    def block_starts(self) -> np.ndarray:
        return self._blocks[1]

    @property
    def block_lengths(self) -> np.ndarray:
        return self._blocks[2]

    @cached_property
    def action_matrices(self) -> np.ndarray:
        """[actions, variables, length], the effect of each variable on the actions from now on."""
        indices, starts, lengths = self._blocks[..., None]
        is_discrete = np.array([bool(spec.values) for spec in self.task.actions.values()])
        ramps = (np.arange(self.length) + 1 - starts) / np.where(is_discrete[indices], 1, lengths)
        return ramps.clip(0, 1) * (np.arange(len(is_discrete))[:, None, None] == indices)

    @cached_property
    def points(self) -> np.ndarray:
        """[directions, points], indices of the horizon's periods."""
        edges = self._build_edges(1, self.length - self.point_delays.max(initial=0))
        return self.point_delays[:, None] + edges

    @cached_property
    def point_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last period that is nearest to each point, like `points`."""
        last = np.column_stack(
            [(self.points[:, 1:] + self.points[:, :-1]) // 2, self.points[:, -1]]
        )
        last[:, -1] = self.length - 1
        return np.column_stack([self.points[:, 0], last[:, :-1] + 1]), last

    def _build_edges(self, min_length: int, stop: int) -> np.ndarray:
        """Return at least two geometrically spaced periods from 0, and the rest below `stop`."""
        edges = [0, min_length]
        while True:
            ratio = _FINE_RATIO if edges[-1] < self.lookahead else _COARSE_RATIO
            if (edge := max(edges[-1] + min_length, round(edges[-1] * ratio))) >= stop:
                return np.array(edges)
            edges.append(edge)
