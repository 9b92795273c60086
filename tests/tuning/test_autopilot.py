import re

import numpy as np
import pytest

from leeway.tuning.autopilot import Autopilot
from leeway.tuning.gaussian_process import sample_posterior
from leeway.tuning.strategy import Forecast, Trial

SHAPES = {
    "rising": ([0, 1], [0, 10]),
    "plateau": ([0, 0.3, 1], [0, 10, 10]),
    "abrupt drop": ([0, 0.5, 0.6, 1], [0, 10, -40, -40]),
    "late rise": ([0, 0.6, 0.75, 1], [0, 0, 10, 10]),
    "dip": ([0, 0.2, 0.4, 1], [0, -5, 0, 10]),
    "early dip": ([0, 0.1, 0.25, 0.5, 1], [0, -2, 0, 10, 10]),
    "late dip": ([0, 0.2, 0.35, 0.5, 0.8, 1], [0, 4, 2, 4, 10, 10]),
    "decline": ([0, 1], [0, -40]),
    "falling": ([0, 0.1, 1], [10, -20, -30]),
}


def run_autopilot(shape, noise=0.0, seed=0, scale=1.0, offset=0.0, has_error=True, **options):
    rng, trials = np.random.default_rng(seed), []

    def run_trial(suggestion):
        score = np.interp(suggestion.dial, *SHAPES[shape]) + rng.normal(0, noise)
        error = scale * noise if has_error else None
        return Trial(suggestion.dial, offset + scale * score, error, reason=suggestion.reason)

    return trials, Autopilot(**{"budget": 10} | options).run_search(trials, run_trial).dial


@pytest.mark.parametrize("has_error", [True, False])
@pytest.mark.parametrize("shape", ["rising", "plateau", "abrupt drop", "late rise", "falling"])
def test_selected_dial_is_near_optimum(shape, has_error):
    searches = [run_autopilot(shape, 0.3, seed, has_error=has_error) for seed in range(5)]
    assert np.mean([np.interp(choice, *SHAPES[shape]) for _, choice in searches]) > 7.5
    for trials, _ in searches:
        assert trials[0].dial == 0
        assert all(trial.reason and "\n" not in trial.reason for trial in trials)


def build_forecast(shape, recommended_dial):
    dials = np.linspace(0, 1, 11).round(1)
    return Forecast(
        (*dials.tolist(),), (*np.interp(dials, *SHAPES[shape]).tolist(),), recommended_dial
    )


@pytest.mark.parametrize("has_error", [True, False])
def test_flat_range_is_crossed_in_most_searches(has_error):
    choices = [run_autopilot("late rise", 0.3, seed, has_error=has_error)[1] for seed in range(20)]
    assert sum(choice >= 0.75 for choice in choices) >= 18


@pytest.mark.parametrize(("budget", "expected_step"), [(10, 0.3), (5, 0.35)])
def test_longest_step_depends_on_budget(budget, expected_step):
    dials = [trial.dial for trial in run_autopilot("rising", 0.05, budget=budget)[0]]
    assert np.diff(np.maximum.accumulate(dials)).max() == pytest.approx(expected_step)


def test_loss_probability_of_proposals_is_bounded():
    reasons = [x.reason for seed in range(5) for x in run_autopilot("abrupt drop", 1, seed)[0]]
    assert max(map(int, re.findall(r"(\d+)% chance", " ".join(reasons)))) <= 25


def test_long_first_step_is_not_described_as_small():
    suggestion = Autopilot(10, min_positive_dial=0.9).suggest_dial([Trial(0, -1)])
    assert suggestion.dial == 0.9 and "small" not in suggestion.reason


@pytest.mark.parametrize("has_error", [True, False])
@pytest.mark.parametrize("shape", ["early dip", "late dip"])
def test_shallow_dip_is_crossed_without_forecast(shape, has_error):
    choice = run_autopilot(shape, 0.05, offset=-50, has_error=has_error)[1]
    assert np.interp(choice, *SHAPES[shape]) > 9


@pytest.mark.parametrize(("offset", "expected_highest_dial"), [(-50, 0.15), (-5, 0.05)])
def test_growing_or_deep_loss_is_not_taken_for_dip(offset, expected_highest_dial):
    trials, choice = run_autopilot("decline", 0.05, offset=offset)
    assert (max(trial.dial for trial in trials), choice) == (expected_highest_dial, 0)


def test_forecast_skips_dip():
    trials, choice = run_autopilot("dip", 0.3, forecast=build_forecast("dip", 1.0))
    assert (choice, len(trials) <= 4) == (1, True)
    assert min(trial.dial for trial in trials[1:]) > 0.4


def test_trials_overrule_forecast_that_misses_drop():
    trials, choice = run_autopilot("abrupt drop", 0.3, forecast=build_forecast("rising", 1.0))
    assert max(trial.dial for trial in trials) == trials[1].dial == 0.8
    assert np.interp(choice, *SHAPES["abrupt drop"]) > 3


@pytest.mark.parametrize(("improvement", "is_proposed"), [(0.0, True), (-0.8, False)])
def test_paired_trials_move_to_recommended_dial_unless_loss_is_likely(improvement, is_proposed):
    forecast = Forecast((0, 0.5, 1), (0, 0.06, 0.07), 1.0)
    trial = Trial(0.5, improvement - 1, 0.1, improvement=improvement, baseline=-1, pairs=8)
    assert (Autopilot(10, forecast=forecast).suggest_dial([trial]).dial == 1) == is_proposed


def test_no_higher_dial_is_tried_after_drop():
    dials = [trial.dial for trial in run_autopilot("abrupt drop", 0.3)[0]]
    drop_index = next(i for i, dial in enumerate(dials) if dial >= 0.55)
    assert max(dials[drop_index:]) == dials[drop_index]


def test_search_stops_early_without_improvement():
    trials, choice = run_autopilot("falling", 0.3)
    assert (len(trials) <= 3, choice) == (True, 0)


def test_loss_with_unknown_noise_is_checked_before_higher_dial():
    trials = []
    noise = iter(np.random.default_rng(0).normal(0, 5, 10))
    Autopilot(10).run_search(
        trials, lambda x: Trial(x.dial, (-1000 if x.dial else -100) + next(noise))
    )
    assert max(trial.dial for trial in trials) == 0.05


def test_noise_increases_repeat_count():
    def count_repeats(noise):
        searches = [run_autopilot("plateau", noise, seed, budget=14)[0] for seed in range(5)]
        return sum(len(trials) - len({trial.dial for trial in trials}) for trials in searches)

    assert count_repeats(5) >= count_repeats(0.1) + 5


def test_dials_are_invariant_to_score_scale_and_offset():
    unscaled, scaled = (
        run_autopilot("abrupt drop", 0.5, **x)[0] for x in ({}, {"scale": 1e-3, "offset": -7.0})
    )
    assert [trial.dial for trial in unscaled] == [trial.dial for trial in scaled]


def test_proposal_is_at_most_halfway_to_failure():
    trials = [Trial(0, 0), Trial(0.2, 5), Trial(0.6, 20, failed=True)]
    assert Autopilot(10).suggest_dial(trials).dial <= 0.4


def test_equal_score_selects_dial_0():
    assert Autopilot(10).select_dial([Trial(0, 100), Trial(0.8, 100)]) == 0


def test_search_ends_after_two_failures_at_dial_0():
    failure = Trial(0, -5, failed=True)
    assert [Autopilot(10).suggest_dial([failure] * n).final for n in (1, 2)] == [False, True]
    assert Autopilot(10).suggest_dial([Trial(0, 1), failure, failure]).final


def test_posterior_fits_precise_trials_and_estimates_noise():
    dials = np.linspace(0, 1, 21)
    improvements = sample_posterior([Trial(0, 3, 0.01), Trial(0.5, 7, 0.01)], dials).improvements
    assert improvements[:, 10].mean() == pytest.approx(4, abs=0.01)
    assert improvements[:, 10].std() == pytest.approx(0.01 * 2**0.5, rel=0.1)
    assert improvements[:, 20].std() > 1

    noise = np.random.default_rng(0).normal(0, 2, 200)
    repeats = [Trial(i % 2 / 2, 4 * (i % 2) + x) for i, x in enumerate(noise)]
    assert sample_posterior(repeats, dials).noise_stds.mean() == pytest.approx(noise.std(), rel=0.1)
