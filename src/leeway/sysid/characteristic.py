"""Static characteristics: monotone piecewise-linear maps, one for each signal."""

from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.data.log import Log


class Characteristic(NamedTuple):
    """The maps `slope * x + Σ slope_changes * max(x - knots, 0) + offset`.

    With no knots, it is the identity.
    """

    knots: Any  # [signals, knots], ascending.
    slope_changes: Any  # [signals, knots]
    slope: Any  # [signals]
    offset: Any  # [signals]

    @classmethod
    def build_identity(cls, signal_count: int) -> Self:
        no_knots = np.zeros((signal_count, 0))
        return cls(no_knots, no_knots, np.ones(signal_count), np.zeros(signal_count))

    @classmethod
    def from_slopes(cls, knots: np.ndarray, slopes: np.ndarray) -> Self:
        """Build maps that fix their first knot, from positive `slopes`, [signals, knots + 1]."""
        return cls(knots, np.diff(slopes), slopes[:, 0], (1 - slopes[:, 0]) * knots[:, 0])

    @property
    def is_identity(self) -> bool:
        return self.knots.shape[1] == 0

    def get_slopes(self, xp: ModuleType = np) -> Any:
        """Return [signals, knots + 1], the slopes between the knots."""
        return xp.cumsum(xp.column_stack([self.slope, self.slope_changes]), axis=1)

    def apply(self, values: Any, xp: ModuleType = np) -> Any:
        """Map `values` of shape [..., signals]."""
        if self.is_identity:
            return values
        hinges = self.slope_changes * xp.maximum(values[..., None] - self.knots, 0)
        return self.slope * values + self.offset + hinges.sum(axis=-1)

    def shift(self, values: Any, deviations: Any, xp: ModuleType = np) -> Any:
        """Return the values whose images exceed those of `values` by `deviations`."""
        return self.invert(xp).apply(self.apply(values, xp) + deviations, xp)

    def invert(self, xp: ModuleType = np) -> Characteristic:
        """Return the inverse maps."""
        if self.is_identity:
            return self
        slopes = self.get_slopes(xp)
        knots = self.apply(self.knots.T, xp).T
        return Characteristic(knots, xp.diff(1 / slopes), 1 / self.slope, -self.offset / self.slope)


def transform_log(
    log: Log, outputs: list[str], of_outputs: Characteristic, of_actions: Characteristic
) -> Log:
    """Return `log` with the observations named `outputs` and the actions mapped."""
    columns = [[*log.task.observations].index(name) for name in outputs]
    arrays = {name: of_actions.apply(getattr(log, name)) for name in ("actions", "applied")}
    for name in ("readings", "next_readings") * (not of_outputs.is_identity):
        arrays[name] = getattr(log, name).copy()
        arrays[name][:, columns] = of_outputs.apply(arrays[name][:, columns])
    return replace(log, **arrays)
