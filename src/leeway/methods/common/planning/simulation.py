"""Counterfactual rollouts of a planner, with the actions' limits, values and dwell.

The plan's features are affine in the window, so a rollout adds the effect of its deviations to the
logged features. Its outputs are the logged ones, less a sampled plant's response to the logged
actions, plus the response of that plant, changed or not, to the planner's.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.signal import fftconvolve, lfilter

from leeway.baselines.forecast import sample_previews
from leeway.baselines.planning.design import PlanDesign
from leeway.baselines.plant_changes import GAIN_CHANGE, change_plants
from leeway.baselines.tuning import TuningProblem
from leeway.data.discrete import enforce_dwell, find_discrete_actions, round_action
from leeway.data.window import Window
from leeway.methods.common.planning.policy import Planner
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.counterfactual import DeviationModel
from leeway.sysid.log_statistics import compute_median_episode_length
from leeway.sysid.plant_model import select_signals
from leeway.sysid.stiction import Stiction
from leeway.sysid.transfer_function import compute_step_response

# All chosen empirically, and for a robustness of 1. A row is one like those of `PLANT_CHANGES`,
# then the added stiction as a fraction of an action's range, then the relative change of the loads.
_CHANGES = np.array(
    [
        (0, 0, 0, 0, 0, 0),
        (GAIN_CHANGE, 0, 0, 0, 0, 0),
        (-GAIN_CHANGE, 0, 0, 0, 0, 0),
        (0, 0.25, 0, 0, 0, 0),
        (0, 0, -0.25, 0, 0, 0),
        (0, 0, 0.3, 0, 0, 0),
        (0, 0, 0, 0, 0.014, 0),
        (0, 0, 0, 0, 0, 0.5),
    ]
)
_MAX_STICTION_STDS = 0.5  # Of a logged action. The log would have shown a larger band.
_SLIP_RATIO = 0.5  # Of added stiction.
_LOAD_FILTER_POLE = 0.8  # Separates the loads from the sensors' noise.
SEGMENT_COUNT, _SEGMENT_LENGTH = 8, 1260  # The count is coprime to that of the changed plants.
_SETTLING_RESPONSE_TIMES, _SETTLING_RANGE = 3, (100, 400)  # Periods, after a start or a gap.
_BLOCK_ROWS = 2048  # Bounds the memory of the logged windows.

# Each rollout's row of `_CHANGES`. The first batch has every segment on the unchanged plant, and
# every change at least once.
CHANGE_INDICES = np.r_[
    np.zeros(SEGMENT_COUNT, int), np.tile(np.arange(1, len(_CHANGES)), SEGMENT_COUNT)
]
BATCH_SIZE = 2 * SEGMENT_COUNT


class Rollouts(NamedTuple):
    """What each rollout runs. The arrays have shape [rollouts, ...]."""

    rows: Any  # [rollouts, periods]
    is_settled: Any  # Like `rows`.
    # From the planner's valve positions and then the negated logged ones, each less its first.
    plants: DeviationModel
    stiction: Stiction
    load_changes: Any

    @classmethod
    def from_problem(cls, problem: TuningProblem, response_time: float) -> Self:
        """Spread the segments over the replayed rows. `response_time` is in periods."""
        log, task, indices = problem.replay, problem.replay.task, np.arange(len(CHANGE_INDICES))
        settling = np.clip(_SETTLING_RESPONSE_TIMES * response_time, *_SETTLING_RANGE)
        settling = min(int(settling), compute_median_episode_length(log) // 2)
        periods = np.arange(min(_SEGMENT_LENGTH + settling, len(log)))
        starts = np.linspace(0, len(log) - len(periods), SEGMENT_COUNT).astype(int)
        rows = starts[indices % SEGMENT_COUNT, None] + periods
        changes = problem.robustness * _CHANGES[CHANGE_INDICES]
        sampled = problem.plant_samples[indices]
        changed = change_plants(sampled, changes[:, None, :-2])

        max_bands = _MAX_STICTION_STDS * log.actions.std(axis=0) / (task.high - task.low)
        added = np.minimum(changes[:, -2, None], max_bands) * ~find_discrete_actions(task)
        bands, slip_ratios = problem.model.stiction
        slip_ratios = np.where(bands > 0, slip_ratios, _SLIP_RATIO) + 0 * added
        return cls(
            rows,
            np.minimum(log.episode_steps[rows], periods) >= settling,
            DeviationModel.from_parameters(np.concatenate([changed, sampled], axis=2)),
            Stiction(bands + added, slip_ratios),
            changes[:, -1:],
        )


class ReplayData(NamedTuple):
    """The logged rows, [rows, ...], and what maps deviations from them to a plan's features."""

    features: Any
    previous_readings: Any
    readings: Any
    next_readings: Any
    actions: Any
    applied: Any
    positions: Any  # The valves', linearized.
    loads: Any  # The unmeasured disturbances' effect on the linearized outputs.
    window_gains: Any  # [history * (outputs + actions), features], on a window of deviations.
    output_selection: Any  # [signals, outputs]
    is_planned: Any  # [actions], false for one that stays as logged.
    output_characteristic: Characteristic
    action_characteristic: Characteristic

    @classmethod
    def from_design(cls, design: PlanDesign, problem: TuningProblem) -> Self:
        """Replay the log of `problem`, whose model may have nonlinearities that `design` lacks."""
        log, model, predictor = problem.replay, problem.model, design.predictor
        previews = sample_previews(log, model, seed=0)
        features = [
            predictor.compute_features(design.form, log.get_windows(x, design.history), previews[x])
            for x in np.array_split(np.arange(len(log)), -(-len(log) // _BLOCK_ROWS))
        ]
        selection, width = predictor.signals.output_selection, len(design.point.names)
        units = np.eye(design.history * width + 1)[:, 1:].reshape(-1, design.history, width)
        outputs, applied = np.split(units, [selection.shape[1]], axis=2)
        window = Window(log.readings[0] + outputs @ selection.T, log.applied[0] + applied)
        probes = predictor.compute_features(design.form, window, previews[[0] * len(units)])

        linearized, ranges = model.linearize_log(log), log.task.high - log.task.low
        lags = model.stiction.compute_lags((linearized.actions - linearized.applied) / ranges)
        inputs = select_signals(linearized, model.inputs)
        inputs[:, : len(ranges)] -= ranges * lags
        steps = compute_step_response(model.parameters, len(log) + 1)[..., 1:]
        increments = np.diff(inputs, axis=0, prepend=inputs[:1]).T
        responses = fftconvolve(steps, increments[None], axes=-1).sum(axis=1).T[: len(log)]
        loads = linearized.next_readings @ selection - responses
        return cls(
            np.nan_to_num(np.vstack(features), posinf=0, neginf=0),
            log.previous_readings,
            log.readings,
            log.next_readings,
            log.actions,
            log.applied,
            inputs[:, : len(ranges)],
            lfilter([1 - _LOAD_FILTER_POLE], [1, -_LOAD_FILTER_POLE], loads - loads[0], axis=0),
            probes[1:] - probes[0],
            selection,
            problem.analysis.is_action_tunable,
            model.output_characteristic,
            model.action_characteristic,
        )


class Trajectories(NamedTuple):
    """The transitions of a batch of rollouts. The arrays have shape [rollouts, periods, ...]."""

    readings: Any
    applied: Any
    actions: Any
    next_readings: Any


@jax.jit
def run_rollouts(planner: Planner, data: ReplayData, rollouts: Rollouts) -> Trajectories:
    """Run `planner` from the first of each rollout's logged rows to the last."""
    task, (_, output_count) = planner.form.task, data.output_selection.shape
    is_discrete, ranges = find_discrete_actions(task), task.high - task.low
    linearize, first_rows = data.action_characteristic.apply, rollouts.rows[:, 0]
    first_positions, first_loads = data.positions[first_rows], data.loads[first_rows]

    def step(carry: tuple[Any, ...], row: Array) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        window, plant_state, last_action, wait, lags = carry
        features = data.features[row] + window.reshape(len(window), -1) @ data.window_gains
        # Unlike the last action, this follows the log across a gap.
        applied = data.applied[row] + window[:, -1, output_count:]
        applied = jnp.where(is_discrete, last_action, applied)
        action = task.clip_action(applied + planner.compute_move(features, applied), applied, jnp)
        action, wait = enforce_dwell(task, action, applied, wait, jnp)
        action = jnp.where(data.is_planned, action, data.actions[row])

        demand = linearize(action, jnp)
        lags = rollouts.stiction.step_lags(lags, (demand - linearize(applied, jnp)) / ranges, jnp)
        inputs = [demand - ranges * lags - first_positions, first_positions - data.positions[row]]
        plant_state, outputs = rollouts.plants.step(plant_state, jnp.hstack(inputs), jnp)
        outputs += rollouts.load_changes * (data.loads[row] - first_loads)
        logged = data.next_readings[row] @ data.output_selection
        if not data.output_characteristic.is_identity:
            outputs = data.output_characteristic.shift(logged, outputs, jnp) - logged
        newest = jnp.hstack([outputs, action - data.actions[row]])
        window = jnp.concatenate([window[:, 1:], newest[:, None]], axis=1)
        return (window, plant_state, action, wait, lags), (applied, action, outputs)

    action, width = (
        round_action(task, data.applied[first_rows], None, jnp),
        output_count + len(ranges),
    )
    window = jnp.zeros((len(action), len(data.window_gains) // width, width))
    start = window, rollouts.plants.init_state(jnp), action, 0 * action, 0 * action
    applied, actions, outputs = (
        x.swapaxes(0, 1) for x in jax.lax.scan(step, start, rollouts.rows.T)[1]
    )
    shifts = jnp.pad(outputs, ((0, 0), (1, 0), (0, 0))) @ data.output_selection.T
    return Trajectories(
        data.readings[rollouts.rows] + shifts[:, :-1],
        applied,
        actions,
        data.next_readings[rollouts.rows] + shifts[:, 1:],
    )
