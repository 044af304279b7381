"""Work whose size a tenant chooses, such as a scan of its pods for a new selector.

A little is free. More draws on the budget for waiting, and the rest is done between the verbs
while the pod is parked.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from extender.engine.budget import FREE_WAIT, WaitBudget
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked, Rule
from extender.engine.signals import Signals, Topic
from extender.kube.fair_queue import FairQueue

Steps = Iterator[int]
"""Yields the size of each step before it is taken. A unit is about one match of a label."""

FREE_WORK = 2000
MOST_WORK = 10_000
"""For one decision, in work that cannot be put off."""
INLINE_SHARE = 0.1
"""Of what is left of the budget: nothing else is served while a task runs."""
SLICE = 2000
REST_PER_WORK = 4
"""Between the verbs, tasks get a fifth of the time."""
BACKLOG_PER_NAMESPACE = 100
BACKLOG = 2000


LIMIT: Rule[Any] = Rule(
    "limit",
    requires="The pod, and the work of judging it, are within the limits",
    waits_for="a pod within the limits",
    remedy="see the limits in docs/reference.md",
    pod_at_fault=True,
)
BUSY: Rule[Any] = Rule(
    "busy",
    requires="Long annotations are parsed, and new selectors are matched",
    waits_for="the extender to finish reading",
    remedy="nothing",
)


@dataclass(slots=True)
class _Task:
    topic: Topic
    tenant: str
    steps: Steps
    next_size: int | None = 0
    """None once it is done."""

    def advance(self) -> None:
        self.next_size = None  # A step that raises ends it.
        self.next_size = next(self.steps, None)


class DeferredWork:
    def __init__(self, budget: WaitBudget, signals: Signals) -> None:
        self._budget = budget
        self._signals = signals
        self._queue = FairQueue[_Task](BACKLOG_PER_NAMESPACE, BACKLOG)
        self._queued: set[Topic] = set()
        self._failures: dict[Topic, Exception] = {}
        self.runner: asyncio.Task[None] | None = None

    def begin(self, topic: Topic, tenant: str, steps: Steps, free: int) -> int | None:
        """How much of `free` is left, or None if the task is not done.

        Raises what a step raises, or what one raised between the verbs.
        """
        if failure := self._failures.pop(topic, None):
            raise failure
        if topic in self._queued:
            return None
        task, clock = _Task(topic, tenant, steps), self._budget.clock
        while task.next_size is not None and task.next_size <= free:
            free -= task.next_size
            task.advance()
        if task.next_size is not None and (left := self._budget.left()) >= FREE_WAIT:
            began, limit = clock(), left * INLINE_SHARE
            while task.next_size is not None and clock() - began < limit:
                task.advance()
            self._budget.spend(clock() - began)
        if task.next_size is None:
            return free
        if self._queue.put(tenant, task):
            self._queued.add(topic)
            if not self.runner or self.runner.done():
                self.runner = asyncio.create_task(self._work_off())
        return None

    async def _work_off(self) -> None:
        clock = self._budget.clock
        while self._queue:
            task, began, done = self._queue.pop(), clock(), 0
            try:
                while task.next_size is not None and done < SLICE:
                    done += task.next_size + 1
                    task.advance()
            except Exception as error:
                self._failures[task.topic] = error
            if task.next_size is None:
                self._queued.remove(task.topic)
                self._signals.emit(task.topic)
            else:
                self._queue.put(task.tenant, task)
            await asyncio.sleep((clock() - began) * REST_PER_WORK)


class WorkLimit:
    """The work that one plugin may still do for one decision."""

    limited = True

    def __init__(self, deferred: DeferredWork, result: PluginResult, tenant: str) -> None:
        self._deferred = deferred
        self.result = result
        self._tenant = tenant
        self._free = FREE_WORK
        self._left = MOST_WORK

    def spend(self, size: int, what: str) -> None:
        """For work that each decision repeats. Raises Blocked."""
        self._left -= size
        if self._left < 0:
            why = f"node(s) refused: it has too many {what} to judge (over {MOST_WORK:,} terms)"
            raise Blocked(LIMIT.refusal(why))

    def finish(self, topic: Topic, what: str, steps: Callable[[], Steps]) -> None:
        """For work whose result the steps keep. Raises Blocked until it is done."""
        free = self._deferred.begin(topic, self._tenant, steps(), self._free)
        if free is None:
            self.result.depends_on.add(topic)
            self.result.retry_on_timer = True  # The backlog may have had no room for it.
            why = f"node(s) cannot take the pod yet: the extender is still {what}"
            raise Blocked(BUSY.refusal(why), provisional=True)
        self._free = free


class NoWorkLimit(WorkLimit):
    """For a command, which keeps no other pod waiting: all work is done at once."""

    limited = False

    def __init__(self) -> None:
        self.result = PluginResult()

    def spend(self, size: int, what: str) -> None:
        pass

    def finish(self, topic: Topic, what: str, steps: Callable[[], Steps]) -> None:
        for _ in steps():
            pass
