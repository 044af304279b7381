"""The nodes themselves, as arrays: what they can allocate, and whom their labels and taints admit.

The methods that take a WorkLimit raise Blocked.
"""

from functools import partial

import numpy as np
import orjson
from cachetools import LRUCache

from extender.engine.nodes import Column, Mask, NodeIndex, Values
from extender.engine.signals import Signals
from extender.kube.fields import Fields
from extender.kube.store import Store
from extender.pods.cluster.affinity import PREFERRED, REQUIRED
from extender.pods.cluster.deferred import MOST_WORK, WorkLimit
from extender.pods.cluster.node_affinity import judge_preferred, judge_required
from extender.pods.cluster.node_verdicts import NodeVerdicts
from extender.pods.cluster.nodes import Judge, Node, Taint, tolerates
from extender.pods.cluster.pod_spec import PodSpec

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
KEPT_TOPOLOGY_KEYS = 64


class NodeInfos:
    def __init__(self, index: NodeIndex, store: Store[Node], signals: Signals) -> None:
        self.index = index
        self.store = store
        self.verdicts = NodeVerdicts(index, store, signals)
        self.exists = Column(index, np.bool_)
        self.cordoned = Column(index, np.bool_)
        self._allocatable: dict[str, Column[np.int64]] = {}
        self._domains: LRUCache[str, Values] = LRUCache(KEPT_TOPOLOGY_KEYS)
        store.subscribe(self._on_node, real_only=True)

    def allocatable(self, resource: str) -> Values:
        column = self._allocatable.get(resource)
        return column.values if column else np.zeros(len(self.index), np.int64)

    def pretend_allocatable(self, node: str, resource: str, amount: int) -> None:
        """For a copy of the cluster that nothing is watching."""
        column = self._allocatable.setdefault(resource, Column(self.index, np.int64))
        column.values[self.index.find(node)] = amount

    def selected(self, spec: PodSpec, work: WorkLimit) -> Mask:
        """The nodes that meet the pod's nodeSelector and required node affinity."""
        nodes: Mask = self.exists.values.copy()
        if spec.node_selector:
            nodes &= self._by_node_selector(spec, work) > 0
        if spec.node_affinity:
            nodes &= self.affinity_allows(spec.node_affinity, work)
        return nodes

    def affinity_allows(self, text: str, work: WorkLimit) -> Mask:
        """By the required node affinity in a pod's `affinity`. Raises ValueError if malformed."""
        make = partial(judge_required, text)
        return self.verdicts.of((REQUIRED, text), make, work, len(text)) > 0

    def preferred(self, spec: PodSpec, work: WorkLimit) -> Values:
        """The summed weights of the pod's preferred node affinity."""
        text = spec.node_affinity
        return self.verdicts.of((PREFERRED, text), partial(judge_preferred, text), work, len(text))

    def tolerated(self, spec: PodSpec, work: WorkLimit) -> Mask:
        """The nodes with no NoSchedule or NoExecute taint that keeps the pod off."""
        passes: Mask = self._untolerated(spec.tolerations, work, soft=False) == 0
        return passes

    def untolerated_soft_taints(self, spec: PodSpec, work: WorkLimit) -> Values:
        """How many PreferNoSchedule taints of each node the pod does not tolerate."""
        return self._untolerated(spec.tolerations, work, soft=True)

    def by_untolerated_taint(self, spec: PodSpec, work: WorkLimit) -> dict[Taint, list[str]]:
        """The names of the nodes that are not tolerated, under the first taint to blame."""
        tolerations, found = _read_tolerations(spec.tolerations), dict[Taint, list[str]]()
        for at in np.flatnonzero(~self.tolerated(spec, work)).tolist():
            if node := self.store.get(name := self.index.names[at]):
                found.setdefault(_not_tolerated(node.taints, tolerations)[0], []).append(name)
        return found

    def domains(self, key: str, work: WorkLimit) -> Values:
        """A small number for each value of the label, and 0 for a node without it."""
        known = self._domains.get(key)
        if known is None or len(known) != len(self.index):

            def judge(_name: str, node: Node) -> int:
                return abs(hash(node.labels[key])) + 1 if key in node.labels else 0

            hashes = self.verdicts.of(("label", key), lambda: (judge, 0), work)
            work.spend(min(len(hashes) // 10, MOST_WORK // 20), "topology keys")  # For the sort.
            known = self._domains[key] = np.unique(hashes, return_inverse=True)[1]
        return known

    def _by_node_selector(self, spec: PodSpec, work: WorkLimit) -> Values:
        wanted = spec.node_selector.items()

        def make() -> tuple[Judge, int]:
            return lambda _, node: wanted <= node.labels.items(), len(wanted)

        return self.verdicts.of(("nodeSelector", *wanted), make, work)

    def _untolerated(self, text: str, work: WorkLimit, *, soft: bool) -> Values:
        def make() -> tuple[Judge, int]:
            tolerations = _read_tolerations(text)

            def judge(_name: str, node: Node) -> int:
                return len(_not_tolerated(node.soft_taints if soft else node.taints, tolerations))

            return judge, len(tolerations)

        return self.verdicts.of(("untolerated", soft, text), make, work, len(text))

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        at = self.index.add(name)
        self.exists.values[at] = new is not None
        self.cordoned.values[at] = bool(new and new.cordoned)
        if not (old and new and old.labels == new.labels):
            self._domains.clear()
        amounts = new.allocatable if new else {}
        for resource, amount in amounts.items():
            if resource not in self._allocatable:
                self._allocatable[resource] = Column(self.index, np.int64)
            self._allocatable[resource].values[at] = amount
        for resource in self._allocatable.keys() - amounts.keys() if old else ():
            values = self._allocatable[resource].values
            had, values[at] = values[at], 0
            if had and not values.any():
                del self._allocatable[resource]


def _read_tolerations(text: str) -> list[Fields]:
    return [Fields(each) for each in orjson.loads(text or "[]")]


def _not_tolerated(taints: tuple[Taint, ...], tolerations: list[Fields]) -> list[Taint]:
    return [taint for taint in taints if not any(tolerates(each, taint) for each in tolerations)]
