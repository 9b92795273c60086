"""Small runs of every method, interrupted in the last stage, with the inputs that resume them.

`vN/interrupted/` holds the log, the tasks, the simulator and `commands.json`, which gives each
run's arguments. For each method, `METHOD/` is the interrupted run, and `METHOD.npz` holds the last
stage's network parameters at the end of an uninterrupted run, by checkpoint name.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import leeway
from leeway.runs.migrations import migrate_array_name
from leeway.training.checkpoint import Checkpoint

TASK = """reward = "-abs(level - target)"
period = 1
observations.level = {}
setpoints.target = { min = 45, max = 55 }
actions.pump = { min = 0, max = 10 }
"""
SIMULATOR = """def step(state, action):
    return {"level": state["level"] + action["pump"] - 4.7}
"""
_EPISODE_COUNT, _EPISODE_LENGTH = 12, 20
# Fraction of the distance that the parameters still have to move. Limiting XLA to SSE4.2, as on
# another processor, gave at most 7e-7.
RESUME_TOLERANCE = 1e-3

_BATCH = {"steps": 300, "hidden": 4, "batch_size": 8}
_BCQ = _BATCH | {"proposal_hidden": 4, "warm_up_steps": 20, "anneal": False}
_SAC = _BATCH | {"anneal": False}
_ROLLOUTS = {"rollouts": 4, "rollout_length": 3}
_ENSEMBLE = {"members": 2, "model_hidden": 4, "model_steps": 20}
_PER_SAMPLE_DUAL = {"dual": "per-sample", "dual_hidden": 4}
_CLONE = {"clone_hidden": 4, "clone_steps": 20}
SETTINGS = {
    "leeway": _BATCH | _CLONE | {"steps": 60, "twin_hidden": 4, "twin_steps": 20},
    "bc": _BATCH,
    "pql": _BCQ | {"filtered_share": 0.1, "density_steps": 20},
    "rfqi": _BCQ | _PER_SAMPLE_DUAL,
    "hydro": _BCQ | _ROLLOUTS | _ENSEMBLE | {"gap": "classifier", "filtered": False},
    "lion": _BATCH
    | _CLONE
    | {"steps": 40, "rollout_length": 5, "members": 2, "anneal": False}
    | {"cell_width": 4, "cell_steps": 20, "lookahead": 4},
    "cql": _SAC,
    "iql": _SAC,
    "td3bc": _SAC,
    "rebrac": _SAC,
    "h2o": _SAC | _ROLLOUTS,
    "par": _SAC | _ROLLOUTS,
    "vgdf": _SAC | _ROLLOUTS | _ENSEMBLE,
}


class StopTrainingError(Exception):
    """Raised from `on_progress`."""


def get_last_stage_name(method):
    return "clone" if method == "bc" else "improve"


def stop_at(stage_name, min_update):
    """Return an `on_progress` that interrupts training at `min_update` of that stage."""

    def on_progress(stage, done, planned):
        if stage == stage_name and done >= min_update:
            raise StopTrainingError

    return on_progress


def run_command(directory, method, **changes):
    """Call `train` with the arguments in `directory/commands.json`, updated by `changes`."""
    arguments = json.loads((directory / "commands.json").read_text())[method]
    path_keys = arguments.keys() & {"log", "task", "simulator", "out"}
    paths = {key: directory / arguments[key] for key in path_keys}
    return leeway.train(**arguments | paths | changes)


def measure_resume_error(directory, version, method):
    """Return the distance from the stored final parameters, relative to that before resuming."""
    with np.load(directory / f"{method}.npz") as stored:
        expected = {migrate_array_name(name, version): stored[name] for name in stored}

    def measure_distance():
        arrays = Checkpoint.read(directory / method / "checkpoint.safetensors").arrays
        return np.sqrt(sum(np.square(arrays[name] - x).sum() for name, x in expected.items()))

    initial_distance = measure_distance()
    with pytest.raises(StopTrainingError):
        run_command(directory, method, on_progress=stop_at("export", 0))
    return measure_distance() / initial_distance


def _generate_log():
    """A tank under noisy proportional control. No failure rule explains its terminal rows."""
    rng = np.random.default_rng(0)
    rows = []
    for episode in range(_EPISODE_COUNT):
        level, target = rng.uniform(40, 60), rng.uniform(48, 52)
        for step in range(_EPISODE_LENGTH):
            pump = np.clip(5 + 0.1 * (target - level) + rng.normal(), 0, 10)
            next_level = level + pump - 5 + rng.normal(0, 0.05)
            is_terminal = step == _EPISODE_LENGTH - 1 and episode % 3 == 0
            rows.append(([level, target], [pump], [next_level, target], is_terminal))
            level = next_level
    observations, actions, next_observations, terminals = zip(*rows, strict=True)
    return {
        "observations": np.float32(observations),
        "actions": np.float32(actions),
        "next_observations": np.float32(next_observations),
        "terminals": np.array(terminals),
    }


def write_interrupted_runs(directory):
    directory.mkdir(parents=True)
    np.savez_compressed(directory / "log.npz", **_generate_log())
    (directory / "task.toml").write_text(TASK)
    (directory / "task_with_history.toml").write_text("history = 3\n" + TASK)
    (directory / "simulator.py").write_text(SIMULATOR)
    commands = {
        method: {
            "log": "log.npz",
            "task": "task_with_history.toml" if method == "lion" else "task.toml",
            "simulator": "simulator.py",
            "out": method,
            "method": method,
            "settings": settings | {"precision": "float32"},
            "report": False,
        }
        for method, settings in SETTINGS.items()
    }
    (directory / "commands.json").write_text(json.dumps(commands, indent=2) + "\n")
    for method in SETTINGS:
        write_interrupted_run(directory, method)


def write_interrupted_run(directory, method):
    """Write `METHOD/` and `METHOD.npz`, from the method's entry in `directory/commands.json`."""
    stage_name = get_last_stage_name(method)
    with suppress(StopTrainingError):
        run_command(directory, method, on_progress=stop_at(stage_name, 1))
    (directory / method / ".lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as uninterrupted:
        with suppress(StopTrainingError):
            run_command(directory, method, out=uninterrupted, on_progress=stop_at("export", 0))
        arrays = load_file(Path(uninterrupted) / "checkpoint.safetensors")
    initial = load_file(directory / method / "checkpoint.safetensors")
    parameters = {
        name: array
        for name, array in arrays.items()
        if ".params." in name and not np.array_equal(array, initial[name])
    }
    np.savez_compressed(directory / f"{method}.npz", **parameters)
