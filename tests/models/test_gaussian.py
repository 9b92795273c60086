import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from scipy.stats import norm

import leeway
from leeway.models.gaussian import compute_gaussian_nll, compute_max_squared_distance
from leeway.models.trainer import DynamicsSettings, build_gaussian_stage, get_fitted_ensemble
from leeway.training.loop import run_chunks
from leeway.training.normalization import Normalizer
from leeway.training.replay import Dataset
from leeway.training.stage import Problem


def test_gaussian_nll_matches_scipy():
    loss = compute_gaussian_nll(jnp.array(1.0), jnp.log(4.0), jnp.array(2.5))
    assert loss == pytest.approx(-norm.logpdf(2.5, loc=1, scale=2))


def test_uncertainty_is_max_pairwise_squared_distance():
    means = jnp.array([[[0.0, 0.0]], [[3.0, 4.0]], [[1.0, 1.0]]])
    assert compute_max_squared_distance(means).tolist() == [25]


@pytest.fixture(scope="module")
def fit_result():
    """Fit the toy plant, with a noise standard deviation of 0.5 and two rows of history."""
    rng = np.random.default_rng(0)
    level, pump = rng.uniform(40, 74, 4000), rng.uniform(0, 10, 4000)
    next_level = toy.step_plant(level, pump) + rng.normal(0, 0.5, 4000)
    arrays = {"observations": level, "actions": pump, "next_observations": next_level}
    task = leeway.Task(**toy.TASK.model_dump() | {"history": 2})
    log = leeway.read_log(arrays | {"terminals": 0 * level, "previous_actions": 0 * pump}, task)
    normalizer = Normalizer.from_log(log, has_simulator=True)
    data, key = Dataset.from_log(log, normalizer), jax.random.key(0)
    settings = DynamicsSettings(
        model_hidden_sizes=(16, 16), model_batch_size=64, model_learning_rate=5e-3
    )
    stage = build_gaussian_stage(settings, Problem(log, normalizer, None))
    *_, (state, step_count, _) = run_chunks(
        stage, jax.jit(stage.start)({}, data, key), data, key, "float32"
    )
    return log, data, get_fitted_ensemble({"ensemble": state}, data), step_count


def test_fit_stops_early_when_validation_error_plateaus(fit_result):
    assert 1250 < fit_result[-1] < 10_000


def test_sampled_transitions_match_plant_mean_noise_and_failures(fit_result):
    log, data, ensemble, _ = fit_result
    sampled = ensemble.sample_transitions(
        data.transitions, log.task, data.normalizer, jax.random.key(1)
    )
    window = data.normalizer.decode_state(sampled.next_state)
    noise = window.readings[:, -1] - toy.step_plant(log.readings, log.actions)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.06)
    np.testing.assert_allclose(window.readings[:, 0], log.readings, rtol=1e-5)
    np.testing.assert_allclose(window.applied[:, -1], log.actions, atol=1e-5)
    assert (sampled.alive == (window.readings[:, -1, 0] <= 75)).all()
    assert not sampled.alive.all()


def test_uncertainty_is_higher_out_of_distribution(fit_result):
    _, data, ensemble, _ = fit_result
    state, action = data.transitions.state, data.transitions.action
    assert (
        ensemble.compute_uncertainty(state + 20, action).min()
        > ensemble.compute_uncertainty(state, action).max()
    )
