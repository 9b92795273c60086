import json
import tomllib
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import table_layouts
from sample_tables import make_times, write_csv

import leeway
from leeway import InputError
from leeway.task_template.performance import estimate_oscillation_period

ROW_COUNT = 1200
TIMES = make_times(ROW_COUNT)
ROWS = np.arange(ROW_COUNT)


def simulate_loop(seed, *, has_steps=True, load=0.0, is_manual=False):
    """Return the measurement, the setpoint and the action of a PI loop on a first-order plant."""
    rng = np.random.default_rng(seed)
    setpoint = 50 + has_steps * np.repeat(rng.uniform(-5, 5, ROW_COUNT // 100), 100)
    load = load + np.cumsum(rng.normal(0, 0.05, ROW_COUNT))
    is_manual = np.broadcast_to(is_manual, ROW_COUNT)
    measurement, action = np.zeros((2, ROW_COUNT))
    state, output, last_error = 50.0, 50.0, 0.0
    for i in ROWS:
        measurement[i] = state + rng.normal(0, 0.1)
        error = setpoint[i] - measurement[i]
        if not is_manual[i]:
            output += 1.2 * (error - last_error + error / 5)
        elif i % 25 == 0:
            output += rng.choice([-3, 3])
        action[i], last_error = output, error
        state += 0.2 * (output + load[i] - state)
    return measurement, setpoint, action


def make_table(*loops, **columns):
    """Return a frame from (headers, series) pairs, and other columns."""
    named = {name: x for headers, series in loops for name, x in zip(headers, series, strict=True)}
    return pl.DataFrame({"time": TIMES, **named, **columns})


def infer_task(source, **options):
    return tomllib.loads(leeway.inspect(source, **options).starting_task)


def list_loop_columns(task):
    signals = task["observations"] | task["setpoints"] | task["actions"]
    return [tuple(signals[name]["column"] for name in x.values()) for x in task.get("loops", [])]


FIRST, SECOND = ("31TIC204.PV", "31TIC204.SV", "31TIC204.MV"), ("PT_88", "PIC_88.SPT", "PV_88.OUT")
TWO_LOOPS = make_table((FIRST, simulate_loop(0)), (SECOND, simulate_loop(1)), bSpLimit=0)


def test_tagged_loops_are_paired_and_task_reads_table():
    task = infer_task(TWO_LOOPS)
    assert list_loop_columns(task) == [FIRST, SECOND]
    assert [*task["setpoints"]] == ["tag_31tic204_sv", "pic_88_spt"]
    log = leeway.read_log(TWO_LOOPS, leeway.Task(**task))
    assert len(log) == ROW_COUNT - 1
    assert log.mean_reward == pytest.approx(-2, rel=0.1)  # Each error is divided by its mean.


@pytest.mark.parametrize(
    "headers",
    [
        (("Zone T", "Zone Sp", "Htg Vlv Cmd"), ("Supply T", "Supply Sp", "Clg Vlv Cmd")),
        (("TIC1.PV", "TIC1.SP", "FV7.OUT"), ("TIC2.PV", "TIC2.SP", "FV8.OUT")),
        (("a", "b", "c"), ("d", "e", "f")),
    ],
)
def test_data_pair_loops_that_names_do_not(headers):
    table = make_table(*zip(headers, map(simulate_loop, (0, 1)), strict=True))
    shuffled = table.select(table.columns[i] for i in (0, 6, 1, 5, 3, 4, 2))
    assert sorted(list_loop_columns(infer_task(shuffled))) == sorted(headers)


def test_action_of_another_loop_is_not_confirmed_by_its_tag():
    measurement, setpoint, _ = simulate_loop(0)
    text = leeway.inspect(make_table((FIRST, (measurement, setpoint, simulate_loop(1)[2]))))
    assert "loops" not in tomllib.loads(text.starting_task)
    assert "# [[loops]]  # tag_31tic204_mv is not confirmed" in text.starting_task


def test_setpoint_in_no_column_becomes_constant_in_reward():
    measurement, _, action = simulate_loop(0, has_steps=False)
    task = infer_task(make_table((("LIC1.PV", "LIC1.OP"), (measurement, action))))
    assert task["loops"] == [{"measurement": "lic1_pv", "action": "lic1_op"}]
    constant = float(task["reward"].removeprefix("-abs(lic1_pv - ").removesuffix(")"))
    assert constant == pytest.approx(50, abs=0.02)


@pytest.mark.parametrize("headers", [FIRST, ("temp", "target", "valve")])
def test_reward_stays_commented_for_independent_signals(headers):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        walks = 50 + np.cumsum(rng.normal(0, 0.2, (2, ROW_COUNT)), axis=1)
        measurement = (walks[0], simulate_loop(seed + 100)[0], rng.normal(50, 1, ROW_COUNT))
        series = measurement[seed % 3], simulate_loop(seed)[1], walks[1]
        assert not infer_task(make_table((headers, series))).keys() & {"reward", "loops"}, seed


def test_setpoints_of_unmeasured_signals_are_commented_out():
    headers = "Discharge T (°C)", "Eff Discharge Sp (°C)", "Htg Vlv Cmd (%)"
    others = {"Night Htg Sp (°C)": 50.0, "Hall Pressure Sp (Pa)": 12.0, "Drift": ROWS % 7 - 3.0}
    task = infer_task(make_table((headers, simulate_loop(0)), **others))
    assert task["reward"] == "-abs(discharge_t - eff_discharge_sp)"
    assert [*task["setpoints"]] == ["eff_discharge_sp"]
    assert task["actions"] == {"htg_vlv_cmd": {"column": headers[2], "min": 0, "max": 100}}


def test_copied_setpoint_is_commented_out():
    measurement, _, action = simulate_loop(0)
    text = leeway.inspect(make_table((FIRST, (measurement, measurement, action)))).starting_task
    assert "reward" not in tomllib.loads(text)
    assert "tag_31tic204_sv is a copy of tag_31tic204_pv" in text


def test_only_measurement_that_predicts_error_is_disturbance():
    load, other = np.cumsum(np.random.default_rng(5).normal(0, 0.3, (2, ROW_COUNT)), axis=1)
    task = infer_task(make_table((FIRST, simulate_loop(0, load=load)), feed=load, other=other))
    assert ([*task["disturbances"]], len(task["observations"])) == (["feed"], 1)


@pytest.mark.parametrize(
    ("automatic", "manual", "rule"),
    [("CAS", "MAN", "fic1_mode == 'CAS'"), (0, 1, "fic1_mode == 0"), (8, 16, "fic1_mode == 8")],
)
def test_mode_column_gives_valid_rule(automatic, manual, rule):
    is_manual = (ROWS >= 400) & (ROWS < 600)
    headers = "FIC1.PV", "FIC1.SP", "FIC1.OP", "FIC1.MODE"
    series = *simulate_loop(0, is_manual=is_manual), np.where(is_manual, manual, automatic)
    task = infer_task(table := make_table((headers, series)))
    assert task["valid"] == rule
    assert leeway.read_log(table, leeway.Task(**task)).defect_counts["invalid"] == 200


def test_valid_rule_stays_commented_if_it_would_remove_all_excitation():
    is_manual = (ROWS >= 400) & (ROWS < 600)
    series = simulate_loop(0, has_steps=False, is_manual=is_manual)
    table = make_table((("PV", "SP", "OP"), series), Mode=np.where(is_manual, "Man", "Auto"))
    assert (
        "# valid = \"mode == 'Auto'\"  # No setpoint moves" in leeway.inspect(table).starting_task
    )


def test_run_status_gives_valid_rule():
    is_running = ROWS % 200 < 80
    measurement, setpoint, action = simulate_loop(0)
    series = np.where(is_running, measurement, 20), setpoint, action * is_running
    table = make_table((("SAT", "SAT Sp", "Vlv Cmd"), series), **{"SF Sts": 1 * is_running})
    task = infer_task(table)
    assert (task["valid"], task["reward"]) == ("sf_sts == 1", "-abs(sat - sat_sp)")


@pytest.mark.parametrize(
    "formats", [("%Y-%m-%d", "%H:%M:%S"), ("%d.%m.%Y", "%H:%M"), ("%Y/%m/%d", "%H%M%S")]
)
@pytest.mark.parametrize("step", [1, -1])
def test_date_and_time_columns_are_joined(tmp_path, formats, step):
    times = pl.Series(make_times(ROW_COUNT, 600)) + timedelta(days=12)
    columns = {"Datum": times.dt.strftime(formats[0]), "Uhrzeit": times.dt.strftime(formats[1])}
    table = pl.DataFrame(columns).hstack(TWO_LOOPS.select(FIRST))[::step]
    task = infer_task(path := write_csv(tmp_path, table))
    assert (task["time"], list_loop_columns(task)) == ("Datum + Uhrzeit", [FIRST])
    log = leeway.read_log(path, leeway.Task(**task))
    assert (len(log), log.episode_count, log.task.period) == (ROW_COUNT - 1, 1, 600)


@pytest.mark.parametrize("layout", table_layouts.WRITERS)
def test_every_layout_gives_confirmed_loop_and_task_that_reads_it(tmp_path, layout):
    paths = table_layouts.WRITERS[layout](table_layouts.simulate_loop(0, 400), tmp_path)
    task = infer_task(paths)
    assert list_loop_columns(task) == [("temp", "target", "valve")]
    assert len(leeway.read_log(paths, leeway.Task(**task))) == 399


def test_file_of_mode_tag_gives_valid_rule(tmp_path):
    is_manual = (ROWS >= 500) & (ROWS < 600)
    loop = ("TIC1.PV", "TIC1.SP", "TIC1.OP"), simulate_loop(0, is_manual=is_manual)
    table = make_table(loop, **{"TIC1.MODE": np.where(is_manual, "MAN", "AUTO")})
    paths = [
        table_layouts.write_table(table.select("time", value=pl.col(tag)), tmp_path, tag)[0]
        for tag in table.columns[1:]
    ]
    assert infer_task(paths)["valid"] == "tic1_mode == 'AUTO'"


def test_headers_stay_text_in_toml_and_formulas():
    headers = 'x") + exp("\n[actions]\x1b.PV', "温度 'a' # b\\.SP", "log"
    task = infer_task(table := make_table((headers, simulate_loop(0)), **{"a\nb = 1": 3.0}))
    assert list_loop_columns(task) == [headers]
    log = leeway.read_log(table, leeway.Task(**task))
    errors = table[headers[0]][1:] - table[headers[1]][:-1]
    np.testing.assert_allclose(log.rewards, -errors.abs(), atol=1e-4)


def test_staged_action_is_declared_and_reported():
    measurement, setpoint, _ = simulate_loop(0)
    table = make_table((("temp", "target", "stage"), (measurement, setpoint, ROWS // 30 % 3)))
    text = leeway.inspect(table).starting_task
    assert '"stage", values = [0, 1, 2] }  # It dwells at least 1800 s.' in text
    for keys, count in ({"values": [0, 1, 2]}, 0), ({"min": 0, "max": 2}, 1):
        task = leeway.Task(**tomllib.loads(text) | {"actions": {"stage": keys}})
        findings = [x for x in leeway.inspect(table, task=task).findings if x.kind == "staged"]
        assert len(findings) == count
    assert "3 levels (0, 1, 2)" in findings[0].message


def test_two_level_test_signal_is_not_declared_staged():
    table = make_table(temp=simulate_loop(0)[0], valve=30 + 40 * (ROWS // 30 % 2))
    assert infer_task(table)["actions"]["valve"] == {"column": "valve", "min": 30, "max": 70}


def test_loop_list_gives_error_oscillation_and_travel():
    series = simulate_loop(1, load=3 * np.sin(2 * np.pi * ROWS / 30), has_steps=False)
    first, second = leeway.inspect(make_table((FIRST, simulate_loop(0)), (SECOND, series))).loops
    assert (first.measurement, second.oscillation_period) == ("pt_88", None)
    assert first.oscillation_period == pytest.approx(30 * 60, rel=0.03)
    assert first.error == pytest.approx(np.abs(series[0] - series[1]).mean(), rel=0.02)
    assert first.travel == pytest.approx(60 * np.abs(np.diff(series[2])).mean(), rel=0.02)


def test_oscillation_is_found_under_drift_and_not_in_noise():
    is_active = np.ones(ROW_COUNT, bool)
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=ROW_COUNT)
        for series in (noise, np.cumsum(noise), np.convolve(noise, 0.8 ** ROWS[:40], "same")):
            assert estimate_oscillation_period(series, is_active) is None
        series = np.sin(2 * np.pi * ROWS / 14) + 0.3 * noise + ROWS / 200
        assert estimate_oscillation_period(series, is_active) == pytest.approx(14, rel=0.05)


@pytest.mark.parametrize("name", ["31TIC204", "31TIC204.PV", "tag_31tic204_mv"])
def test_loop_option_keeps_one_loop(name):
    text = leeway.inspect(TWO_LOOPS, loops=[name]).starting_task
    assert list_loop_columns(tomllib.loads(text)) == [FIRST]
    assert "88" not in text.split("[observations]")[1].split("min =")[0]
    with pytest.raises(InputError, match="pt_88"):
        leeway.inspect(TWO_LOOPS, loops=["pt_89"])


def test_out_writes_task_and_never_replaces_another_file(tmp_path, run):
    log, out = write_csv(tmp_path, TWO_LOOPS), tmp_path / "tasks" / "task.toml"
    printed = run("inspect log.csv")[1]
    assert "travel per hour" in printed
    for _ in range(2):
        assert json.loads(run(f"inspect log.csv --out {out} --json")[1])["path"] == str(out)
    assert tomllib.loads(out.read_text()) == tomllib.loads(printed)
    out.write_text("edited")
    for path in (out, log, tmp_path):
        with pytest.raises(InputError, match="already exists"):
            leeway.inspect(log, out=path)
    assert out.read_text() == "edited"


def test_public_plant_loops_are_paired(public_data):
    task = infer_task(public_data / "logs/chemical_plant/loops.parquet")
    loops = list_loop_columns(task)
    assert len(loops) == 13  # FV_107 is in manual mode throughout.
    assert ("LT_286B", "LIC_286.SPT", "LV_286.OUT") in loops
    for columns in loops:
        assert len({(x[0], "".join(filter(str.isdigit, x))) for x in columns}) == 1
    for path in (public_data / "logs/refinery").iterdir():
        expected = tuple(f"{path.stem}.{suffix}" for suffix in ("PV", "SV", "MV"))
        task = infer_task(path)
        assert list_loop_columns(task) == [expected]
        assert len(leeway.read_log(path, leeway.Task(**task))) == 750


@pytest.mark.parametrize("pattern", ["air_terminal/*", "evaporator/*17.24*", "tclab/mimo_steps*"])
def test_public_logs_without_tracked_setpoint_get_no_reward(public_data, pattern):
    (path,) = (public_data / "logs").glob(pattern)
    assert "reward" not in infer_task(path)
