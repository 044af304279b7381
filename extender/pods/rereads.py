"""Reads objects afresh for a pod, when the cache seems to trail kube-scheduler's."""

import asyncio
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from extender.engine.budget import AT_ONCE, QUICK, Awaited
from extender.engine.signals import Topic
from extender.kube.client import REQUEST_TIMEOUT, ApiError
from extender.kube.faults import describe
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.rules import Rule

REMEMBERED = 100_000
KEPT_FOR = 60.0
"""A parked pod may stand in kube-scheduler's queue for a while."""


UNSEEN: Rule[Any] = Rule(
    "unseen",
    requires="The pod's claims and their PersistentVolumes have been seen",
    waits_for="its claim or PersistentVolume to exist",
    remedy="create it",
)


@dataclass(slots=True)
class Reread:
    """One pod's reads, from its first call until it has an answer."""

    awaited: Awaited
    confirmed: set[Topic] = field(default_factory=set)
    task: asyncio.Task[None] | None = None
    failure: str = ""


class Rereads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_pod: TTLCache[str, Reread] = TTLCache(REMEMBERED, KEPT_FOR, context.clock)

    def outstanding(self, pod: Pod, doubted: Set[Topic]) -> Reread | None:
        """Starts the reads that are missing. None once all of these objects have been read."""
        if not doubted:
            return None
        earlier = self._by_pod.get(pod.uid)
        if earlier and (earlier.task or earlier.failure):
            return earlier
        confirmed = earlier.confirmed if earlier else set()
        if not (missing := doubted - confirmed):
            return None
        now = self._context.clock()
        awaited = Awaited(("reread", pod.uid), now + AT_ONCE, free_until=now + QUICK)
        reread = self._by_pod[pod.uid] = Reread(awaited, confirmed)
        reread.task = asyncio.create_task(self._read(reread, missing))
        return reread

    def forget(self, pod: Pod) -> None:
        """What was read has been used, or has failed. The next attempt reads again."""
        if pod.uid in self._by_pod:  # Seldom, and pop alone would read the clock for every pod.
            self._by_pod.pop(pod.uid, None)

    async def _read(self, reread: Reread, references: Set[Topic]) -> None:
        try:
            await self._context.cache.refresh(references, REQUEST_TIMEOUT)
            reread.confirmed |= references
        except Exception as error:
            reread.failure = str(error) if isinstance(error, ApiError) else describe(error)
        reread.task = None
        self._context.signals.emit(reread.awaited.topic)
