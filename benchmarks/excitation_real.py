"""What `leeway excite` answers on real loops, and how long it takes.

python -m benchmarks.excitation_real $LEEWAY_DATA/logs RESULTS.jsonl
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import scipy.io
import typer

import leeway
from benchmarks.identification import CHEMICAL_PLANT_LOOPS, build_loop_task
from leeway.studies.markdown import format_table

_EXAMPLES = Path(__file__).parents[1] / "examples"
_EXAMPLE_FILES = (
    ("air_terminal/*", "air_terminal"),
    ("evaporator/*", "evaporator"),
    ("furuta/*", "furuta"),
    ("tclab/*1s.txt", "tclab"),
    ("tclab/*3s.txt", "tclab"),
    ("tclab/*.xlsx", "tclab_workbook"),
)

app = typer.Typer(description=__doc__, add_completion=False, pretty_exceptions_enable=False)


def build_task(
    period: float, low: float = 0, high: float = 100, setpoint: float | None = None
) -> leeway.Task:
    """Return the task of one loop whose columns are named after its signals."""
    return leeway.Task(
        period=period,
        reward="-abs(measurement - setpoint)",
        observations={"measurement": {}},
        setpoints={"setpoint": {"value": setpoint}},
        actions={"output": {"min": low, "max": high}},
    )


def list_loops(directory: Path) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the source and the task of each real log."""
    for tag in CHEMICAL_PLANT_LOOPS:
        yield (
            f"chemical plant {tag}",
            directory / "chemical_plant/loops.parquet",
            build_loop_task(tag),
        )
    for path in sorted(directory.glob("refinery/*")):
        rows = [line.split("\t")[1:4] for line in path.read_text("utf-8").splitlines()[5:]]
        table = pl.DataFrame(rows, ["output", "measurement", "setpoint"], orient="row")
        yield f"refinery {path.stem}", table.cast(pl.Float64), build_task(10)
    for pattern, task in _EXAMPLE_FILES:
        yield pattern, sorted(directory.glob(pattern)), _EXAMPLES / f"{task}.toml"
    data = scipy.io.loadmat(directory / "emps/DATA_EMPS.mat")
    columns = {"measurement": "qm", "setpoint": "qg", "output": "vir"}
    table = pl.DataFrame({name: data[key].ravel() for name, key in columns.items()})
    yield "emps", table, build_task(0.001, -10, 10)
    table = pl.read_csv(directory / "cascaded_tanks/dataBenchmark.csv")
    table = table.select(measurement="yEst", output="uEst")
    yield "cascaded tanks", table, build_task(4, 0, 10, setpoint=5)
    table = pl.read_csv(directory / "air_handler/AHU7.csv", infer_schema_length=None)
    table = table.select(
        measurement="SAT (°F)", setpoint="Eff SAT Sp (°F)", output="Clg Vlv Cmd (%)"
    )
    yield "air handler AHU7", table.drop_nulls(), build_task(900)


@app.command()
def report_loops(directory: Path, results_path: Path) -> None:
    """Print a row for each real log under DIRECTORY, and write the rows as JSON lines."""
    headings, rows = ["Log", "Answer", "Rows", "Error increase", "Seconds"], []
    for name, source, task in list_loops(directory):
        start = time.process_time()
        result = leeway.excite(source, task=task)
        seconds, increase = time.process_time() - start, result.expected_error_increase
        answer = ", ".join(
            f"{x.name} {x.low:+g} to {x.high:+g}" + (f" ({x.limited_by})" if x.limited_by else "")
            for x in result.signals
        )
        cost = "unknown" if increase is None else f"{increase:.0%}"
        rows.append([name, answer or result.reason, str(result.rows), cost, f"{seconds:.1f}"])
    lines = [json.dumps(dict(zip(headings, row, strict=True))) + "\n" for row in rows]
    results_path.write_text("".join(lines))
    print(format_table(headings, rows))


if __name__ == "__main__":
    app()
