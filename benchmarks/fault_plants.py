"""The plants, sensors and PI controllers of the sensor fault campaign."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from leeway import Controller, Log
from leeway.data.window import Window
from leeway.evaluation.collection import collect_log
from leeway.exporting.onnx_export import export_controller
from leeway.methods import METHODS
from leeway.plants.base import BatchedEnv, Outcome, Plant, Sweep
from leeway.plants.process import sample_step_changes
from leeway.plants.registry import load_plant
from leeway.training.stage import Problem
from tests import level_loop

# Maps the new and the last reported readings, each [episodes, measurements], to those reported.
SensorModel = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LEVEL_SETPOINT_HALF_RANGE = 5  # Percent.
_MAX_GAIN_FACTOR = 2.5  # At dial 1, as a multiple of the logged PI controller's gain.


class _LevelEnv:
    def __init__(
        self, setpoint_half_range: float, values: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._loop = level_loop.LevelLoop(len(values), rng, 0.02 * (1 + values))
        self._setpoint_half_range, self._rng = setpoint_half_range, rng
        self._setpoints = np.full(len(values), level_loop.NOMINAL)
        self._applied = self._setpoints[:, None]
        self.first_readings = self._readings = self._loop.read_sensors(self._setpoints)

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        window = Window.from_initial_row(
            self._readings[active_indices], self._applied[active_indices], history=1
        )
        self._applied = self._applied.copy()
        self._applied[active_indices] = actions
        self._loop.apply_action(self._applied)
        self._setpoints = sample_step_changes(
            self._setpoints, level_loop.NOMINAL, self._setpoint_half_range, self._rng
        )
        self._readings = self._loop.read_sensors(self._setpoints)
        transition = window, actions, self._readings[active_indices]
        return Outcome(
            transition[2],
            level_loop.TASK.compute_rewards(*transition),
            level_loop.TASK.detect_failures(*transition),
        )


def load_process_plant(name: str) -> Plant:
    """Return `tanks`, `exchanger` or `level`. The suffix `:steady` holds the setpoints constant."""
    if not name.startswith("level"):
        return load_plant(name)
    setpoint_half_range = 0 if name.endswith(":steady") else _LEVEL_SETPOINT_HALF_RANGE
    return Plant(
        "level",
        level_loop.TASK.model_copy(update={"time_limit": 500}),
        lambda sweep, values, rng: _LevelEnv(setpoint_half_range, values, rng),
        {"gain": Sweep("relative change of the integrator's gain", (-0.5, -0.25, 0.5, 1.0))},
        {"pi": lambda window, rng: level_loop.compute_pi_action(window)},
        resting_action=level_loop.NOMINAL,
    )


def make_quantizer(resolution: float) -> SensorModel:
    """Return a sensor model that rounds to multiples of `resolution`."""
    return lambda readings, reported: (readings / resolution).round() * resolution


def make_deadband_filter(deadband: float) -> SensorModel:
    """Return a sensor model that reports only changes larger than `deadband`."""
    return lambda readings, reported: np.where(
        np.abs(readings - reported) > deadband, readings, reported
    )


class _SensorModelEnv:
    def __init__(self, env: BatchedEnv, sensor: SensorModel, measurement_count: int) -> None:
        self._env, self._sensor = env, sensor
        self._columns = slice(measurement_count)
        self.first_readings = env.first_readings.copy()
        measurements = self.first_readings[:, self._columns]
        measurements[:] = self._reported = sensor(measurements, measurements + np.inf)

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        outcome = self._env.step(active_indices, actions)
        readings = outcome.readings.copy()
        reported = self._sensor(readings[:, self._columns], self._reported[active_indices])
        readings[:, self._columns] = self._reported[active_indices] = reported
        return outcome._replace(readings=readings)


def add_sensor_model(plant: Plant, sensor: SensorModel) -> Plant:
    """Return `plant` with every measurement passed through `sensor`."""
    return replace(
        plant,
        reset=lambda *args: _SensorModelEnv(
            plant.reset(*args), sensor, plant.task.measurement_count
        ),
    )


def record_pi_log(plant: Plant, seed: int, row_count: int = 10_000) -> Log:
    """Return a log of the plant's own PI controller."""
    return collect_log(plant, plant.policies["pi"], 2, row_count, epsilon=0, noise=0, seed=seed)


def export_pi_controller(plant: Plant, log: Log, path: Path, history: int = 4) -> Controller:
    """Export the plant's PI law with the guards that `log` gives. The dial raises its gain.

    This takes seconds, where training takes minutes.
    """
    problem = Problem.from_log(log.with_history(history), None)
    task, normalizer = problem.log.task, problem.normalizer
    # The law is linear in the last two rows, so small probes give its coefficients.
    probes = np.eye(2 * len(task.signals)).reshape(-1, 2, len(task.signals))
    midpoint = np.tile((task.low + task.high) / 2, (len(probes), 2, 1))
    coefficients = plant.policies["pi"](Window(probes, midpoint), None) - midpoint[:, 0]

    def policy(state: jnp.ndarray, dial: jnp.ndarray) -> jnp.ndarray:
        readings, applied = normalizer.decode_state(state, 2)
        move = readings.reshape(readings.shape[0], -1) @ coefficients
        return normalizer.normalize_action(
            applied[:, -1] + (1 + (_MAX_GAIN_FACTOR - 1) * dial[:, None]) * move
        )

    method = replace(METHODS["bc"], build_policy=lambda state: policy, has_dial=True)
    path.write_bytes(export_controller(method, None, problem))
    return Controller(path)
