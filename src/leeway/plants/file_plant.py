"""A plant from a user's Python file, with `reset` and `step` or with `make_env`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.errors import InputError, require_known
from leeway.plants.base import Outcome, Plant
from leeway.registry import import_user_file
from leeway.simulators.user_code import guard_user_code

type State = dict[str, np.ndarray]  # One array of shape [episodes, ...] per name.


def build_plant(path: Path, get_default_task: Callable[[], Task | None]) -> Plant:
    """Run the file at `path`, and return its plant.

    Args:
        path: A Python file, as docs/reference/own-plants.md describes.
        get_default_task: Is called if the file has `step` and no `TASK`.
    """
    module = import_user_file(path, "plant")
    if hasattr(module, "make_env"):
        from leeway.plants import gymnasium_plant  # Gymnasium is slow to import.

        return gymnasium_plant.build_factory_plant(module.make_env, path.name)
    if missing := [name for name in ("reset", "step") if not callable(getattr(module, name, None))]:
        raise InputError(
            f"The plant {path} has no function {missing[0]}. Define reset(count) and "
            "step(state, action), or make_env()."
        )
    task = getattr(module, "TASK", None) or get_default_task()
    if isinstance(task, str | Path):
        task = Task.load(path.parent / task)
    if not isinstance(task, Task):
        raise InputError(f"The plant {path} needs a task. Set TASK in it to a task file's path.")
    step_count = getattr(module, "STEPS", task.time_limit)
    if not isinstance(step_count, int) or step_count < 1:
        raise InputError(
            f"STEPS of the plant {path} is {step_count!r}. Set it to the number of periods in an "
            "episode."
        )
    task = task.model_copy(update={"time_limit": step_count})
    midpoint = dict(zip(task.actions, (task.low + task.high) / 2, strict=True))
    initial_action = getattr(module, "INITIAL_ACTION", {})
    require_known("action in INITIAL_ACTION", initial_action, task.actions)
    return Plant(
        path.name,
        task,
        partial(_FileEnv, module, path.name, task, midpoint | initial_action),
        resting_action=np.array([*(midpoint | initial_action).values()], float),
        takes_any_parameter=True,
    )


class _FileEnv:
    """A batch of episodes. Its state holds the task's signals and any hidden variables."""

    def __init__(
        self,
        module: ModuleType,
        name: str,
        task: Task,
        initial_action: dict[str, float],
        sweep: str | None,
        values: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._module, self._name, self._task, self._rng = module, name, task, rng
        self._state = self._call_function("reset", [*task.signals], len(values), len(values))
        if sweep:
            require_known(f"{name} state variable", [sweep], self._state)
            self._state[sweep] = values.astype(float)
        self.first_readings = self._stack_readings(self._state)
        applied = np.clip([*initial_action.values()], task.low, task.high)
        self._window = Window.from_initial_row(
            self.first_readings, np.tile(applied, (len(values), 1)), history=2
        )

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        task, window = self._task, self._window.select_batch(active_indices)
        reward_names = [task.reward_column] if task.reward_column else []
        output = self._call_function(
            "step",
            [*task.observations, *reward_names],
            len(actions),
            {name: column[active_indices] for name, column in self._state.items()},
            dict(zip(task.actions, actions.T.astype(float), strict=True)),
        )
        require_known(f"{self._name} state variable", output, [*self._state, *reward_names])
        for name in output.keys() & self._state.keys():
            if output[name].shape[1:] != self._state[name].shape[1:]:
                raise InputError(
                    f"step of the plant {self._name} returned rows of shape "
                    f"{output[name].shape[1:]} for '{name}'. Return those of reset, "
                    f"{self._state[name].shape[1:]}."
                )
            self._state[name][active_indices] = output[name]
        readings = self._stack_readings(self._state)[active_indices]
        for stored, rows in zip(self._window, window.append_row(readings, actions), strict=True):
            stored[active_indices] = rows
        transition = window, actions, readings
        rewards = output[reward_names[0]] if reward_names else task.compute_rewards(*transition)
        return Outcome(readings, rewards, task.detect_failures(*transition))

    def get_preview(self, active_indices: np.ndarray) -> np.ndarray | None:
        """Return the state's `NAME_preview` of each previewed signal. See `PreviewEnv`."""
        columns = []
        for name, count in self._task.previews.items():
            column = self._state.get(f"{name}_preview")
            if column is None or column.shape[1:] != (count,):
                raise InputError(
                    f"The task previews '{name}'. Return '{name}_preview' of shape (episodes, "
                    f"{count}) from reset and step of the plant {self._name}."
                )
            columns.append(column[active_indices])
        return np.hstack(columns) if columns else None

    def _stack_readings(self, state: State) -> np.ndarray:
        return np.column_stack([state[name] for name in self._task.signals])

    def _call_function(
        self, function_name: str, required_names: list[str], row_count: int, *arguments: Any
    ) -> State:
        """Call the file's function, and return its output as finite arrays of `row_count` rows."""
        with guard_user_code(self._name, int(self._rng.integers(2**32)), kind="plant"):
            output = getattr(self._module, function_name)(*arguments)
        prefix = f"{function_name} of the plant {self._name} returned"
        if not hasattr(output, "keys"):
            raise InputError(f"{prefix} a {type(output).__name__}. Return a dict of arrays.")
        if missing := [name for name in required_names if name not in output]:
            raise InputError(f"{prefix} no '{missing[0]}'. Return {', '.join(required_names)}.")
        columns = {}
        for name in output:
            try:
                column = np.array(output[name], float)
                shape = (row_count,) if name in required_names else (row_count, *column.shape[1:])
                columns[name] = np.broadcast_to(column, shape).copy()
            except TypeError, ValueError:
                raise InputError(
                    f"{prefix} neither a number nor {row_count} rows of numbers for '{name}'. "
                    "Return one row for each episode."
                ) from None
            if not np.isfinite(column).all():
                raise InputError(f"{prefix} NaN or infinity for '{name}'. Make it finite.")
        return columns
