"""Compares the existing controller, the trained one and classical baselines on one replay."""

from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from leeway.baselines.mpc import MPCTuner
from leeway.baselines.pid import tune_pid
from leeway.baselines.tuning import TuningProblem
from leeway.data.log import Log
from leeway.data.preview import get_logged_previews
from leeway.data.reward_terms import find_setpoints, find_soft_limits, split_reward
from leeway.data.window import Window
from leeway.methods.leeway.planning import RefinedProblem
from leeway.ope.baseline_policies import BaselinePolicy, build_mpc_policy, build_pid_policy
from leeway.ope.estimates import Estimates
from leeway.ope.replay import BatchPolicy, ReplayEvaluator
from leeway.ope.results import DIALS, OPEResult, Transitions
from leeway.ope.scenarios import select_setpoint_step, select_upset
from leeway.ope.step_tests import StepTests
from leeway.runs.assessment import Verdict
from leeway.runs.comparison import BaselineName, Comparison, Margins, Performance
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.response_curves import compute_response_curves

_DIAL_STRIDE = 2  # Of the compared dials, within `DIALS`.
_ERROR_QUANTILE, _RANGE_QUANTILES = 0.95, (0.01, 0.99)
_RESPONSE_POINT_COUNT = 80
# Two policies count as one if this fraction of their actions on these many logged rows differ by at
# most this fraction of the range. A guard may intervene in the others. Chosen empirically.
_MIN_EQUAL_FRACTION, _COMPARED_ROW_COUNT, _ACTION_TOLERANCE = 0.99, 500, 1e-4


class ComparingEvaluator(ReplayEvaluator):
    """A replay that also runs a retuned PID and a linear MPC.

    Its construction tunes and runs them. That needs no trained controller, so it can overlap with
    training. A planner's baseline is the first round of its training, and so is run afterward.

    Args:
        analysis: Of the log.
        tuner: That of the MPC from which training starts. None omits both baselines.
        planning: In place of `tuner`, for the default method's planner.
    """

    def __init__(
        self, analysis: LogAnalysis, tuner: MPCTuner | None, planning: RefinedProblem | None = None
    ) -> None:
        super().__init__(analysis)
        self._step_tests = StepTests(self.problem)
        self._baselines: dict[BaselineName, Performance] = {}
        self._pid_settings: list[str] = []
        self._planning = planning
        if tuner and analysis.is_action_tunable.any():
            self._add_retuned_pid(tuner.problem.robustness)
            self._add_baseline("mpc", build_mpc_policy(tuner))
        elif planning and planning.has_pid_alternative:
            self._add_retuned_pid(planning.tuning.robustness)

    def compare_controller(
        self, controller: BatchPolicy, result: OPEResult, verdict: Verdict
    ) -> Comparison | None:
        """Return the comparison, or None if no dial differs from the existing controller."""
        if result.transitions is None or not result.corrected_actions:
            return None
        problem, log, tests = self.problem, self.problem.replay, self._step_tests
        is_compared = np.isin(DIALS, [verdict.recommended_dial or 0, verdict.max_safe_dial or 0])
        is_compared[::_DIAL_STRIDE] = True
        by_dial = (np.split(x, len(DIALS)) for x in result.transitions)
        runs = [*map(Transitions, *by_dial, strict=True)]
        runs = [runs[index] for index in np.flatnonzero(is_compared)]
        setpoint_step = None
        if log.task.discrete_actions:
            margins = tests.measure_cycling_margins(self, controller, DIALS[is_compared])
        else:
            steps = tests.run_policy(controller, DIALS[is_compared])
            margins = steps.margins
            if tests.setpoint_step.any():
                setpoint_step = select_setpoint_step(problem, steps)
        rewards = _evaluate_formula(log, log.task.reward, runs[0])
        performances = [measure_performance(log, *pair) for pair in zip(runs, margins, strict=True)]
        if planning := self._planning:
            policy = BaselinePolicy(log.task, controller.history, planning.build_linear_policy())
            if _have_equal_actions(log, policy, controller):  # Training has kept no later round.
                rates = {x.name: x.rates[-1] for x in verdict.constraints}
                self._baselines["mpc"] = performances[-1].model_copy(
                    update={"constraint_rates": rates}
                )
            else:
                self._add_baseline("mpc", policy)
        return Comparison(
            reward_scale=Estimates.from_result(result, self.analysis.log).reward_scale,
            term_weights=split_reward(log.task),
            dials=DIALS[is_compared].tolist(),
            performances=performances,
            baselines=self._baselines,
            pid_settings=self._pid_settings,
            upset=select_upset(problem, runs, rewards, tests.response_time),
            setpoint_step=setpoint_step,
            responses=compute_response_curves(self.analysis.plant, _RESPONSE_POINT_COUNT),
        )

    def _add_retuned_pid(self, robustness: float) -> None:
        analysis = self.analysis
        law = tune_pid(TuningProblem(analysis, analysis.plant, robustness))
        unit = "s" if analysis.log.task.period else "periods"
        pairs = zip(law.loops, analysis.control_law.loops, strict=True)
        self._pid_settings = [x.describe(unit, "tuned") for x, old in pairs if x and x is not old]
        self._add_baseline("pid", build_pid_policy(law))

    def _add_baseline(self, name: BaselineName, policy: BaselinePolicy) -> None:
        log, tests = self.problem.replay, self._step_tests
        # A baseline whose results are not finite is omitted, and does not stop the training.
        with np.errstate(all="ignore"), suppress(ValidationError):
            if log.task.discrete_actions:
                (margins,) = tests.measure_cycling_margins(self, policy, DIALS[-1:])
            else:
                (margins,) = tests.run_policy(policy, DIALS[-1:]).margins
            run, rates = self.replay_policy(policy)
            performance = measure_performance(log, run, margins)
            performance.constraint_rates = dict(
                zip(log.task.constraints, rates.tolist(), strict=True)
            )
            self._baselines[name] = performance


def _have_equal_actions(log: Log, first: BatchPolicy, second: BatchPolicy) -> bool:
    """Return whether two policies with the same history agree at dial 1 on the rows of `log`."""
    rows = np.linspace(0, len(log) - 1, _COMPARED_ROW_COUNT).astype(int)
    inputs = *log.get_windows(rows, first.history), np.ones(len(rows))
    preview = get_logged_previews(log, rows) if log.task.previews else None
    difference = first.act_batch(*inputs, preview)[0] - second.act_batch(*inputs, preview)[0]
    is_equal = abs(difference) <= _ACTION_TOLERANCE * (log.task.high - log.task.low)
    return bool(is_equal.all(axis=1).mean() >= _MIN_EQUAL_FRACTION)


def measure_performance(log: Log, run: Transitions, margins: Margins | None) -> Performance:
    """Return the means over `run`, a replay of `log`."""
    task = log.task

    def compute_means(formulas: list[str]) -> dict[str, float]:
        return {x: float(_evaluate_formula(log, x, run).mean(dtype=float)) for x in formulas}

    def compute_error_bound(name: str, setpoint: str) -> float:
        errors = _evaluate_formula(log, f"abs({name} - {setpoint})", run)
        return float(np.quantile(errors, _ERROR_QUANTILE))

    travel = abs(run.actions - run.applied).mean(axis=(0, 1), dtype=float)
    conditions = find_soft_limits(task) + ([task.failure] if task.failure else [])
    return Performance(
        mean_reward=compute_means([task.reward])[task.reward],
        term_means=compute_means([*split_reward(task)]),
        travel=dict(zip(task.actions, travel.tolist(), strict=True)),
        error_bounds={
            name: compute_error_bound(name, setpoint)
            for name, setpoint in sorted(find_setpoints(task).items())
        },
        violation_rates={
            x: float((_evaluate_formula(log, x, run) != 0).mean()) for x in conditions
        },
        margins=margins,
        ranges={
            name: tuple(np.quantile(run.next_readings[..., index], _RANGE_QUANTILES).tolist())
            for index, name in enumerate(task.observations)
            if name in task.constraint_names
        },
    )


def _evaluate_formula(log: Log, formula: str, run: Transitions) -> np.ndarray:
    """Return [rollouts, periods], `formula` on each transition, as if it were the reward.

    A reward that is not finite counts as the lowest logged one, and any other formula as 0.
    """
    *window_rows, actions, next_readings = (x.reshape(run.rows.size, -1) for x in run[1:])
    task = log.task.model_copy(update={"reward": formula})
    values = task.compute_rewards(
        Window.from_transition(*window_rows, xp=np), actions, next_readings
    )
    fallback = log.rewards.min() if formula == log.task.reward else 0
    return np.where(np.isfinite(values), values, fallback).reshape(run.rows.shape)
