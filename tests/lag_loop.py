"""A simulated first-order lag with dead time, whose parameters are known exactly."""

import numpy as np
import polars as pl

import leeway

GAIN, DEAD_TIME, TIME_CONSTANT, PERIOD = 2.0, 20.0, 50.0, 5.0  # Times in seconds.
CONTROLLER_GAIN, INTEGRAL_TIME = 0.4, 50.0
TASK = leeway.Task(
    reward="-abs(measurement - setpoint)",
    period=PERIOD,
    observations={"measurement": {}},
    setpoints={"setpoint": {}},
    actions={"output": {"min": -100, "max": 100}},
)


def make_table(step_size=1.0, dither_std=0.0, is_integrating=False, row_count=2000, seed=0):
    """Return a log under PI control. An integrator's gain is `GAIN / TIME_CONSTANT` per second."""
    rng, delay = np.random.default_rng(seed), round(DEAD_TIME / PERIOD)
    pole = 1 if is_integrating else np.exp(-PERIOD / TIME_CONSTANT)
    input_gain = GAIN * (PERIOD / TIME_CONSTANT if is_integrating else 1 - pole)
    integral_time = INTEGRAL_TIME * (8 if is_integrating else 1)
    setpoints = step_size * rng.uniform(-1, 1, row_count // 100).repeat(100)
    measurements = rng.normal(0, 0.02, row_count) + rng.normal(0, 0.005, row_count).cumsum()
    outputs, state, error, demand = rng.normal(0, dither_std, row_count), 0, 0, 0
    for row in range(row_count):
        measurements[row] += state
        previous_error, error = error, setpoints[row] - measurements[row]
        demand += CONTROLLER_GAIN * (error - previous_error + error * PERIOD / integral_time)
        outputs[row] += demand
        state = pole * state + input_gain * outputs[row - delay] * (row >= delay)
    return pl.DataFrame({"measurement": measurements, "setpoint": setpoints, "output": outputs})


def write_files(directory):
    """Write `log.csv` and `task.toml`."""
    make_table().write_csv(directory / "log.csv")
    (directory / "task.toml").write_text(
        f'reward = "{TASK.reward}"\nperiod = {PERIOD}\nobservations.measurement = {{}}\n'
        "setpoints.setpoint = {}\nactions.output = { min = -100, max = 100 }\n"
    )
