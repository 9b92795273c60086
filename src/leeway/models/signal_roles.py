"""The causal structure of a dynamics model: which of a task's signals it reads and predicts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.task import Task
from leeway.training.normalization import Normalizer


class SignalRoles(NamedTuple):
    """Indices of the signals and actions by role. A model reads only what can affect a target."""

    learned: tuple[int, ...]  # The observations with no `next` formula, which the model predicts.
    fed_back: tuple[int, ...]  # Indices into `learned` of those that are also inputs.
    declared: tuple[int, ...]  # The observations with a `next` formula. Read after the action.
    exogenous: tuple[int, ...]  # Disturbances and any setpoints that are read, before the action.
    actions: tuple[int, ...]  # Indices into the task's actions of those that are inputs.
    has_reward_target: bool
    replayed: tuple[int, ...]  # The observations that nothing reads, which follow the log.
    active: tuple[int, ...]  # Those that are neither replayed nor passive.

    @classmethod
    def from_task(cls, task: Task, replayed: tuple[int, ...] = ()) -> SignalRoles:
        specs = list(task.observations.values())
        learned = tuple(i for i, spec in enumerate(specs) if not spec.next and i not in replayed)
        # A recorded reward may depend on any setpoint and any action.
        has_recorded_reward = task.reward_column is not None
        setpoint_count = len(task.setpoints) if has_recorded_reward else 0
        exogenous_count = len(task.disturbances) + setpoint_count
        undeclared_actions = task.undeclared_actions
        return cls(
            learned=learned,
            fed_back=tuple(index for index, i in enumerate(learned) if not specs[i].passive),
            declared=tuple(i for i, spec in enumerate(specs) if spec.next),
            exogenous=tuple(range(len(specs), len(specs) + exogenous_count)),
            actions=tuple(
                i
                for i, name in enumerate(task.actions)
                if has_recorded_reward or name in undeclared_actions
            ),
            # A network needs at least one output, even if every observation has a formula.
            has_reward_target=has_recorded_reward or not learned,
            replayed=replayed,
            active=tuple(i for i, x in enumerate(specs) if not x.passive and i not in replayed),
        )

    def get_target_indices(self, observation_count: int) -> list[int]:
        """Return each target's index in a row of all the observations, then the reward."""
        return [*self.learned, observation_count] if self.has_reward_target else [*self.learned]

    def select_active(self, state: Array, normalizer: Normalizer) -> Array:
        """Return the latest standardized values of the `active` observations in `state`."""
        readings = normalizer.get_latest_readings(state, max(self.active, default=-1) + 1)
        return select_columns(readings, self.active)

    def build_inputs(self, readings: Array, action: Array, next_readings: Array) -> Array:
        """Return a step's inputs, [..., inputs], without the fed-back observations.

        Args:
            readings: [..., signals]. Only the exogenous signals are read.
            action: [..., actions].
            next_readings: [..., signals]. Only the declared observations are read.
        """
        parts = ((next_readings, self.declared), (readings, self.exogenous), (action, self.actions))
        return jnp.concatenate([select_columns(*part) for part in parts], axis=-1)


def select_columns(array: Array, indices: tuple[int, ...]) -> Array:
    """Return `array[..., indices]` from slices, whose gradients are far cheaper than a gather's."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1) if indices else []
    slices = [array[..., run[0] : run[-1] + 1] for run in runs]
    return jnp.concatenate([array[..., :0], *slices], axis=-1)
