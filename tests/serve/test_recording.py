import numpy as np
import pytest
import served_lag

import leeway
from benchmarks.serve_rig import UTC_OFFSET
from leeway.data.plan import ExcitationPlan


@pytest.fixture
def recording(tmp_path):
    return tmp_path / "recordings/plant"


async def step_and_observe(rig, period_count):
    """Return [periods, 3]: y0, r0, and the action that the plant then applied."""
    plant, rows = rig.server.plant, []
    for _ in range(period_count):
        readings = plant.values["y0"], plant.values["r0"]
        await rig.step()
        rows.append([*readings, plant._env._actions[-1]])
    return np.array(rows)


@pytest.mark.parametrize("step", ["record", "excite", "control"])
async def test_log_pairs_each_reading_with_the_action_that_the_plant_applied(
    start, server, tmp_path, recording, step
):
    offsets = np.random.default_rng(0).choice([-0.3, 0.3], (60, 1))
    (tmp_path / "plan.csv").write_bytes(ExcitationPlan(5, ("r0",), offsets).format_csv())
    async with start(step) as rig:
        expected = await step_and_observe(rig, 80)
    log = leeway.read_log(recording)
    actual = np.hstack([log.readings, log.actions])
    assert len(log) >= 79
    np.testing.assert_allclose(actual[-79:], expected[-79:], atol=1e-6)


async def test_readback_that_is_a_period_late_is_aligned(start, server, recording):
    async with start("record") as rig:
        expected = []
        for _ in range(120):
            server.wrong_values["u0"] = server.plant.values["u0"]
            expected.append(server.plant.values["u0"])
            await rig.step()
    np.testing.assert_allclose(
        leeway.read_log(recording).actions[-100:, 0], expected[-100:], atol=1e-6
    )


async def test_restart_and_clock_step_start_episodes_and_a_cut_line_is_left_out(start, recording):
    async with start("record") as rig:
        await rig.step(20)
        rig.clock.times[UTC_OFFSET] -= 3600
        await rig.step(20)
    with max(recording.glob("*.csv")).open("a") as file:
        file.write("2031-01-01T00:00:00.000000Z,0.1,0.")
    await rig.server.advance()
    async with start("record") as rig:
        await rig.step(20)
    log = leeway.read_log(recording)
    assert (log.episode_count, log.task.period) == (3, 5)
    assert log.timestamps.max() / 1e9 < rig.server.time
    (event,) = served_lag.read_events(recording.parent.parent, "clock_step")
    assert event["seconds"] == -3600


async def test_reversed_and_copied_table_reads_as_the_original(start, recording):
    async with start("control") as rig:
        await rig.step(30)
    expected, (path,) = leeway.read_log(recording), recording.glob("*.csv")
    header, *lines = path.read_text().splitlines(keepends=True)
    path.copy(path.with_stem(f"{path.stem} - Copy"))
    path.write_text("".join([header, *reversed(lines)]))
    np.testing.assert_array_equal(leeway.read_log(recording).actions, expected.actions)


async def test_second_process_cannot_share_a_recording(start):
    async with start("record"):
        with pytest.raises(leeway.InputError, match="Another process is recording"):
            await start("record").__aenter__()


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("recording.json", b"{", "is damaged"),
        ("recording.json", b'{"format_version": 99}', "newer Leeway"),
        ("*.csv", b"a,b\n1,2\n3,4\n", "is not as `leeway serve` wrote it"),
        ("*.csv", b"time.utc,y0\r1,2\r", "has no column service.dial"),
        ("*.csv", b"", "no rows yet"),
    ],
)
async def test_damaged_recording_is_refused(start, recording, pattern, content, message):
    async with start("record"):
        pass
    next(recording.glob(pattern)).write_bytes(content)
    with pytest.raises(leeway.InputError, match=message):
        leeway.read_log(recording)
