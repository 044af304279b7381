"""Spreads a long piece of work out, since it shares the event loop with kube-scheduler's calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from extender.engine.signals import Clock

T = TypeVar("T")

SLICE_SECONDS = 0.002
REST_PER_WORK = 9
"""So the work gets a tenth of the time."""
LONGEST_WAIT = 1.0


class Pacer:
    def __init__(
        self, clock: Clock, sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    ) -> None:
        self._clock = clock
        self._sleep = sleep
        self._began = clock()

    async def rest_if_due(self) -> None:
        """The stores may change meanwhile, and nodes may get other positions in the index."""
        if (worked := self._clock() - self._began) >= SLICE_SECONDS:
            await self._sleep(worked * REST_PER_WORK)
            self._began = self._clock()

    async def wait_for(self, other_work: asyncio.Task[None]) -> None:
        """For LONGEST_WAIT at most, which does not count as work."""
        await asyncio.wait([other_work], timeout=LONGEST_WAIT)
        self._began = self._clock()

    async def batches(self, items: Sequence[T], size: int = 100) -> AsyncIterator[Sequence[T]]:
        """For items that take microseconds each."""
        for first in range(0, len(items), size):
            await self.rest_if_due()
            yield items[first : first + size]
        await self.rest_if_due()
