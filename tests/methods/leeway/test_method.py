"""The default method: training results, derived settings and the use of a simulator."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import toy

import leeway
from leeway.cli.output import show_progress_bars
from leeway.evaluation.rollout import run_episodes
from leeway.evaluation.store import Evaluations
from leeway.methods import METHODS
from leeway.methods.leeway.neural import estimate_settings
from leeway.methods.leeway.policy import build_clone_config, find_integral_columns
from leeway.models.features import LagIndex
from leeway.plants.policies import load_policy
from leeway.plants.registry import load_plant, load_simulator
from leeway.runs.assessment import Assessment
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.log_statistics import estimate_reward_correlation_time

LEEWAY = METHODS["leeway"]


@pytest.fixture(scope="module")
def tanks_log():
    return leeway.collect("tanks", policy="pi", rows=5000)


@pytest.fixture(scope="module")
def tanks_run(tanks_log, tmp_path_factory):
    options = {"simulator": "tanks:simple", "out": tmp_path_factory.mktemp("tanks")}
    with show_progress_bars() as on_progress:
        return leeway.train(tanks_log, on_progress=on_progress, **options)


@pytest.fixture(scope="module")
def neural_run(tanks_log, tmp_path_factory):
    options = {"simulator": "tanks:simple", "out": tmp_path_factory.mktemp("neural")}
    settings = {"dynamics": "neural", "steps": 400, "hidden": (64, 64)}
    return leeway.train(tanks_log, settings=settings, report=False, **options)


@pytest.fixture(params=["tanks_run", "neural_run"], ids=["default", "neural"])
def trained_run(request):
    return request.getfixturevalue(request.param)


def compute_cost(policy, **options):
    return -leeway.evaluate(policy, plant="tanks", episodes=8, **options).mean_return


def test_pi_clone_matches_cost_on_nominal_and_perturbed_plants(trained_run):
    for sweep in (None, "pump-gain"):
        assert compute_cost(trained_run, sweep=sweep) == pytest.approx(
            compute_cost("pi", sweep=sweep), rel=0.005
        )


def test_high_dial_halves_cost_on_nominal_and_perturbed_plants(trained_run):
    for sweep in (None, "pump-gain", "pump-lag"):
        costs = [compute_cost(trained_run, sweep=sweep, dial=dial) for dial in (0, 0.1, 0.75)]
        assert costs[0] > costs[1] > costs[2] < 0.5 * costs[0]


def test_leak_causes_no_steady_state_offset(trained_run):
    plant = load_plant("tanks")
    policy, history = load_policy(trained_run, plant, dial=0.75)
    episodes = plant.reset("leak", np.full(20, 3.0), np.random.default_rng(0))
    steps = list(run_episodes(episodes, plant, lambda window: policy(window, None), history))
    readings = np.concatenate([step.readings for step in steps[100:]])
    assert np.abs(np.median(readings[:, :2] - readings[:, 2:], axis=0)).max() < 0.03


def test_steady_state_correction_is_independent_of_action_level(neural_run):
    controller = leeway.Controller(neural_run)
    readings = np.tile([12.3, 12.7, 12.5, 12.7], (2, controller.history, 1))
    # These are symmetric about mid-range, so tanh compresses both corrections equally.
    applied = np.array([3.0, 7.0])[:, None, None] + np.zeros((2, controller.history, 2))
    corrected, cloned = (controller.act_batch(readings, applied, dial)[0] for dial in (1, 0))
    low, high = (corrected - cloned)[:, 0]
    assert low > 0.05
    assert high == pytest.approx(low, rel=0.25)


def test_integral_action_is_detected_only_in_pi_log(tanks_log):
    def count_integral_actions(log):
        settings = LEEWAY.resolve_settings("fast", log.task, {"history": 2, "clone_history": 2})
        features = LEEWAY.build_problem(settings, LogAnalysis(log), None).features
        clone = build_clone_config(settings, features).linear_model
        return len([*find_integral_columns(clone, features)])

    def make_log(actions):
        arrays = {"observations": tanks_log.readings, "terminals": np.zeros(len(actions))}
        return leeway.read_log(arrays | {"actions": actions}, "tanks")

    proportional = 3 + 0.5 * (tanks_log.readings[:, 2:] - tanks_log.readings[:, :2])
    manual = np.random.default_rng(0).uniform(2, 4, (len(tanks_log) // 50, 2)).repeat(50, axis=0)
    logs = tanks_log, make_log(proportional), make_log(manual)
    assert [count_integral_actions(log) for log in logs] == [2, 0, 0]


def test_out_of_distribution_reading_falls_back_to_dial_0(trained_run, tanks_log):
    controller = leeway.Controller(trained_run)
    readings, applied = tanks_log.with_history(controller.history).get_windows(np.arange(2000))
    assert not controller.act_batch(readings, applied, 1)[1].any()
    readings[:, 0, 2] = 40  # A setpoint outside the training support, in the oldest row.
    (corrected, status), (cloned, _) = (controller.act_batch(readings, applied, x) for x in (1, 0))
    assert (status == 1).all()
    assert (corrected == cloned).all()


def test_verdict_interval_contains_true_improvement(tanks_run):
    verdict = Assessment.read(tanks_run.path / "assessment.json").verdict
    assert (tanks_run.verdict, verdict.word) == ("better", "better")
    for improvement in verdict.gains[1::4]:
        expected = 1 - compute_cost(tanks_run, dial=improvement.dial) / compute_cost("pi")
        assert 0 < improvement.low < expected < improvement.high
        assert improvement.estimate == pytest.approx(expected, abs=0.1)


def test_run_stores_derived_settings(tanks_run, neural_run):
    for run, dynamics in ((tanks_run, "identified"), (neural_run, "neural")):
        settings = json.loads((run.path / "run.json").read_text())["settings"]
        assert (run.method, run.used_simulator, settings["dynamics"]) == ("leeway", True, dynamics)
        assert leeway.Controller(run).history == settings["history"] > 2
    assert settings["clone_history"] == 2


def test_trial_log_is_scored_when_task_has_no_history(tanks_run, tanks_log, tmp_path):
    run = shutil.copytree(tanks_run, tmp_path / "run")
    (trial,) = leeway.tune(run, tell=tanks_log, dial=0).history
    assert trial.score == pytest.approx(tanks_log.rewards.mean())


def test_evaluations_of_plant_and_variant_are_stored_separately(tanks_run, tmp_path):
    run = shutil.copytree(tanks_run, tmp_path / "run")
    for plant in ("tanks", "tanks:steady"):
        assert leeway.evaluate(run, plant=plant, dial=0.35, episodes=1).dial == 0.35
    stored_keys = {entry.key for entry in Evaluations.read(run / "evaluations.json").entries}
    assert stored_keys >= {("tanks", None, "dial 0.35"), ("tanks:steady", None, "dial 0.35")}


def test_derived_history_spans_dead_time_unless_task_sets_it(toy_log):
    log = leeway.collect("exchanger", policy="pi", rows=5000)
    assert 8 <= estimate_settings(LogAnalysis(log))["history"] <= 16
    assert estimate_settings(LogAnalysis(log.with_history(3)))["history"] == 3
    assert estimate_settings(LogAnalysis(toy_log))["history"] == 1


def test_longer_history_excludes_rows_whose_applied_action_is_their_own(toy_log):
    assert (toy_log.applied == toy_log.actions).sum() >= toy_log.episode_count
    assert toy_log.with_history(2).left_out == toy_log.episode_count


def test_reward_correlation_time_equals_summed_autocorrelation(tanks_log):
    blocks = np.random.default_rng(0).normal(size=len(tanks_log) // 9 + 1).repeat(9)
    log = replace(tanks_log, rewards=blocks[: len(tanks_log)])
    assert estimate_reward_correlation_time(log, 200) == pytest.approx(5, rel=0.1)


def test_pooling_basis_separates_recent_lags_and_skips_excluded_columns():
    lag_index = LagIndex(np.array([0] * 8 + [1]), np.array([*range(8), -1]))
    assert lag_index.build_pooling_basis(2).argmax(axis=1)[:8].tolist() == [0, 1, 2, 2, 3, 3, 3, 3]
    assert lag_index.build_pooling_basis(2).sum(axis=1).tolist() == [1] * 8 + [0]


@pytest.mark.parametrize(
    ("predict_level", "is_used"),
    [
        (lambda level, pump, noise: level + 0.3 * (pump - 7) + 0.05 * noise, True),
        (lambda level, pump, noise: 50 + 5 * noise, False),
        (lambda level, pump, noise: level + noise, False),
        (lambda level, pump, noise: level, False),
    ],
    ids=["biased", "noise", "random walk", "identity"],
)
def test_simulator_is_used_only_if_outputs_depend_on_inputs(toy_log, predict_level, is_used):
    def step_simulator(state, action):
        noise = np.random.normal(size=len(action["pump"]))
        return {"level": predict_level(state["level"], action["pump"], noise)}

    settings = LEEWAY.resolve_settings("fast", toy_log.task, {}, LogAnalysis(toy_log))
    problem = LEEWAY.build_problem(
        settings, LogAnalysis(toy_log), load_simulator(step_simulator, toy_log.task)
    )
    assert (problem.simulator is not None) == is_used


@pytest.mark.parametrize(
    "simulator", [toy.step_simulator, None], ids=["with simulator", "without simulator"]
)
def test_constant_action_is_corrected_only_with_simulator(simulator, tmp_path):
    rng = np.random.default_rng(0)
    level = rng.uniform(40, 60, (3000, 1))
    next_level = rng.normal(level, 0.2)
    arrays = {"observations": level, "actions": 0 * level + 5, "next_observations": next_level}
    log = leeway.read_log(arrays | {"terminals": np.zeros(3000)}, toy.TASK)
    run = toy.train(log, "leeway", tmp_path, {"steps": 300}, simulator=simulator)
    moves = np.round(toy.load_policy(run)(np.array([44.0, 56.0])) - 5)
    assert np.sign(moves).tolist() == ([1, -1] if simulator else [0, 0])


def test_unexcited_log_does_not_increase_cost(tmp_path):
    """With a fixed control law and setpoint, the action's effect is not identifiable."""
    rng, levels = np.random.default_rng(0), [50.0]
    for _ in range(3000):
        levels.append(
            toy.step_plant(levels[-1], toy.compute_logged_action(levels[-1])) + rng.normal(0, 0.5)
        )
    level = np.array(levels)
    arrays = {
        "observations": level,
        "actions": toy.compute_logged_action(level),
        "terminals": 0 * level,
    }
    log = leeway.read_log(arrays, toy.TASK.with_history(1))
    run = toy.train(log, "leeway", tmp_path, {"steps": 300}, simulator=None)
    for dial in (0.5, 1):
        cost = toy.compute_cost(toy.load_policy(run, dial), max_offset=3)
        assert cost < 1.1 * toy.compute_cost(toy.compute_logged_action, max_offset=3)
