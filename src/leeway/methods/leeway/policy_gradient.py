"""The `improve` stage on an identified plant: backpropagation through counterfactual rollouts.

Each rollout replays a segment of the log on its own plant, which is a sample from the
identification's uncertainty, and for domain randomization may have another gain, dead time
or lag, and a load. The
model is cheap and its gradients are well behaved, so an update differentiates through hundreds of
periods, and needs no critic.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from leeway.baselines.linear_law import LinearLaw
from leeway.baselines.tuning import TuningProblem
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.methods.common.identified import DialBlend
from leeway.methods.leeway.scheduled_policy import ScheduledPolicy
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.ood import SupportBounds
from leeway.models.task_step import zero_nonfinite_gradients
from leeway.nn.networks import MLP, TrainState
from leeway.nn.soap import soap
from leeway.nn.trees import select_rows
from leeway.sysid.counterfactual import DeviationModel, DeviationState
from leeway.training.early_stopping import EarlyStopping
from leeway.training.stage import Metrics, Stage, State

# All chosen empirically.
_PLANT_COUNT = 256
_RESTART_PROBABILITY = 0.25  # For each rollout and update.
_TRAINED_FRACTION = 0.7  # Of an unroll. The later moves' benefit would fall beyond its end.
_RANGE_WEIGHT = 100  # On the fraction of its range by which an output leaves the support.
_RANGE_MARGIN = 0.03
_VALIDATION_COUNT, _VALIDATION_SIZE, _VALIDATION_UNROLLS = 8, 96, 3
_DIVERGENCE_MARGIN = 0.1  # Of the logged cost.
_MAX_GRAD_NORM = 0.5
_BASIS_UPDATE_INTERVAL = 20


class ReplayData(NamedTuple):
    """The logged rows, [rows, ...], and the plants on which they are replayed."""

    features: Any  # Of the logged windows.
    previous_readings: Any
    readings: Any
    next_readings: Any
    actions: Any
    applied: Any
    plants: DeviationModel
    loads: Any  # [plants, actions], each a step at the start of a rollout.
    bounds: Any  # [2, signals], beyond which a reading is penalized.
    reward_scale: Any

    @classmethod
    def from_problem(cls, problem: TuningProblem, policy: ScheduledPolicy) -> Self:
        log = problem.replay
        plants, loads = problem.sample_plants(_PLANT_COUNT)
        linear_solution = policy.get_linear_solution(log.actions.shape[1])
        return cls(
            problem.simulation.filter_log(policy.signals, policy.features, log),
            log.previous_readings,
            log.readings,
            log.next_readings,
            log.actions,
            log.applied,
            DeviationModel.from_parameters(plants),
            loads,
            problem.predict_range(policy.signals, linear_solution),
            problem.reward_scale,
        )


class _Rollouts(NamedTuple):
    """A batch of rollouts, as linearized deviations from the log."""

    row: Array
    window: Array  # [batch, history, outputs + actions]
    plant_state: DeviationState


class ScheduledState(NamedTuple):
    """The training state of the `improve` stage on an identified plant."""

    actor: TrainState[MLP]
    early_stopping: EarlyStopping  # Starts from the linear solution, so nothing worse is exported.
    policy: ScheduledPolicy
    blend: DialBlend
    rollouts: _Rollouts
    plant_indices: Array  # [batch]

    @property
    def support(self) -> SupportBounds:
        return self.blend.support

    def select_action(self, window: Window, dial: Array) -> Array:
        return self.blend(
            window, dial, self.policy.compute_action(self.early_stopping.network, window)
        )


def build_policy_gradient_stage(
    settings: LeewaySettings,
    task: Task,
    design: Callable[[], tuple[ScheduledPolicy, DialBlend]],
    metrics: dict[str, Any],
) -> Stage:
    """Return the `improve` stage.

    Args:
        settings: The method's settings.
        task: The task.
        design: Computes the fixed parts of the policy, when the stage starts.
        metrics: Constants to record beside the stage's own metrics.
    """

    def start(stage_states: Mapping[str, State], data: ReplayData, key: Array) -> ScheduledState:
        policy, blend = design()
        actor_key, rollout_key = jax.random.split(key)
        sizes = policy.get_layer_sizes(settings.hidden_sizes, len(task.actions))
        actor = MLP(sizes, actor_key, jnp.tanh).zero_output_layer()
        interval = _BASIS_UPDATE_INTERVAL * settings.use_soap
        optimizer = optax.chain(
            optax.clip_by_global_norm(_MAX_GRAD_NORM),
            soap(settings.learning_rate, settings.steps, interval),
        )
        rollouts, plant_indices, _ = _reset_rollouts(settings.batch_size, policy, data, rollout_key)
        return ScheduledState(
            TrainState.create(actor, optimizer),
            EarlyStopping.create(actor),
            policy,
            blend,
            rollouts,
            plant_indices,
        )

    def update(
        state: ScheduledState, data: ReplayData, key: Array
    ) -> tuple[ScheduledState, Metrics]:
        compute_loss = partial(_compute_loss, settings, task, state, data)
        actor, (_, (rollouts, gain)) = state.actor.apply_gradient(compute_loss, has_aux=True)
        *restarted, is_restarted = _reset_rollouts(settings.batch_size, state.policy, data, key)
        rollouts, indices = select_rows(
            is_restarted, tuple(restarted), (rollouts, state.plant_indices)
        )
        state = state._replace(actor=actor, rollouts=rollouts, plant_indices=indices)
        return state, {"practice_gain": gain, **metrics}

    @jax.jit
    def validate(state: ScheduledState, data: ReplayData, key: Array) -> ScheduledState:
        """Score the actor on fixed rollouts, and return to the best one if it has diverged."""
        rollouts, indices, _ = _reset_rollouts(
            _VALIDATION_SIZE, state.policy, data, jax.random.key(0)
        )

        def unroll(rollouts: _Rollouts, inputs: None) -> tuple[_Rollouts, Array]:
            validated = state._replace(rollouts=rollouts, plant_indices=indices)
            loss, (rollouts, _) = _compute_loss(settings, task, validated, data, state.actor.params)
            return rollouts, loss

        loss = jax.lax.scan(unroll, rollouts, length=_VALIDATION_UNROLLS)[1].mean()
        best = state.early_stopping.update(state.actor.params, loss)
        params = select_rows(
            loss < best.errors + _DIVERGENCE_MARGIN, state.actor.params, best.network
        )
        actor = eqx.tree_at(lambda actor: actor.params, state.actor, params)
        return state._replace(actor=actor, early_stopping=best)

    # The last validation precedes the last few updates, whose learning rate is nearly 0.
    interval = max((settings.steps - 1) // _VALIDATION_COUNT, 1)
    return Stage(
        "improve",
        settings.steps,
        start,
        update,
        validate,
        interval,
        allows_bfloat16=False,
        chunk_size=interval,
    )


def _reset_rollouts(
    batch_size: int, policy: ScheduledPolicy, data: ReplayData, key: Array
) -> tuple[_Rollouts, Array, Array]:
    """Return rollouts with no deviation, their plants, and a random mask of those to restart."""
    rows, plants, restarts = jax.random.uniform(key, (3, batch_size))
    plant_indices = (plants * _PLANT_COUNT).astype(jnp.int32)
    plant_state = jax.tree.map(lambda x: x[:1], data.plants).init_state(jnp)
    plant_state = jax.tree.map(lambda x: jnp.zeros((batch_size, *x.shape[1:])), plant_state)
    width = policy.signals.output_count + data.actions.shape[1]
    window = jnp.zeros((batch_size, policy.features.history, width))
    rollouts = _Rollouts((rows * len(data.actions)).astype(jnp.int32), window, plant_state)
    return rollouts, plant_indices, restarts < _RESTART_PROBABILITY


def _compute_loss(
    settings: LeewaySettings, task: Task, state: ScheduledState, data: ReplayData, actor: MLP
) -> tuple[Array, tuple[_Rollouts, Array]]:
    """Unroll the policy, and return its loss, the final rollouts and its improvement on the log."""
    policy, signals, length = state.policy, state.policy.signals, settings.unroll_length
    # The gradient through an unstable rollout can overflow, though the limits bound its loss.
    actor = zero_nonfinite_gradients(actor)
    output_count, characteristic = signals.output_count, signals.action_characteristic
    inverse = characteristic.invert(jnp)
    plants, loads = jax.tree.map(lambda x: x[state.plant_indices], (data.plants, data.loads))
    rows = (state.rollouts.row + jnp.arange(length)[:, None]) % len(data.actions)
    logged = jax.tree.map(lambda x: x[rows], data[:6])
    features, previous_readings, readings, next_readings, logged_actions, logged_applied = logged
    weights = _build_window_weights(policy.features, len(task.actions))

    def step(carry: tuple[Array, DeviationState], inputs: tuple[Array, ...]) -> tuple[tuple, Array]:
        (window, plant_state), (features, logged_action, logged_applied, is_trained) = carry, inputs
        features += window.reshape(len(window), -1) @ weights
        network = jax.tree.map(
            lambda x: is_trained * x + (1 - is_trained) * jax.lax.stop_gradient(x), actor
        )
        applied = logged_applied + window[:, -1, output_count:]
        requested = inverse.apply(applied + policy.compute_move(network, features), jnp)
        action = task.clip_action(requested, inverse.apply(applied, jnp), jnp)
        deviation = characteristic.apply(action, jnp) - logged_action
        plant_state, outputs = plants.step(plant_state, deviation + loads, jnp)
        row = jnp.concatenate([outputs, deviation], axis=1)
        return (jnp.concatenate([window[:, 1:], row[:, None]], axis=1), plant_state), row

    is_trained = 1.0 * (jnp.arange(length) < _TRAINED_FRACTION * length)
    inputs = (
        features,
        *(characteristic.apply(x, jnp) for x in (logged_actions, logged_applied)),
        is_trained,
    )
    carry, deviations = jax.lax.scan(step, state.rollouts[1:], inputs)
    deviations = jnp.concatenate([state.rollouts.window[None, :, -1], deviations])
    outputs, actions = jnp.split(deviations, [output_count], axis=2)
    transitions = (
        previous_readings,
        signals.shift_outputs(readings, outputs[:-1], jnp),
        characteristic.shift(logged_applied, actions[:-1], jnp),
        characteristic.shift(logged_actions, actions[1:], jnp),
        signals.shift_outputs(next_readings, outputs[1:], jnp),
    )
    logged_rewards = _compute_mean_rewards(
        task, previous_readings, readings, logged_applied, logged_actions, next_readings
    )
    gains = _compute_mean_rewards(task, *zero_nonfinite_gradients(transitions)) - logged_rewards
    gains /= data.reward_scale
    # A rollout that a large load makes costly counts by its relative cost, as in the linear tuning.
    gain = jnp.where(gains < 0, -jnp.log1p(-jnp.minimum(gains, 0)), gains).mean()
    low, high = data.bounds
    excess = jnp.maximum(low - transitions[-1], transitions[-1] - high) / jnp.maximum(
        high - low, 1e-9
    )
    excess = jax.nn.relu(excess - _RANGE_MARGIN).sum(axis=-1) * (loads == 0).all(axis=1)
    loss = _RANGE_WEIGHT * excess.mean() - gain
    return loss, (_Rollouts(rows[-1] + 1, *carry), gain)


def _build_window_weights(law: LinearLaw, action_count: int) -> Array:
    """Return the matrix from a flattened window of deviations to the deviations of the features."""
    output_count = len(law.error_gains)
    gains = law.increment_gains[::-1]
    gains = jnp.concatenate([gains[:, :output_count], gains[:, -action_count:]], axis=1)
    weights = (
        -jnp.diff(gains, axis=0, prepend=0, append=0).at[-1, :output_count].add(law.error_gains)
    )
    return weights.reshape(-1, weights.shape[-1])


def _compute_mean_rewards(task: Task, *arrays: Array) -> Array:
    """Return [batch], from the arrays of `Window.from_transition`, actions and next readings."""
    *window_rows, actions, next_readings = (x.reshape(-1, x.shape[-1]) for x in arrays)
    window = Window.from_transition(*window_rows, xp=jnp)
    rewards = task.compute_rewards(window, actions, next_readings, jnp)
    return jnp.where(jnp.isfinite(rewards), rewards, 0).reshape(arrays[0].shape[:2]).mean(axis=0)
