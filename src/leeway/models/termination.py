"""Differentiable termination: a Gaussian-smoothed failure rule, and a learned hazard model."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.nn.networks import MLP, adam
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset
from leeway.training.settings import PretrainBudget
from leeway.training.stage import Problem, Stage, State
from leeway.training.supervised import build_supervised_stage

# All chosen empirically.
# The logged ranges by which a prediction may exceed the log, for a reading in the failure rule.
# A model rollout must be able to fail even if the log has no failure.
FAILURE_RANGE_MARGIN = 10
_SMOOTHING_STD = 0.15  # A fraction of a reading's standard deviation, or of an action's half range.
_SMOOTHING_SAMPLE_COUNT = 8
_HAZARD_HIDDEN_SIZES = 64, 64
_HAZARD_BATCH_SIZE = 512
_HAZARD_LEARNING_RATE = 3e-3
_HAZARD_STEPS = 3000


def estimate_failure_probability(
    task: Task,
    normalizer: Normalizer,
    window: Window,
    action: Array,
    next_readings: Array,
    key: Array,
) -> Array:
    """Return [batch], the probability that the failure rule holds under Gaussian smoothing.

    The rule is a step function, so the gradient comes from the score function estimator. Its
    likelihood ratio equals 1, and has the smoothed rule's gradient in expectation for any formula.

    Args:
        task: Supplies the failure rule.
        normalizer: Supplies the scale of the smoothing noise.
        window: The rows before the step, in plant units.
        action: [batch, actions], in plant units.
        next_readings: [batch, signals], in plant units.
        key: For the smoothing noise.
    """
    is_in_rule = np.isin([*task.signals, *task.actions], list(task.failure_names))
    std = _SMOOTHING_STD * jnp.concatenate([normalizer.reading_std, normalizer.action_half_range])
    values = jnp.concatenate([next_readings, action], axis=1)
    detached_values = jax.lax.stop_gradient(values)
    # Antithetic samples, which all rows of the batch share.
    noise = jax.random.normal(key, (_SMOOTHING_SAMPLE_COUNT // 2, 1, len(is_in_rule))) * is_in_rule
    noise = jnp.concatenate([noise, -noise])

    def detect_failures(noisy_values: Array) -> Array:
        readings, actions = jnp.split(noisy_values, [len(task.signals)], axis=1)
        return task.detect_failures(window, actions, normalizer.snap_flags(readings), jnp)

    log_ratio = (noise * (values - detached_values) / jnp.maximum(std, 1e-9)).sum(axis=-1)
    likelihood_ratio = 1 + log_ratio
    failures = jax.vmap(detect_failures)(detached_values + std * noise)
    return (failures * likelihood_ratio).mean(axis=0)


def build_hazard_stages(budget: PretrainBudget, problem: Problem) -> list[Stage]:
    """Return the stage that fits a failure classifier, or none if the task's rule suffices."""
    # A rule that reads a flag explains no failure, because a flag has no gradual approach.
    has_flag_failures = problem.normalizer.flag_levels and problem.log.failures.any()
    if not (has_flag_failures or has_unexplained_failures(problem.log)):
        return []

    def build_network(data: Dataset, key: Array) -> MLP:
        return MLP([sum(data.sizes), *_HAZARD_HIDDEN_SIZES, 1], key, jax.nn.swish)

    def compute_loss(hazard: MLP, data: Dataset, key: Array) -> Array:
        batch = data.sample(key, _HAZARD_BATCH_SIZE)
        logits = hazard(batch.state, batch.action)[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, 1 - batch.alive).mean()

    steps = budget.cap_steps(_HAZARD_STEPS)
    optimizer = adam(_HAZARD_LEARNING_RATE, steps)
    stage = build_supervised_stage(
        "hazard", steps, build_network, compute_loss, optimizer, metric="hazard_loss"
    )
    return [stage]


def get_fitted_hazard(stage_states: Mapping[str, State]) -> MLP | None:
    """Return the network from a state and an action to the logit of a failure, if one was fit."""
    return stage_states["hazard"].params if "hazard" in stage_states else None


def has_unexplained_failures(log: Log) -> bool:
    """Return whether `log` has a failure at which the task's rule does not hold."""
    if not log.task.failure:
        return bool(log.failures.any())
    # A failure without a next observation cannot be checked, and counts as explained.
    rows = np.flatnonzero(log.failures & log.has_next)
    return not log.task.detect_failures(
        log.get_windows(rows), log.actions[rows], log.next_readings[rows]
    ).all()
