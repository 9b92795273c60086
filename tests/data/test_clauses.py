"""A rule's clauses, against the rule itself."""

import numpy as np
import pytest

from leeway.data.clauses import split_clauses
from leeway.data.formula import Formula
from leeway.errors import InputError


@pytest.mark.parametrize(
    ("rule", "expected_count"),
    [
        ("y >= 0.3", 1),
        ("-1 < y <= where(d > 0, 1, 0.5)", 2),
        ("abs(y - d) < 1 and u + y < 1", 3),
        ("d < 0 or y > 0.2", 1),
        ("not (y > 1 or u < -1)", 2),
        ("not (d > 0 and max(y, u) > 0.5)", 2),
        ("0 < min(y, u + d)", 2),
    ],
)
def test_clauses_hold_exactly_where_rule_does(rule, expected_count):
    values = dict(zip("yud", np.random.default_rng(0).normal(size=(3, 500)), strict=True))
    clauses = split_clauses(Formula(rule), ["y", "u"])
    is_met = [
        (margin(values, {}) >= 0)
        | (exemption.evaluate_condition(values, {}) if exemption else False)
        for margin, exemption in clauses
    ]
    assert len(clauses) == expected_count
    assert (np.all(is_met, axis=0) == Formula(rule).evaluate_condition(values, {})).all()


@pytest.mark.parametrize("rule", ["y > 1 or u > 1", "y == 1", "not -1 < y < 1"])
def test_rule_that_is_no_conjunction_of_limits_is_refused(rule):
    with pytest.raises(InputError, match="is not a set of limits"):
        split_clauses(Formula(rule), ["y", "u"])
