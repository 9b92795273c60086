"""The interface of a dial search strategy: trials in, suggestions out."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from typing import Annotated, Self

from pydantic import Field

from leeway.tuning.violations import Compliance, ViolationRate, assess_compliance

Dial = Annotated[float, Field(ge=0, le=1)]  # Checked when a record is read.
BUDGET_SPENT_REASON = "The budget is spent."
UNSAFE_REASON = "The plant fails even at dial 0, so do not leave this controller running."


class EndCode(StrEnum):
    """Why a search ended. These values are stored, and the sentences beside them are only shown."""

    BUDGET_SPENT = "budget_spent"
    UNSAFE = "unsafe"  # The plant fails at dial 0.
    STOPPED = "stopped"  # By the operator.
    FINISHED = "finished"  # The strategy has no further dial to propose.


@dataclass(frozen=True)
class Trial:
    """One result. A paired trial alternated its dial with dial 0, and has `improvement`."""

    dial: Dial
    # Higher is better. For a paired trial, the search's first score of dial 0 plus `improvement`.
    score: float
    error: float | None = None  # The standard error of `improvement`, or else of `score`.
    failed: bool = False
    failures: int | None = None  # The number of failed episodes, on a simulated plant.
    asked: bool = True  # False for a dial that the operator chose.
    reason: str = ""
    rows: int | None = None  # The number of log rows that were scored.
    improvement: float | None = None  # The mean reward at `dial`, minus `baseline`.
    baseline: float | None = None  # The mean reward at dial 0 in the same log.
    pairs: int | None = None  # The number of pairs of blocks.
    violations: tuple[ViolationRate, ...] = ()  # Empty for a typed score, and without constraints.

    @property
    def is_paired(self) -> bool:
        return self.improvement is not None


@dataclass(frozen=True)
class Suggestion:
    dial: Dial
    reason: str
    final: bool = False  # The search is over, and `dial` is its choice.
    code: EndCode | None = None  # None for a proposal, and for a strategy that has finished.


@dataclass(frozen=True)
class Forecast:
    """The verdict's estimated curve.

    Attributes:
        dials: Ascending, from 0.
        gains: The estimated improvement at each. At least one is positive.
        recommended_dial: 0 unless the verdict is `better`.
    """

    dials: tuple[float, ...]
    gains: tuple[float, ...]
    recommended_dial: float


class Strategy(ABC):
    """A dial search. Suggestions depend only on the trials, so any process can resume it."""

    default_budget = 50
    max_budget = 1000
    supports_replanning = True  # Whether its budget and range may change during a search.

    def __init__(
        self,
        budget: int,
        max_dial: float = 1.0,
        seed: int = 0,
        min_positive_dial: float = 0.0,
        forecast: Forecast | None = None,
    ) -> None:
        """The search range is dial 0, and `min_positive_dial` to `max_dial`."""
        if min_positive_dial > max_dial:
            min_positive_dial = max_dial = 0.0
        self.budget, self.max_dial, self.seed = budget, max_dial, seed
        self.min_positive_dial, self.forecast = min_positive_dial, forecast

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        return None

    @abstractmethod
    def propose_dial(self, trials: Sequence[Trial]) -> Suggestion | str:
        """Return the next dial to try, or the reason why there is none."""

    def select_dial(self, trials: Sequence[Trial]) -> float:
        """Return the dial with the best mean score. In a tie, the latest first trial decides."""
        scores = compute_mean_scores(self.filter_eligible_trials(trials))
        dials = filter(self.find_selectable_dials(trials).__contains__, reversed(scores))
        return max(dials, key=lambda dial: scores[dial], default=0.0)

    def suggest_dial(self, trials: Sequence[Trial]) -> Suggestion:
        """Return the next trial, or the final choice if the search has ended."""
        if len(trials) >= self.budget:
            return Suggestion(
                self.select_dial(trials), BUDGET_SPENT_REASON, True, EndCode.BUDGET_SPENT
            )
        if self.max_dial == 0 and any(trial.dial == 0 and not trial.failed for trial in trials):
            return Suggestion(0.0, "No dial above 0 is allowed.", True)
        proposal = self.propose_dial(trials)
        if isinstance(proposal, str):
            return Suggestion(self.select_dial(trials), proposal, True)
        assert 0 <= proposal.dial <= self.max_dial, "the proposed dial must be from 0 to max_dial"
        return proposal

    def run_search(
        self, trials: list[Trial], run_trial: Callable[[Suggestion], Trial]
    ) -> Suggestion:
        """Run the search to its end, and return the final choice.

        Args:
            trials: The earlier trials. New ones are appended in place.
            run_trial: Runs the suggested dial and returns the result.
        """
        while not (suggestion := self.suggest_dial(trials)).final:
            trials.append(run_trial(suggestion))
        return suggestion

    def filter_eligible_trials(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the trials at dials up to `max_dial` and below every failure above dial 0."""
        failed_dial = find_lowest_failed_dial(trials)
        return [t for t in trials if t.dial <= self.max_dial and t.dial < failed_dial]

    def find_selectable_dials(self, trials: Sequence[Trial]) -> set[float]:
        """Return the eligible dials that break no constraint, with 0.

        If dial 0 exceeds a `max_violation_rate` and some of them exceed none, return only those.
        """
        compliance = assess_trials(trials)
        dials = {0.0, *(trial.dial for trial in self.filter_eligible_trials(trials))}
        compliant_dials = {*filter(compliance.is_compliant, dials)}
        if compliance.is_baseline_violating and compliant_dials:
            return compliant_dials
        return dials - {*compliance.breaches}


def assess_trials(trials: Sequence[Trial]) -> Compliance:
    """Return what the violation rates of the trials that did not fail imply."""
    return assess_compliance(trial.violations for trial in trials if not trial.failed)


def compute_mean_scores(trials: Sequence[Trial]) -> dict[float, float]:
    """Return the mean score of each dial, in the order first tried.

    A paired trial scores its improvement above the mean of dial 0, which it also implies.
    """
    scores, baseline = defaultdict(list), find_first_baseline(trials)
    if at_zero := [trial.score for trial in trials if trial.dial == 0]:
        baseline = fmean(at_zero)
    elif baseline is not None:
        scores[0.0].append(baseline)
    for trial in trials:
        is_unpaired = trial.improvement is None or baseline is None
        scores[trial.dial].append(trial.score if is_unpaired else baseline + trial.improvement)
    return {dial: fmean(dial_scores) for dial, dial_scores in scores.items()}


def find_first_baseline(trials: Sequence[Trial]) -> float | None:
    """Return the first score of dial 0, alone or in a paired trial, or None if there is none."""
    baselines = (t.baseline if t.dial else t.score for t in trials if not t.failed)
    return next((baseline for baseline in baselines if baseline is not None), None)


def find_lowest_failed_dial(trials: Sequence[Trial]) -> float:
    """Return the lowest dial above 0 at which the plant failed, or infinity.

    No dial at or above it is ever selected. Dial 0 is exempt, because it is the last fallback.
    """
    return min((t.dial for t in trials if t.failed and t.dial > 0), default=float("inf"))
