"""The classical peer: a least-squares ARX model in differences, and box-constrained linear MPC.

The recipe is fixed. Its one free parameter is the move weight, which is the best of `MOVE_WEIGHTS`
on the true nominal plant. Setpoint i must belong to observation i.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from leeway.data.log import Log
from leeway.data.window import Window
from leeway.plants.base import Policy

MAX_ORDER = 64
# At a weight of 1, the logged moves cost as much as the logged errors.
MOVE_WEIGHTS = np.geomspace(1e-4, 30, 10)
_HORIZON = 200  # Periods.
_MOVE_TIMES = (0, 1, 2, 4, 8, 16, 32, 64)  # The actions are constant between these periods.
_RIDGE = 1e-9  # Relative. Feedback with constant setpoints makes the regressors collinear.
_BLOCK_PIVOT_COUNT, _MAX_PIVOT_COUNT = 5, 25


class ArxModel(NamedTuple):
    """A model of the next change of the observations.

    Its regressors are the newest move, then the changes of each row of a window, newest first. A
    row has the observations, the measured disturbances and the applied actions.
    """

    order: int
    coefficients: np.ndarray  # [actions + order * row width, observations]


def _build_regressors(window: Window, measurement_count: int) -> np.ndarray:
    """Return [batch, order * row width] the changes in `window`, newest first."""
    rows = np.concatenate([window.readings[..., :measurement_count], window.applied], axis=-1)
    return (rows[:, :0:-1] - rows[:, -2::-1]).reshape(len(rows), -1)


def fit_arx(log: Log) -> ArxModel:
    """Return the least-squares model whose order minimizes Akaike's information criterion."""
    task, count = log.task, len(log.task.observations)
    rows = np.flatnonzero((log.episode_steps >= MAX_ORDER) & log.has_next)
    past = _build_regressors(log.get_windows(rows, MAX_ORDER + 1), task.measurement_count)
    regressors = np.hstack([(log.actions - log.applied)[rows], past], dtype=float)
    targets = (log.next_readings - log.readings)[rows, :count].astype(float)
    gram = regressors.T @ regressors
    gram += np.diag(_RIDGE * np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    # The models are nested, so one factorization gives the residuals of every order.
    factor = cholesky(gram, lower=True)
    projections = solve_triangular(factor, regressors.T @ targets, lower=True)
    explained = np.cumsum(projections[:, :, None] * projections[:, None], axis=0)
    sizes = len(task.actions) + past.shape[1] // MAX_ORDER * np.arange(1, MAX_ORDER + 1)
    log_determinants = np.linalg.slogdet(targets.T @ targets - explained[sizes - 1])[1]
    index = int(np.argmin(len(rows) * log_determinants + 2 * count * sizes))
    size = sizes[index]
    return ArxModel(index + 1, solve_triangular(factor[:size, :size].T, projections[:size]))


def predict_outputs(model: ArxModel, action_count: int, period_count: int) -> np.ndarray:
    """Return [periods, regressors, observations]: each regressor's effect on the later outputs.

    Later moves and later changes of the disturbances are zero. So the first `action_count`
    regressors give the step responses.
    """
    size, output_count = model.coefficients.shape
    width = (size - action_count) // model.order
    changes, sensitivity = [], model.coefficients
    for _ in range(period_count):
        changes.append(sensitivity)
        newest, older = np.split(sensitivity[action_count:], [width])
        shifted = np.vstack([newest[-action_count:], older, np.zeros_like(newest)])
        sensitivity = shifted + model.coefficients @ newest[:output_count]
    return np.cumsum(changes, axis=0)


def _compute_error_weights(log: Log) -> np.ndarray:
    """Return [loops] the quadratic weights that match the reward at each mean logged error."""
    task, count = log.task, len(log.task.observations)
    errors = np.abs(log.readings[:, :count] - log.readings[:, -count:]).mean(axis=0, dtype=float)
    row = log.readings.mean(axis=0, dtype=float)
    row[:count] = row[-count:]
    actions = np.tile(log.actions.mean(axis=0, dtype=float), (count + 1, 1))
    window = Window.from_initial_row(np.tile(row, (count + 1, 1)), actions, history=1)
    next_readings = row + np.eye(count + 1, len(row)) * np.r_[errors, 0][:, None]
    rewards = task.compute_rewards(window, actions, next_readings)
    return (rewards[-1] - rewards[:-1]) / errors**2


def solve_box_qp(
    hessians: np.ndarray, gradients: np.ndarray, low: np.ndarray, high: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Minimize x'Hx / 2 + g'x from `low` to `high`, by batched principal pivoting.

    Args:
        hessians: Shape [batch, variables, variables], positive definite.
        gradients: Shape [batch, variables], like the remaining arguments.
        low: The lower bounds.
        high: The upper bounds.
        x: The unconstrained minimum. It is overwritten.

    Returns:
        The minimum, or the clipped last iterate if `_MAX_PIVOT_COUNT` pivots do not reach it.
    """
    bounds = (x > high).astype(int) - (x < low)  # -1 at the lower bound, 1 at the upper, 0 free.
    rows, identity = np.flatnonzero(bounds.any(axis=1)), np.eye(x.shape[1])
    for iteration in range(_MAX_PIVOT_COUNT):
        if not len(rows):
            break
        h, g, lower, upper, active = (a[rows] for a in (hessians, gradients, low, high, bounds))
        is_free = active == 0
        targets = np.where(is_free, -g, np.where(active > 0, upper, lower))
        solution = np.linalg.solve(np.where(is_free[..., None], h, identity), targets[..., None])
        is_released = active * ((h @ solution)[..., 0] + g) > 0
        x[rows] = solution = solution[..., 0]
        violations = (solution > upper).astype(int) - (solution < lower)
        pivots = np.where(is_free, violations, -active * is_released)
        if iteration >= _BLOCK_PIVOT_COUNT:  # Murty's least-index rule, which cannot cycle.
            pivots *= np.cumsum(pivots != 0, axis=1) == 1
        bounds[rows] += pivots
        rows = rows[pivots.any(axis=1)]
    return x.clip(low, high)


def build_mpc_policy(log: Log, model: ArxModel, move_weights: np.ndarray) -> Policy:
    """Return the MPC as a policy on windows of `model.order + 1` rows.

    Args:
        log: Gives the limits, and the weights of the errors.
        model: The model fitted to `log`.
        move_weights: [batch] The move weight of each episode.
    """
    task, move_count = log.task, len(_MOVE_TIMES)
    count, action_count = len(task.observations), len(task.actions)
    error_scales = np.sqrt(_compute_error_weights(log))
    predictions = predict_outputs(model, action_count, _HORIZON) * error_scales
    steps, free = np.split(predictions.transpose(0, 2, 1), [action_count], axis=-1)
    # The variables are the actions of each block minus the applied ones, in these units.
    action_scales = 1 / np.sqrt(np.maximum((steps**2).sum(axis=1).mean(axis=0), 1e-30))
    delayed = [np.pad(steps, ((t, 0), (0, 0), (0, 0)))[:_HORIZON] for t in _MOVE_TIMES]
    difference = np.kron(np.eye(move_count) - np.eye(move_count, k=-1), np.eye(action_count))
    scales = np.tile(action_scales, move_count)
    forced = np.concatenate(delayed, axis=-1) * scales @ difference
    error_hessian = np.einsum("toi,toj->ij", forced, forced)
    logged_errors = (log.readings[:, :count] - log.readings[:, -count:]) * error_scales
    logged_moves = (log.actions - log.applied) / action_scales
    move_weights = move_weights * (logged_errors**2).sum() / (logged_moves**2).sum()
    hessians = error_hessian + move_weights[:, None, None] * (difference.T @ difference)
    hessians += _RIDGE * np.eye(len(scales))  # An unstable model makes them singular.
    inverses = np.linalg.inv(hessians)
    past_gradient = np.tensordot(free, forced, axes=([0, 1], [0, 1]))
    error_gradient = error_scales[:, None] * forced.sum(axis=0)
    limits, columns = (task.low, task.high), np.tile(np.arange(action_count), move_count)

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        row, applied = window.readings[:, -1], window.applied[:, -1]
        gradients = _build_regressors(window, task.measurement_count) @ past_gradient
        gradients += (row[:, :count] - row[:, -count:]) @ error_gradient
        low, high = ((limit - applied)[:, columns] / scales for limit in limits)
        unconstrained = -(inverses @ gradients[..., None])[..., 0]
        plan = solve_box_qp(hessians, gradients, low, high, unconstrained)
        return applied + action_scales * plan[:, :action_count]

    return compute_actions
