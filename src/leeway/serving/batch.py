"""`Batch`: controllers that share their requests, and the order of a period's reads and writes."""

import itertools
import math
from collections.abc import Callable, Sequence

from leeway.errors import InputError
from leeway.serving.clock import Clock, Tick
from leeway.serving.connection import Connection, DisconnectedError, Sample
from leeway.serving.events import logger
from leeway.serving.loop import Loop
from leeway.serving.nodes import NodeWriter
from leeway.serving.status import State

_OVERRUN: tuple[State, str] = "overrun", "The period ended before its outputs were written."
_REBIND_INTERVAL = 10  # Seconds between checks of a controller whose nodes were at fault.
_MAX_CLOCK_OFFSET = 2  # Seconds. A larger change of the system time starts a segment.
_POLL_INTERVALS = 0.002, 0.1  # Seconds. Polling `plant_time` backs off from one to the other.
_TIME_TOLERANCE = 1e-3  # Periods.
_MAX_PLANT_TIME = 9e9  # Seconds since 1970: the year 2255, the last that a log can hold.


class Batch:
    """Loops with one session, period and `plant_time`.

    A period has one read, one write of the outputs, and then one write of the heartbeats of those
    controllers whose outputs the server accepted in time.
    """

    def __init__(
        self,
        loops: Sequence[Loop],
        connection: Connection,
        clock: Clock,
        phase: float,
        observe_delay: Callable[[float], None],
    ) -> None:
        """Store the arguments. Nothing is sent before `check_plant` or `run`.

        Args:
            loops: The controllers.
            connection: Their session, which other batches may share.
            clock: The source of time.
            phase: The fraction of a period by which this batch's periods start late.
            observe_delay: Takes each controller's seconds from the period's start to its end.
        """
        self.loops, self.period, self._phase = loops, loops[0].period, phase
        self._connection, self._clock, self._observe_delay = connection, clock, observe_delay
        self._time_node = loops[0].config.plant_time
        self._writers: dict[Loop, NodeWriter | None] = {}  # Of the loops whose nodes are sound.
        self._binding_errors: dict[Loop, str] = {}
        self._bound_session, self._next_rebind_time = 0, -math.inf

    async def check_plant(self) -> None:
        """Raise `InputError` if the server answers, and contradicts the configuration."""
        try:
            await self._connection.ensure_open(raise_refusal=True)
            await self._bind_nodes()
        except DisconnectedError:
            return
        for message in self._binding_errors.values():
            raise InputError(message)

    async def run(self, period_count: int | None, is_done: Callable[[], bool]) -> None:
        """Run until `period_count` periods have passed, or until `is_done`."""
        run_periods = self._follow_plant_time if self._time_node else self._follow_system_time
        await run_periods(period_count or math.inf, is_done)

    async def _follow_system_time(self, period_count: float, is_done: Callable[[], bool]) -> None:
        clock, period = self._clock, self.period
        origin = clock.get_monotonic_time() + self._phase * period
        offset, number, segment = clock.get_utc_time() - clock.get_monotonic_time(), 0, 0
        while number < period_count and not is_done():
            await clock.sleep_until(start := origin + number * period)
            now = clock.get_monotonic_time()
            if abs(clock.get_utc_time() - now - offset) > _MAX_CLOCK_OFFSET:
                previous_offset, offset = offset, clock.get_utc_time() - now
                segment += 1
                for loop in self.loops:
                    loop.record_event("clock_step", seconds=round(offset - previous_offset, 3))
            if now >= start + period:  # Missed periods are not made up for.
                self._skip_period(*_OVERRUN)
                number += max(int((now - start) / period), 1)
                continue
            try:
                samples = await self._read_samples()
            except DisconnectedError as error:
                self._skip_period("disconnected", f"{error}.")
            else:
                await self._run_period(Tick(number, start + offset, segment), samples, start)
            number += 1

    async def _follow_plant_time(self, period_count: float, is_done: Callable[[], bool]) -> None:
        clock, period = self._clock, self.period
        last: Tick | None = None
        interval, count = _POLL_INTERVALS[0], 0
        while count < period_count and not is_done():
            start = clock.get_monotonic_time()
            try:
                *samples, time = await self._read_samples()
                if not (isinstance(time.value, int | float) and 0 <= time.value < _MAX_PLANT_TIME):
                    cause = time.status or repr(time.value)
                    raise DisconnectedError(f"plant_time is {cause}, not seconds since 1970")
            except DisconnectedError as error:
                self._skip_period("disconnected", f"{error}.")
                count += 1
                await clock.sleep_until(start + min(period, 1))
                continue
            steps = math.floor((time.value - last.time) / period + _TIME_TOLERANCE) if last else 1
            if steps == 0:
                await clock.sleep_until(clock.get_monotonic_time() + interval)
                interval = min(2 * interval, _POLL_INTERVALS[1])
                continue
            if last is None:
                last = Tick(0, time.value, 0)
            elif steps < 0:  # The simulator has restarted. The gap in numbers resets the history.
                last = Tick(last.number + 1000, time.value, last.segment + 1)
            else:
                last = Tick(last.number + steps, last.time + steps * period, last.segment)
            await self._run_period(last, samples, start)
            interval, count = _POLL_INTERVALS[0], count + 1

    async def _read_samples(self) -> list[Sample]:
        """Return the samples of each sound loop's `read_nodes`, and then that of `plant_time`."""
        await self._connection.ensure_open()
        await self._bind_nodes()
        nodes = [node for loop in self._writers for node in loop.read_nodes]
        nodes += [self._time_node] if self._time_node else []
        return await self._connection.read(nodes) if nodes else []

    async def _bind_nodes(self) -> None:
        session, now = self._connection.session_count, self._clock.get_monotonic_time()
        if session != self._bound_session:
            self._bound_session, self._writers, self._binding_errors = session, {}, {}
        for loop in self.loops:
            is_deferred = loop in self._binding_errors and now < self._next_rebind_time
            if loop in self._writers or is_deferred:
                continue
            try:
                self._writers[loop] = await NodeWriter.bind(loop, self._connection)
                self._binding_errors.pop(loop, None)
            except InputError as error:
                self._binding_errors[loop] = str(error)
        if now >= self._next_rebind_time:
            self._next_rebind_time = now + _REBIND_INTERVAL

    async def _run_period(self, tick: Tick, samples: list[Sample], start: float) -> None:
        deadline = start + self.period
        if self._clock.get_monotonic_time() >= deadline:
            self._skip_period(*_OVERRUN)
            return
        for loop, message in self._binding_errors.items():
            loop.skip_period("error", message)
        remaining_samples, outputs = iter(samples), {}
        for loop in self._writers:
            loop_samples = [*itertools.islice(remaining_samples, len(loop.read_nodes))]
            try:
                outputs[loop] = loop.begin_period(tick, loop_samples)
            except Exception as error:
                _report_defect(loop, error)
        faults = await self._write_outputs({x: y for x, y in outputs.items() if y}, deadline)
        delay = self._clock.get_monotonic_time() - start
        for loop in outputs:
            self._observe_delay(delay)
            try:
                loop.end_period(faults.get(loop))
            except Exception as error:
                _report_defect(loop, error)

    async def _write_outputs(
        self, outputs: dict[Loop, list[float]], deadline: float
    ) -> dict[Loop, tuple[State, str]]:
        """Write the outputs, and then the heartbeats. Return the faults, by loop."""
        faults: dict[Loop, tuple[State, str]] = {}
        for is_heartbeat in (False, True):
            writers = {x: y for x in outputs if x not in faults and (y := self._writers[x])}
            if not writers:
                break
            if self._clock.get_monotonic_time() >= deadline:
                return faults | dict.fromkeys(writers, _OVERRUN)
            items = [
                (loop, item)
                for loop, writer in writers.items()
                for item in (
                    [writer.encode_next_heartbeat()]
                    if is_heartbeat
                    else writer.encode_outputs(outputs[loop])
                )
            ]
            try:
                codes = await self._connection.write([item for _, item in items])
            except DisconnectedError as error:
                fault: tuple[State, str] = "disconnected", f"{error}."
                return faults | dict.fromkeys(writers, fault)
            for (loop, (node, _)), code in zip(items, codes, strict=True):
                if code:
                    faults[loop] = "error", f"Writing {node} failed with {code}."
        return faults

    def _skip_period(self, state: State, cause: str) -> None:
        for loop in self.loops:
            loop.skip_period(state, cause)


def _report_defect(loop: Loop, error: Exception) -> None:
    """Take `loop` off the plant after an unexpected exception, which must not stop the others."""
    if loop.state != "error":
        logger.exception("The controller %s raised an exception.", loop.name)
    loop.skip_period("error", f"{type(error).__name__}: {error}")
