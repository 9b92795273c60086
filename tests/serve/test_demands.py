import math

import leeway
from leeway.serving.demands import DemandLimiter

TASK = leeway.Task(
    reward="-stage",
    period=60,
    observations={"temperature": {}},
    actions={"stage": {"values": (0, 1, 2), "min_dwell": 300}},
)


def list_demands(readbacks, actions, takeover_number):
    """Return the demands from period `takeover_number` on."""
    limiter, demands = DemandLimiter(TASK), []
    for number, (readback, action) in enumerate(zip(readbacks, actions, strict=True)):
        limiter.observe_readbacks([readback], number, was_active=number > takeover_number)
        if number >= takeover_number:
            demands += limiter.limit_demands([action], [readback], number, len(demands))
    return demands


def test_first_discrete_demand_is_the_readback():
    assert list_demands([0.98] * 12, [2] * 12, takeover_number=10) == [1, 2]


def test_dwell_counts_from_the_plants_last_switch():
    readbacks = [0] * 8 + [1, math.nan] + [1] * 4
    assert list_demands(readbacks, [0] * 14, takeover_number=10) == [1, 1, 1, 0]


def test_late_readback_neither_shortens_nor_extends_the_dwell():
    readbacks, actions = [0] * 10 + [1] * 3, [1] * 8 + [0] * 5
    assert list_demands(readbacks, actions, takeover_number=6) == [0, 1, 1, 1, 1, 1, 0]
