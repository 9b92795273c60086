"""Estimates a dial's effect from a log in which it alternates with dial 0.

The unit of analysis is a pair of adjacent blocks, one at each dial. The difference within a pair
cancels whatever drifts slowly. The pairs' orders are random, so their differences are uncorrelated
whatever the autocorrelation of the rows. A regression on the measured disturbances and setpoints
removes more of the variance. Each pair is adjusted by a fit to the other pairs, so that
overfitting does not shrink the standard error.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leeway.tuning.schedule import BlockTiming

MIN_PAIR_COUNT = 4
# These were chosen empirically, on the plants of benchmarks/trials.py.
_CHUNKS_PER_BLOCK = 4  # The regression is on their means, so it need not model a lag.
_MIN_SCORED_WASHOUTS = 0.5  # A block with fewer scored rows is a fragment, and is left out.
_TRANSIENT_WASHOUTS = (1 / 8, 1 / 3, 1)  # The lengths of the transients that are regressors.
_RIDGE_PENALTIES = (1e9, 10, 1, 0.1, 0.01)  # Per standardized chunk. The first adjusts nothing.


class PairedEstimate(NamedTuple):
    """In units of the reward of one period."""

    improvement: float  # The mean reward at the dial, minus `baseline`.
    error: float  # The standard error of `improvement`.
    baseline: float  # The mean reward at dial 0.
    pair_count: int


def estimate_paired_effect(
    rewards: np.ndarray, dials: np.ndarray, exogenous: np.ndarray, dial: float, timing: BlockTiming
) -> PairedEstimate | None:
    """Return the effect of `dial`, or None if there are fewer than `MIN_PAIR_COUNT` pairs.

    Args:
        rewards: [rows], in time order.
        dials: [rows] The dial in force. Rows at neither 0 nor `dial` are left out.
        exogenous: [rows, signals] The signals that no action affects.
        dial: The candidate, above 0.
        timing: The washout, and the length of a scheduled block.
    """
    pairs = _find_pairs(dials, dial, timing)
    if len(pairs) < MIN_PAIR_COUNT:
        return None
    columns = np.column_stack([rewards, _build_regressors(exogenous, timing.washout_rows)])
    edges = np.linspace(pairs[..., 0], pairs[..., 1], _CHUNKS_PER_BLOCK + 1, axis=-1).astype(int)
    chunks = np.diff(_accumulate_rows(columns)[edges], axis=2) / np.diff(edges)[..., None]
    blocks = chunks.mean(axis=2)  # [pairs, 2, columns]
    contrasts = blocks[:, 1] - blocks[:, 0]
    adjustments = np.vecdot(contrasts[:, 1:], _fit_held_out_slopes(chunks))
    differences = contrasts[:, 0] - adjustments
    baseline = blocks[:, 0, 0].mean() + adjustments.mean() / 2
    error = _compute_standard_error(differences)
    return PairedEstimate(float(differences.mean()), error, float(baseline), len(pairs))


def _find_pairs(dials: np.ndarray, dial: float, timing: BlockTiming) -> np.ndarray:
    """Return [pairs, 2, 2]: the first and the end row of the scored rows at dial 0 and at `dial`.

    The blocks are recovered from `dials`, since an operator may not keep to the schedule.
    """
    edges = np.r_[0, np.flatnonzero(np.diff(dials)) + 1, len(dials)]
    # About two thirds of a schedule's runs of one dial are one block long, and the rest are two.
    block_rows = max(timing.block_rows, np.quantile(np.diff(edges), 0.25, method="higher"))
    pairs, unpaired = [], {}
    for start, end in pairwise(edges):
        block_count = max(round((end - start) / block_rows), 1)
        for first, stop in pairwise(np.linspace(start, end, block_count + 1).astype(int)):
            first = max(first, start + timing.washout_rows)
            if dials[start] not in (0, dial):
                unpaired = {}
            elif stop - first >= _MIN_SCORED_WASHOUTS * timing.washout_rows:
                unpaired[dials[start] > 0] = first, stop
                if len(unpaired) == 2:
                    pairs.append([unpaired.pop(False), unpaired.pop(True)])
    return np.array(pairs)


def _accumulate_rows(values: np.ndarray) -> np.ndarray:
    """Return [rows + 1, columns], the sums of the first 0, 1, ... rows of `values`."""
    return np.cumulative_sum(values, axis=0, dtype=float, include_initial=True)


def _build_regressors(exogenous: np.ndarray, washout_rows: int) -> np.ndarray:
    """Return [rows, regressors]: each signal's level, and the size of its recent changes."""
    levels = exogenous[:, np.ptp(exogenous, axis=0) > 0].astype(float)
    levels = (levels - levels.mean(axis=0)) / levels.std(axis=0)
    sums, ends = _accumulate_rows(levels), np.arange(1, len(levels) + 1)
    regressors = [levels, levels**2]
    for fraction in _TRANSIENT_WASHOUTS:
        starts = np.maximum(ends - max(round(fraction * washout_rows), 2), 0)
        transients = levels - (sums[ends] - sums[starts]) / (ends - starts)[:, None]
        regressors += [np.abs(transients), transients**2]
    return np.hstack(regressors)


def _fit_held_out_slopes(chunks: np.ndarray) -> np.ndarray:
    """Return [pairs, regressors]: for each pair, the slopes of a ridge fit to all other pairs.

    The fit has an intercept for each pair, and the dial's effect. The penalty is that with the
    least error on the held-out pairs.

    Args:
        chunks: [pairs, 2, chunks, 1 + regressors] The mean reward and regressors of each chunk.
    """
    centered = chunks - chunks.mean(axis=(1, 2), keepdims=True)
    centered = centered.reshape(len(chunks), 2 * _CHUNKS_PER_BLOCK, -1)
    targets, regressors = centered[..., 0], centered[..., 1:]
    scales = np.maximum(regressors.std(axis=(0, 1)), 1e-6)  # The signals are standardized.
    treatment = np.broadcast_to(np.repeat([-1, 1], _CHUNKS_PER_BLOCK), targets.shape)
    design = np.dstack([regressors / scales, treatment])
    grams, moments = design.mT @ design, np.vecmat(targets, design)
    penalty = targets.size * np.diag([*np.ones_like(scales), 0])
    coefficients = np.linalg.solve(
        grams.sum(axis=0) - grams + np.multiply.outer(_RIDGE_PENALTIES, penalty)[:, None],
        (moments.sum(axis=0) - moments)[..., None],
    )[..., 0]
    losses = np.square(targets - np.matvec(design, coefficients)).sum(axis=(1, 2))
    return coefficients[losses.argmin(), :, :-1] / scales


def _compute_standard_error(differences: np.ndarray) -> float:
    """Return the standard error of the mean, widened for a positive lag-1 autocorrelation.

    That arises where the effect itself drifts, or where the blocks were not in random order.
    """
    residuals, count = differences - differences.mean(), len(differences)
    sum_of_squares = residuals @ residuals + 2 * max(residuals[1:] @ residuals[:-1], 0)
    return float(np.sqrt(sum_of_squares / (count * (count - 1))))
