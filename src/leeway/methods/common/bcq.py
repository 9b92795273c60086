"""Batch-constrained Q-learning (BCQ). PQL, RFQI and HYDRO each add their own Bellman backup."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import Field

from leeway.methods.common import bellman
from leeway.methods.common.plant_units import PlantUnits
from leeway.methods.common.proposals import (
    ActionCentering,
    BCQPolicy,
    ConditionalVAE,
    PerturbationActor,
)
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import LayerSizes, OpenFraction, Positive, Settings, SmallCount
from leeway.training.stage import Metrics, Stage, State
from leeway.training.supervised import build_supervised_stage

ADAM_EPSILON = 1e-6  # For the actor, the critics and the dual network.
_WARM_UP_BATCH_SIZE = 256  # Transitions. Chosen empirically.
_WARM_UP_RATE_FACTOR = 2  # On `vae_learning_rate`. Chosen empirically.


class BCQSettings(Settings):
    discount: OpenFraction = 0.99
    terminals: bool = True  # If false, a failure bootstraps from its own next state.
    normalize: bool = False  # If false, the networks see states and rewards in plant units.
    target_rate: OpenFraction = 0.005
    perturbation: Annotated[float, Field(ge=0, le=2)] = 0.1
    backup_candidates: SmallCount = 10
    acting_candidates: SmallCount = 100
    hidden_sizes: LayerSizes = (400, 300)
    vae_hidden_sizes: LayerSizes = (750, 750)
    actor_learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 1e-3
    vae_learning_rate: Positive = 1e-3
    # The remaining settings are not in the papers. They let small networks learn in a short run.
    warm_up_steps: Annotated[int, Field(ge=0)] = 0  # Updates that pretrain the VAE.
    value_scale: Positive = (
        1  # Scales the critics' output, so that small weights give large values.
    )
    center_actions: bool = False  # See `ActionCentering`.
    invert_gradients: bool = False  # See `PerturbationActor.compute_loss`.

    @property
    def masks_failures(self) -> bool:
        """Whether a failure stops bootstrapping."""
        return self.terminals

    def build_units(self, data: Dataset) -> PlantUnits | None:
        """Return the conversion of the networks' inputs, or None if they stay normalized."""
        return None if self.normalize else PlantUnits.from_normalizer(data.normalizer)


FAST_SETTINGS = {
    "steps": 15_000,
    "batch_size": 100,
    "cosine_decay": True,
    "normalize": True,
    "target_rate": 0.05,
    "perturbation": 0.05,
    "backup_candidates": 2,
    "acting_candidates": 10,
    "hidden_sizes": (128, 128),
    "vae_hidden_sizes": (192, 192),
    "actor_learning_rate": 1e-3,
    "critic_learning_rate": 1e-3,
    "warm_up_steps": 8_000,
    "value_scale": 20,
    "center_actions": True,
    "invert_gradients": True,
}


class BCQState(eqx.Module):
    """The networks of BCQ, with their optimizer states and target networks.

    Its methods take normalized transitions, and convert them if `units` is set.
    """

    vae: TrainState[ConditionalVAE]
    actor: TrainState[PerturbationActor]
    critics: TrainState[tuple[MLP, MLP]]
    target_actor: PerturbationActor
    target_critics: tuple[MLP, MLP]
    centering: ActionCentering
    policy_latents: Array  # [acting_proposals, latent_size]. Fixed, for a deterministic policy.
    units: PlantUnits | None
    settings: BCQSettings = eqx.field(static=True)

    @classmethod
    def create(
        cls, settings: BCQSettings, earlier_states: Mapping[str, State], data: Dataset, key: Array
    ) -> Self:
        """Initialize the networks. The VAE comes from the warm-up stage if there was one."""
        vae_key, actor_key, *critic_keys, latent_key = jax.random.split(key, 5)
        state_size, action_size = data.sizes
        layer_sizes = [state_size + action_size, *settings.hidden_sizes]
        decay_steps = settings.decay_steps
        if "warm-up" in earlier_states:
            vae = earlier_states["warm-up"].params
        else:
            vae = ConditionalVAE(state_size, action_size, settings.vae_hidden_sizes, vae_key)
        actor = PerturbationActor(
            MLP([*layer_sizes, action_size], actor_key), settings.perturbation
        )
        first, second = (
            MLP([*layer_sizes, 1], critic_key, output_scale=settings.value_scale)
            for critic_key in critic_keys
        )
        critics = first, second
        return cls(
            TrainState.create(vae, adam(settings.vae_learning_rate, decay_steps)),
            TrainState.create(
                actor, adam(settings.actor_learning_rate, decay_steps, eps=ADAM_EPSILON)
            ),
            TrainState.create(
                critics, adam(settings.critic_learning_rate, decay_steps, eps=ADAM_EPSILON)
            ),
            actor,
            critics,
            ActionCentering(vae if settings.center_actions else None),
            vae.sample_latents(latent_key, settings.acting_candidates),
            settings.build_units(data),
            settings,
        )

    def build_policy(self) -> BCQPolicy:
        return BCQPolicy(
            self.vae.params,
            self.actor.params,
            self.critics.params[0],
            self.centering,
            self.policy_latents,
            self.units,
        )

    def compute_next_values(
        self, batch: Transitions, key: Array, noise_std: float | None = None
    ) -> Array:
        """Return V(s'), of shape [batch], as the maximum over perturbed candidate actions.

        All rows share their latents. That needs far fewer samples, and leaves each value's
        marginal distribution unchanged.

        Args:
            batch: The transitions.
            key: The PRNG key.
            noise_std: If given, Gaussian noise perturbs the candidates, as in PQL. Otherwise the
                target actor does.
        """
        latent_key, noise_key = jax.random.split(key)
        vae, batch = self.vae.params, _convert_batch(self.units, batch)
        latents = vae.sample_latents(latent_key, self.settings.backup_candidates)
        states, actions = vae.propose_actions(batch.next_state, latents)
        if noise_std is None:
            actions = self.target_actor(states, actions)
        else:
            noise = noise_std * jax.random.normal(noise_key, actions.shape)
            actions = jnp.clip(actions + noise, -1, 1)
        actions = self.centering(batch.next_state, actions, len(latents))
        values = bellman.compute_next_value(
            *(critic(states, actions).reshape(-1, len(latents)) for critic in self.target_critics)
        )
        return values * batch.alive if self.settings.masks_failures else values

    def update_vae(self, batch: Transitions, key: Array) -> tuple[Self, Metrics]:
        batch = _convert_batch(self.units, batch)
        vae, loss = self.vae.apply_gradient(
            lambda model: model.compute_loss(batch.state, batch.action, key)
        )
        return replace(self, vae=vae), {"proposal_loss": loss}

    def update_actor_critic(
        self, batch: Transitions, next_values: Array, key: Array, mask: Array | None = None
    ) -> tuple[Self, Metrics]:
        """Update the critics toward r + γ·`next_values`, then the actor and the target networks.

        Args:
            batch: The transitions.
            next_values: The bootstrap values, [batch].
            key: The PRNG key.
            mask: Each row's weight in the critic loss, 0 or 1, [batch]. None includes every row.
        """
        batch = _convert_batch(self.units, batch)
        settings, state = self.settings, batch.state
        targets = batch.reward + settings.discount * next_values
        weights = (jnp.ones_like(targets) if mask is None else mask) / settings.batch_size
        centered_action = self.centering(state, batch.action)

        def compute_critic_loss(critics: tuple[MLP, MLP]) -> Array:
            q_values = jnp.stack([critic(state, centered_action)[:, 0] for critic in critics])
            return bellman.compute_critic_loss(q_values, targets, weights)

        critics, critic_loss = self.critics.apply_gradient(compute_critic_loss)
        vae = self.vae.params
        proposal = vae.decode(state, vae.sample_latents(key, len(state)))
        value, q_gradient = jax.value_and_grad(
            lambda action: critics.params[0](state, self.centering(state, action)).mean()
        )(self.actor.params(state, proposal))
        actor, _ = self.actor.apply_gradient(
            lambda actor: actor.compute_loss(state, proposal, q_gradient, settings.invert_gradients)
        )
        target_actor, target_critics = optax.incremental_update(
            (actor.params, critics.params),
            (self.target_actor, self.target_critics),
            settings.target_rate,
        )
        updated = replace(
            self,
            actor=actor,
            critics=critics,
            target_actor=target_actor,
            target_critics=target_critics,
        )
        return updated, {"critic_loss": critic_loss, "value": value}


def _convert_batch(units: PlantUnits | None, batch: Transitions) -> Transitions:
    return units.convert_batch(batch) if units else batch


def build_warm_up_stages(settings: BCQSettings) -> list[Stage]:
    """Return the stage that pretrains the VAE, or an empty list if `warm_up_steps` is 0.

    In a short run, a VAE that is trained jointly with the critics converges too late.
    """

    def build_vae(data: Dataset, key: Array) -> ConditionalVAE:
        return ConditionalVAE(*data.sizes, settings.vae_hidden_sizes, key)

    def compute_loss(vae: ConditionalVAE, data: Dataset, key: Array) -> Array:
        batch_key, latent_key = jax.random.split(key)
        batch = data.sample(batch_key, _WARM_UP_BATCH_SIZE)
        batch = _convert_batch(settings.build_units(data), batch)
        return vae.compute_loss(batch.state, batch.action, latent_key)

    steps = settings.pretrain_budget.cap_steps(settings.warm_up_steps)
    optimizer = adam(_WARM_UP_RATE_FACTOR * settings.vae_learning_rate, decay_steps=None)
    stage = build_supervised_stage(
        "warm-up", steps, build_vae, compute_loss, optimizer, metric="proposal_loss"
    )
    return [stage] if steps else []
