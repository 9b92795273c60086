"""The MuJoCo locomotion plants, with the physics of MuJoCo 2.1, which generated D4RL."""

import copy
import os
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import mujoco
import numpy as np
from mujoco.batch import Batch

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.errors import LeewayError
from leeway.plants.base import Outcome, Plant, apply_epsilon_greedy
from leeway.plants.robots import RANDOM_ACTION, ROBOTS, ModelSweep, Robot
from leeway.simulators.base import ArraysByName, StepFunction

# After these warnings, MuJoCo resets to the initial pose and continues.
_RESET_WARNINGS = slice(
    int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1
)


def build_plant(name: str) -> Plant:
    robot, task = ROBOTS[name], Task.load(name)
    reset = partial(_RobotEnv, robot, task, build_model(robot, radii={}))
    return Plant(
        name, task, reset, robot.sweeps, robot.policies, reference_returns=robot.reference_returns
    )


def build_step_function(name: str, radii: Mapping[str, float]) -> StepFunction:
    """Return a simulator `step` function that advances a robot from arbitrary observations.

    Args:
        name: The robot's name.
        radii: Capsule radii in meters by geom name, which override the model's.
    """
    robot, task = ROBOTS[name], Task.load(name)
    model = build_model(robot, radii)

    def step(state: ArraysByName, action: ArraysByName) -> ArraysByName:
        readings = np.column_stack([state[signal] for signal in task.observations])
        actions = np.column_stack([action[actuator] for actuator in task.actions])
        batch = Batch(model, len(readings), _get_thread_count())
        first_observed = robot.unobserved_position_count
        batch.qpos[:, first_observed:], batch.qvel[:] = np.split(
            readings, [model.nq - first_observed], axis=1
        )
        next_readings, rewards = _step_batch(robot, batch, np.arange(len(readings)), actions)
        return {**dict(zip(task.observations, next_readings.T, strict=True)), task.reward: rewards}

    return step


def build_model(robot: Robot, radii: Mapping[str, float]) -> mujoco.MjModel:
    """Compile Gymnasium's model with `radii`, compensating for MuJoCo's changes since 2.1."""
    gymnasium = find_spec("gymnasium")  # Located, not imported: only its files are needed.
    assert gymnasium is not None and gymnasium.origin is not None
    assets = Path(gymnasium.origin).parent / "envs" / "mujoco" / "assets"
    xml = (assets / robot.xml_file).read_text(encoding="utf-8")
    # The attribute is deprecated, so the scaling is done below.
    spec = mujoco.MjSpec.from_string(xml.replace(' settotalmass="14"', ""))
    for texture in list(spec.textures):
        # Nothing is rendered, and each model copy would hold megabytes of pixels.
        texture.width = texture.height = 6
    for name, radius in radii.items():
        spec.geom(name).size[0] = radius

    original_model = spec.compile()
    if not robot.is_in_d4rl:
        return original_model
    for geom in list(spec.geoms):
        geom.margin /= 2  # Two geoms' margins now add up, where 2.1 took the larger.
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            # 2.1 gave a capsule the inertia of a cylinder one radius longer than its shaft.
            compiled_geom = original_model.geom(geom.name)
            radius, half_length = compiled_geom.size[:2]
            geom.parent.add_geom(
                type=mujoco.mjtGeom.mjGEOM_CYLINDER,
                size=[radius, half_length + radius / 2, 0],
                pos=compiled_geom.pos,
                quat=compiled_geom.quat,
                density=geom.density,
                contype=0,
                conaffinity=0,
            )
            geom.density = 0
    if "settotalmass" in xml:
        scale = 14 / spec.compile().body_mass.sum()
        for geom in spec.geoms:
            geom.density *= scale
    return spec.compile()


def compute_capsules(
    robot: Robot, radii: Mapping[str, float]
) -> dict[str, tuple[complex, complex, float]]:
    """Return each capsule's two end points in the initial pose, as x + iz, and its radius."""
    model = build_model(robot, radii)
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    centers, axes = data.geom_xpos @ [1, 0, 1j], data.geom_xmat[:, 2::3] @ [1, 0, 1j]
    starts, ends = (centers + side * axes * model.geom_size[:, 1] for side in (-1, 1))
    capsules = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_CAPSULE)
    return {model.geom(i).name: (starts[i], ends[i], model.geom_size[i, 0]) for i in capsules}


class _RobotEnv:
    def __init__(
        self,
        robot: Robot,
        task: Task,
        model: mujoco.MjModel,
        sweep: str | None,
        values: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._robot, self._task, self._rng = robot, task, rng
        self._random_action_probability = values if sweep == RANDOM_ACTION else None
        self._batch = batch = Batch(model, len(values), _get_thread_count())
        if sweep and isinstance(model_sweep := robot.sweeps[sweep], ModelSweep):
            models = {value: copy.copy(model) for value in set(values)}
            for value, perturbed_model in models.items():
                model_sweep.perturb(perturbed_model, value)
                if not np.array_equal(perturbed_model.body_mass, model.body_mass):
                    mujoco.mj_setConst(perturbed_model, mujoco.MjData(perturbed_model))
            batch.set_models([models[value] for value in values])
        sample_uniform = partial(rng.uniform, -1, 1)
        sample_velocity = (
            rng.standard_normal if robot.has_gaussian_reset_velocity else sample_uniform
        )
        batch.qpos[:] = model.qpos0 + robot.reset_noise * sample_uniform(batch.qpos.shape)
        batch.qvel[:] = robot.reset_noise * sample_velocity(batch.qvel.shape)
        self.first_readings = _read_observations(robot, batch, np.arange(len(values)))

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        if self._random_action_probability is not None:
            actions = apply_epsilon_greedy(
                actions, self._random_action_probability[active_indices], self._task, self._rng
            )
        next_readings, rewards = _step_batch(self._robot, self._batch, active_indices, actions)
        return Outcome(
            next_readings,
            rewards,
            self._task.has_failed(Window.from_initial_row(next_readings, actions, 1)),
        )


def _get_thread_count() -> int:
    """Return `OMP_NUM_THREADS`, which MuJoCo itself ignores, or 0 to use all cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else 0


def _step_batch(
    robot: Robot, batch: Batch, active_indices: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Advance the active episodes by one period and return their readings and rewards."""
    start_position = batch.qpos[active_indices, 0]
    batch.ctrl[active_indices] = actions
    batch.step(active_indices, nstep=robot.substeps)
    if batch.warning[active_indices, _RESET_WARNINGS, 1].any():
        raise LeewayError("MuJoCo became unstable. Check that the readings are this robot's.")
    forward_velocity = (batch.qpos[active_indices, 0] - start_position) / (
        robot.substeps * batch.model.opt.timestep
    )
    # As in D4RL, the alive bonus also applies to the terminal step.
    rewards = (
        forward_velocity + robot.alive_bonus - robot.control_cost * np.square(actions).sum(axis=1)
    )
    return _read_observations(robot, batch, active_indices), rewards


def _read_observations(robot: Robot, batch: Batch, active_indices: np.ndarray) -> np.ndarray:
    velocities = np.clip(batch.qvel[active_indices], -robot.max_velocity, robot.max_velocity)
    return np.concatenate(
        [batch.qpos[active_indices, robot.unobserved_position_count :], velocities], axis=1
    )
