"""`leeway.train`: training, ONNX export and off-policy evaluation in one run directory."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from leeway.api.train_request import TrainingRequest, build_request
from leeway.api.train_resume import LockedRun, lock_run
from leeway.data.task import Task
from leeway.diagnostics import Finding, diagnose_log, require_no_refusal
from leeway.errors import InputError, require_seed
from leeway.exporting.onnx_export import export_controller
from leeway.exporting.sensor_limits import list_sensor_limits
from leeway.files import StrPath, write_atomically
from leeway.methods import find_method
from leeway.methods.base import Method
from leeway.methods.common.identified import IdentifiedProblem
from leeway.methods.leeway.planning import RefinedProblem
from leeway.ope.assessment import Evaluator, assess_controller
from leeway.ope.comparison import ComparingEvaluator
from leeway.ope.model_based import EvaluatorConfig, ModelBasedEvaluator
from leeway.readers.reading import Sources, read_log
from leeway.runs.assessment import Verdict, VerdictLabel
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import Controller
from leeway.simulators.base import StepFunction
from leeway.sysid.analysis import LogAnalysis
from leeway.training import jax_config
from leeway.training.background import BackgroundTask
from leeway.training.loop import (
    ChunkCallback,
    MetricsCallback,
    ProgressCallback,
    TrainingResult,
    run_stages,
)
from leeway.training.snapshots import build_snapshot_callback
from leeway.training.stage import State
from leeway.training.stage_cache import run_cached_stage

type _EvaluatorTask = BackgroundTask[Evaluator]


@dataclass(frozen=True)
class Run:
    """A finished training run. As an `os.PathLike`, it is the path of its run directory."""

    path: Path
    controller: Path
    method: str
    preset: str
    used_simulator: bool
    updates: int
    resumed_from: int
    seconds: float
    findings: list[Finding]
    report: Path | None
    # These three are for a method with a dial. No recommended dial means: do not deploy.
    verdict: VerdictLabel | None
    recommended_dial: float | None
    reasons: list[str]
    in_service: dict[str, Any] | None  # The comparison with a later controller in the log.
    notes: list[str]  # What a stored run kept that a new run would not have.
    description: list[str]  # The existing controller's settings and, for `pid`, the new ones.

    def __fspath__(self) -> str:
        return str(self.path)


@jax_config.use_default_numerics()
def train(
    log: Sources,
    *,
    out: StrPath,
    task: Task | StrPath | None = None,
    simulator: StrPath | StepFunction | None = None,
    method: StrPath | Method = "leeway",
    preset: str = "fast",
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    report: bool = True,
    shared: StrPath | None = None,
    snapshots: int = 1,
    on_progress: ProgressCallback = lambda stage, done, planned: None,
    on_metrics: MetricsCallback = lambda stage, done, metrics: None,
) -> Run:
    """Train a controller into the directory `out`, or resume the same training there.

    Args:
        log: The sources of the training log.
        out: The run directory.
        task: The task with which to read the log.
        simulator: An approximate model of the plant, by name or path, or as a step function.
        method: The training algorithm: its name, a Python file that defines `METHOD`, or a
            `Method`.
        preset: `fast` or `paper`.
        steps: The number of updates in the last stage. It overrides `settings["steps"]`.
        seed: The training seed.
        settings: Overrides of individual values of the preset.
        report: Whether to compute the verdict and write `report.html`.
        shared: A cache directory. Runs that use the same one fit a common ensemble only once.
        snapshots: The number of evenly spaced controllers to keep from the last stage, including
            the final one. The earlier ones are `snapshots/UPDATE.onnx` in `out`.
        on_progress: Called with the stage name and its completed and planned update counts.
        on_metrics: Called with the stage name, its completed updates and a dict of mean metrics,
            for each new row of `metrics.csv`.
    """
    start_time = time.perf_counter()
    directory = RunDirectory(Path(out).absolute())  # A simulator may change the working directory.
    require_seed(seed)
    if not (isinstance(snapshots, int) and snapshots >= 1):
        raise InputError(f"snapshots must be a whole number of at least 1, not {snapshots!r}.")
    algorithm = find_method(method)
    if algorithm.needs_simulator and simulator is None:
        raise InputError(f"{algorithm.name} needs a simulator. Give --simulator, or use leeway.")
    log = read_log(log, task)
    algorithm.require_supported_keys(log.task)
    analysis = LogAnalysis(log)
    findings = require_no_refusal(diagnose_log(analysis))
    overrides = {**(settings or {}), **({} if steps is None else {"steps": steps})}
    request = build_request(directory, algorithm, preset, seed, overrides, analysis, simulator)

    jax_config.enable_compilation_cache()
    with lock_run(directory, request) as run:
        notes, progress = request.notes + run.notes, run.checkpoint.progress
        if snapshots > 1 and run.resumed_from and not directory.list_snapshots():
            notes.append(
                f"The run has no snapshots of its first {run.resumed_from} updates. Use a new "
                "--out to keep them."
            )
        evaluator_task = None
        if report and algorithm.has_dial:
            evaluator_task = _create_evaluator_task(run, request, analysis, on_progress)
        if run.needs_stages:
            on_chunk = [
                build_snapshot_callback(
                    request.stages[-1],
                    snapshots,
                    run.resumed_from,
                    partial(_save_snapshot, directory, request),
                ),
                lambda stage, state, done, metrics: on_metrics(stage, done, dict(metrics)),
            ]
            states, progress = _train_stages(
                run, request, shared, evaluator_task, on_progress, on_chunk
            )
            _export_policy(run, request, states, on_progress)
        if progress.metrics:
            directory.write_metrics(progress.metrics)
        verdict = (
            _assess_and_report(run, request, analysis, findings, evaluator_task) if report else None
        )
        if not report and run.outputs.has_stale_assessment:
            notes.append(
                "The stored verdict predates this controller or task. Repeat the command without "
                "--no-report to update it."
            )
    return Run(
        path=directory.path,
        controller=directory.controller,
        method=algorithm.name,
        preset=preset,
        used_simulator=any(row.get("pass_share") for row in progress.metrics),
        updates=request.settings.steps,
        resumed_from=run.resumed_from,
        seconds=time.perf_counter() - start_time,
        findings=findings,
        report=directory.report if report else None,
        verdict=verdict.word if verdict else None,
        recommended_dial=verdict.recommended_dial if verdict else None,
        reasons=verdict.reasons if verdict else [],
        in_service=dict(verdict.in_service) if verdict and verdict.in_service else None,
        notes=notes,
        description=request.problem.describe_controller(),
    )


def _create_evaluator_task(
    run: LockedRun, request: TrainingRequest, analysis: LogAnalysis, on_progress: ProgressCallback
) -> _EvaluatorTask:
    """Return the task, not yet started, that fits the validation models on the log as read."""
    if isinstance(request.problem, IdentifiedProblem):
        problem = request.problem
        planning = problem if isinstance(problem, RefinedProblem) else None
        return BackgroundTask(
            lambda _: ComparingEvaluator(analysis, problem.tuner, planning), on_progress
        )
    record, history = run.record, request.problem.log.task.window_rows
    settings = request.settings
    config = EvaluatorConfig(
        record.seed,
        record.precision,
        settings.pretrain_fraction,
        getattr(settings, "select_observations", False),
        getattr(settings, "use_recovered_pid", False),
    )
    if not analysis.is_original.all():  # The models compare dial 0 with the logged actions.
        analysis = LogAnalysis(analysis.original_log)
    return BackgroundTask(partial(ModelBasedEvaluator, analysis, history, config), on_progress)


def _train_stages(
    run: LockedRun,
    request: TrainingRequest,
    cache_directory: StrPath | None,
    evaluator_task: _EvaluatorTask | None,
    on_progress: ProgressCallback,
    on_chunk: Sequence[ChunkCallback],
) -> TrainingResult:
    """Run or restore the stages. `evaluator_task` runs concurrently with the last one."""
    stages, log, record = request.stages, request.problem.log, run.record
    dataset, checkpoint = request.problem.build_dataset(), run.checkpoint
    if cache_directory and stages[0].cache_key and not checkpoint.progress.steps:
        checkpoint = run_cached_stage(
            Path(cache_directory), stages[0], dataset, log, record.seed, on_progress
        )

    def report_progress(stage: str, done: int, planned: int) -> None:
        on_progress(stage, done, planned)
        # The earlier stages use both cores.
        if evaluator_task and stage == stages[-1].name and done < planned:
            evaluator_task.start_and_poll()

    with evaluator_task or nullcontext():
        result = run_stages(
            stages,
            dataset,
            record.seed,
            record.precision,
            report_progress,
            run.directory,
            checkpoint,
            on_chunk,
        )
        if evaluator_task:
            evaluator_task.wait()
    return result


def _save_snapshot(
    directory: RunDirectory, request: TrainingRequest, state: State, update: int
) -> None:
    directory.snapshots.mkdir(exist_ok=True)
    content = export_controller(request.method, state, request.problem)
    write_atomically(directory.get_snapshot_path(update), content)


def _export_policy(
    run: LockedRun,
    request: TrainingRequest,
    states: dict[str, State],
    on_progress: ProgressCallback,
) -> None:
    on_progress("export", 0, 1)
    content = export_controller(request.method, states[request.stages[-1].name], request.problem)
    run.outputs.store_controller(content, request.problem.log)
    on_progress("export", 1, 1)


def _assess_and_report(
    run: LockedRun,
    request: TrainingRequest,
    analysis: LogAnalysis,
    findings: list[Finding],
    evaluator_task: _EvaluatorTask | None,
) -> Verdict | None:
    """Update the assessment if it is missing or stale, and write the report."""
    from leeway.reporting.page import write_report  # Jinja would delay the first update.

    if run.outputs.needs_assessment:
        evaluator = evaluator_task.result() if evaluator_task else None
        controller = Controller(run.directory.path)
        description = request.problem.describe_controller()
        assessment = assess_controller(
            analysis,
            findings,
            controller,
            evaluator,
            description,
            request.problem.has_tuned_settings,
        )
        assessment.sensor_limits = tuple(list_sensor_limits(request.problem.log))
        run.outputs.store_assessment(assessment)
    return write_report(run.directory).verdict
