"""`TrialLoop`: runs and scores the autopilot's trials, in the mode `trial`."""

import asyncio
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from leeway.errors import InputError
from leeway.serving.clock import Clock
from leeway.serving.config import ControllerConfig
from leeway.serving.events import logger
from leeway.serving.policy_loop import PolicyLoop
from leeway.serving.status import DialSource, Progress, Row, State
from leeway.serving.stored_state import TrialProgress
from leeway.serving.trial_search import SearchStep, TrialSearch
from leeway.tuning.strategy import EndCode

_RETRY_INTERVAL = 60  # Seconds after a failure to score a trial, or to store it.


class TrialLoop(PolicyLoop):
    """A schedule advances only in the periods in which its dial is written.

    The dial is 0 while a trial is being scored, and the chosen one once the search is over.
    """

    def __init__(self, config: ControllerConfig, clock: Clock) -> None:
        super().__init__(config, clock)
        self._require_dial()
        if (limits := self._deployment.limits).advised_against:
            raise InputError(limits.explanation)
        if column := self.task.reward_column:
            raise InputError(
                f"reward = '{column}' names a column that is not recorded, so no trial could be "
                'scored. Use mode = "control", and give the scores to `leeway tune --tell`.'
            )
        self._search = TrialSearch(self._deployment)
        self._step: SearchStep | None = None
        self._file_version: int | None = None
        self._search_failure: str | None = None
        self._retry_time = -math.inf
        self._last_trial_number = -math.inf  # Of the last tick that was part of a trial.

    @property
    def is_done(self) -> bool:
        return self._step is not None and self._step.schedule is None

    def open_recording(self, directory: Path) -> None:
        super().open_recording(directory)
        self._file_version = self._search.get_file_version()
        self._start_step(self._search.ask())

    async def update_search(self) -> None:
        """Score the trial if it has ended, and follow any change that `leeway tune` has made."""
        progress = self._stored.trial if self._has_trial_ended() else None
        try:
            version = await asyncio.to_thread(self._search.get_file_version)
            is_due = self._clock.get_monotonic_time() >= self._retry_time
            if version == self._file_version and not (
                is_due and (progress or self._search_failure)
            ):
                return
            self._file_version = version
            step = await asyncio.to_thread(self._advance_search, progress)
        except Exception as error:  # It must not stop the other controllers.
            failure = f"The trials are on hold at dial 0: {error}"
            if failure != self._search_failure:
                self.record_event("search_failed", logging.ERROR, cause=str(error))
                if not isinstance(error, InputError | OSError):
                    logger.exception("The search of %s raised an exception.", self.name)
            self._search_failure = failure
            self._retry_time = self._clock.get_monotonic_time() + _RETRY_INTERVAL
        else:
            self._search_failure, self._retry_time = None, -math.inf
            self._start_step(step)

    def _advance_search(self, ended: TrialProgress | None) -> SearchStep:
        """Runs in a thread. `ended` is the trial to score, if any."""
        if ended is None:
            return self._search.ask()
        self.recorder.flush()
        if self.recorder.failure and not ended.has_failed:
            raise InputError(f"{self.recorder.failure}.")
        return self._search.tell(self.recorder.directory, ended)

    def _start_step(self, step: SearchStep) -> None:
        previous, self._step, search = self._step, step, step.search
        self._deployment = replace(self._deployment, search=search)
        progress = self._stored.trial
        is_untold_failure = (
            progress and progress.has_failed and progress.index == len(search.trials)
        )
        if progress and not (step.is_trial(progress) or is_untold_failure):
            self._update_stored_state(trial=None)
        self._automatic_dial = step.suggestion.dial, "trial" if step.schedule else "tuned"
        self._drop_excluded_dial()
        for trial in search.trials[len(previous.search.trials) :] if previous else ():
            fields = {x: getattr(trial, x) for x in ("dial", "score", "improvement", "failed")}
            self.record_event("trial_scored", **fields)
        if previous is None or previous[1:] != step[1:]:
            event = "trial" if step.schedule else "search_ended"
            self.record_event(event, dial=step.suggestion.dial, reason=step.suggestion.reason)

    def _has_trial_ended(self) -> bool:
        progress, schedule = self._stored.trial, self._step and self._step.schedule
        return bool(
            progress and (progress.has_failed or (schedule and progress.row_count >= schedule.rows))
        )

    def _is_on_hold(self) -> bool:
        return self._search_failure is not None or self._has_trial_ended()

    def _locks_out_on_failure(self) -> bool:
        """While a schedule runs, the search excludes the dial that failed instead."""
        is_suspended = self._stored.taken_over or self._search_failure or self._is_degraded()
        return self.is_done or bool(is_suspended)

    def _is_unsafe(self) -> bool:
        return self._step is not None and self._step.suggestion.code == EndCode.UNSAFE

    def _select_dial(self) -> tuple[float, DialSource]:
        if self._stored.taken_over:
            return super()._select_dial()
        if self._is_on_hold():
            return 0.0, "trial"
        if schedule := self._step and self._step.schedule:
            progress = self._stored.trial
            dial = schedule.get_dial(progress.row_count if progress else 0)
            return 0.0 if self._is_degraded() else dial, "trial"
        return self._automatic_dial

    def _decide_state(self, trip_cause: str | None) -> tuple[State, str]:
        state, detail = super()._decide_state(trip_cause)
        if state != "tripped" and self._is_unsafe():
            return "finished", "The trials have ruled out every dial."
        return state, detail

    def _observe_row(self, row: Row) -> None:
        is_suspended = self._stored.taken_over or self._is_on_hold() or self._is_degraded()
        super()._observe_row(row)
        step, tick, progress = self._step, self._tick, self._stored.trial
        if step is None or step.schedule is None or tick is None:
            return
        if row.state == "active" and not is_suspended:
            progress = progress or TrialProgress(
                index=len(step.search.trials),
                dial=step.suggestion.dial,
                start=(self.recorder.first_segment + tick.segment, row.time),
            )
            self._last_trial_number = tick.number
            self._update_stored_state(
                trial=progress.model_copy(update={"row_count": progress.row_count + 1})
            )
        elif progress and not progress.has_failed and row.status == "tripped":
            # The effect of a dial lasts for a washout, even if the plant's loop has taken over.
            is_recent = tick.number - self._last_trial_number <= step.schedule.washout_rows
            if is_recent and self._has_failed(row.readings):
                self._update_stored_state(trial=progress.model_copy(update={"has_failed": True}))
                self.record_event("trial_failed", logging.ERROR, dial=progress.dial)

    def _list_alarms(self) -> list[str]:
        alarms = super()._list_alarms()
        if self._step and self._is_unsafe():
            alarms.append(self._step.suggestion.reason)
        return [*alarms, self._search_failure] if self._search_failure else alarms

    def _get_mode_status(self) -> dict[str, Any]:
        fields, progress = super()._get_mode_status(), self._stored.trial
        fields["suggestion"] = self._step and self._step.suggestion
        if schedule := self._step and self._step.schedule:
            fields["progress"] = Progress(progress.row_count if progress else 0, schedule.rows)
        return fields
