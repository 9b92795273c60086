"""The `improve` stage: a short-horizon actor-critic in the differentiable dynamics model.

A batch of model rollouts persists between updates, each with its own dial and its own perturbation
of the plant (domain randomization). One update (`_update_learner`) does the following:

1. It advances every rollout `unroll_length` steps, and backpropagates the penalized TD(λ) returns
   through the dynamics model to the actor. The target critic supplies the bootstrap values.
2. It regresses the critic on those returns, and moves the target critic toward it.
3. It widens or narrows the support bounds, outside which the exported controller lowers its dial.
4. It restarts a random subset of the rollouts at logged rows.

The critic is asymmetric: it observes the perturbation, which the actor must infer from its state.

The actor minimizes this loss, with the weights of `compute_penalty_weights`:

    loss = bc_weight * bc_loss + _SATURATION_WEIGHT * saturation - TD(λ) return
    reward = normalized task reward - ood_weight * reward_std * ood_distance
    survival = (1 - failure probability) * exp(-disagreement_weight * disagreement / failure_cost)

The return depends on `reward` and `survival`. It excludes the first two terms of the loss, so the
critic does not learn them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from leeway.methods.common.bellman import compute_lambda_returns
from leeway.methods.common.dial import sample_dials, standardize_dial
from leeway.methods.leeway.policy import ResidualPolicy, find_integral_columns
from leeway.methods.leeway.settings import (
    CRITIC_STEPS_PER_UPDATE,
    DEFAULT_UNROLL_LENGTH,
    LeewaySettings,
)
from leeway.models.env import EnvState, ModelEnv, RolloutState, StepNoise
from leeway.models.features import FeatureSet
from leeway.models.ood import SupportBounds
from leeway.models.regression import FitConfig
from leeway.models.residual import ResidualDynamics
from leeway.models.setpoint_sampling import SetpointSample
from leeway.nn.gradients import clip_rollout_gradients
from leeway.nn.keys import derive_extra_key
from leeway.nn.networks import MLP, TrainState
from leeway.nn.soap import soap
from leeway.nn.trees import select_rows
from leeway.sysid.log_statistics import compute_reward_scale
from leeway.training.replay import Dataset
from leeway.training.stage import Metrics, Stage, State

# All of these were chosen empirically.
# Updates between restarts: 300 periods at the default. A short rollout hides a slow instability.
_MEAN_ROLLOUT_UPDATES = 300 / DEFAULT_UNROLL_LENGTH
_SETPOINT_RESAMPLE_PROBABILITY = 0.2  # For each rollout and update.
_DIAL_CONCENTRATION = 0.75  # Both parameters of the dial's Beta distribution.
_ACTOR_GRAD_NORM_RATIO = 2  # The actor's gradient norm limit, over `max_rollout_grad_norm`.
_SATURATION_WEIGHT = 0.1  # Of the penalty on a saturated action.
_BC_WEIGHT_DECAY = 2  # Decades by which the behavior cloning weight falls from dial 0.5 to 1.
_OOD_DECAY_DIVISOR = 3  # The out-of-distribution weight falls by `penalty_decay` / 3 decades.
_CRITIC_OUTPUT_FRACTION = 0.2  # The critic's output scale, relative to 1 / (1 - `discount`).
_TARGET_RATE = 0.1  # Polyak averaging rate of the target critic.
_BASIS_UPDATE_INTERVALS = 20, 40  # Optimizer steps of the actor and of the critic. See `soap`.
_MIN_TRUSTED_SURVIVAL = 0.5  # A step that is reached with a lower probability is not trusted.
_CHUNK_SIZE = 50  # Updates per compiled call, and per row of the metrics.


class LeewayState(NamedTuple):
    """The training state of the `improve` stage."""

    actor: TrainState[MLP]
    critic: TrainState[MLP]
    target_critic: MLP
    policy: ResidualPolicy  # Not trained. `actor` holds the trainable parameters.
    env: ModelEnv  # Not trained.
    rollouts: RolloutState
    dial: Array  # [rollouts]
    support: SupportBounds  # Covers the log and the trusted steps of the model rollouts.

    def select_action(self, state: Array, dial: Array) -> Array:
        return self.policy.select_action(self.actor.params, state, dial).action


@dataclass(frozen=True)
class _StageContext:
    """The stage's constants. A normalized reward is (reward - `reward_mean`) / `reward_scale`."""

    settings: LeewaySettings
    features: FeatureSet
    reward_mean: float
    reward_scale: float
    reward_floor: float  # Normalized. The reward of every period after a failure.
    reward_std: float  # Normalized.


class _Trajectory(NamedTuple):
    """The steps by which one update advances the rollouts."""

    final_state: EnvState
    readings: Array  # [steps * rollouts, signals], normalized.
    critic_inputs: Array  # [steps + 1, rollouts, inputs], including the final state.
    returns: Array  # [steps, rollouts], the TD(λ) returns.
    alive: Array  # [steps + 1, rollouts], the probability of reaching each state.
    is_trusted: Array  # [steps * rollouts], whether the readings count toward the support bounds.
    metrics: Metrics


def compute_penalty_weights(settings: LeewaySettings, dial: Array) -> tuple[Array, Array, Array]:
    """Return the penalty weights, which decrease exponentially in `dial`.

    The disagreement weight is constant below dial 0.5. That penalty acts as a termination
    probability, so a larger weight would only shorten the policy's effective horizon.

    Args:
        settings: Holds the weights at dial 0.5.
        dial: [rollouts], in [0, 1].

    Returns:
        The weights on the distance from the clone's action, on ensemble disagreement and on the
        out-of-distribution distance, each [rollouts].
    """
    signed_dial = 2 * dial - 1
    return (
        settings.bc_weight * 10 ** (-_BC_WEIGHT_DECAY * signed_dial),
        settings.disagreement_weight * 10 ** (-settings.penalty_decay * jax.nn.relu(signed_dial)),
        settings.ood_weight * 10 ** (-settings.penalty_decay / _OOD_DECAY_DIVISOR * signed_dial),
    )


def build_actor_critic_stage(
    settings: LeewaySettings,
    features: FeatureSet,
    clone_config: FitConfig,
    dynamics_config: FitConfig,
    is_confounded: np.ndarray,
) -> Stage:
    """Return the `improve` stage.

    Args:
        settings: The method's settings.
        features: The log and its regressors.
        clone_config: The configuration of the `clone` stage, which must run earlier.
        dynamics_config: The configuration of the `twin` stage, which must run earlier.
        is_confounded: [actions], true for an action that the actor must not change.
    """
    reward_mean, reward_scale = features.log.mean_reward, compute_reward_scale(features.log)
    reward_floor = (float(features.normalizer.reward_floor) - reward_mean) / reward_scale
    reward_std = float(features.log.rewards.std(dtype=float)) / reward_scale
    context = _StageContext(settings, features, reward_mean, reward_scale, reward_floor, reward_std)
    init = partial(_init_learner, context, clone_config, dynamics_config, is_confounded)
    update = partial(_update_learner, context)
    return Stage("improve", settings.steps, init, update, chunk_size=_CHUNK_SIZE)


def _init_learner(
    context: _StageContext,
    clone_config: FitConfig,
    dynamics_config: FitConfig,
    is_confounded: np.ndarray,
    stage_states: Mapping[str, State],
    data: Dataset,
    key: Array,
) -> LeewayState:
    """Return the initial state. The actor's output is 0, so the policy starts as the clone."""
    settings, features = context.settings, context.features
    env_key, rollout_key, actor_key, critic_key, dial_key = jax.random.split(key, 5)
    # Only a simulator can identify the effect of an action that the log never varied independently.
    has_simulator = dynamics_config.simulator_sampler is not None
    is_identifiable = features.find_independent_actions(settings.model_history) | has_simulator
    integral_columns = []
    if settings.keep_integral:
        integral_columns = [*find_integral_columns(clone_config.linear_model, features)]
    clone, held_out = clone_config.get_result(stage_states, data)
    policy = ResidualPolicy.from_clone(
        clone, held_out, features, is_identifiable & ~is_confounded, integral_columns
    )
    model = ResidualDynamics.from_stages(dynamics_config, features, stage_states, data)
    env = ModelEnv.from_model(
        model,
        stage_states,
        data,
        settings,
        env_key,
        arx_order=settings.model_history,
        has_arx_fit=settings.use_linear_fit,
    )
    rollouts = _reset_rollouts(context, env, data, rollout_key)

    actor_input_size = policy.whitening.output_size + 1  # The last input is the dial.
    critic_input_size = actor_input_size + rollouts.perturbation.critic_features.shape[1]
    hidden_sizes = settings.hidden_sizes
    actor = MLP([actor_input_size, *hidden_sizes, data.sizes[1]], actor_key).zero_output_layer()
    value_scale = _CRITIC_OUTPUT_FRACTION / (1 - settings.discount)
    critic = MLP(
        [critic_input_size, *hidden_sizes, 1], critic_key, jax.nn.swish, output_scale=value_scale
    ).zero_output_layer()

    actor_interval, critic_interval = _BASIS_UPDATE_INTERVALS if settings.use_soap else (0, 0)
    actor_optimizer = optax.chain(
        optax.clip_by_global_norm(_ACTOR_GRAD_NORM_RATIO * settings.max_rollout_grad_norm),
        soap(settings.learning_rate, settings.steps, actor_interval),
    )
    critic_steps = CRITIC_STEPS_PER_UPDATE * settings.steps
    critic_optimizer = soap(settings.critic_learning_rate, critic_steps, critic_interval)
    return LeewayState(
        TrainState.create(actor, actor_optimizer),
        TrainState.create(critic, critic_optimizer),
        critic,
        policy,
        env,
        rollouts,
        sample_dials(dial_key, _DIAL_CONCENTRATION, settings.batch_size),
        SupportBounds(*map(jnp.asarray, features.support_bounds)),
    )


def _update_learner(
    context: _StageContext, learner: LeewayState, data: Dataset, key: Array
) -> tuple[LeewayState, Metrics]:
    """Run the update that the module docstring describes."""
    noise_key, restart_key, rollout_key, dial_key = jax.random.split(key, 4)
    actor, (_, trajectory) = learner.actor.apply_gradient(
        lambda actor: _compute_actor_loss(context, learner, actor, data, noise_key), has_aux=True
    )
    critic, critic_losses = _update_critic(learner.critic, trajectory)
    target: Any = optax.incremental_update(critic.params, learner.target_critic, _TARGET_RATE)
    support = learner.support.track_extremes(
        trajectory.readings, trajectory.is_trusted, context.features.support_bounds
    )
    learner = learner._replace(actor=actor, critic=critic, target_critic=target, support=support)

    new_rollouts = _reset_rollouts(context, learner.env, data, rollout_key)
    new_dial = sample_dials(dial_key, _DIAL_CONCENTRATION, context.settings.batch_size)
    learner = _continue_or_restart_rollouts(
        learner, trajectory, new_rollouts, new_dial, restart_key, derive_extra_key(key)
    )
    return learner, {"critic_loss": critic_losses.mean(), **trajectory.metrics}


def _reset_rollouts(
    context: _StageContext, env: ModelEnv, data: Dataset, key: Array
) -> RolloutState:
    """Return a batch of rollouts at logged rows, with new perturbations and setpoints."""
    rollout_count = context.settings.batch_size
    setpoint = SetpointSample.from_task(
        context.features.task, data.normalizer, rollout_count, derive_extra_key(key)
    )
    return env.reset(data, rollout_count, key)._replace(setpoint=setpoint)


def _continue_or_restart_rollouts(
    learner: LeewayState,
    trajectory: _Trajectory,
    new_rollouts: RolloutState,
    new_dial: Array,
    restart_key: Array,
    setpoint_key: Array,
) -> LeewayState:
    """Continue each rollout from the end of `trajectory`, or replace it with a new one.

    A rollout restarts with its failure probability, and otherwise at a constant rate. One that
    continues keeps its dial, but may take the new rollout's setpoints.
    """
    restart_draw = jax.random.uniform(restart_key, new_dial.shape)
    is_continued = restart_draw < trajectory.alive[-1] * (1 - 1 / _MEAN_ROLLOUT_UPDATES)
    setpoint_draw = jax.random.uniform(setpoint_key, new_dial.shape)
    is_setpoint_kept = setpoint_draw > _SETPOINT_RESAMPLE_PROBABILITY
    setpoint = select_rows(is_setpoint_kept, learner.rollouts.setpoint, new_rollouts.setpoint)
    continued = learner.rollouts._replace(env_state=trajectory.final_state, setpoint=setpoint)
    rollouts, dial = select_rows(is_continued, (continued, learner.dial), (new_rollouts, new_dial))
    return learner._replace(rollouts=rollouts, dial=dial)


def _compute_actor_loss(
    context: _StageContext, learner: LeewayState, actor: MLP, data: Dataset, key: Array
) -> tuple[Array, _Trajectory]:
    """Unroll the policy in the dynamics model, and return the actor's loss and the trajectory.

    The loss is the sum of the action penalties minus the TD(λ) return, averaged over the rollouts.
    It is differentiated with respect to `actor`, which replaces the parameters in `learner`.
    """
    settings, features = context.settings, context.features
    policy, rollouts, dial = learner.policy, learner.rollouts, learner.dial
    bc_weight, disagreement_weight, ood_weight = compute_penalty_weights(settings, dial)
    # The mask is 0 at a setpoint sampled from a range that the task states. The user requires that
    # setpoint, so neither model-uncertainty penalty may keep the policy from reaching it.
    penalty_mask = 1.0 - rollouts.setpoint.is_sampled.any(axis=1) if rollouts.setpoint else 1
    # The approximate return that a failure loses, relative to the log's mean reward.
    failure_cost = max(-context.reward_floor, 1) / (1 - settings.discount)

    def step_rollouts(env_state: EnvState, noise: StepNoise) -> tuple[EnvState, tuple]:
        env_state = _clip_state_gradients(env_state, features, settings.max_rollout_grad_norm)
        action, clone_action, saturation = policy.select_action(actor, env_state.state, dial)
        result = learner.env.step(
            features, data, rollouts._replace(env_state=env_state), action, noise
        )
        reward = (result.reward - context.reward_mean) / context.reward_scale
        reward -= penalty_mask * ood_weight * context.reward_std * result.ood_distance
        # Disagreement raises the failure probability, with an expected cost of about its weight
        # times its value. If it were subtracted from the reward, failing early would avoid it.
        hazard_rate = disagreement_weight * result.disagreement / failure_cost
        survival = result.survival * jnp.exp(-penalty_mask * hazard_rate)
        deviation = (action - clone_action) / (policy.correction_scale + 1e-6)
        bc_loss = jnp.square(deviation).mean(axis=1)
        penalty = bc_weight * bc_loss + _SATURATION_WEIGHT * saturation
        return result.env_state, (result.env_state.state, reward, survival, penalty, hazard_rate)

    noise = learner.env.sample_noise(settings.unroll_length, settings.batch_size, key)
    final_state, outputs = jax.lax.scan(step_rollouts, rollouts.env_state, noise)
    next_states, rewards, survivals, penalties, hazard_rates = outputs  # [steps, rollouts, ...]
    readings = features.normalizer.get_latest_readings(
        _merge_leading_axes(next_states), len(features.task.signals)
    )

    whitened = policy.whitening(jnp.concatenate([rollouts.env_state.state[None], next_states]))
    # The critic observes the perturbation. The actor must infer it from the measurements.
    conditions = jnp.column_stack([standardize_dial(dial), rollouts.perturbation.critic_features])
    critic_inputs = jnp.concatenate(
        [whitened, jnp.tile(conditions, (len(whitened), 1, 1))], axis=-1
    )
    values = learner.target_critic(_merge_leading_axes(critic_inputs[1:])).reshape(rewards.shape)
    # A failure is absorbing at the reward floor, or at the current reward if that is lower, so it
    # never increases the return.
    failure_rewards = jnp.minimum(context.reward_floor, jax.lax.stop_gradient(rewards))
    failure_values = failure_rewards / (1 - settings.discount)
    returns = compute_lambda_returns(
        rewards, survivals, values, failure_values, settings.discount, settings.td_lambda
    )

    alive = jnp.pad(jax.lax.stop_gradient(survivals), ((1, 0), (0, 0)), constant_values=1)
    alive = alive.cumprod(axis=0)
    # The return at step s contains the reward of step t with the factor trace_decay**(t - s). With
    # these weights on the returns, each reward's factors sum to 1: the unroll is not discounted.
    trace_decay = settings.discount * settings.td_lambda
    weights = jnp.full((settings.unroll_length, 1), 1 - trace_decay).at[0].set(1)
    loss = (alive[:-1] * (penalties - weights * returns)).sum(axis=0).mean()

    # The mean penalized reward above the log's, and the failure probability per step, which
    # includes the disagreement penalty. The keys are column names in `metrics.csv`.
    metrics = {"practice_gain": rewards.mean(), "practice_hazard": 1 - survivals.mean()}
    # A step is trusted if it is likely reached. Where the mask removes the hazard rate from
    # `alive`, the rate itself must be low.
    max_hazard_rate = 1 / settings.unroll_length
    has_low_hazard = (1 - penalty_mask) * hazard_rates < max_hazard_rate
    is_trusted = (alive[1:] > _MIN_TRUSTED_SURVIVAL) & has_low_hazard
    return loss, _Trajectory(
        final_state, readings, critic_inputs, returns, alive, is_trusted.ravel(), metrics
    )


def _clip_state_gradients(env_state: EnvState, features: FeatureSet, max_norm: float) -> EnvState:
    """Return `env_state`. In the backward pass, clip each rollout's gradient to `max_norm`.

    The norm is taken in logged standard deviations, so that it does not depend on the width of an
    action's limits.
    """
    state_std = features.state_std
    action_std = np.resize(features.action_std, env_state.perturbed_actions.shape[1])
    bound = jnp.float32(max_norm / len(env_state.state))  # The loss is a mean over the rollouts.
    state, actions = clip_rollout_gradients(
        (env_state.state / state_std, env_state.perturbed_actions / action_std), bound
    )
    return env_state._replace(state=state * state_std, perturbed_actions=actions * action_std)


def _update_critic(
    critic: TrainState[MLP], trajectory: _Trajectory
) -> tuple[TrainState[MLP], Array]:
    """Regress the critic on the TD(λ) returns, in minibatches of interleaved time steps.

    Returns:
        The updated critic, and the Huber loss of each minibatch.
    """

    def fit_minibatch(
        critic: TrainState[MLP], minibatch: tuple[Array, ...]
    ) -> tuple[TrainState[MLP], Array]:
        inputs, returns, weights = map(_merge_leading_axes, minibatch)

        def compute_loss(network: MLP) -> Array:
            errors = (network(inputs) - returns) / network.output_scale
            return (weights * optax.huber_loss(errors)).mean()

        return critic.apply_gradient(compute_loss)

    arrays = (
        trajectory.critic_inputs[:-1],
        trajectory.returns[..., None],
        trajectory.alive[:-1, :, None],
    )
    minibatches = tuple(
        array.reshape(-1, CRITIC_STEPS_PER_UPDATE, *array.shape[1:]).swapaxes(0, 1)
        for array in arrays
    )
    return jax.lax.scan(fit_minibatch, critic, minibatches)


def _merge_leading_axes(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
