"""Clones of a PI loop whose action a simulated historian has compressed."""

import numpy as np
from linear_plant import SINGLE_LOOP, build_log

from leeway.ope.clone_check import detect_missed_moves


def hold_action(window):
    return window.applied[:, -1]


def test_holding_clone_of_compressed_action_is_detected():
    readings, actions = SINGLE_LOOP.simulate(SINGLE_LOOP.sample_scenario())
    log = build_log(readings, np.round(actions, 1), SINGLE_LOOP.build_task()).with_history(2)
    assert detect_missed_moves(log, hold_action).all()
    assert not detect_missed_moves(SINGLE_LOOP.record_log().with_history(2), hold_action).any()


def test_exact_clone_of_switched_action_is_accepted():
    def switch_action(window):
        return np.sign(window.readings[:, -1, 1:] - window.readings[:, -1, :1])

    log = SINGLE_LOOP.record_log(policy=switch_action).with_history(2)
    assert detect_missed_moves(log, hold_action).all()
    assert not detect_missed_moves(log, switch_action).any()
