"""Works out what a pod's claims ask of HwameiStor."""

import re
from dataclasses import dataclass, field

from extender.engine.ledger import Amounts
from extender.engine.plugins import Refusal
from extender.kube.quantity import format_bytes
from extender.pods.claims import Claim, StorageClass
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import ClaimUse, Pod
from extender.pods.storage import pools
from extender.pods.storage.hwameistor import DISK_DRIVER, LVM_DRIVER
from extender.pods.storage.reasons import blocked, not_yet
from extender.pods.storage.state import StorageState

MOST_REPLICAS = 4
LARGEST_CLAIM = 2**50


@dataclass(frozen=True, slots=True)
class ExistingVolume:
    claim: Claim
    name: str


@dataclass(frozen=True, slots=True)
class NewVolume:
    claim: Claim
    pool: str
    replicas: int
    thin: bool

    @property
    def name(self) -> str:
        return self.claim.future_volume

    @property
    def amounts(self) -> Amounts:
        return pools.amounts_of(self.pool, self.claim.size, self.thin)


@dataclass(slots=True)
class Demand:
    existing: list[ExistingVolume] = field(default_factory=list)
    new: list[NewVolume] = field(default_factory=list)

    @property
    def claims(self) -> list[Claim]:
        return [each.claim for each in self.existing] + [each.claim for each in self.new]

    @property
    def needs(self) -> dict[str, Amounts]:
        return {volume.name: volume.amounts for volume in self.new}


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
                demand.existing.append(ExistingVolume(claim, handle))
        elif claim.storage_class:
            storage_class = lookup.expect(state.classes, claim.storage_class)
            if storage_class and _is_ours(claim, storage_class.provisioner):
                if claim.phase != "Pending":
                    raise blocked("claim", claim, f"it is {claim.phase} but names no volume")
                demand.new.append(plan(claim, storage_class))
    return demand


def plan(claim: Claim, storage_class: StorageClass) -> NewVolume:
    """The volume that the LVM driver would make. Raises Blocked if it would refuse to."""
    parameters = storage_class.parameters

    def bad_parameter(name: str, expected: str) -> Blocked:
        found = f"is {parameters[name][:40]!r}" if name in parameters else "is missing"
        why = f"parameter {name} of StorageClass {claim.storage_class} {found}; {expected}"
        return blocked("class", claim, why)

    if parameters.get("poolClass") not in pools.POOL_CLASSES:
        raise bad_parameter("poolClass", "it must be HDD, SSD or NVMe")
    number = re.fullmatch(r"\+?0*([0-9])", parameters.get("replicaNumber", ""))
    replicas = int(number[1]) if number else 0
    if not 1 <= replicas <= MOST_REPLICAS:
        raise bad_parameter("replicaNumber", f"it must be a number from 1 to {MOST_REPLICAS}")
    thin = parameters.get("thin", "").lower() == "true"
    if thin:
        raise bad_parameter("thin", "this extender does not place thin volumes")
    if not pools.EXTENT <= claim.size <= LARGEST_CLAIM:
        limits = f"{format_bytes(pools.EXTENT)} to {format_bytes(LARGEST_CLAIM)}"
        why = (
            f"it requests {format_bytes(claim.size)}, "
            f"but volumes of StorageClass {claim.storage_class} can be {limits}"
        )
        raise blocked("size", claim, why)
    return NewVolume(claim, pools.pool_name(parameters["poolClass"]), replicas, thin)


def _find_claims(pod: Pod, state: StorageState, lookup: Lookup) -> list[Claim]:
    # All are looked up before any miss is raised, so that one round of reads fetches them all.
    found = {use.key: _current_claim(pod, use, state, lookup) for use in pod.claims}
    if missing := [key for key, claim in found.items() if not claim]:
        reason = f"cannot place the pod yet: claim {', '.join(missing)} has not been seen"
        raise Blocked(Refusal("unseen", reason), provisional=True)
    return [claim for claim in found.values() if claim]


def _current_claim(pod: Pod, use: ClaimUse, state: StorageState, lookup: Lookup) -> Claim | None:
    claim = lookup.expect(state.claims, use.key)
    if not claim:
        return None
    # kube-scheduler refuses both of these itself, so we are probably seeing a predecessor.
    foreign = use.ephemeral and claim.owner_uid not in ("", pod.uid)
    if foreign or claim.terminating:
        lookup.doubt(state.claims, use.key)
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
    if driver == DISK_DRIVER:
        raise blocked("class", claim, f"this extender does not place {DISK_DRIVER} volumes")
    if driver == LVM_DRIVER and claim.phase not in ("Pending", "Bound"):
        raise blocked("claim", claim, f"it is {claim.phase}")
    return driver == LVM_DRIVER
