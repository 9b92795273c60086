"""The settings under which `paper` follows RFQI's released code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy

import leeway
from leeway.methods import METHODS
from leeway.methods.common.bcq import BCQSettings, BCQState
from leeway.methods.common.dual import RobustSettings, sample_logged_batch
from leeway.methods.common.plant_units import PlantUnits
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset, Transitions

KEY = jax.random.key(0)


@pytest.mark.parametrize(("method", "batch_size"), [("rfqi", 1000), ("hydro", 100)])
def test_paper_preset_has_published_hopper_settings(method, batch_size):
    settings = METHODS[method].resolve_settings("paper", leeway.Task.load("hopper"), {})
    expected = {"batch_size": batch_size, "radius": 0.7, "actor_rate": 3e-4, "critic_rate": 3e-4}
    expected |= {"normalize": False, "fail_state": "released", "precision": "float32"}
    assert expected.items() <= settings.model_dump().items()


@pytest.mark.parametrize(
    ("settings", "expected", "masks_failures"),
    [
        ({"fail_state": "released"}, {(0, 1), (1, 5), (5, 0)}, False),
        ({"fail_state": "zero"}, {(0, 1), (1, 2), (5, 6)}, True),
        ({"terminals": False}, {(0, 1), (1, 2), (5, 6)}, False),
    ],
)
def test_released_failure_leads_to_next_episode(settings, expected, masks_failures):
    state, settings = jnp.array([[0.0], [1], [5]]), RobustSettings(**settings)
    transitions = Transitions(state, state, jnp.ones(3), state + 1, jnp.array([1.0, 0, 0]))
    batch = sample_logged_batch(settings, Dataset(transitions, None, None), KEY)
    assert {*map(tuple, np.hstack([batch.state, batch.next_state]).tolist())} == expected
    assert settings.masks_failures == masks_failures


def test_plant_units_restore_logged_history_and_rewards():
    log = leeway.read_log(toy.make_arrays(episodes=3), toy.TASK.with_history(3))
    normalizer = Normalizer.from_log(log, has_simulator=False)
    batch = Transitions.from_log(log, normalizer, rows := np.arange(len(log)))
    converted = PlantUnits.from_normalizer(normalizer).convert_batch(batch)
    expected_state = np.hstack([log.get_windows(rows).readings[..., 0], batch.state[:, 3:]])
    np.testing.assert_allclose(converted.state, expected_state, atol=1e-4)
    np.testing.assert_allclose(converted.next_state[:, 2], log.next_readings[:, 0], atol=1e-4)
    np.testing.assert_allclose(converted.reward, log.rewards, atol=1e-4)


def test_unnormalized_agent_equals_agent_on_raw_rows(toy_log):
    data = Dataset.from_log(toy_log, Normalizer.from_log(toy_log, has_simulator=False))
    normalized = data.transitions.take(np.arange(100))
    raw = normalized._replace(
        state=toy_log.readings[:100],
        reward=toy_log.rewards[:100],
        next_state=toy_log.next_readings[:100],
    )

    @jax.jit(static_argnums=0)
    def run_update(normalize, batch):
        settings = BCQSettings(normalize=normalize, hidden_sizes=4, vae_hidden_sizes=4)
        agent = BCQState.create(settings, {}, data, KEY)
        _, metrics = agent.update_actor_critic(batch, agent.compute_next_values(batch, KEY), KEY)
        return metrics | agent.update_vae(batch, KEY)[1], agent.build_policy()(batch.state)

    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4),
        run_update(False, normalized),
        run_update(True, raw),
    )
