"""The `mpc` method: offset-free linear MPC on the identified plant (`leeway.baselines.mpc`).

On a task with constraints, previews or discrete actions, it is `leeway.baselines.planning`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from leeway.baselines.linear_law import LoopSignals
from leeway.baselines.mpc import MPCTuner, QuadraticProgram
from leeway.baselines.mpc_design import choose_history
from leeway.baselines.tuning import TuningProblem
from leeway.data.window import Window
from leeway.methods.base import Method, Policy
from leeway.methods.common.identified import (
    ClassicalSettings,
    DialBlend,
    IdentifiedProblem,
    build_design_stage,
    require_identified_plant,
)
from leeway.methods.common.planning.stage import (
    PLANNING_KEYS,
    PlanningProblem,
    PlanningState,
    build_planning_stage,
    choose_planning_history,
    has_clock_target,
)
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.normalization import Normalizer
from leeway.training.stage import Stage


class MPCState(NamedTuple):
    signals: LoopSignals
    program: QuadraticProgram
    blend: DialBlend


def build_problem(
    settings: ClassicalSettings, analysis: LogAnalysis, simulator: Simulator | None
) -> IdentifiedProblem:
    require_identified_plant(analysis, "mpc")
    if analysis.log.task.planning_keys or has_clock_target(analysis.log.task):
        history = choose_planning_history(analysis)
        return PlanningProblem.from_analysis(analysis, history, settings.robustness)
    history = max(choose_history(analysis.plant.parameters), analysis.control_law.history)
    log = analysis.log.with_history(history)
    tuning = TuningProblem(analysis, analysis.plant, settings.robustness)
    return IdentifiedProblem(log, Normalizer.from_log(log, has_simulator=False), None, tuning)


def build_stages(settings: ClassicalSettings, problem: IdentifiedProblem) -> list[Stage]:
    if isinstance(problem, PlanningProblem):
        return [build_planning_stage("design", 1, problem)]

    def design() -> MPCState:
        tuner = MPCTuner(problem.tuning, problem.log.task.window_rows)
        tuning = tuner.best_tuning
        signals = tuner.build_signals(tuning)
        blend = DialBlend.calibrate(problem, signals, tuner.build_law(tuning))
        return MPCState(signals, tuner.build_program(tuning), blend)

    return [build_design_stage(design)]


def build_policy(state: MPCState | PlanningState) -> Policy:
    if isinstance(state, PlanningState):
        return state.select_action

    def select_action(window: Window, dial: Array) -> Array:
        move = state.program.solve(state.signals(window, jnp), jnp)
        return state.blend(window, dial, window.applied[:, -1] + move)

    return select_action


MPC = Method(
    "mpc",
    ClassicalSettings,
    {},
    build_stages,
    build_policy,
    has_dial=True,
    build_problem=build_problem,
    get_support=lambda state: state.blend.support,
    planning_keys=PLANNING_KEYS,
)
