"""The unmeasured disturbance of an identified plant, as a vector autoregression on increments."""

import numpy as np

from leeway.data.log import Log
from leeway.sysid.plant_model import PlantModel, select_signals
from leeway.sysid.prediction_error import solve_normal_equations
from leeway.sysid.segments import Segments, ZTransform, build_lag_basis, compute_increments
from leeway.sysid.transfer_function import evaluate_transfer_function

# All chosen empirically.
_MAX_LAG = 200  # Periods.
_ROWS_PER_LAG = 30
_IMPULSE_LENGTH = 4096  # Periods.
_TAPER = 3  # Time constants in the length of an impulse response.


def compute_disturbances(log: Log, segments: Segments, model: PlantModel) -> np.ndarray:
    """Return [outputs, segments, length], the increments of the outputs that `model` leaves."""
    transform = segments.transform
    outputs, inputs = (
        compute_increments(segments.gather(select_signals(model.linearize_log(log), names)))
        for names in (model.outputs, model.inputs)
    )
    responses = evaluate_transfer_function(model.parameters, transform)
    return outputs - transform.inverse(
        np.einsum("oif,isf->osf", responses, transform.forward(inputs))
    )


def estimate_white_noise(segments: Segments, disturbances: np.ndarray) -> np.ndarray:
    """Return [outputs], the standard deviation of the white noise in the logged outputs.

    White noise of variance σ² adds -σ² to the autocovariance of the increments at lag 1, and
    nothing at lag 2, where a smooth disturbance adds about as much as at lag 1.
    """
    rows = segments.select_rows(disturbances)
    first, second = ((rows[:, lag:] * rows[:, :-lag]).mean(axis=1) for lag in (1, 2))
    return np.sqrt(np.maximum(np.maximum(second, 0) - first, 0))


def estimate_autocovariance(
    segments: Segments, disturbances: np.ndarray, length: int
) -> np.ndarray:
    """Return [`length`, outputs, outputs]: E[x(t + lag) x(t)ᵀ] of the increments x."""
    transform, output_count = segments.transform, len(disturbances)
    max_lag = min(_MAX_LAG, segments.row_count // _ROWS_PER_LAG, transform.length // 3)
    basis = build_lag_basis(max_lag)
    spectra = transform.forward(basis)[:, None, None] * transform.forward(disturbances)
    regressors = segments.invert(spectra).reshape(-1, segments.row_count)
    targets = segments.select_rows(disturbances)
    coefficients = solve_normal_equations(regressors @ regressors.T, regressors @ targets.T)
    residuals = targets - coefficients.T @ regressors
    covariance = residuals @ residuals.T / segments.row_count

    transform = ZTransform(_IMPULSE_LENGTH)
    coefficients = coefficients.reshape(len(basis), output_count, output_count)
    polynomial = np.eye(output_count) - np.einsum(
        "kf,kio->foi", transform.forward(basis), coefficients
    )
    impulses = transform.inverse(np.moveaxis(np.linalg.inv(polynomial), 0, -1))
    return compute_autocovariance(impulses, covariance, length)


def compute_autocovariance(impulses: np.ndarray, covariance: np.ndarray, length: int) -> np.ndarray:
    """Return [`length`, outputs, outputs], the autocovariance of filtered white noise.

    Args:
        impulses: [outputs, inputs, periods], the filter. It is tapered, so it may be an integrator.
        covariance: [inputs, inputs], of the noise.
        length: The number of lags.
    """
    count = impulses.shape[-1]
    spectra = np.fft.rfft(impulses * np.exp(-_TAPER * np.arange(count) / count), count + length)
    power = np.einsum("aif,ij,bjf->fab", spectra, covariance, spectra.conj(), optimize=True)
    return np.fft.irfft(power, count + length, axis=0)[:length]
