"""A probabilistic ensemble of one-step dynamics models with diagonal Gaussian outputs."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from leeway.data.task import Task
from leeway.models.base import Prediction, StepInputs
from leeway.nn.networks import MLP
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset, Transitions

# Soft bounds on the log variance of a standardized target. Chosen empirically.
_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE = -10, 0.5
MIN_TARGET_STD = 1e-6  # Prevents a division by 0 for a constant target.


class GaussianEnsemble(eqx.Module):
    """Predicts the targets: the change of each standardized observation, then the reward."""

    network: MLP
    target_mean: Array
    target_std: Array

    def __init__(
        self,
        data: Dataset,
        observation_count: int,
        ensemble_size: int,
        hidden_sizes: Sequence[int],
        key: Array,
    ) -> None:
        layer_sizes = [sum(data.sizes), *hidden_sizes, 2 * (observation_count + 1)]
        self.network = MLP(layer_sizes, key, jax.nn.swish, (ensemble_size,))
        transitions = data.transitions.take(data.rows_with_next)
        targets = _build_targets(transitions, data.normalizer, observation_count)
        self.target_mean = targets.mean(axis=0)
        self.target_std = jnp.maximum(targets.std(axis=0), MIN_TARGET_STD)

    @property
    def ensemble_size(self) -> int:
        return len(self.network.weights[0])

    @property
    def observation_count(self) -> int:
        return len(self.target_mean) - 1

    def standardize_targets(self, batch: Transitions, normalizer: Normalizer) -> Array:
        """Return the targets of `batch`, [batch, targets], in the networks' output units."""
        targets = _build_targets(batch, normalizer, self.observation_count)
        return (targets - self.target_mean) / self.target_std

    def compute_losses(self, data: Dataset, rows: Array) -> Array:
        """Return [members], each member's negative log likelihood on `rows`, [members, batch]."""
        batch = data.transitions.take(rows)
        targets = jax.vmap(self.standardize_targets, (0, None))(batch, data.normalizer)
        mean, log_variance = _predict_gaussian(self.network, batch.state, batch.action)
        return compute_gaussian_nll(mean, log_variance, targets).mean(axis=(1, 2))

    def compute_validation_errors(self, data: Dataset, rows: Array) -> Array:
        """Return [members], each member's mean squared error on the same `rows`, [batch]."""
        batch = data.transitions.take(rows)
        mean, _ = _predict_gaussian(self.network, batch.state[None], batch.action[None])
        return jnp.square(mean - self.standardize_targets(batch, data.normalizer)).mean(axis=(1, 2))

    def init_hidden_state(self, state: Array, normalizer: Normalizer) -> None:
        return None

    def predict_step(
        self, hidden_state: Array | None, inputs: StepInputs, normalizer: Normalizer
    ) -> Prediction:
        """See `DynamicsModel`. It predicts every column, including those that a formula gives."""
        readings = normalizer.get_latest_readings(inputs.state, len(normalizer.reading_mean))
        offsets = jnp.pad(readings[:, : self.observation_count], ((0, 0), (0, 1)))
        changes, stds = self.predict_targets(inputs.state, inputs.action)
        return Prediction(None, offsets + changes, stds)

    def predict_targets(self, state: Array, action: Array) -> tuple[Array, Array]:
        """Return the targets' means and standard deviations, each [members, batch, targets]."""
        mean, log_variance = _predict_gaussian(self.network, state[None], action[None])
        scale = self.target_std
        return self.target_mean + scale * mean, scale * jnp.exp(log_variance / 2)

    def sample_targets(self, state: Array, action: Array, key: Array) -> Array:
        """Return [batch, targets], with each row sampled from one member.

        The rows are partitioned among the members, which divides the cost by `ensemble_size`. The
        order of a sampled batch is random, so each row's member is random too.
        """
        row_count, ensemble_size = len(state), self.ensemble_size
        rows_per_member = math.ceil(row_count / ensemble_size)
        padded_rows = jnp.arange(ensemble_size * rows_per_member)
        rows = padded_rows.reshape(ensemble_size, rows_per_member) % row_count
        mean, log_variance = _predict_gaussian(self.network, state[rows], action[rows])
        samples = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        return self.target_mean + self.target_std * samples.reshape(rows.size, -1)[:row_count]

    def sample_transitions(
        self, batch: Transitions, task: Task, normalizer: Normalizer, key: Array
    ) -> Transitions:
        """Return `batch` with next states that are sampled from the ensemble."""
        targets = self.sample_targets(batch.state, batch.action, key)
        return self._replace_next_states(batch, targets, task, normalizer)

    def sample_member_transitions(
        self, batch: Transitions, task: Task, normalizer: Normalizer, key: Array
    ) -> Transitions:
        """Return one copy of `batch` per member, with its sampled next states and rewards."""
        means, stds = self.predict_targets(batch.state, batch.action)
        targets = jnp.concatenate(means + stds * jax.random.normal(key, means.shape))
        copies = self._replace_next_states(
            batch.tile(self.ensemble_size), targets, task, normalizer
        )
        return copies._replace(reward=targets[:, -1])

    def _replace_next_states(
        self, batch: Transitions, targets: Array, task: Task, normalizer: Normalizer
    ) -> Transitions:
        """Return `batch` with the next states and failures that follow from `targets`."""
        window = normalizer.decode_state(batch.state)
        action = normalizer.denormalize_action(batch.action)
        observation_count = self.observation_count
        changes = targets[:, :observation_count]
        observations = window.readings[:, -1, :observation_count]
        predicted = observations + changes * normalizer.reading_std[:observation_count]
        next_observations = task.apply_next_formulas(window.readings[:, -1], action, predicted, jnp)
        next_readings = normalizer.snap_flags(
            task.build_next_readings(window, next_observations, jnp)
        )
        return batch._replace(
            next_state=normalizer.encode_window(window.append_row(next_readings, action, jnp)),
            alive=1.0 - task.detect_failures(window, action, next_readings, jnp),
        )

    def compute_uncertainty(self, state: Array, action: Array, scale: Array | None = None) -> Array:
        """Return [batch], HYDRO's uncertainty u(s, a), over the observations only.

        `scale`, of shape [signals], multiplies the standardized predictions if it is given.
        """
        means = self.predict_targets(state, action)[0][..., : self.observation_count]
        if scale is not None:
            means *= scale[None, None, : self.observation_count]
        return compute_max_squared_distance(means)


def _build_targets(batch: Transitions, normalizer: Normalizer, observation_count: int) -> Array:
    observations, next_observations = (
        normalizer.get_latest_readings(state, observation_count)
        for state in (batch.state, batch.next_state)
    )
    return jnp.concatenate([next_observations - observations, batch.reward[:, None]], axis=1)


def _predict_gaussian(network: MLP, state: Array, action: Array) -> tuple[Array, Array]:
    """Return the mean and the log variance of the standardized targets."""
    mean, log_variance = jnp.split(network(state, action), 2, axis=-1)
    return mean, soft_clip_log_variance(log_variance, _MAX_LOG_VARIANCE)


def soft_clip_log_variance(log_variance: Array, max_log_variance: float) -> Array:
    """Bound `log_variance` on both sides with softplus, so that it keeps a gradient."""
    log_variance = max_log_variance - jax.nn.softplus(max_log_variance - log_variance)
    return _MIN_LOG_VARIANCE + jax.nn.softplus(log_variance - _MIN_LOG_VARIANCE)


def compute_gaussian_nll(mean: Array, log_variance: Array, target: Array) -> Array:
    """Return the elementwise negative log likelihood of `target` (HYDRO, equation 50)."""
    squared_error = jnp.square(target - mean) * jnp.exp(-log_variance)
    return (squared_error + log_variance + jnp.log(2 * jnp.pi)) / 2


def compute_max_squared_distance(means: Array) -> Array:
    """Return [batch], the largest squared distance between two members' means.

    Args:
        means: [members, batch, coordinates].
    """
    return jnp.square(means[:, None] - means[None]).sum(axis=-1).max(axis=(0, 1))
