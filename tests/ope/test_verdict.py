"""The verdict: its decision rule on synthetic results, and off-policy evaluation end to end."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import toy
from linear_plant import SINGLE_LOOP

import leeway
from leeway.diagnostics import Finding
from leeway.ope.model_based import EvaluatorConfig, ModelBasedEvaluator, _select_held_out_segments
from leeway.ope.results import DIALS, DialRollouts, LoadTests, OPEResult, ValidationRollouts
from leeway.ope.verdict import add_settings_advice, decide_verdict
from leeway.runs.assessment import Assessment
from leeway.sysid.analysis import LogAnalysis

LOGGED_REWARD = -10


def make_result(
    improvements=0.5 * DIALS,
    model_std=0,
    validation_error=0,
    disagreement=0,
    failures=0,
    clone_loss=0,
    period_count=20,
    clone_deficit=0,
):
    """Return the results of 4 validation models, with 8 starts and 16 held-out segments.

    Improvements, errors and losses are fractions of the magnitude of `LOGGED_REWARD`.
    """

    def broadcast_dials(values):
        return np.zeros((len(DIALS), 4, 8)) + np.reshape(values, (-1, 1, 1))

    model_offsets = model_std * DIALS[:, None, None] * np.array([-1, -1, 1, 1])[:, None]
    rewards = LOGGED_REWARD * (1 - broadcast_dials(improvements) - model_offsets)
    logged = np.full(16, float(LOGGED_REWARD))
    replayed = np.tile(logged * (1 + validation_error), (4, 1))
    validation = ValidationRollouts(
        logged, replayed, replayed + LOGGED_REWARD * clone_loss, np.zeros((period_count, 1)), None
    )
    extremes = np.full((2, len(DIALS), 32, 2), 50.0)
    dial_rollouts = DialRollouts(
        rewards=rewards,
        disagreement=broadcast_dials(disagreement) ** 3,
        failures=broadcast_dials(failures),
        clipped=broadcast_dials(0),
        clone_deficits=np.full(8, -LOGGED_REWARD * clone_deficit),
        logged_failures=np.zeros(8, bool),
        extremes=extremes,
    )
    load_tests = LoadTests(
        2000, broadcast_dials(LOGGED_REWARD), broadcast_dials(0), extremes.copy()
    )
    return OPEResult(dial_rollouts, validation, load_tests, ["pump"], 20)


@pytest.mark.parametrize(
    ("result", "word", "dial"),
    [
        (make_result(), "better", 1),
        (make_result(np.minimum(DIALS, 0.3)), "better", 0.4),
        (make_result(disagreement=DIALS > 0.55), "better", 0.4),
        (make_result(failures=0.5 * (DIALS > 0.55)), "better", 0.4),
        (make_result(np.where(DIALS == 0.5, -0.1, DIALS)), "better", 0.3),
        (make_result(0.01 * DIALS), "cannot tell", 0),
        (make_result(model_std=0.5), "cannot tell", 0),
        (make_result(validation_error=0.5), "cannot tell", 0),
        (make_result(failures=DIALS), "cannot tell", 0),
        (make_result(period_count=5), "cannot tell", 0),
        (make_result(-DIALS), "worse", 0),
        (make_result(clone_loss=0.6), "cannot tell", None),
        (make_result(clone_deficit=0.6), "cannot tell", None),
        (make_result(failures=1 - 0.7 * DIALS), "cannot tell", None),
    ],
)
def test_verdict_and_recommended_dial_follow_decision_rule(toy_log, result, word, dial):
    verdict = decide_verdict(result, toy_log, [])
    assert (verdict.word, verdict.recommended_dial) == (word, dial)
    assert verdict.reasons[-1].startswith("What decided: ")


def test_failure_in_one_load_test_refuses_that_dial_and_higher_ones(toy_log):
    result = make_result()
    result.load_tests.failures[6, 0, 0] = 1
    verdict = decide_verdict(result, toy_log, [])
    assert (verdict.word, verdict.recommended_dial, verdict.max_safe_dial) == ("better", 0.4, 0.5)
    assert "Dials from 0.6 up are refused" in verdict.reasons[-2]


def test_failure_rate_within_sampling_error_of_dial_0_refuses_nothing(toy_log):
    result = make_result()
    result.load_tests.failures[:, :2] = 1
    result.load_tests.failures[6, 2, :2] = 1
    assert decide_verdict(result, toy_log, []).max_safe_dial is None


def test_drift_in_one_model_at_lowest_dial_prevents_better(toy_log):
    result = make_result()
    result.load_tests.rewards[1:, 0] *= 2
    verdict = decide_verdict(result, toy_log, [])
    assert (verdict.word, verdict.recommended_dial, verdict.max_safe_dial) == ("cannot tell", 0, 0)
    assert "below that of dial 0 by 25%" in verdict.reasons[0]


def test_constant_term_in_reward_does_not_mask_drift(toy_log):
    result = make_result()
    result.load_tests.rewards[1:] *= 3
    result.load_tests.rewards[:] += 1000
    assert (
        decide_verdict(result, replace(toy_log, rewards=toy_log.rewards + 1000), []).max_safe_dial
        == 0
    )


@pytest.mark.parametrize(
    ("task_keys", "side", "column", "first_index", "expected_reason"),
    [
        ({}, 1, 0, 4, "level would reach 200, outside its logged"),
        ({}, 0, 0, 4, "level would reach -100, outside its logged"),
        ({"reward": "recorded"}, 1, 1, 4, "the reward would reach 200"),
        ({}, 1, 1, 4, None),  # A reward formula does not indicate the plant's limits.
        ({"extrapolate": True}, 1, 0, 4, None),
        ({"failure": "level > 300"}, 1, 0, 4, None),
        ({}, 1, 0, 0, None),  # Like a totalizer, it leaves the range at dial 0 too.
    ],
)
def test_excursion_beyond_logged_range_refuses_dial(
    toy_log, task_keys, side, column, first_index, expected_reason
):
    task = leeway.Task(**toy.TASK.model_dump() | {"failure": None} | task_keys)
    result = make_result()
    result.dial_rollouts.extremes[side, first_index:, :, column] = (-100, 200)[side]
    verdict = decide_verdict(result, replace(toy_log, task=task), [])
    if expected_reason:
        assert (verdict.recommended_dial, verdict.max_safe_dial) == (0.2, 0.3)
        assert expected_reason in verdict.reasons[-2]
    else:
        assert (verdict.recommended_dial, verdict.max_safe_dial) == (1, None)


@pytest.mark.parametrize(
    ("reward_offset", "expected_text"),
    [
        (0, "dial 0's mean cost, 10 per period"),
        (30, "dial 0's mean reward, 20 per period"),
        (10, "dial 0 is near zero"),
    ],
)
def test_reason_states_reference_of_percentages(toy_log, reward_offset, expected_text):
    result = make_result()
    result.dial_rollouts.rewards[:] += reward_offset
    assert expected_text in decide_verdict(result, toy_log, []).reasons[0]


def test_reason_explains_interval_above_100_percent_of_cost(toy_log):
    for validation_error, is_explained in ((0, False), (0.2, True)):
        result = make_result(0.9 * DIALS, validation_error=validation_error)
        reason = decide_verdict(result, toy_log, []).reasons[0]
        assert ("not capped at +100%" in reason) == is_explained


def test_interval_widens_with_validation_error(toy_log):
    improvement = decide_verdict(make_result(validation_error=0.08), toy_log, []).gains[-1]
    assert (improvement.low, improvement.estimate, improvement.high) == pytest.approx(
        (0.4, 0.5, 0.6)
    )


@pytest.mark.parametrize(
    ("kind", "signal", "word", "dial"),
    [
        ("lopsided reward", None, "cannot tell", 0),
        ("rare moves", "pump", "cannot tell", 0),
        ("unexcited", "pump", "cannot tell", 0),
        ("unexcited", "uncorrected action", "better", 1),
        ("short", None, "cannot tell", None),
        ("no feedback", "pump", "better", 1),
    ],
)
def test_blocking_finding_prevents_better(toy_log, kind, signal, word, dial):
    verdict = decide_verdict(make_result(), toy_log, [Finding(kind, signal, "")])
    assert (verdict.word, verdict.recommended_dial) == (word, dial)


def test_clone_of_controller_that_read_other_samples_is_not_recommended(toy_log):
    result = make_result(0 * DIALS)
    assert decide_verdict(result, toy_log, []).recommended_dial == 0
    verdict = decide_verdict(result._replace(attenuated_actions=("pump",)), toy_log, [])
    assert verdict.recommended_dial is None and "reacts too weakly" in verdict.reasons[0]


def test_open_loop_step_test_has_no_recommended_dial(toy_log):
    step_log = replace(toy_log, actions=np.sort(toy_log.actions, axis=0).round())
    verdict = decide_verdict(make_result(), step_log, [Finding("no feedback", "pump", "")])
    assert (verdict.word, verdict.recommended_dial) == ("cannot tell", None)


@pytest.mark.parametrize("horizon", [1, 7, 20])
def test_held_out_segments_are_disjoint_and_within_episodes(toy_log, horizon):
    segments = _select_held_out_segments(toy_log, horizon, np.random.default_rng(0))
    assert segments.shape[1] == horizon
    assert len(np.unique(segments)) == segments.size <= len(toy_log) / 10
    assert not toy_log.ends[segments[:, :-1]].any()


def test_estimated_improvement_matches_toy_plant(dial_run):
    verdict = Assessment.read(dial_run.path / "assessment.json").verdict
    assert verdict.word == "better"
    for improvement in verdict.gains[5:]:
        cost = toy.compute_cost(toy.load_policy(dial_run, improvement.dial))
        expected = 1 - cost / toy.compute_cost(toy.compute_logged_action)
        assert improvement.estimate == pytest.approx(expected, abs=0.12)


class StubController:
    """The logged control law, plus the dial times `compute_correction(readings)`."""

    history, actions = 1, ("u",)

    def __init__(self, compute_correction):
        self.compute_correction = compute_correction

    def act_batch(self, readings, applied, dial):
        row = readings[:, -1]
        return [(1.5 - row[:, 0] / 2 + dial * self.compute_correction(row))[:, None]]


def evaluate_stub(step_y, compute_correction, has_missing_values=False, **task_overrides):
    """Return the verdict on a plant with a fast `x`, and a `y` from `step_y(y, u, row_index)`."""
    rng, rows, x, y = np.random.default_rng(0), [], 1, float("disturbances" not in task_overrides)
    for i in range(8000):
        u = 1.5 - x / 2 + rng.normal(0, 0.05)
        rows.append((i, np.nan if has_missing_values and i % 12 == 0 else x, y, u))
        x, y = 0.3 * x + 0.7 * u + rng.normal(0, 0.05), step_y(y, u, i)
    actions = {"u": {"min": -10, "max": 10}}
    task = leeway.Task(
        **{"time": "t", "observations": {"x": {}, "y": {}}} | task_overrides, actions=actions
    )
    log = leeway.read_log(pl.DataFrame(np.array(rows), ["t", "x", "y", "u"]), task)
    evaluator = ModelBasedEvaluator(
        LogAnalysis(log), 1, EvaluatorConfig(0, "float32", 0.05), lambda *progress: None
    )
    return decide_verdict(
        evaluator.evaluate_controller(StubController(compute_correction)), log, []
    )


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_slow_cost_beyond_logged_range_prevents_better(has_missing_values):
    def step_temperature(y, u, row_index):
        return 0.99 * y + 0.01 * u

    verdict = evaluate_stub(
        step_temperature, lambda row: 2, has_missing_values, horizon=300, reward="5 + x - 3 * y"
    )
    assert verdict.word != "better"


def test_loss_late_in_episode_gives_worse():
    signals = {"observations": {"x": {}}, "disturbances": {"y": {}}}
    verdict = evaluate_stub(
        lambda y, u, row_index: row_index > 700,
        lambda row: np.where(row[:, 1], -0.1, 0.1),
        reward="x",
        time_limit=8000,
        **signals,
    )
    assert verdict.word == "worse"


def make_one_step_log(failure):
    """Return one-step episodes in which `x` becomes `u`, and the plant fails above 3."""
    x, u = np.random.default_rng(0).uniform(0, 4, (2, 2000, 1))
    signals = {"observations": {"x": {}}, "actions": {"u": {"min": -10, "max": 10}}}
    task = leeway.Task(reward="x", failure=failure, time_limit=1, **signals)
    arrays = {"observations": x, "actions": u, "next_observations": u, "terminals": u[:, 0] > 3}
    return leeway.read_log(arrays, task)


def test_failure_in_last_period_of_rollout_is_counted():
    evaluator = ModelBasedEvaluator(
        LogAnalysis(make_one_step_log("x > 3")),
        1,
        EvaluatorConfig(0, "float32", 0.01),
        lambda *_: None,
    )
    failures = evaluator.evaluate_controller(StubController(lambda row: 5)).dial_rollouts.failures
    assert (failures[0].max(), failures[-1].min()) == (0, 1)


def test_pretrain_fraction_shortens_all_validation_stages():
    planned_steps = {}
    config = EvaluatorConfig(0, "float32", 0.01)
    ModelBasedEvaluator(
        LogAnalysis(make_one_step_log(None)),
        1,
        config,
        lambda stage, _, steps: planned_steps.update({stage: steps}),
    )
    assert planned_steps == {"validation twin": 20, "validation hazard": 30}


@pytest.mark.extended
def test_real_step_test_advises_against_deployment(public_data, request, tmp_path):
    (path,) = public_data.glob("logs/tclab/*1s.txt")
    task = request.config.rootpath / "examples/tclab.toml"
    run = leeway.train(path, task=task, steps=50, out=tmp_path)
    assert (run.verdict, run.recommended_dial) == ("cannot tell", None)
    assert "Do not deploy" in run.report.read_text()
    assert (tuning := leeway.tune(run, ask=True)).advised_against
    assert "not to deploy" in tuning.reason


MET_RULE, VIOLATED_RULE = "y0 <= 5", "y0 <= 0"  # In the log.


def decide_with_rates(rule, rates, improvements):
    task = SINGLE_LOOP.build_task(constraints={"limit": {"rule": rule}})
    result = make_result(improvements)._replace(violation_rates=rates[:, None])
    for extremes in (result.dial_rollouts.extremes, result.load_tests.extremes):
        extremes[:] = 0
    return decide_verdict(result, SINGLE_LOOP.record_log(task=task), [])


@pytest.mark.parametrize(
    ("rule", "rates", "improvements", "expected"),
    [
        (MET_RULE, 0 * DIALS, DIALS, ("better", 1, "is an improvement")),
        (MET_RULE, 0.015 * DIALS, DIALS, ("better", 0.6, "is an improvement")),
        (MET_RULE, 0.5 * DIALS, DIALS, ("cannot tell", 0, "violates a constraint too often")),
        (MET_RULE, 0 * DIALS, -DIALS, ("worse", 0, "clearly worse")),
        (
            VIOLATED_RULE,
            0.5 * (DIALS < 0.8),
            -0.1 * DIALS,
            ("better", 0.8, "cost of 8.0% in reward"),
        ),
        (
            VIOLATED_RULE,
            np.r_[[0.5] * 8, 0.009, 0.004, 0.001],
            -0.1 * DIALS,
            ("better", 0.9, "cost of 9.0% in reward"),
        ),
        (VIOLATED_RULE, 0.2 + 0 * DIALS, DIALS, ("better", 1, "is an improvement")),
        (
            VIOLATED_RULE,
            0.9 + 0 * DIALS,
            DIALS,
            ("cannot tell", 0, "violates a constraint too often"),
        ),
    ],
)
def test_better_needs_acceptable_violation_rates(rule, rates, improvements, expected):
    verdict = decide_with_rates(rule, rates, improvements)
    assert (verdict.word, verdict.recommended_dial) == expected[:2]
    assert expected[2] in verdict.reasons[-1]
    assert verdict.constraints[0].rates == rates.tolist()


def test_contradicted_loop_is_named_with_its_remedy(toy_log):
    result = make_result(clone_deficit=0.9)._replace(
        is_replay=True,
        unconfirmed_actions=("pump",),
        contradicted_actions=("pump",),
        law_differences=("pump: gain = 30 is stated, and the log gives 3.",),
    )
    verdict = decide_verdict(result, toy_log, [])
    assert verdict.recommended_dial is None and "gain = 30 is stated" in verdict.reasons[-2]
    assert "correct or remove" in verdict.reasons[-1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"max_safe_dial": 0.5}, "do not enter them"),
        ({"word": "cannot tell"}, "does not support entering them"),
        ({}, "improvement is +50.0%"),
    ],
)
def test_printed_settings_get_advice_of_dial_one(toy_log, changes, expected):
    verdict = decide_verdict(make_result(), toy_log, [])
    verdict = verdict.model_copy(update={"recommended_dial": 0.5} | changes)
    *_, advice, decision = add_settings_advice(verdict).reasons
    assert expected in advice and decision == verdict.reasons[-1]
