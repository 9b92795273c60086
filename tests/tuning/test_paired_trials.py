"""Trials in which the dial alternates with 0, from `ask`'s schedule to the measured saving."""

import json
from datetime import timedelta

import numpy as np
import pytest
from tuning.tank_logs import PERIOD_SECONDS, START_TIME, write_csv

import leeway
from leeway.data.task import Task
from leeway.tuning.schedule import BlockTiming, build_schedule
from leeway.tuning.strategy import Trial

TRUE_IMPROVEMENT = 0.2  # At dial 1, and proportional to the dial.


def build_rows(dials, first_index=0, drift=1.0):
    """Return simulated rows whose cost drifts by `drift`, and falls with the dial."""
    rng, count = np.random.default_rng(first_index), len(dials) + 1
    errors = 1 + np.linspace(0, drift, count) + rng.normal(0, 0.05, count)
    errors[1:] -= TRUE_IMPROVEMENT * np.array(dials)
    return [
        {
            "time": str(START_TIME + timedelta(seconds=PERIOD_SECONDS * (first_index + index))),
            "level_1": round(12 + error, 4),
            "level_2": round(rng.normal(12, 0.01), 4),
            "pump": round(rng.normal(5, 0.2), 3),
            "dial": dial,
        }
        for index, (error, dial) in enumerate(zip(errors, [*dials, 0], strict=True))
    ]


def list_scheduled_dials(dial, seed=0):
    schedule = build_schedule(dial, [], BlockTiming(10, None), seed)
    return [schedule.get_dial(row) for row in range(schedule.rows)]


@pytest.fixture
def tell_rows(tank_run, tmp_path):
    def tell(rows, **options):
        return leeway.tune(tank_run, tell=write_csv(tmp_path / "trial.csv", rows), **options)

    return tell


def test_schedule_has_randomized_pairs():
    schedules = [build_schedule(0.4, [], BlockTiming(50, 2.0), seed) for seed in range(100)]
    pairs = np.reshape([schedule.dials for schedule in schedules], (100, 8, 2))
    assert (np.sort(pairs) == [0, 0.4]).all()
    assert (pairs[..., 0] > 0).mean(axis=0) == pytest.approx(0.5, abs=0.15)
    assert (schedules[0].rows, schedules[0].duration) == (2400, 4800)
    assert schedules[0].get_dial(2400) == 0


def test_only_a_repeated_dial_gets_a_longer_schedule():
    trials = [Trial(0.4, 1, 0.1, improvement=1, baseline=0, pairs=8)]
    counts = [len(build_schedule(x, trials, BlockTiming(10, None), 0).dials) for x in (0.4, 0.5)]
    assert counts == [32, 16]


@pytest.mark.parametrize(
    ("keys", "settling_periods", "expected"),
    [({}, None, 10), ({"history": 30}, None, 30), ({"horizon": 500}, None, 100), ({}, 70, 70)],
)
def test_washout_source(keys, settling_periods, expected):
    task = Task.numbered(1, [(0, 1)], reward="observation_0", period=5, **keys)
    assert BlockTiming.from_task(task, settling_periods).washout_rows == expected


def test_scheduled_search_ends_with_true_saving(tank_run, tell_rows):
    row_count = 0
    while not (step := leeway.tune(tank_run, ask=True)).done:
        assert leeway.tune(tank_run, ask=True) == step
        dials = [step.schedule.get_dial(row) for row in range(step.schedule.rows)]
        tell_rows(build_rows(dials, row_count, drift=0.3))
        row_count += len(dials) + 1
    assert (step.dial, step.schedule, step.saving.better) == (1, None, True)
    assert step.saving.low < TRUE_IMPROVEMENT < step.saving.high
    assert step.saving.high - step.saving.low < 0.6 * TRUE_IMPROVEMENT
    assert "measured saving at dial 1" in step.reason


@pytest.mark.parametrize("strategy", ["autopilot", "inc-beh"])
def test_paired_trial_needs_no_other_baseline(tell_rows, strategy):
    result = tell_rows(build_rows(list_scheduled_dials(0.5)), strategy=strategy)
    (trial,) = result.history
    assert (result.dial, trial.pairs, result.findings) == (0.5, 8, [])
    assert trial.improvement == pytest.approx(0.1, abs=3 * trial.error)
    assert trial.baseline == pytest.approx(-1.5, abs=0.05)


def test_paired_trial_on_costly_day_is_compared_within_day(tank_run, tell_rows):
    leeway.tune(tank_run, tell=-0.2, dial=0)
    result = tell_rows(build_rows(list_scheduled_dials(1)))
    assert (result.dial, result.history[1].score) == (1, pytest.approx(0, abs=0.06))


def test_one_switch_is_scored_as_single_dial(tell_rows):
    result = tell_rows(build_rows([0] * 200 + [1] * 200, drift=0))
    (trial,) = result.history
    assert (trial.dial, trial.error, result.saving) == (1, None, None)
    assert trial.score == pytest.approx(-0.81, abs=0.01)
    assert [finding.kind for finding in result.findings] == ["unpaired"]


def test_missing_dial_column_is_noted(tell_rows):
    rows = build_rows([0.5] * 200)
    for row in rows:
        del row["dial"]
    assert "no dial column" in tell_rows(rows, dial=0.5).findings[0].message


def test_cumulative_export_scores_only_new_trial(tell_rows):
    first = build_rows(list_scheduled_dials(0.5), drift=0)
    second = build_rows(list_scheduled_dials(1, seed=1), len(first), drift=0)
    tell_rows(first)
    improvements = [trial.improvement for trial in tell_rows(first + second).history]
    assert improvements == pytest.approx([0.1, 0.2], abs=0.02)


def test_rows_without_dial_are_left_out(tell_rows):
    rows = build_rows(list_scheduled_dials(1), drift=0)
    for row in rows[100:104]:
        row |= {"dial": "", "level_1": row["level_1"] + 0.5}
    assert tell_rows(rows).history[0].improvement == pytest.approx(0.2, abs=0.015)


def test_failure_soon_after_first_switch_counts_against_candidate(tell_rows):
    rows = build_rows([0] * 1000 + [0.5] * 10)
    (trial,) = tell_rows(rows, failed=True).history
    assert (trial.dial, trial.failed) == (0.5, True)


def test_aborted_schedule_counts_only_rows_at_candidate(tell_rows):
    tell_rows(build_rows([0] * 400))
    with pytest.raises(leeway.InputError, match="has 10 new valid rows"):
        tell_rows(build_rows([0] * 60 + [0.5] * 10, first_index=1000))


def test_failure_counts_against_candidate(tell_rows):
    rows = build_rows(list_scheduled_dials(0.5))
    for index, row in enumerate(rows[-40:]):
        row["level_1"] += index / 5
    result = tell_rows(rows)
    assert (result.history[0].dial, result.history[0].failed, result.dial) == (0.5, True, 0)


@pytest.mark.parametrize(
    ("dials", "options", "message"),
    [
        ([0.3] * 100 + [0.6] * 100, {}, "holds 0.3, 0.6. Name"),
        ([0.3] * 100, {"dial": 0.5}, "holds 0.3, and not 0.5"),
        ([2.0] * 100, {}, "holds 2, outside 0 to 1"),
    ],
)
def test_ambiguous_dial_column_is_rejected(tell_rows, dials, options, message):
    with pytest.raises(leeway.InputError, match=message):
        tell_rows(build_rows(dials), **options)


def test_command_prints_schedule_and_saving(run, tank_run, tell_rows):
    assert "Run it for 120 periods" in run("tune run --ask")[1]
    leeway.tune(tank_run, tell=-1.0)
    schedule = json.loads(run("tune run --ask --json")[1])["schedule"]
    lines = run("tune run --ask")[1].splitlines()
    assert "with dial 0 for 480 periods" in lines[1]
    assert len(lines[3:]) == 1 + np.count_nonzero(np.diff([*schedule["dials"], 0]))
    tell_rows(build_rows(list_scheduled_dials(1), drift=0))
    assert "measured saving at dial 1 is +" in run("tune run")[1]
