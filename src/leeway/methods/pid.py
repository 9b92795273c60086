"""The `pid` method: the loops, retuned on the identified plant (`leeway.baselines.pid`)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from leeway.baselines.pid import MAX_HISTORY, build_linear_law, build_setpoint_signals, tune_pid
from leeway.baselines.tuning import TuningProblem
from leeway.methods.base import Method, Policy
from leeway.methods.common.identified import (
    ClassicalSettings,
    DialBlend,
    IdentifiedProblem,
    PIDPolicy,
    build_design_stage,
    require_identified_plant,
)
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.control_law import ControlLaw
from leeway.training.normalization import Normalizer
from leeway.training.stage import Stage


@dataclass(frozen=True)
class PIDProblem(IdentifiedProblem):
    @cached_property
    def tuned_law(self) -> ControlLaw:
        return tune_pid(self.tuning)

    @property
    def has_tuned_settings(self) -> bool:
        return True

    def describe_controller(self) -> list[str]:
        unit = "s" if self.log.task.period else "periods"
        pairs = zip(self.tuned_law.loops, self.tuning.analysis.control_law.loops, strict=True)
        return super().describe_controller() + [
            f"Dial 1: {loop.describe(unit, 'unchanged' if loop is existing else 'tuned')}"
            for loop, existing in pairs
            if loop
        ]


class PIDState(NamedTuple):
    tuned: PIDPolicy
    blend: DialBlend


def build_problem(
    settings: ClassicalSettings, analysis: LogAnalysis, simulator: Simulator | None
) -> PIDProblem:
    require_identified_plant(analysis, "pid")
    log = analysis.log.with_history(max(MAX_HISTORY, analysis.control_law.history))
    tuning = TuningProblem(analysis, analysis.plant, settings.robustness)
    return PIDProblem(log, Normalizer.from_log(log, has_simulator=False), None, tuning)


def build_stages(settings: ClassicalSettings, problem: PIDProblem) -> list[Stage]:
    def design() -> PIDState:
        law, tuning = problem.tuned_law, problem.tuning
        signals, moves = build_setpoint_signals(tuning, law), build_linear_law(law, tuning.model)
        return PIDState(PIDPolicy.from_law(law), DialBlend.calibrate(problem, signals, moves))

    return [build_design_stage(design)]


def build_policy(state: PIDState) -> Policy:
    return lambda window, dial: state.blend(window, dial, state.tuned(window))


PID = Method(
    "pid",
    ClassicalSettings,
    {},
    build_stages,
    build_policy,
    has_dial=True,
    build_problem=build_problem,
    get_support=lambda state: state.blend.support,
)
