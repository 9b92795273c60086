"""Truncated stamps, event rows, stopped clocks and dates in other languages."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sample_tables import START, assert_reads_frame, make_frame, make_task, make_times
from table_layouts import simulate_loop

import leeway
from leeway import InputError


@pytest.mark.parametrize("period", [1, 60])
def test_jittered_stamps_truncated_to_period_keep_every_row(period):
    ticks = np.floor(np.arange(240) + np.random.default_rng(0).normal(0.08, 0.06, 240))
    frame = make_frame([START + timedelta(seconds=period * x) for x in ticks])
    assert frame["time"].n_unique() < 235
    assert_reads_frame(leeway.read_log(frame, make_task()), frame, period)


def test_rows_faster_than_stamps_are_evenly_spaced():
    frame = simulate_loop(0, 240, 15).cast({pl.Float64: pl.Float32})
    truncated = frame.with_columns(pl.col("time").dt.truncate("1m"))
    assert_reads_frame(leeway.read_log(truncated, make_task()), frame, 15)


def test_event_rows_between_samples_are_skipped():
    frame = make_frame(make_times(120))
    events = frame[[10, 47, 90]].with_columns(pl.col("time") + timedelta(seconds=23), temp=41.0)
    log = leeway.read_log(pl.concat([frame, events]).sort("time"), make_task())
    assert_reads_frame(log, frame, 60)
    assert log.defect_counts["events"] == 3


def test_clock_may_stand_still_in_invalid_rows():
    frame = make_frame([0] * 100 + [*range(5, 305, 5)])
    log = leeway.read_log(frame.with_columns(on=pl.col("time") > 0), make_task(valid="on == 1"))
    assert_reads_frame(log, frame[100:], 5)


def test_thinned_and_shuffled_rows_keep_adjacent_pairs():
    kept = np.random.default_rng(0).permutation(1000)[:200]
    log = leeway.read_log(make_frame(make_times(1000))[kept], make_task())
    assert (len(log), log.task.period) == ((np.diff(np.sort(kept)) == 1).sum(), 60)


@pytest.mark.parametrize(
    "text",
    [
        "17-ago-2031 %X",
        "17. August 2031 %X",
        "dimanche 17 août 2031 %X",
        "17 de agosto de 2031 %X",
        "17 sierpnia 2031 %X",
        "17 августа 2031 г. %X",  # noqa: RUF001
        "2031年08月17日 %H時%M分%S秒",
        "2031-08-17 오후 %I:%M:%S",
    ],
)
def test_date_in_other_language_is_read(text):
    times = make_times(90, 60, datetime(2031, 8, 17, 13))
    frame = make_frame([time.strftime(text) for time in times])
    log = leeway.read_log(frame, make_task())
    assert_reads_frame(log, frame, 60)
    assert log.timestamps[0] == np.datetime64(times[0], "ns").astype(int)


def test_english_month_beside_other_word_stays_english():
    frame = make_frame([*(f"{time:%d-%b-%Y %X}" for time in make_times(30)), "Total"])
    assert_reads_frame(leeway.read_log(frame, make_task()), frame[:-1], 60)


def test_month_name_with_two_meanings_is_refused():
    """It is November in Polish and Czech, and October in Croatian."""
    frame = make_frame([f"17 listopad 2031 {time:%X}" for time in make_times(30)])
    with pytest.raises(InputError, match="'listopad' in its dates is another month"):
        leeway.read_log(frame, make_task())
