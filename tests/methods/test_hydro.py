"""HYDRO's update, filter and rollouts, against analytically derived values."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy

from leeway.methods import hydro
from leeway.methods.common.bcq import BCQState
from leeway.methods.common.darc import DomainClassifiers
from leeway.methods.common.dual import DualEstimator
from leeway.methods.common.simulator_rollouts import RolloutBatch, collect_rollouts
from leeway.models.gaussian import GaussianEnsemble
from leeway.nn.networks import TrainState
from leeway.plants.registry import load_simulator
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset, PriorityBuffer, Transitions
from leeway.training.stage import Problem

KEY = jax.random.key(0)


def make_transitions(state, reward, next_state):
    state, reward, next_state = (jnp.array(x, float) for x in (state, reward, next_state))
    zeros = jnp.zeros_like(state)
    return Transitions(state[:, None], zeros[:, None], reward, next_state[:, None], zeros + 1)


@pytest.fixture(scope="module")
def problem(toy_log):
    return Problem(
        toy_log, Normalizer.from_log(toy_log, True), load_simulator(toy.step_simulator, toy.TASK)
    )


def make_passthrough_network(network, gains=1.0):
    """Return a copy of `network` that computes `gains` × activation(first input)."""
    network = jax.tree.map(jnp.zeros_like, network)
    first, last = network.weights
    weights = [first.at[..., 0, 0].set(1), last.at[..., 0, 0].set(gains)]
    return eqx.tree_at(lambda n: n.weights, network, weights)


def make_ensemble(data, gains):
    """Member i predicts a change of gains[i] × swish(state), and a reward of 7, without noise."""
    model = GaussianEnsemble(data, 1, len(gains), (2,), KEY)
    model = eqx.tree_at(
        lambda m: m.network, model, make_passthrough_network(model.network, jnp.array(gains))
    )
    moments = jnp.array([0.0, 7.0]), jnp.array([float(any(gains)), 0.0])
    return eqx.tree_at(lambda m: (m.target_mean, m.target_std), model, moments)


def run_update(problem, **overrides):
    """Run one update in which V(s) = s, the ensemble predicts no change and the critics are 0."""
    overrides |= {"normalize": True}
    settings = hydro.HydroSettings(
        batch_size=4, radius=0.25, discount=0.5, hidden_sizes=2, vae_hidden_sizes=2, **overrides
    )
    data = Dataset(make_transitions([0], [4], [2]), jnp.array([0]), problem.normalizer)
    agent = BCQState.create(settings, {}, data, KEY)
    agent = replace(
        agent,
        critics=jax.tree.map(jnp.zeros_like, agent.critics),
        target_critics=tuple(map(make_passthrough_network, agent.target_critics)),
    )
    buffer = PriorityBuffer.create(data.transitions, 4).add(
        make_transitions([1], [3], [8]), jnp.array([True])
    )
    dual, model = DualEstimator.create(settings, data, KEY), make_ensemble(data, [0.0, 0.0])
    state = hydro.HydroState(agent, dual, model, jnp.zeros(()), buffer, jnp.ones(()))
    if settings.gap == "classifier":
        classifiers = jax.tree.map(
            jnp.zeros_like, DomainClassifiers.create((1, 1), (2,), False, KEY)
        )
        classifiers = eqx.tree_at(
            lambda x: x.sas_network.biases[-1], classifiers, jnp.array([[0.0, 3]])
        )
        state = state._replace(classifiers=TrainState.create(classifiers, optax.sgd(0)))
    return jax.jit(lambda state: hydro.update_state(settings, problem, state, data, KEY))(state)


def get_priorities(state):
    return state.buffer.levels[-1][:4]


def test_update_matches_analytic_values(problem):
    state, metrics = run_update(problem)
    # The dual is the 0.75 quantile of four logged 2s and four modeled 1s. The simulator's 8s
    # do not affect it.
    assert metrics["dual"] == pytest.approx(2)
    # The gap is |8 − (min(2, 1) − 0.25·2)| = 7.5.
    assert get_priorities(state).tolist() == pytest.approx([1 / 8.5, 0, 0, 0])
    # Targets: 4 + 0.5·(2 − 0.5) on four logged rows, and 3 + 0.5·8 on the two selected ones.
    assert metrics["critic_loss"] == pytest.approx(2 * (4 * 4.75**2 + 2 * 7**2) / 4)


def test_merged_update_uses_robust_backup_on_simulated_rows(problem):
    state, metrics = run_update(
        problem, robust_simulated_backup=True, prioritized=False, top_fraction=1
    )
    assert (metrics["dual"], get_priorities(state)[0]) == (8, 1)
    # Targets: 4 + 0.5·(2 − 2) on four logged rows, and 3 + 0.5·(8 − 2) on four simulated ones.
    assert metrics["critic_loss"] == pytest.approx(2 * (4**2 + 6**2))


def test_classifier_gap_equals_absolute_log_ratio(problem):
    assert run_update(problem, gap="classifier")[1]["priority"] == pytest.approx(1 / 4)


def test_filter_accepts_valid_rows_below_uncertainty_threshold(problem):
    data = Dataset.from_log(problem.log, problem.normalizer)
    # The ensemble's uncertainty is the state squared.
    batch = make_transitions([20, 31, 29, 21], [1, 2, 3, 4], [0, 0, 0, 0])
    rollouts = RolloutBatch(
        batch, is_valid=jnp.array([1, 1, 1, 0]) > 0, has_reward=jnp.array([1, 1, 0, 1]) > 0
    )
    empty_buffer = PriorityBuffer.create(batch, 4)
    buffer, pass_fraction = hydro._add_filtered_transitions(
        empty_buffer, rollouts, make_ensemble(data, [0.0, 1.0]), jnp.array(900.0)
    )
    assert buffer.transitions.state[:, 0].tolist() == [20, 29, 0, 0]
    assert buffer.transitions.reward[:2].tolist() == [1, 7]
    assert pass_fraction == pytest.approx(2 / 3)


def test_rollouts_follow_simulator_until_failure(problem):
    rollouts = collect_rollouts(
        problem, np.ones_like, count=200, length=5, rng=np.random.default_rng(0)
    )
    steps, is_valid = rollouts.transitions, rollouts.is_valid.reshape(5, 200)
    levels, next_levels = (
        np.asarray(problem.normalizer.decode_state(state).readings).reshape(5, 200)
        for state in (steps.state, steps.next_state)
    )
    np.testing.assert_allclose((next_levels - levels)[is_valid], 5.3, atol=1e-4)
    np.testing.assert_allclose(levels[1:], next_levels[:-1])
    assert (is_valid[1:] == (next_levels[:-1] <= 75)).all()
    assert (steps.alive.reshape(5, 200) == (next_levels <= 75)).all()
    assert 0 < is_valid[-1].sum() < 200
