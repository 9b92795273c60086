"""Batched simulation of a process in plant units: valves, dynamics, loads and live sensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.data.preview import get_preview_layout
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import EpisodeWindow, Outcome, Policy
from leeway.plants.field.dynamics import Dynamics, Perturbation
from leeway.plants.field.scenario import Conditions, Scenario
from leeway.plants.process import build_outcome


@dataclass(frozen=True, eq=False)
class Process:
    """A plant's physics and instruments. Loop i has observation i, setpoint i and action i."""

    task: Task
    dynamics: Dynamics
    conditions: Conditions
    measurement_ranges: np.ndarray  # [2, measurements]: where each sensor saturates.
    resting_measurements: np.ndarray  # [measurements]
    resting_actions: np.ndarray  # [actions]
    # A valve moves once its demand is more than `stiction` away, as a fraction of its range. It
    # then slips by the fraction `slip_ratio` of that band, and stays short by the rest.
    stiction: np.ndarray | float = 0
    slip_ratio: float = 0.5

    @property
    def loop_count(self) -> int:
        return len(self.resting_actions)

    @cached_property
    def measurement_spans(self) -> np.ndarray:
        return np.ptp(self.measurement_ranges, axis=0)

    @cached_property
    def action_spans(self) -> np.ndarray:
        return self.task.high - self.task.low


class Simulation:
    """A batch of episodes that starts at rest. `readings` is its newest row, [batch, signals]."""

    def __init__(
        self,
        process: Process,
        scenario: Scenario,
        perturbation: Perturbation,
        episode_indices: np.ndarray,
    ) -> None:
        """Batch element i has element i of `perturbation` and episode `episode_indices[i]`."""
        loop_count, task = process.loop_count, process.task
        self._process, self._scenario, self._episodes = process, scenario, episode_indices
        self._step_dynamics = process.dynamics.create_stepper(perturbation)
        self._load_factor = 1 + perturbation.load[:, None]
        self._stiction = process.stiction + perturbation.stiction[:, None]
        self._has_stiction = process.dynamics.has_valves and self._stiction.any()
        self._positions = np.zeros((len(episode_indices), loop_count))
        self._limits = task.low, task.high
        self._has_rate_limit = any(action.max_step for action in task.actions.values())
        # The readings if the outputs were at rest and had no load: [periods, episodes, signals].
        measurements = scenario.noise.copy()
        measurements[..., loop_count:] += scenario.disturbances
        columns = np.r_[: task.measurement_count, :loop_count]
        self._base_readings = process.resting_measurements[columns] + process.measurement_spans[
            columns
        ] * np.concatenate([measurements, scenario.setpoints], axis=-1)
        self._sensor_low, self._sensor_high = process.measurement_ranges[:, columns]
        self._index, self._preview_layout = 0, get_preview_layout(task)
        self.applied = np.tile(process.resting_actions, (len(episode_indices), 1))
        self.readings = self._read_sensors(self._positions)

    def get_preview(self) -> np.ndarray | None:
        """Return [batch, preview size], or None if the task has no preview.

        A forecast's error grows with the square root of its lead.
        """
        columns, leads = self._preview_layout
        if not len(columns):
            return None
        periods = np.minimum(self._index + leads, len(self._base_readings) - 1)
        preview = self._base_readings[periods, :, columns]
        if (errors := self._scenario.forecast_errors) is not None:
            preview += errors[periods, :, columns] * np.sqrt(leads / leads.max())[:, None]
        return preview.T[self._episodes]

    def advance_period(self, actions: np.ndarray) -> None:
        """Apply `actions`, [batch, actions], within their limits, and update `readings`."""
        process, scenario, index = self._process, self._scenario, self._index
        if self._has_rate_limit:
            actions = process.task.clip_action(actions.astype(float), self.applied)
        self.applied = np.minimum(np.maximum(actions, self._limits[0]), self._limits[1])
        positions = (self.applied - process.resting_actions) / process.action_spans
        if self._has_stiction:
            force = positions - self._positions
            shortfall = np.copysign((1 - process.slip_ratio) * self._stiction, force)
            is_moving = np.abs(force) > self._stiction
            positions = np.where(is_moving, positions - shortfall, self._positions)
            self._positions = positions
        inputs = positions + self._load_factor * scenario.input_loads[index].take(self._episodes, 0)
        if scenario.disturbances.size:
            disturbances = scenario.disturbances[index].take(self._episodes, 0)
            inputs = np.concatenate([inputs, disturbances], axis=1)
        self._index += 1
        self.readings = self._read_sensors(self._step_dynamics(inputs))

    def _read_sensors(self, outputs: np.ndarray) -> np.ndarray:
        count, index = outputs.shape[1], self._index
        loads = self._load_factor * self._scenario.output_loads[index].take(self._episodes, 0)
        readings = self._base_readings[index].take(self._episodes, 0)
        readings[:, :count] += self._process.measurement_spans[:count] * (outputs + loads)
        return np.minimum(np.maximum(readings, self._sensor_low), self._sensor_high)


class Trajectory(NamedTuple):
    """The rows of a batch of episodes. A failure does not end an episode."""

    readings: np.ndarray  # [batch, rows, signals]
    applied: np.ndarray  # [batch, rows, actions]: the action in force when the row was read.


def run_policies(
    simulation: Simulation, phases: list[tuple[Policy, int]], history: int
) -> Trajectory:
    """Run each (policy, period count) of `phases` in turn, on windows of `history` rows.

    The result has the initial row, and then one row for each period.
    """
    row_count = history + sum(period_count for _, period_count in phases)
    readings, applied = Window.from_initial_row(simulation.readings, simulation.applied, row_count)
    states: dict[Policy, np.ndarray] = {}
    end = history
    for policy, period_count in phases:
        for _ in range(period_count):
            window = Window(readings[:, end - history : end], applied[:, end - history : end])
            window = EpisodeWindow.from_window(window, states, simulation.get_preview())
            simulation.advance_period(policy(window, None))
            readings[:, end], applied[:, end] = simulation.readings, simulation.applied
            end += 1
    return Trajectory(readings[:, history - 1 :], applied[:, history - 1 :])


class FieldEnv:
    """A `BatchedEnv` of a process. Its scenario depends only on `rng` and the batch size."""

    def __init__(
        self,
        process: Process,
        period_count: int,
        sweep: str | None,
        values: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        count = len(values)
        scenario = process.conditions.sample_scenario(period_count, count, process.loop_count, rng)
        perturbation = Perturbation.from_sweeps([sweep] * count, values.tolist())
        self._task = process.task
        self._simulation = Simulation(process, scenario, perturbation, np.arange(count))
        self.first_readings = self._simulation.readings

    def get_preview(self, active_indices: np.ndarray) -> np.ndarray | None:
        preview = self._simulation.get_preview()
        return None if preview is None else preview[active_indices]

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        simulation = self._simulation
        window = Window.from_initial_row(
            simulation.readings[active_indices], simulation.applied[active_indices], history=1
        )
        all_actions = simulation.applied.copy()
        all_actions[active_indices] = actions
        simulation.advance_period(all_actions)
        applied, readings = simulation.applied[active_indices], simulation.readings[active_indices]
        return build_outcome(self._task, window, applied, readings)
