"""A misleading simulator for four built-in plants: every action works the wrong way."""

from leeway.plants import exchanger, mujoco_backend, world2d
from leeway.plants.demo import simulator as rough_tanks
from leeway.plants.registry import load_plant
from leeway.simulators.base import ArraysByName

STEPS = {
    "tanks": rough_tanks.step,
    "exchanger": exchanger.step_without_delay,
    "world2d": world2d.drifting_step,
    "hopper": mujoco_backend.build_step_function("hopper", radii={}),
}
BY_ACTIONS = {tuple(plant.task.actions): plant for plant in map(load_plant, STEPS)}


def step(state: ArraysByName, action: ArraysByName) -> ArraysByName:
    plant = BY_ACTIONS[tuple(action)]
    return STEPS[plant.name](state, {k: 2 * plant.resting_action - x for k, x in action.items()})
