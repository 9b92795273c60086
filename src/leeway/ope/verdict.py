"""The decision rule that turns the results of off-policy evaluation into a verdict.

The verdict is `better` if a safe dial's whole interval is above a threshold, and no defect of the
log blocks the estimate. It is `worse` if no estimate is above the threshold and some interval is
entirely negative. Otherwise it is `cannot tell`.

With constraints, `better` also needs an acceptable violation rate of each. A dial that meets one
which the existing controller violates is `better` even at a cost in reward.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from leeway.data.log import Log
from leeway.diagnostics import Finding, FindingKind
from leeway.ope.constraints import ConstraintCheck
from leeway.ope.dial_safety import find_lowest_unsafe_dial
from leeway.ope.estimates import Estimates
from leeway.ope.results import DIALS, OPEResult
from leeway.runs.assessment import FALLBACK_ADVICE, ImprovementEstimate, Verdict

# All of these numbers were chosen empirically.

_MAX_ADDED_FAILURE_RATE = 0.05  # Fraction of the rollouts, above the rate of dial 0 or of the log.

# The recommended dial.
_NEAR_BEST_FRACTION = 0.95  # Of the best score.
_SMOOTHING_KERNEL = 1, 2, 1  # Weights on the scores of a dial and of its two neighbors.

# The limits beyond which dial 0 is not a valid fallback controller.
_MAX_CLONE_LOSS = 0.25  # Fraction of the reward scale, beyond the validation error.
_MAX_CLONE_ADDED_FAILURE_RATE = 0.25  # Fraction of the rollouts, above the rate of the log.

# Conditions under which the estimates are not used.
_MIN_VALIDATED_FRACTION = 0.5  # The length of the held-out segments, relative to the horizon.
_MIN_PATTERN_AUTOCORRELATION = 0.5  # At lag 1. A less correlated action is exploration noise.
_BLOCKING_FINDINGS = {
    FindingKind.SHORT_LOG: "The log is too short to check for feedback and excitation",
    FindingKind.SKEWED_REWARD: "A few rows account for nearly all of the reward loss",
    FindingKind.TIME_SHIFT: "{} appears to be logged one row out of step with the measurements",
    FindingKind.LOW_EXCITATION: "The log has too little excitation to identify the effect of {}",
    FindingKind.RARE_MOVES: "Only a few rows show the effect of {}",
}
# On an identified plant, the intervals account for these.
_COVERED_BY_REPLAY = {FindingKind.SKEWED_REWARD, FindingKind.LOW_EXCITATION, FindingKind.RARE_MOVES}

# The last reason of a verdict other than `better`.
_NO_FALLBACK = (
    "What decided: dial 0 is not a controller to fall back on. Next, record a closed-loop log with "
    "every input of the existing controller, or state that controller under [[loops]]."
)
_CONTRADICTED_LOOP = (
    "What decided: dial 0 is the controller under [[loops]], and the log contradicts it. Next, "
    "correct or remove the values named above, and train again with a new --out."
)
_LOG_DEFECT = (
    "What decided: the log cannot support an estimate, for the first reason above. Next, correct "
    "that and train again."
)
_NO_EXCITATION = (
    "What decided: the log has too little excitation. Next, plan a small test with `leeway "
    "excite`, run it, and train again on this log and the test's."
)
_UNSAFE = (
    "What decided: every dial with a clear improvement fails a safety check. Next, keep the "
    "existing controller, or state the plant's limits in the task and train again."
)
_CONSTRAINT_VIOLATED = (
    "What decided: every dial with a clear improvement violates a constraint too often. Next, keep "
    "the existing controller, or check the rule and its max_violation_rate and train again."
)
_WORSE = (
    "What decided: no dial is expected to improve, and one is clearly worse. Next, keep the "
    "existing controller, or record a log with more varied actions and train again."
)
_INCONCLUSIVE = (
    "What decided: no dial's whole interval shows an improvement. Next, see whether `leeway "
    "excite` plans a test that narrows the intervals, or measure the low dials on the plant with "
    "`leeway tune`."
)


def decide_verdict(result: OPEResult, log: Log, findings: list[Finding]) -> Verdict:
    """Return the verdict, with the recommended dial, the reasons and each dial's interval.

    Args:
        result: The controller's rollouts in the validation models.
        log: The training log.
        findings: The diagnostics of `log`. Some kinds rule out `better` and `worse`.
    """
    estimates = Estimates.from_result(result, log)
    low, high = estimates.interval
    improvements = [
        ImprovementEstimate(dial=dial, estimate=estimate, low=lower, high=upper)
        for dial, estimate, lower, upper in zip(
            DIALS, estimates.improvement, low, high, strict=True
        )
    ]
    failure_rates = result.dial_rollouts.failures.mean(axis=(1, 2))
    baseline_rate = min(failure_rates[0], result.dial_rollouts.logged_failures.mean())
    is_significant = low > estimates.threshold
    check = ConstraintCheck.from_result(result, log)
    is_beneficial = (is_significant | check.is_newly_met) & check.is_acceptable
    is_accepted = is_beneficial & (failure_rates <= baseline_rate + _MAX_ADDED_FAILURE_RATE)
    max_safe_dial, refusals = None, []
    if unsafe := find_lowest_unsafe_dial(result, log, not check.is_met[0].all()):
        unsafe_index, refusal = unsafe
        max_safe_dial, refusals = float(DIALS[unsafe_index - 1]), [refusal]
        is_accepted[unsafe_index:] = False
    accuracy = [
        _describe_accuracy(result, estimates),
        *(f"Dial 0 differs from the log for {line}" for line in result.law_differences),
    ]
    blockers = [*_find_blockers(result, log, findings)]
    clone_faults = [*_find_clone_faults(result, estimates, log, findings)]
    if is_accepted.any() and not blockers:
        scores = (low + estimates.improvement) / 2 - estimates.threshold
        if log.task.constraints:  # A blend may violate one between two dials that meet it.
            index = int(np.lexsort([scores, check.has_reserve, is_accepted])[-1])
        else:
            index = _select_dial_index(scores, is_accepted, result.is_replay)
        recommended = improvements[index]
        basis = "even the lower end of the interval is an improvement"
        if not is_significant[index]:
            basis = _describe_constraint_cost(recommended)
        reasons = [
            _describe_improvement(recommended, estimates.reward_scale, result),
            *check.describe_dial(index),
            *accuracy,
            *_describe_possible_loss(improvements, recommended.dial),
            *refusals,
            *(f"{fault} {FALLBACK_ADVICE}" for fault in clone_faults),
            f"What decided: at dial {recommended.dial:g}, {basis}, and no safety check fails. "
            "Next, confirm that on the plant with `leeway tune`, whose trials rise from dial 0.",
        ]
        return Verdict(
            word="better",
            recommended_dial=recommended.dial,
            reasons=reasons,
            gains=improvements,
            max_safe_dial=max_safe_dial,
            constraints=tuple(check.build_estimates()),
        )

    is_worse = (
        not blockers and (estimates.improvement <= estimates.threshold).all() and (high < 0).any()
    )
    index = int(high.argmin() if is_worse else 1 + low[1:].argmax())
    summary = [
        _describe_improvement(improvements[index], estimates.reward_scale, result),
        *check.describe_dial(index),
        *accuracy,
    ]
    has_added_failures = not blockers and not refusals and is_beneficial.any()
    if has_added_failures:
        summary.insert(
            1, "At every dial with a clear improvement, the plant also fails more often."
        )
    is_unexcited = any(x.kind == FindingKind.LOW_EXCITATION for x in findings)
    if result.contradicted_actions:
        decision = _CONTRADICTED_LOOP
    elif is_unexcited and (blockers or clone_faults) and not _is_open_loop(log, findings):
        decision = _NO_EXCITATION
    elif clone_faults:
        decision = _NO_FALLBACK
    elif blockers:
        decision = _LOG_DEFECT
    elif has_added_failures or (refusals and is_beneficial.any()):
        decision = _UNSAFE
    elif is_significant.any():
        decision = _CONSTRAINT_VIOLATED
    else:
        decision = _WORSE if is_worse else _INCONCLUSIVE
    return Verdict(
        word="worse" if is_worse else "cannot tell",
        recommended_dial=None if clone_faults else 0,
        reasons=[*clone_faults, *blockers, *refusals, *summary, decision],
        gains=improvements,
        max_safe_dial=max_safe_dial,
        constraints=tuple(check.build_estimates()),
    )


def _describe_constraint_cost(improvement: ImprovementEstimate) -> str:
    """State the basis of a `better` that is due to a constraint, and not to the reward."""
    cost = "with no clear gain in reward"
    if improvement.estimate < 0:
        cost = f"at an estimated cost of {-improvement.estimate:.1%} in reward"
    return f"the controller meets a constraint that the existing one violates, {cost}"


def _select_dial_index(scores: np.ndarray, is_accepted: np.ndarray, is_smooth: bool) -> int:
    """Return the index of the lowest accepted dial whose smoothed score is nearly the best.

    Args:
        scores: [dials], a conservative estimate of the improvement above the threshold.
        is_accepted: [dials]. Only the first run of consecutive accepted dials is considered,
            because an improvement that reappears above a rejected dial is not credible.
        is_smooth: Whether the scores have no noise between dials, so that the best is taken.
    """
    is_past_first_run = np.logical_or.accumulate(
        np.logical_or.accumulate(is_accepted) & ~is_accepted
    )
    is_candidate = is_accepted & ~is_past_first_run
    if is_smooth:
        return int(np.argmax(is_candidate * scores))
    padded_scores = np.pad(scores * is_candidate, 1, "edge")
    smoothed = is_candidate * np.convolve(padded_scores, _SMOOTHING_KERNEL, "valid")
    return int(np.argmax(smoothed >= _NEAR_BEST_FRACTION * smoothed.max()))


def _describe_improvement(
    improvement: ImprovementEstimate, reward_scale: float, result: OPEResult
) -> str:
    """State one dial's estimate and interval, and what the percentages are relative to."""
    estimate = (
        f"At dial {improvement.dial:g}, the estimated improvement over dial 0 (the clone of the "
        f"logged controller) is {improvement.estimate:+.1%}, with an interval of "
        f"{improvement.low:+.1%} to {improvement.high:+.1%}."
    )
    baseline = result.dial_rollouts.rewards[0].mean()
    if reward_scale > abs(baseline):
        return (
            f"{estimate} The mean reward at dial 0 is near zero, so percentages are of a reward of "
            f"{reward_scale:.3g} per period."
        )
    if baseline > 0:
        return f"{estimate} Percentages are of dial 0's mean reward, {baseline:.3g} per period."
    description = (
        f"{estimate} Percentages are of dial 0's mean cost, {-baseline:.3g} per period: +50% "
        "halves the cost, and a negative value increases it."
    )
    if improvement.high > 1:
        description += " The interval is not capped at +100%, where the cost reaches zero."
    return description


def _describe_accuracy(result: OPEResult, estimates: Estimates) -> str:
    if result.is_replay:
        description = (
            "The estimate replays the log's setpoints and loads on the identified plant. Every "
            "interval includes the uncertainty of the identification, the variation between parts "
            "of the log, and an allowance for what the model's structure leaves out."
        )
        if result.unconfirmed_actions:
            description += (
                f" {_describe_mismatch(result.unconfirmed_actions, result)}, so dial 0 is not the "
                "logged controller. The intervals include what it loses against the log."
            )
        return description
    return (
        f"On held-out log segments of {result.validation.period_count} periods, the validation "
        f"models predict the mean reward with an error of {estimates.validation_error:.1%}. Every "
        "interval includes that error."
    )


def _describe_mismatch(actions: Sequence[str], result: OPEResult) -> str:
    is_stated = {*actions} <= {*result.contradicted_actions}
    return f"No {'stated ' * is_stated}PID matches the logged {', '.join(actions)}"


def add_settings_advice(verdict: Verdict) -> Verdict:
    """Return `verdict` with a reason on the printed PID settings, unless it recommends them."""
    if verdict.recommended_dial == 1:
        return verdict
    final = verdict.gains[-1]
    advice = (
        "The printed PID settings are those of dial 1, whose estimated improvement is "
        f"{final.estimate:+.1%}, with an interval of {final.low:+.1%} to {final.high:+.1%}."
    )
    if verdict.max_safe_dial is not None:
        advice += " That dial is refused, so do not enter them in a control system."
    elif verdict.word != "better" or final.low <= 0:
        advice += " The verdict does not support entering them in a control system."
    *reasons, decision = verdict.reasons
    return verdict.model_copy(update={"reasons": [*reasons, advice, decision]})


def _describe_possible_loss(improvements: list[ImprovementEstimate], dial: float) -> list[str]:
    """Name the lowest dial above `dial` whose interval includes a loss, if there is one."""
    risky_dials = [x.dial for x in improvements if x.dial > dial and x.low < 0]
    if not risky_dials:
        return []
    return [f"At dial {risky_dials[0]:g}, the controller could perform worse than at dial 0."]


def _find_blockers(result: OPEResult, log: Log, findings: list[Finding]) -> Iterator[str]:
    """Yield a sentence for each condition that invalidates the estimates."""
    if result.is_replay and not result.corrected_actions:
        yield "The log does not show the effect of any action, so every dial acts as dial 0 does."
    for finding in findings:
        if result.is_replay and finding.kind in _COVERED_BY_REPLAY:
            continue
        is_relevant = finding.signal in (None, *result.corrected_actions)
        if finding.kind in _BLOCKING_FINDINGS and is_relevant:
            cause = _BLOCKING_FINDINGS[finding.kind].format(finding.signal)
            yield f"{cause}, so the estimated improvement is unreliable."
    period_count, horizon = result.validation.period_count, result.effective_horizon
    if period_count < _MIN_VALIDATED_FRACTION * horizon:
        yield (
            f"The validation models could be tested over only {period_count} periods, less than "
            f"half of the horizon of {horizon}. Record a longer log without gaps, or state a "
            "time_limit or a shorter horizon in the task."
        )
    centered = log.actions - log.actions.mean(axis=0)
    lag_products = (centered[1:] * centered[:-1]).sum(axis=0)
    is_pattern = lag_products - _MIN_PATTERN_AUTOCORRELATION * np.square(centered).sum(axis=0) >= 0
    if _is_open_loop(log, findings) and is_pattern.all():
        yield (
            "The logged actions are an open-loop test signal, so an improvement over them does "
            "not show good control."
        )


def _find_clone_faults(
    result: OPEResult, estimates: Estimates, log: Log, findings: list[Finding]
) -> Iterator[str]:
    """Yield the first reason, if any, why dial 0 is not a valid fallback controller."""
    failure_rate = result.dial_rollouts.failures[0].mean()
    logged_failure_rate = result.dial_rollouts.logged_failures.mean()
    if _is_open_loop(log, findings):
        yield (
            "The logged actions barely depend on the measurements, so dial 0, which imitates "
            "them, is not a feedback controller."
        )
    elif any(finding.kind == FindingKind.SHORT_LOG for finding in findings):
        yield "The log has too few rows to verify that dial 0 reproduces the logged controller."
    elif names := sorted({*result.unconfirmed_actions} - {*result.corrected_actions}):
        yield (
            f"{_describe_mismatch(names, result)}, and the log does not show the plant well "
            "enough to test dial 0."
        )
    elif result.attenuated_actions:
        yield (
            f"The clone of {', '.join(result.attenuated_actions)}, which is dial 0, reacts too "
            "weakly: the log lacks the samples that the controller read, or its smaller moves. "
            "State the controller under [[loops]], or export the signals without compression."
        )
    elif result.is_replay and not result.corrected_actions:
        return  # The PID matches the log, and no model of the plant could test it further.
    elif estimates.clone_loss > _MAX_CLONE_LOSS + estimates.validation_error:
        yield (
            "Dial 0 does not reproduce the logged controller: its mean reward is "
            f"{estimates.clone_loss:.0%} below that of the logged actions."
        )
    elif failure_rate > logged_failure_rate + _MAX_CLONE_ADDED_FAILURE_RATE:
        yield (
            f"Dial 0 does not reproduce the logged controller: the plant fails in "
            f"{failure_rate:.0%} of its simulated runs, against {logged_failure_rate:.0%} in the "
            "log."
        )


def _is_open_loop(log: Log, findings: list[Finding]) -> bool:
    """Return whether every action that varies in `log` has a `no feedback` finding."""
    varying = np.array([*log.task.actions])[np.ptp(log.actions, axis=0) > 0]
    return {*varying} <= {
        finding.signal for finding in findings if finding.kind == FindingKind.NO_FEEDBACK
    }
