"""Steps the deviation of identified plants from their logged run, in NumPy or JAX.

A linear plant's outputs deviate from the log by its response to the deviation of its actions. So a
simulation needs no disturbance model and no initial state: the logged loads act as they did.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.sysid.transfer_function import A0, A1, B0, B1, DELAY


class DeviationState(NamedTuple):
    actions: Any  # [batch, lags, actions], oldest first.
    responses: Any  # [batch, outputs, actions]
    increments: Any  # Of `responses`.


class DeviationModel(NamedTuple):
    """A batch of transfer function matrices as difference equations."""

    numerators: Any  # [batch, outputs, lags, actions], oldest first.
    a0: Any  # [batch, outputs, actions], like the next.
    a1: Any

    @classmethod
    def from_parameters(cls, plants: np.ndarray) -> Self:
        """Convert `plants`, [batch, outputs, actions, 5]."""
        lags = np.arange(int(plants[..., DELAY].max()) + 3)[::-1, None]
        b0, b1, delay = (plants[:, :, None, :, index] for index in (B0, B1, DELAY))
        current, previous = (np.maximum(1 - abs(lags - delay - x), 0) for x in (0, 1))
        return cls((b0 + b1) * current - b1 * previous, plants[..., A0], plants[..., A1])

    def init_state(self, xp: ModuleType = np) -> DeviationState:
        """Return the state of no deviation."""
        responses = xp.zeros_like(self.a0)
        return DeviationState(xp.zeros_like(self.numerators[:, 0]), responses, responses)

    def step(
        self, state: DeviationState, action: Any, xp: ModuleType = np
    ) -> tuple[DeviationState, Any]:
        """Return the next state and outputs, given `action`, [batch, actions]. All deviations."""
        actions = xp.concatenate([state.actions[:, 1:], action[:, None]], axis=1)
        forcing = (self.numerators * actions[:, None]).sum(axis=2)
        increments = (1 - self.a1) * state.increments - self.a0 * state.responses + forcing
        responses = state.responses + increments
        return DeviationState(actions, responses, increments), responses.sum(axis=-1)
