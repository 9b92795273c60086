"""Finds the measurement and the setpoint that each action may be controlling."""

from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from leeway.data.task import Task
from leeway.sysid.control_law.equation import LoopSeries
from leeway.sysid.control_law.moments import solve_least_squares
from leeway.sysid.control_law.series import average_past, delay_series

# The constants were chosen on simulated loops, open-loop tests and robots.
_HORIZONS = (1, 8, 32)  # Rows. The longer ones are less affected by a historian's noise.
_SAMPLE_COUNT = 2000  # Rows at which each horizon is evaluated.
_MIN_SAMPLE_COUNT = 20  # Windows that a horizon needs.
_CLIPPING_QUANTILE = 0.6
_MAX_PAIRING_COUNT = 64  # Beyond it, each measurement is tried with its nearest setpoint only.
_TRACKING_TOLERANCE = 2.0  # Between the two signals' means, in sums of their standard deviations.
# Of the action's moves at the best horizon: with a setpoint column, and without one.
_MIN_EXPLAINED_SHARES = 0.2, 0.6
_MIN_RELATIVE_SCORE = 0.7  # Of the best pairing's.
_CANDIDATE_COUNT = 2
_ACTION_LAG_COUNT = 8
_MIN_FEEDBACK_STATISTIC = 60.0  # Chi-squared, with at most 13 degrees of freedom.


class Pairing(NamedTuple):
    """Indices into `Task.signals`."""

    measurement: int
    setpoint: int | None  # None: a constant that is in no column.


def rank_pairings(
    task: Task, readings: np.ndarray, actions: np.ndarray, episode_steps: np.ndarray
) -> list[list[Pairing]]:
    """Return for each action the few pairings whose PI terms best explain its moves, best first.

    Args:
        task: The log's task.
        readings: Shape [rows, signals].
        actions: Shape [rows, actions].
        episode_steps: [rows] The index of each row within its episode.
    """
    pairings = _list_pairings(task, readings[:: -(-len(readings) // _SAMPLE_COUNT)].astype(float))
    measured = readings[:, [x.measurement for x in pairings]]
    setpoints = readings[:, [x.setpoint or 0 for x in pairings]]
    has_setpoint = np.array([x.setpoint is not None for x in pairings])
    setpoints *= has_setpoint
    means = measured.mean(axis=0), setpoints.mean(axis=0)
    error_sums = np.cumsum(setpoints - measured - (means[1] - means[0]), axis=0, dtype=float)
    sums = [np.cumsum(x, axis=0, dtype=float) for x in (measured, setpoints, error_sums, actions)]
    shares = np.zeros((len(_HORIZONS), len(pairings), actions.shape[1]))
    for i, horizon in enumerate(_HORIZONS):
        rows = np.flatnonzero(episode_steps >= 2 * horizon)
        if len(rows) < _MIN_SAMPLE_COUNT * horizon:
            continue
        rows = rows[:: max(-(-len(rows) // _SAMPLE_COUNT), horizon // 2)]
        # The change between the means of two adjacent windows, in which white noise averages out.
        changes = [x[rows] - 2 * x[rows - horizon] + x[rows - 2 * horizon] for x in sums]
        if horizon == 1:
            changes = [_clip_outliers(x) for x in changes]
        *terms, moves = (x - x.mean(axis=0) for x in changes)
        design = np.stack([_normalize_columns(x).T for x in terms], axis=1)  # [pairings, 3, rows]
        products = design @ _normalize_columns(moves)
        gram = design @ design.swapaxes(1, 2) + 1e-9 * np.eye(len(terms))
        shares[i] = np.sum(products * np.linalg.solve(gram, products), axis=1)
    min_shares = np.where(has_setpoint, *_MIN_EXPLAINED_SHARES)[:, None]
    scores = shares.mean(axis=0) * (shares.max(axis=0) >= min_shares)
    ranked = []
    for action_scores in scores.T:
        best: dict[int, Pairing] = {}  # By measurement.
        for index in np.argsort(-action_scores, kind="stable"):
            if action_scores[index] > _MIN_RELATIVE_SCORE * action_scores.max():
                best.setdefault(pairings[index].measurement, pairings[index])
        ranked.append([*best.values()][:_CANDIDATE_COUNT])
    return ranked


def rank_related_signals(readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return [actions, signals] the signals' indices, by their correlation with each action.

    Args:
        readings: Shape [rows, signals].
        actions: Shape [rows, actions].
    """
    stride = max(4, len(readings) // _SAMPLE_COUNT)
    signal_changes, moves = (
        _normalize_columns(np.diff(x[::stride].astype(float), axis=0)) for x in (readings, actions)
    )
    return np.argsort(-np.abs(moves.T @ signal_changes), axis=1, kind="stable")


def _clip_outliers(matrix: np.ndarray) -> np.ndarray:
    """Clip each column of `matrix`, so that random exploration does not dominate it."""
    limits = np.quantile(np.abs(matrix), _CLIPPING_QUANTILE, axis=0)
    limits[limits == 0] = np.inf
    return matrix.clip(-limits, limits)


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)


def _list_pairings(task: Task, readings: np.ndarray) -> list[Pairing]:
    """Return the pairings in which the measurement is near the setpoint, or has none."""
    names, pairings = [*task.signals], []
    setpoints = range(task.measurement_count, len(names))
    means, stds = readings.mean(axis=0), readings.std(axis=0)
    is_constant = np.ptp(readings, axis=0) == 0
    is_exhaustive = len(task.observations) * len(setpoints) <= _MAX_PAIRING_COUNT
    for i in range(len(task.observations)):
        distances = np.abs(readings[:, setpoints] - readings[:, [i]]).mean(axis=0)
        # Only their names and their order tell equal setpoints apart.
        nearest = [j for j, x in zip(setpoints, distances, strict=True) if x <= distances.min()]
        nearest.sort(
            key=lambda j, i=i: (
                -SequenceMatcher(None, names[i], names[j]).ratio(),
                j - setpoints.start != i,
            )
        )
        candidates = nearest[:1] + [j for j in setpoints if is_exhaustive and not is_constant[j]]
        is_near = np.abs(means - means[i]) <= _TRACKING_TOLERANCE * (stds + stds[i])
        # A distant setpoint, as of a loop without integral action, is tried if none is near.
        is_eligible = is_near if is_near[candidates].any() else ~is_constant
        candidates = [j for j in dict.fromkeys(candidates) if is_eligible[j]]
        pairings += [Pairing(i, j) for j in candidates]
        if not is_constant[candidates].any():
            pairings.append(Pairing(i, None))
    return pairings


def detect_feedback(
    series: LoopSeries, is_valid: np.ndarray, min_statistic: float = _MIN_FEEDBACK_STATISTIC
) -> bool:
    """Return whether the error predicts the action's moves, beyond the action's own past.

    This is a test of Granger causality. In an open-loop test the measurement follows the action,
    so the inverse of the plant may fit it well, but it rarely adds to the action's own past.

    Args:
        series: The loop's signals.
        is_valid: [rows] The moves to use.
        min_statistic: The threshold of the chi-squared statistic.
    """
    action, row_count = series.action, int(is_valid.sum())
    own = [delay_series(action.changes, lag) for lag in range(1, _ACTION_LAG_COUNT + 1)]
    own += [*average_past(action.values - action.values.mean(), 1, 8), np.ones(len(is_valid))]
    loop = [*average_past(series.error, 0, 7), delay_series(series.error, 2)]
    loop += [*average_past(series.setpoint_changes, 0, 3)]
    variables = np.stack([*loop, *own, action.changes]) * is_valid
    if row_count < 2 * len(variables):
        return False
    full, restricted = (
        float(np.sum(solve_least_squares(x)[1] ** 2)) for x in (variables, variables[len(loop) :])
    )
    return (restricted - full) * (row_count - len(variables)) > min_statistic * full
