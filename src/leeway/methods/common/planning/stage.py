"""The training of a planner: its problem, its one stage and the policy that is exported."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.baselines.mpc_design import choose_history
from leeway.baselines.planning.design import PlanDesign
from leeway.baselines.planning.limits import EXEMPT_MARGIN
from leeway.baselines.planning.prediction import Predictor
from leeway.baselines.thermostat import fit_thermostats
from leeway.baselines.tuning import TuningProblem
from leeway.data.formula import Formula
from leeway.data.reward_terms import find_target_formulas
from leeway.data.task import MAX_HISTORY, Task
from leeway.data.window import Window, get_preview
from leeway.methods.common.identified import (
    DialBlend,
    IdentifiedProblem,
    convert_to_float32,
)
from leeway.methods.common.planning.policy import Planner
from leeway.methods.common.planning.scoring import PlanScorer
from leeway.methods.common.planning.search import PlanSearch, Solution
from leeway.models.ood import SupportBounds
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.characteristic import Characteristic
from leeway.training.normalization import Normalizer
from leeway.training.stage import Metrics, Stage

PLANNING_KEYS = frozenset({"constraints", "preview", "values"})
_MAX_ROUND_COUNT = 6  # By then the search's steps are below 0.05 decades.
_MAX_EXCURSION = 2  # Logged ranges by which a simulated reading may extend the support.


def has_clock_target(task: Task) -> bool:
    """Return whether a target is a formula of a clock, which only the planner tracks exactly."""
    return any(Formula(x).names & task.clocks.keys() for x in find_target_formulas(task).values())


def choose_planning_history(analysis: LogAnalysis) -> int:
    """Return the rows in the window, which also shows the last change of a discrete action."""
    dwell = min(int(analysis.log.task.dwell_periods.max()), MAX_HISTORY)
    return max(choose_history(analysis.plant.parameters), analysis.control_law.history, dwell)


@dataclass(frozen=True)
class PlanningProblem(IdentifiedProblem):
    """The plan's model is linear. `tuning` is the simulated plant, with any nonlinearities."""

    @classmethod
    def from_analysis(cls, analysis: LogAnalysis, history: int, robustness: float) -> Self:
        """Build the problem. Raise `InputError` for a constraint that cannot be planned for."""
        log = analysis.log.with_history(history)
        tuning = TuningProblem(analysis, analysis.best_plant, robustness)
        problem = cls(log, Normalizer.from_log(log, has_simulator=False), None, tuning)
        _ = problem.design.limits  # Before a run directory is written.
        return problem

    @cached_property
    def design(self) -> PlanDesign:
        analysis = self.tuning.analysis
        linear = TuningProblem(analysis, analysis.plant, self.tuning.robustness)
        return PlanDesign(linear, self.log.task.window_rows)

    @cached_property
    def search(self) -> PlanSearch:
        return PlanSearch(PlanScorer(self.design, self.tuning))

    @cached_property
    def linear_solution(self) -> Solution:
        """The tuning of the method `mpc`, from which the default method continues."""
        return self.search.tune_weights(Solution.create(self.design))

    def compute_dial_backoffs(self) -> np.ndarray | None:
        """Return [features], the margins that are withheld at dial 0 and released at dial 1.

        An action with no loop is held at dial 0, so nothing opposes the planner's moves of it, and
        any dial would take it to the limits. Returns None if every planned action has a loop.
        """
        analysis, design = self.tuning.analysis, self.design
        has_loop = np.array([loop is not None for loop in analysis.control_law.loops])
        has_loop[[*analysis.compute_once(fit_thermostats)]] = True
        limits, form = design.limits, design.form
        if has_loop[analysis.is_action_tunable].all() or not limits.clauses:
            return None
        margins = np.median(limits.compute_least_margins(design.point.logged_values), axis=1)
        maxima = limits.compute_max_backoffs(design.point.logged_values, np.inf)
        margins = np.where(margins < EXEMPT_MARGIN, margins, 0).clip(0, maxima)
        by_point = margins[limits.constraint_indices].repeat(form.point_count)
        return np.pad(by_point, (form.feature_edges[1], 0))

    @override
    def describe_controller(self) -> list[str]:
        return super().describe_controller() + [
            f"Above dial 0: {name} leaves its setpoint, and is kept within its logged range of "
            f"{low:.4g} to {high:.4g}. State a constraint on {name} to set other limits."
            for name, (low, high) in self.design.released_ranges.items()
        ]


class PlanningState(NamedTuple):
    predictor: Predictor
    planner: Planner
    blend: DialBlend
    solution: Solution
    round_count: Any
    dial_backoffs: Any  # From `PlanningProblem.compute_dial_backoffs`.

    @property
    def support(self) -> SupportBounds:
        return self.blend.support

    def select_action(self, window: Window, dial: Array) -> Array:
        form, applied = self.planner.form, window.applied[:, -1]
        features = self.predictor.compute_features(form, window, get_preview(window), jnp)
        if self.dial_backoffs is not None:
            features -= (1 - dial[:, None]) * self.dial_backoffs
        return self.blend(window, dial, applied + self.planner.compute_move(features, applied))


def build_planning_stage(name: str, round_count: int, problem: PlanningProblem) -> Stage:
    """Return a stage whose first update tunes the linear planner, and whose others refine it.

    Each round runs on the host, in `Stage.prepare`.
    """
    design, (low, high) = problem.design, problem.log.reading_range

    def build_state(solution: Solution, completed_count: int) -> PlanningState:
        margin, (lowest, highest) = _MAX_EXCURSION * (high - low), solution.score.reading_range
        reached = np.stack([lowest.clip(low - margin, low), highest.clip(high, high + margin)])
        blend = DialBlend.from_range(problem, reached, Characteristic.build_identity(1))
        parts = design.predictor, solution.build_planner(design), blend, solution, completed_count
        return convert_to_float32(PlanningState(*parts, problem.compute_dial_backoffs()))

    def run_round(state: PlanningState, data: None, key: Array) -> PlanningState:
        if (index := int(state.round_count)) == 0:
            return build_state(problem.linear_solution, 1)
        solution = jax.tree.map(lambda x: np.asarray(x, float)[()], state.solution)
        return build_state(problem.search.refine_policy(solution, index), index + 1)

    def report_metrics(
        state: PlanningState, data: None, key: Array
    ) -> tuple[PlanningState, Metrics]:
        metrics = {"practice_gain": jnp.subtract(1, state.solution.score.cost)}
        for i, constraint_name in enumerate(design.limits.names):
            if constraint_name not in problem.log.task.constraints:
                continue
            metrics[f"multiplier_{constraint_name}"] = state.solution.multipliers[i]
            metrics[f"backoff_{constraint_name}"] = state.solution.backoffs[i]
        return state, metrics

    return Stage(
        name,
        round_count,
        lambda stage_states, data, key: build_state(Solution.create(design), 0),
        report_metrics,
        run_round,
        is_finished=lambda state: int(state.round_count) >= _MAX_ROUND_COUNT,
        allows_bfloat16=False,
    )
