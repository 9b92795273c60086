"""Any supported table as a wide table of named signals, for use without a task."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from leeway.errors import InputError
from leeway.readers.tables.formats import ROW, RawTable, get_file_stem, open_table
from leeway.readers.tables.index_columns import IndexColumns
from leeway.readers.tables.long_layout import LongLayout, find_long_layout, has_generic_name
from leeway.readers.tables.long_table import TagSamples, scan_long_table
from leeway.readers.tables.numbers import detect_decimal_mark, parse_values
from leeway.readers.tables.resampling import Stream, order_streams, resample_streams
from leeway.readers.tables.storage import Role, derive_period
from leeway.readers.tables.tag_times import find_tag_times, has_own_times
from leeway.readers.tables.time_column import TimeColumn, choose_utc
from leeway.readers.tables.time_names import is_time_name
from leeway.readers.tables.timestamps import MAX_EPOCH_SECONDS, MIN_EPOCH_SECONDS

# These bound the time and the memory.
_MAX_TAGS, _MAX_CELLS, _MAX_ROWS = 2000, 5_000_000, 100_000
# Of the densest tag's samples. A tag with fewer is taken for a setpoint. Chosen empirically.
_MAX_STATUS_FRACTION = 0.1
_DETECTION_ROWS, _MAX_LONG_COLUMNS = 500, 20


class WideView(NamedTuple):
    names: list[str]  # Of the columns. Each is what a task gives as `column` or `time`.
    cells: pl.LazyFrame  # The columns, named by their index from 0, and `ROW`.
    # For tags that were joined, whose time is the first column: its name in each file.
    time_names: tuple[str, ...] = ()


class _TagFile(NamedTuple):
    time_name: str
    samples: dict[str, TagSamples]
    is_truncated: dict[str, bool]  # The file has more samples of the tag.


@contextmanager
def open_wide_view(sources: Sequence[Any], encoding: str | None) -> Generator[WideView]:
    """Open paths or data frames as one table with a column for each signal.

    If the first source is wide, that is the result, resampled if its tags have their own times.
    Otherwise the tags of all the long tables and files of one tag are resampled. Resampling gives
    at most 100,000 rows and 5,000,000 cells.
    """
    files = []
    for source in sources:
        with open_table(source, [], encoding) as raw_table:
            found = _find_tag_columns(raw_table)
            if found and (found[1].tag_indices or len(sources) > 1):
                files.append(_read_tags(raw_table, *found, get_file_stem(source)))
            elif not files and (own_times := _find_own_times(raw_table)):
                files = _read_own_times(raw_table, *own_times)
                break
            elif not files:
                yield WideView(raw_table.header.names, raw_table.cells)
                return
    yield _join_tags(files)


def _find_tag_columns(raw_table: RawTable) -> tuple[IndexColumns, LongLayout] | None:
    header = raw_table.header
    if len(header.names) > _MAX_LONG_COLUMNS:
        return None
    sample = raw_table.cells.head(_DETECTION_ROWS).collect()
    if (time := _find_time_column(sample, header.names)) is None:
        return None
    layout = find_long_layout(header, sample, time.indices)
    return layout and (IndexColumns(header, time, None), layout)


def _find_own_times(raw_table: RawTable) -> tuple[TimeColumn, dict[int, TimeColumn]] | None:
    """Return the first time column, and that of each value column, if a row is not one instant."""
    names = raw_table.header.names
    time_indices = [i for i, name in enumerate(names) if is_time_name(name)]
    values = [i for i, name in enumerate(names) if i not in time_indices and name]
    if len(time_indices) < 2 or not values or len({names[i] for i in values}) < len(values):
        return None
    sample = raw_table.cells.head(_DETECTION_ROWS).collect()
    mark = detect_decimal_mark(sample)
    main = TimeColumn.from_sample(sample, names, time_indices[0], decimal_mark=mark)
    if (main_times := main.infer_seconds(sample)) is None:
        return None
    own = {
        index: tag.column
        for index, tag in find_tag_times(sample, names, main, values).items()
        if tag.is_certain and (times := tag.column.infer_seconds(sample)) is not None
        if has_own_times(main_times, times, tag, main, can_join=True)
    }
    return (main, dict.fromkeys(values, main) | own) if own else None


def _read_own_times(
    raw_table: RawTable, main: TimeColumn, times: dict[int, TimeColumn]
) -> list[_TagFile]:
    """Read each value column, by index in `times`, as if it were the file of one tag."""
    header, row_count = raw_table.header, min(_MAX_ROWS, _MAX_CELLS // len(times))
    head = raw_table._replace(cells=raw_table.cells.head(row_count).collect().lazy())
    files = (
        _read_tags(head, IndexColumns(header, time, None), LongLayout([], [index], None, None), "")
        for index, time in times.items()
    )
    return [file._replace(time_name=main.name) for file in files]


def _find_time_column(sample: pl.DataFrame, names: list[str]) -> TimeColumn | None:
    """Return the column, or the pair of date and time, that has the most distinct times."""
    mark = detect_decimal_mark(sample)
    columns = [
        TimeColumn.from_sample(sample, names, i, decimal_mark=mark) for i in range(len(names))
    ]
    times = {
        x: seconds
        for x in columns
        if not x.is_numeric or is_time_name(x.name) or not (x.name or x.index)
        if (seconds := x.infer_seconds(sample)) is not None
    }
    for date, clock in zip(times, [*times][1:], strict=False):
        is_pair = np.nanmax(times[clock]) < MIN_EPOCH_SECONDS <= np.nanmin(times[date])
        if is_pair and date.name and not clock.is_numeric:
            return TimeColumn.from_sample(sample, names, clock.index, date_index=date.index)
    return min(times, key=lambda x: (x.is_numeric, -len(np.unique(times[x]))), default=None)


def _read_tags(
    raw_table: RawTable, index_columns: IndexColumns, layout: LongLayout, file_stem: str
) -> _TagFile:
    counts = Counter[str]()
    is_truncated: dict[str, bool] = {}

    def select_first_rows(tags: pl.Series, distinct: list[str]) -> pl.Series:
        if (tag_count := len(counts.keys() | distinct)) > _MAX_TAGS:
            raise InputError(
                f"it has over {_MAX_TAGS:,} tags, the limit without a task. Write a task that "
                "names those to read."
            )
        quota = min(_MAX_ROWS, _MAX_CELLS // max(tag_count, 1))
        selected = [x for x in distinct if counts[x] < quota and not is_truncated.get(x.strip())]
        is_truncated.update({x.strip(): True for x in {*distinct} - {*selected}})
        is_selected = tags.is_in(selected)
        counts.update(dict(tags.filter(is_selected).value_counts().rows()))
        return is_selected

    samples = scan_long_table(raw_table, index_columns, layout, select_first_rows, None).samples
    names = raw_table.header.names
    if not layout.tag_indices:
        name = names[layout.value_indices[0]]
        name = file_stem if has_generic_name(name) and file_stem else name
        samples, is_truncated = {name: samples[""]} if samples else {}, {name: bool(is_truncated)}
    time_name = " + ".join(names[i] for i in index_columns.indices)
    return _TagFile(time_name, {x: y for x, y in samples.items() if x}, is_truncated)


def _join_tags(files: Sequence[_TagFile]) -> WideView:
    parts: dict[str, list[TagSamples]] = {}
    for file in files:
        for tag, samples in file.samples.items():
            parts.setdefault(tag, []).append(samples)
    if not parts:
        raise InputError("it has no rows of numbers under its header. Export it again.")
    streams, cells = {}, {}
    max_sample_count = max(sum(len(x.texts) for x in samples) for samples in parts.values())
    is_zoned = choose_utc([x.index.times for y in parts.values() for x in y if x.index.times])
    tag_texts = {tag: pl.concat(map(_mask_bad_samples, samples)) for tag, samples in parts.items()}
    marks = {tag: detect_decimal_mark([x.head(_DETECTION_ROWS)]) for tag, x in tag_texts.items()}
    table_mark = mode(filter(None, marks.values())) if any(marks.values()) else None
    for tag, samples in parts.items():
        texts = tag_texts.pop(tag)
        numbers = parse_values(texts, marks[tag] or table_mark)
        is_text = 2 * numbers.count() < texts.count()
        cells[tag] = texts if is_text else numbers
        own_times = [x.index.times for x in samples if x.index.times]
        times = np.concatenate([x.seconds if is_zoned else x.to_local() for x in own_times])
        values = (texts.rank("dense") if is_text else numbers).cast(pl.Float64).to_numpy()
        is_status = is_text or len(times) < _MAX_STATUS_FRACTION * max_sample_count
        streams[tag] = Stream(times, values, Role.STATUS if is_status else Role.DISTURBANCE)
    ordered = order_streams(streams, None)
    period = derive_period([x.storage for x in ordered.values()])
    truncated = {tag for file in files for tag in file.samples if file.is_truncated.get(tag)}
    start = np.median([x.times[0] for x in ordered.values()])
    row_count = min(_MAX_ROWS, _MAX_CELLS // len(ordered))
    end = min([start + row_count * (period or 0), *(ordered[x].times[-1] for x in truncated)])
    ordered = {tag: x.truncate(end) for tag, x in ordered.items() if x.times[0] <= end}
    times, indices = resample_streams(ordered, period)
    time_column = pl.Series(times)
    if len(times) and MIN_EPOCH_SECONDS <= times[0] <= times[-1] < MAX_EPOCH_SECONDS:
        time_column = (time_column * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
    columns = [cells[x].gather(pl.Series(indices[x]).replace(-1, None)) for x in ordered]
    frame = pl.DataFrame({str(i): x for i, x in enumerate([time_column, *columns])})
    time_names = tuple(dict.fromkeys(file.time_name for file in files))
    return WideView([time_names[0], *ordered], frame.with_row_index(ROW).lazy(), time_names)


def _mask_bad_samples(samples: TagSamples) -> pl.Series:
    return samples.texts.cast(pl.String).set(pl.Series(~samples.is_good), None)
