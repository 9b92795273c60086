"""Separates the original controller's rows from those of a controller that replaced it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.sysid.control_law.estimation import estimate_control_law
from leeway.sysid.control_law.law import ControlLaw
from leeway.sysid.control_law.retuning import MAX_GAIN_RATIO, is_same_loop, select_latest_tuning

# All chosen empirically.
MIN_ORIGINAL_ROW_COUNT = 100
_MAX_MATCHED_RATIO = 1.6  # In place of `MAX_GAIN_RATIO`, where one PID matches all sources.
_MAX_GROUP_COUNT, _GROUP_SIZE_RANGE = 30, (500, 30_000)  # Rows from which a group is complete.


class OriginalController(NamedTuple):
    """The controller that was in charge before Leeway, and where it was.

    Attributes:
        law: Estimated from the rows whose dial is 0. The others count as automatic.
        dials: [rows] 0 under the original controller. NaN in a source that has no dial column and
            follows another law than the oldest source does.
    """

    law: ControlLaw
    dials: np.ndarray


def find_original_controller(log: Log) -> OriginalController:
    """Estimate the control law without the rows of a later controller.

    If that leaves too few rows, every row counts as the original controller's. A loop that was
    retuned has its latest settings.
    """
    law, dials = _separate_controllers(log)
    return OriginalController(select_latest_tuning(log.filter_rows(dials == 0), law), dials)


def _separate_controllers(log: Log) -> OriginalController:
    dials = np.zeros(len(log)) if log.dials is None else log.dials
    if (dials == 0).sum() < MIN_ORIGINAL_ROW_COUNT:
        dials = np.zeros(len(log))
    pooled = OriginalController(_estimate_law(log, dials == 0), dials)
    if log.source_indices is None:
        return pooled
    sources = np.where(dials == 0, _group_sources(log, log.source_indices), -1)
    oldest, *others = np.unique(sources[dials == 0]).tolist()
    reference = _estimate_law(log, sources == oldest) if others else None
    is_moving = np.ptp(log.actions, axis=0) > 0
    if not (reference and reference.is_usable[is_moving].all()):
        return pooled
    laws = {x: estimate_control_law(log.filter_rows(sources == x)) for x in others}
    # A robust fit can match although many rows follow another law.
    is_matched = bool(pooled.law.is_usable[is_moving].all())
    similar = [x for x in others if _is_same_law(reference, laws[x], is_matched)]
    if is_matched and similar == others:
        return pooled
    for kept in (similar, [x for x in similar if laws[x].is_usable[is_moving].all()]):
        is_original = np.isin(sources, [oldest, *kept])
        if (law := _estimate_law(log, is_original)).is_usable[is_moving].all():
            return OriginalController(law, np.where(is_original | (dials > 0), dials, np.nan))
    return pooled


def _group_sources(log: Log, source_indices: np.ndarray) -> np.ndarray:
    """Return [rows] group numbers that rise with time. Many short sources share a group."""
    _, first_rows, sources, sizes = np.unique_all(source_indices)
    times = first_rows if log.timestamps is None else log.timestamps[first_rows]
    groups, group, size = np.zeros(len(sizes), int), 0, 0
    for index in np.argsort(times, stable=True):
        if size >= np.clip(len(log) / _MAX_GROUP_COUNT, *_GROUP_SIZE_RANGE):
            group, size = group + 1, 0
        groups[index], size = group, size + sizes[index]
    return groups[sources]


def _estimate_law(log: Log, is_selected: np.ndarray) -> ControlLaw:
    """Return the law of the selected rows, with `is_automatic` for every row of `log`."""
    law = estimate_control_law(log.filter_rows(is_selected))
    is_automatic = np.tile([loop is not None for loop in law.loops], (len(log), 1))
    is_automatic[is_selected] = law.is_automatic
    return replace(law, is_automatic=is_automatic)


def _is_same_law(reference: ControlLaw, law: ControlLaw, is_pool_matched: bool) -> bool:
    """Compare one source's law with the oldest's, leniently if one PID matches all sources."""
    max_ratio = _MAX_MATCHED_RATIO if is_pool_matched else MAX_GAIN_RATIO
    return all(
        is_same_loop(expected, loop, max_ratio) if loop else is_pool_matched
        for expected, loop in zip(reference.loops, law.loops, strict=True)
        if expected
    )
