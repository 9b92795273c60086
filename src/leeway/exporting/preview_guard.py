"""Replaces the missing, faulty and implausible entries of a controller's `preview` input."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.log import Log
from leeway.data.preview import get_preview_layout
from leeway.exporting.validation_limits import ValidationLimits

# Of the supported span. Beyond it, a present value has already faded the dial to 0.
_MAX_EXCURSION = 0.75


class PreviewGuard(NamedTuple):
    """The limits on a preview. Each array has shape [preview size]."""

    columns: np.ndarray  # Each entry's index among the signals.
    valid_low: np.ndarray  # An entry outside these is a fault.
    valid_high: np.ndarray
    low: np.ndarray  # A valid entry is clipped to these.
    high: np.ndarray

    @classmethod
    def from_log(cls, log: Log, limits: ValidationLimits, support: np.ndarray | None) -> Self:
        """`support`, [2, signals] in plant units, is the familiar range. None is the log's."""
        columns, _ = get_preview_layout(log.task)
        low, high = log.reading_range if support is None else support
        margin = _MAX_EXCURSION * (high - low)
        bounds = limits.low, limits.high, low - margin, high + margin
        return cls(columns, *(x[columns].astype(np.float32) for x in bounds))

    def validate_preview(self, preview: Array, present: Array) -> tuple[Array, Array]:
        """Return the preview for the policy, and [batch, 1] whether any entry was faulty.

        Args:
            preview: [batch, preview size], as given.
            present: [batch, signals], the latest valid readings, which replace faulty entries.
        """
        is_valid = (preview >= self.valid_low) & (preview <= self.valid_high)
        preview = jnp.where(is_valid, preview, present[:, self.columns])
        return jnp.clip(preview, self.low, self.high), ~is_valid.all(axis=1, keepdims=True)
