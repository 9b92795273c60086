"""The decision with which the report starts, from the verdict and any trials.

Text between backticks is rendered as code.
"""

from typing import Literal, NamedTuple

from leeway.data.task import Task
from leeway.reporting.formatting import format_duration, format_saving
from leeway.runs.assessment import Assessment, Verdict
from leeway.tuning.ask_tell import describe_violations
from leeway.tuning.saving import measure_saving
from leeway.tuning.schedule import BlockTiming, build_schedule
from leeway.tuning.store import Search
from leeway.tuning.strategy import EndCode, Suggestion, assess_trials
from leeway.tuning.verdict_limits import derive_limits

type TunedSearch = tuple[Search, Suggestion]  # With the dial that it has chosen.

# The form of a verdict's last reason. Format version 1 has no such reason.
_CAUSE_PREFIX, _NEXT_STEP_PREFIX = "What decided: ", ". Next, "
_ASK_STEP = "Run `leeway tune RUN --ask`."
_TRIAL_STEP = (
    f"{_ASK_STEP} It proposes plant trials that compare this controller with the existing one, "
    "dial 0, and measure the saving before you commit to it."
)
# Once a search has ended, `--ask` gives no schedule until it is reopened.
_REOPENING_STEPS: dict[EndCode | None, str] = {
    EndCode.BUDGET_SPENT: "For more trials, run `leeway tune RUN --ask` with a larger `--budget`.",
    EndCode.STOPPED: "For more trials, run `leeway tune RUN --resume`, and then `--ask`.",
}


class Decision(NamedTuple):
    outcome: Literal["proceed", "wait", "stop"]
    sentence: str
    next_step: str
    dial: float = 0  # The dial to run or to try.
    trial_results: str = ""  # The measured saving at that dial, and any violations.


def choose_decision(assessment: Assessment, searches: list[TunedSearch]) -> Decision:
    """Return what to do. Trials on the real plant come first, as they do for `leeway serve`."""
    verdict = assessment.verdict
    if verdict is None:
        return Decision(
            "wait",
            "Test this controller in a simulation before you use it.",
            "Run `leeway evaluate` on a simulated plant, or train with the default method, which "
            "estimates the saving from the log.",
        )
    cause, next_step = _split_last_reason(verdict)
    if verdict.recommended_dial is None:
        return Decision("stop", f"Do not deploy this controller{cause}.", next_step)
    if searches := [x for x in searches if _supersedes_verdict(*x, verdict)]:
        tuned = _decide_from_trials(*next((x for x in searches if not x[0].plant), searches[-1]))
        # Trials compare with dial 0, so they do not overrule `verdict.in_service`.
        is_downgrade = verdict.in_service is not None and verdict.in_service.word == "worse"
        if not (is_downgrade and tuned.outcome == "proceed"):
            return tuned
    if verdict.in_service and verdict.in_service.word != "better":
        outcome = (
            "is estimated to be worse"
            if verdict.in_service.word == "worse"
            else "is not shown to be better"
        )
        sentence = f"Keep the controller that is in service: this one {outcome}."
        return Decision("wait", sentence, "Train again if the plant changes, or with a longer log.")
    if verdict.word == "better":
        dial = verdict.recommended_dial
        effect = _describe_effect(verdict, dial, is_cost=assessment.mean_reward < 0)
        sentence = (
            f"Try this controller on the plant: at dial {dial:g}, it is estimated to {effect}."
        )
        return Decision("proceed", sentence, _TRIAL_STEP, dial)
    if verdict.word == "worse":
        sentence = "Keep the existing controller: this one is estimated to be worse."
        return Decision("stop", sentence, next_step)
    return Decision("wait", f"Keep the existing controller for now{cause}.", next_step)


def describe_trial_length(decision: Decision, assessment: Assessment, task: Task) -> str:
    """Return a sentence on how long plant trials take, if they are the next step."""
    if not decision.next_step.startswith(_ASK_STEP):
        return ""
    timing = BlockTiming.from_task(task, assessment.settling_periods)
    baseline, paired = (
        format_duration(build_schedule(x, [], timing, 0).rows, task) for x in (0, 1)
    )
    length = f"A trial of a new dial takes {paired}, half of it at dial 0"
    if decision.next_step == _ASK_STEP:
        return f"{length}."
    return f"{length}. The first follows a baseline of {baseline} at dial 0."


def find_dial_index(verdict: Verdict, dial: float) -> int:
    """Return the index of the verdict's estimate that is nearest to `dial`."""
    return min(range(len(verdict.gains)), key=lambda i: abs(verdict.gains[i].dial - dial))


def _supersedes_verdict(search: Search, selection: Suggestion, verdict: Verdict) -> bool:
    """Return False for a search with only a baseline, or whose next step `tune` would refuse."""
    if selection.code == EndCode.UNSAFE or search.held_dial is not None:
        return True
    if derive_limits(verdict, search.override_verdict and not search.plant).advised_against:
        return False
    return selection.final or any(trial.dial or trial.failed for trial in search.trials)


def _describe_effect(verdict: Verdict, dial: float, is_cost: bool) -> str:
    """Return the change of the cost or the reward, after any constraint that is newly met."""
    index = find_dial_index(verdict, dial)
    estimate = verdict.gains[index].estimate
    verb = "cut" if is_cost == (estimate >= 0) else "raise"
    effect = f"{verb} the {'cost' if is_cost else 'reward'} by {format_saving(abs(estimate))}"
    newly_met = [
        x.name for x in verdict.constraints if x.rates[index] <= x.max_violation_rate < x.rates[0]
    ]
    if not newly_met:
        return effect
    names = f"constraint{'s' * (len(newly_met) > 1)} {', '.join(newly_met)}"
    if verdict.gains[index].low < 0 < verdict.gains[index].high:
        return f"meet the {names}, with no clear change in {'cost' if is_cost else 'reward'}"
    return f"meet the {names}, {'and' if estimate >= 0 else 'but to'} {effect}"


def _decide_from_trials(search: Search, selection: Suggestion) -> Decision:
    dial = selection.dial
    plant = f"the simulated plant {search.plant}" if search.plant else "the plant"
    if selection.code == EndCode.UNSAFE:
        return Decision(
            "stop",
            f"Do not leave this controller running: {plant} failed even at dial 0.",
            "Return to the existing controller, find the cause of the failure, and train again.",
        )
    saving = measure_saving(search.trials, dial, search.episodes)
    results = [saving.describe()] if saving else []
    if dial and not saving:
        results.append(
            f"The scores at dial {dial:g} have no standard error, so the difference from dial 0 "
            "may be due to the conditions of each trial."
        )
    results += describe_violations(search.trials, dial)
    measured = " ".join([f"From the trials on {plant}:", *results]) if results else ""
    if not selection.final:
        sentence = f"Continue the trials on {plant}: the best dial so far is {dial:g}."
        command = "Repeat the `leeway tune RUN --plant` command." if search.plant else _ASK_STEP
        return Decision("wait", sentence, command, dial, measured)
    if dial == 0:
        return Decision(
            "stop",
            f"Keep the existing controller: the trials on {plant} ended at dial 0.",
            "Train again, with a longer log."
            if search.plant
            else "Train again, with the logs of the trials beside this one.",
            trial_results=measured,
        )
    if search.plant:
        sentence = f"Try this controller on the plant at dial {dial:g}, as tuned on {plant}."
        return Decision("proceed", sentence, _TRIAL_STEP, dial, measured)
    next_step = (
        'Run `leeway serve` with `mode = "control"`, which uses this dial, or give the dial to '
        "your own program. Keep the existing controller and the interlocks in place."
    )
    if search.held_dial is not None:
        sentence = f"The operator has set this controller to dial {dial:g}."
        return Decision("wait", sentence, f"{selection.reason} {next_step}", dial, measured)
    if saving and not (saving.better or assess_trials(search.trials).is_newly_compliant(dial)):
        return Decision(
            "wait",
            f"The trials chose dial {dial:g}, but do not yet show that it saves anything.",
            _REOPENING_STEPS.get(
                search.end_code, "Keep the existing controller, and train again with a longer log."
            ),
            dial,
            measured,
        )
    sentence = f"Run this controller at dial {dial:g}, which the trials on the plant chose."
    return Decision("proceed", sentence, next_step, dial, measured)


def _split_last_reason(verdict: Verdict) -> tuple[str, str]:
    """Return what decided the verdict, after a colon, and the next step."""
    reason = verdict.reasons[-1] if verdict.reasons else ""
    cause, _, next_step = reason.removeprefix(_CAUSE_PREFIX).partition(_NEXT_STEP_PREFIX)
    if not (reason.startswith(_CAUSE_PREFIX) and next_step):
        return "", "Act on the verdict's reasons below, and train again."
    return f": {cause}", next_step[0].upper() + next_step[1:]
