"""The critical values of a group sequential test, by Lan and DeMets's error spending.

Successive estimates from a growing sample share most of their data, so they tend to err together.
Each may therefore use a higher tail probability than its share of the total.
"""

from functools import lru_cache

import numpy as np

_GRID = np.linspace(-6, 6, 481)  # Of an estimate's error, in its standard deviations.


@lru_cache(maxsize=256)
def compute_nominal_probability(counts: tuple[int, ...], shares: tuple[float, ...]) -> float:
    """Return the tail probability at which the last of several nested estimates may be tested.

    Args:
        counts: The samples that each analysis adds to the earlier ones.
        shares: For each analysis, the probability that it is the first to exceed its bound.
    """
    from scipy.special import ndtr  # Slow to import, and typed scores do without it.

    spacing = _GRID[1] - _GRID[0]
    edges = np.r_[-np.inf, _GRID[1:] - spacing / 2, np.inf]
    errors, masses, total, nominal = np.zeros(1), np.ones(1), 0, shares[-1]
    for count, share in zip(counts, shares, strict=True):
        retained = total / (total + count)
        total += count
        # The probability of exceeding each edge, on the paths that have exceeded no earlier bound.
        tails = masses @ ndtr((retained**0.5 * errors[:, None] - edges) / (1 - retained) ** 0.5)
        bound = np.interp(-share, -tails[1:-1], edges[1:-1])
        errors, masses = _GRID, -np.diff(np.maximum(tails, share))
        nominal = max(float(ndtr(-bound)), share) if bound < edges[-2] else share
    return nominal
