"""An ensemble of recurrent dynamics models (RNNs), for partially observed plants."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.task import Task
from leeway.models.base import Prediction, StepInputs
from leeway.models.gaussian import MIN_TARGET_STD, compute_gaussian_nll, soft_clip_log_variance
from leeway.models.signal_roles import SignalRoles, select_columns
from leeway.nn.networks import MLP
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset

# Both chosen empirically.
_MAX_LOG_VARIANCE = 6  # Of a target, in units of its `scale`.
_SLOW_VARIANCE_RATIO = 0.1  # A target is slow if its changes have less of its variance than this.

RNNType = Literal["tanh", "gated"]


class RNNCell(eqx.Module):
    """Independent recurrent cells, stacked along the leading axes.

    `tanh` is an Elman cell with a linear readout. `gated` adds an update gate, and its readout has
    a hidden layer that also receives the inputs. That layer does not saturate, so far from the log
    the members extrapolate and their predictions diverge.
    """

    transition: MLP
    readout: MLP
    rnn_type: RNNType = eqx.field(static=True)

    def __init__(
        self,
        rnn_type: RNNType,
        sizes: tuple[int, int, int],
        ensemble_shape: tuple[int, ...],
        key: Array,
    ) -> None:
        """`sizes` are those of the input, the hidden state and the output."""
        input_size, hidden_size, output_size = sizes
        transition_sizes = [hidden_size + input_size, hidden_size]
        readout_sizes = [hidden_size, output_size]
        if rnn_type == "gated":
            transition_sizes = [hidden_size + input_size, 2 * hidden_size]
            readout_sizes = [hidden_size + input_size, hidden_size, output_size]
        transition_key, readout_key = jax.random.split(key)
        self.transition = MLP(transition_sizes, transition_key, ensemble_shape=ensemble_shape)
        self.readout = MLP(readout_sizes, readout_key, ensemble_shape=ensemble_shape)
        self.rnn_type = rnn_type

    def __call__(self, hidden_state: Array, inputs: Array) -> Array:
        """Return the next hidden state."""
        preactivation = self.transition(hidden_state, inputs)
        if self.rnn_type == "tanh":
            return jnp.tanh(preactivation)
        gate, candidate = jnp.split(preactivation, 2, axis=-1)
        return hidden_state + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - hidden_state)

    def compute_output(self, hidden_state: Array, inputs: Array) -> Array:
        if self.rnn_type == "tanh":
            return self.readout(hidden_state)
        return self.readout(hidden_state, inputs)

    def init_hidden_state(self, batch_size: int) -> Array:
        *ensemble_shape, _, hidden_size = self.readout.weights[-1].mT.shape
        return jnp.zeros((*ensemble_shape, batch_size, hidden_size))


class RecurrentEnsemble(eqx.Module):
    """Predicts the targets: each learned observation, standardized, then a recorded reward.

    A member consists of parallel cells, each of which predicts a subset of the targets. Hidden
    states are [members, cells, batch, hidden size].
    """

    network: RNNCell
    # A prediction is offset + persistence × the previous target + scale × the readout.
    offset: Array
    persistence: Array
    scale: Array
    roles: SignalRoles = eqx.field(static=True)
    observation_count: int = eqx.field(static=True)
    use_nll: bool = eqx.field(static=True)
    unroll_length: int = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset,
        task: Task,
        rnn_type: RNNType,
        shape: tuple[int, int, int],
        unroll_length: int,
        use_nll: bool,
        key: Array,
    ) -> None:
        """Initialize the networks, and scale their outputs to the logged targets.

        Args:
            data: The normalized log.
            task: Determines the signals that the model reads and predicts.
            rnn_type: See `RNNCell`.
            shape: The ensemble size, the cells per member and the hidden size.
            unroll_length: The steps of the multi-step prediction loss.
            use_nll: Whether the loss is the negative log likelihood, or else the squared error.
            key: For the initial weights.
        """
        ensemble_size, cell_count, hidden_size = shape
        self.roles = roles = SignalRoles.from_task(task)
        self.observation_count = len(task.observations)
        self.use_nll, self.unroll_length = use_nll, unroll_length
        _, previous_targets, targets = self._gather_logged_steps(data, data.rows_with_next)
        target_count = targets.shape[-1]
        cell_count = min(cell_count, target_count)
        input_size = sum(map(len, (roles.fed_back, roles.declared, roles.exogenous, roles.actions)))
        sizes = (input_size, hidden_size, 2 * math.ceil(target_count / cell_count))
        self.network = RNNCell(rnn_type, sizes, (ensemble_size, cell_count), key)
        # A slow target is predicted as a change, or the network would have to learn the identity.
        change_variance = (targets - previous_targets).var(axis=0)
        is_slow = change_variance < _SLOW_VARIANCE_RATIO * targets.var(axis=0)
        self.persistence = 1.0 * (is_slow & np.isin(np.arange(target_count), roles.fed_back))
        residuals = targets - self.persistence * previous_targets
        self.offset = residuals.mean(axis=0)
        self.scale = jnp.maximum(residuals.std(axis=0), MIN_TARGET_STD)

    def init_hidden_state(self, state: Array, normalizer: Normalizer) -> Array:
        """Return the hidden state after the rows of `state`, [batch, state size]."""
        return self._encode_history(state[None], normalizer)

    def predict_step(
        self, hidden_state: Array | None, inputs: StepInputs, normalizer: Normalizer
    ) -> Prediction:
        """See `DynamicsModel`. A column that is not a target is 0."""
        assert hidden_state is not None
        readings = normalizer.get_latest_readings(inputs.state, len(normalizer.reading_mean))
        cell_inputs = self.roles.build_inputs(readings, inputs.action, inputs.declared_readings)
        previous_targets = self._get_previous_targets(readings)
        hidden_state, means, log_variance = self._step(
            hidden_state, cell_inputs[None], previous_targets[None]
        )
        moments = jnp.stack([means, self.scale * jnp.exp(log_variance / 2)])
        target_indices = self.roles.get_target_indices(self.observation_count)
        zeros = jnp.zeros_like(moments[..., 0])
        columns = [
            moments[..., target_indices.index(i)] if i in target_indices else zeros
            for i in range(self.observation_count + 1)
        ]
        return Prediction(hidden_state, *jnp.stack(columns, axis=-1))

    def _encode_history(self, state: Array, normalizer: Normalizer) -> Array:
        """Return the hidden state after the rows of `state`, [members or 1, batch, state size]."""
        readings, applied = (jnp.moveaxis(rows, -2, 0) for rows in normalizer.split_rows(state))
        inputs = self.roles.build_inputs(readings[:-1], applied[1:], readings[1:])
        previous_targets = select_columns(readings[:-1], self.roles.learned)

        def encode_row(hidden_state: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            return self.network(hidden_state, self._build_cell_inputs(hidden_state, *row)), None

        initial_state = self.network.init_hidden_state(state.shape[1])
        return jax.lax.scan(encode_row, initial_state, (inputs, previous_targets))[0]

    def _step(
        self, hidden_state: Array, inputs: Array, previous_targets: Array
    ) -> tuple[Array, Array, Array]:
        """Advance every member by one period.

        Args:
            hidden_state: [members, cells, batch, hidden size].
            inputs: [members or 1, batch, inputs], from `SignalRoles.build_inputs`.
            previous_targets: [members or 1, batch, targets].

        Returns:
            The next hidden state, and the targets' means and log variances, each
            [members, batch, targets]. The variances are in units of `scale` squared.
        """
        cell_inputs = self._build_cell_inputs(hidden_state, inputs, previous_targets)
        hidden_state = self.network(hidden_state, cell_inputs)
        outputs = self.network.compute_output(hidden_state, cell_inputs)
        merged_shape = len(hidden_state), hidden_state.shape[2], -1
        target_count = previous_targets.shape[2]
        scaled_mean, log_variance = (
            jnp.moveaxis(head, 1, 2).reshape(merged_shape)[..., :target_count]
            for head in jnp.split(outputs, 2, axis=-1)
        )
        mean = self.offset + self.persistence * previous_targets + self.scale * scaled_mean
        return hidden_state, mean, soft_clip_log_variance(log_variance, _MAX_LOG_VARIANCE)

    def _get_previous_targets(self, readings: Array) -> Array:
        """Return [..., targets]: the learned observations in `readings`, and 0 for a reward."""
        learned = select_columns(readings, self.roles.learned)
        reward_padding = jnp.zeros((*readings.shape[:-1], int(self.roles.has_reward_target)))
        return jnp.concatenate([learned, reward_padding], axis=-1)

    def compute_losses(self, data: Dataset, segments: Array) -> Array:
        """Return [members], the multi-step loss of members that are fed their own predictions.

        Args:
            data: The normalized log.
            segments: [members or 1, batch, 2]: a start row, and the transitions that remain in
                its episode.
        """
        start_rows, lengths = segments[..., 0], segments[..., 1]
        steps = jnp.arange(self.unroll_length)[:, None, None]
        rows = start_rows + jnp.minimum(steps, lengths - 1)
        inputs, previous_targets, targets = self._gather_logged_steps(data, rows)
        hidden_state = self._encode_history(data.transitions.state[start_rows], data.normalizer)

        def predict_step(
            carry: tuple[Array, Array], step_inputs: Array
        ) -> tuple[tuple[Array, Array], Array]:
            next_hidden_state, mean, log_variance = self._step(carry[0], step_inputs, carry[1])
            return (next_hidden_state, mean), jnp.stack([mean, log_variance])

        initial_targets = jnp.broadcast_to(
            previous_targets[0], (len(hidden_state), *previous_targets.shape[2:])
        )
        _, moments = jax.lax.scan(predict_step, (hidden_state, initial_targets), inputs)
        mean, log_variance = jnp.moveaxis(moments, 1, 0)
        errors = (mean - targets) / self.scale
        if self.use_nll:
            losses = compute_gaussian_nll(errors, log_variance, 0 * errors)
        else:
            losses = jnp.square(errors)
        mask = steps < lengths
        return (losses.mean(axis=-1) * mask).sum(axis=(0, 2)) / mask.sum(axis=(0, 2))

    def compute_validation_errors(self, data: Dataset, segments: Array) -> Array:
        """Return [members], each member's loss on the same `segments`, [batch, 2]."""
        return self.compute_losses(data, segments[None])

    def _build_cell_inputs(
        self, hidden_state: Array, inputs: Array, previous_targets: Array
    ) -> Array:
        """Return [members, cells, batch, input size]: `inputs`, then the fed-back targets."""
        parts = [inputs, select_columns(previous_targets, self.roles.fed_back)]
        batch_shape = hidden_state.shape[:3]
        parts = [jnp.broadcast_to(part[:, None], (*batch_shape, part.shape[-1])) for part in parts]
        return jnp.concatenate(parts, axis=-1)

    def _gather_logged_steps(self, data: Dataset, rows: Array) -> tuple[Array, Array, Array]:
        """Return the inputs, the previous targets and the targets at the log's `rows`."""
        transitions, normalizer = data.transitions, data.normalizer
        readings, next_readings = (
            normalizer.gather_latest_readings(state, rows)
            for state in (transitions.state, transitions.next_state)
        )
        reward = transitions.reward[rows][..., None][..., : int(self.roles.has_reward_target)]
        learned = select_columns(next_readings, self.roles.learned)
        targets = jnp.concatenate([learned, reward], axis=-1)
        inputs = self.roles.build_inputs(readings, transitions.action[rows], next_readings)
        return inputs, self._get_previous_targets(readings), targets
