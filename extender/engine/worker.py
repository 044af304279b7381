"""Takes what is due from a requeue map, and makes each entry's write at a limited rate."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from extender.engine.pacing import TokenBucket
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.signals import Clock, pause_until

T = TypeVar("T")

Write = Callable[[], Awaitable[None]]

MAX_IN_FLIGHT = 64
MAX_IN_FLIGHT_PER_TENANT = 16
TENANT_PAUSE = 1.0
REST = 0.5
"""How often it looks again while it may not act."""


class Job(Protocol[T]):
    def attempt(self, entry: Entry[T], cause: Cause) -> Write | None:
        """The write that the entry needs, if any."""

    def tenant(self, item: T) -> str: ...

    def failed(self, item: T, error: Exception) -> None:
        """The attempt or its write raised this. The entry is due again after a pause."""


class Worker(Generic[T]):
    """Neither an entry's failure nor its slow write holds up the others."""

    def __init__(
        self,
        queue: RequeueMap[T],
        job: Job[T],
        bucket: TokenBucket,
        clock: Clock,
        *,
        may_act: Callable[[], bool] = lambda: True,
        max_in_flight: int = MAX_IN_FLIGHT,
        gap: float = 0,
    ) -> None:
        """`gap` is how long a write gets to end before the next entry is looked at."""
        self._queue = queue
        self._job = job
        self._bucket = bucket
        self._clock = clock
        self._may_act = may_act
        self._max_in_flight = max_in_flight
        self._gap = gap
        self._writes: dict[str, asyncio.Task[None]] = {}
        self._writes_of: Counter[str] = Counter()
        self._due_again: dict[str, Cause] = {}
        self._latest = ("", -math.inf)
        self.work = queue.work
        """Set when `step` may have more to do."""

    async def run(self) -> None:
        try:
            while True:
                self.work.clear()
                await pause_until(self.work, self.step())
        finally:
            for write in self._writes.values():
                write.cancel()

    def step(self) -> float:
        """Deal with one due entry. Returns how long there will be nothing to do."""
        if not self._may_act():
            return REST
        if len(self._writes) >= self._max_in_flight:
            return math.inf
        uid, gap_ends = self._latest
        gap = gap_ends - self._clock() if uid in self._writes else 0
        if delay := max(self._bucket.delay(), gap):
            return delay
        if not (due := self._queue.pop()):
            return self._queue.next_alarm()
        entry, cause = due
        tenant = self._job.tenant(entry.item)
        if entry.uid in self._writes:
            self._due_again[entry.uid] = max(cause, self._due_again.get(entry.uid, cause))
        elif self._writes_of[tenant] >= MAX_IN_FLIGHT_PER_TENANT:
            self._queue.postpone(entry, cause, TENANT_PAUSE)
        else:
            self._begin(entry, cause, tenant)
        return 0

    async def drain(self) -> None:
        """Wait for the writes in flight."""
        if self._writes:
            await asyncio.wait(self._writes.values())

    def _begin(self, entry: Entry[T], cause: Cause, tenant: str) -> None:
        try:
            write = self._job.attempt(entry, cause)
        except Exception as error:
            self._fail(entry, cause, error)
            return
        if not write:
            self._queue.yield_turn(entry)
            return
        self._bucket.take()
        self._latest = entry.uid, self._clock() + self._gap
        self._writes_of[tenant] += 1
        self._writes[entry.uid] = asyncio.create_task(self._write(write, entry, cause, tenant))

    async def _write(self, write: Write, entry: Entry[T], cause: Cause, tenant: str) -> None:
        try:
            await write()
            entry.failures = 0
        except Exception as error:
            self._fail(entry, cause, error)
        finally:
            del self._writes[entry.uid]
            self._writes_of -= Counter([tenant])
            if again := self._due_again.pop(entry.uid, None):
                self._queue.make_due(entry.uid, again)
            self.work.set()

    def _fail(self, entry: Entry[T], cause: Cause, error: Exception) -> None:
        self._queue.failed(entry, cause)
        self._job.failed(entry.item, error)
