"""A small expression graph of ONNX operators, and its serialization.

A value is a `Node` or, if it is constant, a NumPy array. A shape has at most one symbolic
dimension, which is a multiple of the batch size.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from leeway.runtime.controller import open_session

OPSET = 21
IR_VERSION = 10
# Operators that ONNX does not have: a graph input, and one result of a `Split`.
INPUT, SPLIT_PART = "Input", "SplitPart"

type Shape = tuple[Any, ...]
type Value = Node | np.ndarray


@dataclass(eq=False, repr=False)
class Node:
    """An operator and its result."""

    operator: str
    inputs: tuple[Value, ...]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = field(default_factory=dict)


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, Integral) for size in shape)


def apply_operator(
    operator: str,
    inputs: Iterable[Value],
    shape: Shape,
    dtype: DTypeLike | None = None,
    **attributes: Any,
) -> Value:
    """Return the operator's node, or its result if every input is constant.

    Args:
        operator: The name of an ONNX operator.
        inputs: Its operands.
        shape: The shape of its result.
        dtype: The type of its result. The default is that of the first operand.
        attributes: Its ONNX attributes.
    """
    inputs = tuple(inputs)
    node = Node(operator, inputs, tuple(shape), np.dtype(dtype or inputs[0].dtype), attributes)
    if any(isinstance(value, Node) for value in inputs):
        return node
    model = build_model([], {"result": node}).SerializeToString()
    return open_session(model, f"A constant {operator}").run(None, {})[0]


def apply_elementwise(
    operator: str, *operands: Value, dtype: DTypeLike | None = None, **attributes: Any
) -> Value:
    """Apply an operator that broadcasts, without materializing any operand's broadcast."""
    compact = [_strip_broadcast(operand) for operand in operands]
    result = apply_operator(operator, compact, _broadcast_shapes(compact), dtype, **attributes)
    return broadcast_value(result, _broadcast_shapes(operands))


def cast_value(value: Value, dtype: DTypeLike) -> Value:
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    if value.dtype == dtype:
        return value
    return apply_elementwise("Cast", value, dtype=dtype, to=_get_element_type(dtype))


def broadcast_value(value: Value, shape: Shape) -> Value:
    if value.shape == tuple(shape):
        return value
    if isinstance(value, np.ndarray) and is_static(shape):
        return np.broadcast_to(value, shape)
    return Node("Expand", (_strip_broadcast(value),), tuple(shape), value.dtype)


def reshape_value(value: Value, shape: Shape) -> Value:
    if isinstance(value, np.ndarray):
        return value.reshape(shape)
    if value.operator == "Reshape":
        value = value.inputs[0]
    if value.shape == tuple(shape):
        return value
    sizes = make_indices([size if isinstance(size, Integral) else -1 for size in shape])
    return Node("Reshape", (value, sizes), tuple(shape), value.dtype)


def transpose_value(value: Value, axes: Sequence[int]) -> Value:
    if isinstance(value, np.ndarray):
        return value.transpose(axes)
    shape = tuple(value.shape[axis] for axis in axes)
    long_axes = [axis for axis in axes if value.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return reshape_value(value, shape)
    return Node("Transpose", (value,), shape, value.dtype, {"perm": tuple(map(int, axes))})


def take_indices(value: Value, indices: Value, axis: int) -> Value:
    """Return `numpy.take(value, indices, axis)`."""
    if isinstance(value, np.ndarray) and isinstance(indices, np.ndarray):
        return np.asarray(value.take(indices, axis))
    shape = (*value.shape[:axis], *indices.shape, *value.shape[axis + 1 :])
    return Node("Gather", (value, indices), shape, value.dtype, {"axis": axis})


def concatenate_values(values: Sequence[Value], axis: int) -> Value:
    parts = [value for value in values if value.shape[axis] != 0] or values[:1]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return parts[0] if len(parts) == 1 else apply_operator("Concat", parts, (*shape,), axis=axis)


def make_indices(integers: ArrayLike) -> np.ndarray:
    return np.asarray(integers, np.int64)


def sort_nodes(outputs: Iterable[Value]) -> list[Node]:
    """Return the nodes on which `outputs` depend, each after its inputs."""
    dependencies: dict[Node, list[Node]] = {}
    pending = [value for value in outputs if isinstance(value, Node)]
    while pending:
        if (node := pending.pop()) not in dependencies:
            dependencies[node] = [value for value in node.inputs if isinstance(value, Node)]
            pending += dependencies[node]
    return list(TopologicalSorter(dependencies).static_order())


def get_constant_key(constant: np.ndarray) -> tuple[Any, ...]:
    """Return a hashable value that is equal for identical constants."""
    return constant.dtype, constant.shape, constant.tobytes()


def build_model(inputs: Sequence[Node], outputs: Mapping[str, Node]) -> onnx.ModelProto:
    """Return the ONNX model that computes `outputs`, which must be distinct operator nodes."""
    nodes = sort_nodes(outputs.values())
    names = {node: f"v{index}" for index, node in enumerate(nodes)}
    names |= {node: node.attributes["name"] for node in inputs}
    names |= {node: name for name, node in outputs.items()}
    constants: dict[Any, onnx.TensorProto] = {}

    def get_name(value: Value) -> str:
        if isinstance(value, np.ndarray):
            if (key := get_constant_key(value)) not in constants:
                constants[key] = numpy_helper.from_array(value, f"c{len(constants)}")
            return constants[key].name
        if value.operator == SPLIT_PART:
            return f"{get_name(value.inputs[0])}_{value.attributes['index']}"
        return names[value]

    def describe_port(node: Node) -> onnx.ValueInfoProto:
        shape = [int(size) if isinstance(size, Integral) else str(size) for size in node.shape]
        return helper.make_tensor_value_info(names[node], _get_element_type(node.dtype), shape)

    operators = [
        helper.make_node(
            node.operator,
            [get_name(value) for value in node.inputs],
            [f"{names[node]}_{index}" for index in range(node.inputs[1].shape[0])]
            if node.operator == "Split"
            else [names[node]],
            **node.attributes,
        )
        for node in nodes
        if node.operator not in (INPUT, SPLIT_PART)
    ]
    ports = [[describe_port(node) for node in group] for group in (inputs, outputs.values())]
    graph = helper.make_graph(operators, "controller", ports[0], ports[1], [*constants.values()])
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _strip_broadcast(value: Value) -> Value:
    """Return a value, as small as is known, that broadcasts to `value`."""
    if isinstance(value, Node):
        return value.inputs[0] if value.operator == "Expand" else value
    is_uniform = value.size and (value == value.flat[0]).all()
    return np.asarray(value.flat[0]) if is_uniform else value


def _broadcast_shapes(values: Sequence[Value]) -> Shape:
    axes = zip_longest(*(reversed(value.shape) for value in values), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]
