"""A simulated lag with dead time under a sluggish PI controller, at one setpoint."""

import tomllib

import numpy as np
import polars as pl

import leeway

GAIN, DEAD_TIME, TIME_CONSTANT, SETPOINT = 1.5, 3, 20, 50  # Times in periods.
CONTROLLER_GAIN = 0.4
TASK_TEXT = """
reward = "-abs(level - level_sp) - 0.2 * abs(change(valve))"
period = 10
observations.level = {}
setpoints.level_sp = {}
actions.valve = { min = 0, max = 100 }
"""


def build_task(**keys):
    return leeway.Task.model_validate(tomllib.loads(TASK_TEXT) | keys)


TASK = build_task()


def simulate_loop(offsets, seed=0, is_action_offset=False, gain_factor=1):
    """Return the table of a test with `offsets`. The load and the noise depend only on `seed`."""
    rng, pole = np.random.default_rng(seed), np.exp(-1 / TIME_CONSTANT)
    levels, load_steps = rng.normal(0, [[0.05], [0.1]], (2, len(offsets)))
    setpoints = SETPOINT + offsets * (not is_action_offset)
    valves, state, load, error, demand = offsets * is_action_offset, 0, 0, 0, 0
    for row in range(len(offsets)):
        levels[row] += SETPOINT + state
        previous_error, error = error, setpoints[row] - levels[row]
        demand += gain_factor * CONTROLLER_GAIN * (error - previous_error + error / TIME_CONSTANT)
        valves[row] += demand
        load = 0.998 * load + load_steps[row]
        position = valves[row - DEAD_TIME] * (row >= DEAD_TIME)
        state = pole * state + (1 - pole) * GAIN * (position + load)
    return pl.DataFrame({"level": levels, "level_sp": setpoints, "valve": 40 + valves})
