"""Runs on an identified plant that an earlier release stored must act, export and resume."""

import json

import numpy as np
import pytest
import toy
from stored.identified import FINISHED_METHODS, SETTINGS, compute_actions
from stored.interrupted import RESUME_TOLERANCE, measure_resume_error, run_command
from stored.versions import VERSIONS, copy_stored_files

import leeway
from leeway.errors import InputError
from leeway.methods import METHODS
from leeway.runs.assessment import Assessment
from leeway.runs.directory import RunRecord


@pytest.fixture(params=VERSIONS[1:])  # Version 1 has no identified plant.
def version(request):
    return request.param


@pytest.fixture
def directory(version, tmp_path):
    return copy_stored_files(version, tmp_path / "copy", "identified")


def assert_actions_match_stored(directory, method):
    expected = json.loads((directory / "expected.json").read_text())[method]
    np.testing.assert_allclose(compute_actions(directory, method), expected, atol=1e-4)


@pytest.mark.parametrize("method", SETTINGS)
def test_every_setting_has_a_stored_or_migrated_value(directory, method):
    stored = RunRecord.read(directory / method / "run.json").settings
    missing = METHODS[method].settings_class.get_aliases().values() - stored.keys()
    assert not missing, "Add a line to ADDED_SETTINGS in runs/migrations.py."


@pytest.mark.parametrize("method", FINISHED_METHODS)
def test_finished_run_acts_and_reports_without_rewriting_files(directory, method):
    before = toy.read_files(directory / method)
    verdict = Assessment.read(directory / method / "assessment.json").verdict
    assert_actions_match_stored(directory, method)
    assert f"Verdict: {verdict.word}" in leeway.report(directory / method).path.read_text("utf-8")
    assert toy.read_files(directory / method).items() >= before.items()


@pytest.mark.parametrize("method", FINISHED_METHODS)
def test_checkpoint_exports_same_controller(directory, method):
    (directory / method / "controller.onnx").unlink()
    assert run_command(directory, method, report=False).resumed_from == 1
    assert_actions_match_stored(directory, method)


def test_interrupted_default_run_resumes_or_revision_is_explained(directory, version):
    record = RunRecord.read(directory / "leeway/run.json")
    before = toy.read_files(directory / "leeway")
    assert record.settings["dynamics"] == "identified"
    if record.method_revision == METHODS["leeway"].get_revision(record.settings):
        assert measure_resume_error(directory, version, "leeway") < RESUME_TOLERANCE
    else:
        with pytest.raises(InputError, match=r"revision.*new --out"):
            run_command(directory, "leeway")
        assert toy.read_files(directory / "leeway") == before
