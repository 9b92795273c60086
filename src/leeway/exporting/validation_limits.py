"""Derive each controller input's validation limits from the log and the task.

An input is a signal or an actuator readback. Every array here has one entry per input: the task's
signals, then its actions. `docs/guards.md` describes the checks that use these limits.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from leeway.data.log import Log
from leeway.data.signals import MIN_FAULT_CODE
from leeway.exporting.sensor_noise import SensorNoise, estimate_sensor_noise

# Plant units. Disables a limit; finite so that products with it stay finite in float32.
UNLIMITED = 1e18

# Values that transmitters, PLCs and historians commonly write for a fault. One row must decide
# here, so the list omits the readers' codes that are also plausible setpoints, such as 99.
_BYTE_CODE = 255  # Also a plausible setpoint.
_FAULT_CODES = (
    *(0, -1, -99, -99.9, -99.99, _BYTE_CODE, 999, -999, 999.9, -999.9, -999.25, 9999, -9999),
    *(32767, -32767, -32768, 65535, 99999, -99999, 999999, -999999, 2**31, -(2**31), 2**32),
)
_MAX_MAGNITUDE_RATIO = 10  # Times the largest logged or stated magnitude.
_LOGGED_RANGE_MARGIN = 0.25  # Of the logged span. Equals the margin of `SupportBounds`.
_STATED_RANGE_TOLERANCE = 0.01  # Of the stated span: a transmitter's calibration error.
_STATED_RANGE_NOISE_TOLERANCE = 5  # Noise standard deviations.
_READBACK_TOLERANCE = 0.03  # Of the actuator's travel. A 4-20 mA signal is valid up to 103%.
_MAX_FLAG_LEVELS, _MAX_FLAG_MAGNITUDE = 4, 10  # A flag has few values, all small integers.

# The terms of the jump limit. The factors were chosen on the built-in plants.
_MIN_STEP_FACTOR, _MAX_STEP_FACTOR = 2.0, 5.0  # Times the largest logged step.
_MIN_SPAN_FACTOR, _MAX_SPAN_FACTOR = 0.15, 0.5  # Of the logged span.
_LOAD_FRACTION = 0.15  # An unmeasured load equivalent to this fraction of each action's range.
_DISTURBANCE_SPAN_FACTOR = 1.25  # Of the logged span. Caps a disturbance's jump limit.
_GAIN_FACTOR = 2.0  # Safety factor on the estimated step per unit of an input.
_MAX_GAIN_LAG = 20  # Periods of dead time over which a gain is searched.
_MAX_GAIN_ROWS = 50_000  # Bounds the time spent on a long log.
_MIN_GAIN_Z_SCORE = 4  # Standard errors below which a regression slope counts as 0.
_MIN_FOLLOWER_CORRELATION = 0.7  # Between an action and the next value of an observation.
# An actuator is nearly shut within this fraction of the way from shut to its logged median.
_SHUTOFF_FRACTION = 0.25
# Of the distance from the logged range to the nearest fault code.
_CODE_JUMP_FRACTION, _CODE_RADIUS_FRACTION = 0.9, 0.25
_MAX_SPIKE_STEPS = 6  # Up to this many steps may be discarded as logged spikes.
_SPIKE_RATIO = 4  # Times the largest step that the next row does not reverse.


@dataclass(frozen=True)
class ValidationLimits:
    """In plant units. Each array has shape [inputs] unless another is given."""

    low: np.ndarray  # A value outside [low, high] is always a fault.
    high: np.ndarray
    codes: np.ndarray  # [codes, inputs]: fault codes within [low, high], padded with NaN.
    code_radius: np.ndarray  # A code is a real value if the last valid value was this close.
    # A value may drop to 0, as a flow does when its valve shuts, where the inputs times
    # `shutoff_weights`, of shape [inputs, inputs], exceed `shutoff_thresholds`.
    shutoff_weights: np.ndarray
    shutoff_thresholds: np.ndarray
    max_jump: np.ndarray  # The largest plausible step while the inputs are near `center`.
    max_window_jump: np.ndarray  # The same for any inputs, for calls without state.
    gains: np.ndarray  # [inputs, inputs]: the column's step per unit of the row's deviation.
    center: np.ndarray  # The middle of a signal's logged range; an action's median.
    normal_deviation: np.ndarray  # Values this close to `center` resemble the log.
    freeze_rows: np.ndarray  # Repeats at which a value is frozen, or UNLIMITED.
    benign_repeats: np.ndarray  # Repeats that do not yet suggest a freeze, or UNLIMITED.
    noise_std: np.ndarray
    may_settle: bool  # Whether a signal that is checked for a freeze may in fact be noise-free.
    saturation_low: np.ndarray  # Repeats count only within [saturation_low, saturation_high].
    saturation_high: np.ndarray


# Each export and the report need them, and a million rows take seconds.
_LIMITS_BY_LOG = WeakKeyDictionary[Log, ValidationLimits]()


def derive_validation_limits(log: Log) -> ValidationLimits:
    """Return limits that the log satisfies with a margin, for use in plant operation."""
    if log not in _LIMITS_BY_LOG:
        _LIMITS_BY_LOG[log] = _compute_limits(log)
    return _LIMITS_BY_LOG[log]


def _compute_limits(log: Log) -> ValidationLimits:
    task = log.task
    signal_count, observation_count = len(task.signals), len(task.observations)
    logged_min, logged_max = (
        np.append(signals, reduce(log.actions, axis=0)).astype(float)
        for signals, reduce in zip(log.reading_range, (np.min, np.max), strict=True)
    )
    span = logged_max - logged_min
    center = (logged_min + logged_max) / 2
    center[signal_count:] = np.median(log.actions, axis=0)
    input_count = len(center)
    is_readback = np.arange(input_count) >= signal_count
    is_flag = np.zeros(input_count, bool)
    is_flag[: task.measurement_count] = [
        _is_flag(column) for column in log.readings.T[: task.measurement_count]
    ]
    has_formula = np.zeros(input_count, bool)
    has_formula[:observation_count] = [bool(spec.next) for spec in task.observations.values()]

    noise = estimate_sensor_noise(log, exempt=(is_flag | has_formula)[: task.measurement_count])
    low, high = _derive_bounds(log, logged_min, logged_max, noise)

    max_step = np.zeros(input_count)
    max_step[: task.measurement_count] = [
        _find_max_step(log, index) for index in range(task.measurement_count)
    ]
    gains = _estimate_gains(log, max_step, center)
    max_jump = _derive_max_jump(log, max_step, span, gains)
    max_jump[is_flag] = UNLIMITED

    # Zero is a legitimate command, and a usual value of a flag or of a clipped formula.
    allows_zero = is_flag | has_formula | (np.arange(input_count) >= task.measurement_count)
    margin = np.where(is_readback, 0, _LOGGED_RANGE_MARGIN * span)
    stated_low, stated_high = _get_command_ranges(log)
    normal_low = np.minimum(logged_min - margin, stated_low)
    normal_high = np.maximum(logged_max + margin, stated_high)
    normal_low[is_flag] = np.minimum(normal_low[is_flag], -1)
    codes = np.array(_FAULT_CODES, float)[:, None]
    code_distance = np.maximum(normal_low - codes, codes - normal_high)
    is_code = (code_distance > 0) & (low <= codes) & (codes <= high) & ~(allows_zero & (codes == 0))
    is_code[codes[:, 0] == _BYTE_CODE, task.measurement_count : signal_count] = False
    nearest_code = np.where(is_code, code_distance + margin, UNLIMITED).min(axis=0)
    code_radius = (
        _CODE_RADIUS_FRACTION * nearest_code * (np.arange(input_count) < task.measurement_count)
    )

    # Without state, assume the largest deviations, but keep a jump to a code detectable.
    max_deviation = np.maximum(center - normal_low, normal_high - center)
    max_window_jump = np.minimum(
        max_jump + max_deviation @ gains, _CODE_JUMP_FRACTION * nearest_code
    )

    shutoff_weights, shutoff_thresholds = _derive_shutoff_rules(log)

    def pad_measured(values: np.ndarray, fill: float) -> np.ndarray:
        return np.append(values, np.full(input_count - task.measurement_count, fill))

    return ValidationLimits(
        low=low,
        high=high,
        codes=np.sort(np.where(is_code, codes, np.nan), axis=0)[: is_code.sum(axis=0).max()],
        code_radius=np.minimum(code_radius, max_jump),
        shutoff_weights=shutoff_weights * (max_jump < UNLIMITED),
        shutoff_thresholds=np.where(max_jump < UNLIMITED, shutoff_thresholds, 0),
        max_jump=max_jump,
        max_window_jump=np.maximum(max_window_jump, max_jump),
        gains=gains,
        center=center,
        normal_deviation=(0.5 + _LOGGED_RANGE_MARGIN) * span,
        freeze_rows=np.minimum(pad_measured(noise.freeze_rows, math.inf), UNLIMITED),
        benign_repeats=np.minimum(pad_measured(noise.benign_repeats, math.inf), UNLIMITED),
        noise_std=pad_measured(noise.std, 0),
        may_settle=bool((np.isfinite(noise.freeze_rows) & ~noise.is_white).any()),
        saturation_low=pad_measured(noise.saturation_low, -UNLIMITED),
        saturation_high=pad_measured(noise.saturation_high, UNLIMITED),
    )


def _is_flag(values: np.ndarray) -> bool:
    if np.abs(values).max() > _MAX_FLAG_MAGNITUDE or (values != values.round()).any():
        return False
    return len(np.unique(values)) <= _MAX_FLAG_LEVELS


def _get_command_ranges(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Return the stated ranges of setpoints and actions, and an empty range for other inputs."""
    task = log.task
    specs = [*task.setpoints.values(), *task.actions.values()]
    low = [math.inf] * task.measurement_count + [
        math.inf if x.min is None else x.min for x in specs
    ]
    high = [-math.inf] * task.measurement_count + [
        -math.inf if x.max is None else x.max for x in specs
    ]
    return np.array(low), np.array(high)


def _derive_bounds(
    log: Log, logged_min: np.ndarray, logged_max: np.ndarray, noise: SensorNoise
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest possible value of each input."""
    task = log.task
    specs = [*task.signals.values(), *task.actions.values()]
    stated = [max(abs(spec.min or 0), abs(spec.max or 0)) for spec in specs]
    magnitude = np.max([np.abs(logged_min), np.abs(logged_max), stated], axis=0)
    high = np.maximum(_MAX_MAGNITUDE_RATIO * magnitude, MIN_FAULT_CODE - 0.5)
    low = -high
    for index, (name, spec) in enumerate([*task.signals.items()][: task.measurement_count]):
        if not task.has_instrument_range(name):
            continue
        stated_min = logged_min[index] if spec.min is None else spec.min
        stated_max = logged_max[index] if spec.max is None else spec.max
        tolerance = max(
            _STATED_RANGE_TOLERANCE * (stated_max - stated_min),
            _STATED_RANGE_NOISE_TOLERANCE * noise.std[index],
        )
        if spec.min is not None:
            low[index] = spec.min - tolerance
        if spec.max is not None:
            high[index] = spec.max + tolerance
    # Action limits may be narrower than the actuator's travel, which includes 0.
    readbacks = slice(len(task.signals), None)
    travel_low = np.minimum(np.minimum(task.low, logged_min[readbacks]), 0)
    travel_high = np.maximum(np.maximum(task.high, logged_max[readbacks]), 0)
    tolerances = _READBACK_TOLERANCE * (travel_high - travel_low)
    low[readbacks], high[readbacks] = travel_low - tolerances, travel_high + tolerances
    return low, high


def _find_max_step(log: Log, index: int) -> float:
    """Return the largest one-period change of signal `index`, ignoring a few isolated spikes."""
    steps = log.next_readings[:, index] - log.readings[:, index]
    sizes = np.abs(steps)
    net_sizes = np.abs(steps + np.roll(steps, 1))
    persistent_sizes = np.minimum(sizes, np.minimum(net_sizes, np.roll(net_sizes, -1)))
    is_spike = sizes > _SPIKE_RATIO * persistent_sizes.max()
    if is_spike.sum() <= _MAX_SPIKE_STEPS:
        sizes = sizes[~is_spike]
    return float(sizes.max(initial=0))


def _estimate_gains(log: Log, max_step: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Bound each observation's one-period step per unit of each action and disturbance.

    Args:
        log: The training log.
        max_step: Shape [inputs]. Each measurement's largest logged step.
        center: Shape [inputs]. The values from which deviations are measured.

    Returns:
        Shape [inputs, inputs]. Rows index the input, and columns the observation.
    """
    task = log.task
    signal_count, observation_count = len(task.signals), len(task.observations)
    rows = slice(0, _MAX_GAIN_ROWS)
    signal_steps = (log.next_readings[rows] - log.readings[rows]).astype(float)
    disturbances = np.arange(observation_count, task.measurement_count)
    action_steps = log.actions[rows] - log.applied[rows]
    input_steps = np.column_stack([signal_steps[:, disturbances], action_steps])
    output_steps = signal_steps[:, :observation_count]
    lags = range(min(_MAX_GAIN_LAG, len(input_steps) - 1) + 1)
    projection = np.abs(
        [input_steps[: len(input_steps) - lag].T @ output_steps[lag:] for lag in lags]
    ).max(axis=0)
    input_norm = np.linalg.norm(input_steps, axis=0)[:, None]
    is_significant = projection > _MIN_GAIN_Z_SCORE * input_norm * output_steps.std(axis=0)
    slopes = np.zeros((len(center), observation_count))
    slopes[np.r_[disturbances, signal_count : len(center)]] = np.divide(
        projection, input_norm**2, np.zeros_like(projection), where=is_significant
    )

    # Feedback can hide a slope, so also attribute the largest step to the actions' deviations.
    # An action that the log never moved counts as moved by 1% of its range.
    deviation = np.abs(log.actions - center[signal_count:]).max(axis=0)
    deviation = np.maximum(deviation, 0.01 * (task.high - task.low))
    ratios = max_step[:observation_count] / deviation[:, None] / len(deviation)
    slopes[signal_count:] = np.maximum(slopes[signal_count:], ratios)

    gains = np.zeros((len(center), len(center)))
    gains[:, :observation_count] = _GAIN_FACTOR * slopes
    return gains


def _derive_shutoff_rules(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Return `shutoff_weights` and `shutoff_thresholds`, which are 0 for most inputs.

    An observation gets a rule if its next value is roughly linear in an action. The rule holds
    where that action is near the limit that lowers it, or where the linear fit is near 0.
    """
    task, signal_count = log.task, len(log.task.signals)
    observations = log.next_readings[:_MAX_GAIN_ROWS, : len(task.observations)].astype(float)
    actions = log.actions[:_MAX_GAIN_ROWS].astype(float)
    covariances = (actions - actions.mean(axis=0)).T @ observations / len(actions)
    stds = np.outer(actions.std(axis=0), observations.std(axis=0))
    correlations = np.abs(covariances) / np.where(stds > 0, stds, np.inf)
    weights = np.zeros((signal_count + len(task.actions),) * 2)
    thresholds = np.zeros(len(weights))
    for index in np.flatnonzero(correlations.max(axis=0) > _MIN_FOLLOWER_CORRELATION):
        action_index = correlations[:, index].argmax()
        action, mean = actions[:, action_index], observations[:, index].mean()
        slope = covariances[action_index, index] / action.var()
        direction = -1 if slope * mean > 0 else 1  # Of the action, toward a value of 0.
        limit = (task.low if direction < 0 else task.high)[action_index]
        shut_positions = np.array([limit, action.mean() - mean / slope])
        nearly_shut = shut_positions + _SHUTOFF_FRACTION * (np.median(action) - shut_positions)
        weights[signal_count + action_index, index] = direction
        thresholds[index] = (direction * nearly_shut).min()
    return weights, thresholds


def _derive_max_jump(
    log: Log, max_step: np.ndarray, span: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """Return each input's jump limit. Commands and constant signals have none."""
    task = log.task
    load_step = _LOAD_FRACTION * (task.high - task.low) @ gains[len(task.signals) :]
    logged_step = np.clip(
        _MAX_SPAN_FACTOR * span, _MIN_STEP_FACTOR * max_step, _MAX_STEP_FACTOR * max_step
    )
    max_jump = np.max([logged_step, _MIN_SPAN_FACTOR * span, load_step], axis=0)
    disturbances = slice(len(task.observations), task.measurement_count)
    max_jump[disturbances] = np.minimum(max_jump, _DISTURBANCE_SPAN_FACTOR * span)[disturbances]
    return np.where(max_step > 0, max_jump, UNLIMITED)
