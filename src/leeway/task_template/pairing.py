"""Pairs measurements, setpoints and actions into loops. Names propose, and the data confirm."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from leeway.sysid.control_law import PIDLoop
from leeway.task_template.feedback import fit_loops, has_feedback
from leeway.task_template.modes import Mode, find_mode, find_run_status
from leeway.task_template.sample import SampleColumn, TableSample
from leeway.task_template.tags import Affinity, Role, compute_affinity
from leeway.task_template.tracking import Tracking, classify_tracking

_MIN_FIT_ROWS = 50
# These bound the time of a search among columns whose names do not pair them.
_MAX_CANDIDATE_COUNT = 40
_MAX_MEASUREMENTS_PER_SETPOINT = 2
_MAX_UNNAMED_SETPOINT_MOVE_SHARE = 0.1  # Of the rows. An operator moves a setpoint seldom.


@dataclass(frozen=True, eq=False)
class CandidateLoop:
    """A proposed loop, and what the data show of it."""

    measurement: SampleColumn
    setpoint: SampleColumn | None  # None: `law` has a constant that is in no column.
    action: SampleColumn | None = None
    mode: Mode | None = None
    tracking: Tracking = Tracking.NONE
    law: PIDLoop | None = None
    is_only_pair: bool = False  # The table has no other measurement or setpoint.
    is_confirmed: bool = False  # The action responds to this control error.

    @property
    def columns(self) -> set[SampleColumn]:
        return {x for x in (self.measurement, self.setpoint, self.action) if x}

    @cached_property
    def errors(self) -> np.ndarray:
        """[rows] The measurement minus the setpoint."""
        if self.setpoint:
            return self.measurement.values - self.setpoint.values
        return self.measurement.values - (self.law.constant_setpoint if self.law else 0)

    @cached_property
    def setpoint_affinity(self) -> Affinity:
        if not self.setpoint:
            return Affinity.NONE
        return compute_affinity(self.measurement.tag, self.setpoint.tag)

    @cached_property
    def action_affinity(self) -> Affinity:
        """The better of the action's affinities to the measurement and to the setpoint."""
        if not self.action:
            return Affinity.NONE
        return max(compute_affinity(self.action.tag, x.tag) for x in self.columns - {self.action})

    @property
    def is_copy(self) -> bool:
        return self.tracking == Tracking.COPIED

    @property
    def is_tracking(self) -> bool:
        """Whether both the names and the data pair the measurement with the setpoint."""
        if not self.setpoint or self.setpoint_affinity < Affinity.RELATED:
            return False
        # Any noise is centered on 0, and many signals are near a constant by chance.
        is_named = self.setpoint_affinity == Affinity.SAME or (
            self.setpoint.tag.words <= self.measurement.tag.words and self.setpoint.values.any()
        )
        if not is_named:
            return self.tracking >= Tracking.FOLLOWING
        return self.tracking >= (Tracking.NEAR if self.is_only_pair else Tracking.CENTERED)


def pair_loops(sample: TableSample) -> list[CandidateLoop]:
    """Return the candidates, in the order of their columns. No column is in two of them."""
    search = _LoopSearch(sample)
    # Each stage takes the columns that the earlier ones left.
    for propose in (
        search.propose_tagged_loops,
        search.propose_tracking_loops,
        search.propose_constant_setpoint_loops,
        search.propose_unconfirmed_loops,
    ):
        search.accept_best(propose())
    return sorted(search.loops, key=lambda x: sample.columns.index(x.action or x.measurement))


class _LoopSearch:
    def __init__(self, sample: TableSample) -> None:
        self._sample, self._is_long_enough = sample, len(sample.ends) >= _MIN_FIT_ROWS
        self._free = [x for x in sample.columns if x.is_usable]
        self._is_only_action = len(self._list_free(Role.ACTION)) <= 1
        self._tagged_setpoints = {
            x for x in self._list_free(Role.SETPOINT) if self._list_same_tag(x)[0]
        }
        self.loops: list[CandidateLoop] = []

    def accept_best(self, candidates: Iterable[CandidateLoop]) -> None:
        """Accept the candidates greedily, the best supported first."""
        for loop in sorted(candidates, key=_rank_candidate):
            if loop.columns <= {*self._free}:
                self.loops.append(loop)
                self._free = [x for x in self._free if x not in loop.columns]

    def propose_tagged_loops(self) -> Iterator[CandidateLoop]:
        """Yield the confirmed loops whose three columns have one tag."""
        for action in self._list_free(Role.ACTION):
            for measurement, setpoint in product(*self._list_same_tag(action)):
                loop = self._build_candidate(measurement, setpoint, action)
                if loop.is_copy or not self._is_long_enough:
                    continue
                if not has_feedback(self._sample, measurement, setpoint, action):
                    continue
                (law,) = fit_loops(self._sample, [measurement], [setpoint], [action]).loops
                law = law if law and law.setpoint else None
                if loop.is_tracking or (law and (law.is_matched or law.has_integral)):
                    yield replace(loop, law=law, is_confirmed=True)

    def propose_tracking_loops(self) -> Iterator[CandidateLoop]:
        """Yield a loop for each tracked setpoint and each action whose law follows its error."""
        actions = [x for x in self._list_free(Role.ACTION) if not all(self._list_same_tag(x))]
        actions += self._list_free(Role.UNKNOWN)
        for pair in self._list_tracking_pairs() if self._is_long_enough else []:
            assert pair.setpoint
            others = [x for x in actions if x not in pair.columns]
            others.sort(key=lambda x: -replace(pair, action=x).action_affinity)
            if not (others := others[:_MAX_CANDIDATE_COUNT]):
                continue
            laws = fit_loops(self._sample, [pair.measurement], [pair.setpoint], others).loops
            for action, law in zip(others, laws, strict=True):
                if not law or not law.setpoint:
                    continue
                if not has_feedback(self._sample, pair.measurement, pair.setpoint, action):
                    continue
                mode = self._find_mode(action) or pair.mode
                loop = replace(pair, action=action, law=law, mode=mode)
                # Coupled loops fit each other's errors roughly, so weak names need a full match.
                is_named = action.tag.role == Role.ACTION and pair.is_tracking
                if law.is_matched or (is_named and loop.action_affinity >= Affinity.NONE):
                    yield replace(loop, is_confirmed=True)

    def propose_constant_setpoint_loops(self) -> Iterator[CandidateLoop]:
        """Yield the PI loops whose setpoint is in no column."""
        measurements = self._list_free(Role.MEASUREMENT, Role.UNKNOWN)
        for action in self._list_free(Role.ACTION) if self._is_long_enough else []:
            own_measurements, own_setpoints = self._list_same_tag(action)
            candidates = own_measurements or [
                x for x in measurements if compute_affinity(x.tag, action.tag) >= Affinity.NONE
            ]
            if own_setpoints or not (candidates := candidates[:_MAX_CANDIDATE_COUNT]):
                continue
            (law,) = fit_loops(self._sample, candidates, [], [action]).loops
            if law and law.has_integral and (law.is_matched or own_measurements):
                measurement = next(x for x in candidates if x.name == law.measurement)
                mode = self._find_mode(action)
                yield CandidateLoop(measurement, None, action, mode, law=law, is_confirmed=True)

    def propose_unconfirmed_loops(self) -> Iterator[CandidateLoop]:
        """Yield the pairs that the names relate, each with the action that they suggest."""
        actions = self._list_free(Role.ACTION)
        measurements = self._list_free(Role.MEASUREMENT, Role.UNKNOWN)
        setpoints = self._list_free(Role.SETPOINT)
        is_only_pair = not self.loops and len(measurements) == len(setpoints) == 1
        for measurement, setpoint in product(measurements, setpoints):
            if not self._may_pair(measurement, setpoint):
                continue
            pair = self._build_candidate(measurement, setpoint, None)
            pair = replace(pair, is_only_pair=is_only_pair)
            is_same_tag = pair.setpoint_affinity == Affinity.SAME
            if not (is_same_tag or is_only_pair or pair.is_tracking or pair.is_copy):
                continue
            affinities = {x: replace(pair, action=x).action_affinity for x in actions}
            min_affinity = max([Affinity.RELATED, *affinities.values()])
            related = [x for x in actions if affinities[x] >= min_affinity]
            if len(related) == 1 and not pair.is_copy:
                loop = self._build_candidate(measurement, setpoint, related[0])
                yield replace(loop, is_only_pair=is_only_pair)
            yield pair

    def _list_tracking_pairs(self) -> list[CandidateLoop]:
        measurements, pairs = self._list_free(Role.MEASUREMENT, Role.UNKNOWN), []
        unnamed = [
            x
            for x in self._list_free(Role.MEASUREMENT, Role.UNKNOWN)
            if np.mean(np.diff(x.values) != 0) < _MAX_UNNAMED_SETPOINT_MOVE_SHARE
        ]
        for setpoint in self._list_free(Role.SETPOINT) + unnamed[:_MAX_CANDIDATE_COUNT]:
            min_tracking = Tracking.FOLLOWING if setpoint in unnamed else Tracking.CENTERED
            candidates = [
                self._build_candidate(x, setpoint, None)
                for x in measurements
                if x is not setpoint and self._may_pair(x, setpoint)
            ]
            tracking = [x for x in candidates if x.tracking >= min_tracking]
            pairs += sorted(tracking, key=_rank_candidate)[:_MAX_MEASUREMENTS_PER_SETPOINT]
        return pairs

    def _build_candidate(
        self, measurement: SampleColumn, setpoint: SampleColumn, action: SampleColumn | None
    ) -> CandidateLoop:
        mode = self._find_mode(action) if action else None
        rows = mode.is_automatic if mode else slice(None)
        tracking = classify_tracking(measurement.values[rows], setpoint.values[rows])
        loop = CandidateLoop(measurement, setpoint, action, mode, tracking)
        if mode or loop.setpoint_affinity < Affinity.RELATED:
            return loop
        statuses = [x for x in self._sample.columns if x.is_binary and x is not action]
        if not (status := find_run_status(statuses, loop.errors)):
            return loop
        series = (x.values[status.is_automatic] for x in (measurement, setpoint))
        return replace(loop, mode=status, tracking=classify_tracking(*series))

    def _may_pair(self, measurement: SampleColumn, setpoint: SampleColumn) -> bool:
        """Return whether the names allow it. A setpoint belongs to any measurement of its tag."""
        min_affinity = Affinity.SAME if setpoint in self._tagged_setpoints else Affinity.NONE
        return compute_affinity(measurement.tag, setpoint.tag) >= min_affinity

    def _find_mode(self, action: SampleColumn) -> Mode | None:
        return find_mode(self._sample.columns, action, self._is_only_action)

    def _list_free(self, *roles: Role) -> list[SampleColumn]:
        return [x for x in self._free if x.tag.role in roles]

    def _list_same_tag(self, column: SampleColumn) -> tuple[Sequence[SampleColumn], ...]:
        """Return the free measurements, and the free setpoints, that have the tag of `column`."""
        return tuple(
            [x for x in columns if compute_affinity(x.tag, column.tag) == Affinity.SAME]
            for columns in (
                self._list_free(Role.MEASUREMENT, Role.UNKNOWN),
                self._list_free(Role.SETPOINT),
            )
        )


def _rank_candidate(loop: CandidateLoop) -> tuple:
    """Return a key that is lowest for the best supported candidate."""
    law = loop.law
    return (
        not (law and law.is_matched),
        not law,
        loop.tracking < Tracking.CENTERED,
        -loop.setpoint_affinity,
        not (loop.action and loop.action.tag.role == Role.ACTION),
        -loop.action_affinity,
        -loop.tracking,
        np.abs(loop.errors).mean(),
        abs(law.gain_standard_error / law.gain) if law else 0,
    )
