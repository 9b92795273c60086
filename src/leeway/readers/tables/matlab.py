"""Reads the variables of a MATLAB file, of version 7.3 or earlier."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import matlab

from leeway.errors import InputError
from leeway.readers.tables import limits

_HEADER_BYTES, _COMPRESSED_ELEMENT = 128, 15  # From MathWorks' "MAT-File Format", version 5.
_MAX_OBJECT_COUNT, _MAX_DEPTH = 100_000, 16  # Of a version 7.3 file, whose references may cycle.


def read_matlab(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays by their MATLAB expression, such as `run.temp`, `runs(2).u` or `c{1}`."""
    limits.check_file_size(path, limits.MAX_EXPANDED_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):
            variables = _read_version_7_3(path) if h5py.is_hdf5(path) else _read_version_5(path)
            return dict(x for name, value in variables.items() for x in _flatten_value(name, value))
    except InputError:
        raise
    except Exception as error:  # SciPy's parser raises a dozen types for a damaged file.
        raise InputError(
            f"it cannot be parsed as a MATLAB file ({str(error).rstrip('.')}). Save it again."
        ) from None


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays in `value`, which is nested as `loadmat` with `simplify_cells` nests it."""
    if isinstance(value, dict):
        for field, item in value.items():
            yield from _flatten_value(f"{name}.{field}", item)
    elif isinstance(value, list) and all(isinstance(x, dict) for x in value):  # A struct array.
        if all(np.isscalar(x) for record in value for x in record.values()):  # One for each row.
            fields = {field: np.array([x[field] for x in value]) for field in value[0]}
            yield from _flatten_value(name, fields)
        else:
            for i, item in enumerate(value, start=1):
                yield from _flatten_value(f"{name}({i})", item)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        items = value if isinstance(value, list) else value.ravel("F")  # A cell array.
        if all(isinstance(x, str) for x in items):
            yield name, np.array(items, str)
        else:
            for i, item in enumerate(items, start=1):
                yield from _flatten_value(f"{name}{{{i}}}", item)
    elif (array := np.asarray(value)).dtype.kind in "biuf" or (
        array.dtype.kind == "U" and array.ndim == 1
    ):
        yield name, array


def _read_version_5(path: Path) -> dict[str, Any]:
    limits.check_expanded_size(path, _sum_variable_sizes(path))
    variables = matlab.loadmat(path, simplify_cells=True, spmatrix=False)
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _sum_variable_sizes(path: Path) -> int:
    """Return the bytes that the compressed variables declare, without expanding them."""
    total = 0
    with path.open("rb") as file:
        byte_order = ">" if file.read(_HEADER_BYTES).endswith(b"MI") else "<"
        tag = struct.Struct(f"{byte_order}II")
        while len(content := file.read(tag.size)) == tag.size:
            (kind, size), start = tag.unpack(content), file.tell()
            if kind == _COMPRESSED_ELEMENT:
                total += tag.unpack(zlib.decompressobj().decompress(file.read(1024), tag.size))[1]
            file.seek(start + max(size, _HEADER_BYTES // 16))
    return total


def _read_version_7_3(path: Path) -> dict[str, Any]:
    byte_count = object_count = 0

    def read_item(item: Any, depth: int) -> Any:
        nonlocal byte_count, object_count
        if (object_count := object_count + 1) > _MAX_OBJECT_COUNT or depth > _MAX_DEPTH:
            raise InputError(
                f"it has over {_MAX_OBJECT_COUNT:,} arrays, or over {_MAX_DEPTH} levels of them. "
                "Save one vector for each signal."
            )
        if {"MATLAB_empty", "MATLAB_object_decode", "MATLAB_sparse"} & {*item.attrs}:
            return None
        if isinstance(item, h5py.Group):
            names = [x for x in item if isinstance(item.get(x, getlink=True), h5py.HardLink)]
            fields = {x: read_item(item[x], depth + 1) for x in names if not x.startswith("#")}
            # Each field of a struct array is a list of references with no class.
            if depth and fields and all(_is_struct_field(item[x]) for x in fields):
                return [
                    dict(zip(fields, x, strict=True)) for x in zip(*fields.values(), strict=True)
                ]
            return fields
        if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
            return None
        limits.check_expanded_size(path, byte_count := byte_count + item.nbytes)
        array = np.asarray(item)
        if h5py.check_ref_dtype(item.dtype):
            return [read_item(item.file[x], depth + 1) for x in array.ravel()]
        if item.attrs.get("MATLAB_class") in (b"char", "char"):
            lines = ["".join(map(chr, row)) for row in np.atleast_2d(array).T]
            return lines[0] if len(lines) == 1 else lines
        return array.item() if array.size == 1 else array.T  # MATLAB is column-major.

    with h5py.File(path, "r") as file:
        return read_item(file, 0)


def _is_struct_field(item: Any) -> bool:
    is_references = isinstance(item, h5py.Dataset) and h5py.check_ref_dtype(item.dtype)
    return bool(is_references) and "MATLAB_class" not in item.attrs
