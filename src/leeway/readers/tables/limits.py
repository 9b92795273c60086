"""Size limits of tables, which bound the time and memory spent on any file."""

from pathlib import Path

from leeway.errors import InputError

MAX_ROWS = 20_000_000  # Of a wide table, and of the tags that a task reads from a long one.
MAX_LONG_ROWS = 250_000_000
MAX_TAGS = 100_000
MAX_RESAMPLED_CELLS = 200_000_000  # 8 bytes each, for the value and the index of its sample.
MAX_TEXT_BYTES = 10**10
MAX_TRANSPOSED_BYTES = 5 * 10**7  # As Python strings, its cells take about 10 times as much.
MAX_WORKBOOK_BYTES = 10**8
MAX_WORKBOOK_CELLS = 50_000_000  # calamine allocates 32 bytes for each: 1.6 GB.
MAX_EXPANDED_BYTES = 10**9  # A few seconds of decompression.
MAX_COMPRESSION_RATIO = 200  # Plant logs compress 3 to 30 times.
_RATIO_EXEMPT_BYTES = 10**8  # Expanded. So little is quick to read at any ratio.


def check_row_count(row_count: int, is_long: bool = False) -> None:
    if row_count > (max_rows := MAX_LONG_ROWS if is_long else MAX_ROWS):
        raise InputError(f"it has over {max_rows:,} rows. Export a shorter span.")


def check_tag_count(tag_count: int) -> None:
    if tag_count > MAX_TAGS:
        raise InputError(f"it has over {MAX_TAGS:,} tags. Export only those that the task reads.")


def check_grid_size(row_count: float, signal_count: int, period: float) -> None:
    if row_count > (max_rows := min(MAX_ROWS, MAX_RESAMPLED_CELLS // signal_count)):
        raise InputError(
            f"at a period of {period:g} s it has over {max_rows:,} rows. Give the task a longer "
            "period, or export a shorter span."
        )


def check_file_size(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"it is over {max_bytes // 10**6:,} MB. Export a shorter span, or as Parquet."
        )


def check_expanded_size(path: Path, expanded_bytes: int) -> None:
    """Refuse the compressed file at `path` if `expanded_bytes` exceeds its limit."""
    ratio_limit = max(MAX_COMPRESSION_RATIO * path.stat().st_size, _RATIO_EXEMPT_BYTES)
    if expanded_bytes > (max_bytes := min(ratio_limit, MAX_EXPANDED_BYTES)):
        raise InputError(
            f"it expands to over {max_bytes // 10**6:,} MB, the limit for a compressed file of its "
            "size. Give the table as an uncompressed CSV file, or as Parquet."
        )
