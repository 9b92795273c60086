"""The prediction-error fit of one output: a Box-Jenkins model with an integrated disturbance.

    y = Σ_j G_j u_j + v,        L (1 - w) v = Γ z + e

Each G_j is a `transfer_function`. The disturbance v has a unit root, so that loads and drifts do
not bias the fit, and L is a long autoregression. The nuisance regressors z are described in
`leeway.sysid.innovations`. L and Γ are linear, and are eliminated at each iterate of G (variable
projection). The parameters of G follow by Levenberg-Marquardt.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.sysid.segments import Segments
from leeway.sysid.transfer_function import (
    A0,
    A1,
    B0,
    DELAY,
    MIN_RATE,
    compute_gain,
    evaluate_jacobian,
    evaluate_transfer_function,
)

# All chosen empirically.
_RIDGE = 1e-10  # Relative to the diagonal of a Gram matrix.
_MIN_RELATIVE_ERROR = 1e-10  # Of the increments' sum of squares. Keeps an exact fit's finite.
_INITIAL_DAMPING, _DAMPING_FACTOR, _MAX_REJECTED_STEPS = 1e-4, 10, 4
_DEVIANCE_TOLERANCE = 0.3  # An iteration that gains less is the last.
_MAX_RATE_DECREASE = 0.2  # The factor by which one step may lower a0 or a1.


class ResponseConstraint(NamedTuple):
    """What is known of one response, in the fit's units. NaN and None mean unknown."""

    sign: int | None = None  # 0: the input has no effect.
    delay: float = np.nan
    is_integrating: bool | None = None
    gain_mean: float = np.nan
    gain_std: float = np.nan
    time_constant: float = np.nan


class OutputFit(NamedTuple):
    """A model of one output.

    Attributes:
        parameters: [inputs, 5].
        is_free: [inputs, 5], the estimated parameters.
        lag_coefficients: [filters], the coefficients of 1 - L on the lag basis.
        regressors: [filters, rows], the disturbance's filtered increments.
        residuals: [rows], the one-step prediction errors.
        deviance: -2 times the log posterior, up to a constant.
    """

    parameters: np.ndarray
    is_free: np.ndarray
    lag_coefficients: np.ndarray
    regressors: np.ndarray
    residuals: np.ndarray
    deviance: float


@dataclass(frozen=True)
class OutputProblem:
    """The data of one output's fit. The spectra are z-transforms of increments.

    Attributes:
        segments: The rows.
        output: [segments, frequencies].
        inputs: [inputs, segments, frequencies].
        lag_basis: [filters, frequencies].
        nuisance: [regressors, rows], orthonormal.
        constraints: One for each input.
        max_delay: Periods.
    """

    segments: Segments
    output: np.ndarray
    inputs: np.ndarray
    lag_basis: np.ndarray
    nuisance: np.ndarray
    constraints: list[ResponseConstraint]
    max_delay: int

    def evaluate(self, parameters: np.ndarray, is_free: np.ndarray) -> OutputFit:
        """Return the fit with these transfer functions and the best disturbance model."""
        segments, is_active = self.segments, parameters[:, :DELAY].any(axis=1)
        responses = evaluate_transfer_function(parameters[is_active], segments.transform)
        disturbance = self.output - (responses[:, None] * self.inputs[is_active]).sum(axis=0)
        columns = segments.invert(self._filters[:, None] * disturbance)
        projections = columns @ self.nuisance.T
        gram = columns @ columns.T - projections @ projections.T
        coefficients = solve_normal_equations(gram[1:, 1:], gram[1:, 0])
        weights = np.append(1, -coefficients)
        residuals = weights @ columns - weights @ projections @ self.nuisance
        prior_errors, _ = self._linearize_prior(parameters)
        deviance = segments.row_count * np.log(residuals @ residuals + self._error_floor)
        deviance += prior_errors @ prior_errors
        return OutputFit(parameters, is_free, coefficients, columns[1:], residuals, deviance)

    def minimize(self, fit: OutputFit, max_iterations: int) -> OutputFit:
        """Return `fit` after Levenberg-Marquardt iterations on its free parameters."""
        damping = _INITIAL_DAMPING
        for _ in range(max_iterations * fit.is_free.any()):
            information, gradient = self.compute_information(fit, self.compute_jacobian(fit))
            values = fit.parameters[fit.is_free]
            low, high = (bound[fit.is_free] for bound in self._get_step_bounds(fit.parameters))
            for _ in range(_MAX_REJECTED_STEPS):
                damped = information + damping * np.diag(information.diagonal())
                step = _solve_bounded_step(damped, gradient, low - values, high - values)
                if 2 * step @ gradient - step @ information @ step < _DEVIANCE_TOLERANCE:
                    return fit
                parameters = fit.parameters.copy()
                parameters[fit.is_free] = np.clip(values + step, low, high)
                candidate = self.evaluate(parameters, fit.is_free)
                if candidate.deviance < fit.deviance:
                    break
                damping = max(damping, _INITIAL_DAMPING) * _DAMPING_FACTOR**2
            else:
                return fit
            fit, decrease = candidate, fit.deviance - candidate.deviance
            damping /= _DAMPING_FACTOR
            if decrease < _DEVIANCE_TOLERANCE:
                break
        return fit

    def get_whitening_filter(self, fit: OutputFit) -> np.ndarray:
        """Return L, [frequencies]."""
        return 1 - fit.lag_coefficients @ self.lag_basis

    def compute_jacobian(self, fit: OutputFit) -> np.ndarray:
        """Return [free parameters, rows], the derivatives of the prediction.

        What the disturbance model and the nuisance regressors could explain instead is removed.
        """
        transform, whitening = self.segments.transform, self.get_whitening_filter(fit)
        spectra = [
            evaluate_jacobian(parameters, transform)[is_free, None] * (whitening * spectrum)
            for parameters, is_free, spectrum in zip(
                fit.parameters, fit.is_free, self.inputs, strict=True
            )
            if is_free.any()
        ]
        return self.remove_regressors(self.segments.invert(np.concatenate(spectra)), fit.regressors)

    def remove_regressors(self, columns: np.ndarray, regressors: np.ndarray) -> np.ndarray:
        """Return the residuals of `columns` on `regressors` and the nuisance, each [n, rows]."""
        column_parts, regressor_parts = columns @ self.nuisance.T, regressors @ self.nuisance.T
        coefficients = solve_normal_equations(
            regressors @ regressors.T - regressor_parts @ regressor_parts.T,
            regressors @ columns.T - regressor_parts @ column_parts.T,
        ).T
        nuisance_part = (column_parts - coefficients @ regressor_parts) @ self.nuisance
        return columns - coefficients @ regressors - nuisance_part

    def compute_information(
        self, fit: OutputFit, jacobian: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the information matrix and the score of the free parameters, with the prior's."""
        variance = self.get_residual_variance(fit)
        prior_errors, prior_jacobian = self._linearize_prior(fit.parameters)
        prior_jacobian = prior_jacobian[:, fit.is_free]
        return (
            jacobian @ jacobian.T / variance + prior_jacobian.T @ prior_jacobian,
            jacobian @ fit.residuals / variance - prior_errors @ prior_jacobian,
        )

    def get_residual_variance(self, fit: OutputFit) -> float:
        return (fit.residuals @ fit.residuals + self._error_floor) / self.segments.row_count

    def _get_step_bounds(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.full((2, *parameters.shape), [[[-np.inf]], [[np.inf]]])
        signs = np.array([constraint.sign or 0 for constraint in self.constraints])
        low[signs > 0, B0], high[signs < 0, B0] = 0, 0
        low[:, DELAY], high[:, DELAY] = 0, self.max_delay
        low[:, A0] = np.maximum(_MAX_RATE_DECREASE * parameters[:, A0], MIN_RATE**2)
        low[:, A1] = np.maximum(_MAX_RATE_DECREASE * parameters[:, A1], MIN_RATE)
        high[:, [A0, A1]] = 1
        return low, high

    def _linearize_prior(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the stated gains' standardized errors, and their Jacobian [gains, inputs, 5]."""
        indices = [i for i, known in enumerate(self.constraints) if np.isfinite(known.gain_std)]
        errors, jacobian = np.zeros(len(indices)), np.zeros((len(indices), *parameters.shape))
        for row, index in enumerate(indices):
            known, gain = self.constraints[index], compute_gain(parameters[index])
            divisor = A0 if parameters[index, A0] > 0 else A1
            errors[row] = (gain - known.gain_mean) / known.gain_std
            slope = 1 / (parameters[index, divisor] * known.gain_std)
            jacobian[row, index, [B0, divisor]] = slope, -gain * slope
        return errors, jacobian

    @cached_property
    def _filters(self) -> np.ndarray:
        return np.insert(self.lag_basis, 0, 1, axis=0)

    @cached_property
    def _error_floor(self) -> float:
        return _MIN_RELATIVE_ERROR * np.square(self.segments.invert(self.output)).sum() + 1e-30


def solve_normal_equations(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Solve `gram @ x = products` with a ridge that does not depend on the columns' scales."""
    scales = np.sqrt(np.where(gram.diagonal() > 1e-200, gram.diagonal(), 1))  # 1 for a 0 column.
    scaled = gram / scales / scales[:, None] + _RIDGE * np.eye(len(gram))
    return (np.linalg.solve(scaled, (products.T / scales).T).T / scales).T


def orthonormalize(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, [rank, rows], of the span of `columns`, [n, rows]."""
    gram = columns @ columns.T
    scales = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / scales / scales[:, None])
    is_kept = eigenvalues > 1e-8
    return (eigenvectors[:, is_kept] / eigenvalues[is_kept] ** 0.5).T / scales @ columns


def _solve_bounded_step(
    information: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return the Newton step within bounds. A component that exceeds one is fixed at it."""
    step, is_free = np.zeros(len(gradient)), information.diagonal() > 0
    while is_free.any():
        products = gradient - information[:, ~is_free] @ step[~is_free]
        step[is_free] = solve_normal_equations(information[is_free][:, is_free], products[is_free])
        is_outside = (step < low) | (step > high)
        if not is_outside.any():
            break
        step, is_free = np.clip(step, low, high), is_free & ~is_outside
    return step
