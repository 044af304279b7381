"""Keeps a pod's real affinity and tolerations on its claims, where migrations read them."""

from collections import OrderedDict
from functools import partial

from extender.pods.affinity import AffinityAndTolerations
from extender.pods.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations, planning
from extender.pods.drivers.hwameistor.claim_annotations import CHOSEN
from extender.pods.drivers.hwameistor.records import LVM_DRIVER
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.plugin import Blocked
from extender.pods.pod import Pod
from extender.pods.volumes.claim_writer import Changes, Edit

LOOKS_PER_TICK = 100
_PUT_BACK = "put back"


class Annotator:
    def __init__(self, state: HwameiStorState) -> None:
        self._state = state
        self._storage = state.storage
        self._context = context = state.storage.context
        self._steered: OrderedDict[str, Claim] = OrderedDict()
        context.claim_annotations += claim_annotations.KEYS
        context.pods.subscribe(self._on_pod)
        context.claims.subscribe(self._on_claim)

    def start(self) -> None:
        for pod in self._context.pods:
            self._write_later(pod, only_if_missing=True)

    def tick(self) -> None:
        """The claims record what is left to do, so this finishes a predecessor's work too."""
        writer = self._storage.writer
        for _ in range(min(len(self._steered), LOOKS_PER_TICK) if self._context.acting else 0):
            key, claim = next(iter(self._steered.items()))
            self._steered.move_to_end(key)
            if not writer.is_queued(_PUT_BACK, key) and self._steering_is_over(claim):
                writer.later(_PUT_BACK, Edit(key, self._put_back))

    def _put_back(self, claim: Claim) -> Changes:
        if CHOSEN not in claim.annotations or not self._steering_is_over(claim):
            return {}
        return claim_annotations.changes(claim, claim_annotations.read(claim))

    def _steering_is_over(self, claim: Claim) -> bool:
        """It has done its work, or would only keep the controller from nodes that will do."""
        storage, name = self._storage, claim.future_volume
        storage_class = storage.classes.get(claim.storage_class)
        if claim.volume_name or not storage_class:
            return True
        if not claim.selected_node:
            return not storage.users.is_awaited(claim.key) and name not in storage.ledger.holds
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

    def _on_claim(self, key: str, _old: Claim | None, new: Claim | None) -> None:
        if new and CHOSEN in new.annotations:
            self._steered[key] = new
        else:
            self._steered.pop(key, None)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not self._context.acting:  # Whoever leads has it in hand, or `start` will.
            return
        # A toleration can be added to a running pod.
        if new and (
            not old or (old.uid, old.node, old.affinity) != (new.uid, new.node, new.affinity)
        ):
            self._write_later(new, only_if_missing=False)
