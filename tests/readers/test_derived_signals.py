"""Columns that are computed, shifted or clipped, and cells with units or status texts."""

import numpy as np
import polars as pl
import pytest
from sample_tables import assert_reads_frame, make_frame, make_task, make_times

import leeway
from leeway import InputError

FRAME = make_frame(make_times(100))
VALVE = {"min": 0, "max": 100}


def simulate_open_loop(demands):
    """Return a table of a lag whose valve clips `demands` to 0 to 100."""
    noise, temps = np.random.default_rng(1).normal(0, 0.05, len(demands)), [50.0]
    for demand, error in zip(demands[:-1], noise, strict=False):
        temps.append(0.8 * temps[-1] + 0.2 * np.clip(demand, 0, 100) + error)
    return pl.DataFrame({"time": range(len(temps)), "temp": temps, "target": 50, "valve": demands})


def list_kinds(frame, task):
    return [finding.kind for finding in leeway.inspect(frame, task=task).findings]


def test_column_is_formula_of_other_columns():
    table = FRAME.select(
        "time",
        "target",
        (pl.col("temp") * 10).alias("Temp (0.1 °C)"),
        (pl.col("valve") - 35).alias("31FC1.OP"),
        bias=35,
    )
    task = make_task(
        observations={"temp": {"column": "`Temp (0.1 °C)` / 10"}},
        actions={"valve": {"column": "bias + 31FC1.OP", **VALVE}},
    )
    assert_reads_frame(leeway.read_log(table, task), FRAME, 60)
    with pytest.raises(InputError, match="no column 'bias'"):
        leeway.read_log(table.drop("bias"), task)


def test_late_random_action_is_reported_and_shift_corrects_it():
    frame = simulate_open_loop(np.random.default_rng(0).uniform(30, 70, 400))
    late = frame.with_columns(pl.col("valve").shift(fill_value=50))
    task = make_task(actions={"valve": {"shift": -1, **VALVE}})
    assert list_kinds(late, make_task()) == ["shifted"]
    assert list_kinds(late, task) == ["no feedback"]
    assert_reads_frame(leeway.read_log(late, task), frame.cast({pl.Float64: pl.Float32}), 1)


def test_shift_does_not_cross_gap():
    frame = make_frame([*range(50), *range(60, 110)])
    log = leeway.read_log(frame, make_task(observations={"temp": {"shift": 2}}))
    expected = frame["temp"].to_numpy()[[*range(47), *range(50, 97)]]
    np.testing.assert_array_equal(log.readings[:, 0], expected)


@pytest.mark.parametrize("clip", [None, True])
def test_demand_before_saturation_is_clipped(clip):
    demands = np.random.default_rng(0).uniform(-60, 160, 400)
    task = make_task(actions={"valve": {"clip": clip, **VALVE}})
    log = leeway.read_log(simulate_open_loop(demands), task)
    np.testing.assert_allclose(log.actions[:, 0], np.clip(demands[:-1], 0, 100), 1e-6)
    assert log.clipped == {"valve": ((demands < 0) | (demands > 100)).sum()}


def test_action_that_acts_beyond_stated_limits_is_not_clipped():
    frame = simulate_open_loop(np.random.default_rng(0).uniform(0, 100, 400))
    kinds = list_kinds(frame, make_task(actions={"valve": {"min": 0, "max": 70}}))
    assert "limits" in kinds
    assert "clipped" not in kinds


def test_unit_in_every_cell_is_stripped_and_another_unit_is_refused():
    table = FRAME.with_columns(temp=pl.format("{} °C", "temp"), valve=pl.format("{}%", "valve"))
    assert_reads_frame(leeway.read_log(table, make_task()), FRAME, 60)
    table[30, "temp"] = "104 °F"
    with pytest.raises(InputError, match=r"row 30.*'104 °F'.*Give it in '°C'"):
        leeway.read_log(table, make_task())


@pytest.mark.parametrize("text", ["[-11059] No Good Data For Calculation", "I/O Timeout (246)"])
def test_status_text_with_number_is_missing(text):
    table = FRAME.cast({"temp": pl.String})
    table[30, "temp"] = text
    log = leeway.read_log(table, make_task())
    np.testing.assert_array_equal(log.readings[:, 0], np.delete(FRAME["temp"], [29, 30, -1]))
