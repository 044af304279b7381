"""Where the pods and endpoints that a selector matches are, or are about to be."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from extender.engine.budget import BURST_SECONDS, FREE_WAIT, Awaited
from extender.engine.groups import Groups
from extender.engine.rules import Blocked
from extender.engine.signals import Topic
from extender.kube.indexes import by_namespace, name_of, namespace_of
from extender.kube.resources import ENDPOINTS, PODS, Resource
from extender.kube.selectors import read_labels
from extender.pods.cluster.assumed import AssumedPod
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.matches import NODES_PER_TERM, MatchTracker, Placed, by_labels
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import UNREADABLE
from extender.pods.policies.records import Target

SOMEWHERE = "?"
"""The node of a pod that has passed filter, until we learn which one won."""


@dataclass(slots=True)
class Peers:
    nodes: set[str] = field(default_factory=set)
    arriving: list[Awaited] = field(default_factory=list)
    """Empty unless some peer's node is not known yet."""


class _Spot(Struct, frozen=True):
    labels: Mapping[str, str]
    node: str


def _endpoint(key: str, labels: Mapping[str, str]) -> Placed:
    """Turnbuckle's convention: an Endpoints object is named after its node."""
    return _Spot(labels, name_of(key))


def _unreadable_topic(resource: Resource, namespace: str) -> Topic:
    return (f"unreadable {resource.plural}", namespace)


class PeerTracker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._placed: Groups[str, str, Placed] = Groups()
        """By namespace and UID."""
        self._pods = MatchTracker(
            "peers",
            lambda at: self._placed[at].values(),
            by_labels,
            context.signals,
            context.clock,
        )
        self._endpoint_store = endpoints = context.cache.watch(ENDPOINTS, read_labels)
        self._endpoints_in = by_namespace(endpoints)
        self._endpoints = MatchTracker(
            "endpoints",
            lambda at: (_endpoint(*each) for each in self._endpoints_in[at].items()),
            by_labels,
            context.signals,
            context.clock,
        )
        self._unreadable: Groups[Topic, str, str] = Groups()
        """By kind and namespace, then by key: why an object that may be a peer has no labels."""
        endpoints.subscribe(self._on_endpoints)
        context.pods.subscribe(self._on_pod)
        context.assumed.listeners.append(self._on_assumed)

    def find(self, pod: Pod, targets: Iterable[Target], work: WorkLimit) -> Peers:
        """Raises Blocked."""
        peers = Peers()
        for target in targets:
            of_pods = target.kind == "Pod"
            self._require_readable(PODS if of_pods else ENDPOINTS, pod.namespace, work)
            tracker = self._pods if of_pods else self._endpoints
            matches = tracker.find(pod.namespace, target.selector, work)
            work.spend(target.selector.size + len(matches.count_on) // NODES_PER_TERM, "peers")
            nodes = set(matches.count_on)
            own = self._placed[pod.namespace].get(pod.uid) if of_pods else None
            if own and matches.count_on[own.node] == 1 and target.selector.matches(own.labels):
                nodes.remove(own.node)
            if SOMEWHERE in nodes:
                nodes.remove(SOMEWHERE)
                since = matches.last_joined
                peers.arriving.append(
                    Awaited(matches.topic, since + BURST_SECONDS, since + FREE_WAIT)
                )
            peers.nodes |= nodes
        return peers

    def namespaces(self) -> list[str]:
        return list(self._placed)

    def running_in(self, namespace: str) -> list[Pod]:
        """The pods that are bound, and neither finished nor being deleted."""
        return [each for each in self._placed[namespace].values() if isinstance(each, Pod)]

    def endpoints_in(self, namespace: str) -> list[Placed]:
        return [_endpoint(*each) for each in self._endpoints_in[namespace].items()]

    def _require_readable(self, resource: Resource, namespace: str, work: WorkLimit) -> None:
        """Overlooking a peer would lift the limit on the distance to it. Raises Blocked."""
        topic = _unreadable_topic(resource, namespace)
        work.result.depends_on.add(topic)
        for key, problem in self._unreadable[topic].items():
            why = f"{resource.kind} {key} may be a peer, and cannot be read: {problem}"
            raise Blocked(UNREADABLE.refusal(f"node(s) refused: {why}"))

    def _set_problem(self, resource: Resource, key: str, problem: str) -> None:
        if not problem and not self._unreadable:
            return
        topic = _unreadable_topic(resource, namespace_of(key))
        earlier = self._unreadable.drop(topic, key) or ""
        if problem:
            self._unreadable.put(topic, key, problem)
        if problem != earlier:
            self._context.signals.emit(topic)

    def _place(self, pod: Pod, *, gone: bool = False) -> None:
        namespace, new = pod.namespace, None if gone else self._spot_of(pod)
        old = self._placed.drop(namespace, pod.uid)
        if new:
            self._placed.put(namespace, pod.uid, new)
        if old or new:
            self._pods.move(namespace, old, new)

    def _spot_of(self, pod: Pod) -> Placed | None:
        if not pod.live:
            return None
        if pod.node:
            return pod
        entry = self._context.assumed.get(pod.uid)
        if not entry or not entry.on_its_way:
            return None
        if entry.node and (entry.pinned_to == (entry.node,) or not entry.nominated_node):
            return _Spot(pod.labels, entry.node)
        return None if entry.overdue else _Spot(pod.labels, SOMEWHERE)

    def _on_assumed(self, old: AssumedPod | None, new: AssumedPod | None) -> None:
        if entry := new or old:
            self._place(self._context.cached(entry.pod) or entry.pod)

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        over_limit = new.problem if new and new.node and new.live else ""
        self._set_problem(PODS, key, over_limit or self._context.pods.unreadable.get(key, ""))
        if pod := new or old:
            self._place(pod, gone=not new)

    def _on_endpoints(
        self, key: str, old: Mapping[str, str] | None, new: Mapping[str, str] | None
    ) -> None:
        self._set_problem(ENDPOINTS, key, self._endpoint_store.unreadable.get(key, ""))
        before, after = (None if each is None else _endpoint(key, each) for each in (old, new))
        self._endpoints.move(namespace_of(key), before, after)
