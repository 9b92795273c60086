"""The run directory: its file layout, its `run.json` record and its training lock."""

import csv
import io
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import Field

from leeway.errors import InputError
from leeway.files import PARTIAL_SUFFIX, write_atomically
from leeway.runs.document import VersionedDocument

_LOCK_FILE_NAME = ".lock"


class RunRecord(VersionedDocument):
    remedy = "use a new --out"
    document_kind = "run"

    # What a repeated command must match. See `runs/identity.py`.
    method: str
    method_revision: int = 1  # `Method.revision`.
    preset: str
    seed: int
    task: dict[str, Any]
    data: dict[str, Any]
    simulator: dict[str, Any] | None
    settings: dict[str, Any]
    overrides: dict[str, Any]  # The settings that the command gave explicitly.
    # The environment in which training started.
    precision: str
    processor: str
    device: str
    versions: dict[str, str]
    # `Controller.sha256` of each export of these weights, oldest first. Empty in version 1.
    controller_hashes: list[str] = Field(default_factory=list)
    # Outputs that `train` must write again. Stored, so that an interrupted update is completed.
    stale_outputs: list[Literal["controller", "assessment"]] = Field(default_factory=list)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.csv"
        self.controller = path / "controller.onnx"
        self.assessment = path / "assessment.json"
        self.evaluations = path / "evaluations.json"
        self.tuning = path / "tuning.json"
        self.report = path / "report.html"
        self.snapshots = path / "snapshots"

    def get_snapshot_path(self, update: int) -> Path:
        return self.snapshots / f"{update}.onnx"

    def list_snapshots(self) -> dict[int, Path]:
        """Return the controllers that were kept during training, by increasing update count."""
        paths = self.snapshots.glob("*.onnx")
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))

    def read_record(self) -> RunRecord | None:
        """Return the stored record, or None if no run has started here."""
        return RunRecord.read(self.record) if self.record.is_file() else None

    @contextmanager
    def acquire_lock(self, new_record: RunRecord) -> Generator[RunRecord]:
        """Lock the directory for one training, and yield its record.

        Args:
            new_record: Saved if the directory holds no run yet.
        """
        self._require_run_or_empty()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_FILE_NAME).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"{self.path} is being trained now. Wait, or use a new --out."
            ) from None
        with lock:
            if not self.record.exists():
                new_record.save(self.record)
            yield RunRecord.read(self.record)

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
        writer.writeheader()
        writer.writerows(rows)
        content = text.getvalue().encode()
        with suppress(PermissionError):  # On Windows, a spreadsheet program locks an open file.
            if not self.metrics.is_file() or self.metrics.read_bytes() != content:
                write_atomically(self.metrics, content, retry=False)

    def _require_run_or_empty(self) -> None:
        ignored_names = {_LOCK_FILE_NAME, ".DS_Store", self.record.name + PARTIAL_SUFFIX}
        if self.path.is_file() or (
            self.path.is_dir()
            and any(entry.name not in ignored_names for entry in self.path.iterdir())
            and not self.record.exists()
        ):
            raise InputError(f"{self.path} exists and is not a run. Give --out a new directory.")
