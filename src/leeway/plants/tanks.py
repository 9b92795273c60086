"""Johansson's quadruple-tank process (2000), at its minimum-phase operating point.

Each pump feeds one lower tank, and the upper tank that drains into the other. Only the lower
levels are measured. Lengths are in centimetres.
"""

from functools import partial

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Outcome, Plant, make_grid
from leeway.plants.process import build_outcome, build_pi_policy, sample_step_changes
from leeway.plants.sweeps import Sweep

_TANK_AREAS = np.array([28.0, 32.0, 28.0, 32.0])  # cm².
_OUTLET_AREAS = np.array([0.071, 0.057, 0.071, 0.057])  # cm².
_PUMP_GAINS = np.array([3.33, 3.35])  # cm³/s per volt.
_SPLITS = np.array([0.7, 0.6])  # The fraction of each pump's flow that enters its lower tank.
_GRAVITY = 981  # cm/s².
_NOMINAL_VOLTAGE = 3.0
_PERIOD = 5  # Seconds.
_NOISE_STD = 0.03  # cm.
_SETPOINT_HALF_RANGE = 2  # cm.
_LOAD_HALF_RANGE = 2  # cm³/s, a fifth of a pump's nominal flow.

SWEEPS = {
    "pump-gain": Sweep("relative change of both pumps' flow", make_grid(-0.4, 0.1, 0.4)),
    "outlet": Sweep("relative change of the lower outlets' area", make_grid(-0.3, 0.1, 0.3)),
    "split": Sweep("change of the flow fraction to the lower tanks", make_grid(-0.1, 0.05, 0.2)),
    "leak": Sweep("flow lost from the first tank, cm³/s", make_grid(0, 1, 4)),
    "pump-lag": Sweep("the pumps' time constant, s", make_grid(0, 1, 5)),
}


def _compute_inflows(flows: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return the pumped flow into each tank, [..., 4], given pump `flows` of shape [..., 2]."""
    return np.concatenate([splits * flows, ((1 - splits) * flows)[..., ::-1]], axis=-1)


def _compute_outflows(levels: np.ndarray, outlet_areas: np.ndarray) -> np.ndarray:
    """Return each tank's outflow by Torricelli's law."""
    return outlet_areas * np.sqrt(2 * _GRAVITY * np.maximum(levels, 0))


def _compute_steady_state_levels() -> np.ndarray:
    throughput = _compute_inflows(_PUMP_GAINS * _NOMINAL_VOLTAGE, _SPLITS)
    throughput[:2] += throughput[2:]
    return np.square(throughput / _OUTLET_AREAS) / (2 * _GRAVITY)


class _TanksEnv:
    """Episodes start at the nominal steady state, so a perturbation acts as a step change."""

    def __init__(
        self,
        task: Task,
        setpoint_half_range: float,
        load_half_range: float,
        sweep: str | None,
        values: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._task, self._setpoint_half_range, self._rng = task, setpoint_half_range, rng
        self._perturbations = {name: values[:, None] * (name == sweep) for name in SWEEPS}
        self._levels = np.tile(_compute_steady_state_levels(), (len(values), 1))
        self._setpoints = self._levels[:, :2].copy()
        self._load_half_range, self._loads = load_half_range, np.zeros_like(self._setpoints)
        self._pump_speeds = np.full_like(self._setpoints, _NOMINAL_VOLTAGE)
        self._applied = self._pump_speeds.copy()
        self.first_readings = self._readings = self._read_sensors()

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        window = Window.from_initial_row(
            self._readings[active_indices], self._applied[active_indices], history=1
        )
        self._applied[active_indices] = np.clip(actions, self._task.low, self._task.high)
        for _ in range(_PERIOD):
            self._integrate_one_second()
        self._setpoints = sample_step_changes(
            self._setpoints,
            _compute_steady_state_levels()[:2],
            self._setpoint_half_range,
            self._rng,
        )
        if self._load_half_range:
            self._loads = sample_step_changes(self._loads, 0, self._load_half_range, self._rng)
        self._readings = self._read_sensors()
        return build_outcome(self._task, window, actions, self._readings[active_indices])

    def _integrate_one_second(self) -> None:
        perturbations = self._perturbations
        self._pump_speeds += (self._applied - self._pump_speeds) / (1 + perturbations["pump-lag"])
        flows = self._pump_speeds * _PUMP_GAINS * (1 + perturbations["pump-gain"])
        outflows = _compute_outflows(
            self._levels, _OUTLET_AREAS * (1 + perturbations["outlet"] * [1, 1, 0, 0])
        )
        net_flows = (
            _compute_inflows(flows, _SPLITS + perturbations["split"])
            - outflows
            - perturbations["leak"] * [1, 0, 0, 0]
        )
        net_flows[:, :2] += outflows[:, 2:] + self._loads
        self._levels = np.maximum(self._levels + net_flows / _TANK_AREAS, 0)

    def _read_sensors(self) -> np.ndarray:
        return np.column_stack([self._rng.normal(self._levels[:, :2], _NOISE_STD), self._setpoints])


def build_plant(name: str) -> Plant:
    """Return the plant. The setpoints step only in `tanks` itself.

    In `tanks:loaded`, an unmeasured flow into each lower tank steps instead.
    """
    setpoint_half_range = _SETPOINT_HALF_RANGE * (name == "tanks")
    load_half_range = _LOAD_HALF_RANGE * (name == "tanks:loaded")
    task, levels = Task.load("tanks"), _compute_steady_state_levels()[:2]
    # Lambda tuning, for a closed loop three times as fast as the tank.
    time_constants = 2 * _TANK_AREAS[:2] * levels / _compute_outflows(levels, _OUTLET_AREAS[:2])
    process_gains = _SPLITS * _PUMP_GAINS * time_constants / _TANK_AREAS[:2]
    policies = {"pi": build_pi_policy(task, 3 / process_gains, time_constants)}
    reset = partial(_TanksEnv, task, setpoint_half_range, load_half_range)
    return Plant(
        "tanks",
        task,
        reset,
        SWEEPS,
        policies,
        resting_action=_NOMINAL_VOLTAGE,
        setpoint_half_range=setpoint_half_range,
    )
