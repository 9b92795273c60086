"""Reads the structure of a reward formula: its weighted terms, soft limits and tracking errors."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from leeway.data.formula import Formula
from leeway.data.task import Task


def parse_expression(text: str) -> ast.expr:
    return ast.parse(Formula(text).text, mode="eval").body


def split_reward(task: Task) -> dict[str, float]:
    """Return the weight of each term by its formula. The reward is their sum plus a constant."""
    weights: dict[str, float] = defaultdict(float)
    for term, weight in _iterate_terms(parse_expression(task.reward), 1.0):
        weights[ast.unparse(term)] += weight
    return {term: weight for term, weight in weights.items() if weight}


def find_priced_actions(task: Task) -> list[str]:
    """Return the actions whose level, and not only whose `change`, is in a term of the reward."""
    terms = [] if task.reward_column else [*map(Formula, split_reward(task))]
    return [x for x in task.actions if any(x in y.names - y.differenced_names for y in terms)]


def find_target_formulas(task: Task) -> dict[str, str]:
    """Return each observation's target, where that is a formula of disturbances and setpoints.

    For example, `-abs(room - where(hour < 7, 17, 21))` gives `where(hour < 7, 17, 21)` for `room`.
    A target that is one name, or that of an observation with several such errors, is left out.
    """
    targets = defaultdict(set)
    for node in () if task.reward_column else ast.walk(parse_expression(task.reward)):
        match node:
            case ast.Call(ast.Name("abs"), [ast.BinOp(left, ast.Sub(), right)]) | ast.BinOp(
                ast.BinOp(left, ast.Sub(), right), ast.Pow(), ast.Constant(2)
            ):
                for value, target in ((left, right), (right, left)):
                    if isinstance(value, ast.Name) and value.id in task.observations:
                        targets[value.id].add(ast.unparse(target))
    formulas = {name: Formula(*texts) for name, texts in targets.items() if len(texts) == 1}
    return {
        name: x.text
        for name, x in formulas.items()
        if _is_exogenous(x, task) and x.text not in task.signals
    }


def find_soft_limits(task: Task) -> list[str]:
    """Return the conditions on observations under which a one-sided term of the reward is a cost.

    For example, `-10 * max(95.9 - top, 0)` gives `top < 95.9`.
    """
    conditions = []
    for term, weight in split_reward(task).items():
        condition = extract_limit_condition(parse_expression(term))
        if condition and weight < 0 and Formula(condition).names & task.observations.keys():
            conditions.append(condition)
    return [*dict.fromkeys(conditions)]


def find_constant_limits(task: Task, name: str) -> list[float]:
    """Return the numbers with which a constraint or a soft limit compares the signal `name`."""
    return sorted({_evaluate_constant(x) for x in _iterate_limits(task, name) if not _has_names(x)})


def find_varying_limits(task: Task, name: str) -> list[Formula]:
    """Return the limits of the signal `name` that are formulas of disturbances and setpoints."""
    formulas = [Formula(ast.unparse(x)) for x in _iterate_limits(task, name) if _has_names(x)]
    return [x for x in formulas if _is_exogenous(x, task)]


def extract_limit_condition(term: ast.expr) -> str | None:
    """Return the condition under which `term` is positive, if it is one-sided."""
    match term:
        case ast.Compare() | ast.BoolOp():
            return ast.unparse(term)
        case ast.BinOp(base, ast.Pow(), ast.Constant()):
            return extract_limit_condition(base)
        case ast.Call(ast.Name("max"), [excess, ast.Constant(0)] | [ast.Constant(0), excess]):
            match excess:
                case ast.BinOp(limit, ast.Sub(), value) if not _has_names(limit):
                    return ast.unparse(ast.Compare(value, [ast.Lt()], [limit]))
                case ast.BinOp(value, ast.Sub(), limit):
                    return ast.unparse(ast.Compare(value, [ast.Gt()], [limit]))
            return ast.unparse(ast.Compare(excess, [ast.Gt()], [ast.Constant(0)]))
    return None


def find_setpoints(task: Task) -> dict[str, str]:
    """Return each observation's setpoint, from `[[loops]]` and the differences in the reward."""
    pairs = [(loop.measurement, loop.setpoint or "") for loop in task.loops]
    for node in () if task.reward_column else ast.walk(parse_expression(task.reward)):
        match node:
            case ast.BinOp(ast.Name(left), ast.Sub(), ast.Name(right)):
                pairs += [(left, right), (right, left)]
    # The first pair of an observation takes precedence.
    return {x: y for x, y in reversed(pairs) if x in task.observations and y in task.setpoints}


def _is_exogenous(formula: Formula, task: Task) -> bool:
    """Return whether `formula` reads disturbances or setpoints of one row, and nothing else."""
    names = {*task.disturbances, *task.setpoints}
    return set() < formula.names <= names and not formula.differenced_names


def _iterate_limits(task: Task, name: str) -> Iterator[ast.expr]:
    rules = [*(x.rule for x in task.constraints.values()), *find_soft_limits(task)]
    for node in (x for rule in rules for x in ast.walk(parse_expression(rule))):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        for pair in pairwise(sides):
            for value, limit in (pair, pair[::-1]):
                if ast.unparse(value) == name:
                    yield limit


def _iterate_terms(node: ast.expr, weight: float) -> Iterator[tuple[ast.expr, float]]:
    match node:
        case _ if not _has_names(node):
            return
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            yield from _iterate_terms(operand, -weight if isinstance(sign, ast.USub) else weight)
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield from _iterate_terms(left, weight)
            yield from _iterate_terms(right, -weight if isinstance(operator, ast.Sub) else weight)
        case ast.BinOp(left, ast.Mult(), right) if not (_has_names(left) and _has_names(right)):
            term, factor = (left, right) if _has_names(left) else (right, left)
            yield from _iterate_terms(term, weight * _evaluate_constant(factor))
        case ast.BinOp(term, ast.Div(), divisor) if not _has_names(divisor):
            reciprocal = ast.BinOp(ast.Constant(1), ast.Div(), divisor)
            yield from _iterate_terms(term, weight * _evaluate_constant(reciprocal))
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right) if _has_names(left):
            # As in `-0.5 * price * power`, whose constant is part of the left operand.
            ((factor, weight),) = (
                [(left, weight)] if _has_sum(left) else _iterate_terms(left, weight)
            )
            yield ast.BinOp(factor, operator, right), weight
        case _:
            yield node, weight


def _has_names(node: ast.expr) -> bool:
    functions = {x.func for x in ast.walk(node) if isinstance(x, ast.Call)}
    return any(isinstance(x, ast.Name) and x not in functions for x in ast.walk(node))


def _has_sum(node: ast.expr) -> bool:
    return any(isinstance(x, ast.Add | ast.Sub) for x in ast.walk(node))


def _evaluate_constant(node: ast.expr) -> float:
    return float(Formula(ast.unparse(node))({}, {}))
