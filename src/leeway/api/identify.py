"""`leeway.identify`: a plant's responses and its existing controller, from a log."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from leeway.data.task import Task
from leeway.diagnostics import Finding, diagnose_log
from leeway.diagnostics.identifiability import describe_next_step, require_identifiable_size
from leeway.errors import InputError
from leeway.files import StrPath, write_atomically
from leeway.readers.reading import Sources, read_log
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.control_law import PIDLoop
from leeway.sysid.model_document import build_model_document, convert_to_state_space
from leeway.sysid.responses import Response, summarize_responses
from leeway.sysid.validation import PredictionError, validate_model

_REPORT_NAME, _MODEL_NAME = "identification.html", "model.json"


@dataclass(frozen=True)
class ExistingLoop:
    """One loop of the logged controller, in the keys, units and signs of a task's `[[loops]]`."""

    action: str
    measurement: str
    setpoint: str | None
    gain: float
    integral_time: float  # 0 for no integral action.
    derivative_time: float
    feedforward: dict[str, float]  # Action units per unit of each disturbance.
    matched: bool  # The loop reproduces the logged action.

    @classmethod
    def from_loop(cls, loop: PIDLoop) -> ExistingLoop:
        return cls(
            loop.action,
            loop.measurement,
            loop.setpoint,
            float(loop.gain),
            float(loop.integral_time) if math.isfinite(loop.integral_time) else 0.0,
            float(loop.derivative_time),
            dict(loop.feedforward),
            bool(loop.is_matched),
        )


@dataclass(frozen=True)
class Identification:
    """The result of `identify`. `docs/reference/identify.md` defines the fields."""

    period: float | None
    transitions: int
    responses: list[Response]
    loops: list[ExistingLoop]
    controller: list[str]
    validation: list[PredictionError]
    findings: list[Finding]
    next_step: str
    model: dict[str, Any] = field(repr=False)
    report_path: Path | None
    model_path: Path | None

    def to_control(self) -> Any:
        """Return the model as a discrete `control.StateSpace` with named signals."""
        return convert_to_state_space(self.model)


def identify(
    log: Sources, *, task: Task | StrPath | None = None, out: StrPath | None = None
) -> Identification:
    """Identify each observation's response to each action and disturbance, and validate the fit.

    Args:
        log: The sources of the log.
        task: The task with which to read the log.
        out: A directory in which to write `identification.html` and `model.json`.
    """
    log = read_log(log, task)
    require_identifiable_size(log.task, len(log.task.observations), "identify")
    report_path = model_path = None
    if out is not None:
        if Path(out).exists() and not Path(out).is_dir():
            raise InputError(f"--out {out} is a file. Give a directory.")
        Path(out).mkdir(parents=True, exist_ok=True)
        report_path, model_path = (Path(out, x).absolute() for x in (_REPORT_NAME, _MODEL_NAME))

    analysis, outputs = LogAnalysis(log), [*log.task.observations]
    law = analysis.control_law  # Both fits read it, so it is computed before they start.
    with threadpool_limits(1), ThreadPoolExecutor(1) as executor:
        validation_future = executor.submit(validate_model, analysis, outputs)
        is_shared = outputs == analysis.controlled_outputs
        model = analysis.plant if is_shared else analysis.identify(analysis.excited_log, outputs)
        findings = diagnose_log(analysis)
        validation = validation_future.result().select_usable_outputs(model)
    result = Identification(
        period=log.task.period,
        transitions=len(log),
        responses=summarize_responses(model, log),
        loops=[ExistingLoop.from_loop(loop) for loop in law.loops if loop],
        controller=law.describe(),
        validation=validation.errors,
        findings=findings,
        next_step=describe_next_step(analysis, model, findings),
        model=build_model_document(model, log.task.period or 1),
        report_path=report_path,
        model_path=model_path,
    )
    if report_path and model_path:
        from leeway.reporting.identification import render_identification  # Slow to import.

        write_atomically(model_path, json.dumps(result.model, allow_nan=False).encode())
        page = render_identification(
            log.task,
            model,
            result.responses,
            validation,
            result.controller,
            findings,
            result.next_step,
        )
        write_atomically(report_path, page)
    return result
