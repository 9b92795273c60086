"""Repeating `train` on a stored run, after the task, the run's files or the release changed."""

import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import toy
from stored import write
from stored.versions import copy_stored_files

import leeway
from leeway import InputError
from leeway.api import train_outputs
from leeway.methods import METHODS
from leeway.runs.assessment import Assessment
from leeway.runs.directory import RunRecord
from leeway.runtime.controller import FORMAT_VERSION
from leeway.training import checkpoint
from leeway.training.checkpoint import Checkpoint
from leeway.tuning.store import TuningRecord

SETTINGS = {"steps": 500, "hidden": 4}
FALLBACK = {"actions": {"pump": {"min": 0, "max": 10, "fallback": 2}}}


def train(directory, task_changes=None, **options):
    task = leeway.Task(**toy.TASK.model_dump() | (task_changes or {}))
    options = {"settings": SETTINGS, "report": False} | options
    return leeway.train(toy.make_arrays(), task=task, method="bc", out=directory, **options)


def read_controller_hashes(directory):
    """Return the hashes of the controller, and of the one that was tuned and assessed."""
    return (
        leeway.Controller(directory).sha256,
        TuningRecord.read(directory / "tuning.json").controller_sha256,
        Assessment.read(directory / "assessment.json").controller_sha256,
    )


def find_changed_files(directory, before):
    after = toy.read_files(directory)
    names = {name for name in before | after if not name.endswith(".lock")}
    return {name for name in names if before.get(name) != after.get(name)} - {"report.html"}


def increment_controller_version(monkeypatch):
    for module in ("leeway.runtime.controller", "leeway.exporting.onnx_export"):
        monkeypatch.setattr(f"{module}.FORMAT_VERSION", FORMAT_VERSION + 1)


def change_method(monkeypatch, name="bc", **changes):
    monkeypatch.setitem(METHODS, name, replace(METHODS[name], **changes))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    path = train(tmp_path_factory.mktemp("repeated") / "run", report=True).path
    TuningRecord(controller_sha256=leeway.Controller(path).sha256).save(path / "tuning.json")
    return path


@pytest.fixture
def directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_unchanged_command_rewrites_only_the_report(directory):
    before = {path: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}
    assert train(directory, report=True).notes == []
    assert [x.name for x in before if x.stat().st_mtime_ns != before[x]] == ["report.html"]


def test_changed_default_resumes_with_stored_value(finished_run, tmp_path, monkeypatch):
    with suppress(toy.StoppedError):
        train(tmp_path, on_progress=toy.make_stop_callback("clone", 250))
    change_method(
        monkeypatch, derive_settings=lambda analysis: {"learning_rate": 0.5, "steps": 900}
    )
    run = train(tmp_path)
    assert run.resumed_from == 250
    assert "rate = 0.002 (now 0.5)" in run.notes[0]
    name = "checkpoint.safetensors"
    assert toy.read_files(tmp_path)[name] == toy.read_files(finished_run)[name]


def test_omitted_override_is_refused(directory):
    with pytest.raises(InputError, match=r"hidden = \[4\], which this command does not set"):
        train(directory, settings={"steps": 500})


def test_override_equal_to_stored_value_is_accepted(directory):
    settings = {"steps": "500", "hidden": "4", "rate": "2e-3"}
    assert train(directory, settings=settings).resumed_from == 500


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"reward": "-abs(level - 51)"}, "reward"),
        ({"actions": {"pump": {"min": 0, "max": 11}}}, "actions.max"),
    ],
)
def test_changed_training_key_is_refused(directory, changes, key):
    before = toy.read_files(directory)
    with pytest.raises(InputError, match=rf"a different task \({key}\)"):
        train(directory, changes | {"extrapolate": True})
    assert toy.read_files(directory) == before


def test_log_with_fewer_rows_names_the_remedy(directory):
    arrays = {name: array[: -toy.EPISODE_LENGTH] for name, array in toy.make_arrays().items()}
    with pytest.raises(InputError, match=r"2000 transitions.*1980.*reads it differently.*--out"):
        leeway.train(arrays, task=toy.TASK, method="bc", out=directory, settings=SETTINGS)


def test_added_extrapolate_redoes_only_the_assessment(directory):
    before = toy.read_files(directory)
    assert "predates" in train(directory, {"extrapolate": True}).notes[0]
    assert find_changed_files(directory, before) == {"run.json"}
    assert RunRecord.read(directory / "run.json").task["extrapolate"]

    written_at = (directory / "assessment.json").stat().st_mtime_ns
    train(directory, {"extrapolate": True}, report=True)
    assert (directory / "assessment.json").stat().st_mtime_ns != written_at
    assert train(directory, {"extrapolate": True}).notes == []

    train(directory)  # A verdict that assumed extrapolation is false without it.
    assert not {"assessment.json", "report.html"} & toy.read_files(directory).keys()


@pytest.mark.parametrize("changes", [FALLBACK, {"observations": {"level": {"min": 0, "max": 99}}}])
def test_changed_guard_key_exports_again_and_keeps_trials(directory, changes):
    before = toy.read_files(directory)
    assert train(directory, changes, report=True).resumed_from == 500
    changed_files = {"run.json", "controller.onnx", "assessment.json", "tuning.json"}
    assert find_changed_files(directory, before) == changed_files
    assert len(set(read_controller_hashes(directory))) == 1
    move = leeway.Controller(directory).act({"level": float("nan"), "pump": 7})
    assert move["pump"] == (2 if changes == FALLBACK else 7)


def test_interrupted_export_is_completed_by_next_command(directory, monkeypatch):
    def fail(*arguments):
        raise toy.StoppedError

    with pytest.raises(toy.StoppedError):
        train(directory, FALLBACK, on_progress=toy.make_stop_callback("export", 0))
    with monkeypatch.context() as patch, pytest.raises(toy.StoppedError):
        patch.setattr(train_outputs, "carry_over_trials", fail)
        train(directory, FALLBACK)
    train(directory, FALLBACK, report=True)
    assert len(set(read_controller_hashes(directory))) == 1


def test_older_controller_format_is_exported_again(directory, monkeypatch):
    increment_controller_version(monkeypatch)
    assert "without --no-report" in train(directory).notes[0]
    assert leeway.Controller(directory).metadata["format_version"] == FORMAT_VERSION + 1
    assert len(set(read_controller_hashes(directory))) == 1
    assert (directory / "report.html").exists()
    train(directory, report=True)
    assert train(directory).notes == []


def test_controller_of_another_run_is_refused(directory, toy_run):
    shutil.copy(toy_run.controller, directory)
    TuningRecord(controller_sha256=leeway.Controller(toy_run).sha256).save(
        directory / "tuning.json"
    )
    before = toy.read_files(directory)
    with pytest.raises(InputError, match="not exported from this run"):
        train(directory)
    assert toy.read_files(directory) == before

    (directory / "controller.onnx").unlink()
    train(directory)
    assert toy.read_files(directory)["tuning.json"] == before["tuning.json"]


def test_other_revision_reports_but_is_not_exported_or_trained(directory, monkeypatch):
    change_method(
        monkeypatch, revision=METHODS["bc"].revision + 1, build_stages=None, build_problem=None
    )
    increment_controller_version(monkeypatch)
    before = toy.read_files(directory)
    (directory / "assessment.json").unlink()
    assert "Train with a new --out" in train(directory, report=True).notes[0]
    assert leeway.report(directory).path.exists()
    with pytest.raises(InputError, match="not resumed or exported again"):
        train(directory, FALLBACK)
    assert find_changed_files(directory, before) == set()

    (directory / "checkpoint.safetensors").unlink()
    (directory / "tuning.json").unlink()
    train(directory)
    assert find_changed_files(directory, before) == {"checkpoint.safetensors", "tuning.json"}


def test_other_revision_without_controller_is_refused(directory, monkeypatch):
    change_method(monkeypatch, revision=METHODS["bc"].revision + 1)
    (directory / "controller.onnx").unlink()
    before = toy.read_files(directory)
    with pytest.raises(InputError, match=r"revision.*Train with a new --out"):
        train(directory)
    assert toy.read_files(directory) == before


def test_checkpoint_of_another_method_is_refused(directory):
    (directory / "tuning.json").unlink()
    path = directory / "checkpoint.safetensors"
    checkpoint.save(path, {}, checkpoint.Progress({"improve": 1}))
    before = toy.read_files(directory)
    with pytest.raises(InputError, match="does not match this run: the method has no stage"):
        train(directory)
    assert toy.read_files(directory) == before


def test_version_1_run_is_exported_again_with_its_trials(tmp_path, monkeypatch):
    directory = copy_stored_files(1, tmp_path / "copy", exclude="interrupted") / "run"
    increment_controller_version(monkeypatch)
    before = toy.read_files(directory)
    write.train(directory.parent, report=False)
    assert find_changed_files(directory, before) == {"run.json", "controller.onnx", "tuning.json"}
    assert TuningRecord.read(directory / "tuning.json").searches == (
        TuningRecord.parse_json(before["tuning.json"], "tuning.json").searches
    )
    assert leeway.tune(directory).trials == 2
    assert leeway.report(directory).verdict is not None


def test_version_1_controller_with_other_weights_is_refused(tmp_path, monkeypatch):
    directory = copy_stored_files(1, tmp_path / "copy", exclude="interrupted") / "run"
    increment_controller_version(monkeypatch)
    saved = Checkpoint.read(directory / "checkpoint.safetensors")
    states = {}
    for name, array in saved.arrays.items():
        stage, _, path = name.partition(".")
        states.setdefault(stage, {})[path] = array + 1 if "actor.params" in name else array
    checkpoint.save(directory / "checkpoint.safetensors", states, saved.progress)
    before = toy.read_files(directory)
    with pytest.raises(InputError, match="not exported from this run"):
        write.train(directory.parent, report=False)
    assert toy.read_files(directory) == before
