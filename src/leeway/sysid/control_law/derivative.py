"""Finds the derivative term and its filter, which set the valve travel that noise causes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leeway.sysid.control_law.equation import DerivativeFilter, LoopSeries, Term
from leeway.sysid.control_law.instruments import FilteredEquation
from leeway.sysid.control_law.moments import Moments, compute_whitening
from leeway.sysid.control_law.spectrum import (
    Spectrum,
    compute_move_response,
    estimate_logged_variance,
)

DEFAULT_FILTER_RATIO = 0.1  # Filter time per derivative time: the usual setting of a DCS.
# The other constants were chosen on simulated loops. Costs are in units of chi-squared.
_FILTER_POLES = (0.0, 0.2, 0.5, 0.7, 0.85, 0.93)  # The initial grid.
_REFINEMENT_COUNT = 4
_DERIVATIVE_TIMES = np.r_[0, np.geomspace(0.2, 8, 24)]  # Periods. Longer ones show in the moments.
_DISPERSION_TIMES = np.r_[0, np.geomspace(0.2, 30, 9)]  # Periods.
_STANDARD_ERROR_GRID = np.linspace(-4, 4, 13)
_PRIOR_STD = 0.15  # Of the logarithm of a ratio that is usually 1.
_MAX_FILTER_COSTS = 2.0, 7.0  # For no filter, and for one of an unusual time constant.
_MAX_NOISE_COST = 12.0  # For a live sensor whose noise differs from the logged one's.
_MIN_DERIVATIVE_GAIN = 16.0  # The cost that a derivative term must save.
_MIN_SPECTRAL_GAIN = 30.0  # The same for one that the moments do not show.


class DerivativeEstimate(NamedTuple):
    time: float  # Periods. 0: no derivative action.
    standard_error: float
    filter: DerivativeFilter


def search_filter(
    compute_cost: Callable[[DerivativeFilter], float], tolerance: float = 1.0
) -> DerivativeFilter:
    """Return the derivative filter of least cost, by a grid and parabolic interpolation.

    Args:
        compute_cost: Returns a positive cost.
        tolerance: The factor by which a filter must reduce the cost.
    """
    costs = {pole: compute_cost(DerivativeFilter.from_pole(pole)) for pole in _FILTER_POLES}
    for _ in range(_REFINEMENT_COUNT):
        if max(costs.values()) <= tolerance * min(costs.values()):
            break
        poles = sorted(costs)
        center = int(np.clip(np.argmin([costs[x] for x in poles]), 1, len(poles) - 2))
        poles = poles[center - 1 : center + 2]
        curvature, slope, _ = np.linalg.solve(np.vander(poles), [costs[x] for x in poles])
        if curvature <= 0:
            break
        pole = round(float(np.clip(-slope / (2 * curvature), poles[0], poles[-1])), 3)
        if pole in costs:
            break
        costs[pole] = compute_cost(DerivativeFilter.from_pole(pole))
    candidates = {DerivativeFilter.from_pole(pole): cost for pole, cost in costs.items()}
    candidates[DerivativeFilter(span=2)] = compute_cost(DerivativeFilter(span=2))
    candidates[DerivativeFilter()] /= tolerance
    return min(candidates, key=candidates.__getitem__)


def estimate_derivative(
    series: LoopSeries, equation: FilteredEquation, moments: Moments, coefficients: np.ndarray
) -> DerivativeEstimate:
    """Return the derivative term of a loop whose log is not what the controller read.

    The cost adds the misfit of the instruments' moments, the misfit of the action's spectrum, and
    bounded penalties for an unusual filter and for live noise that differs from the logged noise.

    Args:
        series: The loop's signals.
        equation: Filtered for `coefficients`.
        moments: Of `equation`.
        coefficients: [regressors] The preliminary law. Its zero terms are left out.
    """
    gain, integral_gain = coefficients[: Term.DERIVATIVE]
    absent = DerivativeEstimate(0.0, 0.0, DerivativeFilter())
    if abs(integral_gain) >= abs(gain):  # The loop is faster than the log.
        return absent
    moves = series.remove_exogenous_moves(equation.unfiltered, coefficients)
    spectrum = Spectrum.from_changes(series.action, moves, equation.forward_filter.is_inlier)
    logged_variance = estimate_logged_variance(series.measurement)
    hold_age = series.measurement.ages.mean() if spectrum else 0  # Only a spectrum can correct it.
    projections = moments.block_projections.sum(axis=0)
    _, chance = moments.compute_predictable_energy(coefficients)
    variance = max(
        chance / len(projections), moments.compute_residual_variance(coefficients), 1e-300
    )
    others = [x for x in np.flatnonzero(coefficients) if x != Term.DERIVATIVE]
    basis = (
        compute_whitening(projections[:, others].T @ projections[:, others])
        @ projections[:, others].T
    )
    # Projects on the instruments, and removes what the other terms explain.
    projector = (np.eye(len(projections)) - basis.T @ basis) / np.sqrt(variance)
    target = projector @ projections[:, -1]
    changes = series.setpoint_changes - equation.unfiltered[Term.PROPORTIONAL]
    dispersion = _estimate_dispersion(spectrum, gain, integral_gain) if spectrum else 1
    profiles: dict[DerivativeFilter, tuple[np.ndarray, np.ndarray]] = {}

    def compute_cost(derivative: DerivativeFilter) -> float:
        term = equation.forward_filter.apply(series.build_derivative_terms(derivative, changes)[0])
        regressor = gain * projector @ (moments.whitening @ (equation.instruments @ term))
        precision = max(regressor @ regressor, 1e-12)
        center = regressor @ target / precision
        # Interpolation smooths the measurement, which inflates the time by up to its holds' age.
        errors = np.sqrt([1 / precision + hold_age**2, 1 / precision])
        offsets = np.outer(errors, _STANDARD_ERROR_GRID).ravel()
        times = np.unique(np.r_[_DERIVATIVE_TIMES, (center + offsets).clip(min=0)])
        costs = ((times - center) / np.where(times < center, *errors)) ** 2
        costs += np.sum((target - center * regressor) ** 2)
        attenuation = (
            (1 + 2 * derivative.time) * derivative.span / (1 + 2 * DEFAULT_FILTER_RATIO * times)
        )
        costs += _compute_prior_cost(
            attenuation, _MAX_FILTER_COSTS[derivative != DerivativeFilter()]
        )
        if spectrum:
            responses = compute_move_response(gain, integral_gain, gain * times, derivative)
            live_variances, spectral_costs = spectrum.fit_noise(responses)
            costs += spectral_costs / dispersion
            if logged_variance > 0:
                costs += _compute_prior_cost(live_variances / logged_variance, _MAX_NOISE_COST)
        profiles[derivative] = times, costs
        return float(costs.min())

    def compute_saving(derivative: DerivativeFilter) -> float:
        return float(profiles[DerivativeFilter()][1][0] - profiles[derivative][1].min())

    compute_cost(DerivativeFilter())
    min_saving = _MIN_DERIVATIVE_GAIN if coefficients[Term.DERIVATIVE] else _MIN_SPECTRAL_GAIN
    if not coefficients[Term.DERIVATIVE] and compute_saving(DerivativeFilter()) < min_saving / 4:
        return absent
    derivative = search_filter(compute_cost)
    if compute_saving(derivative) < min_saving:
        return absent
    times, costs = profiles[derivative]
    weights = np.exp((costs.min() - costs) / 2) * np.gradient(times)
    time = np.average(times, weights=weights)
    variance = np.average((times - time) ** 2, weights=weights)
    return DerivativeEstimate(float(time), float(np.sqrt(variance)), derivative)


def _estimate_dispersion(spectrum: Spectrum, gain: float, integral_gain: float) -> float:
    """Return the chi-squared per band of the derivative term that best fits `spectrum`, from 1.

    It is large where the loop's own feedback ripples the spectrum, which is then less informative.
    """
    derivative_gains = gain * _DISPERSION_TIMES
    responses = [
        compute_move_response(gain, integral_gain, derivative_gains, derivative)
        for derivative in map(DerivativeFilter.from_pole, _FILTER_POLES)
    ]
    _, costs = spectrum.fit_noise(np.concatenate(responses))
    return max(float(costs.min()) / len(spectrum.power), 1.0)


def _compute_prior_cost(ratios: np.ndarray, max_cost: float) -> np.ndarray:
    """Return the cost of `ratios` under a log-normal prior about 1, limited to `max_cost`."""
    return np.minimum((np.log(ratios.clip(min=1e-12)) / _PRIOR_STD) ** 2, max_cost)
