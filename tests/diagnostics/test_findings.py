"""The data-quality checks, on synthetic logs with injected defects and on real logs."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import leeway
from leeway import InputError, Task
from leeway.plants.field import generate_case

EXAMPLES = Path(__file__).parents[2] / "examples"
TASK = Task(
    reward="-abs(level - target)",
    observations={"level": {}},
    setpoints={"target": {}},
    actions={"pump": {"min": 0, "max": 100}},
)
ROW_COUNT = 2000


def make_table(target_steps=2, open_loop=False):
    """Return a log of a PI loop, or of a step test, on y' = 0.8 y + 0.2 u."""
    rng, rows = np.random.default_rng(0), []
    level, pump, error = 50, 50, 0
    for target in 50 + target_steps * rng.uniform(-1, 1, ROW_COUNT // 25).repeat(25):
        last_error, error = error, target - level
        pump = target if open_loop else pump + (error - last_error) + 0.2 * error
        rows.append((level, 50 if open_loop else target, pump))
        level = 0.8 * level + 0.2 * pump + rng.normal(0, 0.02)
    return pl.DataFrame(np.array(rows), ["level", "target", "pump"])


def corrupt_column(name, rows, value):
    is_selected = pl.int_range(ROW_COUNT).is_in(rows)
    return make_table().with_columns(pl.when(is_selected).then(value).otherwise(name).alias(name))


def make_sparse_table():
    """Return a table in which only every seventh row has values."""
    return make_table().with_columns(
        pl.when(pl.int_range(ROW_COUNT) % 7 == 0).then(pl.all()).name.keep()
    )


def list_findings(log, task=TASK):
    return [(x.kind, x.signal, x.refused) for x in leeway.inspect(log, task=task).findings]


def test_clean_log_has_no_findings():
    assert list_findings(make_table()) == []
    for plant in ("tanks", "exchanger"):
        assert list_findings(leeway.collect(plant, policy="pi", rows=3000), None) == []


@pytest.mark.parametrize(
    ("log", "finding"),
    [
        (corrupt_column("level", range(500, 600), 50.0), ("stuck", "level", False)),
        (corrupt_column("level", range(ROW_COUNT), 50.0), ("stuck", "level", False)),
        (corrupt_column("level", [700], 35.0), ("wild", "level", False)),
        (corrupt_column("level", [700, 701], -9999.0), ("fault", "level", False)),
        (corrupt_column("level", [700, 701], -7345.0), ("wild", "level", True)),
        (corrupt_column("pump", [5], 101.0), ("limits", "pump", False)),
        (corrupt_column("pump", range(200), 120.0), ("limits", "pump", True)),
        (corrupt_column("pump", range(ROW_COUNT), 50.0), ("unexcited", "pump", False)),
        (make_table(target_steps=0), ("unexcited", "pump", False)),
        (make_table(open_loop=True), ("no feedback", "pump", False)),
        (
            make_table(open_loop=True).with_columns(pl.col("pump").shift()),
            ("shifted", "pump", True),
        ),
        (make_table().with_columns(pl.col("pump").shift(-1)), ("shifted", "pump", False)),
        (
            make_table().with_columns(target=pl.col("level") + 1),
            ("copied setpoint", "target", True),
        ),
        (corrupt_column("target", range(100), 90.0), ("lopsided reward", None, False)),
        (corrupt_column("pump", range(700, 720), 100.0), ("rare moves", "pump", False)),
        (corrupt_column("target", [700], -7345.0), ("wild", "target", True)),
        (corrupt_column("pump", [700], -7345.0), ("limits", "pump", True)),
        (make_sparse_table().interpolate(), ("resampled", None, True)),
        (make_sparse_table().fill_null(strategy="forward"), ("resampled", None, True)),
        (make_table()[:30], ("short", None, False)),
    ],
    ids=lambda x: x[0] if isinstance(x, tuple) else "",
)
def test_injected_defect_is_detected(log, finding):
    assert finding in list_findings(log)


@pytest.mark.parametrize("reward", ["abs(level - target)", "(level - target) ** 2 - pump"])
def test_cost_given_as_reward_is_refused(reward):
    task = Task(**TASK.model_dump() | {"reward": reward})
    assert ("reversed reward", "level", True) in list_findings(make_table(), task)


def test_event_triggered_controller_is_not_reported_as_shifted():
    rng, rows, level, pump = np.random.default_rng(0), [], 50, 50
    for step, load in enumerate(rng.uniform(-5, 5, ROW_COUNT // 25).repeat(25)):
        upset = 0.2 * (pump + load - 50) * (step % 25 == 0)
        level = 0.8 * level + 0.2 * (pump + load) + rng.normal(0, 0.02)
        pump -= 5 * upset
        rows.append((level, 50, pump))
    log = pl.DataFrame(np.array(rows), ["level", "target", "pump"])
    assert "shifted" not in [kind for kind, *_ in list_findings(log)]


def test_compressed_pid_loop_is_not_reported_as_shifted():
    """The simulated historian stores a valve and its measurement in the same few rows."""
    findings = leeway.inspect(generate_case("3x3", 2011).record_log()).findings
    assert "shifted" not in [finding.kind for finding in findings]


def test_sine_tracking_and_real_surge_are_not_refused():
    target = 50 + 20 * np.sin(np.arange(ROW_COUNT) / 30)
    level = np.roll(target, 1) + np.random.default_rng(0).normal(0, 0.02, ROW_COUNT)
    tracking_log = pl.DataFrame({"level": level, "target": target, "pump": target})[1:]
    for log in (tracking_log, corrupt_column("level", range(700, 715), 900.0)):
        assert not [kind for kind, _, refused in list_findings(log) if refused]


def test_train_refuses_extreme_outlier_without_creating_run(tmp_path):
    with pytest.raises(InputError, match=r"level jumps to values such as -7345.*level > 3\d"):
        leeway.train(corrupt_column("level", [700], -7345.0), task=TASK, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_linear_correction_reduces_simulator_error_to_noise():
    def step_simulator(state, action):
        return {"level": 0.5 * state["level"] + 0.5 * action["pump"] + 1}

    level = leeway.inspect(make_table(), task=TASK, simulator=step_simulator).signals[0]
    assert level.simulator_error > 1
    assert level.corrected_error == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("files", "task", "transitions", "period", "kinds"),
    [
        (
            "evaporator/*",
            "evaporator",
            15_329,
            1,
            {"gaps", "stuck", "lopsided reward", "unexcited"},
        ),
        ("furuta/*", "furuta", 19_998, 0.002, set()),
        ("tclab/*3s.txt", "tclab", 200, 3, {"no feedback"}),
        ("tclab/*1s.txt", "tclab", 598, 1, {"no feedback"}),
        ("tclab/*.xlsx", "tclab_workbook", 570, 1, {"no feedback"}),
        (
            "air_terminal/*",
            "air_terminal",
            4090,
            300,
            {"invalid", "wild", "rare moves", "unexcited"},
        ),
        (
            "air_handler/AHU7.csv",
            "air_handler",
            1289,
            900,
            {"missing", "gaps", "invalid", "storage"},
        ),
        ("air_handler/S-7*", "air_handler_points", 50, 300, {"storage", "short"}),
        ("cascaded_tanks/*", "cascaded_tanks", 1023, 4, {"no feedback"}),
        ("refinery/2111FIC*", "refinery", 750, 10, set()),
    ],
)
def test_real_log_has_expected_size_period_and_findings(
    public_data, files, task, transitions, period, kinds
):
    paths = sorted((public_data / "logs").glob(files))
    result = leeway.inspect(paths, task=EXAMPLES / f"{task}.toml")
    assert (result.transitions, result.period) == (transitions, period)
    assert {finding.kind for finding in result.findings} == kinds


@pytest.mark.parametrize(
    ("file", "task", "transitions", "period"),
    [
        ("chemical_plant/loops.parquet", "chemical_plant", 50_399, 60),
        ("emps/DATA_EMPS.mat", "emps", 24_840, 0.001),
        ("refinery/2111LIC33101.txt", "refinery", 750, 10),
        ("refinery/2411FIC20102.txt", "refinery", 750, 10),
    ],
)
def test_real_log_is_read_as_one_episode(public_data, file, task, transitions, period):
    log = leeway.read_log(public_data / "logs" / file, EXAMPLES / f"{task}.toml")
    assert (len(log), log.episode_count, log.task.period) == (transitions, 1, period)


@pytest.mark.parametrize("loop", ["174", "2004"])
def test_real_zero_flow_is_not_a_fault(public_data, loop):
    task = Task(
        time="time",
        reward="-abs(flow - target)",
        observations={"flow": {"column": f"FT_{loop}"}},
        setpoints={"target": {"column": f"FIC_{loop}.SPT"}},
        actions={"valve": {"column": f"FV_{loop}.OUT", "min": 0, "max": 100}},
    )
    log = leeway.read_log(public_data / "logs/chemical_plant/loops.parquet", task)
    assert (len(log), (log.readings[:, 0] == 0).sum() > 3000) == (50_399, True)


def test_real_logs_with_different_periods_are_refused_by_file_name(public_data):
    with pytest.raises(InputError, match=r"1s.txt has a period of 1 s, and .*3s.txt one of 3 s"):
        leeway.read_log(sorted(public_data.glob("logs/tclab/*.txt")), EXAMPLES / "tclab.toml")


def test_air_terminal_log_defects_are_detected(public_data):
    task = Task(
        time="DateTime",
        reward="-abs(room - ControlSetpoint) - abs(flow - AirflowSetpoint)",
        observations={
            "room": {"column": "RoomTemperature"},
            "flow": {"column": "CoolingAirVolume"},
        },
        setpoints={"ControlSetpoint": {}, "AirflowSetpoint": {}},
        actions={f"{x}DamperCommand": {"min": 0, "max": 100} for x in ("Cooling", "Heating")},
    )
    assert set(list_findings(public_data / "logs/air_terminal/DD03.csv", task)) >= {
        ("copied setpoint", "ControlSetpoint", True),
        ("copied setpoint", "AirflowSetpoint", True),
        ("wild", "flow", False),
        ("unexcited", "HeatingDamperCommand", False),
    }
