"""Measures the C export of every method against ONNX Runtime, on the runs in tests/stored.

    python -m benchmarks.c_parity WORK_DIRECTORY [RUN]...

It finishes a copy of each interrupted run in WORK_DIRECTORY, once, and trains short runs on tasks
with constraints, previews and discrete actions. Each RUN is measured as well.
"""

import json
import shutil
import sys
from pathlib import Path

import leeway
from leeway.plants.field import generate_case
from leeway.runtime.controller import FORMAT_VERSION
from leeway.studies.markdown import format_table

STORED = Path(__file__).parents[1] / "tests/stored"
# The family and the seed of a field plant, the method, and the log's row count.
_PLANNING_RUNS = (
    ("building", 0, "leeway", 1300),
    ("building", 0, "mpc", 1300),
    ("economic", 1, "mpc", 4000),
    ("preview", 0, "mpc", 4000),
    ("purity", 0, "mpc", 4000),
)


def finish_stored_runs(work_directory: Path) -> dict[str, Path]:
    """Return each finished run's directory by a label."""
    runs = {"leeway, version 1": STORED / "v1/run"}
    for group in ("interrupted", "identified"):
        if not (directory := work_directory / group).exists():
            shutil.copytree(STORED / f"v{FORMAT_VERSION}" / group, directory)
        commands = json.loads((directory / "commands.json").read_text())
        for method, arguments in commands.items():
            paths = {
                x: directory / arguments[x]
                for x in arguments.keys() & {"log", "task", "simulator", "out"}
            }
            if not (paths["out"] / "controller.onnx").exists():
                leeway.train(**arguments | paths)
            runs[method if group == "interrupted" else f"{method}, identified"] = paths["out"]
    return runs


def train_planning_runs(work_directory: Path) -> dict[str, Path]:
    """Return the directory of each of `_PLANNING_RUNS` by a label."""
    runs = {}
    for family, seed, method, row_count in _PLANNING_RUNS:
        runs[f"{method}, {family}"] = run = work_directory / f"{family}-{method}"
        if not (run / "controller.onnx").exists():
            log = generate_case(family, seed).record_log(row_count)
            steps = 2 if method == "leeway" else None
            leeway.train(log, out=run, method=method, steps=steps, report=False)
    return runs


def main(work_directory: Path, *other_runs: Path) -> None:
    rows = []
    runs = finish_stored_runs(work_directory) | train_planning_runs(work_directory)
    runs |= {str(run): run for run in other_runs}
    for label, run in runs.items():
        result = leeway.export(run, out=work_directory / "c")
        if result.parity is None:
            sys.exit("This needs a C compiler.")
        counts = result.vector_counts
        vector_count, error = sum(counts.values()), f"{result.parity.max_action_error:.0e}"
        figures = vector_count, vector_count - counts["ok"], error, result.stack_bytes
        rows.append([label, *map(str, figures)])
    print(format_table(["Run", "Vectors", "Not ok", "Largest error", "Stack, bytes"], rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
