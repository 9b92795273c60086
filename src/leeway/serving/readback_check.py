"""Detects an actuator whose readback does not show Leeway's demands.

The guard in the controller's file cannot tell a slow readback from shadow use. The service knows
when its demands are in force. A deviation is a readback minus the previous period's demand.
"""

import math

from leeway.data.signals import Action

BLOCK_PERIODS = 100
_MAX_DEVIATION_RATIO = 0.5  # To the demanded moves, both as root mean squares. Chosen empirically.
# In units of the action's range. All chosen empirically, on the simulated exchanger.
_MIN_DEVIATION = 0.001  # A smaller root mean square is taken for the readback's resolution.
_ALLOWANCE = 0.05  # Per period: the deviation that the cumulative sum ignores.
_MAX_COUNTED_DEVIATION = 0.25  # Per period, so that a few large deviations do not trip.
_THRESHOLD = 2


class ReadbackCheck:
    """Two tests on one action.

    Attributes:
        excess_deviation: The root mean square deviation of the last block, in plant units, or None
            if it was small beside the demanded moves.
    """

    def __init__(self, spec: Action) -> None:
        self._span, self._is_discrete = spec.max - spec.min, bool(spec.values)
        self.reset()

    @property
    def has_tripped(self) -> bool:
        """Whether the cumulative sum (CUSUM) of the deviations is at its threshold."""
        return self._cumulative_sum >= _THRESHOLD

    def reset(self) -> None:
        self.excess_deviation: float | None = None
        self._cumulative_sum = self._squared_deviations = self._squared_moves = 0.0
        self._period_count = 0

    def add_period(self, previous_readback: float, demand: float, readback: float) -> None:
        """Add a period in which `demand` was in force, with the readbacks before and after it."""
        if not self._is_discrete:  # The plant may delay a switch with a timer of its own.
            counted = min(abs(readback - demand) / self._span, _MAX_COUNTED_DEVIATION)
            self._cumulative_sum = max(self._cumulative_sum + counted - _ALLOWANCE, 0)
        self._squared_deviations += (readback - demand) ** 2
        self._squared_moves += (demand - previous_readback) ** 2
        self._period_count += 1
        if self._period_count % BLOCK_PERIODS == 0:
            deviation, move = (
                math.sqrt(x / BLOCK_PERIODS)
                for x in (self._squared_deviations, self._squared_moves)
            )
            limit = max(_MAX_DEVIATION_RATIO * move, _MIN_DEVIATION * self._span)
            self.excess_deviation = deviation if deviation > limit else None
            self._squared_deviations = self._squared_moves = 0.0
