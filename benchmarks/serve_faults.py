"""Injects faults between the service and a simulated plant, and checks what the plant received.

python -m benchmarks.serve_faults RUN --plant exchanger --count 200

The service runs in a process of its own, in lockstep with the plant. It needs Linux.
"""

import asyncio
import csv
import json
import math
import multiprocessing
import resource
import shutil
from collections import Counter
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from datetime import datetime
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer
from asyncua import ua

import leeway
from benchmarks.serve_rig import (
    MONOTONIC,
    UTC_OFFSET,
    ObservedServer,
    SteppedClock,
    build_table,
    write_config,
)
from leeway.data import recording
from leeway.data.plan import ExcitationPlan
from leeway.serving.config import ServiceConfig
from leeway.serving.events import logger
from leeway.serving.plant_configs import format_plant_files
from leeway.serving.service import FLUSH_INTERVAL, Service
from leeway.serving.simulated_plant import SimulatedPlant
from leeway.serving.stored_state import StoredState

MODES = "control", "trial", "excite", "shadow"
# The plant's own loop must take over during these.
HAND_BACK_FAULTS = (
    "server restart",
    "bad status",
    "stale value",
    "server stall",
    "service stall",
    "kill",
    "disabled",
)
FAULTS = *HAND_BACK_FAULTS, "wrong value", "full disk", "clock step"
_BAD_CODES = (
    ua.StatusCodes.BadSensorFailure,
    ua.StatusCodes.BadNoCommunication,
    ua.StatusCodes.BadOutOfService,
    ua.StatusCodes.UncertainLastUsableValue,
)
_VIOLATIONS = (
    "writes_in_shadow",
    "writes_while_disabled",
    "writes_to_other_nodes",
    "writes_outside_limits",
    "unexplained_lost_rows",
    "failed_recoveries",
)
_CLOCK_STEPS = -86_400, -3600, -7, 7, 3600, 86_400  # Seconds.
_FAULT_PERIODS = 4, 9  # The range of a fault's length.
_MAX_RECOVERY_PERIODS = 200
_OFFSET = 0.25  # The plan's amplitude, in the unit of the setpoint.


@dataclass
class FaultResult:
    """Counts over a campaign."""

    faults: Counter[str] = field(default_factory=Counter)
    writes: int = 0
    rows: int = 0
    writes_in_shadow: int = 0
    writes_while_disabled: int = 0
    writes_to_other_nodes: int = 0
    writes_outside_limits: int = 0
    unexplained_lost_rows: int = 0  # Not within `FLUSH_INTERVAL` before a kill.
    failed_recoveries: int = 0
    rows_lost_at_kills: int = 0
    lockouts: int = 0  # A wrong readback at a takeover can make the plant fail.
    writes_at_limits: int = 0  # Shows that the limits were put to the test.
    max_hand_back_periods: int = 0  # For which the plant still followed Leeway after a fault.

    def list_violations(self) -> dict[str, int]:
        """Return the counts that must be 0, and are not."""
        return {name: count for name in _VIOLATIONS if (count := getattr(self, name))}


def _run_service_process(config: Path, times: MutableSequence[float], pipe: Connection) -> None:
    """Answer each true message once the due tasks have run. A false one stops the service."""

    async def follow_parent() -> None:
        clock = SteppedClock(times)
        with Service(ServiceConfig.load(config), clock) as service:
            task = asyncio.create_task(service.run())
            while await asyncio.to_thread(pipe.recv):
                await clock.run_due_tasks(service, task)
                pipe.send(None)
            service.stop()
            await task

    logger.disabled = True
    asyncio.run(follow_parent())


class _Campaign:
    """The faults of one mode. Everything is observed at the server, or in the recording's files."""

    def __init__(
        self, server: ObservedServer, directory: Path, mode: str, result: FaultResult, seed: int
    ) -> None:
        self._server, self._mode, self._result = server, mode, result
        self._task, self._rng = server.plant.task, np.random.default_rng([seed, MODES.index(mode)])
        # Shadow mode is given every node that control mode writes.
        table = build_table(server, "control" if mode == "shadow" else mode, mode=mode, name=mode)
        self._config = write_config(directory, table)
        self._recording = directory / "recordings" / mode
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["benchmarks.serve_rig"])
        self._times = self._context.RawArray("d", [0.0, server.time])
        self._read_times: list[int] = []  # The start of each period that was read, in UTC.
        self._kill_times: list[int] = []
        self._followed_count = (
            0  # The periods in which the plant has followed Leeway since a fault.
        )
        self._interruption: tuple[str, str, int] | None = None  # A request, a fault and its length.
        server.before_request = self._intercept_request

    async def run(self, faults: list[str]) -> None:
        await self._start_process()
        try:
            for fault in faults:
                await self._wait_for_recovery()
                await self._inject_fault(fault, int(self._rng.integers(*_FAULT_PERIODS)))
                self._result.faults[fault] += 1
            await self._wait_for_recovery()
            self._pipe.send(False)
            await asyncio.to_thread(self._process.join)
        finally:
            self._process.kill()
        self._check_writes()
        self._check_rows()

    async def _inject_fault(self, fault: str, length: int) -> None:
        server, rng, task = self._server, self._rng, self._task
        self._followed_count = 0
        requests = ["read"] if self._mode == "shadow" else ["read", "outputs", "heartbeat"]
        match fault:
            case "server restart":
                await server.stop_listening()
                await self._step(length)
                await server.start_listening()
            case "bad status":
                name = rng.choice([*task.observations, *task.setpoints, *task.actions])
                server.status_codes[name] = int(rng.choice(_BAD_CODES))
                await self._step(length)
            case "stale value":
                server.frozen_names.add(rng.choice([*task.observations]))
                await self._step(length)
            case "service stall":
                await self._advance_without_service(length)
            case "server stall" | "kill":
                self._interruption = rng.choice(requests), fault, length
                while self._is_interruption_pending():
                    await self._step()
                    if self._is_interruption_pending():  # A lockout would prevent the write.
                        await self._acknowledge_lockout()
                if fault == "kill":
                    await self._advance_without_service(length)
                    await self._start_process()
            case "disabled":
                await server.write_value("plant.enable", False)
                await self._step(length)
                await server.write_value("plant.enable", True)
            case "wrong value":
                await self._publish_wrong_value(length)
            case "full disk":
                # A write then fails at once, or in the middle of a line.
                size = max(self._recording.glob(recording.TABLE_PATTERN), default=self._config)
                limit = rng.choice([0, size.stat().st_size + rng.integers(1, 200)])
                self._limit_file_size(int(limit))
                await self._step(length)
                self._limit_file_size(resource.RLIM_INFINITY)
            case "clock step":
                self._times[UTC_OFFSET] += rng.choice(_CLOCK_STEPS)
                await self._step(length)
        server.status_codes, server.frozen_names = {}, set()
        if fault in HAND_BACK_FAULTS:
            count = self._followed_count
            self._result.max_hand_back_periods = max(self._result.max_hand_back_periods, count)

    async def _publish_wrong_value(self, length: int) -> None:
        """Give an input a wrong value with a good status code, also while Leeway takes over."""
        server, rng, task = self._server, self._rng, self._task
        name = rng.choice([*task.observations, *task.actions])
        values = [math.nan, math.inf, -1e9, 1e9]
        if spec := task.actions.get(name):
            margin = 0.01 * (spec.max - spec.min)
            values = [spec.min - margin, spec.max + margin]
        server.wrong_values[name] = float(rng.choice(values))
        await server.write_value("plant.enable", False)
        await self._step(length)
        await server.write_value("plant.enable", True)
        await self._step(length)
        server.wrong_values.clear()

    async def _intercept_request(self, request: str) -> None:
        is_interrupted = self._interruption is not None and self._interruption[0] == request
        if request == "read" and not is_interrupted:
            delay = round(self._times[MONOTONIC] % self._server.plant.period)
            self._read_times.append(self._get_utc_time() - delay)
        if self._interruption and is_interrupted:
            (_, fault, length), self._interruption = self._interruption, None
            self._followed_count = 0
            if fault == "kill":
                self._kill_times.append(self._get_utc_time())
                self._process.kill()
            else:
                await self._advance_without_service(length)

    async def _wait_for_recovery(self) -> None:
        for _ in range(_MAX_RECOVERY_PERIODS):
            await self._step(2)
            await self._acknowledge_lockout()
            if self._mode == "shadow" or self._is_followed():
                await self._step(int(self._rng.integers(1, 4)))
                if self._mode == "shadow" or self._is_followed():
                    return
        self._result.failed_recoveries += 1

    async def _acknowledge_lockout(self) -> None:
        """Switch `enable` off and on if there is a lockout, as an operator would."""
        if StoredState.read_or_default(self._recording / "state.json").lockout:
            self._result.lockouts += 1
            for value in (False, True):
                await self._server.write_value("plant.enable", value)
                await self._step()

    async def _start_process(self) -> None:
        self._pipe, child_pipe = self._context.Pipe()
        arguments = self._config, self._times, child_pipe
        self._process = self._context.Process(target=_run_service_process, args=arguments)
        self._process.start()
        child_pipe.close()
        await self._run_due_tasks()

    async def _run_due_tasks(self) -> None:
        kill_count = len(self._kill_times)
        self._pipe.send(True)
        try:
            await asyncio.to_thread(self._pipe.recv)
        except EOFError, ConnectionError:
            await asyncio.to_thread(self._process.join)
            if len(self._kill_times) == kill_count:
                raise RuntimeError(f"The service exited with {self._process.exitcode}.") from None

    async def _step(self, period_count: int = 1) -> None:
        for _ in range(period_count):
            self._times[MONOTONIC] += FLUSH_INTERVAL
            await self._run_due_tasks()
            self._times[MONOTONIC] -= FLUSH_INTERVAL
            await self._advance_without_service(1)
            await self._run_due_tasks()

    async def _advance_without_service(self, period_count: int) -> None:
        for _ in range(period_count):
            await self._server.advance()
            self._times[MONOTONIC] += self._server.plant.period
            self._followed_count += self._is_followed()

    def _is_interruption_pending(self) -> bool:
        return self._interruption is not None

    def _is_followed(self) -> bool:
        return self._server.plant.is_remote or self._server.plant.has_offsets

    def _get_utc_time(self) -> int:
        return round(self._times[MONOTONIC] + self._times[UTC_OFFSET])

    def _limit_file_size(self, byte_count: int) -> None:
        assert self._process.pid is not None
        limits = byte_count, resource.RLIM_INFINITY
        resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, limits)

    def _check_writes(self) -> None:
        task, result = self._task, self._result
        limits = {f"{x}.demand": (spec.min, spec.max) for x, spec in task.actions.items()}
        heartbeat = "plant.heartbeat"
        if self._mode == "excite":
            limits = {f"{x}.offset": (-_OFFSET, _OFFSET) for x in task.setpoints}
            limits |= {f"{x}.offset": (0, 0) for x in task.actions}
            heartbeat = "plant.test_heartbeat"
        for name, value, was_enabled in self._server.writes:
            result.writes += 1
            result.writes_in_shadow += self._mode == "shadow"
            result.writes_while_disabled += not was_enabled
            result.writes_to_other_nodes += name not in (*limits, heartbeat)
            if name in limits:
                result.writes_outside_limits += not limits[name][0] <= value <= limits[name][1]
                result.writes_at_limits += name.endswith(".demand") and value in limits[name]

    def _check_rows(self) -> None:
        leeway.read_log(self._recording)  # Raises if a fault has damaged a file.
        recorded = Counter(
            round(datetime.fromisoformat(row[recording.TIME_COLUMN]).timestamp())
            for path in self._recording.glob(recording.TABLE_PATTERN)
            for row in csv.DictReader(path.read_text().splitlines())
            if row[recording.MODE_COLUMN] == self._mode
        )
        self._result.rows += recorded.total()
        for time in (Counter(self._read_times) - recorded).elements():
            is_explained = any(0 <= kill - time <= FLUSH_INTERVAL for kill in self._kill_times)
            self._result.rows_lost_at_kills += is_explained
            self._result.unexplained_lost_rows += not is_explained


async def run_fault_campaign(
    server: ObservedServer, run: Path, directory: Path, fault_count: int, seed: int = 0
) -> FaultResult:
    """Inject `fault_count` faults, cycling through `FAULTS` and then through `MODES`.

    Args:
        server: Its plant's period is a whole number of seconds, and over 1.
        run: A run with a dial, for that plant. It is copied.
        directory: Takes the copy and the recordings.
        fault_count: 40 give every fault in every mode.
        seed: Of the faults' order, lengths and targets.
    """
    task, period, rng = server.plant.task, server.plant.period, np.random.default_rng(seed)
    shutil.copytree(run, directory / "run", ignore=shutil.ignore_patterns("tuning.json"))
    (directory / "task.toml").write_text(format_plant_files(task, "")["task.toml"])
    offsets = rng.choice([-_OFFSET, _OFFSET], (10 * fault_count, len(task.setpoints)))
    plan = ExcitationPlan(period, (*task.setpoints,), offsets.repeat(5, axis=0))
    (directory / "plan.csv").write_bytes(plan.format_csv())
    result = FaultResult()
    for mode_index, mode in enumerate(MODES):
        indices = np.arange(fault_count)
        indices = indices[indices // len(FAULTS) % len(MODES) == mode_index]
        if faults := [FAULTS[index % len(FAULTS)] for index in rng.permutation(indices)]:
            server.writes = []
            await _Campaign(server, directory, mode, result, seed).run(faults)
            for _ in range(3):  # The watchdog expires.
                await server.advance()
    return result


def main(
    run: Annotated[Path, typer.Argument(description="A run with a dial.", exists=True)],
    plant: Annotated[str, typer.Option(description="The run's built-in plant.")] = "exchanger",
    count: Annotated[int, typer.Option(description="The number of faults.")] = 200,
    seed: int = 0,
) -> None:
    async def run_campaign(directory: Path) -> FaultResult:
        async with ObservedServer(SimulatedPlant(plant, seed)) as server:
            return await run_fault_campaign(server, run, directory, count, seed)

    with TemporaryDirectory() as directory:
        result = asyncio.run(run_campaign(Path(directory)))
    print(json.dumps(vars(result), indent=1))


if __name__ == "__main__":
    typer.run(main)
