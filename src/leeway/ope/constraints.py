"""Compares each dial's violation rates with those that the task's constraints permit."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from leeway.data.log import Log
from leeway.ope.results import DIALS, OPEResult
from leeway.runs.assessment import ViolationEstimate

_RESERVE_FRACTION = 0.5  # Of a permitted rate. Chosen empirically.


class ConstraintCheck(NamedTuple):
    """The violation rates of a controller. Every array is empty for a task with no constraint.

    Attributes:
        log: The training log.
        rates: [dials, constraints], estimated.
        logged_rates: [constraints], like the next.
        permitted_rates: The task's `max_violation_rate`.
    """

    log: Log
    rates: np.ndarray
    logged_rates: np.ndarray
    permitted_rates: np.ndarray

    @classmethod
    def from_result(cls, result: OPEResult, log: Log) -> Self:
        permitted = np.array([x.max_violation_rate for x in log.task.constraints.values()])
        if not len(permitted):
            return cls(log, np.zeros((len(DIALS), 0)), permitted, permitted)
        assert result.violation_rates is not None
        return cls(log, result.violation_rates, log.violations.mean(axis=0), permitted)

    @property
    def is_met(self) -> np.ndarray:
        """[dials, constraints]."""
        return self.rates <= self.permitted_rates

    @property
    def is_acceptable(self) -> np.ndarray:
        """[dials]. A constraint that no dial meets may be violated as often as in the log."""
        is_tolerated = ~self.is_met.any(axis=0) & (self.rates <= self.logged_rates)
        return (self.is_met | is_tolerated).all(axis=1)

    @property
    def has_reserve(self) -> np.ndarray:
        """[dials], whether every rate is far below the permitted one, or at most that of dial 1.

        Only dial 1 is trained on changed plants, so a blend that barely meets a rate has no margin.
        """
        max_rates = np.maximum(self.rates[-1], _RESERVE_FRACTION * self.permitted_rates)
        return (self.rates <= max_rates).all(axis=1)

    @property
    def is_newly_met(self) -> np.ndarray:
        """[dials], whether it meets a constraint that both the log and dial 0 violate."""
        is_violated = ~self.is_met[0] & (self.logged_rates > self.permitted_rates)
        return (self.is_met & is_violated).any(axis=1)

    def build_estimates(self) -> list[ViolationEstimate]:
        return [
            ViolationEstimate(
                name=name,
                rule=constraint.rule,
                max_violation_rate=constraint.max_violation_rate,
                logged_rate=logged_rate,
                rates=rates.tolist(),
            )
            for (name, constraint), logged_rate, rates in zip(
                self.log.task.constraints.items(), self.logged_rates, self.rates.T, strict=True
            )
        ]

    def describe_dial(self, index: int) -> Iterator[str]:
        """Yield a sentence on each constraint at `DIALS[index]`."""
        for estimate, is_met in zip(self.build_estimates(), self.is_met.T, strict=True):
            outcome = "met" if is_met[index] else "not met" if is_met.any() else "met at no dial"
            yield (
                f"The constraint {estimate.name} ({estimate.rule}) is {outcome}: at dial "
                f"{DIALS[index]:g} it is violated in an estimated {estimate.rates[index]:.2%} of "
                f"the periods, against {estimate.logged_rate:.2%} in the log and "
                f"{estimate.max_violation_rate:.2%} permitted."
            )
