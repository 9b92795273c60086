import copy
from importlib.resources import files

import mujoco
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import leeway
from leeway.data.window import Window
from leeway.plants.mujoco_backend import build_model, build_step_function
from leeway.plants.policies import load_policy
from leeway.plants.registry import load_plant, load_simulator
from leeway.plants.robots import ROBOTS
from leeway.simulators.base import Simulator

D4RL_ROBOTS = [name for name, robot in ROBOTS.items() if robot.is_in_d4rl]
ROBOT_SWEEPS = [(name, sweep) for name, robot in ROBOTS.items() for sweep in robot.sweeps]


def compute_median_errors(simulator, log):
    rows = np.arange(0, len(log), 4)
    output = simulator.step(log.get_windows(rows), log.actions[rows])
    error = np.abs(output.readings - log.next_readings[rows]).max(axis=1)
    return np.median(error), np.median(np.abs(output.rewards - log.rewards[rows]))


@pytest.mark.parametrize("name", D4RL_ROBOTS)
@pytest.mark.parametrize("file", ["medium-v2.hdf5", "medium-v2_slice.npz"])
def test_simulator_reproduces_d4rl_transitions(d4rl, name, file):
    log = leeway.read_log(d4rl / f"{name}_{file}", name)
    exact = Simulator(name, build_step_function(name, radii={}), log.task)
    assert max(compute_median_errors(exact, log)) < 1e-5


@pytest.mark.parametrize("name", D4RL_ROBOTS)
def test_plant_reproduces_d4rl_episode(d4rl, name):
    log = leeway.read_log(d4rl / f"{name}_medium-v2.hdf5", name)
    env = load_plant(name).reset(None, np.zeros(1), np.random.default_rng(0))
    batch = env._batch
    batch.qpos[0, 1:], batch.qvel[0] = np.split(log.readings[0], [batch.model.nq - 1])
    for row in range(10):
        outcome = env.step(np.array([0]), log.actions[[row]])
        np.testing.assert_allclose(outcome.readings[0], log.next_readings[row], atol=1e-3)
        np.testing.assert_allclose(outcome.rewards[0], log.rewards[row], atol=1e-4)


@pytest.mark.parametrize("name", D4RL_ROBOTS)
@pytest.mark.parametrize("variant", ["single", "multi"])
def test_source_simulators_have_model_error(d4rl, name, variant):
    log = leeway.read_log(d4rl / f"{name}_medium-v2.hdf5", name)
    assert 0.05 < compute_median_errors(load_simulator(f"{name}:{variant}", log.task), log)[0] < 5


def test_masses_match_cylinder_approximation():
    hopper = ROBOTS["hopper"]
    masses = build_model(hopper, {}).body_mass[1:]
    np.testing.assert_allclose(masses, [3.5343, 3.9270, 2.7143, 5.0894], atol=1e-4)
    foot_mass = build_model(hopper, hopper.simulator_radii["single"]).body_mass[-1]
    assert foot_mass == pytest.approx(1000 * np.pi * 0.12**2 * (2 * 0.195 + 0.12))
    cheetah = ROBOTS["halfcheetah"]
    assert build_model(cheetah, cheetah.simulator_radii["multi"]).body_mass.sum() == pytest.approx(
        14
    )


@pytest.mark.parametrize(
    ("name", "sweep", "count", "field", "expected"),
    [
        ("hopper", "leg-stiffness", 12, "jnt_stiffness", [0, 55, 0]),
        ("hopper", "leg-stiffness", 12, "qpos_spring", [0, 2, 0]),
        ("hopper", "damping", 11, "dof_damping", [2, 2, 2]),
        ("walker2d", "foot-stiffness", 10, "jnt_stiffness", [0, 0, 45, 0, 0, 45]),
        ("halfcheetah", "front-stiffness", 16, "jnt_stiffness", [240, 180, 120, 315, 210, 105]),
        ("halfcheetah", "back-stiffness", 16, "jnt_stiffness", [420, 315, 210, 180, 120, 60]),
        ("halfcheetah", "friction-loss", 5, "dof_frictionloss", [4] * 6),
    ],
)
def test_last_sweep_value_sets_model_field(name, sweep, count, field, expected):
    model_sweep = ROBOTS[name].sweeps[sweep]
    model = copy.copy(build_model(ROBOTS[name], {}))
    model_sweep.perturb(model, model_sweep.values[-1])
    assert len(model_sweep.values) == count
    np.testing.assert_allclose(getattr(model, field)[3:], expected)


def test_gravity_sweep_scales_free_fall():
    env = load_plant("hopper").reset("gravity", np.array([0, -0.5]), np.random.default_rng(0))
    next_readings = env.step(np.arange(2), np.zeros((2, 3))).readings
    velocity_change = next_readings[:, 6] - env.first_readings[:, 6]
    np.testing.assert_allclose(velocity_change, [-9.81 * 0.008, -9.81 * 0.004], rtol=0.02)


def test_unstable_step_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log there.
    simulator = load_simulator("halfcheetah:multi", leeway.Task.load("halfcheetah"))
    actions = np.zeros((1, 6))
    with pytest.raises(leeway.LeewayError, match="became unstable"):
        simulator.step(Window.from_initial_row(np.full((1, 17), 1e11), actions, 1), actions)


def test_incline_sweep_accelerates_hopper_backward():
    def compute_velocity(degrees):
        rng = np.random.default_rng(0)
        env = load_plant("hopper").reset("incline", np.array([degrees]), rng)
        return env.step(np.arange(1), np.zeros((1, 3))).readings[0, 5]

    assert compute_velocity(4) - compute_velocity(0) == pytest.approx(
        -9.81 * np.sin(np.radians(4)) * 0.008, rel=0.02
    )


@pytest.mark.parametrize(("name", "sweep"), ROBOT_SWEEPS)
def test_every_sweep_changes_trajectory(name, sweep):
    plant = load_plant(name)

    def simulate_readings(value):
        env = plant.reset(sweep, np.array([value]), np.random.default_rng(0))
        for _ in range(30):
            outcome = env.step(np.array([0]), -np.ones((1, len(plant.task.actions))))
        return outcome.readings

    first, *_, last = plant.sweeps[sweep].values
    assert np.abs(simulate_readings(first) - simulate_readings(last)).max() > 1e-3


def test_swimmer_matches_gymnasium_model():
    log = leeway.collect("swimmer", policy="expert", rows=1000)
    assert log.returns[0] > 300
    model = mujoco.MjModel.from_xml_path(str(files("gymnasium") / "envs/mujoco/assets/swimmer.xml"))
    for row in range(0, 1000, 100):
        state, action = mujoco.MjData(model), log.actions[row]
        state.qpos[2:], state.qvel, state.ctrl = *np.split(log.readings[row], [3]), action
        mujoco.mj_step(model, state, 4)
        assert np.r_[state.qpos[2:], state.qvel] == pytest.approx(log.next_readings[row], abs=1e-4)
        reward = state.qpos[0] / 0.04 - 1e-4 * action @ action
        assert reward == pytest.approx(log.rewards[row], abs=1e-4)


def test_network_policy_is_independent_of_thread_count(d4rl):
    policy, _ = load_policy(d4rl / "hopper_medium-v2.hdf5", load_plant("hopper"), dial=0)
    readings = np.random.default_rng(0).normal(0, 0.1, (100, 1, 11))
    actions = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            actions.append([policy(Window(readings[:n], None), None).tolist() for n in range(100)])
    assert actions[0] == actions[1]
