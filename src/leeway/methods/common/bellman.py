"""Bellman targets: the robust Bellman backup of RFQI and HYDRO, and TD(λ) returns.

The robust Bellman backup takes the worst case over a total-variation ball around the nominal
transition distribution. In its dual form, the target of one transition is

    r + γ·(min(η, V(s')) − σ·η),

where σ is `radius` and η is `dual`. `dual.py` estimates η. Equation numbers refer to the HYDRO
paper. The default method uses only `compute_lambda_returns`: its robustness comes from domain
randomization.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

# The weight of the lower of two critics in soft clipped double Q-learning (Equation 46).
_MIN_CRITIC_WEIGHT = 0.75


def compute_next_value(
    first_q: Float[Array, "batch candidates"], second_q: Float[Array, "batch candidates"]
) -> Float[Array, " batch"]:
    """Return V(s') by soft clipped double Q-learning over candidate actions (Equation 46).

    Args:
        first_q: The first target critic's values, [batch, candidates].
        second_q: The second target critic's values, [batch, candidates].

    Returns:
        The value of the best candidate, [batch].
    """
    return (
        _MIN_CRITIC_WEIGHT * jnp.minimum(first_q, second_q)
        + (1 - _MIN_CRITIC_WEIGHT) * jnp.maximum(first_q, second_q)
    ).max(axis=-1)


def compute_robust_value(
    next_value: Float[Array, "*batch"], dual: Float[Array, "*#batch"], radius: float
) -> Float[Array, "*batch"]:
    """Return min(η, V(s')) − σ·η, which replaces V(s') in the robust Bellman backup.

    This is one sample of the dual form (Equations 8 and 47). At the optimal η, its expectation
    over s' is the worst-case expected value.

    Args:
        next_value: V(s'), [batch].
        dual: η, [batch] or a scalar.
        radius: σ, the total-variation radius.
    """
    return jnp.minimum(dual, next_value) - radius * dual


def compute_dual_loss(
    next_value: Float[Array, "*batch"], dual: Float[Array, "*#batch"], radius: float
) -> Float[Array, "*batch"]:
    """Return each sample's term of Equation 48. The arguments are as in `compute_robust_value`."""
    return -compute_robust_value(next_value, dual, radius)


def compute_quantile_dual(next_values: Float[Array, " batch"], radius: float) -> Float[Array, ""]:
    """Return the scalar η that minimizes Equation 48: the 1 − σ quantile of [batch] values."""
    rank = math.ceil(round((1 - radius) * len(next_values), 6))
    return jnp.sort(next_values)[max(rank - 1, 0)]


def compute_fail_state_value(
    dual: Float[Array, "*batch"], radius: float, discount: float
) -> Float[Array, "*batch"]:
    """Return the fail state's value under a shared η: the fixed point of V = 0 + γ(V − σ·η).

    A shared η subtracts σ·η at every step, which makes low state values negative. With a fail
    state of value 0, the policy would prefer failure to those states.
    """
    return -discount * radius * dual / (1 - discount)


def clip_dual(
    dual: Float[Array, "*batch"], radius: float, discount: float, max_reward: Float[Array, ""]
) -> Float[Array, "*batch"]:
    """Clip η to the range of Equation 8, rescaled from rewards of at most 1 to `max_reward`."""
    return jnp.clip(dual, 0, 2 * max_reward / (radius * (1 - discount)))


def compute_value_gap(
    simulated_value: Float[Array, "*batch"],
    modeled_value: Float[Array, "*batch"],
    dual: Float[Array, "*#batch"],
    radius: float,
) -> Float[Array, "*batch"]:
    """Return the distance of the simulator's next value from the plant's worst case (Equation 15).

    Args:
        simulated_value: V(s') at the simulator's next state, [batch].
        modeled_value: V(s') at the next state of the plant's dynamics model, [batch].
        dual: η, [batch] or a scalar.
        radius: σ, the total-variation radius.
    """
    return jnp.abs(simulated_value - compute_robust_value(modeled_value, dual, radius))


def compute_priority(gaps: Float[Array, " batch"]) -> Float[Array, " batch"]:
    """Return the priority score ψ that Equation 16 samples by."""
    return 1 / (1 + gaps)


def compute_top_mask(scores: Float[Array, " batch"], fraction: float) -> Float[Array, " batch"]:
    """Return ω of Equation 17: 1 for the highest `fraction` of [batch] scores, and 0 elsewhere."""
    top_indices = jnp.argsort(-scores)[: round(fraction * len(scores))]
    return jnp.zeros_like(scores).at[top_indices].set(1)


def compute_critic_loss(
    q_values: Float[Array, "critics batch"],
    targets: Float[Array, " batch"],
    weights: Float[Array, " batch"],
) -> Float[Array, ""]:
    """Return the weighted squared Bellman error, summed over the critics (Equation 49).

    Args:
        q_values: Shape [critics, batch].
        targets: Shape [batch].
        weights: Shape [batch].
    """
    return (weights[None] * jnp.square(q_values - targets[None])).sum()


def compute_lambda_returns(
    rewards: Float[Array, " steps *batch"],
    survivals: Float[Array, " steps *batch"],
    next_values: Float[Array, " steps *batch"],
    failure_values: Float[Array, " steps *batch"],
    discount: float,
    td_lambda: float,
) -> Float[Array, " steps *batch"]:
    """Return the TD(λ) targets (λ-returns) of a trajectory that may fail at each step.

        G[t] = r[t] + γ·(p[t]·(λ·G[t + 1] + (1 − λ)·V[t]) + (1 − p[t])·F[t])

    The last step bootstraps from its next value alone. All arrays have shape [steps, ...].

    Args:
        rewards: r.
        survivals: p, the probability that the step does not end in failure.
        next_values: V, the value of the state after the step.
        failure_values: F, the value of a failure in the step.
        discount: γ.
        td_lambda: λ. 0 gives one-step TD targets, and 1 bootstraps only after the last step.
    """

    def compute_return(next_return: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, survival, next_value, failure_value = step
        continuation = td_lambda * next_return + (1 - td_lambda) * next_value
        target = reward + discount * (survival * continuation + (1 - survival) * failure_value)
        return target, target

    steps = rewards, survivals, next_values, failure_values
    return jax.lax.scan(compute_return, next_values[-1], steps, reverse=True)[1]
