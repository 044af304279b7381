"""Holds room for a pod's new volumes, from our answer until a node is chosen."""

from collections.abc import Iterator
from dataclasses import replace

from extender.engine.ledger import Hold, Until
from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment
from extender.pods.context import Context
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import Pod
from extender.pods.storage.capacity import Capacity
from extender.pods.storage.charges import WATCH_SKEW, Charges
from extender.pods.storage.demand import Demand, resolve
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import NewVolume

# kube-scheduler writes the nomination straight after preempt, unless it drops the preemption.
NOMINATION_LIMIT = 5.0


class Holds:
    def __init__(self, context: Context, state: StorageState, charges: Charges) -> None:
        self._context = context
        self._state = state
        self._charges = charges
        self._ledger = context.ledger
        self._nominees: dict[str, Pod] = {}
        context.pods.subscribe(self._on_pod)
        state.claims.subscribe(self._on_claim)
        state.classes.subscribe(lambda *_: self.renominate())

    def release(self, pod: Pod) -> None:
        """The pod is being scheduled again, so its last attempt has no write still to come."""
        for name, hold in self._undecided_holds(pod):
            if others := hold.owners - {pod.uid}:
                self._ledger.hold(name, replace(hold, owners=others))
            else:
                self._ledger.release(name)

    def take(
        self, pod: Pod, demand: Demand, capacity: Capacity | None, nodes: Mask, until: Until
    ) -> None:
        preempting = until is Until.NOMINATED
        limit = NOMINATION_LIMIT if preempting else self._context.options.hold_timeout
        expires = self._context.clock() + limit
        for volume in demand.pending:
            shared = self._ledger.holds.get(volume.name)
            if preempting and shared:
                continue  # Another pod with this claim is ahead, and its write may be under way.
            owners = shared.owners | {pod.uid} if shared else frozenset([pod.uid])
            hold = Hold(volume.amounts, nodes, owners, expires, until)
            spreads = isinstance(volume, NewVolume) and self._state.needs_peers(volume)
            if capacity and spreads and not preempting:
                hold = replace(hold, nodes=nodes | capacity.candidates, until=Until.PEERS_CHOSEN)
            self._ledger.hold(volume.name, hold)

    def _undecided_holds(self, pod: Pod) -> Iterator[tuple[str, Hold]]:
        """The holds made for this pod that no selected node has taken over."""
        for use in pod.claims:
            if claim := self._state.claims.get(use.key):
                name = claim.future_volume
                hold = self._ledger.holds.get(name)
                if hold and pod.uid in hold.owners and not self._charges.is_selected(name):
                    yield name, hold

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        now = self._context.clock()
        if old and not (new and new.uid == old.uid):
            self._withdraw(old)
            # kube-scheduler's write to the claim may still be queued, and will land.
            for name, hold in self._undecided_holds(old):
                if hold.until is not Until.NOMINATED:
                    expires = now + self._context.options.hold_timeout
                    self._ledger.hold(name, replace(hold, expires=expires))
        if not new:
            return
        if new.waiting and new.nominated_node:
            self._nominate(new)
        else:
            self._withdraw(new)
        if new.node:
            # Its claims are settled by now. If a hold remains, the claim watch is just behind.
            for name, hold in self._undecided_holds(new):
                if hold.until is not Until.PEERS_CHOSEN:
                    hold = replace(hold, nodes=self._state.index.only([new.node]))
                self._ledger.hold(name, replace(hold, expires=min(hold.expires, now + WATCH_SKEW)))

    def _on_claim(self, key: str, _old: object, _new: object) -> None:
        for pod in list(self._nominees.values()):
            if any(use.key == key for use in pod.claims):
                self._nominate(pod)

    def renominate(self) -> None:
        for pod in list(self._nominees.values()):
            self._nominate(pod)

    def _nominate(self, pod: Pod) -> None:
        self._nominees[pod.uid] = pod
        try:
            needs = resolve(pod, self._state, Lookup(Assessment())).needs
        except Blocked:
            needs = {}
        self._ledger.nominate(pod.uid, needs, pod.nominated_node, pod.priority)
        for name, hold in self._undecided_holds(pod):
            if hold.until is Until.NOMINATED:
                self._ledger.release(name)

    def _withdraw(self, pod: Pod) -> None:
        if self._nominees.pop(pod.uid, None):
            self._ledger.withdraw(pod.uid)
