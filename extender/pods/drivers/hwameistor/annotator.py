"""Keeps a pod's real affinity and tolerations on its claims, where migrations read them."""

from collections.abc import Sequence
from functools import partial

from extender.engine.ledger import settled
from extender.engine.rules import Blocked
from extender.engine.signals import Topic
from extender.pods.cluster.affinity import AffinityAndTolerations
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.drivers.hwameistor import claim_annotations, planning
from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY, CHOSEN
from extender.pods.drivers.hwameistor.records import LVM_DRIVER
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.volumes.claim_writer import Changes, Edit

_PUT_BACK = "put back"


class Annotator:
    def __init__(self, state: HwameiStorState) -> None:
        self._state = state
        self._storage = state.storage
        self._context = context = state.storage.context
        self._confined: dict[str, Claim] = {}
        """By the name of the volume."""
        context.claim_annotations += claim_annotations.KEYS
        context.pods.subscribe(self._on_pod)
        context.claims.subscribe(self._on_claim)
        context.signals.subscribe(self._on_signal)
        state.storage.on_volume.append(lambda name, _existed: self._review(name))
        state.storage.on_report.append(self._on_report)
        state.storage.on_class.append(lambda _name: self._review_all())

    def start(self) -> None:
        for pod in self._context.pods:
            self._write_later(pod, only_if_missing=True)
        self._review_all()  # The claims record what is left to do, a predecessor's work included.

    def _review_all(self) -> None:
        for name in self._confined:
            self._review(name)

    def _review(self, volume: str) -> None:
        """The writer asks again whether to put the affinity back, just before it writes."""
        if (claim := self._confined.get(volume)) and self._context.acting:
            self._storage.writer.later(_PUT_BACK, Edit(claim.key, self._put_back))

    def _on_signal(self, topic: Topic) -> None:
        if self._confined and topic == settled(topic[1]):
            self._review(topic[1])

    def _on_report(self, nodes: Sequence[str]) -> None:
        for name, claim in self._confined.items():
            if nodes[0] in claim.annotations.get(CHOSEN, ""):
                self._review(name)

    def _put_back(self, claim: Claim) -> Changes:
        if not claim_annotations.is_confined(claim) or not self._may_put_back(claim):
            return {}
        return claim_annotations.changes(claim, claim_annotations.read(claim))

    def _may_put_back(self, claim: Claim) -> bool:
        """Our choice has done its work, or would only keep the controller from suitable nodes."""
        storage, name = self._storage, claim.future_volume
        storage_class = storage.classes.get(claim.storage_class)
        if claim.volume_name or not storage_class or CHOSEN not in claim.annotations:
            return True
        if not claim.selected_node:
            return not storage.users.is_awaited(claim.key) and name not in storage.ledger.tentative
        try:
            planned = planning.plan_volume(claim, storage_class)
        except Blocked:
            return True
        if (volume := self._state.volumes.get(name)) and volume.nodes:
            # Until it has a config, the controller checks the nodes against the affinity again.
            safe = (
                len(volume.nodes) >= planned.replicas and not claim_annotations.read(claim).affinity
            )
            if volume.replica_nodes or safe or not set(volume.nodes) <= set(planned.targets):
                return True
        peers = set(planned.targets) - {claim.selected_node}
        return not peers or not all(storage.has_room_for(name, planned, each) for each in peers)

    def _of_bound_pod(
        self, its: AffinityAndTolerations, only_if_missing: bool, claim: Claim
    ) -> Changes:
        if claim_annotations.are_skipped(claim) or self._state.provisioner_of(claim) != LVM_DRIVER:
            return {}
        if CHOSEN in claim.annotations and not claim.volume_name:
            return {}
        has = claim_annotations.read(claim)
        return claim_annotations.changes(claim, has.over(its) if only_if_missing else its.over(has))

    def _write_later(self, pod: Pod, *, only_if_missing: bool) -> None:
        if pod.node and pod.live and pod.affinity != AffinityAndTolerations():
            changes = partial(self._of_bound_pod, pod.affinity, only_if_missing)
            for use in pod.claims:
                self._storage.writer.later("affinity", Edit(use.key, changes))

    def _on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        confined = self._confined.pop(old.future_volume, None) if old else None
        if new and claim_annotations.is_confined(new):
            self._confined[new.future_volume] = new
            self._review(new.future_volume)
        elif new and confined:
            self._storage.writer.later(
                _PUT_BACK, Edit(key, partial(_put_back_from_memory, confined))
            )

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if self._confined and old and old.waiting and not (new and new.waiting):
            for claim in self._storage.claims_of(old):
                self._review(claim.future_volume)
        if not self._context.acting:  # Whoever leads has it in hand, or `start` will.
            return
        # A toleration can be added to a running pod.
        if new and (not old or (old.node, old.affinity) != (new.node, new.affinity)):
            self._write_later(new, only_if_missing=False)


def _put_back_from_memory(confined: Claim, claim: Claim) -> Changes:
    """If someone has removed both of our annotations, only our memory has the real affinity."""
    unchanged = claim.annotations.get(AFFINITY) == confined.annotations.get(AFFINITY)
    if claim.uid != confined.uid or claim_annotations.is_confined(claim) or not unchanged:
        return {}
    return claim_annotations.changes(claim, claim_annotations.read(confined))
