"""A real OPC UA server, the service and its console, in an event loop on another thread.

The service's clock stands still between calls of `step`, so no result depends on real time.
"""

import asyncio
import json
import threading
from contextlib import AsyncExitStack

import pytest
import served_lag

from benchmarks.serve_rig import ObservedServer, build_table, run_service, write_config
from leeway.serving.console.config import ConsoleConfig
from leeway.serving.console.server import serve_console

SETTLE_PERIODS = 12


class ConsoleRig:
    """Its methods block the calling thread until the event loop has run them."""

    token = "test-token-0123456789"

    def __init__(self, call, server, directory):
        self.call, self.server, self.directory = call, server, directory
        self._service_stack, self._console_stack = AsyncExitStack(), AsyncExitStack()

    def build_table(self, step, name, **keys):
        return build_table(self.server, step, name=name, **keys)

    def start_service(self, *tables):
        if not (self.directory / "run").exists():
            served_lag.copy_run(self.directory, recommended_dial=0.5, max_safe_dial=0.8)
        (self.directory / "task.toml").write_bytes((served_lag.STORED / "task.toml").read_bytes())
        context = run_service(self.server, write_config(self.directory, *tables))
        self._rig = self.call(self._service_stack.enter_async_context(context))
        self.loops = self._rig.service.loops
        self.step(SETTLE_PERIODS)

    def start_console(self, port=0, **keys):
        config = ConsoleConfig(port=port, **keys)
        context = serve_console(config, self.loops, self._rig.service.metrics.registry)
        self.url = self.call(self._console_stack.enter_async_context(context))

    def stop_console(self):
        self.call(self._console_stack.aclose())

    def close(self):
        self.stop_console()
        self.call(self._service_stack.aclose())

    def step(self, period_count=1):
        self.call(self._rig.step(period_count))

    def step_until(self, condition, max_period_count):
        self.call(self._rig.step_until(condition, max_period_count))

    def read_commands(self, name):
        """Return the recorded commands as (event, dial, operator)."""
        self.step()  # Flushes the recording.
        lines = (self.directory / "recordings" / name / "events.jsonl").read_text().splitlines()
        events = [event for event in map(json.loads, lines) if "operator" in event]
        return [(event["event"], event.get("dial"), event["operator"]) for event in events]


@pytest.fixture(scope="session")
def call():
    """Return a function that runs a coroutine on the event loop's thread, to its end."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="session")
def plant_server(call):
    server = call(ObservedServer(served_lag.build_simulated_plant()).__aenter__())
    yield server
    call(server.__aexit__())


@pytest.fixture
def rig(call, plant_server, tmp_path, monkeypatch):
    monkeypatch.setenv("LEEWAY_CONSOLE_TOKEN", ConsoleRig.token)
    call(plant_server.reset(served_lag.build_simulated_plant()))
    rig = ConsoleRig(call, plant_server, tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def console(rig):
    """A rig that has `tank` in control, and its console running."""
    rig.start_service(rig.build_table("control", "tank"))
    rig.start_console()
    return rig
