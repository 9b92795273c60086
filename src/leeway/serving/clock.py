"""The service's source of time, which tests replace."""

import asyncio
import time
from typing import NamedTuple


class Tick(NamedTuple):
    """The start of one period.

    Attributes:
        number: Counts periods, including those that were missed.
        time: Seconds since 1970. Within a segment, exactly one period after the previous number's.
        segment: Rises where the clock was set, so that `time` does not continue.
    """

    number: int
    time: float
    segment: int


class Clock:
    """The system's clocks. Only the monotonic one decides when anything happens."""

    def get_monotonic_time(self) -> float:
        return time.monotonic()

    def get_utc_time(self) -> float:
        return time.time()

    async def sleep_until(self, monotonic_time: float) -> None:
        await asyncio.sleep(monotonic_time - self.get_monotonic_time())
