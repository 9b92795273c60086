"""`ExcitationLoop`: plays the plan of a plant test, in the mode `excite`."""

import hashlib
import logging
from typing import Any

import numpy as np

from leeway.data.plan import ExcitationPlan
from leeway.data.recording import OFFSET_SUFFIX
from leeway.data.task import Task, is_same_period
from leeway.errors import InputError, require_known
from leeway.serving.clock import Clock, Tick
from leeway.serving.config import ControllerConfig
from leeway.serving.loop import Loop
from leeway.serving.status import Progress, Row

# Periods of zero offsets on taking over, while the plant's watchdog arms.
LEAD_IN_PERIODS = 2


class ExcitationLoop(Loop):
    """The plan advances only in the periods in which it is written. A row of zeros ends it."""

    output_suffix = OFFSET_SUFFIX

    def __init__(self, config: ControllerConfig, clock: Clock) -> None:
        assert config.task is not None and config.plan is not None
        task = Task.load(config.task)
        plan = ExcitationPlan.read(config.plan, task)
        # A node that the plan lacks gets zeros, so that the plant never adds a leftover value.
        names = [*config.output_nodes]
        super().__init__(config, task, clock, names, hashlib.sha256(plan.format_csv()).hexdigest())
        # A task without a period gives a plan whose times count periods.
        if plan.period != 1 and not is_same_period(plan.period, self.period):
            raise InputError(
                f"the rows of {config.plan} are {plan.period:g} s apart, and period is "
                f"{self.period:g}. Correct period."
            )
        require_known("setpoint or action", config.output_nodes, task.setpoints | task.actions)
        if missing := [name for name in plan.names if name not in config.output_nodes]:
            raise InputError(f"offsets has no node for the plan's {', '.join(missing)}. Add it.")
        self._offsets = np.zeros((len(plan) + 1, len(names)))
        self._offsets[:-1, [names.index(name) for name in plan.names]] = plan.offsets
        self._active_count = 0

    @property
    def is_done(self) -> bool:
        return self._stored.plan_index >= len(self._offsets)

    def take_over(self, operator: str = "") -> None:
        self._update_stored_state(taken_over=True)
        self.record_event("take_over", operator=operator)

    def hand_back(self, operator: str = "") -> None:
        super().hand_back(operator)
        self._update_stored_state(has_failed=False)

    def _acknowledge_faults(self) -> None:
        if self._stored.has_failed:
            self.hand_back()

    def _decide_outputs(self, tick: Tick, readings: list[float]) -> tuple[Row, str]:
        previous, trip_cause = self._get_previous_row(), self._describe_sensor_faults()
        was_active = previous is not None and previous.state == "active"
        trip_cause = trip_cause or self._describe_range_fault(readings)
        if not trip_cause and self._has_failed(readings):
            trip_cause = "The failure rule holds."
            if was_active:
                self._update_stored_state(taken_over=True, has_failed=True)
                self.record_event("plan_failed", logging.ERROR, row=self._stored.plan_index)
        state, detail = self._decide_state(trip_cause)
        offsets, index = None, self._stored.plan_index
        if state != "tripped" and self.is_done:
            state, detail = "finished", "The plan has ended."
        elif state != "tripped" and self._stored.taken_over:
            state, detail = "paused", "The plan waits for an operator to resume it."
        elif state == "active" and self.recorder.failure:
            state, detail = "paused", "The plan resumes once the recording can be written."
        elif state == "active":
            self._active_count = self._active_count + 1 if was_active else 0
            offsets = self._offsets[-1 if self._active_count < LEAD_IN_PERIODS else index].tolist()
        return Row(tick.time, readings, offsets, None, state, None), detail

    def _describe_range_fault(self, readings: list[float]) -> str | None:
        for (name, spec), value in zip(self.task.observations.items(), readings, strict=False):
            is_low = spec.min is not None and value < spec.min
            is_high = spec.max is not None and value > spec.max
            if (is_low or is_high) and self.task.has_instrument_range(name):
                return f"{name} is {value:g}, outside its min and max."
        return None

    def _observe_row(self, row: Row) -> None:
        if row.state == "active" and self._active_count >= LEAD_IN_PERIODS:
            self._update_stored_state(plan_index=self._stored.plan_index + 1)

    def _list_alarms(self) -> list[str]:
        alarms = super()._list_alarms()
        if self._stored.has_failed:
            alarms.append("The failure rule held during the plan, which is paused.")
        return alarms

    def _get_mode_status(self) -> dict[str, Any]:
        index, row_count = self._stored.plan_index, len(self._offsets) - 1
        return {"progress": Progress(min(index, row_count), row_count)}
