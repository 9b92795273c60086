from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leeway
from leeway.exporting.validation import get_initial_state, validate_inputs
from leeway.exporting.validation_limits import UNLIMITED, derive_validation_limits

ROW_COUNT = 4000
TASK = leeway.Task(
    reward="-abs(level)", observations={"level": {}}, actions={"valve": {"min": 0, "max": 100}}
)


def simulate_lag(valves, exponent=1.0):
    levels = [50.0]
    for valve in valves[:-1]:
        levels.append(0.8 * levels[-1] + 10 * (valve / 50) ** exponent)
    return np.array(levels)


def sample_valve_positions(seed=0, dwell=100):
    return np.random.default_rng(seed).uniform(40, 60, ROW_COUNT // dwell).repeat(dwell)


def add_noise(levels, seed=1):
    return np.random.default_rng(seed).normal(levels, 0.15)


def apply_deadband(levels, deadband):
    reported = [levels[0]]
    for level in levels[1:]:
        reported.append(level if abs(level - reported[-1]) > deadband else reported[-1])
    return np.array(reported)


def derive_limits(levels, valves, task=TASK):
    arrays = {"observations": levels[:, None], "actions": valves[:, None]}
    log = leeway.read_log(arrays | {"terminals": np.zeros(len(levels))}, TASK)
    return derive_validation_limits(replace(log, task=task))


def find_faulty_rows(limits, levels, valves):
    def step(state, row):
        result = validate_inputs(row[None, None], state, jnp.ones((1, 1)), limits, 1)
        return result.state, result.fault_level.max() > 0

    state = jax.tree.map(lambda x: jnp.float32(x[None]), get_initial_state(limits, history=1))
    rows = np.column_stack([levels, np.append(valves[0], valves[:-1])]).astype(np.float32)
    return np.flatnonzero(jax.lax.scan(step, state, rows)[1])


SENSORS = {
    "continuous": add_noise,
    "rounded to 0.1": lambda x, seed: add_noise(x, seed).round(1),
    "rounded to 0.25": lambda x, seed: (4 * add_noise(x, seed)).round() / 4,
    "rounded to 1": lambda x, seed: add_noise(x, seed).round(),
    "deadband": lambda x, seed: apply_deadband(add_noise(x, seed), 0.5),
    "sampled every 20 rows": lambda x, seed: add_noise(x, seed)[::20].repeat(20),
    "noise-free": lambda x, seed: x,
    "saturating": lambda x, seed: np.minimum(add_noise(x, seed), 57),
}


@pytest.mark.parametrize("sensor", SENSORS)
def test_healthy_sensor_gives_no_fault_with_a_constant_valve(sensor):
    valves = sample_valve_positions()
    limits = derive_limits(SENSORS[sensor](simulate_lag(valves), 1), valves)
    valves = sample_valve_positions(seed=2, dwell=1000) + 3
    assert not len(find_faulty_rows(limits, SENSORS[sensor](simulate_lag(valves), 3), valves))


@pytest.mark.parametrize("sensor", ["continuous", "rounded to 0.1", "rounded to 0.25"])
def test_noisy_sensor_freeze_is_found_within_30_rows(sensor):
    valves = sample_valve_positions()
    levels = SENSORS[sensor](simulate_lag(valves), 1)
    limits = derive_limits(levels, valves)
    levels[500:600] = levels[499]
    faulty_rows = find_faulty_rows(limits, levels, valves)
    assert 500 < faulty_rows[0] < 530
    assert faulty_rows.tolist() == list(range(faulty_rows[0], 600))


def test_noise_free_nonlinear_plant_may_settle_after_an_excited_log():
    valves = sample_valve_positions(dwell=1)
    limits = derive_limits(simulate_lag(valves, exponent=3), valves)
    valves = sample_valve_positions(dwell=500)
    assert not len(find_faulty_rows(limits, simulate_lag(valves, exponent=3), valves))


def test_logged_outage_and_spike_do_not_weaken_the_limits():
    valves = sample_valve_positions()
    levels = add_noise(simulate_lag(valves))
    expected = derive_limits(levels, valves)
    levels[1010:1090], levels[2050] = levels[1009], 90
    limits = derive_limits(levels, valves)
    assert limits.freeze_rows[0] == expected.freeze_rows[0] < 30
    assert limits.max_jump[0] < 3 * expected.max_jump[0] < 40


def test_flag_has_no_jump_or_freeze_limit_and_may_be_0():
    valves = sample_valve_positions()
    limits = derive_limits(1.0 + (valves > 50), valves)
    assert (limits.max_jump[0], limits.freeze_rows[0]) == (UNLIMITED, UNLIMITED)
    assert 0 not in limits.codes[:, 0]
    assert -99 in limits.codes[:, 0]


def test_observation_with_a_next_formula_has_no_freeze_limit():
    valves = sample_valve_positions()
    task = leeway.Task(**TASK.model_dump() | {"observations": {"level": {"next": "valve"}}})
    assert derive_limits(add_noise(simulate_lag(valves)), valves, task).freeze_rows[0] == UNLIMITED


def test_code_within_the_logged_range_is_an_ordinary_value():
    valves = sample_valve_positions()
    codes = derive_limits(20 * add_noise(simulate_lag(valves)), valves).codes[:, 0]
    assert 999 not in codes
    assert {0, -999, 9999} <= set(codes)
