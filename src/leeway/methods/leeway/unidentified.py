"""The default method on a log that shows no action's effect, as at a constant setpoint.

Nothing can be learned from it, so every dial is the recovered controller, and nothing is trained.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from leeway.baselines.tuning import TuningProblem
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.methods.base import DerivationInputs, Overrides
from leeway.methods.common.identified import IdentifiedProblem, PIDPolicy, build_design_stage
from leeway.methods.leeway import identified
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.ood import SupportBounds
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.normalization import Normalizer
from leeway.training.stage import Stage

# With a neural model, for a controller that is no PID. Only its clone is then of use.
CLONE_ONLY_SETTINGS = {"steps": 1, "model_steps": 1}


class ExistingController(NamedTuple):
    policy: PIDPolicy
    support: SupportBounds

    def select_action(self, window: Window, dial: Array) -> Array:
        return self.policy(window)


def shows_no_effect(inputs: DerivationInputs) -> bool:
    """Return whether all actions move by feedback alone, and the user has left the defaults."""
    analysis = inputs.analysis
    if inputs.overrides or inputs.has_simulator or analysis.structural_obstacle:
        return False
    is_feedback = np.array([loop is not None for loop in analysis.control_law.loops])
    is_feedback |= np.ptp(analysis.log.actions, axis=0) == 0
    if not (is_feedback.all() or (is_feedback | analysis.excitation.is_confounded).all()):
        return False
    return not analysis.is_action_usable.any()


def is_suitable(inputs: DerivationInputs) -> bool:
    """Return whether the log shows no effect, and the recovered controller can be dial 0."""
    if not shows_no_effect(inputs):
        return False
    log, law = inputs.analysis.log, inputs.analysis.control_law
    if (log.task.history or law.history) < law.history:
        return False
    is_matched = law.is_usable.any() and law.is_usable[np.ptp(log.actions, axis=0) > 0].all()
    return bool(is_matched) or identified.is_suitable(inputs)


def derive_settings(inputs: DerivationInputs) -> Overrides:
    if inputs.overrides:
        raise InputError(
            "dynamics = unidentified is only derived from a log. Give identified or neural, or "
            "omit it."
        )
    analysis = inputs.analysis
    history = analysis.log.task.history or analysis.control_law.history
    return {"dynamics": "unidentified", "history": history, "steps": 1}


def build_problem(
    settings: LeewaySettings, analysis: LogAnalysis, simulator: Simulator | None
) -> IdentifiedProblem:
    log = analysis.log.with_history(settings.history)
    tuning = TuningProblem(analysis, analysis.best_plant)
    return IdentifiedProblem(log, Normalizer.from_log(log, has_simulator=False), None, tuning)


def build_stages(settings: LeewaySettings, problem: IdentifiedProblem) -> list[Stage]:
    def design() -> ExistingController:
        bounds = problem.normalizer.normalize_readings(np.array(problem.log.reading_range))
        policy = PIDPolicy.from_analysis(problem.tuning.analysis)
        return ExistingController(policy, SupportBounds(*bounds))

    return [build_design_stage(design)]
