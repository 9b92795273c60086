import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import solve_worst_case_lp

import leeway
from leeway.methods import METHODS
from leeway.methods.common.bellman import compute_robust_value
from leeway.methods.common.dual import DualEstimator, RobustSettings
from leeway.training.loop import run_chunks
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset, Transitions
from leeway.training.stage import Problem

VALUES = np.array([1.0, 3.0, 6.0, 10.0])
PROBABILITIES = np.array([[0.1, 0.2, 0.3, 0.4], [0.5, 0.3, 0.1, 0.1], [0.0, 0.1, 0.7, 0.2]])


@pytest.mark.parametrize("radius", [0.25, 0.6])
def test_per_sample_dual_converges_to_exact_worst_case(radius):
    """Each of three states has its own distribution over four next values."""

    def make_transitions(states):
        zeros = jnp.zeros((len(states), 1))
        return Transitions(jnp.eye(3)[states], zeros, jnp.ones(len(states)), None, None)

    def update_dual(dual, key):
        states = jnp.arange(300) % 3
        values = jnp.array(VALUES)[jax.random.categorical(key, jnp.log(PROBABILITIES)[states])]
        return dual.update(make_transitions(states), values)[0], None

    settings = RobustSettings(
        dual="per-sample",
        radius=radius,
        dual_learning_rate=1e-2,
        cosine_decay=True,
        steps=1500,
        normalize=True,
    )
    dual = DualEstimator.create(
        settings, Dataset(make_transitions(jnp.arange(3)), None, None), jax.random.key(0)
    )
    dual, _ = jax.lax.scan(update_dual, dual, jax.random.split(jax.random.key(1), settings.steps))
    _, duals = dual.update(make_transitions(jnp.arange(3)), jnp.zeros(3))
    robust_values = compute_robust_value(jnp.tile(VALUES, (3, 1)), duals[:, None], radius)
    learned = (PROBABILITIES * robust_values).sum(axis=1)
    expected = [
        solve_worst_case_lp(VALUES, probabilities, radius) for probabilities in PROBABILITIES
    ]
    np.testing.assert_allclose(learned, expected, atol=0.01)


def train_q_values(method, arrays, **settings):
    """Train `method`, and return the final Q-value of each logged row in network units."""
    task = leeway.Task(
        reward="rewards", observations={"x": {}}, actions={"u": {"min": -1, "max": 1}}
    )
    log = leeway.read_log(arrays, task)
    normalizer = Normalizer.from_log(log, has_simulator=False)
    size_settings = {"steps": 1500, "hidden": (32,), "proposal_hidden": (8,), "warm_up_steps": 0}
    rate_settings = {"discount": 0.8, "critic_rate": 5e-3, "target_rate": 0.2}
    resolved_settings = METHODS[method].resolve_settings(
        "fast", task, size_settings | rate_settings | settings
    )
    (stage,) = METHODS[method].build_stages(resolved_settings, Problem(log, normalizer, None))
    data, key = Dataset.from_log(log, normalizer), jax.random.key(0)
    *_, (state, _, _) = run_chunks(stage, jax.jit(stage.start)({}, data, key), data, key, "float32")
    policy, logged = METHODS[method].build_policy(state), data.transitions
    return policy.critic(logged.state, policy.centering(logged.state, logged.action))[:, 0]


def make_stationary_arrays(**overrides):
    zeros = np.zeros(400)
    keys = ("observations", "next_observations", "terminals")
    columns = {"actions": np.random.default_rng(0).uniform(-1, 1, 400), "rewards": zeros + 4}
    return dict.fromkeys(keys, zeros) | columns | overrides


@pytest.mark.parametrize(
    ("method", "settings", "discount"),
    [
        ("pql", {}, 0.8),
        ("rfqi", {"radius": 0.5, "dual": "batch-quantile"}, 0.4),
        ("rfqi", {"radius": 0.5, "dual": "per-sample", "dual_rate": 5e-3}, 0.4),
    ],
)
def test_radius_reduces_discount_on_deterministic_plant(method, settings, discount):
    values = train_q_values(method, make_stationary_arrays(), **settings)
    np.testing.assert_allclose(values, 4 / (1 - discount), rtol=0.03)


def test_failure_has_lower_value_with_negative_rewards():
    """Positive actions end the episode, and with it the costs."""
    arrays = make_stationary_arrays(rewards=np.random.default_rng(1).uniform(-6, -4, 400))
    has_failed = arrays["actions"] > 0
    values = train_q_values("rfqi", arrays | {"terminals": has_failed})
    assert values[~has_failed].mean() > values[has_failed].mean() + 2


def test_failure_has_lower_value_with_constant_cost():
    arrays = make_stationary_arrays(rewards=np.full(400, -1))
    has_failed = arrays["actions"] > 0
    values = train_q_values("pql", arrays | {"terminals": has_failed})
    assert values[~has_failed].mean() > values[has_failed].mean() + 2


def test_failure_has_no_advantage_with_negative_robust_values():
    """A fifth of the rows are in a zero-reward state that only a failure can end."""
    has_zero_reward = np.arange(400) % 5 == 0
    arrays = make_stationary_arrays(
        observations=has_zero_reward,
        next_observations=has_zero_reward,
        rewards=5.0 * ~has_zero_reward,
    )
    has_failed = has_zero_reward & (arrays["actions"] > 0)
    values = train_q_values(
        "rfqi", arrays | {"terminals": has_failed}, radius=0.5, dual="batch-quantile"
    )
    # The dual is the other state's value, 5/(1 − 0.4). Both groups have value −0.8·0.5·dual/0.2.
    for rows in (has_failed, has_zero_reward & ~has_failed):
        assert values[rows].mean() == pytest.approx(-50 / 3, rel=0.05)
