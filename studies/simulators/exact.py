"""The robots' true physics. No user has such a simulator: it shows what a method does at best."""

from leeway import Task
from leeway.plants.mujoco_backend import build_step_function
from leeway.simulators.base import ArraysByName

BY_SIGNALS = {
    tuple(Task.load(robot).signals): build_step_function(robot, radii={})
    for robot in ("halfcheetah", "walker2d", "hopper")
}


def step(state: ArraysByName, action: ArraysByName) -> ArraysByName:
    return BY_SIGNALS[tuple(state)](state, action)
