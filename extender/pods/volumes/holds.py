"""Holds room for a pod's new volumes, from our answer until a node is chosen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from extender.engine.ledger import Hold, HoldKind
from extender.engine.nodes import UNKNOWN, Mask
from extender.engine.plugins import Assessment, Verb
from extender.kube.events import Notice
from extender.kube.resources import PODS
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked
from extender.pods.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.charges import WATCH_SKEW, Charges
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.promises import CHARGE_LIMIT
from extender.pods.volumes.stalls import stalled_claim
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume

# kube-scheduler writes the nomination straight after preempt, unless it drops the preemption.
NOMINATION_LIMIT = 5.0
OWN_WRITE_LIMIT = 1.0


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
        storage.on_class.append(lambda _: self.renominate())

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
        kind = HoldKind.NOMINATED if verb is Verb.PREEMPT else HoldKind.CHOSEN
        several = capacity and np.count_nonzero(nodes) > 1
        best = (
            int(np.where(nodes, capacity.scores, -1).argmax()) if capacity and several else UNKNOWN
        )
        for volume in self._own(pod, demand):
            if verb is Verb.PREEMPT:
                # Else another pod with this claim is ahead, and its write may be under way.
                if volume.name not in self._ledger.holds:
                    self._hold(pod, volume, nodes, kind)
            elif not capacity or not self._storage.needs_peers(volume):
                self._hold(pod, volume, nodes, kind, best)
            elif volume.targets:
                self._hold(
                    pod, volume, self._storage.index.only(volume.targets), HoldKind.CONFIRMED
                )
            else:
                self._hold(pod, volume, nodes | capacity.by_status, HoldKind.PEERS_CHOSEN)

    def prepare(
        self,
        pod: Pod,
        demand: Demand,
        capacity: Capacity | None,
        node: str,
        targets: Mapping[str, Sequence[str]],
        *,
        renew: bool,
    ) -> None:
        """`targets` is by volume. `renew` says that the pod has made progress."""
        for volume in self._own(pod, demand):
            if volume.claim.selected_node:
                continue
            if renew:
                self._limits.forget(volume.name)
            nodes = self._storage.index.only(targets.get(volume.name, [node]))
            if capacity and volume.name not in targets and self._storage.needs_peers(volume):
                nodes |= capacity.by_status
            self._hold(pod, volume, nodes, HoldKind.PREPARED)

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

    def stalls(self) -> Iterator[Notice]:
        for claim in self._limits.lapsed():
            if not self._charges.is_selected(claim.future_volume):
                why = "kube-scheduler gave it no node within holdTimeout; its pod's Events say why"
                yield stalled_claim(claim, why)
        for nominee in self._nominees.values():
            if nominee.lapsed:
                why = (
                    f"the pods that were evicted for it have not left {nominee.pod.nominated_node}"
                )
                yield from (stalled_claim(claim, why) for claim in nominee.claims)

    def _own(self, pod: Pod, demand: Demand) -> list[NewVolume]:
        """Without a populator's helper, which is charged already."""
        keys = {use.key for use in pod.claims}
        return [volume for volume in demand.new if volume.claim.key in keys]

    def _hold(
        self, pod: Pod, volume: NewVolume, nodes: Mask, kind: HoldKind, best: int = UNKNOWN
    ) -> None:
        shared, now = self._ledger.holds.get(volume.name), self._context.clock()
        owners = shared.owners | {pod.uid} if shared else frozenset([pod.uid])
        expires = self._limits.grant(volume.claim, preparing=kind is HoldKind.PREPARED)
        if kind is HoldKind.NOMINATED:
            expires = min(expires, now + NOMINATION_LIMIT)
        self._ledger.hold(
            volume.name, Hold(volume.amounts, nodes, owners, expires, kind, now, best)
        )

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
                if hold.kind is HoldKind.PREPARED:  # Only a write of our own can be under way.
                    self._limits.forget(name)
                    end = min(hold.expires, self._context.clock() + OWN_WRITE_LIMIT)
                    self._ledger.hold(name, replace(hold, expires=end))
                elif hold.kind is not HoldKind.NOMINATED and (later := self._limits.extend(name)):
                    self._ledger.hold(name, replace(hold, expires=later))
        if not new or not new.claims:
            return
        if new.waiting and new.nominated_node:
            self._nominate(new)
        else:
            self._withdraw(new)
        if new.node:
            # Its claims are settled by now. If a hold remains, the claim watch is just behind.
            for name, hold in self._undecided_holds(new):
                if hold.kind not in (HoldKind.PEERS_CHOSEN, HoldKind.CONFIRMED):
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
            pending = self._planner.demand(pod, Assessment(), self._storage.index.only([node])).new
        except Blocked:
            pending = []
        if not all(self._storage.could_make(each, node) for each in pending):
            pending = []
        nominee.claims = [each.claim for each in pending]
        unplaced = (each for each in pending if not each.claim.selected_node)
        needs = {} if nominee.lapsed else {each.name: each.amounts for each in unplaced}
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
