"""The transfer function from one input to one output: second order, with a zero and a dead time.

With the backshift operator w and the difference d = 1 - w, it is

    G = (b0 + b1 d) w^(1 + delay) / (d² + a1 w d + a0 w).

Every usual process model is a special case. a1 = 1 gives a first-order lag, a0 = 0 an integrator,
b1 / b0 < -1 an inverse response, and a1² < 4 a0 an underdamped one. The prediction error is nearly
linear in these parameters, unlike in a gain and a time constant, which are strongly correlated if
the plant is slow. A fractional delay interpolates linearly between whole periods.

An array of `parameters` has shape [..., 5], in the order of the indices below.
"""

from typing import NamedTuple

import numpy as np

from leeway.sysid.segments import ZTransform

B0, B1, DELAY, A0, A1 = range(5)
NO_RESPONSE = np.array([0.0, 0, 0, 1, 1])
MIN_RATE = 1e-5  # Per period. The bound on a1, which keeps the poles stable.

_RISE_FRACTION = 1 - np.exp(-1)  # Of the step response, after one time constant.


class Structure(NamedTuple):
    """Which parameters are estimated. The delay and b0 always are."""

    is_integrating: bool  # a0 = 0.
    has_second_pole: bool  # Otherwise a1 = 1.
    has_zero: bool  # Otherwise b1 = 0.

    @property
    def is_free(self) -> np.ndarray:
        """[5], a mask of the estimated parameters."""
        return np.array([True, self.has_zero, True, not self.is_integrating, self.has_second_pole])


def build_first_order_model(
    gain: float, delay: float, time_constant: float, is_integrating: bool
) -> np.ndarray:
    """Return [5], a lag with dead time, in series with an integrator if `is_integrating`.

    Times are in periods, and an integrator's gain is per period.
    """
    rate = max(-np.expm1(-1 / time_constant), MIN_RATE) if time_constant > 0 else 1
    return np.array([gain * rate, 0, delay, *((0, rate) if is_integrating else (rate, 1))], float)


def evaluate_transfer_function(parameters: np.ndarray, transform: ZTransform) -> np.ndarray:
    """Return G on the grid of `transform`, [..., frequencies]."""
    numerator, delay, _, denominator = _evaluate_factors(parameters, transform)
    return numerator * delay / denominator


def evaluate_jacobian(parameters: np.ndarray, transform: ZTransform) -> np.ndarray:
    """Return [5, frequencies], the derivatives of one G with respect to its `parameters`."""
    backshift = transform.backshift
    numerator, delay, whole_delay, denominator = _evaluate_factors(parameters, transform)
    by_gain = delay / denominator
    by_rate = -numerator * by_gain * backshift / denominator
    by_delay = numerator * whole_delay * (backshift - 1) / denominator
    return np.stack(
        [by_gain, by_gain * (1 - backshift), by_delay, by_rate, by_rate * (1 - backshift)]
    )


def _evaluate_factors(parameters: np.ndarray, transform: ZTransform) -> tuple[np.ndarray, ...]:
    """Return the numerator, the delay, its whole periods alone, and the denominator."""
    b0, b1, delay, a0, a1 = np.moveaxis(parameters, -1, 0)[..., None]
    backshift = transform.backshift
    difference = 1 - backshift
    whole_delay = np.exp((1 + np.floor(delay)) * transform.log_backshift)
    denominator = difference * (difference + a1 * backshift) + a0 * backshift
    return (
        b0 + b1 * difference,
        whole_delay * (1 - delay % 1 * difference),
        whole_delay,
        denominator,
    )


def compute_step_response(parameters: np.ndarray, length: int) -> np.ndarray:
    """Return [..., `length`], the response to a unit step at index 0, which starts at 0."""
    transform = ZTransform(length + int(parameters[..., DELAY].max(initial=0)) + 3)
    spectrum = evaluate_transfer_function(parameters, transform)
    return transform.inverse(spectrum).cumsum(axis=-1)[..., :length]


def compute_gain(parameters: np.ndarray) -> np.ndarray:
    """Return the steady-state gain or, for an integrator, the final slope per period."""
    a0 = parameters[..., A0]
    return parameters[..., B0] / np.where(a0 > 0, a0, parameters[..., A1])


def estimate_settling_scale(parameters: np.ndarray) -> np.ndarray:
    """Return the sum of the time constants in periods, or a bound on an oscillation's decay."""
    a0, a1 = parameters[..., A0], parameters[..., A1]
    return np.where(a0 > 0, np.maximum(a1 / np.maximum(a0, 1e-300), 2 / a1 - 2), 1 / a1 - 1)


def compute_time_constant(parameters: np.ndarray) -> np.ndarray:
    """Return the periods from the end of the dead time until 63% of the final value.

    For an integrator, it is the time constant of the lag beside it, and 0 if there is none.
    """
    b0, b1, _, a0, a1 = np.moveaxis(parameters, -1, 0)
    # The poles p and q solve z² - (2 - a0 - a1) z + 1 - a1 = 0.
    half_sum = 1 - (a0 + a1) / 2
    spread = np.sqrt(half_sum**2 - (1 - a1) + 1e-14 + 0j)
    p, q = (half_sum + spread + 1e-12)[..., None], (half_sum - spread + 1e-12)[..., None]
    times = (1 + estimate_settling_scale(parameters))[..., None] * np.geomspace(1e-3, 10, 200)
    # The unit step response is 1 + c p^t - (1 + c) q^t, with c from its value at t = 1.
    first_value = (a0 * (1 + b1 / np.where(b0 == 0, 1, b0)))[..., None]
    weight = (first_value - 1 + q) / (p - q)
    response = (1 + weight * p**times - (1 + weight) * q**times).real
    index = np.maximum((response >= _RISE_FRACTION).argmax(axis=-1), 1)[..., None]
    (t0, t1), (y0, y1) = (
        [np.take_along_axis(x, index - k, -1)[..., 0] for k in (1, 0)] for x in (times, response)
    )
    fraction = np.clip((_RISE_FRACTION - y0) / np.where(y1 > y0, y1 - y0, 1), 0, 1)
    lag = np.where(a1 < 1, -1 / np.log(np.clip(1 - a1, 1e-12, 1 - 1e-12)), 0)
    return np.where(a0 > 0, t0 + fraction * (t1 - t0), lag)


def replace_delay_with_zero(parameters: np.ndarray, fraction: np.ndarray | float) -> np.ndarray:
    """Return models in which an inverse response replaces `fraction` of the dead time.

    A first-order model gets the Padé approximation of that part. A second-order one has no room for
    its pole, and gets only the zero. One that has a zero is unchanged.
    """
    b0, b1, delay, a0, a1 = np.moveaxis(parameters, -1, 0)
    half = fraction * delay / 2 * (b1 == 0)
    lag = half * (a1 == 1)
    rate = 1 / (1 + lag)
    a1 = np.where(lag > 0, rate + a0 - rate * a0, a1)
    return np.stack(
        [b0 * rate, (b1 - half * b0) * rate, delay - half - lag, a0 * rate, a1], axis=-1
    )


def build_polynomials(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numerator and the denominator of one G, in ascending powers of w."""
    b0, b1, delay, a0, a1 = parameters
    numerator = np.convolve([b0 + b1, -b1], [1 - delay % 1, delay % 1])
    return np.pad(numerator, (1 + int(delay), 0)), np.array([1, a0 + a1 - 2, 1 - a1])
