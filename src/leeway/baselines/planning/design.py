"""Builds the planner's predictor, and its solver for any tuning."""

import ast
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
from scipy.linalg import block_diag
from scipy.signal import fftconvolve

from leeway.baselines.linear_law import LinearLaw
from leeway.baselines.mpc import MPCTuner
from leeway.baselines.mpc_design import MPCDesign
from leeway.baselines.planning.economics import Economics, RegulationProblem
from leeway.baselines.planning.horizon import Horizon
from leeway.baselines.planning.limits import Limits
from leeway.baselines.planning.penalties import Penalties
from leeway.baselines.planning.prediction import PlanForm, Predictor
from leeway.baselines.planning.probing import OperatingPoint
from leeway.baselines.planning.solver import Solver
from leeway.baselines.tuning import TuningProblem
from leeway.data.constraints import Constraint
from leeway.data.formula import Formula
from leeway.data.preview import get_preview_layout
from leeway.data.reward_terms import find_target_formulas, parse_expression
from leeway.sysid.transfer_function import DELAY

# All chosen empirically.
_CLOCK_LOOKAHEAD_SECONDS, _MAX_CLOCK_LOOKAHEAD = 12 * 3600, 200  # The second is in periods.
_RANGE_VIOLATION_RATE = 0.01  # Of the logged range of a measurement that leaves its setpoint.


class PlanTuning(NamedTuple):
    """The quantities that are tuned in the nonlinear simulation, in decades.

    Attributes:
        economy: On the economic terms, relative to the reward's own.
        penalty: The solver's penalty parameter.
        backoff: From the limits that the reward penalizes. In logged deviations, not decades.
        stiffness: [directions], on the violations, relative to the tuned output weights.
        damping: [actions], like the next two. On the moves, relative to the tuned move weights.
        asymmetries: The factor on a rising move, and the divisor of a falling one.
        gaps: The factor on a small move.
    """

    economy: np.ndarray
    penalty: np.ndarray
    backoff: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray
    asymmetries: np.ndarray
    gaps: np.ndarray


@dataclass(frozen=True)
class _ProjectedDesign(MPCDesign):
    """Predicts any linear functions of the future outputs, in place of the cost's gradient."""

    projections: np.ndarray  # [outputs, results, horizon]

    @cached_property
    @override
    def dynamic_matrices(self) -> np.ndarray:
        return self.projections


@dataclass(frozen=True, eq=False)
class PlanDesign:
    """The planner of an identified plant, whose window has `history` rows."""

    problem: TuningProblem
    history: int

    @cached_property
    def point(self) -> OperatingPoint:
        return OperatingPoint(self.problem.replay, self.problem.model.outputs)

    @cached_property
    def _penalties(self) -> Penalties:
        return Penalties.from_reward(self.point)

    @cached_property
    def _smooth_problem(self) -> RegulationProblem:
        """The problem without the reward's penalties, which the plan treats as limits.

        A target that is a formula is at its logged mean, because the tuner's targets are linear.
        """
        problem, reward = self.problem, self._penalties.remaining_reward
        for name, formula in self._target_formulas.items():
            mean = np.mean(formula(self.point.logged_values, {}))
            reward = _replace_target(reward, name, formula, float(mean))
        return RegulationProblem(problem.analysis, problem.model, problem.robustness, reward)

    @cached_property
    def _target_formulas(self) -> dict[str, Formula]:
        return {x: Formula(text) for x, text in find_target_formulas(self.point.task).items()}

    @cached_property
    def released_ranges(self) -> dict[str, tuple[float, float]]:
        """The logged range of each planned loop's measurement that the task does not mention."""
        analysis, task, values = self.problem.analysis, self.point.task, self.point.logged_values
        loops = zip(analysis.control_law.loops, analysis.is_action_tunable, strict=True)
        return {
            loop.measurement: (values[loop.measurement].min(), values[loop.measurement].max())
            for loop, is_planned in loops
            if loop and is_planned and loop.measurement not in task.objective_names
        }

    @cached_property
    def economics(self) -> Economics:
        return Economics.from_problem(self._smooth_problem, self.point)

    @cached_property
    def limits(self) -> Limits:
        """A cost would drive the plant toward its failure rule, so that is then a limit too."""
        rules, failure = dict(self._penalties.rules), self.point.task.failure
        if failure and self.economics.is_priced.any():
            rules["failure rule"] = f"not ({failure})"
        implied = {name: Constraint(rule=x, max_violation_rate=0) for name, x in rules.items()}
        for name, (low, high) in self.released_ranges.items():
            implied[f"logged range of {name}"] = Constraint(
                rule=f"{low} <= {name} <= {high}", max_violation_rate=_RANGE_VIOLATION_RATE
            )
        return Limits.from_task(self.point, implied)

    @cached_property
    def is_penalty(self) -> np.ndarray:
        """[constraints], whether each of `limits` is from the reward, and so has no rate."""
        return np.array([name in self._penalties.rules for name in self.limits.names], bool)

    @cached_property
    def tuner(self) -> MPCTuner:
        problem = self._smooth_problem.add_deviation_costs(self.point, self.economics)
        return MPCTuner(problem, self.history)

    @cached_property
    def form(self) -> PlanForm:
        task, design = self.point.task, self.tuner.design
        lookahead = max(task.previews.values(), default=0)
        if task.period and task.clocks.keys() & task.objective_names:
            periods = min(int(_CLOCK_LOOKAHEAD_SECONDS / task.period), _MAX_CLOCK_LOOKAHEAD)
            lookahead = max(lookahead, periods)
        responses = design.parameters[:, : design.action_count]
        delays = np.where(responses[..., :DELAY].any(axis=-1), responses[..., DELAY], np.inf)
        delays = np.r_[delays.min(axis=1), np.zeros(design.action_count)]
        delays = np.where(self.limits.directions != 0, delays, np.inf).min(axis=1)
        point_delays = np.where(np.isfinite(delays), delays, 0).round().astype(int)
        horizon = Horizon(task, design.horizon, min(lookahead, design.horizon // 2), point_delays)
        reward = Formula(self._penalties.remaining_reward)
        return PlanForm(horizon, self.limits, self.point.names, reward, self._target_formulas)

    @cached_property
    def predictor(self) -> Predictor:
        signals, law = self.tuner.build_signals(self.tuner.best_tuning), self._build_law()
        lead_count = self.form.horizon.lookahead + 1
        variable_count, start, _ = self.form.feature_edges
        output_count, feature_count = law.error_gains.shape

        def pad_features(gains: np.ndarray, first: int) -> np.ndarray:
            return np.pad(gains, ((0, 0), (first, feature_count - first - gains.shape[1])))

        # The program's costs are halved, like those of `MPCDesign`.
        action_sums = self.form.horizon.action_matrices.sum(axis=-1)
        curvature_gains = np.pad(
            self.economics.curvatures[:, None] * action_sums / 2, ((output_count, 0), (0, 0))
        )
        point_count = self.form.point_count
        level_gains = pad_features(
            np.hstack([curvature_gains, np.repeat(self.limits.normals.T, point_count, axis=1)]),
            variable_count,
        )

        target_gains = None
        if self._is_target_previewed.any():
            gains = -_fold_horizon(self._projections[:, :variable_count], lead_count)
            target_gains = pad_features(gains.transpose(2, 0, 1).reshape(-1, variable_count), 0)

        slopes, is_priced = self.economics.slopes, self.economics.is_priced
        cost_probes, cost_gains, offset = None, None, np.zeros(feature_count)
        if np.allclose(slopes, slopes[:, :1], rtol=1e-4, atol=0):
            offset[variable_count:start] = slopes[:, 0] @ self._effects.sum(axis=-1) / 2
        else:
            steps = np.diag(self.point.steps)[is_priced]
            cost_probes = (self.point.center + np.vstack([steps, -steps])).T[..., None]
            # Beyond the lookahead, a price is its mean over the lookahead.
            effects = self._effects[is_priced] / (4 * self.point.steps[is_priced, None, None])
            tails = effects[..., lead_count:].sum(axis=-1, keepdims=True) / lead_count
            gains = (effects[..., :lead_count] + tails).swapaxes(1, 2).reshape(-1, variable_count)
            cost_gains = pad_features(gains, variable_count)
        basis = block_diag(*[self._gradient_basis] * 2, np.eye(feature_count - start))
        return Predictor(
            signals,
            law.combine(basis),
            self.point.center,
            level_gains @ basis,
            self._build_preview_gains() @ basis,
            None if target_gains is None else target_gains @ basis,
            cost_probes,
            None if cost_gains is None else cost_gains @ basis,
            offset @ basis,
        )

    @property
    def tuning_size(self) -> int:
        return 3 + len(self.limits.directions) + 3 * len(self.point.task.actions)

    def unpack_tuning(self, point: np.ndarray) -> PlanTuning:
        """Split `point`, of shape [`tuning_size`, ...]."""
        stiffness, by_action = np.split(point[3:], [len(self.limits.directions)])
        return PlanTuning(point[0], point[1], point[2], stiffness, *np.split(by_action, 3))

    def build_solver(self, tuning: PlanTuning) -> Solver:
        horizon, best = self.form.horizon, self.tuner.best_tuning
        weights = np.r_[self._tracking_weights, 10**tuning.economy * self.economics.curvatures / 2]
        move_weights = self.tuner.compute_move_weights(best) * 10**tuning.damping
        hessian = np.tensordot(weights, self._effect_products, 1)
        hessian += np.diag(move_weights[horizon.action_indices] / horizon.block_lengths)
        first, last = horizon.point_spans
        soft_weights = (self._direction_weights * 10**tuning.stiffness)[:, None] * (
            last - first + 1
        )
        solver = Solver.from_cost(
            self.form, hessian, self._soft_rows, soft_weights.ravel(), float(10**tuning.penalty)
        )
        return solver._replace(
            start_gains=self._gradient_basis.T @ solver.start_gains,
            constant_gains=self._gradient_basis.T @ solver.constant_gains,
        )

    @cached_property
    def _gradient_basis(self) -> np.ndarray:
        """[variables, variables], the orthonormal basis in which the features hold the gradients.

        It diagonalizes the outputs' Hessian. In the variables' own basis, the Hessian's condition
        number amplifies a gradient's float32 rounding to over 1e-4 of an action's range.
        """
        weights = self.tuner.compute_output_weights(self.tuner.best_tuning)
        return np.linalg.eigh(np.tensordot(weights, self._effect_products[: len(weights)], 1))[1]

    @cached_property
    def _effects(self) -> np.ndarray:
        """[outputs + actions, variables, horizon]. An action that keeps its law has no effects."""
        design, actions = self.tuner.design, self.form.horizon.action_matrices
        impulses = np.diff(design.step_responses[:, : design.action_count, : design.horizon + 1])
        outputs = fftconvolve(impulses[:, :, None], actions[None], axes=-1).sum(axis=1)
        is_planned = self.problem.analysis.is_action_tunable[self.form.horizon.action_indices]
        return np.concatenate([outputs[..., : design.horizon], actions]) * is_planned[:, None]

    @cached_property
    def _effect_products(self) -> np.ndarray:
        return self._effects @ self._effects.mT

    @cached_property
    def _tracking_weights(self) -> np.ndarray:
        return self.tuner.compute_output_weights(self.tuner.best_tuning) * self.economics.is_tracked

    @cached_property
    def _direction_weights(self) -> np.ndarray:
        """[directions], the weights that equal the tuned ones of their outputs."""
        weights = self.tuner.compute_output_weights(self.tuner.best_tuning)
        squares = self.limits.directions[:, : len(weights)] ** 2 * (weights > 0)
        variances = squares @ (1 / np.where(weights > 0, weights, np.inf))
        # A direction's unit is its logged deviation, so any other costs as the outputs' errors do.
        typical_cost = weights @ self.tuner.problem.objective.error_stds**2
        typical_cost = typical_cost or self.problem.reward_scale
        return 1 / np.where(variances > 0, variances, 1 / typical_cost)

    @cached_property
    def _soft_rows(self) -> np.ndarray:
        """[directions * points, variables]."""
        effects = np.tensordot(self.limits.directions, self._effects, 1)
        rows = np.take_along_axis(effects, self.form.horizon.points[:, None], axis=2)
        return rows.swapaxes(1, 2).reshape(-1, effects.shape[1])

    @cached_property
    def _projections(self) -> np.ndarray:
        """[outputs, results, horizon], from future outputs to the gradients and the margins."""
        horizon, limits, weights = self.form.horizon, self.limits, self._tracking_weights
        tracking = weights[:, None, None] * self._effects[: len(weights)]
        is_point = horizon.points[limits.direction_indices, :, None] == np.arange(horizon.length)
        margins = limits.normals.T[: len(weights), :, None, None] * is_point
        margins = margins.reshape(len(weights), -1, horizon.length)
        return np.concatenate([tracking, np.zeros_like(tracking), margins], axis=1)

    @cached_property
    def _is_target_previewed(self) -> np.ndarray:
        """[outputs]."""
        columns, _ = get_preview_layout(self.point.task)
        weights = self.tuner.problem.objective.targets.weights
        has_formula = np.isin(self.point.outputs, [*self._target_formulas])
        return (weights[columns].any(axis=0) | has_formula) & self.economics.is_tracked

    def _build_law(self) -> LinearLaw:
        """Return the features' part from the window's increments and errors."""
        design, projections = self.tuner.design, self._projections
        output_count, result_count, _ = projections.shape
        projected = _ProjectedDesign(
            design.parameters,
            design.action_count,
            design.history,
            design.input_variances,
            design.target_increments * ~self._is_target_previewed[:, None],
            projections,
        )
        autocovariance = self.tuner.build_autocovariance(*self.tuner.best_tuning.observer)
        law = projected.build_gradients(autocovariance)
        law = law.combine(np.tile(np.eye(result_count), (output_count, 1)))
        variable_count = self.form.feature_edges[0]  # Only the tracking gradient has targets.
        law.increment_gains[:, output_count : 2 * output_count, variable_count:] = 0
        law.error_gains[:, variable_count:] = 0
        return law

    def _build_preview_gains(self) -> np.ndarray:
        """Return [preview size, results], the effect of the previewed disturbances' changes."""
        task, design, inputs = self.point.task, self.tuner.design, self.problem.model.inputs
        blocks = [np.zeros((0, self._projections.shape[1]))]
        for name, count in task.previews.items():
            responses = np.zeros((len(design.parameters), count, design.horizon))
            if name in inputs:
                times = np.arange(design.horizon) + 1 - np.arange(1, count + 1)[:, None]
                steps = design.step_responses[:, inputs.index(name), np.maximum(times, 0)]
                responses = -np.diff(steps, axis=1, append=0)  # The last value is held.
            blocks.append((responses @ self._projections.mT).sum(axis=0))
        return np.vstack(blocks)


def _replace_target(reward: str, name: str, target: Formula, value: float) -> str:
    """Return `reward` with `value` in place of `target` in each difference from `name`."""
    tree, operands = parse_expression(reward), {name, target.text}
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(x, ast.Sub(), y) if {ast.unparse(x), ast.unparse(y)} == operands:
                node.left, node.right = ast.Name(name), ast.Constant(value)
    return ast.unparse(tree)


def _fold_horizon(weights: np.ndarray, lead_count: int) -> np.ndarray:
    """Return weights on [..., horizon] as those on [..., `lead_count`] values, the last held."""
    return np.add.reduceat(weights, np.arange(lead_count), axis=-1)
