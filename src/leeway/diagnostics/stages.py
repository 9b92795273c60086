"""Detects an action that takes only a few values, such as a heat pump's stages."""

from collections.abc import Iterator

import numpy as np

from leeway.data.log import Log
from leeway.diagnostics.finding import Finding, FindingKind

_MAX_STAGE_COUNT = 6
_MIN_MOVES_PER_STAGE = 2  # With fewer, it may be an operator's steps of a continuous action.
_SPACING_TOLERANCE = 0.02  # Relative to the range. It admits 0, 33, 67 and 100.


def find_stages(values: np.ndarray) -> list[float] | None:
    """Return the few values that an action, [rows], keeps returning to, or None."""
    changed = values[1:][values[1:] != values[:-1]]
    if len(np.unique(changed[: 20 * _MAX_STAGE_COUNT])) > _MAX_STAGE_COUNT:  # Avoids a long sort.
        return None
    stages = np.unique(np.append(changed, values[:1]))
    if not 2 <= len(stages) <= _MAX_STAGE_COUNT or len(changed) < _MIN_MOVES_PER_STAGE * len(
        stages
    ):
        return None
    rounded = [float(f"{x:.6g}") for x in stages]
    return rounded if len(set(rounded)) == len(rounded) else None


def are_regular_stages(stages: list[float]) -> bool:
    """Return whether `stages` count in whole steps, or divide 0 to 1 or to 100 evenly.

    Other values may be the levels of a test signal on a continuous action.
    """
    if stages[0] in (-1, 0, 1) and np.all(np.diff(stages) == 1):
        return True
    even = np.linspace(0, stages[-1], len(stages))
    return stages[-1] in (1, 100) and np.allclose(stages, even, 0, _SPACING_TOLERANCE * stages[-1])


def detect_staged_actions(log: Log) -> Iterator[Finding]:
    """Find an action with a few values that the task does not declare."""
    for (name, spec), values in zip(log.task.actions.items(), log.actions.T, strict=True):
        if spec.values is None and (stages := find_stages(values)):
            listed = ", ".join(f"{x:g}" for x in stages)
            yield Finding(
                FindingKind.STAGED_ACTION,
                name,
                f"The action {name} takes only {len(stages)} levels ({listed}), while the "
                "controller will give values between them. If the actuator is staged, add "
                f"values = [{listed}] to it in the task, with any min_dwell in seconds.",
            )
