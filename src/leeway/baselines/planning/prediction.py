"""Maps a window and a preview to the data of the planner's quadratic program, in NumPy or JAX."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.planning.horizon import Horizon
from leeway.baselines.planning.limits import Limits
from leeway.data.clock import advance_clock
from leeway.data.formula import Formula
from leeway.data.preview import get_preview_layout
from leeway.data.task import Task
from leeway.data.window import Window


@dataclass(frozen=True, eq=False)
class PlanForm:
    """The structure of a planner, which holds no fitted array.

    Attributes:
        horizon: The time grid.
        limits: The constraints.
        variable_names: The outputs and then the actions.
        reward: Without the penalties that are among `limits`.
        target_formulas: By output, the targets that are formulas of disturbances and setpoints.
    """

    horizon: Horizon
    limits: Limits
    variable_names: list[str]
    reward: Formula
    target_formulas: dict[str, Formula]

    @property
    def task(self) -> Task:
        return self.horizon.task

    @property
    def point_count(self) -> int:
        return self.horizon.points.shape[1]

    @property
    def feature_edges(self) -> np.ndarray:
        """Where the features' tracking gradient, economic gradient and margins end."""
        count = len(self.horizon.block_starts)
        return np.cumsum([count, count, len(self.limits.clauses) * self.point_count])

    @cached_property
    def future_indices(self) -> np.ndarray:
        """[lookahead + 1, signals], indices into the present readings joined with the preview."""
        signal_count = len(self.task.signals)
        indices = np.tile(np.arange(signal_count), (self.horizon.lookahead + 1, 1))
        for index, (column, lead) in enumerate(zip(*get_preview_layout(self.task), strict=True)):
            indices[lead:, column] = signal_count + index
        return indices

    @cached_property
    def span_indices(self) -> np.ndarray:
        """[clauses, points, width], the leads whose tightest limit applies at each point."""
        first, last = np.minimum(self.horizon.point_spans, self.horizon.lookahead)[..., None]
        leads = np.minimum(first + np.arange((last - first).max(initial=0) + 1), last)
        return leads[self.limits.direction_indices]


class Predictor(NamedTuple):
    """The features of a plan, which are affine in the window's outputs and applied actions.

    They are the cost's two gradients at no move, and then each clause's margin at each point with
    no move. The last axis of each matrix is theirs.

    Attributes:
        signals: Maps a window to the channels of `law`.
        law: The part from the window's increments and errors.
        center: [outputs + actions], the operating point of the linearizations.
        level_gains: [outputs + actions, ...], on the latest values' deviations from `center`.
        preview_gains: [preview size, ...], on the previews' deviations from the present values.
        target_gains: [(lookahead + 1) * outputs, ...], on the targets' deviations. None if no
            target is previewed or a formula.
        cost_probes: [outputs + actions, probes, 1], the points at which the reward is evaluated.
            None if no cost depends on a disturbance or a setpoint.
        cost_gains: [probes * (lookahead + 1), ...], on those rewards.
        offset: The constant part.
    """

    signals: LoopSignals
    law: LinearLaw
    center: Any
    level_gains: Any
    preview_gains: Any
    target_gains: Any
    cost_probes: Any
    cost_gains: Any
    offset: Any

    def compute_features(
        self, form: PlanForm, window: Window, preview: Any, xp: ModuleType = np
    ) -> Any:
        """Return [batch, features]. `preview` is [batch, preview size], or None if that is 0."""
        task, signals, present = form.task, self.signals, window.readings[:, -1]
        batch_size, lead_count = present.shape[0], form.horizon.lookahead + 1
        levels = xp.concatenate([present @ signals.output_selection, window.applied[:, -1]], axis=1)
        features = self.law(signals(window, xp)) + (levels - self.center) @ self.level_gains
        known = present
        if task.previews:
            features += (preview - present[:, get_preview_layout(task)[0]]) @ self.preview_gains
            known = xp.concatenate([present, preview], axis=1)

        # Each has shape [batch, 1, leads].
        future = {
            name: known[:, form.future_indices[None, :, i]] for i, name in enumerate(task.signals)
        }
        for name, clock in task.clocks.items():
            seconds = np.arange(lead_count) * (task.period or 0)
            future[name] = advance_clock(future[name], seconds[None, None], clock, xp)
        if self.target_gains is not None:
            targets = signals.targets(known[:, form.future_indices], xp)
            deviations = targets - targets[:, :1]
            for name, formula in form.target_formulas.items():
                is_output = np.array(form.variable_names[: targets.shape[2]]) == name
                exact = formula(future, {}, xp)[:, 0, :, None] - targets[:, :1]
                deviations = xp.where(is_output, exact, deviations)
            features += deviations.reshape(batch_size, -1) @ self.target_gains
        if self.cost_probes is not None:
            values = future | dict(zip(form.variable_names, self.cost_probes, strict=True))
            rewards = form.reward(values, values, xp)
            above, below = xp.split(rewards, 2, axis=1)
            features += (below - above).reshape(batch_size, -1) @ self.cost_gains
        if form.limits.clauses:
            features += self._compute_margins(form, future, batch_size, xp)
        return features + self.offset

    def _compute_margins(
        self, form: PlanForm, future: dict[str, Any], batch_size: Any, xp: ModuleType
    ) -> Any:
        """Return the features' part from the margins at `center`."""
        values = future | dict(zip(form.variable_names, self.center, strict=True))
        parts = [xp.zeros((batch_size, int(form.feature_edges[1])))]
        for margin, leads in zip(
            form.limits.compute_margins(values, xp), form.span_indices, strict=True
        ):
            is_constant = xp.ndim(margin) == 0
            tightest = margin if is_constant else margin[:, 0][:, leads].min(axis=2)
            parts.append(xp.broadcast_to(tightest, (batch_size, len(leads))))
        return xp.concatenate(parts, axis=1)
