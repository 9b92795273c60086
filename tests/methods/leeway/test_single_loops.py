"""The default method on single loops, including logs with a historian's recording errors."""

import numpy as np
import pytest
from loop import TASK, Loop

import leeway
from leeway.diagnostics import diagnose_log
from leeway.methods.leeway.neural import build_problem, estimate_settings
from leeway.methods.leeway.settings import LeewaySettings
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.excitation import Excitation

REGULATOR = Loop(setpoint_interval=np.inf, load_noise_std=0.1, detuning=2)


@pytest.mark.parametrize(("dead_time", "noise"), [(20, 0), (45, 0), (45, 0.3), (80, 0)])
def test_derived_history_and_unroll_length_exceed_dead_time(dead_time, noise):
    settings = estimate_settings(
        LogAnalysis(Loop(dead_time).make_log(6000 if noise else 20_000, level_error=noise))
    )
    assert settings["history"] > dead_time
    assert settings["unroll_length"] > 2 * dead_time


@pytest.mark.extended
def test_controller_reduces_pi_error_with_long_dead_time(tmp_path):
    loop, settings = Loop(35), {"hidden": (64, 64)}
    run = leeway.train(loop.make_log(), out=tmp_path, steps=500, settings=settings, report=False)
    assert loop.compute_error_ratio(leeway.Controller(run), 0.5) < 0.9


@pytest.mark.parametrize(
    "errors", [{"level_error": 0.02}, {"level_error": 0.1}, {"valve_error": 0.2}]
)
def test_recording_errors_confound_unless_setpoint_steps_or_dither_excite(errors):
    findings = diagnose_log(LogAnalysis(REGULATOR.make_log(8000, **errors)))
    assert "unexcited" in [finding.kind for finding in findings]
    assert not Excitation.from_log(
        REGULATOR.make_log(8000, dither=0.5, **errors)
    ).is_confounded.any()
    assert not Excitation.from_log(Loop().make_log(8000, **errors)).is_confounded.any()


def test_effect_on_uncontrolled_observation_does_not_resolve_confounding():
    log = REGULATOR.make_log(6000, level_error=0.1)
    flow = np.random.default_rng(3).normal(log.applied, 0.01)
    task_overrides = {
        "reward": "-abs(level - target) - 0.001 * flow",
        "observations": {"flow": {}, "level": {}},
    }
    arrays = {"observations": np.hstack([flow, log.readings]), "actions": log.actions}
    log_with_flow = leeway.read_log(
        arrays | {"terminals": log.failures}, leeway.Task(**TASK.model_dump() | task_overrides)
    )
    assert Excitation.from_log(log_with_flow).is_confounded.all()


@pytest.mark.parametrize("level_error", [0, 0.1])
def test_confounding_is_detected_with_history_of_1(level_error):
    log = REGULATOR.make_log(4000, level_error=level_error)
    problem = build_problem(LeewaySettings(history=1), LogAnalysis(log), None)
    assert problem.is_confounded.tolist() == [bool(level_error)]


def test_confounded_action_equals_clone_despite_simulator(tmp_path):
    def step_simulator(state, action):
        return {"level": 0.95 * state["level"] + 0.05 * action["valve"]}

    log = REGULATOR.make_log(4000, level_error=0.1)
    run = leeway.train(log, out=tmp_path, simulator=step_simulator, steps=10, report=False)
    controller = leeway.Controller(run)
    window = log.get_windows(np.arange(100, 200), controller.history)
    clone_actions, max_dial_actions = (controller.act_batch(*window, dial)[0] for dial in (0, 1))
    assert run.used_simulator
    assert max_dial_actions == pytest.approx(clone_actions, abs=1e-4)
