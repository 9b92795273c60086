"""The stored files of each format version open without loss."""

import json

import pytest
from stored.versions import VERSIONS, copy_stored_files
from stored.write import READINGS, SETTINGS, train

import leeway


@pytest.fixture(params=VERSIONS)
def directory(request, tmp_path):
    return copy_stored_files(request.param, tmp_path / "copy", exclude="interrupted")


def read_expected(directory, key):
    return json.loads((directory / "expected.json").read_text())[key]


def assert_actions_match_stored(directory):
    for dial, move in enumerate(read_expected(directory, "moves")):
        actions = leeway.Controller(directory / "run").act(READINGS, dial)
        assert dict(actions) == pytest.approx(move, abs=1e-4)


def test_controller_actions_match_stored(directory):
    assert_actions_match_stored(directory)


def test_checkpoint_resumes_and_exports_same_controller(directory):
    (directory / "run/controller.onnx").unlink()
    assert train(directory, report=False).resumed_from == SETTINGS["steps"]
    assert_actions_match_stored(directory)


def test_search_resumes(directory):
    # The stored run is too short to deploy, so its pending trial needs the override.
    step = leeway.tune(directory / "run", ask=True, override_verdict=True)
    assert step.dial == read_expected(directory, "asked")
    assert [x.score for x in leeway.tune(directory / "run", tell=9).history] == [1.5, 4, 9]


def test_report_shows_evaluation_and_trials(directory):
    page = leeway.report(directory / "run").path.read_text()
    assert all(x in page for x in ("Verdict", "world2d", "autopilot"))


def test_study_finds_stored_rows(directory):
    assert leeway.study(directory / "study.toml", train=False).finished == 1


def test_reading_rewrites_no_stored_file(directory):
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    leeway.Controller(directory / "run")
    leeway.report(directory / "run")
    leeway.study(directory / "study.toml", train=False)
    assert {path: path.read_bytes() for path in before} == before
