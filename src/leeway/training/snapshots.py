"""Selects the states of a stage that are kept as snapshots."""

from collections.abc import Callable

from leeway.training.loop import ChunkCallback
from leeway.training.stage import Stage, State


def build_snapshot_callback(
    stage: Stage, count: int, resumed_from: int, save: Callable[[State, int], None]
) -> ChunkCallback:
    """Return a callback that calls `save` with a state of `stage` and its completed updates.

    The stage is divided into `count` equal parts, and a snapshot is taken at the end of the chunk
    that completes a part. The chunks, and so the training, are the same as without snapshots. The
    final state is not saved: it is the run's controller.
    """
    previous_steps = resumed_from

    def save_if_due(stage_name: str, state: State, completed_steps: int, _: dict) -> None:
        nonlocal previous_steps
        if stage_name != stage.name or completed_steps == stage.steps:
            return
        if previous_steps * count // stage.steps < completed_steps * count // stage.steps:
            save(state, completed_steps)
        previous_steps = completed_steps

    return save_if_due
