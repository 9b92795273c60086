"""Time and memory of each command and method in a new process, with a cold and a warm cache."""

import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import plant
from benchmarks.context import LEARNED_METHODS, BenchmarkContext, Row, Rows

_CELLS_PER_CHUNK = 5_000_000
_TRAIN = "train log.npz --simulator simulator.py --out run"
_STUDY = """
data.log = {{ plant = "{plant}", file = "log.npz" }}
entries.bc = {{ method = "bc", settings = {{ steps = 1 }} }}
"""


def measure_startup(context: BenchmarkContext) -> Rows:
    return {x: _time_cold_and_warm(context, x, "leeway-demo") for x in ("--help", "demo")}


def measure_commands(width: str, row_count: int, context: BenchmarkContext) -> Rows:
    """Measure every command on a synthetic log.

    Training for one update measures the fixed cost: reading, checking, compiling and exporting.
    """
    name = f"benchmarks.plant:{width}-v0"
    plant.write_policy(context.directory / "policy.npz", plant.WIDTHS[width])
    shutil.copy(plant.__file__, context.directory / "simulator.py")
    (context.directory / "study.toml").write_text(_STUDY.format(plant=name))
    _write_table(context.directory, row_count, plant.WIDTHS[width])
    collect = f"collect {name} --policy policy.npz --rows {row_count} --out log.npz"
    return {
        "collect": _time_cold_and_warm(context, collect, "log.npz"),
        "inspect, CSV": _time_cold_and_warm(context, "inspect log.csv --task task.toml"),
        "inspect, NPZ": _time_cold_and_warm(context, "inspect log.npz --simulator simulator.py"),
        **{
            f"{x}, one update": context.measure_cached(x, _time_one_update, context, x)
            for x in LEARNED_METHODS
        },
        "train, whole": _time_cold_and_warm(context, _TRAIN, "run"),
        "evaluate": _time_cold_and_warm(context, f"evaluate run --plant {name}"),
        "tune --plant": _time_cold_and_warm(
            context, f"tune run --override-verdict --plant {name}", "run/tuning.json"
        ),
        "tune --ask": _time_cold_and_warm(
            context, "tune run --override-verdict --ask", "run/tuning.json"
        ),
        "report": _time_cold_and_warm(context, "report run"),
        "study, one update": _time_cold_and_warm(
            context, "study study.toml", "study.jsonl", "leeway-work"
        ),
    }


def measure_large_table(context: BenchmarkContext) -> Rows:
    """Measure `inspect` on a CSV file of 10,000,000 rows and 20 columns."""
    _write_table(context.directory, 10_000_000, signal_count=16)
    return {"inspect, CSV": context.time_command("inspect log.csv --task task.toml")}


def _time_one_update(context: BenchmarkContext, method: str) -> Row:
    return _time_cold_and_warm(context, f"{_TRAIN} --method {method} --steps 1 --no-report", "run")


def _time_cold_and_warm(context: BenchmarkContext, command_line: str, *outputs: str) -> Row:
    """Run a command with an empty compilation cache and again, deleting `outputs` before each."""
    _remove_outputs(context, outputs)
    context.clear_compilation_cache()
    cold = context.time_command(command_line)
    _remove_outputs(context, outputs)
    warm = context.time_command(
        command_line, "run/checkpoint.safetensors" if command_line.startswith("train") else ""
    )
    return cold | {f"warm {key}": x for key, x in warm.items() if key != "MB"}


def _remove_outputs(context: BenchmarkContext, names: tuple[str, ...]) -> None:
    for path in (context.directory / name for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _write_table(directory: Path, row_count: int, signal_count: int) -> None:
    """Write timestamped Gaussian noise to log.csv, and its task to task.toml."""
    readings, actions = [f"reading_{i}" for i in range(signal_count)], ["valve", "pump", "fan"]
    task = [
        'time = "time"',
        'reward = "-abs(reading_0 - 50) - 0.01 * abs(change(valve))"',
        'failure = "reading_1 > 99"',
        *(f"observations.{name} = {{}}" for name in readings),
        *(f"actions.{name} = {{ min = 0, max = 100 }}" for name in actions),
    ]
    (directory / "task.toml").write_text("\n".join(task))
    rng, second, names = np.random.default_rng(0), timedelta(seconds=1), readings + actions
    chunk_rows = _CELLS_PER_CHUNK // len(names)
    with (directory / "log.csv").open("wb") as file:
        for first_row in range(0, row_count, chunk_rows):
            chunk_length = min(chunk_rows, row_count - first_row)
            start = datetime(2024, 1, 1) + first_row * second
            times = pl.datetime_range(
                start, start + (chunk_length - 1) * second, second, eager=True
            )
            chunk = pl.DataFrame(rng.normal(50, 5, (chunk_length, len(names))), names, orient="row")
            chunk.insert_column(0, times.alias("time")).write_csv(
                file, include_header=not first_row, float_precision=3, datetime_format="%d.%m.%Y %T"
            )
