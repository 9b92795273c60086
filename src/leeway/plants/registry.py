"""Loads a plant or a simulator by its user-facing name."""

from collections.abc import Callable
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from leeway.data.task import Task
from leeway.errors import InputError, build_unknown_name_error
from leeway.files import StrPath
from leeway.plants import FAMILY_SUFFIX, PLANTS, exchanger, file_plant, world2d
from leeway.plants.base import Plant
from leeway.plants.demo import simulator as tank_simulator
from leeway.plants.robots import ROBOTS
from leeway.plants.sweeps import Sweep, resolve_sweep
from leeway.registry import add_import_directory, is_python_file
from leeway.simulators.base import Simulator, StepFunction

if TYPE_CHECKING:
    import gymnasium

type PlantSource = StrPath | gymnasium.Env | Callable[..., gymnasium.Env]

_EQUATION_SIMULATORS = {
    "tanks:simple": tank_simulator.step,
    "exchanger:simple": exchanger.step_without_delay,
    "world2d:drift": world2d.drifting_step,
}
SIMULATORS = (
    *(f"{name}:{variant}" for name, robot in ROBOTS.items() for variant in robot.simulator_radii),
    *_EQUATION_SIMULATORS,
)


def load_plant(
    source: PlantSource, get_default_task: Callable[[], Task | None] = lambda: None
) -> Plant:
    """Return the plant that `source` names or is.

    Args:
        source: A built-in name, a Gymnasium id, `module:Id`, a Python file, a Gymnasium
            environment, or a function that returns one.
        get_default_task: Returns the task for a Python file that states none.
    """
    if isinstance(source, str | PathLike):
        name = str(source)
        if is_python_file(name):
            return file_plant.build_plant(Path(name), get_default_task)
        if key := _find_registry_key(name):
            if key in ROBOTS:
                require_mujoco()
            return PLANTS[key](name.lower())
        _require_gymnasium_id(name)
    from leeway.plants import gymnasium_plant  # Gymnasium is slow to import.

    if isinstance(source, str | PathLike):
        return gymnasium_plant.build_plant(str(source))
    if callable(source):
        name = getattr(source, "__name__", type(source).__name__)
        return gymnasium_plant.build_factory_plant(source, name)  # ty: ignore[invalid-argument-type]
    return gymnasium_plant.build_object_plant(source)


def _find_registry_key(name: str) -> str | None:
    keys = name.lower(), name.lower().partition(":")[0] + FAMILY_SUFFIX
    return next((key for key in keys if key in PLANTS), None)


def _require_gymnasium_id(name: str) -> None:
    """Raise `InputError` unless `name` has a version, or a module that can be imported."""
    module, separator, _ = name.partition(":")
    if separator:
        add_import_directory(Path.cwd())  # The `leeway` script does not have it on `sys.path`.
    package = module.partition(".")[0]
    if "-v" not in name and not (separator and package.isidentifier() and find_spec(package)):
        others = ["a Gymnasium id such as Pendulum-v1", "module:Id", "a Python file"]
        raise build_unknown_name_error("plant", name, [*PLANTS, *others])


def find_sweep(plant_name: str, sweep: str) -> Sweep:
    """Return `Plant.find_sweep(sweep)`, without requiring MuJoCo or running a user's code."""
    known = None
    if not is_python_file(plant_name) and _find_registry_key(plant_name):
        known = (ROBOTS.get(plant_name.lower()) or load_plant(plant_name)).sweeps
    return resolve_sweep(sweep, plant_name, known)


def load_simulator(source: StrPath | StepFunction, task: Task) -> Simulator:
    """Return the simulator for a built-in name, a Python file or a `step` function."""
    if callable(source):
        name = getattr(source, "__qualname__", type(source).__name__)
        return Simulator(name, source, task)  # ty: ignore[invalid-argument-type]
    name = str(source).lower()
    if is_python_file(name):
        return Simulator.from_file(Path(source), task)
    if name not in SIMULATORS:
        raise build_unknown_name_error("simulator", str(source), [*SIMULATORS, "a Python file"])
    plant_name, variant = name.split(":")
    plant_task = Task.load(plant_name)
    if plant_task.observations.keys() != task.observations.keys() or not (
        plant_task.actions.keys() <= task.actions.keys()
    ):
        raise InputError(
            f"The simulator {name} does not fit this task. It is for --task {plant_name}."
        )
    if plant_name in ROBOTS:
        require_mujoco()
        from leeway.plants import mujoco_backend  # MuJoCo is an optional dependency.

        step = mujoco_backend.build_step_function(
            plant_name, ROBOTS[plant_name].simulator_radii[variant]
        )
        return Simulator(name, step, task)
    return Simulator(name, _EQUATION_SIMULATORS[name], task)


def require_mujoco() -> None:
    """Raise an `InputError` if MuJoCo is not installed."""
    if find_spec("mujoco") is None:
        raise InputError("The robots need MuJoCo. Run: pip install 'leeway-rl[robots]'")
