"""Looks beyond the sample for a pod that we refused, one nomination after another.

kube-scheduler says that it rejects the nominated node only by offering a sample instead. That node
is then closed to the pod until a pod leaves it, it changes, or the lap ends.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, NodeBitset, some
from extender.engine.pacing import Backoff
from extender.engine.plugins import Assessment
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.rules import Rule
from extender.pods.sampling.nominations import (
    CYCLE_END,
    LIFETIME,
    Nomination,
    Nominations,
    nomination_ended,
)
from extender.pods.sampling.targets import SOME_NODE_EASED, Targets, eased

TRIES_IN_A_ROW = 24
"""Each also brings a new sample of at least a twentieth, so these go round the cluster."""
LAPS = Backoff(first=60, last=300)

SAMPLE: Rule[Any] = Rule(
    "sample",
    requires="kube-scheduler has offered a node that passes, if there is one",
    waits_for="kube-scheduler to try the node that we nominate",
    remedy="nothing, unless it lasts: then run doctor",
)
MISSED = SAMPLE.refusal(
    "node(s) cannot take the pod yet: it fits on a node outside kube-scheduler's sample"
)


@dataclass(slots=True)
class _Search:
    open: NodeBitset | None = None
    """All are, until one is closed."""
    checked: int = 0
    """The nodes that were eased before this have been opened again."""
    lap_ends: float = math.inf
    laps: int = 0
    tries: int = 0
    alone: set[str] = field(default_factory=set)
    """Nodes to try again when no other pod is nominated for them."""
    evictable: set[str] = field(default_factory=set)
    """Nodes that passed, and where kube-scheduler found victims that we have spared so far."""
    evicting: bool = False


class Searches:
    def __init__(
        self,
        context: Context,
        decide: Callable[[Pod, Mask], Decision],
        targets: Targets,
        nominations: Nominations,
    ) -> None:
        self._context = context
        self._index = context.index
        self._decide = decide
        self._targets = targets
        self._nominations = nominations
        self._by_pod: dict[str, _Search] = {}
        context.pods.subscribe(self._on_pod)

    def forget(self, uid: str) -> None:
        self._by_pod.pop(uid, None)

    def rejected(self, pod: Pod) -> None:
        """By kube-scheduler's own filters, on the node that we nominated."""
        ours = self._nominations.of(pod)
        if not ours or ours.tried:
            return
        search = self._search(pod)
        self._targets.rejected(ours.node)
        if ours.crowded:
            search.alone.add(ours.node)
        else:
            search.alone.discard(ours.node)
            unchanged = ~self._targets.eased_since(ours.made)
            self._close(search, self._index.only([ours.node]) & unchanged)

    def look(self, pod: Pod, sample: Mask) -> Decision:
        """The decision on every node that kube-scheduler may accept."""
        reads = Assessment()
        reads.depends_on.add(nomination_ended(pod))
        if self._nominations.is_foreign(pod):
            decision = self._decide(pod, sample)
        else:
            decision = self._beyond(pod, sample, reads)
        decision.assessments.append(reads)
        return decision

    def is_evicting(self, pod: Pod) -> bool:
        """Whether it has been through the nodes that might take it without an eviction."""
        search = self._by_pod.get(pod.uid)
        return search is not None and search.evicting

    def spare(self, pod: Pod, nodes: Sequence[str]) -> None:
        """kube-scheduler would evict on these. Only the nominated one may be missing later."""
        if pod.nominated_node in nodes and (search := self._by_pod.get(pod.uid)):
            search.evictable.add(pod.nominated_node)

    def must_wait(self, pod: Pod) -> bool:
        """For its failed cycle's write, which would clear the next nomination too."""
        ours = self._nominations.of(pod)
        return ours is not None and ours.tried and pod.preempts

    def advance(self, pod: Pod, decision: Decision, *, missed: bool) -> Nomination | None:
        """It is about to be woken. Returns the nomination to write first, if it needs one."""
        ours, viable = self._nominations.of(pod), decision.viable
        if ours and not ours.tried and viable[self._index.find(ours.node)]:
            return None
        plenty = np.count_nonzero(decision.passed) > self._context.nodes.count // 2
        if self._nominations.is_foreign(pod) or (plenty and not missed):
            return None
        search = self._search(pod)
        search.tries += 1
        if not self._nominations.allowed:
            return None
        node = self._targets.best(pod, decision, wary=search.open is not None)
        return self._nominations.begin_after_failure(pod, node)

    def concluded(self, pod: Pod, *, passed: bool) -> None:
        """filter has been called with our nomination on the pod."""
        # Only preemption clears a nomination, so that of a pod which never preempts is left to us.
        self._nominations.tried(pod, LIFETIME if passed else CYCLE_END * pod.preempts)

    def _beyond(self, pod: Pod, sample: Mask, reads: Assessment) -> Decision:
        admitting, search = self._targets.admitting(pod, reads), self._by_pod.get(pod.uid)
        if not search:
            return self._decide(pod, admitting | sample)

        ours = self._nominations.of(pod)
        own = ours.node if ours and not ours.tried else ""

        def decide() -> Decision:
            return self._decide(pod, (admitting | sample) & self._open(search, own, reads))

        decision = decide()
        if own:
            return decision
        if search.tries >= TRIES_IN_A_ROW and decision.can_advance:
            self._close(search, decision.viable)
            decision = decide()
        if not some(decision.viable):
            search.tries = 0
            if search.evictable:
                again = self._not_closed(search) | self._index.only(search.evictable)
                search.open, search.evictable, search.evicting = NodeBitset(again), set(), True
                return decide()
        return decision

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and self._by_pod and not (new and new.uid == old.uid and new.waiting):
            self.forget(old.uid)

    def _search(self, pod: Pod) -> _Search:
        return self._by_pod.setdefault(pod.uid, _Search())

    def _close(self, search: _Search, nodes: Mask) -> None:
        search.open = NodeBitset(self._not_closed(search) & ~nodes)
        if math.isinf(search.lap_ends):
            search.lap_ends = self._context.clock() + LAPS.delay(search.laps)

    def _not_closed(self, search: _Search) -> Mask:
        if self._context.clock() >= search.lap_ends:
            search.open, search.lap_ends, search.evicting = None, math.inf, False
            search.laps += 1
        checked, search.checked = search.checked, self._targets.now()
        if search.open is None:
            return self._index.known()
        nodes = search.open.mask(self._index) | self._targets.eased_since(checked)
        search.open = NodeBitset(nodes)
        return nodes

    def _open(self, search: _Search, own: str, reads: Assessment) -> Mask:
        nodes = self._not_closed(search)
        awaited = list(filter(self._nominations.is_awaited, search.alone - {own}))
        closed = np.flatnonzero(self._index.known() & ~nodes)
        if len(closed) > TRIES_IN_A_ROW:
            reads.depends_on.add(SOME_NODE_EASED)
        else:
            reads.depends_on.update(eased(self._index.names[at]) for at in closed)
        reads.depends_on.update(map(eased, awaited))
        reads.retry_on_timer |= bool(len(closed))
        return nodes & ~self._index.only(awaited)
