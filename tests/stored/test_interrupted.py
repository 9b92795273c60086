"""Runs that an earlier release left in mid-stage must resume."""

import json
from dataclasses import replace

import pytest
import toy
from stored.interrupted import (
    RESUME_TOLERANCE,
    StopTrainingError,
    get_last_stage_name,
    measure_resume_error,
    run_command,
    stop_at,
)
from stored.versions import VERSIONS, copy_stored_files

from leeway import InputError
from leeway.methods import METHODS
from leeway.runs.directory import RunRecord
from leeway.training import loop

# Compiling an update takes most of the time, so the others resume in full only with --rounds.
ALWAYS_RESUMED = ("leeway", "bc", "hydro")


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def directory(version, tmp_path):
    return copy_stored_files(version, tmp_path / "copy", "interrupted")


@pytest.fixture
def version_1(tmp_path):
    return copy_stored_files(1, tmp_path / "copy", "interrupted")


def read_record(directory, method):
    if not (directory / method).exists():
        pytest.skip(f"this format version has no interrupted run of {method}")
    return RunRecord.read(directory / method / "run.json")


def restore_without_updating(directory, method, monkeypatch, **changes):
    """Return the last stage, and the update from which it would continue."""

    def run_chunks(stage, state, data, key, precision, done):
        if stage.name == get_last_stage_name(method):
            raise StopTrainingError(stage, done)
        return []

    monkeypatch.setattr(loop, "run_chunks", run_chunks)
    with pytest.raises(StopTrainingError) as stop:
        run_command(directory, method, **changes)
    return stop.value.args


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_has_a_stored_or_migrated_value(directory, method):
    missing = (
        METHODS[method].settings_class.get_aliases().values()
        - read_record(directory, method).settings.keys()
    )
    assert not missing, "Add a line to ADDED_SETTINGS in runs/migrations.py."


@pytest.mark.parametrize("method", METHODS)
def test_checkpoint_restores_or_revision_is_explained(
    directory, version, method, monkeypatch, fault_rounds
):
    record, before = read_record(directory, method), toy.read_files(directory / method)
    if record.method_revision != METHODS[method].get_revision(record.settings):
        with pytest.raises(InputError, match=r"revision.*new --out"):
            run_command(directory, method)
        assert toy.read_files(directory / method) == before
    elif fault_rounds > 1 or (method in ALWAYS_RESUMED and version == 1):
        assert measure_resume_error(directory, version, method) < RESUME_TOLERANCE
        assert toy.read_files(directory / method)["run.json"] == before["run.json"]
    else:
        stage, update = restore_without_updating(directory, method, monkeypatch)
        assert 0 < update < stage.steps
        assert toy.read_files(directory / method) == before


@pytest.mark.parametrize("method", METHODS)
def test_version_1_overrides_are_inferred(version_1, method):
    inferred = read_record(version_1, method).overrides
    given = json.loads((version_1 / "commands.json").read_text())[method]["settings"]
    derived = {"steps", "batch_size", "twin_hidden", "twin_steps"} if method == "leeway" else set()
    assert inferred.keys() == given.keys() - derived


@pytest.mark.parametrize(
    ("method", "name"), [("bc", "hidden"), ("leeway", "hidden"), ("leeway", "steps")]
)
def test_version_1_run_refuses_omitted_override(version_1, method, name):
    settings = json.loads((version_1 / "commands.json").read_text())[method]["settings"]
    del settings[name]
    with pytest.raises(InputError, match=f"{name} = .*which this command does not set"):
        run_command(version_1, method, settings=settings)


def test_version_1_run_keeps_settings_when_derivation_changes(version_1, monkeypatch):
    method, received_settings = METHODS["leeway"], []

    def derive(analysis):
        changes = {
            "discount": 0.5,
            "unroll_length": 8,
            "history": 4,
            "steps": 90,
            "disagreement_weight": 1,
        }
        return {**method.derive_settings(analysis), **changes}

    def record_settings(settings, analysis, simulator):
        received_settings.append(settings.model_dump(mode="json"))
        return method.build_problem(settings, analysis, simulator)

    monkeypatch.setitem(
        METHODS, "leeway", replace(method, derive_settings=derive, build_problem=record_settings)
    )
    with pytest.raises(StopTrainingError):
        run_command(version_1, "leeway", on_progress=stop_at("clone", 0))
    assert received_settings == [read_record(version_1, "leeway").settings]
