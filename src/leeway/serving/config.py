"""The schema of the configuration file of `leeway serve`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlparse

from asyncua import ua
from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from leeway.data.signals import FrozenModel
from leeway.data.task import BUILT_IN_TASKS
from leeway.data.toml import read_toml
from leeway.errors import InputError
from leeway.files import StrPath
from leeway.serving.console.config import ConsoleConfig

Mode = Literal["shadow", "excite", "trial", "control"]

_DEFAULT_PORT = 4840  # IANA's port of opc.tcp.
# The keys that each mode requires, and those that it would ignore and therefore refuses.
_REQUIRED_KEYS: dict[Mode, tuple[str, ...]] = {
    "shadow": (),
    "excite": ("task", "plan", "offsets", "enable", "heartbeat"),
    "trial": ("run", "outputs", "enable", "heartbeat"),
    "control": ("run", "outputs", "enable", "heartbeat"),
}
_REFUSED_KEYS: dict[Mode, tuple[str, ...]] = {
    "shadow": (),
    "excite": ("run", "outputs", "dial"),
    "trial": ("task", "plan", "offsets", "dial"),
    "control": ("task", "plan", "offsets"),
}


def _normalize_node_id(text: str) -> str:
    try:
        return ua.NodeId.from_string(text).to_string()
    except ua.UaError, ValueError:
        raise InputError(f"'{text}' is not a node id; give one such as ns=2;s=level") from None


NodeId = Annotated[str, AfterValidator(_normalize_node_id)]
Seconds = Annotated[float, Field(gt=0)]
MaxAge = Annotated[float, Field(gt=0, allow_inf_nan=True)]


class ServerConfig(FrozenModel):
    """How to reach one OPC UA server. Controllers with equal values share a session."""

    endpoint: str
    security: Literal["encrypt", "none"] = "encrypt"
    server_certificate: Path | None = None
    certificate: Path | None = None
    private_key: Path | None = None
    username: str | None = None
    password_variable: str = "LEEWAY_OPCUA_PASSWORD"
    timeout: Seconds = 4  # Of a request, after which the session is opened again.

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        if "@" in endpoint:  # The message must not repeat the password.
            raise InputError("it holds credentials; give username, and set LEEWAY_OPCUA_PASSWORD")
        url = urlparse(endpoint)
        if url.scheme != "opc.tcp" or not url.hostname:
            raise InputError(f"'{endpoint}' is not a URL such as opc.tcp://127.0.0.1:4840")
        if url.port is None:
            return url._replace(netloc=f"{url.netloc}:{_DEFAULT_PORT}").geturl()
        return endpoint

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        if self.security == "none":
            for key in ("server_certificate", "certificate", "private_key", "username"):
                if getattr(self, key) is not None:
                    raise InputError(f'{key} needs encryption; remove it, or security = "none"')
        elif self.server_certificate is None:
            raise InputError(
                "server_certificate is missing; give the certificate file of the server at "
                f'{self.endpoint}, or security = "none" for an unencrypted connection'
            )
        if (self.certificate is None) != (self.private_key is None):
            raise InputError("certificate and private_key go together; give both or neither")
        return self


class ControllerConfig(ServerConfig):
    """One `[[controllers]]` table. The fields are its keys."""

    name: str
    mode: Mode = "shadow"
    run: Path | None = None
    task: Path | None = None  # A task file, or the name of a built-in task.
    plan: Path | None = None
    dial: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    period: Seconds | None = None  # For a task that has none.
    enable: NodeId | None = None
    heartbeat: NodeId | None = None
    plant_time: NodeId | None = None  # A simulator's clock, in seconds since 1970.
    inputs: dict[str, NodeId]
    outputs: dict[str, NodeId] | None = None
    offsets: dict[str, NodeId] | None = None
    stale_after: dict[str, MaxAge] = Field(default_factory=dict)  # Seconds, by input.

    @property
    def server(self) -> ServerConfig:
        return ServerConfig(**{key: getattr(self, key) for key in ServerConfig.model_fields})

    @property
    def output_nodes(self) -> dict[str, str]:
        """The nodes that this mode writes, by action or setpoint, without the heartbeat."""
        return {} if self.mode == "shadow" else self.offsets or self.outputs or {}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        # It names a directory, on any file system.
        if not (0 < len(name) <= 64 and name[0].isalnum() and name[-1] != ".") or not all(
            character.isalnum() or character in "_-." for character in name
        ):
            raise InputError(f"{name!r} is not a name; use up to 64 letters, digits, _, - and .")
        return name

    @field_validator("outputs", "offsets")
    @classmethod
    def _check_not_empty(cls, nodes: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if not nodes:
            raise InputError(f"it is empty; give the nodes, or remove {info.field_name}")
        return nodes

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        for key in _REQUIRED_KEYS[self.mode]:
            if getattr(self, key) is None:
                raise InputError(f'mode = "{self.mode}" needs {key}; add it')
        for key in _REFUSED_KEYS[self.mode]:
            if getattr(self, key) is not None:
                raise InputError(f'mode = "{self.mode}" takes no {key}; remove it')
        if (self.run is None) == (self.task is None):
            raise InputError("give either run, or task to record without a controller")
        if self.run is None and self.dial is not None:
            raise InputError(f"dial = {self.dial:g} needs a run; remove it")
        return self

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy whose relative paths start at `directory`."""
        paths = {key: directory / value for key, value in self if isinstance(value, Path)}
        if str(self.task).lower() in BUILT_IN_TASKS:
            del paths["task"]
        return self.model_copy(update=paths)


class ServiceConfig(FrozenModel):
    """The whole file."""

    recordings: Path = Path("recordings")  # Holds a directory for each controller.
    controllers: tuple[ControllerConfig, ...] = Field(min_length=1)
    console: ConsoleConfig = ConsoleConfig()

    @classmethod
    def load(cls, source: StrPath) -> Self:
        """Read the TOML file `source`. Its relative paths start at its own directory."""
        if not (path := Path(source)).is_file():
            raise InputError(f"There is no configuration file {path}. Check the path.")
        config = read_toml(path, cls)
        controllers = tuple(each.resolve_paths(path.parent) for each in config.controllers)
        return config.model_copy(
            update={
                "recordings": path.parent / config.recordings,
                "controllers": controllers,
                "console": config.console.resolve_paths(path.parent),
            }
        )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        name, count = Counter(each.name.casefold() for each in self.controllers).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} controllers have name = '{name}'; rename all but one")
        return self

    @model_validator(mode="after")
    def _check_written_nodes(self) -> Self:
        writers: dict[tuple[str, str], str] = {}
        for each in self.controllers:
            if each.mode == "shadow":
                continue
            read_nodes = {node: f"inputs.{name}" for name, node in each.inputs.items()}
            read_nodes = read_nodes | {each.enable: "enable", each.plant_time: "plant_time"}
            for name, node in [*each.output_nodes.items(), (None, each.heartbeat)]:
                assert node is not None
                table = "offsets" if each.offsets else "outputs"
                key = f"{table}.{name} of '{each.name}'" if name else f"heartbeat of '{each.name}'"
                other = writers.get((each.endpoint, node)) or read_nodes.get(node)
                # A plant may track its own output in the demand's node, which is then the readback.
                if other and not (each.outputs and other == f"inputs.{name}"):
                    raise InputError(f"{key} and {other} are both {node}; give it its own node")
                writers[each.endpoint, node] = key
        return self
