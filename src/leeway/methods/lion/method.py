"""LION (Swazinna, Udluft and Runkler, 2023): model-based offline RL, conditioned on a dial λ.

The stages are behavior cloning, a dynamics ensemble (recurrent if the task has a history), a
failure classifier and a terminal value function if they are needed, and policy training. The last
backpropagates through model rollouts, each with its own λ, which weights the return against the
distance from the clone.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from leeway.data.task import Task
from leeway.methods.base import DerivationInputs, Method, Overrides, Policy
from leeway.methods.common.behavior_cloning import build_clone_stage
from leeway.methods.common.dial import ConditionedPolicy, sample_dials
from leeway.methods.lion import terminal_value
from leeway.methods.lion.objective import (
    MIN_ROLLOUT_LENGTH,
    ObjectiveSettings,
    Trajectory,
    unroll_policy,
)
from leeway.models.ood import SupportBounds
from leeway.models.pessimistic_env import PessimisticEnvSettings, PessimisticModelEnv
from leeway.models.setpoint_sampling import SetpointSample
from leeway.models.termination import build_hazard_stages
from leeway.models.trainer import (
    DynamicsSettings,
    RecurrentSettings,
    build_gaussian_stage,
    build_recurrent_stage,
)
from leeway.nn.keys import derive_extra_key
from leeway.nn.networks import MLP, TrainState, adam
from leeway.sysid.log_statistics import compute_reward_scale, select_start_rows
from leeway.training.replay import Dataset
from leeway.training.settings import BatchSize, Count, LayerSizes, NonNegative, Positive, SmallCount
from leeway.training.stage import Metrics, Problem, Stage, State

# These were chosen empirically.
_GRAD_NORM_RATIO = 5  # The bound on a rollout's gradient, relative to that on the batch's.
# The clone's default hidden sizes and updates. A walking robot falls under a small clone, and the
# many inputs of a history make a large clone slow.
_CLONE_DEFAULTS = (256, 256), 20_000
_CLONE_DEFAULTS_WITH_HISTORY = (64, 64), 6000
# See `derive_settings`. Chosen on a log of Hopper's expert, which falls once its actions deviate
# from the clone's by about 0.04 half ranges (RMS). This weight gives 0.01 at dial 0.5.
_GAIT_OVERRIDES = {"value_steps": 4000, "rollout_length": 20, "distance_weight": 100}


class LionSettings(RecurrentSettings, DynamicsSettings, ObjectiveSettings, PessimisticEnvSettings):
    steps: Count = 975  # Policy updates.
    batch_size: BatchSize = 200  # Rollouts.
    hidden_sizes: LayerSizes = (1024, 1024)
    learning_rate: Positive = 3e-4  # The policy's learning rate.
    dial_concentration: Positive = 0.1  # Both parameters of the dial's Beta distribution.
    anchor_weight: NonNegative = 0.1  # η, the weight of behavior cloning on logged rows at dial 0.
    return_scale: Positive | None = None  # |J_D|. None derives it from the log.
    initial_rows: SmallCount = 30  # The initial rows of each episode, oversampled as starts.
    uniform_starts: bool = True  # If false, rollouts start only at those initial rows.
    # None selects the default for a task with or without a history.
    bc_hidden_sizes: LayerSizes | None = (20,)
    bc_steps: Count | None = 3900
    bc_batch_size: BatchSize = 512
    bc_learning_rate: Positive = 3e-4
    # The following are not in the paper.
    residual: bool = False  # See `ConditionedPolicy`.
    lag_decay: NonNegative = 0  # A reading at a lag of n periods is scaled by (1 + n) ** -recency.
    saturation_weight: NonNegative = 0  # The weight of the penalty on a saturated action.
    value_steps: Count | None = None  # Updates of the terminal value function. None omits it.
    distance_weight: Positive = 1  # A factor on the squared distance from the clone.


class LionState(NamedTuple):
    """The training state of the `improve` stage."""

    network: TrainState[MLP]
    policy: ConditionedPolicy
    env: PessimisticModelEnv
    start_rows: Array  # Indices into the log. Oversampled rows are repeated.
    return_scale: Array
    support: SupportBounds  # Covers the log and the model rollouts.
    value_network: MLP | None = None  # Only with `value_steps`.


def init_learner(
    settings: LionSettings,
    problem: Problem,
    stage_states: Mapping[str, State],
    data: Dataset,
    key: Array,
) -> LionState:
    """Return the initial state of the `improve` stage, given the earlier stages' final states."""
    log, task, (state_size, action_size) = problem.log, problem.log.task, data.sizes
    network_key, env_key = jax.random.split(key)
    optimizer = adam(settings.learning_rate, settings.decay_steps)
    if settings.max_rollout_grad_norm:
        clipping = optax.clip_by_global_norm(settings.max_rollout_grad_norm / _GRAD_NORM_RATIO)
        optimizer = optax.chain(clipping, optimizer)
    network = MLP([state_size + 1, *settings.hidden_sizes, action_size], network_key)
    lag_weights = jnp.asarray((1.0 + problem.normalizer.lags) ** -settings.lag_decay, jnp.float32)
    initial_rows, all_rows = select_start_rows(log, settings.initial_rows)
    return_scale = (
        settings.return_scale or compute_reward_scale(log) * settings.compute_discounts(task).sum()
    )
    return LionState(
        TrainState.create(network, optimizer),
        ConditionedPolicy(stage_states["clone"].params, lag_weights, settings.residual),
        PessimisticModelEnv.from_stages(stage_states, data, task, settings, all_rows, env_key),
        jnp.asarray(all_rows if settings.uniform_starts else initial_rows),
        jnp.float32(return_scale),
        SupportBounds(*map(jnp.asarray, SupportBounds.from_log(log, problem.normalizer))),
        stage_states[terminal_value.STAGE_NAME].params if settings.value_steps else None,
    )


def update_learner(
    settings: LionSettings, problem: Problem, learner: LionState, data: Dataset, key: Array
) -> tuple[LionState, Metrics]:
    """Take one gradient step on a new batch of rollouts from logged states."""
    task, normalizer, batch_size = problem.log.task, data.normalizer, settings.batch_size
    start_key, dial_key, batch_key, rollout_key = jax.random.split(key, 4)
    state = data.transitions.state[jax.random.choice(start_key, learner.start_rows, (batch_size,))]
    if setpoint := SetpointSample.from_task(task, normalizer, batch_size, derive_extra_key(key)):
        readings = normalizer.get_latest_readings(state, len(task.signals))
        state = normalizer.replace_latest_readings(state, setpoint.override_setpoints(readings))
    dial = sample_dials(dial_key, settings.dial_concentration, batch_size)
    logged = data.sample(batch_key, batch_size)

    def compute_loss(network: MLP) -> tuple[Array, Trajectory]:
        policy = partial(learner.policy.compute_action, network)
        trajectory = unroll_policy(
            settings,
            task,
            normalizer,
            learner.env,
            policy,
            state,
            dial,
            rollout_key,
            learner.value_network,
        )
        returns = trajectory.returns / learner.return_scale
        loss = compute_trade_off_loss(
            dial, returns, settings.distance_weight * trajectory.bc_losses
        )
        if not settings.residual:  # A residual policy is the clone at dial 0 by construction.
            anchor_action = policy(logged.state, 0 * dial).action
            loss += settings.anchor_weight * jnp.square(anchor_action - logged.action).mean()
        return loss + settings.saturation_weight * trajectory.saturation, trajectory

    network, (loss, trajectory) = learner.network.apply_gradient(compute_loss, has_aux=True)
    log_bounds = SupportBounds.from_log(problem.log, problem.normalizer)
    support = learner.support.track_extremes(trajectory.readings, trajectory.is_reached, log_bounds)
    return learner._replace(network=network, support=support), {"policy_loss": loss}


def compute_trade_off_loss(dial: Array, returns: Array, bc_losses: Array) -> Array:
    """Return the negative of the objective in equation 1 of the AutoLION paper.

    Args:
        dial: [rollouts], the trade-off parameter λ.
        returns: [rollouts], the discounted returns, divided by |J_D|.
        bc_losses: [rollouts], the discounted squared distances from the clone, divided by H.
    """
    return ((1 - dial) * bc_losses - dial * returns).mean()


def build_stages(settings: LionSettings, problem: Problem) -> list[Stage]:
    task = problem.log.task
    if task.has_history:
        _, start_rows = select_start_rows(problem.log, settings.initial_rows)
        dynamics_stage = build_recurrent_stage(settings, problem, start_rows)
    else:
        dynamics_stage = build_gaussian_stage(settings, problem)
    policy_stage = Stage(
        "improve",
        settings.steps,
        partial(init_learner, settings, problem),
        partial(update_learner, settings, problem),
        chunk_size=25,
    )
    return [
        _configure_clone_stage(settings, task),
        dynamics_stage,
        *build_hazard_stages(settings.pretrain_budget, problem),
        *_configure_value_stages(settings),
        policy_stage,
    ]


def _configure_clone_stage(settings: LionSettings, task: Task) -> Stage:
    hidden_sizes, steps = _CLONE_DEFAULTS_WITH_HISTORY if task.has_history else _CLONE_DEFAULTS
    steps = settings.pretrain_budget.cap_steps(settings.bc_steps or steps)
    optimizer = adam(settings.bc_learning_rate, steps if settings.cosine_decay else None)
    return build_clone_stage(
        steps, settings.bc_hidden_sizes or hidden_sizes, settings.bc_batch_size, optimizer
    )


def _configure_value_stages(settings: LionSettings) -> list[Stage]:
    if settings.value_steps is None:
        return []
    steps = settings.pretrain_budget.cap_steps(settings.value_steps)
    return [terminal_value.build_value_stage(steps, settings.discount)]


def derive_settings(inputs: DerivationInputs) -> Overrides:
    """Under `fast`, select short rollouts with a terminal value for a task like the robots'.

    Such a task has a recorded reward and no history, so a one-step model predicts both the state
    and the reward, and its episodes are longer than a rollout.
    """
    task = inputs.analysis.log.task
    has_long_episodes = task.time_limit is None or task.time_limit > MIN_ROLLOUT_LENGTH
    is_gait = task.reward_column and not task.has_history and has_long_episodes
    return _GAIT_OVERRIDES if is_gait and inputs.preset == "fast" else {}


def build_policy(learner: LionState) -> Policy:
    """Return the function to export, given the final state of the `improve` stage."""
    policy, network = learner.policy, learner.network.params
    return lambda state, dial: policy.compute_action(network, state, dial).action


_FAST_OVERRIDES = {
    "steps": 700,
    "batch_size": 48,
    "cosine_decay": True,
    "hidden_sizes": (96, 96),
    "learning_rate": 5e-3,
    "dial_concentration": 0.5,
    "return_scale": None,
    "uniform_starts": True,
    "bc_hidden_sizes": None,
    "bc_steps": None,
    "bc_batch_size": 256,
    "bc_learning_rate": 2e-3,
    "rnn_type": "gated",
    "rnn_count": 1,
    "rnn_width": 48,
    "rnn_unroll_length": 30,
    "use_nll": True,
    "rnn_steps": 6500,
    "rnn_batch_size": 24,
    "rnn_learning_rate": 5e-3,
    "rnn_weight_decay": 2e-4,
    "model_hidden_sizes": (96, 96, 96),
    "model_steps": 15_000,
    "model_batch_size": 128,
    "model_learning_rate": 3e-3,
    "residual": True,
    "lag_decay": 0.5,
    "saturation_weight": 0.01,
    "max_rollout_grad_norm": 0.5,
    "optimistic_clipping": False,
    "ood_weight": 0.35,
    "ood_decay": 0.65,
    "noise_scale": 1,
}
_PUBLISHED_OVERRIDES: dict[str, dict[str, object]] = {
    "industrial": {"uniform_starts": False},
    "world2d": {
        "steps": 570,
        "hidden_sizes": (256, 256),
        "return_scale": 109,
        "initial_rows": 3,
        "uniform_starts": False,
        "bc_hidden_sizes": (40, 40),
        "bc_steps": 3800,
        "model_hidden_sizes": (32, 24),
        "model_steps": 5400,
        "model_batch_size": 512,
        "model_learning_rate": 1e-2,
    },
}
LION = Method(
    "lion",
    LionSettings,
    _FAST_OVERRIDES,
    build_stages,
    build_policy,
    _PUBLISHED_OVERRIDES,
    has_dial=True,
    derive_settings=derive_settings,
    get_support=lambda learner: learner.support,
)
