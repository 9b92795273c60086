"""Reward, failure and validity formulas, evaluated by walking their syntax tree.

The text is parsed with `ast` and checked against an allowlist. It is never executed.
"""

import ast
import re
import unicodedata
from collections.abc import Mapping
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np

from leeway.errors import InputError, build_unknown_name_error

MAX_LENGTH = 10_000  # Characters.
MAX_DEPTH = 250  # Levels of the syntax tree.
_MAX_EXACT_INTEGER = 2**53  # Above it, float64 rounds neighboring integers to one value.

# Each maps to the function of that name in NumPy and in jax.numpy.
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.And: "logical_and",
    ast.Or: "logical_or",
}
_UNARY_FUNCTIONS = ("abs", "cos", "exp", "log", "sin", "sqrt", "tanh")
_MIN_MAX_FUNCTIONS = {"min": "minimum", "max": "maximum"}
FUNCTIONS = (*_UNARY_FUNCTIONS, *_MIN_MAX_FUNCTIONS, "change", "clip", "where")


def normalize_label(text: str) -> str:
    """Return the form in which a formula's text and a table's cell are compared."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def _quote_long_integer(node: ast.expr) -> None:
    """Turn an integer that float64 cannot hold, such as a serial number, into text, in place."""
    if (
        isinstance(node, ast.Constant)
        and isinstance(node.value, int)
        and _MAX_EXACT_INTEGER <= node.value < 1e300
    ):
        node.value = str(node.value)


class Formula:
    """An expression over named arrays. A truth value is 1 or 0, so it can enter arithmetic."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(
                f"The formula has {len(text)} characters, and the limit is {MAX_LENGTH}. Shorten "
                "it."
            )
        self.text = re.sub(r"\s", " ", text).strip()
        self.names: set[str] = set()
        self.differenced_names: set[str] = (
            set()
        )  # Names under change(), which need the previous row.
        self.text_names: set[str] = set()  # Names compared with text.
        # The numeric code of each of those texts. The caller passes a text column as these codes.
        self.codes: dict[str, float] = {}
        self.text_comparisons: dict[tuple[str, str], str] = {}  # (name, label) -> text as written.
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "too deeply nested")
            raise InputError(
                f"The formula '{text}' cannot be parsed: {cause}. Correct its syntax."
            ) from None
        self._check_node(self._tree, depth=0)

    @property
    def is_condition(self) -> bool:
        """Whether the outermost operation is a comparison, `and`, `or` or `not`."""
        match self._tree:
            case ast.UnaryOp(ast.Not()) | ast.BoolOp() | ast.Compare():
                return True
        return False

    def __call__(
        self, values: Mapping[str, Any], previous_values: Mapping[str, Any], xp: ModuleType = np
    ) -> Any:
        """Evaluate the formula element by element.

        Args:
            values: An array of shape [rows] for each of `names`.
            previous_values: The values one row earlier, for each of `differenced_names`.
            xp: The array namespace: NumPy or jax.numpy.

        Returns:
            An array of shape [rows], or a scalar if the formula is constant.
        """
        return self._evaluate(values, previous_values, xp, as_boolean=False)

    def evaluate_condition(
        self, values: Mapping[str, Any], previous_values: Mapping[str, Any], xp: ModuleType = np
    ) -> Any:
        """Return a boolean mask of where the formula is nonzero. See `__call__` for arguments."""
        return self._evaluate(values, previous_values, xp, as_boolean=True)

    def _evaluate(
        self,
        values: Mapping[str, Any],
        previous_values: Mapping[str, Any],
        xp: ModuleType,
        as_boolean: bool,
    ) -> Any:
        def evaluate_boolean(node: ast.expr) -> Any:
            match node:
                case ast.UnaryOp(ast.Not(), operand):
                    return xp.logical_not(evaluate_boolean(operand))
                case ast.BoolOp(connective, operands):
                    return reduce(
                        getattr(xp, _OPERATORS[type(connective)]), map(evaluate_boolean, operands)
                    )
                case ast.Compare(first, comparisons, others):
                    sides = [evaluate_number(side) for side in (first, *others)]
                    pairwise_results = (
                        getattr(xp, _OPERATORS[type(comparison)])(*sides[i : i + 2])
                        for i, comparison in enumerate(comparisons)
                    )
                    return reduce(xp.logical_and, pairwise_results)
            return xp.not_equal(evaluate_number(node), 0)

        def evaluate_number(node: ast.expr) -> Any:
            match node:
                case ast.UnaryOp(ast.Not()) | ast.BoolOp() | ast.Compare():
                    return xp.where(evaluate_boolean(node), 1.0, 0.0)
                case ast.Constant(str(text)):
                    return self.codes[normalize_label(text)]
                case ast.Constant(int(value) | float(value)):
                    return float(value)
                case ast.Name(name):
                    return values[name]
                case ast.UnaryOp(sign, operand):
                    return (
                        -evaluate_number(operand)
                        if isinstance(sign, ast.USub)
                        else evaluate_number(operand)
                    )
                case ast.BinOp(left, operator, right):
                    return getattr(xp, _OPERATORS[type(operator)])(
                        evaluate_number(left), evaluate_number(right)
                    )
                case ast.Call(ast.Name("change"), [ast.Name(name)]):
                    return values[name] - previous_values[name]
                case ast.Call(ast.Name("where"), [condition, if_true, if_false]):
                    return xp.where(
                        evaluate_boolean(condition),
                        evaluate_number(if_true),
                        evaluate_number(if_false),
                    )
                case ast.Call(ast.Name("min" | "max" as function), arguments):
                    return reduce(
                        getattr(xp, _MIN_MAX_FUNCTIONS[function]), map(evaluate_number, arguments)
                    )
                case ast.Call(ast.Name(function), arguments):
                    return getattr(xp, function)(*map(evaluate_number, arguments))
            raise AssertionError(f"unchecked syntax: {ast.dump(node)}")

        # Callers find and report non-finite results, with their row.
        with np.errstate(all="ignore"):
            return (evaluate_boolean if as_boolean else evaluate_number)(self._tree)

    def _check_node(self, node: ast.expr, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(
                f"The formula nests or chains more than {MAX_DEPTH} operations. Simplify it."
            )
        match node:
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                _quote_long_integer(left)
                _quote_long_integer(right)
        for operand in self._validate_and_list_operands(node):
            self._check_node(operand, depth + 1)

    def _validate_and_list_operands(self, node: ast.expr) -> list[ast.expr]:
        """Check that `node` is allowed, record its names, and return its unchecked operands."""
        match node:
            case ast.Constant(int(value) | float(value)) if abs(value) < 1e300:
                return []
            case ast.Name(name):
                self.names.add(name)
                return []
            case ast.Compare(
                ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(str(text))]
            ) | ast.Compare(ast.Constant(str(text)), [ast.Eq() | ast.NotEq()], [ast.Name(name)]):
                self.codes.setdefault(normalize_label(text), float(len(self.codes)))
                self.text_comparisons[name, normalize_label(text)] = text
                self.text_names.add(name)
                return [ast.Name(name)]
            case ast.UnaryOp(ast.Not() | ast.USub() | ast.UAdd(), operand):
                return [operand]
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return [left, right]
            case ast.BoolOp(_, operands):
                return operands
            case ast.Compare(first, operators, others) if all(
                type(x) in _OPERATORS for x in operators
            ):
                return [first, *others]
            case ast.Call(ast.Name(function), arguments, []):
                self._check_call(function, arguments)
                return arguments
        raise InputError(
            f"'{ast.get_source_segment(self.text, node)}' is not allowed in a formula. Use "
            f"+ - * / **, comparisons, and, or, not, and the functions {', '.join(FUNCTIONS)}."
        )

    def _check_call(self, function: str, arguments: list[ast.expr]) -> None:
        match function, arguments:
            case "change", [ast.Name(name)]:
                self.differenced_names.add(name)
            case "change", _:
                raise InputError("change() takes the name of one signal.")
            case ("clip" | "where", [_, _, _]) | ("min" | "max", [_, _, *_]):
                pass
            case _, [_] if function in _UNARY_FUNCTIONS:
                pass
            case _ if function in FUNCTIONS:
                raise InputError(f"{function}() does not take {len(arguments)} argument(s).")
            case _:
                raise build_unknown_name_error("function", function, FUNCTIONS)
