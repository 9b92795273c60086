"""One OPC UA session: batched reads and writes, and reconnection."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from asyncua import Client, ua

from leeway.errors import InputError
from leeway.serving.clock import Clock
from leeway.serving.config import ServerConfig
from leeway.serving.events import log_event
from leeway.serving.security import Credentials, SecurityError

_RETRY_INTERVAL = 1  # Seconds between attempts to connect.
# A killed process leaves its session open for this many request timeouts. PLCs allow few sessions.
_SESSION_TIMEOUT_RATIO = 8
_PASSWORD_HINT = "Check username and its password"
_TRUST_HINT = "Make the server trust {certificate}"
_ENCRYPTION_HINT = 'Replace security = "none" with server_certificate'
_REFUSAL_HINTS = {
    ua.StatusCodes.BadUserAccessDenied: _PASSWORD_HINT,
    ua.StatusCodes.BadIdentityTokenInvalid: _PASSWORD_HINT,
    ua.StatusCodes.BadIdentityTokenRejected: _PASSWORD_HINT,
    ua.StatusCodes.BadCertificateUntrusted: _TRUST_HINT,
    ua.StatusCodes.BadSecurityChecksFailed: _TRUST_HINT,
    ua.StatusCodes.BadCertificateTimeInvalid: "Renew the expired certificate, or set the clock",
    ua.StatusCodes.BadCertificateUriInvalid: "Give the server a certificate with its own URI",
    ua.StatusCodes.BadSecurityPolicyRejected: _ENCRYPTION_HINT,
}


class DisconnectedError(Exception):
    """A request failed, or there is no session."""


class Sample(NamedTuple):
    """One attribute of one node, as read."""

    value: Any  # None unless the status code is good.
    status: str | None  # The name of a status code that is not good.
    timestamp: Any  # The source's, or else the server's, or None.


class Connection:
    """Any failed request closes the session, and `ensure_open` opens another.

    Attributes:
        session_count: The sessions opened so far. A node's type may differ in a new one.
    """

    def __init__(self, config: ServerConfig, certificate_directory: Path, clock: Clock) -> None:
        self.config, self._clock = config, clock
        self._credentials = (
            None if config.security == "none" else Credentials.load(config, certificate_directory)
        )
        self._client: Client | None = None
        self._lock = asyncio.Lock()
        self._next_attempt_time = -float("inf")
        self._failure = ""
        self.session_count = 0

    async def ensure_open(self, *, raise_refusal: bool = False) -> None:
        """Open a session if there is none, or raise `DisconnectedError`.

        Args:
            raise_refusal: Raise `InputError` instead if the configuration is at fault.
        """
        async with self._lock:
            if self._client is not None:
                return
            if self._clock.get_monotonic_time() >= self._next_attempt_time:
                await self._open_session(raise_refusal)
            if self._client is None:
                raise DisconnectedError(self._failure)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(client.disconnect(), self.config.timeout)
            client.disconnect_socket()

    async def read(
        self, nodes: Sequence[str], attribute: ua.AttributeIds = ua.AttributeIds.Value
    ) -> list[Sample]:
        """Read `attribute` of every node in one request."""
        parameters = ua.ReadParameters(
            TimestampsToReturn=ua.TimestampsToReturn.Both,
            NodesToRead=[_build_read_item(node, attribute) for node in nodes],
        )
        async with self._use_client() as client:
            results = await client.uaclient.read(parameters)
            return [_convert_result(result) for _, result in zip(nodes, results, strict=True)]

    async def write(self, values: Sequence[tuple[str, ua.Variant]]) -> list[str | None]:
        """Write (node, value) pairs in one request. Return each status code that is not good."""
        # Many PLCs refuse a write that has a status code or a timestamp.
        items = [
            ua.WriteValue(
                NodeId=_parse_node_id(node),
                AttributeId=ua.AttributeIds.Value,
                Value=ua.DataValue(value, StatusCode=None),
            )
            for node, value in values
        ]
        async with self._use_client() as client:
            codes = await client.uaclient.write(ua.WriteParameters(NodesToWrite=items))
            return [None if x.is_good() else x.name for _, x in zip(items, codes, strict=True)]

    @asynccontextmanager
    async def _use_client(self) -> AsyncGenerator[Client]:
        if (client := self._client) is None:
            raise DisconnectedError(self._failure)
        try:
            yield client
        except Exception as error:  # asyncua passes on whatever its decoder raises.
            if self._client is client:
                self._note_failure(_describe_error(error))
                client.disconnect_socket()  # A stalled server would also stall the goodbye.
                await self.close()
            raise DisconnectedError(self._failure) from error

    async def _open_session(self, raise_refusal: bool) -> None:
        timeout = self.config.timeout
        client = Client(self.config.endpoint, timeout, watchdog_intervall=timeout)
        client.name = client.description = "Leeway"
        client.session_timeout = 1000 * _SESSION_TIMEOUT_RATIO * timeout
        try:
            if self._credentials:
                await self._credentials.configure_client(client)
            await client.connect()
        except Exception as error:
            client.disconnect_socket()
            self._next_attempt_time = self._clock.get_monotonic_time() + _RETRY_INTERVAL
            refusal = self._describe_refusal(error)
            if refusal and raise_refusal:
                raise InputError(f"{self.config.endpoint}: {refusal}.") from None
            self._note_failure(refusal or _describe_error(error))
        else:
            self._client, self._failure = client, ""
            self.session_count += 1
            log_event(logging.INFO, "connected", endpoint=self.config.endpoint)

    def _describe_refusal(self, error: Exception) -> str | None:
        """Return the cause and the remedy if repeating the attempt would not help."""
        if isinstance(error, SecurityError):
            return str(error)
        if isinstance(error, ua.UaStatusCodeError) and error.code in _REFUSAL_HINTS:
            certificate = self._credentials.certificate_path if self._credentials else "this client"
            hint = _REFUSAL_HINTS[error.code].format(certificate=certificate)
            return f"the session was refused with {_describe_error(error)}. {hint}"
        if str(error).startswith("No matching endpoints"):
            return f"it offers no unencrypted endpoint. {_ENCRYPTION_HINT}"
        return None

    def _note_failure(self, cause: str) -> None:
        failure = f"{self.config.endpoint}: {cause}"
        if failure != self._failure:
            log_event(logging.WARNING, "disconnected", endpoint=self.config.endpoint, cause=cause)
        self._failure = failure


@cache
def _parse_node_id(node: str) -> ua.NodeId:
    return ua.NodeId.from_string(node)


@cache
def _build_read_item(node: str, attribute: ua.AttributeIds) -> ua.ReadValueId:
    return ua.ReadValueId(NodeId=_parse_node_id(node), AttributeId=attribute)


def _convert_result(result: ua.DataValue) -> Sample:
    if result.StatusCode is not None and not result.StatusCode.is_good():
        return Sample(None, result.StatusCode.name, None)
    value = None if result.Value is None else result.Value.Value
    return Sample(value, None, result.SourceTimestamp or result.ServerTimestamp)


def _describe_error(error: Exception) -> str:
    if isinstance(error, ua.UaStatusCodeError):
        return ua.StatusCode(ua.UInt32(error.code)).name
    if isinstance(error, TimeoutError):
        return "no response within timeout"
    return str(error) or type(error).__name__
