"""PAR (Lyu et al. 2024): policy adaptation by representation mismatch.

SAC, with a reward penalty on each simulated transition's deviation from a latent dynamics model of
the plant.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common import sac, simulator_buffer
from leeway.methods.common.sac import SACState
from leeway.methods.common.simulator_buffer import HybridSACSettings
from leeway.nn.networks import MLP, TrainState
from leeway.training.replay import Dataset, PriorityBuffer, Transitions
from leeway.training.settings import Count, NonNegative, Positive
from leeway.training.stage import Metrics, Problem, Stage, State

_ENCODER_BATCH_SIZE = 64


class PARSettings(HybridSACSettings):
    temperature: Positive | None = 0.2
    q_weight: NonNegative | None = 5
    deviation_weight: NonNegative = 0.1  # β, the weight of the deviation in the simulated rewards.
    encode_interval: Count = 200


class LatentDynamics(NamedTuple):
    """A state encoder, and a predictor of the next encoding from an encoding and an action."""

    encoder: MLP
    predictor: MLP

    def encode(self, state: Array) -> Array:
        """Return [batch, latent_size] encodings, each with a mean absolute value of 1."""
        latent = self.encoder(state)
        return latent / jnp.maximum(jnp.abs(latent).mean(axis=1, keepdims=True), 1e-8)

    def compute_deviations(self, batch: Transitions) -> Array:
        """Return each row's mean squared error of the predicted next encoding, [batch]."""
        next_latent = jax.lax.stop_gradient(self.encode(batch.next_state))
        predicted = self.predictor(self.encode(batch.state), batch.action)
        return jnp.square(predicted - next_latent).mean(axis=1)


class PARState(NamedTuple):
    agent: SACState
    dynamics: TrainState[LatentDynamics]
    target_dynamics: LatentDynamics  # The Polyak average of `dynamics`.
    buffer: PriorityBuffer
    update_count: Array


def build_stages(settings: PARSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> PARState:
        (state_size, action_size), latent_size = data.sizes, settings.hidden_sizes[-1]
        encoder_key, predictor_key, agent_key = jax.random.split(key, 3)
        params = LatentDynamics(
            MLP([state_size, *settings.hidden_sizes, latent_size], encoder_key, jax.nn.elu),
            MLP(
                [latent_size + action_size, *settings.hidden_sizes, latent_size],
                predictor_key,
                jax.nn.elu,
            ),
        )
        dynamics = TrainState.create(
            params, sac.build_optimizer(settings, settings.critic_learning_rate)
        )
        agent = SACState.create(settings, data, agent_key)
        return PARState(agent, dynamics, params, settings.create_buffer(data), jnp.int32(0))

    def update(state: PARState, data: Dataset, key: Array) -> tuple[PARState, Metrics]:
        encoder_key, batch_key, target_key, actor_key = jax.random.split(key, 4)

        def update_dynamics() -> TrainState[LatentDynamics]:
            batch = data.sample(encoder_key, _ENCODER_BATCH_SIZE)
            return state.dynamics.apply_gradient(
                lambda params: params.compute_deviations(batch).mean()
            )[0]

        is_due = state.update_count % settings.encode_interval == 0
        dynamics = jax.lax.cond(is_due, update_dynamics, lambda: state.dynamics)
        target_dynamics: Any = optax.incremental_update(
            dynamics.params, state.target_dynamics, settings.target_rate
        )
        logged, simulated = simulator_buffer.sample_batches(settings, data, state.buffer, batch_key)
        deviations = target_dynamics.compute_deviations(simulated)
        penalized_reward = simulated.reward - settings.deviation_weight * deviations
        batch = logged.join(simulated._replace(reward=penalized_reward))
        targets = state.agent.compute_targets(batch, target_key)
        agent, critic_metrics = state.agent.update_critics(
            lambda critics: 2 * jnp.square(critics(batch.state, batch.action) - targets).mean()
        )
        agent, actor_metrics = agent.update_actor(batch.state, logged.action, actor_key)
        metrics = {"deviation": deviations.mean(), "pass_share": jnp.ones(())}
        state = PARState(agent, dynamics, target_dynamics, state.buffer, state.update_count + 1)
        return state, critic_metrics | actor_metrics | metrics

    return [simulator_buffer.build_hybrid_stage(settings, problem, start, update)]


_FAST_SETTINGS = sac.FAST_SETTINGS | simulator_buffer.FAST_SETTINGS | {"encode_interval": 5}
PAR = Method(
    "par",
    PARSettings,
    _FAST_SETTINGS,
    build_stages,
    sac.build_policy,
    needs_simulator=True,
    build_problem=simulator_buffer.build_problem,
)
