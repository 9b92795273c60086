"""`estimate_control_law`: from a log to the controller that produced it."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.data.loops import Loop
from leeway.sysid.control_law.equation import LoopSeries, Term, mark_unlimited_moves
from leeway.sysid.control_law.fitting import LoopFit, LoopRegression
from leeway.sysid.control_law.law import ControlLaw, PIDLoop
from leeway.sysid.control_law.matching import compute_first_move
from leeway.sysid.control_law.modes import detect_limit_holds, mark_manual_moves
from leeway.sysid.control_law.noise import estimate_noise
from leeway.sysid.control_law.pairing import Pairing, rank_pairings, rank_related_signals
from leeway.sysid.control_law.selection import Restrictions, estimate_ratio
from leeway.sysid.control_law.series import StoredSeries
from leeway.sysid.control_law.stated import (
    build_restrictions,
    build_unconfirmed_loop,
    list_direction_conflicts,
    list_value_conflicts,
    supports_direction,
)

_MAX_ROW_COUNT = 30_000  # A longer log is fitted on the stretch in which its actions move most.
_MAX_FEEDFORWARD_COUNT = 4
_MAX_OTHER_SIGNAL_COUNT = 6
# A PID's is from 0 to 1. A fit far outside that stands in for feedback from other signals.
_MIN_SETPOINT_WEIGHT, _MAX_SETPOINT_WEIGHT = -1, 3
_UNSTATED_PARAMETERS = (
    "setpoint_weight",
    "derivative_setpoint_weight",
    "feedforward",
    "constant_setpoint",
)


class _Candidate(NamedTuple):
    pairing: Pairing
    disturbances: list[int]  # The signal index of each candidate for feedforward.
    regression: LoopRegression
    fit: LoopFit


def estimate_control_law(log: Log) -> ControlLaw:
    """Return the PID loops that produced `log`, with the parameters that its task states."""
    task, estimator = log.task, _Estimator(log)
    stated = {loop.action: loop for loop in task.loops}
    loops, is_automatic = [], np.zeros(log.actions.shape, bool)
    noise_std = np.full(len(task.observations), np.nan)
    has_dither = np.zeros(len(task.actions), bool)
    for i, name in enumerate(task.actions):
        if name in stated:
            loop, candidate = estimator.fit_stated_loop(i, stated[name])
        else:
            candidate = estimator.search_loop(i)
            loop = estimator.build_loop(i, candidate) if candidate else None
        loops.append(loop)
        if loop and candidate:
            is_automatic[:, i] = estimator.mark_automatic_rows(i, candidate)
            if loop.is_usable:
                noise_std[candidate.pairing.measurement], has_dither[i] = estimate_noise(
                    candidate.regression, candidate.fit, is_automatic[estimator.rows, i]
                )
    return ControlLaw(task, tuple(loops), is_automatic, noise_std, has_dither)


class _Estimator:
    """Fits the loops of one log. Its methods take an action's index."""

    def __init__(self, log: Log) -> None:
        self._log, self._task, self._names = log, log.task, [*log.task.signals]
        self._episode_steps, self.rows = log.episode_steps, _select_rows(log)

    def search_loop(self, action: int) -> _Candidate | None:
        """Return the first matched pairing, or else the best one whose feedback is evident."""
        evident = []
        for pairing in self._pairings[action]:
            if (candidate := self._fit_pairing(action, pairing)) and candidate.fit.is_evident:
                if not candidate.fit.mismatch_reason:
                    return candidate
                evident.append(candidate)
        return evident[0] if evident else None

    def fit_stated_loop(
        self, action: int, stated: Loop
    ) -> tuple[PIDLoop | None, _Candidate | None]:
        """Return the stated loop, and its fit if the log shows its feedback."""
        task, index = self._task, self._names.index
        pairing = Pairing(
            index(stated.measurement), index(stated.setpoint) if stated.setpoint else None
        )
        candidate, conflicts = self._fit_pairing(action, pairing), []
        if candidate and not candidate.fit.is_evident:
            # Without this evidence, the direction could be that of the plant's inverse.
            is_supported = supports_direction(task, stated, candidate.fit.estimate)
            candidate = candidate if is_supported else None
        if not candidate or candidate.fit.mismatch_reason:
            other = self.search_loop(action)
            if other and other.pairing != pairing and not other.fit.mismatch_reason:
                found = self.build_loop(action, other)
                conflicts.append(
                    f"the log shows it controlling {found.measurement} to "
                    f"{found.setpoint or 'a constant'}. Correct the names in [[loops]]."
                )
        if not candidate:
            means = self._log.readings[:, pairing.measurement], self._log.actions[:, action]
            loop = build_unconfirmed_loop(
                task, stated, *(float(x.mean(dtype=float)) for x in means)
            )
            return loop and replace(loop, conflicts=tuple(conflicts)), None
        estimate, regression = candidate.fit.estimate, candidate.regression
        direction = 1 if compute_first_move(estimate)[0] > 0 else -1
        restrictions = build_restrictions(stated, direction, task.period or 1)
        if not (fit := regression.fit(restrictions, is_pairing_stated=True)):
            return None, None
        conflicts += list_direction_conflicts(task, stated, estimate)
        # An estimate that the log does not confirm is no evidence against values that it does.
        if fit.mismatch_reason or not candidate.fit.mismatch_reason:
            conflicts += list_value_conflicts(task, stated, estimate, regression.is_exact)
        unrestricted = self.build_loop(action, candidate)
        loop = self.build_loop(action, candidate := candidate._replace(fit=fit))
        if conflicts:  # The other parameters' estimates would compensate for the false values.
            loop = replace(loop, **{x: getattr(unrestricted, x) for x in _UNSTATED_PARAMETERS})
        return replace(
            loop,
            is_stated=stated.gain is not None and stated.integral_time is not None,
            is_matched=loop.is_matched and not conflicts,
            conflicts=tuple(conflicts),
        ), candidate

    def build_loop(self, action: int, candidate: _Candidate) -> PIDLoop:
        """Return the loop's parameters in the task's names and units."""
        pairing, disturbances, regression, fit = candidate
        series, period = regression.series, self._task.period or 1
        coefficients = fit.estimate.coefficients.tolist()
        gain, integral_gain, derivative_gain, setpoint_gain, kick_gain, intercept, *feedforward = (
            coefficients
        )
        integral_time, integral_error = estimate_ratio(
            fit.estimate, Term.PROPORTIONAL, Term.INTEGRAL
        )
        derivative_time, derivative_error = estimate_ratio(
            fit.estimate, Term.DERIVATIVE, Term.PROPORTIONAL
        )
        constant_setpoint = bias = 0.0
        if pairing.setpoint is None:
            constant_setpoint = series.setpoint[0] + intercept / (integral_gain or math.inf)
        if not integral_gain:
            biases = series.compute_biases(fit.estimate.coefficients, fit.derivative)
            bias = np.median(biases[regression.is_inlier])
        setpoint_weight, mismatch_reason = 1 + setpoint_gain / gain, fit.mismatch_reason
        if not (mismatch_reason or _MIN_SETPOINT_WEIGHT < setpoint_weight < _MAX_SETPOINT_WEIGHT):
            mismatch_reason = f"its setpoint weight of {setpoint_weight:.2g} is implausible"
        spec = [*self._task.actions.values()][action]
        integral_moves = integral_gain * series.error + intercept * bool(integral_gain)
        return PIDLoop(
            action=[*self._task.actions][action],
            measurement=self._names[pairing.measurement],
            setpoint=None if pairing.setpoint is None else self._names[pairing.setpoint],
            gain=gain,
            integral_time=integral_time * period,
            derivative_time=abs(derivative_time) * period,
            filter_time=float(fit.derivative.time * period) if derivative_gain else 0.0,
            derivative_span=fit.derivative.span if derivative_gain else 1,
            setpoint_weight=setpoint_weight,
            derivative_setpoint_weight=kick_gain / derivative_gain if kick_gain else 0.0,
            feedforward={
                self._names[j]: x for j, x in zip(disturbances, feedforward, strict=True) if x
            },
            constant_setpoint=float(constant_setpoint),
            bias=float(bias),
            gain_standard_error=float(fit.estimate.standard_errors[Term.PROPORTIONAL]),
            integral_time_standard_error=integral_error * period,
            derivative_time_standard_error=derivative_error * period,
            has_setpoint_moves=bool(series.setpoint_changes[regression.is_valid].any()),
            is_matched=not mismatch_reason,
            mismatch_reason=mismatch_reason,
            is_held_at_limit=detect_limit_holds(series.action, integral_moves, spec.min, spec.max),
        )

    def mark_automatic_rows(self, action: int, candidate: _Candidate) -> np.ndarray:
        """Return [rows] whether the loop set the action, over the whole log."""
        series = candidate.regression.series
        if len(series.setpoint) < len(self._log):
            fitted_setpoint = series.setpoint[0]
            series = self._build_series(
                action, candidate.pairing, slice(None), candidate.disturbances, []
            )
            if not series.has_setpoint:
                series = replace(series, setpoint=np.full(len(self._log), fitted_setpoint))
        variables = series.build_variables(candidate.fit.derivative, is_interpolated=False)
        predicted = candidate.fit.estimate.coefficients @ variables[:-1]
        residuals = (variables[-1] - predicted)[self.rows][candidate.regression.is_inlier]
        return ~mark_manual_moves(series.action, predicted * series.is_unlimited, residuals.std())

    @cached_property
    def _pairings(self) -> list[list[Pairing]]:
        log, rows = self._log, self.rows
        steps = np.minimum(self._episode_steps[rows], np.arange(rows.stop - rows.start))
        return rank_pairings(self._task, log.readings[rows], log.actions[rows], steps)

    @cached_property
    def _related_signals(self) -> np.ndarray:
        return rank_related_signals(self._log.readings[self.rows], self._log.actions[self.rows])

    def _fit_pairing(self, action: int, pairing: Pairing) -> _Candidate | None:
        related = [j for j in self._related_signals[action].tolist() if j not in pairing]
        disturbances = [j for j in related if self._names[j] in self._task.disturbances]
        disturbances = sorted(disturbances[:_MAX_FEEDFORWARD_COUNT])
        others = related[:_MAX_OTHER_SIGNAL_COUNT]
        series = self._build_series(action, pairing, self.rows, disturbances, others)
        regression = LoopRegression.from_series(series)
        if regression and (fit := regression.fit(Restrictions())):
            return _Candidate(pairing, disturbances, regression, fit)
        return None

    def _build_series(
        self, action: int, pairing: Pairing, rows: slice, disturbances: list[int], others: list[int]
    ) -> LoopSeries:
        readings, spec = self._log.readings[rows], [*self._task.actions.values()][action]
        is_start = self._episode_steps[rows] == 0
        is_start[0] = True
        logged_action = StoredSeries(self._log.actions[rows, action].astype(float), is_start)
        measurement = readings[:, pairing.measurement].astype(float)
        has_setpoint = pairing.setpoint is not None
        return LoopSeries(
            action=logged_action,
            measurement=StoredSeries(measurement, is_start),
            setpoint=readings[:, pairing.setpoint].astype(float)
            if has_setpoint
            else np.full_like(measurement, measurement.mean()),
            has_setpoint=has_setpoint,
            disturbances=readings.T[disturbances].astype(float),
            other_signals=readings.T[others].astype(float),
            is_unlimited=mark_unlimited_moves(logged_action, spec.min, spec.max, spec.max_step),
        )


def _select_rows(log: Log) -> slice:
    """Return the latest stretch of `_MAX_ROW_COUNT` rows with the most moves of the actions."""
    if len(log) <= _MAX_ROW_COUNT:
        return slice(0, len(log))
    move_counts = np.cumsum((log.actions != np.roll(log.actions, 1, axis=0)).sum(axis=1))
    totals = move_counts[_MAX_ROW_COUNT:] - move_counts[:-_MAX_ROW_COUNT]
    stop = len(log) - int(totals[::-1].argmax())
    return slice(stop - _MAX_ROW_COUNT, stop)
