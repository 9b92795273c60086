"""The schema of the `[console]` table in the configuration file of `leeway serve`."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from leeway.data.signals import FrozenModel
from leeway.errors import InputError

DEFAULT_PORT = 8480
MIN_TOKEN_LENGTH = 16


class ConsoleConfig(FrozenModel):
    """The fields are the table's keys."""

    enabled: bool = True
    host: str = "127.0.0.1"
    # None selects DEFAULT_PORT, or a free port if that is in use. 0 always selects a free port.
    port: Annotated[int, Field(ge=0, le=65535, strict=True)] | None = None
    allowed_hosts: tuple[str, ...] = ()  # DNS names, in addition to localhost and IP addresses.
    token_variable: str = "LEEWAY_CONSOLE_TOKEN"
    security: Literal["none"] | None = None  # Allows plain HTTP beyond loopback.
    certificate: Path | None = None
    private_key: Path | None = None

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str) -> str:
        try:
            return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
        except ValueError:
            raise InputError(
                f"{host!r} is not an IP address; give the address of the interface to listen on, "
                "and list DNS names under allowed_hosts"
            ) from None

    @field_validator("allowed_hosts")
    @classmethod
    def _check_allowed_hosts(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise InputError(f"{name!r} is not a DNS name; omit any scheme, port and wildcard")
        return tuple(name.lower() for name in names)

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        if (self.certificate is None) != (self.private_key is None):
            raise InputError("certificate and private_key go together; give both or neither")
        if self.certificate and self.security:
            raise InputError('certificate contradicts security = "none"; remove one')
        if not (ipaddress.ip_address(self.host).is_loopback or self.certificate or self.security):
            raise InputError(
                f"host = '{self.host}' is not loopback, so the token would cross the network; give "
                'certificate and private_key, or security = "none" for plain HTTP'
            )
        return self

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy whose relative paths start at `directory`."""
        paths = {key: directory / value for key, value in self if isinstance(value, Path)}
        return self.model_copy(update=paths)

    def read_token(self) -> str | None:
        """Return the token from the environment, or None, which makes the console read-only."""
        token = os.environ.get(self.token_variable, "").strip()
        if token and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
            raise InputError(  # The message must not repeat the token.
                f"{self.token_variable} must have at least {MIN_TOKEN_LENGTH} ASCII characters and "
                'no space. Generate one: python -c "import secrets; print(secrets.token_hex(16))"'
            )
        return token or None
