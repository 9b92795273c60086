"""`PlantModel`: a matrix of transfer functions, with its uncertainty."""

from dataclasses import dataclass

import numpy as np

from leeway.data.log import Log
from leeway.sysid.characteristic import Characteristic, transform_log
from leeway.sysid.stiction import Stiction

INTERVAL_QUANTILES = 0.025, 0.975


@dataclass(frozen=True)
class PlantModel:
    """The responses of some observations to the actions and the measured disturbances.

    Parameters are those of `leeway.sysid.transfer_function`, in plant units and periods.

    Attributes:
        outputs: The names of the observations.
        inputs: The names of all actions, and then of the disturbances.
        parameters: [outputs, inputs, 5]. A response that is not significant has a gain of 0.
        samples: [samples, outputs, inputs, 5], from the distribution of the estimate.
        is_identifiable: [outputs, inputs], whether the log determines each gain's sign and size.
        is_usable: [outputs, inputs], whether it determines the start of the step response, which
            is what feedback depends on. A slow plant's final gain may still be unknown.
        residual_std: [outputs], of the one-step prediction.
        stiction: Of the valves. The transfer functions start at a valve's position.
        output_characteristic: Maps the outputs to the coordinates in which the model is linear.
        action_characteristic: Does so for the actions.
    """

    outputs: list[str]
    inputs: list[str]
    parameters: np.ndarray
    samples: np.ndarray
    is_identifiable: np.ndarray
    is_usable: np.ndarray
    residual_std: np.ndarray
    stiction: Stiction
    output_characteristic: Characteristic
    action_characteristic: Characteristic

    @property
    def is_action_usable(self) -> np.ndarray:
        """[actions], whether any response to each action is usable."""
        return self.is_usable[:, : len(self.stiction.bands)].any(axis=0)

    def linearize_log(self, log: Log) -> Log:
        """Return `log` in the coordinates in which the model is linear."""
        return transform_log(
            log, self.outputs, self.output_characteristic, self.action_characteristic
        )


def select_signals(log: Log, names: list[str]) -> np.ndarray:
    """Return [rows, names], the logged readings or actions."""
    columns = dict(
        zip([*log.task.signals, *log.task.actions], [*log.readings.T, *log.actions.T], strict=True)
    )
    return np.array([columns[name] for name in names]).reshape(len(names), len(log)).T
