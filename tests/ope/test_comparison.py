"""The report's figures on an exactly known plant, against its poles and its own simulation."""

import numpy as np
import pytest
from linear_plant import CONTROLLER_GAIN, INTEGRAL_TIME, SINGLE_LOOP, Scenario

from leeway.baselines.mpc import MPCTuner
from leeway.baselines.pid import tune_pid
from leeway.baselines.tuning import TuningProblem
from leeway.data.window import Window
from leeway.ope.baseline_policies import build_mpc_policy
from leeway.ope.comparison import ComparingEvaluator
from leeway.ope.verdict import decide_verdict
from leeway.sysid.transfer_function import B0, DELAY, build_polynomials

PLANT, LOAD_ROW, MAX_GAIN_FACTOR = SINGLE_LOOP, 1000, 5
TASK = PLANT.build_task(reward="-abs(y0 - r0) - 0.2 * abs(change(u0)) - max(y0 - 0.5, 0)")


def compute_gain(dial):
    return CONTROLLER_GAIN * (1 + (MAX_GAIN_FACTOR - 1) * dial)


class ScaledPIController:
    history = 2

    def act_batch(self, readings, applied, dials):
        gains = compute_gain(np.reshape(dials, (-1, 1)))
        action = PLANT.compute_pi_action(Window(readings, applied), gains)
        return [action.clip(TASK.low, TASK.high), np.zeros(len(action))]


def simulate(scenario, controller, dial):
    def select_action(window):
        return controller.act_batch(*window, dial)[0]

    return PLANT.record_log(scenario, TASK, select_action, controller.history)


@pytest.fixture(scope="module")
def scenario():
    """Setpoint steps for 700 rows, and then one load step at a constant setpoint."""
    scenario = PLANT.sample_scenario(1260, noise_std=0)
    scenario.exogenous[700:] = 0
    scenario.loads[LOAD_ROW:] += 0.6
    return scenario


@pytest.fixture(scope="module")
def tuner(scenario):
    analysis = PLANT.build_exact_analysis(simulate(scenario, ScaledPIController(), 0))
    return MPCTuner(TuningProblem(analysis, analysis.plant))


@pytest.fixture(scope="module")
def comparison(tuner):
    evaluator, controller = ComparingEvaluator(tuner.problem.analysis, tuner), ScaledPIController()
    result = evaluator.evaluate_controller(controller)
    verdict = decide_verdict(result, evaluator.analysis.log, [])
    return evaluator.compare_controller(controller, result, verdict)


def compute_pole_radius(dial, gain_factor=1, added_dead_time=0):
    parameters = PLANT.parameters[0, 0].copy()
    parameters[B0] *= gain_factor
    parameters[DELAY] += added_dead_time
    numerator, denominator = map(np.polynomial.Polynomial, build_polynomials(parameters))
    pi_numerator = compute_gain(dial) * np.polynomial.Polynomial([1 + 1 / INTEGRAL_TIME, -1])
    return 1 / abs((denominator * [1, -1] + numerator * pi_numerator).trim().roots()).min()


def test_margins_bracket_stability_limit(comparison):
    failed_count = 0
    for dial, performance in zip(comparison.dials, comparison.performances, strict=True):
        gain, dead_time = performance.margins.gain, performance.margins.dead_time
        for margin, name in ((gain, "gain_factor"), (dead_time, "added_dead_time")):
            assert compute_pole_radius(dial, **{name: margin.passed}) < 1
            if margin.failed:  # A decay by 0.7 in 150 periods is a radius of 0.9976.
                assert compute_pole_radius(dial, **{name: margin.failed}) > 0.997
                failed_count += 1
    assert failed_count >= 8


def test_figures_match_true_plant(comparison, scenario):
    log, performance = simulate(scenario, ScaledPIController(), 1), comparison.performances[-1]
    outputs, travel = log.next_readings[:, 0], abs(log.actions - log.applied).mean()
    errors = abs(outputs - log.readings[:, 1])
    expected = [errors.mean(), travel, np.maximum(outputs - 0.5, 0).mean()]
    assert [*performance.term_means.values()] == pytest.approx(expected, rel=0.01)
    assert performance.travel["u0"] == pytest.approx(travel, rel=0.01)
    assert performance.error_bounds["y0"] == pytest.approx(np.quantile(errors, 0.95), rel=0.01)
    rate = performance.violation_rates["y0 > 0.5"]
    assert rate > 0.05 and rate == pytest.approx((outputs > 0.5).mean(), abs=0.003)


def test_baselines_match_true_plant(comparison, scenario, tuner):
    law = tune_pid(tuner.problem)
    logs = {
        "pid": PLANT.record_log(scenario, TASK, law.compute_action, law.history),
        "mpc": simulate(scenario, build_mpc_policy(tuner), 1),
    }
    for name, log in logs.items():
        assert comparison.baselines[name].mean_reward == pytest.approx(log.mean_reward, rel=0.01)
        assert log.mean_reward > 0.9 * comparison.performances[0].mean_reward  # Both are negative.


def test_upset_is_load_step_and_not_larger_setpoint_error(comparison):
    upset = comparison.upset
    assert not any(upset.exogenous["r0"])
    outputs = np.array(upset.runs[0]["y0"])
    assert outputs.max() == pytest.approx(0.6, abs=0.1)
    assert abs(outputs[:10]).max() < 0.15


def test_setpoint_step_matches_true_plant(comparison):
    step = comparison.setpoint_step
    setpoints, outputs = np.array(step.exogenous["r0"]), np.array(step.runs[-1]["y0"])
    assert np.ptp(setpoints) > 0
    errors, commands = [], (setpoints - setpoints[0]).repeat(step.stride)[:, None]
    for offset in range(step.stride):  # The step lies between two stored values.
        scenario = Scenario(0 * commands[offset:], commands[offset:])
        expected = simulate(scenario, ScaledPIController(), 1).readings[:: step.stride, 0]
        errors.append(abs(outputs[: len(expected)] - setpoints[0] - expected).max())
    assert min(errors) < 1e-4
