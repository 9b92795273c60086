"""Each dial's improvement and its interval, from the results of off-policy evaluation.

A dial's improvement is its mean reward minus that of dial 0, as a fraction of the magnitude of the
latter. Its interval adds the variation between models and between starts, the loss of dial 0
against the logged actions, and the error that all of the models share. For neural models that is
their error on held-out segments and a penalty for extrapolation. For an identified plant it is
calibrated on the field benchmark.
"""

from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.ope.results import DIALS, OPEResult

# All of these numbers were chosen empirically.

# The reward scale is at least the reward's standard deviation divided by this, in case the mean
# reward of dial 0 is near 0.
_MAX_STD_PER_REWARD_SCALE = 50

# The interval. The extrapolation penalty is a multiple of the estimate's magnitude.
_INTERVAL_STDS = 1.5  # Standard deviations of the variation between models and between starts.
_DISAGREEMENT_PER_PENALTY = 0.3  # The increase in ensemble disagreement that adds a multiple of 1.
_MAX_EXTRAPOLATION_PENALTY = 2  # Also the multiple if the model clips every rollout.

# The threshold that an improvement must exceed, at dial 0.5. It is the smaller of the next two,
# because a constant term in the reward inflates the reward scale.
_MIN_IMPROVEMENT = 0.02  # Fraction of the reward scale.
_MIN_IMPROVEMENT_STDS = 0.25  # Standard deviations of the logged reward.
_THRESHOLD_DIAL_OFFSET = 0.5  # The threshold is proportional to the dial plus this.

# The error that an identified plant's structure causes: a fraction of the estimate, plus a fraction
# of the reward scale at dial 1.
_STRUCTURAL_FRACTION, _STRUCTURAL_ERROR = 0.15, 0.03


class Estimates(NamedTuple):
    """The terms of the intervals. All but `reward_scale` are fractions of `reward_scale`.

    Attributes:
        improvement: [dials], the point estimate.
        sampling_error: [dials], from the variation between models and between starts.
        extrapolation_penalty: [dials], for rollouts that leave the region that the log covers.
        validation_error: The models' error in the mean reward of a held-out segment.
        clone_loss: The reward that dial 0 loses against the logged actions.
        threshold: [dials], the smallest improvement that counts. It rises with the dial.
        reward_scale: The magnitude of dial 0's mean reward in plant units, unless that is near 0.
    """

    improvement: np.ndarray
    sampling_error: np.ndarray
    extrapolation_penalty: np.ndarray
    validation_error: float
    clone_loss: float
    threshold: np.ndarray
    reward_scale: float

    @classmethod
    def from_result(cls, result: OPEResult, log: Log) -> Estimates:
        rollouts, validation = result.dial_rollouts, result.validation
        reward_std = float(log.rewards.std(dtype=float))
        scale = max(abs(rollouts.rewards[0].mean()), reward_std / _MAX_STD_PER_REWARD_SCALE) or 1
        improvements = (rollouts.rewards - rollouts.rewards[0]) / scale
        start_count = improvements.shape[2]
        by_model, by_start = improvements.mean(axis=2), improvements.mean(axis=1)
        improvement, baselines = by_model.mean(axis=1), rollouts.rewards[0].mean(axis=0)
        if result.is_replay and np.isclose(scale, abs(baselines.mean()), atol=0):
            # The delta method for a ratio: a part of the log with twice the cost and twice the
            # saving adds no uncertainty.
            by_start = by_start - np.outer(improvement, baselines / baselines.mean())
        variance = by_model.var(axis=1, ddof=1) + by_start.var(axis=1, ddof=1) / start_count

        sampling_error = _INTERVAL_STDS * variance**0.5
        min_improvement = min(_MIN_IMPROVEMENT, _MIN_IMPROVEMENT_STDS * reward_std / scale)
        deficits = rollouts.clone_deficits
        rollout_loss = deficits.mean() - deficits.std() / start_count**0.5
        if result.is_replay:
            # A constant term in the reward inflates the scale, but not the error.
            error = (
                _STRUCTURAL_ERROR
                * DIALS
                * min(reward_std / scale * 4, 1)
                * bool(result.corrected_actions)
            )
            sampling_error += _STRUCTURAL_FRACTION * abs(improvement) + error
            threshold, clone_loss = (
                np.full(len(DIALS), min_improvement),
                max(rollout_loss, 0) / scale,
            )
            return cls(improvement, sampling_error, 0 * DIALS, 0, clone_loss, threshold, scale)

        # Disagreement need not be lowest at dial 0, so its increase is measured from the running
        # minimum. An increase at one dial also counts against every higher dial.
        disagreement = np.cbrt(rollouts.disagreement.mean(axis=(1, 2)))
        increase = np.maximum.accumulate(disagreement - np.minimum.accumulate(disagreement))
        clipped_fraction = rollouts.clipped.mean(axis=(1, 2))
        penalty = (
            increase / _DISAGREEMENT_PER_PENALTY + _MAX_EXTRAPOLATION_PENALTY * clipped_fraction
        )

        errors = np.abs(validation.replayed_rewards.mean(axis=0) - validation.logged_rewards)
        errors = errors / scale
        # The clone's loss is estimated twice: on the held-out segments, and from the dial rollouts
        # less one standard error.
        segment_loss = (validation.replayed_rewards - validation.clone_rewards).mean()
        return cls(
            improvement,
            sampling_error,
            np.abs(improvement) * np.minimum(penalty, _MAX_EXTRAPOLATION_PENALTY),
            errors.mean() * (1 + 1 / len(errors) ** 0.5),
            max(segment_loss, rollout_loss, 0) / scale,
            (_THRESHOLD_DIAL_OFFSET + DIALS) * min_improvement,
            scale,
        )

    @property
    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds of the improvement, each [dials]."""
        half_width = self.sampling_error + self.validation_error
        low = self.improvement - half_width - self.extrapolation_penalty - self.clone_loss
        # Extrapolation does not raise the upper bound of an estimated loss.
        high = self.improvement + half_width + self.extrapolation_penalty * (self.improvement > 0)
        return low, high


def estimate_replay_improvement(
    rewards: np.ndarray, baselines: np.ndarray, log: Log
) -> tuple[float, float]:
    """Return the improvement over logged rewards, and the half width of its interval.

    Args:
        rewards: [models, blocks], the mean rewards in a replay on identified plants.
        baselines: [blocks], the logged mean rewards of the same rows.
        log: The training log.
    """
    reward_std = float(log.rewards.std(dtype=float))
    scale = max(abs(baselines.mean()), reward_std / _MAX_STD_PER_REWARD_SCALE) or 1
    improvements = (rewards - baselines) / scale
    by_model, by_block = improvements.mean(axis=1), improvements.mean(axis=0)
    variance = by_model.var(ddof=1) + by_block.var(ddof=1) / len(by_block)
    error = _STRUCTURAL_FRACTION * abs(by_model.mean())
    error += _STRUCTURAL_ERROR * min(reward_std / scale * 4, 1)
    return float(by_model.mean()), float(_INTERVAL_STDS * variance**0.5 + error)
