"""The training loop that runs and checkpoints every stage of every method.

Each update's PRNG key depends only on the seed, the stage index and the update index, so
interrupting and resuming a run does not change its result.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.errors import LeewayError
from leeway.nn.precision import matmul_precision
from leeway.runs.directory import RunDirectory
from leeway.training import checkpoint
from leeway.training.checkpoint import Checkpoint
from leeway.training.replay import Dataset
from leeway.training.stage import Metrics, Stage, State

_CHECKPOINT_TIME_FRACTION = 0.02  # The budget for writing checkpoints, of the wall time.

# Receives a stage's name, its completed updates and its total updates.
ProgressCallback = Callable[[str, int, int], None]
# Receives a stage's name, its completed updates and the mean metrics of the latest chunk.
MetricsCallback = Callable[[str, int, dict[str, float]], None]
# The same, with the stage's state as the second argument.
ChunkCallback = Callable[[str, State, int, dict[str, float]], None]


class TrainingResult(NamedTuple):
    states: dict[str, State]  # The final ones, by stage name.
    progress: checkpoint.Progress  # Including that of the checkpoint which was resumed.


def run_stages(
    stages: Sequence[Stage],
    data: Dataset,
    seed: int,
    precision: str,
    on_progress: ProgressCallback,
    directory: RunDirectory | None = None,
    saved: Checkpoint | None = None,
    on_chunk: Sequence[ChunkCallback] = (),
) -> TrainingResult:
    """Run the stages in order.

    Args:
        stages: The stages. Each receives the final states of its predecessors.
        data: The logged transitions.
        seed: The seed of all PRNG keys.
        precision: "float32" or "bfloat16", for the stages that allow the latter.
        on_progress: Is called before each stage and after each chunk of updates.
        directory: Where to write checkpoints and metrics. None writes nothing.
        saved: The checkpoint to resume from. It is not modified.
        on_chunk: Each is called before a chunk is checkpointed, so resuming never skips a call.
    """
    states: dict[str, State] = {}
    saved = saved or Checkpoint()
    progress = saved.progress.copy()
    writer = _CheckpointWriter(directory, states, progress)
    for index, stage in enumerate(stages):
        start_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        completed_steps = saved.progress.steps.get(stage.name, 0)
        if stage.steps:  # A clone stage has no updates if its linear fit is exact.
            on_progress(stage.name, completed_steps, stage.steps)
        if completed_steps:
            template = jax.eval_shape(stage.start, states, data, start_key)
            state = saved.restore_state(stage.name, template)
        else:
            state = jax.jit(stage.start)(states, data, start_key)
        has_later_progress = any(
            later.name in saved.progress.steps for later in stages[index + 1 :]
        )
        if has_later_progress and completed_steps < stage.steps and not stage.is_finished(state):
            raise saved.build_mismatch_error(
                f"stage '{stage.name}' ended after {completed_steps} updates, expected "
                f"{stage.steps}"
            )
        states[stage.name] = state
        try:
            for chunk in run_chunks(stage, state, data, key, precision, completed_steps):
                for callback in (*on_chunk, writer.record_chunk):
                    callback(stage.name, *chunk)
                on_progress(stage.name, progress.steps[stage.name], stage.steps)
        except BaseException:
            writer.save()
            raise
        writer.save_unless_locked()
    writer.save()
    return TrainingResult(states, progress)


def run_chunks(
    stage: Stage, state: State, data: Dataset, key: Array, precision: str, completed_steps: int = 0
) -> Iterator[tuple[State, int, dict[str, float]]]:
    """Run the remaining updates of one stage, in compiled chunks.

    Args:
        stage: The stage.
        state: Its state after `completed_steps` updates.
        data: The logged transitions.
        key: The stage's PRNG key.
        precision: "float32" or "bfloat16", if the stage allows the latter.
        completed_steps: The index of the first update to run.

    Yields:
        After each chunk: the state, the number of completed updates and the chunk's mean metrics.

    Raises:
        LeewayError: If a metric or an array of the state is not finite.
    """
    prepare_key, update_key = jax.random.split(key)
    run_chunk = jax.jit(partial(_run_chunk, stage))
    while completed_steps < stage.steps and not stage.is_finished(state):
        stop = min(_find_next_multiple(completed_steps, stage.chunk_size), stage.steps)
        if stage.prepare is not None:
            stop = min(stop, _find_next_multiple(completed_steps, stage.prepare_interval))
            if completed_steps % stage.prepare_interval == 0:
                state = stage.prepare(state, data, jax.random.fold_in(prepare_key, completed_steps))
        with matmul_precision(precision if stage.allows_bfloat16 else "float32"):
            state, totals, is_finite = run_chunk(state, data, update_key, completed_steps, stop)
        means = {name: float(total) / (stop - completed_steps) for name, total in totals.items()}
        if not is_finite or not np.isfinite(list(means.values())).all():
            raise LeewayError(
                f"Training diverged: a loss of stage '{stage.name}' is not finite after update "
                f"{completed_steps}. The last finite checkpoint is kept. Try lower learning rates "
                "in a new --out."
            )
        completed_steps = stop
        yield state, completed_steps, means


def _run_chunk(
    stage: Stage, state: State, data: Dataset, key: Array, start: Array, stop: Array
) -> tuple[State, Metrics, Array]:
    """Return the state after updates [start, stop), the metrics' sums and whether it is finite."""
    # `jit` caches the trace, which both `eval_shape` and the loop need.
    update = jax.jit(stage.update)

    def run_update(index: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = update(carry[0], data, jax.random.fold_in(key, index))
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    totals = dict.fromkeys(jax.eval_shape(update, state, data, key)[1], jnp.zeros(()))
    # The bounds are traced values, so a shorter last chunk causes no recompilation.
    state, totals = jax.lax.fori_loop(start, stop, run_update, (state, totals))
    # A loss is computed before its step, so divergence in the last step shows only in the weights.
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
    return state, totals, is_finite


def _find_next_multiple(value: int, divisor: int) -> int:
    return (value // divisor + 1) * divisor


class _CheckpointWriter:
    """Holds the latest finite state, and writes it within `_CHECKPOINT_TIME_FRACTION`."""

    def __init__(
        self,
        directory: RunDirectory | None,
        states: dict[str, State],
        progress: checkpoint.Progress,
    ) -> None:
        self._directory, self._states, self._progress = directory, states, progress
        self._unsaved: tuple[dict[str, State], checkpoint.Progress] | None = None
        self._next_save_time = 0.0

    def record_chunk(
        self, stage: str, state: State, completed_steps: int, means: dict[str, float]
    ) -> None:
        rounded = {name: float(f"{mean:.5g}") for name, mean in means.items()}
        self._states[stage], self._progress.steps[stage] = state, completed_steps
        self._progress.metrics.append({"stage": stage, "update": completed_steps, **rounded})
        # One assignment, so that an interrupt cannot pair a state with another's update count.
        self._unsaved = dict(self._states), self._progress.copy()
        if time.monotonic() >= self._next_save_time:
            self.save_unless_locked()

    def save_unless_locked(self) -> None:
        """Continue if another process holds the file open. A later save includes this state."""
        with suppress(PermissionError):
            self.save()

    def save(self) -> None:
        if self._unsaved is None or self._directory is None:
            return
        start_time = time.monotonic()
        states, progress = self._unsaved
        try:
            checkpoint.save(self._directory.checkpoint, states, progress)
            self._directory.write_metrics(progress.metrics)
            self._unsaved = None
        finally:
            duration = time.monotonic() - start_time
            self._next_save_time = start_time + duration / _CHECKPOINT_TIME_FRACTION
