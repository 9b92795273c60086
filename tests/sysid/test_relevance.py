"""The observations of a wide log that a model can ignore, on simulated lags of known structure."""

import numpy as np
import pytest
from linear_plant import build_log

import leeway
from leeway.sysid.relevance import find_irrelevant_observations

WIDTH, UPSTREAM_INDEX, FED_FORWARD_INDEX = 48, 7, 20


def record_log(width=WIDTH, row_count=3000, **task_keys):
    """The action drives x0, as does one upstream lag. The policy also reads a second lag."""
    rng = np.random.default_rng(0)
    readings, actions = rng.normal(0, 0.1, (row_count + 1, width)), np.zeros((row_count, 1))
    for row, state in enumerate(readings[:-1]):
        actions[row] = -0.3 * state[0] + 0.5 * state[FED_FORWARD_INDEX] + rng.normal(0, 0.1)
        readings[row + 1] += 0.8 * state
        readings[row + 1, 0] += 0.5 * actions[row, 0] + 0.4 * state[UPSTREAM_INDEX]
    keys = {
        "reward": "-abs(x0)",
        "observations": {f"x{i}": {} for i in range(width)},
        "actions": {"u": {"min": -5, "max": 5}},
    }
    return build_log(readings, actions, leeway.Task(**keys | task_keys))


@pytest.mark.parametrize(("task_keys", "named"), [({}, []), ({"failure": "x30 > 9"}, [30])])
def test_inputs_of_reward_failure_rule_and_policy_are_kept(task_keys, named):
    ignored = find_irrelevant_observations(record_log(**task_keys))
    kept, expected = {*range(WIDTH)} - {*ignored}, {0, UPSTREAM_INDEX, FED_FORWARD_INDEX, *named}
    assert kept >= expected and len(kept) <= 10  # A few correlate by chance at long horizons.


@pytest.mark.parametrize("size", [{"width": 30}, {"row_count": 500}])
def test_narrow_or_short_log_keeps_every_observation(size):
    assert find_irrelevant_observations(record_log(**size)) == ()


def test_trained_controller_guards_ignored_observation_but_does_not_act_on_it(tmp_path):
    log = record_log()
    settings = {"hidden": "8", "history": 1, "lookahead": 2, "rotate": False, "dynamics": "neural"}
    run = leeway.train(log, out=tmp_path, steps=4, settings=settings, report=False)

    def act_with_offset(column, offset):
        readings = log.readings[100].copy()
        readings[column] += offset
        return leeway.Controller(run).act(np.r_[readings, log.applied[100]], dial=1)

    expected = act_with_offset(0, 0)["u"]
    assert act_with_offset(40, 0.2)["u"] == expected != act_with_offset(UPSTREAM_INDEX, 0.2)["u"]
    assert act_with_offset(40, 2).status == "unfamiliar"
