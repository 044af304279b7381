"""Where the objects that a selector matches are, kept current so that a verb scans nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

from extender.engine.rules import Blocked
from extender.engine.signals import Clock, Signals, Topic
from extender.kube.selectors import Selector
from extender.pods.cluster.deferred import LIMIT, Steps, WorkLimit

MOST_TERMS = 4000
"""In one namespace's selectors, since each change to an object is matched against them all."""
IN_USE = 60.0
"""A selector that was used more recently than this does not make way for another."""
# Longer than kube-scheduler's own retry, so a waiting pod's selectors stay tracked.
IDLE_LIMIT = 900.0
STEP = 500
NODES_PER_TERM = 10
"""So many nodes with a match cost as much to handle as one term does to match."""


class Placed(Protocol):
    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def node(self) -> str:
        """Empty if it is nowhere."""


class Query(Protocol):
    @property
    def size(self) -> int:
        """The work of one match."""


Q = TypeVar("Q", bound=Query)
P = TypeVar("P", bound=Placed)


def by_labels(selector: Selector, placed: Placed) -> bool:
    return selector.matches(placed.labels)


@dataclass(slots=True)
class Matches:
    topic: Topic
    """A node has gained or lost its first or second match."""
    last_used: float
    count_on: Counter[str] = field(default_factory=Counter)
    last_joined: float = float("-inf")
    complete: bool = False

    def count(self, node: str, change: int) -> int:
        count = self.count_on[node] = self.count_on[node] + change
        if not count:
            del self.count_on[node]
        return count


class MatchTracker(Generic[Q, P]):
    """Selectors by the namespace that uses them."""

    def __init__(
        self,
        name: str,
        objects: Callable[[str], Iterable[P]],
        selects: Callable[[Q, P], bool],
        signals: Signals,
        clock: Clock,
    ) -> None:
        """`objects` gives those that a namespace's selectors look at."""
        self._selects = selects
        self._signals = signals
        self._clock = clock
        self._name = name
        self._objects = objects
        self._next_sweep = 0.0
        self._terms: Counter[str] = Counter()
        self.tracked: dict[str, dict[Q, Matches]] = {}
        """The least recently used come first."""

    def find(self, namespace: str, selector: Q, work: WorkLimit) -> Matches:
        """Raises Blocked."""
        matches = self.tracked.get(namespace, {}).get(selector)
        if not matches or not matches.complete:
            topic = self._name, f"{namespace}/{hash(selector)}"
            if not matches and not self._make_room(namespace, selector) and work.limited:
                work.result.retry_on_timer = True
                why = f"its namespace has selectors of over {MOST_TERMS:,} terms in use"
                raise Blocked(LIMIT.refusal(f"node(s) refused: {why}"))
            scan = partial(self._scan, namespace, selector, topic)
            work.finish(topic, "looking for what its selectors match", scan)
        selectors = self.tracked[namespace]
        matches = selectors[selector] = selectors.pop(selector)
        matches.last_used = self._clock()
        work.result.depends_on.add(matches.topic)
        return matches

    def move(self, namespace: str, old: P | None, new: P | None) -> None:
        """Call it for each change to what `objects` gives."""
        if not self.tracked or (old and new and (old.node, old.labels) == (new.node, new.labels)):
            return
        self._drop_idle()
        for selector, matches in self.tracked.get(namespace, {}).items():
            was = old.node if old and old.node and self._selects(selector, old) else ""
            now = new.node if new and new.node and self._selects(selector, new) else ""
            if was == now:
                continue
            counts = [matches.count(at, change) for at, change in ((was, -1), (now, 1)) if at]
            if now:
                matches.last_joined = self._clock()
            if min(counts) <= 1:
                self._signals.emit(matches.topic)

    def _drop_idle(self) -> None:
        now = self._clock()
        if now >= self._next_sweep:
            self._next_sweep = now + IN_USE
            for namespace in list(self.tracked):
                while self._drop_oldest(namespace, now - IDLE_LIMIT):
                    pass

    def _make_room(self, namespace: str, selector: Q) -> bool:
        while self._terms[namespace] + selector.size > MOST_TERMS:
            if not self._drop_oldest(namespace, self._clock() - IN_USE):
                return False
        return True

    def _drop_oldest(self, namespace: str, unused_since: float) -> bool:
        for selector, matches in self.tracked.get(namespace, {}).items():
            if matches.last_used >= unused_since:
                break
            if matches.complete:
                self._drop(namespace, selector)
                self._signals.emit(matches.topic)
                return True
        return False

    def _drop(self, namespace: str, selector: Q) -> None:
        del self.tracked[namespace][selector]
        self._terms[namespace] -= selector.size
        if not self.tracked[namespace]:
            del self.tracked[namespace], self._terms[namespace]

    def _scan(self, namespace: str, selector: Q, topic: Topic) -> Steps:
        """Counts a snapshot. `move` counts the changes to it meanwhile, and the two add up."""
        yield selector.size
        snapshot = list(self._objects(namespace))
        matches = Matches(topic, self._clock())
        self.tracked.setdefault(namespace, {})[selector] = matches
        self._terms[namespace] += selector.size
        step = max(STEP // selector.size, 1)
        try:
            for first in range(0, len(snapshot), step):
                batch = snapshot[first : first + step]
                yield len(batch) * selector.size
                for each in batch:
                    if each.node and self._selects(selector, each):
                        matches.count(each.node, +1)
            matches.complete, matches.last_joined = True, self._clock()
        finally:
            if not matches.complete:
                self._drop(namespace, selector)
