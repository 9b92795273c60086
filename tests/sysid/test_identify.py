"""`leeway.identify` on simulated loops with known parameters, and on a real one."""

import json
import subprocess
import sys
from dataclasses import asdict

import control
import lag_loop
import numpy as np
import polars as pl
import pytest
from lag_loop import DEAD_TIME, GAIN, PERIOD, TASK, TIME_CONSTANT, make_table

import leeway
from benchmarks import identification as benchmark
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.transfer_function import compute_step_response


@pytest.fixture(scope="module")
def result():
    return leeway.identify(make_table(), task=TASK)


def extend_task(**keys):
    return leeway.Task(**TASK.model_dump() | keys)


def test_lag_intervals_are_narrow_and_contain_true_values_in_seconds(result):
    (response,) = result.responses
    assert (response.input, response.output) == ("output", "measurement")
    assert response.identifiable and not response.integrating
    for name, expected in (
        ("gain", GAIN),
        ("dead_time", DEAD_TIME),
        ("time_constant", TIME_CONSTANT),
    ):
        low, high = getattr(response, f"{name}_interval")
        assert 0.4 * expected < low < expected < high < 1.4 * expected
        assert getattr(response, name) == pytest.approx(expected, rel=0.05)
    assert "leeway train" in result.next_step


def test_integrator_gain_is_per_second():
    (response,) = leeway.identify(make_table(is_integrating=True), task=TASK).responses
    assert response.integrating and response.identifiable
    assert response.gain == pytest.approx(GAIN / TIME_CONSTANT, rel=0.05)
    assert response.gain_interval[0] < GAIN / TIME_CONSTANT < response.gain_interval[1]


def test_dead_time_interval_allows_for_unresolved_lag():
    rng, lag = np.random.default_rng(0), 2  # Periods.
    steps = rng.uniform(-1, 1, 30).repeat(100)
    impulses = [np.exp(-np.arange(300) / x) * (1 - np.exp(-1 / x)) for x in (30, lag)]
    impulse = np.r_[np.zeros(1 + round(DEAD_TIME / PERIOD)), np.convolve(*impulses)]
    measurements = np.convolve(steps, impulse)[: len(steps)] + rng.normal(0, 0.1, len(steps))
    table = pl.DataFrame({"measurement": measurements, "setpoint": 0.0, "output": steps})
    (response,) = leeway.identify(table, task=TASK).responses
    assert response.dead_time > DEAD_TIME + PERIOD / 2
    assert response.dead_time_interval[0] < DEAD_TIME


def test_existing_loop_has_true_settings_and_is_valid_in_task(result):
    (loop,) = result.loops
    assert loop.matched and loop.derivative_time == 0
    assert loop.gain == pytest.approx(lag_loop.CONTROLLER_GAIN, rel=0.01)
    assert loop.integral_time == pytest.approx(lag_loop.INTEGRAL_TIME, rel=0.01)
    keys = {key: x for key, x in asdict(loop).items() if key not in ("feedforward", "matched")}
    assert extend_task(loops=[keys]).loops[0].gain == loop.gain


def test_validation_error_matches_noise_and_no_change_error_matches_log(result):
    measurements = make_table()["measurement"].to_numpy()[1400:]
    horizons = [x.horizon for x in result.validation]
    assert horizons[0] == DEAD_TIME + PERIOD
    assert horizons[-1] == pytest.approx(DEAD_TIME + 4 * TIME_CONSTANT, rel=0.1)
    for error in result.validation:
        lag = round(error.horizon / PERIOD)
        # The optimal prediction leaves the load's random walk and a little over the sensor noise.
        assert error.error == pytest.approx((0.005**2 * lag + 1.2 * 0.02**2) ** 0.5, rel=0.25)
        expected = np.sqrt(np.square(measurements[lag:] - measurements[:-lag]).mean())
        assert error.no_change_error == pytest.approx(expected, rel=0.03)


def test_validation_exposes_gain_change_in_held_out_rows():
    table = make_table().with_columns(
        pl.col("output") * pl.when(pl.int_range(2000) < 1420).then(1).otherwise(2.5)
    )
    error = leeway.identify(table, task=TASK).validation[-1]
    assert error.error > error.no_change_error


def test_feedback_alone_is_not_identifiable_and_next_step_names_setpoint():
    result = leeway.identify(make_table(step_size=0), task=TASK)
    assert not result.responses[0].usable and result.validation == []
    assert "steps of setpoint that `leeway excite` plans" in result.next_step


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("row_count", [2, 30, 600])
def test_constant_signals_and_short_logs_give_strict_json(row_count, tmp_path):
    task = extend_task(observations={"measurement": {}, "idle": {}}, disturbances={"feed": {}})
    table = make_table()[:row_count].with_columns(idle=1.1, feed=0.3)
    result = leeway.identify(table, task=task, out=tmp_path)
    json.dumps(asdict(result), allow_nan=False, default=str)
    assert [x.identifiable for x in result.responses] == [row_count == 600, False, False, False]
    assert [x.gain_interval for x in result.responses[1:]] == [None] * 3


def test_control_step_responses_match_plant_model_and_closed_form(tmp_path):
    table = make_table().with_columns(feed=np.random.default_rng(1).normal(size=40).repeat(50))
    table = table.with_columns(total=pl.col("feed").cum_sum().shift(3, fill_value=0) / 10)
    task = extend_task(observations={"measurement": {}, "total": {}}, disturbances={"feed": {}})
    log, times = leeway.read_log(table, task), PERIOD * np.arange(80)
    result = leeway.identify(log, out=tmp_path)
    model = json.loads(result.model_path.read_text())
    expected = compute_step_response(LogAnalysis(log).plant.parameters, len(times))
    responses = control.step_response(result.to_control(), times).outputs
    np.testing.assert_allclose(responses, expected, atol=1e-4)
    loaded = control.tf(model["num"], model["den"], model["dt"])
    for index in np.ndindex(2, 2):
        response = control.step_response(loaded[index], times).outputs
        np.testing.assert_allclose(response, expected[index], atol=1e-4)
    lag_response = GAIN * (1 - np.exp(-np.maximum(times - DEAD_TIME, 0) / TIME_CONSTANT))
    np.testing.assert_allclose(responses[0, 0], lag_response, atol=0.05)
    np.testing.assert_allclose(responses[1, 1], np.maximum(times / PERIOD - 2, 0) / 10, atol=0.01)
    assert result.to_control().input_labels == ["output", "feed"]


def test_wide_task_is_refused_with_limit():
    names = [f"x{i}" for i in range(200)]
    task = extend_task(observations={"measurement": {}} | {name: {} for name in names})
    table = make_table()[:50].with_columns(**dict.fromkeys(names, pl.col("measurement")))
    with pytest.raises(leeway.InputError, match=r"201 observations.*at most 12"):
        leeway.identify(table, task=task)


def test_command_prints_table_and_rejects_file_as_output_directory(run, tmp_path):
    lag_loop.write_files(tmp_path)
    status, output, _ = run("identify log.csv --task task.toml")
    assert status == 0 and "dead time (s)" in output and "estimated PI, gain 0.4" in output
    status, _, error = run("identify log.csv --task task.toml --out log.csv")
    assert status == 2 and "is a file" in error


def test_command_writes_files_without_importing_jax_scipy_or_control(tmp_path):
    lag_loop.write_files(tmp_path)
    arguments = "-X importtime -m leeway identify log.csv --task task.toml --out result --json"
    process = subprocess.run(
        [sys.executable, *arguments.split()], cwd=tmp_path, capture_output=True, check=True
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.decode().splitlines()}
    assert "numpy" in modules and not modules & {"jax", "scipy", "control", "matplotlib"}
    assert json.loads(process.stdout)["responses"][0]["gain"] == pytest.approx(GAIN, rel=0.05)
    page = (tmp_path / "result/identification.html").read_text("utf-8")
    assert page.count('<img src="data:image/svg+xml') == 2 and "<script" not in page


@pytest.mark.parametrize(("factor", "is_agreement_expected"), [(1, True), (1.5, False)])
def test_halves_agree_only_if_gain_is_constant(factor, is_agreement_expected):
    halves = make_table(), make_table(seed=1).with_columns(pl.col("output") * factor)
    first, second = benchmark.identify_halves(pl.concat(halves), TASK)
    assert benchmark.compare_gains(first.response, second.response) is is_agreement_expected
    assert (first.required_sign, first.is_rejected_by_sign) == (1, False)


def test_real_flow_rises_with_valve_wherever_identifiable(public_data):
    table = pl.read_parquet(public_data / "logs/chemical_plant/loops.parquet")
    results = benchmark.identify_halves(table, benchmark.build_loop_task("FIC_181"))
    assert [x.required_sign for x in results] == [1, 1]
    gains = [x.response.gain for x in results if x.response.identifiable]
    assert gains and min(gains) > 0
