"""A set of pods that have nodes, with running totals by node name."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from extender.engine.groups import Groups
from extender.engine.nodes import UNKNOWN, NodeIndex, Values
from extender.engine.signals import Clock, Signals
from extender.kube.selectors import Selector
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.matches import MatchTracker
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.resources import SCORED, HostPort
from extender.pods.cluster.terms import AffinityTerm, Term

Key = TypeVar("Key", bound=Hashable)
ByNode = dict[str, int]
"""By node name. No value is zero."""
_Label = tuple[str, str] | None
_ANY_NAMESPACE = ""
SPREAD_BY_DEFAULT = ("ReplicaSet", "ReplicationController", "StatefulSet")
"""The kinds of controller whose pods kube-scheduler spreads without being asked."""
COMMON_RESOURCES = frozenset(["pods", "cpu", "memory", "ephemeral-storage", *SCORED.values()])
"""Their totals are kept as arrays too. Tenants can invent others, so those are made on demand."""
LARGEST_TOTAL = 2**55


def as_array(index: NodeIndex, by_node: Mapping[str, int]) -> Values:
    """Nodes that the index lacks are left out: a pod can name any node."""
    values = np.zeros(len(index), np.int64)
    if by_node:
        amounts = np.fromiter(by_node.values(), np.float64, len(by_node))
        values[index.positions(list(by_node))] = np.minimum(amounts, LARGEST_TOTAL)
        values[UNKNOWN] = 0
    return values


class PodQuery(NamedTuple):
    """The pods in these namespaces that match all of the selectors."""

    selectors: tuple[Selector, ...]
    namespaces: frozenset[str] | None
    """None means all."""
    with_terminating: bool

    @property
    def size(self) -> int:
        return sum(each.size for each in self.selectors)

    def matches(self, pod: Pod) -> bool:
        return (
            (self.with_terminating or not pod.deleting)
            and (self.namespaces is None or pod.namespace in self.namespaces)
            and all(each.matches(pod.labels) for each in self.selectors)
        )


class PodTable:
    """Each table below drops an entry with the last pod that is counted in it."""

    def __init__(self, index: NodeIndex, signals: Signals, clock: Clock) -> None:
        self._index = index
        self._arrays: dict[str, Values] = {}
        """`requested` again, for the common resources that have been asked for."""
        self._generation = index.generation
        self.by_namespace: Groups[str, str, Pod] = Groups()
        self.by_node: Groups[str, str, Pod] = Groups()
        self.requested: dict[str, ByNode] = {}
        self.host_ports: dict[int, dict[HostPort, ByNode]] = {}
        """By port number."""
        self.by_owner: dict[str, ByNode] = {}
        """By controller UID. Only pods with default spreading, and none terminating."""
        self._terms: dict[tuple[bool, str, _Label], dict[AffinityTerm, ByNode]] = {}
        """By whether the term repels, and by a namespace and a label that a match must have."""
        self._own_namespace = MatchTracker[PodQuery, Pod](
            "pods", self._pods_in, PodQuery.matches, signals, clock
        )
        self._any_namespace = MatchTracker[PodQuery, Pod](
            "pods of any namespace", self._all_pods, PodQuery.matches, signals, clock
        )

    def __bool__(self) -> bool:
        return bool(self.by_node)

    def get(self, key: str) -> Pod | None:
        pods = self.by_namespace.get(key.partition("/")[0])
        return pods.get(key) if pods else None

    def add(self, pod: Pod) -> None:
        self.keep(pod)
        self._count(pod, +1)

    def keep(self, pod: Pod) -> None:
        """Store a newer record of a pod, where nothing that is counted has changed."""
        self.by_namespace.put(pod.namespace, pod.key, pod)
        self.by_node.put(pod.node, pod.key, pod)

    def remove(self, pod: Pod) -> None:
        self.by_namespace.drop(pod.namespace, pod.key)
        self.by_node.drop(pod.node, pod.key)
        self._count(pod, -1)

    def requests_of(self, resource: str) -> Values:
        """The total on each node. The caller must not change it."""
        arrays = self._current_arrays()
        if (totals := arrays.get(resource)) is None:
            totals = as_array(self._index, self.requested.get(resource, {}))
            if resource in COMMON_RESOURCES:
                arrays[resource] = totals
        return totals

    def matching(self, query: PodQuery, asker: str, work: WorkLimit) -> Mapping[str, int]:
        """By node. The namespace `asker` pays for keeping the answer current. Raises Blocked."""
        own = query.namespaces == frozenset([asker])
        tracker = self._own_namespace if own else self._any_namespace
        return tracker.find(asker, query, work).count_on

    def terms_about(self, pod: Pod, *, repelling: bool) -> Iterator[tuple[AffinityTerm, ByNode]]:
        """The terms that may match the pod, each with the nodes of the pods that have it."""
        for namespace in (pod.namespace, _ANY_NAMESPACE) if self._terms else ():
            for label in (None, *pod.labels.items()):
                yield from self._terms.get((repelling, namespace, label), {}).items()

    def _count(self, pod: Pod, sign: int) -> None:
        spec, node = pod.spec, pod.node
        for amounts in (spec.requests, spec.scored_requests):
            for resource, amount in amounts.items():
                _add(self.requested, resource, node, sign * amount)
        if (at := self._index.find(node)) != UNKNOWN:
            for resource, totals in self._current_arrays().items():
                totals[at] = min(self.requested.get(resource, {}).get(node, 0), LARGEST_TOTAL)
        if pod.owner and not pod.deleting and pod.owner_kind in SPREAD_BY_DEFAULT:
            _add(self.by_owner, pod.owner, node, sign)
        for port in spec.host_ports:
            _add_within(self.host_ports, port.number, port, node, sign)
        for each in spec.affinity_terms:
            if each.term.selector:
                _add_within(self._terms, (each.repels, *_index_key(each.term)), each, node, sign)
        old, new = (None, pod) if sign > 0 else (pod, None)
        self._own_namespace.move(pod.namespace, old, new)
        for asker in list(self._any_namespace.tracked):
            self._any_namespace.move(asker, old, new)

    def _current_arrays(self) -> dict[str, Values]:
        if self._generation != self._index.generation:
            self._arrays, self._generation = {}, self._index.generation
        return self._arrays

    def _pods_in(self, namespace: str) -> list[Pod]:
        return list(self.by_namespace[namespace].values())

    def _all_pods(self, _asker: str) -> list[Pod]:
        return list(itertools.chain.from_iterable(map(dict.values, self.by_namespace.values())))


def _index_key(term: Term) -> tuple[str, _Label]:
    in_one = len(term.namespaces) == 1 and not term.namespace_selector
    exact = (
        (each.key, min(each.values))
        for each in (term.selector.requirements if term.selector else ())
        if each.operator == "In" and len(each.values) == 1
    )
    return min(term.namespaces) if in_one else _ANY_NAMESPACE, max(exact, default=None)


def _add(table: dict[Key, ByNode], key: Key, node: str, change: int) -> None:
    by_node = table.setdefault(key, {})
    if total := by_node.get(node, 0) + change:
        by_node[node] = total
    else:
        by_node.pop(node, None)
        if not by_node:
            del table[key]


def _add_within(
    tables: dict[Any, dict[Key, ByNode]], group: Hashable, key: Key, node: str, change: int
) -> None:
    _add(tables.setdefault(group, {}), key, node, change)
    if not tables[group]:
        del tables[group]
