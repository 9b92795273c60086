"""Implicit Q-learning (IQL; Kostrikov et al. 2022).

V is an upper expectile of Q over the logged actions, so the critics are never evaluated at any
other action. The policy is extracted by advantage-weighted regression.
"""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from leeway.errors import InputError
from leeway.methods.base import Method, Policy
from leeway.methods.common import sac
from leeway.methods.common.sac import DoubleCritic
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.normalization import MEAN_REWARD
from leeway.training.replay import Dataset
from leeway.training.settings import (
    BatchSize,
    Count,
    LayerSizes,
    NonNegative,
    OpenFraction,
    Positive,
    Settings,
)
from leeway.training.stage import Metrics, Problem, Stage, State

_LOG_STD_RANGE = -5, 2  # Of the actor's Gaussian, as in the authors' code.
_SCALED_RETURN_RANGE = 1000  # From the lowest to the highest logged return, as in that code.


class IQLSettings(Settings):
    steps: Count = 1_000_000
    batch_size: BatchSize = 256
    discount: OpenFraction = 0.99
    target_rate: OpenFraction = 0.005
    hidden_sizes: LayerSizes = (256, 256)
    actor_learning_rate: Positive = 3e-4  # It follows a cosine decay even without `cosine_decay`.
    critic_learning_rate: Positive = 3e-4  # Of the Q-networks and the value network.
    expectile: OpenFraction = 0.7
    inverse_temperature: NonNegative = 3  # β, the factor on the advantage.
    max_advantage_weight: Positive = 100
    # A factor on the normalized rewards. None derives it from the range of the logged returns.
    reward_scale: Positive | None = None
    value_scale: Positive = 1  # Not in the paper. See `BCQSettings`.


class GaussianActor(eqx.Module):
    """A Gaussian policy with a bounded mean and a state-independent standard deviation."""

    network: MLP
    log_std: Array  # [1, action_size]

    def __call__(self, state: Array) -> Array:
        return jnp.tanh(self.network(state))

    def compute_log_density(self, state: Array, action: Array) -> Array:
        """Return log π(a|s), [batch], of [batch, action_size] actions."""
        std = jnp.exp(jnp.clip(self.log_std, *_LOG_STD_RANGE))
        return jax.scipy.stats.norm.logpdf(action, self(state), std).sum(axis=1)


class IQLState(NamedTuple):
    actor: TrainState[GaussianActor]
    value: TrainState[MLP]
    critics: TrainState[DoubleCritic]
    target_critics: DoubleCritic


def compute_expectile_loss(errors: Array, expectile: float) -> Array:
    """Return the mean of |τ − 1(u < 0)|·u² over [batch] errors u = Q − V."""
    return (jnp.where(errors < 0, 1 - expectile, expectile) * jnp.square(errors)).mean()


def compute_advantage_weights(advantages: Array, settings: IQLSettings) -> Array:
    """Return each row's weight in the actor's loss: exp(β·A), at most `max_advantage_weight`."""
    weights = jnp.exp(settings.inverse_temperature * advantages)
    return jnp.minimum(weights, settings.max_advantage_weight)


def derive_reward_scale(problem: Problem) -> float:
    """Return the factor on normalized rewards that is equivalent to the authors' on plant rewards.

    Raises:
        InputError: If every episode has the same return, as in a log of one episode.
    """
    return_range = float(np.ptp(problem.log.returns))
    if return_range == 0:
        raise InputError(
            "iql cannot derive reward_scale: the range of the returns is 0 over the log's "
            f"{problem.log.episode_count} episode(s). Add --set reward_scale={1 / MEAN_REWARD}."
        )
    return float(problem.normalizer.reward_scale) * _SCALED_RETURN_RANGE / return_range


def build_stages(settings: IQLSettings, problem: Problem) -> list[Stage]:
    reward_scale = settings.reward_scale or derive_reward_scale(problem)

    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> IQLState:
        state_size, action_size = data.sizes
        actor_key, value_key, *critic_keys = jax.random.split(key, 4)
        sizes = [state_size, *settings.hidden_sizes]
        actor = GaussianActor(MLP([*sizes, action_size], actor_key), jnp.zeros((1, action_size)))
        value = MLP([*sizes, 1], value_key, output_scale=settings.value_scale)
        critics = DoubleCritic.create(
            data, settings.hidden_sizes, critic_keys, settings.value_scale
        )
        critic_optimizer = adam(settings.critic_learning_rate, settings.decay_steps)
        return IQLState(
            TrainState.create(actor, adam(settings.actor_learning_rate, settings.steps)),
            TrainState.create(value, critic_optimizer),
            TrainState.create(critics, critic_optimizer),
            critics,
        )

    def update(state: IQLState, data: Dataset, key: Array) -> tuple[IQLState, Metrics]:
        batch = data.sample(key, settings.batch_size)
        q_values = state.target_critics(batch.state, batch.action).min(axis=0)
        value, value_loss = state.value.apply_gradient(
            lambda network: compute_expectile_loss(
                q_values - network(batch.state)[:, 0], settings.expectile
            )
        )
        values, next_values = (value.params(x)[:, 0] for x in (batch.state, batch.next_state))
        weights = compute_advantage_weights(q_values - values, settings)
        actor, actor_loss = state.actor.apply_gradient(
            lambda policy: -(weights * policy.compute_log_density(batch.state, batch.action)).mean()
        )
        targets = reward_scale * batch.reward + settings.discount * batch.alive * next_values
        critics, critic_loss = state.critics.apply_gradient(
            lambda networks: networks.compute_loss(batch, targets)
        )
        target_critics = optax.incremental_update(
            critics.params, state.target_critics, settings.target_rate
        )
        losses = {"critic_loss": critic_loss, "value_loss": value_loss, "actor_loss": actor_loss}
        return IQLState(actor, value, critics, target_critics), losses | {"value": values.mean()}

    return [Stage("improve", settings.steps, start, update)]


def build_policy(stage_state: IQLState) -> Policy:
    return lambda state, dial: stage_state.actor.params(state)


# A mean reward of 1, which is about what the authors' rule gives on D4RL's medium data sets.
_FAST_SETTINGS = sac.FAST_SETTINGS | {"reward_scale": 1 / MEAN_REWARD, "value_scale": 5}
IQL = Method("iql", IQLSettings, _FAST_SETTINGS, build_stages, build_policy)
