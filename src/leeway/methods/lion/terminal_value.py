"""The behavior policy's value function, which estimates the return after a rollout's last step."""

import jax
import jax.numpy as jnp
from jax import Array

from leeway.nn.networks import MLP, adam
from leeway.training.normalization import MEAN_REWARD
from leeway.training.replay import Dataset
from leeway.training.stage import Stage
from leeway.training.supervised import build_supervised_stage

STAGE_NAME = "value"
# These were chosen empirically.
_HIDDEN_SIZES, _MEMBER_COUNT, _BATCH_SIZE, _LEARNING_RATE = (64, 64), 2, 256, 2e-3
_RETURN_LENGTH = 50  # n, the logged steps in an n-step return.
_OUTPUT_SCALE = 0.1  # Of the value of the mean reward.


def compute_values(network: MLP, state: Array, discount: float) -> Array:
    """Return each member's value, [members, batch], in normalized rewards."""
    return MEAN_REWARD / (1 - discount) * (1 + _OUTPUT_SCALE * network(state)[..., 0])


def compute_targets(network: MLP, data: Dataset, rows: Array, discount: float) -> Array:
    """Return the n-step return from each of the [batch] `rows`, as [members, batch].

    A return stops at the end of its episode, and bootstraps there unless that is a failure.
    """
    offsets, transitions = jnp.arange(_RETURN_LENGTH)[None], data.transitions
    following_rows = jnp.minimum(rows[:, None] + offsets, len(transitions.reward) - 1)
    last_offsets = data.is_episode_end[following_rows].at[:, -1].set(True).argmax(axis=1)
    weights = jnp.where(offsets <= last_offsets[:, None], discount**offsets, 0)
    last = transitions.take(rows + last_offsets)
    bootstrap_weights = discount ** (last_offsets + 1) * last.alive
    returns = (weights * transitions.reward[following_rows]).sum(axis=1)
    next_values = compute_values(network, last.next_state, discount)
    return returns[None] + bootstrap_weights[None] * next_values


def build_value_stage(steps: int, discount: float) -> Stage:
    """Return the stage that fits the value function by n-step temporal differences."""

    def build_network(data: Dataset, key: Array) -> MLP:
        sizes = [data.sizes[0], *_HIDDEN_SIZES, 1]
        return MLP(sizes, key, jax.nn.silu, ensemble_shape=(_MEMBER_COUNT,))

    def compute_loss(network: MLP, data: Dataset, key: Array) -> Array:
        rows = data.sample_rows(key, _BATCH_SIZE)
        targets = jax.lax.stop_gradient(compute_targets(network, data, rows, discount))
        values = compute_values(network, data.transitions.state[rows], discount)
        return jnp.square((1 - discount) * (values - targets)).mean()

    optimizer = adam(_LEARNING_RATE, steps)
    return build_supervised_stage(
        STAGE_NAME, steps, build_network, compute_loss, optimizer, metric="value_loss"
    )
