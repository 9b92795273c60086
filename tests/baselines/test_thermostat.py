"""The recovery of a staged action's law, on simulated plants."""

from dataclasses import replace

import numpy as np
import pytest
from linear_plant import LinearPlant

from leeway.baselines.thermostat import find_confirmed_actions, fit_thermostats
from leeway.data.discrete import round_action
from leeway.diagnostics import FindingKind, diagnose_log
from leeway.plants.field import generate_case
from leeway.plants.field.historian import Historian
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.transfer_function import compute_step_response


@pytest.fixture(scope="module")
def log():
    return replace(generate_case("building", 0), historian=Historian()).record_log(1500)


def test_recovered_thermostat_reproduces_logged_stages(log):
    law = fit_thermostats(LogAnalysis(log))[0].law
    np.testing.assert_allclose(law.up_thresholds, [0.3, 0.9], atol=0.03)
    np.testing.assert_allclose(law.down_thresholds, [-0.3, 0.3], atol=0.03)
    window = log.get_windows(np.arange(len(log)), 2)
    is_free = window.applied[:, 0] == window.applied[:, 1]
    stages = round_action(log.task, law.compute_demand(window, 0))
    assert (stages == log.actions)[is_free].all()


def test_stages_that_follow_no_threshold_are_not_confirmed(log):
    actions = np.random.default_rng(0).integers(3, size=(len(log) // 4, 1)).repeat(4, axis=0)
    shuffled = replace(log, actions=1.0 * actions, applied=1.0 * np.roll(actions, 1, axis=0))
    assert find_confirmed_actions(LogAnalysis(log)).all()
    assert not find_confirmed_actions(LogAnalysis(shuffled)).any()


@pytest.mark.parametrize("hysteresis", [0.2, 0.9])
def test_cycling_at_constant_setpoint_is_feedback_and_identifies_plant(hysteresis):
    plant = LinearPlant([[2]], 40, 1)
    task = plant.build_task(actions={"u0": {"values": [-1, 1]}})

    def switch_stage(window):
        threshold = np.where(window.applied[:, -1] > 0, hysteresis, -hysteresis)
        return np.where(window.readings[:, -1, :1] < threshold, 1.0, -1.0)

    analysis = LogAnalysis(plant.record_log(plant.sample_scenario(1500, 0), task, switch_stage))
    kinds = {finding.kind for finding in diagnose_log(analysis)}
    assert not kinds & {FindingKind.NO_FEEDBACK, FindingKind.LOW_EXCITATION}
    actual, expected = (compute_step_response(x.parameters, 20) for x in (analysis.plant, plant))
    np.testing.assert_allclose(actual, expected, atol=0.05)
