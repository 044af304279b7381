"""Finds the nodes that a topology selects, without a look at every node."""

from collections.abc import Iterable, Sequence

from cachetools import LRUCache

from extender.engine.groups import Groups
from extender.kube.selectors import Selector, Topology
from extender.kube.store import Store
from extender.pods.cluster.nodes import Node

KEPT = 1024
KEPT_KEYS = 64


class NodeLabels:
    def __init__(self, nodes: Store[Node]) -> None:
        self._nodes = nodes
        # By key and value. A key is indexed once a selector has used it.
        self._names: LRUCache[str, Groups[str, str, None]] = LRUCache(KEPT_KEYS)
        self._found: LRUCache[Topology, Sequence[str]] = LRUCache(KEPT)
        nodes.subscribe(self._on_node)

    def within(self, topology: Topology) -> Sequence[str]:
        """In order of name."""
        if topology not in self._found:
            self._found[topology] = sorted({n for each in topology for n in self._matching(each)})
        return self._found[topology]

    def _matching(self, selector: Selector) -> Iterable[str]:
        listing = [each for each in selector.requirements if each.operator == "In"]
        choices = [[self._index(r.key)[v] for v in r.values] for r in listing]
        if choices:
            fewest = min(choices, key=lambda groups: sum(map(len, groups)))
            nodes = [(name, self._nodes.get(name)) for names in fewest for name in names]
        else:
            nodes = list(self._nodes.items())
        return (name for name, node in nodes if node and selector.matches(node.labels))

    def _index(self, key: str) -> Groups[str, str, None]:
        if key not in self._names:
            by_value = self._names[key] = Groups()
            for name, node in self._nodes.items():
                if key in node.labels:
                    by_value.put(node.labels[key], name, None)
        return self._names[key]

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        if old and new and old.labels == new.labels:
            return
        self._found.clear()
        for key, by_value in list(self._names.items()):
            if old and key in old.labels:
                by_value.drop(old.labels[key], name)
            if new and key in new.labels:
                by_value.put(new.labels[key], name, None)
