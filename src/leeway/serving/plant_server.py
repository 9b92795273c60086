"""Serves a `SimulatedPlant` over OPC UA, on the loopback interface only."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from asyncua import Server, ua
from asyncua.common.callback import CallbackType, ServerItemCallback

from leeway.serving.simulated_plant import SimulatedPlant

type Value = float | list[float]  # A previewed signal is an array, present value first.

HOST = "127.0.0.1"
_NAMESPACE_INDEX = 2
_CLIENT_TIMEOUT = 1  # Seconds for which a period waits for a client that has fallen behind.
_VARIANT_TYPES = {bool: ua.VariantType.Boolean, int: ua.VariantType.Int32}


def format_node_id(name: str) -> str:
    return f"ns={_NAMESPACE_INDEX};s={name}"


class PlantServer:
    """An asynchronous context manager. Each node's string identifier is its name.

    The signals and the readbacks have the task's names. The other nodes have a dot in theirs.

    Attributes:
        server: The asyncua server, which may be configured before entering.
        time: The plant's seconds since 1970.
    """

    def __init__(self, plant: SimulatedPlant, port: int) -> None:
        """`port` 0 selects a free one."""
        self.plant, self.port, self.time = plant, port, float(int(time.time()))
        self.server = Server()
        self.server.set_server_name("Leeway simulated plant")
        self.server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        self.server.set_identity_tokens([ua.AnonymousIdentityToken])
        self.server.allow_remote_admin(False)
        # By a client, in this period. A count is an answer only if it follows the period's read.
        self._was_read = self._has_counted = self._has_answered = False
        self._activity = asyncio.Event()

    @property
    def endpoint(self) -> str:
        return f"opc.tcp://{HOST}:{self.port}"

    async def __aenter__(self) -> Self:
        await self.server.init()
        await self.server.register_namespace("urn:leeway:plant")
        directory = await self.server.nodes.objects.add_folder(_NAMESPACE_INDEX, "Plant")
        commands = self._get_commands()
        for name, value in (self._get_measurements() | commands).items():
            node = await directory.add_variable_with_id(
                _build_node_id(name),
                ua.QualifiedName(name, _NAMESPACE_INDEX),
                _build_variant(value),
            )
            await node.set_writable(name in commands)
        self.server.subscribe_server_callback(CallbackType.PostRead, self._note_read)
        self.server.subscribe_server_callback(CallbackType.PostWrite, self._note_write)
        await self._publish_measurements()
        self.server.set_endpoint(self.endpoint)
        await self.server.start()
        assert self.server.bserver is not None and self.server.bserver.port
        self.port = self.server.bserver.port
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.server.stop()

    async def run(self, speed: float, period_count: int | None = None) -> None:
        """Advance `speed` times as fast as real time, or as fast as a following client can."""
        loop, index = asyncio.get_running_loop(), 0
        next_time, was_read, has_counted = loop.time(), False, False
        while index != period_count:
            next_time = max(next_time + self.plant.period / speed, loop.time())
            await asyncio.sleep(next_time - loop.time())
            if speed > 1:
                await self._wait_for_client(was_read, has_counted)
            was_read, has_counted = self._was_read, self._has_counted
            await self.advance()
            index += 1

    async def advance(self) -> None:
        """Run one period on what the clients have written, and publish the new measurements."""
        values = {name: self.read_value(name) for name in self._get_commands()}
        commands = self.plant.commands
        commands.enable = bool(values["plant.enable"])
        commands.heartbeat = values["plant.heartbeat"]
        commands.test_heartbeat = values["plant.test_heartbeat"]
        for table, suffix in ((commands.demands, "demand"), (commands.offsets, "offset")):
            for name in table:
                value = values[f"{name}.{suffix}"]
                table[name] = value if isinstance(value, float) else float("nan")
        self.plant.advance()
        self.time += self.plant.period
        self._was_read = self._has_counted = self._has_answered = False
        await self._publish_measurements()

    def read_value(self, name: str) -> Any:
        return self.server.read_attribute_value(_build_node_id(name)).to_python()

    async def write_value(self, name: str, value: Value, status: int = 0) -> None:
        """Set a node from the plant's side, with the status code `status`."""
        data = ua.DataValue(
            _build_variant(value),
            ua.StatusCode(ua.UInt32(status)),
            SourceTimestamp=datetime.fromtimestamp(self.time, UTC),
        )
        await self.server.write_attribute_value(_build_node_id(name), data)

    async def _publish_measurements(self) -> None:
        for name, value in self._get_measurements().items():
            await self.write_value(name, value)

    async def _wait_for_client(self, expects_read: bool, expects_count: bool) -> None:
        """Wait until a client has done in this period what it did in the last one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                while (expects_read and not self._was_read) or (
                    expects_count and not self._has_answered
                ):
                    self._activity.clear()
                    await self._activity.wait()

    def _get_measurements(self) -> dict[str, Value]:
        plant = self.plant
        previews = {name: [plant.values[name], *future] for name, future in plant.previews.items()}
        return {
            **plant.values,
            **previews,
            "plant.remote": plant.is_remote,
            "plant.time": self.time,
        }

    def _get_commands(self) -> dict[str, float]:
        commands = self.plant.commands
        return {
            "plant.enable": commands.enable,
            "plant.heartbeat": commands.heartbeat,
            "plant.test_heartbeat": commands.test_heartbeat,
            **{f"{name}.demand": value for name, value in commands.demands.items()},
            **{f"{name}.offset": value for name, value in commands.offsets.items()},
        }

    def _note_read(self, event: ServerItemCallback, dispatcher: Callable) -> None:
        if event.is_external and any(
            item.NodeId.Identifier == "plant.time" and item.AttributeId == ua.AttributeIds.Value
            for item in event.request_params.NodesToRead
        ):
            self._was_read = True
            self._activity.set()

    def _note_write(self, event: ServerItemCallback, dispatcher: Callable) -> None:
        items = event.request_params.NodesToWrite
        if any(str(item.NodeId.Identifier).endswith("heartbeat") for item in items):
            self._has_counted = event.is_external
            self._has_answered = event.is_external and self._was_read
            self._activity.set()


def _build_node_id(name: str) -> ua.NodeId:
    return ua.NodeId(ua.String(name), ua.Int16(_NAMESPACE_INDEX))


def _build_variant(value: Value) -> ua.Variant:
    return ua.Variant(value, _VARIANT_TYPES.get(type(value), ua.VariantType.Double))
