"""Every dynamics model predicts a simulated linear plant through the `DynamicsModel` protocol."""

from functools import partial

import jax
import numpy as np
import pytest
import toy

import leeway
from leeway.models import trainer
from leeway.models.base import DynamicsModel, StepInputs
from leeway.models.features import FeatureSet
from leeway.models.residual import ResidualDynamics, ResidualDynamicsSettings, build_dynamics_config
from leeway.training.loop import run_stages
from leeway.training.replay import Dataset
from leeway.training.stage import Problem

MEMBER_COUNT = 2


def run_stage(stage, data):
    return run_stages([stage], data, 0, "float32", lambda *progress: None).states


def fit_gaussian(problem, data):
    settings = trainer.DynamicsSettings(
        ensemble_size=MEMBER_COUNT, model_hidden_sizes=8, model_steps=500, model_learning_rate=1e-2
    )
    stage = trainer.build_gaussian_stage(settings, problem)
    return jax.jit(trainer.get_fitted_ensemble)(run_stage(stage, data), data)


def fit_recurrent(problem, data):
    settings = trainer.RecurrentSettings(
        ensemble_size=MEMBER_COUNT,
        rnn_width=8,
        rnn_unroll_length=1,
        rnn_steps=500,
        rnn_batch_size=64,
        rnn_learning_rate=1e-2,
    )
    stage = trainer.build_recurrent_stage(settings, problem, np.arange(len(problem.log)))
    return jax.jit(trainer.get_fitted_ensemble)(run_stage(stage, data), data)


def fit_residual(problem, data):
    settings = ResidualDynamicsSettings(
        ensemble_size=MEMBER_COUNT, model_hidden_sizes=2, model_steps=1, use_soap=False
    )
    features = FeatureSet(problem.log, problem.normalizer)
    config = build_dynamics_config(settings, features, None, settings.pretrain_budget)
    build_model = jax.jit(partial(ResidualDynamics.from_stages, config, features))
    return build_model(run_stage(config.build_stage(), data), data)


@pytest.mark.parametrize(
    "fit_model",
    [
        fit_residual,
        *(pytest.param(x, marks=pytest.mark.extended) for x in (fit_gaussian, fit_recurrent)),
    ],
)
def test_members_predict_next_standardized_observation(fit_model):
    rng = np.random.default_rng(0)
    level, pump = rng.uniform(40, 60, 1000), rng.uniform(0, 10, 1000)
    arrays = {"observations": level, "actions": pump, "terminals": 0 * level}
    log = leeway.read_log(arrays | {"next_observations": toy.step_plant(level, pump)}, toy.TASK)
    problem = Problem.from_log(log, None)
    data = Dataset.from_log(log, problem.normalizer)
    model: DynamicsModel = fit_model(problem, data)

    state, action = data.transitions.state, data.transitions.action
    readings, expected = (
        data.normalizer.get_latest_readings(x, 1) for x in (state, data.transitions.next_state)
    )
    hidden_state = model.init_hidden_state(state, data.normalizer)
    inputs = StepInputs(state, action, readings)
    _, values, noise_scales = model.predict_step(hidden_state, inputs, data.normalizer)
    assert values.shape == noise_scales.shape == (MEMBER_COUNT, len(log), 2)
    assert (noise_scales[..., 0] > 0).all()
    errors = np.abs(values[..., :1] - expected).mean(axis=(1, 2))
    assert (errors < 0.2 * np.abs(expected - readings).mean()).all()
