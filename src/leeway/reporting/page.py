"""Writes `report.html`, a self-contained page with no scripts and no external resources."""

from collections import defaultdict

from leeway.data.task import Task
from leeway.evaluation.store import Evaluations
from leeway.files import write_atomically
from leeway.reporting import charts, guards
from leeway.reporting.comparison import ComparisonView
from leeway.reporting.decision import choose_decision, describe_trial_length, find_dial_index
from leeway.reporting.formatting import format_number, format_percent, format_saving
from leeway.reporting.templates import render_page
from leeway.runs.assessment import FALLBACK_ADVICE, Assessment
from leeway.runs.directory import RunDirectory, RunRecord
from leeway.tuning import ask_tell
from leeway.tuning.store import TuningRecord
from leeway.tuning.verdict_limits import derive_limits


def write_report(directory: RunDirectory) -> Assessment:
    """Render the report from the current files in `directory`, and return its assessment."""
    record, assessment = RunRecord.read(directory.record), Assessment.read(directory.assessment)
    evaluations, sweeps = Evaluations.read_or_default(directory.evaluations), defaultdict(list)
    for entry in sorted(evaluations.entries, key=lambda entry: entry.label):
        sweeps[entry.evaluation.plant, entry.evaluation.sweep].append(entry)
    tuning_record = TuningRecord.read_or_default(directory.tuning)
    task, verdict = Task(**record.task), assessment.verdict
    searches = [
        (search, ask_tell.choose_dial(search, derive_limits(verdict, search.override_verdict)))
        for search in tuning_record.searches
        if search.trials or search.held_dial is not None
    ]
    decision = choose_decision(assessment, searches)
    plant_trials = [trial for search, _ in searches if not search.plant for trial in search.trials]
    view = improvement = None
    if verdict and assessment.comparison:
        view = ComparisonView(assessment.comparison, task, record.method, verdict, decision.dial)
    if verdict and verdict.gains:
        improvement = verdict.gains[find_dial_index(verdict, view.dial if view else decision.dial)]
    page = render_page(
        "page.html",
        name=directory.path.resolve().name,
        run=record,
        task=task,
        assessment=assessment,
        verdict=verdict,
        decision=decision,
        trial_length=describe_trial_length(decision, assessment, task),
        view=view,
        improvement=improvement,
        has_plant_trials=any(trial.dial for trial in plant_trials),
        failed_dials=[trial.dial for trial in plant_trials if trial.failed],
        fallback_advice=FALLBACK_ADVICE,
        sweeps=sweeps,
        searches=[pair for pair in searches if pair[0].trials],
        charts=charts,
        guards=guards,
        format_number=format_number,
        format_percent=format_percent,
        format_saving=format_saving,
    )
    write_atomically(directory.report, page)
    return assessment
