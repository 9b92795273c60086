"""Rewrites of compact and dotted times to the usual form, with colons."""

from typing import NamedTuple

import polars as pl


class Rewrite(NamedTuple):
    """Arguments of Polars's `str.replace`."""

    pattern: str
    replacement: str


_YEAR, _MONTH, _DAY = r"(199\d|20\d\d)", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HOUR, _MINUTE_OR_SECOND = r"([01]\d|2[0-4])", r"([0-5]\d)"
_COMPACT_DATE, _COMPACT_TIME = f"^{_YEAR}{_MONTH}{_DAY}", f"[ T_-]?{_HOUR}{_MINUTE_OR_SECOND}"
_FLOAT_END = r"(?:\.0)?$"
_DATE = r"^((?:[A-Za-z]+,? )?(?:\w{1,4}[./ -] ?\w{1,9}[./ -] ?\d{2,4}|\d{8}))[ T_,-]+"
_DOTTED_TIME = r"([01]?\d|2[0-4])[.-]([0-5]\d)"
_UNAMBIGUOUS = (
    Rewrite(r"(\d:\d\d:\d\d):(\d{3})\b", "$1.$2"),
    Rewrite(r"(\d\d?) ?[時时시] ?(\d\d) ?[分분] ?(\d\d) ?[秒초]", "$1:$2:$3"),
    Rewrite(r"(\d\d?) ?[時时시] ?(\d\d) ?[分분]", "$1:$2"),
    Rewrite(rf"{_COMPACT_DATE}{_COMPACT_TIME}{_MINUTE_OR_SECOND}(\D|$)", "$1-$2-$3 $4:$5:$6$7"),
    Rewrite(
        rf"{_COMPACT_DATE}{_COMPACT_TIME}{_MINUTE_OR_SECOND}(\d{{3}})$", "$1-$2-$3 $4:$5:$6.$7"
    ),
    Rewrite(rf"{_DATE}{_DOTTED_TIME}[.-]{_MINUTE_OR_SECOND}(\D|$)", "$1 $2:$3:$4$5"),
    Rewrite(rf"{_DATE}{_DOTTED_TIME}( |$)", "$1 $2:$3$4"),
)
# These also match some serial numbers, so they apply only to a column known to hold times.
_SHORT_COMPACT = (
    Rewrite(rf"{_COMPACT_DATE}{_COMPACT_TIME}{_FLOAT_END}", "$1-$2-$3 $4:$5"),
    Rewrite(rf"{_COMPACT_DATE}{_HOUR}{_FLOAT_END}", "$1-$2-$3 $4:00"),
    Rewrite(rf"{_COMPACT_DATE}{_FLOAT_END}", "$1-$2-$3"),
    Rewrite(
        rf"^(\d\d){_MONTH}{_DAY}{_COMPACT_TIME}{_MINUTE_OR_SECOND}{_FLOAT_END}", "$1/$2/$3 $4:$5:$6"
    ),
)
_DOTTED_ALONE = Rewrite(
    rf"^([01]?\d|2[0-4])\.{_MINUTE_OR_SECOND}\.{_MINUTE_OR_SECOND}(\D|$)", "$1:$2:$3$4"
)
_DOTTED_DATE = rf"^(\d\d?\.{_MONTH}\.{_DAY}|{_DAY}\.{_MONTH}\.\d\d|{_MONTH}\.{_DAY}\.\d\d)\b"
_MIN_MATCHING_FRACTION = 0.9


def find_rewrite(texts: pl.Series, is_time_column: bool) -> Rewrite | None:
    """Return the rewrite that a sample of a column needs, if any.

    Args:
        texts: The sample, trimmed.
        is_time_column: Whether the task or the name says that the column holds times.
    """
    texts = texts.filter(texts.str.contains(r"^\S*\d.*\d"))

    def matches(pattern: str) -> bool:
        return texts.str.contains(pattern).sum() > _MIN_MATCHING_FRACTION * len(texts)

    for rewrite in (*_UNAMBIGUOUS, *(_SHORT_COMPACT if is_time_column else ())):
        if matches(rewrite.pattern):
            return rewrite
    # 06.01.05 is also a date, but a day's times include many that are not.
    is_dotted_time = matches(_DOTTED_ALONE.pattern) and not _are_dotted_dates(texts)
    return _DOTTED_ALONE if is_dotted_time else None


def _are_dotted_dates(texts: pl.Series) -> bool:
    return texts.filter(texts.str.contains(_DOTTED_ALONE.pattern)).str.contains(_DOTTED_DATE).all()
