"""Runs one trial on a simulated plant, and counts its violations of the trained constraints."""

import numpy as np

from leeway.api.evaluate import require_episode_count
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.evaluation.rollout import RolloutStep
from leeway.evaluation.sweeps import Point, run_sweep
from leeway.plants.policies import load_policy
from leeway.plants.registry import load_plant
from leeway.runtime.controller import Controller
from leeway.tuning.violations import ViolationRate, measure_violation_rates


def simulate_trial(
    controller: Controller, plant_name: str, dial: float, episode_count: int, seed: int
) -> tuple[Point, tuple[ViolationRate, ...]]:
    """Return the statistics of the return, and each constraint's violation rate."""
    require_episode_count(episode_count)
    task = Task(**controller.metadata["task"])
    plant = load_plant(plant_name, lambda: task)
    policy, history = load_policy(controller, plant, dial, seed)
    episode_indices, violations = [], []

    def record_violations(step: RolloutStep) -> None:
        if task.constraints:
            window = Window(step.readings[:, None], step.applied[:, None])
            violations.append(task.detect_violations(window, step.actions, step.outcome.readings))
            episode_indices.append(step.active_indices)

    (point,) = run_sweep(
        plant, policy, history, None, episode_count, seed, record_violations
    ).points
    if not violations:
        return point, ()
    by_episode = np.argsort(np.concatenate(episode_indices), kind="stable")
    return point, measure_violation_rates(task, np.concatenate(violations)[by_episode], dial)
