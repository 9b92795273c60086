"""Asks a run's search for its next trial, and tells it a recorded one, as `leeway tune` does."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.serving.deployment import Deployment
from leeway.serving.stored_state import TrialProgress
from leeway.tuning import ask_tell
from leeway.tuning.planning import SearchOptions, select_operator_search
from leeway.tuning.schedule import BlockTiming, Schedule, build_schedule
from leeway.tuning.store import Search, TuningRecord, update_record
from leeway.tuning.strategy import Suggestion, find_first_baseline
from leeway.tuning.trial_scoring import read_trial_result
from leeway.tuning.verdict_limits import derive_limits


class SearchStep(NamedTuple):
    search: Search
    suggestion: Suggestion
    schedule: Schedule | None  # None once the search is over.

    def is_trial(self, progress: TrialProgress) -> bool:
        """Return whether `progress` is of the trial that is pending."""
        trial = len(self.search.trials), self.suggestion.dial
        return self.schedule is not None and trial == (progress.index, progress.dial)


class TrialSearch:
    """Each call reads and updates `tuning.json`, and may take seconds. Call it in a thread."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, assessment = deployment, deployment.assessment
        self._trained_task = Task(**deployment.controller.metadata["task"])
        self.timing = BlockTiming.from_task(
            self._trained_task, assessment.settling_periods if assessment else None
        )

    def get_file_version(self) -> int | None:
        """Return a number that changes whenever `tuning.json` does."""
        path = self._deployment.directory.tuning
        return path.stat().st_mtime_ns if path.exists() else None

    def ask(self) -> SearchStep:
        return self._update_record(self._ask)

    def tell(self, recording: Path, progress: TrialProgress) -> SearchStep:
        """Score the trial of `progress`, unless it is no longer pending, and ask for the next."""

        def tell_and_ask(record: TuningRecord) -> SearchStep:
            search = select_operator_search(record, SearchOptions())
            # A failure counts even if the operator has stopped the search meanwhile.
            is_new_failure = progress.has_failed and len(search.trials) == progress.index
            if is_new_failure or self._ask(record).is_trial(progress):
                ask_tell.tell(search, self._score_trial(recording, progress, search))
            return self._ask(record)

        return self._update_record(tell_and_ask)

    def _update_record(self, modify: Callable[[TuningRecord], SearchStep]) -> SearchStep:
        deployment = self._deployment
        return update_record(deployment.directory.tuning, deployment.controller.sha256, modify)

    def _ask(self, record: TuningRecord) -> SearchStep:
        search = select_operator_search(record, SearchOptions())
        limits = derive_limits(self._deployment.verdict, search.override_verdict)
        suggestion, schedule = ask_tell.ask(search, limits), None
        if not suggestion.final:
            schedule = build_schedule(suggestion.dial, search.trials, self.timing, search.seed)
        return SearchStep(search, suggestion, schedule)

    def _score_trial(
        self, recording: Path, progress: TrialProgress, search: Search
    ) -> ask_tell.TrialResult:
        dial, has_failed = progress.dial, progress.has_failed
        try:
            told = read_trial_result(
                recording, None, self._trained_task, dial, has_failed, progress.start
            )
            return told.score_trial(search, self.timing)[0]
        except InputError:
            if not has_failed:
                raise
            # The trial ended before it had rows to score. A failed trial's score is never used.
            return ask_tell.TrialResult(find_first_baseline(search.trials) or 0.0, dial, True)
