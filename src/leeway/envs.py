"""Gymnasium registration of the built-in plants.

Importing this module registers each plant under an id such as `leeway/Tanks-v0`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from leeway.data.task import Task
from leeway.errors import InputError, require_known
from leeway.plants import BASE_PLANT_NAMES
from leeway.plants.registry import load_plant

_ID_SPELLINGS = {"halfcheetah": "HalfCheetah"}  # Where capitalizing the name is not enough.
_EPISODE_INDICES = np.zeros(1, int)  # The environment runs a batch of one episode.


class PlantEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """A built-in plant as a Gymnasium environment, in plant units.

    Args:
        plant: The plant's name.
        sweep: The name of the sweep that perturbs the plant, or None for the nominal plant.
        value: The value of the sweep's parameter. It is required if `sweep` is given.
        render_mode: Unused. The plants do not render.
    """

    def __init__(
        self,
        plant: str,
        sweep: str | None = None,
        value: float | None = None,
        render_mode: None = None,
    ) -> None:
        self._plant, self._sweep_arguments = load_plant(plant), (sweep, np.array([value or 0.0]))
        if sweep is not None:
            require_known(f"{plant} sweep", [sweep], self._plant.sweeps)
        if (sweep is None) != (value is None):
            raise InputError(
                f"A perturbed plant needs a sweep and a value, but got sweep={sweep!r} and "
                f"value={value!r}. Give both, or neither."
            )
        self.task = task = self._plant.task
        self.observation_space = Box(-np.inf, np.inf, (len(task.signals),))
        self.action_space = Box(task.low.astype(np.float32), task.high.astype(np.float32))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._env = self._plant.reset(*self._sweep_arguments, self.np_random)
        return self._env.first_readings[0].astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        actions = np.clip([action], self.task.low, self.task.high)
        readings, rewards, failures, _ = self._env.step(_EPISODE_INDICES, actions)
        return readings[0].astype(np.float32), float(rewards[0]), bool(failures[0]), False, {}


for _name in BASE_PLANT_NAMES:
    gymnasium.register(
        f"leeway/{_ID_SPELLINGS.get(_name, _name.capitalize())}-v0",
        f"{__name__}:PlantEnv",
        max_episode_steps=Task.load(_name).time_limit,
        kwargs={"plant": _name},
    )
