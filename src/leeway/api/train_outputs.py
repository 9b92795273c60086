"""Keeps a run's controller, verdict and trials consistent with its weights and its task."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from leeway.data.log import Log
from leeway.errors import InputError
from leeway.exporting.onnx_export import ACTION_TOLERANCE, PARITY_ROW_COUNT
from leeway.files import delete_file, write_atomically
from leeway.runs import identity
from leeway.runs.assessment import Assessment
from leeway.runs.directory import RunDirectory, RunRecord
from leeway.runtime import controller as runtime
from leeway.runtime.controller import Controller
from leeway.tuning.store import TuningRecord, carry_over_trials


class RunOutputs:
    """The outputs of a run directory that the caller has locked.

    Every update is announced in `record.stale_outputs` before it starts, so that repeating the
    command after an interruption completes it.
    """

    def __init__(self, directory: RunDirectory, record: RunRecord) -> None:
        """Raise `InputError` if `controller.onnx` is intact and belongs to another run."""
        self._directory, self._record = directory, record
        self.controller = _load_controller(directory.controller)  # None if missing or damaged.
        if self.controller and not self._may_be_own_export(self.controller):
            raise self._build_replaced_error()

    @property
    def needs_export(self) -> bool:
        return (
            self.controller is None
            or "controller" in self._record.stale_outputs
            or self.controller.metadata["format_version"] < runtime.FORMAT_VERSION
            or self._record.controller_hashes[-1:] not in ([], [self.controller.sha256])
        )

    @property
    def needs_assessment(self) -> bool:
        path = self._directory.assessment
        return (
            self.controller is None
            or not path.exists()
            or "assessment" in self._record.stale_outputs
            or Assessment.read(path).controller_sha256 != self.controller.sha256
        )

    @property
    def has_stale_assessment(self) -> bool:
        return "assessment" in self._record.stale_outputs and self._directory.assessment.exists()

    def changes_guards(self, task: dict[str, Any]) -> bool:
        """Return whether a controller exported under `task` would act differently in a fault."""
        tasks = [self._record.task, task]
        if self.controller and self.controller.metadata["format_version"] == 1:
            tasks = [_fill_in_hold_fallback(each) for each in tasks]
        return bool(identity.find_changed_task_keys(*tasks) & identity.GUARD_KEYS)

    def update_task(self, task: dict[str, Any]) -> None:
        """Store a task that differs from the run's only in keys that training ignores."""
        changed_keys = identity.find_changed_task_keys(self._record.task, task)
        if not changed_keys:
            return
        extrapolation_withdrawn = "extrapolate" in changed_keys and not task.get("extrapolate")
        if extrapolation_withdrawn or self.changes_guards(task):
            self._delete_verdict()
        # The controller's metadata holds the task, with which `tune` reads logs.
        outputs = ["assessment"] + ["controller"] * bool(changed_keys - identity.VERDICT_KEYS)
        self._update_record(task=task, stale_outputs=self._merge_stale_outputs(outputs))

    def prepare_training(self) -> None:
        """Call before the weights change. A controller is present if the checkpoint was lost."""
        if self._directory.tuning.exists() or self._directory.evaluations.exists():
            raise InputError(
                f"{self._directory.path} has lost its checkpoint, and its trials would not hold "
                "for a new controller. Restore it, or move tuning.json and evaluations.json away."
            )
        self._delete_verdict()
        if self.controller:
            self._update_record(
                controller_hashes=[self.controller.sha256],
                stale_outputs=self._merge_stale_outputs(["controller"]),
            )

    def store_controller(self, content: bytes, log: Log) -> None:
        """Write an export of the run's weights, and tie the trials and the verdict to it.

        Args:
            content: The ONNX file.
            log: The training log, on which a version 1 run's controller is compared with it.
        """
        with TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            (path := Path(temporary_directory) / "controller.onnx").write_bytes(content)
            exported = Controller(path)
        hashes = self._record.controller_hashes or self._identify_unrecorded_export(exported, log)
        self._update_record(
            controller_hashes=[*(x for x in hashes if x != exported.sha256), exported.sha256],
            stale_outputs=self._merge_stale_outputs(["controller", "assessment"]),
        )
        write_atomically(self._directory.controller, content)
        self.controller = exported

        if TuningRecord.read_or_default(self._directory.tuning).controller_sha256 in (
            None,
            *hashes,
        ):
            carry_over_trials(self._directory.tuning, exported.sha256)
        has_assessment = self._directory.assessment.exists()
        if has_assessment:  # It is of the same weights, so `tune` obeys it until it is replaced.
            assessment = Assessment.read(self._directory.assessment)
            if assessment.controller_sha256 in hashes:
                assessment.controller_sha256 = exported.sha256
                assessment.save(self._directory.assessment)
        self._update_record(stale_outputs=["assessment"] if has_assessment else [])

    def store_assessment(self, assessment: Assessment) -> None:
        assert self.controller is not None
        assessment.controller_sha256 = self.controller.sha256
        assessment.save(self._directory.assessment)
        stale_outputs = [name for name in self._record.stale_outputs if name != "assessment"]
        self._update_record(stale_outputs=stale_outputs)

    def _may_be_own_export(self, controller: Controller) -> bool:
        if self._record.controller_hashes:
            return controller.sha256 in self._record.controller_hashes
        metadata = controller.metadata  # Version 1 runs recorded no hash.
        return (
            metadata["format_version"] == 1
            and metadata["method"] == self._record.method
            and not identity.find_changed_training_keys(metadata["task"], self._record.task)
        )

    def _identify_unrecorded_export(self, exported: Controller, log: Log) -> list[str]:
        """Return the hash of the export that a version 1 run made, if it is known."""
        if self.controller is None:
            tuned_hash = TuningRecord.read_or_default(self._directory.tuning).controller_sha256
            return [tuned_hash] if tuned_hash else []
        if not _actions_agree(self.controller, exported, log):
            raise self._build_replaced_error()
        return [self.controller.sha256]

    def _merge_stale_outputs(self, outputs: list[str]) -> list[str]:
        return sorted({*self._record.stale_outputs, *outputs})

    def _update_record(self, **changes: Any) -> None:
        record = self._record.model_copy(update=changes)
        if record != self._record:
            record.save(self._directory.record)
            self._record = record

    def _delete_verdict(self) -> None:
        delete_file(self._directory.assessment)
        delete_file(self._directory.report)

    def _build_replaced_error(self) -> InputError:
        return InputError(
            f"{self._directory.controller} was not exported from this run's checkpoint. Restore "
            "the run's own controller, or move this one away and repeat the command."
        )


def _load_controller(path: Path) -> Controller | None:
    try:
        return Controller(path)
    except InputError:
        return None


def _fill_in_hold_fallback(task: dict[str, Any]) -> dict[str, Any]:
    """In a version 1 controller, no `fallback` and "hold" are the same."""
    actions = {name: {"fallback": "hold"} | spec for name, spec in task["actions"].items()}
    return task | {"actions": actions}


def _actions_agree(first: Controller, second: Controller, log: Log) -> bool:
    """Return whether the actions agree on most logged rows on which no guard intervenes."""
    rows = np.linspace(0, len(log) - 1, PARITY_ROW_COUNT).astype(int)
    dials = np.linspace(0, 1, PARITY_ROW_COUNT)
    (first_action, first_status), (second_action, second_status) = (
        each.act_batch(*log.get_windows(rows, each.history), dials) for each in (first, second)
    )
    tolerance = ACTION_TOLERANCE * (log.task.high - log.task.low)
    agrees = (np.abs(first_action - second_action) <= tolerance).all(axis=1)
    unguarded = (first_status == 0) & (second_status == 0)
    return 2 * int((agrees & unguarded).sum()) >= int(unguarded.sum())
