import re
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import contextmanager
from xml.etree import ElementTree

import lag_loop
import polars as pl
import pytest
import toy
from playwright.sync_api import sync_playwright

import leeway
from leeway.reporting.decision import choose_decision
from leeway.runs.assessment import Assessment, ServiceComparison, ViolationEstimate
from leeway.tuning.store import Search
from leeway.tuning.strategy import EndCode, Suggestion, Trial

MARKUP_TEXT = "<script>alert(1)</script> $\\bad{$ =1+1"


@pytest.fixture
def run(dial_run, tmp_path):
    return shutil.copytree(dial_run, tmp_path / "run")


@pytest.fixture(scope="module")
def trained_pid_run(tmp_path_factory):
    keys = {
        "reward": f"{lag_loop.TASK.reward} - 0.1 * abs(change(output)) - max(measurement - 1, 0)",
        "failure": "measurement > 5",
        "observations": {"measurement": {"unit": MARKUP_TEXT, "min": -10, "max": 10}},
    }
    task = leeway.Task(**lag_loop.TASK.model_dump() | keys)
    directory = tmp_path_factory.mktemp("pid")
    return leeway.train(lag_loop.make_table(), task=task, method="pid", out=directory)


@pytest.fixture
def pid_run(trained_pid_run, tmp_path):
    return shutil.copytree(trained_pid_run.path, tmp_path / "run")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("install Chromium to test the report in a browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def open_page(browser, path, width=1000):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for event_name in ("request", "dialog", "console", "pageerror"):
        page.on(event_name, lambda event: events.append(getattr(event, "url", event)))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    assert all(page.eval_on_selector_all("img", "images => images.map(x => x.naturalWidth)"))
    return page


def test_neural_report_starts_with_decision_and_makes_no_requests(browser, run):
    leeway.tune(run, tell=-5.0, dial=0)
    leeway.tune(run, tell=-9.0, dial=0.5, failed=True)
    page = open_page(browser, leeway.report(run).path, width=400)
    assert page.locator("h1, h2").all_inner_texts() == [
        "Continue the trials on the plant: the best dial so far is 0.",
        "Verdict: better",
        "What trips it",
        "The log",
        "Predictions against held-out data",
        "Estimated improvement at each dial",
        "What the controller would have done",
        "Tuning",
    ]
    assert page.locator("img").count() == 5
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_risks_say_that_dial_0_of_open_loop_log_is_no_fallback(run):
    assert "is not a feedback controller" in read_summary(run)


def test_report_escapes_user_text(browser, tmp_path):
    overrides = {
        "reward": "x <img src=a onerror=alert(1)>",
        "observations": {"level": {"unit": MARKUP_TEXT}},
    }
    arrays = toy.make_arrays()
    table = {"level": arrays["observations"][:, 0], "pump": arrays["actions"][:, 0]}
    table[overrides["reward"]] = -abs(table["level"] - 50)
    task = leeway.Task(**toy.TASK.model_dump() | overrides)
    log = leeway.read_log(pl.DataFrame(table), task)
    run = toy.train(log, "bc", tmp_path / "<b>&amp;", report=True)
    page = open_page(browser, run.report)
    assert overrides["reward"] in page.locator("code").all_inner_texts()
    assert page.locator("header").inner_text().startswith("<b>&amp;\nTest this controller")
    svg = b64decode(page.locator("img").first.get_attribute("src").partition(",")[2])
    assert f"level ({MARKUP_TEXT})" in ElementTree.fromstring(svg).itertext()


def test_report_shows_latest_evaluation_per_sweep(tmp_path):
    log = leeway.collect("world2d", policy="goals", rows=500)
    run = leeway.train(log, method="bc", steps=50, out=tmp_path)
    assert "Evaluations" not in run.report.read_text()
    for sweep, episodes in ((None, 1), ("wind", 2), ("wind", 3)):
        leeway.evaluate(run, plant="world2d", sweep=sweep, episodes=episodes)
    page = leeway.report(run).path.read_text()
    assert re.findall(r"<h3>(.*)</h3>", page) == ["world2d: nominal", "world2d: wind"]
    assert re.findall(r"<td>0</td><td>(\d+)</td>", page) == ["1", "27"]


def test_missing_or_corrupt_assessment_error_gives_remedy(run, toy_run):
    with pytest.raises(leeway.InputError, match="without --no-report"):
        leeway.report(toy_run)
    (run / "assessment.json").write_text('{"format_version": 1}')
    with pytest.raises(leeway.InputError, match=r"assessment\.json is damaged"):
        leeway.report(run)


def test_replay_report_shows_controller_and_claims_no_held_out_data(trained_pid_run):
    page = trained_pid_run.report.read_text("utf-8")
    assert "<li>Dial 0: output controls measurement to setpoint: estimated PI, gain 0.4" in page
    assert "were not held out" in page
    assert "held-out" not in page and "validation models" not in page


@contextmanager
def edit_assessment(run):
    yield (assessment := Assessment.read(run / "assessment.json"))
    assessment.save(run / "assessment.json")


def read_headline(run):
    return re.search(r"<h1>(.*)</h1>", leeway.report(run).path.read_text("utf-8"))[1]


@pytest.mark.parametrize("width", [1280, 360])
def test_comparison_fits_viewport_with_legible_charts(browser, pid_run, width):
    with edit_assessment(pid_run) as assessment:  # The default method's table has these columns.
        comparison = assessment.comparison
        comparison.baselines = dict.fromkeys(("pid", "mpc"), comparison.performances[1])
    page = open_page(browser, leeway.report(pid_run).path, width)
    assert page.locator("h1").inner_text().startswith("Try this controller on the plant: at dial")
    summary = ["Next step", "What is saved", "What could go wrong"]
    assert page.locator("dt").all_inner_texts() == summary
    assert page.locator("h2").all_inner_texts()[:8] == [
        "The controllers side by side",
        "Where the saving comes from",
        "Before and after: a logged upset",
        "Before and after: a setpoint step",
        "Gain and dead-time margins",
        "What trips it",
        "Verdict: better",
        "The plant's step responses",
    ]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    overflows = "all => all.map(x => x.scrollWidth - x.clientWidth)"
    assert not any(page.eval_on_selector_all(".scrollable", overflows))
    scales = page.eval_on_selector_all("img", "all => all.map(x => x.width / x.naturalWidth)")
    assert min(scales) > 0.9
    assert f"Mean error of measurement ({MARKUP_TEXT})" in page.locator(".terms").inner_text()


def test_savings_of_terms_sum_to_total_near_verdict(browser, trained_pid_run):
    cells = open_page(browser, trained_pid_run.report).locator(".terms td:last-child")
    *parts, total = (float(x.replace("−", "-").strip("%")) / 100 for x in cells.all_inner_texts())
    assert len(parts) == 3 and sum(parts) == pytest.approx(total, abs=0.002)
    verdict = Assessment.read(trained_pid_run.path / "assessment.json").verdict
    (estimate,) = (x for x in verdict.gains if x.dial == verdict.recommended_dial)
    assert 0 < estimate.low < total < estimate.high


def test_printed_report_shows_collapsed_table(browser, trained_pid_run):
    page = open_page(browser, trained_pid_run.report)
    is_visible = "document.querySelector('details table').checkVisibility()"
    assert not page.evaluate(is_visible)
    page.emulate_media(media="print")
    assert page.evaluate(is_visible)


def test_decision_follows_trials_on_plant(pid_run):
    leeway.tune(pid_run, tell=-5.0, dial=0)
    leeway.tune(pid_run, tell=-3.0, dial=0.35)
    assert (
        read_headline(pid_run) == "Continue the trials on the plant: the best dial so far is 0.35."
    )
    leeway.tune(pid_run, stop=True)
    assert read_headline(pid_run).startswith("Run this controller at dial 0.35,")
    page = (pid_run / "report.html").read_text("utf-8")
    assert "leeway serve" in page and "Dial 0.4 is the next simulated dial above 0.35." in page
    leeway.tune(pid_run, stop=True, dial=0.2)
    assert read_headline(pid_run) == "The operator has set this controller to dial 0.2."


def read_summary(run):
    return leeway.report(run).path.read_text("utf-8").partition("</header>")[0]


def test_next_step_states_length_of_first_paired_trial(pid_run):
    amount, unit = re.search(r"a new dial takes (\S+) (\w+),", read_summary(pid_run)).groups()
    leeway.tune(pid_run, tell=-5.0, dial=0)
    seconds = float(amount.replace(",", "")) * {"min": 60, "h": 3600, "days": 86400}[unit]
    assert seconds == pytest.approx(leeway.tune(pid_run, ask=True).schedule.duration, rel=0.05)


def test_baseline_trial_keeps_recommendation_and_risks(pid_run):
    summary = read_summary(pid_run)
    leeway.tune(pid_run, tell=-5.0, dial=0)
    assert read_summary(pid_run) == summary


def test_summary_shows_failure_while_best_dial_is_0(pid_run):
    leeway.tune(pid_run, tell=-5.0, dial=0.5, failed=True)
    assert "A trial failed at dial 0.5." in read_summary(pid_run)


def test_summary_warns_of_typed_scores_and_controller_in_service(pid_run):
    keys = {"dial": 1, "rows": 900, "estimate": -0.1, "low": -0.15, "high": -0.05}
    with edit_assessment(pid_run) as assessment:
        assessment.verdict.in_service = ServiceComparison(word="worse", **keys)
    leeway.tune(pid_run, tell=-5.0, dial=0)
    leeway.tune(pid_run, tell=-4.9, dial=0.4)
    summary = read_summary(pid_run)
    assert "The scores at dial 0.4 have no standard error" in summary
    assert "not shown to be better than the controller that is in service" in summary
    leeway.tune(pid_run, stop=True)
    assert read_headline(pid_run).startswith("Keep the controller that is in service")


def test_worse_verdict_gives_no_trial_as_next_step_unless_overridden(pid_run):
    with edit_assessment(pid_run) as assessment:
        assessment.verdict.word, assessment.verdict.recommended_dial = "worse", 0.0
    leeway.tune(pid_run, tell=-5.0, dial=0.2)
    assert read_headline(pid_run).startswith("Keep the existing controller: this one is")
    leeway.tune(pid_run, override_verdict=True)
    assert read_headline(pid_run).startswith("Continue the trials")


@pytest.mark.parametrize(
    ("code", "expected"), [(EndCode.BUDGET_SPENT, "--budget"), (EndCode.STOPPED, "--resume")]
)
def test_next_step_reopens_search_without_significant_saving(trained_pid_run, code, expected):
    trial = Trial(1, -0.9, 0.1, improvement=0.1, baseline=-1, pairs=8)
    search = Search(strategy="autopilot", budget=1, max_dial=1, seed=0, trials=[trial])
    search.mark_ended(code, "Ended.")
    assessment = Assessment.read(trained_pid_run.path / "assessment.json")
    decision = choose_decision(assessment, [(search, Suggestion(1, "Ended.", True, code))])
    assert decision.outcome == "wait" and expected in decision.next_step


def test_failures_at_dial_0_override_better_verdict(pid_run):
    for _ in range(2):
        leeway.tune(pid_run, tell=-5.0, dial=0, failed=True)
    assert read_headline(pid_run).startswith("Do not leave this controller running")


def test_decision_names_newly_met_constraint_and_its_cost(pid_run):
    with edit_assessment(pid_run) as assessment:
        verdict = assessment.verdict
        for improvement in verdict.gains:
            improvement.estimate = -0.03
        keys = {"rule": "measurement < 1", "max_violation_rate": 0.01, "logged_rate": 0.2}
        verdict.constraints = (ViolationEstimate(name="cap", rates=[0.2, *[0.005] * 10], **keys),)
    assert read_headline(pid_run).endswith(
        "meet the constraint cap, but to raise the cost by 3.0%."
    )
    page = (pid_run / "report.html").read_text("utf-8")
    assert "1.00% permitted</td><td>20.00%</td><td>0.50%</td>" in page


def test_decision_keeps_controller_in_service_unless_new_one_is_better(pid_run):
    keys = {"dial": 1, "rows": 900, "estimate": 0.02, "low": -0.05, "high": 0.09}
    for word, start in (("cannot tell", "Keep the controller that is in"), ("better", "Try this")):
        with edit_assessment(pid_run) as assessment:
            assessment.verdict.in_service = ServiceComparison(word=word, **keys)
        assert read_headline(pid_run).startswith(start)
    assert " is 2.0%." in (pid_run / "report.html").read_text("utf-8")


def test_unexcited_log_gets_excite_as_next_step_and_no_saving(tmp_path):
    run = leeway.train(lag_loop.make_table(step_size=0), task=lag_loop.TASK, out=tmp_path)
    assert read_headline(run.path) == (
        "Keep the existing controller for now: the log has too little excitation."
    )
    page = run.report.read_text("utf-8")
    assert "<dd>Plan a small test with <code>leeway excite</code>" in page
    assert "What is saved" not in page and "side by side" not in page
    assert "at each dial" not in page


def test_report_imports_no_jax(pid_run):
    program = (
        f"import leeway, sys; leeway.report({str(pid_run)!r}); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
