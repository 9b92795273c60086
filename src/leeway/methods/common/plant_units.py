"""Undoes the normalization of states and rewards, for methods that were published without one."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from leeway.training.normalization import Normalizer
from leeway.training.replay import Transitions


class PlantUnits(NamedTuple):
    """The affine maps from network units to plant units. Actions stay on [-1, 1]."""

    state_offset: Array  # [state_size]
    state_scale: Array  # [state_size]
    reward_offset: Array
    reward_scale: Array

    @classmethod
    def from_normalizer(cls, normalizer: Normalizer) -> Self:
        rows, padding = normalizer.history, (0, normalizer.history * normalizer.applied_width)
        return cls(
            jnp.pad(jnp.tile(normalizer.reading_mean, rows), padding),
            jnp.pad(jnp.tile(normalizer.reading_std, rows), padding, constant_values=1),
            normalizer.reward_floor,
            normalizer.reward_scale,
        )

    def convert_state(self, state: Array) -> Array:
        """Convert states of shape [batch, state_size]."""
        return self.state_offset[None] + self.state_scale[None] * state

    def convert_batch(self, batch: Transitions) -> Transitions:
        return batch._replace(
            state=self.convert_state(batch.state),
            reward=self.reward_offset + self.reward_scale * batch.reward,
            next_state=self.convert_state(batch.next_state),
        )
