"""One record for each pod that waits for a node, from its first decision until it has one."""

import enum
import math
from dataclasses import dataclass, field
from functools import partial

from extender.engine.nodes import NodeBitset
from extender.engine.plugins import Verb
from extender.engine.signals import Topic
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.rereads import Reread

UNSEEN_POD_LIMIT = 60.0
"""Longer than the pod watch can trail kube-scheduler's, so a pod that is still unseen is gone."""


def forgotten(uid: str) -> Topic:
    return (FORGOTTEN, uid)


FORGOTTEN = "pending pod"


class State(enum.Enum):
    NEW = enum.auto()
    """We have not answered for it."""
    INHERITED = enum.auto()
    """It waited when we began to lead. The previous leader's refusal may not show on it yet."""
    PASSED = enum.auto()
    REFUSED = enum.auto()
    """No node takes it as things are. It may evict."""
    PARKED = enum.auto()
    """A node may take it soon, so it may not evict."""
    PREEMPTION_DEFERRED = enum.auto()
    """Parked, and kube-scheduler has found victims. So even a final refusal is worth a retry."""
    UNPARKED = enum.auto()
    """Woken while parked. A preempt call may still belong to the cycle that parked it."""
    RETRY_OWED = enum.auto()
    """Such a call was turned down, so it is woken once more, and may then evict."""
    EVICTING = enum.auto()
    """preempt kept a node for it. Nothing that we see tells when its victims have made room."""
    WOKEN = enum.auto()


@dataclass(slots=True)
class LastRefusal:
    nodes: NodeBitset
    """Where a change can help. kube-scheduler retries by itself when its own refusals end."""
    reasons: frozenset[str] = frozenset()
    parked_for: str = ""
    """The one among them that is to end soon, if any."""
    of_a_sample: bool = False
    """`nodes` may be a sample, so a change elsewhere can help too."""
    filtered: bool = True
    """False if kube-scheduler's own filters kept it off every node, so that only preempt saw it."""


@dataclass(slots=True)
class Nomination:
    """What we have done to get a pod to a node outside kube-scheduler's sample."""

    node: str = ""
    """The one that we nominate now."""
    recent: tuple[str, ...] = ()
    """The last few, that one included. kube-scheduler's copy of the pod may still have any."""
    cleared: int = 0
    """How often that nomination was cleared before kube-scheduler offered us the node."""
    rejected: set[str] = field(default_factory=set)
    """Nodes that the model passes and kube-scheduler did not, in this round."""
    rounds: int = 0
    improvements: int = 0
    """Samples that we refused although they had a node that would do."""
    no_victims: bool = False
    """In this round, no node was found on which an eviction would make room."""
    preempted: bool = False
    """Preemption has taken the pod's nomination over, so we leave it alone."""


@dataclass(slots=True)
class PendingPod:
    pod: Pod
    state: State = State.NEW
    refusal: LastRefusal | None = None
    evicting_since: float = -math.inf
    reread: Reread | None = None
    first_waits: dict[Verb, float] = field(default_factory=dict)
    """When each verb first waited for it, where that may happen only once in a while."""
    nomination: Nomination = field(default_factory=Nomination)


class PendingPods:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_uid: dict[str, PendingPod] = {}
        context.pods.subscribe(self._on_pod)

    def __len__(self) -> int:
        return len(self._by_uid)

    def get(self, uid: str) -> PendingPod | None:
        return self._by_uid.get(uid)

    def of(self, pod: Pod) -> PendingPod:
        """The record of a pod that a verb has brought. It is not kept if the pod waits no more."""
        cached = self._context.cached(pod)
        if not (record := self._by_uid.get(pod.uid)):
            record = PendingPod(pod)
            if not cached:
                forget = partial(self.forget, pod.uid)
                self._context.deadlines.after(forgotten(pod.uid), UNSEEN_POD_LIMIT, forget)
            if not cached or cached.waiting:
                self._by_uid[pod.uid] = record
        record.pod = cached or pod
        return record

    def forget(self, uid: str) -> None:
        if self._by_uid.pop(uid, None):
            self._context.deadlines.cancel(forgotten(uid))
            self._context.signals.emit(forgotten(uid))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            self.forget(old.uid)
        if new and (record := self._by_uid.get(new.uid)):
            record.pod = new
            self._context.deadlines.cancel(forgotten(new.uid))
            if not new.waiting:
                self.forget(new.uid)
