"""Carries out a pod's preparation: picks its nodes, holds their room and writes to its claims."""

from collections.abc import Sequence
from functools import partial

from extender.engine.nodes import some
from extender.engine.plugins import Outlook, Verb
from extender.pods.claims import SELECTED_NODE, Claim
from extender.pods.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.choice import Chooser
from extender.pods.volumes.claim_writer import Changes, Edit, Overtaken
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.holds import Holds
from extender.pods.volumes.leads import Leads
from extender.pods.volumes.preparation import Preparation
from extender.pods.volumes.storage import Storage


class Preparer:
    def __init__(self, storage: Storage, holds: Holds, leads: Leads) -> None:
        self._storage = storage
        self._writer = storage.writer
        self._holds = holds
        self._leads = leads
        self._chooser = Chooser(storage)

    def is_writing(self, pod: Pod) -> bool:
        return any(self._writer.is_writing(use.key) for use in pod.claims)

    def is_under_way(self, pod: Pod, preparation: Preparation) -> bool:
        waits = preparation.awaits_leads or preparation.gives_way
        return waits or self.is_writing(pod) or self._rests(pod)

    def release(self, pod: Pod) -> None:
        self._holds.release(pod)
        self._leads.end(pod.uid)

    def prepare(
        self,
        pod: Pod,
        demand: Demand,
        capacity: Capacity | None,
        preparation: Preparation,
        outlook: Outlook,
        verb: Verb,
    ) -> None:
        if self.is_writing(pod):
            return
        if preparation.gives_way or self._rests(pod):
            self.release(pod)
            return
        steering, among, edits = preparation.steering, outlook.viable, list(preparation.edits)
        nodes: Sequence[str] = ()
        if steering and some(kept := among & self._storage.index.only(steering.chosen)):
            among, nodes = kept, steering.chosen
        node = self._chooser.node(pod, among, preparation.wishes, outlook)
        if steering and capacity and not nodes:
            nodes = self._chooser.with_peers(
                node, steering, demand, preparation.wishes, outlook, capacity.scores
            )
            edits += steering.edits(nodes)
        # A nominee's victims may outlast any hold, so filter checks its choice again, and leads.
        if verb is Verb.FILTER:
            leads = [] if preparation.awaits_leads else preparation.leads
            self._holds.release(pod)
            if steering or leads or preparation.awaits_leads:
                targets = {each.name: nodes for each in (steering.volumes if steering else ())}
                self._holds.prepare(pod, demand, capacity, node, targets, renew=bool(leads))
            if leads:
                self._leads.begin(pod, node)
                edits += (Edit(v.claim.key, partial(self._select, v.name, node)) for v in leads)
        if edits:
            self._writer.now(edits, undo=partial(self.release, pod))

    def _rests(self, pod: Pod) -> bool:
        return any(self._writer.is_resting(use.key) for use in pod.claims)

    def _select(self, volume: str, node: str, claim: Claim) -> Changes:
        held = claim.future_volume == volume and volume in self._storage.ledger.holds
        if not held or claim.selected_node or claim.volume_name:
            raise Overtaken
        return {SELECTED_NODE: node}
