"""Writes the files of today's format version. Those of a released version are never written again.

python tests/stored/write.py
"""

import json
import shutil
import sys
from pathlib import Path

import leeway
from leeway.runs.document import FORMAT_VERSION

SETTINGS = {"steps": 50, "hidden": 4, "twin_hidden": 4, "clone_hidden": 4, "batch_size": 4}
READINGS = {"x": 1.0, "y": 8.0}
STUDY = """seeds = [0]
data.world = { plant = "world2d", policy = "goals", rows = 100, sweeps = { wind = 2 } }
entries.logged = {}
"""


def train(directory, report=True):
    return leeway.train(
        directory / "log.npz", out=directory / "run", settings=SETTINGS, report=report
    )


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # The import root of the tests.
    from stored.identified import write_identified_runs
    from stored.interrupted import write_interrupted_runs

    directory = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    leeway.collect("world2d", policy="goals", epsilon=0.5, rows=100, out=directory / "log.npz")
    run = train(directory)
    leeway.evaluate(run, plant="world2d", episodes=2)
    for dial, score in ((0, 1.5), (0.25, 4.0)):
        leeway.tune(run, tell=score, dial=dial)
    expected = {
        "asked": leeway.tune(run, ask=True, override_verdict=True).dial,
        "moves": [dict(leeway.Controller(run).act(READINGS, dial)) for dial in (0, 1)],
    }
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    (directory / "study.toml").write_text(STUDY)
    shutil.rmtree(leeway.study(directory / "study.toml").tables.parent)
    write_interrupted_runs(directory / "interrupted")
    write_identified_runs(directory / "identified")
    for path in [run.report, *directory.rglob(".*lock")]:
        path.unlink()
