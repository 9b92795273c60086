"""Small runs on an identified plant: `pid` and `mpc` finished, and the default method interrupted.

`vN/identified/` has the layout of `vN/interrupted/` without a simulator. `expected.json` holds the
finished controllers' actions at dials 0 and 1, on some windows of the log.
"""

import json

import numpy as np
from linear_plant import SINGLE_LOOP
from stored.interrupted import run_command, write_interrupted_run

import leeway
from leeway.readers.d4rl import to_arrays

TASK = """reward = "-abs(y0 - r0) - 0.2 * abs(change(u0))"
period = 5
observations.y0 = {}
setpoints.r0 = {}
actions.u0 = { min = -10, max = 10 }
"""
FINISHED_METHODS = "pid", "mpc"
# No setting names the dynamics, so the default method derives it from the log.
SETTINGS = {"pid": {}, "mpc": {}} | {
    "leeway": {"steps": 24, "hidden": 4, "batch_size": 4, "lookahead": 32}
}
_ROW_COUNT, _WINDOW_ROWS = 600, np.array([300, 302, 405])  # At and after setpoint steps.


def compute_actions(directory, method):
    """Return [2, windows], the actions of a finished run at dials 0 and 1."""
    controller = leeway.Controller(directory / method)
    log = leeway.read_log(directory / "log.npz", directory / "task.toml")
    windows = log.get_windows(_WINDOW_ROWS, controller.history)
    return np.array([controller.act_batch(*windows, dial)[0][:, 0] for dial in (0, 1)])


def write_identified_runs(directory):
    directory.mkdir(parents=True)
    log = SINGLE_LOOP.record_log(SINGLE_LOOP.sample_scenario(_ROW_COUNT))
    np.savez_compressed(directory / "log.npz", **to_arrays(log))
    (directory / "task.toml").write_text(TASK)
    commands = {
        method: {
            "log": "log.npz",
            "task": "task.toml",
            "out": method,
            "method": method,
            "settings": settings,
            "report": method in FINISHED_METHODS,
        }
        for method, settings in SETTINGS.items()
    }
    (directory / "commands.json").write_text(json.dumps(commands, indent=2) + "\n")
    expected = {}
    for method in FINISHED_METHODS:
        run_command(directory, method).report.unlink()
        expected[method] = compute_actions(directory, method).tolist()
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    write_interrupted_run(directory, "leeway")
