from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings, strategies

import leeway
from leeway import InputError, Task
from leeway.readers.tables import limits

TASK_KEYS = {
    "time": "Time",
    "reward": "-abs(level - target)",
    "observations": {"level": {"column": "Level (°C)"}},
    "setpoints": {"target": {"value": 4}},
    "actions": {"pump": {"min": -5, "max": 5000}},
}
START = datetime(2024, 1, 2, 23, 59, 40)
TIMES = [START + timedelta(seconds=5 * i) for i in range(8)]
LEVELS = [1.5, 2.25, -3.0, 4.125, 5.5, 6.0, 7.75, 8.0]
PUMPS = [0, 1, 2, 3, 1004.5, 5, 6, 7]
HEADER = "Time,Level (°C),pump,Mode"


def make_lines(time_format="%Y-%m-%d %H:%M:%S"):
    rows = zip(TIMES, LEVELS, PUMPS, strict=True)
    return [HEADER, *(f"{time:{time_format}},{level},{pump},AUTO" for time, level, pump in rows)]


CSV_TEXT = "\n".join(make_lines()) + "\n"


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="log.csv", **changes):
        text = text if isinstance(text, str) else "\n".join(text)
        (tmp_path / name).write_bytes(text.encode(changes.get("encoding", "utf-8")))
        return leeway.read_log(tmp_path / name, Task(**TASK_KEYS | changes))

    return read_text


def assert_matches_reference(log):
    assert log.readings.tolist() == [[level, 4] for level in LEVELS[:-1]]
    assert log.next_readings[:, 0].tolist() == LEVELS[1:]
    assert (log.actions[:, 0].tolist(), log.applied[1:, 0].tolist()) == (PUMPS[:-1], PUMPS[:-2])
    assert log.rewards.tolist() == [-abs(level - 4) for level in LEVELS[1:]]
    assert (log.episode_count, log.task.period, log.failures.any()) == (1, 5, False)


CSV_VARIANTS = {
    "reference": CSV_TEXT,
    "tabs": CSV_TEXT.replace(",", "\t"),
    "bars": CSV_TEXT.replace(",", "|"),
    "aligned": CSV_TEXT.replace(",", "   "),
    "decimal commas": CSV_TEXT.replace(",", ";").replace(".", ","),
    "inch marks": CSV_TEXT.replace("6,AUTO", '6,3" valve'),
    "mm:ss": [HEADER, *(f"00:{5 * i:02}.0,{LEVELS[i]},{PUMPS[i]}," for i in range(8))],
    "German thousands": CSV_TEXT.replace(",", ";").replace(".", ",").replace("1004", "1.004"),
    "English thousands": CSV_TEXT.replace("1004.5", '"1,004.5"'),
    "spaced thousands": CSV_TEXT.replace("1004.5", "1\u202f004.5"),
    "quoted decimal commas": CSV_TEXT.replace("1.5", '"1,5"').replace("2.25", '"2,25"')
    .replace("-3.0", "-3").replace("4.125", '"4,125"').replace("5.5", '"5,5"')
    .replace("6.0", "6").replace("7.75", '"7,75"').replace("8.0", "8"),
    "Unicode minus": CSV_TEXT.replace("-3.0", "−3.0"),
    "Windows": CSV_TEXT.replace("\n", "\r\n"),
    "old Mac": CSV_TEXT.replace("\n", "\r"),
    "titles": 'sep=,\nPlant 3; "Time" export\n\n,,,\n' + CSV_TEXT,
    "blank rows": CSV_TEXT.replace("AUTO\n", "AUTO\n\n,,,\n"),
    "units and footer": CSV_TEXT.replace("Mode\n", "Mode\n,[m3/h],%,\n") + "Total,32,1028,\nEnd\n",
    "padded": CSV_TEXT.replace(",", " , "),
    "cased": CSV_TEXT.replace(HEADER, "TIME,level  (°c),Pump,mode"),
    "wrapped names": CSV_TEXT.replace("Level (°C)", '"Level\n(°C)"'),
    "trailing separator": CSV_TEXT.replace("AUTO", "AUTO,"),
    "newest first": [HEADER, *make_lines()[:0:-1]],
    "two exports that overlap": [*make_lines()[:6], *make_lines()[:1], *make_lines()[4:]],
    "day first": make_lines("%d.%m.%Y %H:%M:%S"),
    "month first": make_lines("%m/%d/%y %I:%M:%S %p"),
    "a named month": make_lines("%b-%d-%Y %I:%M:%S.000 %p"),
    "a zone": make_lines("%Y-%m-%dT%H:%M:%S+05:30"),
    "compact": make_lines("%Y%m%d%H%M%S"),
    "compact with a separator": make_lines("%Y%m%d_%H%M%S"),
    "compact with milliseconds": make_lines("%Y%m%d%H%M%S000"),
    "compact with a short year": make_lines("%y%m%d%H%M%S"),
    "dotted time": make_lines("%d.%m.%Y %H.%M.%S"),
    "dotted time with no date": make_lines("%H.%M.%S"),
    "dotted time from DB2": make_lines("%Y-%m-%d-%H.%M.%S.%f"),
    "dotted time from Oracle": make_lines("%d-%b-%y %I.%M.%S.%f %p"),
    "dashed time": make_lines("%Y-%m-%d_%H-%M-%S"),
    "short year first": make_lines("%y/%m/%d %H:%M:%S"),
    "short year before a named month": make_lines("%y-%b-%d %H:%M:%S"),
    "short year last": make_lines("%d/%m/%y %H:%M:%S"),
    "digits of a time of day": make_lines("%H%M%S"),
    "zone in brackets": make_lines("%Y-%m-%d %H:%M:%S (CET)"),
    "offset and zone name": make_lines("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)"),
    "newest first with no date": [HEADER, *make_lines("%H:%M:%S")[:0:-1]],
    "no date": make_lines("%H:%M:%S"),
    "seconds since 1970": make_lines("%s"),
}  # fmt: skip


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_reference(read_text, variant):
    assert_matches_reference(read_text(CSV_VARIANTS[variant]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_windows_encodings_are_read_with_or_without_task_key(read_text, encoding, tmp_path):
    assert_matches_reference(read_text(CSV_TEXT, name="a [1].TXT", encoding=encoding))
    assert_matches_reference(leeway.read_log(tmp_path / "a [1].TXT", Task(**TASK_KEYS)))


def test_workbook_parquet_and_frames_match_reference(tmp_path):
    task, columns = Task(**TASK_KEYS), {"Time": TIMES, "Level (°C)": LEVELS, "pump": PUMPS}
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on", "the run"])
    sheet = workbook.create_sheet()
    for row in (["A title"], [], [*columns], *zip(*columns.values(), strict=True)):
        sheet.append([None, *row])
    workbook.save(tmp_path / "log.xlsx")
    frame = pl.DataFrame(columns, strict=False)
    frame.write_parquet(tmp_path / "log.parquet")
    indexed = pd.DataFrame(columns).set_index("Time")
    zoned = indexed.tz_localize("UTC").astype("Float64")
    for source in (tmp_path / "log.xlsx", tmp_path / "log.parquet", frame, indexed, zoned):
        assert_matches_reference(leeway.read_log(source, task))


def test_positions_select_columns_without_header(read_text):
    position_keys = {
        "time": ["Time", 1],
        "observations": {"level": {"column": ["Level (°C)", 2]}},
        "actions": {"pump": {"column": 3, "min": -5, "max": 5000}},
    }
    assert_matches_reference(read_text(["A title", *make_lines("%s")[1:]], **position_keys))
    assert_matches_reference(read_text(CSV_TEXT, **position_keys))


def test_date_and_time_columns_are_combined(read_text):
    rows = [f"Day,{HEADER}", *make_lines("%d/%m/%Y,%H:%M:%S")[1:]]
    assert_matches_reference(read_text(rows, time="Day + Time"))


def test_dotted_date_does_not_set_decimal_mark(read_text):
    rows = [f"15.03.2024;10:00:0{i};4,12{i};50" for i in range(3)]
    log = read_text(["Day;Time;Level (°C);pump", *rows], time="Day + Time")
    assert log.readings[:, 0] == pytest.approx([4.12, 4.121])


def test_workbook_numbers_and_durations_ignore_decimal_key(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Time", "Level (°C)", "pump"])
    for hour in range(30):
        workbook.active.append([timedelta(hours=hour), 4.125, 1])
    workbook.save(tmp_path / "log.xlsx")
    log = leeway.read_log(tmp_path / "log.xlsx", Task(**TASK_KEYS, decimal=","))
    assert (log.readings[:, 0].tolist(), log.task.period) == ([4.125] * 29, 3600)


def test_short_row_in_aligned_table_counts_as_missing(read_text):
    log = read_text(CSV_TEXT.replace("AUTO", "9").replace("4.125", "").replace(",", "   "))
    assert log.readings[:, 0].tolist() == [1.5, 2.25, 5.5, 6, 7.75]
    assert log.defect_counts["missing"] == 1


def test_file_without_transitions_is_counted_among_others(tmp_path):
    (tmp_path / "a.csv").write_text(CSV_TEXT.replace("AUTO", "MAN"))
    (tmp_path / "b.csv").write_text(CSV_TEXT)
    log = leeway.read_log(sorted(tmp_path.iterdir()), Task(**TASK_KEYS, valid="mode == 'AUTO'"))
    assert (len(log), log.defect_counts) == (7, {"idle": 1})


def test_overlapping_exports_are_deduplicated(read_text, tmp_path):
    expected, rows = read_text(CSV_TEXT), make_lines()[1:]
    for name, part in {"a.csv": rows[:6], "b.csv": rows[3:], "c.csv": rows[1:4]}.items():
        (tmp_path / name).write_text("\n".join([HEADER, *part]))
    combined = leeway.read_log([tmp_path / f"{x}.csv" for x in "abc"], Task(**TASK_KEYS))
    for name in ("readings", "actions", "next_readings", "applied"):
        assert getattr(combined, name).tolist() == getattr(expected, name).tolist()
    assert (combined.defect_counts["repeated"], combined.defect_counts["idle"]) == (3, 1)


def test_failures_with_missing_or_invalid_cells(read_text):
    masked_log = read_text(CSV_TEXT.replace("4.125", "Bad"), failure="level > 5")
    assert (masked_log.failures.any(), masked_log.defect_counts["failed"]) == (False, 3)
    assert read_text(CSV_TEXT, failure="level > 2").failures.any()
    spurious_log = read_text(
        CSV_TEXT.replace("4.125", "9999"), failure="level > 20", valid="level < 99"
    )
    assert (spurious_log.failures.any(), spurious_log.defect_counts) == (False, {"invalid": 1})


def test_template_detects_time_and_episode_columns():
    frame = pd.DataFrame({"No": range(40), "Batch": np.arange(40) // 10, "x": [1, 4, 2, 9] * 10})
    frame["Time"] = (np.arange(40) % 10 * 60).astype("timedelta64[s]")
    assert 'time = "Time"\nepisode = "Batch"\n' in leeway.inspect(frame).starting_task
    nested_frame = pl.DataFrame({"lists": [[1], [2]], "x": [3, 3]})
    assert "lists" not in leeway.inspect(nested_frame).starting_task


def test_template_detects_mode_rule_and_signal_groups():
    columns = {"Time": TIMES[:5] + TIMES[6:], "Output Pressure": LEVELS[:7], "Output": [*range(7)]}
    task = leeway.inspect(pl.DataFrame(columns | {"Mode": ["Auto"] * 6 + ["Man"]})).starting_task
    assert """time = "Time"\nvalid = "mode == 'Auto'"\n""" in task
    assert task.index("output_pressure =") < task.index("[actions]") < task.index("output =")


@pytest.mark.parametrize(
    ("rows", "message"),
    [(make_lines()[:0:-1], "runs backwards"), (make_lines()[1:4] + make_lines()[5:], "has gaps")],
)
def test_irregular_dates_are_refused_without_time_key(read_text, rows, message):
    assert len(read_text(CSV_TEXT, time=None)) == 7
    with pytest.raises(InputError, match=f"'Time' {message}"):
        read_text([HEADER, *rows], time=None)


def test_gmt_offsets_resolve_daylight_saving_change(read_text):
    times = [f"2024-10-27 02:59:{s} GMT+0200" for s in (40, 45, 50, 55)]
    times += [f"2024-10-27 02:00:{s:02} GMT+0100" for s in (0, 5, 10, 15)]
    assert_matches_reference(
        read_text([HEADER, *(x + row[19:] for x, row in zip(times, make_lines()[1:], strict=True))])
    )


def test_jittered_times_in_minutes_give_period(read_text):
    jitter = np.random.default_rng(0).uniform(-0.6, 0.6, 8) * [0, 1, 1, 1, 1, 1, 1, 0]
    rows = zip((5 * np.arange(8) + jitter) / 60, LEVELS, PUMPS, strict=True)
    text = ["t (min),Level (°C),pump", *(",".join(map(str, row)) for row in rows)]
    assert_matches_reference(read_text(text, time="t (min)"))


@pytest.mark.parametrize("cell", ["", "NaN", "Bad", "#DIV/0!", "inf", "-"])
def test_missing_cell_ends_episode_and_is_counted(read_text, cell):
    log = read_text(CSV_TEXT.replace("4.125", cell))
    assert log.readings[:, 0].tolist() == [1.5, 2.25, 5.5, 6, 7.75]
    assert (log.episode_count, log.left_out, log.defect_counts) == (2, 3, {"missing": 1})


def test_invalid_rows_are_dropped_unless_reached_by_failure(read_text):
    rows = make_lines()
    rows[3], rows[8] = rows[3].replace("AUTO", "Manual"), rows[8].replace("AUTO", "Trip")
    rows[1] = rows[1].replace("AUTO", " auto")
    log = read_text(rows, valid="mode == 'AUTO'", failure="level > 7.9", history=2)
    assert log.readings[:, 0].tolist() == [4.125, 5.5, 6, 7.75]
    assert log.applied[:, 0].tolist() == [2, 3, 1004.5, 5]
    assert (log.failures.tolist(), log.defect_counts) == ([0, 0, 0, 1], {"invalid": 2})


def test_reward_column_is_found_by_header_name(read_text):
    log = read_text(
        CSV_TEXT.replace("Mode", "Profit (EUR)").replace("AUTO", "3"), reward="Profit (EUR)"
    )
    assert log.rewards.tolist() == [3] * 7


def test_repeated_daylight_saving_hour_is_dropped(read_text):
    minutes = [*range(180), *range(120, 900)]
    rows = [f"2024-10-27 {x // 60}:{x % 60:02},{i},1,AUTO" for i, x in enumerate(minutes)]
    log = read_text([HEADER, *rows])
    assert (log.next_readings[:, 0] == log.readings[:, 0] + 1).all()
    assert (log.episode_count, log.defect_counts) == (2, {"crowded": 120})


@settings(max_examples=30)
@given(strategies.lists(strategies.sampled_from("......gmb"), max_size=20), strategies.randoms())
def test_shuffled_rows_give_transitions_of_complete_neighbors(row_kinds, random):
    """A row may follow a gap, miss its level, or start a batch."""
    row_kinds = np.array([*"." * (len(row_kinds) + 2), *row_kinds])
    index, is_complete = np.arange(len(row_kinds)), row_kinds != "m"
    frame = pl.DataFrame(
        {
            "Time": 5 * (index + 2 * np.cumsum(row_kinds == "g")),
            "batch": np.cumsum(row_kinds == "b"),
            "Level (°C)": np.where(is_complete, index, np.nan),
            "pump": index,
        }
    )
    shuffled = frame[random.sample(index.tolist(), len(index))]
    log = leeway.read_log(shuffled, Task(**TASK_KEYS, episode="batch"))
    start_rows = index[:-1][is_complete[:-1] & (row_kinds[1:] == ".")]
    assert log.readings[:, 0].tolist() == start_rows.tolist()
    assert log.next_readings[:, 0].tolist() == (start_rows + 1).tolist()
    assert log.ends.tolist() == [*(np.diff(start_rows) > 1), True]


DAILY_LINES = [HEADER, *(f"0{day}/03/2024,1,1,AUTO" for day in range(1, 9))]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (CSV_TEXT.replace("pump", "pmup"), {}, "no column 'pump'. The nearest is 'pmup'"),
        (CSV_TEXT.replace("Mode", "pump"), {}, "columns 3 and 4 are both named 'pump'"),
        (CSV_TEXT.replace("5.5", "5.5 cm"), {}, r"row 6, column 'Level \(°C\)': '5.5 cm'"),
        ("A title\n\n" + CSV_TEXT.replace("5.5", "5..5"), {}, "row 8, column"),
        (CSV_TEXT.replace("5.5", "5,5"), {}, "row 6 has more cells"),
        ('Time,Level (°C),pump\n0,"1,234",1\n1,"2,345",1', {}, 'add decimal = ","'),
        (
            CSV_TEXT.replace("01-03 00:00:05", "01-33 00:00:05"),
            {},
            "row 7, column 'Time': the time",
        ),
        (DAILY_LINES, {}, "such as 01/03/2024, may have the day or the month first"),
        (make_lines("%Y-%m-%d %H:%M"), {}, "have the time of the row before but other values"),
        (make_lines("%s000000"), {}, 'time_unit = "us"'),
        ([*make_lines("%d-%b-%Y %X")[:-1], "3-Xyz-2024 00:00:15,1,1,"], {}, "row 9, column 'Time'"),
        ("Time;Level (°C);pump\n0;4.120;1\n1;4.125;1", {}, "4.120, may be thousands"),
        (CSV_TEXT.replace("Mode", "Target (cm)"), {}, r"nearest is 'Target \(cm\)'"),
        ([HEADER, *(f"{t},1,1," for t in np.cumsum([10] * 60 + [14] * 40))], {}, "one period"),
        ("Time (s) level pump other\n0 4 1 5\n1 4 1 5", {"observations": {"level": {}}}, "spaces"),
        (make_lines("%s000"), {}, 'time_unit = "ms"'),
        (CSV_TEXT, {"period": 7}, "5 s apart, and the task's period is 7 s"),
        (CSV_TEXT, {"period": 60}, "under two rows at the task's period of 60 s"),
        (CSV_TEXT, {"horizon": 2}, "longer horizon"),
        (CSV_TEXT, {"valid": "mode == 'AUT'"}, "no row of it is valid"),
        (CSV_TEXT, {"observations": {"level": {"column": "Mode"}}}, "'Mode' holds no number"),
        (CSV_TEXT, {"reward": "log(level)"}, "not finite in row 3"),
        (make_lines("%s")[1:], {}, "no header"),
        (HEADER, {}, "no rows of numbers"),
        (make_lines()[:2], {}, "no transition"),
        ("", {}, "no table"),
        ("Dear all,\nthe log is attached.\n", {}, "no table"),
    ],
)
def test_invalid_table_error_names_file_and_cause(read_text, text, changes, message):
    with pytest.raises(InputError, match=f"log.csv: .*{message}"):
        read_text(text, **changes)


def test_task_keys_resolve_ambiguous_formats(read_text):
    assert read_text(DAILY_LINES, day_first=True).task.period == 86_400
    assert_matches_reference(read_text(make_lines("%s000"), time_unit="ms"))
    grouped = 'Time,Level (°C),pump\n0,"1,234",1\n1,"2,345",1'
    levels = [read_text(grouped, decimal=mark).readings[0, 0] for mark in ".,"]
    assert levels == pytest.approx([1234, 1.234])


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet"])
def test_file_with_wrong_suffix_is_refused(read_text, name):
    with pytest.raises(InputError, match="cannot be parsed as a table"):
        read_text(CSV_TEXT, name=name)


@pytest.mark.parametrize(("limit", "message"), [("MAX_ROWS", "rows"), ("MAX_TEXT_BYTES", "MB")])
def test_table_over_size_limit_is_refused(read_text, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match=f"over .* {message}"):
        read_text(CSV_TEXT)


def test_template_reads_its_source_table(tmp_path):
    rows = [f"{i},{i % 3},{i % 5},2,{i % 7},on" for i in range(40)]
    header = 'Stamp,<script>,=1+1,Level Setpoint,"Valve ""A"" (%)",Note'
    (tmp_path / "log.csv").write_text("\n".join(["A title", header, *rows]))
    text = leeway.inspect(tmp_path / "log.csv").starting_task
    (tmp_path / "task.toml").write_text(
        f'reward = "0"\n{text}'.replace("# level_setpoint", "level_setpoint")
    )
    log = leeway.read_log(tmp_path / "log.csv", tmp_path / "task.toml")
    assert [spec.column for spec in log.task.observations.values()] == ["<script>", "=1+1"]
    assert (len(log), [*log.task.setpoints], [*log.task.actions]) == (
        39,
        ["level_setpoint"],
        ["valve_a"],
    )
