"""Finite differences of a task's formulas around the log's mean outputs and actions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.data.formula import Formula
from leeway.data.log import Log
from leeway.data.task import Task

_MIN_ACTION_STEP = 0.01  # Of an action's range, for one that barely moved.


@dataclass(frozen=True, eq=False)
class OperatingPoint:
    """The variables of a plan are the outputs and then the actions.

    Attributes:
        log: The rows whose disturbances and setpoints the formulas are evaluated on.
        outputs: The names of the modeled observations.
    """

    log: Log
    outputs: list[str]

    @property
    def task(self) -> Task:
        return self.log.task

    @property
    def names(self) -> list[str]:
        return [*self.outputs, *self.task.actions]

    @cached_property
    def logged_values(self) -> dict[str, np.ndarray]:
        """[rows] for every signal and action."""
        columns = np.hstack([self.log.readings, self.log.actions], dtype=float).T
        return dict(zip([*self.task.signals, *self.task.actions], columns, strict=True))

    @cached_property
    def logged_variables(self) -> np.ndarray:
        """[rows, variables]."""
        return np.column_stack([self.logged_values[name] for name in self.names])

    @cached_property
    def center(self) -> np.ndarray:
        """[variables]."""
        return self.logged_variables.mean(axis=0)

    @cached_property
    def steps(self) -> np.ndarray:
        """[variables], the step of each finite difference: a logged standard deviation."""
        floors = np.r_[np.zeros(len(self.outputs)), self.task.high - self.task.low]
        steps = np.maximum(self.logged_variables.std(axis=0), _MIN_ACTION_STEP * floors)
        return np.where(steps > 0, steps, 1)

    def probe_formula(self, formula: Formula) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Evaluate `formula` in steady state, on every row's disturbances and setpoints.

        Returns:
            Its values with each variable one step above the center, [variables, rows], at the
            center, [rows], and with each one step below.
        """
        count = len(self.names)
        offsets = np.diag(self.steps)
        points = self.center + np.vstack([offsets, np.zeros(count), -offsets])
        values = self.logged_values | dict(zip(self.names, points.T[..., None], strict=True))
        results = np.broadcast_to(formula(values, values), (len(points), len(self.log)))
        return results[:count], results[count], results[count + 1 :]
