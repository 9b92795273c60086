"""The interface of a training stage, and the inputs of training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax import Array

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.simulators.base import Simulator
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset

State = Any  # A pytree of arrays that holds everything needed to resume a stage.
Metrics = dict[str, Array]
# Maps windows and [batch] dials to [batch, actions] actions, in plant units.
WindowPolicy = Callable[[Window, Array], Array]


@dataclass(frozen=True)
class Problem:
    """The only inputs that a method receives: the log, its normalization and any simulator."""

    log: Log
    normalizer: Normalizer
    simulator: Simulator | None

    @classmethod
    def from_log(cls, log: Log, simulator: Simulator | None) -> Problem:
        return cls(log, Normalizer.from_log(log, has_simulator=simulator is not None), simulator)

    @property
    def fallback_rows(self) -> int:
        """The newest rows of a window that the action at dial 0 depends on."""
        return self.log.task.window_rows

    @property
    def has_velocity_form(self) -> bool:
        """Whether the policy adds a move to the readback, which the export then guards."""
        return False

    @property
    def has_tuned_settings(self) -> bool:
        """Whether `describe_controller` gives settings of dial 1 to enter in a control system."""
        return False

    def build_dataset(self) -> Any:
        """Return the pytree of arrays that every stage receives."""
        return Dataset.from_log(self.log, self.normalizer)

    def wrap_policy(self, policy: Callable[[Any, Array], Array]) -> WindowPolicy:
        """Return the method's `policy`, which acts in normalized units, in plant units."""
        normalizer = self.normalizer
        return lambda window, dial: normalizer.denormalize_action(
            policy(normalizer.encode_window(window), dial)
        )

    def describe_controller(self) -> list[str]:
        """Return lines for the user on what the controller is, if it can be put into words."""
        return []


@dataclass(frozen=True)
class Stage:
    """One phase of training, such as fitting a dynamics model. `run_stages` runs it."""

    name: str
    steps: int  # The maximum number of updates.
    # Pure functions, which are compiled. Their last two arguments are the problem's dataset and a
    # PRNG key. `start` receives the final states of the earlier stages, by name, and returns the
    # initial state.
    start: Callable[[Mapping[str, State], Any, Array], State]
    update: Callable[[State, Any, Array], tuple[State, Metrics]]
    # Runs on the host before update 0 and then after every `prepare_interval` updates.
    prepare: Callable[[State, Any, Array], State] | None = None
    prepare_interval: int = 1
    is_finished: Callable[[State], bool] = lambda _: False  # The early stopping condition.
    allows_bfloat16: bool = True  # Whether its matrix multiplications may round their inputs.
    # Everything besides the log and the seed that determines the result. None disables caching.
    cache_key: str | None = None
    chunk_size: int = 250  # Updates per compiled call, and per row of the metrics.
