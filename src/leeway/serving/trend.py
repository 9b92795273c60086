"""A ring buffer of a controller's last periods, for the console's charts."""

import math
from collections.abc import Sequence

import numpy as np

from leeway.serving.status import Row, State, TrendPoint

TREND_PERIODS = 600


class Trend:
    """All memory is allocated at the start, and none of it is scanned by the garbage collector."""

    def __init__(self, reading_names: Sequence[str], output_names: Sequence[str]) -> None:
        self._reading_names, self._output_names = reading_names, output_names
        # Columns: the time, the dial, the readings and the outputs. NaN stands for None.
        self._values = np.full((TREND_PERIODS, 2 + len(reading_names) + len(output_names)), np.nan)
        self._states: list[State] = ["disconnected"] * TREND_PERIODS
        self._row_count = 0

    def add_row(self, row: Row) -> None:
        index = self._row_count % TREND_PERIODS
        outputs = row.outputs or [None] * len(self._output_names)
        self._values[index] = row.time, row.dial, *row.readings, *outputs
        self._states[index] = row.state
        self._row_count += 1

    def list_points(self, max_count: int) -> list[TrendPoint]:
        """Return the last `max_count` periods, oldest first."""
        start = max(self._row_count - min(max_count, TREND_PERIODS), 0)
        return [self._build_point(x % TREND_PERIODS) for x in range(start, self._row_count)]

    def _build_point(self, index: int) -> TrendPoint:
        time, *numbers = self._values[index].tolist()
        dial, *values = (None if math.isnan(x) else x for x in numbers)
        outputs = zip(self._output_names, values[len(self._reading_names) :], strict=True)
        return TrendPoint(
            time,
            dict(zip(self._reading_names, values, strict=False)),
            {name: value for name, value in outputs if value is not None},
            dial,
            self._states[index],
        )
