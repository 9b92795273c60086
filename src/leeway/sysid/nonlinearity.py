"""Finds static nonlinearities around a linear model: of the actions, or of the outputs.

An equal-percentage valve is the first kind (a Hammerstein model), and a titration curve the second
(a Wiener model). Either makes the gain depend on a signal's level. That gain is estimated in bins
of the level, by a linear regression of the whitened prediction error, and integrated to a curve.
"""

from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.disturbance_model import compute_disturbances
from leeway.sysid.plant_model import PlantModel, select_signals
from leeway.sysid.prediction_error import solve_normal_equations
from leeway.sysid.segments import Segments, build_lag_basis, compute_increments
from leeway.sysid.transfer_function import evaluate_transfer_function

# All chosen empirically.
_BIN_COUNT = 8
_RANGE_QUANTILES = 0.01, 0.99
_MAX_LAG, _ROWS_PER_LAG = 200, 30
_STEP_STD = 0.3  # The prior on the relative change of the gain between adjacent bins.
_FOLD_COUNT, _BLOCK_COUNT = 4, 16
_MIN_DEVIANCE = 20  # That the gains must explain in cross-validation.
_MIN_GAIN_RATIO = 1.4  # Between the bins.
_GAIN_RANGE = 0.2, 5  # Relative to the linear model's.


class _GainCurve(NamedTuple):
    knots: np.ndarray  # [bins - 1]
    gains: np.ndarray  # [bins], relative to the linear model's.
    deviance: float  # 0 if the gains are not significant, in which case they are 1.


def find_characteristics(
    log: Log, model: PlantModel
) -> tuple[Characteristic, Characteristic] | None:
    """Return output and action characteristics that fit better than those of `model`, or None.

    At most one of the two differs from the identity. In closed loop an output and its action move
    together, so the log seldom tells how to divide a change of gain between them.
    """
    segments, action_count = Segments.from_log(log), len(log.task.actions)
    assert segments is not None
    transform, disturbances = segments.transform, compute_disturbances(log, segments, model)
    outputs, inputs = (
        segments.gather(select_signals(log, x)) for x in (model.outputs, model.inputs)
    )
    linearized_outputs = segments.gather(select_signals(model.linearize_log(log), model.outputs))
    responses = evaluate_transfer_function(model.parameters, transform)
    max_lag = min(_MAX_LAG, segments.row_count // _ROWS_PER_LAG, transform.length // 3)
    basis = transform.forward(build_lag_basis(max_lag))
    filters, errors = [], []
    for spectrum in transform.forward(disturbances):
        lags, target = segments.invert(basis[:, None] * spectrum), segments.invert(spectrum)
        coefficients = solve_normal_equations(lags @ lags.T, lags @ target)
        scale = (target - coefficients @ lags).std() or 1
        filters.append((1 - coefficients @ basis) / scale)
        errors.append((target - coefficients @ lags) / scale)

    whitening = np.array(filters)

    def fit_output_curve(index: int) -> _GainCurve:
        knots, increments = _compute_knots(outputs[index]), compute_increments(outputs[index])
        explained = compute_increments(linearized_outputs[index]) - disturbances[index]
        # The previous level does not contain this period's noise.
        bins = np.searchsorted(knots, outputs[index] - increments)
        spectra = transform.forward(explained * (bins == np.arange(_BIN_COUNT)[:, None, None]))
        return _fit_gains(
            knots, segments.invert(whitening[index] * spectra)[None], errors[index][None]
        )

    def fit_action_curve(index: int) -> _GainCurve:
        edges = np.r_[-np.inf, knots := _compute_knots(inputs[index]), np.inf][:, None, None]
        slopes = model.action_characteristic.get_slopes()[index, :, None, None]
        increments = compute_increments(inputs[index].clip(edges[:-1], edges[1:]))
        spectra = transform.forward(slopes * increments)
        columns = segments.invert((whitening * responses[:, index])[:, None, None] * spectra)
        return _fit_gains(knots, columns, np.array(errors))

    of_outputs, of_actions = model.output_characteristic, model.action_characteristic
    output_curves = [fit_output_curve(i) for i in range(len(outputs) * of_actions.is_identity)]
    action_curves = [fit_action_curve(i) for i in range(action_count * of_outputs.is_identity)]
    output_deviance, action_deviance = (
        sum(x.deviance for x in y) for y in (output_curves, action_curves)
    )
    if output_deviance > action_deviance:
        knots, gains, _ = map(np.array, zip(*output_curves, strict=True))
        return Characteristic.from_slopes(knots, of_outputs.get_slopes() / gains), of_actions
    if action_deviance:
        knots, gains, _ = map(np.array, zip(*action_curves, strict=True))
        return of_outputs, Characteristic.from_slopes(knots, of_actions.get_slopes() * gains)
    return None


def _compute_knots(values: np.ndarray) -> np.ndarray:
    return np.linspace(*np.quantile(values, _RANGE_QUANTILES), _BIN_COUNT + 1)[1:-1]


def _fit_gains(knots: np.ndarray, columns: np.ndarray, errors: np.ndarray) -> _GainCurve:
    """Regress `errors`, [outputs, rows], on each bin's response, [outputs, bins, rows]."""
    folds = np.arange(errors.shape[1]) * _BLOCK_COUNT // errors.shape[1] % _FOLD_COUNT
    parts = [(columns[..., folds == fold], errors[:, folds == fold]) for fold in range(_FOLD_COUNT)]
    grams = np.array([(x @ x.mT).sum(axis=0) for x, _ in parts])
    products = np.array([np.einsum("obr,or->b", x, y) for x, y in parts])
    differences = np.diff(np.eye(_BIN_COUNT), axis=0) / _STEP_STD
    prior = differences.T @ differences + 1e-6 * np.eye(_BIN_COUNT)

    def cross_validate_gains(projection: np.ndarray) -> np.ndarray:
        """Return the deviance that gains in the span of `projection` explain in each fold."""
        deviances = []
        for gram, product in zip(grams, products, strict=True):
            information = projection.T @ (grams.sum(axis=0) - gram + prior) @ projection
            fit = projection @ np.linalg.solve(
                information, (products.sum(axis=0) - product) @ projection
            )
            deviances.append(2 * fit @ product - fit @ gram @ fit)
        return np.array(deviances)

    deviances = cross_validate_gains(np.eye(_BIN_COUNT)) - cross_validate_gains(
        np.ones((_BIN_COUNT, 1))
    )
    gains = (1 + np.linalg.solve(grams.sum(axis=0) + prior, products.sum(axis=0))).clip(
        *_GAIN_RANGE
    )
    is_significant = deviances.sum() > _MIN_DEVIANCE and np.median(deviances) > 0
    if is_significant and gains.max() > _MIN_GAIN_RATIO * gains.min():
        return _GainCurve(knots, gains, deviances.sum())
    return _GainCurve(knots, np.ones(_BIN_COUNT), 0)
