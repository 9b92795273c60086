"""Counts the violations of a task's constraints in trials, and finds the dials that they exclude.

A dial breaks a constraint if its pooled violation rate exceeds `max_violation_rate`. Where dial 0
exceeds that too, a dial need only be no worse than dial 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from leeway.data.task import Task

_BATCH_COUNT = 8  # Violations come in bursts, so a rate's standard error is from batch means.
_SIGNIFICANCE_STDS = 2


@dataclass(frozen=True)
class ViolationRate:
    """One constraint at one dial in one trial.

    Attributes:
        constraint: Its name in the task.
        max_rate: Its `max_violation_rate`.
        rate: The fraction of the rows at `dial` that violate it.
        error: The standard error of `rate`.
        rows: The number of those rows.
        dial: The trial's dial or, for the other half of a paired trial, 0.
    """

    constraint: str
    max_rate: float
    rate: float
    error: float
    rows: int
    dial: float


@dataclass(frozen=True)
class Compliance:
    """What the violation rates of a search's trials imply.

    Attributes:
        breaches: A sentence for each dial above 0 that breaks a constraint.
        ceiling: The lowest of those that does so significantly, and is above all compliant dials.
        excesses: For each dial, the largest excess of a rate over its `max_rate`, or 0.
        is_baseline_violating: Dial 0 exceeds a `max_rate` significantly.
    """

    breaches: dict[float, str]
    ceiling: float
    excesses: dict[float, float]
    is_baseline_violating: bool

    def is_compliant(self, dial: float) -> bool:
        """Return whether `dial` was measured, and is within every `max_rate`."""
        return self.excesses.get(dial) == 0

    def is_newly_compliant(self, dial: float) -> bool:
        """Return whether `dial` is compliant, and dial 0 clearly is not."""
        return self.is_baseline_violating and self.is_compliant(dial)


class _PooledRate(NamedTuple):
    rate: float
    error: float
    max_rate: float


def measure_violation_rates(
    task: Task, violations: np.ndarray, dial: float
) -> tuple[ViolationRate, ...]:
    """Return each constraint's rate from `violations` [rows, constraints], in time order."""
    batches = np.array_split(violations, min(_BATCH_COUNT, len(violations)))
    errors = np.std([x.mean(axis=0) for x in batches], axis=0) / max(len(batches) - 1, 1) ** 0.5
    columns = task.constraints.items(), violations.mean(axis=0).tolist(), errors.tolist()
    return tuple(
        ViolationRate(name, constraint.max_violation_rate, rate, error, len(violations), dial)
        for (name, constraint), rate, error in zip(*columns, strict=True)
    )


def assess_compliance(trial_rates: Iterable[Sequence[ViolationRate]]) -> Compliance:
    """Pool the rates of each dial and constraint over `trial_rates`, which has an item a trial."""
    groups, paired_baselines = defaultdict(list), defaultdict(list)
    for rates in trial_rates:
        for x in rates:
            groups[x.dial, x.constraint].append(x)
            if not x.dial and (candidate := max(other.dial for other in rates)):
                paired_baselines[candidate, x.constraint].append(x)
    breaches, significant_dials, excesses = {}, [], defaultdict(float)
    is_baseline_violating = False
    for (dial, name), group in groups.items():
        rate, error, max_rate = _pool_rates(group)
        excesses[dial] = max(excesses[dial], rate - max_rate)
        if not dial:
            is_baseline_violating |= rate - max_rate > _SIGNIFICANCE_STDS * error
            continue
        baselines = paired_baselines.get((dial, name)) or groups.get((0.0, name))
        limit, reference = max_rate, f"its max_violation_rate of {100 * max_rate:g}%"
        if baselines and (baseline := _pool_rates(baselines)).rate > max_rate:
            error = float(np.hypot(error, baseline.error))
            limit, reference = baseline.rate + error, f"{100 * baseline.rate:.3g}% at dial 0"
        if rate > limit:
            breaches[dial] = (
                f"Dial {dial:g} is not chosen: it violated {name} in {100 * rate:.3g}% of its "
                f"rows, against {reference}."
            )
            if rate - limit > _SIGNIFICANCE_STDS * error:
                significant_dials.append(dial)
    highest_compliant = max((dial for dial, excess in excesses.items() if not excess), default=0)
    ceiling = min((x for x in significant_dials if x > highest_compliant), default=float("inf"))
    return Compliance(breaches, ceiling, dict(excesses), is_baseline_violating)


def _pool_rates(group: Sequence[ViolationRate]) -> _PooledRate:
    weights = np.divide([x.rows for x in group], sum(x.rows for x in group))
    rate, error = weights @ [x.rate for x in group], weights * [x.error for x in group]
    # Rounding keeps a rate that equals `max_rate` from exceeding it.
    return _PooledRate(round(float(rate), 12), float(np.linalg.norm(error)), group[0].max_rate)
