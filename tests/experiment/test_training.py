"""`train` before a test, after it, and after a trained controller has been in service."""

import numpy as np
from steady_loop import TASK, build_task, simulate_loop

import leeway

STEADY = simulate_loop(np.zeros(4000))


def test_steady_log_trains_nothing_and_names_the_test(tmp_path):
    # A setpoint's range would select the neural model if the log showed the valve's effect.
    task = build_task(setpoints={"level_sp": {"min": 0, "max": 100}})
    stages = set()
    run = leeway.train(
        STEADY, task=task, out=tmp_path, on_progress=lambda stage, *_: stages.add(stage)
    )
    assert stages == {"design", "export"}
    assert (run.verdict, run.recommended_dial) == ("cannot tell", 0)
    assert "`leeway excite`" in run.reasons[-1]
    assert "`leeway excite`" in leeway.inspect(STEADY, task=task).findings[0].message
    log, controller = leeway.read_log(STEADY, TASK), leeway.Controller(run)
    windows = log.get_windows(rows := np.arange(100, 200), controller.history)
    np.testing.assert_allclose(controller.act_batch(*windows, 1)[0], log.actions[rows], atol=1e-3)
    assert leeway.train(STEADY, task=task, out=tmp_path).resumed_from == 1
