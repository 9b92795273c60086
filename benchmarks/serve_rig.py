"""A plant's OPC UA server and the service in lockstep, so that no result depends on real time."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, MutableSequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from asyncua import Server, ua
from asyncua.common.callback import CallbackType, ServerItemCallback
from cryptography.x509.oid import ExtendedKeyUsageOID

from leeway.serving.clock import Clock
from leeway.serving.config import ServiceConfig
from leeway.serving.plant_configs import build_controller_tables
from leeway.serving.plant_server import PlantServer, Value
from leeway.serving.security import create_certificate
from leeway.serving.service import FLUSH_INTERVAL, Service
from leeway.serving.simulated_plant import SimulatedPlant

REQUEST_TIMEOUT = 120  # Real seconds. No load on the machine should cause a timeout.
_PERIODIC_TASK_COUNT = 2  # The service flushes the recordings, and updates the searches.
MONOTONIC, UTC_OFFSET = range(2)  # Indices of `SteppedClock.times`.


class SteppedClock(Clock):
    """Stands still until its owner changes `times` and calls `run_due_tasks`."""

    def __init__(self, times: MutableSequence[float]) -> None:
        self.times = times
        self._sleepers: dict[asyncio.Future, float] = {}
        self._has_changed = asyncio.Event()

    def get_monotonic_time(self) -> float:
        return self.times[MONOTONIC]

    def get_utc_time(self) -> float:
        return self.times[MONOTONIC] + self.times[UTC_OFFSET]

    async def sleep_until(self, monotonic_time: float) -> None:
        if monotonic_time > self.get_monotonic_time():
            self._sleepers[future := asyncio.Future()] = monotonic_time
            self._has_changed.set()
            await future

    async def run_due_tasks(self, service: Service, service_task: asyncio.Task) -> None:
        """Return once every task of `service` sleeps until a later time, or it has ended."""
        service_task.add_done_callback(notify := lambda _: self._has_changed.set())
        while not service_task.done():
            for future, time in [*self._sleepers.items()]:
                if time <= self.get_monotonic_time():
                    del self._sleepers[future]
                    future.set_result(None)
            if len(self._sleepers) == len(service._batches) + _PERIODIC_TASK_COUNT:
                break
            self._has_changed.clear()
            await self._has_changed.wait()
        service_task.remove_done_callback(notify)
        if service_task.done():
            service_task.result()


class Write(NamedTuple):
    """A client's write, as the server received it."""

    name: str
    value: Any
    was_enabled: bool


class ObservedServer(PlantServer):
    """Records every write of a client, and injects faults.

    Attributes:
        status_codes: The status code to publish, by node name.
        wrong_values: What to publish in place of a node's value, by node name.
        frozen_names: The nodes that are not updated.
        before_request: Awaited with `read`, `outputs` or `heartbeat` before a client's request.
    """

    def __init__(self, plant: SimulatedPlant) -> None:
        super().__init__(plant, port=0)
        self.writes: list[Write] = []
        self.status_codes: dict[str, int] = {}
        self.wrong_values: dict[str, float] = {}
        self.frozen_names: set[str] = set()
        self.before_request: Callable[[str], Awaitable[None]] | None = None
        self.server.subscribe_server_callback(CallbackType.PreRead, self._intercept_read)
        self.server.subscribe_server_callback(CallbackType.PreWrite, self._intercept_write)

    async def reset(self, plant: SimulatedPlant) -> None:
        """Serve another plant with the same nodes. It is much faster than a new server."""
        self.plant, self.before_request = plant, None
        self.writes, self.status_codes, self.frozen_names = [], {}, set()
        self.wrong_values = {}
        for name, value in (self._get_measurements() | self._get_commands()).items():
            await self.write_value(name, value)

    async def stop_listening(self) -> None:
        """Close every connection, as a server does that goes down."""
        await self.server.stop()

    async def start_listening(self) -> None:
        """Come up again on the same port, with the clients' nodes at their initial values."""
        for name in self._get_commands().keys() - {"plant.enable"}:
            await self.write_value(name, type(self.read_value(name))(0))
        self.server.set_endpoint(self.endpoint)
        await self.server.start()

    async def write_value(self, name: str, value: Value, status: int = 0) -> None:
        if name not in self.frozen_names:
            value = self.wrong_values.get(name, value)
            await super().write_value(name, value, self.status_codes.get(name, status))

    async def _intercept_read(self, event: ServerItemCallback, dispatcher: Any) -> None:
        names = [item.NodeId.Identifier for item in event.request_params.NodesToRead]
        is_period = (
            "plant.enable" in names
            and event.request_params.NodesToRead[0].AttributeId == ua.AttributeIds.Value
        )
        if event.is_external and is_period and self.before_request:
            await self.before_request("read")

    async def _intercept_write(self, event: ServerItemCallback, dispatcher: Any) -> None:
        if event.is_external:
            was_enabled = bool(self.read_value("plant.enable"))
            writes = [
                Write(item.NodeId.Identifier, item.Value.to_python(), was_enabled)
                for item in event.request_params.NodesToWrite
            ]
            self.writes += writes
            if self.before_request:
                await self.before_request(
                    "heartbeat" if "heartbeat" in writes[0].name else "outputs"
                )


async def secure_server(server: Server, directory: Path) -> Path:
    """Make `server` offer only signing with encryption. Return its new certificate."""
    certificate, key = directory / "server.der", directory / "server.pem"
    uri = server.get_application_uri()
    create_certificate(certificate, key, uri, ExtendedKeyUsageOID.SERVER_AUTH)
    await server.load_certificate(certificate)
    await server.load_private_key(key)
    server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
    return certificate


def build_table(server: PlantServer, step: str, **keys: Any) -> dict[str, Any]:
    """Return the `[[controllers]]` table of `step`. A key that is None is left out."""
    table = build_controller_tables(server.plant.task, server.endpoint)[step]
    table |= {"timeout": REQUEST_TIMEOUT} | keys
    return {x: str(y) if isinstance(y, Path) else y for x, y in table.items() if y is not None}


def write_config(directory: Path, *tables: dict[str, Any]) -> Path:
    (path := directory / "serve.toml").write_text(tomlkit.dumps({"controllers": tables}))
    return path


class Rig:
    """A running service and its plant, in one event loop."""

    def __init__(
        self, server: PlantServer, service: Service, clock: SteppedClock, task: asyncio.Task
    ) -> None:
        self.server, self.service, self.clock, self._task = server, service, clock, task
        self.loop = next(iter(service.loops.values()))

    async def step(self, period_count: int = 1) -> None:
        """Run the plant for a period, and then the service's answer to its new readings."""
        period = self.server.plant.period
        for _ in range(period_count):
            self.clock.times[MONOTONIC] += FLUSH_INTERVAL
            await self.clock.run_due_tasks(self.service, self._task)
            await self.server.advance()
            self.clock.times[MONOTONIC] += period - FLUSH_INTERVAL
            await self.clock.run_due_tasks(self.service, self._task)

    async def cycle_enable(self) -> None:
        """Run one period with the plant's `enable` false, and one with it true."""
        for value in (False, True):
            await self.server.write_value("plant.enable", value)
            await self.step()

    async def step_until(self, condition: Callable[[], object], max_period_count: int) -> None:
        for _ in range(max_period_count):
            if condition():
                return
            await self.step()
        raise TimeoutError(f"After {max_period_count} periods: {self.loop.get_status()}")


@asynccontextmanager
async def run_service(
    server: PlantServer, config: Path, flush_interval: float = FLUSH_INTERVAL
) -> AsyncGenerator[Rig]:
    """Yield the rig after the service's first period. The plant's period must exceed 1 s.

    A longer `flush_interval`, in the plant's seconds, makes a long run faster.
    """
    clock = SteppedClock([0.0, server.time])
    with Service(ServiceConfig.load(config), clock, flush_interval) as service:
        task = asyncio.create_task(service.run())
        try:
            await clock.run_due_tasks(service, task)
            yield Rig(server, service, clock, task)
        finally:
            service.stop()
            await task
