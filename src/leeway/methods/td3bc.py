"""TD3+BC (Fujimoto and Gu 2021): TD3 with a behavior cloning term in the actor's loss."""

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
from leeway.training.settings import NonNegative
from leeway.training.stage import Metrics, Problem, Stage, State


class TD3BCSettings(TD3Settings):
    alpha: NonNegative = 2.5  # The weight of Q / mean |Q| relative to the behavior cloning loss.


def compute_actor_loss(
    alpha: float, batch: Transitions, critics: DoubleCritic, action: Array
) -> Array:
    """Return mean (π(s) − a)² − α·mean Q₁ / mean |Q₁|. `action` is π(s), [batch, action_size]."""
    value = td3.compute_normalized_value(critics.networks[0](batch.state, action)[:, 0])
    return jnp.square(action - batch.action).mean() - alpha * value


def build_stages(settings: TD3BCSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> TD3State:
        return TD3State.create(settings, data, key)

    def update(agent: TD3State, data: Dataset, key: Array) -> tuple[TD3State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = data.sample(batch_key, settings.batch_size)
        next_values, _ = agent.sample_next_values(batch, noise_key)
        actor_loss = partial(compute_actor_loss, settings.alpha, batch)
        return agent.update_networks(batch, next_values, actor_loss)

    return [Stage("improve", settings.steps, start, update)]


TD3BC = Method("td3bc", TD3BCSettings, sac.FAST_SETTINGS, build_stages, td3.build_policy)
