"""A run as the service uses it: its controller, its verdict and the dials that it allows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.runs.assessment import Assessment, ServiceComparison, Verdict
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import Controller
from leeway.serving.status import DialSource
from leeway.tuning.ask_tell import choose_dial
from leeway.tuning.store import Search, read_assessment, read_record
from leeway.tuning.strategy import EndCode
from leeway.tuning.verdict_limits import VerdictLimits, derive_limits


@dataclass(frozen=True)
class Deployment:
    """The files of a run directory, as they were when the service started."""

    directory: RunDirectory
    controller: Controller
    task: Task
    assessment: Assessment | None
    search: Search | None  # On the real plant. A search on a simulated one does not count.

    @classmethod
    def load(cls, run: Path) -> Self:
        if run.is_file():
            raise InputError(f"{run} is a file. Give the run directory, which holds the verdict.")
        directory, controller = RunDirectory(run), Controller(run)
        assessment = read_assessment(directory.assessment, controller.sha256)
        searches = read_record(directory.tuning, controller.sha256).searches
        search = next((search for search in searches if search.plant is None), None)
        # Training derives `history` from the log, so a recording's task must not fix it.
        task = Task(**controller.metadata["task"] | {"history": None})
        return cls(directory, controller, task, assessment, search)

    @property
    def has_dial(self) -> bool:
        return self.controller.metadata["has_dial"]

    @property
    def verdict(self) -> Verdict | None:
        return self.assessment.verdict if self.assessment else None

    @property
    def in_service(self) -> ServiceComparison | None:
        return self.verdict.in_service if self.verdict else None

    @property
    def limits(self) -> VerdictLimits:
        return derive_limits(self.verdict, bool(self.search and self.search.override_verdict))

    def select_dial(self) -> tuple[float, DialSource]:
        """Return the tuned dial, else the recommended one, else 0."""
        if self.search and (self.search.trials or self.search.held_dial is not None):
            return choose_dial(self.search, self.limits).dial, "tuned"
        if self.verdict and self.verdict.recommended_dial is not None:
            return self.verdict.recommended_dial, "recommended"
        return 0.0, "default"

    def require_deployable(self) -> None:
        """Raise `InputError` if the verdict or the trials rule out every dial."""
        if self.verdict and self.verdict.recommended_dial is None:
            sentences = ["the verdict is not to deploy this controller.", *self.verdict.reasons[:1]]
            raise InputError(f'{" ".join(sentences)} Use mode = "shadow", or train again.')
        if self.search and choose_dial(self.search, self.limits).code == EndCode.UNSAFE:
            raise InputError(
                'the plant failed at dial 0 in its trials. Use mode = "shadow", or train again.'
            )

    def require_no_downgrade(self) -> None:
        """Raise `InputError` if the verdict rates the controller below the one in service."""
        comparison = self.in_service
        is_overridden = self.search and self.search.override_verdict
        if comparison and comparison.word == "worse" and not is_overridden:
            raise InputError(
                f"the verdict is that it is {-comparison.estimate:.1%} worse than the controller "
                "in service. Keep that run. To replace it anyway, set dial in control mode, or run "
                f"`leeway tune {self.directory.path} --override-verdict`."
            )
