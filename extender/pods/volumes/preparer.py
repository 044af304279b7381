"""Picks the nodes for a pod's ClaimPatches, reserves their room and writes to the claims."""

from collections.abc import Mapping, Sequence
from functools import partial

from extender.engine.nodes import some
from extender.engine.plugins import FeasibleNodes, Verb
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.claims import SELECTED_NODE, Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.choice import Chooser
from extender.pods.volumes.claim_patches import ClaimPatches
from extender.pods.volumes.claim_writer import Changes, Edit, ObsoleteEdit
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.records import Answer, AnswerKind
from extender.pods.volumes.storage import Storage


class Preparer:
    def __init__(self, storage: Storage, reservations: Reservations) -> None:
        self._storage = storage
        self._writer = storage.writer
        self._reservations = reservations
        self._assumed = storage.context.assumed
        self._chooser = Chooser(storage)

    def is_writing(self, pod: Pod) -> bool:
        return any(self._writer.is_writing(use.key) for use in pod.claims)

    def is_under_way(self, pod: Pod, patches: ClaimPatches) -> bool:
        waits = patches.awaits_first or patches.gives_way
        return waits or self.is_writing(pod) or self._in_backoff(pod)

    def release(self, pod: Pod) -> None:
        self._reservations.withdraw(pod)
        self._assumed.forget(pod)

    def prepare(
        self,
        pod: Pod,
        demand: Demand,
        capacity: Capacity | None,
        patches: ClaimPatches,
        feasible: FeasibleNodes,
        verb: Verb,
    ) -> None:
        if self.is_writing(pod):
            return
        if patches.gives_way or self._in_backoff(pod):
            self.release(pod)
            return
        placement, among, edits = patches.replicas, feasible.viable, list(patches.edits)
        nodes: Sequence[str] = ()  # Those of the replicas, while `node` is the pod's own.
        if placement and some(kept := among & self._storage.index.only(placement.chosen)):
            among, nodes = kept, placement.chosen
        node = self._chooser.node(pod, among, placement, patches.preferences, feasible)
        if placement and capacity and not nodes:
            nodes = self._chooser.with_peers(
                node, placement, demand, patches.preferences, feasible, capacity.scores
            )
            edits += placement.edits(nodes)
        # A nominee's victims may outlast any reservation, so no claim goes first before filter.
        if verb is Verb.FILTER:
            provision_first = [] if patches.awaits_first else patches.provision_first
            goes_first = bool(provision_first) or patches.awaits_first
            self._reservations.withdraw(pod)
            if placement or goes_first:
                targets = {each.name: nodes for each in (placement.volumes if placement else ())}
                self._reserve(pod, demand, capacity, node, targets, progress=goes_first)
            if goes_first:
                self._assumed.assume(pod, Basis.KEPT, self._storage.index.only([node]), nodes)
            else:
                possible = feasible.viable & self._storage.index.only(nodes) if nodes else among
                self._assumed.assume(pod, Basis.CHOSEN, possible, nodes)
            edits += (
                Edit(v.claim.key, partial(self._select, v.name, node)) for v in provision_first
            )
        if edits:
            self._writer.now(edits, undo=partial(self.release, pod))

    def _reserve(
        self,
        pod: Pod,
        demand: Demand,
        capacity: Capacity | None,
        node: str,
        targets: Mapping[str, Sequence[str]],
        *,
        progress: bool,
    ) -> None:
        """`targets` has the chosen nodes of the volumes whose replicas we place."""
        for volume in demand.own:
            if not volume.claim.selected_node:
                nodes = self._storage.index.only(targets.get(volume.name, [node]))
                if capacity and volume.name not in targets and self._storage.needs_peers(volume):
                    nodes |= capacity.by_status
                answer = Answer(AnswerKind.PREPARING, volume, nodes)
                self._reservations.answer(pod, answer, progress=progress)

    def _in_backoff(self, pod: Pod) -> bool:
        return any(self._writer.in_backoff(use.key) for use in pod.claims)

    def _select(self, volume: str, node: str, claim: Claim) -> Changes:
        reserved = claim.future_volume == volume and volume in self._storage.ledger.tentative
        if not reserved or claim.selected_node or claim.volume_name:
            raise ObsoleteEdit
        return {SELECTED_NODE: node}
