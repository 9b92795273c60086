"""The Industrial Benchmark as a plant, with its three behavior policies."""

from functools import partial

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Outcome, Plant, Policy, Scoring, make_grid
from leeway.plants.industrial_equations import Noise, State, step_dynamics
from leeway.plants.sweeps import Sweep

_SETPOINT = 70.0
# The normalization that the optimized policy was fitted with, in the task's signal order.
_MEANS = np.array([48.75, 50.53, 49.45, 37.51, 166.33, 55.0])
_STDS = np.array([12.31, 29.91, 29.22, 31.17, 139.44, 28.72])


class _IndustrialEnv:
    """The benchmark has no failure condition, so every episode is active at every step."""

    def __init__(
        self, task: Task, sweep: str | None, values: np.ndarray, rng: np.random.Generator
    ) -> None:
        episode_count = len(values)
        self._task, self._rng = task, rng
        self._drift = _SetpointDrift(values, rng) if sweep == "drift" else None
        self._state = State.from_setpoint(
            values if sweep == "setpoint" else np.full(episode_count, _SETPOINT)
        )
        self.first_readings = self._advance_state(np.zeros((episode_count, 3)))

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        next_readings = self._advance_state(actions)
        rewards = self._task.compute_rewards(
            Window(next_readings[:, None], actions[:, None]), actions, next_readings
        )
        return Outcome(next_readings, rewards, np.zeros(len(active_indices), bool))

    def _advance_state(self, actions: np.ndarray) -> np.ndarray:
        state = self._state
        if self._drift:
            state = state._replace(setpoint=self._drift.advance_setpoint(state.setpoint))
        self._state = state = step_dynamics(state, actions, Noise.sample(len(actions), self._rng))
        return np.column_stack([*state.steerings, state.fatigue, state.consumption, state.setpoint])


class _SetpointDrift:
    """Setpoint ramps of random length and slope. One ramp in ten has zero slope."""

    def __init__(self, max_slope: np.ndarray, rng: np.random.Generator) -> None:
        self._max_slope, self._rng = max_slope, rng
        self._slope, self._remaining_steps = np.zeros((2, len(max_slope)))

    def advance_setpoint(self, setpoint: np.ndarray) -> np.ndarray:
        slope_sample, flat_sample, reversal_sample = self._rng.random((3, len(setpoint)))
        has_ramp_ended = self._remaining_steps == 0
        lengths = self._rng.integers(1, 100, len(setpoint))
        self._remaining_steps = np.where(has_ramp_ended, lengths, self._remaining_steps) - 1
        self._slope = np.where(
            has_ramp_ended, (2 * slope_sample - 1) * (flat_sample >= 0.1), self._slope
        )
        unclipped = setpoint + self._max_slope * self._slope
        self._slope[(np.abs(unclipped - 50) > 50) & (reversal_sample > 0.5)] *= -1
        return np.clip(unclipped, 0, 100)


def _compute_proportional_action(
    level: float, window: Window, rng: np.random.Generator | None
) -> np.ndarray:
    return np.clip(level - window.readings[:, -1, :3], -1, 1)


def _compute_optimized_action(window: Window, rng: np.random.Generator | None) -> np.ndarray:
    """Apply Hein et al.'s genetic-programming policy. An index is a lag in steps."""
    recent = (window.readings[:, :-7:-1] - _MEANS) / _STDS
    velocity, _, shift, fatigue, _, setpoint = recent.T
    changes = (
        -velocity[5] - 0.91,
        2 * fatigue[3] - setpoint[0] + 1.43,
        -3.48 * shift[3] - shift[4] + 2 * setpoint[0] + 0.81,
    )
    return np.clip(np.column_stack(changes), -1, 1)


def build_plant(name: str) -> Plant:
    task = Task.load(name)
    sweeps = {
        "setpoint": Sweep("setpoint", make_grid(10, 10, 100)),
        "drift": Sweep("maximum setpoint drift per step", make_grid(0, 0.25, 1)),
    }
    policies: dict[str, Policy] = {
        "bad": partial(_compute_proportional_action, 100),
        "mediocre": partial(_compute_proportional_action, 25),
        "optimized": _compute_optimized_action,
    }
    scoring = Scoring(discount=0.97, steps=100)
    return Plant(name, task, partial(_IndustrialEnv, task), sweeps, policies, scoring)
