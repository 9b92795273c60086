import h5py
import numpy as np
import pytest
from hypothesis import given, strategies

import leeway
from leeway import InputError, Task
from leeway.readers.archives import write_archive
from leeway.readers.d4rl import to_arrays

TASK = Task(reward="rewards", observations={"x": {}}, actions={"u": {"min": -9, "max": 9}})


def make_arrays(row_count=6, **overrides):
    """Return arrays in which row i has observation, action and reward i. None removes a key."""
    index = np.arange(float(row_count))
    arrays = {"observations": index, "actions": index, "rewards": index, "terminals": 0 * index}
    return {key: value for key, value in (arrays | overrides).items() if value is not None}


@pytest.mark.parametrize(
    ("name", "task", "transitions", "episodes", "failures", "missing_successors"),
    [
        ("hopper_medium.hdf5", "hopper", 524, 2, 2, 2),
        ("hopper_medium_replay-v1.hdf5", "hopper", 49, 2, 2, 0),
        ("hopper_medium-v2.hdf5", "hopper", 911, 2, 2, 0),
        ("hopper_medium-v2_slice.npz", "hopper", 9013, 21, 21, 21),
        ("walker2d_medium-v2_slice.npz", "walker2d", 8761, 11, 3, 3),
        ("halfcheetah_medium-v2_slice.npz", "halfcheetah", 8991, 18, 0, 0),
    ],
)
def test_d4rl_file_has_expected_counts(
    d4rl, name, task, transitions, episodes, failures, missing_successors
):
    log = leeway.read_log(d4rl / name, task)
    assert (len(log), log.episode_count, log.failures.sum()) == (transitions, episodes, failures)
    assert (~log.has_next).sum() == missing_successors
    interior_rows = np.flatnonzero(~log.ends)
    np.testing.assert_array_equal(log.next_readings[interior_rows], log.readings[interior_rows + 1])


@pytest.mark.parametrize(
    ("robot", "task"),
    [("hopper", "walker2d"), ("walker2d", "halfcheetah"), ("halfcheetah", "walker2d")],
)
def test_log_of_other_robot_is_refused(d4rl, robot, task):
    with pytest.raises(InputError, match="does not fit the task"):
        leeway.read_log(d4rl / f"{robot}_medium-v2_slice.npz", task)


def test_row_without_successor_is_kept_only_if_terminal():
    arrays = make_arrays(7, terminals=[0, 1, 0, 0, 0, 0, 0], timeouts=[0, 0, 0, 0, 1, 0, 0])
    log = leeway.read_log(arrays, TASK)
    assert log.readings[:, 0].tolist() == [0, 1, 2, 3, 5]
    assert log.next_readings[log.has_next, 0].tolist() == [1, 3, 4, 6]
    assert log.failures.tolist() == [0, 1, 0, 0, 0]
    assert log.ends.tolist() == [0, 1, 0, 1, 1]
    assert (log.left_out, log.returns.tolist()) == (2, [1, 5, 5])


@pytest.mark.parametrize(("successor", "recorded"), [(0.1, False), (4, True), (30, True)])
def test_reset_state_is_not_successor_of_failure(successor, recorded):
    readings = np.array([0, 1, 2, 3, 0, 1, 2.0])
    next_readings = np.where(readings == 3, successor, readings + 1)
    arrays = make_arrays(
        7, observations=readings, next_observations=next_readings, terminals=readings == 3
    )
    log = leeway.read_log(arrays, TASK)
    assert (log.failures[3], log.has_next[3]) == (True, recorded)
    assert log.next_readings[3, 0] == (successor if recorded else 3)


def test_time_limit_truncates_episodes_without_timeouts():
    task = Task(**TASK.model_dump() | {"time_limit": 3})
    log = leeway.read_log(make_arrays(9, terminals=np.arange(9) == 1), task)
    assert log.readings[:, 0].tolist() == [0, 1, 2, 3, 5, 6]


def test_successor_mismatch_truncates_episode():
    log = leeway.read_log(make_arrays(4, next_observations=[1, 7, 3, 4]), TASK)
    assert (log.ends.tolist(), log.failures.any()) == ([0, 1, 0, 1], False)


def test_task_formulas_label_rewards_and_failures():
    task = Task(**TASK.model_dump() | {"reward": "10 * x + u", "failure": "2 < x < 5"})
    log = leeway.read_log(make_arrays(8), task)
    assert log.readings[:, 0].tolist() == [0, 1, 2, 5, 6]
    assert log.rewards.tolist() == [10, 21, 32, 65, 76]
    assert log.failures.tolist() == [0, 0, 1, 0, 0]


@given(strategies.lists(strategies.sampled_from("....ft"), min_size=1, max_size=30))
def test_transitions_and_windows_stay_within_episode(row_kinds):
    row_kinds = np.array([".", ".", *row_kinds])
    episode = np.cumsum(np.roll(row_kinds != ".", 1) & (np.arange(len(row_kinds)) > 0))
    arrays = make_arrays(
        len(row_kinds),
        observations=episode,
        actions=episode / 9,
        terminals=row_kinds == "f",
        timeouts=row_kinds == "t",
    )
    log = leeway.read_log(arrays, Task(**TASK.model_dump() | {"history": 3}))
    window = log.get_windows(np.arange(len(log)))
    assert (log.next_readings == log.readings).all()
    assert (window.readings == log.readings[:, None]).all()
    assert (window.applied == log.actions[:, None]).all()
    assert log.failures.sum() == ((row_kinds[1:] == "f") & (row_kinds[:-1] == ".")).sum()


def test_window_pairs_readings_with_previous_actions():
    log = leeway.read_log(make_arrays(), Task(**TASK.model_dump() | {"history": 2}))
    window = log.get_windows(np.flatnonzero(log.readings == 3))
    assert (window.readings.ravel().tolist(), window.applied.ravel().tolist()) == ([2, 3], [1, 2])


def test_row_with_unknown_applied_action_is_dropped():
    task = Task(**TASK.model_dump() | {"history": 2})
    log = leeway.read_log(make_arrays(7, timeouts=np.arange(7) == 3), task)
    assert (log.actions[:, 0].tolist(), log.applied[:, 0].tolist()) == ([1, 2, 5], [0, 1, 4])
    assert leeway.read_log(to_arrays(log), task).digest() == log.digest()
    with pytest.raises(InputError, match="in time order"):
        leeway.read_log(make_arrays(next_observations=np.full(6, 9)), task)


def test_task_that_reorders_stored_columns_is_refused():
    log = leeway.collect("world2d", policy="goals", rows=9)
    swapped = Task(**log.task.model_dump() | {"observations": {"y": {}, "x": {}}})
    with pytest.raises(InputError, match="Use the log's order: x, y"):
        leeway.read_log(to_arrays(log), swapped)


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_archive_round_trip_preserves_task_and_data(toy_log, tmp_path, suffix):
    path = tmp_path / f"log{suffix}"
    write_archive(path, to_arrays(toy_log))
    reloaded = leeway.read_log(path)
    assert reloaded.task.is_equivalent(toy_log.task)
    assert reloaded.digest() == toy_log.digest()
    assert leeway.read_log([path, path]).episode_count == 2 * toy_log.episode_count


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "no array 'actions'"),
        ({"rewards": np.zeros(5)}, "'rewards' has 5 rows"),
        ({"actions": [[1], [1, 2]]}, "'actions' is ragged"),
        ({"actions": list("abcdef")}, "not numeric"),
        ({"observations": [0, 1, np.nan, 3, 4, 5]}, r"not finite in row 2 \(x = nan"),
        ({"rewards": [0, 1, 2, 1e300, 4, 5]}, "'rewards' is not finite in row 3"),
        ({"observations": np.zeros((6, 2))}, "has 2 columns, not 1"),
        ({"observations": np.zeros(0)}, "has shape"),
        ({"actions": np.full(6, 10)}, "u is mostly outside -9 to 9"),
        ({"terminals": np.full(6, 0.99)}, "only 0 and 1"),
        ({"episode_ends": np.zeros(6)}, "'episode_ends' seems to mark where episodes end"),
        ({"timeouts": np.ones(6)}, "no transition"),
    ],
)
def test_invalid_array_error_names_cause(changes, message):
    with pytest.raises(InputError, match=message):
        leeway.read_log(make_arrays(**changes), TASK)


def test_pickled_arrays_are_never_loaded(tmp_path):
    class PickleProbe:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "log.npz", **make_arrays(actions=np.array([PickleProbe()] * 6)))
    with pytest.raises(InputError, match="is a pickle"):
        leeway.read_log(tmp_path / "log.npz", TASK)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_truncated_archive_is_refused(toy_log, tmp_path, suffix):
    path = tmp_path / f"log{suffix}"
    write_archive(path, to_arrays(toy_log))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match="Copy it again"):
        leeway.read_log(path)


def test_hdf5_group_instead_of_array_is_refused(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["observations/x"] = np.zeros(3)
    with pytest.raises(InputError, match="'observations' is ragged or not numeric"):
        leeway.read_log(tmp_path / "log.h5", TASK)
