"""Refused workloads, what each waits for, and which to look at next."""

import asyncio
import enum
import heapq
import itertools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from extender.engine.deadlines import Deadlines
from extender.engine.groups import Groups
from extender.engine.pacing import Backoff
from extender.engine.signals import Clock, Topic

T = TypeVar("T")

AFTER_FAILED_WAKE = Backoff(first=0.2, last=30)
FAILURES_BEFORE_LAST = 2
"""After so many, an entry goes behind those whose writes may get through."""


class Cause(enum.IntEnum):
    """Why an entry is due. Where several apply, the highest stands for all."""

    CHANGE = 1
    TIMER = 2


@dataclass(slots=True)
class Entry(Generic[T]):
    uid: str
    item: T
    priority: int
    arrival: int
    topics: Set[Topic] = frozenset()
    due: Cause | None = None
    tries: int = 0
    """Timer wake-ups so far."""
    gave_up: bool = False
    failures: int = 0
    """Failed attempts at the current wake-up."""
    round: int = 0
    """The first in which it may be taken."""


class RequeueMap(Generic[T]):
    """An entry is due once, however many causes fire. Higher priority, then older, goes first.

    But one that was dequeued and needed no write waits for the others that are due. Otherwise a
    crowd that each change makes due again would keep all below it from their turn.
    """

    def __init__(
        self, backoff: Backoff, capacity: int, clock: Clock, on_give_up: Callable[[Entry[T]], None]
    ) -> None:
        self._backoff = backoff
        self._capacity = capacity
        self._on_give_up = on_give_up
        self._entries: dict[str, Entry[T]] = {}
        self._by_priority: Groups[int, str, None] = Groups()
        self._by_topic: Groups[Topic, str, None] = Groups()
        self._arrivals = itertools.count()
        # Topics are only noted as they change, so that a storm of changes costs one pass.
        self._changed: set[Topic] = set()
        self._queue: list[tuple[int, bool, int, int, str]] = []
        self._round = 0
        self._timers = Deadlines(clock)
        self._retries = Deadlines(clock)
        self.work = asyncio.Event()
        """Set when `pop` or `next_alarm` may have a new answer."""

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry[T]]:
        return iter(self._entries.values())

    def get(self, uid: str) -> Entry[T] | None:
        return self._entries.get(uid)

    def record(self, uid: str, item: T, priority: int, topics: Set[Topic], timed: bool) -> bool:
        """Note a refusal. A repeated one is not a retry, and leaves the timer as it is.

        When the map is full, the newest entry of the lowest priority is left out. Returns False
        if that happened, to this entry or another.
        """
        entry = self._entries.get(uid)
        if not entry:
            entry = self._entries[uid] = Entry(uid, item, priority, next(self._arrivals))
            self._by_priority.put(priority, uid, None)
        entry.item = item
        self.watch(entry, topics)
        if not timed:
            self._timers.cancel(uid)
        elif self._backoff.exhausted(entry.tries):
            if entry.due is not Cause.TIMER:  # Else the last try is still to be made.
                self._give_up(entry)
        elif uid not in self._timers:
            self._start_timer(entry)
        if len(self._entries) <= self._capacity:
            return True
        self.forget(next(reversed(self._by_priority[min(self._by_priority)])))
        return False

    def watch(self, entry: Entry[T], topics: Set[Topic]) -> None:
        """Replace what an entry waits for."""
        for topic in entry.topics - topics:
            self._by_topic.drop(topic, entry.uid)
        for topic in topics - entry.topics:
            self._by_topic.put(topic, entry.uid, None)
        entry.topics = topics

    def forget(self, uid: str) -> None:
        if entry := self._entries.pop(uid, None):
            self.watch(entry, frozenset())
            self._timers.cancel(uid)
            self._retries.cancel(uid)
            self._by_priority.drop(entry.priority, uid)

    def notify(self, topic: Topic) -> bool:
        """Note a change, and say whether anything waits for it."""
        if awaited := topic in self._by_topic:
            self._changed.add(topic)
            self.work.set()
        return awaited

    def make_due(self, uid: str, cause: Cause) -> None:
        if entry := self._entries.get(uid):
            if not entry.due and uid not in self._retries:
                self._enqueue(entry)
            entry.due = max(entry.due or cause, cause)
            self.work.set()

    def failed(self, entry: Entry[T], cause: Cause) -> None:
        """The wake-up did not get through: it is due again after a pause."""
        self.postpone(entry, cause, AFTER_FAILED_WAKE.delay(entry.failures))
        entry.failures += 1

    def postpone(self, entry: Entry[T], cause: Cause, seconds: float) -> None:
        if self._entries.get(entry.uid) is entry:
            self._retries.after(entry.uid, seconds, partial(self._enqueue, entry))
            self.make_due(entry.uid, cause)

    def yield_turn(self, entry: Entry[T]) -> None:
        """Put an entry that was dequeued but needed no write behind the others that are due."""
        entry.round = self._round + 1

    def pop(self) -> tuple[Entry[T], Cause] | None:
        """The next entry that is due. It stays in the map."""
        self._collect()
        while self._queue:
            self._round, _, _, arrival, uid = heapq.heappop(self._queue)
            entry = self._entries.get(uid)
            if entry and entry.arrival == arrival and entry.due and uid not in self._retries:
                cause, entry.due = entry.due, None
                return entry, cause
        self._round += 1
        return None

    def next_alarm(self) -> float:
        """Seconds until time alone makes an entry due; infinite if it never will."""
        return min(self._timers.seconds_to_next(), self._retries.seconds_to_next())

    def _collect(self) -> None:
        while self._changed:
            for uid in self._by_topic[self._changed.pop()]:
                self.make_due(uid, Cause.CHANGE)
        self._retries.run_due()
        self._timers.run_due()

    def _on_timer(self, entry: Entry[T]) -> None:
        if entry.due is Cause.TIMER:  # The last try has not gone out yet, so this is none.
            self._start_timer(entry)
        elif self._backoff.exhausted(entry.tries):
            self._give_up(entry)
        else:
            entry.tries += 1
            self.make_due(entry.uid, Cause.TIMER)
            self._start_timer(entry)

    def _enqueue(self, entry: Entry[T]) -> None:
        failing = entry.failures >= FAILURES_BEFORE_LAST
        turn = max(entry.round, self._round), failing, -entry.priority, entry.arrival
        heapq.heappush(self._queue, (*turn, entry.uid))

    def _start_timer(self, entry: Entry[T]) -> None:
        delay = self._backoff.delay(entry.tries)
        self._timers.after(entry.uid, delay, partial(self._on_timer, entry))
        self.work.set()

    def _give_up(self, entry: Entry[T]) -> None:
        self._timers.cancel(entry.uid)
        if not entry.gave_up:
            entry.gave_up = True
            self._on_give_up(entry)
