"""IQL, TD3+BC and ReBRAC, against closed forms and SciPy."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

import leeway
from leeway.methods import METHODS, iql, rebrac, td3bc
from leeway.methods.common.sac import DoubleCritic
from leeway.methods.common.td3 import TD3Settings, TD3State
from leeway.nn.networks import MLP
from leeway.training.normalization import MEAN_REWARD
from leeway.training.replay import Dataset, Transitions
from leeway.training.stage import Problem

KEY = jax.random.key(0)
# One state feature and two actions. The episodes are rows 0 to 1, which fails, and rows 2 to 3.
BATCH = Transitions(
    state=jnp.zeros((4, 1)),
    action=jnp.array([[0.1, 0.2], [0.3, -0.4], [-0.5, 0.0], [0.2, 0.6]]),
    reward=jnp.array([1.0, 2.0, 3.0, 4.0]),
    next_state=jnp.zeros((4, 1)),
    alive=jnp.array([1.0, 0.0, 1.0, 1.0]),
)
DATA = Dataset(BATCH, None, None, jnp.array([False, True, False, True]))


def make_linear_network(weights, biases):
    weights = jnp.array(weights, float).reshape(-1, len(biases))
    parameters = [weights], [jnp.array([biases], float)]
    return eqx.tree_at(lambda x: (x.weights, x.biases), MLP(weights.shape, KEY), parameters)


# Q₁ = 10 + a₁ + 2·a₂, and Q₂ = 5 − a₁, which is lower at every action.
CRITICS = DoubleCritic((make_linear_network([0, 1, 2], [10]), make_linear_network([0, -1, 0], [5])))


@pytest.mark.parametrize("expectile", [0.5, 0.7, 0.9])
def test_expectile_loss_is_minimal_at_scipy_expectile(expectile):
    q_values = np.random.default_rng(0).exponential(size=100)
    result = optimize.minimize_scalar(
        lambda value: float(iql.compute_expectile_loss(q_values - value, expectile))
    )
    assert result.x == pytest.approx(stats.expectile(q_values, expectile), abs=1e-3)


def test_advantage_weights_are_exponential_and_capped():
    weights = iql.compute_advantage_weights(jnp.array([-1, 0, 1, 2, 1e4]), iql.IQLSettings())
    assert weights == pytest.approx([np.exp(-3), 1, np.exp(3), 100, 100])


def test_iql_log_density_matches_scipy_with_clipped_std():
    actor = iql.GaussianActor(make_linear_network([0, 0], [0.5, -1]), jnp.array([[-1.0, 7.0]]))
    expected = stats.multivariate_normal(np.tanh([0.5, -1]), np.exp([-2, 4])).logpdf(BATCH.action)
    assert actor.compute_log_density(BATCH.state, BATCH.action) == pytest.approx(expected, 1e-5)


def test_derived_reward_scale_gives_return_range_of_1000(toy_log):
    problem = Problem.from_log(toy_log, None)
    rewards = iql.derive_reward_scale(problem) * problem.normalizer.normalize_reward(
        toy_log.rewards, np
    )
    returns = rewards.reshape(-1, toy.EPISODE_LENGTH).sum(axis=1)
    assert np.ptp(returns) == pytest.approx(1000, 1e-4)


def test_paper_iql_on_one_episode_requires_reward_scale(toy_log):
    problem = Problem.from_log(toy_log.filter_rows(np.arange(len(toy_log)) < 10), None)
    with pytest.raises(leeway.InputError, match=r"1 episode.*--set reward_scale=0\.25"):
        iql.build_stages(iql.IQLSettings(), problem)
    assert iql.build_stages(iql.IQLSettings(reward_scale=0.25), problem)


def test_iql_converges_to_expectile_fixed_point_in_one_state():
    actions = jnp.linspace(-0.8, 0.8, 5)[:, None]
    rewards, states = MEAN_REWARD * (1 + actions[:, 0]), jnp.zeros((5, 1))
    data = Dataset(Transitions(states, actions, rewards, states, jnp.ones(5)), None, None)
    overrides = {"steps": 2000, "hidden": 16, "discount": 0.5, "critic_rate": 0.01}
    settings = METHODS["iql"].resolve_settings("fast", toy.TASK, overrides | {"actor_rate": 0.01})
    (stage,) = iql.build_stages(settings, None)

    @jax.jit
    def train_stage(keys):
        return jax.lax.scan(lambda x, k: stage.update(x, data, k), stage.start({}, data, KEY), keys)

    state, _ = train_stage(jax.random.split(KEY, settings.steps))
    # Q = r + γ·V and V = expectile(Q). The mean action is weighted by exp(β·r).
    scaled_rewards = np.array(rewards) / MEAN_REWARD
    expected_value = stats.expectile(scaled_rewards, 0.7) / (1 - 0.5)
    expected_action = np.average(actions[:, 0], weights=np.exp(3 * scaled_rewards))
    assert state.value.params(states)[0, 0] == pytest.approx(expected_value, abs=0.02)
    assert state.actor.params(states)[0, 0] == pytest.approx(expected_action, abs=0.02)


def test_td3bc_actor_gradient_uses_first_critic_and_constant_normalizer():
    gradient = jax.grad(td3bc.compute_actor_loss, 3)(2.5, BATCH, CRITICS, jnp.zeros((4, 2)))
    expected = -2 * np.array(BATCH.action) / 8 - 2.5 * np.array([1, 2]) / (10 * 4)
    assert gradient == pytest.approx(expected, abs=1e-6)


def test_rebrac_actor_gradient_uses_lower_critic_and_summed_distance():
    gradient = jax.grad(rebrac.compute_actor_loss, 3)(0.1, BATCH, CRITICS, jnp.zeros((4, 2)))
    expected = -0.1 * 2 * np.array(BATCH.action) / 4 - np.array([-1, 0]) / (5 * 4)
    assert gradient == pytest.approx(expected, abs=1e-6)


def test_rebrac_critic_penalty_uses_next_action_within_episode():
    penalty = rebrac.compute_critic_penalty(DATA, jnp.arange(4), jnp.zeros((4, 2)))
    assert penalty == pytest.approx([0.3**2 + 0.4**2, 0, 0.2**2 + 0.6**2, 0])


def test_dataset_marks_truncated_episode_ends(toy_log):
    data = Dataset.from_log(toy_log, Problem.from_log(toy_log, None).normalizer)
    expected = np.arange(toy.EPISODE_LENGTH - 1, len(toy_log), toy.EPISODE_LENGTH)
    assert np.array_equal(np.flatnonzero(data.is_episode_end), expected)


@pytest.fixture(scope="module")
def agent():
    settings = TD3Settings(hidden_sizes=8, discount=0.5, target_rate=0.25, target_noise=1)
    return jax.jit(lambda: TD3State.create(settings, DATA, KEY))()


def test_target_policy_noise_is_clipped_and_lower_critic_is_used(agent):
    target_actor = make_linear_network([0, 0], np.arctanh([0.0, 0.8]).tolist())
    agent = replace(agent, target_actor=target_actor, target_critics=CRITICS)
    values, actions = jax.jit(TD3State.sample_next_values)(agent, BATCH.tile(25), KEY)
    assert actions.min(axis=0) == pytest.approx([-0.5, 0.3], abs=1e-5)
    assert actions.max(axis=0) == pytest.approx([0.5, 1], abs=1e-5)
    assert values == pytest.approx(5 - np.array(actions[:, 0]))


def test_td3_bootstraps_until_failure_and_delays_actor_and_targets(agent):
    @jax.jit
    def update_agent(agent):
        return agent.update_networks(BATCH, jnp.full(4, 10.0), lambda _, action: action.sum())

    first, metrics = update_agent(agent)
    errors = agent.critics.params(BATCH.state, BATCH.action) - np.array([6, 2, 8, 9])
    assert metrics["critic_loss"] == pytest.approx(np.square(errors).sum() / 4, 1e-5)
    for old, new, target in (
        (agent.actor.params, first.actor.params, first.target_actor),
        (agent.critics.params, first.critics.params, first.target_critics),
    ):
        old, new, target = (np.array(ravel_pytree(x)[0]) for x in (old, new, target))
        assert target - old == pytest.approx(0.25 * (new - old), abs=1e-6)

    second, _ = update_agent(first)
    third, _ = update_agent(second)
    for name in ("actor", "target_actor", "target_critics"):
        assert eqx.tree_equal(getattr(first, name), getattr(second, name))
        assert not eqx.tree_equal(getattr(second, name), getattr(third, name))
    assert not eqx.tree_equal(first.critics, second.critics)
