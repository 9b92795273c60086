"""Simulated first-order lags with dead time, stepped in the time domain under any window policy.

The observations are y0, y1, ..., the setpoints r0, r1, ... and the actions u0, u1, ... An input
beyond the actions is the measured disturbance `feed`. Times are in periods.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import leeway
from leeway.data.window import Window
from leeway.sysid.analysis import LogAnalysis

PERIOD = 5.0  # Seconds.
CONTROLLER_GAIN, INTEGRAL_TIME = 0.2, 15.0
_ROWS_PER_STEP = 100


@dataclass(frozen=True)
class Scenario:
    """Arrays of shape [rows + 1, n]."""

    loads: np.ndarray  # Added to the outputs. They include the sensor noise.
    exogenous: np.ndarray  # The disturbance, if any, and then the setpoints.


@dataclass(frozen=True)
class LinearPlant:
    """Each of the first three fields has shape [outputs, inputs], or broadcasts to it."""

    gains: list
    time_constants: list | float = 10
    dead_times: list | int = 4
    has_disturbance: bool = False
    valve: Callable[[np.ndarray], np.ndarray] = lambda action: action

    @property
    def output_count(self):
        return len(self.gains)

    @property
    def action_count(self):
        return len(self.gains[0]) - self.has_disturbance

    @property
    def parameters(self):
        """[outputs, inputs, 5], as in `leeway.sysid.transfer_function`."""
        rates = 1 - np.exp(-1 / np.array(self.time_constants))
        columns = rates * np.array(self.gains), 0, self.dead_times, rates, 1
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def build_task(self, action_spec=None, **keys):
        outputs, actions = range(self.output_count), range(self.action_count)
        terms = [f"abs(y{i} - r{i})" for i in outputs]
        terms += [f"0.2 * abs(change(u{i}))" for i in actions]
        defaults = {
            "reward": "-" + " - ".join(terms),
            "period": PERIOD,
            "observations": {f"y{i}": {} for i in outputs},
            "disturbances": {"feed": {}} if self.has_disturbance else {},
            "setpoints": {f"r{i}": {} for i in outputs},
            "actions": {f"u{i}": {"min": -10, "max": 10} | (action_spec or {}) for i in actions},
        }
        return leeway.Task(**defaults | keys)

    def sample_scenario(self, row_count=2000, step_size=1.0, noise_std=0.02, seed=0):
        """Return setpoint steps, a drifting load and sensor noise. The first rows are at rest."""
        rng, shape = np.random.default_rng(seed), (row_count + 1, self.output_count)
        loads = rng.normal(0, noise_std, shape) + rng.normal(0, 0.01, shape).cumsum(axis=0)
        levels = rng.uniform(-1, 1, (row_count // _ROWS_PER_STEP + 1, self.output_count))
        setpoints = (levels * step_size).repeat(_ROWS_PER_STEP, axis=0)[: row_count + 1]
        feed = rng.normal(0, 0.3, row_count // 70 + 1).repeat(70)[: row_count + 1, None]
        exogenous = np.hstack([feed, setpoints]) if self.has_disturbance else setpoints
        loads[:2], exogenous[:2] = 0, 0
        return Scenario(loads, exogenous)

    def compute_pi_action(self, window, gain=CONTROLLER_GAIN):
        """The logging controller, which pairs each action with the output of its index."""
        count, readings = self.output_count, window.readings[:, -2:]
        errors = (readings[..., -count:] - readings[..., :count])[..., : self.action_count]
        move = gain * (errors[:, 1] - errors[:, 0] + errors[:, 1] / INTEGRAL_TIME)
        return window.applied[:, -1] + move

    def simulate(self, scenario, policy=None, history=2):
        """Return the readings [rows + 1, signals] and the actions [rows, actions], from rest."""
        policy, row_count = policy or self.compute_pi_action, len(scenario.loads) - 1
        numerators, _, dead_times, rates, _ = np.moveaxis(self.parameters, -1, 0)
        padding = max(history, int(dead_times.max()) + 1)
        readings, actions, inputs = (
            np.zeros((padding + row_count + 1, width))
            for width in (
                self.output_count + scenario.exogenous.shape[1],
                self.action_count,
                numerators.shape[1],
            )
        )
        readings[padding:] = np.hstack([scenario.loads, scenario.exogenous])
        inputs[:, self.action_count :] = readings[:, self.output_count : -self.output_count]
        states, columns = np.zeros_like(rates), np.arange(inputs.shape[1])
        for row in range(padding, padding + row_count):
            start = row + 1 - history
            window = Window(readings[None, start : row + 1], actions[None, start - 1 : row])
            actions[row] = policy(window)[0]
            inputs[row, : self.action_count] = self.valve(actions[row])
            states += numerators * inputs[row - dead_times.astype(int), columns] - rates * states
            readings[row + 1, : self.output_count] += states.sum(axis=1)
        return readings[padding:], actions[padding:-1]

    def record_log(self, scenario=None, task=None, policy=None, history=2):
        trajectory = self.simulate(scenario or self.sample_scenario(), policy, history)
        return build_log(*trajectory, task or self.build_task())

    def build_exact_analysis(self, log):
        """Return an analysis of `log` in which the model and all its samples are this plant."""
        analysis = LogAnalysis(log)
        samples = np.broadcast_to(self.parameters, analysis.plant.samples.shape)
        model = replace(analysis.plant, parameters=self.parameters, samples=samples)
        vars(analysis).update(plant=model, best_plant=model)
        return analysis


SINGLE_LOOP = LinearPlant([[2]])
TWO_LOOPS = LinearPlant(
    [[2, 0.8, 1], [-0.6, 1.5, 0.5]], [[10, 14, 6], [8, 6, 12]], [[4, 6, 7], [3, 2, 0]], True
)


def build_log(readings, actions, task, episode_length=None):
    rows = np.arange(1, len(actions) + 1)
    arrays = {
        "observations": readings[:-1],
        "next_observations": readings[1:],
        "actions": actions,
        "previous_actions": np.insert(actions[:-1], 0, 0, axis=0),
        "terminals": np.zeros(len(actions), bool),
        "timeouts": rows % (episode_length or len(actions)) == 0,
    }
    return leeway.read_log(arrays, task)


def wrap_controller(controller, dial):
    """Return an exported controller as a policy."""
    return lambda window: controller.act_batch(*window, dial)[0]
