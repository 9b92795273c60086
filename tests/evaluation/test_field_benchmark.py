import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import lsq_linear
from typer.testing import CliRunner

from benchmarks import field, field_summary
from benchmarks.peers import arx_mpc
from leeway.data.window import Window
from leeway.evaluation.collection import collect_log
from leeway.evaluation.sweeps import run_sweep
from leeway.plants.field import generate_case
from leeway.plants.field.scoring import score_logging_controller
from leeway.plants.registry import load_plant
from leeway.runs.assessment import ImprovementEstimate, Verdict


def test_box_qp_matches_bounded_least_squares():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(40, 10, 8)), 3 * rng.normal(size=(40, 10, 1))
    hessians, gradients, high = a.mT @ a, -(a.mT @ b), np.ones((40, 8))
    start = np.linalg.solve(hessians, -gradients)[..., 0]
    expected = [lsq_linear(x, y[:, 0], (-1, 1), "bvls").x for x, y in zip(a, b, strict=True)]
    solution = arx_mpc.solve_box_qp(hessians, gradients[..., 0], -high, high, start)
    np.testing.assert_allclose(solution, expected, atol=1e-8)


def test_arx_recovers_step_responses_from_exact_closed_loop_log():
    case = generate_case("column", 0)
    case = replace(case, historian=type(case.historian)())
    model = arx_mpc.fit_arx(case.record_log(6000))
    reflux_response = arx_mpc.predict_outputs(model, 2, 20)[:, 0]
    np.testing.assert_allclose(reflux_response, case.compute_step_responses(20)[..., 0], atol=1.5)


@pytest.mark.parametrize(("name", "max_ratio"), [("tanks", 0.3), ("exchanger", 0.35)])
def test_recipe_beats_pi_on_built_in_plant(name, max_ratio):
    plant = load_plant(name)
    log = collect_log(plant, plant.policies["pi"], 2, 10_000, 0, 0, 0)
    model = arx_mpc.fit_arx(log)
    policy = arx_mpc.build_mpc_policy(log, model, np.full(10, arx_mpc.MOVE_WEIGHTS[1]))
    mpc_return = run_sweep(plant, policy, model.order + 1, None, 10, 0).mean_return
    pi_return = run_sweep(plant, plant.policies["pi"], 2, None, 10, 0).mean_return
    assert mpc_return / pi_return < max_ratio


@pytest.fixture(scope="module")
def short_case():
    return replace(generate_case("inverse-response", 0), episode_length=150)


@pytest.mark.parametrize(("recommended_dial", "travel_ratio"), [(0.0, 1), (1.0, 0), (None, 1)])
def test_controller_is_scored_at_each_dial_and_deployed_at_recommended(
    short_case, recommended_dial, travel_ratio
):
    def step_batch(readings, applied, dials, state):  # The logged PI at dial 0, a hold at dial 1.
        moves = short_case.pid_policy(Window(readings, applied), None) - applied[:, -1]
        return applied[:, -1] + (1 - dials[:, None]) * moves, None, state

    gains = [ImprovementEstimate(dial=0.55, estimate=0, low=-1, high=1)]
    verdict = Verdict(word="better", recommended_dial=recommended_dial, reasons=[], gains=gains)
    controller = SimpleNamespace(history=2, step_batch=step_batch)
    baselines = score_logging_controller(short_case)
    result = field.evaluate_controller(short_case, controller, verdict, baselines)  # ty: ignore[invalid-argument-type]
    dials = {x["dial"]: x for x in result["dials"]}
    assert dials.keys() == {*field.DIALS, 0.55}
    assert (dials[0]["cost_ratio"], dials[1]["travel_ratio"]) == pytest.approx((1, 0))
    for deployed in (result["nominal"], *result["changed"].values()):
        assert deployed["travel_ratio"] == pytest.approx(travel_ratio)


def test_runner_resumes_and_reuses_cached_baselines(short_case, tmp_path, monkeypatch):
    log = short_case.record_log(1000)
    monkeypatch.setattr(field, "generate_case", lambda family, seed: short_case)
    monkeypatch.setattr(type(short_case), "record_log", lambda self: log)

    def run_benchmark(name):
        options = f"--families inverse-response --seeds 0 --cache-directory {tmp_path}"
        assert CliRunner().invoke(field.app, f"run {tmp_path / name} {options}").exit_code == 0
        return (tmp_path / name).read_text()

    text = run_benchmark("first.jsonl")
    assert [json.loads(x)["method"] for x in text.splitlines()] == ["pid", "recipe"]
    monkeypatch.setattr(field, "score_variants", None)
    monkeypatch.setattr(field, "score_logging_controller", lambda case: pytest.fail("not cached"))
    assert run_benchmark("first.jsonl") == run_benchmark("second.jsonl") == text


def build_result(cost, changed_cost, trips=0, **keys):
    nominal = {"cost_ratio": cost, "travel_ratio": 1, "trips": trips}
    return {"nominal": nominal, "changed": {"gain": nominal | {"cost_ratio": changed_cost}}, **keys}


def build_dial_result(costs, trips):
    dials = [{"dial": x, "cost_ratio": cost, "travel_ratio": 1.1} for x, cost in costs.items()]
    intervals = [{"dial": x, "estimate": 0.2, "low": 0.1, "high": 0.3} for x in costs]
    keys = {"verdict": "better", "recommended_dial": 1, "dials": dials, "intervals": intervals}
    return build_result(costs[1], costs[1], trips, **keys)


def test_summary_figures_match_arithmetic_on_two_cases():
    linear, nonlinear = ("2x2", 0), ("ph", 0)
    results = {
        "pid": {linear: build_result(1, 1), nonlinear: build_result(1, 1)},
        "recipe": {linear: build_result(0.5, 1), nonlinear: build_result(0.6, 2.4)},
        "mpc": {linear: build_result(0.4, 1)},
        "leeway": {
            linear: build_dial_result({0: 1, 0.25: 0.8, 1: 0.5}, trips=0),
            nonlinear: build_dial_result({0: 1.2, 0.25: 1.2, 1: 1.2}, trips=3),
        },
        "leeway@seed1": {linear: build_result(0.6, 1)},
    }
    summary = field_summary.format_summary(results).partition("## leeway")[2]
    for expected in (
        "at most 1.05 of the recipe's | 50% (1 of 2)",
        "the recipe's, nominal and changed | 0.84",  # (1 × 0.5 × 2 × 0.5) ** 0.25
        "nonlinear, nominal | 2.00",
        "linear, nominal | 1.25",
        "@seed1 | 20% in 1 cases",
        "5% of the logged cost | 50% (1 of 2)",
        "best improvement | 100% (1 of 1)",
        "trips on the nominal plant | 50% (1 of 2)",
        "and no better | 50% (1 of 2)",
        "where some dial gains 10% | 100% (1 of 1)",
        "dial above 0 | 25% (1 of 4)",
        "changes the action | 25% (1 of 4)",
    ):
        assert expected in summary
