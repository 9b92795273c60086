"""Training on the old log, a test's log and the log of a controller in service, together."""

import json

import numpy as np
import polars as pl
import pytest
from steady_loop import CONTROLLER_GAIN, TASK, TASK_TEXT, TIME_CONSTANT, simulate_loop

import leeway
from leeway.experiment.sequences import generate_sequence
from leeway.methods.leeway import neural
from leeway.methods.leeway.policy import build_clone_config
from leeway.methods.leeway.settings import LeewaySettings
from leeway.ope.in_service import add_service_comparison
from leeway.runs.assessment import Verdict
from leeway.serving.recorder import Recorder
from leeway.serving.status import Row
from leeway.sysid.analysis import LogAnalysis

SERVICE_FACTOR = 2  # The gain of the controller in service, over the original one.
STEADY = simulate_loop(np.zeros(3000))
TEST = simulate_loop(generate_sequence(2000, 30, np.random.default_rng(0)), seed=1)
SERVICE = simulate_loop(np.zeros(4000), seed=2, gain_factor=SERVICE_FACTOR)


def analyze_logs(*sources):
    return LogAnalysis(leeway.read_log(sources, TASK))


def write_recording(directory, table, dial):
    """Record `table` as `serve` does in control mode, where a readback is the previous demand."""
    recorder = Recorder(directory, TASK, "control", ["valve.demand"])
    readback = table["valve"][0]
    for index, (level, setpoint, demand) in enumerate(table.iter_rows()):
        readings = [level, setpoint, readback]
        row = Row(1.8e9 + 10 * index, readings, [demand], dial, "active", "ok")
        recorder.add_row(row, 0)
        readback = demand
    recorder.flush()
    recorder.close()
    return directory


class PIController:
    history = 2

    def __init__(self, gain_factor):
        self._gain = gain_factor * CONTROLLER_GAIN

    def act_batch(self, readings, applied, dial):
        errors = readings[..., 1:] - readings[..., :1]
        move = errors[:, 1] - errors[:, 0] + errors[:, 1] / TIME_CONSTANT
        return [applied[:, -1] + self._gain * move]


@pytest.mark.parametrize("has_dial_column", [True, False])
def test_original_controller_is_recovered_beside_a_later_one(has_dial_column):
    analysis = analyze_logs(
        STEADY, TEST, SERVICE.with_columns(dial=0.7) if has_dial_column else SERVICE
    )
    (loop,) = analysis.control_law.loops
    assert loop.is_matched and loop.gain == pytest.approx(CONTROLLER_GAIN, rel=1e-3)
    np.testing.assert_array_equal(analysis.is_original, analysis.log.source_indices < 2)
    kinds = [finding.kind for finding in leeway.inspect(analysis.log).findings]
    assert kinds == ["later controller"] * (not has_dial_column)


def test_logs_of_one_controller_all_count_as_original():
    assert analyze_logs(STEADY, TEST).is_original.all()


def test_dial_column_marks_single_rows_and_may_be_empty():
    dials = np.repeat([np.nan, 0, 0.35, np.nan], 1000)
    table = SERVICE.with_columns(pl.Series("Dial", dials, nan_to_null=True))
    log, plain_log = (leeway.read_log(x, TASK) for x in (table, SERVICE))
    np.testing.assert_array_equal(log.readings, plain_log.readings)
    np.testing.assert_array_equal(log.dials, np.nan_to_num(dials)[1:-1])
    assert log.digest() != plain_log.digest()


@pytest.mark.parametrize("value", [0, 40, "left"])
def test_dial_column_without_a_dial_above_zero_is_ignored(value):
    assert leeway.read_log(SERVICE.with_columns(dial=pl.lit(value)), TASK).dials is None


def test_log_without_the_original_controller_asks_for_it():
    findings = leeway.inspect(TEST.with_columns(dial=1.0), task=TASK).findings
    assert [x.message for x in findings if "Add the log from which" in x.message]


def test_steady_rows_are_left_out_of_the_identification_only_beside_a_test():
    assert len(analyze_logs(STEADY).excited_log) == len(STEADY) - 2
    sources = analyze_logs(STEADY, TEST).excited_log.source_indices
    np.testing.assert_array_equal(sources, np.ones(len(TEST) - 2))


def test_neural_clone_imitates_only_the_original_controller():
    analysis = analyze_logs(STEADY, SERVICE.with_columns(dial=1.0))
    settings = LeewaySettings(history=2, bc_history=2)
    problem = neural.build_problem(settings, analysis, None)
    config = build_clone_config(settings, problem.features, None, problem.original_rows)
    assert (len(config.rows), config.max_steps) == (len(STEADY) - 2, 0)  # An exact linear fit.
    assert build_clone_config(settings, problem.features).max_steps > 0


@pytest.mark.parametrize(
    ("gain_factor", "word"), [(1, "worse"), (SERVICE_FACTOR, "cannot tell"), (5, "better")]
)
def test_comparison_with_service_matches_the_true_plant(gain_factor, word):
    analysis = analyze_logs(STEADY, SERVICE.with_columns(dial=0.7), TEST)
    verdict = Verdict(word="better", recommended_dial=1, reasons=["First.", "Last."], gains=[])
    verdict = add_service_comparison(verdict, analysis, PIController(gain_factor), True)
    new_table = simulate_loop(np.zeros(len(SERVICE)), seed=2, gain_factor=gain_factor)
    new, old = (leeway.read_log(x, TASK).mean_reward for x in (new_table, SERVICE))
    comparison = verdict.in_service
    assert (comparison.word, comparison.dial) == (word, 0.7)
    assert comparison.estimate == pytest.approx(1 - new / old, abs=0.04)
    assert comparison.low < 1 - new / old < comparison.high
    assert ("Keep the one in service" in verdict.reasons[1]) == (word != "better")


def test_retraining_on_a_recording_keeps_dial_zero_and_compares(run, tmp_path):
    (tmp_path / "task.toml").write_text(TASK_TEXT)
    STEADY.write_csv(tmp_path / "old.csv")
    TEST.write_csv(tmp_path / "test.csv")
    write_recording(tmp_path / "recording", SERVICE, 0.7)
    command = "train old.csv test.csv recording --task task.toml --method pid --out run --json"
    result = json.loads(run(command)[1])
    assert (result["verdict"], result["in_service"]["word"]) == ("better", "better")
    assert "in service at dial 0.7" in (tmp_path / "run/report.html").read_text("utf-8")
    log, controller = leeway.read_log(STEADY, TASK), leeway.Controller(tmp_path / "run")
    windows = log.get_windows(rows := np.arange(100, 200), controller.history)
    np.testing.assert_allclose(controller.act_batch(*windows, 0)[0], log.actions[rows], atol=1e-3)
