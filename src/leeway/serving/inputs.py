"""Turns a controller's samples into readings. A bad or stale sample becomes NaN."""

import math
from collections.abc import Sequence
from typing import Any

from leeway.data.task import Task
from leeway.errors import InputError, require_known
from leeway.serving.config import ControllerConfig
from leeway.serving.connection import Sample

# The default of `stale_after`. A source that is updated once a period can repeat once by jitter.
STALE_PERIODS = 2
_AGE_TOLERANCE = 1e-6  # Periods.
_MAX_MAGNITUDE = 3e38  # Of float32.


class InputReader:
    """Reads the signals, and then the actions' readbacks.

    Attributes:
        nodes: The nodes whose samples `convert_samples` takes.
        faults: The cause of each NaN in the last result, by name.
        previews: For each previewed signal, its last present value and then its future ones. An
            unknown value is NaN.
    """

    def __init__(self, config: ControllerConfig, task: Task, period: float) -> None:
        self._names = [*task.signals, *task.actions]
        require_known("signal or action", config.inputs, self._names)
        require_known("input", config.stale_after, config.inputs)
        self._constants = {
            name: spec.value
            for name, spec in task.setpoints.items()
            if spec.value is not None and name not in config.inputs
        }
        if missing := [x for x in self._names if x not in config.inputs | self._constants]:
            raise InputError(
                f"inputs has no node for {', '.join(missing)}. Give one for each signal, and for "
                "each action's present value."
            )
        self._inputs, self.nodes = [*config.inputs], [*config.inputs.values()]
        # Setpoints and readbacks may rest for days, and their timestamps with them.
        self._max_repeats = dict.fromkeys(
            [*task.observations, *task.disturbances], float(STALE_PERIODS)
        )
        self._max_repeats |= {name: x / period for name, x in config.stale_after.items()}
        self._last_updates: dict[str, tuple[Any, Any, int]] = {}
        self.faults: dict[str, str] = {}
        self._preview_counts = task.previews
        self.previews: dict[str, list[float]] = {}

    def convert_samples(self, samples: Sequence[Sample], period_number: int) -> list[float]:
        """Return the value of each signal and then each action, in the task's order."""
        values, self.faults = dict(self._constants), {}
        futures = {x: [y] * self._preview_counts.get(x, 0) for x, y in self._constants.items()}
        for name, sample in zip(self._inputs, samples, strict=True):
            value, future = sample.value, []
            if name in self._preview_counts and isinstance(value, list) and value:
                value, *future = value
            value = _convert_number(value)
            fault = sample.status or ("not a finite number" if math.isnan(value) else None)
            if fault or self._is_stale(name, sample, period_number):
                self.faults[name], value, future = fault or "stale", math.nan, []
            values[name], futures[name] = value, future
        self.previews = {
            name: [values[name], *map(_convert_number, (futures[name] + [None] * count)[:count])]
            for name, count in self._preview_counts.items()
        }
        return [values[name] for name in self._names]

    def describe_short_previews(self) -> list[str]:
        """Return a sentence for each sound signal that lacks some of its future values."""
        return [
            f"{name} lacks {count} of its {len(values) - 1} future values."
            for name, values in self.previews.items()
            if name not in self.faults and (count := sum(map(math.isnan, values)))
        ]

    def _is_stale(self, name: str, sample: Sample, period_number: int) -> bool:
        if name not in self._max_repeats or sample.timestamp is None:
            return False
        # Timestamps are only compared with each other, so neither side's clock has to be right.
        last_update = self._last_updates.get(name)
        if last_update is None or last_update[:2] != (repr(sample.value), sample.timestamp):
            # A preview may hold NaN, which equals itself only as text.
            self._last_updates[name] = repr(sample.value), sample.timestamp, period_number
            return False
        return period_number - last_update[2] >= self._max_repeats[name] - _AGE_TOLERANCE


def _convert_number(value: object) -> float:
    """Return `value` as a float, or NaN unless it is a number that float32 can hold."""
    is_valid = isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE
    return float(value) if is_valid else math.nan
