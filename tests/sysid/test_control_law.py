"""The recovered law is compared with a recursive PID that produced the log."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io

from leeway import Task
from leeway.data.window import Window
from leeway.readers import d4rl
from leeway.sysid.control_law import PIDForm, PIDLoop, PIDParameters, estimate_control_law
from leeway.sysid.control_law.original import find_original_controller

PERIOD = 10
ROW_COUNT = 6000
NOISE_STD = 0.05
TASK = {
    "reward": "-abs(level)",
    "period": PERIOD,
    "observations": {"level": {}},
    "disturbances": {"inflow": {}},
    "setpoints": {"target": {}},
    "actions": {"valve": {"min": -50, "max": 50}},
}
LOOP = {"measurement": "level", "setpoint": "target", "action": "valve"}


@dataclass
class RecursivePID:
    """A textbook positional PID with state. Times are in periods."""

    gain: float = -1.0
    integral_time: float = 10.0
    derivative_time: float = 0.0
    filter_time: float = 0.0
    setpoint_weight: float = 1.0
    feedforward: float = 0.0
    bias: float = 0.0
    integral: float = 0.0
    derivative: float = 0.0
    previous: float | None = None

    def __call__(self, row, level, inflow, target):
        change = 0 if self.previous is None else level - self.previous
        self.previous = level
        self.integral += (target - level) / self.integral_time
        self.derivative = (self.filter_time * self.derivative + change) / (self.filter_time + 1)
        feedback = self.setpoint_weight * target - level + self.integral
        feedback -= self.derivative_time * self.derivative
        return self.gain * feedback + self.feedforward * inflow + self.bias


def simulate_loop(controller, has_own_noise=False, setpoint_range=2.0, max_step=math.inf):
    """Return the readings and actions of a lag with dead time, whose gain is -1."""
    rng = np.random.default_rng(0)
    targets = np.repeat(rng.uniform(-setpoint_range, setpoint_range, ROW_COUNT // 300), 300)
    inflows = np.repeat(rng.normal(0, 0.5, ROW_COUNT // 125), 125)
    noise = rng.normal(0, NOISE_STD, (ROW_COUNT, 3)).tolist()
    level, load, levels, actions = 0.0, 0.0, [], [0.0] * 3
    for row, (inflow, target) in enumerate(zip(inflows.tolist(), targets.tolist(), strict=True)):
        live_noise, logged_noise, load_noise = noise[row]
        levels.append(level + (logged_noise if has_own_noise else live_noise))
        demand = controller(row, level + live_noise, inflow, target)
        actions.append(min(max(demand, actions[-1] - max_step), actions[-1] + max_step))
        load = 0.99 * load + load_noise
        level += 0.1 * (load + inflow - actions[-4] - level)
    return np.column_stack([levels, inflows, targets]), np.array(actions[3:])[:, None]


def build_log(readings, actions, /, **keys):
    ends = np.zeros(len(actions) - 1, bool)
    arrays = {"observations": readings[:-1], "next_observations": readings[1:]}
    arrays |= {"actions": actions[:-1], "terminals": ends, "timeouts": ends}
    return d4rl.from_arrays(arrays, Task.model_validate(TASK | keys))


def estimate_loop(readings, actions, /, **keys):
    loop = estimate_control_law(build_log(readings, actions, **keys)).loops[0]
    assert loop is not None
    return loop


def compress_series(values, deadband):
    held = values[0]
    return [held := x if abs(x - held) >= deadband else held for x in values.tolist()]


@pytest.mark.parametrize(
    "controller",
    [
        RecursivePID(),
        RecursivePID(integral_time=math.inf, bias=0.7),
        RecursivePID(-1.5, math.inf, 2, 0.5, setpoint_weight=0.8, feedforward=0.6, bias=-0.3),
        RecursivePID(-1.5, 12, 3, 1.5, setpoint_weight=0.4, feedforward=0.6),
    ],
    ids=["PI", "P", "PD", "PID"],
)
def test_exact_log_gives_logged_actions(controller):
    log = build_log(*simulate_loop(replace(controller)))
    law, rows = estimate_control_law(log), np.arange(100, len(log))
    window = log.get_windows(rows, law.history + 1)
    assert law.is_usable.all() and law.is_automatic.all() and not law.has_dither.any()
    assert law.parameters.derivative_time == pytest.approx([controller.derivative_time], 0.01)
    assert law.sensor_noise_std == pytest.approx([NOISE_STD], rel=0.2)
    np.testing.assert_allclose(law.compute_action(window), log.actions[rows], atol=0.01)
    jax_action = law.compute_action(Window(*map(jnp.asarray, window)), jnp)
    np.testing.assert_allclose(jax_action, law.compute_action(window), atol=1e-5)


@pytest.mark.parametrize("deadband", [0, 1.5 * NOISE_STD])
@pytest.mark.parametrize("setpoint_range", [0, 2])
def test_historian_noise_does_not_shrink_gain(setpoint_range, deadband):
    readings, actions = simulate_loop(RecursivePID(), True, setpoint_range)
    readings[:, 0] = compress_series(readings[:, 0], deadband)
    actions[:, 0] = compress_series(actions[:, 0], deadband / 2)
    law = estimate_control_law(build_log(readings, actions))
    assert law.is_usable.all() and not law.has_dither.any()
    assert law.parameters.gain == pytest.approx([-1], rel=0.1)
    assert law.parameters.integral_time == pytest.approx([10], rel=0.1)
    assert law.sensor_noise_std == pytest.approx([NOISE_STD], rel=0.15)
    if not setpoint_range:
        assert np.polyfit(np.diff(readings[:, 0]), np.diff(actions[:, 0]), 1)[0] < 0.5


@pytest.mark.parametrize("manual_rows", [range(0), range(2000, 2400)], ids=["automatic", "manual"])
def test_rarely_stored_action_gives_gains(manual_rows):
    pid, actions = RecursivePID(-0.04, 20), [0.0]

    def control(row, *readings):
        integral, demand = pid.integral, pid(row, *readings)
        if row in manual_rows:
            pid.integral = integral
        actions.append(actions[-1] if row in manual_rows else demand)
        return actions[-1]

    readings, logged = simulate_loop(control, has_own_noise=True)
    logged[:, 0] = compress_series(logged[:, 0], 0.12)
    assert np.mean(np.diff(logged[:, 0]) == 0) > 0.98
    loop = estimate_loop(readings, logged)
    assert loop.is_matched
    assert loop.gain == pytest.approx(-0.04, rel=0.15)
    assert loop.gain / loop.integral_time * PERIOD == pytest.approx(-0.002, rel=0.03)


def test_distant_moving_setpoint_is_not_paired():
    readings, actions = simulate_loop(RecursivePID(), True, setpoint_range=0)
    other_targets = 1000 + 1e-3 * readings[:, 1]  # Its steps disturb this loop.
    readings = np.column_stack([readings, other_targets])
    loop = estimate_loop(readings, actions, setpoints={"target": {}, "other_target": {}})
    assert loop.setpoint == "target" and loop.is_matched


def test_historian_noise_keeps_derivative_noise_gain():
    loop = estimate_loop(*simulate_loop(RecursivePID(-1.5, 12, 3, 0.4), has_own_noise=True))
    noise_gain = loop.gain * (1 + loop.derivative_time / (loop.filter_time + PERIOD))
    assert loop.is_matched
    assert noise_gain == pytest.approx(-1.5 * (1 + 3 / 1.4), rel=0.1)


def test_setpoint_in_no_column_is_estimated():
    controller = RecursivePID()
    readings, actions = simulate_loop(lambda row, level, inflow, _: controller(row, level, 0, 1.5))
    loop = estimate_loop(readings[:, :2], actions, setpoints={})
    assert (loop.setpoint, loop.constant_setpoint) == (None, pytest.approx(1.5, abs=1e-3))


def test_equal_constant_setpoints_are_paired_by_name():
    readings, actions = simulate_loop(RecursivePID(), setpoint_range=0)
    setpoints = {"flow_sp": {}, "level_sp": {}}
    loop = estimate_loop(readings[:, [0, 1, 2, 2]], actions, setpoints=setpoints)
    assert loop.setpoint == "level_sp"


def test_rate_limit_does_not_bias_gain():
    limits = {"valve": {"min": -50, "max": 50, "max_step": 0.3}}
    loop = estimate_loop(*simulate_loop(RecursivePID(), True, max_step=0.3), actions=limits)
    assert (loop.gain, loop.is_matched) == (pytest.approx(-1, rel=0.1), True)


def test_binary_dither_is_detected():
    controller, signs = RecursivePID(), np.random.default_rng(1).choice([-1, 1], ROW_COUNT // 10)
    run = simulate_loop(lambda row, *x: controller(row, *x) + 0.5 * signs[row // 10], True)
    law = estimate_control_law(build_log(*run))
    assert law.has_dither.all() and law.is_usable.all()
    assert law.parameters.integral_time == pytest.approx([10], rel=0.1)


def test_manual_spell_is_marked():
    controller, actions = RecursivePID(), [0.0]

    def operate(row, *signals):
        demand = controller(row, *signals)
        if 2000 <= row < 2500:
            held = actions[-1] + 0.5 * (row == 2200)
            controller.bias, demand = controller.bias + held - demand, held
        actions.append(demand)
        return demand

    law = estimate_control_law(build_log(*simulate_loop(operate, has_own_noise=True)))
    assert law.parameters.gain == pytest.approx([-1], rel=0.05)
    assert np.flatnonzero(~law.is_automatic).tolist() == list(range(2000, 2501))


def build_retuned_controller():
    controller = RecursivePID(gain=-0.6)

    def compute_action(row, *signals):
        controller.gain = -0.6 if row < ROW_COUNT // 2 else -1.5
        return controller(row, *signals)

    return compute_action


def build_filtered_controller():
    controller, filtered = RecursivePID(), [0.0]

    def compute_action(row, level, inflow, target):
        filtered[0] += 0.2 * (level - filtered[0])
        return controller(row, filtered[0], inflow, target)

    return compute_action


def build_relay_controller():
    return lambda row, level, inflow, target: math.copysign(3, level - target)


@pytest.mark.parametrize(
    "build_controller",
    [build_retuned_controller, build_filtered_controller, build_relay_controller],
)
def test_other_law_keeps_direction_and_is_not_matched(build_controller):
    loop = estimate_loop(*simulate_loop(build_controller(), has_own_noise=True))
    assert loop.gain < 0 and not loop.is_matched and loop.mismatch_reason


@pytest.mark.parametrize(
    "signal",
    [
        np.random.default_rng(2).normal(size=ROW_COUNT),
        np.repeat(np.random.default_rng(2).choice([-1.0, 1.0], ROW_COUNT // 20), 20),
        np.sin(np.outer(np.arange(ROW_COUNT), [0.01, 0.037, 0.11])).sum(axis=1),
    ],
    ids=["white", "binary", "multisine"],
)
def test_open_loop_test_has_no_loop(signal):
    log = build_log(*simulate_loop(lambda row, *_: signal[row], setpoint_range=0))
    law, window = estimate_control_law(log), log.get_windows(np.arange(5), 2)
    assert law.loops == (None,) and not law.is_automatic.any()
    np.testing.assert_array_equal(law.compute_action(window), window.applied[:, -1])


def test_stated_magnitude_takes_direction_from_log():
    stated = LOOP | {"gain": 1.05, "integral_time": 95, "derivative_time": 0}
    loop = estimate_loop(*simulate_loop(RecursivePID(), has_own_noise=True), loops=[stated])
    assert (loop.gain, loop.integral_time) == pytest.approx((-1.05, 95), rel=1e-12)
    assert loop.is_stated and loop.is_matched


@pytest.mark.parametrize(
    ("parameters", "sign", "message"),
    [
        ({"gain": 3}, None, "gain = 3 is stated, and the log gives 1."),
        ({"integral_time": 1.67}, None, "integral_time = 1.67 is stated, and the log gives 100."),
        ({"derivative_time": 50}, None, "derivative_time = 50 is stated, and the log gives 0."),
        ({}, 1, "the sign in [[responses]] implies the opposite"),
    ],
)
def test_contradicted_statement_is_reported(parameters, sign, message):
    keys = {"loops": [LOOP | {"gain": 1, "integral_time": 100} | parameters]}
    keys["responses"] = [{"input": "valve", "output": "level", "sign": sign}]
    law = estimate_control_law(build_log(*simulate_loop(RecursivePID()), **keys))
    assert not law.is_usable.any() and law.parameters.gain < 0
    assert any(message in line for line in law.describe())


@pytest.mark.parametrize(("sign", "expected_gain"), [(-1, -2), (None, 0)])
def test_stated_loop_in_open_loop_log_needs_response_sign(sign, expected_gain):
    signal = np.sin(np.outer(np.arange(ROW_COUNT), [0.01, 0.037, 0.11])).sum(axis=1)
    keys = {"loops": [LOOP | {"gain": 2, "integral_time": 100}]}
    keys["responses"] = [{"input": "valve", "output": "level", "sign": sign}]
    run = simulate_loop(lambda row, *_: signal[row], setpoint_range=0)
    law = estimate_control_law(build_log(*run, **keys))
    assert law.parameters.gain == [expected_gain]
    assert law.is_usable == [bool(sign)]


def test_contradicted_integral_time_does_not_distort_other_parameters():
    stated = LOOP | {"gain": 1, "integral_time": 100 / 60}  # In minutes.
    loop = estimate_loop(*simulate_loop(RecursivePID(feedforward=0.6)), loops=[stated])
    assert loop.conflicts and loop.integral_time == pytest.approx(100 / 60)
    assert loop.setpoint_weight == 1 and loop.feedforward == pytest.approx({"inflow": 0.6}, 0.01)


@pytest.mark.parametrize("loops", [[], [LOOP | {"gain": 2.5, "integral_time": 100}]])
def test_retuned_loop_has_latest_settings(loops):
    controller = RecursivePID(gain=-1)

    def compute_demand(row, *readings):
        if row == 4000:
            controller.gain, controller.integral = -2.5, controller.integral / 2.5
        return controller(row, *readings)

    log = build_log(*simulate_loop(compute_demand), loops=loops)
    (loop,) = find_original_controller(log).law.loops
    assert loop.is_matched and "retuned" in loop.describe_differences()[0]
    assert [loop.gain, loop.integral_time] == pytest.approx([-2.5, 100], rel=0.01)


@pytest.mark.parametrize("has_windup", [False, True])
def test_hold_at_limit_is_reported_only_with_windup(has_windup):
    controller = RecursivePID()

    def compute_demand(*arguments):
        demand = controller(*arguments)
        limited = np.clip(demand, -1.5, 1.5)
        controller.integral += (limited - demand) / controller.gain * (not has_windup)
        return limited

    readings, actions = simulate_loop(compute_demand)
    loop = estimate_loop(readings, actions, actions={"valve": {"min": -1.5, "max": 1.5}})
    assert np.mean(abs(actions) == 1.5) > 0.1
    assert loop.is_matched and loop.is_held_at_limit == has_windup


def test_description_keeps_digits_of_settings():
    loop = PIDLoop(
        "valve", "pressure", None, 2, setpoint_weight=0.825, constant_setpoint=101325.4, bias=40
    )
    assert all(x in loop.describe("s") for x in ("weight 0.825", "to 101325.4:", "bias 40"))


def test_batch_of_candidates_equals_each_candidate():
    form = PIDForm(Task.model_validate(TASK), (0,), (2,), (True,), tap_count=4)
    rng = np.random.default_rng(0)
    gains, times = rng.uniform(1, 2, (2, 3, 1))
    window = Window(rng.normal(size=(3, form.history, 3)), rng.normal(size=(3, form.history, 1)))

    def compute_actions(index):
        parameters = PIDParameters(
            gains[index], 5, times[index], 0.3, feedforward=gains[index, None]
        )
        return form.compute_action(form.compute_coefficients(parameters), window)

    expected = [compute_actions(i)[i] for i in range(3)]
    np.testing.assert_allclose(compute_actions(slice(None)), expected)


def test_large_offset_keeps_float32_accuracy():
    form = PIDForm(Task.model_validate(TASK), (0,), (2,), (False,), tap_count=1)
    coefficients = form.compute_coefficients(PIDParameters(38996.0, derivative_time=6.0))
    readings = np.float32(1000) + np.float32([[[0, 0, 0], [1, 0, 0], [2, 0, 9]]]) * 2**-14
    action = form.compute_action(coefficients, Window(readings, np.zeros((1, 3, 1), np.float32)))
    assert action == pytest.approx(38996 * (7 - 6) * 2**-14, rel=1e-5)


def test_emps_servo_gives_published_law():
    path = Path(os.environ.get("LEEWAY_DATA", "")) / "logs/emps/DATA_EMPS.mat"
    if not path.is_file():
        pytest.skip("LEEWAY_DATA has no EMPS log")
    data = scipy.io.loadmat(path)
    loop = estimate_loop(np.c_[data["qm"], data["qg"]], data["vir"], disturbances={}, period=0.001)
    assert loop.is_matched and not loop.has_integral
    assert (loop.gain, loop.derivative_time) == pytest.approx((243.45 * 160.18, 1 / 160.18), 1e-3)
