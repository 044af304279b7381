"""What we read of a CSIDriver, a CSIStorageCapacity and OpenEBS's LVMNode."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.resources import Resource
from extender.kube.selectors import Selector, read_selector
from extender.pods.volumes.volume import LARGEST_FIGURE

_STORAGE = "storage.k8s.io/v1"
CSI_DRIVERS = Resource("CSIDriver", _STORAGE, "csidrivers", verbs=("list", "watch"))
STORAGE_CAPACITIES = Resource(
    "CSIStorageCapacity", _STORAGE, "csistoragecapacities", verbs=("list", "watch")
)
LVM_NODES = Resource(
    "LVMNode", "local.openebs.io/v1alpha1", "lvmnodes", custom=True, verbs=("list", "watch")
)


@dataclass(frozen=True, slots=True)
class LvmNode:
    groups: Mapping[str, int]
    """Free bytes, by volume group."""
    written: float


@dataclass(frozen=True, slots=True)
class StorageCapacity:
    storage_class: str
    nodes: Selector | None
    """None matches no node."""
    free: int
    largest_volume: int
    written: float
    """Unix time, or 0."""


def publishes_capacity(driver: Fields) -> bool:
    return driver.child("spec").flag("storageCapacity")


def read_capacity(capacity: Fields) -> StorageCapacity:
    """As for kube-scheduler, either size stands in for the other."""
    free, largest = capacity.text("capacity"), capacity.text("maximumVolumeSize")
    nodes = read_selector(capacity.child("nodeTopology")) if capacity.has("nodeTopology") else None
    return StorageCapacity(
        sys.intern(capacity.text("storageClassName")),
        nodes if nodes and not nodes.problem else None,
        _bytes(free or largest),
        _bytes(largest or free),
        _written(capacity, "f:capacity"),
    )


def read_lvm_node(node: Fields) -> LvmNode:
    groups = node.children("volumeGroups")  # The schema allows a bare number for a size.
    free = {each.text("name"): _bytes(str(each.data.get("free") or 0)) for each in groups}
    return LvmNode(free, _written(node, "f:volumeGroups"))


def _written(anything: Fields, field: str) -> float:
    """The last write by the field's manager. Someone else's new label makes no figure fresh."""
    writes = anything.child("metadata").children("managedFields")
    own = (
        each for each in writes if not each.has("fieldsV1") or field in each.child("fieldsV1").data
    )
    return max((each.moment("time") for each in own), default=0)


def _bytes(quantity: str) -> int:
    return min(max(parse_quantity(quantity or "0"), 0), LARGEST_FIGURE)
