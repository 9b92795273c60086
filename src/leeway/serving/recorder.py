"""Writes a controller's recording. Rows wait in memory, so a slow or full disk delays no period."""

import json
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leeway.data import recording
from leeway.data.task import Task
from leeway.errors import InputError
from leeway.files import write_atomically
from leeway.serving.config import Mode
from leeway.serving.events import format_time, log_event
from leeway.serving.status import Row
from leeway.serving.stored_state import StoredState

MAX_PENDING_ROWS = 20_000  # About 5 MB of a single loop's rows. Newer rows are then dropped.
_MAX_PENDING_EVENTS = 2_000


class Recorder:
    """`flush` may run on another thread than the other methods.

    Attributes:
        stored_state: As the last process left it.
        first_segment: The stored number of this process's segment 0.
        failure: Why the last flush failed, or None.
        dropped_count: The rows that did not fit in memory while flushes failed.
    """

    def __init__(
        self, directory: Path, task: Task, mode: Mode, output_columns: Sequence[str]
    ) -> None:
        """Lock `directory`, and start a segment after those that it holds."""
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self._mode, self._output_count = directory, mode, len(output_columns)
        self._lock = FileLock(directory / ".lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is recording into {directory}. Stop it, or change recordings."
            ) from None
        try:
            if (manifest_path := directory / recording.MANIFEST_NAME).exists():
                recording.RecordingManifest.read(manifest_path)  # Refuses a newer format.
            self.stored_state = StoredState.read_or_default(directory / "state.json")
        except BaseException:
            self._lock.release()
            raise
        segments = map(recording.parse_segment, directory.glob(recording.TABLE_PATTERN))
        self.first_segment = 1 + max(filter(None, segments), default=0)
        columns = [
            recording.TIME_COLUMN,
            *task.signals,
            *task.actions,
            *output_columns,
            recording.DIAL_COLUMN,
            recording.STATE_COLUMN,
            recording.STATUS_COLUMN,
            recording.MODE_COLUMN,
        ]
        self._header = ",".join(columns) + "\n"
        manifest = recording.RecordingManifest(
            format_version=recording.FORMAT_VERSION, task=task
        ).model_dump_json(indent=2, exclude_defaults=True)
        self._rows: deque[tuple[str, str]] = deque()  # (file name, line)
        self._events: deque[tuple[str, str]] = deque()
        self._documents = {recording.MANIFEST_NAME: manifest.encode() + b"\n"}
        self._documents_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self.failure: str | None = None
        self.dropped_count = 0

    def add_row(self, row: Row, segment: int) -> None:
        if len(self._rows) >= MAX_PENDING_ROWS:
            self.dropped_count += 1
            return
        numbers = [*row.readings, *(row.outputs or [None] * self._output_count), row.dial]
        cells = ",".join(["" if x is None or x != x else f"{x:.9g}" for x in numbers])
        line = f"{format_time(row.time)},{cells},{row.state},{row.status or ''},{self._mode}\n"
        self._rows.append(
            (recording.format_table_name(self.first_segment + segment, row.time), line)
        )

    def add_event(self, time: float, event: str, fields: dict[str, Any]) -> None:
        if len(self._events) < _MAX_PENDING_EVENTS:
            line = json.dumps({"time": format_time(time), "event": event, **fields})
            self._events.append((recording.EVENTS_NAME, line + "\n"))

    def store_state(self, state: StoredState) -> None:
        content = state.serialize_with_checksum(state.model_dump(mode="json"), indent=2)
        with self._documents_lock:
            self._documents["state.json"] = content

    def flush(self) -> None:
        """Write what is pending through to the disk. What fails stays pending."""
        try:
            with self._flush_lock:
                self._append_lines(self._rows, self._header)
                self._append_lines(self._events, "")
                self._write_documents()
        except OSError as error:
            failure = f"{self.directory} cannot be written: {error.strerror or error}"
            if self.failure is None:
                log_event(logging.ERROR, "recording_failed", cause=failure)
            self.failure = failure
        else:
            if self.failure is not None:
                log_event(logging.INFO, "recording_resumed", directory=self.directory)
            self.failure = None

    def close(self) -> None:
        self._lock.release()

    def _write_documents(self) -> None:
        with self._documents_lock:
            documents = dict(self._documents)
        for name, content in documents.items():
            write_atomically(self.directory / name, content, retry=False)
            with self._documents_lock:
                if self._documents[name] is content:
                    del self._documents[name]

    def _append_lines(self, pending: deque[tuple[str, str]], header: str) -> None:
        for name, group in groupby(pending.copy(), key=lambda item: item[0]):
            lines = [line for _, line in group]
            _append_text(self.directory / name, "".join(lines), header)
            for _ in lines:
                pending.popleft()


def _append_text(path: Path, text: str, header: str) -> None:
    """Append all of `text` or none of it. An empty file gets `header` first."""
    with path.open("a+b", buffering=0) as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            header = "" if file.read(1) == b"\n" else "\n"  # After a line that a crash cut short.
        content = memoryview((header + text).encode())
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                file.truncate(size)
            raise
