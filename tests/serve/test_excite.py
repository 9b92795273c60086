import numpy as np
import pytest
import served_lag
from asyncua import ua

import leeway
from leeway.data.plan import ExcitationPlan
from leeway.serving.excitation_loop import LEAD_IN_PERIODS

OFFSETS = np.arange(1, 31) / 100


@pytest.fixture(autouse=True)
def write_plan(tmp_path):
    (tmp_path / "plan.csv").write_bytes(ExcitationPlan(5, ("r0",), OFFSETS[:, None]).format_csv())


def list_offsets(server):
    return [write.value for write in server.writes if write.name == "r0.offset"]


async def test_plan_is_played_once_across_a_trip_a_pause_and_a_restart(start, server):
    async with start("excite") as rig:
        await rig.step(10)
        server.status_codes["y0"] = ua.StatusCodes.BadSensorFailure
        await rig.step(3)
        assert not server.plant.has_offsets
        server.status_codes = {}
        await rig.step(10)
        rig.loop.take_over()
        await rig.step(3)
        assert (rig.loop.state, server.plant.has_offsets) == ("paused", False)
        rig.loop.hand_back()
        await rig.step(6)
    async with start("excite") as rig:
        await rig.step_until(lambda: rig.loop.state == "finished", 40)
    offsets = list_offsets(server)
    assert [x for x in offsets if x] == OFFSETS.tolist()
    assert offsets[:LEAD_IN_PERIODS] + offsets[-1:] == [0] * (LEAD_IN_PERIODS + 1)
    assert {x.name for x in server.writes} == {"r0.offset", "u0.offset", "plant.test_heartbeat"}


@pytest.mark.parametrize("uses_console", [True, False])
async def test_failure_pauses_the_plan_until_an_operator_resumes_it(start, server, uses_console):
    async with start("excite") as rig:
        rig.loop.task = served_lag.SINGLE_LOOP.build_task(failure="y0 > 5")
        await rig.step(10)
        server.wrong_values["y0"] = 6.0
        await rig.step()
        server.wrong_values, server.writes = {}, []
        await rig.step(10)
        assert (rig.loop.state, server.writes) == ("paused", [])
        assert "failure rule held" in rig.loop.get_status().alarms[0]
        if uses_console:
            rig.loop.hand_back()
        else:
            await rig.cycle_enable()
        await rig.step(3)
        assert (rig.loop.state, rig.loop.get_status().alarms) == ("active", [])


async def test_plan_without_a_node_is_refused(start):
    with pytest.raises(leeway.InputError, match="offsets has no node for the plan's r0"):
        await start("excite", offsets={"u0": "ns=2;s=u0.offset"}).__aenter__()
