"""Holds room for a pod's new volumes, from our answer until a node is chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from extender.engine.ledger import Hold, HoldKind
from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment, Verb
from extender.kube.resources import PODS
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.charges import CHARGE_LIMIT, WATCH_SKEW, Charges
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.stalls import Stall
from extender.pods.volumes.storage import Storage

# kube-scheduler writes the nomination straight after preempt, unless it drops the preemption.
NOMINATION_LIMIT = 5.0


@dataclass(slots=True)
class _Nominee:
    pod: Pod
    ends: float
    claims: list[Claim] = field(default_factory=list)
    """Those that it keeps room for."""
    lapsed: bool = False


class Holds:
    def __init__(
        self, storage: Storage, planner: Planner, charges: Charges, limits: HoldLimits
    ) -> None:
        self._context = context = storage.context
        self._storage = storage
        self._planner = planner
        self._charges = charges
        self._limits = limits
        self._ledger = context.ledger
        self._nominees: dict[str, _Nominee] = {}
        self._nominated_with: dict[str, set[str]] = {}
        """By claim: the UIDs of the nominees that use it."""
        context.pods.subscribe(self._on_pod)
        storage.claims.subscribe(self._on_claim)
        storage.classes.subscribe(lambda *_: self.renominate())

    def release(self, pod: Pod) -> None:
        """The pod is being scheduled again, so its last attempt has no write still to come."""
        for name, hold in self._undecided_holds(pod):
            if others := hold.owners - {pod.uid}:
                self._ledger.hold(name, replace(hold, owners=others))
            else:
                self._end(name)

    def take(
        self, pod: Pod, demand: Demand, capacity: Capacity | None, nodes: Mask, verb: Verb
    ) -> None:
        preempting, now = verb is Verb.PREEMPT, self._context.clock()
        kind = HoldKind.NOMINATED if preempting else HoldKind.CHOSEN
        for volume in demand.new:
            shared = self._ledger.holds.get(volume.name)
            if preempting and shared:
                continue  # Another pod with this claim is ahead, and its write may be under way.
            owners = shared.owners | {pod.uid} if shared else frozenset([pod.uid])
            expires = self._limits.grant(volume.claim)
            if preempting:
                expires = min(expires, now + NOMINATION_LIMIT)
            hold = Hold(volume.amounts, nodes, owners, expires, kind, since=now)
            if capacity and self._storage.needs_peers(volume) and not preempting:
                hold = replace(hold, nodes=nodes | capacity.by_status, kind=HoldKind.PEERS_CHOSEN)
            self._ledger.hold(volume.name, hold)

    def renominate(self) -> None:
        for nominee in list(self._nominees.values()):
            with self._context.faults.guard(PODS, nominee.pod.key, nominee.pod.uid):
                self._keep_room(nominee)

    def tick(self) -> None:
        for name, hold in self._ledger.expire().items():
            self._limits.pause(name)
            if hold.kind is HoldKind.PEERS_CHOSEN:
                self._charges.replica_hold_expired(name)
        self._limits.tick()
        now = self._context.clock()
        for uid, nominee in self._nominees.items():
            if not nominee.lapsed and nominee.ends <= now:
                nominee.lapsed = True
                self._ledger.withdraw(uid)

    def stalls(self) -> Iterator[Stall]:
        for claim in self._limits.lapsed():
            if not self._charges.is_selected(claim.future_volume):
                why = "kube-scheduler gave it no node within holdTimeout; its pod's Events say why"
                yield Stall(claim, why)
        for nominee in self._nominees.values():
            if nominee.lapsed:
                why = (
                    f"the pods that were evicted for it have not left {nominee.pod.nominated_node}"
                )
                yield from (Stall(claim, why) for claim in nominee.claims)

    def _end(self, name: str) -> None:
        self._ledger.release(name)
        self._limits.pause(name)

    def _undecided_holds(self, pod: Pod) -> Iterator[tuple[str, Hold]]:
        """The holds made for this pod that no selected node has taken over."""
        for use in pod.claims:
            if claim := self._storage.claims.get(use.key):
                name = claim.future_volume
                hold = self._ledger.holds.get(name)
                if hold and pod.uid in hold.owners and not self._charges.is_selected(name):
                    yield name, hold

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid):
            self._withdraw(old)
            # kube-scheduler's write to the claim may still be queued, and will land.
            for name, hold in self._undecided_holds(old):
                if hold.kind is not HoldKind.NOMINATED and (end := self._limits.extend(name)):
                    self._ledger.hold(name, replace(hold, expires=end))
        if not new or not new.claims:
            return
        if new.waiting and new.nominated_node:
            self._nominate(new)
        else:
            self._withdraw(new)
        if new.node:
            # Its claims are settled by now. If a hold remains, the claim watch is just behind.
            for name, hold in self._undecided_holds(new):
                if hold.kind is not HoldKind.PEERS_CHOSEN:
                    hold = replace(hold, nodes=self._storage.index.only([new.node]))
                expires = min(hold.expires, self._context.clock() + WATCH_SKEW)
                self._ledger.hold(name, replace(hold, expires=expires))
                self._limits.forget(name)

    def _on_claim(self, key: str, _old: object, _new: object) -> None:
        for uid in self._nominated_with.get(key, ()):
            self._keep_room(self._nominees[uid])

    def _nominate(self, pod: Pod) -> None:
        ends = self._context.clock() + CHARGE_LIMIT * self._context.options.hold_timeout
        nominee = self._nominees.setdefault(pod.uid, _Nominee(pod, ends))
        nominee.pod = pod
        for use in pod.claims:
            self._nominated_with.setdefault(use.key, set()).add(pod.uid)
        self._keep_room(nominee)

    def _keep_room(self, nominee: _Nominee) -> None:
        pod, node = nominee.pod, nominee.pod.nominated_node
        try:
            pending = self._planner.demand(pod, Lookup(Assessment())).new
        except Blocked:
            pending = []
        if not all(self._storage.could_make(each, node) for each in pending):
            pending = []
        nominee.claims = [each.claim for each in pending]
        needs = {} if nominee.lapsed else {each.name: each.amounts for each in pending}
        self._ledger.nominate(pod.uid, needs, node, pod.priority)
        for name, hold in self._undecided_holds(pod):
            if hold.kind is HoldKind.NOMINATED:
                self._end(name)

    def _withdraw(self, pod: Pod) -> None:
        if nominee := self._nominees.pop(pod.uid, None):
            self._ledger.withdraw(pod.uid)
            for use in nominee.pod.claims:
                self._nominated_with[use.key].discard(pod.uid)
                if not self._nominated_with[use.key]:
                    del self._nominated_with[use.key]
