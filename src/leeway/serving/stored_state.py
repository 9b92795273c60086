"""The schema of a recording's `state.json`: what a restart resumes."""

from leeway.runs.document import StrictModel, VersionedDocument
from leeway.serving.config import Mode
from leeway.tuning.strategy import Dial


class TrialProgress(StrictModel):
    """How far the present trial has run."""

    index: int  # The number of earlier trials in the search.
    dial: Dial
    start: tuple[int, float]  # Its first row's segment, and seconds since 1970.
    row_count: int = 0  # The schedule's periods that were written.
    has_failed: bool = False


class StoredState(VersionedDocument):
    remedy = (
        "delete it, which restarts a plan or a trial, and drops an operator's dial or a lockout"
    )

    mode: Mode | None = None
    # Identifies the controller with its configured dial, or the plan. The other fields hold only
    # while it and `mode` are unchanged.
    subject: str | None = None
    taken_over: bool = False
    operator_dial: Dial | None = None
    plan_index: int = 0  # The plan's rows that were written.
    has_failed: bool = False  # The failure rule paused the plan.
    trial: TrialProgress | None = None
    lockout: str | None = None  # The cause of a trip that lasts until an operator acknowledges it.
