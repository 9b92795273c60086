"""Peephole rewrites that merge neighboring nodes or replace a slow operator with a faster one.

Each keeps the function up to float32 rounding. On one row, a node's dispatch overhead in ONNX
Runtime exceeds the cost of its arithmetic.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leeway.exporting.graph import (
    INPUT,
    SPLIT_PART,
    Node,
    Value,
    apply_operator,
    get_constant_key,
    is_static,
    make_indices,
    sort_nodes,
    take_indices,
)

_MAX_DIAGONAL_WIDTH = 32  # Columns up to which a diagonal Gemm costs less than a Mul and an Add.
_MAX_GATHERED_INDICES = 8  # Consecutive indices up to which a Gather costs less than a Slice.
_MIN_EXPANDED_ROWS = 16  # Window rows from which an Expand costs less than a broadcasting Where.
_ELEMENTWISE_OPERATORS = {
    *("Abs", "Add", "Div", "Max", "Min", "Mul", "Sub", "Where"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or"),
}


def simplify_graph(
    inputs: Sequence[Node], outputs: Sequence[Value], optional_inputs: Sequence[Node] = ()
) -> list[Node]:
    """Return distinct nodes, ready for `build_model`, that compute `outputs`.

    Args:
        inputs: The graph's inputs. The first one gives the batch size.
        outputs: The graph's outputs.
        optional_inputs: The inputs that may have one row, whatever the batch size is.
    """
    previous_nodes = None
    while (nodes := sort_nodes(outputs)) != previous_nodes:
        simplifier = _Simplifier(nodes, outputs, optional_inputs)
        outputs, previous_nodes = _rewrite_nodes(outputs, simplifier.simplify_node), nodes
    outputs = _rewrite_nodes(outputs, lambda node: _adapt_to_runtime(node, inputs[0]))
    return [
        value
        if isinstance(value, Node)
        and value.operator not in (INPUT, SPLIT_PART)
        and sum(value is other for other in outputs) == 1
        else Node("Identity", (value,), value.shape, value.dtype)
        for value in outputs
    ]


def _rewrite_nodes(outputs: Sequence[Value], rewrite: Callable[[Node], Value]) -> list[Value]:
    """Replace each node, in place and inputs first, by its rewrite. Merge identical nodes."""
    replacements: dict[Node, Value] = {}
    unique_nodes: dict[Any, Value] = {}

    def get_replacement(value: Value) -> Value:
        return replacements[value] if isinstance(value, Node) else value

    for node in sort_nodes(outputs):
        node.inputs = tuple(map(get_replacement, node.inputs))
        input_keys = [x if isinstance(x, Node) else get_constant_key(x) for x in node.inputs]
        key = node.operator, node.shape, *input_keys, *node.attributes.items()
        if key not in unique_nodes:
            unique_nodes[key] = rewrite(node)
        replacements[node] = unique_nodes[key]
    return [get_replacement(value) for value in outputs]


class _Simplifier:
    """One pass of rewrites, with the use counts from before the pass."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Value], optional_inputs: Sequence[Node]
    ) -> None:
        uses = [*outputs, *(value for node in nodes for value in node.inputs)]
        self._use_counts = Counter(value for value in uses if isinstance(value, Node))
        self._single_row_nodes = {*optional_inputs}  # These may have one row in a larger batch.
        for node in nodes:
            sources = [value for value in node.inputs if isinstance(value, Node)]
            if sources and self._single_row_nodes.issuperset(sources):
                self._single_row_nodes.add(node)

    def simplify_node(self, node: Node) -> Value:
        is_commutative = node.operator in ("Add", "Mul", "Min", "Max")
        for candidate in [node, *[replace(node, inputs=node.inputs[::-1])] * is_commutative]:
            for rewrite in (
                _fold_lookups,
                _simplify_selection,
                _simplify_arithmetic,
                self._fuse_product,
            ):
                if (result := rewrite(candidate)) is not None:
                    return result
        return node

    def _fuse_product(self, node: Node) -> Value | None:
        """Merge `node` into its first input, if that is a matrix product with no other use."""
        if len(node.shape) != 2 or not node.inputs or not isinstance(first := node.inputs[0], Node):
            return None
        if self._use_counts[first] != 1:
            return None

        def make_gemm(*operands: Value) -> Node:
            return Node("Gemm", operands, node.shape, node.dtype)

        # Only the addend of a Gemm broadcasts.
        has_full_shape = first.shape == node.shape and (
            first not in self._single_row_nodes or isinstance(node.inputs[-1], np.ndarray)
        )
        match node.operator, first, *node.inputs[1:]:
            case "Add", Node("Gemm", (x, weight)), addend if has_full_shape:
                return make_gemm(x, weight, addend)
            case "Sub", Node("Gemm", (x, weight)), np.ndarray() as shift if has_full_shape:
                return make_gemm(x, weight, np.asarray(-shift))
            case "Mul", Node("Gemm", (x, *terms)), np.ndarray() as factor if (
                has_full_shape and factor.shape[:-1] in ((), (1,)) and _are_constant(terms)
            ):
                return make_gemm(x, *(np.asarray(term * factor) for term in terms))
            case "Gemm", Node("Gemm", (x, np.ndarray() as inner)), np.ndarray() as outer, *rest if (
                outer.shape[1] <= outer.shape[0]
            ):
                return make_gemm(x, inner @ outer, *rest)
            case "Add", Node(
                "Mul", (x, np.ndarray() as factor) | (np.ndarray() as factor, x)
            ), y if (
                has_full_shape
                and x.shape == node.shape
                and node.dtype == np.float32
                and factor.shape[:-1] in ((), (1,))
                and is_static(node.shape[1:])
                and node.shape[1] <= _MAX_DIAGONAL_WIDTH
            ):
                return make_gemm(x, np.eye(node.shape[1], dtype=np.float32) * factor, y)
        return None


def _are_constant(values: Sequence[Value]) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)


def _is_scalar(value: Value, number: Any = None) -> bool:
    """Return whether `value` is a float32 scalar constant, equal to `number` if that is given."""
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype == np.float32
    return is_scalar and (number is None or bool(value == number))


def _simplify_arithmetic(node: Node) -> Value | None:
    def make_node(operator: str, *inputs: Value, **attributes: Any) -> Node:
        return Node(operator, inputs, node.shape, node.dtype, attributes)

    match node.operator, *node.inputs:
        case "Add" | "Sub", x, zero if _is_scalar(zero, 0):
            return x
        case "Mul" | "Div", x, one if _is_scalar(one, 1):
            return x
        case "Max", x, zero if _is_scalar(zero, 0):
            return make_node("Relu", x)
        case "Min", Node("Relu", (x,)), high if _is_scalar(high):
            return make_node("Clip", x, np.zeros((), np.float32), high)
        case "Min", Node("Max", (x, np.ndarray() as low) | (np.ndarray() as low, x)), high if (
            _is_scalar(low) and _is_scalar(high)
        ):
            return make_node("Clip", x, low, high)
        case "Clip", Node("Clip", (_, *inner_bounds)) as x, *bounds if inner_bounds == bounds:
            return x
        case "Clip", Node("Sub", (np.ndarray() as offset, x)), low, high if (
            _is_scalar(offset) and _is_scalar(low, 0) and _is_scalar(high, 1)
        ):
            return make_node("HardSigmoid", x, alpha=-1.0, beta=offset.item())
        case "Where", Node("Greater", (compared, threshold)), x, zero if (
            compared is x and _is_scalar(threshold, 0) and _is_scalar(zero, 0)
        ):
            return make_node("ThresholdedRelu", x, alpha=0.0)  # Both map NaN to 0.
        case "Gemm", Node(
            "Concat", (x, Node("Expand", (np.ndarray() as fill,))), attributes={"axis": 1}
        ), np.ndarray() as weight, *rest if not fill.any():
            return make_node("Gemm", x, weight[: x.shape[1]], *rest)
        case "Where", _, if_true, if_false if if_true is if_false and if_true.shape == node.shape:
            return if_true
        case "Where", Node("Not", (condition,)), if_true, if_false:
            return make_node("Where", condition, if_false, if_true)
    return None


def _fold_lookups(node: Node) -> Value | None:
    """Turn a function of scalars and of table lookups at one index into a single lookup."""
    operands, indices = [], set()
    for position, value in enumerate(node.inputs):
        is_table = node.operator == "Gather" and position == 0
        match value:
            case Node("Gather", (np.ndarray(ndim=1) as table, Node() as index)) if not is_table:
                operands.append(table)
                indices.add((index, len(table)))
            case np.ndarray() if value.ndim == (1 if is_table else 0):
                operands.append(value)
            case _:
                return None
    if len(indices) != 1 or node.operator not in {*_ELEMENTWISE_OPERATORS, "Gather"}:
        return None
    ((index, size),) = indices
    table = apply_operator(node.operator, operands, (size,), node.dtype, **node.attributes)
    return take_indices(table, index, 0)


def _simplify_selection(node: Node) -> Value | None:
    match node:
        case Node("Reshape", (Node("Gather", (x, np.ndarray() as indices)) as gather, _)):
            axis = gather.attributes["axis"]
            stop = len(node.shape) - len(x.shape[axis + 1 :])
            if (
                stop >= axis
                and node.shape[:axis] == x.shape[:axis]
                and node.shape[stop:] == x.shape[axis + 1 :]
            ):
                return take_indices(x, indices.reshape(node.shape[axis:stop]), axis)
        case Node("Gather", (Node("Gather", (x, np.ndarray() as inner)) as gather, outer)):
            axis = gather.attributes["axis"]
            if 0 <= (inner_axis := node.attributes["axis"] - axis) < inner.ndim:
                return take_indices(x, take_indices(inner, outer, inner_axis), axis)
    return None


def _adapt_to_runtime(node: Node, first_input: Node) -> Value:
    """Return the form of `node` that ONNX Runtime runs, or runs fastest."""
    is_window = len(node.shape) == 3 and is_static(node.shape[1:])
    match node:
        case Node("Expand", (x,)):
            batch_size = Node("Shape", (first_input,), (1,), np.dtype(np.int64), {"end": 1})
            x_shape = (1,) * (len(node.shape) - len(x.shape)) + x.shape
            sizes: list[Value] = []
            for size, x_size in zip(node.shape, x_shape, strict=True):
                if x_size != 1 or is_static((size,)):
                    sizes.append(make_indices([size if x_size == 1 else 1]))
                else:
                    multiple = make_indices([size // first_input.shape[0]])
                    sizes.append(apply_operator("Mul", (batch_size, multiple), (1,)))
            return replace(node, inputs=(x, apply_operator("Concat", sizes, (len(sizes),), axis=0)))
        case Node("Gather", (x, np.ndarray(ndim=1) as indices)) if (
            len(indices) > _MAX_GATHERED_INDICES and (np.diff(indices) == 1).all()
        ):
            bounds = indices[0], indices[-1] + 1, node.attributes["axis"]
            return apply_operator("Slice", (x, *(make_indices([n]) for n in bounds)), node.shape)
        # ONNX Runtime loops over a broadcast axis outside its vectorized kernel, so both cases
        # repeat an operand over the rows of a window.
        case Node("Where", shape=(_, row_count, width)) if (
            is_window and row_count >= _MIN_EXPANDED_ROWS
        ):
            node.inputs = tuple(
                Node("Expand", (x, make_indices([row_count, width])), node.shape, x.dtype)
                if isinstance(x, Node) and x.shape[1:] == (1, width)
                else x
                for x in node.inputs
            )
        case _ if is_window and node.operator in _ELEMENTWISE_OPERATORS - {"Where"}:
            node.inputs = tuple(
                np.broadcast_to(x, (1, *node.shape[1:]))
                if isinstance(x, np.ndarray) and x.size > 1 and x.shape[:-2] in ((), (1,))
                else x
                for x in node.inputs
            )
    return node
