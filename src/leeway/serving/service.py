"""`Service`: every controller of a configuration, on one event loop."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Self

from leeway.data.task import Task
from leeway.errors import InputError
from leeway.serving.batch import Batch
from leeway.serving.clock import Clock
from leeway.serving.config import ControllerConfig, ServiceConfig
from leeway.serving.connection import Connection
from leeway.serving.excitation_loop import ExcitationLoop
from leeway.serving.loop import Loop
from leeway.serving.metrics import Metrics
from leeway.serving.policy_loop import PolicyLoop
from leeway.serving.status import ControllerStatus
from leeway.serving.trial_loop import TrialLoop

FLUSH_INTERVAL = 1  # Seconds. A crash loses the rows since the last flush.
_SEARCH_INTERVAL = 1  # Seconds between checks for a finished trial, or a changed `tuning.json`.
# Chosen empirically. A batch's controllers wait for each other, and servers limit a request's size.
_MAX_BATCH_SIZE = 10


class Service:
    """Use it as a context manager, which locks the recordings, and await `run` inside.

    Attributes:
        loops: Each controller by name, with its status, its trend and the operator's commands.
        metrics: Its `registry` is what a /metrics route exposes.
    """

    def __init__(
        self,
        config: ServiceConfig,
        clock: Clock | None = None,
        flush_interval: float = FLUSH_INTERVAL,
    ) -> None:
        """Load every run, or raise `InputError`. Nothing is sent to a plant.

        Args:
            config: The controllers.
            clock: The source of time. The default is the system's.
            flush_interval: The seconds between writes of the recordings.
        """
        self.config, self._clock, self._flush_interval = config, clock or Clock(), flush_interval
        self.loops: dict[str, Loop] = {}
        groups = defaultdict(list)
        for each in config.controllers:
            with _prefix_errors(each):
                self.loops[each.name] = loop = self._build_loop(each)
            groups[each.server, loop.period, each.plant_time].append(loop)
        self.metrics = Metrics(self.loops.values())
        certificate_directory = config.recordings / ".certificates"
        self._connections = {
            server: Connection(server, certificate_directory, self._clock)
            for server in dict.fromkeys(server for server, *_ in groups)
        }
        parts = [
            (loops, self._connections[server])
            for (server, *_), group in groups.items()
            for loops in itertools.batched(group, _MAX_BATCH_SIZE, strict=False)
        ]
        observe_delay = self.metrics.cycle_delay.observe
        self._batches = [
            Batch(loops, connection, self._clock, index / len(parts), observe_delay)
            for index, (loops, connection) in enumerate(parts)
        ]
        self._stop_event, self._exit_stack = asyncio.Event(), ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for loop in self.loops.values():
                loop.open_recording(self.config.recordings / loop.name)
                stack.callback(loop.recorder.close)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            for loop in self.loops.values():
                loop.record_event("stop")
            self._flush_recordings()

    async def run(self, period_count: int | None = None, until_done: bool = False) -> None:
        """Run until `stop`. A server that cannot be reached is retried.

        Args:
            period_count: Return once each controller has had this many periods.
            until_done: Return once every plan and every search has ended.

        Raises:
            InputError: If a server that answers at the start contradicts the configuration.
        """

        def is_done() -> bool:
            return until_done and all(loop.is_done for loop in self.loops.values())

        async def run_batches() -> None:
            for outcome in await asyncio.gather(
                *(batch.check_plant() for batch in self._batches), return_exceptions=True
            ):
                if outcome is not None:
                    raise outcome
            async with asyncio.TaskGroup() as group:
                for batch in self._batches:
                    group.create_task(batch.run(period_count, is_done))

        coroutines = (
            run_batches(),
            self._flush_periodically(),
            self._update_searches_periodically(),
            self._stop_event.wait(),
        )
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.gather(*(each.close() for each in self._connections.values()))

    def stop(self) -> None:
        """Make `run` return. The heartbeats stop, so each plant's watchdog takes over."""
        self._stop_event.set()

    def get_statuses(self) -> list[ControllerStatus]:
        return [loop.get_status() for loop in self.loops.values()]

    def _build_loop(self, config: ControllerConfig) -> Loop:
        if config.mode == "excite":
            return ExcitationLoop(config, self._clock)
        if config.mode == "trial":
            return TrialLoop(config, self._clock)
        if config.task is not None:
            return Loop(config, Task.load(config.task), self._clock)
        return PolicyLoop(config, self._clock)

    async def _flush_periodically(self) -> None:
        while True:
            await asyncio.to_thread(self._flush_recordings)
            await self._clock.sleep_until(self._clock.get_monotonic_time() + self._flush_interval)

    async def _update_searches_periodically(self) -> None:
        trial_loops = [loop for loop in self.loops.values() if isinstance(loop, TrialLoop)]
        while True:
            for loop in trial_loops:
                await loop.update_search()
            await self._clock.sleep_until(self._clock.get_monotonic_time() + _SEARCH_INTERVAL)

    def _flush_recordings(self) -> None:
        for loop in self.loops.values():
            loop.recorder.flush()


@contextmanager
def _prefix_errors(config: ControllerConfig) -> Generator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Controller '{config.name}': {error}") from None
