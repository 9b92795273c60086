"""The attribution of failed episodes in a search on a simulated plant."""

from leeway.api.plant_search import attribute_failures
from leeway.tuning.strategy import Trial


def test_later_failure_at_dial_0_clears_earlier_failed_trial():
    trials = attribute_failures([Trial(0, 3400, failures=0), Trial(0.05, 3700, failures=1)])
    assert [trial.failed for trial in trials] == [False, True]
    trials = attribute_failures([*trials, Trial(0, 3350, failures=1)])
    assert not any(trial.failed for trial in trials)
