"""How far the task's own cost could fall, from a coarse tuning of the linear MPC."""

from itertools import product

import numpy as np

from leeway.baselines.mpc import MPCTuner, MPCTuning
from leeway.baselines.pid import build_linear_law
from leeway.baselines.tuning import TuningProblem
from leeway.sysid.analysis import LogAnalysis

# A subset of the points that training searches, chosen for the time that it takes.
_OBSERVERS = (0.0, 0.0, 0.0), (1.0, 3.0, 0.0)
_MOVE_WEIGHT_DECADES = np.arange(-2.0, 5)


def estimate_cost_reduction(analysis: LogAnalysis) -> float | None:
    """Return the fraction of the existing controller's cost that a robust MPC would save.

    The cost is the negated reward, so it includes valve travel, and the MPC has feedforward from
    the measured disturbances. None means unknown: the log does not show the plant or the existing
    controller, or the reward is not a cost.
    """
    if analysis.structural_obstacle or not analysis.control_law.is_usable.all():
        return None
    if not (analysis.plant.is_action_usable.all() and analysis.is_action_tunable.any()):
        return None
    problem = TuningProblem(analysis, analysis.plant)
    tuner, signals = MPCTuner(problem), problem.signals
    existing = build_linear_law(analysis.control_law, problem.model)
    baseline = problem.predict_reward(signals, existing)
    if not (-np.inf < baseline < 0 and problem.objective.weights.any()):
        return None
    action_count, output_count = len(analysis.log.task.actions), signals.output_count
    laws = [
        tuner.build_law(
            MPCTuning(
                np.array(observer),
                np.full(action_count, decades),
                np.zeros(output_count),
                np.zeros(3 * output_count),
            )
        )
        for observer, decades in product(_OBSERVERS, _MOVE_WEIGHT_DECADES)
    ]
    best = max(laws, key=lambda law: problem.score(signals, law))
    return float(np.clip(1 - problem.predict_reward(signals, best) / baseline, 0, 1))
