"""Translates a traced JAX function into ONNX operators, one primitive at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from leeway.errors import LeewayError
from leeway.exporting import indexing
from leeway.exporting.graph import (
    INPUT,
    Node,
    Value,
    apply_elementwise,
    apply_operator,
    broadcast_value,
    cast_value,
    make_indices,
    reshape_value,
    take_indices,
    transpose_value,
)

_ARITHMETIC_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "and", "ceil", "cos", "div", "exp", "floor")},
    **{name: name.title() for name in ("log", "max", "min", "mul", "neg", "not", "or", "sign")},
    **{name: name.title() for name in ("atanh", "sin", "sqrt", "sub", "tanh", "xor")},
    "logistic": "Sigmoid",
}
_COMPARISON_OPERATORS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTION_OPERATORS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_sum": "ReduceSum",
}
_CALL_PRIMITIVES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # The body's parameter name.


def lower_function(
    function: Callable[..., Any], row_shapes: Mapping[str, tuple[int, ...]]
) -> tuple[list[Node], list[Value]]:
    """Trace `function` at a symbolic batch size, and return its graph's inputs and outputs.

    Args:
        function: Maps float32 arrays with a leading batch axis to a tuple of arrays.
        row_shapes: The shape of each argument without the batch axis, by its name in the graph.
    """
    (batch_size,) = jax.export.symbolic_shape("batch")
    inputs = [
        Node(INPUT, (), (batch_size, *shape), np.dtype(np.float32), {"name": name})
        for name, shape in row_shapes.items()
    ]
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
    return inputs, _lower_jaxpr(jaxpr, inputs)


def _lower_jaxpr(jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        values[variable] = np.asarray(constant, variable.aval.dtype)  # ty: ignore[missing-attribute]

    def read_value(atom: Any) -> Value:
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in _find_live_equations(jaxpr):
        results = _lower_equation(equation, [read_value(atom) for atom in equation.invars])
        results = results if isinstance(results, list) else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [read_value(atom) for atom in jaxpr.outvars]


def _find_live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations that the outputs depend on. Others may use any primitive."""
    live_ids, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _lower_equation(equation: JaxprEqn, operands: list[Value]) -> Value | list[Value]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALL_PRIMITIVES:
        return _lower_jaxpr(parameters[_CALL_PRIMITIVES[name]], operands)
    if name in _ARITHMETIC_OPERATORS:
        return apply_elementwise(_ARITHMETIC_OPERATORS[name], *operands)
    if name in _COMPARISON_OPERATORS:
        return apply_elementwise(_COMPARISON_OPERATORS[name], *operands, dtype=bool)
    if "_prim" in parameters:  # A primitive that JAX defines as a class, such as SearchSorted.
        name, parameters = type(parameters["_prim"]).__name__, parameters["_prim"].params
    try:
        if name not in _RULES:
            raise NotImplementedError
        return _RULES[name](*operands, **{**parameters, "result": equation.outvars[0].aval})
    except NotImplementedError as error:
        raise LeewayError(
            f"The policy uses the JAX primitive {' '.join((name, *error.args))}, which has no ONNX "
            "lowering. Use other operations, or add a rule to leeway.exporting.lowering."
        ) from None


def _lower_select(condition: Value, *cases: Value, **_: Any) -> Value:
    if condition.dtype != bool:
        raise NotImplementedError("with an integer selector")
    if cases[0].dtype == bool:  # ONNX Runtime has no `Where` of booleans.
        return cast_value(_lower_select(condition, *(cast_value(x, np.int32) for x in cases)), bool)
    return apply_elementwise("Where", condition, cases[1], cases[0], dtype=cases[0].dtype)


def _lower_not_equal(left: Value, right: Value, **_: Any) -> Value:
    return apply_elementwise("Not", apply_elementwise("Equal", left, right, dtype=bool))


def _lower_is_finite(x: Value, **_: Any) -> Value:
    infinity = np.asarray(np.inf, x.dtype)
    return apply_elementwise("Less", apply_elementwise("Abs", x), infinity, dtype=bool)


def _lower_power(base: Value, exponent: Value, **_: Any) -> Value:
    return apply_elementwise("Pow", base, cast_value(exponent, base.dtype))


def _add_constant(x: Value, constant: float) -> Value:
    return apply_elementwise("Add", x, np.asarray(constant, x.dtype))


def _lower_round(x: Value, *, rounding_method: int, **_: Any) -> Value:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise NotImplementedError("with ties away from zero")
    return apply_elementwise("Round", x)


def _lower_reduction(operator: str, x: Value, *, axes: Any, result: Any, **_: Any) -> Value:
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape_value(x, result.shape)
    return apply_operator(operator, (x, make_indices(axes)), result.shape, keepdims=0)


def _lower_argument_reduction(
    operator: str, x: Value, *, axes: Any, result: Any, **_: Any
) -> Value:
    indices = apply_operator(operator, [x], result.shape, np.int64, axis=axes[0], keepdims=0)
    return cast_value(indices, result.dtype)


def _lower_cumulative_sum(x: Value, *, axis: int, reverse: bool, **_: Any) -> Value:
    return apply_operator("CumSum", (x, make_indices(axis)), x.shape, reverse=int(reverse))


def _lower_dot(
    left: Value, right: Value, *, dimension_numbers: Any, result: Any, **_: Any
) -> Value:
    left, right = cast_value(left, result.dtype), cast_value(right, result.dtype)
    (left_summed, right_summed), (left_batched, right_batched) = dimension_numbers
    left_free, right_free = (
        [axis for axis in range(len(operand.shape)) if axis not in (*summed, *batched)]
        for operand, summed, batched in zip((left, right), *dimension_numbers, strict=True)
    )
    operands = []
    for operand, groups in (
        (left, (left_batched, left_free, left_summed)),
        (right, (right_batched, right_summed, right_free)),
    ):
        sizes = tuple(math.prod(operand.shape[axis] for axis in group) for group in groups)
        transposed = transpose_value(operand, [axis for group in groups for axis in group])
        operands.append(reshape_value(transposed, sizes if left_batched else sizes[1:]))
    shape = (*operands[0].shape[:-1], operands[1].shape[-1])
    product = apply_operator("MatMul" if left_batched else "Gemm", operands, shape)
    return reshape_value(product, result.shape)


def _lower_search(table: Value, query: Value, *, side: str, result: Any, **_: Any) -> Value:
    """Count the entries of the sorted `table` that precede each element of `query`."""
    if len(table.shape) != 1:
        raise NotImplementedError("with a batch of tables")
    operator = "GreaterOrEqual" if side == "right" else "Greater"
    column = reshape_value(query, (*query.shape, 1))
    precedes = cast_value(apply_elementwise(operator, column, table, dtype=bool), result.dtype)
    count = _lower_reduction("ReduceSum", precedes, axes=[len(query.shape)], result=result)
    # As a table lookup, the result absorbs the index arithmetic that `jnp.interp` applies to it.
    return take_indices(np.arange(table.shape[0] + 1, dtype=result.dtype), count, 0)


def _lower_loop(*operands: Value, jaxpr: Jaxpr, length: int, ft_in: Any, **_: Any) -> list[Value]:
    """Unroll a `fori_loop`, or a `scan` that has only a carry."""
    constant_count, carry_count, scanned_count = (len(part) for part in ft_in.unpack())
    if scanned_count or len(jaxpr.outvars) != carry_count:
        raise NotImplementedError("with scanned inputs or outputs")
    carry = list(operands[constant_count:])
    for _iteration in range(length):
        carry = _lower_jaxpr(jaxpr, [*operands[:constant_count], *carry])
    return carry


def _lower_broadcast(x: Value, *, broadcast_dimensions: Any, result: Any, **_: Any) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned_shape = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
    return broadcast_value(reshape_value(x, aligned_shape), result.shape)


def _lower_iota(*, dimension: int, result: Any, **_: Any) -> Value:
    if jax.export.is_symbolic_dim(result.shape[dimension]):
        raise NotImplementedError("along the batch axis")
    indices = np.arange(result.shape[dimension], dtype=result.dtype)
    return _lower_broadcast(indices, broadcast_dimensions=[dimension], result=result)


def _lower_reshape(x: Value, *, result: Any, **parameters: Any) -> Value:
    if parameters["dimensions"] is not None:
        x = transpose_value(x, parameters["dimensions"])
    return reshape_value(x, result.shape)


# A rule takes the operands, the primitive's parameters and `result`, the first result's type.
_RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **{name: partial(_lower_reduction, x) for name, x in _REDUCTION_OPERATORS.items()},
    **dict.fromkeys(("copy", "device_put", "stage", "stop_gradient"), lambda x, **_: x),
    **indexing.RULES,
    "SearchSorted": _lower_search,
    "argmax": partial(_lower_argument_reduction, "ArgMax"),
    "argmin": partial(_lower_argument_reduction, "ArgMin"),
    "broadcast_in_dim": _lower_broadcast,
    "convert_element_type": lambda x, result, **_: cast_value(x, result.dtype),
    "cumsum": _lower_cumulative_sum,
    "dot_general": _lower_dot,
    "expm1": lambda x, **_: _add_constant(apply_elementwise("Exp", x), -1),
    "integer_pow": lambda x, y, **_: _lower_power(x, np.asarray(y)),
    "iota": _lower_iota,
    "is_finite": _lower_is_finite,
    "log1p": lambda x, **_: apply_elementwise("Log", _add_constant(x, 1)),
    "ne": _lower_not_equal,
    "pow": _lower_power,
    "reshape": _lower_reshape,
    "round": _lower_round,
    "rsqrt": lambda x, **_: _lower_power(x, np.asarray(-0.5)),
    "scan": _lower_loop,
    "select_n": _lower_select,
    "square": lambda x, **_: apply_elementwise("Mul", x, x),
    "squeeze": lambda x, result, **_: reshape_value(x, result.shape),
    "transpose": lambda x, permutation, **_: transpose_value(x, permutation),
}
