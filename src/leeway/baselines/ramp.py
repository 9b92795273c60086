"""Calibrates the dial, so that the improvement grows with it at a nearly even rate.

The action is the existing controller's plus a weight times the difference to the new controller's.
How the improvement depends on that weight differs widely between plants.
"""

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.linear_simulation import Leak
from leeway.baselines.pid import build_linear_law
from leeway.baselines.plant_changes import NOMINAL_PLANT_COUNT
from leeway.baselines.tuning import TuningProblem
from leeway.sysid.characteristic import Characteristic

# All chosen empirically.
_WEIGHTS = np.array([0, 0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1])
_DIALS = np.linspace(0, 1, 5)
_RAMP_EXPONENT = 1.7
_FRACTIONS = 1 - (1 - _DIALS) ** _RAMP_EXPONENT  # Of the improvement at dial 1.
_MIN_SLOPE = 0.02
_LOSS_TOLERANCE = 0.05  # Of the full improvement.
_MAX_BLEND_COST_RATIO = 3  # To the worse of the two controllers, on any changed plant.
_JUMP_WIDTH, _MAX_JUMP_DIAL = 1e-3, 0.5  # Dials.


def calibrate_ramp(problem: TuningProblem, signals: LoopSignals, law: LinearLaw) -> Characteristic:
    """Return the map from the dial to the weight of `law`."""
    model, action_count = problem.model, law.error_gains.shape[1]
    control_law = problem.analysis.control_law
    both = LinearLaw.concatenate([build_linear_law(control_law, model), law])
    is_positional = ~np.array(control_law.form.is_incremental)
    measurements = [loop.measurement if loop else "" for loop in control_law.loops]
    gains = (np.array(model.outputs)[:, None] == measurements) * control_law.parameters.gain

    def predict_costs(weight: float) -> np.ndarray:
        blend = both.combine(np.kron([[1 - weight], [weight]], np.eye(action_count)))
        rates = (1 - weight) * (is_positional & problem.analysis.is_action_tunable)
        return problem.predict_costs(signals, blend, Leak(rates, gains))

    costs = np.array([predict_costs(weight) for weight in _WEIGHTS])
    nominal = costs[:, :NOMINAL_PLANT_COUNT].mean(axis=1)
    is_fragile = (costs > _MAX_BLEND_COST_RATIO * costs[[0, -1]].max(axis=0)).any(axis=1)
    dials = weights = _DIALS
    if nominal[-1] < nominal[0] < np.inf:
        fractions = (nominal[0] - nominal) / (nominal[0] - nominal[-1])
        dials, weights = select_knots(np.where(is_fragile, -np.inf, fractions))
    slopes = np.maximum(np.diff(weights) / np.diff(dials), _MIN_SLOPE)
    slopes /= slopes @ np.diff(dials)
    return Characteristic(dials[None, 1:-1], np.diff(slopes)[None], slopes[:1], np.zeros(1))


def select_knots(fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the dials and the weights of the ramp's knots.

    A blend of two good controllers can oscillate, above all on a changed plant. The ramp then
    jumps over those weights.

    Args:
        fractions: The fraction of the full improvement at each of `_WEIGHTS`. It is -inf for a
            blend that oscillates.
    """
    losing = np.flatnonzero(fractions < -_LOSS_TOLERANCE)
    # One more weight is skipped on each side, since the true plant's range of them may be wider.
    first = min(losing[-1] + 2, len(_WEIGHTS) - 1) if losing.size else 0
    rising = np.maximum.accumulate(fractions[first:]) + 1e-9 * _WEIGHTS[first:]
    dials, weights = _DIALS.copy(), np.interp(_FRACTIONS, rising, _WEIGHTS[first:])
    if first:
        last = max(losing[0] - 2, 0)
        dial = 1 - (1 - np.clip(fractions[last], 0, 1)) ** (1 / _RAMP_EXPONENT)
        dials[1:3] = np.clip(dial, _JUMP_WIDTH, _MAX_JUMP_DIAL) + np.array([0, _JUMP_WIDTH])
        weights[1:3] = _WEIGHTS[last], _WEIGHTS[first]
    return dials, np.r_[0, weights[1:-1], 1]
