"""Where the pods that have no node yet are assumed to be going.

kube-scheduler never tells an extender which node won. So from filter until the pod is bound, this
table is all that the rules know of a pod on its way.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from extender.engine.deadlines import Deadlines
from extender.engine.groups import Groups
from extender.engine.nodes import Mask, NodeIndex
from extender.engine.signals import Clock, Signals, Topic
from extender.kube.store import Store
from extender.pods.cluster.pod import Pod

WINNER_LIMIT = 10.0
"""Seconds that others wait to learn the node of a pod without claims. With claims, holdTimeout."""

KEPT_NODE_RELEASED = ("assumed pods", "kept")


def assumed_with(claim_key: str) -> Topic:
    """Something has changed for an assumed pod that uses this claim."""
    return ("assumed pods", claim_key)


def node_settled(uid: str) -> Topic:
    """A pod that was passed for several nodes has one now, or is no longer on its way."""
    return ("node of an assumed pod", uid)


class Basis(enum.Enum):
    """Why a pod is assumed to be on its way."""

    PASSED = enum.auto()
    """filter passed it, and kube-scheduler chooses one of the nodes."""
    INHERITED = enum.auto()
    """It waited when we began to lead, so the previous leader may have passed it."""
    CHOSEN = enum.auto()
    """We have chosen its replicas' nodes, and it is parked while we write them to its claims."""
    KEPT = enum.auto()
    """One of its volumes was just made on the node, but kube-scheduler does not count it there."""
    NOMINATING = enum.auto()
    """We refused its sample for a better node, and kube-scheduler has yet to hear of that node."""
    NOMINATED = enum.auto()
    """We have nominated the node. kube-scheduler may still turn it down."""
    BINDING = enum.auto()
    """bind was called for it."""


NOMINEES = (Basis.NOMINATING, Basis.NOMINATED)


class AssumedPod(Struct, frozen=True):
    pod: Pod
    basis: Basis | None = None
    """None if only its volumes say where it must go."""
    nodes: Mask | None = None
    """Where the basis lets it go. The mask may be older than the index."""
    only_node: str = ""
    """If the basis leaves it just one."""
    since: float = -math.inf
    """When others began to wait for it. Its repeated attempts renew nothing."""
    until: float = math.inf
    overdue: bool = False
    """Others have waited long enough for its node to show."""
    replica_nodes: tuple[str, ...] = ()
    """Those that we have chosen for its new replicated volumes."""
    pinned_to: tuple[str, ...] = ()
    """The only nodes that its volumes allow, made or being made. Empty if they allow any."""
    provisioning: bool = False
    """One of its claims has a node and no volume yet. No time limit runs meanwhile."""
    half_placed: bool = False
    """Its volumes pin it, and one of its claims still has no node."""

    @property
    def on_its_way(self) -> bool:
        return self.basis is not None or self.provisioning

    @property
    def is_kept(self) -> bool:
        """Whether it would be stranded beside its volume, if another pod took its node now.

        When a write to a claim fails, kube-scheduler frees the node before we hear of that.
        """
        may_fail = self.basis is Basis.PASSED and self.half_placed and bool(self.node)
        return may_fail or self.basis is Basis.KEPT

    @property
    def nominated_node(self) -> str:
        return self.only_node if self.basis in NOMINEES else ""

    @property
    def node(self) -> str:
        """Empty while it may still go to several."""
        return self.only_node or (self.pinned_to[0] if len(self.pinned_to) == 1 else "")


Listener = Callable[[AssumedPod | None, AssumedPod | None], None]


class AssumedPods:
    def __init__(
        self,
        pods: Store[Pod],
        index: NodeIndex,
        signals: Signals,
        deadlines: Deadlines,
        clock: Clock,
        timeout: float,
    ) -> None:
        self._pods = pods
        self._index = index
        self._signals = signals
        self._deadlines = deadlines
        self._clock = clock
        self._timeout = timeout
        self._by_uid: dict[str, AssumedPod] = {}
        self.by_claim: Groups[str, str, AssumedPod] = Groups()
        self.by_namespace: Groups[str, str, AssumedPod] = Groups()
        self.by_basis: Groups[Basis | None, str, AssumedPod] = Groups()
        """Each is by UID within its groups."""
        self.uncounted: dict[str, AssumedPod] = {}
        """By UID: those that need a node on which kube-scheduler may not be counting them."""
        self.listeners: list[Listener] = []
        """Each gets a pod's old and new entry."""
        pods.subscribe(self._on_pod)

    def __iter__(self) -> Iterator[AssumedPod]:
        return iter(self._by_uid.values())

    def get(self, uid: str) -> AssumedPod | None:
        return self._by_uid.get(uid)

    def basis_of(self, pod: Pod) -> Basis | None:
        return entry.basis if (entry := self._by_uid.get(pod.uid)) else None

    def assume(
        self, pod: Pod, basis: Basis, nodes: Mask, replica_nodes: Sequence[str] = ()
    ) -> None:
        """The pod goes to one of these nodes, in place of any that were assumed before."""
        cached = self._pods.get(pod.key)
        if cached and cached.uid == pod.uid and not cached.waiting:
            return
        now, old = self._clock(), self._by_uid.get(pod.uid) or AssumedPod(pod)
        only = self._index.names[int(nodes.argmax())] if np.count_nonzero(nodes) == 1 else ""
        since, overdue = now, False
        if old.basis and (old.basis is basis is Basis.KEPT or not (old.only_node or only)):
            since, overdue = old.since, old.overdue
        new = replace(
            old,
            pod=pod,
            basis=basis,
            nodes=nodes,
            only_node=only,
            since=since,
            until=now + self._timeout,
            overdue=overdue,
            replica_nodes=tuple(replica_nodes) or old.replica_nodes,
        )
        self._put(new)

    def forget(self, pod: Pod) -> None:
        """Its attempt has failed. What its volumes say still holds."""
        if (old := self._by_uid.get(pod.uid)) and old.basis:
            new = AssumedPod(
                old.pod,
                pinned_to=old.pinned_to,
                provisioning=old.provisioning,
                half_placed=old.half_placed,
            )
            self._put(new)

    def pin(self, pod: Pod, nodes: Sequence[str], *, provisioning: bool, half_placed: bool) -> None:
        """Record what a waiting pod's volumes say."""
        old, pinned = self._by_uid.get(pod.uid) or AssumedPod(pod), tuple(nodes)
        if (pinned, provisioning, half_placed) == (
            old.pinned_to,
            old.provisioning,
            old.half_placed,
        ):
            return
        new = replace(old, pinned_to=pinned, provisioning=provisioning, half_placed=half_placed)
        renewed = old.provisioning and not provisioning
        self._put(replace(new, until=self._clock() + self._timeout) if renewed else new)

    def _put(self, new: AssumedPod) -> None:
        uid = new.pod.uid
        if not (new.on_its_way or new.pinned_to):
            self._remove(uid)
            return
        ends = new.until if new.basis and not new.provisioning else math.inf
        if new.basis and not new.node and not new.overdue:
            ends = min(ends, new.since + (self._timeout if new.pod.claims else WINNER_LIMIT))
        self._deadlines.at(("assumed", uid), ends, partial(self._on_deadline, uid))
        self._replace(new.pod, new)

    def _remove(self, uid: str) -> None:
        if old := self._by_uid.get(uid):
            self._deadlines.cancel(("assumed", uid))
            self._replace(old.pod, None)

    def _replace(self, pod: Pod, new: AssumedPod | None) -> None:
        if old := self._by_uid.get(pod.uid):
            self.by_basis.drop(old.basis, pod.uid)
        if new:
            self._by_uid[pod.uid] = new
            self.by_basis.put(new.basis, pod.uid, new)
            self.by_namespace.put(pod.namespace, pod.uid, new)
            for use in pod.claims:
                self.by_claim.put(use.key, pod.uid, new)
        else:
            del self._by_uid[pod.uid]
            self.by_namespace.drop(pod.namespace, pod.uid)
            for use in pod.claims:
                self.by_claim.drop(use.key, pod.uid)
        was_kept = self.uncounted.pop(pod.uid, None)
        if new and (new.is_kept or new.basis is Basis.NOMINATING):
            self.uncounted[pod.uid] = new
        kept = self.uncounted.get(pod.uid)
        if was_kept and not (kept and (kept.basis, kept.node) == (was_kept.basis, was_kept.node)):
            self._signals.emit(KEPT_NODE_RELEASED)
        if old and old.basis is Basis.PASSED and not old.node:
            self._signals.emit(node_settled(pod.uid))
        for use in pod.claims:
            self._signals.emit(assumed_with(use.key))
        for listener in self.listeners:
            listener(old, new)

    def _on_deadline(self, uid: str) -> None:
        entry = self._by_uid[uid]
        if entry.until <= self._clock() and not entry.provisioning:
            self.forget(entry.pod)
        else:
            self._put(replace(entry, overdue=True))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not (pod := new or old) or not (entry := self._by_uid.get(pod.uid)):
            return
        if not (new and new.waiting):
            self._remove(pod.uid)
        elif new.labels != entry.pod.labels:
            self._put(replace(entry, pod=new))
