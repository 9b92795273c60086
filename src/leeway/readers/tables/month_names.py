"""Translates the month names in dates to English, with the Unicode CLDR's data from Babel."""

import re
import unicodedata
from functools import cache

from dateutil import parser

from leeway.errors import InputError

_LOCALES = re.findall(
    r"\w+", "de de_AT fr es it pt nl sv da nb fi pl cs sk hu ro hr sl bg ru uk el tr et lv lt ca id"
)
_ENGLISH = parser.parserinfo()
_WORD = re.compile(r"([^\W\d_]{2,})\.?")
_WINDOWS_SPELLINGS = {"mrz": "marz"}
_FILLERS = {"de", "del", "uhr", "um", "klo", "kl", "alle", "om"}
_MIN_PREFIX_LENGTH = 3
_EAST_ASIAN_DATE = re.compile(r"(\d{4}) ?[年년.] ?(\d\d?) ?[月월.] ?(\d\d?) ?[日일.]")
_YEAR_MARKER = re.compile(r"(?<=\d{4}) ?[\u0433\u0440]\.,?")
_HALF_DAYS = {"上午": "AM", "午前": "AM", "오전": "AM", "下午": "PM", "午後": "PM", "오후": "PM"}


def translate_dates(texts: list[str]) -> list[str]:
    """Return `texts` with English month names, and without foreign weekday names.

    The language is the one that explains the most texts. With none, they are returned unchanged.
    """
    texts = [*map(_normalize_date, texts)]
    phrases = {tuple(map(_fold_word, _list_words(text))) for text in texts} - {()}
    if all(_ENGLISH.month(x) or _ENGLISH.weekday(x) is not None for y in phrases for x in y):
        return texts
    candidates = [
        {x: month for x in phrases if (month := _find_month(x, locale))} for locale in _LOCALES
    ]
    # "Mar" is March, though it also begins the Finnish for November.
    candidates = [
        months
        for months in candidates
        if all(_ENGLISH.month(x[i]) in (None, month) for x, (i, month) in months.items())
    ]
    months = max(candidates, key=len, default={})
    for other in (x for x in candidates if x.keys() == months.keys() and x != months):
        phrase = min(x for x in months if months[x] != other[x])
        raise InputError(
            f"'{' '.join(phrase)}' in its dates is another month in each of two languages. Write "
            "the dates as 2024-01-31 13:45:00."
        )

    def translate_date(text: str) -> str:
        words = _list_words(text)
        if not (found := months.get(tuple(map(_fold_word, words)))):
            return text
        index, month = found
        replacements = iter(
            _ENGLISH.MONTHS[month - 1][0] if i == index else "" for i in range(len(words))
        )
        translated = _WORD.sub(lambda x: next(replacements) if x[1] in words else x[0], text)
        return re.sub(r"\s+", " ", translated).strip(" ,")

    return [*map(translate_date, texts)]


def _normalize_date(text: str) -> str:
    """Rewrite the date and half-day markers of Chinese, Japanese, Korean and Russian."""
    if text.isascii():
        return text
    text = _YEAR_MARKER.sub("", _EAST_ASIAN_DATE.sub(r"\1-\2-\3 ", text))
    for marker, english in _HALF_DAYS.items():
        if marker in text:
            return f"{text.replace(marker, ' ')} {english}"
    return text


def _list_words(text: str) -> list[str]:
    """Return the words that may name a month or a weekday: not AM, PM or a zone after the time."""
    return _WORD.findall(re.split(r"\d:\d\d", text)[0] or text)


def _fold_word(word: str) -> str:
    folded = "".join(filter(str.isalpha, unicodedata.normalize("NFKD", word.casefold())))
    return _WINDOWS_SPELLINGS.get(folded, folded)


def _find_month(words: tuple[str, ...], locale: str) -> tuple[int, int] | None:
    """Return the index of the month's name and its number, if the locale explains every word."""
    months, weekdays = _load_names(locale)
    # A weekday comes first, so Spanish "mar, 4 mar" is a Tuesday in March.
    for index in reversed(range(len(words))):
        others = {*words[:index], *words[index + 1 :]}
        if words[index] in months and others <= weekdays | _FILLERS:
            return index, months[words[index]]
    return None


@cache
def _load_names(locale: str) -> tuple[dict[str, int], frozenset[str]]:
    """Return a locale's months, by name or by unambiguous prefix, and its weekdays' names."""
    from babel import Locale  # Only a table with foreign dates pays for the import.

    data = Locale.parse(locale)
    months, weekdays = (
        [
            (_fold_word(name), number)
            for context in ("format", "stand-alone")
            for width in ("wide", "abbreviated")
            for number, name in names[context][width].items()
        ]
        for names in (data.months, data.days)
    )
    prefixes = {(x[:i], n) for x, n in months for i in range(_MIN_PREFIX_LENGTH, len(x))}
    unambiguous = {x: n for x, n in prefixes if sum(x == y for y, _ in prefixes) == 1}
    return unambiguous | dict(months), frozenset(
        x for name, _ in weekdays for x in (name, name[:3])
    )
