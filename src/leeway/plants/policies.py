"""Policies to run on a plant: built-in policies, D4RL's networks, controllers and functions."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from leeway.data.signals import find_misplaced_names
from leeway.data.task import BUILT_IN_TASKS, Task
from leeway.data.window import Window, get_preview
from leeway.errors import InputError, build_unknown_name_error
from leeway.files import StrPath
from leeway.plants.base import EpisodeWindow, Plant, Policy
from leeway.readers.archives import open_archive
from leeway.runtime.controller import Controller

# Maps one observation, [signals], to one action, [actions].
type PolicyFunction = Callable[[np.ndarray], ArrayLike]
type PolicySource = StrPath | Controller | PolicyFunction

RANDOM_POLICY = "random"
_LAYERS = ("fc0", "fc1", "last_fc", "last_fc_log_std")
_LOG_STD_RANGE = (-20, 2)  # As in rlkit, which trained D4RL's policies.


def load_policy(
    source: PolicySource, plant: Plant, dial: float, seed: int = 0
) -> tuple[Policy, int]:
    """Load a policy for `plant`.

    Args:
        source: A controller, a run directory, an ONNX file, a weights file, a function,
            "random", or the name of one of the plant's built-in policies.
        plant: The plant that the policy must match.
        dial: The dial of an exported controller. Other policies ignore it.
        seed: The seed of the random policy in an evaluation.

    Returns:
        The policy and the number of history rows that it needs.
    """
    resolved = find_policy(source, plant)
    if isinstance(resolved, Controller):
        _check_signals_match(resolved, plant)
        return _build_controller_policy(resolved, dial), resolved.history
    if isinstance(resolved, Path):
        return _load_network_policy(resolved, plant), 1
    if not isinstance(resolved, str):
        return _build_function_policy(resolved, plant.task), 1
    if resolved == RANDOM_POLICY:
        return _build_random_policy(plant.task, seed), 1
    return plant.policies[resolved], max(2, plant.task.window_rows)  # PI needs two rows.


def find_policy(
    source: PolicySource, plant: Plant | None
) -> Controller | PolicyFunction | Path | str:
    """Resolve `source` to a controller, a function, a weights file or a built-in policy's name."""
    if not isinstance(source, str | PathLike):
        if isinstance(source, Controller) or callable(source):
            return source
        raise InputError(
            f"The policy is a {type(source).__name__}. Give a name, a path, a Controller, or a "
            "function from one observation to one action."
        )
    names = [*(plant.policies if plant else ()), RANDOM_POLICY]
    if isinstance(source, str) and source in names:
        return source
    path = Path(source)
    if not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no run, controller or policy {path}. Check the path.")
        raise build_unknown_name_error(
            "run or policy", str(source), [*names, "a run directory", "a file"]
        )
    return path if path.is_file() and path.suffix.lower() != ".onnx" else Controller(path)


def find_policy_task(source: PolicySource) -> Task | None:
    """Return the task that `source` was trained for, if it is a controller."""
    policy = find_policy(source, None)
    return Task.model_validate(policy.metadata["task"]) if isinstance(policy, Controller) else None


def build_mean_policy(policy: Policy, epsilon: float, task: Task) -> Policy:
    """Return the mean action of `policy` under epsilon-greedy exploration, as a policy."""
    midpoint = (task.low + task.high) / 2
    return lambda window, rng: (1 - epsilon) * policy(window, rng) + epsilon * midpoint


def _build_random_policy(task: Task, seed: int) -> Policy:
    """Return a policy that samples uniform actions even in an evaluation."""
    evaluation_rng = np.random.default_rng([seed, 1])  # Independent of the plant's generator.
    return lambda window, rng: (rng or evaluation_rng).uniform(
        task.low, task.high, (len(window.readings), len(task.actions))
    )


def _build_function_policy(function: PolicyFunction, task: Task) -> Policy:
    """Call `function` for each episode's latest observation, and clip to the action limits."""

    def compute_action(observation: np.ndarray) -> np.ndarray:
        output = function(observation.copy())
        try:
            action = np.asarray(output, float).reshape(len(task.actions))
        except TypeError, ValueError:
            action = np.array(np.nan)
        if not np.isfinite(action).all():
            raise InputError(
                f"The policy returned {output!r}. Return one action: finite numbers of shape "
                f"({len(task.actions)},)."
            )
        return np.clip(action, task.low, task.high)

    return lambda window, rng: np.array([*map(compute_action, window.readings[:, -1])])


def _build_controller_policy(controller: Controller, dial: float) -> Policy:
    """Run `controller` as it is deployed: with its state, if the window comes from an episode."""

    def policy(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        states = window.policy_states if isinstance(window, EpisodeWindow) else {}
        actions, _, states[policy] = controller.step_batch(
            *window, dial, states.get(policy), get_preview(window)
        )
        return actions

    return policy


def _check_signals_match(controller: Controller, plant: Plant) -> None:
    """Raise an `InputError` if the task name or the signal names show a mismatch.

    Signals are passed by position, so a mismatch would otherwise go undetected.
    """
    task_name = controller.metadata["task"].get("name")
    is_compatible = not (
        task_name in BUILT_IN_TASKS and plant.name in BUILT_IN_TASKS and task_name != plant.name
    )
    for controller_names, plant_names in (
        (controller.signals, list(plant.task.signals)),
        (controller.actions, list(plant.task.actions)),
    ):
        is_compatible &= len(controller_names) == len(plant_names) and not find_misplaced_names(
            controller_names, plant_names
        )
    if not is_compatible:
        raise InputError(
            f"This controller was trained for {task_name or 'another task'}, and its signals "
            f"are not those of {plant.name}. Check --plant."
        )


def _load_network_policy(path: Path, plant: Plant) -> Policy:
    """Load a tanh-Gaussian ReLU network from D4RL's HDF5 layout or its flattened NPZ form."""
    with open_archive(path) as archive:
        pattern = "{}_{}" if "fc0_weight" in archive else "metadata/policy/{}/{}"
        try:
            layers = [
                [np.asarray(archive[pattern.format(name, part)]) for part in ("weight", "bias")]
                for name in _LAYERS
            ]
        except KeyError, ValueError:
            raise InputError(
                f"{path} holds no policy weights ({', '.join(_LAYERS)}). Use a D4RL medium or "
                "expert file, or a controller."
            ) from None
    *hidden_layers, (mean_weight, mean_bias), (log_std_weight, log_std_bias) = layers
    task = plant.task

    # BLAS threading changes rounding, which would make a seed's log depend on the core count.
    @ThreadpoolController().wrap(limits=1, user_api="blas")
    def policy(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        features = window.readings[:, -1].astype(np.float32)
        for weight, bias in hidden_layers:
            features = np.maximum(features @ weight.T + bias, 0)
        pre_tanh = features @ mean_weight.T + mean_bias
        if rng is not None:
            log_std = np.clip(features @ log_std_weight.T + log_std_bias, *_LOG_STD_RANGE)
            pre_tanh = pre_tanh + np.exp(log_std) * rng.standard_normal(pre_tanh.shape)
        return (task.high + task.low + np.tanh(pre_tanh) * (task.high - task.low)) / 2

    probe_window = Window.from_initial_row(
        np.zeros((1, len(task.signals))), task.low[None], history=1
    )
    try:
        probe_actions = policy(probe_window, np.random.default_rng(0))
        is_compatible = len(mean_bias) == len(task.actions) and np.isfinite(probe_actions).all()
    except TypeError, ValueError:
        is_compatible = False
    if not is_compatible:
        raise InputError(
            f"The weights in {path} do not map {plant.name}'s {len(task.signals)} signals to its "
            f"{len(task.actions)} actions. Check the plant and the policy."
        )
    return policy
