"""The default method with a neural dynamics model: a residual policy on a behavior clone.

Before training, `derive_settings` takes the history length, unroll length, discount, model size
and update counts from the log. `build_problem` then selects the regressors, tests the simulator
and finds the actions whose effect the log cannot show. `build_stages` lists four stages:

1. `clone`: behavior cloning (`policy.build_clone_config`). A least-absolute-deviations fit
   recovers a linear control law such as PI exactly, and networks fit its residual.
2. `twin`: the dynamics model (`leeway.models.residual`). An ensemble predicts each observation's
   change by an ARX fit plus networks on its residual. Simulated transitions have an output head
   of their own, so they shape the networks' features, but a wrong simulator is not imitated.
3. `hazard`: a classifier of the failure probability (`leeway.models.termination`). It is only
   trained if the log has failures that the task's failure rule does not explain.
4. `improve`: a short-horizon actor-critic (`actor_critic`). Model rollouts start at logged rows.
   Each has its own dial, its own mixture of ensemble members and, for domain randomization, its
   own constant perturbation of actuator gain, bias, delay, coupling and load
   (`leeway.models.randomization`). An update advances the rollouts by `unroll_length` steps, and
   backpropagates their TD(λ) returns through the dynamics model to the actor. A critic estimates
   the return beyond those steps.

Three penalties keep the policy where the model is valid: on the distance from the clone's action,
on ensemble disagreement, and on the distance of the observations from the log. Their weights
fall toward dial 1 (`actor_critic.compute_penalty_weights`).

The exported policy is `clone + (1 - (1 - dial)**4) * correction` (`policy.ResidualPolicy`).
Outside the readings that training reached, the guards scale the dial toward 0.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from leeway.data.log import Log
from leeway.methods.base import DerivationInputs, Overrides
from leeway.methods.leeway.actor_critic import build_actor_critic_stage
from leeway.methods.leeway.policy import build_clone_config
from leeway.methods.leeway.settings import (
    DEFAULT_ROLLOUT_COUNT,
    DEFAULT_UNROLL_LENGTH,
    LeewaySettings,
)
from leeway.models.augmentation import build_simulator_sampler
from leeway.models.features import FeatureSet
from leeway.models.regression import SimulatorSampler
from leeway.models.residual import build_dynamics_config
from leeway.models.step_response import estimate_response_time
from leeway.models.termination import build_hazard_stages, has_unexplained_failures
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.control_law import ControlLaw
from leeway.sysid.log_statistics import (
    compute_median_episode_length,
    estimate_reward_correlation_time,
    require_min_transitions,
)
from leeway.training.normalization import Normalizer
from leeway.training.stage import Problem, Stage

# The constants of `derive_settings`. Each was chosen empirically, unless its comment derives it.

# The longest history that order selection tries.
_HISTORY_PER_CORRELATION_TIME = 3  # A control error outlasts a dead time, so this spans one.
_HISTORY_LIMIT_RANGE = 30, 100  # Rows.
_MAX_STATE_SIZE = 1000  # Values in one state.
_MAX_DATASET_SIZE = 10**8  # Values in the states of all rows.

# `unroll_length` and `batch_size`.
_UNROLL_LENGTH_PER_DELAY = 2
_MIN_ROLLOUT_COUNT = 32

# The horizon, which is 1 / (1 - `discount`) periods.
_HORIZON_PER_CORRELATION_TIME = 6
_CORRELATION_HORIZON_RANGE = 30, 200  # Periods.
_HORIZON_PER_RESPONSE_TIME = 2  # About three time constants of a first-order lag.
# Bounds on the horizon from the response time. The verdict needs held-out segments of half a
# horizon, which takes 15 horizons of log.
_MAX_HORIZON = 500  # Periods.
_MAX_HORIZON_PER_ROW = 1 / 20
_MAX_HORIZON_PER_EPISODE = 0.2  # Fraction of the task's `time_limit`.

# `td_lambda`, the λ of TD(λ). 1 - λ is the critic's weight in each step of a return.
_MAX_BOOTSTRAP_WEIGHT = 0.1  # 1 - λ for a first-order model and a long log.
_LONG_LOG_ROW_COUNT = 100_000  # In a shorter log, 1 - λ decreases in proportion.

# `penalty_decay`: the decades by which the disagreement weight falls between dials 0.5 and 1.
_MIN_PENALTY_DECAY = 1.5  # Applies if the model feeds back every observation.
_MAX_PENALTY_DECAY = 4
_PENALTY_DECAY_SLOPE = 3  # Added for each tenfold decrease in the fraction that is fed back.

# Model size and update counts are power laws in the model's output count:
# unit * coefficient * output_count**exponent, rounded to a multiple of the unit.
_MAX_OUTPUT_COUNT = 20  # More outputs count as this many.
_MODEL_LAYER_COUNT = 3
_MODEL_WIDTH_UNIT, _MODEL_WIDTH_COEFFICIENT, _MODEL_WIDTH_EXPONENT = 32, 1.15, 0.5  # Neurons.
_MODEL_STEP_UNIT, _MODEL_STEP_COEFFICIENT, _MODEL_STEP_EXPONENT = 250, 16, 0.4  # Updates.
_POLICY_STEP_UNIT, _POLICY_STEP_COEFFICIENT, _POLICY_STEP_EXPONENT = 50, 16, 0.6  # Updates.
_MIN_POLICY_OUTPUT_COUNT = 2  # Fewer outputs count as this many in the policy's power law.
_ROWS_PER_POLICY_STEP_UNIT = 250  # The log's length allows one update for every 5 rows.
_MIN_POLICY_STEP_UNITS = 16  # Any log allows 800 updates.


@dataclass(frozen=True)
class LeewayProblem(Problem):
    """A `Problem` with the analysis of its log that the stages share."""

    features: FeatureSet
    simulator_sampler: SimulatorSampler | None
    is_confounded: np.ndarray  # [actions]. See `Excitation`.
    control_law: ControlLaw | None  # Where it is the clone.

    @property
    def original_rows(self) -> np.ndarray | None:
        """The rows of the original controller, or None if the log has no other."""
        return None if self.log.dials is None else np.flatnonzero(self.log.dials == 0)

    def describe_controller(self) -> list[str]:
        if not (ignored := self.features.roles.replayed):
            return []
        names = np.delete([*self.log.task.observations], ignored)
        return [
            f"The controller reads {', '.join(names)}. Neither the reward nor the logged actions "
            f"depend on the other {len(ignored)} observations, so they are checked but not modeled."
        ]


def find_ignored_observations(analysis: LogAnalysis, is_enabled: bool) -> tuple[int, ...]:
    """Return the indices of the observations that neither the model nor the policy reads."""
    if not is_enabled or has_unexplained_failures(analysis.log):  # Any signal may explain those.
        return ()
    return analysis.irrelevant_observations


def derive_settings(inputs: DerivationInputs) -> Overrides:
    """Return the settings that depend on the plant, as estimated from the log.

    Raises:
        InputError: If the log has too few transitions to fit a dynamics model.
    """
    analysis = inputs.analysis
    if inputs.overrides.get("select_observations") is False and analysis.irrelevant_observations:
        return estimate_settings(analysis, select_observations=False)
    return analysis.compute_once(estimate_settings)


def estimate_settings(analysis: LogAnalysis, select_observations: bool = True) -> Overrides:
    """Estimate the window, the horizon and the sizes. See `derive_settings`."""
    log, task = analysis.log, analysis.log.task
    require_min_transitions(log)
    correlation_time = estimate_reward_correlation_time(log, _CORRELATION_HORIZON_RANGE[1])
    windowed_log = log.with_history(task.history or _compute_history_limit(log, correlation_time))
    ignored = find_ignored_observations(analysis, select_observations)
    normalizer = Normalizer.from_log(windowed_log, has_simulator=False)
    features = FeatureSet(windowed_log, normalizer, replayed=ignored)
    # The lowest order that predicts nearly as well as the best one spans the dead time.
    model_order, delay = features.select_model_orders()
    bc_order = features.select_bc_order()
    # Noise can hide a dead time from one-step prediction, so the multi-step estimate counts too.
    delay = max(delay, min(analysis.excitation.delay, model_order))
    # A gradient over fewer steps than the dead time never reaches an action's effect.
    unroll_length = DEFAULT_UNROLL_LENGTH
    if delay > DEFAULT_UNROLL_LENGTH:
        unroll_length = _UNROLL_LENGTH_PER_DELAY * delay
    transitions_per_update = DEFAULT_ROLLOUT_COUNT * DEFAULT_UNROLL_LENGTH

    response_time = estimate_response_time(features, model_order)
    horizon = max(
        np.clip(_HORIZON_PER_CORRELATION_TIME * correlation_time, *_CORRELATION_HORIZON_RANGE),
        min(_HORIZON_PER_RESPONSE_TIME * response_time, _compute_max_horizon(log)),
    )
    output_count = min(len(features.is_persistent), _MAX_OUTPUT_COUNT)
    width_units = _MODEL_WIDTH_COEFFICIENT * output_count**_MODEL_WIDTH_EXPONENT
    model_step_units = _MODEL_STEP_COEFFICIENT * output_count**_MODEL_STEP_EXPONENT
    pid_history = _find_pid_history(analysis)
    return {
        "history": task.history or max(model_order, bc_order, pid_history),
        "use_recovered_pid": pid_history > 0,
        "select_observations": bool(ignored),
        "model_history": model_order,
        "bc_history": bc_order,
        "unroll_length": unroll_length,
        "batch_size": max(transitions_per_update // unroll_length, _MIN_ROLLOUT_COUNT),
        "discount": round(1 - 1 / float(horizon), 3),
        "td_lambda": _derive_td_lambda(len(log), model_order),
        "penalty_decay": _derive_penalty_decay(features),
        "model_hidden_sizes": (_MODEL_WIDTH_UNIT * math.ceil(width_units),) * _MODEL_LAYER_COUNT,
        "model_steps": _MODEL_STEP_UNIT * round(model_step_units),
        "steps": _derive_policy_steps(len(log), output_count),
    }


def _find_pid_history(analysis: LogAnalysis) -> int:
    """Return the rows that the existing PID reads, or 0 if none is recovered or stated."""
    if analysis.structural_obstacle and not analysis.log.task.loops:
        return 0
    law = analysis.control_law
    return law.history if law.is_usable.any() else 0


def _compute_history_limit(log: Log, correlation_time: float) -> int:
    """Return the longest history, in rows, that order selection may choose."""
    row_size = len(log.task.signals) + len(log.task.actions)
    size_limit = min(_MAX_STATE_SIZE, _MAX_DATASET_SIZE // len(log)) // row_size
    dynamics_limit = np.clip(
        _HISTORY_PER_CORRELATION_TIME * correlation_time, *_HISTORY_LIMIT_RANGE
    )
    # Beyond half an episode, most windows would be padded with copies of the episode's first row.
    episode_limit = len(log) // log.episode_count // 2
    return max(1, min(int(dynamics_limit), size_limit, episode_limit))


def _compute_max_horizon(log: Log) -> float:
    """Return the longest horizon, in periods, over which `log` can validate a model."""
    return min(
        _MAX_HORIZON,
        _MAX_HORIZON_PER_ROW * len(log),
        compute_median_episode_length(log),
        _MAX_HORIZON_PER_EPISODE * (log.task.time_limit or math.inf),
    )


def _derive_td_lambda(row_count: int, model_order: int) -> float:
    """Return λ, which is nearer 1 where the critic's gradients are less reliable.

    They miss delayed effects, and are inaccurate after the short training that a short log gets.
    """
    length_ratio = min(row_count / _LONG_LOG_ROW_COUNT, 1)
    return round(1 - _MAX_BOOTSTRAP_WEIGHT * length_ratio / model_order, 3)


def _derive_penalty_decay(features: FeatureSet) -> float:
    """Return `penalty_decay`, which is higher where model errors compound less.

    They compound only in the observations that the model predicts and then takes as inputs.
    """
    read_count = len(features.task.observations) - len(features.roles.replayed)
    fed_back_fraction = max(features.is_persistent.sum(), 1) / read_count
    decay = _MIN_PENALTY_DECAY - _PENALTY_DECAY_SLOPE * math.log10(fed_back_fraction)
    return round(min(decay, _MAX_PENALTY_DECAY), 1)


def _derive_policy_steps(row_count: int, output_count: int) -> int:
    """Return the number of actor updates.

    `row_count` limits it, because long training exploits the errors of a model fitted to few rows.
    """
    size = max(output_count, _MIN_POLICY_OUTPUT_COUNT)
    step_units = _POLICY_STEP_COEFFICIENT * size**_POLICY_STEP_EXPONENT
    max_step_units = max(row_count / _ROWS_PER_POLICY_STEP_UNIT, _MIN_POLICY_STEP_UNITS)
    return _POLICY_STEP_UNIT * round(min(step_units, max_step_units))


def build_problem(
    settings: LeewaySettings, analysis: LogAnalysis, simulator: Simulator | None
) -> LeewayProblem:
    """Return the log with windows of `settings.history` rows, and its analysis.

    `simulator` is dropped if none of its outputs depends on its inputs.
    """
    dials = None if analysis.is_original.all() else analysis.original_controller.dials
    windowed_log = replace(analysis.log, dials=dials).with_history(settings.history)
    require_min_transitions(windowed_log)
    normalizer = Normalizer.from_log(windowed_log, has_simulator=simulator is not None)
    ignored = find_ignored_observations(analysis, settings.select_observations)
    features = FeatureSet(windowed_log, normalizer, replayed=ignored)
    sampler = build_simulator_sampler(features, simulator) if simulator else None
    if sampler and not sampler.is_covered.any():
        return build_problem(settings, analysis, None)
    is_confounded = analysis.excitation.is_confounded
    has_pid = settings.use_recovered_pid and normalizer.has_applied_actions
    law = (
        analysis.control_law
        if has_pid and analysis.control_law.history <= settings.history
        else None
    )
    return LeewayProblem(windowed_log, normalizer, simulator, features, sampler, is_confounded, law)


def build_stages(settings: LeewaySettings, problem: LeewayProblem) -> list[Stage]:
    """Return the stages that the module docstring describes, in training order."""
    features = problem.features
    clone_config = build_clone_config(
        settings,
        features,
        problem.control_law if settings.use_linear_fit else None,
        problem.original_rows,
    )
    dynamics_config = build_dynamics_config(
        settings, features, problem.simulator_sampler, settings.pretrain_budget
    )
    return [
        clone_config.build_stage(),
        dynamics_config.build_stage(),
        *build_hazard_stages(settings.pretrain_budget, problem),
        build_actor_critic_stage(
            settings, features, clone_config, dynamics_config, problem.is_confounded
        ),
    ]
