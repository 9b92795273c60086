import math

import pytest
import served_lag

import leeway
from leeway.serving.config import ControllerConfig
from leeway.serving.connection import Sample
from leeway.serving.inputs import InputReader

INPUTS = {name: f"ns=2;s={name}" for name in ("y0", "r0", "u0")}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"security": None}, "server_certificate is missing"),
        ({"username": "ana"}, "username needs encryption"),
        ({"endpoint": "http://127.0.0.1"}, "is not a URL such as opc.tcp"),
        ({"enable": None}, "needs enable"),
        ({"heartbeat": None}, "needs heartbeat"),
        ({"mode": "trial", "dial": 0.5}, "takes no dial"),
        ({"dial": 2.0}, "dial"),
        ({"name": "../other"}, "is not a name"),
        ({"period": 7}, "contradicts the task's 5 s"),
        ({"heartbeat": "ns=2;s=plant.enable"}, "give it its own node"),
        ({"outputs": {"u0": "ns=2;s=r0"}}, "give it its own node"),
        ({"outputs": {"u1": "ns=2;s=u0.demand"}}, "u1"),
        ({"inputs": {"y0": "ns=2;s=y0"}}, "inputs has no node for r0, u0"),
        ({"inputs": INPUTS | {"y0": "level"}}, "is not a node id"),
        ({"inputs": INPUTS | {"y0": "ns=2;s=missing"}}, "BadNodeIdUnknown"),
        ({"outputs": {"u0": "ns=2;s=plant.time"}}, "is read-only"),
        ({"outputs": {"u0": "ns=2;s=plant.test_heartbeat"}}, "cannot hold this output"),
    ],
)
async def test_bad_configuration_is_refused_before_any_write(start, server, keys, message):
    with pytest.raises(leeway.InputError, match=message):
        await start("control", **keys).__aenter__()
    assert server.writes == []


async def test_password_in_the_endpoint_is_not_repeated(start):
    with pytest.raises(leeway.InputError, match="holds credentials") as error:
        await start("record", endpoint="opc.tcp://ana:secret@127.0.0.1:1").__aenter__()
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("value", "expected", "alarms"),
    [
        ([1.0, 2.0, 3.0, 4.0], [1, 2, 3], []),
        ([1.0, 2.0], [1, 2, math.nan], ["r0 lacks 1 of its 2 future values."]),
        (1.0, [1, math.nan, math.nan], ["r0 lacks 2 of its 2 future values."]),
        ([math.inf, 2.0, 3.0], [math.nan] * 3, []),
    ],
)
def test_previewed_signal_is_an_array_with_its_present_value_first(value, expected, alarms):
    task = served_lag.SINGLE_LOOP.build_task(setpoints={"r0": {"preview": 2}})
    config = ControllerConfig(
        name="a", endpoint="opc.tcp://127.0.0.1", security="none", task="a", inputs=INPUTS
    )
    reader = InputReader(config, task, 5)
    readings = reader.convert_samples([Sample(x, None, None) for x in (0.0, value, 0.0)], 0)
    assert reader.previews["r0"] == pytest.approx(expected, nan_ok=True)
    assert readings[1] == pytest.approx(expected[0], nan_ok=True)
    assert reader.describe_short_previews() == alarms
