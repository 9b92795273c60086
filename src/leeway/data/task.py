"""A task: the signals, the action limits, the reward and the failure rule."""

import keyword
import math
import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from leeway.data.constraints import Constraint
from leeway.data.formula import FUNCTIONS, Formula
from leeway.data.loops import Loop, ResponsePrior
from leeway.data.signals import (
    Action,
    Column,
    Disturbance,
    FrozenModel,
    LongTable,
    Observation,
    Setpoint,
    Signal,
)
from leeway.data.toml import read_toml
from leeway.data.window import Window
from leeway.errors import InputError, build_unknown_name_error, require_known
from leeway.files import StrPath

BUILT_IN_TASKS = {
    path.stem: path for path in sorted((Path(__file__).parent / "tasks").glob("*.toml"))
}
MAX_HISTORY = 400  # Rows. Dead times reach 150 periods.
_PERIOD_TOLERANCE = 0.05  # Relative. Chosen empirically.

_DWELL_TOLERANCE = 1e-3  # Periods. A period that is estimated from timestamps is not exact.


class Task(FrozenModel):
    """The control problem that a task file states. The fields are the file's keys.

    A row of readings holds the observations, then the disturbances, then the setpoints. Methods
    with an `xp` argument compute in that array namespace: NumPy or jax.numpy.
    """

    name: str | None = None
    reward: str
    failure: str | None = None
    valid: str | None = None
    time: Column | None = None
    episode: Column | None = None
    # For a table that can be read in two ways.
    time_unit: Literal["ns", "us", "ms", "s", "min", "h", "d"] | None = None
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None  # Of a text table: any of Python's codec names.
    long_table: LongTable | None = Field(default=None, exclude_if=operator.not_)
    # By signal or action: values that look like fault codes, and are real.
    real_values: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    period: float | None = Field(default=None, gt=0)
    horizon: float | None = Field(default=None, gt=0)
    history: int | None = Field(default=None, ge=1, le=MAX_HISTORY)
    time_limit: int | None = Field(default=None, ge=1)
    extrapolate: bool = False  # The plant has no limit beyond those that the task states.
    observations: dict[str, Observation] = Field(min_length=1)
    disturbances: dict[str, Disturbance] = Field(default_factory=dict)
    setpoints: dict[str, Setpoint] = Field(default_factory=dict)
    actions: dict[str, Action] = Field(min_length=1)
    # Not serialized when empty, so that they do not affect the digest of a task without them.
    loops: tuple[Loop, ...] = Field(default=(), exclude_if=operator.not_)
    responses: tuple[ResponsePrior, ...] = Field(default=(), exclude_if=operator.not_)
    constraints: dict[str, Constraint] = Field(default_factory=dict, exclude_if=operator.not_)

    @classmethod
    def load(cls, source: Task | StrPath) -> Task:
        """Return the built-in task named `source`, or the task in that TOML file."""
        if isinstance(source, Task):
            return source
        path = BUILT_IN_TASKS.get(str(source).lower(), Path(source))
        if not path.is_file():
            if path.suffix:
                raise InputError(f"There is no task file {path}. Check the path.")
            raise build_unknown_name_error("task", str(source), [*BUILT_IN_TASKS, "a TOML file"])
        return read_toml(path, cls)

    @classmethod
    def numbered(cls, signals: int, limits: Iterable[tuple[float, float]], **keys: Any) -> Task:
        """Return a task with numbered names, for a source whose columns have none.

        Args:
            signals: The number of observations.
            limits: The (min, max) of each action.
            **keys: The other task keys, such as `reward`.
        """
        return cls(
            observations={f"observation_{i}": Observation() for i in range(signals)},
            actions={f"action_{i}": Action(min=x, max=y) for i, (x, y) in enumerate(limits)},
            **keys,
        )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the task without its cached properties, which Pydantic would copy unchanged."""
        task = super().model_copy(update=update, deep=deep)
        for name in vars(task).keys() - type(task).model_fields.keys():
            del vars(task)[name]
        return task

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        return check_encoding(encoding)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = Counter([*self.observations, *self.disturbances, *self.setpoints, *self.actions])
        for name, count in names.items():
            if count > 1:
                raise InputError(f"'{name}' names two signals; rename one")
            if not name.isidentifier() or keyword.iskeyword(name):
                raise InputError(
                    f"'{name}' is not a valid name in a formula; use letters, digits and _, and "
                    "give the table's spelling as its column"
                )
        require_known("signal", self.real_values, names)
        for formula in (*self._formulas, *self._next_formulas.values()):
            if missing := formula.names - names.keys():
                raise build_unknown_name_error("signal", min(missing), names)
            if formula.text_names:
                raise InputError(
                    f"'{min(formula.text_names)}' is a number; do not compare it with text"
                )
        rule = self.validity_formula
        if rule and (text_signals := rule.text_names & names.keys()):
            raise InputError(f"'{min(text_signals)}' is a number; do not compare it with text")
        if any(formula.differenced_names for formula in self._next_formulas.values()):
            raise InputError("a next formula reads only one row; remove change() from it")
        return self

    @field_validator("loops", "responses", mode="before")
    @classmethod
    def _check_table_array(cls, tables: Any, info: ValidationInfo) -> Any:
        if not isinstance(tables, list | tuple):
            raise InputError(f"expected a list of tables; start each with [[{info.field_name}]]")
        return tables

    @model_validator(mode="after")
    def _check_loops(self) -> Self:
        for loop in self.loops:
            _require_member("loops", "measurement", loop.measurement, self.observations)
            _require_member("loops", "action", loop.action, self.actions)
            if loop.setpoint is not None:
                # A cascade's inner loop or a ratio loop takes its setpoint from a measurement.
                candidates = [name for name in self.signals if name != loop.measurement]
                _require_member("loops", "setpoint", loop.setpoint, candidates)
        for action, count in Counter(loop.action for loop in self.loops).items():
            if count > 1:
                raise InputError(f"loops: action = '{action}' is in {count} loops; keep one")
        return self

    @model_validator(mode="after")
    def _check_responses(self) -> Self:
        for prior in self.responses:
            _require_member("responses", "input", prior.input, [*self.actions, *self.disturbances])
            _require_member("responses", "output", prior.output, self.observations)
        pair_counts = Counter((prior.input, prior.output) for prior in self.responses)
        for (input_name, output_name), count in pair_counts.items():
            if count > 1:
                raise InputError(
                    f"responses: input = '{input_name}' and output = '{output_name}' are in "
                    f"{count} tables; merge them"
                )
        return self

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        for name, constraint in self.constraints.items():
            if not constraint.formula.is_condition:
                raise InputError(
                    f"constraints.{name}: rule = '{constraint.rule}' is not a condition; write a "
                    "comparison, such as 'level <= 80'"
                )
            if not constraint.formula.names & {*self.observations, *self.actions}:
                raise InputError(
                    f"constraints.{name}: rule = '{constraint.rule}' has no observation or action, "
                    "so no controller affects it; add one, or remove the constraint"
                )
        return self

    @model_validator(mode="after")
    def _check_horizon(self) -> Self:
        period = self.period or (0 if self.time else np.inf)  # A table's times will give it.
        if self.horizon and self.horizon <= period:
            raise InputError(
                f"horizon needs a period, in seconds, that is shorter than {self.horizon:g}"
            )
        return self

    @property
    def discount(self) -> float | None:
        """The discount factor γ for which `period / (1 - γ)` equals `horizon`."""
        return 1 - self.period / self.horizon if self.horizon and self.period else None

    @property
    def has_history(self) -> bool:
        return (self.history or 1) > 1

    def with_history(self, rows: int) -> Task:
        """Return a copy whose `history` is `rows`."""
        return Task.model_validate(self.model_dump() | {"history": rows})

    def with_period(self, seconds: float) -> Task:
        """Return a copy with a table's period. Raise `InputError` if it contradicts the task."""
        if self.period and not is_same_period(seconds, self.period):
            raise InputError(
                f"its rows are {seconds:g} s apart, and the task's period is {self.period:g} s. "
                "Correct period or time_unit, or export it at that period."
            )
        if self.horizon and self.horizon <= seconds:
            raise InputError(
                f"its rows are {seconds:g} s apart, and horizon is {self.horizon:g} s. Give a "
                "longer horizon than the period."
            )
        return Task.model_validate(self.model_dump() | {"period": self.period or seconds})

    @cached_property
    def window_rows(self) -> int:
        """The rows in a controller's window: `history`, or more if a formula needs them."""
        needs_previous_row = (self._failure and self._failure.differenced_names) or (
            self.differenced_names & {*self.disturbances, *self.setpoints}
        )
        return max(self.history or 1, 2 if needs_previous_row else 1)

    def has_instrument_range(self, name: str) -> bool:
        """Return whether signal `name` states a `min` or `max` that a sound value cannot pass.

        A built-in task states a range only to recognize its logs, and a changed plant may leave it.
        """
        spec = self.signals[name]
        if spec.min is None and spec.max is None:
            return False
        return self.name not in BUILT_IN_TASKS or Task.load(self.name).signals.get(name) != spec

    def is_equivalent(self, other: Task) -> bool:
        """Compare two tasks. The order of the signals matters, and either may omit its period."""
        if self.period and other.period and not is_same_period(self.period, other.period):
            return False
        # Apart from `period`, these do not affect the data.
        ignored = {"period", "extrapolate", "encoding", "loops", "responses"}
        return self.model_dump_json(exclude=ignored) == other.model_dump_json(exclude=ignored)

    @cached_property
    def signals(self) -> dict[str, Signal]:
        """Every signal by name, in the order of a log's columns."""
        return {**self.observations, **self.disturbances, **self.setpoints}

    @property
    def measurement_count(self) -> int:
        """The number of observations and disturbances, which precede the setpoints."""
        return len(self.observations) + len(self.disturbances)

    @property
    def setpoint_ranges(self) -> dict[str, tuple[float, float]]:
        """The (min, max) of each setpoint that states both."""
        ranges = {name: (spec.min, spec.max) for name, spec in self.setpoints.items()}
        return {
            name: (low, high)
            for name, (low, high) in ranges.items()
            if low is not None and high is not None
        }

    @property
    def previews(self) -> dict[str, int]:
        """The `preview` of each signal that has one, in the order of the signals."""
        specs = self.disturbances | self.setpoints
        return {name: spec.preview for name, spec in specs.items() if spec.preview}

    @property
    def clocks(self) -> dict[str, str]:
        """The `clock` of each disturbance that is one."""
        return {name: spec.clock for name, spec in self.disturbances.items() if spec.clock}

    @property
    def discrete_actions(self) -> dict[str, tuple[float, ...]]:
        """The `values` of each discrete action."""
        return {name: spec.values for name, spec in self.actions.items() if spec.values}

    @property
    def dwell_periods(self) -> np.ndarray:
        """[actions] The least number of periods between two changes. 1 without `min_dwell`."""
        ratios = [(spec.min_dwell or 0) / (self.period or 1) for spec in self.actions.values()]
        return np.array([max(1, math.ceil(ratio - _DWELL_TOLERANCE)) for ratio in ratios])

    @property
    def planning_keys(self) -> dict[str, str]:
        """The keys that a method must implement or refuse, each with the path of its first use.

        For example, `{"preview": "disturbances.price.preview"}`.
        """
        paths = {
            "constraints": [f"constraints.{name}" for name in self.constraints],
            "preview": [
                f"{'setpoints' if name in self.setpoints else 'disturbances'}.{name}.preview"
                for name in self.previews
            ],
            "values": [f"actions.{name}.values" for name in self.discrete_actions],
        }
        return {key: uses[0] for key, uses in paths.items() if uses}

    @property
    def low(self) -> np.ndarray:
        """[actions] The lower limits."""
        return np.array([action.min for action in self.actions.values()])

    @property
    def high(self) -> np.ndarray:
        """[actions] The upper limits."""
        return np.array([action.max for action in self.actions.values()])

    @cached_property
    def validity_formula(self) -> Formula | None:
        """The parsed `valid` rule."""
        return Formula(self.valid) if self.valid else None

    @cached_property
    def reward_column(self) -> str | None:
        """The column that records the reward, where no formula gives it."""
        name = self.reward.strip()
        words = set(re.findall(r"\w+", name))
        # A header's name may hold spaces and a unit, but no signal, function or leading sign.
        is_column_name = re.match(r"[^\W\d]", name) and (
            name.isidentifier() or not words & {*FUNCTIONS}
        )
        return name if is_column_name and not words & {*self.signals, *self.actions} else None

    @property
    def undeclared_actions(self) -> list[str]:
        """The actions in no `next` formula. The others act only through declared observations."""
        declared = {name for formula in self._next_formulas.values() for name in formula.names}
        return [name for name in self.actions if name not in declared]

    @property
    def reward_names(self) -> set[str]:
        return self._reward.names if self._reward else set()

    @property
    def failure_names(self) -> set[str]:
        return self._failure.names if self._failure else set()

    @property
    def constraint_names(self) -> set[str]:
        """The signals and actions in any constraint's rule."""
        return {name for spec in self.constraints.values() for name in spec.formula.names}

    @property
    def objective_names(self) -> set[str]:
        """The signals and actions in the reward or in a constraint."""
        return self.reward_names | self.constraint_names

    @property
    def differenced_names(self) -> set[str]:
        """The signals and actions under `change()` in the reward, `failure` or a constraint."""
        return {name for formula in self._formulas for name in formula.differenced_names}

    @property
    def uses_applied_actions(self) -> bool:
        """Whether the best action depends on the ones before it."""
        return (
            (self.has_history and bool(self.undeclared_actions))
            or any(action.max_step or action.min_dwell for action in self.actions.values())
            or any(formula.differenced_names & self.actions.keys() for formula in self._formulas)
            or bool(self.failure_names & self.actions.keys())
        )

    def compute_rewards(
        self, window: Window, action: Any, next_readings: Any, xp: ModuleType = np
    ) -> Any:
        """Return the reward of each transition, of shape [batch].

        Args:
            window: The rows up to the one in which `action` is chosen.
            action: Shape [batch, actions].
            next_readings: [batch, signals] The readings one period later.
            xp: The array namespace.
        """
        assert self._reward is not None, "this task's reward is recorded, not computed"
        rewards = self._reward(
            *self._bind_transition(self._reward, window, action, next_readings), xp
        )
        return rewards + xp.zeros_like(action[:, 0])  # Broadcasts a constant formula.

    def detect_failures(
        self, window: Window, action: Any, next_readings: Any, xp: ModuleType = np
    ) -> Any:
        """Return [batch] whether each transition ends in failure. See `compute_rewards`."""
        if self._failure is None:
            return xp.zeros_like(action[:, 0], dtype=bool)
        failed = self._failure.evaluate_condition(
            *self._bind_transition(self._failure, window, action, next_readings), xp
        )
        return failed if self._failure.names else xp.full(action.shape[:1], failed)

    def detect_violations(
        self, window: Window, action: Any, next_readings: Any, xp: ModuleType = np
    ) -> Any:
        """Return [batch, constraints] whether each transition violates each constraint.

        See `compute_rewards` for the arguments, and `Log.violations` for a whole log.
        """
        formulas = [constraint.formula for constraint in self.constraints.values()]
        if not formulas:
            return xp.zeros_like(action[:, :0], dtype=bool)
        is_met = [
            x.evaluate_condition(*self._bind_transition(x, window, action, next_readings), xp)
            for x in formulas
        ]
        return ~xp.stack(is_met, axis=1)

    def has_failed(self, window: Window, xp: ModuleType = np) -> Any:
        """Return [batch] whether the failure rule holds at the window's newest row."""
        if self._failure is None:
            return xp.zeros_like(window.applied[:, -1, 0], dtype=bool)
        values, previous_values = (
            self._bind_columns(self._failure, readings, readings, applied)
            for readings, applied in zip(*map(_get_last_two_rows, window), strict=True)
        )
        failed = self._failure.evaluate_condition(values, previous_values, xp)
        return failed if values else xp.full(window.applied.shape[:1], failed)

    def clip_action(self, action: Any, applied: Any, xp: ModuleType = np) -> Any:
        """Apply the rate limit `max_step`, and then the action limits, which take precedence.

        Args:
            action: [batch, actions] The requested action.
            applied: [batch, actions] The action now in force.
            xp: The array namespace.
        """
        max_steps = [spec.max_step or np.inf for spec in self.actions.values()]
        if np.isfinite(max_steps).any():
            max_step = np.asarray(max_steps, action.dtype)
            action = xp.minimum(xp.maximum(action, applied - max_step), applied + max_step)
        low, high = self.low.astype(action.dtype), self.high.astype(action.dtype)
        # Rounding to float32 must not widen the limits.
        low = np.where(low < self.low, np.nextafter(low, high), low)
        high = np.where(high > self.high, np.nextafter(high, low), high)
        return xp.minimum(xp.maximum(action, low), high)

    def build_next_readings(self, window: Window, observations: Any, xp: ModuleType = np) -> Any:
        """Return [batch, signals]: `observations`, then the window's disturbances and setpoints.

        Args:
            window: Its newest row gives the exogenous signals, which are held constant.
            observations: [batch, observations] The predicted next observations.
            xp: The array namespace.
        """
        exogenous = window.readings[:, -1, len(self.observations) :]
        return xp.concatenate([observations, exogenous], axis=1)

    def apply_next_formulas(
        self, readings: Any, action: Any, observations: Any, xp: ModuleType = np
    ) -> Any:
        """Return `observations`, with each one that has a `next` formula replaced by its value.

        Args:
            readings: [batch, signals] The current row.
            action: [batch, actions] The action chosen in that row.
            observations: [batch, observations] The predicted next observations.
            xp: The array namespace.
        """
        if not self._next_formulas:
            return observations
        columns = {name: observations[:, i] for i, name in enumerate(self.observations)}
        for name, formula in self._next_formulas.items():
            value = formula(self._bind_columns(formula, readings, readings, action), {}, xp)
            columns[name] = value + xp.zeros_like(action[:, 0])
        return xp.stack([*columns.values()], axis=1)

    @cached_property
    def _next_formulas(self) -> dict[str, Formula]:
        return {name: Formula(spec.next) for name, spec in self.observations.items() if spec.next}

    @cached_property
    def _reward(self) -> Formula | None:
        return None if self.reward_column else Formula(self.reward)

    @cached_property
    def _failure(self) -> Formula | None:
        return Formula(self.failure) if self.failure else None

    @property
    def _formulas(self) -> list[Formula]:
        rules = [constraint.formula for constraint in self.constraints.values()]
        return [formula for formula in (self._reward, self._failure, *rules) if formula]

    def _bind_transition(
        self, formula: Formula, window: Window, action: Any, next_readings: Any
    ) -> tuple[dict, dict]:
        """Return the formula's values for a transition, and its values one row earlier.

        Observations come from the next row, and all other names from the row of the action.
        """
        readings, previous_readings = _get_last_two_rows(window.readings)
        previous_values = self._bind_columns(
            formula, readings, previous_readings, window.applied[:, -1]
        )
        return self._bind_columns(formula, next_readings, readings, action), previous_values

    def _bind_columns(
        self, formula: Formula, observed: Any, exogenous: Any, action: Any
    ) -> dict[str, Any]:
        """Return a column of shape [batch] for each of the formula's names.

        Args:
            formula: The formula to evaluate.
            observed: [batch, signals] The source of the observations.
            exogenous: [batch, signals] The source of the disturbances and the setpoints.
            action: [batch, actions] The source of the actions.
        """
        sources = {
            name: (observed if name in self.observations else exogenous, i)
            for i, name in enumerate(self.signals)
        } | {name: (action, i) for i, name in enumerate(self.actions)}
        return {name: array[:, i] for name, (array, i) in sources.items() if name in formula.names}


def check_encoding(encoding: str | None) -> str | None:
    """Return `encoding` if it is None or names a text codec, and raise InputError otherwise."""
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except LookupError, ValueError:
        raise InputError(
            f"'{encoding}' is not a text encoding; give one such as utf-8, utf-16 or cp1252"
        ) from None
    return encoding


def is_same_period(period: float, reference: float) -> bool:
    """Return whether `period` is within the relative tolerance of `reference`."""
    return abs(period - reference) <= _PERIOD_TOLERANCE * reference


def _require_member(table: str, key: str, name: str, candidates: Collection[str]) -> None:
    """Raise `InputError` unless `name`, the value of `key` in `table`, is among `candidates`."""
    if name not in candidates:
        raise InputError(f"{table}: {build_unknown_name_error(key, name, candidates)}")


def _get_last_two_rows(rows: Any) -> tuple[Any, Any]:
    """Return the newest row of [batch, history, columns] and the previous one, if there is one."""
    return rows[:, -1], rows[:, -min(2, rows.shape[1])]
