"""`BackgroundTask`, which fits the validation models during the last stage."""

import threading
from concurrent.futures import CancelledError

import jax
import pytest
import toy

import leeway
from leeway.ope.model_based import ModelBasedEvaluator
from leeway.training.background import BackgroundTask

SHORT_RUN_SETTINGS = {"steps": 100, "shortening": 0.02}


def test_progress_relayed_in_order_on_calling_thread():
    def run_task(on_progress):
        for step in range(3):
            on_progress("work", step, 2)
        return threading.current_thread()

    events, calling_thread = [], threading.current_thread()
    with BackgroundTask(
        run_task, lambda _, step, __: events.append((step, threading.current_thread()))
    ) as task:
        task.start_and_poll()
        task.start_and_poll()
        task.wait()
    assert events == [(0, calling_thread), (1, calling_thread), (2, calling_thread)]
    assert task.result() is not calling_thread


def test_interrupt_cancels_running_task():
    def run_task(on_progress):
        while True:
            on_progress("work", 0, 1)

    def raise_interrupt(*progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), BackgroundTask(run_task, raise_interrupt) as task:
        task.start_and_poll()
        task.wait()
    with pytest.raises(CancelledError):
        task.result()


def test_worker_uses_default_numerics_and_caller_device():
    def run_task(on_progress):
        return jax.numpy.ones(1).dtype, jax.config.jax_default_device

    jax.config.update("jax_enable_x64", True)
    try:
        with jax.default_device("cpu"), BackgroundTask(run_task, None) as task:
            task.start_and_poll()
            assert task.result() == ("float32", "cpu")
    finally:
        jax.config.update("jax_enable_x64", False)


def test_evaluator_failure_keeps_controller_and_concurrency_keeps_results(tmp_path, monkeypatch):
    # Without a time limit, each verdict's load tests last 2,000 periods.
    task = toy.TASK.model_copy(update={"time_limit": toy.EPISODE_LENGTH})
    log = leeway.read_log(toy.make_arrays(), task)

    def train(name):
        return toy.train(log, "leeway", tmp_path / name, SHORT_RUN_SETTINGS, report=True)

    def raise_error(*arguments):
        raise leeway.LeewayError(f"Failed on {threading.current_thread().name}")

    with monkeypatch.context() as patch, pytest.raises(leeway.LeewayError, match="ThreadPool"):
        patch.setattr(ModelBasedEvaluator, "__init__", raise_error)
        train("sequential")
    assert leeway.Controller(tmp_path / "sequential").metadata["has_dial"]

    sequential_path, concurrent_path = train("sequential").path, train("concurrent").path
    for name in ("checkpoint.safetensors", "assessment.json"):
        assert (sequential_path / name).read_bytes() == (concurrent_path / name).read_bytes()
