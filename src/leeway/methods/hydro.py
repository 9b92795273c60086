"""HYDRO: hybrid cross-domain robust RL.

RFQI on the log, plus the simulated transitions whose next values are closest to the plant's worst
case. Line and equation numbers refer to the paper's Algorithm 2.
"""

from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.methods.base import Method, build_hybrid_problem
from leeway.methods.common import bellman, dual
from leeway.methods.common.bcq import BCQState, build_warm_up_stages
from leeway.methods.common.darc import DomainClassifiers
from leeway.methods.common.dual import DualEstimator, RobustSettings
from leeway.methods.common.simulator_rollouts import (
    RolloutBatch,
    RolloutSettings,
    collect_rollouts,
    create_rng,
)
from leeway.models import trainer
from leeway.models.gaussian import GaussianEnsemble
from leeway.models.trainer import DynamicsSettings, build_gaussian_stage, get_fitted_ensemble
from leeway.nn.keys import derive_extra_key
from leeway.nn.networks import TrainState, adam
from leeway.training.replay import Dataset, PriorityBuffer
from leeway.training.settings import Fraction, Positive
from leeway.training.stage import Metrics, Problem, Stage, State

_CLASSIFIER_NOISE_STD = 1  # On the classifiers' inputs, in network units.


class HydroSettings(RobustSettings, DynamicsSettings, RolloutSettings):
    # β. The filter's threshold is the log's maximum uncertainty divided by β·h.
    threshold_divisor: Positive = 2
    top_fraction: Fraction = 0.5  # k, the fraction of simulated rows in the critic loss.
    # The paper's ablations.
    filtered: bool = True
    prioritized: bool = True
    gap: Literal["value", "classifier"] = "value"
    robust_simulated_backup: bool = (
        False  # Whether simulated rows use the robust backup, like logged rows.
    )
    # Not in the paper.
    clone_simulated: bool = True  # Whether the VAE also learns from the simulated actions.
    rollout_noise: Fraction = 0  # The standard deviation of the rollouts' exploration noise.


class HydroState(NamedTuple):
    agent: BCQState
    dual: DualEstimator
    ensemble: GaussianEnsemble
    uncertainty_threshold: Array
    buffer: PriorityBuffer
    pass_fraction: Array  # Of the latest rollouts' transitions, through the uncertainty filter.
    classifiers: TrainState[DomainClassifiers] | None = None  # Only for `gap="classifier"`.


def create_state(
    settings: HydroSettings, earlier_states: Mapping[str, State], data: Dataset, key: Array
) -> HydroState:
    """Initialize the networks and the buffer, and compute the filter's threshold (line 4)."""
    agent_key, dual_key = jax.random.split(key)
    ensemble = get_fitted_ensemble(earlier_states, data)
    logged, scale = data.transitions, _get_uncertainty_scale(settings, data)
    uncertainty = jax.lax.map(
        lambda row: ensemble.compute_uncertainty(row.state[None], row.action[None], scale),
        logged,
        batch_size=1024,
    )
    threshold = uncertainty.max() / (settings.threshold_divisor * settings.rollout_length)
    classifiers = None
    if settings.gap == "classifier":
        params = DomainClassifiers.create(
            data.sizes, settings.hidden_sizes, is_coupled=False, key=derive_extra_key(key)
        )
        classifiers = TrainState.create(
            params, adam(settings.critic_learning_rate, settings.decay_steps)
        )
    return HydroState(
        BCQState.create(settings, earlier_states, data, agent_key),
        DualEstimator.create(settings, data, dual_key),
        ensemble,
        threshold if settings.filtered else jnp.float32(jnp.finfo(jnp.float32).max),
        settings.create_buffer(data),
        pass_fraction=jnp.zeros(()),
        classifiers=classifiers,
    )


def fill_buffer(
    settings: HydroSettings, problem: Problem, state: HydroState, data: Dataset, key: Array
) -> HydroState:
    """Collect simulator rollouts, and store what passes the uncertainty filter (lines 6 to 12)."""
    policy, rng = state.agent.build_policy(), create_rng(key)

    def compute_actions(states: np.ndarray) -> np.ndarray:
        actions = np.asarray(_evaluate_policy(policy, states))
        if settings.rollout_noise:  # `collect_rollouts` clips the sum to the action limits.
            return actions + settings.rollout_noise * rng.standard_normal(actions.shape, np.float32)
        return actions

    rollouts = collect_rollouts(
        problem, compute_actions, settings.rollouts, settings.rollout_length, rng
    )
    scale = _get_uncertainty_scale(settings, data)
    buffer, pass_fraction = _add_filtered_transitions(
        state.buffer, rollouts, state.ensemble, state.uncertainty_threshold, scale
    )
    return state._replace(buffer=buffer, pass_fraction=pass_fraction)


def update_state(
    settings: HydroSettings, problem: Problem, state: HydroState, data: Dataset, key: Array
) -> tuple[HydroState, Metrics]:
    """Update the VAE, the dual, the priorities, the critics and the actor (lines 13 to 26).

    `logged` rows come from the log and `simulated` rows from the buffer. `modeled` rows have the
    simulated states and actions, with next states from the ensemble that models the plant.
    """
    logged_key, buffer_key, model_key, vae_key, value_key, actor_key = jax.random.split(key, 6)
    batch_size, radius = settings.batch_size, settings.radius
    logged = dual.sample_logged_batch(settings, data, logged_key)
    indices = state.buffer.sample_indices(buffer_key, batch_size)
    # While the buffer is empty, logged rows replace the simulated ones, with zero critic weight.
    has_simulated = state.buffer.added_count > 0
    simulated = jax.tree.map(
        partial(jnp.where, has_simulated), state.buffer.transitions.take(indices), logged
    )
    modeled = state.ensemble.sample_transitions(
        simulated, problem.log.task, data.normalizer, model_key
    )
    modeled = simulated if settings.robust_simulated_backup else modeled
    batch = logged.join(simulated)

    agent, vae_metrics = state.agent.update_vae(
        batch if settings.clone_simulated else logged, vae_key
    )
    # The dual describes the plant, so it is fitted to the logged and the modeled next states.
    all_rows = logged.join(modeled).join(simulated)
    next_values = agent.compute_next_values(all_rows, value_key)
    estimator, duals = state.dual.update(batch, next_values[: 2 * batch_size])
    logged_dual, simulated_dual = jnp.split(duals, 2)
    next_values = estimator.apply_fail_state_value(
        next_values, all_rows.alive, jnp.concatenate([duals, simulated_dual])
    )
    logged_value, modeled_value, simulated_value = jnp.split(next_values, 3)

    gaps = bellman.compute_value_gap(simulated_value, modeled_value, simulated_dual, radius)
    if classifiers := state.classifiers:
        classifiers, _ = classifiers.apply_gradient(
            lambda params: params.compute_loss(
                logged, simulated, _CLASSIFIER_NOISE_STD, derive_extra_key(key)
            )
        )
        gaps = jnp.abs(classifiers.params.compute_log_ratio(simulated))
    priorities = bellman.compute_priority(gaps)
    buffer = state.buffer
    if settings.prioritized:
        buffer = buffer.update_priorities(indices, priorities * has_simulated)
    logged_mask = jnp.ones(batch_size)
    simulated_mask = bellman.compute_top_mask(priorities, settings.top_fraction) * has_simulated
    mask = jnp.concatenate([logged_mask, simulated_mask])
    robust_value = bellman.compute_robust_value(logged_value, logged_dual, radius)
    if settings.robust_simulated_backup:
        simulated_value = bellman.compute_robust_value(simulated_value, simulated_dual, radius)
    agent, actor_critic_metrics = agent.update_actor_critic(
        batch, jnp.concatenate([robust_value, simulated_value]), actor_key, mask
    )
    metrics = {
        "dual": duals.mean(),
        "priority": priorities.mean(),
        "pass_share": state.pass_fraction,
    }
    state = state._replace(agent=agent, dual=estimator, buffer=buffer, classifiers=classifiers)
    return state, vae_metrics | actor_critic_metrics | metrics


def _get_uncertainty_scale(settings: HydroSettings, data: Dataset) -> Array | None:
    """Return the `scale` of `GaussianEnsemble.compute_uncertainty` for the networks' units."""
    return None if settings.normalize else data.normalizer.reading_std


@jax.jit
def _evaluate_policy(policy: State, state: Array) -> Array:
    return policy(state)


@jax.jit
def _add_filtered_transitions(
    buffer: PriorityBuffer,
    rollouts: RolloutBatch,
    ensemble: GaussianEnsemble,
    threshold: Array,
    scale: Array | None = None,
) -> tuple[PriorityBuffer, Array]:
    """Add the transitions whose ensemble uncertainty is at most `threshold`.

    The ensemble's mean reward replaces any missing reward.

    Returns:
        The new buffer, and the fraction of the valid transitions that passed the filter.
    """
    batch = rollouts.transitions
    uncertainty = ensemble.compute_uncertainty(batch.state, batch.action, scale)
    has_passed = rollouts.is_valid & (uncertainty <= threshold)
    means, _ = ensemble.predict_targets(batch.state, batch.action)
    modeled_reward = jnp.maximum(means[..., -1].mean(axis=0), 0)
    batch = batch._replace(reward=jnp.where(rollouts.has_reward, batch.reward, modeled_reward))
    return buffer.add(batch, has_passed), has_passed.sum() / rollouts.is_valid.sum()


def build_stages(settings: HydroSettings, problem: Problem) -> list[Stage]:
    improve_stage = Stage(
        "improve",
        settings.steps,
        partial(create_state, settings),
        partial(update_state, settings, problem),
        prepare=partial(fill_buffer, settings, problem),
        prepare_interval=settings.rollout_interval,
    )
    return [build_gaussian_stage(settings, problem), *build_warm_up_stages(settings), improve_stage]


_FAST_SETTINGS = (
    dual.FAST_SETTINGS | trainer.FAST_SETTINGS | {"top_fraction": 0.1, "rollout_interval": 250}
)
_PUBLISHED_SETTINGS = {
    "halfcheetah": dual.PUBLISHED_SETTINGS["halfcheetah"]
    | {"top_fraction": 0.75, "threshold_divisor": 2},
    "walker2d": dual.PUBLISHED_SETTINGS["walker2d"] | {"top_fraction": 0.5, "threshold_divisor": 2},
    "hopper": dual.PUBLISHED_SETTINGS["hopper"] | {"top_fraction": 0.25, "threshold_divisor": 3},
}
HYDRO = Method(
    "hydro",
    HydroSettings,
    _FAST_SETTINGS,
    build_stages,
    lambda state: state.agent.build_policy(),
    _PUBLISHED_SETTINGS,
    needs_simulator=True,
    build_problem=build_hybrid_problem,
)
