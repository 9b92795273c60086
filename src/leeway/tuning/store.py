"""A run's searches as stored in `tuning.json`."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from filelock import FileLock, Timeout
from pydantic import AfterValidator, Field, model_validator

from leeway.errors import InputError
from leeway.runs.assessment import Assessment
from leeway.runs.document import StrictModel, VersionedDocument
from leeway.tuning import STRATEGIES, parse_strategy_name
from leeway.tuning.row_identity import TrialRows
from leeway.tuning.strategy import Dial, EndCode, Strategy, Suggestion, Trial
from leeway.tuning.verdict_limits import VerdictLimits

_LOCK_TIMEOUT_SECONDS = 10
# Format version 1 stores only a sentence. These are the prefixes that it wrote.
_VERSION_1_END_CODES = {
    "The budget is spent.": EndCode.BUDGET_SPENT,
    "The plant fails even at dial 0": EndCode.UNSAFE,
    "The operator ": EndCode.STOPPED,
}


class Search(StrictModel):
    """The settings, trials and state of one dial search."""

    strategy: Annotated[str, AfterValidator(parse_strategy_name)]
    budget: int
    max_dial: Dial
    seed: int
    plant: str | None = None  # None where an operator runs the trials.
    episodes: int | None = None  # In each trial on `plant`.
    trials: list[Trial] = Field(default_factory=list)
    asked: Suggestion | None = None  # The pending suggestion.
    withdrawn: Dial | None = None  # Asked for and then canceled, but possibly run anyway.
    ended: str | None = None  # Why the search is over.
    held_dial: Dial | None = None  # The operator's manual override.
    end_code: EndCode | None = None  # Set whenever `ended` is.
    override_verdict: bool = False
    trial_rows: dict[int, TrialRows] = Field(default_factory=dict)  # By index in `trials`.

    @model_validator(mode="after")
    def _infer_end_code(self) -> Self:
        if self.ended is not None and self.end_code is None:
            codes = (
                code
                for prefix, code in _VERSION_1_END_CODES.items()
                if self.ended.startswith(prefix)
            )
            self.end_code = next(codes, EndCode.FINISHED)
        return self

    def build_strategy(self, limits: VerdictLimits) -> Strategy:
        max_dial = min(self.max_dial, limits.max_dial)
        return STRATEGIES[self.strategy](
            self.budget, max_dial, self.seed, limits.min_positive_dial, limits.forecast
        )

    def mark_ended(self, code: EndCode, reason: str) -> None:
        self.end_code, self.ended = code, reason

    def reopen(self) -> None:
        self.end_code = self.ended = None


class TuningRecord(VersionedDocument):
    remedy = "move it away to start a new search"

    searches: list[Search] = Field(default_factory=list)
    controller_sha256: str | None = None  # Of the tuned controller. Format version 1 lacks it.

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Generator[Self]:
        """Yield the stored record, or an empty one, under an exclusive inter-process lock."""
        try:
            lock = FileLock(path.with_name(".tuning.lock")).acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(
                f"{path.parent} is being tuned by another process. Retry when it has finished."
            ) from None
        with lock:
            yield cls.read_or_default(path)


def read_assessment(path: Path, controller_sha256: str) -> Assessment | None:
    """Return the assessment at `path`, if any. It must be that of the given controller."""
    if not path.exists():
        return None
    assessment = Assessment.read(path)
    require_same_controller(path, assessment.controller_sha256, controller_sha256)
    return assessment


def require_same_controller(path: Path, stored_sha256: str | None, controller_sha256: str) -> None:
    """Raise `InputError` if the file `path` was written for another controller.

    Args:
        path: The run's `tuning.json` or `assessment.json`.
        stored_sha256: The hash in that file. None, as in format version 1, matches any.
        controller_sha256: `Controller.sha256` of the run's `controller.onnx`.
    """
    if stored_sha256 not in (None, controller_sha256):
        raise InputError(
            f"Controller mismatch: {path.with_name('controller.onnx')} does not match the hash in "
            f"{path.name}. Restore the original, or delete controller.onnx and repeat the train "
            "command to export it again."
        )


def read_record(path: Path, controller_sha256: str) -> TuningRecord:
    """Return the controller's stored record, or an empty one. Takes no lock."""
    record = TuningRecord.read_or_default(path)
    require_same_controller(path, record.controller_sha256, controller_sha256)
    return record


def update_record[Result](
    path: Path, controller_sha256: str, modify: Callable[[TuningRecord], Result]
) -> Result:
    """Apply `modify` to the stored record, save the record, and return the result.

    The update is optimistic. `modify` first runs without the lock, so a call that raises or
    changes nothing creates no file. It runs again under the lock only after a concurrent write.

    Args:
        path: The run's `tuning.json`.
        controller_sha256: `Controller.sha256`, which the record must match and then stores.
        modify: Changes a record in place, and has no other side effect.
    """
    original = read_record(path, controller_sha256)
    record = original.model_copy(deep=True)
    result = modify(record)
    if record == original:
        return result
    with TuningRecord.locked(path) as current:
        if current != original:
            require_same_controller(path, current.controller_sha256, controller_sha256)
            record, result = current, modify(current)
        record.controller_sha256 = controller_sha256
        record.save(path)
    return result


def carry_over_trials(path: Path, controller_sha256: str) -> None:
    """Bind the stored trials to a controller that was exported again from the same checkpoint.

    Writes nothing if `path` does not exist or already holds `controller_sha256`.

    Args:
        path: The run's `tuning.json`.
        controller_sha256: `Controller.sha256` of the new export.
    """
    if not path.exists():
        return
    with TuningRecord.locked(path) as record:
        if record.controller_sha256 != controller_sha256:
            record.controller_sha256 = controller_sha256
            record.save(path)
