"""Soft actor-critic (SAC). CQL, H2O, PAR and VGDF each add their own critic loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from leeway.methods.base import Policy
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import (
    BatchSize,
    LayerSizes,
    NonNegative,
    OpenFraction,
    Positive,
    Settings,
)
from leeway.training.stage import Metrics

_LOG_STD_RANGE = -20, 2  # Of the actor's Gaussian, before tanh.
_LOG_STD_OFFSET = 1  # Subtracted from the actor's output, for all four methods.


class SACSettings(Settings):
    batch_size: BatchSize = 128
    discount: OpenFraction = 0.99
    target_rate: OpenFraction = 0.005
    hidden_sizes: LayerSizes = (256, 256)
    actor_learning_rate: Positive = 3e-4
    critic_learning_rate: Positive = 3e-4
    # None learns the temperature, starting at 1, and omits the entropy from the Bellman backup.
    temperature: Positive | None = None
    # The weight of Q / mean |Q| relative to a behavior cloning loss. None omits that loss.
    q_weight: NonNegative | None = None
    max_grad_norm: Positive | None = None  # The maximum global gradient norm.
    value_scale: Positive = 1  # Not in the papers. See `BCQSettings`.


FAST_SETTINGS = {
    "steps": 20_000,
    "cosine_decay": True,
    "hidden_sizes": (128, 128),
    "target_rate": 0.02,
    "actor_learning_rate": 1e-3,
    "critic_learning_rate": 1e-3,
    "value_scale": 20,
}


class DoubleCritic(eqx.Module):
    """The two Q-networks of clipped double Q-learning."""

    networks: tuple[MLP, MLP]

    @classmethod
    def create(
        cls,
        data: Dataset,
        hidden_sizes: Sequence[int],
        keys: Sequence[Array],
        value_scale: float,
        activation: Callable[[Array], Array] = jax.nn.relu,
    ) -> Self:
        """Initialize one network from each of two `keys`, with `value_scale` on its output."""
        sizes = [sum(data.sizes), *hidden_sizes, 1]
        first, second = (MLP(sizes, key, activation, output_scale=value_scale) for key in keys)
        return cls((first, second))

    def __call__(self, state: Array, action: Array) -> Array:
        """Return [2, ...] Q-values of [..., action_size] actions. `state` is broadcast to them."""
        state = jnp.broadcast_to(state, (*action.shape[:-1], state.shape[-1]))
        inputs = jnp.concatenate([state, action], axis=-1).reshape(-1, self.input_size)
        return jnp.stack([critic(inputs).reshape(action.shape[:-1]) for critic in self.networks])

    def compute_loss(self, batch: Transitions, targets: Array) -> Array:
        """Return the mean squared error against [batch] `targets`, summed over both networks."""
        return jnp.square(self(batch.state, batch.action) - targets[None]).mean(axis=1).sum()

    @property
    def input_size(self) -> int:
        return len(self.networks[0].weights[0])


def sample_action(actor: MLP, state: Array, noise: Array) -> tuple[Array, Array]:
    """Sample from the tanh-Gaussian policy by reparameterization.

    Args:
        actor: Maps a state to the Gaussian's mean and log standard deviation.
        state: Shape [batch, state_size].
        noise: Standard normal samples, [..., batch, action_size].

    Returns:
        The actions, [..., batch, action_size], and their log densities, [..., batch].
    """
    mean, log_std = jnp.split(actor(state), 2, axis=-1)
    log_std = jnp.clip(log_std - _LOG_STD_OFFSET, *_LOG_STD_RANGE)
    pre_tanh = mean + jnp.exp(log_std) * noise
    log_jacobian = 2 * (jnp.log(2) - pre_tanh - jax.nn.softplus(-2 * pre_tanh))  # log(1 − tanh²)
    action = jnp.tanh(pre_tanh)
    return action, (jax.scipy.stats.norm.logpdf(noise) - log_std - log_jacobian).sum(axis=-1)


def build_optimizer(settings: SACSettings, learning_rate: float) -> optax.GradientTransformation:
    clip = (
        optax.clip_by_global_norm(settings.max_grad_norm)
        if settings.max_grad_norm
        else optax.identity()
    )
    return optax.chain(clip, adam(learning_rate, settings.decay_steps))


class SACState(eqx.Module):
    """The networks and the temperature of SAC, with their optimizer states."""

    actor: TrainState[MLP]
    critics: TrainState[DoubleCritic]
    target_critics: DoubleCritic
    log_temperature: TrainState[Array]
    settings: SACSettings = eqx.field(static=True)

    @classmethod
    def create(cls, settings: SACSettings, data: Dataset, key: Array) -> Self:
        state_size, action_size = data.sizes
        actor_key, *critic_keys = jax.random.split(key, 3)
        actor = MLP([state_size, *settings.hidden_sizes, 2 * action_size], actor_key)
        critics = DoubleCritic.create(
            data, settings.hidden_sizes, critic_keys, settings.value_scale
        )
        return cls(
            TrainState.create(actor, build_optimizer(settings, settings.actor_learning_rate)),
            TrainState.create(critics, build_optimizer(settings, settings.critic_learning_rate)),
            critics,
            TrainState.create(
                jnp.log(jnp.float32(settings.temperature or 1)),
                build_optimizer(settings, settings.actor_learning_rate),
            ),
            settings,
        )

    @property
    def temperature(self) -> Array:
        return jnp.exp(self.log_temperature.params)

    def sample_noise(self, key: Array, *shape: int) -> Array:
        """Return [*shape, action_size] standard normal samples for `sample_action`."""
        return jax.random.normal(key, (*shape, self.actor.params.biases[-1].shape[-1] // 2))

    def compute_targets(
        self, batch: Transitions, key: Array, include_entropy: bool = True
    ) -> Array:
        """Return the Bellman targets r + γ·V(s'), of shape [batch].

        Args:
            batch: The transitions.
            key: The PRNG key of the next actions.
            include_entropy: Whether V includes the entropy bonus. It never does if the
                temperature is learned.
        """
        noise = self.sample_noise(key, len(batch.reward))
        action, log_density = sample_action(self.actor.params, batch.next_state, noise)
        next_value = self.target_critics(batch.next_state, action).min(axis=0)
        if include_entropy and self.settings.temperature:
            next_value -= self.temperature * log_density
        return batch.reward + self.settings.discount * batch.alive * next_value

    def update_critics(self, compute_loss: Callable[[DoubleCritic], Array]) -> tuple[Self, Metrics]:
        """Take one gradient step on `compute_loss`, then update the target by Polyak averaging."""
        critics, loss = self.critics.apply_gradient(compute_loss)
        target_critics: Any = optax.incremental_update(
            critics.params, self.target_critics, self.settings.target_rate
        )
        return replace(self, critics=critics, target_critics=target_critics), {"critic_loss": loss}

    def apply_policy_gradient(
        self,
        actor: TrainState[MLP],
        state: Array,
        logged_action: Array,
        key: Array,
        reduce_critics: Callable = jnp.min,
    ) -> tuple[TrainState[MLP], Metrics]:
        """Take one gradient step of `actor` on the entropy-regularized value.

        Args:
            actor: `self.actor`, or a separate exploration policy.
            state: Shape [batch, state_size], with the logged rows first.
            logged_action: The behavior cloning targets of those rows, [logged, action_size].
            key: The PRNG key of the actions.
            reduce_critics: Reduces the two Q-values along `axis`.
        """

        def compute_loss(network: MLP) -> tuple[Array, Metrics]:
            action, log_density = sample_action(network, state, self.sample_noise(key, len(state)))
            value = reduce_critics(self.critics.params(state, action), axis=0)
            loss = (self.temperature * log_density - value).mean()
            if (q_weight := self.settings.q_weight) is not None:
                loss *= q_weight / jax.lax.stop_gradient(jnp.abs(value).mean() + 1e-6)
                loss += jnp.square(action[: len(logged_action)] - logged_action).mean()
            return loss, {"value": value.mean(), "entropy": -log_density.mean()}

        actor, (_, metrics) = actor.apply_gradient(compute_loss, has_aux=True)
        return actor, metrics

    def update_actor(self, state: Array, logged_action: Array, key: Array) -> tuple[Self, Metrics]:
        """Update the actor as in `apply_policy_gradient`, and the temperature if it is learned."""
        actor, metrics = self.apply_policy_gradient(self.actor, state, logged_action, key)
        log_temperature = self.log_temperature
        if self.settings.temperature is None:
            # The target entropy is −1 per action dimension.
            excess_entropy = metrics["entropy"] + logged_action.shape[1]
            log_temperature, _ = log_temperature.apply_gradient(lambda x: x * excess_entropy)
        return replace(self, actor=actor, log_temperature=log_temperature), metrics


def build_policy(stage_state: Any) -> Policy:
    """Return the deterministic policy, tanh of the Gaussian's mean, of `stage_state.agent`."""
    actor: MLP = stage_state.agent.actor.params
    return lambda state, dial: jnp.tanh(actor(state)[:, : actor.biases[-1].shape[-1] // 2])
