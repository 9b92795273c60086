"""The default method on an identified plant.

1. `leeway.sysid` recovers the existing PID loops, which are dial 0, and identifies the plant's
   transfer functions and any static nonlinearity of its valves or measurements.
2. A linear MPC is tuned on that model, in the coordinates in which it is linear
   (`leeway.baselines`).
3. The `improve` stage (`policy_gradient`) trains a network that schedules the gains of that
   solution (`scheduled_policy`).

A simulator shows how much the plant's gain varies over the logged operating points. The domain
randomization is widened to cover that.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.baselines.mpc import MPCTuner
from leeway.baselines.mpc_design import choose_history, compute_response_times
from leeway.baselines.objective import TrackingObjective
from leeway.baselines.plant_changes import GAIN_CHANGE
from leeway.baselines.tuning import TuningProblem
from leeway.errors import InputError
from leeway.methods.base import DerivationInputs, Overrides
from leeway.methods.common.identified import DialBlend, IdentifiedProblem, convert_to_float32
from leeway.methods.leeway.policy_gradient import ReplayData, build_policy_gradient_stage
from leeway.methods.leeway.scheduled_policy import ScheduledPolicy
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.termination import has_unexplained_failures
from leeway.simulators.base import Simulator
from leeway.simulators.gain_variation import measure_gain_variation
from leeway.sysid.analysis import LogAnalysis
from leeway.training.normalization import Normalizer
from leeway.training.settings import Settings
from leeway.training.stage import Stage

# The settings that have an effect here. Giving any other selects the neural model.
_SETTING_NAMES = {*Settings.model_fields} - {"pretrain_fraction"} | {
    "dynamics",
    "hidden_sizes",
    "learning_rate",
    "robustness",
    "unroll_length",
    "use_soap",
}
# All chosen empirically.
_UNROLL_PER_RESPONSE_TIME, _UNROLL_RANGE = 4, (128, 400)  # Periods.
_TOTAL_UNROLL_LENGTH = 32_000  # Periods, over all updates.
_NETWORK_SETTINGS = {
    "batch_size": 32,
    "hidden_sizes": (32, 32),
    "learning_rate": 0.015,
    "use_soap": False,
}
# Of its range. An action whose values are all further apart is switched, which no PID resembles.
_MIN_SWITCHING_STEP = 0.05
_MAX_ROBUSTNESS_FACTOR = 2  # By which a simulator may widen the randomization.


@dataclass(frozen=True)
class ScheduledProblem(IdentifiedProblem):
    @cached_property
    def tuner(self) -> MPCTuner:
        return MPCTuner(self.tuning, self.log.task.window_rows)

    @cached_property
    def policy(self) -> ScheduledPolicy:
        return ScheduledPolicy.from_tuner(self.tuner)

    def build_dataset(self) -> ReplayData:
        return convert_to_float32(ReplayData.from_problem(self.tuning, self.policy))


def is_suitable(inputs: DerivationInputs) -> bool:
    """Return whether this model suits the training better than the neural one does."""
    analysis, log, task = inputs.analysis, inputs.analysis.log, inputs.analysis.log.task
    if inputs.overrides.keys() - _SETTING_NAMES or analysis.structural_obstacle:
        return False
    if task.history or task.setpoint_ranges or has_unexplained_failures(log):
        return False
    levels = [np.unique(column) for column in log.actions.T]
    is_constant = np.array([len(x) == 1 for x in levels])
    resolutions = np.array([np.diff(x).min(initial=np.inf) for x in levels])
    is_switched = resolutions > _MIN_SWITCHING_STEP * (task.high - task.low)
    law = analysis.control_law
    is_paired = np.array([loop is not None for loop in law.loops])
    is_pid = law.is_usable | (is_paired & ~is_switched)
    if not (is_pid.any() and is_pid[~is_constant].all()):
        return False  # Dial 0 needs a clone.
    if TrackingObjective.from_log(log, analysis.controlled_outputs).is_economic:
        return False
    if inputs.has_simulator and not analysis.is_action_usable.all():
        return False  # Only the simulator shows the effect of some action.
    return bool((analysis.is_action_usable == analysis.is_action_tunable).all())


def derive_settings(inputs: DerivationInputs) -> Overrides:
    """Return the settings that depend on the identified plant.

    Raises:
        InputError: If the user has asked for this model, and the task or a setting rules it out.
    """
    analysis = inputs.analysis
    if obstacle := analysis.structural_obstacle:
        raise InputError(f"dynamics = identified is not possible: {obstacle}")
    if names := inputs.overrides.keys() - _SETTING_NAMES - {"history"}:
        alias = LeewaySettings.get_aliases()[min(names)]
        raise InputError(f"{alias} has no effect with dynamics = identified; omit one of the two.")
    parameters = analysis.best_plant.parameters
    response_time = compute_response_times(parameters[:, : len(analysis.log.task.actions)]).max()
    length = 2 * int(np.clip(_UNROLL_PER_RESPONSE_TIME * response_time, *_UNROLL_RANGE) / 2)
    return _NETWORK_SETTINGS | {
        "dynamics": "identified",
        "history": max(choose_history(parameters), analysis.control_law.history),
        "unroll_length": length,
        "steps": _TOTAL_UNROLL_LENGTH // length if analysis.is_action_tunable.any() else 1,
    }


def build_problem(
    settings: LeewaySettings, analysis: LogAnalysis, simulator: Simulator | None
) -> ScheduledProblem:
    """Return the problem. `simulator` is dropped if its outputs do not follow its actions."""
    if settings.history < (min_history := analysis.control_law.history):
        raise InputError(
            f"history = {settings.history} is too short for dynamics = identified. Give at least "
            f"{min_history} rows, or omit it."
        )
    log, robustness = analysis.log.with_history(settings.history), settings.robustness
    if simulator:
        variation = measure_gain_variation(simulator, log, analysis.controlled_outputs)
        if variation is None:
            simulator = None
        else:
            robustness *= np.clip(variation / GAIN_CHANGE, 1, _MAX_ROBUSTNESS_FACTOR)
    tuning = TuningProblem(analysis, analysis.best_plant, robustness)
    return ScheduledProblem(log, Normalizer.from_log(log, has_simulator=False), simulator, tuning)


def build_stages(settings: LeewaySettings, problem: ScheduledProblem) -> list[Stage]:
    def design() -> tuple[ScheduledPolicy, DialBlend]:
        policy = problem.policy
        moves = policy.get_linear_solution(len(problem.log.task.actions))
        return convert_to_float32((policy, DialBlend.calibrate(problem, policy.signals, moves)))

    metrics = {"pass_share": 1.0} if problem.simulator else {}
    return [build_policy_gradient_stage(settings, problem.log.task, design, metrics)]
