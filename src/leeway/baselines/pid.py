"""Tunes one PID for each loop, with feedforward, on the identified plant.

The search starts from Skogestad's SIMC rules at several closed-loop time constants, and from the
existing settings. It then maximizes the task's own reward in simulation.
"""

import math
from dataclasses import replace

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.objective import UNBOUNDED, Targets
from leeway.baselines.tuning import TuningProblem, maximize
from leeway.sysid.control_law import ControlLaw, PIDLoop
from leeway.sysid.control_law.pid import compute_derivative_taps, count_derivative_taps
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.transfer_function import (
    A0,
    A1,
    B0,
    B1,
    DELAY,
    compute_gain,
    estimate_settling_scale,
)

# All chosen empirically.
_MAX_FILTER_TIME = 6.0  # Periods.
MAX_HISTORY = count_derivative_taps(_MAX_FILTER_TIME) + 2  # Rows.
_DERIVATIVE_PER_FILTER_TIME = 4
_CLOSED_LOOP_RATIOS = 1, 2, 4, 10, 30, 100  # Time constants, relative to the dead time.
_STEP_SIZES = 0.7, 0.35, 0.17
_SIGNIFICANT_DIGITS = 3


def build_linear_law(law: ControlLaw, model: PlantModel) -> LinearLaw:
    """Return the moves of `law` on the channels of `LoopSignals`, with the targets as setpoints."""
    outputs, disturbances = model.outputs, model.inputs[len(law.loops) :]
    parameters, output_count = law.parameters, len(outputs)
    taps = compute_derivative_taps(
        parameters.filter_time, parameters.derivative_span, max(law.form.tap_count, 1)
    )
    derivatives = np.diff(taps * parameters.derivative_time[:, None], prepend=0, append=0)
    channel_count = 2 * output_count + len(disturbances) + len(law.loops)
    gains = np.zeros((derivatives.shape[1], channel_count, len(law.loops)))
    error_gains = np.zeros((output_count, len(law.loops)))
    for index, loop in enumerate(law.loops):
        if loop is None:
            continue
        output = outputs.index(loop.measurement)
        channels = [output, output_count + output]
        gains[:, channels, index] = np.outer(
            derivatives[index], [-1, loop.derivative_setpoint_weight]
        )
        gains[0, channels, index] += -1, loop.setpoint_weight
        gains[..., index] *= loop.gain
        error_gains[output, index] = loop.gain / parameters.integral_time[index]
        feedforward = [loop.feedforward.get(name, 0) for name in disturbances]
        gains[0, 2 * output_count : -len(law.loops), index] = feedforward
    return LinearLaw(gains, error_gains)


def tune_pid(problem: TuningProblem) -> ControlLaw:
    """Return the tuned controller. A loop whose response is not known keeps its settings."""
    existing, model = problem.analysis.control_law, problem.model
    task, action_count = existing.task, len(existing.loops)
    period, disturbances = task.period or 1, model.inputs[action_count:]
    if not (loops := _pair_loops(problem)):
        return existing
    indices = np.array([*loops], int)
    outputs = np.array([model.outputs.index(loop.measurement) for loop in loops.values()], int)
    responses = model.parameters[outputs, indices]
    delays = _estimate_effective_delays(responses)
    # The static feedforward that cancels each disturbance in every loop's measurement.
    gains = compute_gain(model.parameters[outputs])
    is_cancelable = model.is_identifiable[outputs, action_count:] & (
        (model.parameters[outputs, action_count:, A0] == 0) == (responses[:, [A0]] == 0)
    )
    feedforward = -np.linalg.pinv(gains[:, indices]) @ (gains[:, action_count:] * is_cancelable)

    def build_law(point: np.ndarray) -> ControlLaw:
        tuned = list(existing.loops)
        values = point.reshape(len(loops), -1)
        for row, (index, loop) in enumerate(loops.items()):
            log_gain, log_integral_time, derivative, weight, *feedforward_scales = values[row]
            derivative_time = max(derivative, 0) * delays[row] / 2
            tuned[index] = replace(
                loop,
                gain=_round_setting(math.copysign(math.exp(log_gain), loop.gain)),
                integral_time=_round_setting(period * math.exp(log_integral_time)),
                derivative_time=_round_setting(period * derivative_time),
                filter_time=_round_setting(
                    period * min(derivative_time / _DERIVATIVE_PER_FILTER_TIME, _MAX_FILTER_TIME)
                ),
                setpoint_weight=_round_setting(np.clip(1 - weight, 0, 1)),
                feedforward={
                    name: _round_setting(value)
                    for name, value in zip(
                        disturbances, feedforward[row] * feedforward_scales, strict=True
                    )
                    if value
                },
            )
        return replace(existing, loops=tuple(tuned))

    signals = build_setpoint_signals(
        problem, build_law(np.zeros(len(loops) * (4 + len(disturbances))))
    )

    def score(point: np.ndarray) -> float:
        return problem.score(signals, build_linear_law(build_law(point), model))

    starts = [_apply_simc_rule(responses, delays, ratio) for ratio in _CLOSED_LOOP_RATIOS]
    if all((loop := existing.loops[i]) and loop.has_integral for i in indices):
        parameters = existing.parameters
        starts.append(np.column_stack([abs(parameters.gain), parameters.integral_time])[indices])
    starts = np.pad(np.log(starts), ((0, 0), (0, 0), (0, 2 + len(disturbances))))
    # The second and the fourth keep the integral gain, and an integrator's damping.
    directions = np.eye(starts.shape[2])
    directions = np.vstack([[[1, 1] @ directions[:2], [1, -1] @ directions[:2]], directions])
    is_useful = np.column_stack([np.ones((len(loops), 6), bool), feedforward != 0])
    directions = np.kron(np.eye(len(loops)), directions)[is_useful.ravel()]
    return build_law(maximize(score, starts.reshape(len(starts), -1), directions, _STEP_SIZES)[0])


def _pair_loops(problem: TuningProblem) -> dict[int, PIDLoop]:
    """Return the loops to tune by action index, with their setpoints and directions.

    An action without an existing loop takes the free output with its largest relative gain.
    """
    existing, model, objective = problem.analysis.control_law, problem.model, problem.objective
    task, action_count = existing.task, len(existing.loops)
    gains = compute_gain(model.parameters[:, :action_count])
    is_usable = (model.is_usable | problem.analysis.best_plant.is_usable)[:, :action_count]
    pairs = {i: model.outputs.index(x.measurement) for i, x in enumerate(existing.loops) if x}
    scaled = gains * (task.high - task.low) * objective.weights[:, None] ** 0.5
    relative_gains = scaled * np.linalg.pinv(scaled).T * is_usable
    for flat_index in np.argsort(-relative_gains, axis=None):
        output, action = divmod(int(flat_index), action_count)
        is_free = action not in pairs and output not in pairs.values()
        if is_free and relative_gains[output, action] > 0:
            pairs[action] = output
    loops = {}
    for action, output in sorted(pairs.items()):
        if not (is_usable[output, action] and problem.analysis.is_action_tunable[action]):
            continue
        weights = objective.targets.weights[:, output]
        setpoint = [*task.signals][weights.argmax()] if weights.max() == 1 else None
        constant = float(objective.targets(problem.replay.readings)[:, output].mean())
        if (loop := existing.loops[action]) and not objective.weights[output]:
            setpoint, constant = loop.setpoint, loop.constant_setpoint
        loops[action] = PIDLoop(
            model.inputs[action],
            model.outputs[output],
            setpoint,
            np.sign(gains[output, action]),
            constant_setpoint=constant,
        )
    return loops


def build_setpoint_signals(problem: TuningProblem, law: ControlLaw) -> LoopSignals:
    """Return the channels in which each loop's target is its setpoint, as in a plain PID."""
    signals, names = problem.signals, np.array([*law.task.signals])
    weights, offset, low, high = (array.copy().astype(float) for array in signals.targets)
    for loop in filter(None, law.loops):
        output = problem.model.outputs.index(loop.measurement)
        weights[:, output] = names == loop.setpoint
        offset[output] = 0 if loop.setpoint else loop.constant_setpoint
        low[output], high[output] = -UNBOUNDED, UNBOUNDED
    return signals._replace(targets=Targets(weights, offset, low, high))


def _estimate_effective_delays(responses: np.ndarray) -> np.ndarray:
    """Return the dead times plus half of the smaller lag, the hold and any inverse response."""
    inverse_time = np.maximum(-responses[:, B1] / responses[:, B0], 0)
    return responses[:, DELAY] + 0.5 / responses[:, A1] + inverse_time


def _apply_simc_rule(responses: np.ndarray, delays: np.ndarray, ratio: float) -> np.ndarray:
    """Return [loops, 2], the magnitude of each PI's gain and its integral time in periods."""
    total_time = (1 + ratio) * delays
    lag = np.where(responses[:, A0] > 0, estimate_settling_scale(responses), np.inf)
    slope = abs(compute_gain(responses)) / np.where(np.isfinite(lag), lag, 1)
    return np.column_stack([1 / (slope * total_time), np.minimum(lag, 4 * total_time)])


def _round_setting(value: float) -> float:
    """Round to the digits that are printed, so that typing them in gives the same controller."""
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
