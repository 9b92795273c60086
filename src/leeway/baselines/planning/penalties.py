"""Finds the limits that a reward states as penalties, such as `-5 * max(20 - temperature, 0)`."""

import ast
from typing import NamedTuple, Self

import numpy as np

from leeway.baselines.planning.limits import Limits
from leeway.baselines.planning.probing import OperatingPoint
from leeway.data.constraints import Constraint
from leeway.data.formula import Formula


class Penalties(NamedTuple):
    """A reward, split into limits on the outputs and the rest.

    Attributes:
        rules: By a name that no constraint has, the condition under which each penalty is 0.
        remaining_reward: With 0 in place of each.
    """

    rules: dict[str, str]
    remaining_reward: str

    @classmethod
    def from_reward(cls, point: OperatingPoint) -> Self:
        """Take each `max(x, 0)` and `min(x, 0)` that lowers the reward and is a linear limit."""
        rules, reward, values = (
            {},
            ast.unparse(ast.parse(Formula(point.task.reward).text)),
            point.logged_values,
        )
        for node in ast.walk(ast.parse(reward)):
            match node:
                case ast.Call(
                    ast.Name("max" | "min" as function), [x, ast.Constant(0)] | [ast.Constant(0), x]
                ):
                    call, is_max = ast.unparse(node), function == "max"
                case _:
                    continue
            name, rule = f"reward: {call}", f"{ast.unparse(x)} {'<=' if is_max else '>='} 0"
            inactive, active = (
                Formula(reward.replace(call, f"({value})"))(values, values)
                for value in (0, 1 if is_max else -1)
            )
            if (
                np.mean(active - inactive) < 0
                and Formula(rule).names & {*point.outputs}
                and name in Limits.from_task(point, {name: Constraint(rule=rule)}).names
            ):
                rules[name], reward = rule, reward.replace(call, "(0)")
        return cls(rules, reward)
