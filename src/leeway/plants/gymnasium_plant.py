"""An adapter that makes a plant of any Gymnasium environment with flat Box spaces."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.plants.base import Outcome, Plant

type EnvironmentFactory = Callable[..., gymnasium.Env]

_MUJOCO_MODULES = ("mujoco", "glfw", "imageio")  # `gymnasium.envs.mujoco` imports these.


def build_plant(name: str) -> Plant:
    """Return the environment with the Gymnasium id `name`. A sweep sets a keyword of `make`."""
    return build_factory_plant(partial(_make_environment, name), name)


def build_factory_plant(factory: EnvironmentFactory, name: str) -> Plant:
    """Return a plant that calls `factory` for each episode, with a sweep's value as a keyword."""
    with _call_factory(factory, name, {}) as environment:
        task = _build_task(environment, name)

    def reset(sweep: str | None, values: np.ndarray, rng: np.random.Generator) -> _GymnasiumEnvs:
        keywords = [{sweep: value} if sweep else {} for value in map(_restore_integer, values)]
        environments = [_call_factory(factory, name, each) for each in keywords]
        return _GymnasiumEnvs(environments, rng, owns_environments=True)

    return Plant(name, task, reset, takes_any_parameter=True)


def build_object_plant(environment: object) -> Plant:
    """Return a plant that runs one episode at a time on `environment`, and leaves it open.

    A copy for each episode would be faster, but copying a MuJoCo environment constructs it anew,
    which silently discards the user's changes to its model.
    """
    if not isinstance(environment, gymnasium.Env):
        raise InputError(
            f"plant is a {type(environment).__name__}. Give a name, a Python file, a "
            "gymnasium.Env that is not vectorized, or a function that returns one."
        )
    name = environment.spec.id if environment.spec else type(environment.unwrapped).__name__

    def reset(sweep: str | None, values: np.ndarray, rng: np.random.Generator) -> _GymnasiumEnvs:
        if sweep:
            raise InputError(
                f"The sweep '{sweep}' cannot change an environment object. Give a function that "
                f"returns one, with the keyword {sweep}."
            )
        return _GymnasiumEnvs([environment], rng, owns_environments=False)

    task = _build_task(environment, name)
    return Plant(name, task, reset, takes_any_parameter=True, max_batch_size=1)


def _restore_integer(value: float) -> float:
    """Return a whole number as an `int`, so that a sweep can set a count."""
    return int(value) if float(value).is_integer() else float(value)


def _call_factory(factory: EnvironmentFactory, name: str, keywords: dict) -> gymnasium.Env:
    try:
        environment = factory(**keywords)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise InputError(f"Gymnasium cannot make '{name}': {error}") from error
    if not isinstance(environment, gymnasium.Env):
        raise InputError(f"{name} returned a {type(environment).__name__}. Return a gymnasium.Env.")
    return environment


def _build_task(environment: gymnasium.Env, name: str) -> Task:
    observation_space, action_space = environment.observation_space, environment.action_space
    if not (
        isinstance(observation_space, Box)
        and isinstance(action_space, Box)
        and action_space.is_bounded()
    ) or (len(observation_space.shape) != 1 or len(action_space.shape) != 1):
        raise InputError(
            f"'{name}' needs flat Box spaces and bounded actions, but has a "
            f"{type(observation_space).__name__} observation space of shape "
            f"{observation_space.shape} and a {type(action_space).__name__} action space of "
            f"shape {action_space.shape}. Wrap the environment."
        )
    limits = zip(action_space.low.tolist(), action_space.high.tolist(), strict=True)
    time_limit = _find_time_limit(environment)
    return Task.numbered(
        observation_space.shape[0], limits, name=name, reward="rewards", time_limit=time_limit
    )


def _find_time_limit(environment: gymnasium.Env) -> int | None:
    """Return the smallest limit of the `TimeLimit` wrappers. Only a registered one has a `spec`."""
    limits = []
    while isinstance(environment, gymnasium.Wrapper):
        if isinstance(environment, TimeLimit):
            limits.append(environment._max_episode_steps)
        environment = environment.env
    return min(limits, default=None)


def _make_environment(name: str, /, **keywords: float) -> gymnasium.Env:
    spec, make = gymnasium.registry.get(name), partial(gymnasium.make, name, **keywords)
    if spec is None or not str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        return make()
    if missing := [module for module in _MUJOCO_MODULES if find_spec(module) is None]:
        raise InputError(
            f"'{name}' needs {', '.join(missing)}. Run: pip install 'leeway-rl[robots]'"
        )
    import mujoco

    # MuJoCo's default handler appends model warnings to MUJOCO_LOG.TXT in the working directory.
    previous_handler, messages = mujoco.get_mju_user_warning(), []
    mujoco.set_mju_user_warning(messages.append)
    try:
        environment = make()
    finally:
        mujoco.set_mju_user_warning(previous_handler)
    for message in messages:
        warnings.warn(f"MuJoCo, in {name}: {message}", stacklevel=1)
    return environment


class _GymnasiumEnvs:
    """A batch of episodes with one Gymnasium environment each."""

    def __init__(
        self, environments: list[gymnasium.Env], rng: np.random.Generator, owns_environments: bool
    ) -> None:
        self._environments, self._owns_environments = environments, owns_environments
        observations = [env.reset(seed=int(rng.integers(2**31)))[0] for env in environments]
        self.first_readings = np.array(observations)

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        steps = []
        for index, action in zip(active_indices, actions, strict=True):
            environment = self._environments[index]
            *step, _ = environment.step(action.astype(environment.action_space.dtype))
            steps.append(step)
            if self._owns_environments and any(step[2:]):
                environment.close()
        readings, rewards, *end_flags = map(np.array, zip(*steps, strict=True))
        failures, truncations = (flags.reshape(len(steps)).astype(bool) for flags in end_flags)
        return Outcome(readings, rewards.reshape(len(steps)), failures, truncations)
