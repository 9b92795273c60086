"""Parses texts that hold a date and an hour to seconds since 1970."""

import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import numpy as np
from dateutil import parser

from leeway.errors import InputError
from leeway.readers.tables.time_zones import get_zone_offsets
from leeway.readers.tables.timestamps import MAX_GAP_PERIODS, SECONDS_PER_UNIT, compute_steps

DateOrder = Literal["mdy", "dmy", "ymd"]
_DEFAULT_DATE = datetime(1970, 1, 1)
_STEP_TOLERANCE = 1e-3  # Seconds. Above float64's rounding of a date, and below a usual period.
_NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{2,4})")
_YEAR_FIRST_DATE = re.compile(
    r"(?<![\d./-])\d\d([./-])(0?[1-9]|1[0-2]|[A-Za-z]{3})\1(0[1-9]|[12]\d|3[01])(?![\d:])"
)
# dateutil rejects a name after an offset, as in "+0200 CEST" or "GMT+0200 (Central European ...)".
_NAME_AFTER_OFFSET = re.compile(r"(?<=\d)( ?(?:GMT|UTC)?[+-]\d\d:?\d\d) (?:\(.*\)|[A-Z]{3,5})$")


def list_date_orders(texts: list[str], day_first: bool | None) -> list[DateOrder]:
    """Return the orders of day, month and year that the task and every text allow."""
    if day_first:
        return ["dmy"]
    dates = [match for text in texts if (match := _NUMERIC_DATE.search(text))]
    year_first_count = sum(bool(_YEAR_FIRST_DATE.search(text)) for text in texts)
    year_first: list[DateOrder] = ["ymd"] if year_first_count >= max(len(dates), 1) else []
    first, second = (next((x[0] for x in dates if int(x[i]) > 12), None) for i in (1, 2))
    if day_first is False:
        return year_first if first and year_first else ["mdy", *year_first]
    if first and second:
        raise InputError(f"it has both {first} and {second}. Write all dates in one format.")
    if dates and not (first or second):
        return ["mdy", "dmy", *year_first]
    return ["dmy" if first else "mdy", *year_first]


class AmbiguousDateError(InputError):
    """A table's dates fit both orders of day and month."""


class Hours(NamedTuple):
    seconds: list[float | None]  # Since 1970, or None where a text is not a time.
    utc_offsets: list[float] | None  # Seconds, or 0 for a text with no zone. None if none has one.


def has_numeric_dates(texts: list[str]) -> bool:
    return any(map(_NUMERIC_DATE.search, texts))


def parse_hours(texts: list[str], order: DateOrder) -> Hours:
    parsed = [_parse_hour(text, order) for text in texts]
    zones = get_zone_offsets({x for seconds, x in parsed if seconds and isinstance(x, str)})
    offsets = [zones.get(x, 0) if isinstance(x, str) else x for _, x in parsed]
    seconds = [x if x is None else x - y for (x, _), y in zip(parsed, offsets, strict=True)]
    return Hours(seconds, offsets if zones or any(offsets) else None)


def _parse_hour(text: str, order: DateOrder) -> tuple[float | None, str | float]:
    """Return the local seconds, and the zone's abbreviation or else its offset in seconds."""
    if elapsed := re.fullmatch(r"(\d{1,9}):00", text):
        return SECONDS_PER_UNIT["h"] * int(elapsed[1]), 0
    text, midnight_count = re.subn(r"(?<![\d:])24:00", "0:00", text)
    text = re.sub(r"[(\[]([A-Z]{3,5})[)\]]$", r"\1", _NAME_AFTER_OFFSET.sub(r"\1", text))
    text = re.sub(r"(GMT|UTC)(?=[+-])", "", text)  # Where dateutil would reverse the sign.
    zone: str | float = 0

    def record_zone(name: str | None, offset: int | None) -> int:
        nonlocal zone
        zone = offset or name or 0
        return 0

    try:
        parsed_time = parser.parse(
            text,
            default=_DEFAULT_DATE,
            dayfirst=order == "dmy" and bool(_NUMERIC_DATE.search(text)),
            yearfirst=order == "ymd",
            tzinfos=record_zone,
        )
        seconds = parsed_time.replace(tzinfo=UTC).timestamp()
    except ValueError, ArithmeticError:
        return None, 0
    return seconds + midnight_count * SECONDS_PER_UNIT["d"], zone


def choose_date_order(
    times: dict[DateOrder, np.ndarray], texts: list[str]
) -> tuple[DateOrder, bool]:
    """Return the order in which the log continues through midnight, and whether that decided it.

    Within one day every order gives the same intervals, so any may be used.

    Args:
        times: [rows] The seconds under each allowed order.
        texts: The distinct texts, for an example in the error.
    """
    orders = [order for order in times if order != "ymd"]
    is_decided = True
    if not orders:
        return "ymd", True
    if "ymd" in times:
        # Under a wrong order, consecutive days become consecutive years.
        ranks = {order: rank_times(seconds) for order, seconds in times.items()}
        best_rank = min(ranks[order] for order in orders)
        if ranks["ymd"] < best_rank:
            return "ymd", True
        is_decided = ranks["ymd"] > best_rank or not has_numeric_dates(texts)
    if len(orders) == 1:
        return orders[0], is_decided
    steps = {order: compute_steps(np.unique(times[order])) for order in orders}
    median = np.median(steps["mdy"]) if len(steps["mdy"]) else 0
    for max_step in (MAX_GAP_PERIODS * median, SECONDS_PER_UNIT["h"]):  # Regular, or on change.
        gap_counts = {order: (steps[order] > max_step).sum() for order in orders}
        if median < SECONDS_PER_UNIT["d"] and gap_counts["mdy"] != gap_counts["dmy"]:
            return min(orders, key=gap_counts.__getitem__), True
    if len(steps["mdy"]) == len(steps["dmy"]) and np.allclose(
        *steps.values(), atol=_STEP_TOLERANCE
    ):
        return "mdy", is_decided and np.array_equal(times["mdy"], times["dmy"], equal_nan=True)
    date = min(match[0] for text in texts if (match := _NUMERIC_DATE.search(text)))
    raise AmbiguousDateError(
        f"its dates, such as {date}, may have the day or the month first. Add day_first = true or "
        "false to the task."
    )


def rank_times(times: np.ndarray) -> tuple[int, int]:
    """Return a sort key that prefers fewer unread times, and then a shorter span."""
    known = times[np.isfinite(times)]
    return len(times) - len(known), round(np.ptp(known)) if len(known) else 0
