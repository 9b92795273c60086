"""Revisited behavior-regularized actor-critic (ReBRAC; Tarasov et al. 2023).

TD3 with layer normalization in the critics, and a behavior cloning penalty in both the actor's
loss and the Bellman target.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common import sac, td3
from leeway.methods.common.sac import DoubleCritic
from leeway.methods.common.td3 import TD3Settings, TD3State
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import BatchSize, LayerSizes, NonNegative, Positive
from leeway.training.stage import Metrics, Problem, Stage, State


class ReBRACSettings(TD3Settings):
    batch_size: BatchSize = 1024
    hidden_sizes: LayerSizes = (256, 256, 256)
    actor_learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 1e-3
    # β₁ and β₂, which the paper tunes for each data set. These defaults are Walker2d's.
    actor_bc_weight: NonNegative = 0.05
    critic_bc_weight: NonNegative = 0.1


def apply_relu_and_layer_norm(x: Array) -> Array:
    """Normalize over the last axis, with no scale or offset: the next linear layer has both."""
    return jax.nn.standardize(jax.nn.relu(x))


def compute_actor_loss(
    bc_weight: float, batch: Transitions, critics: DoubleCritic, action: Array
) -> Array:
    """Return β₁·mean ‖π(s) − a‖² − mean Q / mean |Q|, where Q is the lower of the two critics.

    Args:
        bc_weight: β₁.
        batch: The transitions.
        critics: The critics.
        action: π(s), [batch, action_size].
    """
    value = td3.compute_normalized_value(critics(batch.state, action).min(axis=0))
    return bc_weight * jnp.square(action - batch.action).sum(axis=1).mean() - value


def compute_critic_penalty(data: Dataset, rows: Array, next_action: Array) -> Array:
    """Return ‖π(s') − a'‖², [batch]. It is 0 in an episode's last row, which has no logged a'.

    Args:
        data: The logged transitions.
        rows: The batch's row indices, [batch].
        next_action: π(s'), [batch, action_size].
    """
    logged_next_action = data.transitions.action.at[rows + 1].get(mode="clip")
    penalty = jnp.square(next_action - logged_next_action).sum(axis=1)
    return jnp.where(data.is_episode_end[rows], 0, penalty)


def build_stages(settings: ReBRACSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> TD3State:
        return TD3State.create(settings, data, key, apply_relu_and_layer_norm)

    def update(agent: TD3State, data: Dataset, key: Array) -> tuple[TD3State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        rows = data.sample_rows(batch_key, settings.batch_size)
        batch = data.transitions.take(rows)
        next_values, next_action = agent.sample_next_values(batch, noise_key)
        next_values -= settings.critic_bc_weight * compute_critic_penalty(data, rows, next_action)
        actor_loss = partial(compute_actor_loss, settings.actor_bc_weight, batch)
        return agent.update_networks(batch, next_values, actor_loss)

    return [Stage("improve", settings.steps, start, update)]


_FAST_SETTINGS = sac.FAST_SETTINGS | {"batch_size": 256}
# For D4RL's medium data sets, as in d3rlpy's reproduction of the paper.
_PUBLISHED_SETTINGS = {
    "halfcheetah": {"actor_bc_weight": 0.001, "critic_bc_weight": 0.01},
    "hopper": {"actor_bc_weight": 0.01, "critic_bc_weight": 0.001},
}
REBRAC = Method(
    "rebrac", ReBRACSettings, _FAST_SETTINGS, build_stages, td3.build_policy, _PUBLISHED_SETTINGS
)
