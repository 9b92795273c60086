"""The wrapper that calls a black-box simulator and validates its output.

A simulator may be inaccurate, and may also raise an exception or return invalid values.
"""

import hashlib
import inspect
import runpy
import time
from annotationlib import Format
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.registry import add_import_directory
from leeway.simulators.user_code import guard_user_code

ArraysByName = Mapping[str, np.ndarray]  # One array per signal or action name.
StepFunction = Callable[..., ArraysByName]

_PROBE_ROWS = 64  # Logged rows in a fingerprint. Changing it invalidates stored fingerprints.
# An output has diverged if it exceeds this multiple of max(1, largest input magnitude).
_MAX_GROWTH_FACTOR = 1e9


class SimulatorOutput(NamedTuple):
    readings: np.ndarray  # [batch, signals]: the next readings.
    rewards: np.ndarray | None  # [batch]. None if neither a formula nor the simulator gives them.


class Simulator:
    """A user's `step(state, action[, past])` function, with validation of every output.

    Args:
        name: The name that error messages use.
        step: Maps dicts of signal and action arrays to each observation's next value.
        task: The task that names the signals and actions.
        code: Identifies the source code in the fingerprint. The default is `name`.
    """

    def __init__(self, name: str, step: StepFunction, task: Task, code: str | None = None) -> None:
        self.name, self._step, self._task = name, step, task
        self._code_id = code or name
        # The annotations of `step` may use names that are imported only for type checking.
        signature = inspect.signature(step, annotation_format=Format.FORWARDREF)
        self._has_past_parameter = "past" in signature.parameters
        self._max_seconds_per_row = 0.0  # Over all calls so far. It extends the timeout.

    @classmethod
    def from_file(cls, path: Path, task: Task) -> Simulator:
        """Run the Python file at `path` and wrap its `step` function."""
        if not path.is_file():
            raise InputError(f"There is no simulator file {path}. Check the path.")
        # As when Python runs a script, the file may import modules from its directory.
        add_import_directory(path.resolve().parent)
        code = hashlib.sha256(path.read_bytes()).hexdigest()
        with guard_user_code(path.name, seed=0):
            step = runpy.run_path(str(path.absolute())).get("step")
        if not callable(step):
            raise InputError(f"{path} has no function step(state, action). Define one.")
        return cls(path.name, step, task, code)

    def step(self, window: Window, actions: np.ndarray, seed: int = 0) -> SimulatorOutput:
        """Simulate one period.

        Args:
            window: Readings of shape [batch, history, signals] and applied actions of shape
                [batch, history, actions], in plant units.
            actions: Shape [batch, actions], in plant units.
            seed: The seed of the global random generators during the call.

        Raises:
            InputError: If the simulator raises, times out or returns invalid values.
        """
        task = self._task
        state = _split_columns(task.signals, window.readings[:, -1])
        past_argument, hint = {}, ""
        if self._has_past_parameter:
            past = _split_columns(task.signals, window.readings) | _split_columns(
                task.actions, window.applied
            )
            past_argument = {"past": past}
            hint = f" `past` holds {window.readings.shape[1]} rows; the task's history sets that."
        start_time = time.perf_counter()
        with guard_user_code(self.name, seed, hint, self._max_seconds_per_row * len(actions)):
            output = self._step(state, _split_columns(task.actions, actions), **past_argument)
        self._max_seconds_per_row = max(
            self._max_seconds_per_row, (time.perf_counter() - start_time) / len(actions)
        )
        if not hasattr(output, "keys"):
            raise InputError(
                f"The simulator {self.name} returned a {type(output).__name__}. Return a dict "
                "with each observation's next value."
            )
        columns = [self._validate_column(output, name, len(actions)) for name in task.observations]
        max_input = max(np.abs(window.readings).max(), np.abs(actions).max(), 1)
        for name, column in zip(task.observations, columns, strict=True):
            if np.abs(column).max() / _MAX_GROWTH_FACTOR > max_input:
                raise InputError(
                    f"The simulator {self.name} returned {np.abs(column).max():.3g} for '{name}', "
                    f"for inputs up to {max_input:.3g}. Make it stable within the actions' limits."
                )
        next_readings = task.build_next_readings(window, np.column_stack(columns))
        if task.reward_column is None:
            rewards = {"reward": task.compute_rewards(window, actions, next_readings)}
            return SimulatorOutput(
                next_readings, self._validate_column(rewards, "reward", len(actions))
            )
        if task.reward_column in output:
            return SimulatorOutput(
                next_readings, self._validate_column(output, task.reward_column, len(actions))
            )
        return SimulatorOutput(next_readings, None)

    def compute_fingerprint(self, log: Log) -> dict[str, Any]:
        """Run the simulator on logged rows and return its identity, which is stored with a run.

        The code hash alone would miss a changed import or closure, so the identity includes the
        mean absolute change of each signal, unless the outputs are stochastic.
        """
        rows = np.linspace(0, len(log) - 1, _PROBE_ROWS).astype(int)
        first, second = (
            self.step(log.get_windows(rows), log.actions[rows]).readings for _ in range(2)
        )
        mean_changes = np.abs(first - log.readings[rows]).mean(axis=0)
        response = (
            [f"{change:.4g}" for change in mean_changes] if np.array_equal(first, second) else None
        )
        return {"code": self._code_id, "response": response}

    def _validate_column(self, output: ArraysByName, name: str, row_count: int) -> np.ndarray:
        """Return `output[name]` as a finite float32 array of shape [row_count]."""
        prefix = f"The simulator {self.name} returned"
        if name not in output:
            raise InputError(f"{prefix} no '{name}'. Return each observation's next value.")
        try:
            with np.errstate(over="ignore"):
                values = np.asarray(output[name]).astype(np.float32, casting="same_kind")
        except TypeError, ValueError:
            raise InputError(f"{prefix} no real numbers for '{name}'. Return an array.") from None
        if values.shape != (row_count,):
            raise InputError(
                f"{prefix} shape {values.shape} for '{name}'. Return shape ({row_count},)."
            )
        if not np.isfinite(values).all():
            nonfinite_count = (~np.isfinite(values)).sum()
            raise InputError(
                f"{prefix} NaN or infinity for '{name}' in {nonfinite_count} of {row_count} "
                "rows. Make it finite for any action within the limits."
            )
        return values


def _split_columns(names: Mapping[str, Any], values: np.ndarray) -> dict[str, np.ndarray]:
    """Split the last axis of `values` by name into copies, which the simulator may modify."""
    return {name: values[..., i].astype(float) for i, name in enumerate(names)}
