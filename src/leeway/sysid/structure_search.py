"""Chooses the structure of each response of one output, and finds its global optimum.

The prediction error has many local minima in the dead time. So each response starts from the best
point of a grid over its poles and its dead time, on which the numerator is a linear fit. Structures
are then compared by the Bayesian information criterion.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leeway.sysid.prediction_error import OutputFit, OutputProblem, solve_normal_equations
from leeway.sysid.transfer_function import (
    A0,
    A1,
    B0,
    B1,
    DELAY,
    NO_RESPONSE,
    Structure,
    build_first_order_model,
    compute_gain,
    estimate_settling_scale,
    evaluate_transfer_function,
    replace_delay_with_zero,
)

# All chosen empirically.
_DELAY_GRID_RATIO = 1.3
# Rows of (a0, a1).
_FIRST_ORDER_POLES = np.array([(1 / tau, 1) for tau in (1, 3, 8, 20, 50, 150, 600)])
_SECOND_ORDER_POLES = np.array(
    [
        (1 / tau**2, min(2 * damping / tau, 1))
        for tau in (2, 4, 8, 16, 32, 64)
        for damping in (0.3, 1.1)
    ]
    + [(1 / (tau * 1000), 1 / tau) for tau in (4, 16, 64)]
)
_SECOND_ORDER_DELAY_COUNT = 9
_PENALTY_FACTOR = 0.6  # On the criterion's penalty. A missed lag or interaction costs control more.
_MIN_SIGNIFICANCE = 16  # The decrease in deviance from which a response is kept.
_MIN_SIBLING_ENERGY, _MAX_SIBLING_RATIO = 0.02, 20  # See `_release_lone_integrators`.
_MIN_INVERSE_DELAY, _INVERSE_FRACTION = 2, 0.85  # Periods, and the fraction of them, of a start.
_MAX_WALD_PENALTIES = 3  # A parameter's squared t-statistic, in penalties, to try without it.
_TRIAL_ITERATIONS, _FINAL_ITERATIONS = 8, 15


class NonparametricFit(NamedTuple):
    whitening: np.ndarray  # [frequencies], the disturbance model's whitening filter.
    regressors: np.ndarray  # [(1 + inputs) * filters, rows]
    target: np.ndarray  # [rows]


def fit_output(problem: OutputProblem, start: OutputFit | None = None) -> OutputFit:
    """Return the selected model. An input with no significant response has no free parameter."""
    fit = problem.evaluate(start.parameters, start.is_free) if start else _fit_first_order(problem)
    fit = problem.minimize(fit, _TRIAL_ITERATIONS)
    for index in np.argsort(-compute_response_energies(problem, fit)):
        fit = _select_response_structure(problem, fit, index)
    return problem.minimize(_release_lone_integrators(problem, fit), _FINAL_ITERATIONS)


def _release_lone_integrators(problem: OutputProblem, fit: OutputFit) -> OutputFit:
    """Let every response self-regulate if one clearly does, since they share the output's balance.

    The criterion prefers an integrator wherever the log shows too little of a slow response.
    """
    is_unknown = np.array([known.is_integrating is None for known in problem.constraints])
    is_integrating = is_unknown & (fit.parameters[:, A0] == 0)
    energies = compute_response_energies(problem, fit)
    is_clear = fit.is_free[:, A0] & (energies > _MIN_SIBLING_ENERGY * energies.max())
    if not (is_integrating.any() and is_clear.any()):
        return fit
    parameters, is_free = fit.parameters.copy(), fit.is_free.copy()
    slowest = estimate_settling_scale(parameters[is_clear]).max() + 1
    parameters[is_integrating, A0] = parameters[is_integrating, A1] / slowest
    is_free[is_integrating, A0] = True
    released = problem.minimize(problem.evaluate(parameters, is_free), _FINAL_ITERATIONS)
    scales = estimate_settling_scale(released.parameters[is_integrating])
    is_plausible = (
        scales.max() < _MAX_SIBLING_RATIO * slowest and released.deviance < fit.deviance + 1
    )
    return released if is_plausible else fit


def fit_nonparametric_arx(problem: OutputProblem) -> NonparametricFit:
    """Regress the output on pooled lags of itself and of every input."""
    segments, filter_count = problem.segments, len(problem.lag_basis)
    spectra = np.concatenate([problem.output[None], problem.inputs])
    regressors = segments.invert(problem.lag_basis[:, None] * spectra[:, None])
    regressors, target = regressors.reshape(-1, segments.row_count), segments.invert(problem.output)
    parts = regressors @ problem.nuisance.T
    coefficients = solve_normal_equations(
        regressors @ regressors.T - parts @ parts.T,
        regressors @ target - parts @ (problem.nuisance @ target),
    )
    return NonparametricFit(1 - coefficients[:filter_count] @ problem.lag_basis, regressors, target)


def _fit_first_order(problem: OutputProblem) -> OutputFit:
    """Fit a first-order model of each input, starting from a nonparametric ARX fit."""
    input_count = len(problem.inputs)
    parameters, is_free = np.tile(NO_RESPONSE, (input_count, 1)), np.zeros((input_count, 5), bool)
    whitening, regressors, target = fit_nonparametric_arx(problem)
    input_indices = np.arange(len(regressors)) // len(problem.lag_basis) - 1
    for index in range(input_count):
        start, significance = _search_grid(
            problem, index, whitening, target, regressors[input_indices != index], has_zero=False
        )
        if significance > _MIN_SIGNIFICANCE or np.isfinite(problem.constraints[index].gain_std):
            structure = Structure(False, False, False)
            parameters[index], is_free[index] = _apply_constraints(problem, index, start, structure)
    return problem.evaluate(parameters, is_free)


def _select_response_structure(problem: OutputProblem, fit: OutputFit, index: int) -> OutputFit:
    """Return the best of `fit` and its variants with another model of one response."""
    penalty = _PENALTY_FACTOR * np.log(problem.segments.row_count)

    def compute_score(candidate: OutputFit) -> float:
        free_count = candidate.is_free[index].sum()
        existence_penalty = max(_MIN_SIGNIFICANCE - 3 * penalty, 0) * (free_count > 0)
        # A controller that takes an inverse response for dead time can be unstable, while the
        # opposite error is benign. So such a zero is not penalized.
        b0, b1 = candidate.parameters[index, [B0, B1]]
        free_count -= int(b0 * b1 < 0 and abs(b1) > abs(b0))
        return candidate.deviance + penalty * free_count + existence_penalty

    def refit_response(start: np.ndarray, structure: Structure | None) -> OutputFit:
        parameters, is_free = fit.parameters.copy(), fit.is_free.copy()
        parameters[index], is_free[index] = start, False
        if structure:
            parameters[index], is_free[index] = _apply_constraints(problem, index, start, structure)
        # The other responses keep their dynamics during a trial.
        is_trial = is_free & ((np.arange(len(is_free)) == index)[:, None] | (np.arange(5) == B0))
        trial = problem.minimize(problem.evaluate(parameters, is_trial), _TRIAL_ITERATIONS)
        return trial._replace(is_free=is_free)

    whitening, transform = problem.get_whitening_filter(fit), problem.segments.transform
    response = evaluate_transfer_function(fit.parameters[index], transform) * problem.inputs[index]
    target = fit.residuals + problem.segments.invert(whitening * response)
    is_other = fit.is_free & (np.arange(len(fit.is_free)) != index)[:, None]
    regressors = fit.regressors
    if is_other.any():
        regressors = np.vstack(
            [regressors, problem.compute_jacobian(fit._replace(is_free=is_other))]
        )

    start, significance = _search_grid(problem, index, whitening, target, regressors, False)
    if significance < _MIN_SIGNIFICANCE / 2 and not fit.is_free[index].any():
        return fit
    candidates = [fit]
    if not fit.is_free[index].any() or not _is_similar(start, fit.parameters[index]):
        candidates.append(refit_response(start, Structure(False, False, False)))
    if significance < 2 * _MIN_SIGNIFICANCE and np.isnan(problem.constraints[index].gain_std):
        candidates.append(refit_response(NO_RESPONSE, None))
    if significance > _MIN_SIGNIFICANCE:
        first_order = min(candidates, key=compute_score).parameters[index]
        start, _ = _search_grid(problem, index, whitening, target, regressors, True, first_order)
        candidates.append(refit_response(start, Structure(False, True, True)))
        candidates.append(refit_response(_split_delay(first_order), Structure(False, True, False)))
        if first_order[DELAY] > _MIN_INVERSE_DELAY:
            start = replace_delay_with_zero(first_order, _INVERSE_FRACTION)
            candidates.append(refit_response(start, Structure(False, True, True)))
    best = min(candidates, key=compute_score)
    while True:
        reductions = [refit_response(*x) for x in _list_reductions(problem, best, index)]
        reduced = min([best, *reductions], key=compute_score)
        if reduced is best:
            return best
        best = reduced


def _list_reductions(
    problem: OutputProblem, fit: OutputFit, index: int
) -> Iterator[tuple[np.ndarray, Structure]]:
    """Yield a start for each simpler structure of a response that a Wald test does not rule out."""
    is_free, parameters = fit.is_free[index], fit.parameters[index]
    if not is_free.any():
        return
    tested = fit._replace(is_free=fit.is_free & (np.arange(len(fit.is_free)) == index)[:, None])
    information, _ = problem.compute_information(tested, problem.compute_jacobian(tested))
    variances = np.zeros(5)
    variances[is_free] = solve_normal_equations(information, np.eye(len(information))).diagonal()
    is_weak = parameters**2 < _MAX_WALD_PENALTIES * np.log(problem.segments.row_count) * variances
    structure = Structure(not is_free[A0], is_free[A1], is_free[B1])
    if is_weak[A0] and problem.constraints[index].is_integrating is not False:
        yield parameters, structure._replace(is_integrating=True)
    if is_weak[B1]:
        yield parameters * (np.arange(5) != B1), structure._replace(has_zero=False)
    if is_weak[A1] and not structure.has_zero:
        merged = parameters / parameters[A1]
        merged[DELAY] = min(parameters[DELAY] + 1 / parameters[A1] - 1, problem.max_delay)
        merged[A0] = min(merged[A0], 1)
        yield merged, structure._replace(has_second_pole=False)


def _apply_constraints(
    problem: OutputProblem, index: int, parameters: np.ndarray, structure: Structure
) -> tuple[np.ndarray, np.ndarray]:
    """Return `parameters` and the mask of the free ones, under `structure` and what is known."""
    known, parameters = problem.constraints[index], parameters.copy()
    structure = structure._replace(
        is_integrating=bool(structure.is_integrating or known.is_integrating)
    )
    is_free = structure.is_free.astype(bool)
    if structure.is_integrating:
        parameters[A0] = 0
    if np.isfinite(known.time_constant):
        parameters = build_first_order_model(
            compute_gain(parameters).item(),
            parameters[DELAY],
            known.time_constant,
            bool(known.is_integrating),
        )
        is_free[[B1, A0, A1]] = False
    if np.isfinite(known.delay):
        parameters[DELAY], is_free[DELAY] = known.delay, False
    if np.isfinite(known.gain_std) and parameters[B0] == 0:
        parameters[B0] = known.gain_mean * (parameters[A0] or parameters[A1])
    return parameters, is_free


def _split_delay(first_order: np.ndarray) -> np.ndarray:
    """Return a second-order model in which a lag replaces a part of the dead time."""
    lag = min(first_order[DELAY] / 2, estimate_settling_scale(first_order) / 3 or np.inf) + 0.3
    parameters = first_order.copy()
    rate, a0 = 1 / (1 + lag), first_order[A0]
    parameters[[B0, A0, A1]] = first_order[B0] * rate, a0 * rate, rate + a0 - rate * a0
    parameters[DELAY] = max(first_order[DELAY] - lag, 0)
    return parameters


def _is_similar(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two models have the same sign, and dead times in one cell of the grid."""
    ratio = (first[DELAY] + 3) / (second[DELAY] + 3)
    return first[B0] * second[B0] > 0 and 1 / _DELAY_GRID_RATIO < ratio < _DELAY_GRID_RATIO


def compute_response_energies(problem: OutputProblem, fit: OutputFit) -> np.ndarray:
    """Return [inputs], the energy of each whitened response, in residual variances."""
    responses = evaluate_transfer_function(fit.parameters, problem.segments.transform)
    spectra = (responses * problem.get_whitening_filter(fit))[:, None] * problem.inputs
    return np.square(problem.segments.invert(spectra)).sum(axis=1) / problem.get_residual_variance(
        fit
    )


def _search_grid(
    problem: OutputProblem,
    index: int,
    whitening: np.ndarray,
    target: np.ndarray,
    regressors: np.ndarray,
    has_zero: bool,
    first_order: np.ndarray | None = None,
) -> tuple[np.ndarray, float]:
    """Return the best model of one response on the grid, and the deviance that it explains.

    Args:
        problem: The output's data.
        index: The input.
        whitening: [frequencies], the disturbance model's whitening filter.
        target: [rows], the whitened output.
        regressors: [n, rows], which are fitted along with each candidate.
        has_zero: Whether to search the second-order models, or else the first-order ones.
        first_order: If given, the dead times are limited to about that of this model.
    """
    segments, known = problem.segments, problem.constraints[index]
    count = int(np.log(problem.max_delay + 3) / np.log(_DELAY_GRID_RATIO))
    delays = np.geomspace(3, problem.max_delay + 3, count) - 3
    if first_order is not None:
        delays = np.linspace(0, 1.1 * first_order[DELAY] + 1, _SECOND_ORDER_DELAY_COUNT)
    delays = np.unique(np.round([known.delay] if np.isfinite(known.delay) else delays)).astype(int)
    poles = _SECOND_ORDER_POLES if has_zero else _FIRST_ORDER_POLES
    numerators = np.eye(2)[: 1 + has_zero]
    grid = np.zeros((len(poles), len(numerators), 5))
    grid[..., :DELAY], grid[..., A0:] = numerators, poles[:, None]
    responses = evaluate_transfer_function(grid, segments.transform)
    filtered = segments.transform.inverse(
        responses[..., None, :] * (whitening * problem.inputs[index])
    )
    length, padding = filtered.shape[-1], delays.max()
    filtered = np.pad(filtered, [(0, 0)] * 3 + [(padding, 0)])

    basis = np.vstack([problem.nuisance, regressors])
    target = problem.remove_regressors(target[None], regressors)[0]
    inverse_gram = solve_normal_equations(basis @ basis.T, np.eye(len(basis)))
    best_score, best = 0.0, NO_RESPONSE
    for delay in delays:
        columns = segments.select_rows(filtered[..., padding - delay :][..., :length])
        parts = (columns.reshape(-1, len(target)) @ basis.T).reshape(*columns.shape[:2], -1)
        gram = columns @ columns.mT
        gram = gram * (1 + 1e-7 * np.eye(len(numerators))) - parts @ inverse_gram @ parts.mT
        products = columns @ target
        solutions = np.linalg.solve(gram + 1e-200 * np.eye(len(numerators)), products[..., None])
        scores = (solutions[..., 0] * products).sum(axis=1)
        if known.sign is not None:
            scores *= solutions[:, 0, 0] * known.sign > 0
        if scores.max() > best_score:
            best_score, pole_index = scores.max(), scores.argmax()
            best = grid[pole_index, 0].copy()
            best[: len(numerators)], best[DELAY] = solutions[pole_index, :, 0], delay
    remaining = max(1 - best_score / (target @ target + 1e-300), 1e-12)
    return best, -len(target) * np.log(remaining)
