import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import io, signal

import leeway
from leeway.plants.field import (
    FAMILIES,
    generate_case,
    reactor,
    score_policy,
    score_variants,
)
from leeway.plants.field.case import ManualOperation
from leeway.plants.field.dynamics import Channel, Perturbation, Servo, TransferMatrix
from leeway.plants.field.families import compute_base_flow
from leeway.plants.field.historian import Historian
from leeway.plants.field.scenario import Conditions, RandomSignal
from leeway.plants.field.simulation import Simulation
from leeway.plants.registry import load_plant

load_case = cache(lambda family: generate_case(family, 0))


def simulate_actions(process, actions, sweep=None, value=0.0):
    """Return the readings after each row of `actions`, with no load and no noise."""
    quiet = Conditions(RandomSignal(), RandomSignal(), 0 * process.conditions.noise_std)
    scenario = quiet.sample_scenario(len(actions), 1, process.loop_count, np.random.default_rng(0))
    perturbation = Perturbation.from_sweeps([sweep], [value])
    simulation = Simulation(process, scenario, perturbation, np.zeros(1, int))
    rows = []
    for action in actions:
        simulation.advance_period(action[None])
        rows.append(simulation.readings[0])
    return np.array(rows)


@pytest.mark.parametrize(
    "channel",
    [
        Channel(2, 3, (10, 4, 1.5)),
        Channel(-1, 0, (10, 4), lead=-6),
        Channel(1, 2, (2 + 5j, 2 - 5j)),
        Channel(0.1, 4, (6, 2), is_integrating=True),
    ],
)
@pytest.mark.parametrize(
    ("sweep", "gain_factor", "lag_factor"), [(None, 1, 1), ("gain", 1.4, 1), ("lag", 1, 1.4)]
)
def test_channel_matches_continuous_step_response(channel, sweep, gain_factor, lag_factor):
    lags = lag_factor * np.array(channel.lags)
    denominator = (np.poly(-1 / lags) * lags.prod()).real
    numerator = np.trim_zeros(np.array([lag_factor * channel.lead, 1]), "f")
    system = gain_factor * channel.gain * numerator, [*denominator, *[0] * channel.is_integrating]
    expected = np.r_[np.zeros(channel.dead_time), signal.step(system, T=np.arange(61.0))[1][1:]]
    step = TransferMatrix(((channel,),)).create_stepper(Perturbation.from_sweeps([sweep], [0.4]))
    outputs = [step(np.ones((1, 1))).item() for _ in range(60)]
    np.testing.assert_allclose(outputs, expected[:60], atol=1e-9)


@pytest.mark.parametrize(("dead_time", "expected"), [(10, 13), (0, 1)])
def test_dead_time_sweep_adds_at_least_one_period(dead_time, expected):
    dynamics = TransferMatrix(((Channel(1, dead_time, (5,)),),))
    step = dynamics.create_stepper(Perturbation.from_sweeps([None, "dead-time"], [0, 0.3]))
    outputs = np.array([step(np.ones((2, 1)))[:, 0] for _ in range(20)])
    assert (outputs > 0).argmax(axis=0).tolist() == [dead_time, expected]


@pytest.mark.parametrize("family", [x for x in FAMILIES if x != "servo"])
def test_true_responses_match_small_step_in_plant_units(family):
    case = load_case(family)
    process, period = replace(case.process, stiction=0), case.task.period
    move = 1e-3 * process.action_spans * (np.arange(process.loop_count) == 0)
    readings = simulate_actions(process, np.tile(process.resting_actions + move, (900, 1)))
    measured = (readings[:, 0] - process.resting_measurements[0]) / move[0]
    expected = case.compute_step_responses(900)[:, 0, 0]
    np.testing.assert_allclose(measured, expected, atol=0.08 * np.abs(expected).max())
    response = case.true_responses[0]
    if response.integrating:
        measured = np.diff(measured, prepend=0) / period
    assert measured[-1] == pytest.approx(response.gain, rel=0.02)
    rise_time = (np.argmax(measured / measured[-1] > 0.632) + 1) * period
    assert rise_time == pytest.approx(response.dead_time + response.time_constant, abs=1.5 * period)


def test_nonlinear_plants_match_textbook_operating_points():
    assert compute_base_flow(np.array(7.0), 0.55) == pytest.approx(15.6, abs=0.06)
    assert reactor.solve_steady_state(0.1) == pytest.approx((438.54, 103.41), abs=0.01)


@pytest.mark.parametrize(("family", "min_ratio"), [("ph", 5), ("valve", 3.9), ("reactor", 1.7)])
def test_nonlinear_gain_varies_over_setpoint_range(family, min_ratio):
    process = load_case(family).process
    outputs = np.linspace(process.conditions.setpoints.low, process.conditions.setpoints.high, 20)
    gains = np.abs([process.dynamics.linearize(x)[0][0].gain for x in outputs])
    assert gains.max() / gains.min() > min_ratio


def test_servo_sticks_below_friction_and_reaches_terminal_velocity_above():
    servo = Servo(acceleration=0.01, lag=5, friction=0.1)
    step = servo.create_stepper(Perturbation.from_sweeps([None] * 2, [0, 0]))
    positions = np.array([step(np.array([[0.09], [-0.3]]))[:, 0] for _ in range(100)])
    np.testing.assert_allclose(positions[-1] - positions[-2], [0, -0.2 * 0.01 * 5], atol=1e-9)


def test_sticking_valve_moves_only_beyond_its_band():
    process = replace(load_case("valve").process, stiction=0.02, slip_ratio=0.25)
    process = replace(process, dynamics=TransferMatrix(((Channel(1, 0, (1e-3,)),),)))
    outputs = simulate_actions(process, 60 + np.array([[1.9], [3], [0], [-1]]))[:, 0]
    positions = 100 * (outputs - process.resting_measurements) / process.measurement_spans
    np.testing.assert_allclose(positions, [0, 1.5, 1.5, 0.5], atol=1e-9)


@pytest.mark.parametrize("family", ["integrating", "2x2", "servo"])
def test_logged_actions_follow_position_form_of_true_loops(family):
    case = replace(load_case(family), manual_operation=ManualOperation())
    record, loop, period = case.record_run(600), case.true_loops[0], case.task.period
    y, r = record.live_readings[:-1, [0, -len(case.true_loops)]].T
    filter_denominator = [loop.filter_time + period, -loop.filter_time]
    velocity = signal.lfilter([1, -1], filter_denominator, y - y[0])
    proportional = loop.setpoint_weight * (r - r[0]) - (y - y[0])
    integral = np.cumsum(r - y) * period / loop.integral_time
    expected = loop.gain * (proportional + integral - loop.derivative_time * velocity)
    moves = record.live_actions[:, 0] - case.process.resting_actions[0]
    np.testing.assert_allclose(moves, expected, atol=1e-7)


def test_historian_quantizes_then_holds_within_deadband():
    rows = np.tile([[1.04], [1.16], [1.27], [1.12], [0.93]], 3)
    historian = Historian(False, np.array([0, 0.1, 0.1]), np.array([0, 0, 0.3]))
    expected = [rows[:, 0], [1, 1.2, 1.3, 1.1, 0.9], [1, 1, 1.3, 1.3, 0.9]]
    np.testing.assert_allclose(historian.store_rows(rows).T, expected)


def test_historian_noise_is_independent_of_live_noise():
    case = replace(load_case("ph"), historian=Historian(has_own_noise=True))
    record = case.record_run(1000)
    noise_std = case.process.conditions.noise_std[0] * 14
    difference_std = (record.readings - record.live_readings)[:, 0].std()
    assert difference_std == pytest.approx(np.sqrt(2) * noise_std, rel=0.1)


def test_manual_spell_holds_action_between_bumps_and_stays_in_log():
    manual = ManualOperation(rate=1e-3, period_count=200, bump_size=0.01)
    case = replace(load_case("valve"), manual_operation=manual, historian=Historian())
    log, is_manual = case.record_log(1000), case.record_run(1000).is_manual
    assert (len(log), log.episode_count, is_manual.sum()) == (1000, 1, 200)
    assert np.count_nonzero((log.actions - log.applied)[is_manual]) == 4


def test_log_depends_only_on_seeds_and_task_states_no_dynamics():
    case = load_case("2x2")
    digest = case.record_log(200).digest()
    assert generate_case("2x2", 0).record_log(200).digest() == digest
    assert case.record_log(200, seed=1).digest() != digest
    stated = {"reward", "period", "observations", "disturbances", "setpoints", "actions", "failure"}
    assert case.task.model_dump(exclude_defaults=True).keys() <= stated


def test_variants_share_episodes_and_held_action_has_no_travel():
    case = replace(load_case("inverse-response"), episode_length=300)
    variants = [(None, 0), ("load", 0.5), (None, 0)]
    nominal, loaded, repeated = score_variants(case, case.pid_policy, 2, variants)
    assert nominal.episode_costs == pytest.approx(repeated.episode_costs, rel=1e-9)
    assert loaded.cost > nominal.cost
    assert score_policy(case, lambda window, rng: window.applied[:, 0], 1)["travel_ratio"] == 0


def test_plant_name_works_in_collect_and_evaluate(tmp_path, run):
    name, path = "field:valve:0", tmp_path / "log.npz"
    assert run(f"collect {name} --policy pid --rows 300 --out {path}")[0] == 0
    log = leeway.read_log(path)
    assert (len(log), log.task.reward) == (300, load_case("valve").task.reward)
    result = leeway.evaluate("pid", plant=name, episodes=2)
    assert result.plant == name
    assert result.mean_return < 0


@pytest.mark.parametrize(
    ("name", "message"), [("field:ph", "has no seed"), ("field:kiln:0", "Unknown field family")]
)
def test_malformed_plant_name_is_rejected(name, message):
    with pytest.raises(leeway.InputError, match=message):
        load_plant(name)


def test_emps_reconstruction_matches_real_drive_voltage():
    path = Path(os.environ.get("LEEWAY_DATA", ""), "logs/emps/DATA_EMPS.mat")
    if not path.is_file():
        pytest.skip("LEEWAY_DATA has no logs/emps/DATA_EMPS.mat")
    logged = io.loadmat(path)["vir"][100:4000, 0]
    simulated = generate_case("emps", 0).record_run(4015).actions[115:, 0]  # It starts earlier.
    assert (logged - simulated).std() < 0.06 * logged.std()
