"""Finds the observations of a wide log on which neither the reward nor the logged actions depend.

A model of hundreds of signals spends nearly all of its updates and its capacity on those that do
not matter. Forward selection by linear regression finds the ones that do.
"""

import numpy as np

from leeway.data.log import Log
from leeway.sysid.least_squares import compute_residuals, standardize
from leeway.sysid.log_statistics import compute_median_episode_length

# All chosen empirically.
_MIN_OBSERVATION_COUNT = 40
_MAX_SAMPLE_ROWS, _MIN_ROWS_PER_OBSERVATION = 20_000, 20
_HORIZONS = 1, 4, 16, 64  # Periods. Each needs episodes of three times its length.
_MIN_REDUCTION = 0.01  # Of a target's residual variance.
_MIN_REDUCTION_ROWS = 20  # The same times the row count, which chance seldom exceeds.
_MAX_UNEXPLAINED_REWARD = 0.3  # Of a recorded reward's variance.
_MAX_KEPT_FRACTION = 0.5


def find_irrelevant_observations(log: Log) -> tuple[int, ...]:
    """Return the indices of the observations that a model and a policy can ignore.

    The result is empty for a narrow log, and wherever the regressions cannot settle the question.
    """
    task, count = log.task, len(log.task.observations)
    has_formulas = any(spec.next for spec in task.observations.values())
    max_horizon = max(compute_median_episode_length(log) // 3, 1)
    horizons = [horizon for horizon in _HORIZONS if horizon <= max_horizon]
    rows = np.flatnonzero(log.has_next & (log.remaining_transitions >= horizons[-1]))
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_SAMPLE_ROWS]
    is_short = len(rows) < _MIN_ROWS_PER_OBSERVATION * count
    if count < _MIN_OBSERVATION_COUNT or has_formulas or is_short:
        return ()

    observations, exogenous = np.split(log.readings[rows].astype(float), [count], axis=1)
    actions, candidates = log.actions[rows].astype(float), observations.T[:, None]
    is_kept = np.isin([*task.observations], [*task.reward_names, *task.failure_names])
    if task.reward_column:
        levels = np.stack([observations.T, log.next_readings[rows, :count].T], axis=1)
        deviations = levels - np.median(levels, axis=2, keepdims=True)
        features = np.concatenate([levels, abs(deviations), deviations**2], axis=1)
        fixed = np.hstack([exogenous, actions, actions**2])
        is_kept, unexplained = _select_forward(fixed, features, log.rewards[rows, None], is_kept)
        if unexplained > _MAX_UNEXPLAINED_REWARD:
            return ()
    if not is_kept.any():
        return ()
    is_rewarded, start = is_kept, 0
    fixed = np.hstack([exogenous, log.applied[rows]])
    is_kept, _ = _select_forward(fixed, candidates, actions, is_kept)
    for horizon in horizons:
        mean_actions = np.mean([log.actions[rows + x] for x in range(start, horizon)], axis=0)
        fixed, start = np.hstack([fixed, mean_actions]), horizon
        targets = log.next_readings[rows + horizon - 1, :count][:, is_rewarded]
        is_kept, _ = _select_forward(fixed, candidates, targets, is_kept)
    if is_kept.mean() > _MAX_KEPT_FRACTION:
        return ()
    return tuple(np.flatnonzero(~is_kept).tolist())


def _select_forward(
    fixed: np.ndarray, candidates: np.ndarray, targets: np.ndarray, is_kept: np.ndarray
) -> tuple[np.ndarray, float]:
    """Add observations to a regression for as long as one improves the fit of some target.

    Args:
        fixed: [rows, regressors], which are always included.
        candidates: [observations, features, rows].
        targets: [rows, targets].
        is_kept: [observations], those included from the start.

    Returns:
        The extended `is_kept`, and the largest fraction of a target's variance that is unexplained.
    """
    count, feature_count, row_count = candidates.shape
    columns = standardize(np.hstack([candidates.reshape(-1, row_count).T, targets]))
    columns = compute_residuals(fixed, columns)
    gram, is_kept = columns.T @ columns / row_count, is_kept.copy()
    groups = np.arange(count * feature_count).reshape(count, feature_count)
    ridge, first_target = 1e-6 * np.eye(feature_count), groups.size
    threshold = max(_MIN_REDUCTION, _MIN_REDUCTION_ROWS * feature_count / row_count)
    pending = np.flatnonzero(is_kept)
    while True:
        for group in groups[pending]:  # Leaves the covariances of the residuals.
            gram -= gram[:, group] @ np.linalg.solve(gram[group][:, group] + ridge, gram[group])
        variances, products = gram.diagonal()[first_target:], gram[groups, first_target:]
        fits = np.linalg.solve(gram[groups[..., None], groups[:, None]] + ridge, products)
        reductions = ((products * fits).sum(axis=1) / (variances + 1e-4)).max(axis=1) * ~is_kept
        if reductions.max() < threshold or is_kept.mean() > _MAX_KEPT_FRACTION:
            return is_kept, float(variances.max())
        pending = [reductions.argmax()]
        is_kept[pending] = True
