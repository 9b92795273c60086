"""A retuned PID and a linear MPC as NumPy policies, with the batch interface of `Controller`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from leeway.baselines.mpc import MPCTuner
from leeway.data.discrete import enforce_dwell, round_action
from leeway.data.task import Task
from leeway.data.window import PreviewWindow, Window
from leeway.sysid.control_law import ControlLaw


@dataclass(frozen=True)
class BaselinePolicy:
    """A control law within the task's limits, values and dwell. It has no dial and no guards."""

    task: Task
    history: int
    compute_action: Callable[[Window], np.ndarray]

    def act_batch(
        self,
        observation: np.ndarray,
        previous_action: np.ndarray,
        dial: np.ndarray,
        preview: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        task, applied = self.task, previous_action[:, -1]
        window = PreviewWindow.from_preview(Window(observation, previous_action), preview)
        action = task.clip_action(self.compute_action(window), applied)
        if task.discrete_actions:
            is_recent = np.arange(self.history)[::-1, None] < task.dwell_periods
            is_waiting = ((previous_action != applied[:, None]) & is_recent).any(axis=1)
            action, _ = enforce_dwell(task, action, round_action(task, applied), 1 * is_waiting)
        return [action, np.zeros(len(action))]


def build_pid_policy(law: ControlLaw) -> BaselinePolicy:
    return BaselinePolicy(law.task, law.history, law.compute_action)


def build_mpc_policy(tuner: MPCTuner) -> BaselinePolicy:
    """Return the MPC at its best tuning. An action that it does not plan keeps its loop."""
    tuning, analysis = tuner.best_tuning, tuner.problem.analysis
    signals, existing = tuner.build_signals(tuning), analysis.control_law
    characteristic, is_planned = signals.action_characteristic, analysis.is_action_tunable
    # The program's bounds are in plant units, so they do not apply to linearized actions.
    solve = (
        tuner.build_program(tuning).solve if characteristic.is_identity else tuner.build_law(tuning)
    )

    def compute_action(window: Window) -> np.ndarray:
        action = characteristic.shift(window.applied[:, -1], solve(signals(window)))
        if is_planned.all():
            return action
        return np.where(is_planned, action, existing.compute_action(window))

    return BaselinePolicy(
        existing.task, max(tuner.design.history, existing.history), compute_action
    )
