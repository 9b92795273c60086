"""Conservative Q-learning (CQL; Kumar et al. 2020).

SAC with a critic penalty on the Q-values of out-of-distribution actions.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common import sac
from leeway.methods.common.sac import DoubleCritic, SACSettings, SACState, sample_action
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import BatchSize, LayerSizes, NonNegative, Positive, SmallCount
from leeway.training.stage import Metrics, Problem, Stage, State


class CQLSettings(SACSettings):
    batch_size: BatchSize = 256
    hidden_sizes: LayerSizes = (256, 256, 256)
    actor_learning_rate: Positive = 3e-5
    conservative_weight: NonNegative = 10
    action_samples: SmallCount = 10  # Samples from each of three distributions.


class CQLState(NamedTuple):
    agent: SACState


def sample_penalty_actions(
    agent: SACState, batch: Transitions, count: int, key: Array
) -> tuple[Array, Array]:
    """Sample actions for the importance sampling estimate of log ∫ exp Q(s, a) da.

    Args:
        agent: The source of the policy.
        batch: The transitions.
        count: Samples from each of the uniform distribution, π(·|s) and π(·|s').
        key: The PRNG key.

    Returns:
        The actions, [3 × count, batch, action_size], and their log densities, [3 × count, batch].
    """
    uniform_key, noise_key = jax.random.split(key)
    batch_size, action_size = batch.action.shape
    uniform = jax.random.uniform(uniform_key, (count, batch_size, action_size), minval=-1, maxval=1)
    samples = [(uniform, jnp.full((count, batch_size), action_size * jnp.log(0.5)))]
    noises = agent.sample_noise(noise_key, 2, count, batch_size)
    for state, noise in zip((batch.state, batch.next_state), noises, strict=True):
        samples.append(sample_action(agent.actor.params, state, noise))
    actions, log_densities = map(jnp.concatenate, zip(*samples, strict=True))
    return actions, log_densities


def build_stages(settings: CQLSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> CQLState:
        return CQLState(SACState.create(settings, data, key))

    def update(state: CQLState, data: Dataset, key: Array) -> tuple[CQLState, Metrics]:
        batch_key, target_key, penalty_key, actor_key = jax.random.split(key, 4)
        batch = data.sample(batch_key, settings.batch_size)
        targets = state.agent.compute_targets(batch, target_key)
        actions, log_densities = sample_penalty_actions(
            state.agent, batch, settings.action_samples, penalty_key
        )

        def compute_critic_loss(critics: DoubleCritic) -> Array:
            q_values = critics(batch.state, jnp.concatenate([batch.action[None], actions]))
            logged_q, sampled_q = q_values[:, 0], q_values[:, 1:]
            penalty = jax.nn.logsumexp(sampled_q - log_densities, axis=1) - logged_q
            losses = jnp.square(logged_q - targets) + settings.conservative_weight * penalty
            return losses.mean(axis=1).sum()

        agent, critic_metrics = state.agent.update_critics(compute_critic_loss)
        agent, actor_metrics = agent.update_actor(batch.state, batch.action, actor_key)
        return CQLState(agent), critic_metrics | actor_metrics

    return [Stage("improve", settings.steps, start, update)]


_FAST_SETTINGS = sac.FAST_SETTINGS | {"batch_size": 128, "action_samples": 2}
CQL = Method("cql", CQLSettings, _FAST_SETTINGS, build_stages, sac.build_policy)
