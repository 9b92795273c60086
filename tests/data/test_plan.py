"""The plan file of `leeway excite`."""

import numpy as np
import pytest

from leeway.data.plan import ExcitationPlan
from leeway.data.task import Task
from leeway.errors import InputError

TASK = Task.model_validate(
    {
        "reward": "-abs(level - nan)",
        "period": 0.1,
        "observations": {"level": {}},
        "setpoints": {"nan": {}, "time": {}},
        "actions": {"valve": {"min": 0, "max": 100}},
    }
)


def test_plan_round_trips_with_names_that_resemble_numbers_or_the_time_column(tmp_path):
    offsets = np.array([[0.25, 1, -3e-7], [-0.25, 0, 3e-7], [0.25, -1, 0], [0, 0, 0]])
    path = tmp_path / "plan.csv"
    path.write_bytes(ExcitationPlan(0.1, ("nan", "time", "valve"), offsets).format_csv())
    assert path.read_text().splitlines()[::4] == ["time,nan,time,valve", "0.3,0,0,0"]
    plan = ExcitationPlan.read(path, TASK)
    assert plan.names == ("nan", "time", "valve")
    assert plan.period == pytest.approx(0.1)
    np.testing.assert_array_equal(plan.offsets, offsets)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "header must be time"),
        ("time;valve\n0;1\n0,1;1\n", "header must be time"),
        ("time,valve\n0,1\n", "1 rows"),
        ("time,valve,valve\n0,1,1\n0.1,1,1\n", "2 columns named valve"),
        ("time,valve\n0,1\n0.1,inf\n", "line 3 must hold 2 finite numbers"),
        ("time,valve\n0,1\n0.1\n", "line 3 must hold 2 finite numbers"),
        ("time,valve\n0,1\n0.1,1\n0.3,1\n", "rise by one period"),
        ("time,valve\n0,1\n1,1\n", "1 s apart"),
        ("time,level\n0,1\n0.1,1\n", "Unknown setpoint or action 'level'"),
        ("time,valve\n0,1\n0.1,-101\n", "offset of 101"),
    ],
)
def test_malformed_or_mismatched_plan_is_refused(tmp_path, content, message):
    (path := tmp_path / "plan.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        ExcitationPlan.read(path, TASK)
