"""Starts and stops the console's HTTP server."""

import errno
import logging
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.registry import CollectorRegistry

from leeway.errors import InputError
from leeway.serving.console.app import build_app
from leeway.serving.console.config import DEFAULT_PORT, ConsoleConfig
from leeway.serving.events import log_event
from leeway.serving.loop import Loop

_SHUTDOWN_TIMEOUT = 1  # Seconds. No handler waits for anything but its client.


@asynccontextmanager
async def serve_console(
    config: ConsoleConfig, loops: Mapping[str, Loop], registry: CollectorRegistry
) -> AsyncGenerator[str | None]:
    """Serve the console during the block, and yield its URL, or None if it is disabled.

    Args:
        config: The `[console]` table.
        loops: The service's controllers by name, which must run in the calling event loop.
        registry: The metrics to serve at `/metrics`.
    """
    if not config.enabled:
        yield None
        return
    token, tls_context = config.read_token(), _create_tls_context(config)
    # aiohttp's logs quote a malformed request, which may contain the token, so they are discarded.
    silent_logger = logging.Logger(__name__)
    silent_logger.disabled = True
    runner = web.AppRunner(
        build_app(loops, registry, token, config.allowed_hosts),
        access_log=None,
        logger=silent_logger,
        shutdown_timeout=_SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    try:
        await _start_listening(runner, config, tls_context)
        host = f"[{config.host}]" if ":" in config.host else config.host
        url = f"{'https' if tls_context else 'http'}://{host}:{runner.addresses[0][1]}/"
        log_event(logging.INFO, "console", url=url, read_only=token is None)
        yield url
    finally:
        await runner.cleanup()


async def _start_listening(
    runner: web.AppRunner, config: ConsoleConfig, tls_context: ssl.SSLContext | None
) -> None:
    for port in (DEFAULT_PORT, 0) if config.port is None else (config.port,):
        try:
            return await web.TCPSite(runner, config.host, port, ssl_context=tls_context).start()
        except OSError as error:
            if not (config.port is None and port and error.errno == errno.EADDRINUSE):
                raise InputError(
                    f"The console cannot listen on host = '{config.host}', port = {port}: "
                    f"{error.strerror or error}. Change them under [console]."
                ) from None
    return None


def _create_tls_context(config: ConsoleConfig) -> ssl.SSLContext | None:
    if config.certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # An empty password makes an encrypted key an error, and not a prompt on the terminal.
        context.load_cert_chain(config.certificate, config.private_key, password="")
    except OSError as error:
        raise InputError(
            f"The console cannot load certificate = '{config.certificate}' with private_key = "
            f"'{config.private_key}': {error.strerror}. Give matching, unencrypted PEM files."
        ) from None
    return context
