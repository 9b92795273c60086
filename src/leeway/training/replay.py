"""Transitions on the device: the offline dataset, and a prioritized experience replay buffer."""

import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.log import Log, iterate_blocks
from leeway.data.window import Window
from leeway.training.normalization import Normalizer

_FAN_OUT = 16  # Children per node of the sum tree.
_ALIGNMENT = 16  # float32 elements, or 64 bytes.


class Transitions(NamedTuple):
    """A batch of transitions in network units."""

    state: Any  # [batch, state_size]
    action: Any  # [batch, action_size]
    reward: Any  # [batch]
    next_state: Any  # [batch, state_size]
    alive: Any  # [batch]: 0 if the transition ended in failure, otherwise 1.

    @classmethod
    def from_plant_units(
        cls,
        normalizer: Normalizer,
        window: Window,
        action: Any,
        reward: Any,
        next_readings: Any,
        has_failed: Any,
    ) -> Transitions:
        """Normalize a batch of NumPy arrays in plant units.

        Args:
            normalizer: The normalization.
            window: The readings and applied actions before the step.
            action: Shape [batch, actions].
            reward: Shape [batch].
            next_readings: Shape [batch, signals].
            has_failed: Booleans of shape [batch].
        """
        return cls(
            normalizer.encode_window(window, np),
            normalizer.normalize_action(action, np),
            normalizer.normalize_reward(reward, np),
            normalizer.encode_window(window.append_row(next_readings, action), np),
            (~has_failed).astype(np.float32),
        )

    @classmethod
    def from_log(cls, log: Log, normalizer: Normalizer, rows: np.ndarray) -> Transitions:
        step = log.actions[rows], log.rewards[rows], log.next_readings[rows], log.failures[rows]
        return cls.from_plant_units(normalizer, log.get_windows(rows), *step)

    def take(self, rows: Any) -> Transitions:
        return Transitions(*(column[rows] for column in self))

    def join(self, other: Transitions) -> Transitions:
        """Concatenate two batches."""
        return Transitions(*map(jnp.concatenate, zip(self, other, strict=True)))

    def tile(self, count: int) -> Transitions:
        """Concatenate `count` copies of the whole batch."""
        return Transitions(*(jnp.concatenate([column] * count) for column in self))


class Dataset(NamedTuple):
    """The normalized log on the device, which every update receives."""

    transitions: Transitions
    rows_with_next: Any  # The indices of the rows whose next state was recorded.
    normalizer: Normalizer
    is_episode_end: Any = None  # [rows]. Where it is false, the next row continues the episode.

    @classmethod
    def from_log(cls, log: Log, normalizer: Normalizer) -> Dataset:
        first_row = Transitions.from_log(log, normalizer, np.arange(1))
        columns = Transitions(*(_allocate_aligned((len(log), *x.shape[1:])) for x in first_row))
        for rows in iterate_blocks(log.readings):
            for i, block in enumerate(Transitions.from_log(log, normalizer, np.r_[rows])):
                columns[i][rows] = block
        return jax.device_put(cls(columns, np.flatnonzero(log.has_next), normalizer, log.ends))

    @property
    def sizes(self) -> tuple[int, int]:
        """The state size and the action size."""
        return self.transitions.state.shape[1], self.transitions.action.shape[1]

    def sample(self, key: Array, count: int) -> Transitions:
        """Sample `count` transitions uniformly, with replacement."""
        return self.transitions.take(self.sample_rows(key, count))

    def sample_rows(self, key: Array, count: int) -> Array:
        """Sample `count` row indices uniformly, with replacement."""
        return jax.random.randint(key, (count,), 0, len(self.transitions.reward))


class PriorityBuffer(eqx.Module):
    """A ring buffer of transitions with a sum tree, for prioritized sampling in O(log capacity)."""

    transitions: Transitions
    levels: list[Array]  # The sum tree, from the root's children to the leaves (the priorities).
    added_count: Array  # Includes transitions that have been overwritten.
    max_priority: Array  # The highest priority so far; 0 before the first `update_priorities`.

    @classmethod
    def create(cls, template: Transitions, capacity: int) -> Self:
        """Return an empty buffer for `capacity` transitions with the row shapes of `template`."""
        sizes = [_round_up_to_fan_out(capacity)]
        while sizes[0] > _FAN_OUT:
            sizes.insert(0, _round_up_to_fan_out(sizes[0] // _FAN_OUT))
        transitions = Transitions(
            *(jnp.zeros((capacity, *column.shape[1:])) for column in template)
        )
        levels = [jnp.zeros(size) for size in sizes]
        return cls(transitions, levels, jnp.zeros((), jnp.int32), jnp.zeros(()))

    @property
    def size(self) -> Array:
        """The number of transitions in the buffer."""
        return jnp.minimum(self.added_count, len(self.transitions.reward))

    def add(self, batch: Transitions, mask: Array) -> Self:
        """Store transitions at the maximum priority, so that they are soon sampled and scored.

        Args:
            batch: The new transitions.
            mask: Booleans of shape [batch] that select the rows to store.
        """
        capacity = len(self.transitions.reward)
        out_of_bounds = len(self.levels[-1])
        indices = jnp.where(
            mask, (self.added_count + jnp.cumsum(mask) - 1) % capacity, out_of_bounds
        )
        transitions = jax.tree.map(
            lambda old, rows: old.at[indices].set(rows, mode="drop"), self.transitions, batch
        )
        priority = jnp.where(self.max_priority > 0, self.max_priority, 1)
        levels = self._update_sum_tree(indices, jnp.full(len(indices), priority))
        return type(self)(transitions, levels, self.added_count + mask.sum(), self.max_priority)

    def sample_indices(self, key: Array, count: int) -> Array:
        """Sample `count` indices in proportion to their priorities (HYDRO, Equation 16)."""
        node = jnp.zeros(count, jnp.int32)
        # One sample per level: a single float32 cannot address a million leaves uniformly.
        samples = jax.random.uniform(key, (len(self.levels), count, 1))
        for level, sample in zip(self.levels, samples, strict=True):
            children = level.reshape(-1, _FAN_OUT)[node]
            offsets = jnp.cumsum(children, axis=1) - children
            is_reached = (offsets <= sample * children.sum(axis=1, keepdims=True)) & (children > 0)
            node = node * _FAN_OUT + (is_reached * jnp.arange(_FAN_OUT)[None]).max(axis=1)
        return node

    def update_priorities(self, indices: Array, priorities: Array) -> Self:
        max_priority = jnp.maximum(self.max_priority, priorities.max())
        levels = self._update_sum_tree(indices, priorities)
        return type(self)(self.transitions, levels, self.added_count, max_priority)

    def _update_sum_tree(self, indices: Array, priorities: Array) -> list[Array]:
        # A duplicate index takes its largest priority: `set` would be nondeterministic.
        leaves = self.levels[-1].at[indices].set(0, mode="drop")
        levels = [leaves.at[indices].max(priorities, mode="drop")]
        for level in reversed(self.levels[:-1]):
            indices = indices // _FAN_OUT
            children = levels[0].reshape(-1, _FAN_OUT)
            sums = children.at[indices].get(mode="fill", fill_value=0).sum(axis=1)
            levels.insert(0, level.at[indices].set(sums, mode="drop"))
        return levels


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialized float32 array, aligned for a zero-copy transfer to JAX on a CPU."""
    buffer = np.empty(math.prod(shape) + _ALIGNMENT, np.float32)
    offset = -(buffer.ctypes.data // buffer.itemsize) % _ALIGNMENT
    return buffer[offset : offset - _ALIGNMENT].reshape(shape)


def _round_up_to_fan_out(size: int) -> int:
    return math.ceil(size / _FAN_OUT) * _FAN_OUT
