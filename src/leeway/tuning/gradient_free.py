"""AutoLION's four gradient-free searches, from nevergrad at its defaults."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from leeway.errors import InputError
from leeway.tuning.strategy import Strategy, Suggestion, Trial

_REPLAY_TOLERANCE = 1e-3  # Dial units, between a recorded trial and its replayed proposal.


class _NevergradStrategy(Strategy):
    """A nevergrad optimizer. It resumes by replay: one seed and equal scores give equal dials."""

    name: str
    supports_replanning = False
    _optimizer: Any = None
    _candidate: Any = None

    def propose_dial(self, trials: Sequence[Trial]) -> Suggestion | str:
        asked_trials = [trial for trial in trials if trial.asked]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About small budgets and plotting libraries.
            if self._optimizer is None:
                self._create_optimizer()
            for index in range(self._optimizer.num_tell, len(asked_trials)):
                if abs(asked_trials[index].dial - self._candidate_dial) > _REPLAY_TOLERANCE:
                    return (
                        "The recorded trials cannot be replayed, because the allowed dial range "
                        "or the nevergrad version has changed."
                    )
                scores = [trial.score for trial in asked_trials[: index + 1]]
                failure_score = min(scores) - max(np.ptp(scores), 1)
                self._optimizer.tell(
                    self._candidate, -(failure_score if asked_trials[index].failed else scores[-1])
                )
                if index + 1 < self.budget:
                    self._candidate = self._optimizer.ask()
        return Suggestion(self._candidate_dial, f"{self.name}'s next point.")

    def __exit__(self, *exc_info: object) -> None:
        # NGOpt runs SciPy in a thread that would keep the process alive indefinitely.
        optimizer = self._optimizer
        while optimizer is not None:
            if thread := getattr(optimizer, "_messaging_thread", None):
                thread.stop()
            optimizer = getattr(optimizer, "_optim", None)

    @property
    def _candidate_dial(self) -> float:
        offset = float(self._candidate.value) * (self.max_dial - self.min_positive_dial)
        return min(self.min_positive_dial + round(offset, 4), self.max_dial)

    def _create_optimizer(self) -> None:
        try:
            import nevergrad
        except ImportError:
            raise InputError(
                f"{self.name} needs nevergrad. Run: pip install 'leeway-rl[nevergrad]'"
            ) from None
        range_fraction = nevergrad.p.Scalar(lower=0, upper=1)
        range_fraction.random_state = np.random.RandomState(self.seed)
        self._optimizer = nevergrad.optimizers.registry[self.name](
            range_fraction, budget=self.budget
        )
        self._candidate = self._optimizer.ask()


class PSO(_NevergradStrategy):
    name = "PSO"


class Scr(_NevergradStrategy):
    name = "ScrHammersleySearchPlusMiddlePoint"


class DE(_NevergradStrategy):
    name = "DE"


class NGOpt(_NevergradStrategy):
    name = "NGOpt"
    max_budget = 50  # Above this it selects an optimizer that crashes in one dimension.
