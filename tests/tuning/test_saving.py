"""The error rate of the saving's interval over repeated analyses."""

import numpy as np
import pytest
from scipy.special import ndtri

from leeway.tuning.group_sequential import compute_nominal_probability
from leeway.tuning.saving import measure_saving
from leeway.tuning.strategy import Trial


def test_bounds_match_pocock_for_two_equal_groups():
    """Pocock's constant for two analyses at a one-sided level of 0.025 is 2.178."""
    first_share = 0.0147
    nominal = compute_nominal_probability((50, 50), (first_share, 0.025 - first_share))
    assert -ndtri(nominal) == pytest.approx(2.178, abs=0.005)


def test_bounds_spend_the_stated_probability_on_simulated_paths():
    counts, shares = (8, 16, 32, 64, 78, 78), (0.01,) * 6
    bounds = [-ndtri(compute_nominal_probability(counts[:n], shares[:n])) for n in range(1, 7)]
    sums = np.random.default_rng(0).normal(0, np.sqrt(counts), (200_000, 6)).cumsum(axis=1)
    is_exceeded = sums / np.sqrt(np.cumsum(counts)) > bounds
    assert is_exceeded.any(axis=1).mean() == pytest.approx(sum(shares), abs=0.002)


@pytest.mark.parametrize("trial_count", [1, 20, 21])
def test_interval_is_wider_than_that_of_one_fixed_test(trial_count):
    trials = [Trial(1, 0, 1, improvement=0, baseline=-1, pairs=64)] * trial_count
    assert 1.7 < measure_saving(trials, 1, None).high * trial_count**0.5 < 4.5
