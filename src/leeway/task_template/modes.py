"""Finds the column that says when a loop is in automatic mode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leeway.readers.tables.column_requests import list_name_spellings
from leeway.readers.tables.header import strip_name
from leeway.task_template.sample import SampleColumn
from leeway.task_template.tags import Affinity, Role, compute_affinity

_AUTOMATIC = re.compile("aut(o(mati[ck])?)?|r?cas(c(ade)?)?|kaskade", re.I | re.A)
_MANUAL = re.compile("i?man(u[ae]l)?|hand", re.I | re.A)
# A numeric code is manual if the action moves this much less often than under the busiest code.
_MAX_MANUAL_MOVE_RATIO = 0.2
_MIN_CODE_ROWS = 10
_MIN_RUNNING_SHARE = 0.1  # Of the rows, both running and stopped.
_MAX_RUNNING_ERROR_RATIO = 0.3  # Of the median error while running, to that while stopped.


@dataclass(frozen=True, eq=False)
class Mode:
    column: SampleColumn
    is_automatic: np.ndarray  # [rows]
    literals: list[str]  # The automatic values, as a formula spells them.

    @property
    def rule(self) -> str | None:
        """The condition for `valid`, or None if a formula cannot name the column."""
        name, key = self.column.name, self.column.key
        if strip_name(str(key)) not in map(strip_name, list_name_spellings(name)):
            return None
        return " or ".join(f"{name} == {literal}" for literal in self.literals)


def find_mode(
    columns: Sequence[SampleColumn], action: SampleColumn, is_only_action: bool
) -> Mode | None:
    """Return the mode of `action`: from a column with its tag, or from one with no tag."""
    min_affinity = Affinity.NONE if is_only_action else Affinity.RELATED
    affinities = {x: compute_affinity(x.tag, action.tag) for x in columns if x.labels is not None}
    for column in sorted(affinities, key=affinities.__getitem__, reverse=True):
        is_generic = not column.tag.stem
        is_shared = affinities[column] == Affinity.RELATED and not is_generic and not is_only_action
        if affinities[column] < min_affinity or (is_shared and not column.tag.numbers):
            continue
        if mode := _read_words(column):
            return mode
        is_own = affinities[column] == Affinity.SAME or is_generic
        if is_own and column.tag.role == Role.MODE and (mode := _read_codes(column, action)):
            return mode
    return None


def _read_words(column: SampleColumn) -> Mode | None:
    """Read a column of words such as AUTO and CAS. A beside M is automatic too."""
    assert column.labels is not None
    labels = sorted(set(column.labels))
    words = ["A"] if labels == ["A", "M"] else [x for x in labels if _AUTOMATIC.fullmatch(x)]
    if not words and not all(map(_MANUAL.fullmatch, labels)):
        return None
    return Mode(column, np.isin(column.labels, words), [f"'{x}'" for x in words])


def _read_codes(column: SampleColumn, action: SampleColumn) -> Mode | None:
    """Read a column of numbers, which each maker defines differently, by the action's moves."""
    if not column.is_numeric:
        return None
    has_moved = np.diff(action.values, prepend=action.values[0]) != 0
    codes, indices, counts = np.unique(column.values, return_inverse=True, return_counts=True)
    rates = np.bincount(indices, has_moved) / np.maximum(counts, _MIN_CODE_ROWS)
    is_automatic = rates > _MAX_MANUAL_MOVE_RATIO * rates.max()
    if not is_automatic.any():
        return None
    return Mode(column, is_automatic[indices], [f"{x:.15g}" for x in codes[is_automatic]])


def find_run_status(columns: Sequence[SampleColumn], errors: np.ndarray) -> Mode | None:
    """Return the 0/1 column, such as a fan's status, without which `errors` are far larger."""
    ratios, sizes = {}, np.abs(errors)
    for column in columns:
        if (
            column.is_binary
            and _MIN_RUNNING_SHARE <= column.values.mean() <= 1 - _MIN_RUNNING_SHARE
        ):
            is_on = column.values == 1
            ratios[column] = np.median(sizes[is_on]) / (np.median(sizes[~is_on]) or np.nan)
    best = min(
        (x for x in ratios if ratios[x] < _MAX_RUNNING_ERROR_RATIO),
        key=ratios.__getitem__,
        default=None,
    )
    return best and Mode(best, best.values == 1, ["1"])
