"""The time and episode columns of a table, wide or long."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from leeway.data.signals import list_spellings
from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.tables.cells import RowIndex, normalize_labels
from leeway.readers.tables.column_requests import find_column_pair
from leeway.readers.tables.formats import ROW, RawTable
from leeway.readers.tables.header import Header, strip_name
from leeway.readers.tables.numbers import detect_decimal_mark
from leeway.readers.tables.time_column import TimeColumn


class IndexParts(NamedTuple):
    """One batch of the index columns, parsed as far as a batch allows."""

    rows: np.ndarray
    time_parts: pl.DataFrame | None
    episodes: pl.Series | None


class IndexColumns(NamedTuple):
    header: Header
    time: TimeColumn | None
    episode_index: int | None

    @classmethod
    def from_task(cls, raw_table: RawTable, sample: pl.DataFrame, task: Task) -> IndexColumns:
        header, time, episode_index = raw_table.header, None, None
        indices = [] if raw_table.time_index is None else [raw_table.time_index]
        time_key = strip_name(task.time) if isinstance(task.time, str) else None
        matches = [i for i, x in enumerate(header.names) if x and strip_name(x) == time_key]
        if len({header.names[i] for i in matches}) == 1 < len(matches):
            indices = matches[:1]  # The others are the times of other tags.
        elif task.time:
            indices = find_column_pair(header, "the time", task.time)
        if indices:
            time = TimeColumn.from_sample(
                sample,
                header.names,
                indices[-1],
                date_index=indices[0] if len(indices) > 1 else None,
                decimal_mark=task.decimal
                or detect_decimal_mark([sample[str(indices[-1])]])
                or detect_decimal_mark(sample)
                or ("," if raw_table.separator == ";" else None),
                is_named_by_task=True,
            )
        if task.episode:
            episode_index = header.require_column("the episode", list_spellings(task.episode))
        return cls(header, time, episode_index)

    @property
    def indices(self) -> list[int]:
        indices = [*(self.time.indices if self.time else ()), self.episode_index]
        return [index for index in indices if index is not None]

    def split_cells(self, batch: pl.DataFrame) -> IndexParts:
        episodes = None
        if self.episode_index is not None:
            episodes = normalize_labels(batch[str(self.episode_index)]).cast(pl.Categorical)
        time_parts = _split_times(self.time, batch) if self.time else None
        return IndexParts(batch[ROW].to_numpy(), time_parts, episodes)

    def build_index(
        self, batches: Sequence[IndexParts], is_data: np.ndarray, task: Task | None
    ) -> RowIndex:
        """Finish parsing. A row of `is_data` may lack a time, but an unreadable one is an error."""
        rows, times = np.concatenate([batch.rows for batch in batches]), None
        if self.time:
            parts = pl.concat(x.time_parts for x in batches if x.time_parts is not None)
            times = self.time.compute_times(parts, task)
            untimed = np.flatnonzero(np.isnan(times.seconds) & is_data)
            has_digit = parts["text"].gather(untimed).cast(pl.String).str.contains(r"\d")
            if has_digit.any():
                raise InputError(
                    f"row {rows[untimed[has_digit.arg_true()[0]]]}, "
                    f"{self.header.format_column(self.time.index)}: the time cannot be read. Write "
                    "it as a number of seconds, or as 2024-01-31 13:45:00."
                )
        episodes = [batch.episodes for batch in batches if batch.episodes is not None]
        return RowIndex(rows, times, pl.concat(episodes) if episodes else None)


def _split_times(time: TimeColumn, batch: pl.DataFrame) -> pl.DataFrame:
    """As `time.split_cells`, but once for each run of equal cells, which a long table has."""
    cells = batch.select(map(str, time.indices))
    if len(cells) < 2 or any(dtype != pl.String for dtype in cells.dtypes):
        return time.split_cells(cells)
    is_first = pl.select(pl.any_horizontal(x.ne_missing(x.shift()) for x in cells)).to_series()
    is_first[0] = True
    if is_first.all():
        return time.split_cells(cells)
    return time.split_cells(cells.filter(is_first))[is_first.cum_sum() - 1]
