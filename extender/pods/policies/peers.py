"""Where the pods and endpoints that a selector matches are, or are about to be."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from extender.engine.signals import Topic
from extender.kube.indexes import by_namespace, name_of
from extender.kube.resources import ENDPOINTS
from extender.kube.selectors import Selector
from extender.pods.claims import Claim
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.policies.records import Target, read_labels

ARRIVAL_LIMIT = 10.0
"""How long others wait to learn the node of a pod that has passed filter."""
# Longer than kube-scheduler's own retry, so a waiting pod's groups stay alive.
IDLE_GROUP_LIMIT = 900.0
SWEEP_INTERVAL = 60.0
SOMEWHERE = ""
"""The node of a pod that has passed filter, until we learn which one won."""


def arrival_of(uid: str) -> Topic:
    return ("arrival", uid)


@dataclass(slots=True)
class Peers:
    nodes: set[str] = field(default_factory=set)
    arriving: set[str] = field(default_factory=set)
    """The UIDs of those whose node is not known yet."""
    topics: set[Topic] = field(default_factory=set)


@dataclass(slots=True)
class _Arrival:
    pod: Pod
    node: str
    expires: float


class _Group:
    """One selector's pods in one namespace, kept current so that filter scans nothing."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self.last_used = 0.0
        self.node_of: dict[str, str] = {}
        self.count_on: Counter[str] = Counter()

    def move(self, uid: str, node: str | None) -> bool:
        """Returns whether the set of nodes changed."""
        old = self.node_of.pop(uid, None)
        if node is not None:
            self.node_of[uid] = node
            self.count_on[node] += 1
        if old is not None:
            self.count_on[old] -= 1
            if not self.count_on[old]:
                del self.count_on[old]
                return True
        return node is not None and node != old and self.count_on[node] == 1


class PeerTracker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pods_in = by_namespace(context.pods)
        endpoints = context.cache.watch(ENDPOINTS, read_labels)
        self._endpoints_in = by_namespace(endpoints, context.signals.emit)
        self._groups: dict[str, dict[Selector, _Group]] = {}
        self._arrivals: dict[str, _Arrival] = {}
        self._arriving_with: dict[str, set[str]] = {}
        self._next_sweep = 0.0
        context.pods.subscribe(self._on_pod)
        context.claims.subscribe(self._on_claim)

    def find(self, pod: Pod, targets: Iterable[Target]) -> Peers:
        peers = Peers()
        for target in targets:
            if target.kind == "Endpoint":
                # Turnbuckle's convention: an Endpoints object is named after its node.
                named = self._endpoints_in[pod.namespace].items()
                peers.nodes.update(name_of(k) for k, v in named if target.selector.matches(v))
                peers.topics.add((self._endpoints_in.name, pod.namespace))
                continue
            group = self._group(pod.namespace, target.selector)
            own = group.node_of.get(pod.uid)
            nodes = {node for node, count in group.count_on.items() if count > (node == own)}
            if SOMEWHERE in nodes:
                unplaced = {uid for uid in self._arrivals if group.node_of.get(uid) == SOMEWHERE}
                peers.arriving |= unplaced - {pod.uid}
            peers.nodes |= nodes - {SOMEWHERE}
            peers.topics.add(group.topic)
        return peers

    def filtered(self, pod: Pod, passed: Sequence[str]) -> None:
        if not passed:
            self.withdraw(pod)
        elif len(passed) == 1:
            self.expect(pod, passed[0])
        else:
            self._arrive(pod, SOMEWHERE, ARRIVAL_LIMIT)

    def expect(self, pod: Pod, node: str) -> None:
        """The pod counts as on that node, though provisioning may keep it unbound for a while."""
        self._arrive(pod, node, self._context.options.hold_timeout)

    def withdraw(self, pod: Pod) -> None:
        if arrival := self._arrivals.pop(pod.uid, None):
            for use in arrival.pod.claims:
                self._arriving_with[use.key].discard(pod.uid)
                if not self._arriving_with[use.key]:
                    del self._arriving_with[use.key]
            self._context.signals.emit(arrival_of(pod.uid))
            cached = self._context.pods.get(pod.key)
            self._place(cached if cached and cached.uid == pod.uid else pod)

    def tick(self) -> None:
        now = self._context.clock()
        for arrival in [each for each in self._arrivals.values() if each.expires <= now]:
            self.withdraw(arrival.pod)
        if now >= self._next_sweep:
            self._next_sweep = now + SWEEP_INTERVAL
            for namespace, groups in list(self._groups.items()):
                for selector, group in list(groups.items()):
                    if now - group.last_used > IDLE_GROUP_LIMIT:
                        del groups[selector]
                        self._context.signals.emit(group.topic)
                if not groups:
                    del self._groups[namespace]

    def _arrive(self, pod: Pod, node: str, limit: float) -> None:
        cached = self._context.pods.get(pod.key)
        if cached and cached.uid == pod.uid and not cached.waiting:
            return
        self.withdraw(pod)
        self._arrivals[pod.uid] = _Arrival(pod, node, self._context.clock() + limit)
        for use in pod.claims:
            self._arriving_with.setdefault(use.key, set()).add(pod.uid)
        self._place(pod)

    def _node_of(self, pod: Pod) -> str | None:
        if not pod.live:
            return None
        arrival = self._arrivals.get(pod.uid)
        return pod.node or (arrival.node if arrival else None)

    def _place(self, pod: Pod, *, gone: bool = False) -> None:
        node = None if gone else self._node_of(pod)
        for selector, group in self._groups.get(pod.namespace, {}).items():
            member = node is not None and selector.matches(pod.labels)
            if group.move(pod.uid, node if member else None):
                self._context.signals.emit(group.topic)

    def _group(self, namespace: str, selector: Selector) -> _Group:
        groups = self._groups.setdefault(namespace, {})
        if selector not in groups:
            group = groups[selector] = _Group(("peers", f"{namespace}/{hash(selector)}"))
            arriving = (each.pod for each in self._arrivals.values())
            for pod in (*arriving, *self._pods_in[namespace].values()):
                if pod.namespace == namespace and selector.matches(pod.labels):
                    group.move(pod.uid, self._node_of(pod))
        groups[selector].last_used = self._context.clock()
        return groups[selector]

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid):
            self.withdraw(old)
            self._place(old, gone=True)
        if new:
            if not new.waiting:
                self.withdraw(new)
            self._place(new)

    def _on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        if new and new.selected_node and not (old and old.selected_node == new.selected_node):
            for uid in list(self._arriving_with.get(key, ())):
                self.expect(self._arrivals[uid].pod, new.selected_node)
