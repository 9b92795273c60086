"""Training with constraints, previews and discrete actions, scored on the true plant."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, TWO_LOOPS, wrap_controller

import leeway
from leeway.data.window import get_preview
from leeway.methods import METHODS
from leeway.plants.field import generate_case
from leeway.plants.field.scoring import (
    NOMINAL_PLANT,
    compute_violation_rates,
    evaluate_trajectory,
    simulate_variants,
)
from leeway.runs.assessment import Assessment

LIMIT, PERMITTED_RATE = -1.2, 0.05
ECONOMIC_TASK = SINGLE_LOOP.build_task(
    reward="-u0 - 0.2 * abs(change(u0))",
    constraints={"floor": {"rule": f"y0 >= {LIMIT}", "max_violation_rate": PERMITTED_RATE}},
)


@pytest.fixture(scope="module")
def economic_log():
    return SINGLE_LOOP.record_log(task=ECONOMIC_TASK)


def test_mpc_runs_economic_task_at_its_limit(economic_log, tmp_path):
    run = leeway.train(economic_log, out=tmp_path, method="mpc", report=False)
    controller = leeway.Controller(run.controller)
    scenario, policy = SINGLE_LOOP.sample_scenario(3000, seed=1), wrap_controller(controller, 1)
    outputs = SINGLE_LOOP.simulate(scenario, policy, controller.history)[0][200:, 0]
    assert 0 < (outputs < LIMIT).mean() <= 1.5 * PERMITTED_RATE
    assert outputs.mean() == pytest.approx(LIMIT, abs=3 * outputs.std())
    assert outputs.std() < 0.1  # The logged setpoints span 2.


def test_default_method_preheats_building_with_whole_stages(tmp_path):
    case = replace(generate_case("building", 0), episode_length=300)
    log = case.record_log(1300)
    run = leeway.train(log, out=tmp_path, steps=2)
    assert (run.verdict, run.recommended_dial) == ("better", 1)
    assert run.description[0].startswith("Dial 0: stage switches on temperature")
    assessment = Assessment.read(tmp_path / "assessment.json")
    (estimate,) = assessment.verdict.constraints
    assert (estimate.name, len(estimate.rates)) == ("comfort", 11)
    mpc, trained = assessment.comparison.baselines["mpc"], assessment.comparison.performances[-1]
    assert mpc.mean_reward == pytest.approx(trained.mean_reward, rel=0.03)
    assert 0 < mpc.constraint_rates["comfort"] <= 1.5 * 0.02
    assert trained.margins.gain.passed > 1
    assert set(assessment.comparison.upset.limits["temperature"][0]) == {17, 20}
    page = run.report.read_text("utf-8")
    assert "There is no retuned PID, because" in page
    assert "temperature is estimated to range from 17." in page
    controller = leeway.Controller(run.controller)

    def simulate_dial(dial, has_preview=True):
        def select_stages(window, rng):
            return controller.act_batch(
                *window, dial, get_preview(window) if has_preview else None
            )[0]

        return simulate_variants(case, select_stages, controller.history, [NOMINAL_PLANT], 3)

    logged = simulate_variants(case, case.pid_policy, 2, [NOMINAL_PLANT], 3)
    trajectories = logged, simulate_dial(0), simulate_dial(1), simulate_dial(1, has_preview=False)
    costs = [evaluate_trajectory(case.task, x)[0].mean() for x in trajectories]
    assert costs[1] == pytest.approx(costs[0], rel=0.03)
    assert costs[2] < min(0.75 * costs[0], 0.95 * costs[3])
    assert compute_violation_rates(case.task, trajectories[2]).mean() <= 1.5 * 0.02
    stages = trajectories[2].applied[..., 0]
    has_changed = np.diff(stages) != 0
    assert set(stages.flat) == {0, 1, 2}
    assert not (has_changed[:, 1:] & has_changed[:, :-1]).any()

    if shutil.which("cc"):  # The export raises if the C differs from ONNX Runtime.
        assert leeway.export(tmp_path, out=tmp_path / "c").vector_counts["ok"] > 100

    # The restored checkpoint gives the same file.
    run.controller.unlink()
    leeway.train(log, out=tmp_path, steps=2, report=False)
    assert leeway.Controller(run.controller).sha256 == controller.sha256


def test_discrete_action_beside_continuous_one_keeps_values_and_dwell(tmp_path):
    plant, discrete = TWO_LOOPS, {"values": [-1, 0, 1], "min_dwell": 15}  # 3 periods.
    task = plant.build_task(actions={"u0": discrete, "u1": {"min": -10, "max": 10}})

    def select_logged_action(window):
        action, stages = plant.compute_pi_action(window), window.applied[0, :, 0]
        error = window.readings[0, -1, -2] - window.readings[0, -1, 0]
        thresholds = np.array([-0.3, 0.3]) + np.where(stages[-1] > [-0.5, 0.5], -0.2, 0.2)
        action[0, 0] = stages[-1] if np.ptp(stages) else (error > thresholds).sum() - 1
        return action

    log = plant.record_log(task=task, policy=select_logged_action, history=3)
    controller = leeway.Controller(leeway.train(log, out=tmp_path, method="mpc", report=False))
    scenario = plant.sample_scenario(1000, seed=1)
    logged = plant.record_log(scenario, task, select_logged_action, 3)
    existing, planned = (
        plant.record_log(scenario, task, wrap_controller(controller, dial), controller.history)
        for dial in (0, 1)
    )
    assert existing.mean_reward == pytest.approx(logged.mean_reward, rel=0.05)
    assert -planned.mean_reward < -0.8 * logged.mean_reward
    assert set(planned.actions[:, 0]) == {-1, 0, 1}
    assert np.diff(np.flatnonzero(np.diff(planned.actions[:, 0]))).min() >= 3


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"leeway", "mpc"}))
def test_other_method_refuses_key_by_name(method, economic_log, tmp_path):
    with pytest.raises(leeway.InputError, match=r"the task key constraints\.floor"):
        leeway.train(economic_log, out=tmp_path, method=method, simulator="tanks")


@pytest.mark.parametrize("settings", [{"dynamics": "neural"}, {"loyalty": 1}])
def test_neural_setting_refuses_key_by_name(settings, economic_log, tmp_path):
    with pytest.raises(leeway.InputError, match=rf"{min(settings)} = .* key constraints\.floor"):
        leeway.train(economic_log, out=tmp_path, settings=settings)
