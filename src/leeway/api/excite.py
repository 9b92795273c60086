"""`leeway.excite`: the plant test that a log still needs, as a plan file."""

from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from leeway.data.plan import ExcitationPlan
from leeway.data.task import Task
from leeway.diagnostics import Finding, FindingKind, diagnose_log, require_no_refusal
from leeway.diagnostics.identifiability import require_identifiable_size
from leeway.errors import InputError
from leeway.experiment.channels import find_channels
from leeway.experiment.closed_loop import ClosedLoopEnsemble
from leeway.experiment.design import Design, Designer, InfeasibleTestError, Signal
from leeway.experiment.manual_test import describe_manual_test, format_duration
from leeway.experiment.need import MAX_UNCERTAINTY, estimate_uncertainty, find_exemption
from leeway.experiment.potential import estimate_cost_reduction
from leeway.files import StrPath, write_atomically
from leeway.readers.reading import Sources, read_log
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.segments import MIN_SEGMENT_LENGTH, Segments

DEFAULT_MAX_ERROR_INCREASE = 0.15
_ERROR_INCREASE_RANGE = 0.001, 10
_MIN_ROW_COUNT = 100  # Fewer rows do not show a loop's usual error.


@dataclass(frozen=True)
class PlannedSignal:
    """One column of a plan. `docs/reference/excite.md` defines the fields."""

    name: str
    action: str
    unit: str | None
    low: float
    high: float
    mean_hold: float
    limited_by: str | None
    measurement: str | None
    abort_error: float | None


@dataclass(frozen=True)
class Excitation:
    """The result of `excite`. `docs/reference/excite.md` defines the fields."""

    needed: bool
    reason: str
    next_step: str
    uncertainties: dict[str, float | None]
    potential_cost_reduction: float | None
    period: float | None
    findings: list[Finding]
    rows: int = 0
    duration: float = 0
    expected_error_increase: float | None = 0
    signals: list[PlannedSignal] = field(default_factory=list)
    manual_steps: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    path: Path | None = None
    plan: ExcitationPlan | None = field(default=None, repr=False)


def excite(
    log: Sources,
    *,
    task: Task | StrPath | None = None,
    max_error_increase: float = DEFAULT_MAX_ERROR_INCREASE,
    out: StrPath | None = None,
) -> Excitation:
    """Plan the smallest closed-loop test after which the log shows each action's effect.

    Args:
        log: The sources of the log. With the log of a test so far, `needed` says whether to go on.
        task: The task with which to read the log.
        max_error_increase: The fraction by which the test may raise each loop's mean absolute error
            from its original setpoint.
        out: The plan's CSV file. It is written only if there is a plan, and never replaces a file
            with other content.
    """
    _require_error_increase(max_error_increase)
    path = None if out is None else _resolve_path(out)
    analysis = LogAnalysis(read_log(log, task))
    _require_plannable(analysis)
    with threadpool_limits(1):
        result = _plan_test(analysis, float(max_error_increase))
    if path is None:
        return result
    if result.plan is None:
        warnings = [f"{path} is not from this command, and was left unchanged."] * path.exists()
        return replace(result, warnings=result.warnings + warnings)
    content = result.plan.format_csv()
    if path.exists() and path.read_bytes() not in (content, b""):
        raise InputError(f"--out {out} exists and is not this plan. Give a new name, or delete it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return replace(result, path=path)


def _require_error_increase(value: float) -> None:
    low, high = _ERROR_INCREASE_RANGE
    if isinstance(value, bool) or not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(
            f"--max-error-increase must be a fraction from {low} to {high}, not {value!r}. Give "
            "0.15 for 15%."
        )


def _resolve_path(out: StrPath) -> Path:
    path = Path(out).absolute()
    if path.is_dir() or path.suffix.lower() != ".csv":
        raise InputError(f"--out {out} is not a CSV file. Give a name such as plan.csv.")
    return path


def _require_plannable(analysis: LogAnalysis) -> None:
    log = analysis.log
    require_identifiable_size(log.task, len(analysis.controlled_outputs), "excite")
    if len(log) < _MIN_ROW_COUNT or Segments.from_log(log) is None:
        raise InputError(
            f"The log has {len(log)} rows in {log.episode_count} episodes, too few to size a test. "
            f"Give at least {_MIN_ROW_COUNT} rows, with {MIN_SEGMENT_LENGTH} in one episode."
        )


def _plan_test(analysis: LogAnalysis, max_error_increase: float) -> Excitation:
    findings = require_no_refusal(diagnose_log(analysis))
    open_loop = {x.signal for x in findings if x.signal and x.kind == FindingKind.NO_FEEDBACK}
    channels = find_channels(analysis, open_loop)
    uncertainties = [estimate_uncertainty(analysis, channel) for channel in channels]
    pending, sentences = {}, []
    for index, (channel, uncertainty) in enumerate(zip(channels, uncertainties, strict=True)):
        sentence = f"The log does not show the effect of {channel.action}."
        if np.isfinite(uncertainty):
            sentence = f"The log shows the effect of {channel.action} to within {uncertainty:.0%}."
        if uncertainty > MAX_UNCERTAINTY:
            if exemption := find_exemption(analysis, channel):
                sentence = f"{channel.action} gets no test: {exemption}."
            else:
                pending[index] = uncertainty
        sentences.append(sentence)
    result = Excitation(
        needed=bool(pending),
        reason=" ".join(sentences),
        next_step="Stop any test that is running, and give all of these logs to `leeway train`.",
        uncertainties={
            channel.action: x if np.isfinite(x) else None
            for channel, x in zip(channels, uncertainties, strict=True)
        },
        potential_cost_reduction=estimate_cost_reduction(analysis),
        period=analysis.log.task.period,
        findings=[x for x in findings if x.kind != FindingKind.LOW_EXCITATION],
    )
    if not pending:
        return result
    designer = Designer(ClosedLoopEnsemble.from_analysis(analysis, channels), max_error_increase)
    try:
        return _add_design(result, designer, designer.design_test(pending))
    except InfeasibleTestError as error:
        return replace(
            result,
            reason=f"{result.reason} No plan was made, because even a very small test would exceed "
            f"{error}.",
            next_step="Move the operating point away from that limit, or relax it in the task for "
            "the test, and repeat the command.",
        )


def _add_design(result: Excitation, designer: Designer, design: Design) -> Excitation:
    ensemble, period = designer.ensemble, result.period or 1
    signals = [_summarize_signal(ensemble, design, signal) for signal in design.signals]
    offsets = design.deviations.offsets[[signal.index for signal in design.signals]].T
    manual_steps = [
        describe_manual_test(designer, signal.index, len(offsets), signal.hold)
        for signal in design.signals
    ]
    return replace(
        result,
        next_step=f"Run the test for {format_duration(len(offsets), result.period)}, and log each "
        "setpoint with its offset included. Then repeat this command with the old log and the "
        "test's, and a new --out. Do that at any time to learn whether the test can stop.",
        rows=len(offsets),
        duration=len(offsets) * period,
        expected_error_increase=design.error_increase,
        signals=signals,
        manual_steps=[step for step in manual_steps if step],
        warnings=_list_warnings(ensemble, design),
        plan=ExcitationPlan(period, tuple(signal.name for signal in signals), offsets),
    )


def _summarize_signal(
    ensemble: ClosedLoopEnsemble, design: Design, signal: Signal
) -> PlannedSignal:
    task, channel = ensemble.analysis.log.task, ensemble.channels[signal.index]
    abort_error = None
    if channel.measurement:
        deviations = design.deviations.observations[:, ensemble.get_output_index(signal.index)]
        abort_error = float(f"{channel.peak_error + abs(deviations).max():.2g}")
    return PlannedSignal(
        name=channel.name,
        action=channel.action,
        unit=(task.setpoints | task.actions)[channel.name].unit,
        low=signal.low,
        high=signal.high,
        mean_hold=signal.hold * (task.period or 1),
        limited_by=signal.limited_by,
        measurement=channel.measurement,
        abort_error=abort_error,
    )


def _list_warnings(ensemble: ClosedLoopEnsemble, design: Design) -> list[str]:
    task, warnings = ensemble.analysis.log.task, []
    for signal in design.signals:
        channel = ensemble.channels[signal.index]
        if not channel.measurement:
            warnings.append(
                f"No loop was found for {channel.action}, so the test's effect on the observations "
                "and on their limits cannot be predicted. Watch the first steps. If it has a loop, "
                "state that under [[loops]]."
            )
        elif not channel.loop:
            warnings.append(
                f"No PID matches {channel.action}. The plan assumes that a controller in automatic "
                f"mode makes {channel.measurement} track {channel.name} exactly, and does not "
                f"predict the moves of {channel.action}."
            )
        elif not ensemble.is_trusted[signal.index]:
            warnings.append(
                f"No linear model explains the loop of {channel.measurement}, so its offset is "
                "sized for exact tracking, and the predictions are rough."
            )
        if channel.is_setpoint and task.setpoints[channel.name].value is not None:
            warnings.append(
                f"The task gives {channel.name} a fixed value. The test's log must have a column "
                "for it."
            )
    predicted = {channel.measurement for channel in ensemble.channels}
    if ensemble.is_identified.all():
        predicted |= {*ensemble.analysis.plant.outputs}
    limited = task.failure_names | task.constraint_names
    if names := [x for x in task.observations if x in limited - predicted]:
        warnings.append(
            f"The test's effect on {', '.join(names)} is unknown, so the limits on that were not "
            "checked. Watch it during the test."
        )
    return warnings
