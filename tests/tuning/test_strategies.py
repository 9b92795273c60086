import subprocess
import sys

import numpy as np
import pytest

from leeway.studies.search_metrics import compute_search_metrics, normalize_rows
from leeway.tuning import STRATEGIES
from leeway.tuning.strategy import Suggestion, Trial

DIALS = np.linspace(0, 1, 21)
# LION's published returns on the benchmark's global data set.
PUBLISHED_RETURNS = -np.ravel(
    [
        [65.0, 64.0, 63.8, 63.4, 62.6, 63.1, 62.5],
        [62.4, 62.3, 62.2, 62.3, 62.2, 62.5, 62.1],
        [62.1, 61.9, 62.1, 62.0, 62.1, 62.0, 62.0],
    ]
)


def interpolate_published_return(dial):
    return float(np.interp(dial, DIALS, PUBLISHED_RETURNS))


def run_search(name, score, budget=None, **options):
    trials = []
    with STRATEGIES[name](budget or STRATEGIES[name].default_budget, **options) as strategy:
        choice = strategy.run_search(
            trials, lambda suggestion: Trial(suggestion.dial, score(suggestion.dial))
        )
    return [trial.dial for trial in trials], choice.dial


@pytest.mark.parametrize(
    ("name", "expected_count", "expected_dial"),
    [("inc-con", 6, 0.2), ("inc-beh", 21, 0.75), ("greedy", 3, 0.95)],
)
def test_line_search_on_published_curve(name, expected_count, expected_dial):
    tried_dials, chosen = run_search(name, interpolate_published_return)
    assert (len(tried_dials), chosen) == (expected_count, expected_dial)


def test_scr_spaces_points_by_budget():
    assert run_search("scr", interpolate_published_return, budget=5) == (
        [0.5, 0.125, 0.375, 0.625, 0.875],
        0.875,
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_strategy_finds_peak_within_budget_and_range(name):
    tried_dials, choice = run_search(name, lambda dial: -((dial - 0.5) ** 2), max_dial=0.7)
    assert len(tried_dials) <= STRATEGIES[name].default_budget
    assert 0 <= min(tried_dials) <= max(tried_dials) <= 0.7
    assert choice == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("name", STRATEGIES)
def test_resumed_strategy_repeats_suggestion(name):
    tried_dials, _ = run_search(name, interpolate_published_return, budget=45, seed=3)
    earlier = [Trial(dial, interpolate_published_return(dial)) for dial in tried_dials[:-1]]
    with STRATEGIES[name](45, seed=3) as resumed:
        assert resumed.suggest_dial(earlier).dial == tried_dials[-1]


@pytest.mark.parametrize("name", STRATEGIES)
def test_selected_dial_is_below_failure(name):
    trials = [Trial(0, 0), Trial(0.2, 5), Trial(0.4, 99, failed=True), Trial(0.6, 50)]
    assert STRATEGIES[name](10).select_dial(trials) == 0.2


def test_line_search_stops_below_operator_reported_failure():
    trials = [Trial(0.1, -9, failed=True, asked=False), Trial(0, 1), Trial(0.05, 2)]
    assert STRATEGIES["inc-beh"](50).suggest_dial(trials) == Suggestion(
        0.05, "The plant failed at 0.1.", True
    )


def test_unfinished_ngopt_does_not_block_exit():
    program = (
        "from leeway.tuning import STRATEGIES\n"
        "with STRATEGIES['ngopt'](50) as s: print(s.suggest_dial([]).dial)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert process.stdout.strip() == b"0.5", process.stderr


def test_search_metrics_match_closed_form():
    def compute_true_return(dial):
        return np.interp(dial, [0, 0.5, 1], [10, 16, 4])

    # The trials earn 10, 16 and 4, and the choice 13.
    metrics = compute_search_metrics(
        [0, 0.5, 1], 0.25, compute_true_return, best_return=16, horizon=10
    )
    assert metrics == (13, 6 / 3, 18 / 3, 18 + 7 * 3)


def test_rows_are_normalized_independently():
    assert normalize_rows(np.array([[1.0, 3, 2], [7, 7, 7]])).tolist() == [[0, 1, 0.5], [0, 0, 0]]
