"""The schema of a task's `[[loops]]` and `[[responses]]`: prior knowledge of the plant."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from leeway.data.signals import FrozenModel
from leeway.errors import InputError


class Loop(FrozenModel):
    """One loop of the existing controller, a PID in the standard (ISA) form.

    A parameter that is None is estimated from the log. Times are in seconds, or in periods if the
    task has no period.
    """

    measurement: str
    setpoint: str | None = None  # None: a constant setpoint that is in no column.
    action: str
    # Action units per measurement unit. A positive value is a magnitude, with either direction.
    # A negative value also states the direction: the action rises with the measurement.
    gain: float | None = None
    integral_time: float | None = None  # 0: no integral action.
    derivative_time: float | None = None

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.gain == 0:
            raise InputError("gain = 0 is no controller; give its gain, or omit the key")
        for name in ("integral_time", "derivative_time"):
            if (value := getattr(self, name)) is not None and value < 0:
                raise InputError(f"{name} = {value:g} is negative; give seconds, or 0 for none")
        return self


class ResponsePrior(FrozenModel):
    """What is known of an observation's response to an action or a disturbance."""

    input: str
    output: str
    sign: Literal[-1, 0, 1] | None = None  # Of the gain. 0: the input has no effect.
    dead_time: float | None = None  # Seconds, or periods if the task has no period.
    time_constant: float | None = None  # Of a first-order lag, in the unit of `dead_time`.
    integrating: bool | None = None
    # (min, max) in output units per input unit, and per second if the response is integrating.
    # A number in the task file gives min == max.
    gain: tuple[float, float] | None = None

    @property
    def known_sign(self) -> int | None:
        """The sign of the gain, from `sign` or else from `gain`. None if neither determines it."""
        if self.sign is not None or self.gain is None:
            return self.sign
        low, high = self.gain
        return None if low < 0 < high else (high > 0) - (low < 0)

    @field_validator("gain", mode="before")
    @classmethod
    def _convert_gain_to_interval(cls, gain: Any) -> Any:
        if gain is None or (isinstance(gain, list | tuple) and len(gain) == 2):
            return gain
        if isinstance(gain, int | float) and not isinstance(gain, bool):
            return gain, gain
        raise InputError(f"{gain!r} is not a gain; give a number, or an interval [min, max]")

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        for name in ("dead_time", "time_constant"):
            if (time := getattr(self, name)) is not None and time < 0:
                raise InputError(f"{name} = {time:g} is negative; give seconds, from 0")
        if self.gain is None:
            return self
        low, high = self.gain
        if low > high:
            raise InputError(f"gain = [{low:g}, {high:g}] is reversed; give [{high:g}, {low:g}]")
        if self.sign is not None and not {-1: low < 0, 0: low <= 0 <= high, 1: high > 0}[self.sign]:
            raise InputError(
                f"sign = {self.sign} contradicts gain = [{low:g}, {high:g}]; correct one of them"
            )
        return self
