"""`leeway.tune`: validates a request, and dispatches it to a plant or an operator search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from leeway.api.plant_search import run_plant_search
from leeway.data.task import Task
from leeway.diagnostics import Finding
from leeway.errors import InputError, require_fraction
from leeway.files import StrPath
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import Controller
from leeway.tuning import ask_tell
from leeway.tuning.planning import SearchOptions, select_operator_search, select_plant_search
from leeway.tuning.saving import Saving, measure_saving
from leeway.tuning.schedule import BlockTiming, Schedule, build_schedule
from leeway.tuning.store import (
    Search,
    TuningRecord,
    read_assessment,
    read_record,
    update_record,
)
from leeway.tuning.strategy import EndCode, Suggestion, Trial
from leeway.tuning.trial_scoring import read_trial_result
from leeway.tuning.verdict_limits import VerdictLimits, derive_limits

if TYPE_CHECKING:
    from leeway.readers.reading import Sources


@dataclass(frozen=True)
class Tuning:
    dial: float  # After `ask`, the one to try. Otherwise the best so far.
    reason: str
    done: bool
    unsafe: bool  # The plant fails even at dial 0, so no dial is to be run.
    advised_against: bool  # The verdict is `worse` or not to deploy, and is not overridden.
    strategy: str
    budget: int
    max_dial: float
    trials: int
    history: list[Trial]
    override_verdict: bool
    verdict_max_dial: float  # The highest dial that the verdict allows. 1 if it is overridden.
    findings: list[Finding]  # Of the log given to `tell`.
    schedule: Schedule | None  # After `ask`, how to run the trial. None once the search is over.
    saving: Saving | None  # Of `dial`, if its trials have standard errors. None beside `schedule`.


def tune(
    run: StrPath,
    *,
    strategy: str | None = None,
    budget: int | None = None,
    max_dial: float | None = None,
    seed: int | None = None,
    override_verdict: bool | None = None,
    plant: str | None = None,
    episodes: int = 10,
    ask: bool = False,
    tell: "float | Sources | None" = None,  # noqa: UP037 (inspect.signature would evaluate it)
    task: Task | StrPath | None = None,
    dial: float | None = None,
    failed: bool = False,
    undo: bool = False,
    stop: bool = False,
    resume: bool = False,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> Tuning:
    """Search for the best dial: wholly on a simulated `plant`, or one `ask` and `tell` at a time.

    Give at most one of `plant`, `ask`, `tell`, `undo`, `stop` and `resume`. With only `run`, it
    reports the state of the search and writes nothing. A setting that is None keeps its value.

    Args:
        run: The run directory.
        strategy: The search strategy. The default is `autopilot`.
        budget: The maximum number of trials.
        max_dial: The highest dial to propose or choose.
        seed: The seed of the strategy, and of the episodes on `plant`.
        override_verdict: Also propose and choose dials that the verdict excludes.
        plant: A simulated plant on which to run every trial.
        episodes: The number of episodes in each trial on `plant`.
        ask: Return the dial to try next, and its schedule.
        tell: A trial's score, in which higher is better, or its log. A table with a `dial`
            column that alternates between 0 and the candidate gives a standard error.
        task: The task with which to read the log in `tell`. The default is the trained task.
        dial: With `tell`, the dial that was run. With `stop`, the dial to hold.
        failed: The plant failed in the trial in `tell`.
        undo: Remove the last result.
        stop: End the search.
        resume: Reopen a search that was stopped.
        on_trial: Called after each trial on `plant`.
    """
    mode_count = sum(map(bool, [plant is not None, ask, tell is not None, undo, stop, resume]))
    if mode_count > 1:
        raise InputError(
            "Give one of --plant, --ask, --tell, --undo, --stop and --resume, not several."
        )
    if tell is None and (failed or task or (dial is not None and not stop)):
        raise InputError(
            "--dial, --task and --failed describe a trial. Give its result with --tell."
        )
    if dial is not None:
        require_fraction("The dial", dial)
        dial = float(dial)
    directory, controller = RunDirectory(Path(run)), _load_controller(Path(run))
    assessment = read_assessment(directory.assessment, controller.sha256)
    verdict = assessment.verdict if assessment else None
    record = read_record(directory.tuning, controller.sha256)
    options = SearchOptions(strategy, budget, max_dial, seed, override_verdict)
    if plant is None:
        search = select_operator_search(record, options)
    else:
        search = select_plant_search(record, options, plant, episodes)
    limits = derive_limits(verdict, search.override_verdict)

    if limits.advised_against and (ask or plant is not None):
        code = ask_tell.choose_dial(search, limits).code
        return _summarize_search(
            search, limits, Suggestion(0.0, "No trial is proposed.", True, code)
        )
    if plant is not None:
        run_plant_search(search, limits, controller, directory.tuning, on_trial)
    if plant is not None or (mode_count == 0 and options == SearchOptions()):
        return _summarize_search(search, limits, ask_tell.choose_dial(search, limits))
    trained_task = Task(**controller.metadata["task"])
    timing = BlockTiming.from_task(
        trained_task, assessment.settling_periods if assessment else None
    )
    told = None if tell is None else read_trial_result(tell, task, trained_task, dial, bool(failed))

    def apply_command(record: TuningRecord) -> Tuning:
        search, findings = select_operator_search(record, options), []
        limits = derive_limits(verdict, search.override_verdict)
        if told is not None:
            result, findings = told.score_trial(search, timing)
            ask_tell.tell(search, result)
        elif undo:
            ask_tell.undo_trial(search)
        elif stop:
            ask_tell.stop_search(search, dial)
        elif resume:
            ask_tell.resume_search(search, limits)
        suggestion = ask_tell.ask(search, limits) if ask else ask_tell.choose_dial(search, limits)
        schedule = None
        if ask and not suggestion.final:
            schedule = build_schedule(suggestion.dial, search.trials, timing, search.seed)
        return _summarize_search(search, limits, suggestion, findings, schedule)

    return update_record(directory.tuning, controller.sha256, apply_command)


def _load_controller(run: Path) -> Controller:
    if run.is_file():
        raise InputError(f"{run} is a file. Give the run directory, which stores the trials.")
    controller = Controller(run)
    if not controller.metadata["has_dial"]:
        method = controller.metadata["method"]
        raise InputError(f"A {method} controller has no dial to tune. Train with leeway or lion.")
    return controller


def _summarize_search(
    search: Search,
    limits: VerdictLimits,
    suggestion: Suggestion,
    findings: Sequence[Finding] = (),
    schedule: Schedule | None = None,
) -> Tuning:
    saving = None if schedule else measure_saving(search.trials, suggestion.dial, search.episodes)
    return Tuning(
        dial=suggestion.dial,
        reason=f"{suggestion.reason} {limits.explanation}".strip(),
        done=suggestion.final,
        unsafe=suggestion.code == EndCode.UNSAFE,
        advised_against=limits.advised_against,
        strategy=search.strategy,
        budget=search.budget,
        max_dial=search.max_dial,
        trials=len(search.trials),
        history=search.trials,
        override_verdict=search.override_verdict,
        verdict_max_dial=limits.max_dial,
        findings=[*findings],
        schedule=schedule,
        saving=saving,
    )
