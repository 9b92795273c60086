import numpy as np
import pytest
import served_lag
from asyncua import ua

import leeway
from leeway.data.task import Task
from leeway.readers.recording import open_recording
from leeway.serving.loop import TAKEOVER_PERIODS


@pytest.fixture
def asked(tmp_path):
    """The pending trial of a run whose dial 0 has been scored."""
    run = served_lag.copy_run(tmp_path)
    leeway.tune(run, tell=-0.1, dial=0.0, budget=2)
    return leeway.tune(run, ask=True)


async def test_trial_follows_its_schedule_across_a_restart_and_scores_like_tune(
    start, server, tmp_path, asked
):
    async with start("trial") as rig:
        await rig.step(100)
        server.status_codes["y0"] = ua.StatusCodes.BadSensorFailure
        await rig.step(3)
        server.status_codes = {}
        await rig.step(50)
        completed = rig.loop.get_status().progress.completed
        assert completed == rig.loop.state_counts["active"]
        dials = [point.dial for point in rig.loop.get_trend() if point.state == "active"]
    await server.advance()
    async with start("trial") as rig:
        assert rig.loop.get_status().progress.completed == completed
        await rig.step_until(lambda: rig.loop.is_done, asked.schedule.rows)
        status, (_, trial) = rig.loop.get_status(), rig.loop.get_trials()
        dials += [point.dial for point in rig.loop.get_trend() if point.state == "active"]
    assert dials[:-1] == [*map(asked.schedule.get_dial, range(asked.schedule.rows))]
    assert (trial.dial, trial.pairs, trial.failed) == (asked.dial, 8, False)
    tuned = leeway.tune(tmp_path / "run")
    assert (tuned.done, tuned.history[1]) == (True, trial)
    assert (status.state, status.dial, status.dial_source) == ("active", tuned.dial, "tuned")

    leeway.tune(tmp_path / "run", undo=True)
    repeated = leeway.tune(tmp_path / "run", tell=tmp_path / "recordings/plant").history[1]
    assert repeated.dial == trial.dial
    assert repeated.improvement == pytest.approx(trial.improvement, abs=0.2 * trial.error)


async def test_first_trial_scores_the_mean_reward_of_its_own_periods(start, server, tmp_path):
    async with start("control") as rig:
        await rig.step(30)
    await server.advance()
    async with start("trial") as rig:
        await rig.step(TAKEOVER_PERIODS)
        rewards = []
        while not rig.loop.get_trials():
            await rig.step()
            rewards.append(server.plant.reward)
        (trial,) = rig.loop.get_trials()
    assert trial.dial == 0
    assert trial.rows == pytest.approx(len(rewards), abs=2)
    assert trial.score == pytest.approx(np.mean(rewards), rel=0.05)
    kinds = "trial", "trial_scored"
    assert [x["event"] for x in served_lag.read_events(tmp_path, *kinds)] == [*kinds, "trial"]


async def test_taking_over_suspends_the_schedule(start, asked):
    async with start("trial") as rig:
        await rig.step(10)
        rig.loop.set_dial(0.123)
        progress = rig.loop.get_status().progress
        await rig.step(10)
        assert (rig.loop.get_trend()[-1].dial, rig.loop.get_status().progress) == (0.123, progress)
        rig.loop.hand_back()
        await rig.step()
        assert rig.loop.get_status().progress.completed == progress.completed + 1


async def test_tune_stop_ends_a_running_trial(start, tmp_path, asked):
    async with start("trial") as rig:
        await rig.step(10)
        leeway.tune(tmp_path / "run", stop=True, dial=0.25)
        await rig.step()
        assert (rig.loop.is_done, rig.loop.get_trend()[-1].dial) == (True, 0.25)


async def test_failure_ends_the_trial_at_once_and_excludes_its_dial(start, tmp_path, asked):
    leeway.tune(tmp_path / "run", budget=5)
    async with start("trial") as rig:
        await rig.step(20)
        await served_lag.cause_failure(rig)
        trial = rig.loop.get_trials()[-1]
    assert (trial.dial, trial.failed) == (asked.dial, True)
    assert leeway.tune(tmp_path / "run", ask=True).dial < asked.dial


async def test_two_failures_at_dial_0_hand_the_plant_back_for_good(start, server):
    async with start("trial") as rig:
        for _ in range(2):
            await rig.step_until(lambda: rig.loop.state == "active", 30)
            await served_lag.cause_failure(rig)
        server.writes = []
        await rig.step(30)
        assert (rig.loop.state, server.writes, server.plant.is_remote) == ("finished", [], False)
        assert "fails even at dial 0" in rig.loop.get_status().alarms[0]
    with pytest.raises(leeway.InputError, match="failed at dial 0"):
        await start("control").__aenter__()


async def test_unreadable_search_holds_dial_0_until_it_is_restored(start, tmp_path, asked):
    content = (path := tmp_path / "run/tuning.json").read_bytes()
    async with start("trial") as rig:
        await rig.step_until(lambda: rig.loop.get_trend()[-1].dial, 100)
        path.write_text("{")
        await rig.step()
        status = rig.loop.get_status()
        assert (status.state, status.dial) == ("active", 0)
        assert "tuning.json is damaged" in status.alarms[0]
        path.write_bytes(content)
        await rig.step(13)
        assert rig.loop.get_status().alarms == []
        assert rig.loop.get_status().progress.completed > status.progress.completed


async def test_verdict_of_worse_is_refused(start, tmp_path):
    served_lag.copy_run(tmp_path, word="worse", recommended_dial=0.0)
    with pytest.raises(leeway.InputError, match="worse than the logged policy"):
        await start("trial").__aenter__()


async def test_tune_refuses_a_recording_without_a_dial(start, tmp_path):
    async with start("shadow") as rig:
        await rig.step(10)
    assert "dial" not in open_recording(tmp_path / "recordings/plant", None).frame
    with pytest.raises(leeway.InputError, match="no period at a dial"):
        leeway.tune(tmp_path / "run", tell=tmp_path / "recordings/plant", dial=0.0)


async def test_reward_column_is_refused(start, tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "reward_column", "profit")
    with pytest.raises(leeway.InputError, match="reward = 'profit' names a column"):
        await start("trial").__aenter__()
