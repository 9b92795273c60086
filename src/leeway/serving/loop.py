"""`Loop`: one controller's periods, apart from the network. By itself it only records."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leeway.data.task import Task, is_same_period
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.serving.clock import Clock, Tick
from leeway.serving.config import ControllerConfig
from leeway.serving.connection import Sample
from leeway.serving.events import log_event
from leeway.serving.inputs import STALE_PERIODS, InputReader
from leeway.serving.recorder import Recorder
from leeway.serving.status import FAULT_STATES, ControllerStatus, Row, State, TrendPoint
from leeway.serving.stored_state import StoredState
from leeway.serving.trend import TREND_PERIODS, Trend
from leeway.tuning.strategy import Trial

# The rows that a mode's decisions read. It allows a readback to be 3 periods late.
_RECENT_PERIODS = 4
# The consecutive sound periods, the present one included, that taking over requires. A value that
# is stale from the start shows within them, and the plant's watchdog sees every interruption.
TAKEOVER_PERIODS = STALE_PERIODS + 2


class Loop:
    """The service calls `begin_period` and `end_period`, or else `skip_period`, once a period.

    Call every method from the service's event loop. The operator's commands raise `InputError`
    where they do not apply, and take effect in the next period.

    Attributes:
        read_nodes: The nodes whose samples `begin_period` takes.
        output_names: The actions or setpoints whose outputs this mode writes.
        state_counts: The periods that have ended in each state.
    """

    output_suffix = ""  # Of the outputs' columns in the recording.

    def __init__(
        self,
        config: ControllerConfig,
        task: Task,
        clock: Clock,
        output_names: Sequence[str] = (),
        subject: str | None = None,
    ) -> None:
        """Check `config` against `task`. Nothing is written before `open_recording`.

        Args:
            config: The controller's table.
            task: Names the signals and the actions.
            clock: Gives the time of events.
            output_names: The names of the outputs that `_decide_outputs` returns.
            subject: See `StoredState.subject`.
        """
        self.config, self.name, self._clock = config, config.name, clock
        self.period = _resolve_period(config, task)
        self.task = task.with_period(self.period)
        self._inputs = InputReader(config, task, self.period)
        self.read_nodes = self._inputs.nodes + ([config.enable] if config.enable else [])
        self._computed_names = [*output_names]
        self.output_names = [] if config.mode == "shadow" else self._computed_names
        self._stored = StoredState(mode=config.mode, subject=subject)
        self.state: State = "disconnected"
        self.state_counts = Counter[State]()
        self._detail, self._is_enabled = "Not connected yet.", False
        self._was_switched_off = False  # The last good value of `enable` was false.
        self._tick: Tick | None = None
        self._is_continuous = False  # The previous period was read, and is in `_recent_rows`.
        self._sound_count = self._period_count = 0
        self._recent_rows: deque[Row] = deque(maxlen=_RECENT_PERIODS)
        self._trend = Trend([*task.signals, *task.actions], self._computed_names)
        self._pending: tuple[Row, str] | None = None

    @property
    def is_done(self) -> bool:
        """False while a plan or a search is unfinished."""
        return True

    def open_recording(self, directory: Path) -> None:
        """Lock `directory`, and resume from its stored state."""
        columns = [name + self.output_suffix for name in self._computed_names]
        self.recorder = Recorder(directory, self.task, self.config.mode, columns)
        stored, mode = self.recorder.stored_state, self.config.mode
        if (stored.mode, stored.subject) == (mode, self._stored.subject):
            self._stored = stored
        self.recorder.store_state(self._stored)
        self.record_event("start", mode=mode, run=self.config.run and str(self.config.run))
        if stored.mode != mode:
            self.record_event("mode", mode=mode, previous=stored.mode)

    def begin_period(self, tick: Tick, samples: Sequence[Sample]) -> list[float] | None:
        """Return the outputs to write in the order of `output_names`, or None to write nothing."""
        last = self._tick
        self._is_continuous = last is not None and last.number + 1 == tick.number
        self._tick = tick
        if not self._is_continuous:
            self._sound_count = 0
        if self.config.enable:
            *samples, enable = samples
            self._is_enabled = isinstance(enable.value, int) and enable.value == 1
            if self._is_enabled and self._was_switched_off:
                self._acknowledge_faults()
            if enable.status is None:
                self._was_switched_off = not self._is_enabled
        readings = self._inputs.convert_samples(samples, tick.number)
        self._pending = row, _ = self._decide_outputs(tick, readings)
        return row.outputs if row.state == "active" else None

    def end_period(self, fault: tuple[State, str] | None = None) -> None:
        """Record the period. `fault` is the state and the cause if its outputs were not written."""
        assert self._pending is not None and self._tick is not None
        (row, detail), self._pending = self._pending, None
        if fault:
            row, detail, self._sound_count = row._replace(state=fault[0]), fault[1], 0
        self._period_count += 1
        self.recorder.add_row(row, self._tick.segment)
        self._set_state(row.state, detail)
        self._observe_row(row)
        self._recent_rows.append(row)
        self._trend.add_row(row)

    def skip_period(self, state: State, cause: str) -> None:
        """Note a period without readings."""
        self._sound_count, self._pending = 0, None
        self._set_state(state, cause)

    def get_discrete_values(self, output_name: str) -> tuple[float, ...] | None:
        """Return the only values that an output takes, or None if it is continuous."""
        return None

    def get_status(self) -> ControllerStatus:
        return ControllerStatus(
            name=self.name,
            mode=self.config.mode,
            state=self.state,
            detail=self._detail,
            alarms=self._list_alarms(),
            period=self.period,
            time=self._tick and self._tick.time,
            enabled=self._is_enabled,
            periods=self._period_count,
            taken_over=self._stored.taken_over,
            done=self.config.mode in ("excite", "trial") and self.is_done,
            **self._get_mode_status(),
        )

    def get_trend(self, max_count: int = TREND_PERIODS) -> list[TrendPoint]:
        """Return the last `max_count` periods, oldest first."""
        return self._trend.list_points(max_count)

    def get_trials(self) -> list[Trial]:
        """Return the run's trials on the real plant, oldest first."""
        return []

    def set_dial(self, dial: float, operator: str = "") -> None:
        """Take over from the autopilot, at `dial`."""
        raise InputError(f"'{self.name}' has no dial.")

    def take_over(self, operator: str = "") -> None:
        """Hold the present dial, or pause the plan, until `hand_back`. It outlasts a restart."""
        raise InputError(f"'{self.name}' has no dial or plan to take over.")

    def hand_back(self, operator: str = "") -> None:
        """Return the dial to the autopilot, or resume the plan."""
        if not self._stored.taken_over:
            raise InputError(f"'{self.name}' has not been taken over.")
        self._update_stored_state(taken_over=False, operator_dial=None)
        self.record_event("hand_back", operator=operator)

    def record_event(self, event: str, level: int = logging.INFO, **fields: Any) -> None:
        """Append an event to the recording and to the log."""
        is_simulated = self.config.plant_time and self._tick
        time = self._tick.time if is_simulated and self._tick else self._clock.get_utc_time()
        self.recorder.add_event(time, event, fields)
        log_event(level, event, controller=self.name, **fields)

    def _decide_outputs(self, tick: Tick, readings: list[float]) -> tuple[Row, str]:
        """Return the period's row and the detail of its state, assuming that writing succeeds."""
        state, detail = self._decide_state(self._describe_sensor_faults())
        return Row(tick.time, readings, None, None, state, None), detail

    def _decide_state(self, trip_cause: str | None) -> tuple[State, str]:
        """Return the state that every mode shares. Call it once a period."""
        is_ready = self._is_ready()
        self._sound_count = 0 if trip_cause else self._sound_count + 1
        if trip_cause:
            return "tripped", trip_cause
        if self.config.mode == "shadow":
            return "shadow", ""
        if not self._is_enabled:
            return "disabled", "The plant's enable is not true."
        if not is_ready:
            return "waiting", f"Taking over needs {TAKEOVER_PERIODS} consecutive sound periods."
        return "active", ""

    def _is_ready(self) -> bool:
        """Before `_decide_state`, return whether this period is active unless it trips."""
        is_allowed = self._is_enabled and self.config.mode != "shadow"
        return is_allowed and self._sound_count + 1 >= TAKEOVER_PERIODS

    def _describe_sensor_faults(self, of_disturbances: bool = False) -> str | None:
        faults = self._inputs.faults
        names = [name for name in faults if (name in self.task.disturbances) == of_disturbances]
        return " ".join(f"{name} is {faults[name]}." for name in names) or None

    def _get_previous_row(self) -> Row | None:
        return self._recent_rows[-1] if self._is_continuous and self._recent_rows else None

    def _has_failed(self, readings: list[float]) -> bool:
        """Return whether the task's failure rule holds at this period's `readings`."""
        if self.task.failure is None:
            return False
        previous = self._get_previous_row()
        rows = np.array([[previous.readings if previous else readings, readings]])
        return bool(self.task.has_failed(Window(*np.split(rows, [len(self.task.signals)], -1)))[0])

    def _acknowledge_faults(self) -> None:
        """Called when the plant's `enable` turns from false to true."""

    def _observe_row(self, row: Row) -> None:
        """Called with each recorded row, before it joins `_recent_rows`."""

    def _get_mode_status(self) -> dict[str, Any]:
        """Return the optional fields of `ControllerStatus`."""
        return {}

    def _list_alarms(self) -> list[str]:
        alarms = [self._detail] if self.state in FAULT_STATES else []
        if faults := self._describe_sensor_faults(of_disturbances=True):
            alarms.append(faults)
        if failure := self.recorder.failure:
            alarms.append(f"{failure}. {self.recorder.dropped_count} rows are lost so far.")
        return alarms

    def _update_stored_state(self, **changes: Any) -> None:
        self._stored = self._stored.model_copy(update=changes)
        self.recorder.store_state(self._stored)

    def _set_state(self, state: State, detail: str) -> None:
        self.state_counts[state] += 1
        if state != self.state:
            level = logging.WARNING if state in FAULT_STATES else logging.INFO
            self.record_event("state", level, state=state, previous=self.state, detail=detail)
        self.state, self._detail = state, detail


def _resolve_period(config: ControllerConfig, task: Task) -> float:
    if config.period and task.period and not is_same_period(config.period, task.period):
        raise InputError(
            f"period = {config.period:g} contradicts the task's {task.period:g} s. Remove it."
        )
    if not (period := task.period or config.period):
        raise InputError("its task has no period. Give period, in seconds.")
    return period
