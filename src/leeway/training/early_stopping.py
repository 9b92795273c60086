"""Early stopping on the validation error."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from leeway.nn.trees import select_rows


class EarlyStopping(NamedTuple):
    """The network with the lowest validation error so far, overall or by ensemble member."""

    network: Any
    errors: Array  # A scalar, or [members].
    stale_checks: Array  # The number of consecutive validations without any improvement.

    @classmethod
    def create(cls, network: Any, ensemble_shape: tuple[int, ...] = ()) -> Self:
        return cls(network, jnp.full(ensemble_shape, jnp.finfo(jnp.float32).max), jnp.int32(0))

    def update(self, network: Any, errors: Array, min_improvement: float = 0) -> Self:
        """Record one validation.

        Args:
            network: The current network.
            errors: Its validation errors, of the same shape as `self.errors`.
            min_improvement: The fraction by which an error must decrease to replace the best.
        """
        has_improved = errors < (1 - min_improvement) * self.errors
        best_network = select_rows(has_improved, network, self.network)
        stale_checks = jnp.where(has_improved.any(), 0, self.stale_checks + 1)
        return type(self)(best_network, jnp.where(has_improved, errors, self.errors), stale_checks)


def build_stop_condition(max_stale_checks: int) -> Callable[[Any], bool]:
    """Return the `Stage.is_finished` of a stage whose state has an `early_stopping` field.

    Args:
        max_stale_checks: The consecutive validations without improvement that end the stage.
    """
    return lambda state: int(state.early_stopping.stale_checks) >= max_stale_checks
