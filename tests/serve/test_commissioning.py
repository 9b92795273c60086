import pytest

from benchmarks.serve_commissioning import PLANT, commission_plant
from benchmarks.serve_rig import ObservedServer
from leeway.serving.simulated_plant import SimulatedPlant


@pytest.mark.extended
async def test_steady_loop_is_commissioned_at_half_the_cost_and_a_change_is_noticed(tmp_path):
    async with ObservedServer(SimulatedPlant(PLANT)) as server:
        result = await commission_plant(server, tmp_path, period_count=2200, budget=4)
    print(result)
    assert (result.plan_periods > 0, result.verdict) == (True, "better")
    assert result.shadow_write_count == 0
    assert result.shadow_difference < 0.01
    assert result.trial_count > 1
    assert result.cost < 0.5 * result.pi_cost
    assert result.false_alarm_periods == 0
    assert 0.8 < result.max_error_ratio < 1.2
    assert result.detection_periods is not None
