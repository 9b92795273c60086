"""The autopilot's prior over curves of improvement against the dial: a mixture of Gaussians.

One Gaussian process is smooth everywhere, so it cannot predict an abrupt drop. Each component
therefore has a rise, an optional drop and dip, radial basis functions (RBFs) and a random walk,
with its own amplitude and noise. Given a verdict, most components take its curve as their rise.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leeway.tuning.strategy import Forecast

COMPONENT_COUNT = 1024

# The constants below were chosen on synthetic curves. Centers are uniform over their range, and
# every other range is log-uniform.

# In units of the score scale: the range of the scores or, if larger, the largest standard error.
_AMPLITUDE_RANGE = (0.2, 15)

# In dial units.
_RISE_CENTER_RANGE = (-0.3, 0.9)
_RISE_WIDTH_RANGE = (0.04, 0.5)
_DROP_CENTER_RANGE = (0.05, 1.2)
_DROP_WIDTH_RANGE = (0.008, 0.15)
_DIP_CENTER_RANGE = (0.05, 0.7)
_DIP_WIDTH_RANGE = (0.05, 0.2)
_RBF_CENTERS = np.linspace(0, 1, 11)
_RBF_LENGTH_SCALE = 0.15
_WALK_STEP_COUNT = 20

# In units of the component's amplitude.
_RISE_MEAN = 0.8
_RISE_STD = 0.6
_DROP_DEPTH_RANGE = (0.5, 10)
_DIP_DEPTH_RANGE = (0.05, 0.7)
_TREND_SLOPE = 0.2  # Both the mean and the standard deviation of the change from dial 0 to 1.
_RBF_STD_RANGE = (0.01, 0.25)
_WALK_STD_RANGE = (0.03, 0.25)  # Of a random walk over the dial, at dial 1.
_NOISE_STD_RANGE = (0.003, 0.7)  # For a trial without a standard error.
_FORECAST_FLOOR = -10  # A deeper estimated loss is clipped.

# Dimensionless.
_DROP_PROBABILITY = 0.25
_DIP_PROBABILITY = 0.15
_FORECAST_PROBABILITY = 0.8  # The other components ignore the verdict, so trials can overrule it.
_FORECAST_ERROR_FACTOR = 0.4  # Scales the trend and the chances of a drop and a dip under it.
_RELATIVE_DEPTH_STD = 0.4
_MIN_RISE_DIVISOR = 0.5  # Bounds the factor that normalizes a rise to 1 at the last dial.


class CurvePrior(NamedTuple):
    """In units of the score scale. Every curve is 0 at the first dial."""

    means: np.ndarray  # [components, dials]
    factors: np.ndarray  # [components, dials, features]: L of the covariance L @ L.T.
    noise_stds: np.ndarray  # [components]


@lru_cache(maxsize=4)
def sample_prior(dials: tuple[float, ...], forecast: Forecast | None) -> CurvePrior:
    """Sample the mixture's components, with a fixed seed.

    Args:
        dials: Ascending evaluation points, from 0.
        forecast: Only its shape is used, since a typed score may have any unit.
    """
    rng, grid = np.random.default_rng(0), np.array(dials)

    def sample_uniform(bounds: tuple[float, float]) -> np.ndarray:
        return rng.uniform(*bounds, (COMPONENT_COUNT, 1))

    def sample_log_uniform(bounds: tuple[float, float]) -> np.ndarray:
        return np.exp(sample_uniform((np.log(bounds[0]), np.log(bounds[1]))))

    def sample_steps(centers: tuple[float, float], widths: tuple[float, float]) -> np.ndarray:
        steps = np.tanh((grid - sample_uniform(centers)) / (2 * sample_log_uniform(widths))) / 2
        return steps - steps[:, :1]

    rise = sample_steps(_RISE_CENTER_RANGE, _RISE_WIDTH_RANGE)
    rise /= np.maximum(rise[:, -1:], _MIN_RISE_DIVISOR)
    is_forecast = (sample_uniform((0, 1)) < _FORECAST_PROBABILITY) & (forecast is not None)
    if forecast is not None:
        shape = np.interp(grid, forecast.dials, forecast.gains) / max(forecast.gains)
        rise = np.where(is_forecast, np.maximum(shape, _FORECAST_FLOOR), rise)
    error_factors = np.where(is_forecast, _FORECAST_ERROR_FACTOR, 1)
    trend = error_factors * _TREND_SLOPE * grid

    drop = sample_steps(_DROP_CENTER_RANGE, _DROP_WIDTH_RANGE)
    drop *= sample_log_uniform(_DROP_DEPTH_RANGE)
    drop *= sample_uniform((0, 1)) < error_factors * _DROP_PROBABILITY
    dip = _evaluate_rbf(
        grid - sample_uniform(_DIP_CENTER_RANGE), sample_log_uniform(_DIP_WIDTH_RANGE)
    )
    dip *= sample_log_uniform(_DIP_DEPTH_RANGE)
    dip *= sample_uniform((0, 1)) < error_factors * _DIP_PROBABILITY
    rbf_basis = _evaluate_rbf(_RBF_CENTERS[:, None] - grid, _RBF_LENGTH_SCALE)
    rbf_features = sample_log_uniform(_RBF_STD_RANGE)[..., None] * rbf_basis.T

    amplitudes = sample_log_uniform(_AMPLITUDE_RANGE)
    means = _RISE_MEAN * rise - drop - dip + np.where(is_forecast, 0, trend)
    depth_features = _RELATIVE_DEPTH_STD * drop, _RELATIVE_DEPTH_STD * dip
    noise_stds = (amplitudes * sample_log_uniform(_NOISE_STD_RANGE)).ravel()
    ramps = (grid[:, None] * _WALK_STEP_COUNT - np.arange(_WALK_STEP_COUNT)).clip(0, 1)
    walk_features = sample_log_uniform(_WALK_STD_RANGE)[..., None] * ramps / _WALK_STEP_COUNT**0.5
    features = np.dstack([_RISE_STD * rise, *depth_features, trend, rbf_features, walk_features])
    return CurvePrior(amplitudes * means, amplitudes[..., None] * features, noise_stds)


def _evaluate_rbf(distances: np.ndarray, length_scales: np.ndarray | float) -> np.ndarray:
    """Return Gaussian RBFs of `distances` [functions, dials], shifted to 0 at the first dial."""
    values = np.exp(-np.square(distances / length_scales))
    return values - values[:, :1]
