"""Compares the moves of `mpc` with those of do-mpc, for the same model, weights and limits.

python -m benchmarks.mpc_moves PYTHON_WITH_DO_MPC
"""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer

import leeway
from leeway.baselines.mpc import QuadraticProgram
from leeway.baselines.mpc_design import MPCDesign
from leeway.studies.markdown import format_table

# A simulated plant of first-order lags, [outputs, actions]. Times are in periods.
_GAINS = np.array([[2, 0.8], [-0.6, 1.5]])
_RATES = 1 - np.exp(-1 / np.array([[8, 7], [6, 5]]))
_DEAD_TIMES = np.array([[2, 3], [1, 0]])
_LIMIT, _MAX_STEP, _MOVE_WEIGHT = 0.5, 0.08, 3.0
# The second pair cannot be reached within the limits.
_SETPOINTS = np.repeat([[0.8, 0.2], [-1.2, 0.8], [0.3, -0.6]], 40, axis=0)
_HISTORY = 80


def build_state_space() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return A, B and C. The state is the four lags, and then the past actions, oldest first."""
    size = _GAINS.size + 2 * (_DEAD_TIMES.max() + 1)
    a, b = np.eye(size, k=2), np.zeros((size, 2))
    a[-2:, -2:] = b[-2:] = np.eye(2)
    for row, index in enumerate(np.ndindex(2, 2)):
        source = size - 2 * (_DEAD_TIMES[index] + 1) + index[1]  # Of the delayed action.
        numerator = _GAINS[index] * _RATES[index]
        a[row], b[row] = numerator * a[source], numerator * b[source]
        a[row, row] = 1 - _RATES[index]
    return a, b, np.pad(np.eye(2).repeat(2, axis=1), ((0, 0), (0, size - _GAINS.size)))


def build_controller() -> tuple[QuadraticProgram, int]:
    """Return the program that `mpc` exports, and its horizon."""
    parameters = np.stack(np.broadcast_arrays(_GAINS * _RATES, 0, _DEAD_TIMES, _RATES, 1), axis=-1)
    design = MPCDesign(parameters, 2, _HISTORY, np.zeros(2), np.zeros((2, 1)))
    hessian = design.build_hessian(np.ones(2), np.full(2, _MOVE_WEIGHT))
    autocovariance = np.zeros((_HISTORY + design.horizon + 1, 2, 2))
    autocovariance[0] = np.eye(2)  # Of a random walk.
    gradient = design.build_gradients(autocovariance).combine(np.tile(np.eye(len(hessian)), (2, 1)))
    limits = {"min": -_LIMIT, "max": _LIMIT, "max_step": _MAX_STEP}
    task = leeway.Task(reward="y", observations={"y": {}}, actions={"u0": limits, "u1": limits})
    return QuadraticProgram.from_cost(hessian, gradient, task, design.block_edges), design.horizon


def simulate(
    choose_move: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the windows of channels [periods, history, 6], the actions and the total cost."""
    a, b, c = build_state_space()
    state, window, windows, actions, cost = np.zeros(len(a)), np.zeros((_HISTORY, 6)), [], [], 0.0
    for setpoint in _SETPOINTS:
        windows.append(window := np.vstack([window[1:], np.r_[c @ state, setpoint, state[-2:]]]))
        move = choose_move(window)
        state = a @ state + b @ move
        actions.append(state[-2:])
        cost += np.square(c @ state - setpoint).sum() + _MOVE_WEIGHT * move @ move
    return np.array(windows), np.array(actions), cost


def compare_moves(python: Path) -> None:
    """Compare with do-mpc, which the interpreter PYTHON can import."""
    program, horizon = build_controller()

    def choose_move(window: np.ndarray) -> np.ndarray:
        applied, move = window[-1, -2:], program.solve(window[None])[0]
        return (applied + move.clip(-_MAX_STEP, _MAX_STEP)).clip(-_LIMIT, _LIMIT) - applied

    request = {
        "system": [matrix.tolist() for matrix in build_state_space()],
        "setpoints": _SETPOINTS.tolist(),
        "horizon": horizon,
        "move_weight": _MOVE_WEIGHT,
        "limit": _LIMIT,
        "max_step": _MAX_STEP,
    }
    command = [python, Path(__file__).with_name("peers") / "do_mpc_loop.py"]
    output = subprocess.check_output(command, input=json.dumps(request), text=True)
    peer_moves = np.array(json.loads(output.splitlines()[-1]))
    remaining_moves = iter(peer_moves)
    windows, peer_actions, peer_cost = simulate(lambda _: next(remaining_moves))
    _, actions, cost = simulate(choose_move)
    errors = abs([*map(choose_move, windows)] - peer_moves) / (2 * _LIMIT)
    rows = {
        "do-mpc's actions at a limit": (abs(peer_actions) > _LIMIT - 1e-5).mean(),
        "do-mpc's moves at the rate limit": (abs(peer_moves) > _MAX_STEP - 1e-5).mean(),
        "Mean difference of a move in the same state, of the range": errors.mean(),
        "Largest difference of a move in the same state, of the range": errors.max(),
        "Largest difference of an action in closed loop, of the range": (
            abs(actions - peer_actions).max() / (2 * _LIMIT)
        ),
        "Closed-loop cost above do-mpc's": cost / peer_cost - 1,
    }
    print(format_table(["", "value"], [[name, f"{x:.2%}"] for name, x in rows.items()]))


if __name__ == "__main__":
    typer.run(compare_moves)
