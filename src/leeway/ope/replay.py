"""Off-policy evaluation of an exported controller on an identified plant.

The log is replayed counterfactually: its setpoints, loads and noise act as they did, and the plant
responds to the difference between the controller's actions and the logged ones. One batch of
rollouts answers three questions: what each dial gains on the estimated plant, how that varies over
the plants that the log cannot rule out, and how each dial performs under larger loads.
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.signal import fftconvolve

from leeway.baselines.forecast import sample_previews
from leeway.baselines.thermostat import find_confirmed_actions
from leeway.baselines.tuning import TuningProblem
from leeway.data.discrete import find_discrete_actions
from leeway.data.window import Window
from leeway.ope.loads import estimate_load_size
from leeway.ope.results import (
    DIALS,
    DialRollouts,
    LoadTests,
    OPEResult,
    Transitions,
    ValidationRollouts,
)
from leeway.runtime.controller import Controller
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.counterfactual import DeviationModel
from leeway.sysid.log_statistics import compute_median_episode_length
from leeway.sysid.plant_model import select_signals
from leeway.sysid.transfer_function import A0, compute_step_response

# All chosen empirically.
_PERIOD_COUNT, _INTEGRATOR_PERIOD_COUNT = 1260, 2100
_CHANGED_PLANT_PERIOD_COUNT = 700
_BLOCKS_PER_ROLLOUT = 3  # Whose variation gives the sampling error.
_MODEL_COUNT = 8
_MODEL_DIAL_INDICES = [5, 10]  # At which the sampled plants are run. The others are interpolated.
_MODEL_START_COUNT, _LOAD_TEST_COUNT = 3, 4
_LOAD_BLOCK_ROWS, _SETTLING_ROWS = 200, 100
_DIVERGENCE_LIMIT = 1000  # Logged ranges.
_PREDICTION_LENGTH, _PREDICTION_COUNT = 300, 4


class BatchPolicy(Protocol):
    """The part of `Controller` that a replay uses."""

    @property
    def history(self) -> int: ...

    def act_batch(
        self,
        observation: np.ndarray,
        previous_action: np.ndarray,
        dial: np.ndarray,
        preview: np.ndarray | None = None,
        /,
    ) -> list[np.ndarray]: ...


class _Batch(NamedTuple):
    """What each rollout runs. The arrays have shape [rollouts, ...]."""

    dials: np.ndarray
    starts: np.ndarray
    plants: np.ndarray
    loads: np.ndarray  # Added to the linearized actions. The sign reverses halfway through.


class ReplayEvaluator:
    """Evaluates controllers on the identified plant of a log."""

    def __init__(self, analysis: LogAnalysis, is_replayed: np.ndarray | None = None) -> None:
        """`is_replayed`, [rows], restricts the replay to some rows of the log."""
        self._analysis = analysis
        self._problem = TuningProblem(analysis, analysis.best_plant, is_replayed=is_replayed)

    @property
    def analysis(self) -> LogAnalysis:
        return self._analysis

    @property
    def problem(self) -> TuningProblem:
        return self._problem

    def replay_policy(self, policy: BatchPolicy) -> tuple[Transitions, np.ndarray]:
        """Run `policy` at dial 1 on the estimated plant, as `evaluate_controller` does.

        Returns:
            The transitions, and [constraints] the violation rates.
        """
        nominal, starts, length = self._plan_rollouts()
        batch = _build_batch(DIALS[-1:], nominal[None], starts)
        *_, transitions, violation_rates = self._simulate(policy, batch, length)
        return transitions, violation_rates.mean(axis=0)

    def replay_changed_plants(
        self, policy: BatchPolicy, dials: np.ndarray, plants: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run one part of the log on each of `plants`, under the estimated plant's loads.

        Returns:
            The mean rewards and the failure flags, both [dials, plants], and the violation rates,
            [dials, plants, constraints].
        """
        log, (nominal, starts, length) = self._problem.replay, self._plan_rollouts()
        start, length = starts[[len(starts) // 2]], min(length, _CHANGED_PLANT_PERIOD_COUNT)
        actions = self._problem.signals.action_characteristic.apply(log.actions)
        actions = actions[(start + np.arange(length)) % len(log)]
        increments = np.diff(actions, axis=0, prepend=actions.mean(axis=0, keepdims=True)).T
        steps = compute_step_response(plants, length + 1) - compute_step_response(
            nominal, length + 1
        )
        offsets = fftconvolve(steps[..., 1:], increments[None, None], axes=-1)[..., :length]
        offsets = np.tile(offsets.sum(axis=2).transpose(2, 0, 1), (1, len(dials), 1))
        batch, shape = _build_batch(dials, plants, start), (len(dials), len(plants))
        rewards, failures, *_, rates = self._simulate(policy, batch, length, offsets)
        return (
            rewards.mean(axis=1).reshape(shape),
            failures.reshape(shape),
            rates.reshape(*shape, rates.shape[1]),
        )

    def replay_blocks(self, policy: BatchPolicy, dial: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean rewards of blocks of rows: [plants, blocks] at `dial`, and as logged."""
        log, (_, starts, length) = self._problem.replay, self._plan_rollouts()
        length = min(length, len(log) - len(log) % _BLOCKS_PER_ROLLOUT)
        plants = self._problem.plant_samples[-_MODEL_COUNT:]
        rewards = self._simulate(policy, _build_batch(np.array([dial]), plants, starts), length)[0]
        logged = log.rewards[starts[:, None] + np.arange(length)]
        shape = len(starts) * _BLOCKS_PER_ROLLOUT, -1
        return rewards.reshape(len(plants), *shape).mean(axis=2), logged.reshape(shape).mean(axis=1)

    def evaluate_controller(self, controller: Controller) -> OPEResult:
        """Run `controller` at each of `DIALS`."""
        analysis, log = self._analysis, self._problem.replay
        action_count, rng = len(log.task.actions), np.random.default_rng(0)
        nominal, starts, length = self._plan_rollouts()
        sampled = self._problem.plant_samples[-_MODEL_COUNT:]  # Training has used the first.
        model_indices = np.linspace(0, len(starts) - 1, _MODEL_START_COUNT).round().astype(int)
        loads = rng.choice([-1, 1], (_LOAD_TEST_COUNT, action_count)) * estimate_load_size(
            log, _LOAD_BLOCK_ROWS
        )
        groups = [
            _build_batch(DIALS, nominal[None], starts),
            _build_batch(DIALS[_MODEL_DIAL_INDICES], sampled, starts[model_indices]),
            _build_batch(DIALS, nominal[None], rng.choice(starts, _LOAD_TEST_COUNT), loads),
        ]
        batch = _Batch(*map(np.concatenate, zip(*groups, strict=True)))
        rewards, failures, extremes, transitions, violation_rates = self._simulate(
            controller, batch, length
        )
        splits = np.cumsum([len(group.dials) for group in groups[:-1]])
        (rewards, model_rewards, load_rewards), (failures, model_failures, load_failures) = (
            np.split(array, splits) for array in (rewards, failures)
        )
        extremes, _, load_extremes = np.split(extremes, splits, axis=1)

        # Each sampled plant's deviation from the estimated one, which is 0 under the logged law.
        by_start = rewards.mean(axis=1).reshape(len(DIALS), -1)
        offsets = model_rewards.reshape(len(_MODEL_DIAL_INDICES), _MODEL_COUNT, -1).mean(axis=2)
        offsets -= by_start[_MODEL_DIAL_INDICES][:, model_indices].mean(axis=1, keepdims=True)
        knots = np.r_[0, DIALS[_MODEL_DIAL_INDICES]]
        offsets = np.array([np.interp(DIALS, knots, np.r_[0, x]) for x in offsets.T]).T
        blocks = rewards.reshape(len(DIALS), 1, len(starts) * _BLOCKS_PER_ROLLOUT, -1).mean(axis=3)
        block_rewards = blocks + offsets[..., None]
        failures = failures.reshape(len(DIALS), 1, -1).repeat(_BLOCKS_PER_ROLLOUT, axis=2)
        model_rates = model_failures.reshape(len(_MODEL_DIAL_INDICES), -1).mean(axis=1)
        failures = np.maximum(
            failures, np.interp(DIALS, knots, np.r_[0, model_rates])[:, None, None]
        )
        rows = (starts[:, None] + np.arange(length)) % len(log)
        logged_rewards = (
            analysis.log.rewards[-len(log) :][rows].reshape(blocks.shape[2], -1).mean(axis=1)
        )
        is_original = analysis.is_original[-len(log) :][rows].reshape(len(logged_rewards), -1)
        is_unconfirmed = ~find_confirmed_actions(analysis) & (np.ptp(log.actions, axis=0) > 0)
        loops = [
            x for x in analysis.control_law.loops if x and x.action not in log.task.discrete_actions
        ]
        has_deficit = is_unconfirmed.any() or any(x.is_held_at_limit for x in loops)
        is_scored = (2 * np.arange(length) / length) % 1 > 0.5
        return OPEResult(
            DialRollouts(
                block_rewards,
                0 * block_rewards,
                failures,
                0 * block_rewards,
                (logged_rewards - blocks[0, 0]) * has_deficit * is_original.all(axis=1),
                log.failures[rows].any(axis=1),
                extremes.reshape(2, len(DIALS), len(starts), -1),
            ),
            self._predict_excerpt(),
            LoadTests(
                length,
                load_rewards[:, is_scored].mean(axis=1).reshape(len(DIALS), 1, -1),
                load_failures.reshape(len(DIALS), 1, -1),
                load_extremes.reshape(2, len(DIALS), _LOAD_TEST_COUNT, -1),
            ),
            np.array([*log.task.actions])[analysis.is_action_tunable].tolist(),
            effective_horizon=0,
            is_replay=True,
            unconfirmed_actions=tuple(np.array([*log.task.actions])[is_unconfirmed].tolist()),
            contradicted_actions=tuple(x.action for x in loops if x.conflicts),
            law_differences=tuple(line for x in loops for line in x.describe_differences()),
            transitions=Transitions(*(x[: splits[0]] for x in transitions)),
            violation_rates=np.mean(np.split(violation_rates[: splits[0]], len(DIALS)), axis=1),
        )

    def _plan_rollouts(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the estimated plant, and the start rows and the length that cover the log."""
        log = self._problem.replay
        nominal = self._problem.model.parameters[:, : len(log.task.actions)]
        length = _INTEGRATOR_PERIOD_COUNT if (nominal[..., A0] == 0).any() else _PERIOD_COUNT
        starts = np.linspace(0, max(len(log) - length - 1, 0), -(-len(log) // length)).astype(int)
        return nominal, starts, length

    def _simulate(
        self, controller: BatchPolicy, batch: _Batch, length: int, offsets: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Transitions, np.ndarray]:
        """Return the rewards, failure flags, extremes, transitions and violation rates.

        `offsets`, [length, rollouts, outputs], are added to the linearized outputs.
        """
        log, signals, history = self._problem.replay, self._problem.signals, controller.history
        task, characteristic = log.task, signals.action_characteristic
        plants = DeviationModel.from_parameters(batch.plants)
        state, count = plants.init_state(), len(batch.dials)
        readings, applied = (
            np.pad(x, ((0, 0), (0, length), (0, 0))).astype(np.float32)
            for x in log.get_windows(batch.starts, history)
        )
        outputs = np.zeros((length + 1, count, signals.output_count))
        rows = (batch.starts[:, None] + np.arange(length + 1)) % len(log)
        limit = _DIVERGENCE_LIMIT * np.ptp(log.reading_range, axis=0) @ signals.output_selection
        logged_actions, logged_applied = map(characteristic.apply, (log.actions, log.applied))
        is_start = log.episode_steps == 0
        stiction, ranges = self._problem.model.stiction, task.high - task.low
        logged_lags = stiction.compute_lags((logged_actions - logged_applied) / ranges)
        lags = logged_lags[np.maximum(batch.starts - 1, 0)]
        transitions = np.zeros((2, count, length, len(task.actions)), np.float32)
        previews = sample_previews(log, self._problem.model, seed=1)  # Training has used seed 0.
        is_continuous = ~find_discrete_actions(task)
        for period in range(length):
            row, next_row, end = rows[:, period], rows[:, period + 1], period + history
            window = readings[:, period:end], applied[:, period:end]
            preview = [previews[row]] if task.previews else []
            action = controller.act_batch(*window, batch.dials, *preview)[0]
            transitions[:, :, period] = applied[:, end - 1], action
            deviation = characteristic.apply(action) - logged_actions[row]
            if stiction.bands.any():
                previous, demand = characteristic.apply(transitions[:, :, period])
                lags = stiction.step_lags(lags, (demand - previous) / ranges)
                deviation -= ranges * (lags - logged_lags[row])
            load = batch.loads if 2 * period < length else -batch.loads
            state, outputs[period + 1] = plants.step(state, deviation + load)
            if offsets is not None:
                outputs[period + 1] += offsets[period]
            np.clip(outputs[period + 1], -limit, limit, out=outputs[period + 1])
            readings[:, end] = signals.shift_outputs(log.readings[next_row], outputs[period + 1])
            applied[:, end] = action
            if (jumps := np.flatnonzero(is_start[next_row])).size:
                # The log is discontinuous at a gap. The whole window gets the same offset.
                new, old = next_row[jumps], row[jumps]
                readings[jumps, period:end] += (log.readings[new] - log.next_readings[old])[:, None]
                shifted = characteristic.shift(
                    applied[jumps, period : end + 1],
                    (logged_applied[new] - logged_actions[old])[:, None] * is_continuous,
                )
                applied[jumps, period : end + 1] = shifted.clip(task.low, task.high)

        outputs, rows = outputs.swapaxes(0, 1), rows[:, :-1]
        next_readings = signals.shift_outputs(log.next_readings[rows], outputs[:, 1:])
        arrays = (
            log.previous_readings[rows],
            signals.shift_outputs(log.readings[rows], outputs[:, :-1]),
            *transitions,
            next_readings,
        )
        *window_rows, actions, following = (x.reshape(count * length, -1) for x in arrays)
        transition = Window.from_transition(*window_rows, xp=np), actions, following
        with np.errstate(all="ignore"):
            rewards = task.compute_rewards(*transition).reshape(count, length)
            failures = task.detect_failures(*transition).reshape(count, length)
            violations = task.detect_violations(*transition)
        rewards = np.where(np.isfinite(rewards), rewards, log.rewards.min())
        values = np.dstack([next_readings[..., : len(task.observations)], rewards])
        # A deviation that is carried over a gap meets another operating point, and must settle.
        settling_rows = min(_SETTLING_ROWS, compute_median_episode_length(log) // 2)
        steps = log.episode_steps[rows]
        is_unsettled = (steps < settling_rows) & (steps < np.arange(length))
        values = np.where(is_unsettled[..., None], values[:, :1], values)
        # A rollout that starts in a logged violation needs time to leave it.
        is_counted = (np.minimum(steps, np.arange(length)) >= settling_rows)[..., None]
        violations = violations.reshape(count, length, len(task.constraints)) & is_counted
        return (
            rewards,
            1.0 * failures.any(axis=1),
            np.stack([values.min(axis=1), values.max(axis=1)]),
            Transitions(rows, *arrays),
            violations.sum(axis=1) / np.maximum(is_counted.sum(axis=1), 1),
        )

    def _predict_excerpt(self) -> ValidationRollouts:
        """Simulate the inputs' effect on the rows in which the actions move most."""
        log, model, signals = self._analysis.log, self._problem.model, self._problem.signals
        length = int(min(_PREDICTION_LENGTH, log.remaining_transitions.max()))
        starts = np.flatnonzero(
            (log.remaining_transitions >= length) & (log.episode_steps % (length // 4) == 0)
        )
        rows = starts[:, None] + np.arange(length)
        rows = rows[
            (log.actions[rows].var(axis=1) / (log.actions.var(axis=0) + 1e-30)).sum(axis=1).argmax()
        ]
        inputs = select_signals(model.linearize_log(log), model.inputs)[rows]
        lags = np.maximum(np.arange(length)[:, None] - np.arange(length), 0)
        responses = compute_step_response(model.samples[:_PREDICTION_COUNT], length)[..., lags]
        deviations = np.einsum(
            "moits,si->tmo", responses, np.diff(inputs, axis=0, prepend=inputs[:1])
        )
        count, no_rewards = len(log.task.observations), np.zeros((_PREDICTION_COUNT, 0))
        predicted = signals.shift_outputs(log.readings[rows[0]], deviations)[..., :count]
        return ValidationRollouts(
            no_rewards[0], no_rewards, no_rewards, log.readings[rows, :count], predicted
        )


def _build_batch(
    dials: np.ndarray, plants: np.ndarray, starts: np.ndarray, loads: np.ndarray | None = None
) -> _Batch:
    """Return every combination, ordered by dial, plant and start. `loads` has a row per start."""
    dial, plant, start = np.indices((len(dials), len(plants), len(starts))).reshape(3, -1)
    loads = np.zeros((len(starts), plants.shape[2])) if loads is None else loads
    return _Batch(dials[dial], starts[start], plants[plant], loads[start])
