"""Works out what a pod's claims ask of HwameiStor."""

from dataclasses import dataclass, field

from extender.engine.ledger import Amounts
from extender.engine.messages import some_of
from extender.engine.plugins import Refusal
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import ClaimUse, Pod
from extender.pods.storage.hwameistor import DISK_DRIVER, LVM_DRIVER
from extender.pods.storage.reasons import blocked, not_yet
from extender.pods.storage.sources import follow_source
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import ExistingVolume, NewDisk, NewVolume, plan_disk, plan_volume


@dataclass(slots=True)
class Demand:
    existing: list[ExistingVolume] = field(default_factory=list)
    new: list[NewVolume] = field(default_factory=list)
    existing_disks: list[ExistingVolume] = field(default_factory=list)
    new_disks: list[NewDisk] = field(default_factory=list)

    @property
    def lvm(self) -> list[ExistingVolume | NewVolume]:
        return [*self.existing, *self.new]

    @property
    def raw(self) -> list[ExistingVolume | NewDisk]:
        return [*self.existing_disks, *self.new_disks]

    @property
    def pending(self) -> list[NewVolume | NewDisk]:
        return [*self.new, *self.new_disks]

    @property
    def needs(self) -> dict[str, Amounts]:
        return {each.name: each.amounts for each in self.pending}


def resolve(pod: Pod, state: StorageState, lookup: Lookup) -> Demand:
    """Raises Blocked."""
    demand = Demand()
    for claim in _find_claims(pod, state, lookup):
        if claim.volume_name:
            driver, handle = _bound_volume(claim, state, lookup)
            if _is_ours(claim, driver):
                if not handle:
                    why = f"PersistentVolume {claim.volume_name} has no volumeHandle"
                    raise blocked("claim", claim, why)
                kind = demand.existing if driver == LVM_DRIVER else demand.existing_disks
                kind.append(ExistingVolume(claim, handle))
        elif claim.storage_class:
            storage_class = lookup.expect(state.classes, claim.storage_class)
            if not storage_class or not _is_ours(claim, storage_class.provisioner):
                continue
            if claim.phase != "Pending":
                raise blocked("claim", claim, f"it is {claim.phase} but names no volume")
            if storage_class.provisioner == LVM_DRIVER:
                demand.new.append(follow_source(plan_volume(claim, storage_class), state, lookup))
            else:
                demand.new_disks.append(plan_disk(claim, storage_class))
    return demand


def _find_claims(pod: Pod, state: StorageState, lookup: Lookup) -> list[Claim]:
    # All are looked up before any miss is raised, so that one round of reads fetches them all.
    found = {use.key: _current_claim(pod, use, state, lookup) for use in pod.claims}
    if missing := [key for key, claim in found.items() if not claim]:
        reason = f"node(s) cannot take the pod yet: claim {some_of(missing)} has not been seen"
        raise Blocked(Refusal("unseen", reason), provisional=True)
    return [claim for claim in found.values() if claim]


def _current_claim(pod: Pod, use: ClaimUse, state: StorageState, lookup: Lookup) -> Claim | None:
    claim = lookup.expect(state.claims, use.key)
    if not claim:
        return None
    # kube-scheduler refuses both of these itself, so we are probably seeing a predecessor.
    foreign = use.ephemeral and claim.owner_uid not in ("", pod.uid)
    if foreign or claim.terminating:
        lookup.mark_for_refresh(state.claims, use.key)
    return None if foreign else claim


def _bound_volume(claim: Claim, state: StorageState, lookup: Lookup) -> tuple[str, str]:
    """The driver and handle of a claim's volume."""
    if volume := lookup.expect(state.persistent_volumes, claim.volume_name):
        return volume.driver, volume.handle
    storage_class = lookup.find(state.classes, claim.storage_class)
    if storage_class and storage_class.provisioner not in (LVM_DRIVER, DISK_DRIVER):
        return storage_class.provisioner, ""
    why = f"its PersistentVolume {claim.volume_name} has not been seen"
    raise Blocked(not_yet("unseen", claim, why), provisional=True)


def _is_ours(claim: Claim, driver: str) -> bool:
    ours = driver in (LVM_DRIVER, DISK_DRIVER)
    if ours and claim.phase not in ("Pending", "Bound"):
        raise blocked("claim", claim, f"it is {claim.phase}")
    return ours
