"""Reads and writes named arrays as HDF5 or NPZ files."""

import zipfile
import zlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import h5py
import numpy as np
from numpy.lib.npyio import NpzFile

from leeway.errors import InputError
from leeway.files import open_atomically

_HDF5_SUFFIXES = (".hdf5", ".h5")
ARCHIVE_SUFFIXES = (".npz", *_HDF5_SUFFIXES)
Archive = NpzFile | h5py.File  # Each access to one of its arrays returns a new copy.
MAX_ARRAY_BYTES = 10**10  # Of one array, decompressed. The same as a text table's limit.
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
_PICKLE_HEADERS = [bytes([0x80, protocol]) for protocol in range(2, 6)]
# NumPy parses an array's header as Python source.
_HEADER_ERRORS = TokenError, SyntaxError, OverflowError
_CORRUPTION_ERRORS = (
    OSError,
    EOFError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
    *_HEADER_ERRORS,
)


@contextmanager
def open_archive(path: Path) -> Generator[Mapping[str, Any]]:
    """Yield the file's arrays by name. Each is loaded on access."""
    if path.is_dir():
        raise InputError(f"{path} is a directory, and not a Minari data set. Give the files in it.")
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    is_hdf5 = h5py.is_hdf5(path)
    if not is_hdf5 and not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a complete HDF5 or NPZ file. Copy it again, or save the arrays with "
            "numpy.savez."
        )
    try:
        with (
            path.open("rb") as file,
            h5py.File(path, "r") if is_hdf5 else NpzFile(file, allow_pickle=False) as archive,
        ):
            _check_array_sizes(path, archive)
            yield archive
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None


def refuse_pickle(path: Path) -> None:
    """Raise `InputError` if the file's suffix or first bytes are those of a pickle."""
    with path.open("rb") as file:
        has_protocol_header = file.read(2) in _PICKLE_HEADERS
    if has_protocol_header or path.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            "it is a pickle, which is never loaded because that can run any code. Load it yourself "
            "if you trust it, and save it with DataFrame.to_parquet or numpy.savez."
        )


def _check_array_sizes(path: Path, archive: Archive) -> None:
    """Refuse an array over MAX_ARRAY_BYTES by its declared size, before it is decompressed."""
    if isinstance(archive, NpzFile):
        sizes = {x.filename: x.file_size for x in archive.zip.infolist()} if archive.zip else {}
    else:
        sizes = {name: x.nbytes for name, x in archive.items() if isinstance(x, h5py.Dataset)}
    for name, size in sizes.items():
        if size > MAX_ARRAY_BYTES:
            raise InputError(
                f"{path}: the array '{name}' is over {MAX_ARRAY_BYTES // 10**6:,} MB when "
                "decompressed. Save fewer rows."
            )


def check_destination(path: Path) -> None:
    """Raise `InputError` unless `path` is a new file with an archive's suffix."""
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        raise InputError(f"{path} must end in .npz, .hdf5 or .h5.")
    if path.exists():
        raise InputError(f"{path} exists and is never overwritten. Choose another name.")


def write_archive(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically to a new file, in the format that its suffix names."""
    check_destination(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        if path.suffix.lower() in _HDF5_SUFFIXES:
            with h5py.File(file, "w") as archive:
                archive.update(arrays)
        else:
            np.savez(file, **arrays)
