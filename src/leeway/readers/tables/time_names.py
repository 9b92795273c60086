"""Infers from a column's name whether it holds times or row numbers, and its time unit."""

import re
import unicodedata

_UNIT_PATTERNS = {
    "ns": r"ns|nsecs?|nanos(e[ckg]\w*)?",
    "us": r"[uμ]s|[uμ]secs?|mi[ck]ros(e[ckg]\w*)?|мкс",
    "ms": r"ms|mse[ck]s?|mill?is(e[ckg]\w*)?|мс|毫秒|ミリ秒",
    "s": r"s|se[ckg]s?|se[ck][ou]nd\w*|segundos?|\u0441|сек\w*|秒",
    "min": r"mins?|minuu?t\w*|мин\w*|dakika|分|分钟|분",
    "h": r"h|hrs?|hours?|std|stunden?|heures|horas|ore|uur|uren|timmar|godz|hod|ч|часы|часов|小时",
    "d": r"d|days?|tagen?|jours?|d[ií]as|giorni|dagen|dni|сут\w*|дни|дней|天|日",
}
_TIME_WORD = re.compile(
    r"\w*(time|stamp|zeit|tijd)\w*|t|ts|tout|tsim|simt|date(num)?|serial|m?jd|datum|data|fecha"
    r"|clock|elapsed|duration|epoch|unix|posix|utc"
    r"|temps|tempo|tiempo|tid|czas|[cč]as|aika|zaman|hora|heure|ora|время|час|时间|時間|時刻|시간"
)
_COUNTER_WORD = re.compile(
    r"samples?|index|idx|rows?|lines?|zeile|no|nr|num|number|nummer|id|[ikn]|(time)?steps?"
    r"|count|counter|records?|scans?|seq|sequence|frames?|cycles?|ticks?|iter|iteration|unnamed"
)
_ZONE_WORDS = {"utc", "gmt", "local"}
_NEUTRAL_WORDS = {*_ZONE_WORDS, "absolute", "abs", "relative", "rel", "total", "plc"}
_TIME_PREFIX = re.compile(r"^(time|zeit)(?=\w\w)")  # Directly before a unit, as in TIMEMS.
_MULTIPLE = re.compile(r"(?<![^\W_])(\d+) ?([^\W\d_]+)")  # A number and a word, as in Time_100ms.
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")


def split_words(name: str) -> list[str]:
    """Split a name into lowercase words and numbers, also at camelCase boundaries."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    # "mS" is a unit, and neither "time of day" nor "day time" is in days.
    name = re.sub(r"\b([mnuμ]) s", r"\1s", name.casefold().replace("_", " "))
    return re.findall(r"[^\W\d]+|\d+", re.sub(r"\bof (the )?day\b|\bday(?= time)", "", name))


def find_time_unit(name: str) -> str | None:
    """Return the one unit of time that a name states, in brackets if it has them."""
    words = [_TIME_PREFIX.sub("", word) for word in split_words(name)]
    for group in (*map(split_words, _BRACKETED.findall(name)), words[-1:], words):
        units = {
            unit
            for word in group
            for unit, pattern in _UNIT_PATTERNS.items()
            # Inside a name, a single letter may be anything.
            if re.fullmatch(pattern, word) and (len(word) > 1 or group is not words)
        }
        if len(units) == 1:
            return units.pop()
    return None


def has_unknown_unit(name: str) -> bool:
    """Return whether a name has a bracketed unit that is unknown, or a multiple such as 10 ms."""
    if any(count != "1" and find_time_unit(word) for count, word in _MULTIPLE.findall(name)):
        return True
    for text in _BRACKETED.findall(name):
        words = split_words(re.split(r"since|from|UTC|GMT", text)[0])
        if find_time_unit(name):
            if find_time_unit(f"({text})") and any(word.isdigit() for word in words):
                return True
        elif any(x not in _NEUTRAL_WORDS and not _TIME_WORD.fullmatch(x) for x in words):
            return True
    return False


def is_time_name(name: str) -> bool:
    return any(map(_TIME_WORD.fullmatch, split_words(name))) or bool(find_time_unit(name))


def is_counter_name(name: str) -> bool:
    """Return whether a name, such as "Sample" or "Time step", says that it counts rows."""
    words = split_words(name)
    is_counter = name.strip() == "#" or any(map(_COUNTER_WORD.fullmatch, words))
    return is_counter and (not is_time_name(name) or bool(re.search("step|index", name, re.I)))


def is_zone_name(name: str) -> bool:
    return not _ZONE_WORDS.isdisjoint(split_words(name))


def extract_tag(name: str) -> tuple[str, ...]:
    """Return the words that "TT1 Time" and "TT1 Value (°C)" share."""
    words = split_words(_BRACKETED.sub("", name))
    return tuple(x for x in words if not re.fullmatch("(date|time|stamp|zeit)+|ts?|value|[xy]", x))
