"""The figures of the field benchmark, from its result lines."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leeway.plants.field import NONLINEAR_FAMILIES, RECONSTRUCTIONS
from leeway.studies.markdown import format_table

LOGGED_PID, RECIPE = "pid", "recipe"
SECOND_SEED, ROUNDED_LOG = "seed1", "rounded"  # Variants of a method, after an @ in its name.
_MIN_RAMP_IMPROVEMENT = 0.05  # Of the logged cost. A share of a smaller improvement is noise.

Result = dict[str, Any]
Cases = dict[tuple[str, int], Result]  # By family and seed.
Figure = tuple[str, str, str]  # The name, the value and the target.


def read_results(paths: Iterable[Path]) -> dict[str, Cases]:
    """Return the lines by method and case. A later line replaces an earlier one."""
    results: dict[str, Cases] = {}
    for path in paths:
        for result in map(json.loads, path.read_text().splitlines()):
            results.setdefault(result["method"], {})[result["family"], result["seed"]] = result
    return results


def _list_cost_ratios(result: Result) -> np.ndarray:
    """Return the costs over the logging controller's: nominal, and then on each changed plant."""
    ratios = np.array([x["cost_ratio"] for x in (result["nominal"], *result["changed"].values())])
    return np.where(np.isnan(ratios), np.inf, ratios)  # The controller diverged.


def _format_geometric_mean(values: Sequence[Any]) -> str:
    """Leave out a ratio to a controller that diverged, which is 0 or not finite."""
    finite = [x for x in np.ravel(values) if 0 < x < np.inf]
    return f"{np.exp(np.log(finite).mean()):.2f}" if finite else "no cases"


def _format_share(flags: Iterable[Any]) -> str:
    values = [bool(x) for x in flags]
    return f"{np.mean(values):.0%} ({sum(values)} of {len(values)})" if values else "no cases"


def _divide_costs(
    cases: Cases, others: Cases, is_included: Callable[[str], bool] = lambda family: True
) -> list[np.ndarray]:
    return [
        _list_cost_ratios(result) / _list_cost_ratios(others[key])
        for key, result in cases.items()
        if key in others and key[0] not in RECONSTRUCTIONS and is_included(key[0])
    ]


def list_cost_figures(method: str, results: dict[str, Cases]) -> list[Figure]:
    """Return the costs of `method` at its recommended dials, against the other controllers'."""
    cases, recipe = results[method], results.get(RECIPE, {})
    ratios = _divide_costs(cases, recipe)
    nonlinear = _divide_costs(cases, recipe, lambda x: x in NONLINEAR_FAMILIES)
    linear = _divide_costs(cases, results.get("mpc", {}), lambda x: x not in NONLINEAR_FAMILIES)
    # A recipe that loses to the logging controller would not be deployed.
    deployable = {
        key: x if x["nominal"]["cost_ratio"] < 1 else results[LOGGED_PID][key]
        for key, x in recipe.items()
    }
    column = [x["nominal"]["cost_ratio"] for key, x in cases.items() if key[0] == "column"]
    mean = _format_geometric_mean
    figures = [
        (
            "Nominal cost at most 1.05 of the recipe's",
            _format_share(x[0] <= 1.05 for x in ratios),
            "90%",
        ),
        ("Cost over the recipe's, nominal", mean([x[0] for x in ratios]), "1 for mpc"),
        ("Cost over the recipe's, nominal and changed", mean(ratios), "0.8"),
        (
            "The same, with the logged PID where the recipe loses",
            mean(_divide_costs(cases, deployable)),
            "",
        ),
        ("Cost over the recipe's, nonlinear, nominal", mean([x[0] for x in nonlinear]), "0.5"),
        ("Cost over the recipe's, nonlinear, nominal and changed", mean(nonlinear), "0.5"),
        ("Cost over mpc's, linear, nominal", mean([x[0] for x in linear]), "1.05"),
        ("Cost over the logged PI's on the column", mean(column), "0.75"),
    ]
    for variant in (SECOND_SEED, ROUNDED_LOG):
        changes = [
            abs(x[0] - 1) for x in _divide_costs(results.get(f"{method}@{variant}", {}), cases)
        ]
        value = f"{max(changes):.0%} in {len(changes)} cases" if changes else "no cases"
        figures.append((f"Largest change of cost, @{variant}", value, "10%"))
    return figures


def _index_dials(result: Result) -> dict[float, Result]:
    return {x["dial"]: x for x in result.get("dials", [])}


def list_dial_figures(cases: Cases) -> list[Figure]:
    """Return how closely dial 0 matches the logging controller, and what dial 0.25 gains."""
    curves = {key: dials for key, x in cases.items() if 0.25 in (dials := _index_dials(x))}
    matches = {
        key: (abs(x[0]["cost_ratio"] - 1) <= 0.05, abs(x[0]["travel_ratio"] - 1) <= 0.15)
        for key, x in curves.items()
    }
    shares = []
    for dials in curves.values():
        improvements = {dial: dials[0]["cost_ratio"] - x["cost_ratio"] for dial, x in dials.items()}
        if (best := max(improvements.values())) >= _MIN_RAMP_IMPROVEMENT:
            shares.append(improvements[0.25] / best)
    emps = (all(x) for key, x in matches.items() if key[0] == "emps")
    return [
        (
            "Dial 0 within 5% of the logged cost",
            _format_share(x[0] for x in matches.values()),
            "100%",
        ),
        (
            "Dial 0 within 15% of the logged travel",
            _format_share(x[1] for x in matches.values()),
            "100%",
        ),
        ("Dial 0 within both on EMPS", _format_share(emps), "100%"),
        (
            "Dial 0.25 gives 20% to 60% of the best improvement",
            _format_share(0.2 <= x <= 0.6 for x in shares),
            "100%",
        ),
        ("Its median share", f"{np.median(shares):.0%}" if shares else "no cases", "20% to 60%"),
    ]


class _IntervalCheck(NamedTuple):
    is_recommended: bool
    has_effect: bool  # If not, the improvement over dial 0 is zero by construction.
    holds: bool  # For the improvement over dial 0, which is what the verdict states.
    holds_against_log: bool


def _check_intervals(result: Result) -> Iterator[_IntervalCheck]:
    costs = {dial: x["cost_ratio"] for dial, x in _index_dials(result).items()}
    for interval in result.get("intervals", []):
        dial, low, high = interval["dial"], interval["low"], interval["high"]
        if dial > 0:
            yield _IntervalCheck(
                dial == result["recommended_dial"],
                interval["estimate"] != 0 or costs[dial] != costs[0],
                low <= 1 - costs[dial] / costs[0] <= high,
                low <= 1 - costs[dial] <= high,
            )


def list_verdict_figures(cases: Cases, recipe: Cases) -> list[Figure]:
    """Return the error rates of the verdict `better`, and the coverage of the stated intervals."""
    better = {key: x for key, x in cases.items() if x.get("verdict") == "better"}
    best_ratios = {
        key: min((x["cost_ratio"] for x in result.get("dials", [])), default=1)
        for key, result in cases.items()
    }
    improvable = {key for key, ratio in best_ratios.items() if ratio <= 0.9}
    improvable_by_recipe = {key for key, x in recipe.items() if x["nominal"]["cost_ratio"] <= 0.9}
    checks = [check for result in cases.values() for check in _check_intervals(result)]
    effective = [x for x in checks if x.has_effect]
    share = _format_share
    return [
        ("Cases", str(len(cases)), "150"),
        ("Refused logs", share("refusal" in x for x in cases.values()), ""),
        (
            "`better`, and trips on the nominal plant",
            share(x["nominal"]["trips"] for x in better.values()),
            "0%",
        ),
        (
            "`better`, and trips on a changed plant",
            share(any(y["trips"] for y in x["changed"].values()) for x in better.values()),
            "",
        ),
        (
            "`better`, and no better",
            share(x["nominal"]["cost_ratio"] >= 1 for x in better.values()),
            "2%",
        ),
        ("`better` where some dial gains 10%", share(x in better for x in improvable), "80%"),
        (
            "`better` where some dial or the recipe gains 10%",
            share(x in better for x in improvable | (improvable_by_recipe & cases.keys())),
            "80%",
        ),
        (
            "Intervals that hold, where the dial changes the action",
            share(x.holds for x in effective),
            "90%",
        ),
        (
            "The same, at the recommended dial",
            share(x.holds for x in effective if x.is_recommended),
            "90%",
        ),
        (
            "Intervals that hold against the logged PID, at every dial above 0",
            share(x.holds_against_log for x in checks),
            "",
        ),
    ]


def _format_families(cases: Cases) -> str:
    groups: dict[str, list[Result]] = {}
    for (family, _), result in cases.items():
        groups.setdefault(family, []).append(result)
    rows = []
    for family, group in (groups | {"all": [*cases.values()]}).items():
        ratios = np.array([_list_cost_ratios(x) for x in group])
        rows.append(
            [
                family,
                str(len(group)),
                _format_geometric_mean(ratios[:, 0].tolist()),
                f"{ratios[:, 0].min():.2f} to {ratios[:, 0].max():.2f}",
                _format_geometric_mean(ratios[:, 1:].tolist()),
                _format_geometric_mean([max(x["nominal"]["travel_ratio"], 1e-3) for x in group]),
                str(sum(x["nominal"]["trips"] > 0 for x in group)),
                f"{np.median([x.get('training_seconds', 0) for x in group]):.1f}",
            ]
        )
    header = ["Family", "Cases", "Cost", "Range", "Changed plants", "Travel", "Cases that trip"]
    return format_table([*header, "Training, s"], rows)


def format_summary(results: dict[str, Cases]) -> str:
    """Return Markdown tables for each method. Means are geometric, of ratios to the logged PID."""
    sections = []
    for method, cases in results.items():
        if method == LOGGED_PID or "@" in method:
            continue
        sections += [f"## {method}", _format_families(cases)]
        if method != RECIPE:
            figures = list_cost_figures(method, results) + list_dial_figures(cases)
            figures += list_verdict_figures(cases, results.get(RECIPE, {}))
            sections.append(format_table(["Figure", "Value", "Target"], [[*x] for x in figures]))
    return "\n\n".join(sections)
