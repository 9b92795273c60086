"""Time and memory of `inspect` on a simulated long table of 200 tags, of which a task reads 10."""

from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import tomlkit
from scipy import signal

from benchmarks.context import BenchmarkContext, Rows

_TAG_COUNT, _LOOP_COUNT = 200, 3
_TIMES_PER_CHUNK = 10_000
_BAD_FRACTION = 1e-5  # Of the samples.
_TAGS = [f"Plant.Area{i // 30}.TIC{i // 3:03}.{('PV', 'SP', 'OP')[i % 3]}" for i in range(200)]
_LOOPS = range(_LOOP_COUNT)
_TASK = {
    "time": "timestamp",
    "reward": "".join(f"-abs(pv{i} - sp{i})" for i in _LOOPS),
    "observations": {f"pv{i}": {"column": _TAGS[3 * i]} for i in _LOOPS},
    "disturbances": {"load": {"column": _TAGS[3 * _LOOP_COUNT]}},
    "setpoints": {f"sp{i}": {"column": _TAGS[3 * i + 1]} for i in _LOOPS},
    "actions": {f"op{i}": {"column": _TAGS[3 * i + 2], "min": 0, "max": 100} for i in _LOOPS},
}


def measure_long_table(context: BenchmarkContext) -> Rows:
    """Measure 5 and 50 million rows as CSV."""
    (context.directory / "task.toml").write_text(tomlkit.dumps(_TASK))
    path, rows = context.directory / "log.csv", {}
    for millions in (5, 50):
        write_long_table(path, millions * 10**6)
        rows[f"{millions} million rows, CSV"] = context.time_command(
            "inspect log.csv --task task.toml"
        )
    return rows


def write_long_table(path: Path, row_count: int) -> None:
    """Write a row for each tag every 10 s: a time, the tag, its value and its quality."""
    rng, time_count = np.random.default_rng(0), row_count // _TAG_COUNT
    loops = np.hstack([_simulate_loop(rng, time_count) for _ in _LOOPS])
    start = np.datetime64(datetime(2025, 1, 1), "ms")
    times = pl.Series(start + 10_000 * np.arange(time_count)).dt.strftime("%F %X")
    with path.open("wb") as file:
        for first in range(0, time_count, _TIMES_PER_CHUNK):
            indices = np.arange(first, min(first + _TIMES_PER_CHUNK, time_count))
            values = rng.normal(50, 5, (len(indices), _TAG_COUNT))
            values[:, : loops.shape[1]] = loops[indices]
            is_bad = rng.random(values.size) < _BAD_FRACTION
            pl.DataFrame(
                {
                    "timestamp": times.gather(indices.repeat(_TAG_COUNT)),
                    "tag": pl.Series(_TAGS).gather(np.tile(np.arange(_TAG_COUNT), len(indices))),
                    "value": values.ravel().round(3),
                    "quality": pl.Series(["Good", "Bad"]).gather(is_bad.astype(int)),
                }
            ).write_csv(file, include_header=not first)


def _simulate_loop(rng: np.random.Generator, time_count: int) -> np.ndarray:
    """Return [time_count, 3] the measurement, setpoint and output of a lag under PI control."""
    setpoints = rng.uniform(-5, 5, time_count // 500 + 1).repeat(500)[:time_count]
    noise = rng.normal(0, 0.1, time_count)
    # The controller's zero cancels the plant's pole at 0.9, so the closed loop's pole is at 0.8.
    measurements = signal.lfilter([0, 0.2], [1, -0.8], setpoints - noise) + noise
    outputs = signal.lfilter([2, -1.8], [1, -1], setpoints - measurements)
    return 50 + np.column_stack([measurements, setpoints, outputs])
