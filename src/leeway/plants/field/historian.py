"""What a plant's historian stores of its live signals."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Historian:
    """The storage settings. The default stores the very samples that the controller read.

    The arrays have shape [signals + actions] and are in plant units. Zero disables a setting.
    """

    has_own_noise: bool = False  # It samples each sensor separately from the controller.
    resolutions: np.ndarray | float = 0
    deadbands: np.ndarray | float = 0  # A value is stored once it has changed by this much.

    def store_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows`, [rows, signals + actions], quantized, and held between stored values."""
        stored = rows.copy()
        settings = np.broadcast_arrays(self.resolutions, self.deadbands, rows[0])[:2]
        for column, resolution, deadband in zip(stored.T, *settings, strict=True):
            if resolution:
                column[:] = resolution * np.round(column / resolution)
            if deadband:
                values, threshold = column.tolist(), deadband * (1 - 1e-9)  # Rounding error.
                held = values[0]
                column[:] = [held := x if abs(x - held) >= threshold else held for x in values]
        return stored
