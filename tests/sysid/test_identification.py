"""Closed-loop identification of simulated plants whose parameters are known."""

from dataclasses import replace

import numpy as np
import pytest
from linear_plant import PERIOD, SINGLE_LOOP, TWO_LOOPS, LinearPlant, build_log

import leeway
from leeway.plants.field import generate_case
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.transfer_function import (
    A0,
    DELAY,
    compute_gain,
    compute_step_response,
    compute_time_constant,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def identify_single_loop(step_size=1.0, plant=SINGLE_LOOP, **known):
    task = plant.build_task(responses=[{"input": "u0", "output": "y0"} | known] if known else [])
    return LogAnalysis(plant.record_log(plant.sample_scenario(step_size=step_size), task)).plant


def test_interacting_loops_and_disturbance_are_recovered():
    model = LogAnalysis(TWO_LOOPS.record_log(TWO_LOOPS.sample_scenario(4000))).plant
    assert model.is_identifiable.all()
    gains, time_constants = compute_gain(model.parameters), compute_time_constant(model.parameters)
    np.testing.assert_allclose(gains, TWO_LOOPS.gains, rtol=0.1)
    np.testing.assert_allclose(time_constants, TWO_LOOPS.time_constants, rtol=0.35)
    np.testing.assert_allclose(model.parameters[..., DELAY], TWO_LOOPS.dead_times, atol=1)
    low, high = np.quantile(compute_gain(model.samples), [0.025, 0.975], axis=0)
    assert ((low < TWO_LOOPS.gains) & (high > TWO_LOOPS.gains)).all()


def test_gain_is_unbiased_where_historian_has_own_noise():
    """The controller reads one sample of the sensor noise, and the historian stores another."""
    gains, least_squares_gains = [], []
    for seed in range(6):
        scenario = SINGLE_LOOP.sample_scenario(3000, noise_std=0, seed=seed)
        live, logged = np.random.default_rng(seed + 100).normal(0, 0.1, (2, *scenario.loads.shape))
        readings, actions = SINGLE_LOOP.simulate(replace(scenario, loads=scenario.loads + live))
        readings[:, :1] += logged - live
        model = LogAnalysis(build_log(readings, actions, SINGLE_LOOP.build_task())).plant
        gains.append(compute_gain(model.parameters).item())
        regressors = np.column_stack([readings[4:-1, 0], actions[:-4], np.ones(len(actions) - 4)])
        pole, numerator, _ = np.linalg.lstsq(regressors, readings[5:, 0])[0]
        least_squares_gains.append(numerator / (1 - pole))
    assert np.mean(gains) == pytest.approx(2, rel=0.03)
    assert np.mean(least_squares_gains) < 1.8  # With the true order and dead time.


def test_open_loop_steps_are_identifiable_without_control_law():
    steps = iter(np.random.default_rng(0).uniform(-1, 1, 25).repeat(80))
    scenario = SINGLE_LOOP.sample_scenario(step_size=0)
    analysis = LogAnalysis(SINGLE_LOOP.record_log(scenario, policy=lambda _: [next(steps)]))
    assert analysis.plant.is_identifiable.all() and not analysis.control_law.is_usable.any()
    assert compute_gain(analysis.plant.parameters).item() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    "known",
    [
        {},
        {"sign": 1},
        {"gain": 2, "dead_time": 4 * PERIOD},
        {"gain": 2, "time_constant": 10 * PERIOD},
    ],
)
def test_constant_setpoint_is_not_usable_without_complete_statement(known):
    assert not identify_single_loop(0, **known).is_usable.any()


def test_setpoint_steps_between_episodes_do_not_give_false_model():
    """No episode contains a step, and each starts in a transient whose cause it lacks."""
    trajectory = SINGLE_LOOP.simulate(SINGLE_LOOP.sample_scenario(4000))
    model = LogAnalysis(build_log(*trajectory, SINGLE_LOOP.build_task(), 50)).plant
    gain = compute_gain(model.parameters).item()
    assert not model.is_usable.any() or gain == pytest.approx(2, rel=0.3)


def test_complete_statement_gives_true_plant_at_constant_setpoint():
    model = identify_single_loop(
        0, gain=[1.8, 2.2], dead_time=4 * PERIOD, time_constant=10 * PERIOD
    )
    assert model.is_usable.all() and (model.samples[..., DELAY] == 4).all()
    np.testing.assert_allclose(model.parameters, SINGLE_LOOP.parameters)
    gains = compute_gain(model.samples)
    assert [gains.min(), gains.max()] == pytest.approx([1.8, 2.2])


def test_stated_time_constant_is_kept_in_excited_log():
    model = identify_single_loop(time_constant=11 * PERIOD)
    assert model.is_identifiable.all()
    assert model.parameters[..., A0].item() == pytest.approx(1 - np.exp(-1 / 11))
    assert compute_gain(model.parameters).item() == pytest.approx(2, rel=0.15)


def test_spikes_that_controller_never_read_do_not_bias_model():
    readings, actions = SINGLE_LOOP.simulate(SINGLE_LOOP.sample_scenario())
    readings[250::170, 0] += 5
    analysis = LogAnalysis(build_log(readings, actions, SINGLE_LOOP.build_task()))
    assert not analysis.control_law.has_dither.any()
    assert analysis.plant.parameters[..., DELAY].item() == pytest.approx(4, abs=0.5)
    assert compute_gain(analysis.plant.parameters).item() == pytest.approx(2, rel=0.05)


def test_stated_integrator_gain_is_per_second():
    plant = LinearPlant([[1e4]], 1e6)  # A slope of 0.01 per period.
    model = identify_single_loop(0, plant, gain=0.01 / PERIOD, integrating=True)
    assert model.parameters[..., A0] == 0
    assert compute_gain(model.parameters).item() == pytest.approx(0.01, rel=0.05)


def test_stated_dead_time_beyond_search_range_is_kept_in_samples():
    model = identify_single_loop(plant=LinearPlant([[0.4]], 10, 130), dead_time=130 * PERIOD)
    assert model.is_usable.all() and (model.samples[..., DELAY] == 130).all()


@pytest.mark.parametrize("sign", [0, -1])
def test_stated_sign_excludes_positive_response(sign):
    model = identify_single_loop(sign=sign)
    assert compute_gain(model.parameters).item() <= 0 and not model.is_usable.any()


def test_only_loop_with_setpoint_steps_is_usable():
    plant = LinearPlant([[2, 0], [0, 2]])
    analysis = LogAnalysis(plant.record_log(plant.sample_scenario(step_size=[1, 0])))
    assert analysis.is_action_usable.tolist() == [True, False]


def test_equal_percentage_valve_is_recovered():
    plant = replace(SINGLE_LOOP, valve=np.expm1)
    model = LogAnalysis(plant.record_log(plant.sample_scenario(4000))).best_plant
    assert model.output_characteristic.is_identity
    actions = np.array([[-0.5], [0], [0.4]])
    outputs = compute_gain(model.parameters).item() * model.action_characteristic.apply(actions)
    np.testing.assert_allclose(np.diff(outputs.T), np.diff(2 * np.expm1(actions.T)), rtol=0.1)


def test_linear_plant_has_no_characteristic_or_stiction():
    model = LogAnalysis(SINGLE_LOOP.record_log()).best_plant
    assert model.action_characteristic.is_identity and model.output_characteristic.is_identity
    assert not model.stiction.bands.any()


def test_samples_stay_near_fit_where_pole_zero_and_dead_time_are_redundant():
    """One response of this log has a pole that nearly cancels its zero, and one has a1 = 1."""
    plant = LogAnalysis(leeway.collect("tanks", policy="pi", rows=5000)).plant
    fitted, sampled = (compute_step_response(x, 60) for x in (plant.parameters, plant.samples))
    assert (abs(sampled - fitted).max(axis=(0, -1)) < 0.25 * fitted.max(axis=-1)).all()


def test_inverse_response_under_compression_is_not_taken_for_dead_time():
    case = generate_case("inverse-response", 1101)
    parameters = LogAnalysis(case.record_log()).plant.parameters[0, 0]
    response, expected = compute_step_response(parameters, 61)[1:], case.compute_step_responses(60)
    assert response.max() > 0.5 * expected.max() > 0 > response[-1]


def test_open_loop_multisine_is_identifiable_although_outputs_predict_it():
    rng, times = np.random.default_rng(0), np.arange(2000)[:, None]
    phases = 2 * np.pi * (times * np.arange(1, 16) / 1000 + rng.random(15))
    signal = iter(np.sin(phases).sum(axis=1) / 3)
    scenario = SINGLE_LOOP.sample_scenario(step_size=0)
    model = LogAnalysis(SINGLE_LOOP.record_log(scenario, policy=lambda _: [next(signal)])).plant
    assert model.is_identifiable.all()
    assert compute_gain(model.parameters).item() == pytest.approx(2, rel=0.1)


def test_chance_outliers_of_automatic_loop_are_not_taken_for_operator_moves():
    """The simulated loop has a constant setpoint, a sticking valve and a noisy historian."""
    analysis = LogAnalysis(generate_case("inverse-response", 2018).record_log())
    assert not analysis.is_action_usable.any()


def test_servo_is_usable_although_its_slow_lag_is_uncertain():
    """The simulated servo's lag is 750 periods, and its closed loop settles in under 100."""
    assert LogAnalysis(generate_case("servo", 2001).record_log()).is_action_usable.all()


def test_responses_that_cancel_under_feedback_are_not_usable():
    """The fit gives the third output 40 times its simulated gain to two of the actions."""
    analysis = LogAnalysis(generate_case("3x3", 3002).record_log())
    assert not analysis.plant.is_usable[2].any()
    assert analysis.plant.is_usable[1, 2]
    assert analysis.is_action_usable.tolist() == [True, True, False]
