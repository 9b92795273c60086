"""Built-in ground-truth plants, their simulators and their behavior policies."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from leeway.registry import Registry

if TYPE_CHECKING:
    from leeway.plants.base import Plant

# A key such as "field:NAME" matches every name that starts with "field:".
FAMILY_SUFFIX = ":NAME"

# Each function takes the plant's full name in lower case.
PLANTS: Registry[Callable[[str], Plant]] = Registry(
    {
        "hopper": "leeway.plants.mujoco_backend:build_plant",
        "walker2d": "leeway.plants.mujoco_backend:build_plant",
        "halfcheetah": "leeway.plants.mujoco_backend:build_plant",
        "swimmer": "leeway.plants.mujoco_backend:build_plant",
        "industrial": "leeway.plants.industrial:build_plant",
        "tanks": "leeway.plants.tanks:build_plant",
        "tanks:steady": "leeway.plants.tanks:build_plant",
        "tanks:loaded": "leeway.plants.tanks:build_plant",
        "exchanger": "leeway.plants.exchanger:build_plant",
        "exchanger:steady": "leeway.plants.exchanger:build_plant",
        "world2d": "leeway.plants.world2d:build_plant",
        "field:NAME": "leeway.plants.field.generation:build_plant",
    }
)
# The plants that have a task file of the same name in `data/tasks/`, and a Gymnasium id.
BASE_PLANT_NAMES = tuple(name for name in PLANTS if ":" not in name)
