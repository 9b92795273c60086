"""Whether a test keeps the plant within the limits and the rules of its task."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.experiment.channels import Channel
from leeway.experiment.closed_loop import Deviations

# All chosen empirically.
_ROW_COUNT = 10_000  # The newest rows stand for the operation during the test.
_SAMPLE_COUNT = 4  # Of the plants on which the rules are evaluated.
_MAX_ACTION_DEVIATION = 0.1  # Of the action's range.
_MAX_ADDED_SATURATION = 0.01  # Of the rows.


@dataclass(frozen=True, eq=False)
class LimitCheck:
    """Adds a test's deviations to logged rows, and evaluates the task's limits on them.

    Attributes:
        log: The whole log.
        channels: One for each action.
        uses_allowance: Whether a constraint may be violated up to its `max_violation_rate`, and not
            only as often as in the log.
    """

    log: Log
    channels: list[Channel]
    uses_allowance: bool = False

    def find_exceeded_limit(self, deviations: Deviations) -> str | None:
        """Return the first limit that `deviations` exceed, as a noun phrase, or None."""
        return (
            self._check_setpoints(deviations.offsets)
            or self._check_actions(deviations.actions)
            or self._check_rules(deviations)
        )

    @cached_property
    def _recent(self) -> Log:
        return self.log.filter_rows(np.arange(len(self.log)) >= len(self.log) - _ROW_COUNT)

    def _check_setpoints(self, offsets: np.ndarray) -> str | None:
        task = self.log.task
        latest = dict(zip(task.signals, self.log.readings[-1].tolist(), strict=True))
        for channel, values in zip(self.channels, offsets, strict=True):
            if not channel.is_setpoint:
                continue
            for name in (channel.name, str(channel.measurement)):
                spec, (low, high) = task.signals[name], (values.min(), values.max())
                is_below = spec.min is not None and latest[channel.name] + low < spec.min
                is_above = spec.max is not None and latest[channel.name] + high > spec.max
                if (is_below and low < 0) or (is_above and high > 0):
                    return f"the min and max of {name}"
        return None

    def _check_actions(self, deviations: np.ndarray) -> str | None:
        for (name, spec), logged, values in zip(
            self.log.task.actions.items(),
            self._recent.actions.T,
            deviations.swapaxes(0, 1),
            strict=True,
        ):
            if np.median(abs(values).max(axis=1)) > _MAX_ACTION_DEVIATION * (spec.max - spec.min):
                return f"a move of {_MAX_ACTION_DEVIATION:.0%} of the range of {name}"
            if spec.max_step and abs(np.diff(values, prepend=0)).max() > spec.max_step:
                return f"the max_step of {name}"
            # A row that is already at a limit counts only if every row is.
            is_free = (logged > spec.min) & (logged < spec.max)
            ordered, values = np.sort(logged[is_free] if is_free.any() else logged), values[:, ::4]
            inside_counts = np.searchsorted(ordered, spec.max - values + 1e-9 * spec.max, "right")
            inside_counts -= np.searchsorted(ordered, spec.min - values - 1e-9 * abs(spec.max))
            if 1 - inside_counts.mean() / len(ordered) > _MAX_ADDED_SATURATION:
                return f"the min and max of {name}"
        return None

    def _check_rules(self, deviations: Deviations) -> str | None:
        log, task = self._recent, self.log.task
        if not (task.failure or task.constraints):
            return None
        observations, actions, offsets = deviations
        signals = np.zeros((len(observations), len(task.signals), offsets.shape[1]))
        signals[:, : len(task.observations)] = observations
        for channel, values in zip(self.channels, offsets, strict=True):
            if channel.is_setpoint:
                signals[:, [*task.signals].index(channel.name)] = values
        logged_rates = self._logged_rates
        if task.failure and not logged_rates[0]:
            # The largest logged excursion may coincide with the test's own.
            for extreme in (np.min, np.max):
                peaks = (extreme(x, axis=(0, 2), keepdims=True) for x in (signals, actions))
                if self._compute_rates(log, *peaks)[0]:
                    return "the failure rule"
        rates = self._compute_rates(log, signals[:_SAMPLE_COUNT], actions[:_SAMPLE_COUNT])
        allowances = [0, *(x.max_violation_rate for x in task.constraints.values())]
        limits = np.maximum(logged_rates, self.uses_allowance * np.array(allowances))
        names = ["the failure rule", *(f"the constraint {name}" for name in task.constraints)]
        return names[np.argmax(rates > limits + 1e-12)] if (rates > limits + 1e-12).any() else None

    @cached_property
    def _logged_rates(self) -> np.ndarray:
        return self._compute_rates(self._recent, *np.zeros((2, 1, 1, 1)))

    @staticmethod
    def _compute_rates(log: Log, signals: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the fraction of the rows that fail, and that violate each constraint.

        Each sample meets the rows at another phase, and the largest of their fractions counts.

        Args:
            log: The logged rows.
            signals: [samples, signals, periods], deviations that repeat over the rows.
            actions: [samples, actions, periods], likewise.
        """

        def shift_rows(logged: np.ndarray, deviations: np.ndarray, lead: int) -> np.ndarray:
            count, _, length = deviations.shape
            phases = np.arange(count)[:, None, None] * length // count
            periods = ((np.arange(len(log)) + phases) % length + lead).clip(0, length - 1)
            shifts = np.take_along_axis(deviations, periods, axis=2)
            return (logged + shifts.mT).reshape(-1, logged.shape[1])

        window = Window.from_transition(
            shift_rows(log.previous_readings, signals, -1),
            shift_rows(log.readings, signals, 0),
            shift_rows(log.applied, actions, -1).clip(log.task.low, log.task.high),
        )
        transition = (
            window,
            shift_rows(log.actions, actions, 0).clip(log.task.low, log.task.high),
            shift_rows(log.next_readings, signals, 1),
        )
        with np.errstate(all="ignore"):
            failures = log.task.detect_failures(*transition)
            events = np.column_stack([failures, log.task.detect_violations(*transition)])
        return events.reshape(len(signals), len(log), -1).mean(axis=1).max(axis=0)
