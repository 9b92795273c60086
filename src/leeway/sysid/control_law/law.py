"""The recovered controller: its loops, its action on a window, and its description."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.sysid.control_law.pid import (
    PIDCoefficients,
    PIDForm,
    PIDParameters,
    count_derivative_taps,
)

_SETPOINT_DIGITS = 7  # Those of float32. An operating point can be far larger than the errors.


@dataclass(frozen=True)
class PIDLoop:
    """One loop, in the form of `pid.py`. Times are in seconds, or periods if the task has none."""

    action: str
    measurement: str
    setpoint: str | None  # None: `constant_setpoint` applies.
    gain: float  # Action units per unit of setpoint minus measurement.
    integral_time: float = math.inf
    derivative_time: float = 0.0
    filter_time: float = 0.0
    derivative_span: int = 1
    setpoint_weight: float = 1.0
    derivative_setpoint_weight: float = 0.0
    feedforward: Mapping[str, float] = field(default_factory=dict)  # By disturbance.
    constant_setpoint: float = 0.0
    bias: float = 0.0  # For a loop without integral action.
    # 0 for a parameter that is stated or absent.
    gain_standard_error: float = 0.0
    integral_time_standard_error: float = 0.0
    derivative_time_standard_error: float = 0.0
    has_setpoint_moves: bool = False  # If not, the setpoint weights are assumed.
    is_stated: bool = False  # The task states the gain and the integral time.
    # The law explains the logged action, up to historian noise, dither and manual spells.
    is_matched: bool = False
    mismatch_reason: str = ""  # Why `is_matched` is false.
    conflicts: tuple[str, ...] = ()  # One sentence for each stated value that the log contradicts.
    # The logged action stayed at a limit that this law would have left, in many rows.
    is_held_at_limit: bool = False
    latest_row_count: int = 0  # If the loop was retuned, the last rows of the log that it matches.

    @property
    def is_usable(self) -> bool:
        """Whether the loop may serve as dial 0: it is matched, or stated and not contradicted."""
        return self.is_matched or (self.is_stated and not self.conflicts)

    @property
    def has_integral(self) -> bool:
        return math.isfinite(self.integral_time)

    def describe(self, time_unit: str, origin: str | None = None) -> str:
        """Return the loop's settings as one line.

        Args:
            time_unit: The label of the times.
            origin: The label of the settings. The default is "stated" or "estimated".
        """
        kind = "P" + "I" * self.has_integral + "D" * bool(self.derivative_time)
        direction = "reverse" if self.gain > 0 else "direct"
        gain = _format_estimate(abs(self.gain), self.gain_standard_error)
        parts = [f"gain {gain} ({direction} acting)"]
        if self.has_integral:
            time = _format_estimate(self.integral_time, self.integral_time_standard_error)
            parts.append(f"integral time {time} {time_unit}")
        if self.derivative_time:
            time = _format_estimate(self.derivative_time, self.derivative_time_standard_error)
            source = "error" if self.derivative_setpoint_weight else "measurement"
            parts.append(f"derivative time {time} {time_unit} on the {source}")
            if self.filter_time:
                parts.append(f"derivative filter {self.filter_time:.3g} {time_unit}")
        if self.setpoint_weight != 1:
            parts.append(f"setpoint weight {self.setpoint_weight:.3g}")
        if not self.has_integral:
            parts.append(f"bias {self.bias:.4g}")
        parts += [f"feedforward {x:.3g} from {name}" for name, x in self.feedforward.items()]
        setpoint = self.setpoint or f"{self.constant_setpoint:.{_SETPOINT_DIGITS}g}"
        origin = origin or ("stated" if self.is_stated else "estimated")
        return (
            f"{self.action} controls {self.measurement} to {setpoint}: {origin} {kind}, "
            f"{', '.join(parts)}."
        )

    def describe_differences(self) -> list[str]:
        """Return a sentence for each way in which the logged action departs from this law."""
        lines = [*self.conflicts]
        if self.mismatch_reason:
            lines.append(f"the log does not confirm this PID: {self.mismatch_reason}.")
        if self.is_held_at_limit:
            lines.append(
                "the logged action stays at a limit after the error has changed sign, as under "
                "split-range control, an override or windup. This PID leaves the limit at once."
            )
        if self.latest_row_count:
            lines.append(
                "the loop was retuned during the log. These settings are those of the last "
                f"{self.latest_row_count} rows."
            )
        return [f"{self.action}: {line}" for line in lines]


@dataclass(frozen=True, eq=False)
class ControlLaw:
    """The controller that produced a log. `estimate_control_law` builds one."""

    task: Task
    loops: tuple[PIDLoop | None, ...]  # One for each action.
    is_automatic: np.ndarray  # [rows, actions] False in manual spells, and where there is no loop.
    # [observations] The white noise of the live sensor, as the controller read it. NaN if unknown.
    sensor_noise_std: np.ndarray
    has_dither: np.ndarray  # [actions] The action has exogenous variation in automatic mode.

    @property
    def is_usable(self) -> np.ndarray:
        """[actions] Whether the action has a loop that may serve as dial 0."""
        return np.array([loop is not None and loop.is_usable for loop in self.loops])

    @property
    def history(self) -> int:
        """The rows of a window that `compute_action` reads."""
        return self.form.history

    @cached_property
    def form(self) -> PIDForm:
        indices = {name: i for i, name in enumerate(self.task.signals)}
        period = self.task.period or 1
        tap_counts = [
            count_derivative_taps(loop.filter_time / period, loop.derivative_span)
            for loop in self.loops
            if loop and loop.derivative_time
        ]
        return PIDForm(
            self.task,
            tuple(indices[loop.measurement] if loop else None for loop in self.loops),
            tuple(indices[x.setpoint] if x and x.setpoint else None for x in self.loops),
            tuple(loop is None or loop.has_integral for loop in self.loops),
            max(tap_counts, default=0),
        )

    @cached_property
    def parameters(self) -> PIDParameters:
        """The loops' parameters, each of shape [actions], with times in periods."""
        loops = [loop or PIDLoop("", "", None, 0.0) for loop in self.loops]
        values = {
            name: np.array([getattr(loop, name) for loop in loops], float)
            for name in PIDParameters._fields
            if name != "feedforward"
        }
        for name in ("integral_time", "derivative_time", "filter_time"):
            values[name] /= self.task.period or 1
        feedforward = [[x.feedforward.get(d, 0.0) for d in self.task.disturbances] for x in loops]
        return PIDParameters(**values, feedforward=np.array(feedforward))

    @cached_property
    def coefficients(self) -> PIDCoefficients:
        return self.form.compute_coefficients(self.parameters)

    def compute_action(self, window: Window, xp: ModuleType = np) -> Any:
        """Return [batch, actions] the unclipped action, in plant units.

        An action without a loop is held. A loop that is not usable acts with its best fit.

        Args:
            window: At least `history` rows.
            xp: The array namespace: NumPy or jax.numpy.
        """
        return self.form.compute_action(self.coefficients, window, xp)

    def describe(self) -> list[str]:
        """Return lines that give each loop's settings, and what the log shows about them."""
        lines, stated_actions = [], {loop.action for loop in self.task.loops}
        for i, (action, loop) in enumerate(zip(self.task.actions, self.loops, strict=True)):
            if loop is None and action in stated_actions:
                lines.append(
                    f"{action}: the log does not show the stated loop's feedback. State its gain, "
                    "its integral_time and, in [[responses]], the sign of the plant's response."
                )
            elif loop is None:
                lines.append(f"{action}: no feedback loop was found.")
            else:
                lines.append(loop.describe("s" if self.task.period else "periods"))
                lines += loop.describe_differences()
                if loop.setpoint and loop.is_matched and not loop.has_setpoint_moves:
                    lines.append(
                        f"{action}: {loop.setpoint} never moved, so its weight is assumed."
                    )
                if (manual_share := 1 - self.is_automatic[:, i].mean()) >= 0.005:
                    lines.append(f"{action}: {manual_share:.0%} of the rows are in manual mode.")
                if self.has_dither[i]:
                    lines.append(f"{action}: a signal is added to the controller's output.")
        return lines


def _format_estimate(value: float, standard_error: float) -> str:
    is_exact = standard_error < 5e-4 * value  # It is below the last digit shown.
    return f"{value:.4g}" if is_exact else f"{value:.3g} ± {standard_error:.2g}"
