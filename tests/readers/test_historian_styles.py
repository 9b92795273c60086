"""The zones, quality codes and headers of particular historians' exports."""

import tomllib
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
from sample_tables import make_task, make_times, write_lines
from table_layouts import TAGS, list_samples, simulate_loop, split_tags

import leeway

FRAME = simulate_loop(0)
SAMPLES = list_samples(FRAME)
TIME_FORMATS = {
    "UTC": lambda x: f"{x:%FT%T}Z",
    "Unix": lambda x: x.replace(tzinfo=UTC).timestamp(),
    "offset": lambda x: x.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=1))).isoformat(),
    "local": lambda x: x + timedelta(hours=1),
}


def assert_reads_rows(source, rows=slice(None, -1), task=None):
    """Assert that the transitions of `source` start at these rows of `FRAME`."""
    log = leeway.read_log(source, task or make_task())
    expected = FRAME.select(TAGS).to_numpy()[rows]
    np.testing.assert_allclose(np.hstack([log.readings, log.actions]), expected, 1e-6)


def write_zoned_files(directory, zones):
    return [
        write_lines(
            directory / f"{tag}.csv",
            [["time", "value"], *((TIME_FORMATS[zone](x), y) for x, y in samples.rows())],
        )
        for (tag, samples), zone in zip(split_tags(FRAME).items(), zones, strict=True)
    ]


@pytest.mark.parametrize(
    "zones", [("UTC", "offset", "offset"), ("offset", "UTC", "Unix"), ("offset", "local", "offset")]
)
def test_files_in_different_zones_join_on_same_instant(tmp_path, zones):
    assert_reads_rows(write_zoned_files(tmp_path, zones))


def test_template_joins_files_in_different_zones(tmp_path):
    template = leeway.inspect(write_zoned_files(tmp_path, ("UTC", "offset", "offset")))
    assert tomllib.loads(template.starting_task)["reward"] == "-abs(temp - target)"


def test_file_with_no_zone_beside_two_zones_is_refused(tmp_path):
    with pytest.raises(leeway.InputError, match="zones 1 h apart, and others state no zone"):
        leeway.read_log(write_zoned_files(tmp_path, ("UTC", "local", "offset")), make_task())


def test_most_recent_setpoint_of_repeated_hour_is_held():
    summer, winter = (make_times(120, start=datetime(2024, 10, 27, x)) for x in (1, 2))
    targets = np.repeat([41.0, 42.0, 43.0], [110, 20, 110])  # Set at 02:50, then again at 02:10.
    frame = simulate_loop(0, 240).with_columns(time=pl.Series(summer + winter), target=targets)
    samples = frame.unpivot(index="time", variable_name="tag")
    samples = samples.filter(pl.col("value").ne_missing(pl.col("value").shift()))
    log = leeway.read_log(samples, make_task())
    np.testing.assert_array_equal(log.readings[-59:, 1], 43)


def test_old_and_new_value_at_one_time_are_a_step():
    old_targets = SAMPLES.filter(tag="target").with_columns(pl.col("value").shift())[1:]
    assert_reads_rows(pl.concat([old_targets, SAMPLES]).sort("time", maintain_order=True))


@pytest.mark.parametrize(
    ("usual", "other"),
    [(0, 133), (192, 128), ("{ok}", "{overridden} @ 8"), ("{ok}", "{alarm,unackedAlarm}")],
)
def test_second_good_quality_is_kept(usual, other):
    qualities = pl.when(tag="target").then(pl.lit(other)).otherwise(pl.lit(usual))
    assert_reads_rows(SAMPLES.with_columns(quality=qualities))


@pytest.mark.parametrize("layout", ["long", "wide"])
@pytest.mark.parametrize(
    ("good", "bad"), [("Good", "Bad"), (192, 0), (0, 24), (0, 2**31), ("0xC0", "0x80000000")]
)
def test_mostly_bad_quality_is_still_bad(layout, good, bad):
    qualities = pl.when(pl.col("time") <= FRAME["time"][30]).then(pl.lit(good))
    name, table = ("quality", SAMPLES) if layout == "long" else ("temp Quality", FRAME)
    assert_reads_rows(table.with_columns(qualities.otherwise(pl.lit(bad)).alias(name)), slice(30))


def format_sample(time, tag, value):
    return tag, f"{time:%d-%b-%y %T}", value


ROWS = [format_sample(*x) for x in SAMPLES.sort("tag", "time").rows()]
HEADER = "tag", "time", "value"
TABLES = {
    "tags in a title": [("Tags:", *TAGS), (), HEADER, *ROWS],
    "tag in its first row only": [
        HEADER,
        *(("" if i and ROWS[i - 1][0] == x[0] else x[0], *x[1:]) for i, x in enumerate(ROWS)),
    ],
    "NULL in the other types' columns": [
        ("tag", "time", "intvalue", "floatvalue"),
        *((*x, "NULL") if x[0] == "target" else (*x[:2], "NULL", x[2]) for x in ROWS),
    ],
    "PI Vision": [("Data Source", "time", "value"), *ROWS],
    "limits": [(*HEADER, "MinEU", "MaxEU"), *((*x, 0.5, 99.5) for x in ROWS)],
    "milliseconds after a colon": [HEADER, *((x, f"{y}:250", z) for x, y, z in ROWS)],
    "setpoint of three decimals": [
        HEADER,
        *((x, y, f'"{z:.{3 if x == "target" else 4}f}"'.replace(".", ",")) for x, y, z in ROWS),
    ],
    "WinCC": [("ValueName", "time", "RealValue"), *ROWS],
    "Wonderware": [(*HEADER, "vValue"), *((*x, round(x[2], 2)) for x in ROWS)],
}


@pytest.mark.parametrize("style", TABLES)
def test_long_table_style_is_read_with_its_template(tmp_path, style):
    path = write_lines(tmp_path / "log.csv", TABLES[style])
    assert_reads_rows(path, task=leeway.Task(**tomllib.loads(leeway.inspect(path).starting_task)))


def test_status_text_beside_month_name_is_no_header(tmp_path):
    rows = [*ROWS[:50], (*ROWS[50][:2], "I/O Timeout"), *ROWS[51:]]
    log = leeway.read_log(write_lines(tmp_path / "log.csv", rows), make_task(time=2))
    assert (len(log), log.defect_counts["missing"]) == (len(FRAME) - 3, 1)


def test_tag_above_its_times_names_next_column(tmp_path):
    header = [["temp", "", "target", "", "valve", ""], ["Number of Values:", len(FRAME)] * 3]
    rows = [(time, x, time, y, time, z) for time, x, y, z in FRAME.rows()]
    assert_reads_rows(write_lines(tmp_path / "log.csv", header + rows), task=make_task(time=1))


def test_template_names_mode_tag_that_starts_with_digit():
    modes = pl.Series(["MAN" if 50 <= i < 60 else "AUTO" for i in range(len(FRAME))])
    suffixes = {"temp": "PV", "target": "SP", "valve": "OP", "mode": "MODE"}
    frame = FRAME.with_columns(mode=modes).rename({x: f"31TIC204.{y}" for x, y in suffixes.items()})
    task = leeway.Task(**tomllib.loads(leeway.inspect(frame).starting_task))
    assert task.valid == "tag_31tic204_mode == 'AUTO'"
    assert leeway.read_log(frame, task).defect_counts["invalid"] == 10
