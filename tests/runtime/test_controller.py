import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import leeway
from leeway import Controller, InputError, LeewayError, Task
from leeway.exporting.onnx_export import check_parity, export_controller
from leeway.methods import METHODS
from leeway.runtime.controller import INPUTS, open_session
from leeway.training.stage import Problem

TASK = Task(
    reward="-abs(level - target)",
    failure="level > 20 or abs(change(level)) > 8 and not target == 0",
    history=2,
    observations={"level": {}},
    setpoints={"target": {}},
    actions={
        "pump": {"min": 0, "max": 10, "max_step": 1, "fallback": 0},
        "valve": {"min": 0, "max": 4, "fallback": 0.5},
        "stuck": {"min": 0, "max": 10},
    },
)


@pytest.fixture(scope="module")
def log():
    """Level and target have mean 4 and standard deviation 2."""
    signals = np.tile([[2.0, 6.0], [6.0, 2.0]], (10, 1))
    arrays = {
        "observations": signals,
        "next_observations": signals[:, ::-1],
        "actions": np.tile([[2, 1, 7], [3, 2, 7]], (10, 1)),
        "previous_actions": np.tile([2, 1, 7], (20, 1)),
        "terminals": np.zeros(20),
    }
    return leeway.read_log(arrays, TASK)


@pytest.fixture(scope="module")
def path(log, tmp_path_factory):
    def policy(state, dial):
        """The pump is at its maximum. The valve is 2 + (the earlier level − 4)/2."""
        return jnp.stack([0 * state[:, 0] + 1, state[:, 0] / 2, state[:, 2]], axis=1)

    path = tmp_path_factory.mktemp("controller") / "controller.onnx"
    method = replace(METHODS["bc"], build_policy=lambda state: policy)
    path.write_bytes(export_controller(method, None, Problem.from_log(log, None)))
    return path


def make_readings(**changes):
    return {"level": 4, "target": 4, "pump": 2.5, "valve": 1, "stuck": 7} | changes


def test_history_starts_as_copies_and_reset_clears_it(path):
    controller = Controller(path)
    assert [controller.act(make_readings(level=x))["valve"] for x in (5, 6, 7)] == [2.5, 2.5, 3]
    controller.reset()
    assert controller.act(make_readings(level=2))["valve"] == 1


def test_transfer_is_bumpless_and_limits_override_max_step(path):
    controller = Controller(path)
    moves = [controller.act(make_readings(pump=x)) for x in (2.5, 9.5, 10.2, -0.2)]
    assert [(round(x["pump"], 5), x.status) for x in moves] == [
        (x, "ok") for x in (3.5, 10, 10, 0.8)
    ]


@pytest.mark.parametrize("readback", [10.5, 30, -30, -1, 32767])
def test_impossible_readback_trips_within_max_step_of_last_move(path, readback):
    controller = Controller(path)
    assert controller.act(make_readings(pump=5))["pump"] == 6
    move = controller.act(make_readings(pump=readback))
    assert (move["pump"], move.status) == (5, "tripped")


def test_constant_logged_action_stays_constant(path):
    assert Controller(path).act(make_readings(level=9, stuck=1))["stuck"] == 7


@pytest.mark.parametrize(
    "fault", [{"level": 21}, {"level": 13}, {"target": np.nan}, {"level": None}]
)
def test_fault_trips_to_fallback_within_max_step(path, fault):
    controller = Controller(path)
    assert controller.act(make_readings()).status == "ok"
    move = controller.act(make_readings(pump=6, **fault))
    assert (dict(move), move.status) == ({"pump": 5, "valve": 0.5, "stuck": 7}, "tripped")


def test_fault_code_in_history_gives_fallback(path):
    controller = Controller(path)
    moves = [controller.act(make_readings(target=x)) for x in (4, -9999, 4, 4, 998)]
    assert [x.status for x in moves] == ["ok", "tripped", "tripped", "ok", "ok"]
    assert [x["valve"] for x in moves] == [2, 0.5, 0.5, 2, 2]


def test_nan_readback_trips_from_last_move(path):
    controller = Controller(path)
    assert controller.act(make_readings(pump=8))["pump"] == 9
    move = controller.act(make_readings(pump=np.nan))
    assert (move["pump"], move.status) == (8, "tripped")


@pytest.mark.parametrize(
    ("times", "expected_valves", "expected_statuses"),
    [
        ((0, 5, 10, 60), [2.5, 2.5, 3, 1], ["ok", "ok", "ok", "late"]),
        ((0, 10, 20, 25), [2.5, 2.5, 3, 3.5], ["ok", "late", "late", "ok"]),
        ((0, 60, 120, 180), [2.5, 3, 3, 3.5], ["ok", "late", "late", "late"]),
        ((0, 0, 0.001, 7), [2.5, 2.5, 3, 3.5], ["ok"] * 4),
    ],
    ids=["pause", "half rate", "very slow loop", "faster than real time"],
)
def test_history_restarts_only_after_a_pause(
    path, monkeypatch, times, expected_valves, expected_statuses
):
    controller, clock = Controller(path), iter(times)
    controller.metadata["period"] = 5
    monkeypatch.setattr(time, "monotonic", lambda: next(clock, times[-1]))
    moves = [controller.act(make_readings(level=x)) for x in (5, 6, 7, 2)]
    assert [x["valve"] for x in moves] == expected_valves
    assert [x.status for x in moves] == expected_statuses


def test_timestamp_must_be_finite(path):
    with pytest.raises(InputError, match="timestamp must be a finite number"):
        Controller(path).act(make_readings(), timestamp=float("nan"))


def test_threads_that_share_a_controller_get_their_own_moves(path):
    controller = Controller(path)

    def count_wrong_moves(pump):
        wrong_count = 0
        for index in range(1500):
            wrong_count += controller.act(make_readings(pump=pump))["pump"] != pump + 1
            if index % 100 == 0:
                controller.reset()
        return wrong_count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_wrong_moves, (1, 3, 5, 7))) == 0


def test_step_batch_rejects_a_state_of_another_batch(path):
    controller, window = Controller(path), (np.full((3, 2, 2), 4), np.ones((3, 2, 3)))
    state = controller.step_batch(*window)[2]
    with pytest.raises(InputError, match="state must have shape"):
        controller.step_batch(*window, state=state[:2])


def test_non_finite_state_is_reinitialized(path):
    controller, window = Controller(path), (np.full((2, 2, 2), 4), np.ones((2, 2, 3)))
    expected = controller.step_batch(*window)
    state = expected[2].copy()
    state[:, 7] = np.nan, np.inf
    np.testing.assert_equal(controller.step_batch(*window, state=state), expected)


def test_version_1_file_keeps_its_timing_and_readback_handling():
    controller = Controller(Path(__file__).parents[1] / "stored/v1/run")
    first = controller.act({"x": 1, "y": 8}, 1.0, timestamp=0)
    late = controller.act({"x": 1, "y": 8}, 1.0, timestamp=100)
    unknown = controller.act({"x": 2, "y": 5, "dx": np.nan, "dy": np.nan}, timestamp=101)
    assert [(dict(x), x.status) for x in (late, unknown)] == [
        (dict(first), "ok"),
        (dict(first), "tripped"),
    ]
    window = np.ones((3, controller.history, 2)), np.zeros((3, controller.history, 2))
    *outputs, state = controller.step_batch(*window)
    np.testing.assert_equal(outputs, controller.act_batch(*window))
    assert state.shape == (3, 0)


@pytest.mark.parametrize(
    "rule",
    [
        "level / (target + 1e-9) < 0.2",
        "level / max(target, 1e-9) < 0.2",
        "min(max(level, 60), 70) > 65 or min(max(level, 0), 40) < 1",
    ],
)
def test_exported_failure_rule_matches_task(log, rule):
    log = replace(log, task=Task(**TASK.model_dump() | {"failure": rule}))
    method = replace(METHODS["bc"], build_policy=lambda _: lambda state, dial: state[:, :3])
    session = open_session(export_controller(method, None, Problem.from_log(log, None)), "")
    rows = np.float32([[[0, 0]] * 2, [[4, 4]] * 2]), np.ones((2, 2, 3), "f"), np.zeros(2, "f")
    assert session.run(["status"], dict(zip(INPUTS, rows, strict=True)))[0].tolist() == [2, 0]


def test_array_and_mapping_readings_give_same_move(path):
    move = Controller(path).act(np.array(list(make_readings().values())))
    assert (
        np.asarray(move).tolist()
        == list(Controller(path).act(make_readings()).values())
        == [3.5, 2, 7]
    )


@pytest.mark.parametrize(
    ("invalid_readings", "dial", "message"),
    [
        ({"level": 4, "target": 4}, 0, "Missing readings: pump, valve, stuck"),
        ([4, 4], 0, "Give 5 readings"),
        (make_readings(level="high"), 0, "must be numbers"),
        (make_readings(), None, "from 0 to 1"),
        (make_readings(), 1.5, "from 0 to 1"),
        (make_readings(), float("nan"), "from 0 to 1"),
    ],
)
def test_invalid_arguments_raise_input_error(path, invalid_readings, dial, message):
    with pytest.raises(InputError, match=message):
        Controller(path).act(invalid_readings, dial)


def test_trip_without_readback_holds_last_move(toy_run):
    controller = Controller(toy_run)
    last = controller.act({"level": 40})
    assert controller.act([np.nan])["pump"] == last["pump"]


def test_parity_check_rejects_mismatch(path, log):
    def other_policy(observation, previous_action, dial, state):
        return previous_action[:, -1], 0 * dial, state

    with pytest.raises(LeewayError, match="differs from the trained one"):
        check_parity(path.read_bytes(), other_policy, log, Controller(path).metadata["state_size"])


def test_truncated_file_raises_input_error(path, tmp_path):
    (tmp_path / "controller.onnx").write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="is damaged"):
        Controller(tmp_path)


def test_acting_imports_neither_jax_nor_mujoco(path):
    script = (
        "import sys, leeway; leeway.Controller(sys.argv[1]).act([4, 4, 2, 1, 7]);"
        "assert not {'jax', 'mujoco'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
