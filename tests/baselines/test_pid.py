"""PID laws as linear laws, and what the tuner does with them."""

from dataclasses import replace

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, TWO_LOOPS, LinearPlant, build_log

from leeway.baselines.pid import build_linear_law, build_setpoint_signals, tune_pid
from leeway.baselines.ramp import calibrate_ramp
from leeway.baselines.tuning import TuningProblem, maximize
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.control_law import PIDLoop

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_problem(log):
    analysis = LogAnalysis(log)
    return TuningProblem(analysis, analysis.plant)


@pytest.fixture(scope="module")
def two_loop_problem():
    return build_problem(TWO_LOOPS.record_log(TWO_LOOPS.sample_scenario(500)))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"derivative_time": 12},
        {"derivative_time": 12, "filter_time": 8, "derivative_setpoint_weight": 1},
        {"derivative_time": 12, "derivative_span": 2, "setpoint_weight": 0.4},
        {"feedforward": {"feed": -0.7}},
        {"setpoint": None, "constant_setpoint": 0.3},
    ],
    ids=str,
)
def test_linear_law_matches_control_law(two_loop_problem, changes):
    problem, log = two_loop_problem, two_loop_problem.analysis.log
    loops = replace(PIDLoop("u0", "y1", "r1", -0.7, 40), **changes), PIDLoop("u1", "y0", "r0", 2, 9)
    control_law = replace(problem.analysis.control_law, loops=loops)
    law = build_linear_law(control_law, problem.model)
    window = log.get_windows(np.arange(len(log)), max(law.history, control_law.history))
    moves = law(build_setpoint_signals(problem, control_law)(window))
    expected = control_law.compute_action(window)
    np.testing.assert_allclose(window.applied[:, -1] + moves, expected, atol=1e-5)


def test_loop_without_identified_response_keeps_settings():
    plant = LinearPlant([[2, 0], [0, 2]])
    problem = build_problem(plant.record_log(plant.sample_scenario(step_size=[1, 0])))
    tuned, existing = tune_pid(problem).loops, problem.analysis.control_law.loops
    assert tuned[1] == existing[1] and tuned[0].gain > 2 * existing[0].gain


def test_constant_observation_does_not_change_tuning():
    readings, actions = SINGLE_LOOP.simulate(SINGLE_LOOP.sample_scenario())
    task = SINGLE_LOOP.build_task(observations={"y0": {}, "idle": {}})
    with_constant = build_log(np.insert(readings, 1, 3, axis=1), actions, task)
    logs = SINGLE_LOOP.record_log(), with_constant
    expected, actual = (tune_pid(build_problem(log)).loops for log in logs)
    assert actual == expected


def test_ramp_is_increasing_from_0_to_1_and_spreads_improvement():
    problem = build_problem(SINGLE_LOOP.record_log())
    tuned, existing = tune_pid(problem), problem.analysis.control_law
    ramp = calibrate_ramp(problem, problem.signals, build_linear_law(tuned, problem.model))
    weights = ramp.apply(np.array([[0], [0.25], [1]]))[:, 0]
    assert weights[[0, 2]] == pytest.approx([0, 1]) and (ramp.get_slopes() > 0).all()

    def compute_mean_reward(weight):
        def compute_action(window):
            action = existing.compute_action(window)
            return action + weight * (tuned.compute_action(window) - action)

        return SINGLE_LOOP.record_log(policy=compute_action, history=tuned.history).mean_reward

    logged, quarter, best = map(compute_mean_reward, weights)
    assert 0.2 < (quarter - logged) / (best - logged) < 0.6


def test_pattern_search_finds_constrained_maximum_of_quadratic():
    def evaluate(point):
        return -np.square(point - [3.25, -9]).sum() if point[1] >= -2 else -np.inf

    point, value = maximize(evaluate, np.array([[0.0, -5], [0, 0]]), np.eye(2), (1, 0.5, 0.25))
    assert (point.tolist(), value) == ([3.25, -2], -49)
