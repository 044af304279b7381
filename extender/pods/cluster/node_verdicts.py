"""A number for each node from its labels and taints, kept for the next pod that asks the same."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from cachetools import LRUCache

from extender.engine.nodes import UNKNOWN, Column, NodeIndex, Values
from extender.engine.signals import Signals
from extender.kube.store import Store
from extender.pods.cluster.deferred import Steps, WorkLimit
from extender.pods.cluster.nodes import Judge, Node

NODES_CHANGED = ("node labels and taints", "")
CHARACTERS_PER_TERM = 30
KEPT = 512

MakeJudge = Callable[[], tuple[Judge, int]]
"""Also returns how many terms it tries on each node."""


@dataclass(slots=True)
class _Verdicts:
    column: Column[np.int64]
    """Each Node's number less `without_node`, so that it is zero where there is no Node."""
    without_node: int = 0
    """The number for a name that has no Node, which is judged as one without labels or taints."""
    revision: int = -1
    """The changes to nodes up to this one have been judged."""


class NodeVerdicts:
    def __init__(self, index: NodeIndex, nodes: Store[Node], signals: Signals) -> None:
        self._index = index
        self._nodes = nodes
        self._signals = signals
        self._kept: LRUCache[int, _Verdicts] = LRUCache(KEPT)
        self._revision = 0
        self._changed_at: dict[str, int] = {}
        """The revision of each Node's last change, the oldest first."""
        nodes.subscribe(self._on_node, real_only=True)

    def of(self, question: Hashable, make: MakeJudge, work: WorkLimit, length: int = 0) -> Values:
        """`length` is that of the text which `make` parses. Raises Blocked, and what it raises."""
        work.result.depends_on.add(NODES_CHANGED)
        key = hash(question)
        if not (verdicts := self._kept.get(key)):
            verdicts = self._kept[key] = _Verdicts(Column(self._index, np.int64))
        if verdicts.revision < self._revision:
            steps = partial(self._judge, make, length, verdicts)
            work.finish(("node verdicts", str(key)), "matching its affinity to the nodes", steps)
        if not verdicts.without_node:
            return verdicts.column.values
        values = verdicts.column.values + verdicts.without_node
        values[UNKNOWN] = 0
        return values

    def _judge(self, make: MakeJudge, length: int, verdicts: _Verdicts) -> Steps:
        yield length // CHARACTERS_PER_TERM
        judge, terms = make()
        verdicts.without_node = int(judge("", Node({}, ())))
        while verdicts.revision < (latest := self._revision):
            newest_first = reversed(self._changed_at.items())
            changed = list(itertools.takewhile(lambda c: c[1] > verdicts.revision, newest_first))
            for name, revision in reversed(changed):
                yield 2 + terms
                if node := self._nodes.get(name):
                    number = judge(name, node) - verdicts.without_node
                    verdicts.column.values[self._index.find(name)] = number
                verdicts.revision = revision
            verdicts.revision = latest

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        at = self._index.add(name)
        if not (old and new and replace(old, allocatable=new.allocatable) == new):
            self._changed_at.pop(name, None)
            if new:
                self._revision += 1
                self._changed_at[name] = self._revision
            else:
                for verdicts in list(self._kept.values()):
                    verdicts.column.values[at] = 0
        self._signals.emit(NODES_CHANGED)
