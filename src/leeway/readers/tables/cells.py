"""The parsed cells of one column or tag, and the rows that they lie in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.errors import InputError
from leeway.readers.precision import CastSummary
from leeway.readers.tables.header import Header
from leeway.readers.tables.numbers import (
    NumberFormat,
    fill_truth_words,
    mark_empty_cells,
    mark_malformed_numbers,
    strip_cells,
)
from leeway.readers.tables.time_column import Times

_MAX_EXAMPLE_LABELS = 8  # Of a text column, kept for messages.
_LABEL_CODE_COUNT = 2**20  # Exact in float32.


@dataclass(frozen=True)
class Cells:
    """Each array has shape [rows]. They are in NumPy, because Polars would not release them."""

    values: np.ndarray  # NaN where a cell is empty or bad.
    is_empty: np.ndarray  # No value was stored, as opposed to a bad one.
    is_word: np.ndarray  # ON, OFF and the like.
    cast: CastSummary = CastSummary()  # noqa: RUF009
    labels: frozenset[str] = frozenset()  # As in `Log.labels`.

    @classmethod
    def concatenate(cls, parts: Sequence[Cells]) -> Cells:
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([x.values for x in parts])
        is_empty, is_word = (  # The pages of an untouched array of zeros take no memory.
            np.concatenate(masks) if any(x.any() for x in masks) else np.zeros(len(values), bool)
            for masks in ([x.is_empty for x in parts], [x.is_word for x in parts])
        )
        exact, low, high = zip(*(x.cast for x in parts), strict=True)
        labels = frozenset(label for x in parts for label in x.labels)
        return cls(values, is_empty, is_word, CastSummary(all(exact), min(low), max(high)), labels)

    def take(self, indices: np.ndarray | slice) -> Cells:
        arrays = {x: getattr(self, x)[indices] for x in ("values", "is_empty", "is_word")}
        return replace(self, **arrays)


class RowIndex(NamedTuple):
    """Where cells lie. The columns of a wide table share one."""

    rows: np.ndarray  # [rows] The row numbers, as a text editor counts them.
    times: Times | None
    episodes: pl.Series | None

    def take(self, indices: np.ndarray | slice) -> RowIndex:
        return RowIndex(
            self.rows[indices],
            None if self.times is None else self.times.take(indices),
            None if self.episodes is None else self.episodes[indices],
        )


class ParsedColumn(NamedTuple):
    index: RowIndex
    cells: Cells
    label: str  # For messages: "column 'Level'" or "tag 'LT1'".


class ParsedTable(NamedTuple):
    """The requested columns that one file has."""

    header: Header  # The names of all its columns, or of all its tags.
    columns: dict[str, ParsedColumn]  # By the key of the request.
    is_wide: bool


class NumberCells(NamedTuple):
    """A column of cells between its two parsing steps."""

    texts: pl.Series
    numbers: pl.Series  # Null where a cell is no number.
    values: pl.Series  # As `numbers`, with truth words as 1 and 0, and without NaN.
    number_format: NumberFormat

    @classmethod
    def parse(cls, texts: pl.Series, number_format: NumberFormat) -> NumberCells:
        numbers = number_format.parse_cells(texts)
        return cls(texts, numbers, fill_truth_words(texts, numbers).fill_nan(None), number_format)

    def require_well_formed(self, is_data: pl.Series, rows: pl.Series, label: str) -> None:
        """Refuse a cell of a data row that has digits, and is neither a number nor a status."""
        if not (is_malformed := is_data & mark_malformed_numbers(self.texts, self.values)).any():
            return
        text, (mark, unit) = str(self.texts.filter(is_malformed)[0]), self.number_format
        remedy = "Leave a plain number there, or nothing."
        if unit:
            remedy = f"Give it in '{unit}' like the others, or export plain numbers."
        elif not text.strip("0123456789.,+- ") and "," in f"{text}{mark}":
            remedy = 'Correct it, or add decimal = "," or "." to the task.'
        raise InputError(
            f"row {rows.filter(is_malformed)[0]}, {label}: '{text[:40]}' is not an unambiguous "
            f"number. {remedy}"
        )

    def to_cells(self, is_precise: bool) -> Cells:
        values = self.values.to_numpy()
        is_empty = is_word = np.zeros(len(values), bool)
        if self.values.has_nulls():
            is_empty = mark_empty_cells(self.texts, self.values).to_numpy()
        if self.values.null_count() < self.numbers.null_count():
            is_word = (self.numbers.is_null() & self.values.is_not_null()).to_numpy()
        # A float32 source stays so, and `valid` then finds its 0.1 equal to 0.1.
        dtype = np.float64 if is_precise and self.texts.dtype != pl.Float32 else np.float32
        with np.errstate(over="ignore"):
            return Cells(values.astype(dtype), is_empty, is_word, CastSummary().add_values(values))


def encode_labels(texts: pl.Series, codes: Mapping[str, float], is_data: pl.Series) -> Cells:
    """Return each cell's code in a formula or, for any other text, a negative hash."""
    labels = normalize_labels(texts)
    seen = labels.filter(is_data).unique().drop_nulls().sort()
    other_codes = -1.0 - (labels.hash() % _LABEL_CODE_COUNT).cast(pl.Float64)
    values = labels.replace_strict(codes, default=None, return_dtype=pl.Float64)
    return Cells(
        values.fill_null(other_codes).to_numpy(writable=True),
        labels.is_null().to_numpy(),
        np.zeros(len(texts), bool),
        labels=frozenset([*seen.head(_MAX_EXAMPLE_LABELS), *seen.filter(seen.is_in([*codes]))]),
    )


def select_labels(labels: frozenset[str], codes: Mapping[str, float]) -> frozenset[str]:
    """Return the labels that a formula tests for, and a few others."""
    return frozenset(sorted(labels)[:_MAX_EXAMPLE_LABELS]) | (labels & codes.keys())


def normalize_labels(texts: pl.Series) -> pl.Series:
    """As `formula.normalize_label`. A frame's batch 7.0 is batch 7."""
    labels = strip_cells(texts).str.normalize("NFKC").str.to_lowercase()
    return labels.str.replace(r"^(\d+)\.0$", "$1")
