"""The plant interface. A plant is the ground truth, which only collection and evaluation use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from leeway.data.task import Task
from leeway.data.window import PreviewWindow, Window
from leeway.plants.sweeps import Sweep, resolve_sweep

# Maps a window to actions of shape [batch, actions]. With a generator, a stochastic policy samples,
# as during data collection. With None, it returns its mean action.
Policy = Callable[[Window, np.random.Generator | None], np.ndarray]


class EpisodeWindow(PreviewWindow):
    """A window of running episodes, which also carries the state of each stateful policy."""

    # Each array has one row per episode. A policy replaces its own entry at every period.
    policy_states: dict[Policy, np.ndarray]

    @classmethod
    def from_window(
        cls, window: Window, policy_states: dict[Policy, np.ndarray], preview: Any = None
    ) -> Self:
        extended = cls.from_preview(window, preview)
        extended.policy_states = policy_states
        return extended


class Outcome(NamedTuple):
    """The result of one step, with one row per active episode."""

    readings: np.ndarray  # [active, signals]: the next readings.
    rewards: np.ndarray  # [active]
    failures: np.ndarray  # [active]: whether the episode terminated.
    truncations: np.ndarray | bool = False  # [active]: whether the environment truncated it.


class BatchedEnv(Protocol):
    """A vectorized environment: a batch of episodes that has just been reset."""

    first_readings: np.ndarray  # [episodes, signals], at reset.

    def step(self, active_indices: np.ndarray, actions: np.ndarray) -> Outcome:
        """Advance the active episodes by one period.

        Args:
            active_indices: Shape [active]. The indices of the episodes that have not ended.
            actions: Shape [active, actions], in plant units.
        """


@runtime_checkable
class PreviewEnv(Protocol):
    """An environment that knows the future values of its task's previewed signals."""

    def get_preview(self, active_indices: np.ndarray) -> np.ndarray | None:
        """Return [active, preview size] for the current period, as in `leeway.data.preview`."""


class Scoring(NamedTuple):
    """The discount factor and the horizon that define an episode's return."""

    discount: float = 1.0
    steps: int | None = None  # None counts the whole episode.


class ReferenceReturns(NamedTuple):
    """The returns that D4RL's normalized score maps to 0 and to 100."""

    random: float
    expert: float

    def compute_score[Returns: (float, np.ndarray)](self, returns: Returns) -> Returns:
        return 100 * (returns - self.random) / (self.expert - self.random)


@dataclass(frozen=True)
class Plant:
    """A ground-truth plant with its task, parameter sweeps and behavior policies."""

    name: str
    task: Task
    # Creates a batch of episodes from a sweep name (None for the nominal plant), the sweep values
    # of shape [episodes], and a generator.
    reset: Callable[[str | None, np.ndarray, np.random.Generator], BatchedEnv]
    sweeps: Mapping[str, Sweep] = field(default_factory=dict)
    policies: Mapping[str, Policy] = field(default_factory=dict)
    scoring: Scoring = field(default_factory=Scoring)
    # The action applied at reset, clipped to the action limits: a scalar, or shape [actions].
    resting_action: float | np.ndarray = 0
    # The largest setpoint deviation from the operating point, or None if this is not a process
    # plant. Setpoint i belongs to observation i.
    setpoint_half_range: float | None = None
    takes_any_parameter: bool = False  # Whether `reset` takes a user's parameter as a sweep.
    max_batch_size: int = 1024  # Episodes. Larger batches would only use more memory.
    reference_returns: ReferenceReturns | None = None

    def find_sweep(self, sweep: str) -> Sweep:
        """Return the sweep `NAME` or `NAME=V1,V2,...`."""
        return resolve_sweep(sweep, self.name, None if self.takes_any_parameter else self.sweeps)

    def get_sweep_values(self, sweep: str | None) -> tuple[float, ...]:
        """Return the parameter values of `sweep`, or (0.0,) if it is None."""
        return (0.0,) if sweep is None else self.find_sweep(sweep).values


def make_grid(first: float, step: float, last: float) -> tuple[float, ...]:
    """Return evenly spaced values from `first` to `last` inclusive."""
    count = round((last - first) / step) + 1
    return tuple(round(first + i * step, 6) + 0.0 for i in range(count))


def apply_epsilon_greedy(
    actions: np.ndarray, epsilon: float | np.ndarray, task: Task, rng: np.random.Generator
) -> np.ndarray:
    """Replace each row of `actions`, with probability `epsilon`, by a uniform random action.

    Args:
        actions: Shape [batch, actions].
        epsilon: A scalar, or shape [batch].
        task: Gives the action limits.
        rng: The generator.
    """
    is_replaced = rng.random(len(actions)) < epsilon
    return np.where(is_replaced[:, None], rng.uniform(task.low, task.high, actions.shape), actions)
