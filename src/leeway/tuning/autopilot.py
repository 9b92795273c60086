"""The default search: Bayesian optimization with a cost-aware knowledge gradient.

It proposes the trial whose value of information most exceeds its expected cost, among those that
are unlikely to lose. When no trial has a sufficient net value it stops or, after paired trials,
repeats the best dial until its saving is significant.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leeway.tuning.gaussian_process import sample_posterior
from leeway.tuning.saving import Saving, measure_saving
from leeway.tuning.strategy import (
    UNSAFE_REASON,
    EndCode,
    Forecast,
    Strategy,
    Suggestion,
    Trial,
    assess_trials,
    compute_mean_scores,
    find_first_baseline,
    find_lowest_failed_dial,
)

# These constants were chosen on synthetic curves and on the studies of the default method, and not
# on the curves that benchmarks/searches.py reports.
_DIAL_GRID = np.linspace(0, 1, 21)
_FIRST_STEP = 0.05  # Dial units, without a verdict. It is fixed, because one score has no scale.
# Dial units above the highest tried dial, at the default budget: while the score still rises, and
# once it has leveled off. A smaller budget lengthens every step in proportion, up to the third.
_RISING_STEP, _LEVEL_STEP, _MAX_STEP = 0.3, 0.15, 0.35
# The step before any improvement, which is interpolated between these highest tried dials.
_FLAT_DIALS, _FLAT_STEPS = (0.05, 0.15, 0.3, 0.5), (0.1, 0.15, 0.2, 0.25)
_RISING_STDS = 1.5  # Posterior standard deviations of an improvement that counts as a rise.
_DIP_DIAL_RANGE = 0.1, 0.3  # A dip shows by the first dial, and is followed up to the second.
# A dip is within this fraction of the magnitude of dial 0's score, or these standard errors.
_MAX_DIP_DEPTH, _MAX_DIP_STDS = 0.1, 5
_MAX_DIP_GROWTH = 2  # Of the loss at the highest tried dial, over that at the lowest.
_MIN_SLOPE_FRACTION = 0.85  # Of the mean slope from dial 0, above which the score is still rising.
_MAX_LOSS_PROBABILITY = 0.25  # Of a loss beyond the noise, in a proposed trial.
_START_GAIN_FRACTION = 0.75  # Of the verdict's gain at its recommended dial, for the first step.
_HORIZON_BUDGETS = 5  # Multiples of the budget for which the selected dial is expected to run.
_LOSS_WEIGHT = 10  # Of a loss against the logged policy, relative to a missed improvement.
_SIGNIFICANCE_STDS = 3  # Posterior standard deviations at which a difference is not noise.
_NOISE_MARGIN_STDS = 2  # Noise standard deviations at which a difference is beyond the noise.
_MIN_NET_VALUE_FRACTION = 0.05  # Of one trial's improvement at the best dial, or of the noise.
_NEAR_BEST_FRACTION = 0.8  # Of the best expected improvement. Paired trials stay at such a dial.
_MIN_SAVING = 0.02  # Of the score of dial 0, as in the verdict. A smaller one is not sought.
_OUTCOME_COUNT = 8  # Equally likely simulated outcomes of a trial. Must divide the sample count.
_DIP_REASON = "A higher dial, because the small loss so far may be a dip. This trial may also lose."


class _Posterior(NamedTuple):
    """The belief about the improvement on dial 0, in the unit of the scores."""

    dials: np.ndarray  # [dials]: the candidates, ascending from 0.
    tried_indices: np.ndarray  # Of the tried dials below `_find_ceiling`, ascending from 0.
    best_index: int  # Of the dial to select.
    near_best_index: int | None  # Of the longest tried dial that is nearly the best of all.
    samples: np.ndarray  # [samples, dials]
    means: np.ndarray  # [dials]
    noise_stds: np.ndarray  # [samples]: of a further trial's score.

    @property
    def is_significant(self) -> np.ndarray:
        """[tried dials], whether the improvement differs clearly from 0."""
        stds = self.samples[:, self.tried_indices].std(axis=0)
        return np.abs(self.means[self.tried_indices]) > _SIGNIFICANCE_STDS * stds

    @property
    def loss_probabilities(self) -> np.ndarray:
        """[dials], of a loss that exceeds the noise."""
        return (self.samples < -_NOISE_MARGIN_STDS * self.noise_stds.mean()).mean(axis=0)


class Autopilot(Strategy):
    default_budget = 10

    def propose_dial(self, trials: Sequence[Trial]) -> Suggestion | str:
        completed = [trial for trial in trials if not trial.failed]
        if sum(trial.dial == 0 and trial.failed for trial in trials) > 1:
            return Suggestion(self.select_dial(trials), UNSAFE_REASON, True, EndCode.UNSAFE)
        if find_first_baseline(trials) is None:
            return Suggestion(
                0.0, "Dial 0 imitates the logged policy, and gives the baseline score."
            )
        if not any(trial.dial for trial in completed):
            return self._propose_start(find_lowest_failed_dial(trials))
        scores = compute_mean_scores(completed)
        is_noise_unknown = len(scores) == len(completed) and all(x.error is None for x in completed)
        if is_noise_unknown and max(x for dial, x in scores.items() if dial) < scores[0]:
            return Suggestion(0.0, "Dial 0 again, to tell whether that loss was more than noise.")
        ceiling = _find_ceiling(trials)
        if dial := self._find_dial_toward_compliance(trials, ceiling):
            return Suggestion(dial, "A higher dial, because it may meet the constraints.")
        posterior = self._compute_posterior(trials)
        if _may_be_in_dip(posterior, completed):
            index = self._find_reachable_indices(posterior, ceiling)[-1]
            if index > posterior.tried_indices[-1]:
                return Suggestion(float(posterior.dials[index]), _DIP_REASON)
        proposal = self._propose_from_posterior(trials, posterior, ceiling)
        if isinstance(proposal, str) and not posterior.best_index:
            # If the verdict's dial has lost, the low dials that it skipped may still gain.
            dial = self._get_first_step(ceiling)
            if 0 < dial < min(trial.dial for trial in trials if trial.dial):
                return Suggestion(dial, _explain_first_step(dial))
        return proposal

    def _propose_from_posterior(
        self, trials: Sequence[Trial], posterior: _Posterior, ceiling: float
    ) -> Suggestion | str:
        completed = [trial for trial in trials if not trial.failed]
        indices = self._find_reachable_indices(posterior, ceiling)
        allowed_indices = indices[posterior.loss_probabilities[indices] <= _MAX_LOSS_PROBABILITY]
        is_paired, counts = completed[-1].is_paired, Counter(trial.dial for trial in completed)
        # A paired trial includes dial 0. A further one adds little once it is the most repeated.
        if is_paired or counts[0.0] > max(count for dial, count in counts.items() if dial):
            allowed_indices = allowed_indices[1:]
        if is_paired and (dial := self._find_dial_to_confirm(trials, posterior, ceiling)):
            return Suggestion(
                dial, "The verdict recommends this dial, and its saving is not yet known."
            )
        allowed_indices = _narrow_flat_candidates(posterior, allowed_indices, counts)
        horizon = _HORIZON_BUDGETS * max(self.budget, self.default_budget) - len(trials) - 1
        net_values = _compute_net_values(posterior, allowed_indices, horizon)
        best_mean = posterior.means[posterior.best_index]
        min_net_value = _MIN_NET_VALUE_FRACTION * max(best_mean, posterior.noise_stds.mean())
        # One noisy trial is seldom decisive, so its net value alone would stop the search too soon.
        is_finished = not len(allowed_indices) or (
            bool(posterior.is_significant.any() and net_values.max() <= min_net_value)
        )
        if is_paired and (dial := _find_unconfirmed_dial(trials, posterior, is_finished)):
            return Suggestion(dial, "A longer repeat, to measure the saving more closely.")
        if is_finished:
            return "No further trial is worth its expected cost."
        next_index = allowed_indices[net_values.argmax()]
        reason = _explain_proposal(next_index, posterior, ceiling)
        return Suggestion(float(posterior.dials[next_index]), reason)

    def select_dial(self, trials: Sequence[Trial]) -> float:
        """Return the tried dial with the best posterior mean, or 0 if there is no baseline."""
        if find_first_baseline(trials) is None:
            return 0.0
        posterior = self._compute_posterior(trials)
        return float(posterior.dials[posterior.best_index])

    def _propose_start(self, failed_dial: float) -> Suggestion | str:
        start_dial = min(_find_start_dial(self.forecast), self.max_dial)
        if start_dial and failed_dial > 1:
            start_dial = max(start_dial, self.min_positive_dial)
            return Suggestion(start_dial, "The verdict estimates a gain here.")
        dial = self._get_first_step(failed_dial)
        if not 0 < dial < failed_dial:
            return "No dial above 0 is within the limits."
        return Suggestion(dial, _explain_first_step(dial))

    def _get_first_step(self, ceiling: float) -> float:
        return max(min(_FIRST_STEP, round(ceiling / 2, 2), self.max_dial), self.min_positive_dial)

    def _find_dial_toward_compliance(self, trials: Sequence[Trial], ceiling: float) -> float | None:
        """Return the next dial, if all so far exceed a violation rate that falls with the dial."""
        compliance = assess_trials(trials)
        excesses, highest_dial = compliance.excesses, max(compliance.excesses, default=0.0)
        dial = round(
            min(highest_dial + _LEVEL_STEP, self.max_dial, (highest_dial + ceiling) / 2), 2
        )
        is_falling = all(
            excesses[highest_dial] < x for d, x in excesses.items() if d < highest_dial
        )
        is_needed = compliance.is_baseline_violating and all(excesses.values())
        is_in_range = 0 < highest_dial < dial and self.min_positive_dial <= dial <= self.max_dial
        return dial if is_needed and is_falling and is_in_range else None

    def _find_dial_to_confirm(
        self, trials: Sequence[Trial], posterior: _Posterior, ceiling: float
    ) -> float | None:
        """Return the verdict's dial, until paired trials show its saving or make one unlikely.

        A saving is measured at one dial, so trials that spread over similar ones would delay it.
        """
        dial = min(self.forecast.recommended_dial, self.max_dial) if self.forecast else 0.0
        index = np.abs(posterior.dials - dial).argmin()
        if not (dial and self.min_positive_dial <= dial and ceiling > 1):
            return None
        if posterior.loss_probabilities[index] > _MAX_LOSS_PROBABILITY:
            return None
        saving = measure_saving(trials, dial, None)
        return dial if saving is None or _is_undecided(saving) else None

    def _compute_posterior(self, trials: Sequence[Trial]) -> _Posterior:
        # A failed trial's score covers a truncated run, so only the failure counts.
        completed = [trial for trial in trials if not trial.failed]
        # One dial represents each hundredth, which bounds the cost for any number of trials.
        candidates = [*_DIAL_GRID.round(2), self.max_dial, *(trial.dial for trial in completed)]
        selectable, ceiling = self.find_selectable_dials(trials), _find_ceiling(trials)
        eligible = [0.0, *(t.dial for t in self.filter_eligible_trials(trials) if t.dial < ceiling)]
        by_hundredth = {
            np.ceil(round(100 * dial, 6)): dial
            for dial in [*candidates, *eligible, *filter(selectable.__contains__, eligible)]
        }
        dials = np.sort(list(by_hundredth.values()))
        tried_indices = np.flatnonzero(np.isin(dials, eligible))
        samples, noise_stds = sample_posterior(completed, dials, self.forecast)
        means, scores = samples.mean(axis=0), compute_mean_scores(completed)
        # The posterior alone favors high dials, so a dial must also have measured above dial 0.
        # That does not apply if dial 0 is excluded for its violations.
        qualified = [
            index
            for index in tried_indices
            if dials[index] in selectable
            and (index == 0 or 0 not in selectable or scores[dials[index]] > scores[0])
        ]
        best_index = int(max(qualified, key=lambda index: means[index]))
        # A saving is measured at one dial, so paired trials must not spread over similar ones.
        is_in_range = (dials <= self.max_dial) & (dials < ceiling)
        min_mean = _NEAR_BEST_FRACTION * means[is_in_range].max()
        near_best_index = max(
            (int(i) for i in tried_indices if dials[i] in selectable and means[i] > min_mean),
            key=lambda i: (sum(t.pairs or 0 for t in completed if t.dial == dials[i]), means[i]),
            default=None,
        )
        if near_best_index is not None and near_best_index in qualified:
            best_index = near_best_index
        return _Posterior(
            dials, tried_indices, best_index, near_best_index, samples, means, noise_stds
        )

    def _find_reachable_indices(self, posterior: _Posterior, ceiling: float) -> np.ndarray:
        """Return the ascending indices, from 0, of the dials within the limits and one step."""
        dials = posterior.dials
        highest_dial = dials[posterior.tried_indices[-1]]
        max_step = _compute_max_step(posterior, self.budget)
        upper_bound = min(highest_dial + max_step, (highest_dial + ceiling) / 2)
        if self.min_positive_dial < ceiling:
            upper_bound = max(upper_bound, self.min_positive_dial)
        is_in_range = (self.min_positive_dial <= dials) & (dials <= self.max_dial)
        return np.flatnonzero((dials == 0) | (is_in_range & (dials <= upper_bound + 1e-9)))


def _find_start_dial(forecast: Forecast | None) -> float:
    """Return the lowest dial with most of the estimated gain of the recommended one, or 0."""
    if forecast is None or not forecast.recommended_dial:
        return 0.0
    recommended_gain = np.interp(forecast.recommended_dial, forecast.dials, forecast.gains)
    is_enough = np.array(forecast.gains) >= _START_GAIN_FRACTION * recommended_gain
    return min(forecast.dials[is_enough.argmax()], forecast.recommended_dial)


def _find_unconfirmed_dial(
    trials: Sequence[Trial], posterior: _Posterior, is_finished: bool
) -> float | None:
    """Return the dial that is likely to be selected, unless its saving is shown or ruled out."""
    index = posterior.best_index if is_finished else posterior.near_best_index
    saving = measure_saving(trials, float(posterior.dials[index or 0]), None)
    return saving.dial if saving and _is_undecided(saving) else None


def _is_undecided(saving: Saving) -> bool:
    return not saving.better and saving.high > _MIN_SAVING * abs(saving.baseline)


def _find_ceiling(trials: Sequence[Trial]) -> float:
    """Return the lowest dial that failed or clearly broke a constraint, or infinity."""
    return min(find_lowest_failed_dial(trials), assess_trials(trials).ceiling)


def _compute_max_step(posterior: _Posterior, budget: int) -> float:
    """Return how far above the highest tried dial a trial may be.

    The score drops abruptly where the policy starts to exploit its model's errors, usually after
    the real improvement has leveled off. So steps are long only while the score still rises. Before
    any improvement, they grow with the range that has proved harmless.
    """
    indices = posterior.tried_indices[-2:]
    dials, means = posterior.dials[indices], posterior.means[indices]
    is_rising = (
        means[-1] > _RISING_STDS * posterior.samples[:, indices[-1]].std()
        and np.diff(means)[0] / np.diff(dials)[0] >= _MIN_SLOPE_FRACTION * means[-1] / dials[-1]
    )
    if is_rising:
        step = _RISING_STEP
    elif (posterior.means[posterior.tried_indices[posterior.is_significant]] > 0).any():
        step = _LEVEL_STEP
    else:
        step = float(np.interp(dials[-1], _FLAT_DIALS, _FLAT_STEPS))
    return min(step * max(Autopilot.default_budget / budget, 1), _MAX_STEP)


def _may_be_in_dip(posterior: _Posterior, completed: Sequence[Trial]) -> bool:
    """Return whether the tried dials show a small loss that begins at once and does not grow.

    A blend that is mostly dial 0 can be worse than either end. A decline instead deepens with the
    dial, and an abrupt drop spares the first step.
    """
    indices = posterior.tried_indices[1:]
    dials, losses = posterior.dials[indices], -posterior.means[indices]
    max_loss = max(
        _MAX_DIP_DEPTH * abs(compute_mean_scores(completed)[0]),
        _MAX_DIP_STDS * np.median([trial.error or 0 for trial in completed]),
    )
    return bool(
        len(indices)
        and posterior.loss_probabilities[indices[0]] > _MAX_LOSS_PROBABILITY
        and dials[0] <= _DIP_DIAL_RANGE[0]
        and dials[-1] <= _DIP_DIAL_RANGE[1]
        and losses.min() > 0
        and losses.max() <= max_loss
        and losses[-1] <= _MAX_DIP_GROWTH * losses[0]
    )


def _narrow_flat_candidates(
    posterior: _Posterior, indices: np.ndarray, counts: Counter[float]
) -> np.ndarray:
    """Return the one of `indices` that crosses a flat range soonest, or all if it is not flat.

    The prior's scale is then that of the noise, so it underestimates the value of a late rise.

    Args:
        posterior: The belief.
        indices: Of the allowed dials, ascending.
        counts: The completed trials of each dial.
    """
    highest_index = posterior.tried_indices[-1]
    is_flat = not posterior.is_significant.any() and (
        posterior.means[posterior.best_index] < posterior.noise_stds.mean()
    )
    if not (is_flat and len(indices)):
        return indices
    if indices[-1] > highest_index:
        return indices[-1:]
    if posterior.loss_probabilities[highest_index:][:2].max() <= _MAX_LOSS_PROBABILITY:
        return indices  # A limit ends the range, and not a possible loss.
    # Trials at both ends show whether the highest dial's low score was noise.
    is_baseline_next = counts[0.0] <= counts[posterior.dials[highest_index]]
    return indices[:1] if is_baseline_next and not indices[0] else indices[-1:]


def _compute_net_values(posterior: _Posterior, indices: np.ndarray, horizon: int) -> np.ndarray:
    """Return the value of information minus the cost of a trial at each of `indices`.

    Args:
        posterior: Its samples are binned by simulated score, and each bin selects its best dial.
        indices: Of the candidate dials.
        horizon: The number of trials for which the selected dial will run.
    """
    samples, tried = posterior.samples, posterior.samples[:, posterior.tried_indices]
    noise = np.random.default_rng(2).normal(0, posterior.noise_stds)
    lookahead_values = np.empty(len(indices))
    for position, index in enumerate(indices):
        # Improvements are relative to dial 0, so a trial at dial 0 shifts all the others.
        outcomes = samples[:, index] if index else -tried.mean(axis=1)
        by_outcome = np.vstack([tried.T, samples[:, index]]).take(np.argsort(outcomes + noise), 1)
        bins = by_outcome.reshape(len(by_outcome), _OUTCOME_COUNT, -1)
        lookahead_values[position] = bins.mean(axis=2).max(axis=0).mean()
    best_mean = posterior.means[posterior.best_index]
    expected_losses = np.maximum(-samples[:, indices], 0).mean(axis=0)
    costs = best_mean - posterior.means[indices] + _LOSS_WEIGHT * expected_losses
    # The lookahead may select any tried dial, so its reference must too, or a repeat always pays.
    return horizon * (lookahead_values - tried.mean(axis=0).max()) - costs


def _explain_first_step(dial: float) -> str:
    if dial > _FIRST_STEP:
        return "The lowest dial above 0 that the verdict allows."
    return "A small step, to measure the sensitivity to the dial."


def _explain_proposal(next_index: int, posterior: _Posterior, ceiling: float) -> str:
    """Return the one-line reason for a trial at the dial with index `next_index`."""
    dials, tried_indices, means = posterior.dials, posterior.tried_indices, posterior.means
    best_index = posterior.best_index
    highest_index, margin = tried_indices[-1], _NOISE_MARGIN_STDS * posterior.noise_stds.mean()
    if next_index in tried_indices:
        reason = "A repeat, because noise hides which dial is best"
    elif next_index > highest_index and ceiling <= 1:
        reason = f"A higher dial, with a margin to the failure or violation at {ceiling:g}"
    elif next_index > highest_index and means[highest_index] > margin:
        reason = f"A higher dial, because {dials[highest_index]:g} still scores above dial 0"
    elif next_index > highest_index:
        reason = "A higher dial, to explore beyond a range with no significant improvement"
    elif means[highest_index] < min(0, means[best_index] - margin):
        reason = f"A lower dial, because the score drops at {dials[highest_index]:g}"
    else:
        reason = f"Between tried dials, to improve on {dials[best_index]:g}"
    return (
        f"{reason}. Expected improvement {means[next_index]:.2g}; "
        f"{posterior.loss_probabilities[next_index]:.0%} chance of a loss beyond the noise."
    )
