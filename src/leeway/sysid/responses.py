"""An identified model in an engineer's terms: each response's gain, dead time and time constant."""

from dataclasses import dataclass

import numpy as np

from leeway.data.log import Log
from leeway.sysid.plant_model import INTERVAL_QUANTILES, PlantModel, select_signals
from leeway.sysid.transfer_function import (
    A0,
    DELAY,
    compute_gain,
    compute_time_constant,
    estimate_settling_scale,
)

type Interval = tuple[float, float]

SETTLING_TIME_CONSTANTS = 4  # After which a first-order lag is within 2% of its final value.
# The samples share one model structure, but a lag that the log cannot resolve is fitted as dead
# time. These widen the intervals for that. They were chosen for coverage on seeds 0 to 13 of the
# field benchmark's development families.
_HIDDEN_LAG_PER_TIME_CONSTANT_ERROR = 2  # Both errors are half-widths of the sampled intervals.
_HIDDEN_LAG_PER_DEAD_TIME_ERROR = 4
_MAX_HIDDEN_LAG_FRACTION = 0.3  # Of the time constant.
_MAX_HIDDEN_DEAD_TIME_FRACTION = 0.15  # Of the dead time: the part that may be fitted as lag.
_TIME_CONSTANT_INFLATION = 2.5  # Of the distance to the sampled lower bound, on a log scale.


@dataclass(frozen=True)
class Response:
    """One input's effect on one output, in plant units and seconds (periods if the task has none).

    The intervals aim at 95% coverage, and apply only if `identifiable` is true.

    Attributes:
        input: An action or a disturbance.
        output: An observation.
        gain: Output units per input unit, and per second if `integrating`. It is 0 if the log shows
            no significant effect, and the times are then None.
        gain_interval: None if the log does not bound the gain.
        dead_time: The transport delay, without the delay of sampling.
        time_constant: From the end of the dead time to 63% of the final value or, if
            `integrating`, of the final slope.
        identifiable: Whether the log determines the gain's sign and size.
        usable: Whether it determines the start of the step response, which suffices for feedback.
    """

    input: str
    output: str
    gain: float
    gain_interval: Interval | None
    dead_time: float | None
    dead_time_interval: Interval | None
    time_constant: float | None
    time_constant_interval: Interval | None
    integrating: bool
    identifiable: bool
    usable: bool


def summarize_responses(model: PlantModel, log: Log) -> list[Response]:
    """Return the responses of `model`, which was identified from `log`, by output and input."""
    is_varying = np.ptp(select_signals(log, model.inputs), axis=0) > 0
    # The bound on an omitted response assumes the dynamics of another one of the same output.
    is_bounded = find_significant_responses(model).any(axis=1, keepdims=True) & is_varying
    is_bounded |= model.is_identifiable
    return [
        _summarize_response(model, index, log.task.period or 1, is_bounded[index])
        for index in np.ndindex(is_bounded.shape)
    ]


def find_significant_responses(model: PlantModel) -> np.ndarray:
    """Return [outputs, inputs], whether the model has a nonzero response."""
    return model.parameters[..., :DELAY].any(axis=-1)


def estimate_settling_times(parameters: np.ndarray) -> np.ndarray:
    """Return the periods until the step responses of `parameters`, [..., 5], or slopes settle."""
    lags = np.maximum(estimate_settling_scale(parameters), 1)
    return parameters[..., DELAY] + SETTLING_TIME_CONSTANTS * lags


def _summarize_response(
    model: PlantModel, index: tuple[int, ...], period: float, is_bounded: bool
) -> Response:
    parameters, samples = model.parameters[index], model.samples[:, *index]
    is_integrating = bool((samples[:, A0] == 0).all())
    gain_unit = 1 / period if is_integrating else 1
    dead_time = time_constant = dead_time_interval = time_constant_interval = None
    if parameters[:DELAY].any():
        lag = float(compute_time_constant(parameters))
        dead_time, time_constant = float(parameters[DELAY]) * period, lag * period
        dead_time_interval, time_constant_interval = (
            _convert_interval(x, period) for x in _estimate_time_intervals(parameters, samples)
        )
    gain_interval = _convert_interval(_compute_interval(compute_gain(samples)), gain_unit)
    return Response(
        input=model.inputs[index[1]],
        output=model.outputs[index[0]],
        gain=float(compute_gain(parameters)) * gain_unit,
        gain_interval=gain_interval if is_bounded else None,
        dead_time=dead_time,
        dead_time_interval=dead_time_interval,
        time_constant=time_constant,
        time_constant_interval=time_constant_interval,
        integrating=is_integrating,
        identifiable=bool(model.is_identifiable[index]),
        usable=bool(model.is_usable[index]),
    )


def _estimate_time_intervals(
    parameters: np.ndarray, samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intervals of the dead time and of the time constant, in periods.

    Args:
        parameters: [5].
        samples: [samples, 5].
    """
    delay, lag = parameters[DELAY], compute_time_constant(parameters)
    delays, lags = map(_compute_interval, (samples[:, DELAY], compute_time_constant(samples)))
    # An estimate at a bound of its parameters may lie outside the sampled interval.
    lags = np.array([min(lags[0], lag), max(lags[1], lag)])
    delay_error, lag_error = np.ptp(delays) / 2, np.ptp(lags) / 2
    hidden_lag = hidden_delay = 0
    if delay_error > 0:  # Otherwise the task states the dead time.
        hidden_lag = max(
            min(_HIDDEN_LAG_PER_TIME_CONSTANT_ERROR * lag_error, _MAX_HIDDEN_LAG_FRACTION * lag),
            _HIDDEN_LAG_PER_DEAD_TIME_ERROR * delay_error,
        )
        hidden_delay = min(lag_error, _MAX_HIDDEN_DEAD_TIME_FRACTION * delay)
    inflated_lags = lag * (lags / lag) ** _TIME_CONSTANT_INFLATION if lag > 0 else lags
    low, high = lags[0] - hidden_delay, lags[1] + min(hidden_lag, delays[1]) + delay_error
    return (
        np.array([max(delays[0] - hidden_lag, 0), delays[1] + hidden_delay]),
        np.array([max(min(low, inflated_lags[0]), 0), high]),
    )


def _compute_interval(samples: np.ndarray) -> np.ndarray:
    return np.quantile(samples, INTERVAL_QUANTILES)


def _convert_interval(interval: np.ndarray, unit: float) -> Interval:
    return float(interval[0] * unit), float(interval[1] * unit)
