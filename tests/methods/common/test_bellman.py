import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from jaxtyping import TypeCheckError
from oracles import solve_worst_case_lp

from leeway.methods.common import bellman
from leeway.methods.common.proposals import PerturbationActor, compute_vae_loss
from leeway.nn.networks import MLP

pytestmark = pytest.mark.usefixtures("strict_promotion")


def test_column_of_duals_fails_shape_check():
    # Without the check, [3] against [3, 1] would broadcast to [3, 3].
    with pytest.raises(TypeCheckError, match="compute_robust_value"):
        bellman.compute_robust_value(jnp.ones(3), jnp.ones((3, 1)), 0.25)


def test_next_value_mixes_critics_before_maximizing():
    # 0.75·0 + 0.25·10 = 2.5 is less than 0.75·2 + 0.25·6 = 3.
    value = bellman.compute_next_value(jnp.array([[10.0, 2.0]]), jnp.array([[0.0, 6.0]]))
    assert value.tolist() == [3]


def test_robust_value_and_dual_loss_match_equation_47():
    # Equation 47 minus r, divided by γ: −max(η − V, 0) + (1 − σ)η, at η = 4 and σ = 0.25.
    values, dual = jnp.array([1.0, 9.0]), jnp.array(4.0)
    assert bellman.compute_robust_value(values, dual, 0.25).tolist() == [-3 + 3, 0 + 3]
    assert bellman.compute_dual_loss(values, dual, 0.25).tolist() == [3 - 3, 0 - 3]


def test_value_gap_and_priority_match_equation_15():
    # Equation 15: |V_src + max(η − V_model, 0) − (1 − σ)η| = |5 + 3 − 3| and |2 + 0 − 3|.
    gaps = bellman.compute_value_gap(
        jnp.array([5.0, 2.0]), jnp.array([1.0, 9.0]), jnp.array(4.0), 0.25
    )
    assert gaps.tolist() == [5, 1]
    assert bellman.compute_priority(gaps).tolist() == pytest.approx([1 / 6, 1 / 2])


def test_top_mask_selects_exact_fraction():
    scores = jnp.array([0.1, 0.9, 0.5, 0.7])
    assert bellman.compute_top_mask(scores, 0.25).tolist() == [0, 1, 0, 0]
    assert bellman.compute_top_mask(scores, 0.75).tolist() == [0, 1, 1, 1]
    assert bellman.compute_top_mask(jnp.ones(4), 0.5).sum() == 2


def test_critic_loss_sums_weighted_rows_of_both_critics():
    values = jnp.array([[1.0, 2.0, 99.0], [0.0, 5.0, 99.0]])
    loss = bellman.compute_critic_loss(
        values, jnp.array([2.0, 2.0, 0.0]), jnp.array([0.5, 0.5, 0.0])
    )
    assert loss == (1 + 0 + 4 + 9) / 2


def test_fail_state_value_is_fixed_point_of_robust_backup():
    dual = jnp.array(6.0)
    fail_value = bellman.compute_fail_state_value(dual, 0.25, 0.8)
    assert fail_value == pytest.approx(-6)
    target = 0 + 0.8 * bellman.compute_robust_value(fail_value, dual, 0.25)
    assert target == pytest.approx(fail_value)


def test_dual_clipped_to_valid_range():
    clipped = bellman.clip_dual(jnp.array([-1.0, 7.0, 999.0]), 0.5, 0.9, jnp.array(3.0))
    assert clipped.tolist() == pytest.approx([0, 7, 120])


@given(
    strategies.lists(strategies.integers(0, 100), min_size=8, max_size=8),
    strategies.floats(0.05, 0.95),
)
def test_quantile_dual_matches_linear_program(values, radius):
    values = jnp.array(values, float)
    dual = bellman.compute_quantile_dual(values, radius)
    expected = solve_worst_case_lp(np.asarray(values), np.full(8, 1 / 8), radius)
    actual = bellman.compute_robust_value(values, dual, radius).mean()
    assert actual == pytest.approx(expected, abs=1e-3)


def test_vae_loss_matches_closed_form():
    # Squared error (1 + 0)/2. KL divergences: 2²/2 and (4 − 1)/2 − ln 2.
    loss = compute_vae_loss(
        jnp.array([[1.0, 0.0]]),
        jnp.zeros((1, 2)),
        jnp.array([[2.0, 0]]),
        jnp.log(jnp.array([[1, 2]])),
    )
    assert loss == pytest.approx(0.5 + 0.5 * (2 + 1.5 - np.log(2)) / 2)


def test_actor_respects_max_perturbation_and_action_limits():
    network = jax.tree.map(lambda x: 9 * jnp.ones_like(x), MLP([2, 4, 1], jax.random.key(0)))
    actor = PerturbationActor(network, max_perturbation=0.1)
    actions = actor(jnp.ones((2, 1)), jnp.array([[0.5], [0.95]]))
    assert actions[:, 0].tolist() == pytest.approx([0.6, 1])


@pytest.mark.parametrize(("q_gradient", "expected_gradient"), [(1.0, 0), (-1.0, 0.2)])
def test_saturated_actor_has_only_inward_gradient(q_gradient, expected_gradient):
    actor = PerturbationActor(
        jax.tree.map(lambda x: 9 * jnp.ones_like(x), MLP([2, 4, 1], jax.random.key(0))), 0.1
    )
    state, proposal = jnp.ones((1, 1)), jnp.zeros((1, 1))
    gradient = jax.grad(PerturbationActor.compute_loss)(
        actor, state, proposal, jnp.array([[q_gradient]]), True
    )
    assert gradient.network.biases[-1].item() == pytest.approx(expected_gradient)


@pytest.mark.parametrize("td_lambda", [0, 0.6, 1])
def test_lambda_returns_preserve_true_value_for_any_lambda(td_lambda):
    reward, survival, fail_value, discount = 1.0, 0.9, -5.0, 0.95
    value = (reward + discount * (1 - survival) * fail_value) / (1 - discount * survival)
    columns = (jnp.full(6, x) for x in (reward, survival, value, fail_value))
    returns = bellman.compute_lambda_returns(*columns, discount, td_lambda)
    assert returns.tolist() == pytest.approx([value] * 6)


def test_lambda_one_bootstraps_only_from_last_value():
    rewards, values = jnp.array([1.0, 2, 4]), jnp.array([99.0, 99, 8])
    returns = bellman.compute_lambda_returns(rewards, jnp.ones(3), values, 0 * values, 0.5, 1)
    assert returns.tolist() == [4, 6, 8]
