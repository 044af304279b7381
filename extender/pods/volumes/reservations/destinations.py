"""Follows where each waiting pod must go: to its volumes, or to the node that it is nominated for.

A pod's volumes can be made one after another. Once the first is on a node, the pod is stranded if
the room for the others, or its CPU, goes to someone else.
"""

import itertools
from collections.abc import Sequence

from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.pods.cluster.assumed import AssumedPod, Basis
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.demand import Planner
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.records import AnswerKind, Destination
from extender.pods.volumes.storage import Storage

MOST_SHARERS = 8
"""A claim's change is followed for so many of its waiting pods, and the others' own changes."""
MOST_PINNED_CLAIMS = 16
"""A pod with more claims has no room kept beside its volumes: the work grows as their square."""
MOST_PINNED_NODES = 4
"""A volume that more nodes can attach does not pin its pod."""


class Destinations:
    def __init__(self, storage: Storage, planner: Planner, reservations: Reservations) -> None:
        self._context = storage.context
        self._storage = storage
        self._planner = planner
        self._reservations = reservations
        storage.context.pods.subscribe(self._on_pod)
        storage.claims.subscribe(self._on_claim)
        storage.context.assumed.listeners.append(self._on_assumed)
        storage.on_class.append(lambda _name: self.rebuild())
        storage.on_volume.append(self._on_volume)

    def rebuild(self) -> None:
        for pod in [pod for pod in self._context.pods if self._is_followed(pod)]:
            with self._context.guard(pod):
                self._follow(pod)

    def _is_followed(self, pod: Pod) -> bool:
        return pod.waiting and bool(
            pod.claims and (self._context.is_ours(pod) or pod.nominated_node)
        )

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        followed = new if new and self._is_followed(new) else None
        if old and old.waiting and not followed:
            self._reservations.set_destination(old, None)
        if followed:
            self._follow(followed)

    def _on_assumed(self, old: AssumedPod | None, new: AssumedPod | None) -> None:
        entry = new or old
        pod = self._context.cached(entry.pod) if entry else None
        if not (pod and self._is_followed(pod)):
            return
        if (old.nominated_node if old else "") != (new.nominated_node if new else ""):
            self._follow(pod)
        elif old and new and new.basis is Basis.PASSED and new.only_node and not old.only_node:
            # The binding's nomination has named the winner.
            self._reservations.narrow(pod, new.only_node)

    def _on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        lost_its_node = bool(old and old.selected_node and new and not new.selected_node)
        for pod in itertools.islice(self._storage.waiting[key].values(), MOST_SHARERS):
            if self._is_followed(pod):
                self._follow(pod)
                if lost_its_node:
                    self._keep_node(pod)

    def _on_volume(self, name: str, _existed: bool) -> None:
        record = self._reservations.records.get(name)
        bound = self._storage.persistent_volumes.get(name)
        if key := (record and record.claim and record.claim.key) or (bound and bound.claim_key):
            self._on_claim(key, None, None)

    def _keep_node(self, pod: Pod) -> None:
        """Provisioning has failed, so kube-scheduler stops counting the pod on its node."""
        assumed = self._context.assumed
        if (entry := assumed.get(pod.uid)) and entry.basis and len(entry.pinned_to) == 1:
            assumed.assume(pod, Basis.KEPT, self._storage.index.only(entry.pinned_to))

    def _follow(self, pod: Pod) -> None:
        claims = self._storage.claims_of(pod)
        pinned_to = self._pinned_to(claims)
        pending = [claim for claim in claims if not claim.volume_name]
        provisioning = any(claim.selected_node for claim in pending)
        unplaced = not all(claim.selected_node for claim in pending)
        half_placed = unplaced and bool(pinned_to)
        self._context.assumed.pin(
            pod, pinned_to, provisioning=provisioning, half_placed=half_placed
        )
        destination = self._destination(pod, pinned_to) if unplaced else None
        self._reservations.set_destination(pod, destination)
        if pod.nominated_node:
            self._reservations.withdraw(pod, AnswerKind.PREEMPTING)

    def _destination(self, pod: Pod, pinned_to: Sequence[str]) -> Destination | None:
        entry, nominated_at = self._context.assumed.get(pod.uid), None
        nominated = (entry and entry.nominated_node) or pod.nominated_node
        # A pod that has passed, and is pinned there, keeps its room against higher priorities too.
        if nominated and not (entry and entry.basis and nominated in pinned_to):
            earlier = self._reservations.destination_of(pod)
            nominated_at = (earlier and earlier.nominated_at) or self._context.clock()
            nodes: Sequence[str] = [nominated]
        elif pinned_to and len(pod.claims) <= MOST_PINNED_CLAIMS and not pod.spec.gates:
            nodes = pinned_to
        else:
            return None
        try:
            new = self._planner.demand(pod, PluginResult(), self._storage.index.only(nodes)).new
        except Blocked:
            return None
        volumes = {each.name: each for each in new if not each.claim.selected_node}
        return Destination(pod, tuple(nodes), volumes, nominated_at)

    def _pinned_to(self, claims: Sequence[Claim]) -> Sequence[str]:
        """The nodes that all of these claims allow, in the order of the first one's replicas."""
        allowed = [nodes for nodes in map(self._nodes_of, claims) if nodes]
        common = [node for nodes in allowed[:1] for node in nodes]
        common = [node for node in common if all(node in nodes for nodes in allowed)]
        return common if len(common) <= MOST_PINNED_NODES else ()

    def _nodes_of(self, claim: Claim) -> Sequence[str]:
        """Empty if it allows any."""
        storage, selected = self._storage, [claim.selected_node] if claim.selected_node else []
        if not (bound := storage.persistent_volumes.get(claim.volume_name)):
            return selected
        if placed := storage.placed_volume(bound.handle):
            return placed.nodes if placed.pins_pod else ()
        if bound.topology:
            nodes = self._context.node_labels.within(bound.topology)
            return nodes if len(nodes) <= MOST_PINNED_NODES else ()
        driver = self._planner.driver_for(bound.driver)
        return selected if driver and not driver.generic else ()  # Its volume has yet to show.
