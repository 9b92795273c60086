import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import leeway
import leeway.envs

ENV_IDS = [env_id for env_id in gymnasium.registry if env_id.startswith("leeway/")]


def test_documented_ids_are_registered():
    names = "Hopper Walker2d HalfCheetah Swimmer Industrial Tanks Exchanger World2d"
    assert {f"leeway/{name}-v0" for name in names.split()} <= {*ENV_IDS}


# Plant units are neither bounded nor normalized, which the checker only recommends.
@pytest.mark.filterwarnings("error", "ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_passes_gymnasium_checker(env_id):
    check_env(gymnasium.make(env_id).unwrapped)


def test_perturbed_env_applies_sweep_and_time_limit():
    environment = gymnasium.make("leeway.envs:leeway/World2d-v0", sweep="wind", value=0.25)
    first_observation, _ = environment.reset(seed=0)
    steps = [environment.step(np.zeros(2, np.float32)) for _ in range(25)]
    assert steps[-1][0] - first_observation == pytest.approx([6.25, 0], abs=1e-5)
    assert [step[3] for step in steps] == [False] * 24 + [True]
    with pytest.raises(leeway.InputError, match="Give both"):
        gymnasium.make("leeway/World2d-v0", sweep="wind")
