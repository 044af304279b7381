"""Sends questions in the background, and remembers their answers and who keeps failing."""

import asyncio
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import structlog
from cachetools import TTLCache
from numpy.typing import NDArray

from extender.engine.budget import REFUSAL_COST, Awaited
from extender.engine.nodes import Column, Mask
from extender.engine.plugins import Refusal
from extender.engine.signals import Topic
from extender.kube import faults
from extender.pods.framework.context import Context
from extender.pods.policies.channels import CallError, Channels
from extender.pods.policies.questions import Question

log = structlog.get_logger()

T = TypeVar("T")

ANSWER_LIFE = 3.0
"""From when a verb first gives a final answer with it."""
UNUSED_ANSWER_LIFE = 60.0
"""A woken pod may stand in kube-scheduler's queue for a while."""
REFUSAL_LIFE = 900.0
"""Seconds for which a refusal stands while its provider is asked again."""
REMEMBERED_COSTS = 4_000_000
REMEMBERED_PER_NAMESPACE = 1_000_000
"""Beyond these, no more is asked: dropping an answer before its pod's retry would get nowhere."""
FAILURES_TO_OPEN = 3
OPEN_FOR = 5.0
"""After so many failures in a row, a rule is not asked in that namespace for so many seconds."""
CALLS_PER_SERVER = 64
CALLS_PER_NAMESPACE = 32
"""To one server, so that one tenant's backlog does not stand before another's calls."""
SWEEP_INTERVAL = 1.0


def answer_to(question: Question[Any]) -> Topic:
    return ("answer", str(hash(question)))


@dataclass(slots=True)
class Call(Generic[T]):
    positions: NDArray[np.intp]
    """The nodes asked about."""
    started: float
    expires: float = math.inf
    answer: T | None = None
    failure: str = ""

    @property
    def pending(self) -> bool:
        return self.answer is None and not self.failure


@dataclass(slots=True)
class _Failures:
    count: int
    cause: str
    open_until: float


class Caller:
    def __init__(self, context: Context, channels: Channels) -> None:
        self._context = context
        self._channels = channels
        longest = context.options.call_timeout + UNUSED_ANSWER_LIFE
        self._calls: dict[Question[Any], list[Call[Any]]] = {}
        self._load: Counter[str] = Counter()
        """The size of those calls, by namespace."""
        self._asked_about = Column(context.index, np.int64)
        """Counts those calls by node, so that no node's position is reused while one has it."""
        self._slots: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._latencies: TTLCache[tuple[str, str], float] = TTLCache(10_000, longest, context.clock)
        """Of the last call, by server and namespace."""
        self._failures: TTLCache[Hashable, _Failures] = TTLCache(10_000, longest, context.clock)
        self.refusals: TTLCache[Topic, Refusal] = TTLCache(100_000, REFUSAL_LIFE, context.clock)
        """What each question last led to, if that was the refusal of every node."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._count = context.counter(
            "extender_provider_calls",
            "Calls for costs and underlay paths, by result.",
            result=("answer", "failure"),
        )
        context.deadlines.every(SWEEP_INTERVAL, self._drop_expired)

    def calls(self, question: Question[T]) -> list[Call[T]]:
        """Those under way and those whose outcome is still good, oldest first."""
        now = self._context.clock()
        return [call for call in self._calls.get(question, ()) if call.expires > now]

    def circuit_open(self, question: Question[Any]) -> str:
        """The last failure, while such questions are not being sent."""
        failures = self._failures.get(question.subject)
        return failures.cause if failures and failures.open_until > self._context.clock() else ""

    def use(self, call: Call[Any]) -> None:
        call.expires = min(call.expires, self._context.clock() + ANSWER_LIFE)

    def keep(self, call: Call[Any]) -> None:
        """Its pod comes back once its victims have left."""
        call.expires = max(call.expires, call.started + UNUSED_ANSWER_LIFE)

    def ask(self, question: Question[Any], nodes: Mask) -> Awaited | None:
        """Make sure that the nodes are being asked about. Returns the answer, if it may be soon."""
        calls = self.calls(question)
        unasked = nodes.copy()
        for call in calls:
            unasked[call.positions] = False
        if unasked.any():
            if (
                self._load[question.namespace] >= REMEMBERED_PER_NAMESPACE
                or self._load.total() >= REMEMBERED_COSTS
            ):
                return None
            calls = [*calls[-3:], Call(np.flatnonzero(nodes), self._context.clock())]
            self._remember(question, calls)
            task = asyncio.create_task(self._send(question, calls[-1]))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        started, budget = calls[-1].started, self._context.options.provider_budget
        latency = self._latencies.get((question.address, question.namespace), 0)
        if latency >= budget * 0.9:
            return None
        free = 0 if answer_to(question) in self.refusals else REFUSAL_COST
        return Awaited(answer_to(question), started + budget, started + free, started + latency)

    def _drop_expired(self) -> None:
        now = self._context.clock()
        for question, calls in list(self._calls.items()):
            if any(call.expires <= now for call in calls):
                self._remember(question, self.calls(question))

    def _remember(self, question: Question[Any], calls: list[Call[Any]]) -> None:
        def size(calls: list[Call[Any]]) -> int:
            return sum(100 + len(question.peers) + len(call.positions) for call in calls)

        earlier = self._calls.pop(question, [])
        self._load[question.namespace] += size(calls) - size(earlier)
        for some_calls, change in ((earlier, -1), (calls, +1)):
            for call in some_calls:
                self._asked_about.values[call.positions] += change
        if calls:
            self._calls[question] = calls
        elif not self._load[question.namespace]:
            del self._load[question.namespace]

    async def _send(self, question: Question[T], call: Call[T]) -> None:
        options, loop = self._context.options, asyncio.get_running_loop()
        lane, started = (question.address, question.namespace), loop.time()
        # A little early, so that it is set by the time that filter gives up.
        late = options.provider_budget * 0.9
        overdue = loop.call_later(late, self._latencies.__setitem__, lane, late)
        own_slots = self._slots.setdefault(lane, asyncio.Semaphore(CALLS_PER_NAMESPACE))
        slots = self._slots.setdefault(question.address, asyncio.Semaphore(CALLS_PER_SERVER))
        async with own_slots, slots:
            call.failure = self.circuit_open(question)
            if not call.failure:
                await self._call(question, call)
                self._note_outcome(question, call.failure)
        overdue.cancel()
        self._latencies[lane] = loop.time() - started
        call.expires = self._context.clock() + (ANSWER_LIFE if call.failure else UNUSED_ANSWER_LIFE)
        self._context.signals.emit(answer_to(question))

    async def _call(self, question: Question[T], call: Call[T]) -> None:
        timeout = self._context.options.call_timeout
        try:
            nodes = [self._context.index.names[at] for at in call.positions.tolist()]
            call.answer = await question.send(self._channels.to(question.address), nodes, timeout)
        except CallError as error:
            call.failure = str(error)
        except Exception as error:
            call.failure = faults.describe(error)

    def _note_outcome(self, question: Question[Any], failure: str) -> None:
        self._count.labels("failure" if failure else "answer").inc()
        earlier = self._failures.pop(question.subject, None)
        if failure:
            log.warning("a call failed", server=question.address, error=failure)
            count = 1 + (earlier.count if earlier else 0)
            pause = OPEN_FOR if count >= FAILURES_TO_OPEN else 0
            until = self._context.clock() + pause
            self._failures[question.subject] = _Failures(count, failure, until)
