"""Keeps background work to a small share of the process, with namespaces taking turns at it."""

import asyncio
from collections.abc import Iterator
from weakref import WeakValueDictionary

from extender.engine.signals import Clock

SLICE = 0.001
"""Seconds for which a verb can be kept waiting, but for one long step."""
REST_PER_WORK = 24
"""So all namespaces together get 4% of the time."""
LONGEST_REST = 2.0


class TimeShare:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._turn = asyncio.Lock()
        self._owed = 0.0
        """Work that no rest has made up for yet."""

    async def run(self, steps: Iterator[None]) -> None:
        done = False
        while not done:
            async with self._turn:  # Its waiters are served in order.
                if self._owed >= SLICE:
                    await asyncio.sleep(min(self._owed * REST_PER_WORK, LONGEST_REST))
                    self._owed = 0
                began = self._clock()
                for _ in steps:
                    if self._clock() - began >= SLICE:
                        break
                else:
                    done = True
                self._owed += self._clock() - began


class SharedRate:
    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._turn = asyncio.Lock()
        self._lanes: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def wait(self, namespace: str) -> None:
        """Only one waiter of each namespace stands in the common queue."""
        async with self._lanes.setdefault(namespace, asyncio.Lock()), self._turn:
            await asyncio.sleep(self._interval)
