"""Compares a controller's actions with those of the plant's own loop."""

import math
from collections.abc import Sequence

from leeway.serving.status import ShadowComparison


class ShadowAccumulator:
    """Running sums for one action."""

    def __init__(self, action: str) -> None:
        self._action, self._count, self._max_difference = action, 0, 0.0
        self._sums_of_squares: Sequence[float] = (0.0, 0.0, 0.0)

    def add_period(self, previous: float, plant_action: float, controller_action: float) -> None:
        """Add a period in which both actions were chosen with `previous` in force."""
        difference = controller_action - plant_action
        values = difference, plant_action - previous, controller_action - previous
        self._sums_of_squares = [
            total + value**2 for total, value in zip(self._sums_of_squares, values, strict=True)
        ]
        self._count += 1
        self._max_difference = max(self._max_difference, abs(difference))

    def summarize(self) -> ShadowComparison:
        difference, plant_move, controller_move = (
            math.sqrt(total / max(self._count, 1)) for total in self._sums_of_squares
        )
        return ShadowComparison(
            self._action, self._count, difference, self._max_difference, plant_move, controller_move
        )
