"""The volume that a claim would become, or why the driver would refuse it."""

import re

from extender.engine.rules import Blocked
from extender.kube.quantity import format_bytes
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations, pools
from extender.pods.drivers.hwameistor.claim_annotations import MOST_REPLICAS
from extender.pods.volumes.demand import CLASS
from extender.pods.volumes.reasons import blocked
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.rules import room
from extender.pods.volumes.volume import NewVolume

LARGEST_CLAIM = 2**50
_ONE_NODE = frozenset(["ReadWriteOnce", "ReadWriteOncePod"])


class NewLvmVolume(NewVolume, frozen=True):
    pool: pools.LvmPool


class NewDisk(NewVolume, frozen=True):
    pass


def plan_volume(claim: Claim, storage_class: StorageClass) -> NewLvmVolume:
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
    size, targets = pools.rounded(claim.size), claim_annotations.targets(claim, replicas)
    return NewLvmVolume(claim, pools.lvm_pool(pool, thin), size, replicas, targets=targets)


def plan_disk(claim: Claim, storage_class: StorageClass) -> NewDisk:
    """Raises Blocked if the disk driver would refuse the class or the size."""
    disk_class = _pool_class(claim, storage_class, "diskType")
    # The driver takes anything but a plain number, even 10Gi, to be 0.
    smallest = _whole_number(storage_class.parameters.get("minCap", "")) or 0
    if smallest > LARGEST_CLAIM:
        expected = f"it must be at most {LARGEST_CLAIM}"
        raise _bad_parameter(claim, storage_class, "minCap", expected)
    _check_size(claim, 1)
    if claim.criteria and (modes := claim.criteria.access_modes - _ONE_NODE):
        why = f"it asks for {min(modes)}, and a raw disk is only ReadWriteOnce"
        raise blocked(CLASS, claim, why)
    return NewDisk(claim, pools.disk_pool(disk_class), max(claim.size, smallest))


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
    return blocked(CLASS, claim, why)


def _check_size(claim: Claim, smallest: int) -> None:
    if not smallest <= claim.size <= LARGEST_CLAIM:
        limits = f"{format_bytes(smallest)} to {format_bytes(LARGEST_CLAIM)}"
        why = (
            f"it requests {format_bytes(claim.size)} of storage, "
            f"but volumes of StorageClass {claim.storage_class} can be {limits}"
        )
        raise blocked(room.size, claim, why)
