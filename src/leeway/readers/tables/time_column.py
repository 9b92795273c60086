"""One column of times, or a date column with a time column, as seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.tables import dates
from leeway.readers.tables.month_names import translate_dates
from leeway.readers.tables.numbers import NumberFormat, find_unit, strip_cells
from leeway.readers.tables.time_formats import Rewrite, find_rewrite
from leeway.readers.tables.time_names import find_time_unit, is_time_name
from leeway.readers.tables.time_units import convert_counts, resolve_two_fields
from leeway.readers.tables.timestamps import MIN_EPOCH_SECONDS, SECONDS_PER_UNIT, unwrap_times

_PAST_THE_HOUR = r":([0-9]{1,2})(?::([0-9]{2}(?:[.,][0-9]+)?))?"
_TWO_FIELDS = r"^([0-9]{1,9}):([0-9]{2}(?:[.,][0-9]+)?)$"
_DATE_OR_TIME = r"\d:\d\d|\d[-/.]\d+[-/.]\d"
_MAX_DISTINCT_HOURS = 200_000  # 23 years. dateutil takes about 10 s for them.


class Times(NamedTuple):
    seconds: np.ndarray  # [rows] NaN where a cell is no time.
    is_date_certain: bool = True  # False where another order of day, month and year also fits.
    utc_offsets: np.ndarray | None = None  # [rows] Seconds, if the times have a zone, UTC included.
    day_first: bool | None = None  # If the dates are such as 01/03/2024, and decide it.

    def take(self, indices: np.ndarray | slice) -> Times:
        utc_offsets = None if self.utc_offsets is None else self.utc_offsets[indices]
        return self._replace(seconds=self.seconds[indices], utc_offsets=utc_offsets)

    def to_local(self) -> np.ndarray:
        """Return [rows] the seconds that a clock in the times' own zone shows."""
        return self.seconds if self.utc_offsets is None else self.seconds + self.utc_offsets


def choose_utc(all_times: Sequence[Times]) -> bool:
    """Return whether to join tags on UTC, and not on local times, which those with no zone are."""
    zoned = [(x.seconds, x.utc_offsets) for x in all_times if x.utc_offsets is not None]
    if len(zoned) == len(all_times) or not zoned:
        return bool(zoned)
    densest, densest_offsets = max(zoned, key=lambda x: len(x[0]))
    order = np.argsort(densest)[: np.isfinite(densest).sum()]
    for seconds, offsets in zoned if len(order) else ():
        expected = np.interp(seconds, densest[order], densest_offsets[order], np.nan, np.nan)
        differences = np.abs(offsets - expected)
        if 2 * (differences > 0).sum() > np.isfinite(differences).sum():
            raise InputError(
                f"its tags' times are in zones {np.nanmax(differences) / 3600:g} h apart, and "
                "others state no zone. Export all of them with UTC offsets, or all in one zone."
            )
    return False


@dataclass(frozen=True)
class TimeColumn:
    """The location and the format of a table's times, as detected from a sample."""

    index: int
    name: str
    date_index: int | None = None
    decimal_mark: str | None = None
    is_numeric: bool = False  # Plain numbers, in a unit that is yet to be found.
    cell_unit: str | None = None  # Of numbers such as "5 sec".
    rewrite: Rewrite | None = None
    has_digit_times: bool = False  # 60005 for 06:00:05, beside a date column.
    has_two_fields: bool = False  # 03:59 with no date.
    has_fraction: bool = False  # 03:59.5, which can only be minutes and seconds.

    @classmethod
    def from_sample(
        cls,
        sample: pl.DataFrame,
        names: Sequence[str],
        index: int,
        *,
        date_index: int | None = None,
        decimal_mark: str | None = None,
        is_named_by_task: bool = False,
    ) -> TimeColumn:
        """Detect the format. `sample` has columns named by index, and `names` is the header."""
        column, cells = cls(index, names[index], date_index, decimal_mark), sample[str(index)]
        if date_index is None and cells.dtype in (pl.Duration, pl.Datetime, pl.Date):
            return column
        if date_index is not None:
            column = replace(
                column, has_digit_times=strip_cells(cells).str.contains(r"^\d{5,6}$").any()
            )
        texts = column._get_texts(sample)
        if rewrite := find_rewrite(texts, is_named_by_task or is_time_name(column.name)):
            return replace(column, rewrite=rewrite)
        unit = find_unit(cells)
        unit = unit if unit and find_time_unit(unit) else None
        numbers = NumberFormat(decimal_mark, unit).parse_cells(cells)
        if date_index is None and 2 * numbers.count() > texts.count():
            return replace(column, is_numeric=not cells.dtype.is_temporal(), cell_unit=unit)
        two_fields = texts.filter(texts.str.contains(_TWO_FIELDS))
        return replace(
            column,
            has_two_fields=len(two_fields) > 0,
            has_fraction=two_fields.str.contains("[.,]").any(),
        )

    @property
    def indices(self) -> list[int]:
        return [self.index] if self.date_index is None else [self.date_index, self.index]

    def split_cells(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Parse a batch as far as Polars can, for `compute_times`.

        A long log has few distinct hours, so only those go to dateutil, which is slow.

        Returns:
            `hour`: the text up to the hour, or null where `seconds` is the whole time.
            `seconds`: past that hour.
            `text`: what could not be parsed as a number.
            `two_fields`: with `has_two_fields`, the seconds if such a cell is minutes:seconds.
            `utc_offset`: for a typed column with a zone, in seconds.
        """
        column = cells[str(self.index)]
        hours = unparsed = pl.repeat(None, len(cells), dtype=pl.Categorical, eager=True)
        extra = {}
        if self.is_numeric:
            seconds = NumberFormat(self.decimal_mark, self.cell_unit).parse_cells(column)
            if seconds.null_count() > column.null_count():
                unparsed = strip_cells(column.set(seconds.is_not_null(), None)).cast(pl.Categorical)
        elif self.date_index is None and column.dtype == pl.Duration:
            seconds = column.dt.total_microseconds() / 1e6
        elif self.date_index is None and column.dtype in (pl.Datetime, pl.Date):
            seconds = column.dt.epoch("us") / 1e6
            if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
                offsets = column.dt.base_utc_offset() + column.dt.dst_offset()
                extra["utc_offset"] = offsets.dt.total_seconds().cast(pl.Float32)
        else:
            texts = self._get_texts(cells)
            if self.has_two_fields:
                extra["two_fields"] = _parse_minutes_seconds(texts, _TWO_FIELDS)
                texts = texts.str.replace(_TWO_FIELDS, "0:00")
            seconds = _parse_minutes_seconds(texts, _PAST_THE_HOUR).fill_null(0)
            seconds = seconds.set(texts.is_null(), None)
            hours = unparsed = texts.str.replace(_PAST_THE_HOUR, ":00").cast(pl.Categorical)
        return pl.DataFrame({"hour": hours, "seconds": seconds, "text": unparsed, **extra})

    def compute_times(self, parts: pl.DataFrame, task: Task | None) -> Times:
        """Finish parsing all the batches of `split_cells`.

        With no `task`, plain numbers stay as they are, and an ambiguous date is not an error.
        """
        seconds = parts["seconds"].to_numpy()
        if self.is_numeric:
            counts = seconds = np.where(np.isfinite(seconds), seconds, np.nan)
            if task and not np.isnan(counts).all():
                seconds = convert_counts(counts, self.cell_unit or self.name, task)
            is_utc = _are_unix_times(counts, seconds)
            return Times(seconds, utc_offsets=np.zeros(len(counts), np.float32) if is_utc else None)
        if parts["hour"].null_count() == len(parts):
            utc_offsets = parts["utc_offset"].to_numpy() if "utc_offset" in parts else None
            return Times(seconds, utc_offsets=utc_offsets)
        times = _add_hours(parts["hour"], seconds, task)
        seconds = times.seconds
        if not self.has_two_fields:
            return times._replace(seconds=unwrap_times(seconds, SECONDS_PER_UNIT["d"]))
        two_fields = parts["two_fields"].fill_null(0).to_numpy()
        if self.has_fraction:
            return Times(unwrap_times(seconds + two_fields, SECONDS_PER_UNIT["h"]))
        return Times(
            resolve_two_fields(seconds + 60 * two_fields, seconds + two_fields, self.name, task)
        )

    def infer_seconds(self, sample: pl.DataFrame) -> np.ndarray | None:
        """Return a sample's times, or its plain numbers. None if most cells are neither."""
        is_typed = self.is_numeric or sample[str(self.index)].dtype == pl.Duration
        if not is_typed and not self._get_texts(sample).str.contains(_DATE_OR_TIME).any():
            return None
        try:
            seconds = self.compute_times(self.split_cells(sample), None).seconds
        except InputError:
            return None
        cells = sample[str(self.index)]
        cell_count = (strip_cells(cells) if cells.dtype == pl.String else cells).count()
        return seconds if 2 * np.isfinite(seconds).sum() > cell_count else None

    def _get_texts(self, cells: pl.DataFrame) -> pl.Series:
        texts = strip_cells(cells[str(self.index)])
        if self.has_digit_times:
            texts = texts.str.zfill(6).str.replace(r"^(\d\d)(\d\d)(\d\d)$", "$1:$2:$3")
        if self.date_index is not None:
            days = strip_cells(cells[str(self.date_index)]).str.replace(r"[ T]00:00:00(\.0*)?$", "")
            texts = days + " " + texts
        return texts.str.replace(*self.rewrite) if self.rewrite else texts


def _are_unix_times(counts: np.ndarray, seconds: np.ndarray) -> bool:
    """Return whether `counts`, which give `seconds`, count from 1970, which is in UTC."""
    count, second = (np.fmax.reduce(x, initial=0) for x in (counts, seconds))
    scales = np.array([*SECONDS_PER_UNIT.values()])
    return bool(second >= MIN_EPOCH_SECONDS and np.isclose(count * scales, second).any())


def _parse_minutes_seconds(texts: pl.Series, pattern: str) -> pl.Series:
    """Return the seconds in the two groups of `pattern`, or null where it does not match."""
    minutes, seconds = texts.str.extract_groups(pattern).struct.unnest()
    seconds = seconds.str.replace(",", ".", literal=True).cast(pl.Float64).fill_null(0)
    return 60 * minutes.cast(pl.Float64) + seconds


def _add_hours(hours: pl.Series, seconds: np.ndarray, task: Task | None) -> Times:
    texts = hours.unique().drop_nulls().cast(pl.String).to_list()
    if len(texts) > _MAX_DISTINCT_HOURS:
        raise InputError("its times cannot be read. Write them as 2024-01-31 13:45:00.")
    english = translate_dates(texts)

    def map_hours(values: list[float | None], dtype: type[pl.DataType]) -> np.ndarray:
        return hours.replace_strict(texts, values, return_dtype=dtype).to_numpy()

    orders = dates.list_date_orders(english, task.day_first if task else None)
    parsed = {order: dates.parse_hours(english, order) for order in orders}
    times = {order: seconds + map_hours(x.seconds, pl.Float64) for order, x in parsed.items()}
    if task is None:
        order, is_date_certain = min(times, key=lambda x: dates.rank_times(times[x])), True
    else:
        order, is_date_certain = dates.choose_date_order(times, english)
    offsets = parsed[order].utc_offsets
    is_decided = is_date_certain and order != "ymd" and dates.has_numeric_dates(english)
    return Times(
        times[order],
        is_date_certain,
        map_hours([*map(float, offsets)], pl.Float32) if offsets else None,
        order == "dmy" if is_decided else None,
    )
