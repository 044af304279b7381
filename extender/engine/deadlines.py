"""One queue for everything that happens at a moment on the clock."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

from extender.engine.signals import Clock, pause_until

Action = Callable[[], object]

SPARE_ENTRIES = 1000
"""The heap is rebuilt when its cancelled entries outnumber the live ones by this many."""


class Deadlines:
    """Each key has at most one deadline, so setting it again moves it."""

    def __init__(
        self, clock: Clock, guard: Callable[[str], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """`guard` surrounds each action, and can keep its failure from stopping the others."""
        self._clock = clock
        self._guard = guard
        self._live: dict[Hashable, tuple[float, int, Action]] = {}
        self._heap: list[tuple[float, int, Hashable]] = []
        self._serials = itertools.count()
        self._moved_up = asyncio.Event()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._live

    def at(self, key: Hashable, moment: float, action: Action) -> None:
        """An infinite moment cancels the key's deadline."""
        if moment == math.inf:
            self.cancel(key)
            return
        if (earlier := self._live.get(key)) and earlier[0] == moment:
            self._live[key] = moment, earlier[1], action
            return
        if not self._heap or moment < self._heap[0][0]:
            self._moved_up.set()
        serial = next(self._serials)
        self._live[key] = moment, serial, action
        heapq.heappush(self._heap, (moment, serial, key))
        if len(self._heap) > 2 * len(self._live) + SPARE_ENTRIES:
            self._heap = sorted((at, serial, key) for key, (at, serial, _) in self._live.items())

    def after(self, key: Hashable, seconds: float, action: Action) -> None:
        self.at(key, self._clock() + seconds, action)

    def every(self, seconds: float, action: Action) -> None:
        """Run the action as soon as possible, and then at this interval for ever."""

        def repeat() -> None:
            self.after(action, seconds, repeat)
            action()

        self.after(action, 0, repeat)

    def cancel(self, key: Hashable) -> None:
        self._live.pop(key, None)

    def seconds_to_next(self) -> float:
        while self._heap and not self._is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return max(self._heap[0][0] - self._clock(), 0) if self._heap else math.inf

    def run_due(self) -> None:
        """In order. A deadline that an action sets waits for the next call, even if it is due."""
        now, due = self._clock(), []
        while self._heap and self._heap[0][0] <= now:
            due.append(heapq.heappop(self._heap))
        for entry in due:
            if self._is_live(entry):
                _, _, action = self._live.pop(entry[2])
                with self._guard("a timer"):
                    action()

    async def run(self) -> None:
        while True:
            self.run_due()
            self._moved_up.clear()
            await pause_until(self._moved_up, self.seconds_to_next())

    def _is_live(self, entry: tuple[float, int, Hashable]) -> bool:
        live = self._live.get(entry[2])
        return live is not None and live[1] == entry[1]
