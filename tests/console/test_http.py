"""The console's access rules, its JSON interface and its configuration, over real sockets."""

import datetime
import http.client
import ipaddress
import json
import logging
import socket
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families

import leeway
from benchmarks.serve_rig import write_config
from leeway.serving.config import ServiceConfig
from leeway.serving.console import server as console_server
from leeway.serving.console.views import list_charts

DIAL_PATH = "/api/controllers/tank/dial"


def send_request(rig, path, body=None, headers=None, tls_context=None):
    """GET, or POST `body` with the token. Return the response, with its `text`."""
    address = urlsplit(rig.url).netloc
    connection = (
        http.client.HTTPSConnection(address, context=tls_context)
        if tls_context
        else http.client.HTTPConnection(address)
    )
    defaults = {} if body is None else {"Authorization": f"Bearer {rig.token}"}
    headers = {x: y for x, y in (defaults | (headers or {})).items() if y is not None}
    content = json.dumps(body) if isinstance(body, dict) else body
    with closing(connection):
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def test_change_needs_token_own_origin_and_own_host(console):
    origin = console.url.rstrip("/")
    for headers, expected_status in (
        ({"Authorization": None}, 401),
        ({"Authorization": None, "Cookie": f"token={console.token}"}, 401),
        ({"Authorization": f"Bearer {console.token[:-1]}"}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 421),
    ):
        for command in ("dial", "take-over", "hand-back"):
            path = f"/api/controllers/tank/{command}"
            assert send_request(console, path, {"dial": 0.2}, headers).status == expected_status
    assert send_request(console, f"{DIAL_PATH}?dial=0.2").status == 405
    assert console.read_commands("tank") == []
    response = send_request(console, DIAL_PATH, {"dial": 0.2}, {"Origin": origin})
    assert json.loads(response.text)["dial"] == 0.2
    assert console.read_commands("tank") == [("set_dial", 0.2, "")]


def test_reading_needs_an_allowed_host_and_no_foreign_origin(rig):
    rig.start_service(rig.build_table("control", "tank"))
    rig.start_console(allowed_hosts=["Console.test"])
    assert rig.url.startswith("http://127.0.0.1:")
    for headers, expected_status in (
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "console.TEST"}, 200),
        ({"Host": "127.0.0.1.rebound.test"}, 421),
        ({"Host": "localhost.rebound.test:1"}, 421),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ):
        for path in ("/", "/api/controllers", "/metrics"):
            response = send_request(rig, path, headers=headers)
            assert response.status == expected_status
            assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    for path in ("/static/../app.py", "/static/..%2Fapp.py", "/api/controllers/missing"):
        assert send_request(rig, path).status == 404


def test_invalid_command_is_explained_and_changes_nothing(console):
    for body, expected_status, message in (
        ({"dial": 0.9}, 409, "verdict excludes dial 0.9"),
        ({"dial": 2}, 400, "dial: Input should be less than or equal to 1"),
        ({"dial": True}, 400, "valid number"),
        ('{"dial": NaN}', 400, "dial"),
        ({}, 400, "dial: Field required"),
        ("dial=0.2", 400, "Invalid JSON"),
        ({"dial": 0.2, "operator": "x" * 65}, 400, "at most 64"),
        ({"dial": 0.2, "operator": "x" * 5000}, 413, "Maximum request body size"),
    ):
        response = send_request(console, DIAL_PATH, body)
        assert (response.status, message in response.text) == (expected_status, True)
    assert send_request(console, "/api/controllers/tank/hand-back", "").status == 409
    assert console.read_commands("tank") == []


def test_token_reaches_no_log_recording_or_response(console, caplog):
    caplog.set_level(logging.DEBUG, "leeway")
    caplog.set_level(logging.DEBUG, "aiohttp")
    token = console.token
    responses = [
        send_request(console, DIAL_PATH, {"dial": 0.2, "operator": "Ada"}),
        send_request(console, DIAL_PATH, {"dial": 0.3, "operator": f" {token}"}),
        send_request(console, DIAL_PATH, {}, {"Authorization": token}),
        send_request(console, f"/api/controllers/tank?token={token}"),
    ]
    assert [response.status for response in responses] == [200, 400, 401, 200]
    assert send_request(console, DIAL_PATH, {}, {"Authorization": f"{token}\x01"}).status == 400
    assert console.read_commands("tank") == [("set_dial", 0.2, "Ada")]
    files = [x.read_bytes() for x in console.directory.glob("recordings/**/*") if x.is_file()]
    assert "console_token_refused" in caplog.text
    assert token not in repr([caplog.text, files, [response.text for response in responses]])


def test_metrics_are_served_in_prometheus_format(console):
    families = text_string_to_metric_families(send_request(console, "/metrics").text)
    (sample,) = next(family.samples for family in families if family.name == "leeway_dial")
    assert (sample.labels, sample.value) == ({"controller": "tank"}, 0.5)


def test_busy_port_is_an_error_only_if_it_was_configured(console, monkeypatch):
    busy_port = urlsplit(console.url).port
    with pytest.raises(leeway.InputError, match=f"cannot listen .* port = {busy_port}"):
        console.start_console(busy_port)
    monkeypatch.setattr(console_server, "DEFAULT_PORT", busy_port)
    console.start_console(None)
    assert urlsplit(console.url).port != busy_port
    assert send_request(console, "/").status == 200
    console.start_console(enabled=False)
    assert console.url is None


def test_short_token_is_refused_without_being_quoted(console, monkeypatch):
    monkeypatch.setenv("LEEWAY_CONSOLE_TOKEN", "hunter2")
    with pytest.raises(leeway.InputError, match="at least 16") as error:
        console.start_console()
    assert "hunter2" not in str(error.value)


def test_certificate_enables_https(console, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    validity = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem, paths = serialization.Encoding.PEM, (tmp_path / "certificate.pem", tmp_path / "key.pem")
    paths[0].write_bytes(certificate.public_bytes(pem))
    with pytest.raises(leeway.InputError, match="cannot load certificate"):
        console.start_console(certificate=paths[0], private_key=paths[1])
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    console.start_console(certificate=paths[0], private_key=paths[1])
    assert console.url.startswith("https://")
    context = ssl.create_default_context(cafile=paths[0])
    assert send_request(console, DIAL_PATH, {"dial": 0}, tls_context=context).status == 200


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('host = "0.0.0.0"', "not loopback"),
        ('host = "console.test"', "not an IP address"),
        ('allowed_hosts = ["*"]', "not a DNS name"),
        ('certificate = "a.pem"', "go together"),
        ("port = 70000", "console.port"),
        ('token = "test-token-0123456789"', "console.token: there is no such key"),
    ],
)
def test_invalid_console_table_is_refused(rig, tmp_path, table, message):
    path = write_config(tmp_path, rig.build_table("shadow", "tank"))
    path.write_text(f"{path.read_text()}\n[console]\n{table}\n")
    with pytest.raises(leeway.InputError, match=message):
        ServiceConfig.load(path)


def test_serve_hosts_the_console_until_it_returns(console, caplog):
    caplog.set_level(logging.INFO, "leeway")
    table = console.build_table("shadow", "other", plant_time="ns=2;s=plant.time")
    path = write_config(console.directory, table)
    path.write_text(f"{path.read_text()}\n[console]\nport = 0\n")
    leeway.serve(path, periods=1)
    events = [record.fields for record in caplog.records if hasattr(record, "fields")]
    (url,) = (urlsplit(event["url"]) for event in events if event["event"] == "console")
    assert url.hostname == "127.0.0.1"
    socket.create_server((url.hostname, url.port)).close()  # The port is free again.


def test_setpoint_shares_the_chart_of_its_measurement():
    task = leeway.Task(
        reward="-abs(level_sp - level) - (flow - ratio - offset) ** 2",
        observations={"power": {}, "level": {}, "flow": {}, "pressure": {}},
        setpoints={"level_sp": {}, "offset": {}, "pressure_sp": {}, "ratio": {}},
        actions={"valve": {"min": 0, "max": 1}},
        loops=[{"measurement": "pressure", "setpoint": "pressure_sp", "action": "valve"}],
    )
    assert [(chart["name"], chart["setpoint"]) for chart in list_charts(task)] == [
        ("level", "level_sp"),
        ("flow", "ratio"),
        ("pressure", "pressure_sp"),
        ("power", None),
        ("valve", None),
        ("offset", None),
    ]
