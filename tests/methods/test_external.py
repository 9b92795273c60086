"""A method from outside the package, and the metrics and snapshots of its training."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import toy
from test_manual import ROOT, read_code_blocks

import leeway
from leeway.methods import METHODS, find_method
from leeway.runs.directory import RunDirectory
from leeway.studies.results import read_results

EXAMPLE_PATH = ROOT / "examples/weighted_cloning.py"
PLANT_FILE = """
import leeway
STEPS, TASK = 2, leeway.Task(
    reward="-abs(u - 0.5)", observations={"x": {}}, actions={"u": {"min": -1, "max": 1}}
)
import numpy as np
def reset(count):
    return {"x": np.random.normal(size=count), "Drift": 0}
def step(state, action):
    return {"x": state["x"] + state["Drift"] + action["u"]}
"""
STUDY = """
[data.own]
plant = "Plant.py"
policy = "random"
rows = 500
sweeps = { "Drift=0,1" = 5 }
snapshots = 2

[entries.weighted]
method = "Weighted.py"
settings = { steps = 500, hidden = 8, temperature = 0.2 }
"""


def train(log, out, **options):
    options = {"method": EXAMPLE_PATH, "settings": {"hidden": 8}, "report": False} | options
    return leeway.train(log, out=out, **options)


def test_resumed_snapshots_equal_shorter_run_and_metrics_equal_file(toy_log, tmp_path):
    rows, directory = [], RunDirectory(tmp_path / "long")
    options = {"snapshots": 2, "on_metrics": lambda *row: rows.append(row)}
    with pytest.raises(toy.StoppedError):
        train(
            toy_log, directory.path, on_progress=toy.make_stop_callback("improve", 250), **options
        )
    assert train(toy_log, directory.path, **options).method == "weighted-cloning"
    with directory.metrics.open() as file:
        expected = [
            (
                x["stage"],
                int(x["update"]),
                pytest.approx({"actor_loss": float(x["actor_loss"])}, 1e-4),
            )
            for x in csv.DictReader(file)
        ]
    assert rows == expected

    short_run = train(toy_log, tmp_path / "short", steps=500, method=find_method(EXAMPLE_PATH))
    assert [*directory.list_snapshots()] == [500]
    assert directory.get_snapshot_path(500).read_bytes() == short_run.controller.read_bytes()
    assert "no snapshots" in train(toy_log, short_run.path, steps=500, snapshots=2).notes[0]


def test_entry_point_registers_method(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE_PATH, tmp_path / "installed_method.py")
    (metadata := tmp_path / "installed_method-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: installed-method\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[leeway.methods]\nMine = installed_method:METHOD\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_method("mine").name == "weighted-cloning"


def test_invalid_external_method_is_rejected(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(leeway.InputError, match=r"METHOD in .*empty.py is None"):
        find_method(tmp_path / "empty.py")
    with pytest.raises(leeway.InputError, match="built-in name 'bc'"):
        find_method(replace(METHODS["bc"], has_dial=True))


def test_study_selects_checkpoint_of_external_method_on_own_plant(tmp_path):
    shutil.copy(EXAMPLE_PATH, tmp_path / "Weighted.py")
    (tmp_path / "Plant.py").write_text(PLANT_FILE)
    (tmp_path / "study.toml").write_text(STUDY)
    outcome = leeway.study(tmp_path / "study.toml")
    assert not outcome.failed
    (result,) = read_results(outcome.results).values()
    assert result.cases["nominal"].returns[0] > -0.3  # Unweighted cloning scores −1.

    (run,) = map(RunDirectory, outcome.tables.parent.glob("runs/*/"))
    paths, curve = run.list_snapshots() | {500: run.controller}, dict(result.selection.curve)

    def evaluate(update, seed):
        return leeway.evaluate(paths[update], plant=tmp_path / "Plant.py", seed=seed).mean_return

    assert curve == pytest.approx({update: evaluate(update, seed=2) for update in (250, 500)}, 1e-4)
    assert curve[result.selection.update] == max(curve.values())
    assert result.selection.cases["nominal"].returns == pytest.approx(
        [evaluate(result.selection.update, seed=1)], 1e-4
    )
    assert "| weighted, selected | −0." in outcome.tables.read_text("utf-8")
    assert "study-learning.png" in [path.name for path in outcome.pictures]


def test_documented_tensorboard_example_writes_metrics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_code_blocks("docs/reference/own-methods.md", "python")[0], {})
    (events,) = Path("tensorboard/bc").iterdir()
    assert events.read_bytes().count(b"clone/clone_loss") == 4
