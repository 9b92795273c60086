import numpy as np
import polars as pl
import pytest

import leeway
from leeway import InputError, Task
from leeway.methods import find_method

KEYS = {
    "reward": "-price * stage",
    "period": 900,
    "observations": {"temperature": {}},
    "disturbances": {"price": {"preview": 48}, "hour": {"clock": "day"}},
    "actions": {"stage": {"values": [2, 0, 1], "min_dwell": 1800}},
    "constraints": {
        "comfort": {"rule": "hour < 7 or temperature >= 20", "max_violation_rate": 0.02},
        "starts": {"rule": "change(stage) <= 1"},
    },
}


def build_task(**changes):
    return Task(**KEYS | changes)


def test_keys_survive_serialization():
    task = Task(**build_task().model_dump(mode="json", exclude_defaults=True))
    assert task.is_equivalent(build_task())
    assert (task.previews, task.clocks) == ({"price": 48}, {"hour": "day"})
    assert task.discrete_actions == {"stage": (0, 1, 2)}
    assert (task.low, task.high) == (0, 2)


def test_task_without_the_keys_serializes_none_of_them():
    dump = Task.load("tanks").model_dump_json()
    assert not [key for key in ("constraints", "preview", "clock", "min_dwell") if key in dump]


@pytest.mark.parametrize(("period", "expected"), [(900, 2), (899.99, 2), (700, 3), (3600, 1)])
def test_dwell_is_rounded_up_to_whole_periods(period, expected):
    assert build_task(period=period).dwell_periods == expected


def test_violations_take_observations_from_the_next_row():
    arrays = {
        "observations": np.array([[21, 1, 6], [19, 1, 7], [19, 1, 8], [21, 1, 9.0]]),
        "next_observations": np.array([[19, 1, 7], [19, 1, 8], [21, 1, 9], [21, 1, 10.0]]),
        "actions": np.array([[0], [0], [2], [0.0]]),
        "terminals": np.zeros(4, bool),
        "timeouts": np.array([False, False, False, True]),
    }
    log = leeway.read_log(arrays, build_task())
    assert log.violations[-3:].tolist() == [[True, False], [False, True], [False, False]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"constraints": {"a": {"rule": "temperature - 20"}}}, "is not a condition"),
        ({"constraints": {"a": {"rule": "price < 3"}}}, "no observation or action"),
        ({"constraints": {"a": {"rule": "temperatur < 3"}}}, "temperatur"),
        ({"constraints": {"a": {"rule": "stage < 2", "max_violation_rate": 5}}}, "less than 1"),
        ({"actions": {"stage": {"values": [1, 1]}}}, "distinct numbers"),
        ({"actions": {"stage": {"values": [0, 2], "max": 3}}}, "not the ends"),
        ({"actions": {"stage": {"values": [0, 2], "fallback": 1}}}, "fallback = 1"),
        ({"actions": {"stage": {"values": [0, 2], "max_step": 1}}}, "at least 2"),
        ({"actions": {"stage": {"min": 0, "max": 2, "min_dwell": 5}}}, "add its values"),
        ({"disturbances": {"hour": {"clock": "day", "preview": 3}}}, "remove preview"),
        ({"observations": {"temperature": {"preview": 3}}}, "preview"),
    ],
)
def test_invalid_key_is_refused(changes, expected):
    with pytest.raises(ValueError, match=expected):
        build_task(**changes)


def test_method_without_support_names_the_key():
    with pytest.raises(InputError, match=r"cql cannot honor the task key constraints\.comfort"):
        find_method("cql").require_supported_keys(build_task())


def build_table(times):
    columns = {"temperature": [20, 21, 22, 21], "price": [1, 2, 3, 4], "stage": [0, 1, 1, 0]}
    return pl.DataFrame({"time": times} | columns)


@pytest.mark.parametrize(("clock", "first_hour"), [("day", 23.5), ("week", 167.5)])
def test_clock_comes_from_the_time_column(clock, first_hour):
    sunday_night = ["2024-01-14 23:15", "2024-01-14 23:30", "2024-01-14 23:45", "2024-01-15 00:00"]
    task = build_task(time="time", disturbances={"price": {}, "hour": {"clock": clock}})
    log = leeway.read_log(build_table(sunday_night), task)
    assert log.readings[:, 2].tolist() == [first_hour, first_hour + 0.25]
    assert log.next_readings[-1, 2] == 0


def test_clock_of_elapsed_times_is_refused():
    with pytest.raises(InputError, match='hour has clock = "day"'):
        leeway.read_log(build_table([0, 900, 1800, 2700]), build_task(time="time", time_unit="s"))
