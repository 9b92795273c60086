"""Runs do-mpc in closed loop, in a Python environment that has `do-mpc`.

Standard input is a JSON object with the arguments of `run_closed_loop`. The last line of standard
output is its result.
"""

import json
import sys

import casadi
import do_mpc
import numpy as np


def run_closed_loop(
    system: list[list[list[float]]],
    setpoints: list[list[float]],
    horizon: int,
    move_weight: float,
    limit: float,
    max_step: float,
) -> list[list[float]]:
    """Return [periods, actions], the moves from rest.

    Args:
        system: The matrices A, B and C. The input is the move, and the last states are the actions.
        setpoints: [periods, outputs]. The controller assumes that each one stays.
        horizon: Periods.
        move_weight: On the squared moves. The squared errors have a weight of 1.
        limit: On the magnitude of each action.
        max_step: On the magnitude of each move.
    """
    a, b, c = map(np.array, system)
    model = do_mpc.model.Model("discrete")
    state = model.set_variable("_x", "state", (len(a), 1))
    setpoint = model.set_variable("_x", "setpoint", (len(c), 1))
    move = model.set_variable("_u", "move", (b.shape[1], 1))
    model.set_rhs("state", casadi.sparsify(casadi.DM(a)) @ state + casadi.DM(b) @ move)
    model.set_rhs("setpoint", setpoint)
    model.setup()

    controller = do_mpc.controller.MPC(model)
    controller.set_param(n_horizon=horizon, t_step=1, use_terminal_bounds=True)
    controller.settings.supress_ipopt_output()
    error_cost = casadi.sumsqr(casadi.DM(c) @ state - setpoint)
    controller.set_objective(error_cost, error_cost + move_weight * casadi.sumsqr(move))
    controller.set_rterm(move=0)
    state_limits = np.r_[np.full(len(a) - b.shape[1], np.inf), np.full(b.shape[1], limit)]
    for side, sign in (("lower", -1), ("upper", 1)):
        controller.bounds[side, "_x", "state"] = sign * state_limits
        controller.bounds[side, "_u", "move"] = sign * max_step
    controller.setup()
    controller.set_initial_guess()

    values, moves = np.zeros(len(a)), []
    for row in setpoints:
        moves.append(controller.make_step(np.r_[values, row])[:, 0])
        if not controller.solver_stats["success"]:
            raise RuntimeError(f"IPOPT returned {controller.solver_stats['return_status']}")
        values = a @ values + b @ moves[-1]
    return np.array(moves).tolist()


if __name__ == "__main__":
    print(json.dumps(run_closed_loop(**json.load(sys.stdin))))
