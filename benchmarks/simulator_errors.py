"""The one-step errors of HYDRO's simulators, beside the effect of the policy's perturbation."""

import os
from itertools import product
from pathlib import Path

import numpy as np

import leeway
from benchmarks.context import BenchmarkContext, Row, Rows
from leeway.methods.hydro import HydroSettings
from leeway.plants.mujoco_backend import build_step_function
from leeway.plants.registry import load_simulator

_ROW_COUNT = 1000


def measure_simulator_errors(context: BenchmarkContext) -> Rows:
    cases = product(("halfcheetah", "walker2d", "hopper"), ("multi", "single"))
    return {f"{robot} {variant}": _measure_variant(robot, variant) for robot, variant in cases}


def _measure_variant(robot: str, variant: str) -> Row:
    """Step the plant and the simulator from real logged states, with actions perturbed by ±Φ.

    Returns:
        Medians over the rows of root-mean-square differences between next states, in logged
        standard deviations. `effect` is the plant's response to the perturbation, `error` is the
        simulator's distance from the plant, and `effect error` is the error of its response.
    """
    path = Path(os.environ["LEEWAY_DATA"], "d4rl", f"{robot}_medium-v2_slice.npz")
    log, rng = leeway.read_log(path, robot), np.random.default_rng(0)
    rows = rng.choice(len(log), _ROW_COUNT, replace=False)
    window, logged_action = log.get_windows(rows), log.actions[rows]
    perturbation = HydroSettings().perturbation * rng.choice([-1, 1], logged_action.shape)
    actions = logged_action, np.clip(logged_action + perturbation, -1, 1)
    plant, simulator = (
        load_simulator(source, log.task)
        for source in (build_step_function(robot, {}), f"{robot}:{variant}")
    )
    actual, simulated = (
        np.stack([model.step(window, action, 0).readings for action in actions])
        / log.readings.std(axis=0)
        for model in (plant, simulator)
    )
    errors = simulated - actual
    differences = {
        "effect": actual[1] - actual[0],
        "error": errors[1],
        "effect error": errors[1] - errors[0],
    }
    return {
        name: float(np.median(np.sqrt(np.square(difference).mean(axis=1))))
        for name, difference in differences.items()
    }
