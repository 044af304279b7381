"""Reads objects afresh for a pod, when the cache seems to trail kube-scheduler's."""

import asyncio
from collections.abc import Set
from dataclasses import dataclass, field

from extender.engine.budget import BURST_SECONDS, REFUSAL_COST, Awaited
from extender.engine.signals import Topic
from extender.kube.client import REQUEST_TIMEOUT, ApiError
from extender.kube.faults import describe
from extender.pods.framework.context import Context


@dataclass(slots=True)
class Reread:
    """One pod's reads, from its first call until it has an answer."""

    awaited: Awaited
    confirmed: set[Topic] = field(default_factory=set)
    task: asyncio.Task[None] | None = None
    failure: str = ""

    @property
    def outstanding(self) -> bool:
        return bool(self.task or self.failure)


def read_again(
    context: Context, uid: str, earlier: Reread | None, doubted: Set[Topic]
) -> Reread | None:
    """Start reading those of the objects that the pod's earlier reads did not cover."""
    confirmed = earlier.confirmed if earlier else set()
    if (earlier and earlier.outstanding) or not (missing := doubted - confirmed):
        return earlier
    now = context.clock()
    reread = Reread(
        Awaited(("reread", uid), now + BURST_SECONDS, free_until=now + REFUSAL_COST), confirmed
    )
    reread.task = asyncio.create_task(_read(context, reread, missing))
    return reread


async def _read(context: Context, reread: Reread, references: Set[Topic]) -> None:
    try:
        await context.cache.refresh(references, REQUEST_TIMEOUT)
        reread.confirmed |= references
    except Exception as error:
        reread.failure = str(error) if isinstance(error, ApiError) else describe(error)
    reread.task = None
    context.signals.emit(reread.awaited.topic)
