"""`leeway.study`: runs the jobs that have no stored result, then writes the tables and plots."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from matplotlib import rc_context

from leeway.errors import InputError
from leeway.files import StrPath, open_atomically, write_atomically
from leeway.studies import executors, plots, tables
from leeway.studies.aggregation import StudyResults
from leeway.studies.checks import validate_jobs
from leeway.studies.config import Study
from leeway.studies.jobs import (
    InputFiles,
    PlannedRun,
    compute_digest,
    hash_contents,
    plan_runs,
    resolve_path,
)
from leeway.studies.results import JobResult, append_result, read_results
from leeway.studies.robot_plots import plot_robots


@dataclass(frozen=True)
class StudyOutcome:
    """The result of `study`. The field names are the keys of `leeway study --json`.

    Attributes:
        runs: The number of planned runs.
        finished: The number of runs that have a result.
        failed: The error message of each run that failed, by run name.
        results: The JSON Lines file of results.
        tables: The Markdown file of tables.
        pictures: The PNG files of plots.
    """

    runs: int
    finished: int
    failed: dict[str, str]
    results: Path
    tables: Path
    pictures: list[Path]


def study(
    path: StrPath,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    work: StrPath | None = None,
    train: bool = True,
    on_run: Callable[[str, str | None], None] = lambda name, cause: None,
) -> StudyOutcome:
    """Run or resume a study file's grid, and write its tables and plots.

    Args:
        path: The study's TOML file. Results are stored beside it, with the suffix `.jsonl`.
        scheduler: The address of a Dask scheduler. By default, jobs run in local processes.
        workers: The number of local processes. The default is one per core.
        work: The directory for logs, runs, tables and plots. The default is `leeway-work` beside
            the study file.
        train: If False, run no job and summarize only the stored results.
        on_run: Called after each run with its name and its error message, or None if it succeeded.

    Returns:
        The run counts, the failures and the output paths. A failed run raises no exception.
    """
    if workers is not None and (workers < 1 or scheduler):
        raise InputError(
            f"--workers {workers} sets the number of local processes. Give 1 or more, and no "
            "--scheduler."
        )
    path = Path(path).absolute()
    config, results_path, study_directory = (
        Study.load(path),
        path.with_suffix(".jsonl"),
        path.parent,
    )
    work_directory = Path(work or study_directory / "leeway-work").absolute()
    runs = [*plan_runs(config, study_directory)]
    results, failures = read_results(results_path), {}
    if not train:
        runs = _match_stored_sources(runs, results)
    input_digests = _hash_inputs(runs if train else [], study_directory)
    results = _drop_stale_results(results, runs, input_digests)
    # Ordered by seed, so that an interrupted study has some results for every entry.
    pending = {
        run.job.model_dump_json(): run
        for run in sorted(runs, key=lambda run: run.job.seed)
        if train and run.job.key not in results
    }
    validate_jobs([run.job for run in pending.values()], study_directory)

    work_directory.mkdir(parents=True, exist_ok=True)
    if scheduler and pending:
        outputs = executors.run_on_dask([*pending], study_directory, work_directory, scheduler)
    else:
        worker_count = workers or os.process_cpu_count() or 1
        outputs = executors.run_locally([*pending], study_directory, work_directory, worker_count)
    for job_json, has_succeeded, output in outputs:
        run = pending[job_json]
        if has_succeeded:
            result = results[run.job.key] = JobResult.model_validate_json(output)
            result.name, result.inputs = run.name, input_digests.get(run.job.input_files, "")
            append_result(results_path, result)
        else:
            failures[run.name] = output
        on_run(run.name, failures.get(run.name))

    study_results = StudyResults(config, runs, results)
    tables_path = work_directory / f"{path.stem}.md"
    write_atomically(tables_path, tables.render_tables(study_results).encode())
    plot_paths = [*_write_plots(study_results, work_directory / path.stem)]
    return StudyOutcome(
        len(runs), len(study_results.finished), failures, results_path, tables_path, plot_paths
    )


def _match_stored_sources(
    runs: list[PlannedRun], results: dict[str, JobResult]
) -> list[PlannedRun]:
    """Invert `Job.real` for each data set that has stored results only under the other value."""
    matched_datasets, inverted_runs = {run.data for run in runs if run.job.key in results}, []
    for run in runs:
        inverted_job = run.job.model_copy(update={"real": not run.job.real})
        inverted_runs.append(run.model_copy(update={"job": inverted_job}))
    inverted_datasets = {x.data for x in inverted_runs if x.job.key in results} - matched_datasets
    return [
        inverted if run.data in inverted_datasets else run
        for run, inverted in zip(runs, inverted_runs, strict=True)
    ]


def _hash_inputs(runs: list[PlannedRun], study_directory: Path) -> dict[InputFiles, str]:
    """Return a digest of each job's input files, if all of them exist."""
    hash_file = cache(lambda name: hash_contents(resolve_path(name, study_directory)))
    file_digests = {run.job.input_files: [*map(hash_file, run.job.input_files)] for run in runs}
    return {
        files: compute_digest(*digests)
        for files, digests in file_digests.items()
        if digests and all(digests)
    }


def _drop_stale_results(
    results: dict[str, JobResult], runs: list[PlannedRun], input_digests: dict[InputFiles, str]
) -> dict[str, JobResult]:
    """Keep the results of `runs` that were computed from the current input files.

    If `input_digests` lacks a job's files, their most recently stored digest counts as current.
    """
    files = {run.job.key: run.job.input_files for run in runs}
    results = {key: result for key, result in results.items() if key in files}
    current = {files[key]: result.inputs for key, result in results.items()} | input_digests
    return {key: result for key, result in results.items() if result.inputs == current[files[key]]}


def _write_plots(study_results: StudyResults, prefix: Path) -> Iterator[Path]:
    """Write each plot that has data to `<prefix>-<suffix>.png`, and yield its path."""
    plotters = {
        "returns": partial(plots.plot_returns, study_results),
        "dials": partial(plots.plot_dial_curves, study_results),
        "learning": partial(plots.plot_learning_curves, study_results),
        "training": partial(plots.plot_training_metrics, study_results),
        "searches": partial(plots.plot_search_metrics, study_results),
        "robots": partial(plot_robots, study_results.config.portraits),
    }
    with rc_context(plots.STYLE):
        for suffix, draw_figure in plotters.items():
            if figure := draw_figure():
                path = prefix.with_name(f"{prefix.name}-{suffix}.png")
                with open_atomically(path) as file:
                    figure.savefig(file, format="png", dpi=90)
                yield path
