"""The sliding window of recent rows that is a controller's input."""

from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np


class Window(NamedTuple):
    """A batch of windows, oldest row first, in plant units, as NumPy or JAX arrays."""

    readings: Any  # [batch, history, signals]
    applied: Any  # [batch, history, actions]: the action in force when each row was read

    @classmethod
    def from_initial_row(cls, readings: np.ndarray, applied: np.ndarray, history: int) -> Window:
        """Return the window at the start of an episode: `history` copies of its first row.

        Args:
            readings: Shape [batch, signals].
            applied: Shape [batch, actions].
            history: The number of rows in the window.
        """
        return cls(*(np.repeat(row[:, None], history, axis=1) for row in (readings, applied)))

    @classmethod
    def from_transition(
        cls, previous_readings: Any, readings: Any, applied: Any, xp: ModuleType = np
    ) -> Window:
        """Return the least that a transition's reward and failure rule read.

        Args:
            previous_readings: [batch, signals] Only for `change()` of a disturbance or a setpoint.
            readings: [batch, signals] The row in which the action is chosen.
            applied: [batch, actions] The action in force in that row.
            xp: The array namespace: NumPy or jax.numpy.
        """
        return cls(xp.stack([previous_readings, readings], axis=1), applied[:, None])

    def append_row(self, readings: Any, action: Any, xp: ModuleType = np) -> Window:
        """Return the window one period later, without its oldest row.

        Args:
            readings: [batch, signals] The readings that followed `action`.
            action: [batch, actions] The action that was applied.
            xp: The array namespace: NumPy or jax.numpy.
        """
        return Window(
            xp.concatenate([self.readings[:, 1:], readings[:, None]], axis=1),
            xp.concatenate([self.applied[:, 1:], action[:, None]], axis=1),
        )

    def select_batch(self, rows: np.ndarray) -> Window:
        """Return the windows that `rows`, a mask or indices, selects on the batch axis."""
        return Window(self.readings[rows], self.applied[rows])


class PreviewWindow(Window):
    """A window that also carries the future values of the task's previewed signals."""

    preview: Any = None  # [batch, preview size], as in `leeway.data.preview`. None if unknown.

    @classmethod
    def from_preview(cls, window: Window, preview: Any) -> Self:
        extended = cls(*window)
        extended.preview = preview
        return extended


def get_preview(window: Window) -> Any:
    """Return the window's preview, or None if it has none."""
    return window.preview if isinstance(window, PreviewWindow) else None
