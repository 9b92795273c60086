"""The exported guards in closed loop, around each plant's own PI law."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import leeway
from benchmarks.fault_plants import export_pi_controller, load_process_plant, record_pi_log
from benchmarks.faults import count_false_trips, run_closed_loop, run_fault_campaign
from leeway.data.window import Window
from leeway.plants.base import Outcome, Plant
from leeway.plants.process import build_pi_policy, sample_step_changes

HISTORY = 4
ONSET = 50  # The period in which a fault begins.
OK, TRIPPED, DEGRADED = 0, 2, 3

FLOW_TASK = leeway.Task(
    reward="-abs(flow - target)",
    period=1,
    time_limit=500,
    observations={"flow": {"min": 0, "max": 120}},
    setpoints={"target": {}},
    actions={"valve": {"min": 0, "max": 100}},
)


class FlowEpisodes:
    """The flow follows the valve within one period, and reads exactly 0 when it is shut."""

    def __init__(self, sweep, values, rng):
        self.rng, self.targets = rng, np.full(len(values), 50.0)
        self.first_readings = np.column_stack([self.targets, self.targets])

    def step(self, active_indices, actions):
        self.targets = sample_step_changes(self.targets, 50, 10, self.rng)
        flows = actions[:, 0] * self.rng.normal(1, 0.005, len(active_indices))
        readings = np.column_stack([flows, self.targets])
        return Outcome(readings, np.zeros(len(active_indices)), np.zeros(len(active_indices), bool))


def load_test_plant(name):
    if name == "flow":
        policies = {"pi": build_pi_policy(FLOW_TASK, 0.05, 0.5)}
        return Plant(name, FLOW_TASK, FlowEpisodes, policies=policies, resting_action=50)
    plant = load_process_plant(name.removesuffix(" with fallbacks"))
    if name != "tanks with fallbacks":
        return plant
    task = plant.task.model_dump()
    task["observations"]["level_2"] |= {"min": 5, "max": 25}
    task["actions"]["pump_1"]["fallback"], task["actions"]["pump_2"]["fallback"] = 0, "hold"
    return replace(plant, task=leeway.Task(**task))


@pytest.fixture(scope="module")
def load_case(tmp_path_factory):
    """Return a function from a name to its plant and a controller with no history."""
    directory = tmp_path_factory.mktemp("guards")

    @cache
    def export_once(name):
        plant = load_test_plant(name)
        export_pi_controller(plant, record_pi_log(plant, 0, 4000), directory / name, HISTORY)
        return plant

    return lambda name: (export_once(name), leeway.Controller(directory / name))


def inject_fault(plant, controller, index, values, period_count=120):
    """Run five episodes in which input `index` reads `values`, from period ONSET on."""

    def corrupt(period, inputs):
        if 0 <= period - ONSET < len(values):
            inputs[:, index] = values[period - ONSET]
        return inputs

    return run_closed_loop(plant, controller, 0.0, np.zeros(5), period_count, 1, None, corrupt)


def run_controller(plant, controller, seconds_per_call, dial, period_count=100):
    """Call `act` at its own rate, while the plant advances. Return the moves."""
    episodes = plant.reset(None, np.zeros(1), np.random.default_rng(0))
    readings, actions = episodes.first_readings, np.full((1, 2), plant.resting_action)
    controller.reset()
    moves = []
    for seconds in np.arange(period_count) * plant.task.period:
        if seconds % seconds_per_call == 0:
            moves.append(controller.act(np.append(readings, actions), dial, timestamp=seconds))
            actions = np.asarray(moves[-1])[None]
        readings = episodes.step(np.arange(1), actions).readings
    return moves


@pytest.mark.parametrize("name", ["tanks", "exchanger", "level"])
def test_campaign_reports_ignores_and_clears_every_fault(load_case, name):
    campaign = run_fault_campaign(*load_case(name), 1.0, repeat_count=2, seed=0)
    for fault, outcomes in campaign.items():
        assert outcomes["episodes"] > 0
        assert [outcomes[x] for x in ("unreported", "acted on", "never cleared")] == [0] * 3, fault
        assert outcomes["longest delay"] < (30 if fault == "freeze" else 1)


@pytest.mark.parametrize("name", ["tanks", "exchanger", "level"])
def test_changed_plants_give_no_false_trip(load_case, name):
    counts = count_false_trips(*load_case(name), repeat_count=2, period_count=150, seed=0)
    assert counts["healthy periods"] > 2500
    assert counts["false trips"] == 0


@pytest.mark.parametrize(
    ("index", "values"),
    [
        *((4, [code] * 20) for code in (32767, -9999)),
        *((0, [code] * 20) for code in (0, -1, -99)),
        (0, [0] + [np.nan] * 19),
    ],
)
def test_fault_holds_the_last_valid_action_until_it_leaves_the_window(load_case, index, values):
    trace = inject_fault(*load_case("tanks"), index, values)
    trip = slice(ONSET, ONSET + len(values) + HISTORY - 1)
    assert (trace.statuses[trip] == TRIPPED).all()
    assert (trace.actions[trip] == trace.actions[ONSET - 1]).all()
    assert (trace.statuses[trip.stop :] == OK).all()
    assert not trace.failures.any()


@pytest.mark.parametrize("value", [0, -1, -99, -9999, np.nan])
@pytest.mark.parametrize("row", [0, HISTORY - 1])
def test_code_trips_without_state_in_any_row(load_case, value, row):
    _, controller = load_case("tanks")
    window = Window.from_initial_row(np.full((3, 4), 12.5), np.full((3, 2), 3.0), HISTORY)
    window.readings[1, row, 0] = window.readings[2, :, 0] = value
    actions, statuses = controller.act_batch(*window)
    assert statuses.tolist() == [OK, TRIPPED, TRIPPED]
    assert (actions[1:] == 3).all()


@pytest.mark.parametrize(
    ("level", "expected"), [(-99, "tripped"), (4, "tripped"), (26, "tripped"), (4.9, "ok")]
)
def test_stated_range_applies_from_the_first_call(load_case, level, expected):
    _, controller = load_case("tanks with fallbacks")
    assert controller.act([12, level, 12, 12, 3, 3]).status == expected


def test_first_value_far_from_the_log_is_accepted_after_an_initial_outage(load_case):
    _, controller = load_case("tanks")
    assert controller.act([1.5, 12, 12, 12, 3, 3]).status == "ok"
    controller.reset()
    levels = [np.nan, *(1.5 + 0.01 * np.arange(HISTORY))]
    statuses = [controller.act([level, 12, 12, 12, 3, 3]).status for level in levels]
    assert statuses == ["tripped"] * HISTORY + ["ok"]


def test_freeze_holds_the_action_from_before_it_began(load_case):
    _, controller = load_case("tanks")
    rng, applied, moves = np.random.default_rng(0), [3, 3], []
    for period in range(60):
        level_1, level_2 = rng.normal(12, 0.03, 2)
        moves.append(
            controller.act([12.01 if period >= 20 else level_1, level_2, 13, 12, *applied])
        )
        applied = list(moves[-1].values())
    first_trip = [move.status for move in moves].index("tripped")
    assert 20 < first_trip < 50
    assert moves[first_trip - 1]["pump_1"] > moves[19]["pump_1"] + 0.2  # It wound up meanwhile.
    assert all((dict(x), x.status) == (dict(moves[19]), "tripped") for x in moves[first_trip:])


@pytest.mark.parametrize("value", [0, -1, 2, 30, np.nan])
def test_latch_clears_after_the_fallback_has_drained_the_tank(load_case, value):
    plant, controller = load_case("tanks with fallbacks")
    trace = inject_fault(plant, controller, 0, [value] * 40)
    assert (trace.statuses[ONSET : ONSET + 40] == TRIPPED).all()
    assert (trace.actions[ONSET : ONSET + 40, :, 0] == 0).all()
    assert (trace.statuses[ONSET + 40 + HISTORY] == OK).all()


def test_persistent_step_within_the_logged_range_is_accepted_after_a_delay(load_case):
    _, controller = load_case("level")
    levels = np.append(np.full(10, 44.0), np.full(400, 51.0)) + 0.1 * (np.arange(410) % 3)
    statuses = [controller.act([level, 50, 50]).status for level in levels]
    assert set(statuses[10:40]) == {"tripped"}
    assert statuses[-1] == "ok"


def test_hold_ignores_readback_bias_and_follows_an_operator(load_case):
    _, controller = load_case("level")
    valve = 40
    for _ in range(20):
        valve = controller.act([np.nan, 50, valve + 0.5])["valve"]
    assert valve == 40.5
    assert controller.act([np.nan, 50, 70])["valve"] == 70


def test_readback_fault_holds_the_last_action_despite_a_chance_repeat(load_case):
    _, controller = load_case("level")
    first = controller.act([55.1, 50, 40])
    second = controller.act([55.1, 50, first["valve"]])
    move = controller.act([55.1, 50, -9999])
    assert move["valve"] == second["valve"] > first["valve"]


def test_operator_shutting_a_valve_gives_no_trip_but_a_dead_meter_does(load_case):
    _, controller = load_case("flow")
    noise = np.random.default_rng(0).normal(1, 0.005, 80)
    valves = np.repeat([50, 0, 100, 50], [10, 40, 10, 20])
    rows = zip(valves * noise, valves, strict=True)
    assert {controller.act([flow, 50, valve]).status for flow, valve in rows} == {"ok"}
    controller.reset()
    assert [controller.act([flow, 50, 50]).status for flow in (50.2, 0)] == ["ok", "tripped"]


@pytest.mark.parametrize("valve", [20, 50, 90])
@pytest.mark.parametrize("code", [0, -1])
def test_dead_meter_trips_at_any_open_valve_position(load_case, valve, code):
    _, controller = load_case("flow")
    flows = [valve + 0.1, valve - 0.1, *[code] * 40]
    statuses = [controller.act([flow, 50, valve]).status for flow in flows]
    assert statuses == ["ok"] * 2 + ["tripped"] * 40


@pytest.mark.parametrize(("spike", "stuck"), [(-5, 3), (-20, 3), (30, 18)])
def test_spike_followed_by_another_wrong_value_stays_tripped(load_case, spike, stuck):
    trace = inject_fault(*load_case("tanks"), 0, [spike] + [stuck] * 39)
    assert (trace.statuses[ONSET : ONSET + 40] == TRIPPED).all()
    assert (trace.statuses[ONSET + 40 + HISTORY] == OK).all()


@pytest.mark.parametrize("level", [1.5, 18.5, -0.01])
def test_freeze_far_from_the_log_trips(load_case, level):
    _, controller = load_case("tanks")
    assert [controller.act([12, level, 12, 12, 3, 3]).status for _ in range(30)][-1] == "tripped"


@pytest.mark.parametrize(("readback", "delay"), [(0, 0), (0, 3), (100, 0)])
def test_readback_that_fails_with_the_measurement_is_not_held(load_case, readback, delay):
    _, controller = load_case("level")
    last_action = controller.act([50.1, 50, 45])["valve"]
    readbacks = [last_action] * delay + [readback] * 10
    assert {controller.act([np.nan, 50, x])["valve"] for x in readbacks} == {last_action}


def test_zeros_from_a_lost_input_card_trip_on_a_slow_plant(load_case):
    _, controller = load_case("exchanger")
    assert controller.act([60.1, 20, 60, 50]).status == "ok"
    assert controller.act([0, 20.1, 60, 0]).status == "tripped"


def test_failed_disturbance_is_reported_while_feedback_continues(load_case):
    plant, controller = load_case("exchanger")
    healthy, faulty = (inject_fault(plant, controller, 1, [-9999] * count) for count in (0, 40))
    assert (faulty.statuses[ONSET : ONSET + 40] == DEGRADED).all()
    assert (faulty.statuses[ONSET + 40 + HISTORY :] == OK).all()
    np.testing.assert_allclose(faulty.actions, healthy.actions, atol=1e-3)  # PI has no feedforward.


def test_failure_rule_with_healthy_sensors_switches_to_dial_0(load_case):
    _, controller = load_case("level")
    moves = []
    for dial in (0, 1):
        controller.reset()
        moves.append(controller.act([95, 50, 40], dial))
    assert [x.status for x in moves] == ["tripped"] * 2
    assert moves[1]["valve"] == moves[0]["valve"] == pytest.approx(40 + 3 * 45 / 60, abs=1e-3)


def test_failure_rule_gives_a_stated_fallback(load_case):
    _, controller = load_case("tanks with fallbacks")
    move = controller.act([21, 15, 12, 12, 4, 4])
    assert (dict(move), move.status) == ({"pump_1": 0, "pump_2": 4}, "tripped")


def test_calls_at_half_rate_are_late_and_act_at_dial_0(load_case):
    plant, controller = load_case("tanks")
    bold, timid = (run_controller(plant, controller, 10, dial) for dial in (1.0, 0.0))
    assert {move.status for move in bold[1:]} == {"late"}
    np.testing.assert_allclose(np.array(bold[1:]), np.array(timid[1:]), atol=0.02)
    assert {move.status for move in run_controller(plant, controller, 5, 1.0)} == {"ok"}


def test_pause_widens_the_jump_limit_and_keeps_a_latch(load_case):
    _, controller = load_case("level")

    def get_statuses(levels, times):
        controller.reset()
        rows = zip(levels, times, strict=True)
        return [controller.act([x, 50, 50], timestamp=t).status for x, t in rows]

    assert get_statuses((50, 70, 70.1), (0, 600, 610)) == ["ok", "late", "ok"]
    assert get_statuses((50, 0.1, 0.2, 0.3), (0, 10, 600, 610)) == ["ok"] + ["tripped"] * 3
