"""`PolicyLoop`: runs a trained controller, in shadow or in control."""

import logging
import math
from itertools import islice
from pathlib import Path
from typing import Any

from leeway.data.recording import DEMAND_SUFFIX
from leeway.errors import InputError, require_fraction, require_known
from leeway.runtime.controller import Status
from leeway.serving.clock import Clock, Tick
from leeway.serving.config import ControllerConfig
from leeway.serving.demands import DemandLimiter
from leeway.serving.deployment import Deployment
from leeway.serving.loop import Loop
from leeway.serving.monitor import Monitor
from leeway.serving.readback_check import ReadbackCheck
from leeway.serving.shadow import ShadowAccumulator
from leeway.serving.status import DialSource, Row
from leeway.tuning.strategy import Trial

_READBACK_TOLERANCE = 1e-6  # Relative. Covers a Float node's rounding.
_ACKNOWLEDGE_HINT = "Correct the cause, and then switch the plant's enable off and on."


class PolicyLoop(Loop):
    """The controller sees every period, so its history is current when it takes over."""

    output_suffix = DEMAND_SUFFIX

    def __init__(self, config: ControllerConfig, clock: Clock) -> None:
        assert config.run is not None
        self._deployment = deployment = Deployment.load(config.run)
        self._controller, task = deployment.controller, deployment.task
        subject = f"{self._controller.sha256} at dial {config.dial}"
        super().__init__(config, task, clock, [*task.actions], subject)
        # Without a period, the controller would not notice the periods that an outage skips.
        self._controller.metadata["period"] = self.period
        require_known("action", config.outputs or {}, task.actions)
        if config.mode != "shadow":
            deployment.require_deployable()
            if config.dial is None:
                deployment.require_no_downgrade()
            if missing := [name for name in task.actions if name not in config.output_nodes]:
                raise InputError(f"outputs has no node for {', '.join(missing)}. Add it.")
        if not deployment.has_dial and config.dial is not None:
            method = self._controller.metadata["method"]
            raise InputError(f"a {method} controller has no dial. Remove dial = {config.dial:g}.")
        self._automatic_dial: tuple[float, DialSource] = (
            deployment.select_dial() if config.dial is None else (config.dial, "config")
        )
        self._limiter = DemandLimiter(task)
        self._readback_checks = {name: ReadbackCheck(spec) for name, spec in task.actions.items()}
        self._names = [*task.signals, *task.actions]
        self._active_count = 0
        self._degraded_count = 0  # Consecutive periods, for a cause that only the guards know.
        self._applied: list[float] = []  # As the controller was last given them.
        self._recorded_dial: tuple[float, DialSource] | None = None
        self._shadow = [ShadowAccumulator(name) for name in task.actions]
        self._monitor = Monitor(self.task, deployment.assessment)

    def open_recording(self, directory: Path) -> None:
        super().open_recording(directory)
        dial = self.config.dial
        if dial is not None and self.output_names and not self._deployment.limits.allows(dial):
            self.record_event("dial_outside_verdict", logging.WARNING, dial=dial)
        comparison = self._deployment.in_service
        if comparison and comparison.word != "better" and self.output_names:
            self.record_event("not_better_than_in_service", logging.WARNING, **dict(comparison))
        self._drop_excluded_dial()

    def get_discrete_values(self, output_name: str) -> tuple[float, ...] | None:
        return self.task.actions[output_name].values

    def get_trials(self) -> list[Trial]:
        return [*self._deployment.search.trials] if self._deployment.search else []

    def set_dial(self, dial: float, operator: str = "") -> None:
        self._require_dial()
        require_fraction("The dial", dial)
        min_dial, max_dial = self._get_dial_range()
        if dial and not min_dial <= dial <= max_dial:
            allowed = f", or {min_dial:g} to {max_dial:g}" if max_dial else ""
            raise InputError(f"The verdict excludes dial {dial:g}. Give 0{allowed}.")
        self._update_stored_state(taken_over=True, operator_dial=float(dial))
        self.record_event("set_dial", dial=float(dial), operator=operator)

    def take_over(self, operator: str = "") -> None:
        self._require_dial()
        dial, _ = self._select_dial()
        self._update_stored_state(taken_over=True, operator_dial=dial)
        self.record_event("take_over", dial=dial, operator=operator)

    def _get_dial_range(self) -> tuple[float, float]:
        """Return the lowest and the highest dial above 0 that an operator may set."""
        if self.config.mode == "shadow":
            return 0.0, 1.0
        limits, dial = self._deployment.limits, self._automatic_dial[0]
        return min(limits.min_positive_dial, dial or 1), max(limits.max_dial, dial)

    def _drop_excluded_dial(self) -> None:
        """Replace the operator's dial by 0 if the run's limits have since come to exclude it."""
        dial, (min_dial, max_dial) = self._stored.operator_dial, self._get_dial_range()
        if dial and not min_dial <= dial <= max_dial:
            self._update_stored_state(operator_dial=0.0)
            self.record_event("dial_dropped", logging.WARNING, dial=dial)

    def _require_dial(self) -> None:
        if not self._deployment.has_dial:
            method = self._controller.metadata["method"]
            raise InputError(f"'{self.name}' is a {method} controller, which has no dial.")

    def _select_dial(self) -> tuple[float, DialSource]:
        if self._stored.operator_dial is not None:
            return self._stored.operator_dial, "operator"
        return self._automatic_dial

    def _decide_outputs(self, tick: Tick, readings: list[float]) -> tuple[Row, str]:
        dial, source = self._select_dial()
        if self._deployment.has_dial and (dial, source) != self._recorded_dial:
            self._recorded_dial = dial, source
            self.record_event("dial", dial=dial, source=source)
        signal_count, previous = len(self.task.signals), self._get_previous_row()
        signals, readbacks = readings[:signal_count], readings[signal_count:]
        was_active = previous is not None and previous.state == "active"
        applied = readbacks
        if previous and not was_active and not self._is_ready():
            # The plant's loop has already answered this row, so the controller answers it too,
            # from the action that was in force before.
            applied = previous.readings[signal_count:]
        elif was_active and self._is_ready():
            applied = self._compensate_readback_delay(readbacks)
        self._limiter.observe_readbacks(readbacks, tick.number, was_active)
        if not was_active:
            self._track_plant_actions(applied)
        inputs = dict(zip(self._names, signals + applied, strict=True)) | self._inputs.previews
        move = self._controller.act(inputs, dial, timestamp=tick.number * self.period)
        demands = [move[name] for name in self.task.actions]
        if previous and was_active and self._is_enabled:
            self._check_for_lockout(move.status, readings, previous, applied)
        self._applied = applied
        state, detail = self._decide_state(self._describe_trip(move.status, demands))
        if state == "active":
            self._active_count = self._active_count + 1 if was_active else 0
            demands = self._limiter.limit_demands(demands, applied, tick.number, self._active_count)
        elif state != "tripped" and applied is not readbacks:
            for accumulator, *actions in zip(
                self._shadow, applied, readbacks, demands, strict=True
            ):
                accumulator.add_period(*actions)
        outputs = None if state == "tripped" else demands
        recorded_dial = dial if self._deployment.has_dial else None
        return Row(tick.time, readings, outputs, recorded_dial, state, move.status), detail

    def _compensate_readback_delay(self, readbacks: list[float]) -> list[float]:
        """Return the last demand in place of each readback that repeats an earlier demand.

        The controller adds its move to the applied action, so a delayed one makes it oscillate.
        """
        rows = islice(reversed(self._recent_rows), self._active_count + 1)
        demands = zip(*(row.outputs or readbacks for row in rows), strict=True)
        return [
            last
            if any(math.isclose(readback, x, rel_tol=_READBACK_TOLERANCE) for x in earlier)
            else readback
            for readback, (last, *earlier) in zip(readbacks, demands, strict=True)
        ]

    def _track_plant_actions(self, applied: list[float]) -> None:
        """Keep the controller from winding up on outputs that are not written.

        A value outside the limits may be a fault code, and a discrete action has its own timer.
        """
        self._controller.set_last_action(
            {
                name: value
                for (name, spec), value in zip(self.task.actions.items(), applied, strict=True)
                if not spec.values and spec.min <= value <= spec.max
            }
        )

    def _check_for_lockout(
        self, status: Status, readings: list[float], previous: Row, applied: list[float]
    ) -> None:
        """Latch a fault that taking over again would repeat. `previous` is an active row."""
        if status == "tripped":
            if self._locks_out_on_failure() and self._has_failed(readings):
                self._lock_out("The failure rule held while Leeway was in charge.")
        elif self._active_count:  # The plant's watchdog arms in the first period.
            for (name, check), *values in zip(
                self._readback_checks.items(),
                self._applied,
                previous.outputs or (),
                applied,
                strict=True,
            ):
                check.add_period(*values)
                if check.has_tripped:
                    self._lock_out(f"The readback of {name} stayed far from its demand.")

    def _locks_out_on_failure(self) -> bool:
        return True

    def _lock_out(self, cause: str) -> None:
        self._update_stored_state(lockout=cause)
        self.record_event("lockout", logging.ERROR, cause=cause)

    def _acknowledge_faults(self) -> None:
        status = self._recent_rows[-1].status if self._recent_rows else None
        if self._stored.lockout or status in ("tripped", "degraded"):
            self._update_stored_state(lockout=None)
            self._controller.reset()
            self._sound_count = self._degraded_count = 0
            self.record_event("reset")
        for check in self._readback_checks.values():
            check.reset()

    def _is_degraded(self) -> bool:
        """Return whether the status has been `degraded` for longer than a past fault explains."""
        return self._degraded_count > self._controller.history

    def _describe_trip(self, status: Status, demands: list[float]) -> str | None:
        if faults := self._describe_sensor_faults():
            return faults
        if self._stored.lockout:
            return f"{self._stored.lockout} {_ACKNOWLEDGE_HINT}"
        if status == "tripped" or not math.isfinite(sum(demands)):
            return (
                "The controller has tripped: a reading is faulty, or the failure rule holds. If "
                "neither is so, switch the plant's enable off and on."
            )
        return None

    def _observe_row(self, row: Row) -> None:
        is_explained = self._inputs.faults or self._inputs.describe_short_previews()
        is_counted = row.status == "degraded" and not is_explained
        self._degraded_count = self._degraded_count + 1 if is_counted else 0
        was_due = self._monitor.status.retrain
        self._monitor.add_row(row, self._is_continuous)
        if self._monitor.status.retrain and not was_due:
            self.record_event("retrain", logging.WARNING, reasons=self._monitor.status.reasons)

    def _list_alarms(self) -> list[str]:
        alarms = super()._list_alarms()
        alarms += self._inputs.describe_short_previews()
        if self._is_degraded():
            alarms.append(
                "A guard overrides the controller: a disturbance is implausible, or an action "
                f"oscillates through its readback. {_ACKNOWLEDGE_HINT}"
            )
        alarms += [
            f"The readback of {name} is typically {check.excess_deviation:.2g} from its demand. "
            "Check that the plant follows the demand, and read its output, not a position sensor."
            for name, check in self._readback_checks.items()
            if check.excess_deviation
        ]
        return alarms + [f"Retrain: {reason}" for reason in self._monitor.status.reasons]

    def _get_mode_status(self) -> dict[str, Any]:
        verdict = self._deployment.verdict
        fields = {
            "controller_status": self._recent_rows[-1].status if self._recent_rows else None,
            "verdict": verdict.word if verdict else None,
            "shadow": [accumulator.summarize() for accumulator in self._shadow],
            "monitor": self._monitor.status,
        }
        if not self._deployment.has_dial:
            return fields
        dial, source = self._select_dial()
        min_dial, max_dial = self._get_dial_range()
        return fields | {
            "dial": dial,
            "dial_source": source,
            "min_dial": min_dial,
            "max_dial": max_dial,
        }
