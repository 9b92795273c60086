"""Rewrites a condition as a conjunction of inequalities, each with a signed margin."""

import ast
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from leeway.data.formula import Formula
from leeway.errors import InputError


class Clause(NamedTuple):
    """The condition `margin >= 0 or exemption`. No controller affects the exemption."""

    margin: Formula
    exemption: Formula | None


def split_clauses(rule: Formula, controlled_names: Collection[str]) -> list[Clause]:
    """Return the clauses that all hold where `rule` does, apart from those on no controlled name.

    Args:
        rule: A condition with no `change`.
        controlled_names: The observations and the actions.

    Raises:
        InputError: If the rule is not such a conjunction.
    """

    def is_controlled(node: ast.expr) -> bool:
        return any(isinstance(x, ast.Name) and x.id in controlled_names for x in ast.walk(node))

    def split_condition(node: ast.expr, is_negated: bool, exemptions: list[str]) -> list[Clause]:
        match node:
            case _ if not is_controlled(node):
                return []
            case ast.UnaryOp(ast.Not(), operand):
                return split_condition(operand, not is_negated, exemptions)
            case ast.BoolOp(connective, operands) if isinstance(connective, ast.And) != is_negated:
                return [x for y in operands for x in split_condition(y, is_negated, exemptions)]
            case ast.BoolOp(_, operands) if sum(map(is_controlled, operands)) == 1:
                others = [
                    f"({'not ' * is_negated}({ast.unparse(x)}))"
                    for x in operands
                    if not is_controlled(x)
                ]
                operand = next(filter(is_controlled, operands))
                return split_condition(operand, is_negated, exemptions + others)
            case ast.Compare(first, [_, _, *_] as operators, others):
                pairs = zip(pairwise([first, *others]), operators, strict=True)
                parts: list[ast.expr] = [ast.Compare(x, [op], [y]) for (x, y), op in pairs]
                return split_condition(ast.BoolOp(ast.And(), parts), is_negated, exemptions)
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], [right]):
                is_less = isinstance(op, ast.Lt | ast.LtE) != is_negated
                exemption = Formula(" or ".join(exemptions)) if exemptions else None
                margins = split_inequality(*((left, right) if is_less else (right, left)))
                return [Clause(Formula(margin), exemption) for margin in margins]
        raise InputError(
            f"'{ast.unparse(node)}' is not a set of limits. Compare observations and actions by "
            "< <= > or >=, and join two such comparisons by `and`"
        )

    def split_inequality(smaller: ast.expr, larger: ast.expr) -> list[str]:
        match smaller, larger:
            case ast.Call(ast.Name("abs"), [x]), _ if is_controlled(smaller):
                pairs = [(x, larger), (ast.UnaryOp(ast.USub(), x), larger)]
            case ast.Call(ast.Name("max"), arguments), _ if is_controlled(smaller):
                pairs = [(x, larger) for x in arguments]
            case _, ast.Call(ast.Name("min"), arguments) if is_controlled(larger):
                pairs = [(smaller, x) for x in arguments]
            case _:
                margin = ast.BinOp(larger, ast.Sub(), smaller)
                return [ast.unparse(margin)] * is_controlled(margin)
        return [margin for pair in pairs for margin in split_inequality(*pair)]

    return split_condition(ast.parse(rule.text, mode="eval").body, False, [])
