"""A dial's measured saving, with an interval that holds however the search chose and stopped.

The error rate is spent in advance over every interval that a search could report: by the order in
which a dial was first tried, and then by the number of its trials. Each interval is a Student t
interval of a fixed number of trials, so by the union bound all of them hold at once. The intervals
of one dial's paired trials are nested, which `group_sequential.py` uses to narrow them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leeway.tuning.group_sequential import compute_nominal_probability
from leeway.tuning.strategy import Trial

_TAIL_PROBABILITY = 0.05  # On each side, over a whole search.
# How many dials, and how many trials of each, get an equal share of it. A repeat on a simulated
# plant is rare. Chosen empirically.
_DIAL_COUNT, _PAIRED_TRIAL_COUNT, _SIMULATED_TRIAL_COUNT = 2, 7, 1
_MAX_NESTED_COUNT = 20  # Bounds the computation. Later trials of a dial get only their own share.


@dataclass(frozen=True)
class Saving:
    """The improvement of `dial` over dial 0, in the unit of the scores.

    Attributes:
        dial: The dial that was measured.
        estimate: Its mean score minus that of dial 0.
        low: The lower bound of a 90% interval.
        high: The upper bound.
        baseline: The mean score of dial 0 in the same trials.
        better: `low` is above 0.
    """

    dial: float
    estimate: float
    low: float
    high: float
    baseline: float
    better: bool

    def describe(self) -> str:
        """Return one or two sentences for the operator."""
        estimate, low, high = (
            f"{x / abs(self.baseline):+.1%}" if self.baseline else f"{x:+.3g}"
            for x in (self.estimate, self.low, self.high)
        )
        kind = "cost" if self.baseline < 0 else "reward"
        unit = f" of dial 0's {kind} of {abs(self.baseline):.3g}" if self.baseline else ""
        conclusion = " The trials do not show that it is better." if not self.better else ""
        return (
            f"The measured saving at dial {self.dial:g} is {estimate}{unit}, with a 90% interval "
            f"of {low} to {high}.{conclusion}"
        )


class _PooledMean(NamedTuple):
    mean: float
    variance: float
    degrees_of_freedom: float


def measure_saving(trials: Sequence[Trial], dial: float, episodes: int | None) -> Saving | None:
    """Return the saving at `dial`, or None if its trials have no standard error.

    Args:
        trials: All trials of the search, in order.
        dial: The dial to measure. At 0 there is no saving.
        episodes: The episodes in each trial on a simulated plant. None for paired trials.
    """
    measured = [t for t in trials if t.error is not None and not t.failed]
    at_dial = [trial for trial in measured if trial.dial == dial]
    if not (dial and at_dial):
        return None
    dial_index = [*dict.fromkeys(t.dial for t in trials if t.dial)].index(dial)
    probability = _TAIL_PROBABILITY * _compute_share(dial_index, _DIAL_COUNT)
    if episodes is None:
        counts = [trial.pairs or 0 for trial in at_dial]
        pooled = _pool_trials(at_dial, [t.improvement for t in at_dial], counts)
        baseline = np.average([t.baseline or 0 for t in at_dial], weights=counts)
        shares = [probability * _compute_share(i, _PAIRED_TRIAL_COUNT) for i in range(len(counts))]
        probability = shares[-1]
        if len(shares) <= _MAX_NESTED_COUNT:
            probability = compute_nominal_probability((*counts,), (*shares,))
    elif at_zero := [trial for trial in measured if not trial.dial]:
        pooled, zero = (
            _pool_trials(group, [t.score for t in group], [episodes] * len(group))
            for group in (at_dial, at_zero)
        )
        degrees = min(pooled.degrees_of_freedom, zero.degrees_of_freedom)
        pooled = _PooledMean(pooled.mean - zero.mean, pooled.variance + zero.variance, degrees)
        baseline = zero.mean
        for group in (at_dial, at_zero):
            probability *= _compute_share(len(group) - 1, _SIMULATED_TRIAL_COUNT)
    else:
        return None
    from scipy.special import stdtrit  # Slow to import, and typed scores do without it.

    half_width = float(-stdtrit(pooled.degrees_of_freedom, probability) * pooled.variance**0.5)
    low, high = pooled.mean - half_width, pooled.mean + half_width
    return Saving(dial, pooled.mean, low, high, float(baseline), low > 0)


def _compute_share(index: int, equal_count: int) -> float:
    """Return term `index` of a series that sums to 1, and starts with `equal_count` equal terms."""
    excess = max(index - equal_count + 1, 0)
    return 1 / ((equal_count + 1) * max(excess * (excess + 1), 1))


def _pool_trials(trials: Sequence[Trial], means: Sequence, counts: Sequence[int]) -> _PooledMean:
    """Average `means` by their sample `counts`, with Satterthwaite's degrees of freedom.

    Inverse-variance weights would be biased, because a trial with an upset has both a lower mean
    and a larger error.
    """
    weights, degrees = np.divide(counts, sum(counts)), np.subtract(counts, 1)
    variances = np.square(weights * [trial.error or 0.0 for trial in trials])
    shares = variances / variances.sum() if variances.any() else weights
    return _PooledMean(
        float(weights @ means), float(variances.sum()), float(1 / (shares**2 / degrees).sum())
    )
