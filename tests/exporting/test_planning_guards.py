"""The exported file's discrete actions and preview input, around a policy that is known."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import leeway
from leeway.data.preview import get_logged_previews
from leeway.exporting.onnx_export import export_controller
from leeway.exporting.preview_guard import PreviewGuard
from leeway.exporting.validation_limits import derive_validation_limits
from leeway.methods import METHODS
from leeway.training.stage import Problem

DWELL, STAGES = 3, (0, 1, 3)
TASK = leeway.Task(
    reward="-price * stage",
    failure="temperature > 40",
    period=60,
    history=4,
    observations={"temperature": {}},
    disturbances={"price": {"preview": 2}},
    setpoints={"demand": {"preview": 1}},
    actions={
        "stage": {"values": STAGES, "min_dwell": 60 * DWELL, "max_step": 2, "fallback": 0},
        "valve": {"min": -20, "max": 20},
    },
)


class WindowProblem(Problem):
    def wrap_policy(self, policy):
        return policy


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    readings = rng.uniform([19, 1, 0], [21, 5, 3], (500, 3))
    actions = np.column_stack([rng.choice(STAGES, 500), rng.uniform(-20, 20, 500)])
    ends = {"terminals": np.zeros(500, bool), "timeouts": np.arange(500) == 250}
    return leeway.read_log({"observations": readings, "actions": actions} | ends, TASK)


@pytest.fixture(scope="module")
def controller_path(log, tmp_path_factory):
    """The stage is the demand, and the valve the last previewed price plus the next demand."""

    def policy(window, dial):
        return jnp.stack([window.readings[:, -1, 2], window.preview[:, 1:].sum(axis=1)], axis=1)

    method = replace(METHODS["bc"], build_policy=lambda state: policy)
    problem = WindowProblem(log, Problem.from_log(log, None).normalizer, None)
    path = tmp_path_factory.mktemp("planning") / "controller.onnx"
    path.write_bytes(export_controller(method, None, problem))
    return path


def build_readings(demand=1.0, stage=0.0, price=(2, 3, 4), temperature=20.0):
    readings = {"temperature": temperature, "price": price, "demand": (demand, 1)}
    return readings | {"stage": stage, "valve": 0}


def test_logged_preview_stops_at_the_end_of_an_episode(log):
    end = np.flatnonzero(log.ends)[0]
    previews = get_logged_previews(log, np.array([5, end]))
    assert previews[0].tolist() == [*log.readings[6:8, 1], log.readings[6, 2]]
    assert previews[1].tolist() == log.next_readings[end, [1, 1, 2]].tolist()


def test_stage_follows_the_demand_at_the_dwell_and_max_step(controller_path):
    controller, stages = leeway.Controller(controller_path), [0]
    for demand in [0.4, 2.9, 2.9, 2.9, 2.9, 0, 0, 0, 0, 0, 0]:
        stages.append(controller.act(build_readings(demand, stages[-1]))["stage"])
    assert stages[1:] == [0, 1, 1, 1, 3, 3, 3, 1, 1, 1, 0]


def test_stage_rests_after_an_operator_has_switched_it(controller_path):
    controller = leeway.Controller(controller_path)
    moves = [controller.act(build_readings(0, stage)) for stage in (0, 0, 1, 1, 1, 1)]
    assert [move["stage"] for move in moves] == [0, 0, 1, 1, 1, 0]


def test_values_and_dwell_hold_for_any_input(controller_path):
    controller, rng = leeway.Controller(controller_path), np.random.default_rng(0)
    rows = rng.uniform([19, 1, 0, -0.05, -20], [21, 5, 3, 3, 20], (64, 204, 5))
    faults = rng.choice([np.nan, np.inf, -np.inf, -9999, 1e30, 45, 0], rows.shape)
    rows = np.where(rng.random(rows.shape) < np.linspace(0, 0.2, 64)[:, None, None], faults, rows)
    state, stages = None, []
    for period in range(200):
        window = rows[:, period : period + 4]
        actions, _, state = controller.step_batch(window[..., :3], window[..., 3:], 1, state)
        stages.append(actions[:, 0])
    assert set(np.unique(stages)) == set(STAGES)
    moves = np.diff(stages, axis=0)
    assert abs(moves).max() == 2
    assert min(np.diff(np.flatnonzero(column)).min(initial=99) for column in moves.T) == DWELL


def test_window_keeps_the_dwell_without_state(controller_path):
    readings = np.tile([20.0, 2, 0], (2, 4, 1))
    applied = np.array([[0, 0, 1, 1], [0, 1, 1, 1]])[..., None] * [1, 0]
    actions, _ = leeway.Controller(controller_path).act_batch(readings, applied)
    assert actions[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("price", "expected_valve", "expected_status"),
    [((2, 3, 4), 5, "ok"), ((2, 3, np.nan), 3, "degraded"), ((2, 3, -9999), 3, "degraded")],
)
def test_faulty_preview_is_the_present_value(
    controller_path, price, expected_valve, expected_status
):
    move = leeway.Controller(controller_path).act(build_readings(price=price))
    assert (move["valve"], move.status) == (expected_valve, expected_status)


def test_implausible_preview_is_clipped(controller_path):
    move = leeway.Controller(controller_path).act([20, (2, 3, 500), (1, 1), 0, 0])
    assert move["valve"] == pytest.approx(5 + 0.75 * 4 + 1, abs=0.1)


def test_omitted_preview_holds_the_present_values(controller_path):
    readings = np.tile([[[20.0, 2, 1]], [[20, 4, 3]]], (1, 4, 1))
    actions, statuses = leeway.Controller(controller_path).act_batch(readings, np.zeros((2, 4, 2)))
    assert (actions[:, 1].tolist(), statuses.tolist()) == ([3, 7], [3, 3])


@pytest.mark.parametrize("price", [2.0, (2, 3), (2, 3, 4, 5)])
def test_preview_of_the_wrong_length_is_refused(controller_path, price):
    with pytest.raises(leeway.InputError, match="price has preview = 2"):
        leeway.Controller(controller_path).act(build_readings(price=price))


def test_preview_within_support_is_not_clipped_to_logged_range(log):
    support = np.array(log.reading_range) * [1, 1, 4]
    guard = PreviewGuard.from_log(log, derive_validation_limits(log), support)
    preview, _ = guard.validate_preview(np.array([[2.0, 3, 10]]), np.array([[20.0, 2, 10]]))
    assert preview.tolist() == [[2, 3, 10]]
