"""`leeway.inspect`: summary statistics and diagnostics of a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from leeway.data.task import Task, check_encoding
from leeway.diagnostics import Finding, diagnose_log
from leeway.diagnostics.simulator import compute_simulator_errors
from leeway.errors import InputError
from leeway.files import StrPath, write_atomically
from leeway.plants.registry import load_simulator
from leeway.readers.reading import Sources, get_table, list_sources, prefix_errors, read_log
from leeway.simulators.base import StepFunction
from leeway.sysid.analysis import LogAnalysis

if TYPE_CHECKING:
    from leeway.task_template.performance import LoopPerformance


@dataclass(frozen=True)
class Column:
    name: str
    mean: float
    std: float
    min: float
    max: float
    # Root mean squares over one period, in plant units, for observations under a simulator.
    change: float | None = None
    simulator_error: float | None = None
    corrected_error: float | None = None


@dataclass(frozen=True)
class TaskTemplate:
    starting_task: str  # As TOML.
    loops: list[LoopPerformance]  # Oscillating loops first, then by falling relative error.
    period: float | None  # Seconds. If it is None, the loops' figures are in rows.
    path: Path | None  # Of the file that was written.


@dataclass(frozen=True)
class Inspection:
    task: str | None
    period: float | None
    transitions: int
    episodes: int
    failures: int
    cut_offs: int
    left_out: int
    mean_return: float
    mean_reward: float
    signals: list[Column]
    actions: list[Column]
    findings: list[Finding]


def inspect(
    log: Sources,
    *,
    task: Task | StrPath | None = None,
    simulator: StrPath | StepFunction | None = None,
    encoding: str | None = None,
    loops: Sequence[str] = (),
    out: StrPath | None = None,
) -> Inspection | TaskTemplate:
    """Summarize and check a log and, given a simulator, measure its error on the logged rows.

    Args:
        log: The sources of the log.
        task: The task with which to read the log.
        simulator: A simulator whose one-step prediction error is measured.
        encoding: The text encoding of a table with no task. It is written into the template.
        loops: The loops to keep in the template, each named by a column or a tag. Empty: all.
        out: A new file to which the template is written.

    Returns:
        The summary or, for a table with no task, a task template inferred from its columns.
    """
    first_source = list_sources(log)[0]
    if task is None and get_table(first_source) is not None:
        from leeway.task_template.template import build_task_template  # Polars is slow to import.

        selection = [loops] if isinstance(loops, str) else loops
        tables = [x for x in map(get_table, list_sources(log)) if x is not None]
        with prefix_errors(first_source):
            template = build_task_template(tables, check_encoding(encoding), selection)
        path = None if out is None else _write_new_file(Path(out), template.text.encode())
        return TaskTemplate(template.text, template.loops, template.period, path)
    if out is not None or loops:
        option = "--loop" if out is None else "--out"
        raise InputError(f"{option} is for a table with no task. Remove it, or remove --task.")
    if encoding is not None:
        raise InputError(
            f'--encoding is for a table with no task. Put encoding = "{encoding}" in the task.'
        )
    log = read_log(log, task)
    errors = compute_simulator_errors(log, load_simulator(simulator, log.task)) if simulator else {}

    def summarize_column(name: str, values: np.ndarray) -> Column:
        values = np.ascontiguousarray(values)  # Four passes over a long log's column.
        summary = values.mean(dtype=float), values.std(dtype=float), values.min(), values.max()
        mean, std, minimum, maximum = map(float, summary)
        return Column(name, mean, std, minimum, maximum, *errors.get(name, ()))

    failure_count = int(log.failures.sum())
    return Inspection(
        task=log.task.name,
        period=log.task.period,
        transitions=len(log),
        episodes=log.episode_count,
        failures=failure_count,
        cut_offs=log.episode_count - failure_count,
        left_out=log.left_out,
        mean_return=float(log.returns.mean()),
        mean_reward=log.mean_reward,
        signals=list(map(summarize_column, log.task.signals, log.readings.T, strict=True)),
        actions=list(map(summarize_column, log.task.actions, log.actions.T, strict=True)),
        findings=diagnose_log(LogAnalysis(log)),
    )


def _write_new_file(path: Path, content: bytes) -> Path:
    """Write `content` to `path`. An existing file with other content is never replaced."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    elif not path.is_file() or path.stat().st_size != len(content) or path.read_bytes() != content:
        raise InputError(f"--out {path} already exists. Give another path, or delete it first.")
    return path
