"""Residual regression: a linear model, plus an ensemble of networks fitted to its residuals.

Early stopping keeps the networks' outputs at 0 unless they lower the validation error. Both the
dynamics model and behavior cloning use this regressor.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from leeway.models.features import RegressionBatch
from leeway.nn.networks import MLP, TrainState
from leeway.nn.soap import soap
from leeway.sysid.least_squares import Whitening, is_censored
from leeway.training.early_stopping import EarlyStopping, build_stop_condition
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import Settings
from leeway.training.stage import Metrics, Stage, State

# All chosen empirically.
_BATCH_SIZE = 512
_LEARNING_RATE = 1e-2
_BASIS_UPDATE_INTERVAL = 100  # Updates. See `soap`.
_HUBER_DELTA = 0.15  # In units of `scale`. The loss is quadratic below this error, linear above.
_SCALE_LOSS_WEIGHT = 0.05  # Small, so that the noise scale takes little capacity from the median.
_MAX_LOG_SCALE = 3  # Bounds the absolute log ratio of a predicted noise scale to `scale`.
_EMA_RATE = 0.02  # The weight of the latest parameters in the average that is validated and kept.
_MAX_BLOCK_ROWS = 50  # Rows that are held out together, because adjacent rows are correlated.
_MIN_BLOCK_COUNT = 100  # A short log gets smaller blocks, so that it has this many.
_MIN_VALIDATION_STRIDE = 10  # At most one in this many blocks is held out.
_MAX_VALIDATION_ROWS = 5000
_VALIDATION_INTERVAL = 250  # Updates.
_MAX_STALE_VALIDATIONS = 6  # Consecutive validations without improvement, which end the fit.
_RESAMPLE_INTERVAL = 4  # Validations between new batches of simulated rows.


class RegressionSettings(Settings):
    """The settings that behavior cloning and the dynamics model share."""

    use_linear_fit: bool = True  # If false, the linear model is only an intercept.
    use_soap: bool = True  # Selects the SOAP optimizer (`leeway.nn.soap`). If false, Adam.


class ResidualRegressor(NamedTuple):
    """An ensemble in which each member is a linear model plus a residual network.

    A network has four heads per target: the median of the residual, the logarithm of its Laplace
    scale, and an offset to each that applies only to simulated rows.
    """

    whitening: Whitening  # Of the networks' inputs.
    coefficients: Any  # [members, inputs + 1, targets], on centered inputs and an intercept.
    scale: Any  # [targets], the standard deviation of the linear model's residuals.
    network: Any  # An `MLP` ensemble, or None for the linear model alone.

    def __call__(self, inputs: Array, is_simulated: Array | None = None) -> tuple[Array, Array]:
        """Return the medians and the noise scales, each [members, batch, targets].

        Args:
            inputs: [batch, inputs].
            is_simulated: [batch, 1], 1 for a simulated row and 0 for a logged one. None means 0.
        """
        target_count, whitened = len(self.scale), self.whitening(inputs)[None]
        if is_simulated is None:
            network = self.network.truncate_outputs(2 * target_count)
            heads = network(whitened, 0 * inputs[None, :, :1])
        else:
            heads = self.network(whitened, is_simulated[None])
            heads = heads[..., : 2 * target_count] + is_simulated * heads[..., 2 * target_count :]
        centered = (inputs - self.whitening.center)[None]
        linear_prediction = centered @ self.coefficients[:, :-1] + self.coefficients[:, -1:]
        scale_ratios = jnp.exp(jnp.clip(heads[..., target_count:], -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        return linear_prediction + self.scale * heads[..., :target_count], self.scale * scale_ratios

    def predict_ensemble_mean(self, inputs: Array) -> Array:
        """Return [batch, targets], the mean of the members' medians.

        The members are evaluated one at a time, because stacked weights are slow in ONNX Runtime.
        """
        ensemble_size, coefficients = len(self.coefficients), self.coefficients.mean(axis=0)
        network_inputs = jnp.pad(self.whitening(inputs), ((0, 0), (0, 1)))  # `is_simulated` is 0.
        network = self.network.truncate_outputs(len(self.scale))
        residual_sum = reduce(
            jnp.add, (network.select_member(i)(network_inputs) for i in range(ensemble_size))
        )
        linear_prediction = (inputs - self.whitening.center) @ coefficients[:-1] + coefficients[-1:]
        return linear_prediction + self.scale / ensemble_size * residual_sum


class SimulatorSampler(NamedTuple):
    """A source of simulated rows. They share the hidden layers, but have their own output heads."""

    sample_batch: Callable[[int], RegressionBatch]  # From a seed.
    initial_batch: RegressionBatch
    is_covered: np.ndarray  # [targets], whether the simulator is informative about a target.
    batch_fraction: float  # Of each training batch.


class FitState(NamedTuple):
    """The training state of a residual regression."""

    network: TrainState[MLP]
    ema_network: MLP  # The exponential moving average of the parameters.
    linear_model: ResidualRegressor  # Without a network.
    early_stopping: EarlyStopping
    validation_count: Array
    training_rows: Array
    validation_rows: Array
    simulated_batch: RegressionBatch | None


@dataclass(frozen=True)
class FitConfig:
    """A residual regression problem, and the training stage that solves it.

    Attributes:
        name: The stage's name, and the prefix of its metrics.
        build_batch: Maps normalized transitions to inputs and targets.
        rows: The log rows to split into training and validation rows.
        linear_model: The fitted linear model, without a network.
        hidden_sizes: The widths of the networks' hidden layers.
        max_steps: The updates after which the fit ends, unless it stops early.
        use_soap: Whether the optimizer is SOAP, or else Adam.
        min_improvement: The fraction of the linear model's validation error that the networks
            must remove. Otherwise their outputs stay 0.
        clip_limit: The magnitude at which the targets are censored, if any.
        simulator_sampler: The source of simulated rows, if any.
    """

    name: str
    build_batch: Callable[[Transitions], RegressionBatch]
    rows: np.ndarray
    linear_model: ResidualRegressor
    hidden_sizes: Sequence[int]
    max_steps: int
    use_soap: bool
    min_improvement: float
    clip_limit: float | None = None
    simulator_sampler: SimulatorSampler | None = None

    def build_stage(self) -> Stage:
        """Return the stage that trains the networks. The linear model stays fixed."""
        validate = jax.jit(lambda state, data: self._validate(state, data))

        def prepare(state: FitState, data: Dataset, key: Array) -> FitState:
            sampler, validation_count = self.simulator_sampler, state.validation_count
            if sampler and validation_count and validation_count % _RESAMPLE_INTERVAL == 0:
                batch = sampler.sample_batch(int(jax.random.randint(key, (), 0, 2**31 - 1)))
                state = state._replace(simulated_batch=jax.tree.map(jnp.float32, batch))
            return validate(state, data)

        return Stage(
            self.name,
            self.max_steps,
            lambda stage_states, data, key: self._init_state(key),
            lambda state, data, key: self._update_state(state, data, key),
            prepare=prepare,
            prepare_interval=_VALIDATION_INTERVAL,
            is_finished=build_stop_condition(_MAX_STALE_VALIDATIONS),
        )

    def get_result(
        self, stage_states: Mapping[str, State], data: Dataset
    ) -> tuple[ResidualRegressor, RegressionBatch]:
        """Return the regressor with the lowest validation error, and the validation batch."""
        state = self._validate(stage_states[self.name], data)
        validation_batch = self.build_batch(data.transitions.take(state.validation_rows))
        return state.linear_model._replace(network=state.early_stopping.network), validation_batch

    def _init_state(self, key: Array) -> FitState:
        initial_batch = self.simulator_sampler.initial_batch if self.simulator_sampler else None
        linear_model, simulated_batch = jax.tree.map(
            jnp.float32, (self.linear_model, initial_batch)
        )
        input_size = linear_model.whitening.output_size + 1  # The last input is `is_simulated`.
        layer_sizes = [input_size, *self.hidden_sizes, 4 * len(linear_model.scale)]
        ensemble_size = len(linear_model.coefficients)
        network = MLP(layer_sizes, key, ensemble_shape=(ensemble_size,)).zero_output_layer()
        update_interval = _BASIS_UPDATE_INTERVAL if self.use_soap else 0
        optimizer = soap(_LEARNING_RATE, self.max_steps, basis_update_interval=update_interval)
        training_rows, validation_rows = map(jnp.asarray, split_rows(self.rows))
        return FitState(
            TrainState.create(network, optimizer),
            ema_network=network,
            linear_model=linear_model,
            early_stopping=EarlyStopping.create(network),
            validation_count=jnp.int32(0),
            training_rows=training_rows,
            validation_rows=validation_rows,
            simulated_batch=simulated_batch,
        )

    def _update_state(self, state: FitState, data: Dataset, key: Array) -> tuple[FitState, Metrics]:
        """Take one gradient step on the medians' pseudo-Huber loss and the scales' Laplace NLL."""
        logged_key, simulated_key = jax.random.split(key)
        metrics = {f"{self.name}_error": state.early_stopping.errors}
        sampler, linear_model = self.simulator_sampler, state.linear_model
        simulated_count = round(sampler.batch_fraction * _BATCH_SIZE) if sampler else 0
        rows = jax.random.choice(logged_key, state.training_rows, (_BATCH_SIZE - simulated_count,))
        batch = self.build_batch(data.transitions.take(rows))
        is_simulated, loss_mask = None, jnp.ones(())
        if sampler and state.simulated_batch:
            indices = jax.random.randint(
                simulated_key, (simulated_count,), 0, len(state.simulated_batch.inputs)
            )
            batch = jax.tree.map(
                lambda logged, simulated: jnp.concatenate([logged, simulated[indices]]),
                batch,
                state.simulated_batch,
            )
            is_simulated = 1.0 * (jnp.arange(_BATCH_SIZE) >= len(rows))[:, None]
            loss_mask = 1 - is_simulated * ~sampler.is_covered
            # The fraction of the targets for which the simulator is used.
            metrics["pass_share"] = jnp.mean(sampler.is_covered, dtype=jnp.float32)

        def compute_loss(network: MLP) -> Array:
            regressor = linear_model._replace(network=network)
            medians, noise_scales = regressor(batch.inputs, is_simulated)
            errors = self._compute_errors(medians, batch.targets)
            scale_ratios = noise_scales / linear_model.scale
            laplace_nll = jax.lax.stop_gradient(errors) / scale_ratios + jnp.log(scale_ratios)
            return (loss_mask * (errors + _SCALE_LOSS_WEIGHT * laplace_nll)).mean()

        network, metrics[f"{self.name}_loss"] = state.network.apply_gradient(compute_loss)
        ema_network: Any = optax.incremental_update(network.params, state.ema_network, _EMA_RATE)
        return state._replace(network=network, ema_network=ema_network), metrics

    def _validate(self, state: FitState, data: Dataset) -> FitState:
        """Update early stopping with the validation error of the averaged networks."""
        inputs, targets = self.build_batch(data.transitions.take(state.validation_rows))
        medians, _ = state.linear_model._replace(network=state.ema_network)(inputs)
        error = self._compute_errors(medians, targets).mean()
        # The first validation precedes all updates, so it scores the linear model alone.
        error *= jnp.where(state.validation_count == 0, 1 - self.min_improvement, 1)
        return state._replace(
            early_stopping=state.early_stopping.update(state.ema_network, error),
            validation_count=state.validation_count + 1,
        )

    def _compute_errors(self, predictions: Array, targets: Array) -> Array:
        """Return elementwise pseudo-Huber errors. Exceeding a censored target is no error."""
        if self.clip_limit:
            is_exempt = is_censored(predictions, targets, self.clip_limit)
            predictions = jnp.where(is_exempt, targets, predictions)
        scaled_errors = (predictions - targets) / self.linear_model.scale
        return jnp.sqrt(jnp.square(scaled_errors) + _HUBER_DELTA**2)


def split_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows: up to a tenth, in contiguous blocks."""
    block_size = int(np.clip(len(rows) // _MIN_BLOCK_COUNT, 1, _MAX_BLOCK_ROWS))
    stride = max(_MIN_VALIDATION_STRIDE, len(rows) // _MAX_VALIDATION_ROWS)
    blocks = np.arange(len(rows)) // block_size
    # Evenly spaced blocks would fall at the same phase of every episode of a fixed length.
    is_validation = np.random.default_rng(0).permutation(blocks[-1] + 1)[blocks] % stride == 0
    return rows[~is_validation].astype(np.int32), rows[is_validation].astype(np.int32)
