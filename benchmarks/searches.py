"""The eight dial searches on the curves that the studies measured, with and without a verdict.

Run `python -m benchmarks.searches`. The studies store each dial's mean return and the standard
error at dial 0, so an episode's return is simulated as that mean plus Gaussian noise. They store
no verdict for these curves, so `simulate_verdict` derives one from the curve itself.
"""

import json
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from scipy.special import ndtri

from leeway.runs.assessment import ImprovementEstimate, Verdict
from leeway.studies.config import SearchConfig, Study
from leeway.studies.jobs import plan_runs
from leeway.studies.markdown import format_table
from leeway.studies.results import read_results
from leeway.studies.searches import METRIC_NAMES, normalize_metrics, simulate_searches
from leeway.tuning import STRATEGIES
from leeway.tuning.verdict_limits import VerdictLimits, derive_limits

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks/results"
REPORTED_STUDY = "autolion_figures_1_2"
EPISODE_COUNT, REPEAT_COUNT = 10, 8
FIRST_SEED = 1000  # Development used lower seeds.
PEERS = [name for name in STRATEGIES if name != "autopilot"]
# The autopilot's variants, each with the `sees_drops` of its verdict. None means no verdict.
VARIANTS = {"no verdict": None, "verdict": True, "verdict blind to drops": False}
VERDICT_DIALS = np.linspace(0, 1, 11).round(1)
VERDICT_ERROR = 0.3  # See `simulate_verdict`.
NOISE_QUANTILES = ndtri((np.arange(200) + 0.5) / 200)

Metrics = dict[str, float]


class Curve(NamedTuple):
    dials: list[float]
    returns: np.ndarray  # [dials]: the mean return.
    episode_std: float


def read_curves(study_name: str) -> dict[str, Curve]:
    """Return the curves in a committed study's results, by the name of their run."""
    path, curves = ROOT / f"studies/{study_name}.toml", {}
    results = read_results(path.with_suffix(".jsonl"))
    for run in plan_runs(Study.load(path), path.parent):
        result = results[run.job.key]
        if result.curve:
            std = (result.cases["nominal"].error or 0) * run.job.protocol.episodes**0.5
            curves[run.name] = Curve(result.curve.dials, np.array(result.curve.returns), std)
    return curves


def simulate_verdict(curve: Curve, sees_drops: bool, rng: np.random.Generator) -> Verdict:
    """Return a verdict whose curve is the true one with a wrong scale and a smooth error.

    Args:
        curve: The truth.
        sees_drops: If false, the verdict's curve stays level wherever the true one falls.
        rng: Draws a log-normal scale with a standard deviation of `VERDICT_ERROR`, and a random
            walk whose standard deviation at dial 1 is that fraction of the best gain.
    """
    gains = np.interp(VERDICT_DIALS, curve.dials, curve.returns - curve.returns[0])
    size = max(gains.max(), 0.01 * np.ptp(gains))
    gains = (gains if sees_drops else np.maximum.accumulate(gains)) / size
    steps = rng.normal(0, VERDICT_ERROR * np.diff(VERDICT_DIALS) ** 0.5)
    estimates = gains * rng.lognormal(0, VERDICT_ERROR) + np.r_[0, steps.cumsum()]
    half_widths = VERDICT_ERROR * (abs(estimates) + 1.5 * VERDICT_DIALS**0.5)
    lows, highs = estimates - half_widths, estimates + half_widths
    best_index = np.where(lows > 0, estimates + lows, 0).argmax()
    return Verdict(
        word="better" if best_index else "cannot tell",
        recommended_dial=VERDICT_DIALS[best_index],
        reasons=[],
        gains=[
            ImprovementEstimate(dial=dial, estimate=estimate, low=low, high=high)
            for dial, estimate, low, high in zip(VERDICT_DIALS, estimates, lows, highs, strict=True)
        ],
    )


def measure_strategy(curve: Curve, name: str, sees_drops: bool | None, seeds: range) -> Metrics:
    """Return a strategy's mean metrics over `seeds`. Each seed has its own verdict and noise."""
    returns = np.add.outer(curve.returns, curve.episode_std * NOISE_QUANTILES).tolist()
    config, rows = SearchConfig(episodes=[EPISODE_COUNT], repeats=1, strategies=[name]), []
    for seed in seeds:
        limits = VerdictLimits()
        if sees_drops is not None:
            verdict = simulate_verdict(curve, sees_drops, np.random.default_rng(seed))
            limits = derive_limits(verdict, is_overridden=False)
        rows.append(simulate_searches(curve.dials, returns, config, seed, limits)[0].measures)
    return {key: float(f"{np.mean([row[key] for row in rows]):.6g}") for key in rows[0]}


def scale_metrics(rows: list[dict[str, Metrics]], variant: str) -> dict[str, np.ndarray]:
    """Return each metric as [curves, strategies], scaled across one variant and `PEERS`."""
    metrics = {
        key: np.array([[row[name][key] for name in [variant, *PEERS]] for row in rows])
        for key in [*METRIC_NAMES, "trials"]
    }
    return metrics | normalize_metrics(metrics)


def format_results(rows: list[dict[str, Metrics]], variant: str) -> str:
    """Return a table of the mean and its standard error over the curves."""
    metrics = scale_metrics(rows, variant)
    trial_counts = [f"{count:.1f}" for count in metrics.pop("trials").mean(axis=0)]
    columns = [
        [f"{x.mean():.3f} ± {x.std(ddof=1) / len(x) ** 0.5:.3f}" for x in values.T]
        for values in metrics.values()
    ]
    cells = zip(["autopilot", *PEERS], *columns, trial_counts, strict=True)
    return format_table([f"Scaled: {variant}", *METRIC_NAMES, "trials"], cells)


def main(
    study: Annotated[str, typer.Argument(description="A study with dials.")] = REPORTED_STUDY,
    peers: Annotated[bool, typer.Option(description="Also rerun AutoLION's seven.")] = True,
) -> None:
    """Simulate the searches, save each curve's metrics, and print the tables."""
    path = RESULTS_DIRECTORY / f"searches-{study}.jsonl"
    stored = {} if peers else dict(map(json.loads, path.read_text().splitlines()))
    for index, (name, curve) in enumerate(read_curves(study).items()):
        seeds = range(FIRST_SEED + index * REPEAT_COUNT, FIRST_SEED + (index + 1) * REPEAT_COUNT)
        if peers:
            stored[name] = {peer: measure_strategy(curve, peer, None, seeds) for peer in PEERS}
        for variant, sees_drops in VARIANTS.items():
            stored[name][variant] = measure_strategy(curve, "autopilot", sees_drops, seeds)
    path.write_text("".join(json.dumps(item) + "\n" for item in stored.items()))
    for variant in VARIANTS:
        print(format_results([*stored.values()], variant), end="\n\n")


if __name__ == "__main__":
    typer.run(main)
