"""Recovers the switching law of a discrete action: a thermostat with hysteresis for each stage.

Between two neighboring values, the action switches up when the error exceeds one threshold, and
down when it is at most another.
"""

from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.sysid.analysis import LogAnalysis

# Wrong rows per logged switch, up to which the law counts as the logged one. Holding the action
# gives 1, and a historian's own noise up to about 0.5 on the field benchmark's buildings.
_MAX_ERROR_RATIO = 0.7
_MIN_SWITCH_COUNT = 10
_MIN_GAP_FRACTION = 1e-3  # Of `Thermostat.band`, between two stages' thresholds.


class Thermostat(NamedTuple):
    """One action's law. A boundary lies between two neighboring values."""

    error_weights: Any  # [signals]. The error is the readings times these.
    up_thresholds: Any  # [boundaries], like the next two.
    down_thresholds: Any
    midpoints: Any  # The action halfway between each boundary's two values.
    band: Any  # The error by which the demand rises one value beyond the outermost thresholds.
    spacing: Any  # The mean distance between two values.

    def compute_demand(self, window: Window, index: int, xp: ModuleType = np) -> Any:
        """Return [batch, 1], a continuous function of the error whose nearest value is the law's.

        A blend with another controller's action therefore departs from the law gradually.
        """
        error = window.readings[:, -1] @ self.error_weights[:, None]
        is_up = window.applied[:, -1, index : index + 1] > self.midpoints
        excess = error - xp.where(is_up, self.down_thresholds, self.up_thresholds)
        outer = xp.minimum(excess[:, :1], 0) + xp.maximum(excess[:, -1:], 0)
        demand = self.midpoints[0] + outer * (self.spacing / self.band)
        if len(self.midpoints) == 1:
            return demand
        gaps = xp.maximum(excess[:, :-1] - excess[:, 1:], _MIN_GAP_FRACTION * self.band)
        return demand + xp.clip(excess[:, :-1] / gaps, 0, 1) @ xp.diff(self.midpoints)[:, None]


class ThermostatFit(NamedTuple):
    law: Thermostat
    is_matched: bool
    description: str


def fit_thermostats(analysis: LogAnalysis) -> dict[int, ThermostatFit]:
    """Return the law of each discrete action by its index, unless a PID explains it instead."""
    task, has_pid = analysis.log.task, analysis.control_law.is_usable
    indices = [i for i, name in enumerate(task.actions) if name in task.discrete_actions]
    fits = {index: _fit_action(analysis.original_log, index) for index in indices}
    return {index: fit for index, fit in fits.items() if fit.is_matched or not has_pid[index]}


def find_confirmed_actions(analysis: LogAnalysis) -> np.ndarray:
    """Return [actions], whether a PID or a thermostat may serve as each one's dial 0."""
    is_confirmed = analysis.control_law.is_usable.copy()
    for index, fit in analysis.compute_once(fit_thermostats).items():
        is_confirmed[index] = fit.is_matched
    return is_confirmed


def _fit_action(log: Log, index: int) -> ThermostatFit:
    """Return the law with the fewest wrong rows, over the pairings and the two directions."""
    task = log.task
    name, signals = [*task.actions][index], np.array([*task.signals])
    values = np.array(task.discrete_actions[name])
    midpoints = (values[1:] + values[:-1]) / 2
    was_up, is_up = (x[:, index, None] > midpoints for x in (log.applied, log.actions))
    has_switched, rows = (was_up != is_up).any(axis=1), np.arange(len(log))
    last_switches = np.maximum.accumulate(np.where(has_switched, rows, -len(log)))
    is_free = rows - np.r_[-len(log), last_switches[:-1]] >= task.dwell_periods[index]
    was_up, is_up, readings = was_up[is_free], is_up[is_free], log.readings[is_free].astype(float)

    pairings = [(x.measurement, x.setpoint) for x in task.loops if x.action == name]
    candidates = []
    for (measurement, setpoint), sign in product(
        pairings or product(task.observations, [*task.setpoints, None]), (1, -1)
    ):
        weights = sign * (1.0 * (signals == setpoint) - (signals == measurement))
        errors = readings @ weights
        fits = np.array(
            [
                [_fit_threshold(errors, now, before == state) for state in (False, True)]
                for before, now in zip(was_up.T, is_up.T, strict=True)
            ]
        )
        candidates.append(
            (fits[..., 1].sum(), fits[..., 0].T, weights, measurement, setpoint, sign)
        )
    error_count, (up, down), weights, measurement, setpoint, sign = min(
        candidates, key=lambda candidate: candidate[0]
    )
    up, down = np.where(np.isnan([up, down]), [down, up], [up, down])  # A state never logged.
    band = max(np.median(up - down), (readings @ weights).std() / 2) or 1.0
    switch_count = (was_up != is_up).sum()
    is_matched = (
        switch_count >= _MIN_SWITCH_COUNT and error_count <= _MAX_ERROR_RATIO * switch_count
    )

    def format_condition(threshold: float, is_rising: bool) -> str:
        level = -sign * threshold + 0.0
        limit = (
            f"{setpoint} {'-+'[int(level >= 0)]} {abs(level):.3g}" if setpoint else f"{level:.4g}"
        )
        return f"{'below' if (sign > 0) == is_rising else 'above'} {limit}"

    stages = "; ".join(
        f"up to {values[i + 1]:g} {format_condition(up[i], True)}, and down to {values[i]:g} "
        f"{format_condition(down[i], False)}"
        for i in range(len(midpoints))
    )
    description = f"{name} switches on {measurement}: {stages}."
    if not is_matched:
        description += (
            f" The log does not confirm this: it misses {error_count:.0f} rows, beside "
            f"{switch_count} switches."
        )
    law = Thermostat(weights, up, down, midpoints, np.array(band), np.diff(values).mean())
    return ThermostatFit(law, bool(is_matched), description)


def _fit_threshold(errors: np.ndarray, is_up: np.ndarray, mask: np.ndarray) -> tuple[float, int]:
    """Return the error above which `is_up` holds in the rows of `mask`, and the rows it misses.

    The threshold is NaN if `mask` selects no row.
    """
    if not mask.any():
        return np.nan, 0
    levels, indices = np.unique(errors[mask].round(6), return_inverse=True)
    up_counts, down_counts = (
        np.r_[0, np.bincount(indices, labels).cumsum()] for labels in (is_up[mask], ~is_up[mask])
    )
    miss_counts = up_counts + down_counts[-1] - down_counts
    margin = np.ptp(errors) or 1
    edges = np.r_[levels[0] - margin, levels, levels[-1] + margin]
    best = miss_counts.argmin()
    return (edges[best] + edges[best + 1]) / 2, int(miss_counts[best])
