import shutil
from pathlib import Path

import numpy as np
import pytest

import leeway
from leeway import InputError, Task

FIXTURE_DIRECTORY = Path(__file__).with_name("written")
TASK = Task(reward="reward", observations={"a": {}, "b": {}}, actions={"u": {"min": -1, "max": 1}})
READINGS = [[0, -0.0], [1, -1], [2, -2], [10, -0.0], [11, -1], [12, -2]]
STEPS = np.array([0, 1, 2] * 2)


@pytest.mark.parametrize(
    "path",
    ["hdf5-v0", "hdf5-v0/data/main_data.hdf5", "hdf5-dict-v0", "arrow-v0/data", "parquet-dict-v0"],
)
def test_minari_data_set_is_read_in_every_format(path):
    log = leeway.read_log(FIXTURE_DIRECTORY / path)
    assert log.readings.tolist() == READINGS
    assert (log.next_readings - log.readings).tolist() == [[1, -1]] * 6
    assert (log.rewards.tolist(), log.actions[:, 0]) == ([*STEPS], pytest.approx(STEPS / 10))
    assert (log.failures.tolist(), log.episode_count) == ([0, 0, 1, 0, 0, 0], 2)
    assert (log.task.low.tolist(), log.task.high.tolist()) == ([-1], [1])


def test_incomplete_minari_data_set_is_refused(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "arrow-v0/data", tmp_path / "data", ignore=lambda *_: ["1"])
    with pytest.raises(InputError, match="not a complete Minari data set"):
        leeway.read_log(tmp_path)


def test_d3rlpy_file_is_read_without_final_observation():
    v1_arrays = {
        "observations": READINGS,
        "actions": STEPS / 10,
        "rewards": STEPS,
        "terminals": [0, 0, 1, 0, 0, 0],
        "episode_terminals": STEPS == 2,
        "discrete_action": False,
    }
    log = leeway.read_log(FIXTURE_DIRECTORY / "d3rlpy.h5", TASK)
    assert (log.readings.tolist(), log.rewards.tolist()) == (READINGS[:5], [*STEPS[:5]])
    assert (log.failures.tolist(), log.has_next.tolist()) == ([0, 0, 1, 0, 0], [1, 1, 0, 1, 1])
    assert leeway.read_log(v1_arrays | {"version": b"1.0"}, TASK).digest() == log.digest()
    with pytest.raises(InputError, match="a row late"):
        leeway.read_log(v1_arrays, TASK)


@pytest.mark.parametrize("index", [[3.0, 5.0, 8.0], [0, 3, 5]], ids=["as stored", "as loaded"])
def test_neorl_step_limit_is_not_failure(index):
    observations = np.arange(16.0).reshape(8, 2)
    arrays = {
        "obs": observations,
        "next_obs": observations + 2,
        "action": np.zeros((8, 1)),
        "index": index,
    }
    done = np.isin(range(8), [2, 4, 7])[:, None]
    log = leeway.read_log(arrays | {"reward": np.ones((8, 1)), "done": done}, TASK)
    assert (log.returns.tolist(), np.flatnonzero(log.failures).tolist()) == ([3, 2, 3], [4])


def make_buffer(names: str, row_count: int) -> dict[str, np.ndarray]:
    """Return a continuous log, under `names` for the observations, successors, actions, rewards."""
    states = np.arange(2.0 * row_count + 2).reshape(-1, 2)
    arrays = states[:-1], states[1:], np.zeros((row_count, 1)), np.ones(row_count)
    return dict(zip(names.split(), arrays, strict=True))


def test_neorl2_truncation_is_cut_off_and_longest_episodes_may_fail():
    ends = {"done": np.isin(range(12), [3, 9]), "truncated": np.isin(range(12), [5, 11])}
    log = leeway.read_log(make_buffer("obs next_obs action reward", 12) | ends, TASK)
    assert (np.flatnonzero(log.failures).tolist(), log.episode_count) == ([3, 9], 4)


@pytest.mark.parametrize(("done_rows", "failed_rows"), [([4, 9], [4, 9]), ([2, 5, 7, 10], [7])])
def test_replay_buffer_done_is_failure_unless_step_limit_recurs(done_rows, failed_rows):
    arrays = make_buffer("states next_states actions rewards", 12)
    log = leeway.read_log(arrays | {"dones": np.isin(range(12), done_rows)}, TASK)
    assert np.flatnonzero(log.failures).tolist() == failed_rows
