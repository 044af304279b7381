"""The volumes behind claims: those that exist, and those that the drivers would make."""

import re
from dataclasses import dataclass

from extender.engine.ledger import Amounts
from extender.engine.plugins import Refusal
from extender.kube.quantity import format_bytes
from extender.pods.claims import Claim, StorageClass
from extender.pods.plugin import Blocked
from extender.pods.storage import pools
from extender.pods.storage.reasons import blocked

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
    beside: tuple[tuple[tuple[str, ...], Refusal], ...] = ()
    """Sets of nodes that its source confines it to, each with the refusal for the others."""
    scratch: int = 0
    """Bytes needed only while it is being made."""

    @property
    def name(self) -> str:
        return self.claim.future_volume

    @property
    def size(self) -> int:
        return self.claim.size

    @property
    def amounts(self) -> Amounts:
        return pools.amounts_of(self.pool, self.claim.size + self.scratch, self.thin)


@dataclass(frozen=True, slots=True)
class NewDisk:
    claim: Claim
    disk_class: str
    size: int

    @property
    def name(self) -> str:
        return self.claim.future_volume

    @property
    def amounts(self) -> Amounts:
        return {pools.disks_of(self.disk_class): self.size}


def plan_volume(claim: Claim, storage_class: StorageClass) -> NewVolume:
    """Raises Blocked if the LVM driver would refuse the class or the size."""
    parameters = storage_class.parameters
    pool = pools.pool_name(_pool_class(claim, storage_class, "poolClass"))
    replicas = _whole_number(parameters.get("replicaNumber", ""))
    if not replicas or replicas > MOST_REPLICAS:
        expected = f"it must be a number from 1 to {MOST_REPLICAS}"
        raise _bad_parameter(claim, storage_class, "replicaNumber", expected)
    thin = parameters.get("thin", "").lower() == "true"
    if thin and replicas > 1:
        raise _bad_parameter(claim, storage_class, "replicaNumber", "with thin it must be 1")
    if thin and parameters.get("convertible", "").lower() == "true":
        raise _bad_parameter(claim, storage_class, "convertible", "with thin it must be false")
    _check_size(claim, pools.EXTENT)
    return NewVolume(claim, pool, replicas, thin)


def plan_disk(claim: Claim, storage_class: StorageClass) -> NewDisk:
    """Raises Blocked if the disk driver would refuse the class or the size."""
    disk_class = _pool_class(claim, storage_class, "diskType")
    smallest = _whole_number(storage_class.parameters.get("minCap", "0"))
    if smallest is None or smallest > LARGEST_CLAIM:
        expected = f"it must be a plain number of bytes, up to {LARGEST_CLAIM}"
        raise _bad_parameter(claim, storage_class, "minCap", expected)
    _check_size(claim, 1)
    return NewDisk(claim, disk_class, max(claim.size, smallest))


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\+?[0-9]{1,19}", text) else None


def _pool_class(claim: Claim, storage_class: StorageClass, parameter: str) -> str:
    if storage_class.parameters.get(parameter) not in pools.POOL_CLASSES:
        raise _bad_parameter(claim, storage_class, parameter, "it must be HDD, SSD or NVMe")
    return storage_class.parameters[parameter]


def _bad_parameter(claim: Claim, storage_class: StorageClass, name: str, expected: str) -> Blocked:
    value = storage_class.parameters.get(name)
    found = "is missing" if value is None else f"is {value[:40]!r}"
    why = f"parameter {name} of StorageClass {claim.storage_class} {found}; {expected}"
    return blocked("class", claim, why)


def _check_size(claim: Claim, smallest: int) -> None:
    if not smallest <= claim.size <= LARGEST_CLAIM:
        limits = f"{format_bytes(smallest)} to {format_bytes(LARGEST_CLAIM)}"
        why = (
            f"it requests {format_bytes(claim.size)} of storage, "
            f"but volumes of StorageClass {claim.storage_class} can be {limits}"
        )
        raise blocked("size", claim, why)
