import stat
import sys

import pytest
import served_lag
from asyncua import ua
from asyncua.crypto.permission_rules import User, UserRole
from cryptography.x509.oid import ExtendedKeyUsageOID

import leeway
from benchmarks.serve_rig import ObservedServer, secure_server
from leeway.serving.security import create_certificate

PASSWORD = "correct horse"


class PasswordUserManager:
    def get_user(self, server, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == ("ana", PASSWORD) else None


@pytest.fixture(scope="module")
def shared_server(runner, tmp_path_factory):
    server = ObservedServer(served_lag.build_simulated_plant())
    server.server.set_identity_tokens([ua.UserNameIdentityToken])
    server.server.iserver.set_user_manager(PasswordUserManager())
    server.certificate = runner.run(secure_server(server.server, tmp_path_factory.mktemp("keys")))
    yield runner.run(server.__aenter__())
    runner.run(server.__aexit__())


@pytest.fixture
def keys(server, monkeypatch):
    monkeypatch.setenv("LEEWAY_OPCUA_PASSWORD", PASSWORD)
    return {"security": None, "server_certificate": server.certificate, "username": "ana"}


async def test_default_session_is_encrypted_and_no_secret_is_stored(
    start, server, keys, tmp_path, caplog
):
    caplog.set_level("INFO", "leeway.serve")
    async with start("control", **keys) as rig:
        await rig.step(8)
    assert server.plant.is_remote  # The server offers nothing but SignAndEncrypt.
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in files)
    assert PASSWORD not in caplog.text
    if sys.platform != "win32":
        key = tmp_path / "recordings/.certificates/leeway.key"
        assert stat.S_IMODE(key.stat().st_mode) == 0o600


async def test_server_with_another_certificate_is_refused(start, keys, tmp_path):
    other = tmp_path / "other.der"
    create_certificate(other, tmp_path / "other.pem", "urn:a", ExtendedKeyUsageOID.SERVER_AUTH)
    with pytest.raises(leeway.InputError, match="its certificate is not the one in"):
        await start("control", **keys | {"server_certificate": other}).__aenter__()


async def test_wrong_and_missing_password_are_named(start, keys, monkeypatch):
    monkeypatch.setenv("LEEWAY_OPCUA_PASSWORD", "wrong")
    with pytest.raises(leeway.InputError, match="Check username and its password"):
        await start("control", **keys).__aenter__()
    monkeypatch.delenv("LEEWAY_OPCUA_PASSWORD")
    with pytest.raises(leeway.InputError, match="Set the environment variable LEEWAY_OPCUA_PASS"):
        await start("control", **keys).__aenter__()


async def test_unencrypted_session_is_refused_by_a_server_without_one(start):
    with pytest.raises(leeway.InputError, match="with server_certificate"):
        await start("control").__aenter__()
