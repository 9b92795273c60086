"""Parses cells as numbers, with any locale's decimal mark and thousands separator."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from leeway.errors import InputError

_PADDING = " \t\r\u00a0\"'="
_GROUPING = "[ '’\u00a0\u202f\u2009]"  # noqa: RUF001
_BOOLEAN_WORDS = {"true": 1.0, "on": 1.0, "yes": 1.0, "false": 0.0, "off": 0.0, "no": 0.0}
_EMPTY_WORDS = ["nan", "na", "n/a", "#n/a", "<na>", "null", "none"]  # What programs write for none.
_DIGITS = r"[-+−]?[\d.,'\s]*\d(?:[eE][-+]?\d+)?"
_UNIT = r"[\p{L}°%‰℃℉$€£](?:[\p{L}°%/·*²³^()._-]|\d\b|\d\p{L}| \p{L}){0,11}"
_NUMBER_WITH_UNIT = rf"^(?:([$€£])\s?{_DIGITS}|{_DIGITS}\s?({_UNIT}))$"
_UNIT_SAMPLE_CELLS = 200


class NumberFormat(NamedTuple):
    decimal_mark: str | None
    unit: str | None = None  # Written in the cells, as in "40.2 °C" or "$12".

    def parse_cells(self, cells: pl.Series) -> pl.Series:
        """Return Float64, null where a cell is no number or has another unit."""
        return _parse_numbers(_strip_unit(cells, self.unit), self.decimal_mark)


def detect_number_formats(
    columns: Mapping[str, pl.Series],
    table: Iterable[pl.Series],
    stated_mark: str | None,
    separator: str | None,
) -> dict[str, NumberFormat]:
    """Return the format of each of `columns`, by its own cells or else by those of the `table`."""
    marks = {key: stated_mark or detect_decimal_mark([x]) for key, x in columns.items()}
    table_mark = None if all(marks.values()) else detect_decimal_mark(table)
    if not table_mark and separator == ";" and not all(marks.values()):
        # Between semicolons, 1,234 is a fraction and 1.234 is unclear.
        texts, table_mark = pl.concat(map(strip_cells, columns.values())), ","
        dotted = texts.filter(texts.str.contains(r"\d\.\d"))
        if len(dotted) and not texts.str.contains(",").any():
            raise InputError(
                f'its numbers, such as {dotted[0]}, may be thousands. Add decimal = "," or "." to '
                "the task."
            )
    return {key: NumberFormat(marks[key] or table_mark, find_unit(x)) for key, x in columns.items()}


def find_unit(cells: pl.Series) -> str | None:
    """Return the most common unit, if most of the first cells with digits have a unit."""
    if cells.dtype != pl.String:
        return None
    texts = strip_cells(cells.drop_nulls().head(_UNIT_SAMPLE_CELLS))
    prefixes, suffixes = texts.str.extract_groups(_NUMBER_WITH_UNIT).struct.unnest()
    units = prefixes.fill_null(suffixes).drop_nulls()
    return units.mode().sort()[0] if 2 * len(units) > texts.str.contains(r"\d").sum() else None


def _strip_unit(cells: pl.Series, unit: str | None) -> pl.Series:
    if unit is None:
        return cells
    return strip_cells(cells).str.strip_suffix(unit).str.strip_prefix(unit).str.strip_chars()


def strip_cells(cells: pl.Series) -> pl.Series:
    """Return the cells as text without padding or quotes, and null where they are empty."""
    if cells.dtype.is_nested() or cells.dtype in (pl.Duration, pl.Binary, pl.Object):
        cells = pl.Series([None if x is None else str(x) for x in cells], dtype=pl.String)
    return cells.cast(pl.String).str.strip_chars(_PADDING).replace("", None)


def detect_decimal_mark(columns: Iterable[pl.Series]) -> str | None:
    """Return the decimal mark that most cells show, or None if all are ambiguous, like 1,234."""
    texts = [strip_cells(_strip_unit(x, find_unit(x))) for x in columns if x.dtype == pl.String]
    match_counts = {
        mark: sum(x.str.contains(_build_decimal_pattern(mark, other)).sum() for x in texts)
        for mark, other in ((".", ","), (",", "."))
    }
    return max(match_counts, key=match_counts.__getitem__) if any(match_counts.values()) else None


def _build_decimal_pattern(mark: str, other: str) -> str:
    """Return a pattern for the numbers in which `mark` cannot be a thousands separator."""
    not_three_after = rf"[\d{other} ']*[{mark}](\d{{1,2}}|\d{{4,}})"
    no_group_before = rf"(0?|\d{{4,}}|[\d{other}]*[{other}]\d+)[{mark}]\d+"
    with_exponent = rf"\d+[{mark}]\d*[eE][-+]?\d+"
    return rf"^[-+−]?({not_three_after}|{no_group_before}|{with_exponent})$"


def parse_values(cells: pl.Series, mark: str | None) -> pl.Series:
    """Return the cells as Float64, without a unit, and with ON and OFF as 1 and 0."""
    return fill_truth_words(cells, NumberFormat(mark, find_unit(cells)).parse_cells(cells))


def fill_truth_words(cells: pl.Series, values: pl.Series) -> pl.Series:
    """Return `values`, with 1 or 0 where it is null and the cell is a word such as ON or OFF."""
    if values.null_count() == cells.null_count():
        return values
    words = strip_cells(cells).str.to_lowercase()
    return values.fill_null(
        words.replace_strict(_BOOLEAN_WORDS, default=None, return_dtype=pl.Float64)
    )


def _parse_numbers(cells: pl.Series, mark: str | None) -> pl.Series:
    """Return Float64, null where a cell is no number. With no `mark`, a comma makes it none."""
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return cells.cast(pl.Float64)
    cells = cells if cells.dtype == pl.String else strip_cells(cells)
    if mark != ",":
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() == cells.null_count():
            return values
    texts = strip_cells(cells).str.replace("−", "-", literal=True)
    if mark:
        other = {".": ",", ",": "[.]"}[mark]
        grouped = texts.str.contains(rf"^[-+]?[1-9]\d{{0,2}}(({other}|{_GROUPING})\d{{3}})+\b")
        texts = texts.str.replace_all(f"{other}|{_GROUPING}", "").zip_with(grouped, texts)
    if mark == ",":
        # A point with an exponent is a decimal point in any locale.
        swapped = texts.str.replace_many([",", "."], [".", "?"])
        texts = texts.zip_with(texts.str.contains(r"\.\d+[eE]"), swapped)
    return texts.cast(pl.Float64, strict=False)


def mark_malformed_numbers(cells: pl.Series, values: pl.Series) -> pl.Series:
    """Mark the cells that have digits, and are neither a number nor a status text.

    Bad, #DIV/0! and "[-4021] No value in range" are status texts, and "12 bar" is not.
    """
    if values.null_count() == cells.null_count():
        return pl.repeat(False, len(cells), eager=True)
    texts = strip_cells(cells)
    is_status = texts.str.contains(r"\p{L}{3}") & ~texts.str.contains(rf"^{_DIGITS}\s*\S*$")
    return (values.is_null() & texts.str.contains(r"^[^#]*\d") & ~is_status).fill_null(False)


def mark_empty_cells(cells: pl.Series, values: pl.Series) -> pl.Series:
    """Mark the cells in which nothing was stored. One with a status text is not empty."""
    if cells.dtype.is_numeric() or values.null_count() == cells.null_count():
        return values.is_null()
    return strip_values(cells).is_null()


def strip_values(cells: pl.Series) -> pl.Series:
    """As `strip_cells`, and null also at a word such as NULL."""
    texts = strip_cells(cells)
    return texts.set(texts.str.to_lowercase().is_in(_EMPTY_WORDS).fill_null(False), None)
