"""The plant of the stored identified runs, as a built-in plant that an OPC UA server can serve."""

import json
import shutil
from collections import deque
from pathlib import Path

import numpy as np
from linear_plant import SINGLE_LOOP

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Plant
from leeway.plants.process import build_outcome, sample_step_changes
from leeway.serving.simulated_plant import SimulatedPlant

STORED = Path(__file__).parent / "stored/v2/identified"
TASK = SINGLE_LOOP.build_task()


class _LagEnv:
    def __init__(self, sweep, values, rng):
        self._numerator, _, dead_time, self._rate, _ = SINGLE_LOOP.parameters[0, 0]
        self._actions = deque([0.0] * int(dead_time + 1), maxlen=int(dead_time + 1))
        self._rng, self._state, self._load = rng, 0.0, 0.0
        self.first_readings = self._readings = np.zeros((1, 2))

    def step(self, active_indices, actions):
        window = Window.from_initial_row(self._readings, np.array([[self._actions[-1]]]), 1)
        self._actions.append(actions.item())
        self._state += self._numerator * self._actions[0] - self._rate * self._state
        self._load += self._rng.normal(0, 0.01) - 0.002 * self._load
        output = self._state + self._load + self._rng.normal(0, 0.02)
        setpoint = sample_step_changes(self._readings[0, 1:], 0, 0.5, self._rng).item()
        self._readings = np.array([[output, setpoint]])
        return build_outcome(TASK, window, actions, self._readings)


def build_simulated_plant(seed=0):
    policies = {"pi": lambda window, rng: SINGLE_LOOP.compute_pi_action(window)}
    return SimulatedPlant(Plant("lag", TASK, _LagEnv, policies=policies), seed)


async def cause_failure(rig):
    """Make the next period trip, under a failure rule that holds."""
    rig.loop.task = Task(**rig.loop.task.model_dump() | {"failure": "y0 > 1000"})
    rig.server.wrong_values["y0"] = 1e6
    await rig.step()
    rig.server.wrong_values.clear()
    assert rig.loop.state == "tripped"
    await rig.step()


def read_events(directory, *kinds):
    lines = (directory / "recordings/plant/events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] in kinds]


def copy_run(directory, method="pid", settling_periods=10, **verdict):
    """Copy a stored run to `directory`/run, with the given keys of its verdict replaced."""
    run = shutil.copytree(STORED / method, directory / "run")
    assessment = json.loads((run / "assessment.json").read_text())
    del assessment["checksum"]
    assessment["verdict"] |= verdict
    assessment["settling_periods"] = settling_periods  # Keeps trials short.
    (run / "assessment.json").write_text(json.dumps(assessment))
    return run
