"""Structured logs: each event is one JSON object."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("leeway.serve")


def format_time(seconds: float) -> str:
    """Return `seconds` since 1970 in ISO 8601, in UTC, to the microsecond."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def log_event(level: int, event: str, **fields: Any) -> None:
    """Log `event`. `JsonFormatter` writes `fields` as keys, and other formatters as text."""
    logger.log(level, "%s %s", event, fields, extra={"fields": {"event": event, **fields}})


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {"event": record.getMessage()}
        if record.exc_info:
            fields = fields | {"traceback": self.formatException(record.exc_info)}
        header = {"time": format_time(record.created), "level": record.levelname.lower()}
        return json.dumps(header | fields, default=str)
