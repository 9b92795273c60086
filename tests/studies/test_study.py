import json
import os
import signal
import threading
import time

import numpy as np
import pytest
import toy
from distributed import Client, LocalCluster

import leeway
from leeway.studies.jobs import hash_contents
from leeway.studies.results import read_results

STUDY = """
seeds = [0, 1]
tests = { "<b>clone|" = ["logged"] }

[data.world]
plant = "world2d"
policy = "goals"
rows = 500
sweeps = { wind = 2 }

[entries.logged]

[entries."<b>clone|"]
method = "bc"
settings = { steps = 500, hidden = [16] }
metrics = ["clone_loss"]
"""


def write_study(directory, text=STUDY):
    (path := directory / "study.toml").write_text(text)
    return path


def load_rows(outcome):
    results = read_results(outcome.results).values()
    return {x.name: x.model_dump(exclude={"seconds"}) for x in results}


@pytest.fixture(scope="module")
def local_outcome(tmp_path_factory):
    """The outcome of a study in local processes, in which one entry fails."""
    broken_entry = '[entries.broken]\nmethod = "hydro"\nseeds = [0]\nsimulator = "noisy.py"\n'
    directory = tmp_path_factory.mktemp("study")
    (directory / "noisy.py").write_text("import atexit\natexit.register(print, 'goodbye')")
    return leeway.study(write_study(directory, STUDY + broken_entry), workers=2)


def test_failed_run_does_not_stop_other_runs(local_outcome):
    assert (local_outcome.runs, local_outcome.finished) == (4, 3)
    assert "no function step" in local_outcome.failed["world: broken, seed 0"]
    assert len([*local_outcome.tables.parent.glob("logs/*.npz")]) == 1
    assert [path.name for path in local_outcome.pictures] == [
        "study-returns.png",
        "study-training.png",
    ]


def test_behavior_policy_result_matches_evaluate(local_outcome):
    evaluation = leeway.evaluate("goals", plant="world2d", sweep="wind", episodes=2, seed=1)
    expected = [point.mean_return for point in evaluation.points]
    measured = load_rows(local_outcome)["world: logged, seed 0"]["cases"]["wind"]
    assert measured["returns"] == pytest.approx(expected, rel=1e-4)
    assert measured["error"] == pytest.approx(evaluation.standard_error, rel=0.05)


def test_tables_rebuild_from_stored_results(local_outcome, tmp_path):
    (tmp_path / "study.jsonl").write_bytes(local_outcome.results.read_bytes())
    rebuilt = leeway.study(write_study(tmp_path))
    assert not (tmp_path / "leeway-work/runs").exists()
    table_rows = [x for x in rebuilt.tables.read_text().splitlines() if x.startswith("| ")]
    line = next(row for row in table_rows if " to " in row)
    assert line.startswith(r"| \<b\>clone\| |")
    assert line in local_outcome.tables.read_text()


def test_changed_entry_invalidates_results(local_outcome, tmp_path):
    (tmp_path / "study.jsonl").write_bytes(local_outcome.results.read_bytes())
    assert (
        leeway.study(write_study(tmp_path, STUDY.replace("[16]", "[8]")), train=False).finished == 1
    )


def test_changed_input_invalidates_results_but_missing_input_does_not(tmp_path):
    def measure_logged_return(bias):
        layers = {"fc0": (4, 2), "fc1": (4, 4), "last_fc": (2, 4), "last_fc_log_std": (2, 4)}
        weights = {f"{name}_weight": np.zeros(shape) for name, shape in layers.items()}
        biases = {f"{name}_bias": np.full(shape[0], bias) for name, shape in layers.items()}
        np.savez(tmp_path / "policy.npz", **weights, **biases)
        return load_rows(leeway.study(path))["world: logged, seed 0"]["cases"]["nominal"]["returns"]

    text = '[data.world]\nplant = "world2d"\npolicy = "policy.npz"\nrows = 9\n[entries.logged]'
    path = write_study(tmp_path, text)
    assert measure_logged_return(0.0) != measure_logged_return(1.0)
    (tmp_path / "policy.npz").unlink()
    assert leeway.study(path).finished == 1


def test_script_digest_includes_local_imports(tmp_path):
    (tmp_path / "model.py").write_text("import numpy\nfrom parts import helper")
    (tmp_path / "parts").mkdir()
    digests = []
    for name, text in (("parts/helper", "a = 1"), ("parts/helper", "a = 2"), ("unrelated", "")):
        (tmp_path / f"{name}.py").write_text(text)
        digests.append(hash_contents(tmp_path / "model.py"))
    assert digests[0] != digests[1] == digests[2]


def test_real_data_is_preferred_and_results_survive_its_deletion(tmp_path):
    text = STUDY.replace("rows = 500", 'rows = 20\nfile = "real.npz"').partition('[entries."')[0]
    path = write_study(tmp_path, text.replace("tests =", "#"))
    leeway.collect("world2d", policy="goals", rows=50, out=tmp_path / "real.npz")
    assert "1 of 1 runs. Real data" in leeway.study(path).tables.read_text()
    (tmp_path / "real.npz").unlink()
    assert "1 of 1 runs. Real data" in leeway.study(path, train=False).tables.read_text()


def test_dial_analyses_match_tune_and_evaluate(tmp_path):
    text = """
    common = { plant = "world2d", policy = "goals", episodes = 8, dial_episodes = 4 }
    data.mixed = { rows = 300, epsilon = 0.5, further = [{ rows = 200, noise = 0.3 }] }
    [entries.lion]
    method = "lion"
    settings = { steps = 20, hidden = [8] }
    tune = 3
    dials = [1, 0]
    distance = true
    verdict = true
    searches = { episodes = [2], repeats = 1, strategies = ["Greedy"] }
    """
    outcome = leeway.study(write_study(tmp_path, text))
    assert outcome.failed == {}
    (result,), (run,) = read_results(outcome.results).values(), tmp_path.glob("*/runs/*/")
    assert json.loads((run / "run.json").read_text())["data"]["transitions"] == 500
    assert result.dial == leeway.tune(run, plant="world2d", budget=3).dial
    expected = [
        leeway.evaluate(run, plant="world2d", dial=dial, episodes=episodes, seed=1).mean_return
        for dial, episodes in ((0, 8), (1, 4))
    ]
    assert result.curve.returns == pytest.approx(expected, rel=1e-4)
    assert result.curve.distances[0] == 0 < result.curve.distances[1]
    improvements = result.judged.gains
    ratio = (1 + improvements[-1]) / (1 + improvements[0])
    assert ratio == pytest.approx(expected[1] / expected[0], rel=0.01)
    assert result.searches[0].strategy == "greedy"
    assert [path.name for path in outcome.pictures] == ["study-dials.png", "study-searches.png"]


def test_dask_results_match_local_after_worker_kill(local_outcome, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        pids, killed = client.run(os.getpid), []

        def kill_busy_worker():
            while not [*tmp_path.glob("leeway-work/runs/*/run.json")]:
                time.sleep(0.05)
            killed.append(next(address for address, tasks in client.processing().items() if tasks))
            os.kill(pids[killed[0]], signal.SIGKILL)

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        outcome = leeway.study(write_study(tmp_path), scheduler=cluster.scheduler_address)
    assert len(killed) == 1
    assert load_rows(outcome) == load_rows(local_outcome)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bc"', '"bcc"', "Did you mean 'bc'"),
        ("steps =", "step =", "Did you mean 'steps'"),
        ("wind =", "wnid =", "Did you mean 'wind'"),
        ('["logged"]', '["loged"]', "Did you mean 'logged'"),
        ("rows = 500", "", "give a file, or a policy and rows"),
        ("metrics", "metric", "no such key"),
        ("[0, 1]", str([*range(20_000)]), "at most 10,000"),
        ("[data.world]", "[data.world", "must be TOML"),
        ('"goals"', '"goal"', "Did you mean 'goals'"),
        ('"goals"', '"$NOWHERE/goals.npz"', "There is no file"),
        ('"bc"', '"hydro"\nsimulator = "drfit"', "Did you mean 'world2d:drift'"),
        ('"bc"', '"hydro"', "needs a simulator"),
        ('method = "bc"', "", "metrics needs a method"),
        ('method = "bc"', 'method = "bc"\ntune = 5', "bc has no dial"),
        ("[entries.logged]", '[entries.logged]\ndata = ["w?"]', "Unknown data 'w"),
        ("rows = 500", "rows = 500\nrelogged = true", "Exclude it from the entry 'logged'"),
        ("seeds", 'relative_to = ["paper"]\nseeds', "vary 'paper'"),
        ("seeds", 'portraits = ["hoper"]\nseeds', "Did you mean 'hopper'"),
    ],
    ids=lambda text: text[:12],
)
def test_invalid_study_is_rejected_before_any_run(tmp_path, old, new, message):
    with pytest.raises(leeway.InputError, match=message):
        leeway.study(write_study(tmp_path, STUDY.replace(old, new)))
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_shared_ensemble_is_fitted_once_with_identical_checkpoint(toy_log, tmp_path):
    def train_hydro(name, **options):
        progress = []
        options["on_progress"] = lambda stage, update, total: progress.append((stage, update))
        run = toy.train(toy_log, "hydro", tmp_path / name, {"steps": 250}, **options)
        return (run.path / "checkpoint.safetensors").read_bytes(), ("ensemble", 0) in progress

    expected, _ = train_hydro("unshared")
    assert [train_hydro(x, shared=tmp_path / "shared") for x in "ab"] == [
        (expected, True),
        (expected, False),
    ]


def test_scoring_replaces_plant_definition_of_return(tmp_path):
    dataset = 'plant = "world2d"\npolicy = "goals"\nrows = 500\nepisodes = 3\n'
    scorings = {"first": "steps = 1", "two": "steps = 2", "halved": "steps = 2, discount = 0.5"}
    tables = "".join(f"[data.{x}]\nscoring = {{ {keys} }}\n" for x, keys in scorings.items())
    study_path = write_study(tmp_path, f"[common]\n{dataset}{tables}[entries.logged]\n")
    rows = load_rows(leeway.study(study_path, workers=1))
    first, two, halved = (
        rows[f"{name}: logged, seed 0"]["cases"]["nominal"]["returns"][0] for name in scorings
    )
    assert two > first > 0
    assert halved == pytest.approx(first + 0.5 * (two - first), rel=1e-3)
