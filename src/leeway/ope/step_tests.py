"""Noise-free closed-loop step tests on an identified plant, from its median operating point.

A setpoint step shows the response. Load steps on changed plants give the gain and dead-time
margins, which are simulated because a trained policy is not linear. Stiction is left out, since it
makes any loop with integral action cycle. A discrete action always cycles, so its margins come from
a replay of the log on the same changed plants.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.baselines.mpc_design import compute_response_times
from leeway.baselines.tuning import TuningProblem
from leeway.data.preview import get_preview_layout
from leeway.data.reward_terms import find_setpoints
from leeway.ope.replay import BatchPolicy, ReplayEvaluator
from leeway.runs.comparison import Margin, Margins
from leeway.runtime.controller import STATUSES
from leeway.sysid.counterfactual import DeviationModel
from leeway.sysid.transfer_function import A0, B0, B1, DELAY

# All chosen empirically.
_GAIN_FACTORS = np.array([1.25, 1.5, 2, 2.5, 3, 4])
# Of the longest dead time plus 1 period.
_DEAD_TIME_RATIOS = np.array([0.1, 0.2, 0.35, 0.6, 1, 1.7, 3])
_MIN_DEAD_TIME_UNIT = 2  # Periods.
_LENGTH_PER_RESPONSE_TIME, _LENGTH_RANGE = 12, (450, 1200)  # Periods.
_MIN_LENGTH_PER_DEAD_TIME = 6  # A shorter test holds too few cycles of an oscillation.
# A loop settles if its actions' range in the last third of the test is at most the first fraction
# of that in the middle third, or the second fraction of the load.
_MAX_DECAY_RATIO, _NEGLIGIBLE_LOAD_FRACTION = 0.7, 0.02
# A cycling loop tolerates a change that loses at most this fraction of the reward scale, and leaves
# each violation rate within this factor of the permitted one, or of the unchanged one if higher.
_MAX_CYCLING_LOSS, _MAX_VIOLATION_FACTOR = 0.5, 3


class StepResults(NamedTuple):
    """The results at each dial. The setpoint steps halfway through the periods."""

    margins: list[Margins | None]
    readings: np.ndarray  # [dials, periods, signals]
    actions: np.ndarray  # [dials, periods, actions]


class StepTests:
    """The tests of one plant, which any policy can run."""

    def __init__(self, problem: TuningProblem) -> None:
        self._problem, self._log = problem, problem.replay
        self._plant = problem.model.parameters[:, : len(self._log.task.actions)]
        responses = self._plant[self._plant[..., :DELAY].any(axis=-1)]
        self.response_time = float(compute_response_times(responses).max(initial=1))
        length = _LENGTH_PER_RESPONSE_TIME * self.response_time
        self.length = int(
            np.clip(np.inf if (responses[:, A0] == 0).any() else length, *_LENGTH_RANGE)
        )
        dead_time = responses[:, DELAY].max(initial=0)
        added = _DEAD_TIME_RATIOS * max(dead_time + 1, _MIN_DEAD_TIME_UNIT)
        self._added_dead_times = added[
            _MIN_LENGTH_PER_DEAD_TIME * (dead_time + added) <= self.length
        ]

    @cached_property
    def setpoint_step(self) -> np.ndarray:
        """[signals], the step of the first tracked setpoint. All 0 if the task has none.

        It is a logged standard deviation of the setpoint or of its measurement, whichever is
        larger, toward the farther logged extreme.
        """
        task, step = self._log.task, np.zeros(len(self._operating_point))
        setpoints = find_setpoints(task)
        if output := next((x for x in self._problem.model.outputs if x in setpoints), None):
            columns = [[*task.signals].index(x) for x in (setpoints[output], output)]
            center = np.mean(self._log.reading_range, axis=0)[columns[1]]
            size = float(f"{self._log.readings[:, columns].std(axis=0).max():.1g}")
            step[columns[0]] = np.copysign(size, center - self._operating_point[columns[0]])
        return step

    def run_policy(self, policy: BatchPolicy, dials: np.ndarray) -> StepResults:
        """Run every test at each of `dials`, in one batch."""
        # The setpoint step comes first, and then the load step on the unchanged plant.
        plants = np.concatenate([self._plant[None], self._changed_plants])
        dial_indices, tests = np.indices((len(dials), len(plants))).reshape(2, -1)
        readings, actions, is_tripped = self._simulate(
            policy, dials[dial_indices], plants[tests], tests == 0
        )
        has_settled = self._detect_settling(actions, is_tripped).reshape(len(dials), -1)
        # An action that rests at a limit has not settled, unless it does so on the unchanged plant.
        limits = [[self._log.task.low], [self._log.task.high]]
        is_limited = np.isclose(actions[:, -1], limits).any(axis=0).reshape(*has_settled.shape, -1)
        has_settled &= (is_limited <= is_limited[:, [1]]).all(axis=2)
        margins = [*map(self._find_margins, has_settled[:, 1:])]
        return StepResults(margins, readings[tests == 0], actions[tests == 0])

    def measure_cycling_margins(
        self, evaluator: ReplayEvaluator, policy: BatchPolicy, dials: np.ndarray
    ) -> list[Margins | None]:
        """Return the margins at each of `dials`, for a task with a discrete action."""
        rewards, failures, rates = evaluator.replay_changed_plants(
            policy, dials, self._changed_plants
        )
        permitted = [x.max_violation_rate for x in self._log.task.constraints.values()]
        max_rates = _MAX_VIOLATION_FACTOR * np.maximum(permitted, rates[:, :1])
        is_tolerated = (rates <= max_rates).all(axis=2) & (failures <= failures[:, :1])
        is_tolerated &= rewards >= rewards[:, :1] - _MAX_CYCLING_LOSS * self._problem.reward_scale
        return [*map(self._find_margins, is_tolerated)]

    @cached_property
    def _changed_plants(self) -> np.ndarray:
        """The unchanged plant, then one for each gain factor, then one for each added dead time."""
        gain_count, added = len(_GAIN_FACTORS), self._added_dead_times
        plants = np.repeat(self._plant[None], 1 + gain_count + len(added), axis=0)
        plants[1 : 1 + gain_count, ..., [B0, B1]] *= _GAIN_FACTORS[:, None, None, None]
        plants[1 + gain_count :, ..., DELAY] += added[:, None, None]
        return plants

    def _find_margins(self, has_passed: np.ndarray) -> Margins | None:
        """Return the margins, given the result on each of `_changed_plants`."""
        if not (has_passed[0] and len(self._added_dead_times)):
            return None
        by_gain, by_dead_time = np.split(has_passed[1:], [len(_GAIN_FACTORS)])
        return Margins(
            gain=_find_margin(1, _GAIN_FACTORS, by_gain),
            dead_time=_find_margin(0, self._added_dead_times, by_dead_time),
        )

    @cached_property
    def _operating_point(self) -> np.ndarray:
        """[signals], the median readings, with each loop's measurement at its setpoint."""
        readings, names = np.median(self._log.readings, axis=0), [*self._log.task.signals]
        for loop in self._problem.analysis.control_law.loops:
            if loop and loop.has_integral:
                readings[names.index(loop.measurement)] = (
                    readings[names.index(loop.setpoint)]
                    if loop.setpoint
                    else loop.constant_setpoint
                )
        return readings

    def _simulate(
        self, policy: BatchPolicy, dials: np.ndarray, plants: np.ndarray, has_step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the readings, the actions and the trip flags, each [rollouts, periods, ...].

        A rollout has the setpoint step where `has_step` is true, and else a load from the start.
        """
        task, signals, history = self._log.task, self._problem.signals, policy.history
        linearize, model = (
            signals.action_characteristic.apply,
            DeviationModel.from_parameters(plants),
        )
        initial_action = np.median(self._log.actions, axis=0)
        # Each action must move toward the middle of its range to reject its load.
        loads = np.copysign(self._problem.load_stds, 2 * initial_action - task.low - task.high)
        offsets = loads * ~has_step[:, None] - linearize(initial_action)
        readings, applied = (
            np.tile(row.astype(np.float32), (len(dials), history + self.length, 1))
            for row in (self._operating_point, initial_action)
        )
        readings[has_step, history - 1 + self.length // 2 :] += self.setpoint_step
        state, statuses = model.init_state(), np.zeros((len(dials), self.length))
        columns, leads = get_preview_layout(task)
        for period in range(self.length):
            end = period + history
            future_rows = np.minimum(end - 1 + leads, readings.shape[1] - 1)
            preview = [readings[:, future_rows, columns]] if task.previews else []
            applied[:, end], statuses[:, period] = policy.act_batch(
                readings[:, period:end], applied[:, period:end], dials, *preview
            )
            state, outputs = model.step(state, linearize(applied[:, end]) + offsets)
            readings[:, end] = signals.shift_outputs(readings[:, end], outputs)
        is_tripped = statuses == STATUSES.index("tripped")
        return readings[:, history - 1 : -1], applied[:, history:], is_tripped

    def _detect_settling(self, actions: np.ndarray, is_tripped: np.ndarray) -> np.ndarray:
        """Return [rollouts], whether the actions settle, and not because a trip holds them."""
        loads, third = self._problem.load_stds, self.length // 3
        middle, last = actions[:, -2 * third : -third], actions[:, -third:]
        is_decaying = np.ptp(last, axis=1) <= np.maximum(
            _MAX_DECAY_RATIO * np.ptp(middle, axis=1), _NEGLIGIBLE_LOAD_FRACTION * loads
        )
        return is_decaying.all(axis=1) & ~is_tripped[:, -third:].any(axis=1)


def _find_margin(unchanged: float, changes: np.ndarray, has_settled: np.ndarray) -> Margin:
    values, count = [unchanged, *changes.tolist()], int(has_settled.cumprod().sum())
    return Margin(passed=values[count], failed=values[count + 1] if count < len(changes) else None)
