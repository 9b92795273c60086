"""The FFT simulation against a time-domain loop, and its stability test against polynomials."""

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, TWO_LOOPS, LinearPlant
from numpy.polynomial import polynomial

from leeway.baselines.linear_law import LinearLaw
from leeway.baselines.linear_simulation import LinearSimulation
from leeway.baselines.plant_changes import change_plants
from leeway.baselines.tuning import TuningProblem
from leeway.sysid.transfer_function import build_polynomials, compute_gain, compute_step_response


def build_problem(plant, scenario=None, task=None):
    analysis = plant.build_exact_analysis(plant.record_log(scenario, task))
    return TuningProblem(analysis, analysis.plant)


def build_simulation(plant, log):
    """Return the replay of `log` on `plant` alone, with no added load."""
    plants = plant.parameters[None, :, : plant.action_count]
    return LinearSimulation(log, plants, np.zeros((1, plant.action_count, len(log))))


def test_replay_matches_time_domain_loop_in_signals_and_rewards():
    plant, scenario = TWO_LOOPS, TWO_LOOPS.sample_scenario(600)
    task = plant.build_task(reward="-abs(y0 - r0) - abs(y1 - r1) - abs(change(u0) + change(feed))")
    problem = build_problem(plant, scenario, task)
    signals, gains = problem.signals, np.random.default_rng(0).normal(0, 0.03, (4, 7, 2))
    gains[0, :2] -= 0.3 * np.eye(2)
    law = LinearLaw(gains, np.array([[0.03, 0.01], [-0.01, 0.04]]))
    expected = plant.record_log(
        scenario, task, lambda window: window.applied[:, -1] + law(signals(window)), law.history
    )
    simulation = build_simulation(plant, problem.analysis.log)
    (actual,) = simulation.run(signals, law, 1)
    assert abs(expected.actions - simulation.log.actions).max() > 0.2
    for name in ("readings", "next_readings", "actions", "applied", "rewards"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)
    moves = simulation.filter_log(signals, law, actual)
    np.testing.assert_allclose(moves, expected.actions - expected.applied, atol=1e-4)


@pytest.mark.parametrize(
    "plant", [SINGLE_LOOP, LinearPlant([[2, 1.5], [1, 2]], [[10, 5], [8, 6]], [[4, 1], [0, 2]])]
)
def test_instability_matches_roots_of_characteristic_polynomial(plant):
    problem, count = build_problem(plant), plant.output_count
    simulation = build_simulation(plant, problem.analysis.log)
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(80):
        proportional, integral = rng.uniform(-0.2, 2, count), rng.uniform(-0.02, 0.3, count)
        gains = np.zeros((1, 3 * count, count))
        gains[0, :count] = -np.diag(proportional)
        (log,) = simulation.run(problem.signals, LinearLaw(gains, np.diag(integral)), 1)
        roots = compute_characteristic_polynomial(plant, proportional, integral).roots()
        radius = 1 / abs(roots).min()
        # A pole counts as unstable if it grows 1e7 times over the FFT's length, of 2048 rows.
        if not 1 < radius < 1.01:
            outcomes.append(radius < 1)
            assert (log is not None) == (radius < 1)
    assert 10 < sum(outcomes) < len(outcomes) - 10


def compute_characteristic_polynomial(plant, proportional, integral):
    """Return the numerator of det((1 - w) I + G C), in the backshift w, for one or two PI loops."""
    difference, entries = polynomial.Polynomial([1, -1]), {}
    for row, column in np.ndindex(plant.parameters.shape[:2]):
        polynomials = build_polynomials(plant.parameters[row, column])
        numerator, denominator = map(polynomial.Polynomial, polynomials)
        controller = proportional[column] * difference + integral[column]
        numerator = numerator * controller + int(row == column) * difference * denominator
        entries[row, column] = numerator, denominator
    if len(entries) == 1:
        return entries[0, 0][0]
    (a, a_poles), (b, b_poles), (c, c_poles), (d, d_poles) = entries.values()
    return a * d * b_poles * c_poles - b * c * a_poles * d_poles


def test_plant_changes_scale_gain_and_lag_and_keep_mean_delay():
    plants = LinearPlant([[2]], 40, 20).parameters[None].repeat(4, axis=0)
    changes = np.diag([0.3, 0.25, -0.25, 0.5])[:, None]
    changed = change_plants(plants, changes)
    gains = compute_gain(changed).ravel()
    np.testing.assert_allclose(gains, [2 * np.exp(0.3), 2, 2, 2])
    responses = compute_step_response(changed, 1000)[:, 0, 0] / gains[:, None]
    # The area above a unit step response is the dead time plus the lags, and half a period.
    expected = 0.5 + np.array([60, 24 * np.exp(0.25) - 4 + 40, 20 + 40 * np.exp(-0.25), 60])
    np.testing.assert_allclose((1 - responses).sum(axis=1), expected, atol=0.2)
    assert responses[3].min() < -0.02 and responses[:3].min() > -1e-6
