"""Tunes a planner by direct policy search, subject to the constraints' violation rates.

Each constraint has a back-off and a multiplier, which is the cost of a unit of margin. A tuning is
judged by its Lagrangian, the cost that it would have with every rate just met. The search needs no
gradient, so a discrete action is rounded and keeps its dwell exactly as it will on the plant.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from leeway.baselines.planning.design import PlanDesign, PlanTuning
from leeway.baselines.tuning import maximize
from leeway.methods.common.planning.policy import Planner
from leeway.methods.common.planning.scoring import PlanScorer, Score

# All chosen empirically. Margins are in logged deviations, costs as in `Score`, steps in decades.
_INITIAL_BACKOFF = 3  # Standard deviations of the outputs' one-step prediction errors.
_BACKOFF_PROBE = 0.2
_MIN_SLOPE, _MAX_SLOPE = (
    0.15,
    1.5,
)  # Of a margin in its back-off. Below the first, it has no effect.
_MIN_MULTIPLIER = 0.2  # For a rate that is not met.
_VIOLATION_FACTOR = 3  # On the multiplier, for a final back-off whose rate is not met.
_CALIBRATION_COUNT, _SHORTFALL_TOLERANCE = 5, 0.01
_MAX_START_SHORTFALL, _MAX_START_DECADES = 1.0, 4
# The multipliers do not hold beyond this shortfall, so the excess has an exact penalty.
_MAX_SHORTFALL, _EXCESS_WEIGHT = 0.1, 5
_FIRST_STEP_SIZES, _STEP_DECAY = (1, 0.5), 0.5
_SHAPING_STEP = 0.4  # Of an asymmetry, relative to the other steps.
# A soft limit is exceeded in proportion to the price, which a back-off cancels only at the replayed
# prices. So of two tunings that are otherwise equal, the one with the smaller back-offs wins.
_BACKOFF_COST = 0.01
_MIN_REFINEMENT_GAIN = 0.005  # A smaller one may be chance.
_MAX_DECADES = 7
_MIN_MOVE_SCALE = 1e-6  # Of an action's range.


class Solution(NamedTuple):
    """A tuning with its back-offs. `point` is a flat `PlanTuning`."""

    point: np.ndarray
    backoffs: np.ndarray  # [constraints], like the next four.
    max_backoffs: np.ndarray
    levels: np.ndarray  # The row of `Score.shortfalls` that is aimed at.
    multipliers: np.ndarray
    slopes: np.ndarray  # Of each margin in its back-off.
    move_scales: np.ndarray  # As in `Planner`.
    score: Score

    @classmethod
    def create(cls, design: PlanDesign) -> Self:
        """Return the start of the search, which has no true score yet."""
        limits, task = design.limits, design.point.task
        residual_std, zeros = design.problem.model.residual_std, 0.0 * limits.violation_rates
        backoffs = zeros.copy()
        errors = abs(limits.normals[:, : len(residual_std)]) @ residual_std
        np.maximum.at(backoffs, limits.constraint_indices, _INITIAL_BACKOFF * errors)
        ranges = task.high - task.low
        score = Score(0.0, np.tile(zeros, (3, 1)), np.array(design.point.log.reading_range), ranges)
        point, maxima = (
            np.zeros(design.tuning_size),
            limits.compute_max_backoffs(design.point.logged_values),
        )
        backoffs = np.minimum(backoffs, maxima) * ~design.is_penalty
        return cls(point, backoffs, maxima, zeros, zeros, zeros + 1, ranges, score)

    def build_planner(self, design: PlanDesign) -> Planner:
        tuning = design.unpack_tuning(self.point)
        return Planner.from_tuning(design, tuning, self.backoffs, self.move_scales)

    @property
    def shortfalls(self) -> np.ndarray:
        """[constraints]."""
        return self.score.shortfalls[self.levels.astype(int), np.arange(len(self.levels))]

    @property
    def backoff_steps(self) -> np.ndarray:
        """[constraints], Newton's steps. A back-off that costs nothing is not reduced."""
        steps = self.shortfalls / np.maximum(self.slopes, _MIN_SLOPE)
        steps = steps.clip(-self.backoffs, self.max_backoffs - self.backoffs)
        is_useful = np.where(steps > 0, self.slopes >= _MIN_SLOPE, self.multipliers > 0)
        return steps * is_useful

    @property
    def lagrangian(self) -> float:
        """The cost that is expected after `backoff_steps`."""
        shortfalls = np.maximum(self.shortfalls, -self.backoffs * self.slopes)
        floors = _MIN_MULTIPLIER * (shortfalls > 0)
        cost = self.score.cost + np.maximum(self.multipliers, floors) @ shortfalls
        return float(cost + _BACKOFF_COST * (self.backoffs + self.backoff_steps).sum())

    @property
    def penalized_lagrangian(self) -> float:
        excess = np.maximum(self.shortfalls - _MAX_SHORTFALL, 0)
        return self.lagrangian + _EXCESS_WEIGHT * float((1 + self.multipliers) @ excess)

    @property
    def merit(self) -> float:
        """The cost at the present back-offs, with an exact penalty on the rates."""
        weights = _VIOLATION_FACTOR * (self.multipliers + _MIN_MULTIPLIER)
        return self.score.cost + float(weights @ np.maximum(self.shortfalls, 0))


@dataclass(frozen=True, eq=False)
class PlanSearch:
    scorer: PlanScorer

    def tune_weights(self, start: Solution) -> Solution:
        """Return the best of the linear planners whose weights are scaled in common.

        A constraint that cannot be met on every changed plant is then met on the unchanged one, or
        failing that, violated no more often than in the log.
        """
        solution = self._search_weights(start)
        if (is_unmet := solution.shortfalls > _MAX_SHORTFALL).any():
            is_nominally_met = solution.score.shortfalls[1] <= _MAX_SHORTFALL
            levels = is_unmet * np.where(is_nominally_met, 1, 2)
            solution = self._search_weights(start._replace(levels=levels))
        task = self.scorer.design.point.task
        scales = np.maximum(solution.score.move_scales, _MIN_MOVE_SCALE * (task.high - task.low))
        return solution._replace(move_scales=scales)

    def refine_policy(self, start: Solution, round_index: int) -> Solution:
        """Also tune each action's nonlinear factors and weight. Return `start` if that fails."""
        design, units = self.scorer.design, self._get_units()
        directions = [*units.gaps, *(_SHAPING_STEP * units.asymmetries), *units.damping]
        directions += [*units.stiffness] + [units.economy] * int(design.economics.is_priced.any())
        directions += [units.backoff / 2] if design.is_penalty.any() else []
        step_size = _STEP_DECAY**round_index
        solution = self._search(self._evaluate(start), np.array(directions), (step_size,))
        if (solution.point == start.point).all():
            return start
        solution = self._calibrate(solution)
        return solution if solution.merit < start.merit - _MIN_REFINEMENT_GAIN else start

    def _search_weights(self, start: Solution) -> Solution:
        design, units = self.scorer.design, self._get_units()
        is_priced, stiffness = design.economics.is_priced.any(), units.stiffness.sum(axis=0)
        directions = [stiffness] if design.limits.clauses else []
        directions += [units.economy] if is_priced else []
        directions += [units.backoff / 2] if design.is_penalty.any() else []
        directions += [units.damping.sum(axis=0), units.penalty]
        # First make the limits stiff enough that the back-offs need not be large.
        trials = []
        for decades in range(_MAX_START_DECADES + 1):
            point = decades * (-units.economy if is_priced else stiffness)
            trials.append(self._evaluate(start._replace(point=point)))
            if (trials[-1].shortfalls < _MAX_START_SHORTFALL).all():
                break
        solution = min(trials, key=lambda x: x.shortfalls.clip(_MAX_START_SHORTFALL).sum())
        if solution.backoff_steps.any():
            solution = self._move_backoffs(solution)
        solution = self._estimate_multipliers(solution)
        solution = self._search(solution, np.array(directions), _FIRST_STEP_SIZES)
        return self._calibrate(self._estimate_multipliers(solution))

    def _get_units(self) -> PlanTuning:
        """Return the unit vector of each tuned quantity."""
        return self.scorer.design.unpack_tuning(np.eye(self.scorer.design.tuning_size))

    def _evaluate(self, solution: Solution, is_complete: bool = False) -> Solution:
        planner = solution.build_planner(self.scorer.design)
        return solution._replace(score=self.scorer.score_planner(planner, is_complete))

    def _move_backoffs(self, solution: Solution) -> Solution:
        return self._evaluate(
            solution._replace(backoffs=solution.backoffs + solution.backoff_steps)
        )

    def _estimate_multipliers(self, solution: Solution) -> Solution:
        """Return `solution` with the multipliers and the slopes, by finite differences."""
        multipliers, slopes = solution.multipliers.copy(), solution.slopes.copy()
        for i in np.flatnonzero(~self.scorer.design.is_penalty):
            backoffs = solution.backoffs + _BACKOFF_PROBE * (np.arange(len(slopes)) == i)
            probe = self._evaluate(solution._replace(backoffs=backoffs))
            rise = solution.shortfalls[i] - probe.shortfalls[i]
            slopes[i] = np.clip(rise / _BACKOFF_PROBE, 2 * _MIN_SLOPE, _MAX_SLOPE)
            cost = max(probe.score.cost - solution.score.cost, 0)
            multipliers[i] = cost / (slopes[i] * _BACKOFF_PROBE)
        return solution._replace(multipliers=multipliers, slopes=slopes)

    def _search(
        self, start: Solution, directions: np.ndarray, step_sizes: tuple[float, ...]
    ) -> Solution:
        """Return the lowest Lagrangian that a pattern search finds, on the first batch."""
        best = start

        def score_point(point: np.ndarray) -> float:
            nonlocal best
            if abs(point).max() > _MAX_DECADES:
                return -np.inf
            if np.allclose(point, start.point):
                return -start.penalized_lagrangian
            backoffs = best.backoffs + best.backoff_steps
            candidate = self._evaluate(best._replace(point=point, backoffs=backoffs))
            # The multipliers hold only near the back-offs at which the rates are met.
            is_far = abs(candidate.backoff_steps).max(initial=0) > _MAX_SHORTFALL
            if is_far and candidate.lagrangian < best.penalized_lagrangian:
                candidate = self._move_backoffs(candidate)
            best = min(best, candidate, key=lambda x: x.penalized_lagrangian)
            return -candidate.penalized_lagrangian

        maximize(score_point, start.point[None], directions, step_sizes)
        return best

    def _calibrate(self, solution: Solution) -> Solution:
        """Return the back-offs that meet the rates on all rollouts, by the secant method."""
        best = last = self._evaluate(solution, is_complete=True)
        for _ in range(_CALIBRATION_COUNT - 1):
            steps = last.backoff_steps
            if (abs(steps * last.slopes) < _SHORTFALL_TOLERANCE).all():
                break
            moved = self._evaluate(last._replace(backoffs=last.backoffs + steps), is_complete=True)
            is_measured = abs(steps) >= _SHORTFALL_TOLERANCE
            rises = last.shortfalls - moved.shortfalls
            secants = rises / np.where(is_measured, steps, 1)
            slopes = np.where(is_measured, np.minimum(secants, _MAX_SLOPE), last.slopes)
            last = moved._replace(slopes=slopes)
            best = min(best, last, key=lambda x: x.merit)
        return best._replace(slopes=solution.slopes)
