"""Decides when to retrain, from the prediction error, cost, violations and unfamiliar rows."""

import math
from collections import deque

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.runs.assessment import Assessment
from leeway.serving.prediction_monitor import MIN_BLOCKS, WINDOW_BLOCKS, PredictionMonitor
from leeway.serving.status import MonitorStatus, Row
from leeway.sysid.predictor import BLOCK_PERIODS

# Chosen empirically.
MAX_UNFAMILIAR_SHARE = 0.2
_COST_MARGIN = 0.25  # Of the baseline's magnitude.
_STANDARD_ERRORS = 4


class Monitor:
    """Keeps a mean for each of the last blocks, so its memory is constant."""

    def __init__(self, task: Task, assessment: Assessment | None) -> None:
        self._task = task
        self._logged_cost = -assessment.mean_reward if assessment else None
        predictor = assessment.predictor if assessment else None
        self._predictions = PredictionMonitor(predictor, task) if predictor else None
        self._rows: list[Row] = []
        self._costs, self._plant_costs, self._unfamiliar_shares = (
            deque[float](maxlen=WINDOW_BLOCKS) for _ in range(3)
        )
        self._violation_rates = {
            name: deque[float](maxlen=WINDOW_BLOCKS) for name in task.constraints
        }
        self.status = self._summarize()

    def add_row(self, row: Row, is_continuous: bool) -> None:
        """Add a period. `is_continuous` says that it directly follows the previous one."""
        is_sound = not math.isnan(sum(row.readings)) and row.status != "tripped"
        is_active = row.state == "active"
        if not (is_continuous and is_sound) or (
            self._rows and is_active != (self._rows[0].state == "active")
        ):
            self._rows = []
            if self._predictions:
                self._predictions.start_episode()
        if is_sound:
            self._rows.append(row)
        if len(self._rows) == BLOCK_PERIODS + 2:
            self._evaluate_block(is_active)
            self._rows, self.status = self._rows[-2:], self._summarize()

    def _evaluate_block(self, is_active: bool) -> None:
        """Evaluate the transitions from each row but the first and the last."""
        values = np.array([row.readings for row in self._rows])
        readings, readbacks = np.hsplit(values, [len(self._task.signals)])
        # The plant's loop has answered a row when it is read. Leeway's answer shows in the next.
        actions = readbacks[1:] if is_active else readbacks[:-1]
        if self._predictions:
            self._predictions.add_block(readings[:-1], actions, readbacks[1:])
        window = Window.from_transition(readings[:-2], readings[1:-1], actions[:-1])
        if is_active and self._violation_rates:
            with np.errstate(all="ignore"):
                violations = self._task.detect_violations(window, actions[1:], readings[2:])
            for rates, rate in zip(
                self._violation_rates.values(), violations.mean(axis=0), strict=True
            ):
                rates.append(float(rate))
        if not self._task.reward_column:
            with np.errstate(all="ignore"):
                cost = -float(self._task.compute_rewards(window, actions[1:], readings[2:]).mean())
            if math.isfinite(cost):
                (self._costs if is_active else self._plant_costs).append(cost)
        statuses = [row.status for row in self._rows[1:-1]]
        self._unfamiliar_shares.append(statuses.count("unfamiliar") / BLOCK_PERIODS)

    def _summarize(self) -> MonitorStatus:
        cost, plant_cost, unfamiliar_share = map(
            _compute_mean, (self._costs, self._plant_costs, self._unfamiliar_shares)
        )
        baselines = [x for x in (plant_cost, self._logged_cost) if x is not None]
        error_ratio, response_change, reasons = (
            self._predictions.summarize() if self._predictions else (None, None, [])
        )
        if cost is not None and baselines:
            # Either baseline may be from a calmer time, so the cost has to exceed both.
            baseline = max(baselines)
            if _exceeds_limit(self._costs, baseline + _COST_MARGIN * abs(baseline)):
                reasons.append(f"The cost is {cost:.3g}, and the plant's loop had {baseline:.3g}.")
        for name, rates in self._violation_rates.items():
            max_rate = self._task.constraints[name].max_violation_rate
            if len(rates) >= MIN_BLOCKS and _exceeds_limit(rates, max_rate):
                reasons.append(
                    f"The constraint {name} was violated in {np.mean(rates):.1%} of the recent "
                    f"periods, and its max_violation_rate is {max_rate:g}."
                )
        if unfamiliar_share is not None and unfamiliar_share > MAX_UNFAMILIAR_SHARE:
            reasons.append(f"{unfamiliar_share:.0%} of the recent readings are unfamiliar.")
        baseline_cost = baselines[0] if baselines else None
        figures = error_ratio, response_change, cost, baseline_cost, unfamiliar_share
        return MonitorStatus(*figures, bool(reasons), reasons)


def _exceeds_limit(block_means: deque[float], limit: float) -> bool:
    """Return whether the mean is significantly above `limit`. Each block counts as one sample."""
    standard_error = np.std(block_means, ddof=1) / math.sqrt(len(block_means))
    return bool(np.mean(block_means) > limit + _STANDARD_ERRORS * standard_error)


def _compute_mean(block_means: deque[float]) -> float | None:
    return float(np.mean(block_means)) if len(block_means) >= MIN_BLOCKS else None
