"""The counterfactual replay of a log, against the same controllers on the true plant."""

from dataclasses import replace

import numpy as np
import pytest
from linear_plant import CONTROLLER_GAIN, SINGLE_LOOP, TWO_LOOPS, build_log

from leeway.data.window import Window
from leeway.ope.replay import ReplayEvaluator
from leeway.ope.results import DIALS


class ScaledPIController:
    """The logging controller, whose gain doubles from dial 0 to dial 1."""

    history = 2

    def __init__(self, plant):
        self._plant = plant

    def act_batch(self, readings, applied, dials):
        gains = CONTROLLER_GAIN * (1 + np.reshape(dials, (-1, 1)))
        return [self._plant.compute_pi_action(Window(readings, applied), gains)]


def evaluate(plant, log):
    evaluator = ReplayEvaluator(plant.build_exact_analysis(log))
    return evaluator.evaluate_controller(ScaledPIController(plant))


def simulate(plant, scenario, task, dial):
    controller = ScaledPIController(plant)
    return plant.record_log(scenario, task, lambda window: controller.act_batch(*window, dial)[0])


def test_every_dial_matches_true_plant():
    plant, scenario = TWO_LOOPS, TWO_LOOPS.sample_scenario(1260, noise_std=0)
    reward = "-abs(y0 - r0) - abs(y1 - r1) - 5 * abs(change(u0) + change(feed))"
    task = plant.build_task(reward=reward)
    log = plant.record_log(scenario, task)
    rollouts = evaluate(plant, log).dial_rollouts
    expected = [simulate(plant, scenario, task, dial).mean_reward for dial in DIALS]
    assert np.ptp(expected) > 0.05 * abs(log.mean_reward)
    np.testing.assert_allclose(
        np.median(rollouts.rewards.mean(axis=2), axis=1), expected, rtol=5e-3
    )


def test_gaps_with_other_operating_points_do_not_change_rewards():
    plant, task = SINGLE_LOOP, SINGLE_LOOP.build_task()
    log = build_log(*plant.simulate(plant.sample_scenario(1260)), task, 420)
    offsets = np.array([0, 3, -2], np.float32).repeat(420)[:, None]
    arrays = ("readings", "next_readings", "actions", "applied")
    shifted = replace(log, **{name: getattr(log, name) + offsets for name in arrays})
    expected, actual = (evaluate(plant, x).dial_rollouts.rewards for x in (log, shifted))
    np.testing.assert_allclose(actual, expected, rtol=5e-3)


def test_failure_is_found_at_dials_whose_moves_break_rule():
    plant, scenario = SINGLE_LOOP, SINGLE_LOOP.sample_scenario(1260, noise_std=0)
    logs = [simulate(plant, scenario, plant.build_task(), dial) for dial in (0, 1)]
    logged_move, largest_move = (abs(log.actions - log.applied).max() for log in logs)
    assert largest_move == pytest.approx(2 * logged_move, rel=0.05)
    task = plant.build_task(failure=f"abs(change(u0)) > {1.55 * logged_move}")
    failures = evaluate(plant, plant.record_log(scenario, task)).dial_rollouts.failures
    assert (failures.min(axis=(1, 2)) == 1).tolist() == (DIALS > 0.55).tolist()


def test_replayed_violation_rates_match_true_plant():
    plant, scenario = SINGLE_LOOP, SINGLE_LOOP.sample_scenario(1260, noise_std=0)
    task = plant.build_task(constraints={"error": {"rule": "abs(y0 - r0) < 0.1"}})
    rates = evaluate(plant, plant.record_log(scenario, task)).violation_rates
    expected = [simulate(plant, scenario, task, dial).violations[100:].mean() for dial in DIALS]
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(rates[:, 0], expected, atol=0.01)


def test_replay_on_changed_plants_matches_true_changed_plants():
    plant, scenario = SINGLE_LOOP, SINGLE_LOOP.sample_scenario(700, noise_std=0)
    log, changed = (
        plant.record_log(scenario),
        [replace(plant, gains=[[5]]), replace(plant, dead_times=20)],
    )
    rewards, *_ = ReplayEvaluator(plant.build_exact_analysis(log)).replay_changed_plants(
        ScaledPIController(plant), DIALS[[0, -1]], np.array([x.parameters for x in changed])
    )
    expected = [
        [simulate(x, scenario, log.task, dial).mean_reward for x in changed] for dial in (0, 1)
    ]
    assert abs(np.divide(expected[0], log.mean_reward) - 1).min() > 0.1
    np.testing.assert_allclose(rewards, expected, rtol=0.03)
