"""Ends the oscillation that a delayed, filtered or quantized readback causes in a velocity form.

Such a law adds its move to the readback, so a readback's error feeds back into the action. The
guard runs a cumulative sum (CUSUM) test on the smaller of the readback's step and its distance from
the last action. That is 0 if the readback follows the action, and at most the existing controller's
travel in shadow use.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.log import Log

# In units of an action's range. All chosen empirically, on simulated plants.
_MAX_COUNTED_STEP = 0.25  # Per period, so that a few large steps do not reach the threshold.
_MIN_ALLOWANCE = 0.01  # Per period: the travel that the sum ignores.
_MIN_THRESHOLD = 2
_MAX_CORRECTION = 0.25  # Limits the windup while something else moves the actuator.
_LOG_MARGIN = 2  # Multiplies the log's mean travel and its largest sum.
HOLD_PERIODS = 8192  # A power of 2, so that the countdown is exact in float32.


class ReadbackState(NamedTuple):
    """Both arrays have width 0 in a controller without this guard."""

    excess_travel: Any  # [batch, actions] The cumulative sum, as a fraction of its threshold.
    hold_fraction: Any  # [batch, 1] The remaining fraction of `HOLD_PERIODS`.


class ReadbackGuard(NamedTuple):
    """Each array has shape [actions], in plant units."""

    max_counted_step: np.ndarray  # 0 for a discrete action, which is not checked.
    allowance: np.ndarray
    threshold: np.ndarray
    max_correction: np.ndarray

    @classmethod
    def from_log(cls, log: Log) -> Self:
        """Derive limits that the logged actions stay well within."""
        spans = log.task.high - log.task.low
        checked_spans = spans * [not spec.values for spec in log.task.actions.values()]
        max_counted_step = _MAX_COUNTED_STEP * checked_spans
        steps = np.minimum(np.abs(log.actions - log.applied), max_counted_step)
        allowance = np.maximum(_MIN_ALLOWANCE * spans, _LOG_MARGIN * steps.mean(axis=0))
        totals = np.cumsum(steps - allowance, axis=0)
        largest_sum = (totals - np.minimum.accumulate(np.minimum(totals, 0))).max(axis=0)
        threshold = np.maximum(_MIN_THRESHOLD * spans, _LOG_MARGIN * largest_sum)
        return cls(max_counted_step, allowance, threshold, _MAX_CORRECTION * checked_spans)

    def check_readback(
        self, state: ReadbackState, applied: Array, last_action: Array, last_readback: Array
    ) -> tuple[ReadbackState, Array]:
        """Return the next state, and [batch, actions] the correction to add to the readbacks.

        While `hold_fraction` is positive, the correction moves the readback to `last_action`.
        Otherwise it is 0.

        Args:
            state: The state from the previous period.
            applied: [batch, actions] The latest valid readbacks.
            last_action: [batch, actions] The previous period's output.
            last_readback: [batch, actions] The previous period's readbacks.
        """
        error = last_action - applied
        travel = jnp.minimum(jnp.abs(error), jnp.abs(applied - last_readback))
        travel = jnp.minimum(travel, self.max_counted_step)
        increment = travel @ np.diag(1 / self.threshold) - (self.allowance / self.threshold)[None]
        excess_travel = jnp.clip(state.excess_travel + increment, 0, 1)
        is_exceeded = jnp.floor(excess_travel.max(axis=1, keepdims=True))
        hold_fraction = jnp.maximum(state.hold_fraction - 1 / HOLD_PERIODS, is_exceeded)
        correction = jnp.clip(error, -self.max_correction, self.max_correction)
        return ReadbackState(excess_travel, hold_fraction), jnp.sign(hold_fraction) * correction
