"""A number for each node from its labels and taints, kept for the next pod that asks the same."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cachetools import LRUCache

from extender.engine.nodes import UNKNOWN, Column, NodeIndex, Values
from extender.engine.signals import Signals
from extender.kube.store import Store
from extender.pods.deferred import Steps, WorkLimit
from extender.pods.nodes import Node

NODES_CHANGED = ("node labels and taints", "")
CHARACTERS_PER_TERM = 30
KEPT = 512

Judge = Callable[[str, Node], int]
MakeJudge = Callable[[], tuple[Judge, int]]
"""Also returns how many terms it tries on each node."""


@dataclass(slots=True)
class _Verdicts:
    column: Column[np.int64]
    judged: int = 0
    """The positions below this are done, but for those that have changed since."""
    changed: set[int] = field(default_factory=set)


class NodeVerdicts:
    def __init__(self, index: NodeIndex, nodes: Store[Node], signals: Signals) -> None:
        self._index = index
        self._nodes = nodes
        self._signals = signals
        self._kept: LRUCache[int, _Verdicts] = LRUCache(KEPT)
        nodes.subscribe(self._on_node)

    def of(self, question: Hashable, make: MakeJudge, work: WorkLimit, length: int = 0) -> Values:
        """`length` is that of the text which `make` parses. Raises Blocked, and what it raises."""
        work.assessment.depends_on.add(NODES_CHANGED)
        key = hash(question)
        verdicts = self._kept.setdefault(key, _Verdicts(Column(self._index, np.int64)))
        if verdicts.changed or verdicts.judged < len(self._index):
            steps = partial(self._judge, make, length, verdicts)
            work.finish(("node verdicts", str(key)), "matching its affinity to the nodes", steps)
        return verdicts.column.values

    def _judge(self, make: MakeJudge, length: int, verdicts: _Verdicts) -> Steps:
        yield length // CHARACTERS_PER_TERM
        judge, terms = make()
        while verdicts.changed or verdicts.judged < len(self._index):
            yield 2 + terms
            at = next(iter(verdicts.changed), verdicts.judged)
            name = self._index.names[at]
            node = self._nodes.get(name) or Node({}, ())
            verdicts.column.values[at] = 0 if at == UNKNOWN else judge(name, node)
            verdicts.changed.discard(at)
            verdicts.judged = max(verdicts.judged, at + 1)

    def _on_node(self, name: str, _old: Node | None, _new: Node | None) -> None:
        at = self._index.add(name)
        for verdicts in list(self._kept.values()):
            if at < verdicts.judged:
                verdicts.changed.add(at)
        self._signals.emit(NODES_CHANGED)
