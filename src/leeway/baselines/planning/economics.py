"""Splits a reward into tracked outputs and economic terms, and tunes the feedback without those.

Holding an output at a limit is a regulation problem: the smaller its variation, the nearer to the
limit it can run. So the observer and the move weights come from the tuning of a tracking MPC, on a
reward that charges each such output's deviations at the cost of the back-off that they need.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, override

import numpy as np

from leeway.baselines.mpc_design import compute_response_times
from leeway.baselines.objective import TrackingObjective
from leeway.baselines.planning.probing import OperatingPoint
from leeway.baselines.tuning import TuningProblem
from leeway.data.formula import Formula
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.sysid.transfer_function import compute_step_response

# All chosen empirically.
_NEGLIGIBLE = 1e-4  # Of the logged rewards' scale. A smaller effect is rounding error.
_BACKOFF_PER_DEVIATION = 3  # The back-off from a limit, in mean absolute deviations.
_MIN_COST_FRACTION = 0.1  # Of the costliest output's deviations, for any other's.
_SETTLING_RESPONSE_TIMES, _MAX_SETTLING_PERIODS = 4, 1500


class Economics(NamedTuple):
    """The cost, which is the negated reward, in the variables of an `OperatingPoint`.

    Attributes:
        is_tracked: [outputs], whether the reward has a maximum in each.
        slopes: [variables, rows], at the center. 0 for a tracked output.
        curvatures: [actions], second derivatives.
    """

    is_tracked: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def from_problem(cls, problem: TuningProblem, point: OperatingPoint) -> Self:
        objective, threshold = problem.objective, _NEGLIGIBLE * problem.reward_scale
        is_tracked = objective.weights * objective.error_stds**2 > threshold
        above, center, below = point.probe_formula(Formula(problem.replay.task.reward))
        differences = np.nan_to_num(below - above, posinf=0, neginf=0)
        differences[: len(is_tracked)][is_tracked] = 0
        differences[abs(differences).max(axis=1) <= threshold] = 0
        bends = np.nan_to_num(2 * center - above - below, posinf=0, neginf=0).mean(axis=1)
        curvatures = np.where(bends > threshold, bends, 0) / point.steps**2
        slopes = differences / (2 * point.steps[:, None])
        return cls(is_tracked, slopes, curvatures[len(is_tracked) :])

    @property
    def is_priced(self) -> np.ndarray:
        """[variables], whether each one's level has a cost."""
        return self.slopes.any(axis=1)


@dataclass(frozen=True, eq=False)
class RegulationProblem(TuningProblem):
    """The tuning problem under another reward formula."""

    reward: str = ""

    def add_deviation_costs(self, point: OperatingPoint, economics: Economics) -> Self:
        """Add the deviations of the outputs that have a limit or a price but no target."""
        task, outputs = point.task, point.outputs
        is_regulated = np.isin(outputs, [*task.objective_names]) & ~economics.is_tracked
        if economics.is_tracked.any():
            loops = self.analysis.control_law.loops
            is_regulated &= np.isin(outputs, [loop.measurement for loop in loops if loop])
            reward = f"({self.reward})"
        else:
            costs = zip(task.actions, _measure_move_costs(point.log), strict=True)
            reward = "".join(f"-{cost} * abs(change({name}))" for name, cost in costs)
        indices = np.flatnonzero(is_regulated)
        for index, cost in zip(
            indices, _estimate_deviation_costs(self, point, economics, indices), strict=True
        ):
            reward += f" - {cost} * abs({outputs[index]} - {point.center[index]})"
        return replace(self, reward=reward)

    @cached_property
    @override
    def objective(self) -> TrackingObjective:
        return TrackingObjective.from_log(self.replay, self.model.outputs)

    @cached_property
    @override
    def replay(self) -> Log:
        log = super().replay
        task = log.task.model_copy(update={"reward": self.reward})
        window = Window.from_transition(log.previous_readings, log.readings, log.applied)
        rewards = task.compute_rewards(window, log.actions, log.next_readings)
        return replace(log, task=task, rewards=np.where(np.isfinite(rewards), rewards, 0))


def _measure_move_costs(log: Log) -> np.ndarray:
    """Return [actions], the reward that the logged moves of each lose, per unit of travel."""

    def compute_mean_reward(applied: np.ndarray) -> float:
        window = Window.from_transition(log.previous_readings, log.readings, applied)
        return np.nanmean(log.task.compute_rewards(window, log.actions, log.next_readings))

    losses = [
        compute_mean_reward(np.where(mask, log.actions, log.applied))
        - compute_mean_reward(log.applied)
        for mask in np.eye(log.actions.shape[1], dtype=bool)
    ]
    travels = abs(log.actions - log.applied).mean(axis=0)
    return np.maximum(losses, 0) / np.where(travels > 0, travels, 1)


def _estimate_deviation_costs(
    problem: TuningProblem, point: OperatingPoint, economics: Economics, indices: np.ndarray
) -> np.ndarray:
    """Return the cost per unit of deviation of the outputs at `indices`, from its shadow price."""
    output_count = len(point.outputs)
    responses = problem.model.parameters[:, : len(point.task.actions)]
    time = _SETTLING_RESPONSE_TIMES * compute_response_times(responses).max()
    gains = compute_step_response(responses, int(min(time, _MAX_SETTLING_PERIODS)))[..., -1]
    output_steps, action_steps = np.split(point.steps, [output_count])
    output_slopes, action_slopes = np.split(economics.slopes.mean(axis=1), [output_count])
    scaled_gains = gains[indices] * action_steps / output_steps[indices, None]
    costs = abs(
        (action_slopes + output_slopes @ gains) * action_steps @ np.linalg.pinv(scaled_gains)
    )
    floor = _MIN_COST_FRACTION * (costs.max(initial=0) or problem.reward_scale)
    return _BACKOFF_PER_DEVIATION * np.maximum(costs, floor) / output_steps[indices]
