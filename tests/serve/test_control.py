import itertools
import shutil

import numpy as np
import pytest
import served_lag
from asyncua import ua
from prometheus_client import generate_latest

import leeway
from benchmarks.serve_rig import MONOTONIC, build_table, run_service, write_config
from leeway.serving.demands import TRANSFER_PERIODS
from leeway.serving.loop import TAKEOVER_PERIODS

SETTLE_PERIODS = TAKEOVER_PERIODS + TRANSFER_PERIODS


async def test_default_mode_writes_nothing_and_dial_0_matches_the_plants_loop(start, server):
    async with start("control", mode=None, dial=0.0) as rig:
        await rig.step(150)
        (at_zero,) = rig.loop.get_status().shadow
        rig.loop.set_dial(1.0)
        await rig.step(100)
        (at_one,) = rig.loop.get_status().shadow
    assert server.writes == []
    assert at_zero.periods == 150
    assert at_zero.rms_difference < 0.01 * at_zero.rms_plant_move
    assert at_one.rms_difference > 0.5 * at_one.rms_plant_move


async def test_control_writes_what_the_controller_computes_and_then_the_heartbeat(start, server):
    async with start("control") as rig:
        await rig.step(80)
        trend, status = rig.loop.get_trend(), rig.loop.get_status()
    assert (status.state, status.dial, status.dial_source) == ("active", 1, "recommended")
    assert status.alarms == []
    assert server.plant.is_remote
    count = 81 - (TAKEOVER_PERIODS - 1)
    assert [write.name for write in server.writes] == ["u0.demand", "plant.heartbeat"] * count
    assert [write.value for write in server.writes[1::2]] == [*range(1, count + 1)]
    controller = leeway.Controller(served_lag.STORED / "pid")
    moves = [controller.act(point.readings, 1.0, timestamp=point.time)["u0"] for point in trend]
    np.testing.assert_allclose([x.value for x in server.writes[-20::2]], moves[-10:], atol=1e-6)


async def test_taking_over_starts_at_the_readback_and_handing_back_does_not_bump(start, server):
    await server.write_value("plant.enable", False)
    async with start("control") as rig:
        await rig.step(TAKEOVER_PERIODS)
        while abs(server.plant.values["y0"] - server.plant.values["r0"]) < 0.3:
            await rig.step()
        assert server.writes == []
        await server.write_value("plant.enable", True)
        await rig.step()
        assert server.writes[0].value == server.plant.values["u0"]
        await rig.step(40)
        await server.write_value("plant.enable", False)
        last_action, write_count = server.plant.values["u0"], len(server.writes)
        await rig.step()
        assert rig.loop.state == "disabled"
    assert (server.plant.is_remote, len(server.writes)) == (False, write_count)
    assert abs(server.plant.values["u0"] - last_action) < 0.03


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("y0", ua.StatusCodes.BadSensorFailure, "y0 is BadSensorFailure."),
        ("r0", ua.StatusCodes.UncertainLastUsableValue, "r0 is UncertainLastUsableValue."),
        ("u0", ua.StatusCodes.BadNoCommunication, "u0 is BadNoCommunication."),
        ("y0", None, "y0 is stale."),
    ],
)
async def test_failed_sensor_hands_back_until_it_recovers(start, server, name, status, cause):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        if status:
            server.status_codes[name] = status
        else:
            server.frozen_names.add(name)
        await rig.step(2)
        write_count = len(server.writes)
        await rig.step(2)
        assert rig.loop.get_status().alarms == [cause]
        assert (server.plant.is_remote, len(server.writes)) == (False, write_count)
        server.status_codes, server.frozen_names = {}, set()
        await rig.step(15)
        assert server.plant.is_remote


async def test_readback_that_is_a_period_late_does_not_reach_the_controller(start, server):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        for _ in range(40):
            server.wrong_values["u0"] = server.plant.values["u0"]
            await rig.step()
        trend = rig.loop.get_trend()[SETTLE_PERIODS:]
    controller = leeway.Controller(served_lag.STORED / "pid")
    moves = [
        controller.act(point.readings | previous.outputs, 1.0, timestamp=point.time)["u0"]
        for previous, point in itertools.pairwise(trend)
    ]
    np.testing.assert_allclose([x.outputs["u0"] for x in trend[-10:]], moves[-10:], atol=1e-5)


async def test_setpoint_with_an_old_timestamp_is_not_stale(start, server):
    server.frozen_names.add("r0")
    async with start("control") as rig:
        await rig.step(20)
        assert rig.loop.state == "active"


async def test_sensor_that_is_stale_from_the_start_is_never_acted_on(start, server):
    server.frozen_names.add("y0")
    async with start("control") as rig:
        await rig.step(10)
    assert server.writes == []


async def test_stale_after_allows_a_slow_sensor(start, server):
    async with start("control", stale_after={"y0": 30}) as rig:
        await rig.step(SETTLE_PERIODS)
        server.frozen_names.add("y0")
        await rig.step(5)
        assert rig.loop.state == "active"
        await rig.step()
        assert rig.loop.state == "tripped"


async def test_enable_with_a_bad_status_code_is_false(start, server):
    await server.write_value("plant.enable", True, ua.StatusCodes.UncertainLastUsableValue)
    async with start("control") as rig:
        await rig.step(10)
    assert (rig.loop.state, server.writes) == ("disabled", [])


@pytest.mark.parametrize(("stalled", "names"), [("read", []), ("outputs", ["u0.demand"])])
async def test_overrun_stops_the_heartbeat(start, server, stalled, names):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)

        async def stall(request):
            if request == stalled:
                server.before_request = None
                rig.clock.times[MONOTONIC] += server.plant.period

        server.before_request, server.writes = stall, []
        await rig.step(2)
        assert rig.loop.state_counts["overrun"] == 1
        assert [write.name for write in server.writes] == names


async def test_refused_output_stops_only_that_controllers_heartbeat(server, tmp_path):
    served_lag.copy_run(tmp_path)
    nodes = {"heartbeat": "ns=2;s=plant.test_heartbeat", "outputs": {"u0": "ns=2;s=u0.offset"}}
    tables = build_table(server, "control"), build_table(server, "control", name="other", **nodes)
    async with run_service(server, write_config(tmp_path, *tables)) as rig:
        await rig.step(SETTLE_PERIODS)
        node = server.server.get_node(ua.NodeId.from_string("ns=2;s=u0.offset"))
        await node.set_writable(False)
        server.writes = []
        await rig.step()
        await node.set_writable(True)
        assert [x.state for x in rig.service.get_statuses()] == ["active", "error"]
    assert [write.name for write in server.writes] == ["u0.demand", "u0.offset", "plant.heartbeat"]


async def test_operators_dial_is_limited_recorded_and_outlasts_a_restart(start, tmp_path):
    served_lag.copy_run(tmp_path, recommended_dial=0.4, max_safe_dial=0.6)
    async with start("control") as rig:
        with pytest.raises(leeway.InputError, match=r"excludes dial 0\.7\. Give 0, or 0 to 0\.6"):
            rig.loop.set_dial(0.7)
        rig.loop.set_dial(0.6, "ana")
        await rig.step()
    async with start("control") as rig:
        status = rig.loop.get_status()
        assert (status.dial, status.dial_source, status.taken_over) == (0.6, "operator", True)
        rig.loop.hand_back("bo")
        await rig.step()
    async with start("shadow"):
        pass
    events = served_lag.read_events(tmp_path, "dial", "set_dial", "hand_back", "mode")
    assert [(x["event"], x.get("dial") or x.get("mode"), x.get("operator")) for x in events] == [
        ("mode", "control", None),
        ("dial", 0.4, None),
        ("set_dial", 0.6, "ana"),
        ("dial", 0.6, None),
        ("dial", 0.6, None),
        ("hand_back", None, "bo"),
        ("dial", 0.4, None),
        ("mode", "shadow", None),
        ("dial", 0.4, None),
    ]


async def test_operators_dial_is_dropped_if_a_new_verdict_excludes_it(start, tmp_path):
    async with start("control") as rig:
        rig.loop.set_dial(0.9)
    shutil.rmtree(tmp_path / "run")
    served_lag.copy_run(tmp_path, recommended_dial=0.4, max_safe_dial=0.6)
    async with start("control") as rig:
        assert (rig.loop.get_status().dial, rig.loop.get_status().taken_over) == (0, True)


async def test_tuned_dial_precedes_the_recommended_and_the_configured_precedes_both(
    start, tmp_path
):
    leeway.tune(served_lag.copy_run(tmp_path), stop=True, dial=0.3)
    for keys, expected in (({}, (0.3, "tuned")), ({"dial": 0.8}, (0.8, "config"))):
        async with start("control", **keys) as rig:
            status = rig.loop.get_status()
        assert (status.dial, status.dial_source) == expected


async def test_run_that_is_not_to_be_deployed_runs_only_in_shadow(start, tmp_path):
    served_lag.copy_run(tmp_path, recommended_dial=None)
    with pytest.raises(leeway.InputError, match="not to deploy"):
        await start("control", dial=0.1).__aenter__()
    async with start("shadow") as rig:
        assert rig.loop.state == "shadow"


async def test_metrics_count_periods_by_state(start):
    async with start("control") as rig:
        await rig.step(9)
        lines = generate_latest(rig.service.metrics.registry).decode().splitlines()
    assert 'leeway_periods_total{controller="plant",state="waiting"} 3.0' in lines
    assert 'leeway_periods_total{controller="plant",state="active"} 7.0' in lines
    assert 'leeway_dial{controller="plant"} 1.0' in lines
    assert "leeway_cycle_delay_seconds_count 10.0" in lines


def copy_compared_run(directory, word):
    comparison = {"word": word, "dial": 1, "rows": 900, "estimate": -0.1, "low": -0.2, "high": 0}
    return served_lag.copy_run(directory, in_service=comparison)


@pytest.mark.parametrize("step", ["control", "trial"])
async def test_run_worse_than_the_one_in_service_is_refused_unless_overridden(
    start, tmp_path, step
):
    run = copy_compared_run(tmp_path, "worse")
    with pytest.raises(leeway.InputError, match=r"10\.0% worse than the controller in service"):
        await start(step).__aenter__()
    if step == "trial":
        leeway.tune(run, override_verdict=True)
    async with start(step, dial=0.5 if step == "control" else None):
        pass
    assert served_lag.read_events(tmp_path, "not_better_than_in_service")[0]["word"] == "worse"


async def test_run_not_shown_to_beat_the_one_in_service_runs_with_a_warning(start, tmp_path):
    copy_compared_run(tmp_path, "cannot tell")
    async with start("control") as rig:
        await rig.step(TAKEOVER_PERIODS)
        assert rig.loop.state == "active"
    assert len(served_lag.read_events(tmp_path, "not_better_than_in_service")) == 1
