"""Long tables, files of one tag and sparse tables, and the resampler that joins them."""

import tomllib
from contextlib import suppress
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings, strategies
from sample_tables import START, make_task, make_times, write_lines
from table_layouts import TAGS, WRITERS, list_samples, simulate_loop, write_tag_files

import leeway
from leeway import InputError
from leeway.readers.tables import limits

FRAME = simulate_loop(0)
SAMPLES = list_samples(FRAME)
IS_ROW_50 = (pl.col("time") == FRAME["time"][50]) & (pl.col("tag") == "temp")
SEEDS = strategies.integers(0, 2**32 - 1)


def assert_same_transitions(log, expected):
    assert log.task.period == expected.task.period
    for name in ("readings", "actions", "applied", "next_readings", "rewards", "ends"):
        np.testing.assert_array_equal(getattr(log, name), getattr(expected, name))


def assert_lacks_only_row_50(log):
    np.testing.assert_allclose(log.readings[:, 0], np.delete(FRAME["temp"], [49, 50, -1]), 1e-6)
    assert (log.episode_count, log.defect_counts["missing"]) == (2, 1)


def list_findings(source, task, kind):
    return {
        x.signal: x.message for x in leeway.inspect(source, task=task).findings if x.kind == kind
    }


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=3)
@given(SEEDS, strategies.integers(40, 150), strategies.sampled_from([0.5, 10, 60, 900]))
def test_every_layout_gives_transitions_of_wide_table(
    tmp_path_factory, layout, seed, row_count, period
):
    frame = simulate_loop(seed, row_count, period)
    paths = WRITERS[layout](frame, tmp_path_factory.mktemp("layout"))
    log = leeway.read_log(paths, make_task())
    assert len(log) == row_count - 1
    assert_same_transitions(log, leeway.read_log(frame, make_task()))


def draw_irregular_samples(rng):
    """Return three tags with unrelated random times. Each value increases with its time."""
    seconds = rng.uniform(0, 3000, 600).round(3)
    times = [START + timedelta(seconds=x) for x in seconds]
    samples = pl.DataFrame({"time": times, "tag": rng.choice(TAGS, 600), "value": seconds / 40})
    return samples.sort("time")


@settings(max_examples=10)
@given(SEEDS, strategies.sampled_from([None, 7, 60]))
def test_each_row_has_latest_sample_at_or_before_its_time(seed, period):
    samples = draw_irregular_samples(np.random.default_rng(seed))
    log = leeway.read_log(samples, make_task(period=period))
    assert len(log) > 40
    for tag, values in zip(TAGS, np.hstack([log.readings, log.actions]).T, strict=True):
        own = samples.filter(tag=tag)
        latest = own["time"].dt.epoch("ns").to_numpy().searchsorted(log.timestamps + 1000) - 1
        assert latest.min() >= 0
        np.testing.assert_array_equal(values, own["value"].to_numpy()[latest].astype(np.float32))


@pytest.mark.parametrize("layout", ["long", "file for each tag", "time for each tag", "diagonal"])
@settings(max_examples=3)
@given(SEEDS, strategies.integers(20, 100), strategies.sampled_from([None, 180]))
def test_later_values_change_no_earlier_row(tmp_path_factory, layout, seed, cut_row, period):
    frame, other = simulate_loop(seed), simulate_loop(seed + 1)
    log, changed = (
        leeway.read_log(
            WRITERS[layout](x, tmp_path_factory.mktemp("cut")), make_task(period=period)
        )
        for x in (frame, pl.concat([frame[:cut_row], other[cut_row:]]))
    )
    count = (log.timestamps < frame["time"].dt.epoch("ns")[cut_row]).sum()
    assert count >= cut_row // 3
    for name in ("timestamps", "readings", "actions"):
        np.testing.assert_array_equal(getattr(changed, name)[:count], getattr(log, name)[:count])
    assert not np.array_equal(changed.readings[count:], log.readings[count:])


@pytest.mark.parametrize("layout", WRITERS)
def test_damaged_file_is_read_or_refused_with_input_error(tmp_path, layout, pytestconfig):
    rng, paths = np.random.default_rng(0), WRITERS[layout](FRAME[:40], tmp_path)
    content = paths[0].read_bytes()
    insertions = [b"", b",", b"\n", b'"', b"\0", b"\xff", b"-", b"1e999", b"Bad", b"9" * 30]
    for _ in range(8 * pytestconfig.getoption("rounds")):
        start, insertion = rng.integers(len(content)), insertions[rng.integers(len(insertions))]
        end = start + rng.choice([0, len(insertion), 200, len(content)])
        paths[0].write_bytes(content[:start] + insertion + content[end:])
        with suppress(InputError):
            assert np.isfinite(leeway.read_log(paths, make_task()).readings).all()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Quality", "Good", "Uncertain"),
        ("StatusCode", "GoodClamped", "BadNoCommunication"),
        ("dataintegrity", 192, 0),
        ("Status", 0, 2147483648),
        ("Status", "{ok}", "{down}"),
        ("Güte", "gut", "schlecht"),
        ("trust", "Good", "Bad"),
        ("IsGood", True, False),
        ("Questionable", False, True),
        ("IsBad", 0, 1),
        ("Confidence", 100, 0),
    ],
)
def test_sample_of_bad_quality_is_missing(name, good, bad):
    qualities = pl.when(IS_ROW_50).then(pl.lit(bad)).otherwise(pl.lit(good)).alias(name)
    assert_lacks_only_row_50(leeway.read_log(SAMPLES.with_columns(qualities), make_task()))


def test_long_table_keys_name_unclear_columns():
    samples = SAMPLES.with_columns(
        unit=pl.lit("K7"), peak=pl.col("value") + 0.5, code=pl.when(IS_ROW_50).then(2).otherwise(1)
    ).rename({"value": "mean"})
    with pytest.raises(InputError, match=r'long_table = \{ value = "NAME"'):
        leeway.read_log(samples, make_task())
    task = make_task(
        long_table={"tag": "unit + tag", "value": "mean", "quality": "code", "good": [1]},
        observations={"temp": {"column": "K7.temp"}},
        setpoints={"target": {"column": "K7.target"}},
        actions={"valve": {"column": "K7.valve", "min": 0, "max": 100}},
    )
    assert_lacks_only_row_50(leeway.read_log(samples, task))


def test_quality_column_of_wide_table_applies_to_its_tag_only():
    qualities = pl.Series(["Bad" if i == 50 else "Good" for i in range(len(FRAME))])
    assert_lacks_only_row_50(
        leeway.read_log(FRAME.with_columns(qualities.alias("temp Quality")), make_task())
    )
    product_quality = FRAME.with_columns(quality=qualities)
    assert len(leeway.read_log(product_quality, make_task())) == len(FRAME) - 1


def test_sampled_tag_is_not_held_across_its_outage():
    is_lost = pl.col("time").is_between(*FRAME["time"][[50, 59]]) & (pl.col("tag") == "temp")
    log = leeway.read_log(SAMPLES.filter(~is_lost), make_task())
    expected = np.delete(FRAME["temp"], [*range(49, 60), -1])
    np.testing.assert_allclose(log.readings[:, 0], expected, 1e-6)
    held = make_task(observations={"temp": {"storage": "on_change"}})
    assert len(leeway.read_log(SAMPLES.filter(~is_lost), held)) == len(FRAME) - 1


def compress_temp(frame, deadband):
    """Return `frame` with temp held within a deadband, and its long table stored on change."""
    held = -np.inf
    frame = frame.with_columns(
        temp=pl.Series([held := x if abs(x - held) >= deadband else held for x in frame["temp"]])
    )
    is_change = pl.col("value").ne_missing(pl.col("value").shift().over("tag"))
    return frame, list_samples(frame).filter(is_change)


def test_deadband_values_are_held_and_coarse_compression_is_reported():
    for deadband, coarse_signals in ((0.2, set()), (4, {"temp"})):
        frame, samples = compress_temp(simulate_loop(0, 400), deadband)
        log = leeway.read_log(samples, make_task())
        np.testing.assert_allclose(log.readings[:, 0], frame["temp"][:-1], 1e-6)
        assert list_findings(samples, make_task(), "compressed").keys() == coarse_signals


def test_inspect_reports_storage_of_each_signal():
    samples = SAMPLES.with_columns(quality=pl.when(IS_ROW_50).then(0).otherwise(192))
    messages = list_findings(samples, make_task(), "storage")
    assert "sampled every 60 s" in messages["temp"]
    assert "Samples: 120, 1 of them bad" in messages["temp"]
    assert "stored on change" in messages["target"]
    assert f"Samples: {len(SAMPLES.filter(tag='target'))}." in messages["target"]


@pytest.mark.parametrize("source", [FRAME, SAMPLES], ids=["wide", "long"])
def test_faster_log_is_resampled_to_task_period(source):
    log = leeway.read_log(source, make_task(period=300))
    assert_same_transitions(log, leeway.read_log(FRAME[::5], make_task()))


def test_status_on_own_rows_is_held():
    times = [FRAME["time"][i] - timedelta(seconds=17) for i in (0, 40, 70)]
    statuses = pl.DataFrame({"time": times, "fan": [1, 0, 1]})
    table = pl.concat([FRAME, statuses], how="diagonal").sort("time")
    log = leeway.read_log(table, make_task(valid="fan == 1"))
    expected = np.delete(FRAME["temp"], [*range(39, 70), -1])
    np.testing.assert_allclose(log.readings[:, 0], expected, 1e-6)


def test_tag_above_time_and_value_names_its_column(tmp_path):
    header = [["temp", "", "target", "", "valve", ""], ["Time", "Value"] * 3]
    rows = [(time, x, time, y, time, z) for time, x, y, z in FRAME.rows()]
    log = leeway.read_log(write_lines(tmp_path / "log.csv", header + rows), make_task())
    assert_same_transitions(log, leeway.read_log(FRAME, make_task()))


def test_title_names_file_of_one_tag(tmp_path):
    paths = [
        write_lines(
            tmp_path / f"{i}.csv", [[f"Tag: {x}"], ["Time", "Value"], *FRAME["time", x].rows()]
        )
        for i, x in enumerate(TAGS)
    ]
    log = leeway.read_log(paths, make_task())
    assert_same_transitions(log, leeway.read_log(FRAME, make_task()))


@pytest.mark.parametrize("layout", ["file for each tag", "time for each tag"])
def test_quoted_cells_and_column_of_notes_change_nothing(tmp_path, layout):
    paths = WRITERS[layout](FRAME, tmp_path)
    for path in paths:
        table = pl.read_csv(path, infer_schema=False).fill_null("")
        table.with_columns(notes=pl.lit("checked")).write_csv(path, quote_style="always")
    assert_same_transitions(
        leeway.read_log(paths, make_task()), leeway.read_log(FRAME, make_task())
    )


@pytest.mark.parametrize("layout", ["long", "file for each tag"])
def test_template_of_tags_reads_them(tmp_path, layout):
    frame = simulate_loop(0, 400)
    paths = WRITERS[layout](frame, tmp_path)
    log = leeway.read_log(paths, leeway.Task(**tomllib.loads(leeway.inspect(paths).starting_task)))
    assert (len(log), log.task.reward) == (399, "-abs(temp - target)")


@pytest.mark.parametrize(
    ("samples", "keys", "message"),
    [
        (SAMPLES.filter(pl.col("tag") != "valve"), {}, "no tag 'valve'"),
        (FRAME.with_columns(time=pl.lit("")), {}, "'time' holds no time"),
        (SAMPLES, {"time": None}, "a row for each sample of a tag. Name its time"),
        (SAMPLES.with_columns(quality=pl.lit("Bad")), {}, "holds no number.*valid qualities"),
        (
            pl.concat([SAMPLES, SAMPLES.with_columns(pl.col("value") + 1)]),
            {},
            "several different values",
        ),
    ],
)
def test_invalid_long_table_error_names_cause(samples, keys, message):
    with pytest.raises(InputError, match=message):
        leeway.read_log(samples, make_task(**keys))


def test_files_without_common_time_are_refused(tmp_path):
    (tmp_path / "later").mkdir()
    later = FRAME.with_columns(time=pl.Series(make_times(120, start=START + timedelta(days=1))))
    paths = write_tag_files(FRAME, tmp_path)[:2] + write_tag_files(later, tmp_path / "later")[2:]
    with pytest.raises(InputError, match="no time in common: valve starts at 2025-03-04"):
        leeway.read_log(paths, make_task())


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_LONG_ROWS", "2 rows"), ("MAX_TAGS", "2 tags"), ("MAX_RESAMPLED_CELLS", "longer period")],
)
def test_long_table_over_limit_is_refused(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=message):
        leeway.read_log(SAMPLES, make_task(period=300))


@pytest.mark.parametrize("is_task_spelling_first", [True, False])
def test_tag_that_changes_letter_case_keeps_all_rows(is_task_spelling_first):
    is_respelled = (pl.col("time") >= FRAME["time"][50]) == is_task_spelling_first
    tags = pl.when(is_respelled).then(pl.col("tag").str.to_uppercase()).otherwise("tag")
    log = leeway.read_log(SAMPLES.with_columns(tag=tags), make_task())
    assert_same_transitions(log, leeway.read_log(FRAME, make_task()))


def test_concurrent_tags_that_differ_in_letter_case_stay_apart():
    other = SAMPLES.filter(tag="temp").with_columns(tag=pl.lit("TEMP"), value=-pl.col("value"))
    log = leeway.read_log(pl.concat([SAMPLES, other]), make_task())
    assert_same_transitions(log, leeway.read_log(FRAME, make_task()))
