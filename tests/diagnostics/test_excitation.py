"""The findings `unexcited` and `no feedback`, on simulated loops whose excitation is known."""

import level_loop
import numpy as np
import polars as pl
import pytest
from lag_loop import TASK, make_table

import leeway
from leeway.sysid.analysis import LogAnalysis

FEEDBACK_KINDS = {"unexcited", "no feedback"}


def list_findings(table, task=TASK):
    return [x for x in leeway.inspect(table, task=task).findings if x.kind in FEEDBACK_KINDS]


def make_open_loop_table(outputs):
    impulse = np.r_[0, 0.1 * 0.9 ** np.arange(100)]
    noise = np.random.default_rng(0).normal(0, 0.02, len(outputs))
    measurements = np.convolve(outputs, impulse)[: len(outputs)] + noise
    return pl.DataFrame({"measurement": measurements, "setpoint": 0.0, "output": outputs})


def test_dithered_loop_has_feedback_and_excitation():
    assert list_findings(make_table(step_size=0, dither_std=0.3, row_count=8000)) == []


def test_servo_on_smooth_reference_has_feedback():
    references, position, previous, speed, rows = np.sin(np.arange(2000) / 150), 0, 0, 0, []
    for reference in references + 0.4 * np.sin(np.arange(2000) / 53):
        drive = 150 * (0.12 * (reference - position) - (position - previous))
        rows.append((position, reference, drive))
        speed = 0.99 * speed + 0.002 * drive
        previous, position = position, position + speed
    table = pl.DataFrame(np.array(rows), ["measurement", "setpoint", "output"])
    assert "no feedback" not in [x.kind for x in list_findings(table)]


@pytest.mark.parametrize(
    ("reward", "base_period"), [(TASK.reward, 800), (TASK.reward, 3000), ("-abs(output)", 3000)]
)
def test_multisine_test_is_open_loop_and_excited(reward, base_period):
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (35, 1))
    angles = 2 * np.pi * np.outer(np.arange(1, 36), np.arange(800)) / base_period + phases
    outputs = np.sin(angles).sum(axis=0)
    task = leeway.Task(**TASK.model_dump() | {"reward": reward})
    assert [x.kind for x in list_findings(make_open_loop_table(outputs), task)] == ["no feedback"]


def test_random_moves_with_nonlinear_effect_are_not_unexcited():
    outputs = np.random.default_rng(1).normal(size=1000)
    table = make_open_loop_table(outputs**2).with_columns(output=outputs)
    assert [x.kind for x in list_findings(table)] == ["no feedback"]


def test_loop_with_manual_bumps_has_feedback_and_excitation():
    plant, rng, rows, valve, error = level_loop.LevelLoop(1, 0), np.random.default_rng(0), [], 50, 0
    for row in range(5000):
        level, is_manual = plant.read_sensors()[0, 0], row % 200 >= 170
        previous_error, error = error, level - 50
        if not is_manual:
            valve += 3 * (error - previous_error + error / 60)
        elif row % 200 == 170:
            valve += rng.choice([-10, 10])
        plant.apply_action(np.array([[valve]]))
        rows.append((level, 50, valve))
    table = pl.DataFrame(np.array(rows), ["level", "level_sp", "valve"])
    assert list_findings(table, level_loop.TASK) == []


def test_unexcited_message_counts_rows_excluded_by_valid_rule():
    table = make_table(step_size=0).with_columns(manual=pl.int_range(2000) // 50 == 20)
    (finding,) = list_findings(table, leeway.Task(**TASK.model_dump() | {"valid": "manual == 0"}))
    assert finding.kind == "unexcited" and "excludes 50 rows" in finding.message


def test_stated_response_replaces_excitation():
    table = make_table(step_size=0)
    assert [x.kind for x in list_findings(table)] == ["unexcited"]
    response = {"input": "output", "output": "measurement", "gain": 2, "dead_time": 20}
    response["time_constant"] = 50
    assert list_findings(table, leeway.Task(**TASK.model_dump() | {"responses": [response]})) == []


def test_wide_log_is_checked_without_identification(monkeypatch):
    for name in ("control_law", "plant"):
        monkeypatch.delattr(LogAnalysis, name)
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=2000) for i in range(50)}
    task = leeway.Task(**TASK.model_dump() | {"disturbances": {name: {} for name in columns}})
    assert [x.kind for x in list_findings(make_table(0).with_columns(**columns), task)] == [
        "unexcited"
    ]
