"""The readback guard in closed loop. Without state, the same file is the unguarded controller."""

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, LinearPlant, build_log

import leeway
from leeway.exporting.readback_guard import HOLD_PERIODS, ReadbackGuard
from leeway.runtime.controller import STATUSES

ROW_COUNT, SPAN = 400, 20
DEGRADED = STATUSES.index("degraded")


def simulate_loop(
    run,
    *,
    has_state=True,
    dial=1,
    delay=0,
    filter_weight=1,
    resolution=0,
    is_shadow=False,
    plant=SINGLE_LOOP,
):
    """Return the errors, the controller's actions and its statuses, each of shape [ROW_COUNT].

    The readback is `delay` periods late, passes a first-order filter, and is rounded to
    `resolution`. With `is_shadow`, the logging PI controller moves the actuator.
    """
    controller, outputs, state, position = leeway.Controller(run), [], None, 0
    readbacks = np.zeros((1, controller.history, 1))

    def compute_action(window):
        nonlocal state, position
        position += filter_weight * (window.applied[0, -1 - delay, 0] - position)
        readbacks[:, :-1] = readbacks[:, 1:]
        readbacks[:, -1] = round(position / resolution) * resolution if resolution else position
        action, status, state = controller.step_batch(
            window.readings, readbacks, dial, state if has_state else None
        )
        outputs.append((action[0, 0], status[0]))
        return plant.compute_pi_action(window) if is_shadow else action

    scenario = plant.sample_scenario(ROW_COUNT, seed=1)
    readings, _ = plant.simulate(scenario, compute_action, controller.history)
    return readings[1:, 0] - readings[1:, 1], *np.transpose(outputs)


def measure_final_travel(actions):
    return abs(np.diff(actions[-100:])).mean()


@pytest.mark.parametrize(
    ("method", "fault", "min_unguarded_travel"),
    [
        ("pid", {"delay": 1}, 0.9 * SPAN),
        ("pid", {"delay": 3, "resolution": 0.2}, 0.4 * SPAN),
        ("mpc", {"delay": 3}, 0.01 * SPAN),
        ("mpc", {"delay": 3, "filter_weight": 0.8}, 0.01 * SPAN),
    ],
)
def test_oscillation_from_faulty_readback_ends_in_control_at_dial_0(
    guarded_runs, method, fault, min_unguarded_travel
):
    run = guarded_runs / method
    _, unguarded_actions, unguarded_statuses = simulate_loop(run, has_state=False, **fault)
    assert measure_final_travel(unguarded_actions) > min_unguarded_travel
    assert DEGRADED not in unguarded_statuses

    errors, actions, statuses = simulate_loop(run, **fault)
    expected_errors, expected_actions, _ = simulate_loop(run, dial=0)
    assert (statuses[200:] == DEGRADED).all()
    assert measure_final_travel(actions) < 1.2 * measure_final_travel(expected_actions)
    assert abs(errors[-100:]).mean() < 1.2 * abs(expected_errors[-100:]).mean()


@pytest.mark.parametrize("method", ["pid", "mpc"])
@pytest.mark.parametrize(
    "condition",
    [
        {},
        {"plant": LinearPlant([[2.8]], dead_times=5)},
        {"is_shadow": True},
        {"is_shadow": True, "delay": 1, "resolution": 0.02 * SPAN},
    ],
    ids=["nominal", "changed_plant", "shadow", "shadow_with_faulty_readback"],
)
def test_guard_changes_no_output_without_readback_oscillation(guarded_runs, method, condition):
    np.testing.assert_array_equal(
        simulate_loop(guarded_runs / method, **condition),
        simulate_loop(guarded_runs / method, has_state=False, **condition),
    )


def test_hold_limits_windup_and_ends_after_hold_periods(guarded_runs):
    controller = leeway.Controller(guarded_runs / "pid")

    def compute_move(readback):
        return controller.act([0, 0.5, readback], 1, timestamp=0)

    moves = [compute_move(8 * (-1) ** index) for index in range(20)]
    assert (moves[0].status, moves[-1].status) == ("ok", "degraded")
    moves = [compute_move(0) for _ in range(HOLD_PERIODS + 1)]
    assert max(move["u0"] for move in moves[:-2]) == pytest.approx(0.25 * SPAN, abs=0.05)
    assert (moves[-3].status, moves[-1].status) == ("degraded", "ok")


def test_limits_exceed_logged_travel_and_skip_discrete_actions():
    actions = np.zeros((1000, 1))
    actions[500:540:2] = SPAN / 4  # 40 steps of a quarter of the range.
    readings = np.zeros((1001, 2))
    guard = ReadbackGuard.from_log(build_log(readings, actions, SINGLE_LOOP.build_task()))
    assert guard.allowance == pytest.approx([2 * 0.01 * SPAN])
    assert guard.threshold == pytest.approx([2 * 40 * (0.25 - 0.02) * SPAN])
    task = SINGLE_LOOP.build_task({"min": 0, "max": 5, "values": [0, 5]})
    guard = ReadbackGuard.from_log(build_log(readings, actions, task))
    assert guard.max_counted_step == guard.max_correction == 0
