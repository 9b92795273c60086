"""`leeway excite` on a simulated loop, whose plan is then played on the same loop."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from steady_loop import (
    DEAD_TIME,
    GAIN,
    SETPOINT,
    TASK,
    TASK_TEXT,
    TIME_CONSTANT,
    build_task,
    simulate_loop,
)

import leeway
from leeway.data.plan import ExcitationPlan
from leeway.errors import InputError
from leeway.experiment.channels import Channel
from leeway.experiment.sequences import generate_uncorrelated_sequences

STEADY = simulate_loop(np.zeros(4000))


@pytest.fixture(scope="module")
def result():
    return leeway.excite(STEADY, task=TASK)


def play_plan(result, seed=1, repetitions=1):
    """Return the tables of the same loads with the plan and without it."""
    offsets = np.tile(result.plan.offsets[:, 0], repetitions)
    is_action = result.plan.names == ("valve",)
    return simulate_loop(offsets, seed, is_action), simulate_loop(0 * offsets, seed)


def measure_error_increase(result):
    tested, ordinary = (abs(x["level"] - SETPOINT).mean() for x in play_plan(result, 1, 6))
    return tested / ordinary - 1


def test_played_plan_raises_the_error_about_as_predicted(result):
    assert result.needed and result.plan.names == ("level_sp",)
    assert result.rows == len(result.plan) <= 60 * (DEAD_TIME + 4 * TIME_CONSTANT)
    increase = measure_error_increase(result)
    assert increase < 0.15 * 1.5
    assert 0.5 < increase / result.expected_error_increase < 2


def test_log_of_the_test_identifies_the_plant_and_ends_the_test(result, tmp_path):
    logs = [STEADY, play_plan(result)[0]]
    after = leeway.excite(logs, task=TASK, out=tmp_path / "more.csv")
    assert (after.needed, after.rows, after.path) == (False, 0, None)
    assert not (tmp_path / "more.csv").exists()
    assert result.potential_cost_reduction is None
    assert 0.1 < after.potential_cost_reduction < 0.8
    assert leeway.identify(logs, task=TASK).responses[0].gain == pytest.approx(GAIN, rel=0.25)


def test_unfinished_test_goes_on_without_its_own_error_raising_the_base(result):
    after = leeway.excite([STEADY, play_plan(result)[0][:60]], task=TASK)
    assert after.needed
    assert measure_error_increase(after) < 0.15 * 1.5


def test_lower_permitted_increase_gives_a_smaller_test(result):
    small = leeway.excite(STEADY, task=TASK, max_error_increase=0.03)
    assert small.expected_error_increase <= 0.03
    assert 0.01 < measure_error_increase(small) < 0.03 * 1.5


def test_loop_without_a_setpoint_is_tested_at_its_action():
    task = build_task(reward=f"-abs(level - {SETPOINT})", setpoints={})
    result = leeway.excite(STEADY, task=task)
    assert result.plan.names == ("valve",)
    assert 0.03 < measure_error_increase(result) < 0.15 * 1.5


def test_setpoint_at_its_maximum_is_only_lowered():
    result = leeway.excite(STEADY, task=build_task(setpoints={"level_sp": {"max": SETPOINT}}))
    assert result.plan.offsets.max() == 0 > result.plan.offsets.min()
    assert result.signals[0].limited_by == "the min and max of level_sp"


def test_constraint_is_violated_no_more_often_than_before(result):
    limit = STEADY["level"].quantile(0.9)
    task = build_task(constraints={"high": {"rule": f"level <= {limit}"}})
    (unconstrained, _), (tested, ordinary) = (
        [(table["level"] > limit).mean() for table in play_plan(each, 1, 6)]
        for each in (result, leeway.excite(STEADY, task=task))
    )
    assert tested <= ordinary < unconstrained


def test_limits_on_both_sides_give_a_reason_and_no_file(tmp_path):
    low, high = STEADY["level"].min() - 1e-4, STEADY["level"].max() + 1e-4
    task = build_task(failure=f"level < {low} or level > {high}")
    result = leeway.excite(STEADY, task=task, out=tmp_path / "plan.csv")
    assert (result.needed, result.rows, result.plan) == (True, 0, None)
    assert "would exceed the failure rule" in result.reason
    assert not [*tmp_path.iterdir()]


def test_existing_file_is_kept_unless_it_is_this_plan(result, tmp_path):
    (path := tmp_path / "plan.csv").write_bytes(result.plan.format_csv())
    assert leeway.excite(STEADY, task=TASK, out=path).path == path
    STEADY.write_csv(path)
    with pytest.raises(InputError, match="exists and is not this plan"):
        leeway.excite(path, task=TASK, out=path)
    assert pl.read_csv(path).equals(STEADY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_error_increase": 15}, "not 15. Give 0.15 for 15%"),
        ({"max_error_increase": float("nan")}, "not nan"),
        ({"max_error_increase": 0}, "not 0"),
        ({"out": "task.toml"}, "not a CSV file"),
        ({"log": STEADY[:50]}, "48 rows"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        leeway.excite(**{"log": STEADY, "task": TASK} | arguments)


def test_command_writes_the_plan_without_importing_jax(result, tmp_path):
    STEADY.write_csv(tmp_path / "log.csv")
    (tmp_path / "task.toml").write_text(TASK_TEXT)
    program = "import sys; sys.modules['jax'] = None; from leeway.cli import main; main()"
    arguments = ["excite", "log.csv", "--task", "task.toml", "--out", "plan.csv", "--json"]
    document = json.loads(
        subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=tmp_path)
    )
    assert (document["needed"], document["rows"]) == (True, result.rows)
    plan = ExcitationPlan.read(tmp_path / "plan.csv", TASK)
    np.testing.assert_array_equal(plan.offsets, result.plan.offsets)


def test_error_increase_matches_the_closed_form_for_a_uniform_error():
    channel = Channel("sp", "valve", "level", None, [np.linspace(-1, 1, 5001)])
    increases = channel.predict_error_increase(np.array([[0.0], [0.5], [-0.5], [3]]))
    np.testing.assert_allclose(increases, [0, 0.25, 0.25, 5], atol=1e-3)


def test_sequences_have_zero_mean_and_are_uncorrelated():
    sequences = generate_uncorrelated_sequences(3000, [20, 20, 20])
    assert abs(sequences.mean(axis=1)).max() < 0.01
    assert np.count_nonzero(np.diff(sequences), axis=1).tolist() == [149] * 3
    assert abs(np.corrcoef(sequences) - np.eye(3)).max() < 0.15
