"""Selects the closed-loop trajectories that the report shows."""

from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from leeway.baselines.tuning import TuningProblem
from leeway.data.reward_terms import find_setpoints, find_varying_limits
from leeway.ope.results import Transitions
from leeway.ope.step_tests import StepResults
from leeway.runs.comparison import Scenario, round_series

_MAX_POINT_COUNT = 150
_MAX_OUTPUT_COUNT, _MAX_ACTION_COUNT, _MAX_DISTURBANCE_COUNT = 4, 4, 2
# All chosen empirically.
_UPSET_PER_RESPONSE_TIME, _UPSET_LENGTH_RANGE = 6, (100, 600)  # Periods.
_SETTLED_FRACTION = 0.05  # Of an output's largest distance from its final value.
_STEP_MARGINS, _MIN_STEP_LENGTH = (0.1, 1.3), 20  # Settling times before and after; periods.


def select_upset(
    problem: TuningProblem, runs: list[Transitions], rewards: np.ndarray, response_time: float
) -> Scenario | None:
    """Return the rows with constant setpoints in whose middle dial 0 has its lowest reward.

    Args:
        problem: The plant and the replayed log.
        runs: The replay at each dial.
        rewards: [rollouts, periods], at dial 0.
        response_time: Of the plant, in periods.
    """
    log, rows = problem.replay, runs[0].rows
    length = int(np.clip(_UPSET_PER_RESPONSE_TIME * response_time, *_UPSET_LENGTH_RANGE))
    has_changed, names = log.readings != log.previous_readings, [*log.task.signals]
    # Only if no window has all setpoints constant may one change that nothing is known to track.
    # Rows before the window are checked too, or it could start with the end of a setpoint change.
    for setpoints, (lead, shown) in product(
        (log.task.setpoints, find_setpoints(log.task).values()),
        ((length // 2, length), (length // 4, length // 2)),
    ):
        is_break = has_changed[:, np.isin(names, [*setpoints])].any(axis=1)
        is_break |= log.episode_steps == 0
        is_steady = ~sliding_window_view(is_break[rows], lead + shown, axis=1).any(axis=2)
        if is_steady.any():
            windows = sliding_window_view(rewards, lead + shown, axis=1)
            means = windows[..., lead + shown // 4 : lead + shown // 2].mean(axis=2)
            rollout, start = np.unravel_index(
                np.where(is_steady, means, np.inf).argmin(), means.shape
            )
            periods = slice(start + lead, start + lead + shown)
            scenario = _build_scenario(
                problem,
                np.array([run.readings[rollout, periods] for run in runs]),
                np.array([run.actions[rollout, periods] for run in runs]),
            )
            if log.timestamps is not None:
                time = np.datetime64(int(log.timestamps[rows[rollout, periods.start]]), "ns")
                scenario.start_time = np.datetime_as_string(time, "s").replace("T", " ")
            return scenario
    return None


def select_setpoint_step(problem: TuningProblem, results: StepResults) -> Scenario:
    """Return the periods from just before the setpoint step until every dial has settled."""
    step_index = results.readings.shape[1] // 2
    outputs = results.readings[:, step_index:] @ problem.signals.output_selection
    distances = abs(outputs - outputs[:, -1:])
    is_unsettled = distances > _SETTLED_FRACTION * distances.max(axis=(0, 1))
    settling_time = np.flatnonzero(is_unsettled.any(axis=(0, 2))).max(initial=_MIN_STEP_LENGTH)
    before, after = (int(x * settling_time) for x in _STEP_MARGINS)
    lead = max(problem.replay.task.previews.get(x, 0) for x in problem.replay.task.setpoints)
    before = min(max(before, lead), step_index)
    periods = slice(step_index - before, step_index + after)
    return _build_scenario(problem, results.readings[:, periods], results.actions[:, periods])


def _build_scenario(problem: TuningProblem, readings: np.ndarray, actions: np.ndarray) -> Scenario:
    """Select and decimate the columns of `readings` and `actions`, each [dials, periods, n]."""
    task, stride = problem.replay.task, -(-readings.shape[1] // _MAX_POINT_COUNT)
    values = np.concatenate([readings, actions], axis=2)[:, ::stride]
    series = dict(zip([*task.signals, *task.actions], np.moveaxis(values, 2, 0), strict=True))
    outputs = sorted(problem.model.outputs, key=lambda x: x not in task.objective_names)
    outputs, setpoints = outputs[:_MAX_OUTPUT_COUNT], find_setpoints(task)
    exogenous = [x for x in task.disturbances if np.ptp(series[x][0]) and x not in task.clocks]
    exogenous[_MAX_DISTURBANCE_COUNT:] = [setpoints[x] for x in outputs if x in setpoints]
    names = outputs + [*task.actions][:_MAX_ACTION_COUNT]
    return Scenario(
        stride=stride,
        exogenous={name: round_series(series[name][0]) for name in exogenous},
        runs=[{name: round_series(series[name][i]) for name in names} for i in range(len(values))],
        limits={
            name: [round_series(formula(series, {})[0]) for formula in formulas]
            for name in names
            if (formulas := find_varying_limits(task, name))
        },
    )
