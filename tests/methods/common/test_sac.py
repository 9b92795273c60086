"""The components of SAC and of the methods built on it, against closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy

import leeway
from leeway.methods import cql
from leeway.methods.common.darc import DomainClassifiers
from leeway.methods.common.sac import SACSettings, SACState, sample_action
from leeway.nn.networks import MLP, TrainState
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset, Transitions

KEY = jax.random.key(0)


def make_constant_network(network, output):
    network = network.zero_output_layer()
    return eqx.tree_at(lambda x: x.biases[-1], network, jnp.array([output], float))


@pytest.fixture(scope="module")
def data(toy_log):
    return Dataset.from_log(toy_log, Normalizer.from_log(toy_log, False))


def test_action_density_integrates_to_one():
    actor = make_constant_network(MLP([1, 2, 2], KEY), [0.4, 0.7])
    noise = jnp.linspace(-5, 5, 4001)[:, None]
    action, log_density = sample_action(actor, jnp.zeros((1, 1)), noise)
    assert np.trapezoid(np.exp(log_density), action[:, 0]) == pytest.approx(1, abs=1e-3)


def test_target_uses_min_critic_and_stops_at_failure(data):
    agent = SACState.create(SACSettings(discount=0.5, hidden_sizes=2), data, KEY)
    networks = tuple(
        make_constant_network(x, [value])
        for x, value in zip(agent.target_critics.networks, (6, 4), strict=True)
    )
    agent = eqx.tree_at(lambda x: x.target_critics.networks, agent, networks)
    batch = data.sample(KEY, 2)._replace(reward=jnp.ones(2), alive=jnp.array([1.0, 0]))
    assert agent.compute_targets(batch, KEY).tolist() == [3, 1]


def test_cql_importance_sampling_matches_integral(data):
    agent = SACState.create(SACSettings(hidden_sizes=2), data, KEY)
    actor = make_constant_network(agent.actor.params, [0, 1])
    agent = eqx.tree_at(lambda x: x.actor.params, agent, actor)
    actions, log_densities = cql.sample_penalty_actions(agent, data.sample(KEY, 2), 20_000, KEY)
    integral = jnp.exp(actions[..., 0] - log_densities).mean(axis=0)
    assert integral.tolist() == pytest.approx([np.e - 1 / np.e] * 2, rel=0.03)


@pytest.mark.parametrize("is_coupled", [False, True])
def test_classifiers_estimate_gaussian_log_ratio(is_coupled):
    """The plant's next state is N(0, 1) and the simulator's N(1, 1). Their states differ too."""

    def make_transitions(next_state, state):
        state = state + 0 * next_state
        return Transitions(state, 0 * state, 0 * state[:, 0], next_state, 0 * state[:, 0])

    def update_classifiers(classifiers, key):
        noise = jax.random.normal(key, (4, 256, 1))
        batches = (
            make_transitions(noise[0], noise[1]),
            make_transitions(noise[2] + 1, noise[3] + 0.5),
        )
        return classifiers.apply_gradient(lambda x: x.compute_loss(*batches, 0, key))

    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 600))
    classifiers = TrainState.create(
        DomainClassifiers.create((1, 1), (16,), is_coupled, KEY), optimizer
    )
    classifiers, _ = jax.lax.scan(update_classifiers, classifiers, jax.random.split(KEY, 600))
    next_states = jnp.array([[-0.5], [0.5], [1.5]])
    log_ratios = classifiers.params.compute_log_ratio(make_transitions(next_states, 1))
    assert log_ratios.tolist() == pytest.approx([1, 0, -1], abs=0.2)


def test_simulator_without_reward_is_rejected(tmp_path):
    task = leeway.Task(**toy.TASK.model_dump() | {"reward": "rewards"})
    log = leeway.read_log(toy.make_arrays() | {"rewards": np.ones(2000)}, task)
    with pytest.raises(leeway.InputError, match="Return 'rewards'"):
        toy.train(log, "h2o", tmp_path)
