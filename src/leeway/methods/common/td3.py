"""Twin delayed DDPG (TD3; Fujimoto et al. 2018). TD3+BC and ReBRAC each add their own penalties."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from leeway.methods.base import Policy
from leeway.methods.common.sac import DoubleCritic
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import (
    BatchSize,
    Count,
    LayerSizes,
    NonNegative,
    OpenFraction,
    Positive,
    Settings,
    SmallCount,
)
from leeway.training.stage import Metrics

_MIN_VALUE_MAGNITUDE = 1e-6  # In normalized rewards. Prevents a division by zero.

# Maps the critics and the actor's [batch, action_size] actions to a scalar.
ActorLoss = Callable[[DoubleCritic, Array], Array]


class TD3Settings(Settings):
    steps: Count = 1_000_000
    batch_size: BatchSize = 256
    discount: OpenFraction = 0.99
    target_rate: OpenFraction = 0.005
    hidden_sizes: LayerSizes = (256, 256)
    actor_learning_rate: Positive = 3e-4
    critic_learning_rate: Positive = 3e-4
    policy_delay: SmallCount = 2  # Critic updates per update of the actor and the target networks.
    # Target policy smoothing: the noise's standard deviation and bound, in half action ranges.
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    value_scale: Positive = 1  # Not in the papers. See `BCQSettings`.


class TD3State(eqx.Module):
    """The networks of TD3, with their optimizer states and target networks."""

    actor: TrainState[MLP]
    critics: TrainState[DoubleCritic]
    target_actor: MLP
    target_critics: DoubleCritic
    update_count: Array
    settings: TD3Settings = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        settings: TD3Settings,
        data: Dataset,
        key: Array,
        critic_activation: Callable[[Array], Array] = jax.nn.relu,
    ) -> Self:
        state_size, action_size = data.sizes
        actor_key, *critic_keys = jax.random.split(key, 3)
        actor = MLP([state_size, *settings.hidden_sizes, action_size], actor_key)
        critics = DoubleCritic.create(
            data, settings.hidden_sizes, critic_keys, settings.value_scale, critic_activation
        )
        decay_steps = settings.decay_steps
        actor_decay_steps = decay_steps and len(range(0, decay_steps, settings.policy_delay))
        return cls(
            TrainState.create(actor, adam(settings.actor_learning_rate, actor_decay_steps)),
            TrainState.create(critics, adam(settings.critic_learning_rate, decay_steps)),
            actor,
            critics,
            jnp.zeros((), jnp.int32),
            settings,
        )

    def sample_next_values(self, batch: Transitions, key: Array) -> tuple[Array, Array]:
        """Evaluate the smoothed target policy in the next states, by clipped double Q-learning.

        Returns:
            The values, [batch], and the actions at which they were taken, [batch, action_size].
        """
        noise = self.settings.target_noise * jax.random.normal(key, batch.action.shape)
        noise = jnp.clip(noise, -self.settings.target_noise_clip, self.settings.target_noise_clip)
        next_action = jnp.clip(jnp.tanh(self.target_actor(batch.next_state)) + noise, -1, 1)
        return self.target_critics(batch.next_state, next_action).min(axis=0), next_action

    def update_networks(
        self, batch: Transitions, next_values: Array, compute_actor_loss: ActorLoss
    ) -> tuple[Self, Metrics]:
        """Update the critics, and on every `policy_delay`-th call the actor and the targets.

        Args:
            batch: The transitions.
            next_values: The bootstrap values, [batch]. Those of failures are ignored.
            compute_actor_loss: Receives the updated critics, and the actions in `batch.state`.
        """
        settings = self.settings
        targets = batch.reward + settings.discount * batch.alive * next_values
        critics, critic_loss = self.critics.apply_gradient(
            lambda networks: networks.compute_loss(batch, targets)
        )

        def update_delayed_networks() -> tuple[TrainState[MLP], tuple[MLP, DoubleCritic]]:
            actor, _ = self.actor.apply_gradient(
                lambda network: compute_actor_loss(critics.params, jnp.tanh(network(batch.state)))
            )
            return actor, optax.incremental_update(
                (actor.params, critics.params),
                (self.target_actor, self.target_critics),
                settings.target_rate,
            )

        actor, (target_actor, target_critics) = jax.lax.cond(
            self.update_count % settings.policy_delay == 0,
            update_delayed_networks,
            lambda: (self.actor, (self.target_actor, self.target_critics)),
        )
        updated = replace(
            self,
            actor=actor,
            critics=critics,
            target_actor=target_actor,
            target_critics=target_critics,
            update_count=self.update_count + 1,
        )
        return updated, {"critic_loss": critic_loss, "value": targets.mean()}


def compute_normalized_value(q_values: Array) -> Array:
    """Return mean Q / mean |Q| of [batch] values, with no gradient through the denominator."""
    magnitude = jnp.maximum(jnp.abs(q_values).mean(), _MIN_VALUE_MAGNITUDE)
    return q_values.mean() / jax.lax.stop_gradient(magnitude)


def build_policy(agent: TD3State) -> Policy:
    return lambda state, dial: jnp.tanh(agent.actor.params(state))
