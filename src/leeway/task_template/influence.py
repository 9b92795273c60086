"""Tests whether a measurement outside the loops is a disturbance, an observation or neither."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from leeway.sysid.control_law.series import average_past, difference_series
from leeway.task_template.sample import SampleColumn, TableSample

# The constants were chosen on simulated loops.
_WINDOW_COUNT = 6  # Windows of past changes, which together span 32 rows.
_SAMPLE_COUNT = 10_000
_MIN_ROWS_PER_REGRESSOR = 5
_MIN_F_STATISTIC = 8.0  # About p = 1e-8, which allows for many tests.
_CLIPPING_QUANTILE = 0.995  # Of the changes. A shutdown moves every signal at once.
_MIN_EXPLAINED_SHARE = 0.005


class Influence(Enum):
    NONE = auto()  # It predicts no controlled measurement.
    EXOGENOUS = auto()  # It predicts one, and no action predicts it.
    INTERMEDIATE = auto()  # It predicts one, and an action predicts it.


def classify_influences(
    sample: TableSample,
    measurements: Sequence[SampleColumn],
    actions: Sequence[SampleColumn],
    others: Sequence[SampleColumn],
) -> dict[SampleColumn, Influence]:
    """Classify each of `others` by tests of Granger causality on the signals' changes.

    Args:
        sample: The table.
        measurements: The loops' measurements.
        actions: The loops' actions, in the same order.
        others: The columns to classify.
    """
    changes, pasts = {}, {}  # Of shapes [rows] and [rows, windows].
    for column in (*measurements, *actions, *others):
        series = difference_series(column.values, np.roll(sample.ends, 1))[:_SAMPLE_COUNT]
        limit = np.quantile(np.abs(series), _CLIPPING_QUANTILE) or np.inf
        series = series.clip(-limit, limit)
        changes[column] = series = series / (series.std() or 1)
        pasts[column] = average_past(series, 1, _WINDOW_COUNT).T
    influences = dict.fromkeys(others, Influence.NONE)
    for measurement, action in zip(measurements, actions, strict=True):
        known = np.hstack([pasts[measurement], pasts[action]])
        for column in others:
            if influences[column] == Influence.INTERMEDIATE:
                continue
            if _improves_prediction(changes[measurement], known, pasts[column]):
                is_moved = _improves_prediction(changes[column], pasts[column], pasts[action])
                influences[column] = Influence.INTERMEDIATE if is_moved else Influence.EXOGENOUS
    return influences


def _improves_prediction(target: np.ndarray, known: np.ndarray, added: np.ndarray) -> bool:
    """Return whether `added` significantly improves a regression of `target` on `known`."""
    design = np.hstack([known, added])
    row_count, regressor_count = design.shape
    if row_count < _MIN_ROWS_PER_REGRESSOR * regressor_count:
        return False
    gram, products = design.T @ design + 1e-6 * np.eye(regressor_count), design.T @ target
    restricted, full = (
        target @ target - products[:n] @ np.linalg.solve(gram[:n, :n], products[:n])
        for n in (known.shape[1], regressor_count)
    )
    min_share = _MIN_F_STATISTIC * added.shape[1] / (row_count - regressor_count)
    return bool(restricted - full > max(min_share, _MIN_EXPLAINED_SHARE) * full)
