"""The stored format of a recording: a directory that `leeway serve` writes, and a log."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from leeway.data.task import Task
from leeway.errors import InputError

FORMAT_VERSION = 1
MANIFEST_NAME = "recording.json"
EVENTS_NAME = "events.jsonl"
# SEGMENT-DATE.csv. The segment rises from 1 at each restart, and where the clock was set.
TABLE_PATTERN = "[0-9]*-*.csv"

# A signal's name is an identifier, so none of these can be one.
TIME_COLUMN = "time.utc"
MODE_COLUMN = "service.mode"
STATE_COLUMN = "service.state"
STATUS_COLUMN = "service.status"
DIAL_COLUMN = "service.dial"
DEMAND_SUFFIX = ".demand"
OFFSET_SUFFIX = ".offset"
ACTIVE_STATE = "active"  # The row's demands or offsets were written to the plant.


class RecordingManifest(BaseModel):
    """The content of `recording.json`."""

    format_version: int
    task: Task  # Of the latest start.

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] <= FORMAT_VERSION:
                return cls.model_validate(content)
        except ValueError, KeyError, TypeError, RecursionError:
            raise InputError(
                f"{path} is damaged. Restore it, or delete it and start `leeway serve` again."
            ) from None
        raise InputError(f"{path} comes from a newer Leeway. Upgrade leeway-rl.")


def format_table_name(segment: int, time: float) -> str:
    """Return the name of the table that holds the row at `time`, in seconds since 1970."""
    return f"{segment:06d}-{datetime.fromtimestamp(time, UTC).date()}.csv"


def parse_segment(table: Path) -> int | None:
    """Return the segment in the name of a recording's table, or None for another file."""
    prefix = table.name.partition("-")[0]
    return int(prefix) if prefix.isdecimal() and table.match(TABLE_PATTERN) else None


def is_recording(source: object) -> bool:
    """Return whether `source` is the path of a recording's directory, or of one of its tables."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    directory = path.parent if path.is_file() and parse_segment(path) else path
    return (directory / MANIFEST_NAME).is_file()
