"""Runs many controllers at a period of 1 s on one core, and measures their delay and memory.

python -m benchmarks.serve_load SECONDS

`leeway serve` runs in real time, with an encrypted session, its recordings and its console. This
process serves the simulated plants from the other cores, scrapes the metrics, and polls the
console's overview as an open page does. It needs Linux, and writes results/serve-load.json.
"""

import asyncio
import gc
import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import aiohttp
import numpy as np
import tomlkit
import typer
from asyncua import Server, ua

import leeway
from benchmarks.context import BENCHMARK_DIRECTORY
from benchmarks.serve_rig import secure_server
from leeway.data.window import Window
from leeway.plants.registry import load_plant
from leeway.serving.plant_server import HOST, format_node_id
from leeway.serving.simulated_plant import Watchdog
from leeway.training.jax_config import describe_machine

type Samples = dict[tuple[str, str | None], float]

_PLANT = "exchanger"  # Its period of 5 s passes in 1 s.
_LOG_ROWS = 5000
_COMMANDS = {"enable": True, "heartbeat": 0, "demand": 0.0}  # The writable nodes.
_SCRAPE_INTERVAL = 15  # Seconds, as is usual for Prometheus.
_POLL_INTERVAL = 1  # Seconds, as in the console's page.
_WARM_UP_SECONDS = 10  # From the start of the console. The service connects and takes over.
_MAX_DELAY = 0.1  # Seconds. A bucket of the service's histogram.
_SAMPLE = re.compile(r'(?P<name>\w+)(?:\S*?\b(?:state|le)="(?P<label>[^"]*)")?\S* (?P<value>\S+)')
_RESULTS_PATH = BENCHMARK_DIRECTORY / "results/serve-load.json"


def train_run(directory: Path) -> Path:
    """Train the default method on the plant, with a period of 1 s."""
    log = leeway.collect(_PLANT, policy="pi", rows=_LOG_ROWS)
    task = log.task.model_copy(update={"period": 1.0})
    return leeway.train(replace(log, task=task), out=directory / "run").path


class _Plants:
    """The server's plants, each with a PI loop and a watchdog. One vectorized step advances all."""

    def __init__(self, server: Server, count: int) -> None:
        self._server, self._plant = server, load_plant(_PLANT)
        self._names = [*self._plant.task.signals, "valve"]
        self._env = self._plant.reset(None, np.zeros(count), np.random.default_rng(0))
        actions = np.full((count, 1), self._plant.resting_action)
        self._window = Window.from_initial_row(self._env.first_readings, actions, history=2)
        self._watchdogs = [Watchdog() for _ in range(count)]
        self._node_ids = [
            {
                x: ua.NodeId.from_string(format_node_id(f"{i}.{x}"))
                for x in (*self._names, *_COMMANDS)
            }
            for i in range(count)
        ]

    async def add_nodes(self) -> None:
        for index, node_ids in enumerate(self._node_ids):
            directory = await self._server.nodes.objects.add_folder(1, str(index))
            for name, node_id in node_ids.items():
                value = ua.Variant.from_python(_COMMANDS.get(name, 0.0))
                node = await directory.add_variable_with_id(node_id, ua.QualifiedName(name), value)
                await node.set_writable(name in _COMMANDS)

    def build_tables(self) -> list[dict[str, Any]]:
        return [
            {
                "name": f"loop-{index}",
                "mode": "control",
                "enable": node_ids["enable"].to_string(),
                "heartbeat": node_ids["heartbeat"].to_string(),
                "inputs": {name: node_ids[name].to_string() for name in self._names},
                "outputs": {"valve": node_ids["demand"].to_string()},
            }
            for index, node_ids in enumerate(self._node_ids)
        ]

    async def run(self) -> None:
        next_time = time.monotonic()
        while True:
            await self._advance()
            await asyncio.sleep((next_time := next_time + 1) - time.monotonic())

    async def _advance(self) -> None:
        server, actions = self._server, self._plant.policies["pi"](self._window, None)
        for action, watchdog, node_ids in zip(
            actions, self._watchdogs, self._node_ids, strict=True
        ):
            heartbeat = server.read_attribute_value(node_ids["heartbeat"]).to_python()
            if watchdog.check_heartbeat(heartbeat, is_enabled=True):
                action[:] = server.read_attribute_value(node_ids["demand"]).to_python()
        readings = self._env.step(np.arange(len(actions)), actions).readings
        self._window, now = self._window.append_row(readings, actions), datetime.now(UTC)
        for row, node_ids in zip(
            np.hstack([readings, actions]).tolist(), self._node_ids, strict=True
        ):
            for name, value in zip(self._names, row, strict=True):
                data = ua.DataValue(ua.Variant(value, ua.VariantType.Double), SourceTimestamp=now)
                await server.write_attribute_value(node_ids[name], data)


async def _poll_overview(session: aiohttp.ClientSession, url: str) -> None:
    while True:
        async with session.get(f"{url}api/controllers", raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(_POLL_INTERVAL)


async def _scrape_metrics(session: aiohttp.ClientSession, url: str) -> Samples:
    """Return the samples summed over the controllers, by name and the other label's value."""
    start = time.monotonic()
    async with session.get(f"{url}metrics") as response:
        text = await response.text()
    totals: Samples = defaultdict(float)
    totals["time", None], totals["load", None] = start, os.getloadavg()[0]
    totals["plant_seconds", None] = time.process_time()
    names = "leeway_periods_total", "leeway_cycle_delay", "leeway_retrain", "process_"
    # The library's parser would delay the plants, which share this event loop.
    for line in text.splitlines():
        if line.startswith(names) and (match := _SAMPLE.fullmatch(line)):
            totals[match["name"], match["label"]] += float(match["value"])
    return totals


async def _read_console_url(log_path: Path, process: subprocess.Popen) -> str:
    while process.poll() is None:
        for line in log_path.read_text().splitlines(keepends=True):
            if '"event": "console"' in line and line.endswith("\n"):
                return json.loads(line)["url"]
        await asyncio.sleep(0.5)
    raise RuntimeError(f"leeway serve exited with {process.returncode}: {log_path.read_text()}")


async def measure_load(
    run: Path, directory: Path, controller_count: int, seconds: float
) -> dict[str, Any]:
    """Return the figures of `seconds` of control, after a warm-up."""
    server = Server()
    await server.init()
    await server.register_namespace("urn:leeway:plant")
    certificate = await secure_server(server, directory)
    server.set_endpoint(f"opc.tcp://{HOST}:0")
    plants = _Plants(server, controller_count)
    await plants.add_nodes()
    gc.freeze()  # A collection over the server's address space would stall it for a second.
    cores = sorted(os.sched_getaffinity(0))
    async with server, aiohttp.ClientSession() as session:
        assert server.bserver is not None
        common = {
            "endpoint": f"opc.tcp://{HOST}:{server.bserver.port}",
            "server_certificate": str(certificate),
            "run": str(run.absolute()),
        }
        tables = [table | common for table in plants.build_tables()]
        config, log_path = directory / "serve.toml", directory / "serve.log"
        config.write_text(tomlkit.dumps({"console": {"port": 0}, "controllers": tables}))
        os.sched_setaffinity(0, cores[:1])  # The service inherits it.
        with log_path.open("w") as log:
            command = sys.executable, "-m", "leeway", "serve", config
            process = subprocess.Popen(command, stdout=log, stderr=log)
        os.sched_setaffinity(0, cores[1:] or cores)
        tasks = [asyncio.create_task(plants.run())]
        try:
            url = await _read_console_url(log_path, process)
            tasks.append(asyncio.create_task(_poll_overview(session, url)))
            await asyncio.sleep(_WARM_UP_SECONDS)
            scrapes = [await _scrape_metrics(session, url)]
            while (remaining := scrapes[0]["time", None] + seconds - time.monotonic()) > 0:
                await asyncio.sleep(min(_SCRAPE_INTERVAL, remaining))
                scrapes.append(await _scrape_metrics(session, url))
            for task in tasks:
                if task.done():
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            process.terminate()
            await asyncio.to_thread(process.wait)
    return _summarize_scrapes(scrapes, controller_count)


def _summarize_scrapes(scrapes: list[Samples], controller_count: int) -> dict[str, Any]:
    change = {key: value - scrapes[0][key] for key, value in scrapes[-1].items()}
    states = {key[1]: int(x) for key, x in change.items() if x and key[0] == "leeway_periods_total"}
    # A period that was skipped altogether counts as late.
    due_count = max(sum(states.values()), controller_count * (change["time", None] - 1))
    cycle_count = change["leeway_cycle_delay_seconds_count", None]
    processor_seconds = change["process_cpu_seconds_total", None]
    memory = [scrape["process_resident_memory_bytes", None] / 1e6 for scrape in scrapes]
    delay_shares = {
        bound: round(count / due_count, 5)
        for (name, bound), count in change.items()
        if name == "leeway_cycle_delay_seconds_bucket"
    }
    return {
        "controllers": controller_count,
        "seconds": round(change["time", None]),
        "periods by state": states,
        "share under 100 ms late": delay_shares[str(_MAX_DELAY)],
        "share by delay in seconds": delay_shares,
        "mean delay, ms": round(
            1e3 * change["leeway_cycle_delay_seconds_sum", None] / cycle_count, 1
        ),
        "processor ms per cycle": round(1e3 * processor_seconds / cycle_count, 2),
        "share of one core": round(processor_seconds / change["time", None], 3),
        "plants' share of one core": round(change["plant_seconds", None] / change["time", None], 3),
        "MB at each tenth": [round(memory[i * (len(memory) - 1) // 10], 1) for i in range(11)],
        "most advised to retrain": int(max(x["leeway_retrain", None] for x in scrapes)),
        "mean load average": round(float(np.mean([x["load", None] for x in scrapes])), 1),
    }


def main(
    seconds: Annotated[float, typer.Argument(description="How long to measure.", ge=1)],
    controllers: Annotated[int, typer.Option(ge=1)] = 200,
    run: Annotated[
        Path | None, typer.Option(description="A result of train_run. Default: train one.")
    ] = None,
) -> None:
    with TemporaryDirectory() as name:
        directory = Path(name)
        measurement = measure_load(run or train_run(directory), directory, controllers, seconds)
        document = json.dumps(asyncio.run(measurement) | describe_machine(), indent=1)
    print(document)
    _RESULTS_PATH.write_text(document + "\n")


if __name__ == "__main__":
    typer.run(main)
