"""Violations of a task's constraints in trials, and their effect on the chosen dial."""

import numpy as np
import pytest
from tuning.conftest import STORED_CONTROLLER_PATH, replace_task
from tuning.tank_logs import copy_task, simulate_rows, write_csv
from tuning.test_paired_trials import build_rows, list_scheduled_dials

import leeway
from leeway.tuning import STRATEGIES
from leeway.tuning.strategy import Trial
from leeway.tuning.violations import ViolationRate, measure_violation_rates

MAX_RATE = 0.02
TASK = copy_task(constraints={"flow": {"rule": "pump <= 6", "max_violation_rate": MAX_RATE}})


@pytest.fixture
def constrained_run(tank_run):
    path = tank_run / "controller.onnx"
    path.write_bytes(replace_task(path, TASK))
    return tank_run


def build_trial(dial, score, rate, error=0.001):
    violations = (ViolationRate("flow", MAX_RATE, rate, error, 1000, dial),)
    return Trial(dial, score, 0.01, violations=violations)


def run_search(name, compute_score, compute_rate):
    trials, strategy = [], STRATEGIES[name](STRATEGIES[name].default_budget)
    choice = strategy.run_search(
        trials, lambda x: build_trial(x.dial, compute_score(x.dial), compute_rate(x.dial))
    )
    return [trial.dial for trial in trials], choice.dial


def test_single_burst_has_error_equal_to_its_rate():
    (rate,) = measure_violation_rates(TASK, np.arange(800)[:, None] < 40, 0.5)
    assert (rate.rate, rate.error) == pytest.approx((0.05, 0.05))


@pytest.mark.parametrize("name", ["autopilot", "inc-beh"])
def test_best_compliant_dial_is_chosen(name):
    assert 0.4 <= run_search(name, lambda dial: dial, lambda dial: 0.2 * (dial > 0.5))[1] <= 0.5


def test_autopilot_tries_no_dial_above_clear_violation():
    dials, _ = run_search("autopilot", lambda dial: dial, lambda dial: 0.2 * (dial > 0.5))
    assert next(dial for dial in dials if dial > 0.5) == max(dials)


def test_lowest_compliant_dial_is_chosen_if_dial_0_violates():
    _, choice = run_search("autopilot", lambda dial: -dial, lambda dial: max(0.1 - dial / 4, 0))
    assert choice == 0.35


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((0, MAX_RATE), 1),
        ((0, 0.021), 0),
        ((0, 0.03, 0), 1),
        ((0.1, 0.1005), 1),
        ((0.1, 0.11), 0),
    ],
)
@pytest.mark.parametrize("name", ["autopilot", "inc-beh"])
def test_pooled_rate_is_compared_with_limit_or_dial_0(name, rates, expected):
    trials = [build_trial(0, 0, rates[0]), *(build_trial(1, 1, rate) for rate in rates[1:])]
    assert STRATEGIES[name](10).select_dial(trials) == expected


def test_paired_log_excludes_violating_dial(run, constrained_run, tmp_path):
    rows = build_rows(list_scheduled_dials(1), drift=0)
    for row in [row for row in rows if row["dial"]][::10]:
        row["pump"] += 2
    result = leeway.tune(constrained_run, tell=write_csv(tmp_path / "trial.csv", rows))
    (trial,) = leeway.tune(constrained_run).history
    assert {x.dial: x.rate for x in trial.violations} == pytest.approx({1: 0.1, 0: 0})
    assert (trial.improvement > 3 * trial.error, result.dial) == (True, 0)
    output = run("tune run")[1]
    assert "flow violated" in output
    assert "Dial 1 is not chosen: it violated flow in 10% of its rows" in output


@pytest.mark.parametrize(("is_baseline_violating", "expected_dial"), [(True, 1), (False, 0)])
def test_washout_violations_count_against_candidate_only_if_dial_0_complies(
    constrained_run, tmp_path, is_baseline_violating, expected_dial
):
    rows = build_rows(dials := list_scheduled_dials(1), drift=0)
    for index, row in enumerate(rows):
        is_after_dial_0 = 0 in dials[max(index - 5, 0) : index]
        row["pump"] += 2 * (is_after_dial_0 if row["dial"] else is_baseline_violating)
    result = leeway.tune(constrained_run, tell=write_csv(tmp_path / "trial.csv", rows))
    assert result.dial == expected_dial
    assert ("meets the constraints" in result.reason) == is_baseline_violating


def test_log_with_other_task_uses_trained_constraints(constrained_run, tmp_path):
    rows = simulate_rows(201)
    for row in rows[:200:20]:
        row["pump"] += 2
    path = write_csv(tmp_path / "trial.csv", rows)
    result = leeway.tune(constrained_run, tell=path, task=copy_task(), dial=0.5)
    assert [(x.dial, x.rate) for x in result.history[0].violations] == [(0.5, 0.05)]


def test_task_without_constrained_signal_is_rejected(constrained_run, tmp_path):
    task = copy_task(actions={"valve": {"column": "pump", "min": 0, "max": 10}})
    path = write_csv(tmp_path / "trial.csv", simulate_rows(50))
    with pytest.raises(leeway.InputError, match="lacks pump"):
        leeway.tune(constrained_run, tell=path, task=task, dial=0.5)


def test_plant_trials_count_violations(tank_run):
    keys = leeway.Controller(STORED_CONTROLLER_PATH).metadata["task"]
    constraints = {"never": {"rule": "dx > 2"}, "always": {"rule": "dx < 2"}}
    task = leeway.Task(**keys, constraints=constraints)
    (tank_run / "controller.onnx").write_bytes(replace_task(STORED_CONTROLLER_PATH, task))
    for trial in leeway.tune(tank_run, plant="world2d", episodes=4, budget=2).history:
        rates = {x.constraint: (x.rate, x.rows, x.dial) for x in trial.violations}
        assert rates == {"never": (1, 100, trial.dial), "always": (0, 100, trial.dial)}


def test_typed_score_notes_uncounted_violations(constrained_run):
    (finding,) = leeway.tune(constrained_run, tell=-1.0, dial=0).findings
    assert finding.kind == "uncounted violations"
