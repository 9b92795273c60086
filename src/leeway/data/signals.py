"""The schema of one signal or one action in a task."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from leeway.errors import InputError

Spellings = tuple[str | int, ...]  # A column's alternative names, or its position from 1.
StorageKind = Literal["sampled", "on_change"]
MAX_SHIFT = 10_000  # Rows.
MIN_FAULT_CODE = 999  # In magnitude. Loggers' usual fault codes. A smaller value may be real.
MAX_PREVIEW = 400  # Periods, like a task's longest history.
MAX_VALUE_COUNT = 32  # Of a discrete action.
CLOCK_HOURS = {"day": 24, "week": 168}  # The length of each clock's cycle.


def list_spellings(column: Spellings | str | int) -> Spellings:
    """Return the value of a `column` key as a tuple of alternatives."""
    return column if isinstance(column, tuple) else (column,)


def _validate_column(column: Any) -> Any:
    parts = column if isinstance(column, list | tuple) else [column]
    if not parts or not all(
        (type(x) is str and x.strip()) or (type(x) is int and x > 0) for x in parts
    ):
        raise InputError(
            f"{column!r} is not a column; give a name, a list of names, or a position counted "
            "from 1"
        )
    return column


Column = Annotated[Spellings | str | int, BeforeValidator(_validate_column)]


def _optional_field(**constraints: Any) -> Any:
    """Return a field that is not serialized when None, so that it affects no stored digest."""
    return Field(default=None, exclude_if=lambda value: value is None, **constraints)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LongTable(FrozenModel):
    """The columns of a table with a row for each sample, where their names do not show them."""

    tag: Column | None = None
    value: Column | None = None
    quality: Column | None = None
    good: tuple[str | int, ...] | None = None  # The qualities of a valid sample.

    @property
    def columns(self) -> list[Spellings | str | int]:
        return [column for column in (self.tag, self.value, self.quality) if column]


class Signal(FrozenModel):
    """A measurement or a setpoint. A measurement outside `min` to `max` is a sensor fault."""

    column: Column | None = None
    storage: StorageKind | None = _optional_field()  # Inferred if None.
    # Rows by which a table's column moves down. Moving it up would read the future.
    shift: int | None = _optional_field(ge=0, le=MAX_SHIFT)
    unit: str | None = None
    min: float | None = None
    max: float | None = None


class Observation(Signal):
    """A measurement that the actions affect, with what is known of its dynamics."""

    next: str | None = None  # A formula for its next value, over the current row.
    passive: bool = False  # Its value affects no other signal, as with an energy meter.


class Disturbance(Signal):
    """A measurement that the actions do not affect."""

    preview: int | None = _optional_field(ge=1, le=MAX_PREVIEW)  # Periods known in advance.
    # The signal is the hours since midnight, or since Monday's midnight.
    clock: Literal["day", "week"] | None = _optional_field()

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        if self.clock and self.preview:
            raise InputError(
                f"a clock's future values are known already; remove preview = {self.preview}"
            )
        return self


class Setpoint(Signal):
    """A reference value, which the operator sets."""

    value: float | None = None  # For a table that has no such column.
    preview: int | None = _optional_field(ge=1, le=MAX_PREVIEW)  # Periods known in advance.


class Action(FrozenModel):
    """A manipulated variable, with its limits and its rate limit per period, `max_step`."""

    column: Column | None = None
    storage: StorageKind | None = _optional_field()  # Inferred if None.
    shift: int | None = _optional_field(
        ge=-MAX_SHIFT, le=MAX_SHIFT
    )  # Rows down, or up if negative.
    # Whether a table holds the demand before it is clipped to the limits. Inferred if None.
    clip: bool | None = _optional_field()
    unit: str | None = None
    min: float
    max: float
    max_step: float | None = Field(default=None, gt=0)
    # None holds on a sensor fault, and switches to dial 0 while only the failure rule holds.
    fallback: float | Literal["hold"] | None = None
    # The only values of a discrete action, in ascending order. They give `min` and `max`.
    values: tuple[float, ...] | None = _optional_field()
    # The least time between two changes of a discrete action: seconds, or periods if the task has
    # no period.
    min_dwell: float | None = _optional_field(gt=0)

    @model_validator(mode="before")
    @classmethod
    def _derive_limits(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping) or (values := keys.get("values")) is None:
            return keys
        if not (
            isinstance(values, list | tuple)
            and all(isinstance(x, int | float) and not isinstance(x, bool) for x in values)
            and 2 <= len(set(values)) == len(values) <= MAX_VALUE_COUNT
        ):
            raise InputError(
                f"values = {values!r} is not a list of 2 to {MAX_VALUE_COUNT} distinct numbers; "
                "give one such as [0, 1, 2]"
            )
        return {"min": min(values), "max": max(values), **keys, "values": sorted(values)}

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.values is None:
            if self.min_dwell:
                raise InputError(
                    f"min_dwell = {self.min_dwell:g} is for a discrete action; add its values, or "
                    "use max_step"
                )
            return self
        listed = f"values = [{', '.join(f'{x:g}' for x in self.values)}]"
        if (self.min, self.max) != (self.values[0], self.values[-1]):
            raise InputError(
                f"min = {self.min:g} and max = {self.max:g} are not the ends of {listed}; omit them"
            )
        if isinstance(self.fallback, float) and self.fallback not in self.values:
            raise InputError(f"fallback = {self.fallback:g} is not in {listed}; give one of them")
        largest_gap = max(high - low for low, high in pairwise(self.values))
        if self.max_step and self.max_step < largest_gap * (1 - 1e-9):
            raise InputError(
                f"max_step = {self.max_step:g} cannot reach every one of {listed}; give at least "
                f"{largest_gap:g}"
            )
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.min >= self.max:
            raise InputError(
                f"min must be below max, but min = {self.min:g} and max = {self.max:g}"
            )
        if isinstance(self.fallback, float) and not self.min <= self.fallback <= self.max:
            raise InputError(
                f"fallback must lie from min to max ({self.min:g} to {self.max:g}), not at "
                f"{self.fallback:g}"
            )
        return self


def find_misplaced_names(names: Sequence[str], other_names: Sequence[str]) -> list[str]:
    """Return the names that are in both lists, but at different indices."""
    return [
        name for i, name in enumerate(names) if name in other_names and other_names.index(name) != i
    ]
