"""The task and the configurations of `serve` for a simulated plant, one for each step."""

from collections.abc import Iterable
from typing import Any

import tomlkit

from leeway.data.task import Task
from leeway.serving.plant_server import format_node_id


def build_controller_tables(task: Task, endpoint: str) -> dict[str, dict[str, Any]]:
    """Return a `[[controllers]]` table for each step, without `plant_time`."""

    def map_nodes(names: Iterable[str], suffix: str = "") -> dict[str, str]:
        return {name: format_node_id(name + suffix) for name in names}

    server = {"name": "plant", "endpoint": endpoint, "security": "none"}
    common = {
        "enable": format_node_id("plant.enable"),
        "inputs": map_nodes([*task.signals, *task.actions]),
        **({} if task.period else {"period": 1.0}),
    }
    outputs = {
        "heartbeat": format_node_id("plant.heartbeat"),
        "outputs": map_nodes(task.actions, ".demand"),
    }
    offsets = {
        "heartbeat": format_node_id("plant.test_heartbeat"),
        "offsets": map_nodes([*task.setpoints, *task.actions], ".offset"),
    }
    steps = {
        "record": {"mode": "shadow", "task": "task.toml"},
        "excite": {"mode": "excite", "task": "task.toml", "plan": "plan.csv", **offsets},
        "shadow": {"mode": "shadow", "run": "run"},
        "trial": {"mode": "trial", "run": "run", **outputs},
        "control": {"mode": "control", "run": "run", **outputs},
    }
    return {step: server | keys | common for step, keys in steps.items()}


def format_plant_files(task: Task, endpoint: str) -> dict[str, str]:
    """Return the text of `task.toml` and of each step's configuration, by file name."""
    files = {"task.toml": tomlkit.dumps(task.model_dump(mode="json", exclude_defaults=True))}
    for step, table in build_controller_tables(task, endpoint).items():
        table["plant_time"] = format_node_id("plant.time")
        files[f"{step}.toml"] = tomlkit.dumps({"controllers": [table]})
    return files
