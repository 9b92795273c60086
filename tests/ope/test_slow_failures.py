"""The default method and its verdict on an integrating plant under a tight loop."""

from dataclasses import replace

import level_loop
import numpy as np
import pytest
from loop import Loop

import leeway
from leeway.data.window import Window
from leeway.methods.leeway.neural import estimate_settings
from leeway.models.features import FeatureSet
from leeway.models.step_response import estimate_response_time
from leeway.ope.model_based import EvaluatorConfig, ModelBasedEvaluator
from leeway.ope.verdict import decide_verdict
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.log_statistics import estimate_reward_correlation_time
from leeway.training.normalization import Normalizer


@pytest.fixture(scope="module")
def level_log():
    return level_loop.make_log(seed=1)


def estimate_from_log(log, order):
    log = log.with_history(order)
    return estimate_response_time(
        FeatureSet(log, Normalizer.from_log(log, has_simulator=False)), order
    )


def test_response_time_of_first_order_lag_matches_closed_form():
    dead_time, time_constant = 3, 20
    expected = dead_time + np.log(1 - 0.8) / np.log(1 - 1 / time_constant)
    assert estimate_from_log(Loop(dead_time).make_log(), 27) == pytest.approx(expected, rel=0.1)


def test_response_time_of_integrator_is_time_to_cross_logged_range(level_log):
    expected = np.ptp(level_log.readings[:, 0]) / (0.02 * level_log.actions.std())
    assert estimate_from_log(level_log, 20) == pytest.approx(expected, rel=0.3)


def test_horizon_of_integrator_exceeds_reward_correlation_time(level_log):
    assert estimate_reward_correlation_time(level_log, 200) < 10
    assert 1 / (1 - estimate_settings(LogAnalysis(level_log))["discount"]) > 200


class DetunedController:
    """PI at dial 0. Above it, a constant valve, which costs less until the tank overflows."""

    history, actions = 2, ("valve",)

    def act_batch(self, readings, applied, dial):
        pi_action = level_loop.compute_pi_action(Window(readings, applied))
        return [np.where(np.reshape(dial, (-1, 1)) > 0, applied[:, -1], pi_action)]


def test_load_tests_refuse_dial_that_overflows_beyond_horizon(level_log):
    task = leeway.Task(**level_log.task.model_dump() | {"horizon": 150})
    log = replace(level_log, task=task)
    evaluator = ModelBasedEvaluator(
        LogAnalysis(log), 2, EvaluatorConfig(0, "float32", 0.01), lambda *progress: None
    )
    verdict = decide_verdict(evaluator.evaluate_controller(DetunedController()), log, [])
    assert verdict.gains[1].low > 0.3
    assert (verdict.word, verdict.recommended_dial, verdict.max_safe_dial) == ("cannot tell", 0, 0)
    assert "the plant fails in" in verdict.reasons[0]


NEURAL_SETTINGS = {
    "dynamics": "neural",
    "steps": 400,
    "hidden": (32, 32),
    "twin_steps": 500,
    "clone_steps": 500,
}


@pytest.mark.parametrize("settings", [{}, NEURAL_SETTINGS], ids=["default", "neural"])
def test_recommended_dial_reduces_cost_without_overflow(level_log, tmp_path, settings):
    run = leeway.train(level_log, out=tmp_path, settings=settings)
    controller = leeway.Controller(run)

    def compute_action(window):
        return controller.act_batch(*window, run.recommended_dial)[0]

    cost, failure_count = level_loop.evaluate_policy(compute_action, controller.history)
    assert (run.verdict, failure_count) == ("better", 0)
    assert cost < 0.35 * level_loop.evaluate_policy(level_loop.compute_pi_action, 2)[0]
