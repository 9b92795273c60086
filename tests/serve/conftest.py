import asyncio
import inspect

import pytest
import served_lag

from benchmarks.serve_rig import ObservedServer, build_table, run_service, write_config

FAST_FLUSH_INTERVAL = 1000  # Seconds. Each flush waits for the disk.


@pytest.fixture(scope="session")
def runner():
    """One event loop for all tests, because a server takes a second to start."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(autouse=True)
def run_coroutine_tests(runner):
    """Makes `runner` available to `pytest_pyfunc_call`."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    pyfuncitem.funcargs["runner"].run(pyfuncitem.obj(**{x: pyfuncitem.funcargs[x] for x in names}))
    return True


@pytest.fixture(scope="session")
def shared_server(runner):
    server = runner.run(ObservedServer(served_lag.build_simulated_plant()).__aenter__())
    yield server
    runner.run(server.__aexit__())


@pytest.fixture
def server(runner, shared_server):
    runner.run(shared_server.reset(served_lag.build_simulated_plant()))
    return shared_server


@pytest.fixture
def start(server, tmp_path):
    """Return a function from a step and changed keys to the context manager of a `Rig`."""

    def start_service(step, flush_interval=FAST_FLUSH_INTERVAL, **keys):
        if not (tmp_path / "run").exists():
            served_lag.copy_run(tmp_path)
        (tmp_path / "task.toml").write_bytes((served_lag.STORED / "task.toml").read_bytes())
        config = write_config(tmp_path, build_table(server, step, **keys))
        return run_service(server, config, flush_interval)

    return start_service
