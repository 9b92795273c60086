"""`leeway.tune` given a trial's log: its failures, its checks and its duplicate rows."""

import numpy as np
import pytest
import toy
from tuning.tank_logs import PERIOD_SECONDS, TASK, copy_task, simulate_rows, write_csv

import leeway

AUTO_TASK = copy_task(valid="mode == 'auto'")
RANGE = {"min": 0, "max": 25}


@pytest.fixture
def tell(tank_run, tmp_path):
    """Return a function that tells rows as a CSV file, and returns the resulting trial."""

    def tell_rows(rows, dial=0.2, **options):
        path = write_csv(tmp_path / "trial.csv", rows)
        return leeway.tune(tank_run, tell=path, dial=dial, **options).history[-1]

    return tell_rows


@pytest.fixture(params=["dated", "elapsed", "untimed"])
def tell_with_clock(request, tell):
    """As `tell`, with absolute times, times that restart at 0 in each export, or none."""

    def tell_rows(rows, **options):
        if request.param == "elapsed":
            rows = [row | {"time": PERIOD_SECONDS * index} for index, row in enumerate(rows)]
        if request.param == "untimed":
            rows = [row | {"time": ""} for row in rows]
            options["task"] = copy_task(time=None)
        return tell(rows, **options)

    return tell_rows


def test_files_of_one_tag_score_as_one_trial(tank_run, tmp_path):
    rows = simulate_rows(200)
    paths = [
        write_csv(tmp_path / f"{name}.csv", [{"time": x["time"], "value": x[name]} for x in rows])
        for name in (*TASK.signals, *TASK.actions)
        if name in rows[0]
    ]
    expected = leeway.read_log(write_csv(tmp_path / "wide.csv", rows), TASK).mean_reward
    (trial,) = leeway.tune(tank_run, tell=paths, dial=0.2).history
    assert trial.score == pytest.approx(expected)


def convert_to_arrays(rows):
    return {
        "observations": np.array([[row["level_1"], row["level_2"]] for row in rows]),
        "actions": np.array([row["pump"] for row in rows]),
        "terminals": np.zeros(len(rows), bool),
    }


def compute_mean_reward(rows):
    return -np.mean([abs(row["level_1"] - 12) + abs(row["level_2"] - 12) for row in rows])


@pytest.mark.parametrize("index", [0, 150, 299])
@pytest.mark.parametrize(
    "other_cells",
    [{}, {"level_2": "Bad"}, {"level_2": -9999}, {"pump": ""}, {"mode": "MAN"}],
    ids=str,
)
def test_failure_is_found_in_any_row(tell, index, other_cells):
    rows = simulate_rows(300)
    rows[index] |= {"level_1": 20.5, **other_cells}
    assert tell(rows, task=AUTO_TASK).failed


def test_failure_beside_bad_cell_limits_next_dial(tank_run, tell):
    tell(simulate_rows(300), dial=0)
    rows = simulate_rows(300, seed=1, first_index=300)
    rows[150] |= {"level_1": 20.5, "level_2": "Bad"}
    tell(rows, dial=0.05)
    assert leeway.tune(tank_run, ask=True).dial < 0.05


def test_failure_is_found_between_two_gaps(tell):
    rows = simulate_rows(300)
    rows[150]["level_1"] = 20.5
    assert tell([*rows[:140], rows[150], *rows[160:]]).failed


def test_failure_is_found_in_row_without_time(tell):
    rows = simulate_rows(300)
    rows[150] |= {"level_1": 20.5, "time": ""}
    assert tell(rows).failed


def test_failure_is_found_in_file_without_valid_rows(tank_run, tmp_path):
    rows = simulate_rows(300)
    manual_rows = [row | {"mode": "MAN", "level_1": 20.5} for row in rows[250:]]
    paths = [write_csv(tmp_path / "a.csv", rows[:250]), write_csv(tmp_path / "b.csv", manual_rows)]
    assert leeway.tune(tank_run, tell=paths, dial=0.2, task=AUTO_TASK).history[0].failed
    with pytest.raises(leeway.InputError, match="also shows a failure"):
        leeway.tune(tank_run, tell=paths[1], dial=0.2, task=AUTO_TASK)


def test_failure_is_found_when_valid_rule_shares_its_signal(tell):
    rows = simulate_rows(300)
    rows[150] |= {"level_1": 20.5, "mode": "MAN"}
    assert tell(rows, task=copy_task(valid="mode == 'auto' and level_1 < 30")).failed


@pytest.mark.parametrize(
    "task",
    [
        copy_task(valid="level_1 < 20"),
        copy_task(observations={"level_1": {"min": 5, "max": 18}, "level_2": {}}),
    ],
    ids=["valid rule", "stated range"],
)
def test_gradual_overflow_is_failure_though_excluded(tell, task):
    rows = simulate_rows(300)
    for row, level in zip(rows[-40:], np.linspace(12, 21, 40), strict=True):
        row["level_1"] = level
    assert tell(rows, task=task).failed


@pytest.mark.parametrize("index", [0, 150, 299])
@pytest.mark.parametrize("other_level", [12, -9999])
def test_failure_is_found_in_arrays(tank_run, index, other_level):
    rows = simulate_rows(300)
    rows[index] |= {"level_1": 20.5, "level_2": other_level}
    assert leeway.tune(tank_run, tell=convert_to_arrays(rows), dial=0.2).history[0].failed


def test_terminal_flag_in_arrays_is_failure(tank_run):
    arrays = convert_to_arrays(simulate_rows(300))
    arrays["terminals"][-1] = True
    assert leeway.tune(tank_run, tell=arrays, dial=0.2).history[0].failed


@pytest.mark.parametrize("index", [0, 150, 299])
@pytest.mark.parametrize("other_level", [12, "Bad"])
def test_failure_is_found_in_log_object(tank_run, tmp_path, index, other_level):
    rows = simulate_rows(300)
    rows[index] |= {"level_1": 20.5, "level_2": other_level}
    log = leeway.read_log(write_csv(tmp_path / "trial.csv", rows), TASK)
    assert leeway.tune(tank_run, tell=log, dial=0.2).history[0].failed


@pytest.mark.parametrize("code", [32767, 9999, 850, 99, 0, -1, -99, -9999, "OFF", "inf"])
def test_fault_code_is_no_failure(tell, code):
    rows = simulate_rows(300)
    for row in rows[150:155]:
        row |= {"level_2": code, "mode": "MAN"}
    rows[149]["mode"] = "MAN"
    trial = tell(rows, task=AUTO_TASK)
    assert not trial.failed
    assert trial.score == pytest.approx(compute_mean_reward(rows[1:149] + rows[156:]), rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"valid": "mode == 'auto' and level_1 < 25"},
        {"valid": "mode == 'auto'", "observations": {"level_1": RANGE, "level_2": RANGE}},
    ],
    ids=["valid rule", "stated range"],
)
def test_jump_to_excluded_value_is_no_failure(tell, changes):
    rows = simulate_rows(300)
    rows[150] |= {"level_1": 26, "level_2": "Bad"}
    assert not tell(rows, task=copy_task(**changes)).failed


@pytest.mark.parametrize("code", [-9999, 32767, 0, -1, "OFF"])
def test_fault_codes_are_left_out_of_baseline(tank_run, tmp_path, code):
    rows = simulate_rows(1000)
    for row in rows[300:360]:
        row["level_1"] = code
    result = leeway.tune(tank_run, tell=write_csv(tmp_path / "trial.csv", rows), dial=0)
    expected_score = compute_mean_reward(rows[1:300] + rows[361:])
    assert result.history[0].score == pytest.approx(expected_score, rel=1e-4)
    assert not result.history[0].failed
    assert [finding.kind for finding in result.findings] == ["fault"]


def test_fault_code_on_every_row_is_refused(tell):
    with pytest.raises(leeway.InputError, match=r"level_1 is a fault \(-9999\)"):
        tell([row | {"level_1": -9999} for row in simulate_rows(300)])


def test_training_findings_do_not_refuse_trial(tank_run, tmp_path):
    rows = [row | {"pump": 5} for row in simulate_rows(30)]
    path = write_csv(tmp_path / "trial.csv", rows)
    assert {"short", "unexcited"} <= {x.kind for x in leeway.inspect(path, task=TASK).findings}
    result = leeway.tune(tank_run, tell=path, dial=0)
    assert result.findings == []
    assert result.history[0].score == pytest.approx(compute_mean_reward(rows[1:]), rel=1e-4)


def test_resampled_log_is_refused_without_write(tank_run, tell):
    rows = simulate_rows(600)
    held_rows = [rows[index // 4 * 4] | {"time": row["time"]} for index, row in enumerate(rows)]
    before = toy.read_files(tank_run)
    with pytest.raises(leeway.InputError, match="Only one row in 4"):
        tell(held_rows)
    assert toy.read_files(tank_run) == before


def test_refused_finding_does_not_lose_failure(tell):
    rows = [row | {"pump": 11} for row in simulate_rows(60)] + simulate_rows(240, 1, 60)
    with pytest.raises(leeway.InputError, match="outside its limits"):
        tell(rows)
    rows[150]["level_1"] = 20.5
    assert tell(rows).failed


def test_same_export_is_scored_once(tank_run, tell_with_clock):
    rows = simulate_rows(300)
    tell_with_clock(rows, dial=0)
    for _ in range(3):
        with pytest.raises(leeway.InputError, match="already scored"):
            tell_with_clock(rows)
    assert leeway.tune(tank_run).trials == 1


@pytest.mark.parametrize("overlap", [0, 1, 2, 5, 77, 600], ids="overlap={}".format)
def test_overlapping_exports_score_only_new_rows(tell_with_clock, overlap):
    rows = simulate_rows(1800)
    tell_with_clock(rows[:600], dial=0)
    for start in (600, 1200):
        trial = tell_with_clock(rows[0 if overlap == 600 else start - overlap : start + 600])
        new_rows = rows[start + (overlap == 0) : start + 600]
        assert trial.rows == len(new_rows)
        assert trial.score == pytest.approx(compute_mean_reward(new_rows), rel=1e-4)


def test_excerpt_of_training_log_is_refused_after_baseline(tank_run, tell_with_clock):
    rows = simulate_rows(2000, seed=100)
    assert tell_with_clock(rows, dial=0).rows == 1999
    with pytest.raises(leeway.InputError, match="already scored"):
        tell_with_clock(rows[703:911])


def test_undo_frees_rows(tank_run, tell_with_clock):
    rows = simulate_rows(300)
    first = tell_with_clock(rows, dial=0.1)
    leeway.tune(tank_run, undo=True)
    second = tell_with_clock(rows, dial=0.3)
    assert (second.dial, second.rows, second.score) == (0.3, first.rows, first.score)


def test_distinct_trials_keep_all_rows(tell_with_clock):
    trials = [tell_with_clock(simulate_rows(300, seed, 300 * seed)) for seed in range(3)]
    assert [trial.rows for trial in trials] == [299] * 3


def test_failure_is_not_inherited_by_next_export(tell_with_clock):
    rows = simulate_rows(900)
    for row in rows[297:303]:
        row |= {"level_1": 20.5, "level_2": "Bad"}
    rows[800]["level_2"] = 20.5
    assert [tell_with_clock(rows[:stop]).failed for stop in (300, 600, 900)] == [True, False, True]


def test_same_timestamps_with_other_rounding_are_duplicates(tell):
    rows = simulate_rows(300)
    tell(rows)
    with pytest.raises(leeway.InputError, match="already scored"):
        tell([row | {"level_1": round(row["level_1"], 2)} for row in rows])


def test_same_rows_in_other_format_are_duplicates(tank_run, tell):
    rows = simulate_rows(300)
    tell(rows)
    with pytest.raises(leeway.InputError, match="already scored"):
        leeway.tune(tank_run, tell=convert_to_arrays(rows), dial=0.4)


def test_overlapping_sources_of_one_trial_count_once(tank_run):
    rows = simulate_rows(300)
    sources = [convert_to_arrays(part) for part in (rows[:200], rows[:200], rows[150:])]
    result = leeway.tune(tank_run, tell=sources, dial=0)
    assert result.history[0].rows == 299
    assert [finding.kind for finding in result.findings] == ["already scored"]


def test_one_export_holds_trials_selected_by_valid_rule(tell):
    rows = [row | {"mode": "AB"[index // 150]} for index, row in enumerate(simulate_rows(300))]
    trials = [tell(rows, task=copy_task(valid=f"mode == '{mode}'")) for mode in "ab"]
    assert [trial.rows for trial in trials] == [149, 149]


def test_record_stays_small_for_long_fragmented_log(tank_run, tell):
    rows = simulate_rows(20_000)
    for row in rows[::50]:
        row["level_2"] = "Bad"
    tell(rows)
    assert (tank_run / "tuning.json").stat().st_size < 8000
