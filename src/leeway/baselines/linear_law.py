"""A linear control law in velocity form, on a window of rows.

Its move is 0 when the window is constant and on target, so it is offset-free whatever its gains.
It starts from the applied action, so it takes over without a bump and cannot wind up.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.baselines.objective import Targets
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.plant_model import PlantModel


class LoopSignals(NamedTuple):
    """Maps a window to a law's channels: outputs, targets, disturbances and applied actions.

    Outputs, targets and actions are in the coordinates in which the plant model is linear.
    """

    output_selection: Any  # [signals, outputs]
    disturbance_selection: Any  # [signals, disturbances]
    targets: Targets
    output_characteristic: Characteristic
    action_characteristic: Characteristic

    @classmethod
    def from_model(cls, task: Task, model: PlantModel, targets: Targets) -> Self:
        names = np.array([*task.signals])[:, None]
        disturbances = np.array(model.inputs[len(task.actions) :], str)
        return cls(
            1.0 * (names == model.outputs),
            1.0 * (names == disturbances),
            targets,
            model.output_characteristic,
            model.action_characteristic,
        )

    @property
    def output_count(self) -> int:
        return self.output_selection.shape[1]

    def shift_outputs(self, readings: Any, deviations: Any, xp: ModuleType = np) -> Any:
        """Return `readings`, [..., signals], with `deviations` added to the linearized outputs."""
        if not self.output_characteristic.is_identity:
            outputs = readings @ self.output_selection
            deviations = self.output_characteristic.shift(outputs, deviations, xp) - outputs
        return readings + deviations @ self.output_selection.T

    def __call__(self, window: Window, xp: ModuleType = np) -> Any:
        """Return [..., rows, channels]."""
        readings, linearize = window.readings, self.output_characteristic.apply
        parts = [
            linearize(readings @ self.output_selection, xp),
            linearize(self.targets(readings, xp), xp),
            readings @ self.disturbance_selection,
            self.action_characteristic.apply(window.applied, xp),
        ]
        return xp.concatenate([part for part in parts if part.shape[-1]], axis=-1)


class LinearLaw(NamedTuple):
    """Linear functions of the channels' increments and of the latest errors, such as moves.

    Attributes:
        increment_gains: [lags, channels, results]. Lag 0 is the latest increment.
        error_gains: [outputs, results], on each target minus its output.
    """

    increment_gains: Any
    error_gains: Any

    @classmethod
    def concatenate(cls, laws: list[LinearLaw]) -> Self:
        """Return the law with the results of all `laws`, on the longest of their windows."""
        history = max(law.history for law in laws)
        gains = [
            np.pad(x.increment_gains, ((0, history - x.history), (0, 0), (0, 0))) for x in laws
        ]
        return cls(np.concatenate(gains, axis=2), np.hstack([law.error_gains for law in laws]))

    @property
    def history(self) -> int:
        return len(self.increment_gains) + 1

    def __call__(self, channels: Any) -> Any:
        """Return [batch, results], from `channels` of shape [batch, at least history, channels]."""
        lag_count, channel_count, result_count = self.increment_gains.shape
        output_count = len(self.error_gains)
        # The differences come first, so that float32 loses nothing to a large operating point.
        increments = channels[:, -lag_count:] - channels[:, -lag_count - 1 : -1]
        increments = increments.reshape(increments.shape[0], lag_count * channel_count)
        errors = channels[:, -1, output_count : 2 * output_count] - channels[:, -1, :output_count]
        gains = self.increment_gains[::-1].reshape(-1, result_count)
        return increments @ gains + errors @ self.error_gains

    def combine(self, weights: np.ndarray) -> LinearLaw:
        """Return the law whose results are these times `weights`, [results, new results]."""
        return LinearLaw(self.increment_gains @ weights, self.error_gains @ weights)
