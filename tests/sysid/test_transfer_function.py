"""Transfer functions, their FFT filters and static elements, against SciPy and closed forms."""

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, build_log
from scipy import signal

from leeway.sysid import transfer_function as tf
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.counterfactual import DeviationModel
from leeway.sysid.disturbance_model import estimate_autocovariance, estimate_white_noise
from leeway.sysid.segments import Segments, ZTransform
from leeway.sysid.stiction import Stiction, simulate_stiction

# Numerators and denominators in s, with time in periods.
SYSTEMS = {
    "lag": ([2], [10, 1]),
    "two lags": ([-3], [120, 26, 1]),
    "double lag": ([1], [64, 16, 1]),
    "inverse response": ([-12, 2], [120, 26, 1]),
    "underdamped": ([1], [100, 6, 1]),
    "integrator": ([0.1], [1, 0]),
    "integrator and lag": ([0.1], [8, 1, 0]),
}


def discretize(name, delay):
    """Return the parameters of a system behind a zero-order hold."""
    (numerator,), denominator, _ = signal.cont2discrete(SYSTEMS[name], 1)
    numerator, denominator = (np.r_[x, 0][:3] for x in (numerator, denominator))
    a0 = denominator.sum().round(14)
    return np.array([numerator.sum(), -numerator[2], delay, a0, 1 - denominator[2]])


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("delay", [0, 7, 2.25])
def test_step_response_matches_continuous_system(name, delay):
    times = np.arange(300.0)
    expected = np.interp(times - delay, times, signal.step(SYSTEMS[name], T=times)[1])
    actual = tf.compute_step_response(discretize(name, delay), len(times))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("name", SYSTEMS)
def test_gain_and_time_constant_match_continuous_system(name):
    (numerator, denominator), parameters = SYSTEMS[name], discretize(name, 3)
    gain = numerator[-1] / (denominator[-1] or denominator[-2])
    assert tf.compute_gain(parameters) == pytest.approx(gain)
    if denominator[-1]:
        times, response = signal.step(SYSTEMS[name], T=np.arange(0, 60, 0.05))
        expected = times[(response / gain >= 1 - np.exp(-1)).argmax()]
    else:
        expected = denominator[0] * (len(denominator) == 3)
    assert tf.compute_time_constant(parameters) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("name", SYSTEMS)
def test_fft_filter_and_difference_equation_match_lfilter(name):
    parameters, inputs = discretize(name, 2.25), np.random.default_rng(0).normal(size=200)
    expected = signal.lfilter(*tf.build_polynomials(parameters), inputs)
    transform = ZTransform(len(inputs))
    spectrum = tf.evaluate_transfer_function(parameters, transform) * transform.forward(inputs)
    np.testing.assert_allclose(transform.inverse(spectrum), expected, atol=1e-5)

    model = DeviationModel.from_parameters(parameters[None, None, None])
    state, outputs = model.init_state(), [0]
    for value in inputs[:-1]:
        state, output = model.step(state, np.array([[value]]))
        outputs.append(output.item())
    np.testing.assert_allclose(outputs, expected, atol=1e-10)


def test_jacobian_matches_central_differences():
    parameters, transform = discretize("inverse response", 2.25), ZTransform(64)
    after, before = (
        tf.evaluate_transfer_function(parameters + step * np.eye(5), transform)
        for step in (1e-6, -1e-6)
    )
    jacobian = tf.evaluate_jacobian(parameters, transform)
    np.testing.assert_allclose(jacobian, (after - before) / 2e-6, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("episode_length", [19, 20, 77, 1000])
def test_segments_are_contiguous_disjoint_and_within_episodes(episode_length):
    trajectory = SINGLE_LOOP.simulate(SINGLE_LOOP.sample_scenario(1130))
    log = build_log(*trajectory, SINGLE_LOOP.build_task(), episode_length)
    segments = Segments.from_log(log)
    if episode_length < 20:
        assert segments is None
        return
    rows = segments.rows[segments.is_fitted]
    assert len(set(rows)) == len(rows) > 0.8 * len(log)
    assert (np.diff(segments.rows)[segments.is_fitted[:, 1:]] == 1).all()
    assert (np.ptp(segments.rows // episode_length, axis=1) == 0).all()


def test_disturbance_statistics_match_moving_average_process():
    """The first output is a random walk plus noise. The second follows the walk 2 periods later."""
    count = 20_000
    steps, noise, own_steps = np.random.default_rng(0).normal(size=(3, count))
    increments = np.array([steps + 2 * np.diff(noise, prepend=0), np.roll(steps, 2) + own_steps])
    segments = Segments(np.arange(count)[None], np.ones((1, count), bool))
    noise_stds = estimate_white_noise(segments, increments[:, None])
    np.testing.assert_allclose(noise_stds**2, [4, 0], atol=0.15)
    expected = [[[9, 0], [0, 2]], [[-4, 0], [0, 0]], [[0, 0], [1, 0]], [[0, 0], [0, 0]]]
    actual = estimate_autocovariance(segments, increments[:, None], 4)
    np.testing.assert_allclose(actual, expected, atol=0.25)


def test_characteristic_matches_interpolation_and_inverts():
    curve = Characteristic.from_slopes(np.array([[1.0, 3]]), np.array([[0.5, 2, 1]]))
    values = np.linspace(-1, 5, 25)[:, None]
    expected = np.interp(values, [-1, 1, 3, 5], [0, 1, 5, 7])
    np.testing.assert_allclose(curve.apply(values), expected, atol=1e-12)
    np.testing.assert_allclose(curve.invert().apply(expected), values, atol=1e-12)
    np.testing.assert_allclose(curve.apply(curve.shift(values, 1.5)), expected + 1.5, atol=1e-12)


@pytest.mark.parametrize(
    ("slip_ratio", "expected"), [(1, [0, 0, 3, 3, 3, 0.5]), (0.25, [0, 0, 1.5, 1.5, 1.5, 1.5])]
)
def test_sticky_valve_moves_only_beyond_band(slip_ratio, expected):
    positions = simulate_stiction(np.array([[0, 1.5, 3, 3.4, 1.5, 0.5]]), 2, slip_ratio)
    assert positions[0].tolist() == expected


def test_stepped_lags_equal_demand_minus_simulated_position():
    moves = np.random.default_rng(0).normal(0, 0.01, (200, 2))
    stiction, lags = Stiction(np.array([0.02, 0]), np.array([0.25, 1])), [np.zeros(2)]
    for move in moves:
        lags.append(stiction.step_lags(lags[-1], move))
    np.testing.assert_allclose(lags[1:], stiction.compute_lags(moves), atol=1e-12)
    assert abs(np.array(lags)).max(axis=0) == pytest.approx([0.02, 0], abs=1e-3)
