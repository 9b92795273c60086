"""`FieldCase`: one simulated plant with its logging controller, its historian and its truth."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Plant, Policy
from leeway.plants.field.dynamics import Perturbation
from leeway.plants.field.historian import Historian
from leeway.plants.field.pid import PidLoop, build_pid_policy
from leeway.plants.field.simulation import FieldEnv, Process, Simulation, run_policies
from leeway.plants.sweeps import Sweep
from leeway.readers import d4rl

SWEEPS = {
    "gain": Sweep("relative change of the process gain", (-0.3, -0.15, 0.0, 0.2, 0.4)),
    "dead-time": Sweep("relative change of the dead times", (-0.3, 0.0, 0.15, 0.3)),
    "lag": Sweep("relative change of the time constants", (-0.25, 0.0, 0.2, 0.4)),
    "stiction": Sweep("added stiction, as a fraction of the range", (0.0, 0.005, 0.01)),
    "load": Sweep("relative change of the unmeasured loads", (0.0, 0.25, 0.5)),
}
_LOG_STREAM = 1  # Distinguishes the log's random stream from the case's other streams.
_BUMPS_PER_SPELL = 4


class TrueResponse(NamedTuple):
    """One input's effect on one output at the resting point, in plant units and seconds."""

    input: str
    output: str
    gain: float  # Per second if `integrating`.
    dead_time: float  # The transport delay, without the sampling delay.
    time_constant: float  # From the end of the dead time to 63% of the final value, or slope.
    integrating: bool


class ManualOperation(NamedTuple):
    """The spells in which an operator holds one loop's action and bumps it."""

    rate: float = 0  # Spells per period.
    period_count: int = 0  # The length of a spell.
    bump_size: float = 0  # The largest bump, as a fraction of the action's range.
    # [loops] A spell ends early at this error, in plant units.
    max_errors: np.ndarray | float = np.inf


class Record(NamedTuple):
    """One continuous run. Row t of the actions is chosen at row t of the readings."""

    readings: np.ndarray  # [rows + 1, signals], as stored.
    actions: np.ndarray  # [rows, actions], as stored.
    live_readings: np.ndarray  # [rows + 1, signals], as the controller read them.
    live_actions: np.ndarray  # [rows, actions]
    is_manual: np.ndarray  # [rows, actions]


@dataclass(frozen=True, eq=False)
class FieldCase:
    """A simulated plant. A method under test may see only `task` and `record_log()`."""

    family: str
    seed: int
    process: Process
    true_loops: tuple[PidLoop, ...]
    episode_length: int  # Periods.
    historian: Historian = field(default_factory=Historian)
    manual_operation: ManualOperation = field(default_factory=ManualOperation)
    description: dict[str, Any] = field(default_factory=dict)  # The drawn features, as JSON values.

    @property
    def name(self) -> str:
        return f"field:{self.family}:{self.seed}"

    @property
    def task(self) -> Task:
        """The task as an engineer would write it, with nothing about the dynamics."""
        return self.process.task

    @cached_property
    def pid_policy(self) -> Policy:
        """The logging controller."""
        return build_pid_policy(self.process, self.true_loops)

    @cached_property
    def plant(self) -> Plant:
        """The plant with live sensors, whose episodes start at rest."""
        return Plant(
            self.name,
            self.task.model_copy(update={"time_limit": self.episode_length}),
            partial(FieldEnv, self.process, self.episode_length),
            SWEEPS,
            {"pid": self.pid_policy},
            resting_action=self.process.resting_actions,
        )

    @cached_property
    def true_responses(self) -> list[TrueResponse]:
        """Every action's and disturbance's effect on every observation."""
        task, period = self.task, self.task.period or 1
        return [
            TrueResponse(
                name,
                output,
                float(x.gain * scale / (period if x.is_integrating else 1)),
                x.dead_time * period,
                x.time_constant * period,
                x.is_integrating,
            )
            for output, row, scales in zip(
                task.observations, self.process.dynamics.linearize(), self._gain_scales, strict=True
            )
            for name, x, scale in zip([*task.actions, *task.disturbances], row, scales, strict=True)
        ]

    def compute_step_responses(self, period_count: int) -> np.ndarray:
        """Return the linearized unit step responses 1, 2, ... periods after the step.

        The shape is [period_count, observations, actions + disturbances], in plant units.
        """
        channels = self.process.dynamics.linearize()
        responses = [[x.compute_step_response(period_count) for x in row] for row in channels]
        return np.moveaxis(np.array(responses), -1, 0) * self._gain_scales

    @property
    def _gain_scales(self) -> np.ndarray:
        """[observations, actions + disturbances] From gains in ranges to gains in plant units."""
        outputs, disturbances = np.split(self.process.measurement_spans, [self.process.loop_count])
        return outputs[:, None] / np.r_[self.process.action_spans, disturbances]

    def create_generator(self, *stream: int) -> np.random.Generator:
        """Return a generator that depends only on the case's name and on `stream`."""
        return np.random.default_rng([*stream, *self.name.encode()])

    def record_log(self, row_count: int = 10_000, seed: int = 0) -> Log:
        """Return one continuous record, as the historian stores it. `seed` selects another one."""
        record = self.record_run(row_count, seed)
        arrays = {
            "observations": record.readings[:-1],
            "next_observations": record.readings[1:],
            "actions": record.actions,
            "previous_actions": np.r_[self.process.resting_actions[None], record.actions[:-1]],
        }
        ends = {"terminals": np.zeros(row_count, bool), "timeouts": np.zeros(row_count, bool)}
        return d4rl.from_arrays(
            {key: array.astype(np.float32) for key, array in arrays.items()} | ends, self.task
        )

    def record_run(self, row_count: int = 10_000, seed: int = 0) -> Record:
        """Return the run of `record_log` in float64, with the live signals and the loops' modes."""
        process, rng = self.process, self.create_generator(_LOG_STREAM, seed)
        scenario = process.conditions.sample_scenario(row_count, 1, process.loop_count, rng)
        simulation = Simulation(
            process, scenario, Perturbation.from_sweeps([None], [0]), np.zeros(1, int)
        )
        operator = _Operator(self, row_count, rng)
        trajectory = run_policies(simulation, [(operator.compute_actions, row_count)], history=2)
        live_readings, live_applied = trajectory.readings[0], trajectory.applied[0]
        rows, count = np.hstack([live_readings, live_applied]), self.task.measurement_count
        if self.historian.has_own_noise:
            noise = process.conditions.noise_std * rng.standard_normal((row_count + 1, count))
            rows[:, :count] += process.measurement_spans * (noise - scenario.noise[:, 0])
        readings, applied = np.hsplit(self.historian.store_rows(rows), [live_readings.shape[1]])
        readings[:, :count] = readings[:, :count].clip(*process.measurement_ranges)
        actions = applied[1:].clip(self.task.low, self.task.high)
        return Record(readings, actions, live_readings, live_applied[1:], operator.is_manual)


class _Operator:
    """Runs the logging controller on one episode, and overrides it in manual spells."""

    def __init__(self, case: FieldCase, row_count: int, rng: np.random.Generator) -> None:
        manual, count = case.manual_operation, case.process.loop_count
        self._policy, self._index = case.pid_policy, 0
        self._max_errors = np.broadcast_to(manual.max_errors, count)
        self.is_manual = np.zeros((row_count, count), bool)
        self._moves = np.zeros((row_count, count))
        length, spell_count = manual.period_count, round(manual.rate * row_count)
        for spell in range(spell_count):
            start = int((spell + rng.uniform(0.1, 0.9)) * (row_count - length) / spell_count)
            loop = rng.integers(count)
            self.is_manual[start : start + length, loop] = True
            rows = start + np.sort(rng.choice(length, _BUMPS_PER_SPELL, replace=False))
            levels = manual.bump_size * rng.uniform(-1, 1, _BUMPS_PER_SPELL)
            self._moves[rows, loop] = case.process.action_spans[loop] * np.diff(levels, prepend=0)

    def compute_actions(self, window: Window, rng: np.random.Generator | None) -> np.ndarray:
        actions, index = self._policy(window, rng), self._index
        self._index += 1
        for loop in self.is_manual[index].nonzero()[0]:
            row, modes = window.readings[0, -1], self.is_manual[index:, loop]
            if abs(row[loop] - row[loop - actions.shape[1]]) > self._max_errors[loop]:
                modes[: np.argmin(np.r_[modes, False])] = False
            else:
                actions[0, loop] = window.applied[0, -1, loop] + self._moves[index, loop]
        return actions
