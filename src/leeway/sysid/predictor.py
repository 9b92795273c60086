"""The one-step predictor of an identified plant, in a form that a run stores and `serve` runs.

The model leaves a part of each output's increments unexplained. An autoregression whitens that
part, and what remains is the prediction error. It does not depend on the controller as long as the
model is right, so it rises only if the plant or its disturbances have changed.
"""

from typing import Any

import numpy as np
from scipy.signal import lfilter

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.runs.assessment import Predictor
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.transfer_function import build_polynomials

BLOCK_PERIODS = 100  # Errors are summarized a block at a time.
# All chosen empirically.
_WHITENING_ORDER = 20
_MIN_BLOCK_COUNT = 3
_MAX_ROW_COUNT = 50_000  # The newest rows of a longer log are used.


class ErrorFilter:
    """Computes the prediction errors of consecutive blocks of one episode."""

    def __init__(self, predictor: Predictor, task: Task) -> None:
        names = [*task.signals, *task.actions]
        self._output_columns = [names.index(name) for name in predictor.outputs]
        self._input_columns = [names.index(name) for name in predictor.inputs]
        self._action_count = len(task.actions)
        self._of_outputs, self._of_actions = (
            Characteristic(*map(np.array, arrays))
            for arrays in (predictor.output_characteristic, predictor.action_characteristic)
        )
        self._responses = {
            (output, column): build_polynomials(np.array(parameters))
            for output, row in enumerate(predictor.parameters)
            for column, parameters in enumerate(row)
            if any(parameters[:2])
        }
        self._whitening = predictor.whitening
        longest = max((len(numerator) for numerator, _ in self._responses.values()), default=0)
        self.warm_up_periods = longest + _WHITENING_ORDER
        self.reset()

    def reset(self) -> None:
        """Start an episode. Its first `warm_up_periods` errors are not valid."""
        self._states: dict[object, np.ndarray] = {}

    def compute_errors(self, rows: np.ndarray) -> np.ndarray:
        """Return [2, periods, outputs]: the errors, and the actions' share of the predictions.

        Args:
            rows: [periods + 1, signals + actions] The readings and the actions chosen on them. The
                first row is the last one of the previous call.
        """
        inputs, count = rows[:, self._input_columns], self._action_count
        inputs[:, :count] = self._of_actions.apply(inputs[:, :count])
        moves = np.diff(inputs, axis=0)
        parts = np.zeros((2, len(moves), len(self._output_columns)))
        parts[0] = np.diff(self._of_outputs.apply(rows[:, self._output_columns]), axis=0)
        for (output, column), polynomials in self._responses.items():
            response = self._filter((output, column), *polynomials, moves[:, column])
            parts[0, :, output] -= response
            parts[1, :, output] += response * (column < count)
        for output, coefficients in enumerate(self._whitening):
            parts[..., output] = self._filter(output, coefficients, [1], parts[..., output])
        return parts

    def _filter(self, key: object, numerator: Any, denominator: Any, x: np.ndarray) -> np.ndarray:
        if key not in self._states:
            order = max(len(numerator), len(denominator)) - 1
            self._states[key] = np.zeros((*x.shape[:-1], order))
        y, self._states[key] = lfilter(numerator, denominator, x, zi=self._states[key])
        return y


def fit_predictor(log: Log, model: PlantModel) -> Predictor | None:
    """Return the predictor of `model`, or None if the episodes of `log` are too short for one."""
    output_count = len(model.outputs)
    predictor = Predictor(
        outputs=model.outputs,
        inputs=model.inputs,
        parameters=model.parameters.tolist(),
        output_characteristic=[array.tolist() for array in model.output_characteristic],
        action_characteristic=[array.tolist() for array in model.action_characteristic],
        whitening=[[1, 0]] * output_count,
        error_variances=[1] * output_count,
        has_usable_response=model.is_usable[:, : len(log.task.actions)].any(axis=1).tolist(),
    )
    error_filter, blocks = ErrorFilter(predictor, log.task), []
    readings, actions, ends = (x[-_MAX_ROW_COUNT:] for x in (log.readings, log.actions, log.ends))
    rows = np.hstack([readings, actions]).astype(float)
    for episode in np.split(rows, np.flatnonzero(ends)[:-1] + 1):
        start = error_filter.warm_up_periods
        if len(episode) > start + BLOCK_PERIODS:
            error_filter.reset()
            errors = error_filter.compute_errors(episode)[0]
            stops = range(start + BLOCK_PERIODS, len(errors) + 1, BLOCK_PERIODS)
            blocks += [errors[stop - BLOCK_PERIODS - _WHITENING_ORDER : stop] for stop in stops]
    if len(blocks) < _MIN_BLOCK_COUNT or not np.isfinite(blocks).all():
        return None
    # [outputs, blocks, periods, 1 + lags], newest first. An integrator's initial slope is unknown,
    # so each block has its own mean.
    lags = np.lib.stride_tricks.sliding_window_view(blocks, _WHITENING_ORDER + 1, axis=1)
    lags = np.moveaxis(lags[..., ::-1], 2, 0)
    lags = (lags - lags.mean(axis=2, keepdims=True)).reshape(output_count, -1, lags.shape[-1])
    whitening = [np.r_[1, -np.linalg.lstsq(x[:, 1:], x[:, 0])[0]] for x in lags]
    predictor.whitening = [coefficients.tolist() for coefficients in whitening]
    # Akaike's final prediction error: the variance to expect on new rows.
    inflation = (lags.shape[1] + _WHITENING_ORDER) / (lags.shape[1] - _WHITENING_ORDER)
    predictor.error_variances = [
        float(inflation * np.square(x @ y).mean()) for x, y in zip(lags, whitening, strict=True)
    ]
    return predictor
