"""The default method on a task with constraints, previews or discrete actions.

Its first update is the training of `mpc` on that task. Each later one is a round of direct policy
search over what no linear planner has: factors on a move that depend on its size and its sign.
"""

from collections.abc import Callable

import numpy as np

from leeway.data.window import Window, get_preview
from leeway.errors import InputError
from leeway.methods.base import DerivationInputs, Overrides
from leeway.methods.common.identified import PIDPolicy
from leeway.methods.common.planning.stage import (
    PlanningProblem,
    build_planning_stage,
    choose_planning_history,
    has_clock_target,
)
from leeway.methods.leeway.settings import LeewaySettings
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.settings import Settings
from leeway.training.stage import Stage

_SETTING_NAMES = {*Settings.model_fields} - {"pretrain_fraction"} | {
    "dynamics",
    "history",
    "robustness",
}
_ROUND_COUNT = 2  # Chosen empirically.


class RefinedProblem(PlanningProblem):
    """A planning problem, with the classical baselines that its report compares with."""

    @property
    def has_pid_alternative(self) -> bool:
        """Whether retuning a PID can act on the reward: it has a tracking error, and no stages."""
        return bool(self.design.economics.is_tracked.any()) and not self.log.task.discrete_actions

    def build_linear_policy(self) -> Callable[[Window], np.ndarray]:
        """Return dial 1 of `linear_solution` in NumPy, before the actions' limits and values."""
        design, analysis = self.design, self.tuning.analysis
        planner = self.linear_solution.build_planner(design)
        existing = PIDPolicy.from_analysis(analysis)

        def compute_action(window: Window) -> np.ndarray:
            applied = window.applied[:, -1]
            features = design.predictor.compute_features(design.form, window, get_preview(window))
            action = applied + planner.compute_move(features, applied, np)
            if analysis.is_action_tunable.all():
                return action
            return np.where(analysis.is_action_tunable, action, existing(window, np))

        return compute_action


def is_suitable(inputs: DerivationInputs) -> bool:
    """Return whether a task without the planning keys should be planned too."""
    return has_clock_target(inputs.analysis.log.task) and inputs.overrides.keys() <= _SETTING_NAMES


def derive_settings(inputs: DerivationInputs) -> Overrides:
    """Return the settings for this log.

    Raises:
        InputError: If the task or a setting needs the neural model, which has none of the keys.
    """
    analysis, overrides, task = inputs.analysis, inputs.overrides, inputs.analysis.log.task
    if not (task.planning_keys or has_clock_target(task)):
        raise InputError(
            "dynamics = planning is for a task with constraints, a preview or discrete actions. "
            "Omit it."
        )
    path = next(iter(task.planning_keys.values()), "clock")
    if obstacle := analysis.structural_obstacle:
        cause = obstacle.partition(". ")[0].removesuffix(".")
        raise InputError(
            f"leeway honors the task key {path} only on an identified plant, which is not "
            f"possible: {cause}. Change that, or remove the key from the task."
        )
    names = overrides.keys() - _SETTING_NAMES
    if overrides.get("dynamics", "planning") != "planning":
        names = {"dynamics"}
    if names:
        setting = f"{LeewaySettings.get_aliases()[min(names)]} = {overrides[min(names)]}"
        raise InputError(f"{setting} cannot be used with the task key {path}. Omit one of the two.")
    history = choose_planning_history(analysis)
    if not analysis.is_action_tunable.any():
        return {"dynamics": "unidentified", "history": history, "steps": 1}
    return {"dynamics": "planning", "history": history, "steps": _ROUND_COUNT}


def build_problem(
    settings: LeewaySettings, analysis: LogAnalysis, simulator: Simulator | None
) -> PlanningProblem:
    if settings.history < (min_history := choose_planning_history(analysis)):
        raise InputError(
            f"history = {settings.history} is too short for dynamics = planning. Give at least "
            f"{min_history} rows, or omit it."
        )
    return RefinedProblem.from_analysis(analysis, settings.history, settings.robustness)


def build_stages(settings: LeewaySettings, problem: PlanningProblem) -> list[Stage]:
    return [build_planning_stage("improve", settings.steps, problem)]
