"""How much a simulator's gain varies over the operating points of a log."""

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.simulators.base import Simulator

# All chosen empirically.
_START_COUNT = 16
_MIN_SIGNAL_TO_NOISE = 3  # Of a step response, against the difference between equal runs.
_VARIATION_STDS = 1.5


def measure_gain_variation(simulator: Simulator, log: Log, outputs: list[str]) -> float | None:
    """Step each action from logged windows, and compare the sizes of the responses.

    Args:
        simulator: The simulator.
        log: Its window's length is also that of the simulation.
        outputs: The names of the observations to compare.

    Returns:
        The typical extreme of the logarithm of a gain relative to its mean, or None if no action
        has an effect above the simulator's noise.
    """
    task, action_count = log.task, len(log.task.actions)
    rows = np.linspace(0, len(log) - 1, _START_COUNT).astype(int)
    # Toward the middle of the range. The first two copies take no step.
    steps = np.vstack([np.zeros((2, action_count)), np.diag(log.actions.std(axis=0) / 2)])
    directions = np.where(log.actions[rows] > (task.low + task.high) / 2, -1, 1)
    actions = np.clip(log.actions[rows] + steps[:, None] * directions, task.low, task.high)
    actions = actions.reshape(-1, action_count).astype(np.float32)
    window = Window(*(np.tile(x, (len(steps), 1, 1)) for x in log.get_windows(rows)))
    columns, trajectory = np.isin([*task.signals], outputs), []
    for period in range(task.window_rows):
        readings = simulator.step(window, actions, period)[0]
        window = window.append_row(readings, actions)
        trajectory.append(
            readings[:, columns] / (np.ptp(log.reading_range, axis=0)[columns] + 1e-30)
        )
    runs = np.reshape(trajectory, (len(trajectory), len(steps), _START_COUNT, -1))
    noise, *responses = np.sqrt(np.square(runs[:, 1:] - runs[:, :1]).mean(axis=(0, 3)))
    floor = _MIN_SIGNAL_TO_NOISE * noise.mean() + 1e-6
    variations = [np.log(np.maximum(x, floor)).std() for x in responses if np.median(x) > floor]
    return _VARIATION_STDS * float(max(variations)) if variations else None
