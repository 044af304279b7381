"""What we read of a CSIDriver and a CSIStorageCapacity."""

import sys
from dataclasses import dataclass

from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.resources import Resource
from extender.kube.selectors import Selector, read_selector
from extender.pods.volumes.volume import LARGEST_FIGURE

_STORAGE = "storage.k8s.io/v1"
CSI_DRIVERS = Resource("CSIDriver", _STORAGE, "csidrivers", verbs=("list", "watch"))
FIGURES = Resource("CSIStorageCapacity", _STORAGE, "csistoragecapacities", verbs=("list", "watch"))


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


def read_figure(figure: Fields) -> StorageCapacity:
    """As for kube-scheduler, either size stands in for the other."""
    free, largest = figure.text("capacity"), figure.text("maximumVolumeSize")
    nodes = read_selector(figure.child("nodeTopology")) if figure.has("nodeTopology") else None
    writes = figure.child("metadata").children("managedFields")
    return StorageCapacity(
        sys.intern(figure.text("storageClassName")),
        nodes if nodes and not nodes.problem else None,
        _bytes(free or largest),
        _bytes(largest or free),
        max((each.moment("time") for each in writes), default=0),
    )


def _bytes(quantity: str) -> int:
    return min(max(parse_quantity(quantity or "0"), 0), LARGEST_FIGURE)
