"""Recognizes a table that has a row for each signal and a column for each time."""

import re
from collections.abc import Sequence

from leeway.readers.tables.header import Rows

# These are chosen empirically.
_MIN_COLUMN_COUNT, _MIN_COLUMNS_PER_ROW = 30, 2
_MIN_DATA_FRACTION = 0.8  # Of the first row's cells.
_DATA_CELL = re.compile(r"\s*[-+−]?[.,]?\d[\d.,:/ eETZ+-]*")


def is_transposed_row(row: Sequence[str]) -> bool:
    """Return whether a table's first row is a long series of numbers or times, and no header."""
    data_count = sum(bool(_DATA_CELL.fullmatch(cell)) for cell in row)
    return len(row) >= _MIN_COLUMN_COUNT and data_count >= _MIN_DATA_FRACTION * len(row)


def transpose_rows(rows: Rows) -> Rows | None:
    """Return the columns of `rows` if the rows are few and equally long, and else None."""
    rows = [row for row in rows if any(map(str.strip, row))]
    if len(rows) < 2 or len({*map(len, rows)}) > 1:
        return None
    return [*zip(*rows, strict=True)] if len(rows[0]) >= _MIN_COLUMNS_PER_ROW * len(rows) else None
