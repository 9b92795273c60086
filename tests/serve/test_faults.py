import sys

import pytest
import served_lag

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits a process's file size")


async def test_every_fault_in_every_mode_leaves_the_plant_safe_and_the_recording_whole(
    server, tmp_path, fault_rounds
):
    from benchmarks.serve_faults import FAULTS, MODES, run_fault_campaign

    run, count = served_lag.copy_run(tmp_path / "original"), len(FAULTS) * len(MODES) * fault_rounds
    result = await run_fault_campaign(server, run, tmp_path, count)
    assert result.faults.total() == count
    assert result.writes_at_limits > 0
    assert result.max_hand_back_periods <= 3
    assert not result.list_violations()
