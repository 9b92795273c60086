"""The causal resampler, which joins signals with their own sample times into common rows.

A row takes each signal's latest sample at or before its time. Nothing is interpolated.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.task import is_same_period
from leeway.errors import InputError
from leeway.readers.tables import limits
from leeway.readers.tables.clocks import (
    find_repeated_hours,
    is_descending,
    mark_event_rows,
    mark_superseded_samples,
    repair_truncated_times,
)
from leeway.readers.tables.storage import Role, Storage, derive_period, infer_storage
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS, SECONDS_PER_UNIT, estimate_interval

# These are chosen empirically.
# An outage is a silence of all signals that exceeds both a number of periods and a multiple of a
# high quantile of the log's silences.
_MIN_OUTAGE_PERIODS, _MIN_OUTAGE_RATIO, _SILENCE_QUANTILE = 20, 10, 0.99
_MIN_SCAN_FRACTION = 0.9  # Of the samples, which must be in scans shorter than half a period.
_MIN_PHASE_GAP_RATIO = 0.8  # Relative to the widest. Such gaps between phases are equally good.
_PHASE_SAMPLES = 5000
_TIME_TOLERANCE = 1e-6  # Periods. It covers the rounding of a row's time.


class Stream(NamedTuple):
    """One signal's samples, in the order of the file."""

    times: np.ndarray  # [samples] Finite.
    values: np.ndarray  # [samples] NaN where a sample is bad. A text is given as a numeric code.
    role: Role
    declared_storage: str | None = None


class OrderedStream(NamedTuple):
    times: np.ndarray  # [samples] Strictly increasing.
    indices: np.ndarray  # [samples] Into the stream. The last of the samples that share a time.
    is_conflict: np.ndarray  # [samples] The stream has different values at this time.
    storage: Storage
    repeated_hours: np.ndarray  # The start of each hour that the end of daylight saving repeats.

    def truncate(self, end_time: float) -> OrderedStream:
        kept = slice(self.times.searchsorted(end_time, "right"))
        return self._replace(
            times=self.times[kept], indices=self.indices[kept], is_conflict=self.is_conflict[kept]
        )


class Resampled[Key](NamedTuple):
    times: np.ndarray  # [rows]
    indices: dict[Key, np.ndarray]  # [rows] Into each stream, or -1 where it has no valid sample.


def order_streams[Key](
    streams: Mapping[Key, Stream], period: float | None
) -> dict[Key, OrderedStream]:
    """Sort each non-empty stream, merge its duplicates, and infer how it was stored."""
    keys_by_clock = defaultdict[tuple[int, int], list[Key]](list)
    for key, stream in streams.items():
        keys_by_clock[len(stream.times), hash(stream.times.tobytes())].append(key)
    clocks = []
    for keys in keys_by_clock.values():  # A constant signal cannot show that its stamps are cut.
        file_times = streams[keys[0]].times
        times = repair_truncated_times(file_times, [streams[x].values for x in keys], period)
        order = np.flatnonzero(np.isfinite(times))[:: -1 if is_descending(times) else 1]
        clocks.append((keys, times, order))
    repeated_hours = np.unique(np.concatenate([find_repeated_hours(x[y]) for _, x, y in clocks]))
    samples = {}
    for keys, times, order in clocks:
        order = order[~mark_superseded_samples(times[order], repeated_hours)]
        order = order[np.argsort(times[order], kind="stable")]
        times = times[order]
        starts = np.flatnonzero(np.append(True, np.diff(times) > 0))
        indices = order[np.append(starts[1:], len(order)) - 1]
        for key in keys:
            is_conflict = np.zeros(len(starts), bool)
            if len(starts) < len(order):
                is_conflict = _mark_conflicts(streams[key].values[order], starts)
            samples[key] = times[starts], indices, is_conflict
    densest = max((times for times, *_ in samples.values()), key=len)
    base_interval = estimate_interval(np.diff(densest)) if len(densest) > 1 else np.inf
    ordered = {}
    for key, (_, values, role, declared) in streams.items():
        times, indices, is_conflict = samples[key]
        storage = infer_storage(times, values[indices], role, base_interval, declared)
        ordered[key] = OrderedStream(times, indices, is_conflict, storage, repeated_hours)
    return ordered


def _mark_conflicts(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Mark the times with different values. `starts` has the index of each time's first value.

    The old value followed by the new one is a step, as trend displays export it, and no conflict.
    """
    is_step = (np.diff(starts, append=len(values)) == 2) & (values[starts] == values[starts - 1])
    is_step[0] = False
    return (np.fmin.reduceat(values, starts) < np.fmax.reduceat(values, starts)) & ~is_step


def resample_streams[Key](
    streams: Mapping[Key, OrderedStream],
    period: float | None,
    episode_starts: np.ndarray | None = None,
) -> Resampled[Key]:
    """Join the streams on time.

    Args:
        streams: From `order_streams`.
        period: Seconds between rows, or None to derive it.
        episode_starts: Increasing times that no sample is held across.
    """
    period = period or derive_period([x.storage for x in streams.values()])
    if not period:
        raise InputError("none of its signals has two samples. Export a longer span.")
    episode_starts = np.zeros(0) if episode_starts is None else episode_starts
    all_times = _merge_times(streams.values())
    segment_starts = np.union1d(
        _find_outage_ends(all_times, period), all_times[all_times.searchsorted(episode_starts)]
    )
    scanned = {
        key: x
        for key, x in streams.items()
        if not x.storage.is_on_change and is_same_period(x.storage.interval, period)
    }
    if (times := _find_scan_ends(scanned.values(), period)) is None:
        times = _build_grid(streams.values(), all_times, segment_starts, period)
        scanned = {}
    repeated_hours = np.concatenate([x.repeated_hours for x in streams.values()])
    times = times[~np.isin(times - times % SECONDS_PER_UNIT["h"], repeated_hours)]
    tolerance = max(_TIME_TOLERANCE * period, 2 * np.spacing(np.abs(all_times).max()))
    rows, indices = pl.DataFrame({"time": times + tolerance}), {}
    for key, stream in streams.items():
        barriers = episode_starts if stream.storage.role is Role.STATUS else segment_starts
        expiry = np.minimum(
            stream.times + _compute_lifetimes(stream, period, key in scanned),
            np.append(barriers, np.inf)[barriers.searchsorted(stream.times, "right")],
        )
        samples = pl.DataFrame({"time": stream.times, "expiry": expiry, "index": stream.indices})
        is_fresh = pl.col("time") < pl.col("expiry")
        indices[key] = (
            rows.join_asof(samples, on="time", strategy="backward")
            .select(pl.when(is_fresh).then("index").otherwise(-1).cast(pl.Int32))
            .to_series()
            .to_numpy()
        )
    return Resampled(times, indices)


def _merge_times(streams: Collection[OrderedStream]) -> np.ndarray:
    times = np.sort(np.concatenate([x.times for x in streams]), kind="stable")
    return times[np.append(True, np.diff(times) > 0)]


def _compute_lifetimes(stream: OrderedStream, period: float, is_scanned: bool) -> np.ndarray:
    """Return [samples] the age at which each sample is stale, unless a later one replaces it."""
    interval = stream.storage.interval
    if stream.storage.is_on_change:
        lifetimes = np.full(len(stream.times), np.inf)
        if stream.storage.role is Role.OBSERVATION and len(stream.times) > 1:
            # Its export may end before those of the other signals.
            lifetimes[-1] = max(2 * np.diff(stream.times).max(), _MIN_OUTAGE_PERIODS * period)
        return lifetimes
    lifetimes = np.full(len(stream.times), period / 2)
    if not is_scanned and np.isfinite(interval):
        # A sample that is late only by jitter leaves no row missing.
        is_followed = np.diff(stream.times, append=np.inf) <= MAX_GAP_PERIODS * interval
        lifetimes = np.maximum(lifetimes, np.where(is_followed, np.inf, interval))
    return np.where(stream.is_conflict, 0, lifetimes)


def _find_outage_ends(all_times: np.ndarray, period: float) -> np.ndarray:
    """Return the first time of the log, and the first after each outage of all its signals."""
    silences = np.diff(all_times)
    usual = np.quantile(silences, _SILENCE_QUANTILE, method="lower") if len(silences) else 0
    max_silence = max(_MIN_OUTAGE_PERIODS * period, _MIN_OUTAGE_RATIO * usual)
    return all_times[np.append(True, silences > max_silence)]


def _find_scan_ends(streams: Collection[OrderedStream], period: float) -> np.ndarray | None:
    """Return the time at which each scan of the signals was complete.

    Rows at these times follow a logger's jitter and drift. The result is None if the signals are
    not read in scans, or include no observation or action.
    """
    if not any(x.storage.role in (Role.OBSERVATION, Role.ACTION) for x in streams):
        return None
    times = _merge_times(
        [x._replace(times=x.times[~mark_event_rows(x.times, period)]) for x in streams]
    )
    is_break = np.diff(times) > period / 2
    first, last = np.flatnonzero(np.append(True, is_break)), np.flatnonzero(np.append(is_break, 1))
    is_short = times[last] - times[first] < period / 2
    if (last - first + 1)[is_short].sum() < _MIN_SCAN_FRACTION * len(times):
        return None
    return times[last]


def _build_grid(
    streams: Collection[OrderedStream],
    all_times: np.ndarray,
    segment_starts: np.ndarray,
    period: float,
) -> np.ndarray:
    """Return evenly spaced times over each segment of the log."""
    loop_streams = [x for x in streams if x.storage.role in (Role.OBSERVATION, Role.ACTION)]
    loop_times = _merge_times(loop_streams or streams)
    segment_ends = all_times[np.append(all_times.searchsorted(segment_starts[1:]) - 1, -1)]
    limits.check_grid_size((segment_ends - segment_starts).sum() / period, len(streams), period)
    grids = [np.zeros(0)]
    for start, end in zip(segment_starts, segment_ends, strict=True):
        times = loop_times[loop_times.searchsorted(start) : loop_times.searchsorted(end, "right")]
        if len(times):
            first = times[0] + _find_phase(times[:_PHASE_SAMPLES] - times[0], period)
            row_count = np.floor((end - first) / period + 1e-3) + 1
            grids.append(first + period * np.arange(row_count))
    return np.concatenate(grids)


def _find_phase(offsets: np.ndarray, period: float) -> float:
    """Return the phase at which the widest gap between samples begins, modulo `period`.

    With the rows there, jitter moves no sample from one row to the next.
    """
    margin = 1e-3 * period  # Keeps a phase that rounding put just below 0 from wrapping.
    phases = np.sort((offsets + margin) % period - margin)
    gaps = np.diff(phases, append=phases[0] + period)
    return float(phases[(gaps >= _MIN_PHASE_GAP_RATIO * gaps.max()).argmax()])
