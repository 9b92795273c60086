"""Detects a change of the plant from the one-step errors of the model that a run was trained on."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from leeway.data.task import Task
from leeway.runs.assessment import Predictor
from leeway.sysid.predictor import BLOCK_PERIODS, ErrorFilter

WINDOW_BLOCKS = 20
MIN_BLOCKS = 10
# Chosen on twelve simulated field plants. Unchanged, their error ratio reached 2.0, where the log
# was compressed and the live readings were not, and the bound on their response's change 0.13.
_MAX_ERROR_RATIO = 2.5
_MAX_RESPONSE_CHANGE = 0.2
_RESPONSE_STANDARD_ERRORS = 4
_TINY = 1e-30  # Keeps the figures of a constant signal finite.


class PredictionSummary(NamedTuple):
    """Each figure is that of the observation that has changed most."""

    error_ratio: float | None
    response_change: float | None  # None unless it is known to within `_MAX_RESPONSE_CHANGE`.
    reasons: list[str]  # Why to retrain.


class PredictionMonitor:
    """Tests the size of the errors, and their correlation with the actions' predicted effect.

    Sensor noise dominates a one-step error, so a change of gain hardly raises it. But the errors'
    regression on the predicted effect estimates that change, under any controller.
    """

    def __init__(self, predictor: Predictor, task: Task) -> None:
        self._predictor = predictor
        # Under the plant's own loop, a readback may show an action at once or a period later.
        self._filters = ErrorFilter(predictor, task), ErrorFilter(predictor, task)
        self._moments = deque[np.ndarray](maxlen=WINDOW_BLOCKS)  # Each [filters, 3, outputs].
        self.start_episode()

    def start_episode(self) -> None:
        """Note that the next block does not continue the last one."""
        self._warm_up_blocks = math.ceil(self._filters[0].warm_up_periods / BLOCK_PERIODS)
        for error_filter in self._filters:
            error_filter.reset()

    def add_block(
        self, readings: np.ndarray, actions: np.ndarray, late_actions: np.ndarray
    ) -> None:
        """Add `BLOCK_PERIODS` + 1 rows, of which the first is the last one of the previous block.

        Args:
            readings: [rows, signals]
            actions: [rows, actions], chosen on those readings.
            late_actions: The same if the readbacks are a period late.
        """
        parts = np.array(
            [
                error_filter.compute_errors(np.hstack([readings, each]))
                for error_filter, each in zip(self._filters, (actions, late_actions), strict=True)
            ]
        )
        errors, effects = np.swapaxes(parts - parts.mean(axis=2, keepdims=True), 0, 1)
        if self._warm_up_blocks:
            self._warm_up_blocks -= 1
        else:
            products = errors**2, errors * effects, effects**2
            self._moments.append(np.stack(products, axis=1).mean(axis=2))

    def summarize(self) -> PredictionSummary:
        if len(self._moments) < MIN_BLOCKS:
            return PredictionSummary(None, None, [])
        names, moments = self._predictor.outputs, np.array(self._moments)
        variances = np.maximum(self._predictor.error_variances, _TINY)
        # The median, because one upset is no reason to retrain.
        ratios = np.sqrt(np.median(moments[:, :, 0], axis=0) / variances)
        best_filter = (moments[:, :, 0] / variances).sum(axis=(0, 2)).argmin()
        ratios, (_, covariances, powers) = (
            ratios[best_filter],
            moments[:, best_filter].swapaxes(0, 1),
        )
        total_powers = np.maximum(powers.sum(axis=0), _TINY)
        changes = covariances.sum(axis=0) / total_powers
        # The standard error treats each block as one sample.
        standard_errors = np.linalg.norm(covariances - changes * powers, axis=0) / total_powers
        margins = _RESPONSE_STANDARD_ERRORS * standard_errors
        is_tested = self._predictor.has_usable_response & (total_powers > _TINY)
        is_changed = is_tested & (abs(changes) - margins > _MAX_RESPONSE_CHANGE)
        reasons = [
            f"The model's error on {names[i]} is {ratios[i]:.1f} times that in training."
            for i in np.flatnonzero(ratios > _MAX_ERROR_RATIO)
        ] + [
            f"The response of {names[i]} differs from the model's by {changes[i]:+.0%}."
            for i in np.flatnonzero(is_changed)
        ]
        known_changes = changes[is_changed | (is_tested & (margins < _MAX_RESPONSE_CHANGE))]
        change = max(known_changes.tolist(), key=abs, default=None)
        return PredictionSummary(float(ratios.max()), change, reasons)
