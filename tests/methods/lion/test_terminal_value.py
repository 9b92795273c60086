"""LION's terminal value function, and the tasks on which `fast` selects it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leeway
from leeway.methods import METHODS
from leeway.methods.common.dial import PolicyOutput
from leeway.methods.lion.objective import ObjectiveSettings, unroll_policy
from leeway.methods.lion.terminal_value import compute_targets
from leeway.models.pessimistic_env import EnvState, StepResult
from leeway.sysid.analysis import LogAnalysis
from leeway.training.normalization import MEAN_REWARD
from leeway.training.stage import Problem

DISCOUNT, ROW_COUNT, FAILURE_ROW, TIMEOUT_ROW = 0.9, 200, 69, 79
SIGNALS = {"observations": {"x": {}}, "actions": {"a": {"min": -1, "max": 1}}}


def build_log(**task_keys):
    rng, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    states = rng.normal(size=(ROW_COUNT + 1, 1))
    arrays = {
        "observations": states[:-1],
        "next_observations": states[1:],
        "actions": rng.uniform(-1, 1, (ROW_COUNT, 1)),
        "rewards": rng.uniform(1, 2, ROW_COUNT),
        "terminals": rows == FAILURE_ROW,
        "timeouts": rows == TIMEOUT_ROW,
    }
    return leeway.read_log(arrays, leeway.Task(**{"reward": "rewards"} | SIGNALS | task_keys))


def predict_member_outputs(state):
    """Stand in for a network of two members, whose values are 1.1 and 0.8 of the mean one."""
    return jnp.array([1.0, -2.0])[:, None, None] * jnp.ones((1, len(state), 1))


@pytest.mark.parametrize(
    ("row", "length", "is_alive"),
    [(0, 50, True), (60, 10, False), (69, 1, False), (75, 5, True), (197, 3, True)],
)
def test_target_is_n_step_return_within_episode(row, length, is_alive):
    data = Problem.from_log(build_log(), None).build_dataset()
    rewards = np.asarray(data.transitions.reward)[row : row + length]
    next_values = np.array([1.1, 0.8]) * MEAN_REWARD / (1 - DISCOUNT)
    expected = DISCOUNT ** np.arange(length) @ rewards + is_alive * DISCOUNT**length * next_values
    targets = compute_targets(predict_member_outputs, data, jnp.array([row]), DISCOUNT)
    assert np.asarray(targets[:, 0]) == pytest.approx(expected, rel=1e-5)


def test_rollout_return_includes_lowest_terminal_value():
    log = build_log()
    normalizer = Problem.from_log(log, None).normalizer
    settings, state = ObjectiveSettings(rollout_length=3, discount=DISCOUNT), jnp.zeros((1, 1))
    env = SimpleNamespace(
        reset=lambda state, _: EnvState(state, None),
        step=lambda env_state, *_: StepResult(env_state, jnp.ones(1), jnp.zeros(1), jnp.ones(1)),
    )

    def compute_return(value_network):
        def policy(state, dial):
            return PolicyOutput(state, state, jnp.zeros(()))

        arguments = settings, log.task, normalizer, env, policy, state, jnp.ones(1)
        return float(unroll_policy(*arguments, jax.random.key(0), value_network).returns[0])

    mean_value = MEAN_REWARD * float(normalizer.reward_scale) / (1 - DISCOUNT)
    difference = compute_return(predict_member_outputs) - compute_return(None)
    assert difference == pytest.approx(-0.2 * DISCOUNT**3 * mean_value, rel=1e-4)


@pytest.mark.parametrize(
    ("preset", "task_keys", "is_expected"),
    [
        ("fast", {}, True),
        ("paper", {}, False),
        ("fast", {"reward": "-x**2"}, False),
        ("fast", {"history": 3}, False),
        ("fast", {"time_limit": 100}, False),
    ],
)
def test_terminal_value_is_derived_only_for_gait_under_fast(preset, task_keys, is_expected):
    log = build_log(**task_keys)
    settings = METHODS["lion"].resolve_settings(preset, log.task, {}, LogAnalysis(log))
    assert (settings.value_steps is not None) == is_expected
    assert (settings.distance_weight > 1) == is_expected
