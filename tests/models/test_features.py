"""Closed-loop identification, linear fits and perturbation scales, before any network training."""

import jax
import numpy as np
import pytest
import toy

import leeway
from leeway.diagnostics import diagnose_log
from leeway.methods import METHODS
from leeway.methods.leeway.policy import ResidualPolicy, build_clone_config
from leeway.models.features import RegressionBatch
from leeway.models.randomization import Perturbation, PerturbationScales
from leeway.models.regression import split_rows
from leeway.models.residual import build_dynamics_config
from leeway.nn.networks import MLP
from leeway.plants.registry import load_simulator
from leeway.sysid.analysis import LogAnalysis

LEEWAY = METHODS["leeway"]
ROW_COUNT = 4000


def make_pi_loop_log(
    setpoint_step_scale=0,
    decimals=9,
    gap_interval=ROW_COUNT,
    has_reward_column=False,
    gains=(2, 0.2),
):
    """A PI loop on y' = 0.9 y + 0.1 u, with a drifting load."""
    rng, rows = np.random.default_rng(0), []
    setpoints = 50 + setpoint_step_scale * rng.uniform(-2, 2, ROW_COUNT // 200).repeat(200)
    level, pump, error, load = 50, 50, 0, 0
    for setpoint in setpoints:
        applied, previous_error, error = pump, error, setpoint - level
        pump += gains[0] * (error - previous_error) + gains[1] * error
        load = 0.99 * load + rng.normal(0, 0.3)
        next_level = 0.9 * level + 0.1 * (pump + load) + rng.normal(0, 0.02)
        rows.append((level, setpoint, applied, pump, next_level, -abs(next_level - setpoint)))
        level = next_level
    rows = np.round(rows, decimals)[np.arange(ROW_COUNT) % gap_interval >= 3]
    task = leeway.Task(
        reward="cost" if has_reward_column else "-abs(level - target)",
        history=3,
        observations={"level": {}},
        setpoints={"target": {}},
        actions={"pump": {"min": 0, "max": 100}},
    )
    arrays = {
        "observations": rows[:, :2],
        "next_observations": np.column_stack([rows[:, 4], np.roll(rows[:, 1], -1)]),
        "previous_actions": rows[:, 2],
        "actions": rows[:, 3],
        "terminals": np.zeros(len(rows)),
        "timeouts": np.arange(1, len(rows) + 1) % (gap_interval - 3) == 0,
    }
    return leeway.read_log(arrays | ({"cost": rows[:, 5]} if has_reward_column else {}), task)


def build_problem(log, simulator_step=None):
    settings = LEEWAY.resolve_settings("fast", log.task, {"twin_history": 3}, LogAnalysis(log))
    simulator = simulator_step and load_simulator(simulator_step, log.task)
    return settings, LEEWAY.build_problem(settings, LogAnalysis(log), simulator)


def fit_arx_coefficients(settings, problem):
    config = build_dynamics_config(
        settings, problem.features, problem.simulator_sampler, settings.pretrain_budget
    )
    return config.linear_model.coefficients.mean(axis=0)[:-1]


@pytest.mark.parametrize("setpoint_step_scale", [0, 1])
@pytest.mark.parametrize(
    "log_options",
    [{}, {"decimals": 1}, {"decimals": 2}, {"gap_interval": 97}, {"has_reward_column": True}],
    ids=str,
)
def test_action_is_independent_only_with_setpoint_steps(log_options, setpoint_step_scale):
    features = build_problem(make_pi_loop_log(setpoint_step_scale, **log_options))[1].features
    assert features.find_independent_actions(3).tolist() == [bool(setpoint_step_scale)]


@pytest.mark.parametrize("setpoint_step_scale", [0, 5])
@pytest.mark.parametrize("decimals", [2, 3, 9])
@pytest.mark.parametrize("gains", [(0.1, 0.02), (0.02, 0.005)], ids=str)
def test_low_gain_loop_is_excited_only_with_setpoint_steps(gains, decimals, setpoint_step_scale):
    log = make_pi_loop_log(setpoint_step_scale, decimals, gains=gains)
    features = build_problem(log)[1].features
    assert features.find_independent_actions(3).tolist() == [bool(setpoint_step_scale)]
    finding_kinds = [finding.kind for finding in diagnose_log(LogAnalysis(log))]
    assert ("unexcited" in finding_kinds) == (not setpoint_step_scale)


@pytest.mark.parametrize("has_reward_column", [False, True])
def test_arx_fit_recovers_plant_gain_in_closed_loop(has_reward_column):
    settings, problem = build_problem(make_pi_loop_log(1, has_reward_column=has_reward_column))
    coefficient = fit_arx_coefficients(settings, problem)[problem.features.sample.state.shape[1], 0]
    assert coefficient * problem.normalizer.reading_std[0] / 50 == pytest.approx(0.1, rel=0.1)


def test_simulator_prior_recovers_gain_with_dead_time():
    def step(state, action, past):
        return {"level": 0.9 * state["level"] + 0.1 * past["pump"][:, -2]}

    level = np.random.default_rng(0).normal(50, 1, ROW_COUNT)
    arrays = {
        "observations": np.column_stack([level, 0 * level + 50]),
        "actions": 0 * level + 50,
        "terminals": 0 * level,
    }
    settings, problem = build_problem(leeway.read_log(arrays, make_pi_loop_log().task), step)
    action_gain = (
        problem.features.get_action_mask(0) @ fit_arx_coefficients(settings, problem)[:, 0]
    )
    assert action_gain * problem.normalizer.reading_std[0] / 50 == pytest.approx(0.1, rel=0.2)


def test_disturbance_scale_is_bounded_by_control_authority():
    settings, problem = build_problem(make_pi_loop_log(1))
    coefficients = fit_arx_coefficients(settings, problem)
    action_gain = problem.features.get_action_mask(0) @ coefficients[:, 0]
    scales = PerturbationScales.from_features(
        problem.features, settings, settings.model_history, coefficients / 1e4
    )
    assert scales.disturbance.item() == pytest.approx(0.3 * action_gain / 1e4, rel=1e-3)


@pytest.mark.parametrize(("random_fraction", "slope"), [(0.05, 1), (0.4, 0.6)])
def test_clone_matches_control_law_unless_many_actions_are_random(random_fraction, slope):
    rng = np.random.default_rng(0)
    level = rng.uniform(40, 60, ROW_COUNT)
    pump = np.where(
        rng.random(ROW_COUNT) < random_fraction, rng.uniform(0, 10, ROW_COUNT), 30 - level / 2
    )
    arrays = {"observations": level, "actions": pump, "terminals": 0 * level}
    settings, problem = build_problem(leeway.read_log(arrays, toy.TASK.with_history(1)))
    features, sample = problem.features, problem.features.sample
    clone = build_clone_config(settings, features).linear_model
    zero_network = MLP(
        [2, 4], jax.random.key(0), ensemble_shape=(len(clone.coefficients),)
    ).zero_output_layer()
    clone = clone._replace(network=zero_network)
    policy = ResidualPolicy.from_clone(
        clone, RegressionBatch(sample.state, sample.action), features, np.ones(1), []
    )
    clone_action = policy.select_action(lambda *_: 0, sample.state, 0 * sample.reward).clone_action
    control_law = (50 - problem.normalizer.decode_state(sample.state).readings[:, -1]) / 10
    assert np.asarray(clone_action) == pytest.approx(slope * np.asarray(control_law), abs=0.03)


@pytest.mark.parametrize(
    ("row_count", "episode_length"), [(10_000, 100), (10_000, 500), (100_000, 1000)]
)
def test_validation_rows_cover_all_episode_phases(row_count, episode_length):
    training_rows, validation_rows = split_rows(np.arange(row_count))
    assert sorted([*training_rows, *validation_rows]) == [*range(row_count)]
    assert np.histogram(validation_rows % episode_length, 4, (0, episode_length))[0].min() > 0


def test_delay_shifts_actions_in_both_directions():
    scales = PerturbationScales(*[1.0] * len(PerturbationScales._fields))
    perturbation = Perturbation(*[np.array([[0], [1.5], [-1], [9]])] * len(Perturbation._fields))
    actions = np.tile([[0.0], [10], [20], [40]], (4, 1, 1))
    assert scales.delay_actions(perturbation, actions)[..., 0].tolist() == [
        [0, 10, 20, 40],
        [0, 0, 5, 15],
        [10, 20, 40, 40],
        [0, 0, 0, 0],
    ]
