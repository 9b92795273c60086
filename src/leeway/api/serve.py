"""`leeway.serve` and `leeway.serve_plant`: both ends of an OPC UA connection."""

import asyncio
import gc
import math
import signal
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

from leeway.errors import InputError, require_seed
from leeway.files import StrPath, write_atomically

if TYPE_CHECKING:
    from leeway.serving.service import Service
    from leeway.serving.status import ControllerStatus

_MAX_PORT = 65535


@dataclass(frozen=True)
class Served:
    recordings: Path  # Holds a directory for each controller, which is a log.
    controllers: "list[ControllerStatus]"  # noqa: UP037 (dataclasses would evaluate it)


@dataclass(frozen=True)
class ServedPlant:
    endpoint: str
    period: float  # In the plant's seconds.
    files: list[Path]  # The task, and the configurations of `serve`.


def serve(config: StrPath, *, periods: int | None = None, until_done: bool = False) -> Served:
    """Run the controllers of a configuration file on their plants, until interrupted.

    Events go to the logger `leeway.serve`. Returns each controller's last status.

    Args:
        config: The TOML file.
        periods: Return after this many periods.
        until_done: Return once every plan and every search has ended.
    """
    _require_extra()
    from leeway.serving.config import ServiceConfig
    from leeway.serving.service import Service

    _require_period_count(periods)
    service = Service(ServiceConfig.load(config))
    if until_done and not any(x.mode in ("excite", "trial") for x in service.config.controllers):
        raise InputError("--until-done needs a controller in excite or trial mode. Use --periods.")
    with service, _freeze_heap():
        asyncio.run(_run_service(service, periods, until_done))
    return Served(service.config.recordings, service.get_statuses())


@contextmanager
def _freeze_heap() -> Generator[None]:
    """Exclude the loaded modules and runs from garbage collection, which would pause for them."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


async def _run_service(service: Service, periods: int | None, until_done: bool) -> None:
    from leeway.serving.console.server import serve_console

    _handle_stop_signals(service.stop)
    async with serve_console(service.config.console, service.loops, service.metrics.registry):
        await service.run(periods, until_done)


def serve_plant(
    plant: str,
    *,
    out: StrPath | None = None,
    speed: float = 1.0,
    port: int = 4840,
    sweep: str | None = None,
    value: float | None = None,
    seed: int = 0,
    periods: int | None = None,
    on_ready: Callable[[ServedPlant], None] = lambda served: None,
) -> ServedPlant:
    """Serve a simulated plant with its own loop and watchdog on 127.0.0.1, until interrupted.

    Args:
        plant: The name of a built-in plant.
        out: A directory for its task and for configurations of `serve`. Existing files are kept.
        speed: The plant's seconds per real second.
        port: The TCP port. 0 selects a free one.
        sweep: The parameter that differs from the nominal plant's.
        value: Its value in that sweep.
        seed: The seed of the noise, the loads and the setpoints.
        periods: Return after this many periods.
        on_ready: Called once clients can connect.
    """
    _require_extra()
    from leeway.serving.plant_configs import format_plant_files
    from leeway.serving.plant_server import PlantServer
    from leeway.serving.simulated_plant import SimulatedPlant

    _require_period_count(periods)
    require_seed(seed)
    if not (isinstance(speed, Real) and 0 < speed < math.inf):
        raise InputError(f"--speed must be a positive number, not {speed!r}.")
    if not (isinstance(port, Integral) and 0 <= port <= _MAX_PORT):
        raise InputError(f"--port must be from 0 to {_MAX_PORT}, not {port!r}.")
    if (sweep is None) != (value is None):
        raise InputError("--sweep and --value go together. Give both or neither.")
    simulated = SimulatedPlant(plant, seed, sweep, value or 0)

    async def run_server() -> ServedPlant:
        async with PlantServer(simulated, port) as server:
            files = format_plant_files(simulated.task, server.endpoint)
            paths = [] if out is None else _write_missing_files(Path(out), files)
            task = asyncio.create_task(server.run(speed, periods))
            _handle_stop_signals(task.cancel)
            on_ready(served := ServedPlant(server.endpoint, simulated.period, paths))
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
            return served

    return asyncio.run(run_server())


def _write_missing_files(directory: Path, files: dict[str, str]) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (directory / name).exists():
            write_atomically(directory / name, text.encode())
    return [directory / name for name in files]


def _handle_stop_signals(stop: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        # Windows has no such handlers, nor does any thread but the main one.
        with suppress(NotImplementedError, RuntimeError):
            asyncio.get_running_loop().add_signal_handler(number, stop)


def _require_period_count(periods: int | None) -> None:
    if periods is not None and not (isinstance(periods, Integral) and periods >= 1):
        raise InputError(f"--periods must be a positive integer, not {periods!r}.")


def _require_extra() -> None:
    if not all(map(find_spec, ("aiohttp", "asyncua", "prometheus_client"))):
        raise InputError("OPC UA needs the serve extra. Run: pip install 'leeway-rl[serve]'")
