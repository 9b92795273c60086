"""Open-loop step responses of an ARX fit, and the plant's time scale that they imply."""

import numpy as np

from leeway.models.features import FeatureSet
from leeway.models.residual import UNIT_ROOT_TOLERANCE
from leeway.sysid import least_squares

# All chosen empirically.
MAX_RESPONSE_TIME = 500  # Periods that are simulated.
_SETTLED_FRACTION = 0.8  # Of the peak response. A first-order lag needs 1.6 time constants.
_MIN_RESPONSE = 0.1  # Of an output's logged range. A smaller response is mostly fitting error.
_MAX_RESPONSE = 1e6  # Standard deviations. Keeps an unstable fit finite.


def estimate_response_time(features: FeatureSet, order: int) -> int:
    """Return the periods that a sustained action offset needs to take its effect.

    The logged reward cannot show this: a tight loop makes its autocorrelation short even on an
    integrator. For each output that the task depends on, the response counts as complete once it
    has nearly settled or, as on an integrator, has crossed the output's whole logged range.

    Args:
        features: The log's sample, with a history of at least `order` rows.
        order: Rows of readings and actions that the ARX fit reads.

    Returns:
        The slowest output's time, or 0 if no output responds.
    """
    task, normalizer = features.task, features.normalizer
    observation_count = len(task.observations)
    is_relevant = np.isin([*task.observations], [*task.reward_names, *task.failure_names])
    is_relevant = np.append(is_relevant, task.reward_column is not None)
    ranges = np.ptp(features.log.reading_range, axis=0) / normalizer.reading_std
    ranges = np.append(ranges[:observation_count], np.ptp(features.sample.reward))
    is_relevant &= ranges > 0
    responses = _simulate_step_responses(features, order)[..., is_relevant] / ranges[is_relevant]
    magnitudes = np.linalg.norm(responses, axis=1)  # [periods, outputs]
    peaks = magnitudes.max(axis=0)
    completion_times = 1 + (magnitudes >= np.minimum(_SETTLED_FRACTION * peaks, 1)).argmax(axis=0)
    return int(completion_times[peaks >= _MIN_RESPONSE].max(initial=0))


def _simulate_step_responses(features: FeatureSet, order: int) -> np.ndarray:
    """Return [periods, actions, observations + 1]: standardized observations, then the reward.

    Each action in turn is offset by its logged standard deviation.
    """
    task, normalizer, sample = features.task, features.normalizer, features.sample
    observation_count, signal_count = len(task.observations), len(task.signals)
    signals, lags = features.state_lag_index
    # In closed loop, the fit would attribute the action's effect to a setpoint.
    is_read = (
        (lags >= 0)
        & (lags < order)
        & ~np.isin(signals, range(task.measurement_count, signal_count))
    )
    inputs = least_squares.append_intercept(
        np.column_stack([sample.state[:, is_read], sample.action])
    )
    observations, next_observations = (
        normalizer.get_latest_readings(state, observation_count)
        for state in (sample.state, sample.next_state)
    )
    targets = np.column_stack([next_observations - observations, sample.reward])
    information = least_squares.compute_information_matrix(inputs)
    coefficients = np.linalg.solve(information, inputs.T @ targets)
    residual_sums = np.square(targets - inputs @ coefficients).sum(axis=0)
    for index in range(observation_count if order > 1 else 0):
        is_own_lag = np.pad(signals[is_read] == index, (0, len(task.actions) + 1))
        coefficients[:, index] = least_squares.constrain_unless_rejected(
            information,
            coefficients[None, :, index],
            1.0 * is_own_lag,
            UNIT_ROOT_TOLERANCE * residual_sums[index],
        )

    offsets = np.diag(features.action_std)
    readings = np.zeros((len(offsets), normalizer.history, signal_count))
    applied = np.zeros((len(offsets), normalizer.history, normalizer.applied_width))
    responses = np.zeros((MAX_RESPONSE_TIME, len(offsets), observation_count + 1))
    for response in responses:
        state = least_squares.stack_columns(readings, applied)
        response[:] = np.column_stack([state[:, is_read], offsets]) @ coefficients[:-1]
        response[:, :-1] += readings[:, -1, :observation_count]
        np.clip(response, -_MAX_RESPONSE, _MAX_RESPONSE, out=response)
        readings, applied = np.roll(readings, -1, axis=1), np.roll(applied, -1, axis=1)
        readings[:, -1, :observation_count] = response[:, :-1]
        applied[:, -1] = offsets[:, : normalizer.applied_width]
    return responses
