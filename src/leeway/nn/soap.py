"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

# All chosen empirically.
_BETA_1, _BETA_2 = 0.9, 0.99  # Decay rates of Adam's first and second moments, per update.
_COVARIANCE_DECAY = 0.9  # Per covariance update.
_COVARIANCE_INTERVAL = 4  # Updates between covariance updates.
_FIRST_BASIS_UPDATE = 8  # The update at which the eigenbases are first computed.
_WARM_UP_FRACTION = 0.03  # Of all updates.


class _MatrixState(NamedTuple):
    """The optimizer state of one [..., rows, columns] weight matrix."""

    first_moment: Array  # Both moments are in the eigenbases.
    second_moment: Array
    covariances: tuple[Array, Array]  # [..., rows, rows] and [..., columns, columns].
    bases: tuple[Array, Array]  # Their eigenvectors.

    @classmethod
    def create(cls, weight: Array) -> _MatrixState:
        *stack_shape, row_count, column_count = weight.shape
        left, right = (
            jnp.broadcast_to(jnp.eye(n), (*stack_shape, n, n)) for n in (row_count, column_count)
        )
        return cls(0 * weight, 0 * weight, (0 * left, 0 * right), (left, right))

    def update_covariances(self, gradient: Array) -> _MatrixState:
        products = gradient @ gradient.mT, gradient.mT @ gradient
        covariances: Any = optax.incremental_update(
            products, self.covariances, 1 - _COVARIANCE_DECAY
        )
        return self._replace(covariances=covariances)

    def update_bases(self) -> _MatrixState:
        """Recompute the eigenbases, and transform both moments into them."""
        left, right = map(_compute_eigenvectors, self.covariances)
        left_rotation, right_rotation = left.mT @ self.bases[0], self.bases[1].mT @ right
        first_moment = left_rotation @ self.first_moment @ right_rotation
        second_moment = jnp.square(left_rotation) @ self.second_moment @ jnp.square(right_rotation)
        return _MatrixState(first_moment, second_moment, self.covariances, (left, right))

    def update_moments(self, gradient: Array) -> _MatrixState:
        rotated = self.bases[0].mT @ gradient @ self.bases[1]
        return self._replace(
            first_moment=_BETA_1 * self.first_moment + (1 - _BETA_1) * rotated,
            second_moment=_BETA_2 * self.second_moment + (1 - _BETA_2) * jnp.square(rotated),
        )

    def compute_direction(self, count: Array) -> Array:
        """Return Adam's bias-corrected direction at update `count`, in the original basis."""
        first_moment = self.first_moment / (1 - _BETA_1**count)
        second_moment = self.second_moment / (1 - _BETA_2**count)
        return self.bases[0] @ (first_moment / (jnp.sqrt(second_moment) + 1e-8)) @ self.bases[1].mT


def soap(
    learning_rate: float, steps: int, basis_update_interval: int
) -> optax.GradientTransformation:
    """Return the SOAP optimizer, for parameters that have at least two axes.

    Args:
        learning_rate: The scale of a schedule with linear warm-up and linear decay.
        steps: The number of updates over which the schedule decays to zero.
        basis_update_interval: Updates between eigendecompositions. With 0 the bases remain the
            identity, which gives Adam.
    """
    warm_up_steps: Any = _WARM_UP_FRACTION * steps + 1  # Rounding would change stored runs' rates.
    warm_up = optax.linear_schedule(0, learning_rate, warm_up_steps)
    decay = optax.linear_schedule(learning_rate, 0, steps + 1)

    def init(params: Any) -> tuple[Array, list[_MatrixState]]:
        return jnp.zeros((), jnp.int32), [*map(_MatrixState.create, jax.tree.leaves(params))]

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (leaves, tree), count = jax.tree.flatten(gradients), state[0] + 1
        matrix_states = jax.lax.cond(
            count % _COVARIANCE_INTERVAL == 0,
            lambda old: [*map(_MatrixState.update_covariances, old, leaves, strict=True)],
            lambda old: old,
            state[1],
        )
        if basis_update_interval:
            is_due = (count % basis_update_interval == 0) | (count == _FIRST_BASIS_UPDATE)
            matrix_states = jax.lax.cond(
                is_due, lambda old: [*map(_MatrixState.update_bases, old)], list, matrix_states
            )
        matrix_states = [*map(_MatrixState.update_moments, matrix_states, leaves, strict=True)]
        step_size = jnp.minimum(warm_up(count), decay(count))
        updates = [-step_size * matrix.compute_direction(count) for matrix in matrix_states]
        return jax.tree.unflatten(tree, updates), (count, matrix_states)

    return optax.GradientTransformation(init, update)


def _compute_eigenvectors(covariance: Array) -> Array:
    # Normalize and regularize, because the solver is slow or fails on very small values.
    trace, size = jnp.linalg.trace(covariance)[..., None, None] + 1e-30, covariance.shape[-1]
    stack = (covariance / trace + 1e-8 * jnp.eye(size)).reshape(-1, size, size)
    # Solve sequentially: on a CPU, batched solves block on the thread pool, and two can deadlock.
    return jax.lax.map(lambda matrix: jnp.linalg.eigh(matrix)[1], stack).reshape(covariance.shape)
