"""Scores a planner's rollouts: their cost, and how far each constraint is from its rate."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from leeway.baselines.planning.design import PlanDesign
from leeway.baselines.tuning import TuningProblem
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.methods.common.planning.policy import Planner
from leeway.methods.common.planning.simulation import (
    BATCH_SIZE,
    CHANGE_INDICES,
    SEGMENT_COUNT,
    ReplayData,
    Rollouts,
    Trajectories,
    run_rollouts,
)

# All chosen empirically.
_NOMINAL_WEIGHT = 0.7  # Of the cost. The changed plants share the rest.
# The violation rates that are aimed at, as multiples of the permitted one: on the unchanged plant,
# on each changed plant, and on all of them together where each has too few rollouts.
_NOMINAL_RATE_FACTOR, _CHANGED_RATE_FACTOR, _POOLED_RATE_FACTOR = 0.8, 2.0, 1.2
_LOGGED_RATE_FACTOR = 0.9  # Of the logged rate, where the permitted one cannot be met.
_MAX_QUANTILE_ERROR = 0.5  # Logged deviations.
_QUANTILE_FACTORS = np.array([0.5, 1, 1.5])  # Their quantiles' mean is smoother than one is.
# A lower rate is beyond what the rows can show. The least margin must then exceed this fraction of
# its distance from the next quantile.
_MIN_RATE, _TAIL_FRACTION, _TAIL_QUANTILE = 1e-3, 0.5, 0.02
# Penalties on fractions of the rows, in units of `TuningProblem.reward_scale`.
_FAILURE_WEIGHT, _MOVE_RULE_WEIGHT = 100, 100
_MAX_COST = 1e6  # Of a rollout that has diverged.


class Score(NamedTuple):
    """A planner's result.

    Attributes:
        cost: In units of `TuningProblem.reward_scale`, where the log's is 1.
        shortfalls: [3, constraints], by which each margin must rise, in logged deviations, to meet
            its rates on all plants, its rate on the unchanged plant, and the logged rate there.
            Negative where there is slack.
        reading_range: [2, signals].
        move_scales: [actions], the root mean square of the moves.
    """

    cost: float
    shortfalls: np.ndarray
    reading_range: np.ndarray
    move_scales: np.ndarray


@dataclass(frozen=True, eq=False)
class PlanScorer:
    """Simulates the planners of `design` on the plant of `problem`."""

    design: PlanDesign
    problem: TuningProblem

    @cached_property
    def _data(self) -> ReplayData:
        return jax.device_put(ReplayData.from_design(self.design, self.problem))

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts.from_problem(self.problem, self.design.tuner.design.response_times.max())

    @cached_property
    def _tolerated_rates(self) -> np.ndarray:
        """[constraints], for one whose permitted rate cannot be met."""
        margins = self._compute_margins(self.problem.replay)
        return _LOGGED_RATE_FACTOR * (margins < 0).mean(axis=1)

    def score_planner(self, planner: Planner, is_complete: bool) -> Score:
        """Run every rollout if `is_complete`, and otherwise only the first batch."""
        log, count = self.problem.replay, len(CHANGE_INDICES) if is_complete else BATCH_SIZE
        task, is_settled = log.task, self._rollouts.is_settled[:count]
        batches = [
            run_rollouts(planner, self._data, jax.tree.map(lambda x, i=i: x[i], self._rollouts))
            for i in np.arange(count).reshape(-1, BATCH_SIZE)
        ]
        settled = Trajectories(*(np.concatenate(x)[is_settled] for x in zip(*batches, strict=True)))
        previous_readings = log.previous_readings[self._rollouts.rows[:count][is_settled]]
        window = Window.from_transition(previous_readings, settled.readings, settled.applied)
        transition = window, settled.actions, settled.next_readings
        changes = CHANGE_INDICES[:count].repeat(is_settled.sum(axis=1))
        is_nominal = changes == 0
        groups = [(is_nominal, _NOMINAL_RATE_FACTOR), (~is_nominal, _POOLED_RATE_FACTOR)]
        if is_complete:
            groups[1:] = [(changes == i, _CHANGED_RATE_FACTOR) for i in range(1, changes.max() + 1)]

        with np.errstate(all="ignore"):
            costs = (
                log.rewards.max() - task.compute_rewards(*transition)
            ) / self.problem.reward_scale
            costs += _FAILURE_WEIGHT * task.detect_failures(*transition)
            costs = np.nan_to_num(costs, nan=_MAX_COST).clip(max=_MAX_COST)
            margins = np.nan_to_num(self._compute_margins(settled), nan=-_MAX_COST)
        means = costs[is_nominal].mean(), costs[~is_nominal].mean()
        cost = np.dot([_NOMINAL_WEIGHT, 1 - _NOMINAL_WEIGHT], means)
        for index, constraint in enumerate(task.constraints.values()):
            if constraint.formula.differenced_names:  # No back-off acts on such a rule.
                violations, rate = (
                    task.detect_violations(*transition),
                    constraint.max_violation_rate,
                )
                excess = max(violations[x, index].mean() - factor * rate for x, factor in groups)
                cost += _MOVE_RULE_WEIGHT * max(excess, 0)
        segments = (np.arange(count) % SEGMENT_COUNT).repeat(is_settled.sum(axis=1))
        shortfalls = np.zeros((3, len(margins)))
        for index in np.flatnonzero(~self.design.is_penalty):
            values, rate = margins[index], self.design.limits.violation_rates[index]
            tolerated = max(_NOMINAL_RATE_FACTOR * rate, self._tolerated_rates[index])
            nominal, *changed = (
                -_bound_quantile(values[mask], segments[mask], factor * rate)
                for mask, factor in groups
            )
            least = min(-np.quantile(values[is_nominal], tolerated), nominal)
            shortfalls[:, index] = max(nominal, *changed), nominal, least
        readings, moves = settled.next_readings, (settled.actions - settled.applied)[is_nominal]
        return Score(
            float(cost),
            shortfalls,
            np.stack([readings.min(axis=0), readings.max(axis=0)]),
            np.sqrt(np.square(moves).mean(axis=0)),
        )

    def _compute_margins(self, rows: Trajectories | Log) -> np.ndarray:
        """Return [constraints, rows], in logged deviations and negative in a violation."""
        task, limits = self.problem.replay.task, self.design.limits
        count = len(task.observations)  # As in a formula, they are those of the next row.
        columns = [*rows.next_readings.T[:count], *rows.readings.T[count:], *rows.actions.T]
        values = dict(zip([*task.signals, *task.actions], columns, strict=True))
        return limits.compute_least_margins(values)


def _bound_quantile(margins: np.ndarray, segments: np.ndarray, rate: float) -> float:
    """Return `_estimate_quantile` less its error, by a jackknife over the log's `segments`.

    The error is large where the violations come from a few long events.
    """
    estimates = [_estimate_quantile(margins[segments != i], rate) for i in np.unique(segments)]
    error = np.std(estimates) * np.sqrt(len(estimates) - 1) * (rate >= _MIN_RATE)
    return _estimate_quantile(margins, rate) - min(error, _MAX_QUANTILE_ERROR)


def _estimate_quantile(margins: np.ndarray, rate: float) -> float:
    """Return the value that a fraction `rate` of future `margins` is expected to be below."""
    if rate >= _MIN_RATE:
        return float(np.quantile(margins, np.minimum(rate * _QUANTILE_FACTORS, 1)).mean())
    least, tail = np.quantile(margins, [0, _TAIL_QUANTILE])
    return float(least - _TAIL_FRACTION * min(tail - least, 1))
