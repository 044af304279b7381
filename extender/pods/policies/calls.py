"""Puts questions in the background, and remembers their answers and who keeps failing."""

import asyncio
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
import numpy as np
import structlog
from cachetools import TTLCache
from numpy.typing import NDArray
from prometheus_client import Counter

from extender.engine.nodes import Mask
from extender.engine.signals import Topic
from extender.pods.context import Context
from extender.pods.policies.channels import Channels, describe
from extender.pods.policies.questions import Question, Undecodable

log = structlog.get_logger()

T = TypeVar("T")

ANSWER_LIFE = 3.0
"""From when a verb first uses it."""
UNUSED_ANSWER_LIFE = 60.0
"""A woken pod may stand in kube-scheduler's queue for a while."""
REMEMBERED_COSTS = 2_000_000
FAILURES_BEFORE_REST = 3
REST = 5.0
CALLS_PER_SERVER = 64


def answer_to(question: Question[Any]) -> Topic:
    return ("answer", str(hash(question)))


@dataclass(slots=True)
class Call(Generic[T]):
    positions: NDArray[np.intp]
    """The nodes asked about."""
    expires: float = math.inf
    answer: T | None = None
    failure: str = ""

    @property
    def pending(self) -> bool:
        return self.answer is None and not self.failure


@dataclass(slots=True)
class _Server:
    slots: asyncio.Semaphore
    slow: bool = False
    """Its last call outlasted the budget, so filter does not wait for the next."""


@dataclass(slots=True)
class _Failures:
    count: int
    cause: str
    resting_until: float


class Caller:
    def __init__(self, context: Context, channels: Channels) -> None:
        self._context = context
        self._channels = channels
        longest = context.options.call_timeout + UNUSED_ANSWER_LIFE
        self._calls: TTLCache[Question[Any], list[Call[Any]]] = TTLCache(
            REMEMBERED_COSTS,
            longest,
            context.clock,
            getsizeof=lambda calls: 100 + sum(len(call.positions) for call in calls),
        )
        self._servers: TTLCache[str, _Server] = TTLCache(10_000, longest, context.clock)
        self._failures: TTLCache[Hashable, _Failures] = TTLCache(10_000, longest, context.clock)
        self.tasks: set[asyncio.Task[None]] = set()
        self._count = Counter(
            "extender_provider_calls",
            "Calls for costs and underlay paths, by result.",
            ["result"],
            registry=context.metrics,
        )

    def calls(self, question: Question[T]) -> list[Call[T]]:
        """Those under way and those whose outcome is still good, oldest first."""
        now = self._context.clock()
        return [call for call in self._calls.get(question, ()) if call.expires > now]

    def resting(self, question: Question[Any]) -> str:
        """The last failure, while such questions are not being put."""
        failures = self._failures.get(question.subject)
        return failures.cause if failures and failures.resting_until > self._context.clock() else ""

    def use(self, call: Call[Any]) -> None:
        if not call.pending:
            call.expires = min(call.expires, self._context.clock() + ANSWER_LIFE)

    def ask(self, question: Question[Any], nodes: Mask) -> bool:
        """Make sure that the nodes are being asked about. Returns whether to wait a moment."""
        server = self._servers.get(question.address) or _Server(asyncio.Semaphore(CALLS_PER_SERVER))
        self._servers[question.address] = server
        calls = self.calls(question)
        unasked = nodes.copy()
        for call in calls:
            unasked[call.positions] = False
        if unasked.any():
            call = Call(np.flatnonzero(nodes))
            self._calls[question] = [*calls[-3:], call]
            names = [self._context.index.names[at] for at in call.positions.tolist()]
            task = asyncio.create_task(self._put(question, call, names, server))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        return not server.slow

    async def _put(
        self, question: Question[T], call: Call[T], nodes: Sequence[str], server: _Server
    ) -> None:
        options, loop = self._context.options, asyncio.get_running_loop()
        started = loop.time()
        # A little early, so that it is set by the time that filter gives up.
        overdue = loop.call_later(options.provider_budget * 0.9, setattr, server, "slow", True)
        try:
            async with asyncio.timeout(options.call_timeout), server.slots:
                channel = self._channels.to(question.address)
                call.answer = await question.put(channel, nodes, options.call_timeout)
        except grpc.aio.AioRpcError as error:
            call.failure = describe(error)
        except TimeoutError:
            call.failure = "no answer within callTimeout"
        except Undecodable:
            call.failure = "its reply cannot be decoded"
        finally:
            overdue.cancel()
        server.slow = loop.time() - started >= options.provider_budget * 0.9
        now = self._context.clock()
        call.expires = now + (ANSWER_LIFE if call.failure else UNUSED_ANSWER_LIFE)
        self._note_outcome(question, call.failure, now)
        self._context.signals.emit(answer_to(question))

    def _note_outcome(self, question: Question[Any], failure: str, now: float) -> None:
        self._count.labels("failure" if failure else "answer").inc()
        earlier = self._failures.pop(question.subject, None)
        if failure:
            log.warning("a call failed", server=question.address, error=failure)
            count = 1 + (earlier.count if earlier else 0)
            rest = REST if count >= FAILURES_BEFORE_REST else 0
            self._failures[question.subject] = _Failures(count, failure, now + rest)
