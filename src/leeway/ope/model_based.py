"""Model-based off-policy evaluation (OPE) of an exported controller.

The validation models are a dynamics ensemble that the controller was not trained against. They
have their own initial weights, use no simulator, and are fitted without some segments of the log,
on which their prediction error is then measured.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.methods.leeway.method import LEEWAY
from leeway.methods.leeway.neural import find_ignored_observations
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.env import ModelEnv
from leeway.models.features import FeatureSet
from leeway.models.residual import ResidualDynamics, build_dynamics_config
from leeway.models.termination import build_hazard_stages
from leeway.ope.clone_check import detect_missed_moves
from leeway.ope.loads import estimate_load_size
from leeway.ope.results import DIALS, DialRollouts, LoadTests, OPEResult, ValidationRollouts
from leeway.ope.rollouts import RolloutRunner
from leeway.runtime.controller import Controller
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.log_statistics import compute_median_episode_length
from leeway.training.jax_config import bind_thread_context
from leeway.training.loop import ProgressCallback, run_stages
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset
from leeway.training.settings import PretrainBudget
from leeway.training.stage import Problem

_SEED_MASK = 2**31  # XORed with the run's seed, so the initial weights differ from the method's.
_STAGE_PREFIX = "validation"  # Of the stage names that the progress callback receives.

# The remaining constants were chosen empirically.
_MODEL_COUNT = 4
_TRAINING_FRACTION = 0.5  # Of the maximum updates of the default method's dynamics model.

_START_COUNT = 32  # For each model and dial.
_ROLLOUT_HORIZONS = 3  # The length of a dial rollout.
_MAX_HORIZON = 1000  # Periods. A longer horizon or episode is simulated as if it were this long.
_MAX_UNDISCOUNTED_PERIODS = 600
# At most this many starts are first rows of episodes, for a plant that runs in episodes and for
# one that runs continuously. In the latter, a first row represents a start-up or a takeover.
_EPISODIC_INITIAL_STARTS, _CONTINUOUS_INITIAL_STARTS = _START_COUNT // 2, _START_COUNT // 4

_HELD_OUT_FRACTION = 0.1  # Of the transitions.
_MIN_SEGMENT_COUNT, _MAX_SEGMENT_COUNT = 3, 2 * _START_COUNT

_LOAD_TEST_START_COUNT = 4  # For each model and dial.
_LOAD_TEST_HORIZONS = 8
_LOAD_TEST_PERIOD_RANGE = 2000, 10_000


class EvaluatorConfig(NamedTuple):
    """The settings that the validation models share with the controller's training."""

    seed: int
    precision: str
    pretrain_fraction: float  # Of the full number of updates of each stage.
    select_observations: bool = False  # True only if the controller ignores the same ones.
    has_recovered_pid: bool = False  # Whether dial 0 uses the PID of each loop that has one.


class ModelBasedEvaluator:
    """Trains the validation models on construction, and evaluates controllers in them."""

    def __init__(
        self,
        analysis: LogAnalysis,
        history: int,
        config: EvaluatorConfig,
        on_progress: ProgressCallback,
    ) -> None:
        """Hold out segments of the log, and train the validation models on the other rows.

        Args:
            analysis: Of the training log.
            history: The number of rows in the controller's window.
            config: The seed, precision and length of the training.
            on_progress: Receives the name, completed updates and planned updates of each stage.
        """
        settings, budget = (
            _derive_model_settings(analysis, config.select_observations),
            PretrainBudget(config.pretrain_fraction),
        )
        self.log = log = analysis.log.with_history(max(history, settings.history))
        self._horizon = round(1 / (1 - settings.discount))
        self._seed, self._rng = config.seed, np.random.default_rng(config.seed)
        # Only an `episode` column marks real ends. A gap in the log does not stop the plant.
        max_logged_length = log.remaining_transitions.max() if log.task.episode else np.inf
        self._episode_length = log.task.time_limit or max_logged_length
        self._effective_horizon = int(min(self._horizon, self._episode_length))
        self._segments = _select_held_out_segments(log, self._effective_horizon, self._rng)
        self._normalizer = normalizer = Normalizer.from_log(log, has_simulator=False)
        training_rows = np.setdiff1d(np.flatnonzero(log.has_next), self._segments)
        self._is_cloned = ~analysis.control_law.is_usable if config.has_recovered_pid else True
        self._is_confounded = analysis.excitation.is_confounded
        self._ignored = find_ignored_observations(analysis, config.select_observations)
        features = FeatureSet(log, normalizer, training_rows, self._ignored)
        dynamics_config = build_dynamics_config(settings, features, None, budget)
        data = Dataset.from_log(log, normalizer)
        stages = [
            dynamics_config.build_stage(),
            *build_hazard_stages(budget, Problem(log, normalizer, None)),
        ]
        stage_states, _ = run_stages(
            stages,
            data,
            config.seed ^ _SEED_MASK,
            config.precision,
            lambda stage, done, planned: on_progress(f"{_STAGE_PREFIX} {stage}", done, planned),
        )

        def build_env(stage_states: dict, data: Dataset) -> ModelEnv:
            model = ResidualDynamics.from_stages(dynamics_config, features, stage_states, data)
            key = jax.random.key(0)
            return ModelEnv.from_model(
                model,
                stage_states,
                data,
                settings,
                key,
                arx_order=settings.model_history,
                has_arx_fit=settings.use_linear_fit,
            )

        self._runner = RolloutRunner(features, jax.jit(build_env)(stage_states, data), data)

    def evaluate_controller(self, controller: Controller) -> OPEResult:
        """Run `controller` at each of `DIALS`, and validate the models on the held-out segments."""
        window = self.log.get_windows(self._segments.ravel())
        clone_actions, max_dial_actions = (_compute_actions(controller, window, x) for x in (0, 1))
        is_corrected = (clone_actions != max_dial_actions).any(axis=0)
        corrected_actions = np.array(controller.actions)[is_corrected].tolist()
        misses_moves = detect_missed_moves(self.log, lambda x: _compute_actions(controller, x, 0))
        is_attenuated = (self._is_confounded | misses_moves) & self._is_cloned
        with ThreadPoolExecutor(1) as executor:  # ONNX Runtime and XLA both release the GIL.
            load_tests = executor.submit(bind_thread_context(self._run_load_tests), controller)
            return OPEResult(
                self._run_dial_rollouts(controller),
                self._run_validation_rollouts(controller),
                load_tests.result(),
                corrected_actions,
                self._effective_horizon,
                ignored_observations=self._ignored,
                attenuated_actions=tuple(np.array(controller.actions)[is_attenuated].tolist()),
            )

    def _run_dial_rollouts(self, controller: Controller) -> DialRollouts:
        """Run every dial from the same starts, with the same disturbances, setpoints and noise."""
        log, (period_count, starts) = self.log, self._plan_dial_rollouts()
        dials = DIALS.repeat(_MODEL_COUNT * _START_COUNT)
        trajectory = self._runner.run_policy(
            starts,
            len(DIALS),
            period_count,
            lambda _, window: _compute_actions(controller, window, dials),
        )
        floor, periods = self._normalizer.reward_floor, np.arange(period_count)[:, None]
        rewards = trajectory.compute_expected_rewards(floor)
        discounts = (log.task.discount or 1) ** periods

        # Compare dial 0 with the logged rewards from the same starts, as far as they are known.
        last_rows = log.find_episode_ends(starts)
        is_recorded = starts + periods <= last_rows
        has_failed = log.failures[last_rows] & (last_rows < starts + period_count)
        logged_rows = np.minimum(starts + periods, last_rows)
        logged_rewards = np.where(is_recorded, log.rewards[logged_rows], floor)
        rewards_by_dial = rewards.reshape(period_count, -1, _MODEL_COUNT, _START_COUNT)
        clone_rewards = rewards_by_dial[:, 0].mean(axis=1)
        clone_deficits = np.average(
            logged_rewards - clone_rewards, axis=0, weights=discounts * (is_recorded | has_failed)
        )

        def average_periods(values: np.ndarray) -> np.ndarray:
            return (discounts * values).sum(axis=0) / discounts.sum()

        shape = len(DIALS), _MODEL_COUNT, _START_COUNT
        return DialRollouts(
            rewards=average_periods(rewards).reshape(shape),
            disagreement=average_periods(trajectory.alive * trajectory.disagreement).reshape(shape),
            failures=trajectory.failure_probability.reshape(shape),
            clipped=(trajectory.alive * trajectory.is_clipped).max(axis=0).reshape(shape),
            clone_deficits=clone_deficits,
            logged_failures=has_failed,
            extremes=trajectory.extremes.reshape(2, len(DIALS), _MODEL_COUNT * _START_COUNT, -1),
        )

    def _run_load_tests(self, controller: Controller) -> LoadTests:
        """Run every dial under the same load step, whose sign reverses halfway through."""
        log, rollout_count = self.log, _MODEL_COUNT * _LOAD_TEST_START_COUNT
        rng = np.random.default_rng(self._seed)
        period_count = np.clip(_LOAD_TEST_HORIZONS * self._horizon, *_LOAD_TEST_PERIOD_RANGE)
        period_count = int(min(period_count, self._episode_length))
        # A plant that runs in episodes is tested over whole ones.
        is_whole_episode = period_count == self._episode_length
        is_candidate = log.episode_steps == 0 if is_whole_episode else log.has_next
        starts = rng.choice(np.flatnonzero(is_candidate), _LOAD_TEST_START_COUNT)
        signs = rng.choice([-1, 1], (rollout_count, len(log.task.actions)))
        half_range = (log.task.high - log.task.low) / 2
        load = signs * estimate_load_size(log, self._effective_horizon) / half_range
        dials = DIALS.repeat(rollout_count)
        trajectory = self._runner.run_policy(
            starts,
            len(DIALS),
            period_count,
            lambda _, window: _compute_actions(controller, window, dials),
            loads=np.stack([load, -load]),
        )
        rewards = trajectory.compute_expected_rewards(self._normalizer.reward_floor)
        # Only the second half of each load is scored, which excludes the initial transient.
        is_scored = (2 * np.arange(1, period_count + 1) - 1e-9) / period_count % 1 > 0.5
        shape = len(DIALS), _MODEL_COUNT, _LOAD_TEST_START_COUNT
        return LoadTests(
            period_count,
            rewards=rewards[is_scored].mean(axis=0).reshape(shape),
            failures=trajectory.failure_probability.reshape(shape),
            extremes=trajectory.extremes.reshape(2, len(DIALS), rollout_count, -1),
        )

    def _plan_dial_rollouts(self) -> tuple[int, np.ndarray]:
        """Return the length of the dial rollouts in periods, and their start rows."""
        log, task, remaining = self.log, self.log.task, self.log.remaining_transitions
        period_count = _ROLLOUT_HORIZONS * min(self._horizon, _MAX_HORIZON)
        if not task.discount:  # All periods have equal weight, and the load tests run longer.
            period_count = min(period_count, _MAX_UNDISCOUNTED_PERIODS)
        if log.failures.any() and not task.discount:  # The improvement may be a later failure.
            period_count = max(period_count, min(task.time_limit or remaining.max(), _MAX_HORIZON))
        period_count = int(min(period_count, self._episode_length))
        starts = self._rng.permutation(np.flatnonzero(log.episode_steps == 0))
        if period_count < self._episode_length:
            min_remaining = min(period_count, remaining.max()) / 2
            other_starts = self._rng.permutation(np.flatnonzero(remaining >= min_remaining))
            is_episodic = self._episode_length < np.inf
            initial_count = _EPISODIC_INITIAL_STARTS if is_episodic else _CONTINUOUS_INITIAL_STARTS
            starts = np.append(starts[:initial_count], other_starts)
        return period_count, np.resize(starts, _START_COUNT)

    def _run_validation_rollouts(self, controller: Controller) -> ValidationRollouts:
        """Simulate each held-out segment twice: under the logged actions, and under dial 0."""
        log, segments = self.log, self._segments
        segment_count, period_count = segments.shape

        def select_actions(period: int, window: Window) -> np.ndarray:
            # An unstable plant diverges from its log in open loop. The replay therefore runs
            # dial 0, and adds the logged action's deviation from dial 0 on the logged window.
            rows = segments[:, period]
            offsets = log.actions[rows] - _compute_actions(controller, log.get_windows(rows), 0)
            offsets = np.tile(offsets, (_MODEL_COUNT, 1))
            return _compute_actions(controller, window, 0) + np.concatenate([offsets, 0 * offsets])

        trajectory = self._runner.run_policy(
            segments[:, 0], 2, period_count, select_actions, keep_observations=True
        )
        mean_rewards = trajectory.rewards.mean(axis=0)
        replayed_rewards, clone_rewards = mean_rewards.reshape(2, _MODEL_COUNT, segment_count)
        logged_rewards = log.rewards[segments].mean(axis=1, dtype=float)
        observation_count = len(log.task.observations)
        observations = log.next_readings[segments, :observation_count]
        variation = observations.std(axis=1) / self._normalizer.reading_std[:observation_count]
        index = variation.sum(axis=1).argmax()
        predictions = trajectory.observations[
            :, index : _MODEL_COUNT * segment_count : segment_count
        ]
        return ValidationRollouts(
            logged_rewards, replayed_rewards, clone_rewards, observations[index], predictions
        )


def _derive_model_settings(analysis: LogAnalysis, select_observations: bool) -> LeewaySettings:
    """Return the default method's settings for the log, adapted to the validation models."""
    overrides = {"dynamics": "neural", "select_observations": select_observations}
    settings = LEEWAY.resolve_settings("fast", analysis.log.task, overrides, analysis)
    assert isinstance(settings, LeewaySettings)
    model_steps = round(_TRAINING_FRACTION * settings.model_steps)
    return settings.model_copy(
        update={"ensemble_size": _MODEL_COUNT, "robustness": 0.0, "model_steps": model_steps}
    )


def _select_held_out_segments(log: Log, horizon: int, rng: np.random.Generator) -> np.ndarray:
    """Return row indices [segments, periods] of disjoint segments, each within one episode.

    The segments are `horizon` rows long if `log` allows it.
    """
    row_budget = int(_HELD_OUT_FRACTION * log.has_next.sum())
    episode_length = compute_median_episode_length(log)
    length = max(1, min(horizon, _MAX_HORIZON, episode_length, row_budget // _MIN_SEGMENT_COUNT))
    is_candidate = (log.episode_steps % length == 0) & (log.remaining_transitions >= length)
    first_rows = rng.permutation(np.flatnonzero(is_candidate))
    segment_count = np.clip(row_budget // length, 1, _MAX_SEGMENT_COUNT)
    return first_rows[:segment_count, None] + np.arange(length)


def _compute_actions(
    controller: Controller, window: Window, dial: float | np.ndarray
) -> np.ndarray:
    """Return the controller's actions for `window`, which may be longer than its history."""
    readings, applied = (rows[:, -controller.history :] for rows in window)
    return controller.act_batch(readings, applied, dial)[0]
