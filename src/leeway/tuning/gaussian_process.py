"""Gaussian process regression of the return curve, under the mixture of `curve_prior.py`.

Given a component the curve is Gaussian, so its marginal likelihood and its posterior are exact.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from leeway.tuning.curve_prior import sample_prior
from leeway.tuning.strategy import Forecast, Trial

_SAMPLE_COUNT = 1024
# Chosen empirically. The first two are in units of the score scale.
_OFFSET_STD = 30.0  # A diffuse prior on the score of dial 0.
_MIN_NOISE_STD = 1e-3
_FORECAST_SCALE_FRACTION = 0.5  # Centers the prior's range of amplitudes on the verdict's gain.
_SCALE_STDS = 2  # Standard errors of an improvement that are attributed to noise.
_MIN_ERROR_FRACTION = 0.5  # Of the median standard error.


class PosteriorSamples(NamedTuple):
    """Samples of the return curve, in the unit of the scores."""

    improvements: np.ndarray  # [samples, dials]: the true score minus that of the first dial.
    noise_stds: np.ndarray  # [samples]: the standard deviation of a further trial's score.


def sample_posterior(
    trials: Sequence[Trial], dials: np.ndarray, forecast: Forecast | None = None
) -> PosteriorSamples:
    """Sample return curves from the posterior, with a fixed seed.

    Args:
        trials: At least one trial. The offset and the unit of the scores do not matter.
        dials: Ascending evaluation points [dials]. Each trial is assigned to the nearest one.
        forecast: The verdict's curve, if there is one.

    Returns:
        `_SAMPLE_COUNT` equally weighted samples.
    """
    prior = sample_prior(tuple(dials.tolist()), forecast)
    is_paired = np.array([trial.is_paired for trial in trials])
    scores = np.array([t.score if t.improvement is None else t.improvement for t in trials], float)
    scores[~is_paired] -= scores[~is_paired][:1]
    errors = [trial.error for trial in trials if trial.error is not None]
    score_scale = max(np.ptp([*scores, 0]), *errors, 0) or 1
    if forecast and is_paired.any():
        score_scale = _compute_forecast_scale(trials, forecast) or score_scale
    scores /= score_scale

    noise_stds = np.column_stack(
        [
            prior.noise_stds
            if error is None
            else np.full_like(prior.noise_stds, max(error / score_scale, _MIN_NOISE_STD))
            for error in _bound_errors(trials)
        ]
    )

    # Trials of one dial and kind are pooled by inverse-variance weighting. Their residuals about
    # the pooled score also enter the likelihood.
    dial_indices = np.abs(np.subtract.outer([t.dial for t in trials], dials)).argmin(axis=1)
    keys, group_indices = np.unique(2 * dial_indices + is_paired, return_inverse=True)
    observed_indices, is_group_paired = np.divmod(keys, 2)
    identity = np.eye(len(keys))
    membership = identity[group_indices]
    pooled_variances = 1 / (noise_stds**-2 @ membership)
    pooled_scores = pooled_variances * ((scores / noise_stds**2) @ membership)
    group_residuals = (scores - pooled_scores[:, group_indices]) / noise_stds
    group_deviance = np.square(group_residuals) + 2 * np.log(noise_stds)

    # The deviance is -2 log(marginal likelihood), up to a constant.
    observed_factors = prior.factors[:, observed_indices]
    offset_factors = _OFFSET_STD * (1 - is_group_paired)  # A paired trial cancels the offset.
    covariance = observed_factors @ observed_factors.mT + pooled_variances[:, None] * identity
    covariance += np.outer(offset_factors, offset_factors)
    precision = np.linalg.inv(covariance)
    residuals = pooled_scores - prior.means[:, observed_indices]
    squared_mahalanobis = np.vecdot(residuals, np.matvec(precision, residuals))
    deviance = squared_mahalanobis + np.linalg.slogdet(covariance)[1]
    deviance += group_deviance.sum(axis=1) - np.log(pooled_variances).sum(axis=1)

    # Systematic resampling of the components.
    cumulative_weights = np.cumsum(np.exp((deviance.min() - deviance) / 2))
    quantiles = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    components = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])

    # Matheron's rule: sample the prior, then correct by the residual of its simulated scores.
    observed_factors = observed_factors[components]
    coefficients, offsets, noise = _sample_normals(prior.factors.shape[2], len(keys))
    simulated = np.matvec(observed_factors, coefficients) + offsets * offset_factors
    simulated += noise * np.sqrt(pooled_variances[components])
    dual_weights = np.matvec(precision[components], residuals[components] - simulated)
    coefficients = coefficients + np.vecmat(dual_weights, observed_factors)
    curves = prior.means[components] + np.matvec(prior.factors[components], coefficients)
    typical_stds = np.median(noise_stds[:, is_paired | ~is_paired.any()], axis=1)
    return PosteriorSamples(score_scale * curves, score_scale * typical_stds[components])


def _compute_forecast_scale(trials: Sequence[Trial], forecast: Forecast) -> float:
    """Return a score scale from the verdict's gain, or from a larger significant improvement.

    A paired trial gives the unit of the verdict's relative gains. A short one has a standard error
    of several times the gain, which would make the prior far too wide.
    """
    paired = [trial for trial in trials if trial.is_paired]
    gain = max(forecast.gains) * np.mean([abs(trial.baseline or 0) for trial in paired])
    bounds = (abs(t.improvement or 0) - _SCALE_STDS * (t.error or 0) for t in paired)
    return float(max(_FORECAST_SCALE_FRACTION * gain, *bounds))


def _bound_errors(trials: Sequence[Trial]) -> list[float | None]:
    """Return the standard errors with a lower bound, since one may be far too small by chance."""
    sizes = [(trial.pairs or 1) ** 0.5 for trial in trials]
    stds = [t.error * size for t, size in zip(trials, sizes, strict=True) if t.error is not None]
    min_std = _MIN_ERROR_FRACTION * float(np.median(stds or [0]))
    return [
        None if trial.error is None else max(trial.error, min_std / size)
        for trial, size in zip(trials, sizes, strict=True)
    ]


@cache
def _sample_normals(feature_count: int, group_count: int) -> list[np.ndarray]:
    """Return fixed standard normals: [samples, features], [samples, 1] and [samples, groups]."""
    rng = np.random.default_rng(1)
    return [rng.standard_normal((_SAMPLE_COUNT, x)) for x in (feature_count, 1, group_count)]
