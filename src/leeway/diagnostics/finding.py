"""The result of a data-quality check."""

from dataclasses import dataclass
from enum import StrEnum


class FindingKind(StrEnum):
    """The category of a finding. `docs/reference/inspect.md` and `tune.md` define the values."""

    MISSING_VALUE = "missing"
    TIME_GAP = "gaps"
    INVALID_ROW = "invalid"
    DUPLICATE_ROW = "repeated"
    NEAR_DUPLICATE_TIME = "crowded"
    EVENT_ROW = "events"
    STORAGE = "storage"
    COARSE_COMPRESSION = "compressed"
    CLIPPED_DEMAND = "clipped"
    EMPTY_FILE = "idle"
    FAULT_VALUE = "fault"
    UNMATCHED_TEXT = "unmatched text"
    FAILED_ROW = "failed"
    STUCK_SENSOR = "stuck"
    OUTLIER = "wild"
    RESAMPLED = "resampled"
    LIMIT_VIOLATION = "limits"
    REVERSED_REWARD = "reversed reward"
    COPIED_SETPOINT = "copied setpoint"
    SKEWED_REWARD = "lopsided reward"
    RARE_MOVES = "rare moves"
    STAGED_ACTION = "staged"
    LOW_EXCITATION = "unexcited"
    NO_FEEDBACK = "no feedback"
    LATER_CONTROLLER = "later controller"
    TIME_SHIFT = "shifted"
    SHORT_LOG = "short"
    ALREADY_SCORED = "already scored"
    UNPAIRED = "unpaired"
    UNCOUNTED_VIOLATIONS = "uncounted violations"


@dataclass(frozen=True)
class Finding:
    """One problem in a log.

    Attributes:
        kind: The category.
        signal: The name of the affected signal, or None if the problem concerns the whole log.
        message: The problem, followed by its remedy.
        refused: Whether `train` refuses the log because of it.
    """

    kind: FindingKind
    signal: str | None
    message: str
    refused: bool = False
