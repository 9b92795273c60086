"""The planner as a policy."""

from types import ModuleType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.baselines.planning.design import PlanDesign, PlanTuning
from leeway.baselines.planning.prediction import PlanForm
from leeway.baselines.planning.solver import Solver, run_loop


class Planner(eqx.Module):
    """A tuned planner. Its factors on a move are positive, so it rests where the plan does.

    Attributes:
        solver: For its tuning.
        economy: The factor on the economic terms.
        backoffs: [constraints], by which the plan stays inside each, in logged deviations.
        asymmetries: [actions], like the next two. The logarithm of the factor on a rising move.
        gaps: The logarithm of the factor on a move that is far below `move_scales`.
        move_scales: The size of a typical move.
    """

    solver: Solver
    economy: Array
    backoffs: Array
    asymmetries: Array
    gaps: Array
    move_scales: Array
    form: PlanForm = eqx.field(static=True)

    @classmethod
    def from_tuning(
        cls, design: PlanDesign, tuning: PlanTuning, backoffs: np.ndarray, move_scales: np.ndarray
    ) -> Self:
        asymmetries, gaps = np.log(10) * tuning.asymmetries, np.log(10) * tuning.gaps
        backoffs = np.where(design.is_penalty, tuning.backoff, backoffs)
        arrays = design.build_solver(tuning), 10**tuning.economy, backoffs, asymmetries, gaps
        # In NumPy, since each JAX conversion of a new shape would be compiled.
        converted = jax.tree.map(np.float32, (*arrays, move_scales))
        return cls(*converted, form=design.form)

    def compute_move(self, features: Any, applied: Any, xp: ModuleType = jnp) -> Any:
        """Return [batch, actions], before the discrete actions are rounded.

        Args:
            features: [batch, features], from `Predictor.compute_features`.
            applied: [batch, actions].
            xp: The array namespace.
        """
        form = self.form
        tracking, economic, margins = xp.split(features, form.feature_edges[:-1], axis=1)
        if form.limits.clauses:
            margins = margins - xp.repeat(
                self.backoffs[form.limits.constraint_indices], form.point_count
            )
        gradients = tracking, self.economy * economic
        loop = jax.lax.fori_loop if xp is jnp else run_loop
        move = self.solver.compute_move(form, gradients, margins, applied, xp, loop)
        exponent = xp.sign(move) * self.asymmetries
        return move * xp.exp(exponent + self.gaps / (1 + xp.square(move / self.move_scales)))
