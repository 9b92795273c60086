"""The named arrays of a MATLAB, NPZ or HDF5 file as the columns of a table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import polars as pl

from leeway.data.signals import Spellings
from leeway.errors import InputError
from leeway.readers.archives import open_archive
from leeway.readers.tables import limits
from leeway.readers.tables.header import Header

_MAX_COLUMNS = 10_000  # Of one matrix.


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """Return the numeric arrays of an NPZ or HDF5 file. One in a group is named `group.name`."""
    with open_archive(path) as archive:
        if not isinstance(archive, h5py.File):
            limits.check_expanded_size(path, sum(_list_member_sizes(archive)))
            try:
                return {x: y for x, y in archive.items() if np.asarray(y).dtype.kind in "biufU"}
            except ValueError as error:
                raise InputError(
                    f"an array of it is a pickle or is damaged ({error}). Save numeric arrays."
                ) from None
        datasets: dict[str, h5py.Dataset] = {}

        def add_dataset(key: str, item: Any) -> None:
            is_numeric = isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf"
            if is_numeric and item.shape is not None and not (item.external or item.is_virtual):
                datasets[key.replace("/", ".")] = item

        archive.visititems(add_dataset)
        limits.check_expanded_size(path, sum(x.nbytes for x in datasets.values()))
        return {name: np.asarray(x) for name, x in datasets.items()}


def _list_member_sizes(archive: Any) -> list[int]:
    return [member.file_size for member in archive.zip.infolist()]


def build_frame(
    variables: Mapping[str, np.ndarray], requested: Sequence[Spellings]
) -> pl.DataFrame:
    """Return the vectors of one length, and each scalar as a constant column.

    A matrix's column is named `y(:,2)`. The length is that of the `requested` vectors, or else
    the most common one.
    """
    columns = dict(x for name, array in variables.items() for x in _split_array(name, array))
    vectors = {name: len(x) for name, x in columns.items() if len(x) > 1}
    if not vectors:
        raise InputError(
            "it holds no numeric vector. Save one for each signal. For a MATLAB table, timetable "
            'or timeseries, use table2struct(T, "ToScalar", true) or writetable.'
        )
    header = Header([*vectors], 0, 0)
    indices = [header.find_column(tuple(x for x in y if isinstance(x, str))) for y in requested]
    used = {vectors[header.names[i]]: header.names[i] for i in indices if i is not None}
    if len(used) > 1:
        (length, name), (other_length, other_name), *_ = used.items()
        raise InputError(
            f"its variable '{name}' has {length} elements, and '{other_name}' has {other_length}. "
            "Give vectors of one length, or save each with its times in a file of its own."
        )
    length = next(iter(used), Counter(vectors.values()).most_common(1)[0][0])
    scalars = {name: pl.lit(x.item()) for name, x in columns.items() if len(x) == 1}
    frame = pl.DataFrame({name: x for name, x in columns.items() if len(x) == length})
    return frame.with_columns(**scalars)


def _split_array(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield an array as vectors along its longer axis. An array of more dimensions has none."""
    array = np.atleast_1d(np.squeeze(array))
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.ndim == 1:
        yield name, array
    elif array.ndim == 2 and min(array.shape) <= _MAX_COLUMNS:
        is_tall = array.shape[0] >= array.shape[1]
        for i, vector in enumerate(array.T if is_tall else array, start=1):
            yield f"{name}(:,{i})" if is_tall else f"{name}({i},:)", vector
