"""Behavior cloning: supervised learning of the logged policy."""

import jax.numpy as jnp

from leeway.methods.base import Method, Policy
from leeway.methods.common.behavior_cloning import build_clone_stage
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.settings import BatchSize, LayerSizes, Positive, Settings
from leeway.training.stage import Problem, Stage


class BCSettings(Settings):
    batch_size: BatchSize = 256
    hidden_sizes: LayerSizes = (256, 256)
    learning_rate: Positive = 3e-4


def build_stages(settings: BCSettings, problem: Problem) -> list[Stage]:
    optimizer = adam(settings.learning_rate, settings.decay_steps)
    return [
        build_clone_stage(settings.steps, settings.hidden_sizes, settings.batch_size, optimizer)
    ]


def build_policy(clone: TrainState[MLP]) -> Policy:
    return lambda state, dial: jnp.tanh(clone.params(state))


_FAST_SETTINGS = {"steps": 20_000, "learning_rate": 2e-3, "cosine_decay": True}
BC = Method("bc", BCSettings, _FAST_SETTINGS, build_stages, build_policy)
