"""The interface of the three dynamics models: Gaussian, recurrent and residual."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset


class StepInputs(NamedTuple):
    """What a model may read to predict one period."""

    state: Array  # [batch, state size], normalized.
    action: Array  # [batch, actions], normalized.
    declared_readings: Array  # [batch, signals]. See `TaskStep.declared_readings`.


class Prediction(NamedTuple):
    """Each member's next standardized observations, then its normalized reward.

    A column that one of the task's formulas gives may hold any value.
    """

    hidden_state: Array | None  # For the next step.
    values: Array  # [members, batch, observations + 1]
    noise_scales: Array  # Same shape. Standard deviations, or Laplace scales in the residual model.


class DynamicsModel(Protocol):
    """An ensemble that predicts one period, differentiably in its inputs."""

    def init_hidden_state(self, state: Array, normalizer: Normalizer) -> Array | None:
        """Return the hidden state at `state`, [batch, state size]. None if there is none."""
        ...

    def predict_step(
        self, hidden_state: Array | None, inputs: StepInputs, normalizer: Normalizer
    ) -> Prediction:
        """Advance every member by one period from the same `inputs`."""
        ...


class TrainableDynamicsModel(DynamicsModel, Protocol):
    """A model that `leeway.models.trainer` fits from scratch, one loss per member.

    The residual model is instead fitted by `leeway.models.regression`, as behavior cloning is.
    """

    @property
    def network(self) -> Any:
        """The trained parameters, with the members on their leading axis."""
        ...

    def compute_losses(self, data: Dataset, rows: Array, /) -> Array:
        """Return [members], each member's loss on its own `rows`, [members, batch, ...]."""
        ...

    def compute_validation_errors(self, data: Dataset, rows: Array, /) -> Array:
        """Return [members], each member's error on the same `rows`, [batch, ...]."""
        ...
