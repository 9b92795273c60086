"""Header detection, and the lookup of a column by its name."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from statistics import median
from typing import NamedTuple

from leeway.data.signals import Spellings
from leeway.errors import InputError
from leeway.readers.tables.long_names import TAG_NAMES, VALUE_NAMES
from leeway.readers.tables.time_names import is_time_name

NUMBER = re.compile(r"\s*[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_QUANTITY = re.compile(rf"{NUMBER.pattern}[%°A-Za-z][^\s:]{{0,7}}\s*")  # As in "40.2 °C".
# A fraction, or a time that may follow a date such as 14-Mar-24 or Thu Mar 14.
_DATA_CELL = re.compile(
    r"\s*[-+]?\d*[.,]\d+\s*|(\s*\d\d?\W\w{3,9}\W\d+ |\s*(\w{3} ){2}\d\d? )?[^a-z]*\d:\d\d.*"
)

Rows = Sequence[Sequence[str]]


class Header(NamedTuple):
    names: list[str]  # Empty for a column that has none.
    rows_above: int  # The number of rows above the data, including the header.
    match_count: int  # The number of requested columns that it names.
    noun: str = "column"  # For messages. The tags of a long table are looked up like columns.
    titles: tuple[str, ...] = ()  # The cells above the header, whole and after any "Tag:".

    def find_column(self, spellings: Spellings, keep_punctuation: bool = False) -> int | None:
        """Return the index of the column that `spellings` names, or None if there is none.

        Exact names take precedence, then names without case and spacing, then without punctuation.
        """
        texts = [x for x in spellings if isinstance(x, str)]
        for normalize in (
            str.strip,
            _normalize_name,
            _remove_spaces if keep_punctuation else strip_name,
        ):
            for text in texts:
                matches = [
                    i
                    for i, name in enumerate(self.names)
                    if normalize(name) == normalize(text) != ""
                ]
                if len(matches) > 1 and self.noun == "tag":
                    first, second = sorted(self.names[i] for i in matches)[:2]
                    raise InputError(
                        f"its tags '{first}' and '{second}' both match '{text}'. Give one's exact "
                        "name as column."
                    )
                if len(matches) > 1:
                    raise InputError(
                        f"columns {matches[0] + 1} and {matches[1] + 1} are both named "
                        f"'{self.names[matches[0]]}'. Rename one, or give its position as column."
                    )
                if matches:
                    return matches[0]
        positions = [x - 1 for x in spellings if isinstance(x, int) and x <= len(self.names)]
        # Beside spellings, a position is for files with no header.
        return positions[0] if positions and not (texts and any(self.names)) else None

    def require_column(self, name: str, spellings: Spellings) -> int:
        if (index := self.find_column(spellings)) is None:
            raise self.build_missing_column_error(name, spellings)
        return index

    def format_column(self, index: int) -> str:
        return f"column '{self.names[index]}'" if self.names[index] else f"column {index + 1}"

    def has_name_prefix(self, spellings: Spellings) -> bool:
        """Return whether a column's name starts with a spelling, as when it adds a unit."""
        prefixes = tuple(strip_name(x) for x in spellings if isinstance(x, str))
        return any(strip_name(name).startswith(prefixes) for name in self.names)

    def build_missing_column_error(self, name: str, spellings: Spellings) -> InputError:
        expected = " or ".join(map(repr, spellings))
        if not self.names:
            return InputError("it has no rows under its header. Export it again.")
        if not any(self.names):
            return InputError(
                f"it has {len(self.names)} columns and no header, so no column {expected}. Give "
                f"{name} a position in the task, counted from 1."
            )
        names_by_key = {_normalize_name(column_name): column_name for column_name in self.names}
        (nearest,) = get_close_matches(
            _normalize_name(str(spellings[0])), names_by_key, n=1, cutoff=0
        )
        return InputError(
            f"it has no {self.noun} {expected}. The nearest is '{names_by_key[nearest]}'. "
            f"Correct the task's column for {name}."
        )


def find_header(rows: Rows, requested: Sequence[Spellings]) -> Header | None:
    """Return the row with the most requested names, or else the text row above the numbers.

    Args:
        rows: The first rows of the table.
        requested: The spellings of each column that the task reads.

    Returns:
        The header, whose names are empty if the table has none. None if `rows` hold no table.
    """
    keys = [
        {strip_name(x) for x in spellings if isinstance(x, str)} - {""} for spellings in requested
    ]
    match_counts = [
        sum(not names.isdisjoint(key) for key in keys)
        for names in map(_collect_stripped_names, rows)
    ]
    # A row of a long table names one tag, beside its value.
    # The titles above its header may list the tags.
    title_count = next((i for i, row in enumerate(rows) if _is_long_header(row)), 0)
    match_counts = [
        0 if i < title_count or (count == 1 and any(map(_DATA_CELL.fullmatch, row))) else count
        for i, (count, row) in enumerate(zip(match_counts, rows, strict=True))
    ]
    if any(match_counts):
        best_rows = [i for i, count in enumerate(match_counts) if count == max(match_counts)]
        best_row = best_rows[0]
        if match_counts[best_row] == 1:  # In a file of one tag, a title may name the tag.
            first_data_row = next(
                (i for i in range(best_row, len(rows)) if any(map(_DATA_CELL.fullmatch, rows[i]))),
                best_row,
            )
            best_row = max(i for i in best_rows if i <= first_data_row)
        return _build_header(rows, best_row, match_counts[best_row])
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    number_counts = [sum(bool(NUMBER.fullmatch(cell)) for cell in row) for row in rows]
    for pattern in (_QUANTITY, _DATA_CELL):  # The file of a mode tag has only times and words.
        if not any(number_counts):
            number_counts = [sum(bool(pattern.fullmatch(cell)) for cell in row) for row in rows]
    data_rows = [i for i in range(len(rows)) if number_counts[i] and filled_counts[i] > 1]
    if 2 * len(data_rows) < sum(map(bool, filled_counts[-len(rows) // 2 :])) or not data_rows:
        return None
    median_numbers, median_filled = (
        median(counts[i] for i in data_rows) for counts in (number_counts, filled_counts)
    )
    first_data_row = next(i for i in data_rows if 2 * number_counts[i] > median_numbers)
    text_rows = [
        i
        for i in range(title_count if title_count < first_data_row else 0, first_data_row)
        if filled_counts[i] >= max(median_filled - 1, 2) and not number_counts[i]
    ]
    if text_rows:
        header_row = max(text_rows, key=lambda i: filled_counts[i] - rows[i][0].startswith("#") * 2)
        return _build_header(rows, header_row, 0)
    return Header([""] * max(len(rows[i]) for i in data_rows), first_data_row, 0)


def _is_long_header(row: Sequence[str]) -> bool:
    """Return whether a row names a time, one tag column and one value column."""
    names = [strip_name(x) for x in row if not NUMBER.fullmatch(x)]
    return all(
        sum(bool(re.fullmatch(pattern, x)) for x in names) == 1
        for pattern in (VALUE_NAMES[0], "|".join(TAG_NAMES))
    ) and any(map(is_time_name, row))


def _build_header(rows: Rows, index: int, match_count: int) -> Header:
    """Return the header at row `index`, merged with its neighbor if it spans two rows."""
    names = [cell.strip() for cell in rows[index]]
    for upper in (index, index - 1):
        if 0 <= upper < len(rows) - 1 and (merged := _merge_rows(rows[upper], rows[upper + 1])):
            names, index = merged, upper + 1
            break
    if _has_tags_above_times(names, rows[index + 1 :]):
        names = [x for tag in names[::2] for x in ("", tag)]
    cells = [cell for row in rows[:index] for cell in row]
    titles = [x.strip() for cell in cells for x in (cell, re.split("[:=]", cell, maxsplit=1)[-1])]
    return Header(names, index + 1, match_count, titles=tuple(filter(None, titles)))


def _has_tags_above_times(names: Sequence[str], rows: Rows) -> bool:
    """Return whether each name stands above its tag's times, and none above the values."""
    if len(names) < 3 or not all(names[::2]) or any(names[1::2]):
        return False
    return any(
        len(row) >= len(names) and all(":" in x and _DATA_CELL.fullmatch(x) for x in row[::2])
        for row in rows
    )


def _merge_rows(tags: Sequence[str], fields: Sequence[str]) -> list[str] | None:
    """Return the names of a header that has each tag above its own "Time" and "Value"."""
    is_time = [is_time_name(x) for x in fields]
    is_value = [strip_name(x).startswith(("value", "wert")) for x in fields]
    distinct_tags = {x.strip() for x in tags} - {""}
    if not 2 <= sum(is_time) == sum(is_value) == len(distinct_tags):
        return None
    names, tag = [], ""
    for i, field in enumerate(map(str.strip, fields)):
        tag = (tags[i].strip() if i < len(tags) else "") or tag
        names.append(tag if is_value[i] else field if is_time[i] else field and f"{tag} {field}")
    return names


def _collect_stripped_names(row: Sequence[str]) -> set[str]:
    return {strip_name(cell) for cell in row if not NUMBER.fullmatch(cell)}


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _remove_spaces(name: str) -> str:
    return _normalize_name(name).replace(" ", "")


def strip_name(name: str) -> str:
    """Return a column's name without letter case, spacing or punctuation."""
    return re.sub(r"[\W_]", "", _normalize_name(name))
