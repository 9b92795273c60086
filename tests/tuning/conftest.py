import json
from pathlib import Path

import onnx
import pytest
from tuning.tank_logs import TASK

from leeway.runtime.controller import CHECKSUM_PLACEHOLDER, add_checksum

STORED_CONTROLLER_PATH = Path(__file__).parents[1] / "stored/v1/run/controller.onnx"


def replace_task(path, task):
    """Return the bytes of the controller in `path`, with `task` in its metadata."""
    model = onnx.load(path)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    metadata = json.loads(properties["leeway"]) | {"task": task.model_dump(mode="json")}
    onnx.helper.set_model_props(
        model, {"leeway": json.dumps(metadata), "sha256": CHECKSUM_PLACEHOLDER}
    )
    return add_checksum(model.SerializeToString())


@pytest.fixture(scope="session")
def tank_controller():
    """The bytes of a stored controller whose metadata names `tank_logs.TASK`.

    `ask` and `tell` never run the graph, so this saves a training.
    """
    return replace_task(STORED_CONTROLLER_PATH, TASK)


@pytest.fixture
def tank_run(tank_controller, tmp_path):
    """A run directory with that controller and no verdict."""
    (directory := tmp_path / "run").mkdir()
    (directory / "controller.onnx").write_bytes(tank_controller)
    return directory
