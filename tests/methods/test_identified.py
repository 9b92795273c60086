"""`pid`, `mpc` and the default method on an identified plant, from the log to the exported file."""

import re
import shutil
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
import toy
from linear_plant import PERIOD, SINGLE_LOOP, TWO_LOOPS, LinearPlant, wrap_controller

import leeway
from leeway.exporting.onnx_export import export_controller
from leeway.methods import METHODS
from leeway.methods.common.identified import convert_to_float32
from leeway.methods.leeway import policy_gradient
from leeway.plants.field import generate_case
from leeway.runs.assessment import Assessment
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.counterfactual import DeviationModel

CASE = generate_case("self-regulating", 1)
SETTINGS = {"pid": {}, "mpc": {}, "leeway": {"steps": 50}}


@pytest.fixture(scope="module")
def field_log():
    return CASE.record_log(4000)


@pytest.fixture(scope="module", params=SETTINGS)
def run(request, field_log, tmp_path_factory):
    return train(field_log, request.param, tmp_path_factory.mktemp(request.param))


def train(log, method, output_directory, **options):
    options = {"settings": SETTINGS[method], "report": False} | options
    return leeway.train(log, method=method, out=output_directory, **options)


def test_dial_1_beats_logged_pid_on_true_plant_and_dial_0_matches_it(run):
    logged, existing, new = (
        leeway.evaluate(policy, plant=CASE.name, dial=dial, episodes=2).points[0]
        for policy, dial in [("pid", 0), *((leeway.Controller(run), x) for x in (0, 1))]
    )
    assert existing.mean_return == pytest.approx(logged.mean_return, rel=0.02)
    assert new.mean_return > 0.9 * logged.mean_return  # Both are negative.


def test_resumed_and_repeated_runs_have_same_bytes(run, field_log, tmp_path):
    stop = ("improve", 24) if run.method == "leeway" else ("design", 1)
    with pytest.raises(toy.StoppedError):
        train(field_log, run.method, tmp_path, on_progress=toy.make_stop_callback(*stop))
    assert train(field_log, run.method, tmp_path).resumed_from == stop[1]
    assert train(field_log, run.method, tmp_path).description == run.description
    for name in ("checkpoint.safetensors", "controller.onnx"):
        assert (tmp_path / name).read_bytes() == (run.path / name).read_bytes()


def test_nan_trips_pi_loop_for_two_rows_then_selects_dial_0(tmp_path):
    log = SINGLE_LOOP.record_log()
    run = train(log, "mpc", tmp_path)
    for column in (0, -1):  # The measurement and the readback.
        assert_recovers_from_nan(run, log, column, tripped_rows=2)


def test_nan_trips_while_in_rows_of_derivative_filter_then_selects_dial_0(run, field_log):
    tripped_rows = LogAnalysis(field_log).control_law.history
    assert 2 < tripped_rows < leeway.Controller(run).history
    assert_recovers_from_nan(run, field_log, 0, tripped_rows)


def assert_recovers_from_nan(run, log, column, tripped_rows):
    """Check a trip, then dial 0 until the NaN has left the window, and then dial 1."""
    history = leeway.Controller(run).history
    rows = np.hstack([log.readings, log.applied])[1000 : 1010 + 2 * history]
    faulty_rows = rows.copy()
    faulty_rows[history, column] = np.nan

    def replay_rows(rows, dial):
        """Return the actions and the statuses from row `history` on."""
        controller = leeway.Controller(run)
        moves = [controller.act(row, dial, timestamp=0) for row in rows][history:]
        return np.array([[*move.values()] for move in moves]), [move.status for move in moves]

    actions, statuses = replay_rows(faulty_rows, 1)
    (existing, _), (new, _) = replay_rows(rows, 0), replay_rows(rows, 1)
    degraded = ["degraded"] * (history - tripped_rows)
    assert statuses == ["tripped"] * tripped_rows + degraded + ["ok"] * 10
    assert np.isfinite(actions).all()
    for period in (slice(tripped_rows, history), slice(history, None)):
        assert abs(new - existing)[period].max() > 0.01
    np.testing.assert_allclose(
        actions[tripped_rows:history], existing[tripped_rows:history], atol=1e-4
    )
    np.testing.assert_allclose(actions[history:], new[history:], atol=1e-4)


@pytest.mark.parametrize("run", ["mpc"], indirect=True)
def test_classical_run_gets_verdict_trials_and_report(run, field_log, tmp_path):
    directory = shutil.copytree(run.path, tmp_path / "run")
    assert train(field_log, run.method, directory, report=True).verdict == "better"
    assert leeway.tune(directory, plant=CASE.name, budget=2, episodes=1).trials == 2
    assert leeway.report(directory).verdict == "better"


@pytest.mark.parametrize("run", ["leeway"], indirect=True)
def test_default_run_reports_both_baselines(run, field_log, tmp_path):
    directory = shutil.copytree(run.path, tmp_path / "run")
    page = train(field_log, run.method, directory, report=True).report.read_text("utf-8")
    assert re.search(r"Existing.*Retuned PID.*MPC.*Leeway, dial", page)
    comparison = Assessment.read(directory / "assessment.json").comparison
    existing_reward = comparison.performances[0].mean_reward
    assert min(x.mean_reward for x in comparison.baselines.values()) > existing_reward


@pytest.mark.parametrize("method", ["pid", "mpc"])
def test_classical_method_refuses_constant_setpoint_with_remedy(method, tmp_path):
    log = SINGLE_LOOP.record_log(SINGLE_LOOP.sample_scenario(step_size=0))
    with pytest.raises(leeway.InputError, match=r"effect of u0\. Plan a test with `leeway excite`"):
        train(log, method, tmp_path)


def test_history_shorter_than_existing_controller_needs_is_refused(tmp_path):
    settings = {"dynamics": "identified", "history": 1}
    with pytest.raises(leeway.InputError, match=r"history = 1 .* at least 2 rows"):
        train(SINGLE_LOOP.record_log(), "leeway", tmp_path, settings=settings)


def test_printed_pid_settings_reproduce_dial_1_and_logged_ones_dial_0(tmp_path):
    plant = LinearPlant([[2, 1]], 10, [[4, 6]], has_disturbance=True)
    scenario = plant.sample_scenario(400, step_size=0.5)
    run = train(plant.record_log(), "pid", tmp_path)
    controller, line = leeway.Controller(run), run.description[-1]
    assert line.startswith("Dial 1: u0 controls y0 to r0: tuned PID") and "reverse acting" in line

    def parse_setting(name, default=None):
        return float(x[1]) if (x := re.search(rf"{name} (-?[\d.]*\d)", line)) else default

    gain, feedforward = parse_setting("gain"), parse_setting("feedforward")
    integral_time, derivative_time, filter_time = (
        parse_setting(name) / PERIOD
        for name in ("integral time", "derivative time", "derivative filter")
    )
    setpoint_weight, integral, derivative = parse_setting("setpoint weight", 1), 0, 0

    def compute_positional_pid(window):
        nonlocal integral, derivative
        (previous, *_), (output, feed, setpoint) = window.readings[0]
        integral += (setpoint - output) / integral_time
        derivative += (previous - output - derivative) / (1 + filter_time)
        terms = setpoint_weight * setpoint - output + integral + derivative_time * derivative
        return [gain * terms + feedforward * feed]

    for dial, policy in enumerate([plant.compute_pi_action, compute_positional_pid]):
        _, actions = plant.simulate(scenario, wrap_controller(controller, dial), controller.history)
        np.testing.assert_allclose(actions, plant.simulate(scenario, policy)[1], atol=2e-3)


def test_training_rollout_matches_exported_policy_on_same_plant(tmp_path):
    plant, scenario, length = TWO_LOOPS, TWO_LOOPS.sample_scenario(1200), 300
    reward = "-abs(y0 - r0) - abs(y1 - r1) - abs(change(u0) + change(feed)) - abs(change(u1))"
    task = plant.build_task({"max_step": 0.15}, reward=reward)
    analysis, method = (
        plant.build_exact_analysis(plant.record_log(scenario, task)),
        METHODS["leeway"],
    )
    overrides = {"dynamics": "identified", "batch_size": 2, "lookahead": length}
    settings = method.resolve_settings("fast", task, overrides, analysis)
    problem = method.build_problem(settings, analysis, None)
    replay = problem.tuning.replay
    plants = convert_to_float32(DeviationModel.from_parameters(plant.parameters[None, :, :2]))
    data = problem.build_dataset()._replace(plants=plants)
    (stage,) = method.build_stages(settings, problem)
    state = stage.start({}, data, jax.random.key(0))

    shape = state.actor.params.weights[-1].shape
    weights = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
    state = eqx.tree_at(lambda x: x.actor.params.weights[-1], state, weights)
    state = eqx.tree_at(lambda x: x.early_stopping.network, state, state.actor.params)
    rollouts = state.rollouts._replace(row=np.zeros(2, np.int32))
    state = state._replace(rollouts=rollouts, plant_indices=rollouts.row)
    compute_loss = jax.jit(partial(policy_gradient._compute_loss, settings, task))
    _, (rollouts, gain) = compute_loss(state, data, state.actor.params)

    (tmp_path / "controller.onnx").write_bytes(export_controller(method, state, problem))
    controller = leeway.Controller(tmp_path / "controller.onnx")
    added_noise = (replay.readings - analysis.log.readings)[: length + 1, :2]
    scenario = replace(
        scenario,
        loads=scenario.loads[: length + 1] + added_noise,
        exogenous=scenario.exogenous[: length + 1],
    )
    log = plant.record_log(scenario, task, wrap_controller(controller, 1), controller.history)
    assert (abs(log.actions - log.applied) > 0.149).any()
    expected = np.hstack(
        [
            (log.next_readings - replay.next_readings[:length])[:, :2],
            log.actions - replay.actions[:length],
        ]
    )
    assert abs(expected[-controller.history :]).max() > 0.1
    np.testing.assert_allclose(rollouts.window[0], expected[-controller.history :], atol=1e-3)
    logged_actions = iter(replay.actions)
    logged = plant.record_log(scenario, task, lambda _: [next(logged_actions)])
    improvement = (log.mean_reward - logged.mean_reward) / problem.tuning.reward_scale
    assert gain == pytest.approx(improvement, abs=1e-3)


def test_unmoved_setpoint_is_familiar_within_range_of_its_measurement(tmp_path):
    scenario = TWO_LOOPS.sample_scenario()
    scenario.exogenous[:, -1] = 0
    log = TWO_LOOPS.record_log(scenario)
    run, row = train(log, "pid", tmp_path), np.r_[log.readings[0], log.applied[0]]
    statuses = []
    for setpoint in np.array([1, 10]) * log.readings[:, 1].max():
        row[log.readings.shape[1] - 1] = setpoint
        statuses.append(leeway.Controller(run).act(row, dial=1).status)
    assert statuses == ["ok", "unfamiliar"]
