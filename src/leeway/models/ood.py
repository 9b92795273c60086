"""Out-of-distribution (OOD) detection: how far readings lie outside the training support.

`KnnSupport` supplies a penalty during training. `SupportBounds` is part of the exported
controller, which multiplies its dial by the result of `compute_trust`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from leeway.data.log import Log
from leeway.training.normalization import Normalizer

# All chosen empirically.
_REFERENCE_POINT_COUNT = 512
_CALIBRATION_POINT_COUNT = 4096
_RADIUS_QUANTILE = 0.95  # Of the calibration points' distances to the nearest reference point.
# Fractions of a reading's range. Trust is 1 up to the inner margin and 0 from the outer one.
_INNER_MARGIN, _OUTER_MARGIN = 0.25, 0.75
_MIN_RANGE = 1e-3  # Standard deviations.
_EMA_RATE = 0.02  # The weight of the latest extremes in the bounds' moving average.


class SupportBounds(NamedTuple):
    """The minimum and the maximum of each standardized reading, each [signals]."""

    low: Array
    high: Array

    @classmethod
    def from_log(cls, log: Log, normalizer: Normalizer) -> Self:
        return cls(*map(normalizer.normalize_readings, log.reading_range))

    def track_extremes(self, readings: Array, mask: Array, min_bounds: SupportBounds) -> Self:
        """Return the bounds after one moving-average step toward the extremes of `readings`.

        The average prevents an outlying rollout or an early policy from widening them permanently.

        Args:
            readings: [rows, signals], standardized.
            mask: [rows], true for the rows to include.
            min_bounds: The extremes are widened to contain at least these bounds.
        """
        min_low, min_high = min_bounds
        low = jnp.where(mask[:, None], jnp.minimum(readings, min_low), min_low).min(axis=0)
        high = jnp.where(mask[:, None], jnp.maximum(readings, min_high), min_high).max(axis=0)
        return type(self)(
            self.low + _EMA_RATE * (low - self.low),
            self.high + _EMA_RATE * (high - self.high),
        )

    def compute_trust(self, windows: Array) -> Array:
        """Return [batch]: 1 within or near the bounds, falling linearly to 0 far outside them.

        Args:
            windows: [batch, history, signals], standardized. The furthest reading decides.
        """
        center = (self.high + self.low) / 2
        ranges = jnp.maximum(self.high - self.low, _MIN_RANGE)
        ramp_width = _OUTER_MARGIN - _INNER_MARGIN
        distance = (jnp.abs(windows - center) / (ranges * ramp_width)).max(axis=(1, 2))
        return jnp.clip((0.5 + _OUTER_MARGIN) / ramp_width - distance, 0, 1)


class KnnSupport(NamedTuple):
    """A nearest-neighbor estimate of the log's support: balls around some logged points."""

    points: Array  # [reference points, dimensions]
    radius: Array  # The distance from `points` within which most logged points lie.

    @classmethod
    def from_points(cls, logged_points: Array, key: Array) -> Self:
        """Sample the reference points from `logged_points`, [rows, dimensions]."""
        sample_size = _REFERENCE_POINT_COUNT + _CALIBRATION_POINT_COUNT
        reference_points, calibration_points = jnp.split(
            jax.random.choice(key, logged_points, (sample_size,)), [_REFERENCE_POINT_COUNT]
        )
        distances = _compute_nearest_distance(reference_points, calibration_points)
        return cls(reference_points, jnp.quantile(distances, _RADIUS_QUANTILE))

    def compute_ood_distance(self, points: Array) -> Array:
        """Return [batch], how far `points`, [batch, dimensions], lie outside the support."""
        return jax.nn.relu(_compute_nearest_distance(self.points, points) - self.radius)


def _compute_nearest_distance(reference_points: Array, points: Array) -> Array:
    similarity = points @ reference_points.T - jnp.square(reference_points).sum(axis=1) / 2
    # An argmax, in two steps that XLA can vectorize.
    is_nearest = similarity == similarity.max(axis=1, keepdims=True)
    nearest = jnp.where(is_nearest, jnp.arange(len(reference_points), dtype=float), 0).max(axis=1)
    # The epsilon keeps the gradient finite at a reference point.
    return jnp.sqrt(jnp.square(points - reference_points[nearest.astype(int)]).sum(axis=1) + 1e-6)
