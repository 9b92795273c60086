"""A steam-heated tank: a first-order-plus-dead-time (FOPDT) process with a nonlinear valve.

The inlet temperature is a measured disturbance. Its sensor is far upstream.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Outcome, Plant, make_grid
from leeway.plants.process import build_outcome, build_pi_policy, sample_step_changes
from leeway.plants.sweeps import Sweep

# In seconds.
_PERIOD = 5
_TIME_CONSTANT = 21
_DEAD_TIME = 15
_INLET_DELAY = 35
# In °C.
_NOMINAL_INLET, _INLET_HALF_RANGE = 20.0, 5
_NOMINAL_SETPOINT, _SETPOINT_HALF_RANGE = 60.0, 3
_NOISE_STD = 0.05

_NOMINAL_VALVE = 50.0  # Percent open.
_VALVE_EXPONENT = 1.3  # Heating is proportional to the valve opening to this power.

SWEEPS = {
    "steam": Sweep("relative change of the steam's heating power", make_grid(-0.3, 0.1, 0.3)),
    "dead-time": Sweep("change of the dead time, s", make_grid(-4, 2, 6)),
    "volume": Sweep("relative change of the tank's volume", make_grid(-0.3, 0.15, 0.6)),
    "heat-loss": Sweep("unmeasured cooling, °C", make_grid(0, 2, 8)),
}


def _compute_heating(valve: np.ndarray) -> np.ndarray:
    """Return the steady-state temperature rise, in °C, at the valve opening `valve`."""
    return (_NOMINAL_SETPOINT - _NOMINAL_INLET) * (valve / _NOMINAL_VALVE) ** _VALVE_EXPONENT


class _ExchangerEnv:
    """Episodes start at the nominal steady state, so a perturbation acts as a step change."""

    def __init__(
        self,
        task: Task,
        setpoint_half_range: float,
        sweep: str | None,
        values: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._task, self._setpoint_half_range, self._rng = task, setpoint_half_range, rng
        self._perturbations = {name: values * (name == sweep) for name in SWEEPS}
        self._outlet, self._setpoint = np.full((2, len(values)), _NOMINAL_SETPOINT)
        # Delay lines of shape [periods, episodes], newest first.
        self._valve_history = np.full((_INLET_DELAY // _PERIOD + 1, len(values)), _NOMINAL_VALVE)
        self._inlet_history = np.full_like(self._valve_history, _NOMINAL_INLET)
        self.first_readings = self._readings = self._read_sensors()

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        perturbations, rng = self._perturbations, self._rng
        window = Window.from_initial_row(
            self._readings[active_indices], self._valve_history[0, active_indices, None], history=1
        )
        self._valve_history[1:] = self._valve_history[:-1]
        self._valve_history[0, active_indices] = np.clip(actions, self._task.low, self._task.high)[
            :, 0
        ]
        for second in range(_PERIOD):
            delay_periods = -(-(_DEAD_TIME + perturbations["dead-time"] - second) // _PERIOD)
            valve = np.take_along_axis(
                self._valve_history, delay_periods.astype(int)[None], axis=0
            )[0]
            heating = (1 + perturbations["steam"]) * _compute_heating(valve) - perturbations[
                "heat-loss"
            ]
            lag_factor = -np.expm1(-1 / (_TIME_CONSTANT * (1 + perturbations["volume"])))
            self._outlet += lag_factor * (self._inlet_history[-1] + heating - self._outlet)
        self._inlet_history[1:] = self._inlet_history[:-1]
        self._inlet_history[0] = sample_step_changes(
            self._inlet_history[0], _NOMINAL_INLET, _INLET_HALF_RANGE, rng
        )
        self._setpoint = sample_step_changes(
            self._setpoint, _NOMINAL_SETPOINT, self._setpoint_half_range, rng
        )
        self._readings = self._read_sensors()
        return build_outcome(self._task, window, actions, self._readings[active_indices])

    def _read_sensors(self) -> np.ndarray:
        measured = self._rng.normal(
            np.column_stack([self._outlet, self._inlet_history[0]]), _NOISE_STD
        )
        return np.column_stack([measured, self._setpoint])


def step_without_delay(
    state: Mapping[str, np.ndarray], action: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Step a mismatched simulator: no delays, a linear valve and a 50% larger volume."""
    steady_state = (
        state["inlet"] + (_NOMINAL_SETPOINT - _NOMINAL_INLET) * action["valve"] / _NOMINAL_VALVE
    )
    lag_factor = _PERIOD / (1.5 * _TIME_CONSTANT)
    return {"outlet": state["outlet"] + lag_factor * (steady_state - state["outlet"])}


def build_plant(name: str) -> Plant:
    """Return the plant. Its setpoints step, unless `name` is `exchanger:steady`."""
    setpoint_half_range = 0 if name == "exchanger:steady" else _SETPOINT_HALF_RANGE
    task = Task.load("exchanger")
    # Skogestad's SIMC rule. Sampling adds half a period to the dead time.
    process_gain = _VALVE_EXPONENT * (_NOMINAL_SETPOINT - _NOMINAL_INLET) / _NOMINAL_VALVE
    controller_gain = _TIME_CONSTANT / (process_gain * 2 * (_DEAD_TIME + _PERIOD / 2))
    policies = {"pi": build_pi_policy(task, controller_gain, _TIME_CONSTANT)}
    reset = partial(_ExchangerEnv, task, setpoint_half_range)
    return Plant(
        "exchanger",
        task,
        reset,
        SWEEPS,
        policies,
        resting_action=_NOMINAL_VALVE,
        setpoint_half_range=setpoint_half_range,
    )
