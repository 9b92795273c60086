"""The task's action limits, formulas, reward and failure rule in a differentiable model step."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.models.termination import estimate_failure_probability
from leeway.nn.networks import MLP
from leeway.training.normalization import Normalizer


@jax.custom_vjp
def zero_nonfinite_gradients(values: Any) -> Any:
    """Return `values`; in the backward pass, replace each non-finite gradient with 0.

    A task's formula may have no derivative at some inputs, as `sqrt` at 0 and below.
    """
    return values


zero_nonfinite_gradients.defvjp(
    lambda values: (values, None),
    lambda _, gradients: (jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), gradients),),
)


class TaskStep(NamedTuple):
    """A batch of states and applied actions, to be completed by a model's prediction."""

    task: Task
    normalizer: Normalizer
    state: Array  # [batch, state size], normalized.
    action: Array  # [batch, actions], normalized, within the task's limits.
    window: Window  # The state's last two rows, in plant units.
    plant_action: Array  # `action` in plant units.

    @classmethod
    def from_action(
        cls, task: Task, normalizer: Normalizer, state: Array, requested_action: Array
    ) -> Self:
        """Apply the task's action limits to the normalized `requested_action`."""
        window = normalizer.decode_state(state, row_count=2)
        plant_action = task.clip_action(
            normalizer.denormalize_action(requested_action), window.applied[:, -1], jnp
        )
        action = normalizer.normalize_action(plant_action)
        window, plant_action = zero_nonfinite_gradients((window, plant_action))
        return cls(task, normalizer, state, action, window, plant_action)

    @property
    def declared_readings(self) -> Array:
        """[batch, signals], standardized: the readings after only the `next` formulas."""
        observations = self.window.readings[:, -1, : len(self.task.observations)]
        return self.normalizer.normalize_readings(self.complete_readings(observations))

    def complete_readings(self, predicted_observations: Array) -> Array:
        """Return the next readings, [batch, signals], in plant units.

        Args:
            predicted_observations: [batch, observations], in plant units. The `next` formulas
                replace the declared ones, and a non-finite value keeps the previous reading.
        """
        readings = self.window.readings[:, -1]
        observations = self.task.apply_next_formulas(
            readings, self.plant_action, predicted_observations, jnp
        )
        observations = jnp.where(
            jnp.isfinite(observations), observations, readings[:, : observations.shape[1]]
        )
        next_readings = self.task.build_next_readings(self.window, observations, jnp)
        return zero_nonfinite_gradients(next_readings)

    def evaluate_prediction(self, prediction: Array) -> tuple[Array, Array, Array]:
        """Apply the task's formulas to a model's prediction.

        Args:
            prediction: [batch, observations + 1]: the standardized observations, then the
                normalized reward.

        Returns:
            The next readings, [batch, signals], and the reward, [batch], both in plant units, and
            whether the step fails, [batch].
        """
        task, normalizer = self.task, self.normalizer
        observation_count = len(task.observations)
        mean = normalizer.reading_mean[:observation_count]
        std = normalizer.reading_std[:observation_count]
        next_readings = self.complete_readings(mean + std * prediction[:, :observation_count])
        if task.reward_column:
            reward = normalizer.denormalize_reward(prediction[:, observation_count])
        else:
            reward = task.compute_rewards(self.window, self.plant_action, next_readings, jnp)
        reward = jnp.where(jnp.isfinite(reward), reward, normalizer.reward_floor)
        return next_readings, reward, self._detect_failures(next_readings)

    def compute_survival(
        self, next_readings: Array, hazard: MLP | None, key: Array | None
    ) -> Array:
        """Return [batch], the probability that the step does not fail.

        Args:
            next_readings: [batch, signals], in plant units.
            hazard: The model of the failures that the task's rule does not explain, if any.
            key: If given, the failure rule is smoothed so that it has a gradient.
        """
        survival = jnp.ones(len(next_readings))
        if key is None:
            survival *= ~self._detect_failures(next_readings)
        elif self.task.failure:
            survival *= 1 - estimate_failure_probability(
                self.task, self.normalizer, self.window, self.plant_action, next_readings, key
            )
        if hazard is not None:
            survival *= jax.nn.sigmoid(-hazard(self.state, self.action)[:, 0])
        return survival

    def _detect_failures(self, next_readings: Array) -> Array:
        next_readings = self.normalizer.snap_flags(next_readings)
        return self.task.detect_failures(self.window, self.plant_action, next_readings, jnp)
