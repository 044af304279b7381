"""Work whose size a tenant chooses, such as a scan of its pods for a new selector.

A little is free. More draws on the budget for waiting, and the rest is done between the verbs
while the pod is parked.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from extender.engine.patience import BRIEF, Patience
from extender.engine.plugins import Assessment, Refusal
from extender.engine.signals import Signals, Topic
from extender.kube.fair_queue import FairQueue
from extender.pods.plugin import Blocked

Steps = Iterator[int]
"""Yields the size of each step before it is taken. A unit is about one match of a label."""

FREE_WORK = 2000
MOST_WORK = 10_000
"""For one decision, in work that cannot be put off."""
INLINE_SHARE = 0.1
"""Of what is left of the budget: nothing else is served while a chore runs."""
SLICE = 2000
REST_PER_WORK = 4
"""Between the verbs, chores get a fifth of the time."""
BACKLOG_PER_NAMESPACE = 100
BACKLOG = 2000


@dataclass(slots=True)
class _Chore:
    topic: Topic
    tenant: str
    steps: Steps
    next_size: int | None = 0
    """None once it is done."""

    def advance(self) -> None:
        self.next_size = None  # A step that raises ends it.
        self.next_size = next(self.steps, None)


class Chores:
    def __init__(self, patience: Patience, signals: Signals) -> None:
        self._patience = patience
        self._signals = signals
        self._queue = FairQueue[_Chore](BACKLOG_PER_NAMESPACE, BACKLOG)
        self._queued: set[Topic] = set()
        self._failures: dict[Topic, Exception] = {}
        self.task: asyncio.Task[None] | None = None

    def begin(self, topic: Topic, tenant: str, steps: Steps, free: int) -> int | None:
        """How much of `free` is left, or None if the chore is not done.

        Raises what a step raises, or what one raised between the verbs.
        """
        if failure := self._failures.pop(topic, None):
            raise failure
        if topic in self._queued:
            return None
        chore, clock = _Chore(topic, tenant, steps), self._patience.clock
        while chore.next_size is not None and chore.next_size <= free:
            free -= chore.next_size
            chore.advance()
        if chore.next_size is not None and (left := self._patience.left()) >= BRIEF:
            began, limit = clock(), left * INLINE_SHARE
            while chore.next_size is not None and clock() - began < limit:
                chore.advance()
            self._patience.spend(clock() - began)
        if chore.next_size is None:
            return free
        if self._queue.put(tenant, chore):
            self._queued.add(topic)
            if not self.task or self.task.done():
                self.task = asyncio.create_task(self._work_off())
        return None

    async def _work_off(self) -> None:
        clock = self._patience.clock
        while self._queue:
            chore, began, done = self._queue.pop(), clock(), 0
            try:
                while chore.next_size is not None and done < SLICE:
                    done += chore.next_size + 1
                    chore.advance()
            except Exception as error:
                self._failures[chore.topic] = error
            if chore.next_size is None:
                self._queued.remove(chore.topic)
                self._signals.emit(chore.topic)
            else:
                self._queue.put(chore.tenant, chore)
            await asyncio.sleep((clock() - began) * REST_PER_WORK)


class Effort:
    """What one assessment may still do."""

    def __init__(self, chores: Chores, assessment: Assessment, tenant: str) -> None:
        self._chores = chores
        self.assessment = assessment
        self._tenant = tenant
        self._free = FREE_WORK
        self._left = MOST_WORK

    def spend(self, size: int, what: str) -> None:
        """For work that each decision repeats. Raises Blocked."""
        self._left -= size
        if self._left < 0:
            why = f"node(s) refused: it has too many {what} to judge (over {MOST_WORK:,} terms)"
            raise Blocked(Refusal("limit", why))

    def finish(self, topic: Topic, what: str, steps: Callable[[], Steps]) -> None:
        """For work whose result the steps keep. Raises Blocked until it is done."""
        free = self._chores.begin(topic, self._tenant, steps(), self._free)
        if free is None:
            self.assessment.depends_on.add(topic)
            self.assessment.retry_on_timer = True  # The backlog may have had no room for it.
            why = f"node(s) cannot take the pod yet: the extender is still {what}"
            raise Blocked(Refusal("busy", why), provisional=True)
        self._free = free
