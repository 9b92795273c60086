import numpy as np
import pytest

import leeway
from leeway.data.formula import Formula
from leeway.data.reward_terms import (
    find_constant_limits,
    find_priced_actions,
    find_setpoints,
    find_soft_limits,
    find_target_formulas,
    split_reward,
)


def build_task(reward):
    signals = {"observations": {"y": {}, "z": {}}, "setpoints": {"r": {}}}
    return leeway.Task(reward=reward, actions={"u": {"min": 0, "max": 1}}, **signals)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("3 - 0.5 * (abs(y - r) - u / 4)", {"abs(y - r)": -0.5, "u": 0.125}),
        ("-(y - r) ** 2 * sqrt(4) + -u", {"(y - r) ** 2": -2, "u": -1}),
        ("-z * u - (y > 1)", {"z * u": -1, "y > 1": -1}),
        ("-0.75 * z * u / y - (z + 1) * u", {"z * u / y": -0.75, "(z + 1) * u": -1}),
        ("y + u\n - y - 1 / z", {"u": 1, "1 / z": -1}),
    ],
)
def test_weighted_terms_differ_from_reward_by_constant(reward, expected):
    assert split_reward(build_task(reward)) == expected
    values = dict(zip("yzru", np.random.default_rng(0).uniform(0.5, 2, (4, 50)), strict=True))
    total = sum(weight * Formula(term)(values, {}) for term, weight in expected.items())
    assert np.ptp(Formula(reward)(values, {}) - total) < 1e-12


def test_soft_limits_are_one_sided_costs_on_observations():
    reward = "-max(2 - y, 0) - max(0, abs(z - r) - 1) ** 2 - (z > 9) - max(u - 0.5, 0) + (y > 3)"
    assert find_soft_limits(build_task(reward)) == ["y < 2", "abs(z - r) > 1", "z > 9"]


def test_constant_limits_are_found_on_either_side():
    keys = {"constraints": {"band": {"rule": "-1 <= y <= 4 and y < r and z < 7"}}}
    task = leeway.Task(**build_task("-max(2 - y, 0)").model_dump() | keys)
    assert find_constant_limits(task, "y") == [-1, 2, 4]


def test_setpoint_is_paired_in_either_order_and_not_with_action():
    assert find_setpoints(build_task("-abs(r - y) - abs(z - u)")) == {"y": "r"}


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("-abs(y - max(r, 2)) - (2 * r - z) ** 2", {"y": "max(r, 2)", "z": "2 * r"}),
        ("-abs(y - r) - abs(z - 3)", {}),
        ("-abs(y - 2 * z) - abs(z - (r + u))", {}),
        ("-abs(y - 2 * r) - abs(y - 3 * r)", {}),
    ],
)
def test_target_formula_reads_only_exogenous_signals(reward, expected):
    assert find_target_formulas(build_task(reward)) == expected


def test_action_is_priced_by_its_level_and_not_by_its_moves():
    assert find_priced_actions(build_task("-r * u - abs(change(u))")) == ["u"]
    assert find_priced_actions(build_task("-abs(y - r) - abs(change(u))")) == []
