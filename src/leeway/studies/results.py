"""A study's results, stored beside the study file as JSON Lines with one line per job."""

from pathlib import Path

from filelock import FileLock
from pydantic import Field

from leeway.files import write_atomically
from leeway.runs.assessment import Verdict
from leeway.runs.document import StrictModel, VersionedDocument


class CaseResult(StrictModel):
    """An evaluation on the nominal plant, or over a sweep."""

    returns: list[float]  # The mean return at each point of the sweep.
    error: float | None = None  # The standard error of their mean, over the episodes.
    failures: int = 0
    offset: float | None = None  # Maximum steady-state offset, on a process plant.


class SelectionResult(StrictModel):
    """The learning curve of a training, and the evaluation of its best checkpoint."""

    curve: list[tuple[int, float]]  # (update, mean nominal return)
    update: int  # Of the selected checkpoint.
    cases: dict[str, CaseResult]


class DialCurve(StrictModel):
    """The mean return on the nominal plant at each dial."""

    dials: list[float]
    returns: list[float]
    distances: list[float] | None = None  # From the action at dial 0.


class VerdictResult(StrictModel):
    verdict: Verdict
    gains: list[float]  # The true relative improvement on the plant, at each dial of the verdict.


class SearchResult(StrictModel):
    strategy: str
    episodes: int  # Per trial.
    measures: dict[str, float]  # Each metric's mean over the repeats.


class JobResult(VersionedDocument):
    remedy = "delete the damaged line"

    job: str  # `Job.key`.
    name: str = ""  # `PlannedRun.name`, only for readers of the file.
    inputs: str = ""  # A digest of the job's input files.
    dial: float  # The dial at which `cases` were evaluated.
    cases: dict[str, CaseResult]
    selection: SelectionResult | None = None
    curve: DialCurve | None = None
    judged: VerdictResult | None = None
    searches: list[SearchResult] | None = None
    metrics: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)  # (update, value)
    seconds: float | None = None  # CPU time of the training, if a single job ran all of it.

    @property
    def json_line(self) -> bytes:
        """The stored line. It omits defaults to save space, so a default must never change."""
        return self.serialize_with_checksum(
            self.model_dump(mode="json", exclude_defaults=True), separators=",:"
        )


def read_results(path: Path) -> dict[str, JobResult]:
    """Return the results by job key, in file order. A job's last line replaces its earlier ones."""
    results = (
        JobResult.parse_json(line, f"{path}, line {number}")
        for number, line in enumerate(_read_lines(path), 1)
        if line.strip()
    )
    latest: dict[str, JobResult] = {}
    for result in results:
        latest.pop(result.job, None)
        latest[result.job] = result
    return latest


def append_result(path: Path, result: JobResult) -> None:
    with FileLock(path.with_name(".results.lock")):
        write_atomically(path, b"\n".join([*_read_lines(path), result.json_line]))


def _read_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []
