"""The batch-constrained (BCQ) policy of PQL, RFQI and HYDRO.

A conditional variational autoencoder (VAE) proposes actions from the logged distribution, an actor
perturbs them, and a critic selects the best.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.common.plant_units import PlantUnits
from leeway.nn.networks import MLP

_LATENT_CLIP = 0.5  # Standard deviations of the prior.
_LOG_STD_RANGE = (-4, 15)  # Of the encoder's posterior.
_KL_WEIGHT = 0.5  # Relative to the mean squared reconstruction error.
# Brings the log's exploration noise closer to the scale of the critic's other inputs. Chosen
# empirically.
_OFFSET_SCALE = 3


class ConditionalVAE(eqx.Module):
    """A generative model of actions given states, with two latent dimensions per action.

    PQL's state density model has `state_size` 0, and passes states as the actions.
    """

    encoder: MLP
    decoder: MLP
    is_bounded: bool = eqx.field(static=True)  # Whether tanh bounds the decoder's output.

    def __init__(
        self,
        state_size: int,
        action_size: int,
        hidden_sizes: Sequence[int],
        key: Array,
        is_bounded: bool = True,
    ) -> None:
        encoder_key, decoder_key = jax.random.split(key)
        self.encoder = MLP([state_size + action_size, *hidden_sizes, 4 * action_size], encoder_key)
        self.decoder = MLP([state_size + 2 * action_size, *hidden_sizes, action_size], decoder_key)
        self.is_bounded = is_bounded

    @property
    def latent_size(self) -> int:
        return 2 * self.decoder.biases[-1].shape[-1]

    def decode(self, state: Array, latent: Array) -> Array:
        decoded = self.decoder(state, latent)
        return jnp.tanh(decoded) if self.is_bounded else decoded

    def sample_latents(self, key: Array, count: int) -> Array:
        """Sample [count, latent_size] latents from the prior, clipped to stay near its mode."""
        samples = jax.random.normal(key, (count, self.latent_size))
        return jnp.clip(samples, -_LATENT_CLIP, _LATENT_CLIP)

    def propose_actions(self, state: Array, latents: Array) -> tuple[Array, Array]:
        """Decode every latent in every state.

        Args:
            state: Shape [batch, state_size].
            latents: Shape [candidates, latent_size].

        Returns:
            The repeated states, [batch × candidates, state_size], and the actions,
            [batch × candidates, action_size]. The rows of one state are consecutive.
        """
        shape = (state.shape[0], len(latents))
        repeated_states, tiled_latents = (
            jnp.broadcast_to(part, (*shape, part.shape[-1])).reshape(-1, part.shape[-1])
            for part in (state[:, None], latents[None])
        )
        return repeated_states, self.decode(repeated_states, tiled_latents)

    def compute_loss(self, state: Array, action: Array, key: Array) -> Array:
        return self.compute_row_losses(state, action, key).mean()

    def compute_row_losses(self, state: Array, action: Array, key: Array) -> Array:
        """Return `compute_vae_loss` at one posterior sample per row, [batch]."""
        mean, log_std = jnp.split(self.encoder(state, action), 2, axis=-1)
        log_std = jnp.clip(log_std, *_LOG_STD_RANGE)
        latent = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)
        return compute_vae_loss(self.decode(state, latent), action, mean, log_std)


class PerturbationActor(eqx.Module):
    """BCQ's perturbation model, which adds a bounded correction to a proposed action."""

    network: MLP
    max_perturbation: float = eqx.field(static=True)  # Φ, in normalized action units.

    def __call__(self, state: Array, proposal: Array) -> Array:
        perturbation = self.max_perturbation * jnp.tanh(self.network(state, proposal))
        return jnp.clip(proposal + perturbation, -1, 1)

    def compute_loss(
        self, state: Array, proposal: Array, q_gradient: Array, invert_gradients: bool
    ) -> Array:
        """Return a surrogate loss whose gradient is the deterministic policy gradient.

        Args:
            state: Shape [batch, state_size].
            proposal: The VAE's actions, [batch, action_size].
            q_gradient: The critic's gradient at the perturbed actions, [batch, action_size].
            invert_gradients: Whether to bypass tanh and the clip, and scale the gradient by the
                distance to the bound that it points to (Hausknecht and Stone 2016). Otherwise an
                actor that an early critic has saturated receives no gradient and cannot recover.
        """
        if not invert_gradients:
            return -(q_gradient * self(state, proposal)).sum()
        pre_tanh = self.network(state, proposal)
        bound = jnp.clip(proposal + self.max_perturbation * jnp.sign(q_gradient), -1, 1)
        bound_distance = jax.lax.stop_gradient(jnp.abs(bound - self(state, proposal)))
        return -(q_gradient * bound_distance * pre_tanh).sum()


class ActionCentering(eqx.Module):
    """Subtracts the behavior policy's modal action from a critic's action input.

    Logged actions are strongly correlated with their states. A small critic uses the action to fit
    the state value, and its action gradient then reflects that correlation instead of the action's
    causal effect.
    """

    behavior_model: ConditionalVAE | None  # Frozen. None disables the centering.

    def __call__(self, state: Array, actions: Array, actions_per_state: int = 1) -> Array:
        """Center [batch × actions_per_state, action_size] actions in [batch, state_size] states."""
        model = self.behavior_model
        if model is None:
            return actions
        _, center = model.propose_actions(state, jnp.zeros((1, model.latent_size)))
        action_size = actions.shape[-1]
        offsets = actions.reshape(-1, actions_per_state, action_size) - center[:, None]
        return _OFFSET_SCALE * offsets.reshape(-1, action_size)


class BCQPolicy(eqx.Module):
    """Selects the candidate action with the highest value. Fixed latents make it deterministic."""

    vae: ConditionalVAE
    actor: PerturbationActor
    critic: MLP
    centering: ActionCentering
    latents: Array  # [candidates, latent_size]
    units: PlantUnits | None = None  # None if the networks take normalized states.

    def __call__(self, state: Array, dial: Array | None = None) -> Array:
        if self.units:
            state = self.units.convert_state(state)
        states, proposals = self.vae.propose_actions(state, self.latents)
        actions = self.actor(states, proposals)
        candidate_count = len(self.latents)
        q_values = self.critic(states, self.centering(state, actions, candidate_count))
        best_index = jnp.argmax(q_values.reshape(-1, candidate_count), axis=1)
        is_best = best_index[:, None] == jnp.arange(candidate_count)[None]
        candidates = actions.reshape(-1, candidate_count, actions.shape[-1])
        return jnp.where(is_best[:, :, None], candidates, 0).sum(axis=1)


def compute_vae_loss(decoded: Array, action: Array, mean: Array, log_std: Array) -> Array:
    """Return each row's reconstruction error plus its weighted KL divergence from N(0, I).

    Both terms are means over the last axis.

    Args:
        decoded: The reconstruction, [batch, action_size].
        action: The target, [batch, action_size].
        mean: The posterior mean, [batch, latent_size].
        log_std: The posterior's log standard deviation, [batch, latent_size].
    """
    kl_divergence = (jnp.square(mean) + jnp.exp(2 * log_std) - 1) / 2 - log_std
    return jnp.square(decoded - action).mean(axis=-1) + _KL_WEIGHT * kl_divergence.mean(axis=-1)
