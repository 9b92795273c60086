"""The uncertainty of one output's fit, as samples of its parameters.

The inverse information matrix assumes white errors of constant variance and an exact structure. A
block jackknife assumes neither, and shows when a few setpoint steps carry the whole estimate, but
it is noisy. The covariance combines the two.
"""

import numpy as np

from leeway.sysid.prediction_error import OutputFit, OutputProblem, solve_normal_equations
from leeway.sysid.transfer_function import A0, A1, B0, B1, DELAY, MIN_RATE

SAMPLE_COUNT = 400
# All chosen empirically, for 95% intervals that hold on the field benchmark's development cases.
_BLOCK_COUNT = 16
_INFORMATION_WEIGHT, _JACKKNIFE_WEIGHT = 0.7, 1.0
_STRUCTURAL_GAIN_STD = 0.025  # Relative. For the errors of a low-order linear model.
_STRUCTURAL_DELAY_STD = 0.25  # Periods.
_SHORT_LAG = 10  # Periods beyond the dead time.
_MIN_RATE_FRACTION = 0.15  # Of the estimate of a0 or a1.


def sample_parameters(
    problem: OutputProblem, fit: OutputFit, rng: np.random.Generator
) -> np.ndarray:
    """Return [`SAMPLE_COUNT`, inputs, 5], in antithetic pairs around the fit.

    A response that the fit omitted has a gain around 0, whose spread shows how large an effect the
    log could have hidden.
    """
    has_response = fit.is_free.any(axis=1)
    parameters, is_free = fit.parameters.copy(), fit.is_free.copy()
    if has_response.any():  # An omitted response takes the dynamics of the first significant one.
        parameters[~has_response, DELAY:] = parameters[has_response][0, DELAY:]
    is_free[:, B0] = True
    # A zero of under one period, or a lag at its bound of 0, acts like a fractional dead time. The
    # information matrix can be singular if both are free.
    has_delay = is_free[:, DELAY]
    is_free[:, B1] &= ~has_delay | (abs(parameters[:, B1]) >= abs(parameters[:, B0]))
    is_free[:, A1] &= ~has_delay | (parameters[:, A1] < 1)
    fit = fit._replace(parameters=parameters, is_free=is_free)
    jacobian = problem.compute_jacobian(fit)
    information, score = problem.compute_information(fit, jacobian)
    identity = np.eye(len(information))
    # An input that never varies has no information, and keeps a gain of 0.
    is_informed = information.diagonal() > 1e-12
    covariance = solve_normal_equations(information, identity) * np.outer(is_informed, is_informed)

    variance, estimates = problem.get_residual_variance(fit), []
    for rows in np.array_split(np.arange(jacobian.shape[1]), _BLOCK_COUNT):
        block = jacobian[:, rows] / variance**0.5
        block_score = block @ fit.residuals[rows] / variance**0.5
        # A part of the block's information stays, in case no other block has any.
        remaining = information - (1 - 1 / _BLOCK_COUNT) * block @ block.T
        estimates.append(is_informed * solve_normal_equations(remaining, score - block_score))
    deviations = estimates - np.mean(estimates, axis=0)
    covariance = _INFORMATION_WEIGHT * covariance + _JACKKNIFE_WEIGHT * deviations.T @ deviations

    stds = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / stds / stds[:, None])
    root = stds[:, None] * eigenvectors * np.maximum(eigenvalues, 0) ** 0.5
    offsets = np.zeros((SAMPLE_COUNT // 2, *parameters.shape))
    offsets[:, is_free] = rng.normal(size=(len(offsets), len(root))) @ root.T
    gain_noise, delay_noise = rng.normal(size=(2, *offsets.shape[:2]))
    offsets[..., [B0, B1]] += _STRUCTURAL_GAIN_STD * gain_noise[..., None] * parameters[:, [B0, B1]]
    offsets[..., DELAY] += _STRUCTURAL_DELAY_STD * delay_noise * is_free[:, DELAY]
    samples = _add_offsets(
        parameters, np.stack([offsets, -offsets], axis=1).reshape(-1, *parameters.shape)
    )
    # A stated dead time may exceed `max_delay`.
    max_delays = np.maximum(parameters[:, DELAY], problem.max_delay)
    samples[..., DELAY] = samples[..., DELAY].clip(0, max_delays)
    for rate in (A0, A1):
        samples[..., rate] = samples[..., rate].clip(_MIN_RATE_FRACTION * parameters[:, rate], 1)
    samples[..., A1] = np.maximum(samples[..., A1], MIN_RATE)
    return samples


def _add_offsets(parameters: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `parameters` plus `offsets`, along the curve on which the fit stays good.

    A short lag trades off against the dead time as 1 / a1, and leaves b0, b1 and a0 over a1 fixed.
    Beside a lead of over one period it trades off against that zero instead, which is linear.
    """
    rates = parameters[:, [A1]]
    has_lead = parameters[:, [B0]] * parameters[:, [B1]] > parameters[:, [B0]] ** 2
    is_short = (1 / rates < parameters[:, [DELAY]] + _SHORT_LAG) & ~has_lead
    # An offset that would make a slow pole unstable is shortened, since b0 falls along with a0.
    max_decrease = (1 - _MIN_RATE_FRACTION) * parameters[:, [A0]]
    decrease = offsets[..., [A1]] / rates * parameters[:, [A0]] * is_short - offsets[..., [A0]]
    offsets = offsets * np.where(
        decrease > max_decrease, max_decrease / np.maximum(decrease, 1e-300), 1
    )
    relative = offsets[..., [A1]] / rates
    factors = 1 / np.clip(1 - relative, rates, 1 / _MIN_RATE_FRACTION)
    curved = factors * (parameters + offsets - relative * parameters)
    curved[..., DELAY] = parameters[:, DELAY] + offsets[..., DELAY]
    return np.where(is_short, curved, parameters + offsets)
