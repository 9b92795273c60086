import jax
import jax.numpy as jnp
import pytest
import toy

from leeway.methods import METHODS
from leeway.sysid.analysis import LogAnalysis
from leeway.training.loop import run_stages
from leeway.training.replay import Dataset


def test_state_filter_accepts_logged_and_rejects_distant_states(toy_log):
    overrides = toy.SETTINGS["pql"] | {"steps": 1, "shortening": 1, "warm_up_steps": 0}
    overrides |= {"filtered_share": 0.02, "density_steps": 500, "density_draws": 20}
    settings = METHODS["pql"].resolve_settings("fast", toy_log.task, overrides)
    problem = METHODS["pql"].build_problem(settings, LogAnalysis(toy_log), None)
    data, key = Dataset.from_log(toy_log, problem.normalizer), jax.random.key(1)
    stages = METHODS["pql"].build_stages(settings, problem)
    states = run_stages(stages, data, 0, "float32", print).states
    compute_mask = states["improve"].state_filter.compute_mask
    assert compute_mask(data.transitions.state, 20, key).mean() == pytest.approx(0.98, abs=0.015)
    assert compute_mask(jnp.array([[-6.0], [6.0]]), 20, key).max() < 0.01
