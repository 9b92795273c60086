import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import served_lag
from linear_plant import SINGLE_LOOP

from leeway.runs.assessment import Assessment
from leeway.serving.monitor import Monitor
from leeway.serving.status import Row
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.predictor import fit_predictor

TASK = SINGLE_LOOP.build_task()
FAST_PI = partial(SINGLE_LOOP.compute_pi_action, gain=0.4)


@pytest.fixture(scope="module")
def assessment():
    log = SINGLE_LOOP.record_log()
    stored = Assessment.read(served_lag.STORED / "pid/assessment.json")
    predictor = fit_predictor(log, LogAnalysis(log).plant)
    return stored.model_copy(update={"predictor": predictor, "mean_reward": log.mean_reward})


def monitor_plant(assessment, plant=SINGLE_LOOP, state="active", delay=None, edit=None, **keys):
    """Return each status of 2,200 periods. A readback is `delay` periods late."""
    policy, status = keys.pop("policy", FAST_PI), keys.pop("status", "ok")
    task = keys.pop("task", TASK)
    scenario = plant.sample_scenario(2200, seed=1, **keys)
    if edit:
        edit(scenario.loads)
    readings, actions = plant.simulate(scenario, policy)
    readbacks = np.roll(actions, int(state == "active") if delay is None else delay, axis=0)
    monitor, statuses = Monitor(task, assessment), []
    for values in np.hstack([readings[:-1], readbacks])[1:].tolist():
        monitor.add_row(Row(0, values, None, 1.0, state, status), is_continuous=True)
        statuses.append(monitor.status)
    return statuses


@pytest.mark.parametrize(("state", "delay"), [("active", 1), ("shadow", 0), ("shadow", 1)])
def test_unchanged_plant_under_another_controller_keeps_the_training_error(
    assessment, state, delay
):
    statuses = monitor_plant(assessment, state=state, delay=delay)
    assert not any(status.retrain for status in statuses)
    assert statuses[-1].prediction_error_ratio == pytest.approx(1, abs=0.1)
    assert statuses[-1].response_change == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("change", [-0.4, 0.5])
def test_change_of_gain_is_estimated(assessment, change):
    status = monitor_plant(assessment, replace(SINGLE_LOOP, gains=[[2 * (1 + change)]]))[-1]
    assert status.response_change == pytest.approx(change, abs=0.1)
    assert any("The response of y0 differs" in reason for reason in status.reasons)


def test_noisier_sensor_raises_the_error(assessment):
    status = monitor_plant(assessment, noise_std=0.1)[-1]
    assert "The model's error on y0" in status.reasons[0]


def test_one_upset_is_no_reason_to_retrain(assessment):
    def add_load_step(loads):
        loads[1500:] += 5

    assert not any(status.retrain for status in monitor_plant(assessment, edit=add_load_step))


def test_cost_above_the_logs_is_a_reason(assessment):
    def chatter(window):
        return FAST_PI(window) + next(moves)

    moves = itertools.cycle([2, -2])
    status = monitor_plant(assessment, policy=chatter)[-1]
    assert status.baseline_cost == -assessment.mean_reward
    assert status.reasons[-1].startswith("The cost is")


def test_unfamiliar_readings_are_a_reason_without_any_model():
    status = monitor_plant(None, status="unfamiliar")[-1]
    assert status.prediction_error_ratio is None
    assert status.reasons == ["100% of the recent readings are unfamiliar."]


@pytest.mark.parametrize(("max_violation_rate", "reason_count"), [(0.01, 1), (0.5, 0)])
def test_violations_above_a_constraints_rate_are_a_reason(max_violation_rate, reason_count):
    constraint = {"rule": "y0 <= r0", "max_violation_rate": max_violation_rate}  # Half the time.
    task = SINGLE_LOOP.build_task(constraints={"ceiling": constraint})
    reasons = monitor_plant(None, task=task)[-1].reasons
    assert [x.partition(" was")[0] for x in reasons] == ["The constraint ceiling"] * reason_count
