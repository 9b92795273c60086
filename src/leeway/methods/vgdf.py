"""Value-guided data filtering (VGDF; Xu et al. 2023).

SAC on the log and on the simulated transitions whose Bellman targets are most likely under a
dynamics ensemble of the plant.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common import bellman, sac, simulator_buffer
from leeway.methods.common.sac import DoubleCritic, SACState
from leeway.methods.common.simulator_buffer import HybridSACSettings
from leeway.models import trainer
from leeway.models.gaussian import GaussianEnsemble
from leeway.models.trainer import DynamicsSettings, build_gaussian_stage, get_fitted_ensemble
from leeway.nn.networks import MLP, TrainState
from leeway.training.replay import Dataset, PriorityBuffer
from leeway.training.settings import Count, Fraction, NonNegative, Positive
from leeway.training.stage import Metrics, Problem, Stage, State


class VGDFSettings(HybridSACSettings, DynamicsSettings):
    temperature: Positive | None = 0.2
    q_weight: NonNegative | None = 5
    max_grad_norm: Positive | None = 100
    top_fraction: Fraction = 0.25
    unfiltered_fraction: Fraction = 0.2  # The fraction of the updates before filtering starts.
    act_interval: Count = 2


class VGDFState(NamedTuple):
    agent: SACState
    exploration_actor: TrainState[MLP]  # Maximizes the higher critic, and runs in the simulator.
    ensemble: GaussianEnsemble
    buffer: PriorityBuffer
    update_count: Array


def compute_log_likelihood(simulated_targets: Array, modeled_targets: Array) -> Array:
    """Return each simulated target's log density under a Gaussian fit to the ensemble's targets.

    Args:
        simulated_targets: Shape [batch].
        modeled_targets: Shape [members, batch].
    """
    return jax.scipy.stats.norm.logpdf(
        simulated_targets, modeled_targets.mean(axis=0), modeled_targets.std(axis=0) + 1e-8
    )


def build_stages(settings: VGDFSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> VGDFState:
        agent = SACState.create(settings, data, key)
        ensemble = get_fitted_ensemble(earlier_states, data)
        return VGDFState(agent, agent.actor, ensemble, settings.create_buffer(data), jnp.int32(0))

    def update(state: VGDFState, data: Dataset, key: Array) -> tuple[VGDFState, Metrics]:
        keys = jax.random.split(key, 6)
        batch_key, model_key, score_key, target_key, exploration_key, actor_key = keys
        batch_size, task = settings.batch_size, problem.log.task
        logged, simulated = simulator_buffer.sample_batches(settings, data, state.buffer, batch_key)
        modeled = state.ensemble.sample_member_transitions(
            simulated, task, data.normalizer, model_key
        )
        filter_targets = state.agent.compute_targets(
            simulated.join(modeled), score_key, include_entropy=False
        )
        scores = compute_log_likelihood(
            filter_targets[:batch_size], filter_targets[batch_size:].reshape(-1, batch_size)
        )
        is_filtering = state.update_count >= settings.unfiltered_fraction * settings.steps
        mask = jnp.where(is_filtering, bellman.compute_top_mask(scores, settings.top_fraction), 1)
        batch = logged.join(simulated)
        targets = state.agent.compute_targets(batch, target_key)
        weights = jnp.append(jnp.ones(batch_size), mask) / batch_size

        def compute_critic_loss(critics: DoubleCritic) -> Array:
            return bellman.compute_critic_loss(critics(batch.state, batch.action), targets, weights)

        agent, metrics = state.agent.update_critics(compute_critic_loss)

        def update_actors() -> tuple[SACState, TrainState[MLP]]:
            inputs = batch.state, logged.action
            exploration_actor, _ = agent.apply_policy_gradient(
                state.exploration_actor, *inputs, exploration_key, jnp.max
            )
            return agent.update_actor(*inputs, actor_key)[0], exploration_actor

        is_due = state.update_count % settings.act_interval == 0
        updated_agent, exploration_actor = jax.lax.cond(
            is_due, update_actors, lambda: (agent, state.exploration_actor)
        )
        state = state._replace(
            agent=updated_agent,
            exploration_actor=exploration_actor,
            update_count=state.update_count + 1,
        )
        return state, metrics | {"value": targets.mean(), "pass_share": mask.mean()}

    improve_stage = simulator_buffer.build_hybrid_stage(
        settings, problem, start, update, lambda state: state.exploration_actor.params
    )
    return [build_gaussian_stage(settings, problem), improve_stage]


_FAST_SETTINGS = sac.FAST_SETTINGS | simulator_buffer.FAST_SETTINGS | trainer.FAST_SETTINGS
_PUBLISHED_SETTINGS = {"hopper": {"q_weight": 10}}
VGDF = Method(
    "vgdf",
    VGDFSettings,
    _FAST_SETTINGS,
    build_stages,
    sac.build_policy,
    _PUBLISHED_SETTINGS,
    needs_simulator=True,
    build_problem=simulator_buffer.build_problem,
)
