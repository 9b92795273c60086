"""Supervised training of the Gaussian and recurrent ensembles, with early stopping per member."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from leeway.models.base import TrainableDynamicsModel
from leeway.models.gaussian import GaussianEnsemble
from leeway.models.recurrent import RecurrentEnsemble, RNNType
from leeway.nn.networks import TrainState, adam
from leeway.sysid.log_statistics import require_min_transitions
from leeway.training.early_stopping import EarlyStopping, build_stop_condition
from leeway.training.replay import Dataset
from leeway.training.settings import (
    BatchSize,
    Count,
    LayerSizes,
    NonNegative,
    Positive,
    Settings,
    SmallCount,
)
from leeway.training.stage import Metrics, Problem, Stage, State

# All chosen empirically. A validation is stale if no member improves.
_PLATEAU_VALIDATIONS = 8  # Consecutive stale validations per reduction of the learning rate.
_PLATEAU_DECAY = 0.9  # The factor of each reduction.
_MIN_VALIDATION_INTERVAL = 250  # Updates.
_GAUSSIAN_WEIGHT_DECAY = 5e-5
_GAUSSIAN_MIN_IMPROVEMENT = 0.01  # A fraction of a member's validation error.
_GAUSSIAN_MAX_STALE_VALIDATIONS = 5
_GAUSSIAN_MAX_VALIDATION_ROWS = 5000
_RECURRENT_MAX_STALE_VALIDATIONS = 43
_RECURRENT_MAX_VALIDATION_SEGMENTS = 1000

# Its hash names the directory of a cached ensemble, so any change invalidates existing caches.
_CACHE_KEY_FORMAT = (
    "({!r}, {!r}, {!r}, {!r}, _Plan(steps={!r}, batch_size={!r}, rate={!r}, decay={!r}, "
    "patience={!r}, least_gain={!r}, steepest={!r}))"
)


class DynamicsSettings(Settings):
    ensemble_size: Annotated[int, Field(ge=2, le=32)] = 7  # The ensemble size.
    model_hidden_sizes: LayerSizes = (200, 200, 200, 200)
    model_steps: Count = 100_000  # The maximum, unless the fit stops early.
    model_batch_size: BatchSize = 256
    model_learning_rate: Positive = 1e-3


FAST_SETTINGS = {
    "model_hidden_sizes": (128, 128, 128),
    "model_steps": 4_000,
    "model_batch_size": 128,
    "model_learning_rate": 3e-3,
}


class RecurrentSettings(Settings):
    ensemble_size: Annotated[int, Field(ge=2, le=32)] = 4  # The ensemble size.
    rnn_type: RNNType = "tanh"
    rnn_count: SmallCount = 2  # Per member.
    rnn_width: SmallCount = 30  # The size of a cell's hidden state.
    rnn_unroll_length: SmallCount = 50  # The unroll length of the multi-step prediction loss.
    use_nll: bool = False  # Whether the loss is the negative log likelihood.
    rnn_steps: Count = 243_000  # The maximum, unless the fit stops early.
    rnn_batch_size: BatchSize = 1024
    rnn_learning_rate: Positive = 1.25e-4
    rnn_weight_decay: NonNegative = 1e-3  # The weight decay.


class FitState(eqx.Module):
    """The training state of an ensemble."""

    network: TrainState[Any]
    model: TrainableDynamicsModel  # Without a network.
    early_stopping: EarlyStopping
    plateau_count: Array
    training_rows: Array
    validation_rows: Array
    min_improvement: float = eqx.field(static=True)


class _FitConfig(NamedTuple):
    max_steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    max_stale_validations: int  # Consecutive ones, which end the fit.
    min_improvement: float = 0  # The fraction by which a member's error must fall to count.
    max_grad_norm: float | None = None


def build_gaussian_stage(settings: DynamicsSettings, problem: Problem) -> Stage:
    """Return the stage that fits a `GaussianEnsemble`. A random tenth of the rows validates it."""
    transition_count = require_min_transitions(problem.log)
    validation_size = min(transition_count // 10, _GAUSSIAN_MAX_VALIDATION_ROWS)

    def build_model(data: Dataset, key: Array) -> tuple[TrainableDynamicsModel, Array, Array]:
        split_key, model_key = jax.random.split(key)
        observation_count = len(problem.log.task.observations)
        ensemble = GaussianEnsemble(
            data, observation_count, settings.ensemble_size, settings.model_hidden_sizes, model_key
        )
        shuffled_rows = jax.random.permutation(split_key, data.rows_with_next)
        return ensemble, shuffled_rows[validation_size:], shuffled_rows[:validation_size]

    config = _FitConfig(
        settings.model_steps,
        settings.model_batch_size,
        settings.model_learning_rate,
        weight_decay=_GAUSSIAN_WEIGHT_DECAY,
        max_stale_validations=_GAUSSIAN_MAX_STALE_VALIDATIONS,
        min_improvement=_GAUSSIAN_MIN_IMPROVEMENT,
    )
    stage = _build_fit_stage(settings, problem, config, build_model)
    cache_key = _CACHE_KEY_FORMAT.format(
        settings.ensemble_size,
        settings.model_hidden_sizes,
        settings.cosine_decay,
        stage.steps,
        *config,
    )
    return replace(stage, cache_key=cache_key)


def build_recurrent_stage(
    settings: RecurrentSettings, problem: Problem, start_rows: np.ndarray
) -> Stage:
    """Return the stage that fits a `RecurrentEnsemble` on the segments from `start_rows`.

    Segments overlap, so the last tenth of the log validates it, and not a random tenth.
    """
    log = problem.log
    first_validation_row = np.flatnonzero(log.has_next)[-(require_min_transitions(log) // 10)]
    start_rows = np.sort(start_rows[log.has_next[start_rows]])
    segments = np.column_stack([start_rows, log.remaining_transitions[start_rows]]).astype(np.int32)
    training_segments, validation_segments = np.split(
        segments, [np.searchsorted(start_rows, first_validation_row)]
    )
    max_lengths = first_validation_row - training_segments[:, 0]
    training_segments[:, 1] = np.minimum(training_segments[:, 1], max_lengths)
    stride = math.ceil(len(validation_segments) / _RECURRENT_MAX_VALIDATION_SEGMENTS)
    validation_segments = validation_segments[::stride]

    def build_model(data: Dataset, key: Array) -> tuple[TrainableDynamicsModel, Array, Array]:
        shape = settings.ensemble_size, settings.rnn_count, settings.rnn_width
        ensemble = RecurrentEnsemble(
            data,
            log.task,
            settings.rnn_type,
            shape,
            settings.rnn_unroll_length,
            settings.use_nll,
            key,
        )
        return ensemble, jnp.asarray(training_segments), jnp.asarray(validation_segments)

    config = _FitConfig(
        settings.rnn_steps,
        settings.rnn_batch_size,
        settings.rnn_learning_rate,
        settings.rnn_weight_decay,
        max_stale_validations=_RECURRENT_MAX_STALE_VALIDATIONS,
        max_grad_norm=settings.ensemble_size,
    )
    return _build_fit_stage(settings, problem, config, build_model)


def get_fitted_ensemble(stage_states: Mapping[str, State], data: Dataset) -> Any:
    """Return the ensemble with each member at its lowest validation error."""
    state = _validate_members(stage_states["ensemble"], data)
    return _replace_network(state.model, state.early_stopping.network)


def _build_fit_stage(
    settings: DynamicsSettings | RecurrentSettings,
    problem: Problem,
    config: _FitConfig,
    build_model: Callable[[Dataset, Array], tuple[TrainableDynamicsModel, Array, Array]],
) -> Stage:
    """`build_model` returns the initial ensemble, its training rows and its validation rows."""
    steps = settings.pretrain_budget.cap_steps(config.max_steps)

    def init_state(stage_states: Mapping[str, State], data: Dataset, key: Array) -> FitState:
        model, training_rows, validation_rows = build_model(data, key)
        transforms = [
            optax.add_decayed_weights(config.weight_decay),
            adam(config.learning_rate, steps if settings.cosine_decay else None),
        ]
        if config.max_grad_norm:
            transforms.insert(0, optax.clip_by_global_norm(config.max_grad_norm))
        return FitState(
            TrainState.create(model.network, optax.chain(*transforms)),
            _replace_network(model, None),
            EarlyStopping.create(model.network, (settings.ensemble_size,)),
            plateau_count=jnp.int32(0),
            training_rows=training_rows,
            validation_rows=validation_rows,
            min_improvement=config.min_improvement,
        )

    def update_state(state: FitState, data: Dataset, key: Array) -> tuple[FitState, Metrics]:
        rows = jax.random.choice(
            key, state.training_rows, (settings.ensemble_size, config.batch_size)
        )
        network, total_loss = state.network.apply_gradient(
            lambda network: _replace_network(state.model, network).compute_losses(data, rows).sum(),
            step_scale=_PLATEAU_DECAY**state.plateau_count,
        )
        metrics = {
            "model_loss": total_loss / settings.ensemble_size,
            "model_error": state.early_stopping.errors.mean(),
        }
        return replace(state, network=network), metrics

    @jax.jit
    def validate(state: FitState, data: Dataset, key: Array) -> FitState:
        return _validate_members(state, data)

    steps_per_epoch = require_min_transitions(problem.log) // config.batch_size
    return Stage(
        "ensemble",
        steps,
        init_state,
        update_state,
        prepare=validate,
        prepare_interval=max(min(steps_per_epoch, steps // 4), _MIN_VALIDATION_INTERVAL),
        is_finished=build_stop_condition(config.max_stale_validations),
        allows_bfloat16=False,
    )


def _replace_network(model: TrainableDynamicsModel, network: Any) -> TrainableDynamicsModel:
    return eqx.tree_at(lambda model: model.network, model, network, is_leaf=lambda x: x is None)


def _validate_members(state: FitState, data: Dataset) -> FitState:
    """Update early stopping and the plateau count with each member's validation error."""
    network = state.network.params
    model = _replace_network(state.model, network)
    errors = model.compute_validation_errors(data, state.validation_rows)
    early_stopping = state.early_stopping.update(network, errors, state.min_improvement)
    stale_count = early_stopping.stale_checks
    is_plateau = (stale_count > 0) & (stale_count % _PLATEAU_VALIDATIONS == 0)
    plateau_count = state.plateau_count + is_plateau
    return replace(state, early_stopping=early_stopping, plateau_count=plateau_count)
