"""Locks a run directory, and determines where its training resumes."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from leeway.api.train_outputs import RunOutputs
from leeway.api.train_request import TrainingRequest
from leeway.errors import InputError
from leeway.methods.base import Method
from leeway.runs.directory import RunDirectory, RunRecord
from leeway.runs.identity import require_same_run
from leeway.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class LockedRun:
    """A run directory that matches the request, as it was when its lock was acquired."""

    directory: RunDirectory
    record: RunRecord
    checkpoint: Checkpoint
    outputs: RunOutputs
    resumed_from: int  # The completed updates of the last stage.
    needs_stages: bool  # To finish the training, or to restore the weights for an export.
    notes: list[str]


@contextmanager
def lock_run(directory: RunDirectory, request: TrainingRequest) -> Generator[LockedRun]:
    """Create or open the run, and mark the outputs that `request` makes stale.

    Raises:
        InputError: If `directory` is in use, holds another run, or cannot be resumed.
    """
    with directory.acquire_lock(request.record) as record:
        require_same_run(directory.path, record, request.record)
        outputs, checkpoint = RunOutputs(directory, record), Checkpoint.read(directory.checkpoint)
        stages, notes = request.stages, []
        if stages:
            checkpoint.require_stages([stage.name for stage in stages])
            resumed_from = checkpoint.progress.steps.get(stages[-1].name, 0)
        else:
            resumed_from = request.settings.steps
            explanation = _explain_revision(directory, record, request.method)
            if outputs.controller is None or outputs.changes_guards(request.record.task):
                raise InputError(explanation)
            notes.append(explanation)
        is_unfinished = resumed_from < request.settings.steps
        if is_unfinished:
            outputs.prepare_training()
        outputs.update_task(request.record.task)
        needs_stages = bool(stages) and (is_unfinished or outputs.needs_export)
        yield LockedRun(directory, record, checkpoint, outputs, resumed_from, needs_stages, notes)


def _explain_revision(directory: RunDirectory, record: RunRecord, method: Method) -> str:
    revision = method.get_revision(record.settings)
    return (
        f"{directory.path} was trained by revision {record.method_revision} of {method.name}, and "
        f"this release has revision {revision}, so it is not resumed or exported again. A "
        "controller that it holds still runs, tunes and reports. Train with a new --out, or "
        f"repeat the command under leeway-rl {record.versions['leeway-rl']}."
    )
