"""Tunes a linear MPC in simulation, and solves its quadratic program in a fixed number of steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.mpc_design import MPCDesign, choose_history
from leeway.baselines.pid import build_linear_law
from leeway.baselines.tuning import TuningProblem, maximize
from leeway.data.log import Log
from leeway.data.task import Task
from leeway.sysid.disturbance_model import (
    compute_autocovariance,
    compute_disturbances,
    estimate_autocovariance,
)
from leeway.sysid.plant_model import select_signals
from leeway.sysid.segments import Segments
from leeway.sysid.transfer_function import compute_step_response

# All chosen empirically.
_MOVE_WEIGHT_DECADES = np.arange(-3, 6, 1.5)  # The first scan, relative to `_move_weight_units`.
_STEP_SIZES = 1, 0.5, 0.25
_OBSERVER_STARTS = (0, 0, 0), (2, 0, 0), (1, 3, 0), (0, 0, 3)  # See `MPCTuning.observer`.
_MAX_OBSERVER_DECADES = 7
_DRIFT_UNIT = 0.01  # Of the variance of the disturbance's increments.
_LOAD_UNIT = 1e-6  # Of an action's variance, per period.
_FROZEN_MOVE_WEIGHT = 1e12  # For an action whose effect is unknown.
_CONSTRAINED_BLOCK_COUNT = 8
_ITERATION_COUNT, _RELAXATION, _PENALTY = 20, 1.6, 3.0  # Of the Douglas-Rachford splitting.


class MPCTuning(NamedTuple):
    """The tuned quantities. Weights are in decades, and shifts in logged error deviations.

    Attributes:
        observer: [3], how much more sensor noise, drift and load the observer assumes than the log
            has. The first filters the measurements. The second stops it from extrapolating
            a load's trend. Both make the controller more robust. The third makes it faster.
        move_weights: [actions].
        output_weights: [outputs], relative to those of the reward.
        target_shifts: [3 * outputs]. An offset, a back-off of the lowest targets, and one of the
            highest. They are only tuned where the reward is asymmetric.
    """

    observer: np.ndarray
    move_weights: np.ndarray
    output_weights: np.ndarray
    target_shifts: np.ndarray


class QuadraticProgram(NamedTuple):
    """The MPC's constraints on each action's planned levels and rates.

    The variables are these constrained quantities, scaled. The first `actions` are the first moves.
    """

    plan: LinearLaw  # The unconstrained optimum.
    projection: Any  # [variables, variables], the linear part of the cost's proximal operator.
    bounds: Any  # [2, variables], for an applied action of 0.
    bound_shifts: Any  # [actions, variables], per unit of the applied action.
    move_scales: Any  # [actions]

    @classmethod
    def from_cost(
        cls, hessian: np.ndarray, gradient: LinearLaw, task: Task, block_edges: np.ndarray
    ) -> Self:
        """Build the program for a cost in the variables of `MPCDesign`.

        Args:
            hessian: [blocks * actions, blocks * actions].
            gradient: The cost's gradient at no move.
            task: Gives the limits and the rate limits.
            block_edges: As in `MPCDesign`.
        """
        lengths, identity = np.diff(block_edges), np.eye(len(task.actions))
        count = min(_CONSTRAINED_BLOCK_COUNT, len(lengths))
        max_steps = np.array([spec.max_step or np.inf for spec in task.actions.values()])
        levels = np.kron(np.tri(count, len(lengths)) * lengths, identity)
        is_limited = np.tile(np.isfinite(max_steps), count)
        rates = np.eye(len(levels), len(hessian))[is_limited]
        constraints = np.concatenate([levels, rates])
        steps = np.tile(max_steps, count)[is_limited]
        bounds = np.array(
            [np.r_[np.tile(task.low, count), -steps], np.r_[np.tile(task.high, count), steps]]
        )
        shifts = np.pad(np.tile(-identity, count), ((0, 0), (0, len(rates))))
        covariance = constraints @ np.linalg.solve(hessian, constraints.T)
        scales = np.sqrt(covariance.diagonal())
        covariance = _PENALTY * covariance / scales / scales[:, None]
        return cls(
            gradient.combine(-np.linalg.solve(hessian, constraints.T) / scales),
            np.linalg.solve(covariance + np.eye(len(scales)), covariance),
            bounds / scales,
            shifts / scales,
            scales[: len(identity)],
        )

    def solve(self, channels: Any, xp: ModuleType = np) -> Any:
        """Return [batch, actions], the first moves, given the `channels` of `LoopSignals`."""
        action_count, optimum = len(self.move_scales), self.plan(channels)
        shift = channels[:, -1, -action_count:] @ self.bound_shifts
        low, high = self.bounds[0] + shift, self.bounds[1] + shift
        # Douglas-Rachford splitting. Where no limit is active, `optimum` is its fixed point.
        identity = np.eye(len(self.projection), dtype=np.float32)
        constant = optimum @ (_RELAXATION * (identity - self.projection))
        by_feasible = _RELAXATION * (2 * self.projection - identity)
        by_iterate = identity - _RELAXATION * self.projection
        iterate = optimum
        for _ in range(_ITERATION_COUNT):
            feasible = xp.minimum(xp.maximum(iterate, low), high)
            iterate = constant + feasible @ by_feasible + iterate @ by_iterate
        return xp.minimum(xp.maximum(iterate, low), high)[:, :action_count] * self.move_scales


@dataclass(frozen=True, eq=False)
class MPCTuner:
    """Builds the MPC of a plant for any tuning, and searches for the best."""

    problem: TuningProblem
    history: int | None = None  # Rows. None derives them from the plant.

    @cached_property
    def design(self) -> MPCDesign:
        log, model = self._linearized_replay, self.problem.model
        history = self.history or choose_history(model.parameters)
        inputs, span = select_signals(log, model.inputs), min(history, len(log) - 1)
        variances = np.square(inputs[span:] - inputs[:-span]).mean(axis=0) / span
        targets = model.output_characteristic.apply(self.problem.objective.targets(log.readings))
        increments = np.diff(targets, axis=0).T * (log.episode_steps[1:] > 0)
        return MPCDesign(model.parameters, log.actions.shape[1], history, variances, increments)

    @cached_property
    def best_tuning(self) -> MPCTuning:
        objective, action_count = self.problem.objective, self.design.action_count
        output_count = len(objective.weights)
        sizes = np.array([3, action_count, output_count, 3 * output_count])

        def unpack_tuning(point: np.ndarray) -> MPCTuning:
            return MPCTuning(*np.split(point, sizes.cumsum()[:-1]))

        def score(point: np.ndarray) -> float:
            tuning = unpack_tuning(point)
            if tuning.observer.min() < 0 or tuning.observer.max() > _MAX_OBSERVER_DECADES:
                return -np.inf
            return self.problem.score(self.build_signals(tuning), self.build_law(tuning))

        units = np.eye(sizes.sum())
        filters, moves, outputs, shifts = unpack_tuning(units)
        common = moves.sum(axis=0, keepdims=True)
        directions = [filters, common, filters - common / 2]
        if action_count > 1:
            directions += [moves, outputs[objective.weights > 0]]
        directions.append(shifts[np.tile(objective.is_asymmetric, 3)])
        starts = _MOVE_WEIGHT_DECADES[:, None, None] * common + _OBSERVER_STARTS @ filters
        starts = starts.reshape(-1, len(units))
        return unpack_tuning(maximize(score, starts, np.concatenate(directions), _STEP_SIZES)[0])

    def build_signals(self, tuning: MPCTuning) -> LoopSignals:
        signals, objective = self.problem.signals, self.problem.objective
        if not tuning.target_shifts.any():
            return signals
        targets = objective.targets
        offset, raised, lowered = tuning.target_shifts.reshape(3, -1) * objective.error_stds
        logged = targets(self.problem.replay.readings)
        targets = targets._replace(
            offset=targets.offset + offset / 2,
            low=np.where(raised > 0, logged.min(axis=0) + raised, targets.low),
            high=np.where(lowered > 0, logged.max(axis=0) - lowered, targets.high),
        )
        return signals._replace(targets=targets)

    def build_law(self, tuning: MPCTuning) -> LinearLaw:
        """Return the first moves of the unconstrained MPC, and those of any loop that it keeps."""
        hessian, analysis = self._build_hessian(tuning), self.problem.analysis
        first_moves = np.eye(len(hessian), self.design.action_count)
        law = self._combine_gradients(tuning, -np.linalg.solve(hessian, first_moves))
        if (is_planned := analysis.is_action_tunable).all():
            return law
        both = LinearLaw.concatenate(
            [law, build_linear_law(analysis.control_law, self.problem.model)]
        )
        return both.combine(np.vstack([np.diag(is_planned), np.diag(~is_planned)]))

    def build_program(self, tuning: MPCTuning) -> QuadraticProgram:
        """Return the MPC with the task's limits and rate limits."""
        hessian = self._build_hessian(tuning)
        gradient = self._combine_gradients(tuning, np.eye(len(hessian)))
        task, block_edges = self.problem.replay.task, self.design.block_edges
        return QuadraticProgram.from_cost(hessian, gradient, task, block_edges)

    def _combine_gradients(self, tuning: MPCTuning, matrix: np.ndarray) -> LinearLaw:
        """Return the law of the cost's gradient times `matrix`, [variables, results]."""
        weights = np.kron(self.compute_output_weights(tuning)[:, None], matrix)
        return self._get_gradients(*tuning.observer.tolist()).combine(weights)

    def _build_hessian(self, tuning: MPCTuning) -> np.ndarray:
        move_weights = self.compute_move_weights(tuning)
        return self.design.build_hessian(self.compute_output_weights(tuning), move_weights)

    def compute_move_weights(self, tuning: MPCTuning) -> np.ndarray:
        """Return [actions], the weights on the squared moves."""
        return self._move_weight_units * 10**tuning.move_weights

    def compute_output_weights(self, tuning: MPCTuning) -> np.ndarray:
        """Return [outputs], the weights on the squared errors."""
        analysis = self.problem.analysis
        loops = zip(analysis.control_law.loops, analysis.is_action_tunable, strict=True)
        kept = [loop.measurement for loop, is_planned in loops if loop and not is_planned]
        is_controlled = ~np.isin(self.problem.model.outputs, kept)
        return is_controlled * self.problem.objective.weights * 10**tuning.output_weights

    @cached_property
    def _move_weight_units(self) -> np.ndarray:
        """[actions], the weighted square of each one's step response after its response time."""
        design = self.design
        times = np.minimum(design.response_times, design.history).astype(int) + 1
        responses = design.step_responses[:, : design.action_count]
        sizes = np.take_along_axis(responses, times[..., None], axis=-1)[..., 0]
        units = self.problem.objective.weights @ sizes**2
        is_planned = self.problem.analysis.is_action_tunable
        return np.where(units > 0, units, 1) * np.where(is_planned, 1, _FROZEN_MOVE_WEIGHT)

    @cached_property
    def _linearized_replay(self) -> Log:
        return self.problem.model.linearize_log(self.problem.replay)

    @cached_property
    def _get_gradients(self) -> Callable[[float, float, float], LinearLaw]:
        return cache(lambda *x: self.design.build_gradients(self.build_autocovariance(*x)))

    @cached_property
    def build_autocovariance(self) -> Callable[[float, float, float], np.ndarray]:
        """Maps `MPCTuning.observer` to the disturbance model of `MPCDesign.build_gradients`."""
        design, model, log = self.design, self.problem.model, self.problem.replay
        segments = Segments.from_log(log)
        assert segments is not None
        disturbances = compute_disturbances(log, segments, model)
        length = design.history + design.horizon + 1
        autocovariance = estimate_autocovariance(segments, disturbances, length)
        variances = np.diag(autocovariance[0].diagonal())
        steps = compute_step_response(model.parameters[:, : design.action_count], length)
        action_variances = np.diag(self._linearized_replay.actions.var(axis=0))
        load_autocovariance = compute_autocovariance(np.diff(steps), action_variances, length)

        def build_autocovariance(
            noise_decades: float, drift_decades: float, load_decades: float
        ) -> np.ndarray:
            changed = autocovariance + _LOAD_UNIT * (10**load_decades - 1) * load_autocovariance
            changed[:2] += np.multiply.outer([1, -0.5], (10**noise_decades - 1) * variances)
            changed[0] += _DRIFT_UNIT * (10**drift_decades - 1) * variances
            return changed

        return build_autocovariance
