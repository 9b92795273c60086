"""The MPC against the Riccati equations, and its fixed iterations against an exact solver."""

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, TWO_LOOPS, LinearPlant, Scenario
from scipy import linalg, optimize

from leeway.baselines.mpc import QuadraticProgram
from leeway.baselines.mpc_design import MPCDesign

HISTORY = 80


def build_cost(plant, move_weight, noise_variance=0, block_edges=None):
    """Return the design, the Hessian and the gradient, for unit weights on the outputs.

    The unmeasured disturbance is a random walk of unit variance plus white noise.
    """
    count, input_count = plant.parameters.shape[:2]
    design = MPCDesign(
        plant.parameters, plant.action_count, HISTORY, np.zeros(input_count), np.zeros((count, 9))
    )
    if block_edges is not None:
        vars(design)["block_edges"] = block_edges
    autocovariance = np.zeros((HISTORY + design.horizon + 1, count, count))
    autocovariance[:2] = np.multiply.outer([1 + 2 * noise_variance, -noise_variance], np.eye(count))
    hessian = design.build_hessian(np.ones(count), np.full(plant.action_count, move_weight))
    gradients = design.build_gradients(autocovariance)
    return design, hessian, gradients.combine(np.tile(np.eye(len(hessian)), (count, 1)))


def build_channels(plant, window):
    """Return the channels of `LoopSignals`, where the targets are the setpoints."""
    count = plant.output_count
    outputs, disturbances, setpoints = np.split(window.readings, [count, -count], axis=2)
    return np.dstack([outputs, setpoints, disturbances, window.applied])


def build_unconstrained_policy(plant, hessian, gradient):
    law = gradient.combine(-np.linalg.inv(hessian)[:, : plant.action_count])
    return lambda window: window.applied[:, -1] + law(build_channels(plant, window))


def build_lqg_policy(move_weight, noise_variance):
    """Return the optimal controller of `SINGLE_LOOP`, from the two Riccati equations.

    The state is the predicted error, the plant's last increment, and the moves in the dead time.
    """
    numerator, _, delay, rate, _ = SINGLE_LOOP.parameters[0, 0]
    size = 2 + int(delay)
    transition, control = np.eye(size, k=1), np.eye(size)[:, -1:]
    transition[:2, :3] = [[1, 1 - rate, numerator], [0, 1 - rate, numerator]]
    value = linalg.solve_discrete_are(transition, control, np.diag(np.eye(size)[0]), move_weight)
    feedback = (control.T @ value @ transition / (move_weight + value[-1, -1]))[0]
    variance = (1 + np.sqrt(1 + 4 * noise_variance)) / 2  # Of the predicted random walk.
    kalman_gain, state = variance / (variance + noise_variance), np.zeros(size)

    def compute_action(window):
        (_, previous_setpoint), (output, setpoint) = window.readings[0, -2:]
        state[0] -= setpoint - previous_setpoint
        state[0] += kalman_gain * (output - setpoint - state[0])
        move = -feedback @ state
        state[:] = transition @ state + control[:, 0] * move
        return window.applied[:, -1] + move

    return compute_action


@pytest.mark.parametrize("noise_variance", [0, 10])
@pytest.mark.parametrize("move_weight", [0.1, 30])
def test_unconstrained_mpc_matches_lqg(move_weight, noise_variance):
    plant, scenario = SINGLE_LOOP, SINGLE_LOOP.sample_scenario(400)

    def simulate(policy):
        readings, actions = plant.simulate(scenario, policy, HISTORY)
        errors, moves = np.diff(readings, axis=1), np.diff(actions, axis=0, prepend=0)
        return actions, np.square(errors).sum() + move_weight * np.square(moves).sum()

    expected_actions, optimal_cost = simulate(build_lqg_policy(move_weight, noise_variance))
    _, *cost = build_cost(plant, move_weight, noise_variance, np.arange(100))
    actions, _ = simulate(build_unconstrained_policy(plant, *cost))
    np.testing.assert_allclose(actions, expected_actions, atol=5e-3)

    _, *cost = build_cost(plant, move_weight, noise_variance)  # With move blocking.
    assert simulate(build_unconstrained_policy(plant, *cost))[1] < 1.005 * optimal_cost


def solve_exactly(hessian, gradient, constraints, low, high):
    """Minimize a quadratic over `low <= constraints @ x <= high`, by its dual's active set."""
    root, optimum = (
        np.linalg.inv(np.linalg.cholesky(hessian)).T,
        -np.linalg.solve(hessian, gradient),
    )
    rows = np.vstack([constraints, -constraints])
    # Lawson and Hanson's least distance programming.
    matrix = np.vstack([(rows @ root).T, np.r_[low, -high] - rows @ optimum])
    target = np.eye(len(matrix))[-1]
    residuals = matrix @ optimize.nnls(matrix, target)[0] - target
    return optimum - root @ residuals[:-1] / residuals[-1]


def compare_with_exact_solver(plant, move_weight, max_step, limit=0.25):
    """Return the worst error of a move relative to the range, and the closed loop's cost ratio.

    The exact solver constrains every block, and the program only the first ones.
    """
    task = plant.build_task({"min": -limit, "max": limit, "max_step": max_step})
    design, hessian, gradient = build_cost(plant, move_weight)
    program = QuadraticProgram.from_cost(hessian, gradient, task, design.block_edges)
    count, lengths = plant.action_count, np.diff(design.block_edges)
    levels = np.kron(np.tri(len(lengths)) * lengths, np.eye(count))
    constraints = np.vstack([levels, np.eye(len(hessian))])
    max_steps, errors = np.full(len(hessian), max_step or 100), []

    def compute_action(window):
        applied = window.applied[:, -1]
        return task.clip_action(applied + program.solve(build_channels(plant, window)), applied)

    def compute_exact_action(window):
        applied = np.tile(window.applied[0, -1], len(lengths))
        bounds = np.r_[-limit - applied, -max_steps], np.r_[limit - applied, max_steps]
        slopes = gradient(build_channels(plant, window))[0]
        action = (applied + solve_exactly(hessian, slopes, constraints, *bounds))[None, :count]
        errors.append(abs(compute_action(window) - action).max() / (2 * limit))
        return action

    costs = []
    for policy in (compute_action, compute_exact_action):
        readings, actions = plant.simulate(plant.sample_scenario(500, 1.2), policy, HISTORY)
        tracking = readings[:, :count] - readings[:, -count:]
        moves = np.diff(actions, axis=0, prepend=0)
        costs.append(np.square(tracking).sum() + move_weight * np.square(moves).sum())
        assert (abs(actions) > limit - 1e-6).mean() > 0.02
    return max(errors), costs[0] / costs[1]


@pytest.mark.parametrize("plant", [SINGLE_LOOP, TWO_LOOPS], ids=["1x1", "2x2"])
@pytest.mark.parametrize("max_step", [None, 0.05])
@pytest.mark.parametrize("move_weight", [1, 100])
def test_fixed_iterations_match_exact_solver_at_limits(plant, max_step, move_weight):
    error, cost_ratio = compare_with_exact_solver(plant, move_weight, max_step)
    assert error < 0.05 and cost_ratio < 1.01


def test_tracking_is_offset_free_under_model_error_and_load():
    _, *cost = build_cost(TWO_LOOPS, 30, 10)
    plant = LinearPlant(1.3 * np.array(TWO_LOOPS.gains), 12, 5, True)
    scenario = Scenario(np.tile([0.4, -0.7], (600, 1)), np.tile([0.3, 1, -0.5], (600, 1)))
    readings, _ = plant.simulate(scenario, build_unconstrained_policy(plant, *cost), HISTORY)
    np.testing.assert_allclose(readings[-50:, :2], readings[-50:, -2:], atol=1e-5)
