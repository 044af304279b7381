"""The pods that count against one pod, summed into arrays. Every method may raise Blocked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from extender.engine.nodes import NodeIndex, Values
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.matches import NODES_PER_TERM
from extender.pods.cluster.namespaces import Namespaces
from extender.pods.cluster.node_infos import NodeInfos
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_table import COMMON_RESOURCES, PodQuery, PodTable, as_array
from extender.pods.cluster.resources import HostPort
from extender.pods.cluster.terms import AffinityTerm, Term

Layer = tuple[PodTable, int]
"""A table, and +1 if its pods are added to the other layers' or -1 if they are taken away."""
Signed = tuple[Mapping[str, int], int]

ARRAY_WORK = 50
"""What the array operations for one term cost, in the units of a WorkLimit."""
_WHAT = "pod affinity terms, spread constraints and host ports"


def requested(index: NodeIndex, resource: str, layers: Sequence[Layer]) -> Values:
    """The caller must not change it."""
    total = None
    for table, sign in layers:
        if resource in table.requested:
            part = table.requests_of(resource)
            part = part if sign > 0 else -part
            total = part if total is None else total + part
    return np.zeros(len(index), np.int64) if total is None else total


@dataclass(slots=True)
class PodCounts:
    pod: Pod
    layers: Sequence[Layer]
    index: NodeIndex
    namespaces: Namespaces
    work: WorkLimit

    def requested(self, resource: str) -> Values:
        if resource not in COMMON_RESOURCES:
            nodes = sum(len(table.requested.get(resource, ())) for table, _ in self.layers)
            self.work.spend(nodes // NODES_PER_TERM, "resources")
        return requested(self.index, resource, self.layers)

    def using(self, port: HostPort) -> Values:
        parts = []
        for table, sign in self.layers:
            same_number = table.host_ports.get(port.number, {})
            self.work.spend(len(same_number), _WHAT)
            parts += [(on, sign) for other, on in same_number.items() if port.clashes_with(other)]
        return self._sum(parts)

    def siblings(self) -> Values:
        """The pods with the same controller."""
        owner = self.pod.owner
        return self._sum([(table.by_owner.get(owner, {}), sign) for table, sign in self.layers])

    def matching(self, terms: Sequence[Term], *, with_terminating: bool) -> Values:
        """The pods that match all of the terms."""
        selectors = tuple(term.selector for term in terms if term.selector)
        if len(selectors) < len(terms) or not self.layers:
            return self._sum([])
        scopes = (
            self.namespaces.of(term, self._namespaces_with_pods(), self.work) for term in terms
        )
        limited = [each for each in scopes if each is not None]
        query = PodQuery(
            selectors, frozenset.intersection(*limited) if limited else None, with_terminating
        )
        self.work.spend(query.size, _WHAT)
        asker, work = self.pod.namespace, self.work
        return self._sum([(t.matching(query, asker, work), sign) for t, sign in self.layers])

    def terms_about_pod(self, *, repelling: bool) -> Iterator[tuple[AffinityTerm, Values]]:
        """The other pods' terms that match this pod, each with the pods that have it.

        Either those of required anti-affinity, which filter, or all the others, which score.
        """
        found: dict[AffinityTerm, list[Signed]] = defaultdict(list)
        for table, sign in self.layers:
            for each, by_node in table.terms_about(self.pod, repelling=repelling):
                self.work.spend(each.term.size, "other pods' affinity terms")
                # Another pod's mere preference is no reason to give up on this one.
                judged = repelling or self.namespaces.can_judge(each.term)
                if judged and self.matches_pod(each.term):
                    found[each].append((by_node, sign))
        return ((each, self._sum(parts)) for each, parts in found.items())

    def matches_pod(self, term: Term) -> bool:
        return term.selects(self.pod.labels) and self.namespaces.covers(term, self.pod.namespace)

    def _namespaces_with_pods(self) -> Iterator[str]:
        for table, _ in self.layers:
            yield from table.by_namespace

    def _sum(self, parts: Sequence[Signed]) -> Values:
        nodes = sum(len(by_node) for by_node, _ in parts)
        self.work.spend(ARRAY_WORK + len(parts) + nodes // NODES_PER_TERM, _WHAT)
        total = np.zeros(len(self.index), np.int64)
        for by_node, sign in parts:
            if by_node:
                total += sign * as_array(self.index, by_node)
        return total


@dataclass(slots=True)
class Cycle:
    """One pod against the model: all that the filters and scores read."""

    pod: Pod
    nodes: NodeInfos
    cordoned: Sequence[str]
    """Nodes that count as cordoned, though they are not."""
    bound: PodCounts
    """Without the pod itself, as is the next."""
    nominated: PodCounts
    """Those of equal or higher priority. Each counts only when its own node is filtered."""
    work: WorkLimit

    def domains(self, term: Term) -> Values:
        return self.nodes.domains(term.topology_key, self.work)


def per_domain(counts: Values, domains: Values) -> Values:
    """For each node, the sum over its domain. A node without the label is in none."""
    (counted,) = (counts != 0).nonzero()
    sums = np.zeros(len(domains), np.int64)
    np.add.at(sums, domains[counted], counts[counted])
    sums[0] = 0
    return sums[domains]
