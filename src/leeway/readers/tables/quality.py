"""Finds a table's quality columns, and tells good samples from bad ones."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from leeway.readers.tables.cells import normalize_labels
from leeway.readers.tables.header import strip_name

# Patterns over names without case or punctuation, in order of precedence.
QUALITY_NAMES = (
    r"opcquality",
    r"(?!.*detail).*quality.*|qual|qlty|qc|confidence|(qualit|kwalit)\w*|validity|calidad|güte"
    r"|(data)?integrity|(is)?good|(is)?valid|质量|品質|качество",
    r"status(code|text)?|q|flags?",
)
# PI's flag, beside its status. True is bad.
QUESTIONABLE_NAMES = (r"(is)?(questionable|bad)",)
_QUALITY_SUFFIXES = "quality", "opcquality", "qual", "q", "status"
# These patterns match whole labels, in lower case.
_GOOD_WORD = (
    r"\W*(?:good|ok|gut|valid|normal|buen[oa]|bon(?:ne)?)(?:[\W_].*)?"
    r"|\{(?:(?:overridden|alarm|unackedalarm)\W*)+\}.*"  # Niagara's flags that keep a value valid.
)
# 192 to 219 are OPC DA's, and 128 is WinCC's. GoodClamped is OPC UA's, and true is for IsGood.
_GOOD_CODE = rf"{_GOOD_WORD}|good.*|true|19[2-9]|2[01]\d|0x0*[cd][0-9a-f]|128"
_INITIAL_VALUE_CODE = "133"  # Wonderware's, for the good value from before the exported span.
_BAD_WORD = (
    r".*(?:bad|uncertain|question|suspect|invalid|fail|error|fault|down|stale|timeout|schlecht).*"
)
# OPC DA's bad and uncertain codes other than 0, PI's negative ones, and OPC UA's from 2**30.
_BAD_CODE = rf"{_BAD_WORD}|false|4|8|12|16|2[048]|6[48]|8[048]|-\d+|\d{{10}}|0x[48][0-9a-f]{{7}}"


def holds_qualities(cells: pl.Series) -> bool:
    """Return whether most of `cells` are a word such as Good."""
    labels = normalize_labels(cells).drop_nulls()
    return 2 * _mark_matches(labels, _GOOD_WORD).sum() > len(labels)


def mark_good_samples(qualities: pl.Series, stated: Collection[str | int] | None) -> pl.Series:
    """Mark the `stated` codes, or else those of `_find_good_codes`. An empty cell is good."""
    texts = qualities.alias("code").drop_nulls().value_counts(sort=True)["code"].cast(pl.String)
    codes = normalize_labels(texts).fill_null("")
    if stated is None:
        good = _find_good_codes(codes)
    else:
        good = {*normalize_labels(pl.Series([*map(str, stated)], dtype=pl.String))}
    good_texts = [text for text, code in zip(texts, codes, strict=True) if code in {*good, ""}]
    return qualities.cast(pl.String).is_in(good_texts).fill_null(True)


def _find_good_codes(codes: pl.Series) -> set[str]:
    """Return the known good `codes`, or else the first that is not known as bad.

    0 is good in OPC UA and bad in OPC DA, so it has no fixed meaning.

    Args:
        codes: The distinct labels, the most common first.
    """
    good = codes.filter(_mark_matches(codes, _GOOD_CODE))
    unknown = codes.filter(~_mark_matches(codes, f"{_BAD_CODE}|{_INITIAL_VALUE_CODE}"))
    return {*(good if len(good) else unknown.head(1)), _INITIAL_VALUE_CODE}


def _mark_matches(labels: pl.Series, pattern: str) -> pl.Series:
    return labels.str.contains(f"^(?:{pattern})$")


def mark_questionable_samples(flags: pl.Series) -> pl.Series:
    return normalize_labels(flags).is_in(["true", "1", "-1", "yes"]).fill_null(False)


class QualityColumn(NamedTuple):
    """The quality of one column of a wide table."""

    column_index: int
    good_codes: frozenset[str]  # Beside the known ones.

    def mark_bad_cells(self, batch: pl.DataFrame) -> pl.Series:
        labels = normalize_labels(batch[str(self.column_index)])
        is_good = _mark_matches(labels, _GOOD_CODE) | labels.is_in([*self.good_codes])
        return ~is_good.fill_null(True)


def find_quality_columns(
    names: Sequence[str], sample: pl.DataFrame, indices: Mapping[str, int]
) -> dict[str, QualityColumn]:
    """Return the quality column of each of a wide table's columns `indices` that has one.

    It is named like "LT1 Quality" or, if several tags are each followed by one, only "Quality".
    Its cells are quality codes, unlike those of a fan's status or a product's quality.
    """
    keys = [*map(strip_name, names)]
    unnamed = {i for i, x in enumerate(keys) if re.fullmatch(r"quality\d*", x)}
    found = {}
    for key, index in indices.items():
        prefix = keys[index].removesuffix("value").removesuffix("valuey")
        own_names = {prefix + suffix for suffix in _QUALITY_SUFFIXES} if prefix else set()
        candidates = {i for i, x in enumerate(keys) if x in own_names}
        candidates |= unnamed & {index + 1} if len(unnamed) > 1 else set()
        for other in sorted(candidates - {*indices.values()}):
            labels = normalize_labels(sample[str(other)]).drop_nulls().alias("code")
            if _holds_quality_codes(labels, is_named="qual" in keys[other]):
                codes = labels.value_counts(sort=True)["code"]
                found[key] = QualityColumn(other, frozenset(_find_good_codes(codes)))
    return found


def _holds_quality_codes(labels: pl.Series, is_named: bool) -> bool:
    """Return whether most `labels` are codes. 0 and true count only if `is_named` as a quality."""
    codes = f"{_GOOD_CODE}|{_BAD_CODE}|0" if is_named else f"{_GOOD_WORD}|192|bad.*|uncertain.*"
    return 2 * _mark_matches(labels, codes).sum() > len(labels)
