"""The ask-and-tell interface for trials that an operator runs. It modifies `Search` in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from leeway.errors import InputError
from leeway.tuning import STRATEGIES
from leeway.tuning.paired_estimate import PairedEstimate
from leeway.tuning.row_identity import TrialRows
from leeway.tuning.saving import measure_saving
from leeway.tuning.store import Search
from leeway.tuning.strategy import (
    BUDGET_SPENT_REASON,
    UNSAFE_REASON,
    EndCode,
    Suggestion,
    Trial,
    assess_trials,
    find_first_baseline,
    find_lowest_failed_dial,
)
from leeway.tuning.verdict_limits import VerdictLimits
from leeway.tuning.violations import ViolationRate

MAX_TRIALS = 5000
# These thresholds were chosen empirically.
_MIN_ROW_FRACTION = 0.1  # Of the longest trial, because an aborted trial can score best.
# Caps the rows counted for a paired trial, and at dial 0, which may be the whole training log.
_MAX_BASELINE_ROWS = 1000
_SUM_CHECK_ROWS = 100  # Up to this row count, a sum cannot be told from the mean of a bad trial.
_SUM_RATIO_RANGE = (0.1, 10)  # Of a typed score to a log's total reward, in which it is a sum.


class TrialResult(NamedTuple):
    score: float  # Higher is better.
    dial: float | None  # None for the one that was asked for.
    failed: bool
    rows: TrialRows | None = None  # None for a typed score.
    paired: PairedEstimate | None = None  # For a log in which the dial alternated with 0.
    violations: tuple[ViolationRate, ...] = ()


def ask(search: Search, limits: VerdictLimits) -> Suggestion:
    """Return the next trial, or the final choice. The answer repeats until a result is told."""
    if search.asked is not None and not limits.allows(search.asked.dial):
        _withdraw_suggestion(search)
    if search.asked is None or search.asked.final:
        if not search.ended:
            with search.build_strategy(limits) as strategy:
                suggestion = strategy.suggest_dial(search.trials)
            if not suggestion.final:
                search.asked = suggestion
                return suggestion
            search.mark_ended(suggestion.code or EndCode.FINISHED, suggestion.reason)
        search.asked = choose_dial(search, limits)
    return search.asked


def tell(search: Search, result: TrialResult) -> None:
    """Append a trial to `search`, which is the search on the real plant."""
    score, dial, failed, log_rows, paired, violations = result
    asked, row_count = search.asked, log_rows.scored_count if log_rows else None
    if len(search.trials) >= MAX_TRIALS:
        raise InputError(f"A search holds at most {MAX_TRIALS} trials. Move tuning.json away.")
    if not failed:
        for earlier in search.trials:
            _require_comparable(earlier, score, row_count, paired is not None)
    if dial is None and search.withdrawn is not None:
        if asked is not None and asked.dial != search.withdrawn:
            raise InputError(
                f"Both {search.withdrawn:g} and {asked.dial:g} were asked for. Name the dial that "
                "was run with --dial."
            )
        dial = search.withdrawn
    if asked is not None and dial in (None, asked.dial):
        trial = Trial(asked.dial, score, asked=not asked.final, reason=asked.reason)
    elif dial is not None:
        trial = Trial(dial, score, asked=False, reason="The operator's own choice.")
    else:
        raise InputError(
            "No trial is waiting for a result. Use --ask first, or name the dial that was run "
            "with --dial."
        )
    if paired is None:  # The log may not state its dial.
        violations = tuple(replace(rate, dial=trial.dial) for rate in violations)
    else:
        baseline = find_first_baseline(search.trials)
        trial = replace(
            trial,
            score=(paired.baseline if baseline is None else baseline) + paired.improvement,
            error=paired.error,
            improvement=paired.improvement,
            baseline=paired.baseline,
            pairs=paired.pair_count,
        )
    if log_rows:
        search.trial_rows[len(search.trials)] = log_rows
    search.trials.append(replace(trial, failed=failed, rows=row_count, violations=violations))
    search.asked = search.withdrawn = None
    if len(search.trials) >= search.budget and not search.ended:
        search.mark_ended(EndCode.BUDGET_SPENT, BUDGET_SPENT_REASON)
    if failed and search.held_dial is not None and trial.dial <= search.held_dial:
        search.held_dial = None
        search.mark_ended(EndCode.STOPPED, f"The plant failed at {trial.dial:g}.")


def undo_trial(search: Search) -> None:
    """Remove the last result, and make its trial pending again."""
    if not search.trials:
        raise InputError("No result has been told, so there is none to undo.")
    trial = search.trials.pop()
    search.trial_rows.pop(len(search.trials), None)
    search.asked, search.withdrawn = None, trial.dial
    if trial.asked and search.held_dial is None and trial.dial <= search.max_dial:
        search.asked, search.withdrawn = Suggestion(trial.dial, trial.reason), None
        search.reopen()
    elif search.end_code == EndCode.BUDGET_SPENT and len(search.trials) < search.budget:
        search.reopen()


def stop_search(search: Search, dial: float | None) -> None:
    """End the search at its best dial so far, or hold `dial` as a manual override."""
    if dial is not None and dial > search.max_dial:
        raise InputError(
            f"--dial {dial:g} is above the limit of {search.max_dial:g}. Raise --max-dial."
        )
    _withdraw_suggestion(search)
    search.held_dial = dial
    reason = "The operator stopped the search." if dial is None else "The operator took over."
    if dial is not None and dial >= (failed_dial := find_lowest_failed_dial(search.trials)):
        reason += f" Note that the plant failed at {failed_dial:g}."
    search.mark_ended(EndCode.STOPPED, reason)


def resume_search(search: Search, limits: VerdictLimits) -> None:
    """Reopen `search`, or raise `InputError` if it can propose no further trial."""
    if len(search.trials) >= search.budget:
        raise InputError(f"The budget of {search.budget} trials is spent. Add a larger --budget.")
    if limits.advised_against:
        raise InputError(limits.explanation)
    with search.build_strategy(limits) as strategy:
        suggestion = strategy.suggest_dial(search.trials)
    if suggestion.final:
        raise InputError(f"{suggestion.reason} Enter further trials with --tell and --dial.")
    _withdraw_suggestion(search)
    search.held_dial = None
    search.reopen()


def replan(search: Search, requested: Search) -> None:
    """Apply the settings of `requested`. Raise `InputError` if they invalidate earlier trials."""
    settings = ("strategy", "seed", "budget", "max_dial")
    changed_keys = [key for key in settings if getattr(search, key) != getattr(requested, key)]
    immutable_keys = (
        ("strategy", "seed") if STRATEGIES[search.strategy].supports_replanning else settings
    )
    for key in changed_keys:
        if key in immutable_keys and any(trial.asked for trial in search.trials):
            raise InputError(
                f"This search began with --{key.replace('_', '-')} {getattr(search, key)}. Keep "
                "that, or move tuning.json away to start another."
            )
    if search.asked and (
        search.asked.dial > requested.max_dial or {*changed_keys} & {*immutable_keys}
    ):
        _withdraw_suggestion(search)
    for key in changed_keys:
        setattr(search, key, getattr(requested, key))
    has_override_changed = search.override_verdict != requested.override_verdict
    search.override_verdict = requested.override_verdict
    has_new_range = has_override_changed and search.end_code == EndCode.FINISHED
    has_new_budget = search.end_code == EndCode.BUDGET_SPENT and len(search.trials) < search.budget
    if has_new_range or has_new_budget:
        search.asked = None
        search.reopen()
    if search.held_dial is not None:
        search.held_dial = min(search.held_dial, search.max_dial)


def choose_dial(search: Search, limits: VerdictLimits) -> Suggestion:
    """Return the dial to run if no more trials are made."""
    dial = search.held_dial
    if dial is None:
        dial = search.build_strategy(limits).select_dial(search.trials)
    baseline_failures = [trial.failed for trial in search.trials if trial.dial == 0]
    is_final = search.ended is not None
    # One failure at dial 0 may be unrelated to the controller, if another trial can show that.
    if (
        dial == 0
        and any(baseline_failures)
        and (sum(baseline_failures) > 1 or (is_final and all(baseline_failures)))
    ):
        return Suggestion(dial, UNSAFE_REASON, is_final, EndCode.UNSAFE)
    reason = search.ended or "The best so far."
    if saving := measure_saving(search.trials, dial, search.episodes):
        reason += f" {saving.describe()}"
    reason = " ".join([reason, *describe_violations(search.trials, dial)])
    return Suggestion(dial, reason, is_final, search.end_code)


def describe_violations(trials: Sequence[Trial], dial: float) -> list[str]:
    """Return sentences on how the constraints affect the choice of `dial`."""
    compliance = assess_trials(trials)
    sentences = [text for other, text in sorted(compliance.breaches.items()) if other != dial]
    if compliance.excesses.get(dial):
        sentences.append(f"Dial {dial:g} exceeds a constraint's max_violation_rate.")
    elif compliance.is_newly_compliant(dial):
        sentences.append(f"Dial {dial:g} meets the constraints, and dial 0 does not.")
    return sentences


def _require_comparable(
    earlier: Trial, score: float, row_count: int | None, is_paired: bool
) -> None:
    """Raise `InputError` if a new trial's `score` is not comparable with that of `earlier`.

    Args:
        earlier: A stored trial.
        score: The new trial's score.
        row_count: The new trial's scored rows, or None for a typed score.
        is_paired: The new trial has a standard error, which accounts for its length.
    """
    if row_count and earlier.rows:
        is_capped = earlier.is_paired or not earlier.dial
        reference_row_count = min(earlier.rows, _MAX_BASELINE_ROWS) if is_capped else earlier.rows
        if not is_paired and row_count < _MIN_ROW_FRACTION * reference_row_count:
            raise InputError(
                f"That log has {row_count} new valid rows, and an earlier trial's had "
                f"{earlier.rows}. Run it for longer or, if it was aborted because the plant "
                "failed, add --failed."
            )
    elif (log_row_count := row_count or earlier.rows) and not earlier.failed:
        mean_reward, typed_score = (score, earlier.score) if row_count else (earlier.score, score)
        low, high = _SUM_RATIO_RANGE
        if (
            log_row_count > _SUM_CHECK_ROWS
            and mean_reward
            and low < typed_score / (mean_reward * log_row_count) < high
        ):
            raise InputError(
                f"A log scores its mean reward, {mean_reward:.4g}, and the typed score "
                f"{typed_score:g} looks like a sum. Tell every trial in the same way, or type mean "
                "rewards."
            )


def _withdraw_suggestion(search: Search) -> None:
    if search.asked is not None and not search.asked.final:
        search.withdrawn = search.asked.dial
    search.asked = None
