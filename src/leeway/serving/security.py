"""Certificates and credentials of an OPC UA session."""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from asyncua import Client, ua
from asyncua.crypto import cert_gen, security_policies
from asyncua.crypto.uacrypto import CertProperties
from asyncua.crypto.validator import CertificateValidator, CertificateValidatorOptions
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from leeway.errors import InputError
from leeway.files import write_atomically
from leeway.serving.config import ServerConfig

KEY_PASSWORD_VARIABLE = "LEEWAY_PRIVATE_KEY_PASSWORD"
_CERTIFICATE_DAYS = 3650  # An expired certificate would take a controller off the plant.
# In order of preference. The deprecated policies with SHA-1 are left out.
_POLICIES = (
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyBasic256Sha256,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
)


class SecurityError(Exception):
    """The server is not the configured one, or offers no acceptable security."""


@dataclass(frozen=True)
class Credentials:
    """What an encrypted session needs. Certificates and the key are in DER."""

    server_certificate: bytes
    certificate: bytes
    certificate_path: Path
    application_uri: str
    private_key: bytes = field(repr=False)
    username: str | None
    password: str | None = field(repr=False)

    @classmethod
    def load(cls, config: ServerConfig, directory: Path) -> Self:
        """Read the files and the secrets that `config` names.

        Args:
            config: A server with `security = "encrypt"`.
            directory: Holds the service's own certificate and key if `config` names none. They are
                created on first use.
        """
        assert config.server_certificate is not None
        server_certificate = _read_certificate("server_certificate", config.server_certificate)
        password = os.environ.get(config.password_variable) if config.username else None
        if config.username and password is None:
            raise InputError(
                f"username = '{config.username}' has no password. Set the environment variable "
                f"{config.password_variable}."
            )
        if config.certificate and config.private_key:
            certificate_path, key_path = config.certificate, config.private_key
        else:
            certificate_path, key_path = directory / "leeway.der", directory / "leeway.key"
            if not certificate_path.exists():
                uri = f"urn:{socket.gethostname()}:leeway"
                create_certificate(certificate_path, key_path, uri, ExtendedKeyUsageOID.CLIENT_AUTH)
        certificate = _read_certificate("certificate", certificate_path)
        return cls(
            server_certificate.public_bytes(Encoding.DER),
            certificate.public_bytes(Encoding.DER),
            certificate_path,
            _get_application_uri(certificate, certificate_path),
            _read_private_key(key_path, certificate),
            config.username,
            password,
        )

    async def configure_client(self, client: Client) -> None:
        """Make `client` sign and encrypt, for the holder of `server_certificate`'s key only."""
        endpoints = {
            endpoint.SecurityPolicyUri: endpoint
            for endpoint in await client.connect_and_get_server_endpoints()
            if endpoint.SecurityMode == ua.MessageSecurityMode.SignAndEncrypt
        }
        policy = next((policy for policy in _POLICIES if policy.URI in endpoints), None)
        if policy is None:
            raise SecurityError(
                "it offers no endpoint that signs and encrypts with SHA-256. Enable one on it"
            )
        # The channel is opened with the configured certificate. This only gives a clear message.
        if not (endpoints[policy.URI].ServerCertificate or b"").startswith(self.server_certificate):
            raise SecurityError(
                "its certificate is not the one in server_certificate. Check the endpoint, or "
                "copy the server's present certificate"
            )
        client.application_uri = self.application_uri
        client.certificate_validator = CertificateValidator(
            CertificateValidatorOptions.BASIC_VALIDATION | CertificateValidatorOptions.PEER_SERVER
        )
        await client.set_security(
            policy,
            CertProperties(self.certificate, "der"),
            CertProperties(self.private_key, "der"),
            server_certificate=CertProperties(self.server_certificate, "der"),
        )
        if self.username is not None and self.password is not None:
            client.set_user(self.username)
            client.set_password(self.password)


def create_certificate(
    certificate_path: Path, key_path: Path, application_uri: str, usage: x509.ObjectIdentifier
) -> None:
    """Write a self-signed certificate in DER, and its key in PEM, which only the owner can read."""
    key = cert_gen.generate_private_key()
    names: list[x509.GeneralName] = [
        x509.UniformResourceIdentifier(application_uri),
        x509.DNSName(socket.gethostname()),
    ]
    certificate = cert_gen.generate_self_signed_app_certificate(
        key, "Leeway", {}, names, [usage], _CERTIFICATE_DAYS
    )
    key_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    key_path.unlink(missing_ok=True)
    key_path.touch(mode=0o600)
    key_path.write_bytes(cert_gen.dump_private_key_as_pem(key))
    write_atomically(certificate_path, certificate.public_bytes(Encoding.DER))


def _read_file(key: str, path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check {key}.")
    return path.read_bytes()


def _read_certificate(key: str, path: Path) -> x509.Certificate:
    content = _read_file(key, path)
    is_pem = b"-----BEGIN" in content
    try:
        return (x509.load_pem_x509_certificate if is_pem else x509.load_der_x509_certificate)(
            content
        )
    except ValueError:
        raise InputError(f"{path} is not a certificate in DER or PEM. Check {key}.") from None


def _read_private_key(path: Path, certificate: x509.Certificate) -> bytes:
    content = _read_file("private_key", path)
    is_pem = b"-----BEGIN" in content
    load = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
    try:
        try:
            key = load(content, None)
        except TypeError:  # It is encrypted.
            key = load(content, os.environ.get(KEY_PASSWORD_VARIABLE, "").encode() or None)
    except TypeError, ValueError:
        raise InputError(
            f"{path} is not a private key in DER or PEM, or {KEY_PASSWORD_VARIABLE} does not hold "
            "its password. Check both."
        ) from None
    if key.public_key() != certificate.public_key():
        raise InputError(f"{path} is not the key of certificate. Check private_key.")
    return key.private_bytes(
        Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _get_application_uri(certificate: x509.Certificate, path: Path) -> str:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        return names.value.get_values_for_type(x509.UniformResourceIdentifier)[0]
    except x509.ExtensionNotFound, IndexError:
        raise InputError(
            f"{path} has no URI among its alternative names. Give an OPC UA application "
            "certificate."
        ) from None
