import json
import subprocess
import sys

import numpy as np
import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID

import leeway
from leeway.serving.security import create_certificate
from leeway.serving.simulated_plant import SimulatedPlant, Watchdog


def test_watchdog_arms_on_the_second_count_and_expires_on_the_second_miss():
    watchdog, counts = Watchdog(), [1, 1, 2, 3, 3, 4, 4, 4, 5, 6]
    expected = [0, 0, 0, 1, 1, 1, 1, 0, 0, 1]
    assert [watchdog.check_heartbeat(count, is_enabled=True) for count in counts] == expected
    assert not watchdog.check_heartbeat(7, is_enabled=False)


@pytest.mark.parametrize(
    "name", ["tanks", "exchanger", "industrial", "world2d", "field:2x2:0", "field:building:0"]
)
def test_built_in_plant_runs_under_its_own_loop(name):
    plant = SimulatedPlant(name)
    for _ in range(40):
        plant.advance()
    assert np.isfinite([*plant.values.values()]).all()
    assert {x: len(y) for x, y in plant.previews.items()} == plant.task.previews


async def test_default_security_never_falls_back_to_an_unencrypted_session(start, tmp_path):
    certificate = tmp_path / "server.der"
    create_certificate(certificate, tmp_path / "key.pem", "urn:a", ExtendedKeyUsageOID.SERVER_AUTH)
    with pytest.raises(leeway.InputError, match="no endpoint that signs and encrypts"):
        await start("control", security=None, server_certificate=certificate).__aenter__()


def test_commands_record_a_fast_plant_without_importing_jax(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "leeway"]
    arguments = [
        "plant",
        "exchanger",
        "--speed",
        "1000",
        "--port",
        "0",
        "--json",
        "--out",
        tmp_path,
    ]
    options = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *arguments], stderr=subprocess.DEVNULL, **options) as plant:
        try:
            lines = [plant.stdout.readline()]
            while not lines[-1].rstrip().endswith("}") and lines[-1]:
                lines.append(plant.stdout.readline())
            endpoint = json.loads("".join(lines))["endpoint"]
            arguments = ["serve", tmp_path / "record.toml", "--periods", "50", "--json"]
            service = subprocess.run([*command, *arguments], stderr=subprocess.PIPE, **options)
        finally:
            plant.terminate()
    assert endpoint.startswith("opc.tcp://127.0.0.1:")
    assert service.returncode == 0, service.stderr[-1000:]
    assert " jax\n" not in service.stderr
    events = [json.loads(line)["event"] for line in service.stderr.splitlines() if line[0] == "{"]
    assert (events[0], events[-1]) == ("start", "stop")
    assert json.loads(service.stdout)["recordings"] == str(tmp_path / "recordings")
    assert len(leeway.read_log(tmp_path / "recordings/plant")) > 20
