"""Simulates AutoLION's dial searches on a measured curve of return against dial."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from leeway.studies.config import SearchConfig
from leeway.studies.results import SearchResult
from leeway.studies.search_metrics import SearchMetrics, compute_search_metrics, normalize_rows
from leeway.tuning import STRATEGIES, parse_strategy_name
from leeway.tuning.store import Search
from leeway.tuning.strategy import Suggestion, Trial
from leeway.tuning.verdict_limits import VerdictLimits

METRIC_NAMES = ("R", "RUB", "MBR", "MOR", "total regret")  # See `SearchMetrics`.
# In trials. The paper states no budgets, so these are our own.
_REGRET_HORIZON, _SMALL_BUDGET = 50, 5


def simulate_searches(
    dials: Sequence[float],
    returns: Sequence[Sequence[float]],
    config: SearchConfig,
    seed: int,
    limits: VerdictLimits | None = None,
) -> list[SearchResult]:
    """Run each strategy with its default budget and with a small one, and average the metrics.

    Args:
        dials: The measured dials, in ascending order.
        returns: For each dial, the return of each of its episodes.
        config: The strategies, the episodes per trial and the number of repeats.
        seed: The seed from which each repeat's seed is derived.
        limits: The range and the forecast of a verdict. The paper's searches have none.

    Returns:
        One result for each number of episodes per trial and each strategy.
    """
    curve, results = _EmpiricalCurve(dials, returns, limits or VerdictLimits()), []
    repeat_seeds = np.random.SeedSequence(seed).generate_state(config.repeats).tolist()
    strategy_names = map(parse_strategy_name, config.strategies or STRATEGIES)
    for episodes, name in product(config.episodes, strategy_names):
        rows, default_budget = [], STRATEGIES[name].default_budget
        for repeat_seed in repeat_seeds:
            full, trial_count = curve.run_search(name, default_budget, episodes, repeat_seed)
            limited, _ = curve.run_search(name, _SMALL_BUDGET, episodes, repeat_seed)
            rows.append([full.final_return, limited.final_return, *full[1:], trial_count])
        means = (float(f"{mean:.6g}") for mean in np.mean(rows, axis=0))
        metrics = dict(zip([*METRIC_NAMES, "trials"], means, strict=True))
        results.append(SearchResult(strategy=name, episodes=episodes, measures=metrics))
    return results


def normalize_metrics(metrics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Min-max normalize each metric [curves, strategies] per curve, as in the paper's Figure 2.

    R and RUB share a scale, so that their difference shows the cost of the small budget.
    """
    returns = np.split(normalize_rows(np.hstack([metrics["R"], metrics["RUB"]])), 2, axis=1)
    regrets = [normalize_rows(metrics[name]) for name in METRIC_NAMES[2:]]
    return dict(zip(METRIC_NAMES, returns + regrets, strict=True))


class _EmpiricalCurve:
    """The distribution of returns at any dial, by interpolating the measured dials' quantiles."""

    def __init__(
        self, dials: Sequence[float], returns: Sequence[Sequence[float]], limits: VerdictLimits
    ) -> None:
        self._limits = limits
        self._dials, self._mean_returns = dials, np.array([np.mean(x) for x in returns])
        self._sorted_returns = [np.sort(x) for x in returns]

    def run_search(
        self, strategy_name: str, budget: int, episodes: int, seed: int
    ) -> tuple[SearchMetrics, int]:
        """Run one search, and return its metrics and its number of trials."""
        rng, trials = np.random.default_rng(seed), list[Trial]()

        def run_trial(suggestion: Suggestion) -> Trial:
            quantiles = rng.random(episodes)
            samples = np.array([x[(quantiles * len(x)).astype(int)] for x in self._sorted_returns])
            returns = np.array([np.interp(suggestion.dial, self._dials, x) for x in samples.T])
            standard_error = returns.std(ddof=1) / episodes**0.5 if episodes > 1 else None
            return Trial(suggestion.dial, returns.mean(), standard_error)

        search = Search(strategy=strategy_name, budget=budget, max_dial=1, seed=seed)
        with search.build_strategy(self._limits) as strategy:
            selected_dial = strategy.run_search(trials, run_trial).dial
        metrics = compute_search_metrics(
            [trial.dial for trial in trials],
            selected_dial,
            self._interpolate_mean_return,
            self._mean_returns.max(),
            _REGRET_HORIZON,
        )
        return metrics, len(trials)

    def _interpolate_mean_return(self, dials: np.ndarray) -> np.ndarray:
        return np.interp(dials, self._dials, self._mean_returns)
