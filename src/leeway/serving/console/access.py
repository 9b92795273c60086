"""Decides which requests the console answers, and sets the browser's security policy."""

import hmac
import ipaddress
import logging
import re
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from leeway.serving.events import log_event

_SECURITY_HEADERS = {
    # Trusted Types make any assignment of a string to `innerHTML` or a similar sink an error.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "leeway",
}
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def build_access_middleware(allowed_hosts: Collection[str], token: str | None) -> Middleware:
    """Return the middleware that checks each request's host and origin, and each change's token.

    Args:
        allowed_hosts: The lowercase DNS names to accept, in addition to localhost.
        token: The bearer token that every request but GET and HEAD needs. None refuses them all.
    """

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        if not _is_allowed_host(host, allowed_hosts):
            raise web.HTTPMisdirectedRequest(
                text="This host name is not allowed. List it under allowed_hosts in [console]."
            )
        if _is_cross_origin(request, host):
            raise web.HTTPForbidden(text="Requests from another origin are refused.")
        if request.method not in ("GET", "HEAD"):
            _require_token(request, token)
        return await handler(request)

    return check_access


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


def _is_allowed_host(host_header: str, allowed_hosts: Collection[str]) -> bool:
    """DNS rebinding needs a name that an attacker controls, so any IP address is allowed."""
    if not (match := _HOST_HEADER.fullmatch(host_header)):
        return False
    try:
        ipaddress.ip_address(match["ipv6"] or match["name"])
    except ValueError:
        return match["name"] in ("localhost", *allowed_hosts)
    return True


def _is_cross_origin(request: web.Request, host_header: str) -> bool:
    if request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document":
        return False  # A link from another page, which cannot read the response.
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        return True
    # The scheme is not compared, because a reverse proxy may terminate TLS.
    origin = request.headers.get("Origin")
    return origin is not None and origin.lower().partition("://")[2] != host_header


def _require_token(request: web.Request, token: str | None) -> None:
    if token is None:
        raise web.HTTPForbidden(text="This console is read-only, because the service has no token.")
    # Never a cookie: a browser sends one to every port of the host, and with cross-site requests.
    authorization = request.headers.get("Authorization", "")
    if not (authorization.isascii() and hmac.compare_digest(authorization, f"Bearer {token}")):
        log_event(logging.WARNING, "console_token_refused", address=request.remote)
        raise web.HTTPUnauthorized(
            text="The token is not correct.", headers={"WWW-Authenticate": "Bearer"}
        )
