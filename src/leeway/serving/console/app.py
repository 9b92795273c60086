"""The console's routes: its page, its JSON interface and the Prometheus metrics."""

from collections.abc import Collection, Mapping
from importlib.resources import files
from typing import Annotated, Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import CollectorRegistry
from pydantic import Field, StringConstraints, ValidationError
from pydantic_core import to_json

from leeway.data.signals import FrozenModel
from leeway.errors import LeewayError, build_validation_error
from leeway.serving.console.access import add_security_headers, build_access_middleware
from leeway.serving.console.views import build_detail, build_overview
from leeway.serving.events import logger
from leeway.serving.loop import Loop
from leeway.serving.metrics import encode_metrics

_MAX_REQUEST_BYTES = 4096
# `mimetypes` reads the Windows registry, where `.js` is often text/plain.
_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


class _Command(FrozenModel):
    """The body of a change. `operator` is recorded with it."""

    operator: Annotated[str, StringConstraints(strip_whitespace=True, max_length=64)] = ""


class _DialCommand(_Command):
    dial: Annotated[float, Field(ge=0, le=1, strict=True)]


def build_app(
    loops: Mapping[str, Loop],
    registry: CollectorRegistry,
    token: str | None,
    allowed_hosts: Collection[str] = (),
) -> web.Application:
    """Return the web application.

    Args:
        loops: The service's controllers, by name.
        registry: The service's metrics.
        token: The token that a change needs. None makes the console read-only.
        allowed_hosts: The lowercase DNS names to accept, in addition to localhost.
    """
    static_files = {
        file.name: (file.read_bytes(), content_type)
        for file in files("leeway.serving.console").joinpath("static").iterdir()
        if (content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]))
    }
    routes = web.RouteTableDef()

    def get_loop(request: web.Request) -> Loop:
        if (loop := loops.get(request.match_info["name"])) is None:
            raise web.HTTPNotFound(text="The service has no controller of that name.")
        return loop

    async def read_command[Model: _Command](request: web.Request, model: type[Model]) -> Model:
        try:
            command = model.model_validate_json(await request.read() or b"{}")
        except ValidationError as error:
            raise web.HTTPBadRequest(text=str(build_validation_error("Request", error))) from None
        if token and token in command.operator:
            raise web.HTTPBadRequest(
                text="The name contains the token, which must not be recorded."
            )
        return command

    @routes.get("/")
    @routes.get("/static/{name}")
    async def get_static_file(request: web.Request) -> web.Response:
        if (file := static_files.get(request.match_info.get("name", "index.html"))) is None:
            raise web.HTTPNotFound
        return web.Response(body=file[0], content_type=file[1], charset="utf-8")

    @routes.get("/api/controllers")
    async def get_overview(request: web.Request) -> web.Response:
        return _build_response(
            {"read_only": token is None, "controllers": build_overview(loops.values())}
        )

    @routes.get("/api/controllers/{name}")
    async def get_detail(request: web.Request) -> web.Response:
        loop = get_loop(request)
        alarm_count = sum(bool(x.get_status().alarms) for x in loops.values() if x is not loop)
        context = {"read_only": token is None, "other_alarm_count": alarm_count}
        return _build_response(context | build_detail(loop))

    @routes.get("/metrics")
    async def get_metrics(request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=await encode_metrics(registry), headers=headers)

    @routes.post("/api/sign-in")
    async def check_credentials(request: web.Request) -> web.Response:
        """Changes nothing: the middleware has checked the token, and there is no session."""
        return _build_response(await read_command(request, _Command))

    @routes.post("/api/controllers/{name}/{command:dial|take-over|hand-back}")
    async def run_command(request: web.Request) -> web.Response:
        loop, name = get_loop(request), request.match_info["command"]
        try:
            if name == "dial":
                command = await read_command(request, _DialCommand)
                loop.set_dial(command.dial, command.operator)
            else:
                operator = (await read_command(request, _Command)).operator
                (loop.take_over if name == "take-over" else loop.hand_back)(operator)
        except LeewayError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return _build_response(loop.get_status())

    app = web.Application(
        middlewares=[_log_exception, build_access_middleware(allowed_hosts, token)],
        client_max_size=_MAX_REQUEST_BYTES,
    )
    app.on_response_prepare.append(add_security_headers)
    app.add_routes(routes)
    return app


def _build_response(document: Any) -> web.Response:
    return web.json_response(body=to_json(document, inf_nan_mode="null"))


@web.middleware
async def _log_exception(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Log a handler's unexpected exception, since `serve_console` disables aiohttp's own log."""
    try:
        return await handler(request)
    except web.HTTPException, ConnectionError:
        raise
    except Exception:
        logger.exception("console_error")
        raise
