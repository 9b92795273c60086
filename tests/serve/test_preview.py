"""A preview, a clock, a constraint and a discrete action over OPC UA, around a known policy."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import leeway
from benchmarks.serve_rig import ObservedServer, build_table, run_service, write_config
from leeway.exporting.onnx_export import export_controller
from leeway.methods import METHODS
from leeway.plants.base import Outcome, Plant
from leeway.serving.simulated_plant import SimulatedPlant
from leeway.training.stage import Problem

TASK = leeway.Task(
    reward="-price * stage",
    period=60,
    history=2,
    observations={"temperature": {}},
    disturbances={"price": {"preview": 2}, "hour": {"clock": "day"}},
    constraints={"comfort": {"rule": "temperature >= 19"}},
    actions={"stage": {"values": (0, 1)}, "valve": {"min": 0, "max": 10}},
)
HOURS = (23.8 + np.arange(500) / 60) % 24  # Midnight comes while Leeway is in charge.
READINGS = np.column_stack([np.random.default_rng(0).uniform([19, 1], [21, 5], (500, 2)), HOURS])


class WindowProblem(Problem):
    def wrap_policy(self, policy):
        return policy


class ReplayEnv:
    def __init__(self, sweep, values, rng):
        self.first_readings, self._index = READINGS[:1], 0

    def step(self, active_indices, actions):
        self._index += 1
        return Outcome(READINGS[None, self._index], np.zeros(1), np.zeros(1, bool))

    def get_preview(self, active_indices):
        return READINGS[None, self._index + 1 : self._index + 3, 1]


def write_run(directory):
    """The stage is on if the next price is over 3, and the valve is the price after that."""

    def policy(window, dial):
        return jnp.stack([jnp.where(window.preview[:, 0] > 3, 1.0, 0.0), window.preview[:, 1]], 1)

    actions = np.column_stack([np.arange(500) % 2, READINGS[::-1, 1]])
    ends = dict.fromkeys(("terminals", "timeouts"), np.zeros(500, bool))
    log = leeway.read_log({"observations": READINGS, "actions": actions} | ends, TASK)
    method = replace(METHODS["bc"], build_policy=lambda state: policy)
    problem = WindowProblem(log, Problem.from_log(log, None).normalizer, None)
    directory.mkdir()
    (directory / "controller.onnx").write_bytes(export_controller(method, None, problem))


async def test_controller_receives_the_future_values_of_an_array_node(tmp_path):
    write_run(tmp_path / "run")
    async with ObservedServer(SimulatedPlant(Plant("prices", TASK, ReplayEnv))) as server:
        config = write_config(tmp_path, build_table(server, "control"))
        async with run_service(server, config, flush_interval=1e6) as rig:
            await rig.step(29)
            assert rig.loop.get_status().alarms == []
    stages, valves = (
        [write.value for write in server.writes if write.name == f"{name}.demand"][-20:]
        for name in TASK.actions
    )
    assert stages == (READINGS[11:31, 1] > 3).tolist()
    assert valves == pytest.approx(READINGS[12:32, 1], abs=1e-5)
    log = leeway.read_log(tmp_path / "recordings/plant")
    assert (log.task.clocks, log.task.constraints) == (TASK.clocks, TASK.constraints)
    assert log.readings[-1] == pytest.approx(READINGS[28], abs=1e-5)
