"""A task's constraints as bounds on linear combinations of the outputs and the actions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np

from leeway.baselines.planning.probing import OperatingPoint
from leeway.data.clauses import Clause, split_clauses
from leeway.data.constraints import Constraint
from leeway.errors import InputError

# In logged standard deviations. The margin of an exempt clause, which no plan reaches.
EXEMPT_MARGIN = 1e3
# The largest error of a margin's linearization, relative to its linear part. Chosen empirically.
_MAX_NONLINEARITY = 0.5
_MAX_BACKOFF = 10.0  # Logged standard deviations. Chosen empirically.
_PARALLEL_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Limits:
    """The clauses of the constraints. Margins are in standard deviations of the logged ones.

    Attributes:
        names: Of the constraints that have clauses.
        violation_rates: [constraints], the permitted ones.
        clauses: Of all constraints.
        constraint_indices: [clauses].
        scales: [clauses], the standard deviation of each margin's controlled part.
        normals: [clauses, outputs + actions], the gradients of the scaled margins.
    """

    names: list[str]
    violation_rates: np.ndarray
    clauses: list[Clause]
    constraint_indices: np.ndarray
    scales: np.ndarray
    normals: np.ndarray

    @classmethod
    def from_task(cls, point: OperatingPoint, implied: dict[str, Constraint]) -> Self:
        """Linearize the task's constraints at `point`.

        Args:
            point: The logged operating point.
            implied: By name, constraints beyond the task's. One of an unsuitable form is left out.

        Raises:
            InputError: If a constraint has no linear approximation.
        """
        task, names, rates, parts = point.task, [], [], []
        for name, constraint in (task.constraints | implied).items():
            if constraint.formula.differenced_names:
                continue  # A rule on a change is met by the tuning alone.
            try:
                clauses = split_clauses(constraint.formula, point.names)
                parts += [(x, len(rates), *_linearize_clause(x, point)) for x in clauses]
            except InputError as error:
                if name in implied:
                    continue
                raise InputError(f"constraints.{name}: {error}.") from None
            if clauses:
                names.append(name)
                rates.append(constraint.max_violation_rate)
        clauses, indices, scales, normals = zip(*parts, strict=True) if parts else [()] * 4
        return cls(
            names,
            np.array(rates),
            [*clauses],
            np.array(indices, int),
            np.array(scales),
            np.reshape(normals, (len(parts), len(point.names))),
        )

    @cached_property
    def _parallel_clauses(self) -> tuple[np.ndarray, np.ndarray]:
        """Return [clauses] each: the first clause with a parallel normal, and the relative sign."""
        normals, signs = self.normals, np.array([1, -1])[:, None, None, None]
        is_parallel = np.isclose(normals[:, None], signs * normals, _PARALLEL_TOLERANCE, 0).all(-1)
        first = np.array([row.argmax() for row in is_parallel.any(axis=0)], int)
        return first, np.where(is_parallel[0, np.arange(len(first)), first], 1, -1)

    @property
    def directions(self) -> np.ndarray:
        """[directions, outputs + actions]. The two sides of a band share one."""
        return self.normals[np.unique(self._parallel_clauses[0])]

    @property
    def direction_indices(self) -> np.ndarray:
        """[clauses]."""
        return np.unique(self._parallel_clauses[0], return_inverse=True)[1]

    @property
    def signs(self) -> np.ndarray:
        """[clauses], 1 for a lower bound on its direction and -1 for an upper one."""
        return self._parallel_clauses[1]

    def compute_margins(self, values: Mapping[str, Any], xp: ModuleType = np) -> list[Any]:
        """Return each clause's scaled margin, which is negative where it is violated.

        Args:
            values: Arrays that broadcast against each other, for the names in the clauses.
            xp: The array namespace.
        """
        margins = []
        for (margin, exemption), scale in zip(self.clauses, self.scales.tolist(), strict=True):
            scaled = margin(values, {}, xp) / scale
            if exemption:
                scaled = xp.where(
                    exemption.evaluate_condition(values, {}, xp), EXEMPT_MARGIN, scaled
                )
            margins.append(scaled)
        return margins

    def compute_least_margins(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return [constraints, rows], each one's least margin on `values`, each [rows]."""
        margins = np.full((len(self.names), len(next(iter(values.values())))), np.inf)
        for index, margin in zip(
            self.constraint_indices, self.compute_margins(values), strict=True
        ):
            margins[index] = np.minimum(margins[index], margin)
        return margins

    def compute_max_backoffs(
        self, values: Mapping[str, np.ndarray], cap: float = _MAX_BACKOFF
    ) -> np.ndarray:
        """Return [constraints], the back-offs, up to `cap`, at which a band's two sides meet."""
        margins, backoffs = self.compute_margins(values), np.full(len(self.names), cap)
        is_parallel = self.direction_indices[:, None] == self.direction_indices
        for i, j in np.argwhere(is_parallel & (self.signs[:, None] != self.signs)):
            index = self.constraint_indices[i]
            backoffs[index] = np.clip(np.min(margins[i] + margins[j]) / 2, 0, backoffs[index])
        return backoffs


def _linearize_clause(clause: Clause, point: OperatingPoint) -> tuple[float, np.ndarray]:
    """Return the margin's scale, and its mean gradient in that scale."""
    above, center, below = point.probe_formula(clause.margin)
    gradient = (above - below).mean(axis=1) / (2 * point.steps)
    linear = (point.logged_variables - point.center) @ gradient
    error = clause.margin(point.logged_values, {}) - center - linear
    scale = float(linear.std() or abs(gradient) @ point.steps)
    if not error.std() < _MAX_NONLINEARITY * scale:
        raise InputError(
            f"the margin {clause.margin.text} is far from linear in the observations and the "
            "actions on the logged rows. State the rule as limits on them"
        )
    return scale, gradient / scale
