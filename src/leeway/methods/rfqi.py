"""Robust fitted Q-iteration (RFQI; Panaganti et al. 2022): BCQ with the robust Bellman backup."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax import Array

from leeway.methods.base import Method
from leeway.methods.common.bcq import BCQState, build_warm_up_stages
from leeway.methods.common.bellman import compute_robust_value
from leeway.methods.common.dual import (
    FAST_SETTINGS,
    PUBLISHED_SETTINGS,
    DualEstimator,
    RobustSettings,
    sample_logged_batch,
)
from leeway.training.replay import Dataset
from leeway.training.settings import BatchSize
from leeway.training.stage import Metrics, Problem, Stage, State


class RFQISettings(RobustSettings):
    batch_size: BatchSize = 1000  # The default of the released code, which the HYDRO paper keeps.


class RFQIState(NamedTuple):
    agent: BCQState
    dual: DualEstimator


def build_stages(settings: RobustSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> RFQIState:
        agent_key, dual_key = jax.random.split(key)
        agent = BCQState.create(settings, earlier_states, data, agent_key)
        return RFQIState(agent, DualEstimator.create(settings, data, dual_key))

    def update(state: RFQIState, data: Dataset, key: Array) -> tuple[RFQIState, Metrics]:
        batch_key, vae_key, value_key, actor_key = jax.random.split(key, 4)
        batch = sample_logged_batch(settings, data, batch_key)
        agent, vae_metrics = state.agent.update_vae(batch, vae_key)
        next_values = agent.compute_next_values(batch, value_key)
        estimator, duals = state.dual.update(batch, next_values)
        next_values = estimator.apply_fail_state_value(next_values, batch.alive, duals)
        robust_values = compute_robust_value(next_values, duals, settings.radius)
        agent, actor_critic_metrics = agent.update_actor_critic(batch, robust_values, actor_key)
        metrics = vae_metrics | actor_critic_metrics | {"dual": duals.mean()}
        return RFQIState(agent, estimator), metrics

    return [*build_warm_up_stages(settings), Stage("improve", settings.steps, start, update)]


RFQI = Method(
    "rfqi",
    RFQISettings,
    FAST_SETTINGS,
    build_stages,
    lambda state: state.agent.build_policy(),
    PUBLISHED_SETTINGS,
)
