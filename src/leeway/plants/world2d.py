"""LION's 2D world: the action displaces a point, and the reward peaks at (3, 6)."""

from collections.abc import Mapping

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Outcome, Plant, make_grid
from leeway.plants.sweeps import Sweep

SIZE = 10
GOALS = np.array([[2.5, 2.5], [7.5, 7.5]])


class _World2dEnv:
    def __init__(self, sweep: str | None, values: np.ndarray, rng: np.random.Generator) -> None:
        self._task = Task.load("world2d")
        self._wind = np.outer(values if sweep else np.zeros_like(values), [1, 0])
        self.first_readings = rng.uniform(0, SIZE, (len(values), 2))
        self._positions = self.first_readings.copy()

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        window = Window.from_initial_row(self._positions[active_indices], actions, history=1)
        next_positions = (
            self._positions[active_indices] + np.clip(actions, -1, 1) + self._wind[active_indices]
        )
        self._positions[active_indices] = next_positions
        return Outcome(
            next_positions,
            self._task.compute_rewards(window, actions, next_positions),
            np.zeros(len(active_indices), bool),
        )


def move_to_nearest_goal(window: Window, rng: np.random.Generator | None) -> np.ndarray:
    """Move toward the nearer of `GOALS`. Neither goal is at the reward's peak."""
    offsets = GOALS - window.readings[:, -1, None]
    nearest_offset = offsets[
        np.arange(len(offsets)), np.linalg.norm(offsets, axis=2).argmin(axis=1)
    ]
    return nearest_offset / np.maximum(
        1, np.ceil(np.abs(nearest_offset).max(axis=1, keepdims=True))
    )


def drifting_step(
    state: Mapping[str, np.ndarray], action: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Step a mismatched simulator, which adds a drift of (0.2, -0.1)."""
    return {"x": state["x"] + action["dx"] + 0.2, "y": state["y"] + action["dy"] - 0.1}


def build_plant(name: str) -> Plant:
    wind = Sweep("drift along x, per step", make_grid(-0.4, 0.1, 0.4))
    return Plant(
        name,
        Task.load(name),
        _World2dEnv,
        {"wind": wind},
        {"goals": move_to_nearest_goal},
    )
