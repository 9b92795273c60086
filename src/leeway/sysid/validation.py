"""Multi-step validation: a model fitted to the first part of a log predicts the rest.

A prediction over a horizon is the model's response to the logged inputs, plus a linear forecast of
the unmeasured disturbance from its past. The reference predicts no change.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.disturbance_model import compute_disturbances
from leeway.sysid.plant_model import PlantModel, select_signals
from leeway.sysid.prediction_error import solve_normal_equations
from leeway.sysid.responses import estimate_settling_times, find_significant_responses
from leeway.sysid.segments import Segments, build_lag_basis
from leeway.sysid.transfer_function import A0, DELAY

# All chosen empirically.
FITTED_FRACTION = 2 / 3  # Of the log's rows.
_HORIZON_COUNT = 5
_MIN_INTEGRATOR_HORIZON = 10  # An integrator never settles. In multiples of the shortest horizon.
_MAX_HORIZON_PER_ROW = 1 / 4  # Of the longest held-out run.
_MIN_ORIGIN_COUNT = 20  # Rows from which a prediction starts, for an error to be reported.
_MAX_FORECAST_LAG, _ROWS_PER_FORECAST_LAG = 100, 30  # Periods, and rows.
_FORECAST_KNOT_RATIO = 2
_SETPOINT_CHANGE_QUANTILE = 0.9  # A setpoint that always moves counts only in its largest changes.
_EXCERPT_HORIZONS, _MIN_EXCERPT_LENGTH, _MAX_EXCERPT_LENGTH = 20, 200, 1000  # The last two: rows.


@dataclass(frozen=True)
class PredictionError:
    """Root mean square errors of one output on held-out rows, in its unit.

    Attributes:
        horizon: Seconds, or periods if the task has none.
        error: Of the model.
        no_change_error: Of the prediction that the output keeps its value.
        setpoint_error: `error` over the intervals in which a setpoint changes. None if too few do.
        setpoint_no_change_error: `no_change_error` over those intervals.
    """

    output: str
    horizon: float
    error: float
    no_change_error: float
    setpoint_error: float | None
    setpoint_no_change_error: float | None

    @property
    def ratio(self) -> float | None:
        """Below 1 if the model predicts better than no change. None if the output is constant."""
        return self.error / self.no_change_error if self.no_change_error else None

    @property
    def setpoint_ratio(self) -> float | None:
        """`ratio` over the intervals in which a setpoint changes."""
        if self.setpoint_error is None or not self.setpoint_no_change_error:
            return None
        return self.setpoint_error / self.setpoint_no_change_error


class PredictionTrace(NamedTuple):
    """Consecutive held-out rows of one output, each predicted from `horizon` seconds before."""

    output: str
    horizon: float
    logged: np.ndarray
    predicted: np.ndarray


class Validation(NamedTuple):
    """Both lists omit an output that has no significant response in the fitted part."""

    errors: list[PredictionError]
    traces: list[PredictionTrace]

    def select_usable_outputs(self, model: PlantModel) -> Validation:
        """Keep the outputs that have a usable response in `model`.

        Under feedback alone, the controller's inverse predicts well, which would mislead.
        """
        names = np.array(model.outputs)[model.is_usable.any(axis=1)]
        return Validation(
            [error for error in self.errors if error.output in names],
            [trace for trace in self.traces if trace.output in names],
        )


def validate_model(analysis: LogAnalysis, outputs: list[str]) -> Validation:
    """Identify `outputs` from the first `FITTED_FRACTION` of the log, and predict the rest."""
    log, validation = analysis.excited_log, Validation([], [])
    if not (segments := Segments.from_log(log)):
        return validation
    # Of a long log, `segments` holds a selection, which must have rows on both sides.
    split_row = int(np.quantile(segments.rows[segments.is_fitted], FITTED_FRACTION))
    model = analysis.identify(log.filter_rows(np.arange(len(log)) < split_row), outputs)
    predictor = _Predictor(log, segments, split_row, model)
    for index in np.flatnonzero(find_significant_responses(model).any(axis=1)).tolist():
        results = [predictor.predict(index, x) for x in predictor.choose_horizons(index)]
        if results := [result for result in results if result]:
            validation.errors.extend(error for error, _ in results)
            validation.traces.append(results[len(results) // 2][1])
    return validation


class _Predictor:
    """Predicts within the segments of a log. Its methods take an output's index."""

    def __init__(self, log: Log, segments: Segments, split_row: int, model: PlantModel) -> None:
        self._segments, self._model, self._period = segments, model, log.task.period or 1
        self._is_held_out = segments.is_fitted & (segments.rows >= split_row)
        self._is_training = segments.is_fitted & ~self._is_held_out
        self._outputs = segments.gather(select_signals(log, model.outputs))
        setpoints = segments.gather(select_signals(log, [*log.task.setpoints]))
        self._setpoints = setpoints / (setpoints.std(axis=(1, 2), keepdims=True) + 1e-30)
        increments, transform = compute_disturbances(log, segments, model), segments.transform
        self._disturbances = increments.cumsum(axis=-1)
        max_lag = min(_MAX_FORECAST_LAG, self._is_training.sum() // _ROWS_PER_FORECAST_LAG)
        filters = build_lag_basis(min(max_lag, transform.length), _FORECAST_KNOT_RATIO)[:, 1:]
        # [outputs, filters, segments, length], from lag 0.
        self._features = transform.inverse(
            transform.forward(filters)[:, None] * transform.forward(increments)[:, None]
        )

    def choose_horizons(self, index: int) -> list[int]:
        """Return periods from the first after the dead time to the settling time."""
        parameters = self._model.parameters[index, find_significant_responses(self._model)[index]]
        shortest, longest = (
            parameters[:, DELAY].min() + 1,
            estimate_settling_times(parameters).max(),
        )
        if (parameters[:, A0] == 0).any():
            longest = max(longest, _MIN_INTEGRATOR_HORIZON * shortest)
        limit = max(_MAX_HORIZON_PER_ROW * self._is_held_out.sum(axis=1).max(), 1)
        horizons = np.geomspace(min(shortest, limit), min(longest, limit), _HORIZON_COUNT)
        return np.unique(horizons.round().astype(int)).tolist()

    def predict(self, index: int, horizon: int) -> tuple[PredictionError, PredictionTrace] | None:
        """Predict `horizon` periods ahead. Return None if too few rows allow it."""
        is_training, is_scored = (
            x[:, :-horizon] & x[:, horizon:] for x in (self._is_training, self._is_held_out)
        )
        if min(is_training.sum(), is_scored.sum()) < _MIN_ORIGIN_COUNT:
            return None
        logged, features = self._outputs[index], self._features[index, ..., :-horizon]
        changes, disturbance_changes, setpoint_changes = (
            x[..., horizon:] - x[..., :-horizon]
            for x in (logged, self._disturbances[index], self._setpoints)
        )
        regressors = features[:, is_training]
        coefficients = solve_normal_equations(
            regressors @ regressors.T, regressors @ disturbance_changes[is_training]
        )
        errors = disturbance_changes - np.tensordot(coefficients, features, 1)
        sizes = abs(setpoint_changes).sum(axis=0)
        has_change = is_scored & (sizes > 0)
        has_change &= sizes >= np.quantile(sizes[is_scored], _SETPOINT_CHANGE_QUANTILE)
        setpoint_error = setpoint_no_change_error = None
        if has_change.sum() >= _MIN_ORIGIN_COUNT:
            setpoint_error, setpoint_no_change_error = (
                _compute_rms(x[has_change]) for x in (errors, changes)
            )
        name, seconds = self._model.outputs[index], float(horizon * self._period)
        error = PredictionError(
            name,
            seconds,
            _compute_rms(errors[is_scored]),
            _compute_rms(changes[is_scored]),
            setpoint_error,
            setpoint_no_change_error,
        )
        excerpt = _select_excerpt(is_scored, changes, horizon)
        targets = logged[:, horizon:][excerpt]
        return error, PredictionTrace(name, seconds, targets, targets - errors[excerpt])


def _select_excerpt(
    is_scored: np.ndarray, changes: np.ndarray, horizon: int
) -> tuple[int, np.ndarray]:
    """Return the segment and the offsets of the scored run in which `changes` are largest."""
    energies = np.square(changes) * is_scored
    segment = int((energies.sum(axis=1) + 1e-30 * is_scored.sum(axis=1)).argmax())
    offsets = np.flatnonzero(is_scored[segment])
    length = np.clip(_EXCERPT_HORIZONS * horizon, _MIN_EXCERPT_LENGTH, _MAX_EXCERPT_LENGTH)
    length = min(length, len(offsets))
    start = np.convolve(energies[segment, offsets], np.ones(length), "valid").argmax()
    return segment, offsets[start : start + length]


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
