"""Faults that outlast their cause, and the operator's acknowledgment through `enable`."""

import shutil

import pytest
import served_lag
from asyncua import ua

import leeway
from leeway.serving.demands import TRANSFER_PERIODS
from leeway.serving.loop import TAKEOVER_PERIODS
from leeway.serving.readback_check import BLOCK_PERIODS

SETTLE_PERIODS = TAKEOVER_PERIODS + TRANSFER_PERIODS


@pytest.fixture
def guarded_run(guarded_runs, tmp_path):
    """A run with the readback guard, which the stored runs predate. It has no verdict."""
    (run := tmp_path / "run").mkdir()
    for name in ("controller.onnx", "run.json"):
        shutil.copy(guarded_runs / "pid" / name, run)
    return run


async def step_with_values(rig, name, values):
    for value in values:
        rig.server.wrong_values[name] = value
        await rig.step()


async def test_latched_jump_is_cleared_only_by_switching_enable_off_and_on(start, server):
    recalibrated = [20 + 0.01 * (index % 3) for index in range(10)]
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        await step_with_values(rig, "y0", recalibrated)
        for status in (ua.StatusCodes.BadNoCommunication, 0):  # Not an operator's action.
            await server.write_value("plant.enable", True, status)
            await step_with_values(rig, "y0", recalibrated)
        assert rig.loop.state == "tripped"
        await rig.cycle_enable()
        assert rig.loop.state == "waiting"
        await step_with_values(rig, "y0", recalibrated[: TAKEOVER_PERIODS - 1])
        assert rig.loop.state == "active"


async def test_enabling_a_sound_controller_keeps_its_history(start, tmp_path):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        await rig.cycle_enable()
        assert rig.loop.state == "active"
    assert served_lag.read_events(tmp_path, "reset") == []


async def test_failure_in_control_locks_out_across_a_restart(start, server):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        await served_lag.cause_failure(rig)
    server.writes = []
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        assert (rig.loop.state, server.writes) == ("tripped", [])
        assert "The failure rule held" in rig.loop.get_status().alarms[0]
        await rig.cycle_enable()
        await rig.step(SETTLE_PERIODS)
        assert server.plant.is_remote


async def test_failure_under_the_plants_loop_does_not_lock_out(start, server):
    async with start("control") as rig:
        await served_lag.cause_failure(rig)
        await rig.step(2 * SETTLE_PERIODS)
        assert server.plant.is_remote


async def test_moves_of_the_plants_loop_do_not_degrade_the_controller(start, server, guarded_run):
    await server.write_value("plant.enable", False)
    async with start("control") as rig:
        await step_with_values(rig, "u0", [9.0, -9.0] * 10)
        assert rig.loop.get_status().controller_status == "ok"


async def test_readback_far_from_the_demand_locks_out(start, server):
    async with start("control") as rig:
        await rig.step(SETTLE_PERIODS)
        await step_with_values(rig, "u0", [3.0, -3.0] * 7)
        assert "The readback of u0 stayed far" in rig.loop.get_status().alarms[0]
        await rig.step(3)
        assert not server.plant.is_remote


@pytest.mark.parametrize(("bias", "filter_gain"), [(0.2, 1), (0, 0.05)])
async def test_biased_or_slow_readback_raises_an_alarm(start, server, bias, filter_gain):
    async with start("control") as rig:
        readback = 0.0
        for _ in range(SETTLE_PERIODS + BLOCK_PERIODS):
            demand = server.read_value("u0.demand")
            readback += filter_gain * (demand - readback)
            await step_with_values(rig, "u0", [readback + bias])
        (alarm,) = rig.loop.get_status().alarms
    assert alarm.startswith(f"The readback of u0 is typically {bias or ''}")


async def test_oscillation_guard_raises_an_alarm_and_suspends_the_trial(start, server, guarded_run):
    leeway.tune(guarded_run, tell=-0.1, dial=0.0, budget=2)
    async with start("trial") as rig:
        await rig.step(SETTLE_PERIODS)
        # Within the allowance of the service's own test, and above that of the file's guard.
        for index in range(150):
            await step_with_values(rig, "u0", [0.45 * (-1) ** index])
        status = rig.loop.get_status()
        assert any("A guard overrides" in alarm for alarm in status.alarms)
        server.wrong_values.clear()
        await rig.step(5)
        assert (status.dial, rig.loop.get_status().progress) == (0, status.progress)
        await rig.cycle_enable()
        await rig.step(SETTLE_PERIODS)
        assert rig.loop.get_status().alarms == []
        assert rig.loop.get_status().progress.completed > status.progress.completed


async def test_failure_at_an_operators_dial_in_trial_mode_locks_out(start, tmp_path):
    async with start("trial") as rig:
        rig.loop.set_dial(0.5)
        await rig.step(SETTLE_PERIODS)
        await served_lag.cause_failure(rig)
    assert len(served_lag.read_events(tmp_path, "lockout")) == 1
