"""The console in Chromium, as an operator uses it.

Set LEEWAY_SCREENSHOTS to a directory to keep a picture of each screen.
"""

import json
import math
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import served_lag
import tomlkit
from asyncua import ua
from playwright.sync_api import expect, sync_playwright

import leeway
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.predictor import fit_predictor

DESKTOP_WIDTH, PHONE_WIDTH = 1280, 360
TIMEOUT_MS = 120_000  # Reached only if a test fails.
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("install Chromium to test the console in a browser")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, rig, request):
    """Fails on a script error, a native dialog, a policy violation or a request elsewhere."""
    width = getattr(request, "param", DESKTOP_WIDTH)
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.set_default_timeout(TIMEOUT_MS)
    # A slow machine must not look like a lost connection.
    page.add_init_script("AbortSignal.timeout = () => new AbortController().signal")
    problems, urls = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("console", lambda x: "Failed to load resource" in x.text or problems.append(x.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    cookies = page.context.cookies()
    page.close()
    assert problems == cookies == []
    assert all(url.startswith(rig.url) and rig.token not in url for url in urls)


def check_screen(page, name):
    """Check the layout and the text, and store a screenshot if LEEWAY_SCREENSHOTS is set."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"\b(undefined|null|NaN)\b", page.inner_html("body"))
    if directory := os.environ.get("LEEWAY_SCREENSHOTS"):
        path = Path(directory, f"{name}-{page.viewport_size['width']}.png")
        page.screenshot(path=path, full_page=not page.locator("dialog[open]").count())


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def sign_in(page, token, name="Ada"):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def confirm_command(page):
    click_button(page, "Confirm")
    expect(page.locator("dialog[open]")).to_have_count(0)


@pytest.mark.parametrize("page", [DESKTOP_WIDTH, PHONE_WIDTH], indirect=True)
def test_operator_finds_a_fault_sets_the_dial_and_hands_back(rig, page):
    shadow = rig.build_table("shadow", "tank-shadow")
    # Its measurement is a node that no other controller reads, and that the test makes faulty.
    inputs = shadow["inputs"] | {"y0": "ns=2;s=r0.offset"}
    rig.start_service(
        rig.build_table("control", "tank"),
        shadow,
        rig.build_table("record", "washer", inputs=inputs, stale_after={"y0": math.inf}),
    )
    rig.start_console()
    rig.call(rig.server.write_value("plant.enable", False))
    rig.step(50)
    rig.call(rig.server.write_value("plant.enable", True))
    rig.step(50)
    page.goto(rig.url)
    names = page.locator(".row .name")
    expect(names).to_have_text(["tank", "tank-shadow", "washer"])
    rig.call(rig.server.write_value("r0.offset", 0.0, ua.StatusCodes.BadSensorFailure))
    rig.step(5)
    expect(names).to_have_text(["washer", "tank", "tank-shadow"])
    expect(page.locator(".row").first).to_contain_text(re.compile("Tripped.*BadSensorFailure"))
    expect(page).to_have_title("(1) Leeway")
    check_screen(page, "overview")
    names.first.click()
    expect(page.locator("#alarms")).to_contain_text("BadSensorFailure")
    expect(page.locator("#controls")).to_be_hidden()
    check_screen(page, "tripped")

    page.go_back()
    page.get_by_label("Filter by name").fill("SHADOW")
    expect(names).to_have_text(["tank-shadow"])
    names.click()
    expect(page.get_by_text("Shadow comparison")).to_be_visible()
    (comparison,) = rig.loops["tank-shadow"].get_status().shadow
    displayed = page.locator("dt:text('Difference, RMS') + dd").inner_text()
    assert float(displayed) == pytest.approx(comparison.rms_difference, rel=0.01)
    check_screen(page, "shadow")

    page.goto(f"{rig.url}#/tank")
    expect(page.locator(".dial-value")).to_have_text("0.50")
    expect(page.get_by_text("1 other needs attention")).to_be_visible()
    displayed = page.locator(".legend.measured b").first.inner_text().replace("−", "-")
    assert float(displayed) == pytest.approx(rig.server.plant.values["y0"], rel=1e-3)
    page.get_by_label("New dial", exact=True).fill("0.9")
    click_button(page, "Set dial")
    expect(page.locator("#dial-error")).to_contain_text("to 0.80")
    page.get_by_label("New dial", exact=True).fill("0.25")
    click_button(page, "Set dial")
    sign_in(page, "not-the-token")
    expect(page.get_by_text("The token is not correct.")).to_be_visible()
    check_screen(page, "sign-in")
    sign_in(page, rig.token)
    expect(page.get_by_text("Set the dial of tank to 0.25?")).to_be_visible()
    check_screen(page, "confirm")
    assert rig.read_commands("tank") == []
    confirm_command(page)
    rig.step(20)
    expect(page.locator("#control-status")).to_contain_text("0.25Held by operator")
    expect(page.locator(".legend.output b").last).to_have_text("0.25")  # The newest period's dial.
    check_screen(page, "control")

    click_button(page, "Hand back the dial")
    click_button(page, "Cancel")
    click_button(page, "Hand back the dial")
    confirm_command(page)
    expect(page.locator("#control-status")).to_contain_text("0.50Recommended")
    assert rig.read_commands("tank") == [("set_dial", 0.25, "Ada"), ("hand_back", None, "Ada")]
    click_button(page, "Sign out")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


@pytest.mark.parametrize("page", [DESKTOP_WIDTH, PHONE_WIDTH], indirect=True)
def test_operator_pauses_and_resumes_a_plant_test(rig, page):
    rows = [f"{5 * index},{0.3 if index // 8 % 2 else -0.3}" for index in range(200)]
    (rig.directory / "plan.csv").write_text("\n".join(["time,r0", *rows]))
    rig.start_service(rig.build_table("excite", "tank"))
    rig.start_console()
    rig.step(30)
    page.goto(f"{rig.url}#/tank")
    expect(page.locator("#heading")).to_contain_text("Test running")
    click_button(page, "Pause the test")
    sign_in(page, rig.token)
    confirm_command(page)
    rig.step(2)
    write_count = len(rig.server.writes)
    rig.step(8)
    expect(page.locator("#heading")).to_contain_text("Test paused")
    assert len(rig.server.writes) == write_count
    check_screen(page, "excite")
    click_button(page, "Resume the test")
    confirm_command(page)
    rig.step(8)
    assert len(rig.server.writes) > write_count


def add_predictor(run, gain_factor):
    """Store the identified plant in `run` for the monitor, with its gain times `gain_factor`."""
    log = leeway.read_log(served_lag.STORED / "log.npz", served_lag.STORED / "task.toml")
    predictor = fit_predictor(log, LogAnalysis(log).best_plant).model_dump(mode="json")
    predictor["parameters"][0][0][0] *= gain_factor
    path = run / "assessment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"predictor": predictor}))


def check_screen_at_both_widths(page, name):
    for width in (PHONE_WIDTH, DESKTOP_WIDTH):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(requestAnimationFrame)")  # Follows the resize event.
        check_screen(page, name)


def test_operator_follows_trials_takes_over_and_is_told_to_retrain(rig, page):
    add_predictor(served_lag.copy_run(rig.directory, recommended_dial=0.5), gain_factor=0.4)
    rig.start_service(rig.build_table("trial", "tank"))
    rig.start_console()
    loop = rig.loops["tank"]
    page.goto(f"{rig.url}#/tank")
    expect(page.locator("#trials")).to_contain_text("No trial has finished yet.")
    rig.step_until(lambda: len(loop.get_trials()) == 2, 1000)
    rig.step(100)
    rig.step_until(lambda: loop.get_status().dial > 0, 100)
    status, trial = loop.get_status(), loop.get_trials()[-1]
    controls, rows = page.locator("#control-status"), page.locator("#trials tr")
    expect(controls).to_contain_text(f"Trial: {status.progress.completed} of")
    expect(controls).to_contain_text(status.suggestion.reason)
    expect(rows).to_have_count(3)
    expect(page.locator("#trials .trial")).to_have_count(2)
    percent = abs(100 * trial.improvement / trial.baseline)
    direction = "better" if trial.improvement > 0 else "worse"
    expect(rows.nth(1)).to_contain_text(f"{percent:.0f}% {direction} than dial 0")
    is_noise = abs(trial.improvement) < 2 * trial.error
    assert ("within the noise" in rows.nth(1).inner_text()) == is_noise
    check_screen_at_both_widths(page, "trial")

    click_button(page, "Take over from the autopilot")
    sign_in(page, rig.token)
    confirm_command(page)
    rig.step(100)  # Longer than a pair of blocks.
    assert {point.dial for point in loop.get_trend()[-100:]} == {status.dial}
    expect(controls).to_contain_text(re.compile("Held by operator.*on hold"))
    assert loop.get_status().progress == status.progress
    click_button(page, "Hand back to the autopilot")
    confirm_command(page)
    rig.step(10)
    expect(controls).to_contain_text(f"Trial: {status.progress.completed + 10} of")

    rig.step_until(lambda: loop.get_status().monitor.retrain, 1500)
    monitor = loop.get_status().monitor
    expect(page.locator("#alarms")).to_contain_text(monitor.reasons[0])
    expect(page.locator("#figures")).to_contain_text(f"{1 + monitor.response_change:.2f} × model")
    expect(page.locator("#figures")).to_contain_text(f"{monitor.prediction_error_ratio:.2f} ×")
    check_screen_at_both_widths(page, "retrain")

    leeway.tune(rig.directory / "run", stop=True)
    rig.step_until(lambda: loop.get_status().done, 10)
    expect(controls).to_contain_text(re.compile("Tuned.*The trials have ended"))
    check_screen(page, "tuned")
    page.get_by_role("link", name="All controllers").click()
    expect(page.locator(".row.warning")).to_contain_text("Retrain")
    check_screen_at_both_widths(page, "retrain-overview")


def test_lost_connection_is_shown_and_locks_the_controls(console, page):
    page.goto(f"{console.url}#/tank")
    button = page.get_by_role("button", name="Set dial")
    expect(button).to_be_enabled()
    console.stop_console()
    expect(page.get_by_text("No connection to Leeway.")).to_be_visible()
    expect(button).to_be_disabled()
    check_screen(page, "offline")
    console.start_console(urlsplit(console.url).port)
    expect(button).to_be_enabled()
    expect(page.locator("#offline")).to_be_hidden()
    page.goto(f"{console.url}#/%3Cb%3E%")
    expect(page.get_by_text("No such controller")).to_be_visible()


def test_plant_outage_is_a_fault_and_leaves_a_gap_in_the_trends(console, page):
    console.step(30)
    page.goto(console.url)
    row = page.locator(".row")
    expect(row).to_contain_text("In control")
    reading = row.locator("> div").nth(2)
    expect(reading).to_have_text(re.compile(r"\d+y0"))
    console.call(console.server.stop_listening())
    try:
        console.step(10)
        expect(row).to_contain_text(re.compile("Disconnected.*Leeway writes nothing"))
        expect(reading).to_have_text("\N{EN DASH}y0")
        check_screen(page, "disconnected")
    finally:
        console.call(console.server.start_listening())
    console.step(20)
    row.click()
    expect(page.locator("#heading")).to_contain_text("In control")
    assert page.locator(".line.measured").first.get_attribute("d").count("M") == 2
    check_screen(page, "reconnected")


def test_unfamiliar_setpoint_is_explained(rig, page):
    table = rig.build_table("shadow", "tank", stale_after={"r0": math.inf})
    table["inputs"]["r0"] = "ns=2;s=r0.offset"  # A node that the plant does not update.
    rig.start_service(table)
    rig.start_console()
    page.goto(rig.url)
    row, text = page.locator(".row"), "outside the training log"
    expect(row).to_contain_text("Shadowing")
    expect(row).not_to_contain_text(text)
    rig.call(rig.server.write_value("r0.offset", 3.0))
    rig.step(5)
    expect(row).to_contain_text(text)
    row.click()
    expect(page.locator("#heading")).to_contain_text(text)
    check_screen(page, "unfamiliar")


def test_console_without_token_is_read_only(rig, page, monkeypatch):
    monkeypatch.delenv("LEEWAY_CONSOLE_TOKEN")
    rig.start_service(rig.build_table("control", "tank"))
    rig.start_console()
    page.goto(f"{rig.url}#/tank")
    expect(page.locator("#control-note")).to_contain_text("Read-only")
    expect(page.get_by_role("button", name="Take over the dial")).to_be_disabled()
    check_screen(page, "read-only")
    for token in ("None", "", rig.token):
        headers = {"Authorization": f"Bearer {token}"}
        assert (
            page.request.post(f"{rig.url}api/controllers/tank/take-over", headers=headers).status
            == 403
        )


@pytest.mark.parametrize("page", [PHONE_WIDTH], indirect=True)
def test_markup_and_long_names_stay_text(rig, page):
    task = tomlkit.loads((served_lag.STORED / "task.toml").read_text())
    task["observations"]["y0"]["unit"] = MARKUP
    (rig.directory / "markup.toml").write_text(tomlkit.dumps(task))
    name = "Füllstand水位" + "X" * 50
    rig.start_service(rig.build_table("record", name, task="markup.toml"))
    rig.start_console()
    page.goto(rig.url)
    expect(page.locator(".row")).to_contain_text(MARKUP)
    click_button(page, "Sign in")
    sign_in(page, rig.token, name=MARKUP)
    expect(page.locator("#operator")).to_have_text(MARKUP)
    check_screen(page, "markup-overview")
    page.locator(".row").click()
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    expect(page.locator(".legend").first).to_contain_text(MARKUP)
    check_screen(page, "markup")
    assert page.locator("img").count() == 1  # The logo.
