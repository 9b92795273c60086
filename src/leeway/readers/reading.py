"""`read_log`: from files, data frames or arrays to one checked `Log`."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, cast

from leeway.data.labeling import NoTransitionError
from leeway.data.log import Log, merge_labels
from leeway.data.recording import is_recording
from leeway.data.task import Task, is_same_period
from leeway.errors import InputError
from leeway.files import StrPath
from leeway.readers import converters, d4rl, minari
from leeway.readers.archives import ARCHIVE_SUFFIXES, open_archive, refuse_pickle
from leeway.readers.dials import DIAL_COLUMN, attach_dials


class Frame(Protocol):
    """A data frame of pandas or Polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class JoinedTables:
    """Tables that make one log only together, such as a file for each tag."""

    tables: Sequence[Any]


Source = StrPath | Mapping[str, Any] | Frame | Log | JoinedTables
Sources = Source | Sequence[Source]


def read_log(source: Sources, task: Task | StrPath | None = None) -> Log:
    """Read one or more sources into one checked `Log`.

    Args:
        source: A table, a data frame, an HDF5 or NPZ file, a mapping of arrays, or a list of them.
        task: A `Task`, a built-in name or a TOML file. It may be omitted if the log stores one.
    """
    given_task, labeled_logs, empty_errors = None if task is None else Task.load(task), [], []
    for label, read in _iterate_readers(list_sources(source), given_task):
        try:
            labeled_logs.append((label, read()))
        except NoTransitionError as error:  # One of many daily files may be all in manual mode.
            empty_errors.append(error)
    if not labeled_logs:
        raise empty_errors[0]
    first_label, first = labeled_logs[0]
    for label, log in labeled_logs:
        period, other_period = first.task.period, log.task.period
        if period and other_period and not is_same_period(other_period, period):
            raise InputError(
                f"{label} has a period of {other_period:g} s, and {first_label} one of {period:g} "
                "s. Give logs of one period."
            )
        if not log.task.is_equivalent(first.task):
            raise InputError(
                f"{first_label} and {label} store different tasks. Give the one to use with --task."
            )
    log = first if len(labeled_logs) == 1 else Log.concatenate([log for _, log in labeled_logs])
    if not empty_errors:
        return log
    labels = merge_labels([log.labels, *(error.labels for error in empty_errors)])
    return replace(
        log, defect_counts=log.defect_counts + Counter(idle=len(empty_errors)), labels=labels
    )


def list_sources(source: Sources) -> Sequence[Source]:
    """Return `source` as a non-empty sequence of sources."""
    sources = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not sources:
        raise InputError("No log was given. Name at least one file.")
    return sources


def group_sources(sources: Sequence[Source], task: Task) -> Sequence[Source]:
    """Return sources that can each be read alone. Tables that need each other become one."""
    indices = [i for i, x in enumerate(sources) if _is_table(x)]
    if len(indices) < 2:
        return sources
    from leeway.readers.tables.table_set import group_tables  # Polars is slow to import.

    tables = [get_table(sources[i]) for i in indices]
    for group in group_tables(tables, task, prefix_errors):
        if len(group.positions) > 1:
            joined = {indices[i] for i in group.positions}
            others = [x for i, x in enumerate(sources) if i not in joined]
            return [*others, JoinedTables([tables[i] for i in group.positions])]
    return sources


def list_tables(table: Path | Frame | JoinedTables | None) -> Sequence[Any]:
    """Return the paths or data frames of a result of `get_table`."""
    if isinstance(table, JoinedTables):
        return table.tables
    return [] if table is None else [table]


def get_table(source: Source) -> Path | Frame | JoinedTables | None:
    """Return the source's path or data frame if it is a table, and None otherwise."""
    if isinstance(source, JoinedTables):
        return source
    if not isinstance(source, str | os.PathLike):
        # Inspect the class, because a lazy frame's `columns` would resolve its schema.
        return cast(Frame, source) if hasattr(type(source), "columns") else None
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if not path.is_file() or minari.find_data_directory(path):
        return None
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        return path
    with prefix_errors(path):
        refuse_pickle(path)
    with open_archive(path) as arrays:
        return None if converters.holds_transitions(arrays) else path


@contextmanager
def prefix_errors(source: Source) -> Generator[None]:
    """Prefix the message of any `InputError` raised in the block with the source's name."""
    try:
        yield
    except InputError as error:
        error.args = (" ".join(f"{_format_source(source)}: {error}".splitlines()),)
        raise


def _is_table(source: Source) -> bool:
    return not is_recording(source) and get_table(source) is not None


def _iterate_readers(
    sources: Sequence[Source], task: Task | None
) -> Iterator[tuple[str, Callable[[], Log]]]:
    """Yield the name of each log, which may span several tables, and a function that reads it."""
    row_hashes: list | None = [] if len(sources) > 1 else None
    for is_table, run in groupby(sources, _is_table):
        if is_table:
            tables = [x for source in run for x in list_tables(get_table(source))]
            yield from _iterate_table_readers(tables, task, row_hashes)
            continue
        for source in run:
            if is_recording(source):
                path = Path(cast(StrPath, source))
                yield str(path), partial(_read_recording, path, task, row_hashes)
            else:
                yield _format_source(source), partial(_read_arrays, source, task)


def _iterate_table_readers(
    tables: Sequence[Any], task: Task | None, row_hashes: list | None
) -> Iterator[tuple[str, Callable[[], Log]]]:
    if task is None:
        with prefix_errors(tables[0]):
            if isinstance(tables[0], Path):
                refuse_pickle(tables[0])
            raise InputError("a table needs --task. `leeway inspect` prints one to start from.")
    # Polars is slow to import.
    from leeway.readers.tables.columns import build_columns
    from leeway.readers.tables.episodes import build_log
    from leeway.readers.tables.table_set import TableGroup, group_tables

    def read_group(group: TableGroup, label: str) -> Log:
        with prefix_errors(label):
            log = build_log(build_columns(group.tables, group.request), task, row_hashes)
        names = {name.strip().lower() for table in group.tables for name in table.header.names}
        if DIAL_COLUMN not in names:
            return log
        return attach_dials(log, partial(read_log, [tables[i] for i in group.positions]))

    for group in group_tables(tables, task, prefix_errors):
        label = _format_source(tables[group.positions[0]])
        if len(group.positions) > 1:
            label += f", joined with {len(group.positions) - 1} more"
        yield label, partial(read_group, group, label)


def _read_arrays(source: Source, task: Task | None) -> Log:
    if isinstance(source, Log):
        if task is not None and not task.is_equivalent(source.task):
            raise InputError("This log was read under another task. Read it again with this one.")
        if task is None or not (task.loops or task.responses):
            return source
        priors = {"loops": task.loops, "responses": task.responses}
        return replace(source, task=source.task.model_copy(update=priors))
    if not isinstance(source, str | os.PathLike | Mapping):
        kind = type(source).__name__
        raise InputError(f"A log is a file, a data frame or a mapping of arrays, not a {kind}.")
    if not isinstance(source, Mapping) and (directory := minari.find_data_directory(Path(source))):
        with prefix_errors(source):
            return minari.read_dataset(directory, task)
    archive_context = (
        nullcontext(source) if isinstance(source, Mapping) else open_archive(Path(source))
    )
    with archive_context as stored, prefix_errors(source):
        arrays = converters.convert_to_d4rl(stored)
        return d4rl.from_arrays(arrays, d4rl.resolve_task(arrays, task), may_have_faults=True)


def _read_recording(path: Path, task: Task | None, row_hashes: list | None) -> Log:
    from leeway.readers.recording import open_recording  # Polars is slow to import.
    from leeway.readers.tables.episodes import build_log
    from leeway.readers.tables.table_set import read_columns

    with prefix_errors(path):
        frame, table_task, task = open_recording(path, task)
        log = build_log(read_columns([frame], table_task), table_task, row_hashes)
        if DIAL_COLUMN in frame:
            log = attach_dials(log, partial(read_log, frame))
        assert log.task.period is not None
        return replace(log, task=task.with_period(log.task.period))


def _format_source(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The log"
