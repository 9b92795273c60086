import tomllib
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sample_tables import (
    START,
    START_NS,
    assert_reads_frame,
    make_frame,
    make_task,
    make_times,
    write_csv,
    write_lines,
)

import leeway
from leeway import InputError

ROWS = np.arange(240)
EXCEL_START = 45_719.25  # START as a spreadsheet's day number.


def read_times(times, name="time", **keys):
    frame = make_frame(times, name)
    return leeway.read_log(frame, make_task(time=name, **keys)), frame


def format_two_fields(counts):
    return [f"{count // 60:02}:{count % 60:02}" for count in counts]


@pytest.mark.parametrize("index_name", [None, "when"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_newest_first_datetime_index_is_read_in_time_order(index_name, zone):
    frame = make_frame(make_times(30))
    index = pd.DatetimeIndex(frame["time"].to_list(), name=index_name).tz_localize(zone)
    indexed = pd.DataFrame(frame.drop("time").to_dict(as_series=False), index=index)
    assert_reads_frame(leeway.read_log(indexed[::-1], make_task(time=None)), frame, 60)


def test_newest_first_index_of_date_strings_is_refused_until_named():
    frame = make_frame(make_times(30))
    index = [str(time) for time in frame["time"]]
    indexed = pd.DataFrame(frame.drop("time").to_dict(as_series=False), index=index)[::-1]
    with pytest.raises(InputError, match="index"):
        leeway.read_log(indexed, make_task(time=None))
    assert_reads_frame(leeway.read_log(indexed, make_task(time="index")), frame, 60)


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", datetime(2024, 10, 26, 20)),
        ("Europe/Berlin", datetime(2025, 3, 29, 20)),
        ("Europe/Dublin", datetime(2024, 10, 26, 20)),
        ("America/Chicago", datetime(2024, 11, 3, 2)),
        ("Australia/Adelaide", datetime(2025, 4, 5, 12)),
    ],
)
def test_zone_names_across_daylight_saving_change_keep_every_row(zone, start):
    times = make_times(720, 60, start.replace(tzinfo=UTC))
    log, frame = read_times([f"{time.astimezone(ZoneInfo(zone)):%F %X %Z}" for time in times])
    assert_reads_frame(log, frame, 60)
    assert log.timestamps[0] == int(times[0].timestamp()) * 10**9


def test_unknown_zone_name_is_refused_only_beside_another():
    texts = [f"{time:%F %X} XYZT" for time in make_times(100)]
    assert_reads_frame(*read_times(texts), 60)
    with pytest.raises(InputError, match="the UTC offset of XYZT is unknown"):
        read_times([*texts[:60], *(text.replace("XYZT", "CET") for text in texts[60:])])


@pytest.mark.parametrize("period", [1, 5, 900])
@pytest.mark.parametrize(
    ("name", "start", "units_per_day", "decimals"),
    [
        ("time", EXCEL_START, 1, 8),
        ("time", EXCEL_START + 693_960, 1, 9),  # MATLAB.
        ("time", EXCEL_START + 2_415_018.5, 1, 8),  # Julian.
        ("Time_ms", EXCEL_START * 1e6, 1e6, 2),  # WinCC.
    ],
)
def test_day_numbers_are_read_as_dates(name, start, units_per_day, decimals, period):
    log, frame = read_times(
        np.round(start + ROWS * period * units_per_day / 86_400, decimals), name
    )
    assert_reads_frame(log, frame, period)
    assert log.timestamps[0] == START_NS


@pytest.mark.parametrize("epoch", [621_355_968 * 10**9, 116_444_736 * 10**9])
def test_windows_ticks_are_read_as_dates(epoch):
    assert_reads_frame(*read_times(epoch + START_NS // 100 + ROWS * 5 * 10**7), 5)


@pytest.mark.parametrize(
    ("name", "step", "period"),
    [
        ("Time_ms", 500, 0.5),
        ("Time [mS]", 500, 0.5),
        ("ms since start", 500, 0.5),
        ("Zeit (Minuten)", 2, 120),
        ("Zeit in Std.", 0.25, 900),
        ("Temps (heures)", 0.25, 900),
        ("Время, мин", 1, 60),
        ("时间(分钟)", 1, 60),
        ("ElapsedMinutes", 1, 60),
        ("TIMEMS", 500, 0.5),
        ("timemin", 1, 60),
        ("Time2_ms", 500, 0.5),
        ("Time_1s", 5, 5),
        ("Time of day", 5, 5),
        ("DayTime", 5, 5),
        ("t", 1, 1),
        ("tout", 1, 1),
        ("Duration", 1, 1),
        ("Sample time", 1, 1),
        ("Time (UTC + 1)", 5, 5),
        ("t", 0.125, 0.125),
    ],
)
def test_unit_in_column_name_sets_period(name, step, period):
    assert_reads_frame(*read_times(ROWS * step, name), period)


@pytest.mark.parametrize(
    ("name", "times", "message", "task_keys", "period"),
    [
        ("time", format_two_fields(ROWS), "minutes:seconds", {"time_unit": "s"}, 1),
        ("time", format_two_fields(ROWS), "minutes:seconds", {"period": 1}, 1),
        ("time", format_two_fields(ROWS + 360), "minutes:seconds", {"time_unit": "min"}, 60),
        ("time", format_two_fields(ROWS * 30), "minutes:seconds", {"period": 1800}, 1800),
        ("time", ROWS // 60 + ROWS % 60 / 100, "minutes:seconds", {"time_unit": "s"}, 1),
        ("time", ROWS / 96, 'time_unit = "d"', {"time_unit": "d"}, 900),
        ("time", EXCEL_START + ROWS / 4, 'time_unit = "d"', {"period": 21_600}, 21_600),
        ("Time (m)", ROWS * 2, "unit .* is unknown", {"time_unit": "min"}, 120),
        ("Time (10 ms)", ROWS * 50, "unit .* is unknown", {"period": 0.5}, 0.5),
        ("Time_100ms", ROWS * 5, "unit .* is unknown", {"period": 0.5}, 0.5),
        ("Sample", ROWS, "only counts rows. Add period", {"period": 5}, 5),
        ("Messpunkt", ROWS + 1, "only counts rows. Add period", {"period": 5}, 5),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_ambiguous_unit_is_refused_until_task_resolves_it(name, times, message, task_keys, period):
    with pytest.raises(InputError, match=message):
        read_times(times, name)
    assert_reads_frame(*read_times(times, name, **task_keys), period)


@pytest.mark.parametrize(
    ("name", "times", "period"),
    [
        ("Time (mm:ss)", format_two_fields(ROWS * 30), 30),
        ("Time (hh:mm)", format_two_fields(ROWS), 60),
        ("time", format_two_fields((ROWS + 1400) % 1440), 60),
        ("time", format_two_fields((ROWS + 3500) % 3600), 1),
        ("time", [f"{text}.0" for text in format_two_fields(ROWS * 30 % 3600)], 30),
        ("time", format_two_fields(range(0, 1440, 15)), 900),
        ("time", [*format_two_fields(range(3590, 3600)), "1:00:00", "1:00:01"], 1),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_two_field_times_are_read_where_name_or_wraparound_decides(name, times, period):
    assert_reads_frame(*read_times(times, name), period)


def test_compact_timestamps_over_210_000_rows_are_read():
    times = pl.datetime_range(START, datetime(2025, 3, 15, 9, 40), "5s", eager=True)
    assert len(times) > 210_000
    assert_reads_frame(*read_times(times.dt.strftime("%Y%m%d%H%M%S").cast(pl.Int64)), 5)


@pytest.mark.parametrize(
    ("pattern", "period"),
    [("%y/%m/%d %X", 600), ("%d/%m/%y %X", 600), ("%Y%m%d%H%M", 600), ("%Y%m%d%H", 3600)],
)
def test_dates_over_several_midnights_have_no_gap(pattern, period):
    times = make_times(500, period, datetime(2025, 3, 29, 6))
    log, frame = read_times([time.strftime(pattern) for time in times])
    assert_reads_frame(log, frame, period)
    assert log.timestamps[0] == START_NS + 26 * 86_400 * 10**9


def test_compact_date_and_time_columns_are_combined():
    times = make_times(240, 5, datetime(2025, 3, 3, 23, 50))
    frame = make_frame([int(f"{time:%H%M%S}") for time in times])
    frame = frame.with_columns(date=pl.Series([int(f"{time:%Y%m%d}") for time in times]))
    assert_reads_frame(leeway.read_log(frame, make_task(time="date + time")), frame, 5)


@pytest.mark.parametrize("name", ["Time (UTC + 1)", "Date + Time"])
def test_template_reads_time_column_with_plus_in_name(tmp_path, name):
    frame = make_frame(make_times(30), name)
    path = write_csv(tmp_path, frame)
    (tmp_path / "task.toml").write_text(leeway.inspect(path).starting_task)
    assert_reads_frame(leeway.read_log(path, tmp_path / "task.toml"), frame, 60)


@pytest.mark.parametrize("name", ["Sample", "No.", "Unnamed: 0", "", "Time step", "Messpunkt"])
def test_template_asks_for_period_when_column_only_counts_rows(tmp_path, name):
    frame = make_frame(ROWS)
    path = write_lines(tmp_path / "log.csv", [(name, *frame.columns[1:]), *frame.rows()])
    text = leeway.inspect(path).starting_task
    task = tomllib.loads(text)
    assert "time" not in task
    assert [*task["observations"]] == ["temp"]
    assert "# period = " in text


def make_tag_table(names, valve_times, times):
    """Each tag has its own time column. The valve's value at minute i is 60 + i."""
    rows = [(times[i], 40 + i / 8, times[i], 45, valve_times[i + 5], 60 + i + 5) for i in range(30)]
    return [names, *rows]


@pytest.mark.parametrize("times", [make_times(35), [*range(0, 2100, 60)]], ids=["dates", "seconds"])
@pytest.mark.parametrize(
    "time_names",
    [("temp time", "target time", "valve time"), ("Time", "Time", "Time"), ("t", "t.1", "t.2")],
)
def test_tags_with_own_time_columns_are_joined_on_time(tmp_path, times, time_names):
    names = [x for pair in zip(time_names, ("temp", "target", "valve"), strict=True) for x in pair]
    path = write_lines(tmp_path / "log.csv", make_tag_table(names, times, times))
    log = leeway.read_log(path, make_task(time=1))
    np.testing.assert_array_equal(log.readings[:, 0], 40 + np.arange(5, 29) / 8)
    np.testing.assert_array_equal(log.actions[:, 0], 60 + np.arange(5, 29))
    assert (log.episode_count, log.task.period) == (1, 60)


def test_disagreeing_time_columns_are_refused_without_task_time(tmp_path):
    names = "temp time", "temp", "target time", "target", "valve time", "valve"
    rows = make_tag_table(names, make_times(35), make_times(35))
    with pytest.raises(InputError, match=r"'temp time' and 'valve time' disagree. Name one"):
        leeway.read_log(write_lines(tmp_path / "log.csv", rows), make_task(time=None))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Local time", make_times(100, 60, datetime(2025, 3, 3, 7))),
        ("Batch start", [START] * 100),
        ("valve run time", [*range(9000, 15_000, 60)]),
    ],
)
def test_other_time_columns_leave_rows_paired(name, values):
    frame = make_frame(make_times(100)).insert_column(2, pl.Series(name, values))
    assert_reads_frame(leeway.read_log(frame, make_task()), frame, 60)
