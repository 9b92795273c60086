"""Checks that float32, the type used in training and in the controller, resolves each signal."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log, iterate_blocks
from leeway.errors import InputError

# The sizes of a signal's large changes are in units in the last place.
# The thresholds are chosen empirically.
_MIN_CHANGE_ULPS = 2  # At or below it, the changes are mostly rounding.
_MIN_FORMULA_CHANGE_ULPS = 32  # Under change(). Rounding then adds about 1% of error.
_MIN_RANGE_ULPS = 100_000  # About 1% of the value. A wider signal is resolved as a whole.
_MIN_RELATIVE_SPAN = 1e-10  # Less is a constant with float64 rounding noise.
_LARGE_CHANGE_QUANTILE = 0.9  # Of the nonzero changes.
_SPAN_QUANTILES = 0.01, 0.99  # Of the values. Their difference is the span.
_MIN_OFFSET_SPANS = 100  # Subtracting an offset of this many spans recovers two digits.
_MAX_EXACT_INTEGER = 2**24  # In float32.
_SAMPLE_ROWS = 20_000


class CastSummary(NamedTuple):
    """What a column held before its cast to float32."""

    is_exact: bool = True  # The cast changed no value.
    min: float = np.inf
    max: float = -np.inf

    def add_values(self, values: np.ndarray) -> CastSummary:
        """Return the summary that also covers `values`, of shape [rows]. NaN is ignored."""
        with np.errstate(over="ignore"):
            is_exact = self.is_exact and (
                values.dtype == np.float32
                or np.array_equal(values, values.astype(np.float32), equal_nan=True)
            )
        if not len(values):
            return self
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        return CastSummary(is_exact, float(np.fmin(self.min, low)), float(np.fmax(self.max, high)))


def summarize_casts(array: np.ndarray) -> list[CastSummary]:
    """Return the summary of each column of `array`, of shape [rows, columns]."""
    summaries = [CastSummary()] * array.shape[1]
    if array.dtype == np.float32:  # The range matters only where the cast is inexact.
        return summaries
    for rows in iterate_blocks(array):
        columns = np.ascontiguousarray(array[rows].T, float)
        summaries = [*map(CastSummary.add_values, summaries, columns, strict=True)]
    return summaries


def check_precision(log: Log, casts: Mapping[str, CastSummary]) -> None:
    """Raise InputError if float32 loses the changes of a signal or an action of `log`."""
    task = log.task
    rows = np.flatnonzero(log.has_next)[:: math.ceil(len(log) / _SAMPLE_ROWS)]
    values = np.column_stack([log.readings[rows], log.applied[rows]]).T
    next_values = np.column_stack([log.next_readings[rows], log.actions[rows]]).T
    for name, *pair in zip(task.signals | task.actions, values, next_values, strict=True):
        is_differenced = name in task.differenced_names
        if description := describe_precision_loss(*pair, casts[name], is_differenced):
            raise InputError(f"{name} {description}")


def describe_precision_loss(
    values: np.ndarray, next_values: np.ndarray, cast: CastSummary, is_differenced: bool
) -> str | None:
    """Return the cause and the remedy, to follow a signal's name, or None if nothing is lost.

    Args:
        values: [transitions] The signal in float32.
        next_values: [transitions] The same, one row later.
        cast: Its column before the cast.
        is_differenced: Whether a formula takes its change().
    """
    if not len(values):
        return None
    center = float(np.quantile(values, 0.5, method="lower"))
    changes = np.abs(next_values.astype(float) - values)
    changes, magnitudes = changes[changes > 0], np.abs(values)[changes > 0]
    resolution = float(np.spacing(np.float32(abs(center))))
    if cast.is_exact:
        # Integers are exact counts. Other values were rounded before they were logged.
        is_count = not (values % 1).any() and abs(center) < _MAX_EXACT_INTEGER
        if is_count or not is_differenced or not len(changes):
            return None
    if not len(changes):
        if not _MIN_RELATIVE_SPAN * abs(center) < cast.max - cast.min < 2 * resolution:
            return None
        change_ulps = 0.0
    else:
        with np.errstate(over="ignore"):
            ulps = changes / np.spacing(magnitudes)
            change_ulps = float(np.quantile(ulps, _LARGE_CHANGE_QUANTILE, method="lower"))
    span = float(np.ptp(np.quantile(values.astype(float), _SPAN_QUANTILES)))
    if change_ulps > (_MIN_FORMULA_CHANGE_ULPS if is_differenced else _MIN_CHANGE_ULPS):
        return None
    if not is_differenced and span > _MIN_RANGE_ULPS * resolution:
        return None
    remedy = "Replace it with its change from row to row"
    if span < abs(center) / _MIN_OFFSET_SPANS and not cast.is_exact:
        offset = round(center, -math.floor(math.log10(max(span, resolution))))
        remedy = f"Subtract {offset:.15g} from it, or replace it with its change from row to row"
    return (
        f"is near {center:.7g}, where float32 has steps of {resolution:.2g}, too coarse for its "
        f"changes. {remedy}, both in the log and in the controller's input."
    )
