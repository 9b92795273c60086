"""The logging controller: decentralized PID loops, and their tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import EpisodeWindow, Policy
from leeway.plants.field.dynamics import Channel, Channels
from leeway.plants.field.simulation import Process

_MAX_SENSITIVITY = 2.0  # The usual bound on the sensitivity peak: a gain margin of at least 2.
_DERIVATIVE_FILTER_RATIO = 8  # The derivative time over its filter time; typically 8 to 10.
_MIN_CLOSED_LOOP_TIME = 2.0  # Periods.
_MAX_SPEEDUP = 6  # The open-loop time constant over the fastest closed-loop one.
_MAX_DETUNING = 100
_MAX_ACTION_NOISE = 0.01  # The standard deviation that sensor noise may cause, in action ranges.
_UNIT_CIRCLE = np.exp(1j * np.geomspace(1e-5, np.pi, 400))


@dataclass(frozen=True)
class PidLoop:
    """One loop's parameters, in plant units and seconds.

    With setpoint r, measurement y and period T, the action is
    gain (setpoint_weight r - y + Σ (r - y) T / integral_time - derivative_time v) + constant,
    where v is the backward difference of y over T, through a first-order backward-Euler filter.
    """

    measurement: str
    setpoint: str
    action: str
    gain: float
    integral_time: float | None  # None for no integral action.
    derivative_time: float = 0
    filter_time: float = 0
    setpoint_weight: float = 1


def list_loop_names(task: Task) -> list[tuple[str, str, str]]:
    """Return the measurement, the setpoint and the action of each loop."""
    return list(zip(task.observations, task.setpoints, task.actions, strict=True))


def build_pid_policy(process: Process, loops: Sequence[PidLoop]) -> Policy:
    """Return the loops as a policy on two rows, whose state is the filtered derivative term.

    With integral action, the law is in velocity form, which has no windup. Otherwise it is in
    position form, with the resting actions as its bias.
    """
    period, count = process.task.period or 1, len(loops)
    low, high = process.task.low, process.task.high
    gain, weight = np.array([(x.gain, x.setpoint_weight) for x in loops]).T
    integral_rate = np.array([period / (x.integral_time or np.inf) for x in loops])
    decay = np.array([x.filter_time / (x.filter_time + period) for x in loops])
    derivative_gain = np.array([x.derivative_time / (x.filter_time + period) for x in loops])
    has_integral = integral_rate.all()

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        states = window.policy_states if isinstance(window, EpisodeWindow) else {}
        row = window.readings[:, -1]
        change, error = row - window.readings[:, -2], row[:, -count:] - row[:, :count]
        previous = states.get(compute_actions, 0)
        derivative = decay * previous + derivative_gain * change[:, :count]
        states[compute_actions] = derivative
        if has_integral:
            move = weight * change[:, -count:] - change[:, :count] + integral_rate * error
            actions = window.applied[:, -1] + gain * (move - derivative + previous)
        else:
            actions = process.resting_actions + gain * (error - derivative)
        return np.minimum(np.maximum(actions, low), high)

    return compute_actions


def _apply_simc_rule(
    channel: Channel, detuning: float, has_derivative: bool
) -> tuple[float, float, float]:
    """Return the parallel-form gain, integral time and derivative time of Skogestad's SIMC rule.

    The closed-loop time constant is `detuning` times the tightest one. Times are in periods.
    """
    lags = sorted(np.abs(channel.lags), reverse=True)
    delay = channel.dead_time + 0.5 + max(-channel.lead, 0)
    is_underdamped = bool(np.iscomplex(channel.lags).any())
    lag = 0.0 if channel.is_integrating else lags.pop(0)
    second_lag = lags.pop(0) if has_derivative and lags else 0.0
    if is_underdamped:  # The internal-model rule, whose integral time is 2 ζ / ω.
        natural_time, lag = lag, max(float(np.sum(channel.lags).real), 1)
        derivative_time, delay = second_lag * natural_time / lag, delay + sum(lags) / 2
    else:  # The half rule.
        half_lag = lags[0] / 2 if lags else 0
        lag, delay, derivative_time = lag + half_lag, delay + sum(lags) - half_lag, 0.0
    horizon = delay + detuning * max(delay, _MIN_CLOSED_LOOP_TIME, lag / _MAX_SPEEDUP)
    if channel.is_integrating:
        gain, integral_time = 1 / (channel.gain * horizon), 4 * horizon
    else:
        lag = lag if is_underdamped else max(lag, delay / 3)  # The improved SIMC rule's bound.
        gain, integral_time = lag / (channel.gain * horizon), min(lag, 4 * horizon)
    if is_underdamped:
        return gain, integral_time, derivative_time
    factor = 1 + second_lag / integral_time  # From the series form to the parallel form.
    return gain * factor, integral_time * factor, second_lag / factor


def _compute_sensitivity_peak(responses: np.ndarray, settings: np.ndarray) -> float:
    """Take [operating points, frequencies, loops, loops] and [loops, 3] from the SIMC rule."""
    gain, integral_time, derivative_time = settings.T
    difference = 1 - 1 / _UNIT_CIRCLE[:, None]
    derivative = derivative_time * difference
    controller = gain * (
        1
        + 1 / (integral_time * difference)
        + derivative / (1 + derivative / _DERIVATIVE_FILTER_RATIO)
    )
    return_difference = np.eye(len(settings)) + responses * controller[:, None]
    return float(1 / np.linalg.svd(return_difference, compute_uv=False).min())


def tune_loops(
    process: Process, detuning: float, has_derivative: bool, setpoint_weight: float
) -> tuple[tuple[PidLoop, ...], float]:
    """Return SIMC loops for the highest gain in the setpoint range, and the detuning they have.

    The detuning falls in small steps from a very sluggish value to `detuning`, and stops before the
    sensitivity peak at any operating point or the actions' noise passes its bound.
    """
    count, setpoints, period = process.loop_count, process.conditions.setpoints, process.task.period
    outputs = np.linspace(np.min(setpoints.low), np.max(setpoints.high), 9 if count == 1 else 1)
    models: list[Channels] = [process.dynamics.linearize(output) for output in outputs]
    responses = np.array(
        [
            [[x.compute_frequency_response(_UNIT_CIRCLE) for x in row[:count]] for row in model]
            for model in dict.fromkeys(models)
        ]
    ).transpose(0, 3, 1, 2)
    model = max(models, key=lambda x: abs(x[0][0].gain))
    bound = None
    for candidate in np.geomspace(_MAX_DETUNING, detuning, 24):
        trial = np.array(
            [_apply_simc_rule(model[i][i], candidate, has_derivative) for i in range(count)]
        )
        peak = _compute_sensitivity_peak(responses, trial)
        bound = bound or max(_MAX_SENSITIVITY, 1.1 * peak)
        gains, _, derivative_times = trial.T
        derivative_gains = derivative_times / (1 + derivative_times / _DERIVATIVE_FILTER_RATIO)
        noise = np.abs(gains) * (1 + derivative_gains) * process.conditions.noise_std[:count]
        if candidate < _MAX_DETUNING and (peak > bound or noise.max() > _MAX_ACTION_NOISE):
            break
        settings, detuning = trial, float(candidate)
    scales = process.action_spans / process.measurement_spans[:count]
    settings = settings * np.column_stack([scales, np.full((count, 2), period)])
    loops = tuple(
        PidLoop(*names, gain, ti, td, td / _DERIVATIVE_FILTER_RATIO, setpoint_weight)
        for names, (gain, ti, td) in zip(
            list_loop_names(process.task), settings.tolist(), strict=True
        )
    )
    return loops, detuning
