"""What is on each node, as kube-scheduler counts it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from extender.advice.filters.specs import PodSpec, Port, Term, read_amounts, read_pod_spec
from extender.engine.nodes import Column, Mask, Values
from extender.kube.fields import Fields
from extender.pods.context import Context
from extender.pods.nodes import Node, Taint
from extender.pods.pod import Pod


class Count(NamedTuple):
    """The pods that match all of some terms."""

    terms: tuple[Term, ...]
    with_terminating: bool


class Census:
    """It must exist before the caches are filled, since their records lack what it needs."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.index = index = context.index
        self.specs: dict[str, PodSpec] = {}
        self.namespace_labels: dict[str, Mapping[str, str]] = {}
        self.allocatable: dict[str, Column[np.int64]] = defaultdict(lambda: Column(index, np.int64))
        self.requested: dict[str, Column[np.int64]] = defaultdict(lambda: Column(index, np.int64))
        self.ports: dict[Port, Counter[int]] = defaultdict(Counter)
        self.repelling: dict[Term, Counter[int]] = defaultdict(Counter)
        self.taints: dict[Taint, None] = {}
        self.claim_users: Counter[str] = Counter()
        self._present: dict[str, dict[str, tuple[Pod, PodSpec, int]]] = defaultdict(dict)
        """By namespace and key, each with its node's position."""
        self._by_owner: dict[str, Counter[int]] = defaultdict(Counter)
        self._counts: dict[Count, Column[np.int64]] = {}
        self._of_nodes: dict[Hashable, Values] = {}
        context.pods.tap, context.nodes.tap = self._tap_pod, self._tap_node
        context.pods.subscribe(self._on_pod)
        context.nodes.subscribe(self._on_node)

    def of_nodes(self, question: Hashable, judge: Callable[[str, Node], int]) -> Values:
        """0 where there is no Node. The answer is kept."""
        known = self._of_nodes.get(question)
        if known is None or len(known) != len(self.index):
            known = self._of_nodes[question] = np.zeros(len(self.index), np.int64)
            for name, node in self.context.nodes.items():
                known[self.index.find(name)] = judge(name, node)
        return known

    def where(self, question: Hashable, judge: Callable[[str, Node], int]) -> Mask:
        return self.of_nodes(question, judge) > 0

    def domains(self, key: str) -> Values:
        """A number for each value of the label, from 1."""
        numbers: dict[str, int] = {}

        def number(_name: str, node: Node) -> int:
            return (
                numbers.setdefault(node.labels[key], len(numbers) + 1) if key in node.labels else 0
            )

        return self.of_nodes(("domains", key), number)

    def siblings(self, owner: str) -> Values:
        counts, by_position = np.zeros(len(self.index), np.int64), self._by_owner[owner]
        counts[list(by_position)] = list(by_position.values())
        return counts

    def matches(self, term: Term, spec: PodSpec) -> bool:
        selector = term.selector
        return bool(
            selector and self._covers(term, spec.namespace) and selector.matches(spec.labels)
        )

    def count(self, count: Count) -> Values:
        if count not in self._counts:
            column = self._counts[count] = Column(self.index, np.int64)
            for namespace, present in self._present.items():
                if all(self._covers(term, namespace) for term in count.terms):
                    for pod, spec, at in present.values():
                        column.values[at] += self._is_counted(count, pod, spec)
        return self._counts[count].values

    def _covers(self, term: Term, namespace: str) -> bool:
        if namespace in term.namespaces or not term.namespace_selector:
            return namespace in term.namespaces
        own = {"kubernetes.io/metadata.name": namespace}
        return term.namespace_selector.matches(self.namespace_labels.get(namespace, own))

    def _is_counted(self, count: Count, pod: Pod, spec: PodSpec) -> bool:
        counts = count.with_terminating or not pod.deleting
        return counts and all(self.matches(term, spec) for term in count.terms)

    def _tap_pod(self, key: str, pod: Fields) -> None:
        self.specs[key] = read_pod_spec(pod)

    def _tap_node(self, name: str, node: Fields) -> None:
        at, status = self.index.add(name), node.child("status")
        amounts = read_amounts(status.child("allocatable") or status.child("capacity"))
        for resource, amount in amounts.items():
            self.allocatable[resource].values[at] = amount

    def _on_node(self, _name: str, _old: Node | None, new: Node | None) -> None:
        self._of_nodes.clear()
        self.taints |= dict.fromkeys(new.taints if new else ())

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        """A nominee counts as on its node, where its victims are making room."""
        if old and (was := self._present[old.namespace].pop(key, None)):
            self._enter(*was, -1)
        if new and (node := new.node or new.nominated_node) and not self.specs[key].finished:
            self._present[new.namespace][key] = now = new, self.specs[key], self.index.add(node)
            self._enter(*now, +1)

    def _enter(self, pod: Pod, spec: PodSpec, at: int, sign: int) -> None:
        for resource, amount in spec.requests.items():
            self.requested[resource].values[at] += sign * amount
        if spec.owner:
            self._by_owner[spec.owner][at] += sign
        for port in spec.ports:
            self.ports[port][at] += sign
        for term in spec.repels:
            self.repelling[term][at] += sign
        for use in pod.claims:
            self.claim_users[use.key] += sign
        for count, column in self._counts.items():
            column.values[at] += sign * self._is_counted(count, pod, spec)
