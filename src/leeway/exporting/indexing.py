"""The lowering rules of the JAX primitives that select, join or overwrite array elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from leeway.exporting.graph import (
    SPLIT_PART,
    Node,
    Value,
    apply_elementwise,
    apply_operator,
    broadcast_value,
    cast_value,
    concatenate_values,
    is_static,
    make_indices,
    reshape_value,
    take_indices,
    transpose_value,
)


def _replace_size(x: Value, axis: int, size: Any) -> tuple[Any, ...]:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _take_range(x: Value, axis: int, start: Any, stop: Any, step: int = 1) -> Value:
    if (start, stop, step) == (0, x.shape[axis], 1):
        return x
    if not is_static((x.shape[axis],)):
        raise NotImplementedError("along the batch axis")
    return take_indices(x, np.arange(start, stop, step), axis)


def _lower_slice(
    x: Value, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> Value:
    for axis, (start, stop) in enumerate(zip(start_indices, limit_indices, strict=True)):
        x = _take_range(x, axis, start, stop, strides[axis] if strides else 1)
    return x


def _lower_dynamic_slice(x: Value, *starts: Value, slice_sizes: Any, **_: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            if isinstance(start, Node):
                raise NotImplementedError("with a variable offset")
            offset = int(np.clip(start, 0, x.shape[axis] - size))
            x = _take_range(x, axis, offset, offset + size)
    return x


def _lower_reverse(x: Value, *, dimensions: Any, **_: Any) -> Value:
    for axis in dimensions:
        x = _take_range(x, axis, x.shape[axis] - 1, -1, -1)
    return x


def _lower_gather(
    x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Any, result: Any, **_: Any
) -> Value:
    """Lower `lax.gather`. An index out of range is clamped, because ONNX Runtime would raise."""
    numbers, rank = dimension_numbers, len(x.shape)
    indexed_axes, batched_axes = numbers.start_index_map, numbers.operand_batching_dims
    if isinstance(indices, np.ndarray) and indices.ndim == 1:  # Basic indexing.
        starts = dict(zip(indexed_axes, indices, strict=True))
        offsets = [np.asarray(starts.get(axis, 0)) for axis in range(rank)]
        return reshape_value(
            _lower_dynamic_slice(x, *offsets, slice_sizes=slice_sizes), result.shape
        )
    if set(indexed_axes) != set(numbers.collapsed_slice_dims):
        raise NotImplementedError("of several slices")
    other_axes = [axis for axis in range(rank) if axis not in (*batched_axes, *indexed_axes)]
    for axis in other_axes:
        x = _take_range(x, axis, 0, slice_sizes[axis])
    has_one_index = len(indexed_axes) == 1 and not batched_axes
    if has_one_index:
        indices = reshape_value(indices, indices.shape[:-1])
    last_indices = np.asarray([x.shape[axis] - 1 for axis in indexed_axes], indices.dtype)
    indices = apply_elementwise("Max", indices, np.zeros((), indices.dtype))
    indices = apply_elementwise("Min", indices, last_indices.squeeze())

    # The result's axis for each axis that enumerates the indices, and for each of `other_axes`.
    index_targets = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    other_targets = list(numbers.offset_dims)
    if has_one_index:
        axis = indexed_axes[0]
        gathered = take_indices(x, indices, axis)
        targets = [*other_targets[:axis], *index_targets, *other_targets[axis:]]
    else:
        leading = numbers.start_indices_batching_dims
        order = [*leading, *(axis for axis in range(len(indices.shape)) if axis not in leading)]
        operands = (
            transpose_value(x, [*batched_axes, *indexed_axes, *other_axes]),
            cast_value(transpose_value(indices, order), np.int64),
        )
        targets = [*(index_targets[axis] for axis in order[:-1]), *other_targets]
        shape = tuple(result.shape[axis] for axis in targets)
        gathered = apply_operator("GatherND", operands, shape, batch_dims=len(batched_axes))
    return transpose_value(gathered, np.argsort(targets).tolist())


def _lower_scatter(
    operator: str | None,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: Any,
    **_: Any,
) -> Value:
    """Lower `x.at[..., index].set(updates)`, or with `operator`, the update that applies it."""
    if isinstance(indices, Node) or indices.shape != (1,):
        raise NotImplementedError("with anything but one constant index or slice")
    (axis,), start = dimension_numbers.scatter_dims_to_operand_dims, indices.item()
    if dimension_numbers.inserted_window_dims:
        updates = reshape_value(updates, _replace_size(x, axis, 1))
    stop = start + updates.shape[axis]
    if operator:
        updates = apply_elementwise(operator, _take_range(x, axis, start, stop), updates)
    parts = _take_range(x, axis, 0, start), updates, _take_range(x, axis, stop, x.shape[axis])
    return concatenate_values(parts, axis)


def _lower_pad(x: Value, fill: Value, *, padding_config: Any, **_: Any) -> Value:
    for axis, (before, after, interior) in enumerate(padding_config):
        if interior or min(before, after) < 0:
            raise NotImplementedError("with interior or negative padding")
        first, last = (broadcast_value(fill, _replace_size(x, axis, n)) for n in (before, after))
        x = concatenate_values([first, x, last], axis)
    return x


def _lower_split(x: Value, *, axis: int, sizes: Any, **_: Any) -> list[Value]:
    if isinstance(x, np.ndarray):
        return list(np.split(x, np.cumsum(sizes[:-1]), axis))
    split = Node("Split", (x, make_indices(sizes)), (), x.dtype, {"axis": axis})
    return [
        Node(SPLIT_PART, (split,), _replace_size(x, axis, size), x.dtype, {"index": index})
        for index, size in enumerate(sizes)
    ]


def _lower_stack(*parts: Value, axis: int, result: Any, **_: Any) -> Value:
    return concatenate_values(
        [reshape_value(x, _replace_size(result, axis, 1)) for x in parts], axis
    )


def _lower_unstack(x: Value, *, axis: int, **_: Any) -> list[Value]:
    return [take_indices(x, make_indices(index), axis) for index in range(x.shape[axis])]


RULES: dict[str, Callable[..., Value | list[Value]]] = {
    "concatenate": lambda *parts, dimension, **_: concatenate_values(parts, dimension),
    "dynamic_slice": _lower_dynamic_slice,
    "gather": _lower_gather,
    "pad": _lower_pad,
    "rev": _lower_reverse,
    "scatter": partial(_lower_scatter, None),
    "scatter-add": partial(_lower_scatter, "Add"),
    "slice": _lower_slice,
    "split": _lower_split,
    "stack": _lower_stack,
    "tile": lambda x, reps, result, **_: apply_operator(
        "Tile", (x, make_indices(reps)), result.shape
    ),
    "unstack": _lower_unstack,
}
