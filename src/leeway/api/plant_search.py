"""Runs every trial of a dial search on a simulated plant."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from leeway.runtime.controller import Controller
from leeway.tuning.planning import store_plant_search
from leeway.tuning.store import Search, update_record
from leeway.tuning.strategy import EndCode, Suggestion, Trial
from leeway.tuning.verdict_limits import VerdictLimits


def run_plant_search(
    search: Search,
    limits: VerdictLimits,
    controller: Controller,
    record_path: Path,
    on_trial: Callable[[Trial], None],
) -> None:
    """Add trials to `search` until it ends, and save it in `record_path` after each one."""
    if search.ended:
        return
    with search.build_strategy(limits) as strategy:
        while not search.ended:
            suggestion = strategy.suggest_dial(search.trials)
            if suggestion.final:
                search.mark_ended(suggestion.code or EndCode.FINISHED, suggestion.reason)
            else:
                trial = _run_trial(search, controller, suggestion)
                search.trials = attribute_failures([*search.trials, trial])
                on_trial(search.trials[-1])
            update_record(record_path, controller.sha256, partial(store_plant_search, search))


def attribute_failures(trials: list[Trial]) -> list[Trial]:
    """Mark each trial with failed episodes as failed, unless an episode at dial 0 has failed too.

    The failures are then not due to the dial, and only the return counts them.
    """
    baseline_failures = [trial.failures for trial in trials if trial.dial == 0]
    is_baseline_safe = bool(baseline_failures) and not any(baseline_failures)
    return [replace(x, failed=bool(x.failures) and is_baseline_safe) for x in trials]


def _run_trial(search: Search, controller: Controller, suggestion: Suggestion) -> Trial:
    from leeway.api.plant_trial import simulate_trial  # The plants would slow down `ask`.

    assert search.plant is not None and search.episodes is not None
    seed = int(np.random.SeedSequence([search.seed, len(search.trials)]).generate_state(1)[0])
    point, violations = simulate_trial(
        controller, search.plant, suggestion.dial, search.episodes, seed
    )
    return Trial(
        suggestion.dial,
        point.mean_return,
        point.standard_error,
        failures=point.failures,
        reason=suggestion.reason,
        violations=violations,
    )
