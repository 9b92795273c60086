"""Turns a controller's actions into demands: the bumpless transfer, the limits and the dwell."""

import math
from dataclasses import dataclass

import numpy as np

from leeway.data.task import Task

# On taking over, the demand moves from the readback to the controller's in this many periods.
TRANSFER_PERIODS = 5


@dataclass
class _DwellTimer:
    """Times a discrete actuator's last change, whether Leeway or the plant made it.

    The controller's own timer counts from its last output, which is not applied before a takeover.
    """

    values: tuple[float, ...]
    dwell_periods: int
    _value: float = math.nan  # In force. The first readback counts as a change.
    _last_readback: float = math.nan
    _change_number: int = 0  # Of the period in which `_value` last changed.

    def observe_readback(self, readback: float, period_number: int, was_active: bool) -> None:
        if math.isnan(readback):
            return
        readback = min(self.values, key=lambda value: abs(value - readback))
        # An unchanged readback may only be late in showing the last demand.
        if readback != self._last_readback or not was_active:
            self._set_value(readback, period_number)
        self._last_readback = readback

    def limit_demand(self, demand: float, period_number: int, is_first: bool) -> float:
        if not is_first and period_number - self._change_number >= self.dwell_periods:
            self._set_value(min(self.values, key=lambda value: abs(value - demand)), period_number)
        return self._value

    def _set_value(self, value: float, period_number: int) -> None:
        if value != self._value:
            self._value, self._change_number = value, period_number


class DemandLimiter:
    """Every list has one value for each of the task's actions."""

    def __init__(self, task: Task) -> None:
        # Rounded inward, so that a Float node keeps them.
        ends = np.array([task.low, task.high], np.float32)
        self._limits = task.clip_action(ends, ends).T.tolist()
        self._timers = [
            _DwellTimer(spec.values, dwell_periods) if spec.values else None
            for spec, dwell_periods in zip(
                task.actions.values(), task.dwell_periods.tolist(), strict=True
            )
        ]

    def observe_readbacks(
        self, readbacks: list[float], period_number: int, was_active: bool
    ) -> None:
        """Call once a period. `was_active` says that the previous period's demands were written."""
        for timer, readback in zip(self._timers, readbacks, strict=True):
            if timer:
                timer.observe_readback(readback, period_number, was_active)

    def limit_demands(
        self, actions: list[float], readbacks: list[float], period_number: int, active_count: int
    ) -> list[float]:
        """Return the demands to write. If `active_count` is 0, they are the limited readbacks.

        Args:
            actions: The controller's.
            readbacks: The actions in force.
            period_number: As given to `observe_readbacks`.
            active_count: The consecutive earlier periods whose demands were written.
        """
        weight, demands = active_count / TRANSFER_PERIODS, []
        for timer, (low, high), action, readback in zip(
            self._timers, self._limits, actions, readbacks, strict=True
        ):
            if timer:
                demands.append(timer.limit_demand(action, period_number, active_count == 0))
            else:
                demand = readback + weight * (action - readback) if weight < 1 else action
                demands.append(min(max(demand, low), high))
        return demands
