"""The contract that every method must satisfy."""

import json
import shutil

import numpy as np
import onnx
import pytest
import toy

import leeway
from leeway.data.window import Window
from leeway.methods import METHODS

CLASSICAL_METHODS = "pid", "mpc"  # They have one `design` stage, and read a window of rows.
DIAL_METHODS = "leeway", "lion", *CLASSICAL_METHODS


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def log(method, toy_log):
    if method not in CLASSICAL_METHODS:
        return toy_log
    response = {"input": "pump", "output": "level", "gain": 1, "integrating": True}
    return leeway.read_log(
        toy.make_arrays(), leeway.Task(**toy.TASK.model_dump() | {"responses": [response]})
    )


@pytest.fixture(scope="module")
def run(method, log, tmp_path_factory):
    return toy.train(log, method, tmp_path_factory.mktemp(method))


def compute_cost(run):
    """Return `toy.compute_cost` at dial 1, for a controller with a window of any length."""
    controller, window, action = leeway.Controller(run), None, None

    def compute_action(level):
        nonlocal window, action
        if window is None:
            applied = np.full((len(level), 1), 5.0)
            window = Window.from_initial_row(level[:, None], applied, controller.history)
        else:
            window = window.append_row(level[:, None], action)
        action = controller.act_batch(*window, 1)[0]
        return action[:, 0]

    return toy.compute_cost(compute_action)


def test_method_learns_toy_task(run):
    logged_cost = toy.compute_cost(toy.compute_logged_action)
    cost_ratio = compute_cost(run) / logged_cost
    if run.method == "bc":
        assert cost_ratio == pytest.approx(1, abs=0.15)
    else:
        assert cost_ratio < 0.5


def test_resumed_run_matches_uninterrupted_run(run, log, tmp_path):
    last_stage = "clone" if run.method == "bc" else "improve"
    model_stops = {
        "hydro": [("ensemble", 250)],
        "lion": [("ensemble", 250)],
        "leeway": [("twin", 1250)],
    }
    last_stop = ("design", 1) if run.method in CLASSICAL_METHODS else (last_stage, 500)
    for stop in (*model_stops.get(run.method, []), last_stop):
        with pytest.raises(toy.StoppedError):
            toy.train(log, run.method, tmp_path, on_progress=toy.make_stop_callback(*stop))
    assert toy.train(log, run.method, tmp_path).resumed_from == last_stop[1]
    for name in ("checkpoint.safetensors", "metrics.csv"):
        assert (tmp_path / name).read_bytes() == (run.path / name).read_bytes()
    assert compute_cost(tmp_path) == compute_cost(run)


def test_onnx_export_has_standard_interface(run):
    model = onnx.load(run.controller)
    shapes = {
        port.name: [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]
        for port in (*model.graph.input, *model.graph.output)
    }
    controller = leeway.Controller(run)
    state_size = controller.metadata["state_size"]
    history = controller.history if run.method in CLASSICAL_METHODS else 1
    assert shapes == {
        "observation": ["batch", history, 1],
        "previous_action": ["batch", history, 1],
        "dial": ["batch"],
        "state": ["state_batch", state_size],
        "action": ["batch", 1],
        "status": ["batch"],
        "next_state": ["batch", state_size],
    }
    operators = {node.op_type for node in model.graph.node}
    assert not [x for x in operators if x in ("If", "Loop", "Scan") or x.startswith("Random")]
    assert (model.ir_version, [(x.domain, x.version) for x in model.opset_import]) == (
        10,
        [("", 21)],
    )
    metadata = json.loads(model.metadata_props[0].value)
    assert (metadata["method"], metadata["has_dial"]) == (
        run.method,
        run.method in DIAL_METHODS,
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_export_matches_onnx_runtime(run, tmp_path):
    result = leeway.export(run, out=tmp_path)
    assert result.parity.max_action_error <= 1e-4
    assert result.vector_counts["ok"] > 100
    assert result.vector_counts["tripped"] > 10


def test_actions_within_limits_for_extreme_inputs(run):
    unfamiliar = -40 if run.method in CLASSICAL_METHODS else 5  # A linear plant's support is wider.
    levels = np.array([unfamiliar, 0, -99, -1e6, -3e38, 1e6, 3e38, np.inf, -np.inf, np.nan])
    levels = levels[:, None, None]
    controller = leeway.Controller(run)
    levels = levels.repeat(controller.history, axis=1)
    action, status = controller.act_batch(levels, np.full_like(levels, 4), dial=1)
    assert ((action >= 0) & (action <= 10)).all()
    assert status.tolist() == [int(run.method in DIAL_METHODS)] + [2] * 9
    assert (action[1:] == 4).all()


def test_measurement_jump_trips_until_value_returns(run):
    controller = leeway.Controller(run)
    results, pump = [], 5
    for level in (50, 5, 5.2, 4.9, *(51 + 0.01 * np.arange(controller.history))):
        readback = [pump] * (run.method in CLASSICAL_METHODS)
        results.append(controller.act([level, *readback], dial=1))
        pump = results[-1]["pump"]
    # The trip lasts until the last faulty row has left the rows that dial 0 reads.
    fallback_rows = 2 if run.method in CLASSICAL_METHODS else controller.history
    faulty = ["tripped"] * (2 + fallback_rows) + ["degraded"] * (controller.history - fallback_rows)
    assert [x.status for x in results] == ["ok", *faulty, "ok"]
    assert {x["pump"] for x in results[:4]} == {results[0]["pump"]}
