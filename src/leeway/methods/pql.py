"""PQL (Liu et al. 2020): BCQ that assigns value 0 to next states of low density in the log.

The HYDRO paper disables that state filter, and so do the default settings.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common.bcq import FAST_SETTINGS, BCQSettings, BCQState, build_warm_up_stages
from leeway.methods.common.proposals import ConditionalVAE
from leeway.nn.keys import derive_extra_key
from leeway.nn.networks import adam
from leeway.training.replay import Dataset
from leeway.training.settings import Count, Fraction, SmallCount
from leeway.training.stage import Metrics, Problem, Stage, State
from leeway.training.supervised import build_supervised_stage

_SIGMOID_SLOPE = 100  # Of the filter's soft threshold, per unit of the ELBO.
_THRESHOLD_SAMPLE_COUNT = 2000  # The logged states whose ELBO quantile is the threshold.


class PQLSettings(BCQSettings):
    backup_candidates: SmallCount = 100
    backup_noise: Fraction = 0.15
    # The fraction of logged states that is rejected. PQL uses 0.02.
    filtered_fraction: Fraction = 0
    density_steps: Count = 400_000
    density_samples: SmallCount = 100


class StateFilter(NamedTuple):
    """A threshold on a VAE's evidence lower bound (ELBO), as a proxy for the log state density."""

    density: ConditionalVAE
    threshold: Array

    def estimate_elbo(self, state: Array, sample_count: int, key: Array) -> Array:
        """Return the negative VAE loss, [batch], averaged over `sample_count` latents per state."""
        tiled = jnp.tile(state, (sample_count, 1))
        losses = self.density.compute_row_losses(tiled[:, :0], tiled, key)
        return -losses.reshape(sample_count, -1).mean(axis=0)

    def compute_mask(self, state: Array, sample_count: int, key: Array) -> Array:
        """Return a soft mask, [batch], that is near 1 for states above the threshold."""
        elbo = self.estimate_elbo(state, sample_count, key)
        return jax.nn.sigmoid(_SIGMOID_SLOPE * (elbo - self.threshold))


class PQLState(NamedTuple):
    agent: BCQState
    state_filter: StateFilter | None


def build_density_stage(settings: PQLSettings) -> Stage:
    """Return the stage that fits an unconditional VAE to the logged states and next states."""

    def build_vae(data: Dataset, key: Array) -> ConditionalVAE:
        return ConditionalVAE(0, data.sizes[0], settings.vae_hidden_sizes, key, is_bounded=False)

    def compute_loss(density: ConditionalVAE, data: Dataset, key: Array) -> Array:
        batch_key, latent_key = jax.random.split(key)
        batch = data.sample(batch_key, settings.batch_size)
        state = jnp.concatenate([batch.state[::2], batch.next_state[1::2]])
        return density.compute_loss(state[:, :0], state, latent_key)

    steps = settings.pretrain_budget.cap_steps(settings.density_steps)
    optimizer = adam(settings.vae_learning_rate, decay_steps=None)
    return build_supervised_stage(
        "density", steps, build_vae, compute_loss, optimizer, metric="density_loss"
    )


def build_stages(settings: PQLSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> PQLState:
        agent = BCQState.create(settings, earlier_states, data, key)
        if not settings.filtered_fraction:
            return PQLState(agent, None)
        batch_key, latent_key = jax.random.split(key)
        state_filter = StateFilter(earlier_states["density"].params, jnp.zeros(()))
        logged_states = data.sample(batch_key, _THRESHOLD_SAMPLE_COUNT).state
        elbo = state_filter.estimate_elbo(logged_states, settings.density_samples, latent_key)
        threshold = jnp.quantile(elbo, settings.filtered_fraction)
        return PQLState(agent, state_filter._replace(threshold=threshold))

    def update(state: PQLState, data: Dataset, key: Array) -> tuple[PQLState, Metrics]:
        batch_key, vae_key, value_key, actor_key = jax.random.split(key, 4)
        batch = data.sample(batch_key, settings.batch_size)
        agent, metrics = state.agent.update_vae(batch, vae_key)
        next_values = agent.compute_next_values(batch, value_key, noise_std=settings.backup_noise)
        if state.state_filter:
            mask = state.state_filter.compute_mask(
                batch.next_state, settings.density_samples, derive_extra_key(key)
            )
            next_values, metrics = mask * next_values, metrics | {"familiar_share": mask.mean()}
        agent, actor_critic_metrics = agent.update_actor_critic(batch, next_values, actor_key)
        return state._replace(agent=agent), metrics | actor_critic_metrics

    density_stages = [build_density_stage(settings)] if settings.filtered_fraction else []
    improve_stage = Stage("improve", settings.steps, start, update)
    return [*build_warm_up_stages(settings), *density_stages, improve_stage]


_FAST_SETTINGS = FAST_SETTINGS | {
    "backup_candidates": 10,
    "density_steps": 8000,
    "density_samples": 4,
}
PQL = Method(
    "pql", PQLSettings, _FAST_SETTINGS, build_stages, lambda state: state.agent.build_policy()
)
