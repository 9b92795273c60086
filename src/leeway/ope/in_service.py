"""Compares a retrained controller with the one in service, on the rows that the latter wrote.

The logged rewards of those rows are the result of the controller in service. Replaying the new
controller on them gives its result under the same setpoints and loads.
"""

import numpy as np

from leeway.data.log import Log
from leeway.ope.estimates import estimate_replay_improvement
from leeway.ope.replay import BatchPolicy, ReplayEvaluator
from leeway.runs.assessment import ServiceComparison, Verdict
from leeway.sysid.analysis import LogAnalysis

_MIN_ROW_COUNT = 500  # Chosen empirically.


def add_service_comparison(
    verdict: Verdict, analysis: LogAnalysis, controller: BatchPolicy, is_replay: bool
) -> Verdict:
    """Return `verdict` with the comparison and its sentence, if the log has a later controller.

    Args:
        verdict: Against dial 0.
        analysis: Of the log.
        controller: The new controller.
        is_replay: Whether the verdict is of an identified plant.
    """
    if analysis.is_original.all() or not verdict.recommended_dial:
        return verdict
    log = analysis.log
    is_selected, dial = _select_service_rows(log, analysis.original_controller.dials)
    comparison, subject = None, "the controller in service" + (f" at dial {dial:g}" if dial else "")
    if not is_replay or is_selected.sum() < _MIN_ROW_COUNT:
        sentence = (
            f"There is no comparison with {subject}, which needs an identified plant and "
            f"{_MIN_ROW_COUNT} of its rows. Compare the two runs' savings in `leeway tune`."
        )
    else:
        evaluator = ReplayEvaluator(analysis, is_selected)
        rewards, logged = evaluator.replay_blocks(controller, verdict.recommended_dial)
        estimate, margin = estimate_replay_improvement(rewards, logged, log)
        word = "better" if estimate > 0 else "worse"
        comparison = ServiceComparison(
            word=word if abs(estimate) > margin else "cannot tell",
            dial=dial,
            rows=len(evaluator.problem.replay),
            estimate=estimate,
            low=estimate - margin,
            high=estimate + margin,
        )
        advice = "The new run is better" if estimate > margin else "Keep the one in service"
        sentence = (
            f"Against {subject}, on {comparison.rows} of its rows, the estimated improvement of "
            f"dial {verdict.recommended_dial:g} is {estimate:+.1%}, with an interval of "
            f"{comparison.low:+.1%} to {comparison.high:+.1%}. {advice}."
        )
    reasons = [verdict.reasons[0], sentence, *verdict.reasons[1:]]
    return verdict.model_copy(update={"in_service": comparison, "reasons": reasons})


def _select_service_rows(log: Log, dials: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Return the rows at the newest dial above 0, and that dial, or None if it is unknown."""
    rows = np.flatnonzero(dials)
    dial = dials[rows[-1 if log.timestamps is None else log.timestamps[rows].argmax()]]
    return (np.isnan(dials), None) if np.isnan(dial) else (dials == dial, float(dial))
