"""Solves the planner's quadratic program by a fixed number of Douglas-Rachford iterations.

The iterate holds the limited quantities' changes, scaled: each action's level after each block,
the rate-limited moves, and each limited direction at each point. The first two kinds have hard
bounds. The last has a quadratic penalty, so the program is feasible whatever the plant does.
"""

from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.baselines.planning.limits import EXEMPT_MARGIN
from leeway.baselines.planning.prediction import PlanForm

# All chosen empirically.
ITERATION_COUNT, _RELAXATION = 20, 1.6
_HARD_PENALTY = 3.0  # Relative to the cost's curvature in each quantity.
_RATE_LIMITED_BLOCK_COUNT = 4

# Like `jax.lax.fori_loop`: a start, a stop, a function of an index and a value, and that value.
type Loop = Callable[[int, int, Callable[[int, Any], Any], Any], Any]


def run_loop(start: int, stop: int, body: Callable[[int, Any], Any], value: Any) -> Any:
    """Run a `Loop` in Python."""
    return reduce(lambda value, index: body(index, value), range(start, stop), value)


class Solver(NamedTuple):
    """The matrices of the iteration, for one tuning. n is the length of the iterate."""

    start_gains: Any  # [variables, n], from the tracking gradient to the unconstrained optimum.
    constant_gains: Any  # [variables, n], on the whole gradient.
    feasible_gains: Any  # [n, n], on the iterate within its bounds.
    iterate_gains: Any  # [n, n]
    scales: Any  # [n]
    hard_bounds: Any  # [2, hard rows], for an applied action of 0.
    bound_shifts: Any  # [actions, hard rows], per unit of the applied action.
    move_gains: Any  # [n, actions], which select the first moves.

    @classmethod
    def from_cost(
        cls,
        form: PlanForm,
        hessian: np.ndarray,
        soft_rows: np.ndarray,
        soft_weights: np.ndarray,
        penalty: float,
    ) -> Self:
        """Build the iteration.

        Args:
            form: The planner's structure.
            hessian: [variables, variables], of the cost without the soft rows.
            soft_rows: [directions * points, variables], the variables' effects on the directions.
            soft_weights: [directions * points], on the squared violations.
            penalty: The splitting's penalty parameter, relative to `soft_weights`.
        """
        task, horizon = form.task, form.horizon
        actions, starts = horizon.action_indices, horizon.block_starts
        levels = 1.0 * ((actions[:, None] == actions) & (starts[:, None] >= starts))
        max_steps = np.array([spec.max_step or np.inf for spec in task.actions.values()])[actions]
        is_limited = np.isfinite(max_steps) & (levels.sum(axis=1) <= _RATE_LIMITED_BLOCK_COUNT)
        is_discrete = np.isin([*task.actions], [*task.discrete_actions])[actions]
        max_moves = (max_steps * np.where(is_discrete, 1, horizon.block_lengths))[is_limited]
        hard_rows = np.vstack([levels, np.eye(len(actions))[is_limited]])
        bounds = np.r_[task.low[actions], -max_moves], np.r_[task.high[actions], max_moves]
        shifts = -np.eye(len(task.actions))[:, actions]

        stiff_hessian = hessian + soft_rows.T * soft_weights @ soft_rows
        variances = (hard_rows @ np.linalg.solve(stiff_hessian, hard_rows.T)).diagonal()
        scales = np.sqrt(penalty * np.r_[_HARD_PENALTY / variances, soft_weights])
        rows = np.vstack([hard_rows, soft_rows]) * scales[:, None]
        gains = -np.linalg.solve(hessian + rows.T @ rows, rows.T)
        projection, identity = -rows @ gains, np.eye(len(rows))
        # The proximal operator moves this fraction of the way to a bound.
        fractions = np.r_[np.ones(len(hard_rows)), np.full(len(soft_rows), 1 / (1 + penalty))]
        reflection = _RELAXATION * (2 * projection - identity)
        return cls(
            -np.linalg.solve(hessian, rows.T),
            _RELAXATION * gains,
            fractions[:, None] * reflection,
            identity - _RELAXATION * projection + (1 - fractions[:, None]) * reflection,
            scales,
            np.array(bounds),
            np.pad(shifts, ((0, 0), (0, len(max_moves)))),
            (identity / scales)[:, np.flatnonzero(starts == 0)],
        )

    def compute_move(
        self,
        form: PlanForm,
        gradients: tuple[Any, Any],
        margins: Any,
        applied: Any,
        xp: ModuleType = np,
        loop: Loop = run_loop,
    ) -> Any:
        """Return [batch, actions], the first moves.

        Args:
            form: The planner's structure.
            gradients: The tracking and the economic gradient, each [batch, variables].
            margins: [batch, clauses * points], with no move, less the back-offs.
            applied: [batch, actions].
            xp: The array namespace.
            loop: Runs the iterations.
        """
        shift = applied @ self.bound_shifts
        lows, highs = [self.hard_bounds[0] + shift], [self.hard_bounds[1] + shift]
        limits = form.limits
        by_clause = xp.split(margins, len(limits.clauses), axis=1) if limits.clauses else []
        for direction in range(len(limits.directions)):
            for sign, bounds in ((1, lows), (-1, highs)):
                clauses = np.flatnonzero(
                    (limits.direction_indices == direction) & (limits.signs == sign)
                )
                parts = [by_clause[index] for index in clauses.tolist()]
                tightest = reduce(xp.minimum, parts or [xp.full_like(by_clause[0], EXEMPT_MARGIN)])
                bounds.append(-sign * tightest)
        low, high = (xp.concatenate(bounds, axis=1) * self.scales for bounds in (lows, highs))
        tracking, economic = gradients
        constant = (tracking + economic) @ self.constant_gains

        def clip_iterate(iterate: Any) -> Any:
            return xp.minimum(xp.maximum(iterate, low), high)

        def update_iterate(index: int, iterate: Any) -> Any:
            return (
                constant
                + clip_iterate(iterate) @ self.feasible_gains
                + iterate @ self.iterate_gains
            )

        iterate = loop(0, ITERATION_COUNT, update_iterate, tracking @ self.start_gains)
        return clip_iterate(iterate) @ self.move_gains
