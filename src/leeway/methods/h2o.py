"""H2O (Niu et al. 2022): dynamics-aware hybrid offline-and-online RL.

Domain classifiers estimate each simulated transition's importance weight, and the critics are
penalized most where the simulator's dynamics gap is largest.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common import sac, simulator_buffer
from leeway.methods.common.darc import DomainClassifiers
from leeway.methods.common.sac import DoubleCritic, SACState
from leeway.methods.common.simulator_buffer import HybridSACSettings
from leeway.nn.networks import TrainState
from leeway.training.replay import Dataset, PriorityBuffer, Transitions
from leeway.training.settings import NonNegative, SmallCount
from leeway.training.stage import Metrics, Problem, Stage, State

_CLASSIFIER_NOISE_STD = 0.1  # On the classifiers' inputs, in network units.
_MIN_IMPORTANCE_WEIGHT = 1e-5
_DYNAMICS_GAP_RANGE = 1e-30, 10  # Nats.
_MAX_Q_DIFFERENCE = 1000  # In the units of the normalized return.


class H2OSettings(HybridSACSettings):
    conservative_weight: NonNegative = 0.01
    gap_samples: SmallCount = 10


class H2OState(NamedTuple):
    agent: SACState
    classifiers: TrainState[DomainClassifiers]
    buffer: PriorityBuffer


def estimate_gap_weights(
    classifiers: DomainClassifiers, batch: Transitions, sample_count: int, key: Array
) -> Array:
    """Return ω, [batch]: the dynamics gaps between simulator and plant, normalized to sum to 1.

    Args:
        classifiers: The estimator of the log dynamics ratio.
        batch: Simulated transitions.
        sample_count: Next states per row, with standard normal noise, to average the ratio over.
        key: The PRNG key of that noise.
    """
    noise = jax.random.normal(key, (sample_count, *batch.next_state.shape))
    samples = batch.tile(sample_count)
    samples = samples._replace(next_state=samples.next_state + jnp.concatenate(noise))
    log_ratios = classifiers.compute_log_ratio(samples).reshape(sample_count, -1)
    gaps = jnp.clip(-log_ratios.mean(axis=0), *_DYNAMICS_GAP_RANGE)
    return gaps / gaps.sum()


def build_stages(settings: H2OSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> H2OState:
        agent_key, classifier_key = jax.random.split(key)
        classifiers = DomainClassifiers.create(
            data.sizes, settings.hidden_sizes, is_coupled=True, key=classifier_key
        )
        return H2OState(
            SACState.create(settings, data, agent_key),
            TrainState.create(
                classifiers, sac.build_optimizer(settings, settings.critic_learning_rate)
            ),
            settings.create_buffer(data),
        )

    def update(state: H2OState, data: Dataset, key: Array) -> tuple[H2OState, Metrics]:
        batch_key, noise_key, gap_key, target_key, actor_key = jax.random.split(key, 5)
        logged, simulated = simulator_buffer.sample_batches(settings, data, state.buffer, batch_key)
        classifiers, classifier_loss = state.classifiers.apply_gradient(
            lambda params: params.compute_loss(logged, simulated, _CLASSIFIER_NOISE_STD, noise_key)
        )
        ratios = jnp.exp(classifiers.params.compute_log_ratio(simulated))
        weights = jnp.clip(ratios, _MIN_IMPORTANCE_WEIGHT, 1)
        gap_weights = estimate_gap_weights(
            classifiers.params, simulated, settings.gap_samples, gap_key
        )
        batch = logged.join(simulated)
        targets = state.agent.compute_targets(batch, target_key)

        def compute_critic_loss(critics: DoubleCritic) -> Array:
            q_values = critics(batch.state, batch.action)
            logged_q, simulated_q = jnp.split(q_values, 2, axis=1)
            errors = jnp.append(jnp.ones_like(weights), weights) * jnp.square(q_values - targets)
            soft_maximum = jax.nn.logsumexp(simulated_q + jnp.log(gap_weights), axis=1)
            q_difference = soft_maximum - logged_q.mean(axis=1)
            q_difference = jnp.clip(q_difference, -_MAX_Q_DIFFERENCE, _MAX_Q_DIFFERENCE)
            penalty = settings.conservative_weight * q_difference
            return errors.sum() / settings.batch_size + penalty.sum()

        agent, critic_metrics = state.agent.update_critics(compute_critic_loss)
        agent, actor_metrics = agent.update_actor(batch.state, logged.action, actor_key)
        metrics = {"classifier_loss": classifier_loss, "pass_share": weights.mean()}
        return H2OState(agent, classifiers, state.buffer), critic_metrics | actor_metrics | metrics

    return [simulator_buffer.build_hybrid_stage(settings, problem, start, update)]


_FAST_SETTINGS = sac.FAST_SETTINGS | simulator_buffer.FAST_SETTINGS | {"gap_samples": 3}
H2O = Method(
    "h2o",
    H2OSettings,
    _FAST_SETTINGS,
    build_stages,
    sac.build_policy,
    needs_simulator=True,
    build_problem=simulator_buffer.build_problem,
)
