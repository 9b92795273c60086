"""Steady-state offset: the error between measurement and setpoint after a loop has settled."""

import numpy as np

from leeway.data.window import Window
from leeway.evaluation.rollout import run_episodes
from leeway.plants.base import EpisodeWindow, Plant, Policy
from leeway.plants.sweeps import get_parameter_name

_SETTLING_PERIODS = 200  # Periods that are excluded as the transient. Chosen empirically.
_SETPOINT_FRACTIONS = np.linspace(-1, 1, 5)  # Fractions of `Plant.setpoint_half_range`.


def compute_max_offset(
    plant: Plant, policy: Policy, history: int, sweep: str | None, seed: int
) -> float | None:
    """Return the largest steady-state offset over a sweep's plants and five constant setpoints.

    Args:
        plant: The plant.
        policy: The policy, which is run deterministically.
        history: The number of rows in the window that `policy` receives.
        sweep: The name of a sweep, or None for the nominal plant.
        seed: The seed of the plant's noise and disturbances.

    Returns:
        The largest absolute median error after `_SETTLING_PERIODS`, in plant units, or None if
        the plant is not a process plant.
    """
    if plant.setpoint_half_range is None:
        return None
    loop_count, values = len(plant.task.setpoints), plant.get_sweep_values(sweep)
    env = plant.reset(
        get_parameter_name(sweep),
        np.repeat(values, len(_SETPOINT_FRACTIONS)),
        np.random.default_rng(seed),
    )
    setpoint_steps = np.tile(_SETPOINT_FRACTIONS, len(values))[:, None] * plant.setpoint_half_range
    setpoints = env.first_readings[:, -loop_count:] + setpoint_steps
    errors = np.zeros((plant.task.time_limit or 0, *setpoints.shape))
    active_indices = np.arange(len(setpoints))

    def act_with_fixed_setpoints(window: EpisodeWindow) -> np.ndarray:
        readings = window.readings.copy()
        readings[..., -loop_count:] = setpoints[active_indices, None]
        fixed_window = Window(readings, window.applied)
        return policy(EpisodeWindow.from_window(fixed_window, window.policy_states), None)

    for period, step in enumerate(run_episodes(env, plant, act_with_fixed_setpoints, history)):
        # A loop that fails keeps its last error.
        errors[period:, step.active_indices] = (
            step.readings[:, :loop_count] - setpoints[step.active_indices]
        )
        active_indices = step.active_indices[~(step.outcome.failures | step.outcome.truncations)]
    return float(np.abs(np.median(errors[_SETTLING_PERIODS:], axis=0)).max())
