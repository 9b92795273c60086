"""`leeway.tune` under the run's verdict."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy

import leeway
from leeway.runs.assessment import Assessment, ImprovementEstimate, ServiceComparison, Verdict
from leeway.tuning import STRATEGIES
from leeway.tuning.store import TuningRecord
from leeway.tuning.strategy import Trial
from leeway.tuning.verdict_limits import derive_limits

VERSION_1_RUN = Path(__file__).parents[1] / "stored/v1/run"
OBJECTIONS = [{"word": "cannot tell", "recommended_dial": None}, {"word": "worse"}]


def build_verdict(losing_dials=(), **changes):
    gains = [
        ImprovementEstimate(
            dial=dial, estimate=-0.1 if dial in losing_dials else dial, low=-1, high=1
        )
        for dial in np.linspace(0, 1, 11).round(1).tolist()
    ]
    fields = {"word": "cannot tell", "recommended_dial": 0, "reasons": ["A reason."]}
    return Verdict(**fields | changes, gains=gains)


def store_verdict(directory, **changes):
    assessment = Assessment.read(directory / "assessment.json")
    assessment.verdict = build_verdict(**changes)
    assessment.save(directory / "assessment.json")


@pytest.fixture
def directory(tmp_path):
    """A run on world2d with no trials."""
    ignore = shutil.ignore_patterns("tuning.json")
    return shutil.copytree(VERSION_1_RUN, tmp_path / "run", ignore=ignore)


def run_manual_loop(directory, **options):
    """Run the loop of docs/reference/tune.md on a score that rises with the dial."""
    leeway.tune(directory, **options)
    while not (step := leeway.tune(directory, ask=True)).done and not step.advised_against:
        leeway.tune(directory, tell=step.dial)
    return step


@pytest.mark.parametrize("objection", OBJECTIONS, ids=["do not deploy", "worse"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mode", [{"ask": True}, {"plant": "world2d"}], ids=["ask", "plant"])
def test_objection_proposes_no_trial(directory, objection, strategy, mode):
    store_verdict(directory, **objection)
    before = toy.read_files(directory)
    step = leeway.tune(directory, strategy=strategy, **mode)
    assert (step.advised_against, step.dial, step.trials) == (True, 0, 0)
    assert "--override-verdict" in step.reason
    assert toy.read_files(directory) == before


@pytest.mark.parametrize("objection", OBJECTIONS, ids=["do not deploy", "worse"])
@pytest.mark.parametrize("mode", ["--ask", "--plant world2d --budget 2"])
def test_objection_exits_with_2_until_overridden(run, directory, objection, mode):
    store_verdict(directory, **objection)
    status, output, errors = run(f"tune run {mode}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    status, output, _ = run(f"tune run {mode} --json")
    assert (status, json.loads(output)["advised_against"]) == (2, True)
    flags = ["--override-verdict", "", "--no-override-verdict"]
    assert [run(f"tune run {mode} {flag}")[0] for flag in flags] == [0, 0, 2]


def test_override_is_remembered_by_manual_loop(directory):
    assert run_manual_loop(directory).trials == 0
    step = run_manual_loop(directory, override_verdict=True)
    assert (step.dial, step.advised_against) == (1, False)
    assert "not to deploy" in step.reason
    assert leeway.tune(directory, plant="world2d").advised_against  # A separate search.


@pytest.mark.parametrize(
    "changes", [{"losing_dials": (0.5, 0.6)}, {"max_safe_dial": 0.4}], ids=["loss", "unsafe"]
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_stays_below_excluded_dials(directory, strategy, changes):
    store_verdict(directory, **changes)
    step = run_manual_loop(directory, strategy=strategy, budget=5)
    assert 0 < step.dial == max(trial.dial for trial in step.history) <= 0.4
    assert (step.verdict_max_dial, step.advised_against) == (0.4, False)
    assert "above 0.4" in step.reason


@pytest.mark.parametrize("slope", [1, -1])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_skips_losing_dials_below_recommended(strategy, slope):
    verdict = build_verdict(losing_dials=(0.1, 0.4), word="better", recommended_dial=0.6)
    limits, trials = derive_limits(verdict, is_overridden=False), []
    with STRATEGIES[strategy](14, limits.max_dial, 0, limits.min_positive_dial) as search:
        search.run_search(
            trials, lambda suggestion: Trial(suggestion.dial, slope * suggestion.dial)
        )
    assert min(trial.dial for trial in trials if trial.dial) >= 0.5


def test_plant_search_stays_below_max_safe_dial(directory):
    store_verdict(directory, max_safe_dial=0.2)
    step = leeway.tune(directory, plant="world2d", strategy="greedy", episodes=2, budget=2)
    assert [trial.dial for trial in step.history] == [0.2, 0.15]


def test_max_safe_dial_of_0_ends_after_baseline_until_overridden(directory):
    store_verdict(directory, max_safe_dial=0)
    step = run_manual_loop(directory)
    assert (step.dial, step.trials, step.done) == (0, 1, True)
    assert leeway.tune(directory, ask=True, override_verdict=True).dial > 0


def test_excluded_dial_is_recorded_but_not_chosen(directory):
    store_verdict(directory, max_safe_dial=0.3)
    for dial in (0, 0.2, 0.9):
        step = leeway.tune(directory, tell=dial, dial=dial)
    assert (step.trials, step.dial) == (3, 0.2)
    assert leeway.tune(directory, ask=True).dial <= 0.3
    assert "so far is 0.2." in leeway.report(directory).path.read_text("utf-8")
    assert leeway.tune(directory, override_verdict=True).dial == 0.9


def test_stored_ask_above_limit_is_withdrawn(tmp_path):
    directory = shutil.copytree(VERSION_1_RUN, tmp_path / "run")
    assert TuningRecord.read(directory / "tuning.json").searches[0].asked.dial == 0.6
    assert leeway.tune(directory, ask=True).dial == 0
    store_verdict(directory, max_safe_dial=0.4)
    assert leeway.tune(directory, ask=True).dial <= 0.4
    with pytest.raises(leeway.InputError, match="Name the dial"):
        leeway.tune(directory, tell=1.0)


@pytest.mark.parametrize(
    ("word", "expected_advice"),
    [("worse", "keep that one"), ("cannot tell", "only if its own saving"), ("better", None)],
)
def test_controller_in_service_is_named_unless_run_is_better(directory, word, expected_advice):
    comparison = ServiceComparison(word=word, dial=1, rows=900, estimate=0, low=-1, high=1)
    store_verdict(directory, word="better", recommended_dial=1, in_service=comparison)
    for mode in ({"ask": True}, {"stop": True, "override_verdict": True}):
        reason = leeway.tune(directory, **mode).reason
        assert expected_advice in reason if expected_advice else "in service" not in reason
