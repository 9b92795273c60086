"""Targets and weights, against the closed forms of reward formulas."""

from functools import partial

import numpy as np
import pytest
from linear_plant import SINGLE_LOOP, LinearPlant

from leeway.baselines.objective import TrackingObjective


def fit_objective(reward, plant=SINGLE_LOOP, policy=None):
    log = plant.record_log(plant.sample_scenario(), plant.build_task(reward=reward), policy)
    return TrackingObjective.from_log(log, [*log.task.observations]), log


@pytest.mark.parametrize(
    ("reward", "compute_target"),
    [
        ("-abs(y0 - r0)", lambda setpoint: setpoint),
        ("100 - (y0 - r0)**2", lambda setpoint: setpoint),
        ("-max(abs(y0 - r0) - 0.2, 0)", lambda setpoint: setpoint),
        ("-max(abs(y0 - r0) - 1.5, 0)", lambda setpoint: setpoint),
        ("-abs(y0 + 0.3)", lambda setpoint: np.full_like(setpoint, -0.3)),
        ("-abs(y0 - r0 / 2 - 0.1)", lambda setpoint: setpoint / 2 + 0.1),
        ("-abs(y0 - r0) - 5 * max(y0 - 0.6, 0)", partial(np.minimum, 0.6)),
    ],
)
def test_target_maximizes_reward(reward, compute_target):
    objective, log = fit_objective(reward)
    expected = compute_target(log.readings[:, 1:])
    np.testing.assert_allclose(objective.targets(log.readings), expected, atol=1e-5)
    assert objective.weights > 0 and not objective.is_economic
    assert objective.is_asymmetric == ("5 * max" in reward)


def test_target_is_setpoint_that_loop_never_reaches():
    def compute_action(window):
        return 0.1 * (window.readings[:, -1, 1:] - window.readings[:, -1, :1])

    objective, log = fit_objective("-abs(y0 - r0)", policy=compute_action)
    np.testing.assert_array_equal(objective.targets(log.readings), log.readings[:, 1:])


def test_quadratic_weight_is_exact_and_unread_output_has_none():
    objective, _ = fit_objective("-3 * (y0 - r0)**2 - u0", LinearPlant([[2], [1]]))
    np.testing.assert_allclose(objective.weights, [3, 0], rtol=1e-5)
    assert objective.is_economic
