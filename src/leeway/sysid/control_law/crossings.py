"""Least squares for an action that a historian stores only once in tens of rows.

Such a log has too few moves for instrumental variables, and its long holds resemble manual spells.
But the action is known at each row where it crosses its deadband, and between two crossings the
summed error is large beside the measurement's noise.
"""

import numpy as np

from leeway.sysid.control_law.equation import DERIVATIVE_TERMS, DerivativeFilter, LoopSeries, Term
from leeway.sysid.control_law.moments import Moments, solve_least_squares
from leeway.sysid.control_law.series import find_valid_intervals

# The constants were chosen on simulated loops.
_MIN_HOLD_SHARE = 0.97  # Of the rows. Below it, instrumental variables are the less biased.
_MIN_INTERVAL_COUNT = 24
# An operator's steps and a test signal's switches span few levels, or vary in size.
_MIN_LEVEL_COUNT = 5
_MAX_CROSSING_SIZE = 2.2  # Deadbands.
_MIN_CROSSING_SHARE = 0.7  # Of the moves.
_INITIAL_RATE_FACTOR = 2  # The first fit keeps the intervals this near the median integral gain.
_TRIMMING_ITERATION_COUNT = 6
_OUTLIER_MEDIANS, _OUTLIER_DEADBANDS = 7.5, 0.3  # An outlier exceeds both multiples.
_MIN_INLIER_SHARE = 0.8
_MAX_RESIDUAL_SHARE = 0.05  # The shrinkage of the gains is of the same order.


def regress_crossings(series: LoopSeries) -> Moments | None:
    """Return the moments of a PI law, summed between the rows that store the action.

    Returns None if the action is stored often, or if no such law explains it.
    """
    action = series.action
    starts, stops = find_valid_intervals(action.is_stored, series.is_unlimited)
    if 1 - action.is_stored.mean() < _MIN_HOLD_SHARE or len(starts) < _MIN_INTERVAL_COUNT:
        return None
    is_crossing = np.abs(action.changes[stops]) <= _MAX_CROSSING_SIZE * action.deadband
    has_levels = np.ptp(action.values) >= _MIN_LEVEL_COUNT * action.deadband
    if not has_levels or is_crossing.mean() < _MIN_CROSSING_SHARE:
        return None

    sums = np.cumsum(series.build_variables(DerivativeFilter(), is_interpolated=False), axis=-1)
    # A rounded or a noisy action crosses early, by an unknown amount in the direction of its move.
    sums = np.vstack([np.sign(action.changes), sums])
    summed = sums[:, stops] - sums[:, starts]
    variables = summed[1:]
    variables[DERIVATIVE_TERMS] = 0

    # A manual spell sums a large error with no move, and would dominate a first fit.
    errors = variables[Term.INTEGRAL]
    if not series.has_setpoint:
        errors = errors - np.median(series.error) * (stops - starts)
    times = errors / variables[-1]
    typical_time = np.median(np.abs(times))
    is_inlier = is_crossing & (np.abs(times) <= _INITIAL_RATE_FACTOR * typical_time)
    for _ in range(_TRIMMING_ITERATION_COUNT):
        coefficients, _ = solve_least_squares(summed * is_inlier)
        sizes = np.abs(np.append(-coefficients, 1) @ summed)
        threshold = max(_OUTLIER_MEDIANS * np.median(sizes), _OUTLIER_DEADBANDS * action.deadband)
        is_inlier = sizes <= threshold
    reversals, variables = summed[0, is_inlier], variables[:, is_inlier]
    variables -= np.outer(variables @ reversals, reversals) / max(reversals @ reversals, 1)
    _, residuals = solve_least_squares(variables)
    is_explained = residuals @ residuals <= _MAX_RESIDUAL_SHARE * (variables[-1] @ variables[-1])
    if not is_explained or is_inlier.mean() < _MIN_INLIER_SHARE:
        return None
    return Moments.from_series(variables, variables[:-1])
