"""Opens text, workbook, Parquet and data frame tables as one kind of lazy frame."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import charset_normalizer
import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from leeway.data.signals import Spellings
from leeway.errors import InputError
from leeway.readers.archives import ARCHIVE_SUFFIXES, refuse_pickle
from leeway.readers.tables import limits
from leeway.readers.tables.compression import COMPRESSED_SUFFIXES, decompress_table
from leeway.readers.tables.frames import convert_frame
from leeway.readers.tables.header import Header, find_header
from leeway.readers.tables.numbers import strip_cells
from leeway.readers.tables.repeated_headers import align_rows
from leeway.readers.tables.transposed import is_transposed_row, transpose_rows
from leeway.readers.tables.variables import build_frame, read_archive
from leeway.readers.tables.workbook_extent import check_workbook_size

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_HEAD_CHARACTERS, _HEAD_ROWS = 2**20, 200  # The header is searched for within both.
_MAX_ENCODING_BYTES = 25 * 10**7  # A file that is ASCII so far is read as UTF-8.
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # The bytes alone tell these apart.
_CODE_PAGES = "cp1250", "cp1251", "cp1253", "cp1254", "cp1257", "cp932", "gbk", "cp949", "cp950"
_SEPARATORS = "\t;|,"  # In order of precedence: the rarest in ordinary text first.
_WHITESPACE_SEPARATORS = r"\s{2,}|\t", r"\s+"
ROW, EXTRA_CELLS = "row", "surplus"
SAMPLE_ROWS = 5000  # Rows from which the layout and the number and time formats are detected.
_BATCH_ROWS = 200_000


class RawTable(NamedTuple):
    header: Header
    # The columns, named by their index from 0. `ROW` is the row number as an editor counts it. In a
    # text table, `EXTRA_CELLS` is the first cell beyond the header's columns.
    cells: pl.LazyFrame
    separator: str | None = None
    time_index: int | None = None  # The column that holds a pandas frame's time index.
    row_count: int = 0  # If it is known without a scan.

    def read_sample(self) -> pl.DataFrame:
        return self.cells.head(SAMPLE_ROWS).collect()

    def iterate_batches(self, columns: list[str] | None, is_long: bool) -> Iterator[pl.DataFrame]:
        """Yield an empty batch, and then all rows of `columns`, or of every column if None."""
        limits.check_row_count(self.row_count, is_long)
        cells, row_count = self.cells, 0
        if columns is not None:
            cells = cells.select(*columns, ROW, pl.col(f"^{EXTRA_CELLS}$"))
        yield cells.clear().collect()
        for batch in cells.collect_batches(chunk_size=_BATCH_ROWS):
            limits.check_row_count(row_count := row_count + len(batch), is_long)
            yield batch


@dataclass(frozen=True)
class _ReadOptions:
    requested: Sequence[Spellings]
    encoding: str | None
    literals: Collection[str]
    align_headers: bool
    temporary_directory: Path


@contextmanager
def open_table(
    source: Any,
    requested: Sequence[Spellings],
    encoding: str | None,
    literals: Collection[str] = (),
    align_headers: bool = False,
) -> Generator[RawTable]:
    """Open a table for lazy reading, and report any parser's error as an InputError.

    Args:
        source: A path or a data frame.
        requested: The columns whose names identify the header row.
        encoding: The codec of a text file. None stands for UTF-8, UTF-16 or Windows-1252.
        literals: The texts that cells are compared with, which that codec must be able to hold.
        align_headers: Reorder the cells under each later header of a file to the first header's
            order. This takes a pass in Python, so it is for files known to need it.
    """
    try:
        with TemporaryDirectory() as directory:
            options = _ReadOptions(requested, encoding, literals, align_headers, Path(directory))
            yield _open_source(source, options)
    except UnicodeError:
        raise _make_encoding_error(encoding) from None
    except (pl.exceptions.PolarsError, CalamineError, csv.Error) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "invalid utf-8" in cause.lower():
            raise _make_encoding_error(encoding) from None
        if "CSV malformed" in cause:
            raise InputError(
                'a cell of it holds an unpaired ". Remove that, or quote the cell.'
            ) from None
        raise InputError(
            f"it cannot be parsed as a table ({cause}). Save or copy it again."
        ) from None


def get_file_stem(source: Any) -> str:
    """Return a file's name without its suffixes, or an empty text for a data frame."""
    if not isinstance(source, Path):
        return ""
    return (source.with_suffix("") if source.suffix.lower() in COMPRESSED_SUFFIXES else source).stem


def require_no_extra_cells(batch: pl.DataFrame, is_data: pl.Series) -> None:
    if EXTRA_CELLS in batch and (
        len(rows := batch[ROW].filter(is_data & strip_cells(batch[EXTRA_CELLS]).is_not_null()))
    ):
        raise InputError(
            f"row {rows[0]} has more cells than the header has names, so its columns may be "
            "shifted. Name every column, and quote any decimal comma."
        )


def _open_source(source: Any, options: _ReadOptions) -> RawTable:
    if not isinstance(source, Path):
        frame, time_index = convert_frame(source)
        return _open_typed(frame.lazy())._replace(time_index=time_index)
    if source.suffix.lower() in COMPRESSED_SUFFIXES:
        source = decompress_table(source, options.temporary_directory)
    refuse_pickle(source)
    if source.suffix.lower() == ".mat":
        from leeway.readers.tables.matlab import read_matlab  # SciPy's reader is slow to import.

        return _open_typed(build_frame(read_matlab(source), options.requested).lazy())
    if source.suffix.lower() in ARCHIVE_SUFFIXES:
        return _open_typed(build_frame(read_archive(source), options.requested).lazy())
    if source.suffix.lower() in (".feather", ".arrow"):
        return _open_typed(pl.scan_ipc(source.absolute(), glob=False))
    if source.suffix.lower() in (".parquet", ".pq"):
        return _open_typed(pl.scan_parquet(source.absolute(), glob=False))
    if source.suffix.lower() in WORKBOOK_SUFFIXES:
        return _open_workbook(source, options)
    return _open_text(source, options)


def _open_typed(frame: pl.LazyFrame) -> RawTable:
    names, row_count = frame.collect_schema().names(), frame.select(pl.len()).collect().item()
    cells = frame.rename({name: str(i) for i, name in enumerate(names)})
    return RawTable(Header(names, 0, 0), cells.with_row_index(ROW), row_count=row_count)


def _open_workbook(path: Path, options: _ReadOptions) -> RawTable:
    check_workbook_size(path)
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = {
            x: workbook.get_sheet_by_name(x, load_merged_cells=False) for x in workbook.sheet_names
        }
    headers = {
        name: header
        for name, sheet in sheets.items()
        if (header := find_header([*islice(_iterate_rows(sheet), _HEAD_ROWS)], options.requested))
    }
    max_match_count = max((header.match_count for header in headers.values()), default=0)
    best_sheets = [
        name for name, header in headers.items() if header.match_count == max_match_count
    ]
    if not best_sheets:
        raise _make_no_table_error()
    if len(best_sheets) > 1 and options.requested:
        raise InputError(
            f"its sheets '{best_sheets[0]}' and '{best_sheets[1]}' fit the task equally. Save "
            "each sheet that you need as a separate file."
        )
    return _rewrite_rows(_iterate_rows(sheets[best_sheets[0]]), headers[best_sheets[0]], options)


def _iterate_rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Yield the rows as text, from cell A1."""
    if sheet.end is None:
        return
    # `iter_rows` yields the empty rows above the first value, but not the columns left of it.
    for row in sheet.iter_rows():
        yield [*chain(repeat("", sheet.end[1] + 1 - len(row)), map(_format_cell, row))]


def _format_cell(cell: Any) -> str:
    """Return a workbook's cell as text that no locale can misread."""
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else f"{cell:.16e}"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return str(cell)


def _open_text(path: Path, options: _ReadOptions) -> RawTable:
    limits.check_file_size(path, limits.MAX_TEXT_BYTES)
    encoding = options.encoding or _detect_encoding(path, options)
    is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    with path.open(encoding="utf-8-sig" if is_utf8 else encoding, newline="") as file:
        start = file.read(_HEAD_CHARACTERS) + file.readline(_HEAD_CHARACTERS)
        head = [*islice(io.StringIO(start, newline=""), _HEAD_ROWS)]
        if transposed := _open_transposed(path, file, head[:1], options):
            return transposed
        header, separator = _find_text_header(head, options.requested)
        has_lone_quotes = any(line.count('"') % 2 for line in head)
        is_regular = separator in _SEPARATORS and head[0].endswith("\n") and not has_lone_quotes
        if is_utf8 and is_regular and not options.align_headers:
            reader = csv.reader(head, delimiter=separator)
            line_numbers = (reader.line_num for _ in islice(reader, header.rows_above))
            return _scan_csv(path, header, separator, max(line_numbers, default=0))
        file.seek(0)
        rows = _split_lines(file, separator)
        if separator in _WHITESPACE_SEPARATORS:
            # It is unknown which cell a short row lacks, so all of its cells count as missing.
            rows = (x if len(x) >= len(header.names) or x == [""] else ["-"] for x in rows)
        return _rewrite_rows(rows, header, options)._replace(separator=separator)


def _open_transposed(
    path: Path, file: IO[str], first_lines: list[str], options: _ReadOptions
) -> RawTable | None:
    """Return the table if it has a line for each signal. This moves the position of `file`."""
    if path.stat().st_size > limits.MAX_TRANSPOSED_BYTES:
        return None
    for separator in (*_SEPARATORS, _WHITESPACE_SEPARATORS[-1]):
        if any(map(is_transposed_row, _split_lines(first_lines, separator))):
            file.seek(0)
            rows = transpose_rows([*_split_lines(islice(file, _HEAD_ROWS), separator)])
            if rows and next(file, None) is None:
                header = find_header(rows[:_HEAD_ROWS], options.requested)
                return header and _rewrite_rows(rows, header, options)._replace(separator=separator)
    return None


def _detect_encoding(path: Path, options: _ReadOptions) -> str:
    sample = _read_non_ascii_sample(path)
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=_DETECTED_ENCODINGS, threshold=1
    ).best()
    words = [[*map(str, x)] for x in (*options.requested, *([text] for text in options.literals))]
    # Almost any bytes decode as Windows-1252, and the task's words would then match no cell.
    if match and all(
        any(x.encode(match.encoding, "ignore").decode(match.encoding) == x for x in spellings)
        for spellings in words
    ):
        return match.encoding
    # The task's own words identify another code page.
    words = [x for x in words if not any(map(str.isascii, x))]
    for encoding in _CODE_PAGES if words else ():
        text = sample.decode(encoding, "replace").casefold()
        if all(any(x.casefold() in text for x in spellings) for spellings in words):
            return encoding
    raise _make_encoding_error(None)


def _read_non_ascii_sample(path: Path) -> bytes:
    """Return the file's first block and, if that is ASCII, the first block that is not."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_HEAD_CHARACTERS) + file.readline(_HEAD_CHARACTERS), b"")
        start = next(blocks, b"")
        if start.isascii():
            later_blocks = islice(blocks, _MAX_ENCODING_BYTES // _HEAD_CHARACTERS)
            return start + next((block for block in later_blocks if not block.isascii()), b"")
    # In UTF-16, `readline` stops before the second byte of a line's end.
    return start + b"\0" if start.startswith(codecs.BOM_UTF16_LE) and len(start) % 2 else start


def _find_text_header(head: list[str], requested: Sequence[Spellings]) -> tuple[Header, str]:
    """Return the header in the lines `head`, and the separator under which it fits best."""
    candidates = [
        (header, separator)
        for separator in (*_SEPARATORS, *_WHITESPACE_SEPARATORS)
        if (header := find_header(rows := [*_split_lines(head, separator)], requested))
        if separator in _SEPARATORS or len(header.names) == median(map(len, rows))
    ]
    if not candidates:
        raise _make_no_table_error()
    max_match_count = max(header.match_count for header, _ in candidates)
    best = [
        (header, separator)
        for header, separator in candidates
        if header.match_count == max_match_count
    ]
    if not max_match_count:
        return best[0]
    return min(best, key=lambda x: (x[1] not in _SEPARATORS, x[0].rows_above))


def _split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator in _SEPARATORS:
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return (re.split(separator, line.lstrip("# \t").rstrip()) for line in lines)


def _rewrite_rows(rows: Iterable[Sequence[str]], header: Header, options: _ReadOptions) -> RawTable:
    """Write the rows under the header to a temporary UTF-8 CSV file, and scan that."""
    rows = islice(rows, header.rows_above, None)
    if options.align_headers:
        rows = align_rows(rows, header, options.requested)
    path = options.temporary_directory / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(islice(rows, limits.MAX_ROWS))
    if next(rows, None) is not None:
        raise InputError(
            f"it has over {limits.MAX_ROWS:,} rows. Export a shorter span or, if it is a long "
            "table, as UTF-8 CSV or Parquet."
        )
    return _scan_csv(path, header, ",", lines_above=0)._replace(separator=None)


def _scan_csv(path: Path, header: Header, separator: str, lines_above: int) -> RawTable:
    cells = pl.scan_csv(
        path.absolute(),
        has_header=False,
        separator=separator,
        skip_lines=lines_above,
        schema=dict.fromkeys([*map(str, range(len(header.names))), EXTRA_CELLS], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )
    return RawTable(header, cells.with_row_index(ROW, header.rows_above + 1), separator)


def _make_encoding_error(encoding: str | None) -> InputError:
    return InputError(
        f"it is not {encoding or 'UTF-8, UTF-16 or Windows-1252'} text. If it is a text table, "
        'give its encoding in the task, such as encoding = "cp1250" or "gbk" (with no task: '
        "`leeway inspect --encoding`), or save it as UTF-8 CSV."
    )


def _make_no_table_error() -> InputError:
    return InputError(
        "it holds no table of numbers. Give CSV, TSV, XLSX, Parquet, MAT, HDF5 or NPZ, with a "
        "column per signal or a row per sample. Where spaces separate the columns, a name must "
        "have none."
    )
