"""The offline assessment of a trained controller: the verdict, and the traces for the report."""

import numpy as np

from leeway.data.log import Log
from leeway.data.preview import get_logged_previews
from leeway.diagnostics import Finding
from leeway.ope.comparison import ComparingEvaluator
from leeway.ope.in_service import add_service_comparison
from leeway.ope.model_based import ModelBasedEvaluator
from leeway.ope.replay import ReplayEvaluator
from leeway.ope.results import OPEResult
from leeway.ope.settling import estimate_settling_periods
from leeway.ope.verdict import add_settings_advice, decide_verdict
from leeway.runs.assessment import Assessment, Trace, Verdict
from leeway.runs.comparison import round_series
from leeway.runtime.controller import Controller
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.predictor import fit_predictor

type Evaluator = ModelBasedEvaluator | ReplayEvaluator

_MAX_EXCERPT_ROWS = 300
_MAX_TRACE_COUNT = 12  # For each of readings, actions and predictions.
_FALLBACK_DIAL = 0.5  # The dial whose actions are plotted if none above 0 is recommended.


def assess_controller(
    analysis: LogAnalysis,
    findings: list[Finding],
    controller: Controller,
    evaluator: Evaluator | None,
    description: list[str],
    has_tuned_settings: bool = False,
) -> Assessment:
    """Return everything that the report needs.

    Args:
        analysis: Of the training log.
        findings: The diagnostics of that log.
        controller: The exported controller.
        evaluator: The validation models, or None for a method without a dial, which gets no
            verdict.
        description: Lines that say what the controller is.
        has_tuned_settings: Whether `description` gives PID settings for dial 1.
    """
    log = analysis.log
    verdict, predictions, settling_periods, predictor = None, [], None, None
    comparison = None
    if evaluator:
        result = evaluator.evaluate_controller(controller)
        verdict = decide_verdict(result, log, findings)
        verdict = add_service_comparison(verdict, analysis, controller, result.is_replay)
        if has_tuned_settings:
            verdict = add_settings_advice(verdict)
        predictions = _build_prediction_traces(log, result)
        settling_periods = result.effective_horizon
        if isinstance(evaluator, ComparingEvaluator):
            comparison = evaluator.compare_controller(controller, result, verdict)
    if isinstance(evaluator, ReplayEvaluator):
        settling_periods = estimate_settling_periods(evaluator.analysis)
        predictor = fit_predictor(log, evaluator.analysis.best_plant)
    rows = _select_excerpt_rows(log)
    controller_actions = _compute_excerpt_actions(log, rows, controller, verdict)
    return Assessment(
        transitions=len(log),
        episodes=log.episode_count,
        failures=int(log.failures.sum()),
        left_out=log.left_out,
        mean_reward=log.mean_reward,
        findings=[finding.message for finding in findings],
        readings=_build_traces([*log.task.signals], log.readings[rows], {}),
        actions=_build_traces([*log.task.actions], log.actions[rows], controller_actions),
        predictions=predictions,
        verdict=verdict,
        controller=tuple(description),
        is_replay=isinstance(evaluator, ReplayEvaluator),
        settling_periods=settling_periods,
        predictor=predictor,
        comparison=comparison,
    )


def _select_excerpt_rows(log: Log) -> np.ndarray:
    """Return the indices of the rows in the middle of the longest episode."""
    first_row, length = log.remaining_transitions.argmax(), log.remaining_transitions.max()
    offset = max(length - _MAX_EXCERPT_ROWS, 0) // 2
    return first_row + offset + np.arange(np.clip(length, 1, _MAX_EXCERPT_ROWS))


def _compute_excerpt_actions(
    log: Log, rows: np.ndarray, controller: Controller, verdict: Verdict | None
) -> dict[str, np.ndarray]:
    """Return the controller's actions [rows, actions] on the logged windows, by legend label."""
    window, preview = log.get_windows(rows, controller.history), get_logged_previews(log, rows)
    if verdict is None:
        return {"controller": controller.act_batch(*window, preview=preview)[0]}
    dials = 0, verdict.recommended_dial or _FALLBACK_DIAL
    return {f"dial {dial:g}": controller.act_batch(*window, dial, preview)[0] for dial in dials}


def _build_prediction_traces(log: Log, result: OPEResult) -> list[Trace]:
    names, logged, predicted = (
        np.delete(x, result.ignored_observations, axis=-1)
        for x in ([*log.task.observations], *result.validation[-2:])
    )
    # The labels are keys of `assessment.json`. The report does not display them.
    by_model = {f"judge {i + 1}": predicted[:, i] for i in range(predicted.shape[1])}
    return _build_traces(names.tolist(), logged, by_model)


def _build_traces(
    names: list[str], logged: np.ndarray, others: dict[str, np.ndarray]
) -> list[Trace]:
    """Return one trace for each name. `logged` and the values of `others` are [rows, names]."""
    return [
        Trace(
            name=name,
            logged=round_series(logged[:, index]),
            others={label: round_series(values[:, index]) for label, values in others.items()},
        )
        for index, name in enumerate(names[:_MAX_TRACE_COUNT])
    ]
