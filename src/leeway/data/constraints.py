"""The schema of a task's `[constraints]`: rules that may be violated in a fraction of the rows."""

from functools import cached_property

from pydantic import Field

from leeway.data.formula import Formula
from leeway.data.signals import FrozenModel


class Constraint(FrozenModel):
    """A condition that should hold, and the largest fraction of the rows in which it may not."""

    rule: str
    max_violation_rate: float = Field(default=0.01, ge=0, lt=1)

    @cached_property
    def formula(self) -> Formula:
        return Formula(self.rule)
