"""Bootstrap confidence intervals and significance tests over training seeds."""

from functools import lru_cache

import numpy as np

_RESAMPLE_COUNT = 10_000
# Stands for infinite degrees of freedom, for a baseline whose standard error is known.
_KNOWN_ERROR_SAMPLE_SIZE = 10**12


def bootstrap_means(seed_values: np.ndarray, rng_seed: int = 0) -> np.ndarray:
    """Return bootstrap resamples of the mean over training seeds.

    Args:
        seed_values: An array of shape [seeds] or [seeds, n].
        rng_seed: Calls with the same value resample the same seeds, which pairs the bootstrap.

    Returns:
        An array of shape [resamples] or [resamples, n].
    """
    return _sample_bootstrap_weights(len(seed_values), rng_seed) @ seed_values


def sample_normal_means(mean: float, standard_error: float, rng_seed: int) -> np.ndarray:
    """Return a parametric bootstrap [resamples] of a single run's `mean`."""
    return np.random.default_rng(rng_seed).normal(mean, standard_error, _RESAMPLE_COUNT)


def compute_confidence_interval(resamples: np.ndarray) -> np.ndarray:
    """Return the bounds [2, ...] of the 95% percentile interval of `resamples` [resamples, ...]."""
    return np.quantile(resamples, [0.025, 0.975], axis=0)


def compute_p_values(
    candidate: np.ndarray, baseline: np.ndarray, baseline_error: float = 0
) -> tuple[float, float] | None:
    """Test the null hypothesis that the candidate's mean is no higher than the baseline's.

    Args:
        candidate: One value per seed, of shape [seeds].
        baseline: One value per seed, or a single value such as the behavior policy's return.
        baseline_error: The standard error of a `baseline` that is a single value.

    Returns:
        The one-sided p-values of the z-test (as in the HYDRO paper's Table 4) and of Welch's
        t-test. None if `baseline` is empty, or `candidate` has fewer than two distinct values.
    """
    if len(candidate) < 2 or not len(baseline) or not np.ptp(candidate):
        return None
    from scipy import stats  # Slow to import, and most studies have no significance test.

    if len(baseline) > 1:
        baseline_std, baseline_count = baseline.std(ddof=1), len(baseline)
    else:
        baseline_count = _KNOWN_ERROR_SAMPLE_SIZE
        baseline_std = baseline_error * baseline_count**0.5
    statistic, p_value = stats.ttest_ind_from_stats(
        *(candidate.mean(), candidate.std(ddof=1), len(candidate)),
        *(baseline.mean(), baseline_std, baseline_count),
        equal_var=False,
        alternative="greater",
    )
    return float(stats.norm.sf(statistic)), float(p_value)


def compute_standard_error(values: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean along the first axis, or 0 for a single row."""
    return values.std(axis=0) / max(len(values) - 1, 1) ** 0.5


@lru_cache(16)
def _sample_bootstrap_weights(seed_count: int, rng_seed: int) -> np.ndarray:
    """Return weights [resamples, seeds], each row of which sums to 1."""
    rng = np.random.default_rng(rng_seed)
    return rng.multinomial(seed_count, [1 / seed_count] * seed_count, _RESAMPLE_COUNT) / seed_count
