"""What we read of Kubernetes' own storage objects."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.resources import Resource
from extender.kube.selectors import Topology, read_labels, read_topology
from extender.pods.cluster.claims import (
    CLASS_ANNOTATION,
    SNAPSHOT_GROUP,
    MatchCriteria,
    read_criteria,
)
from extender.pods.volumes.move_records import MOVES, Step, read_steps

SNAPSHOTS = Resource("VolumeSnapshot", f"{SNAPSHOT_GROUP}/v1", "volumesnapshots", custom=True)
SNAPSHOT_CONTENTS = Resource(
    "VolumeSnapshotContent", f"{SNAPSHOT_GROUP}/v1", "volumesnapshotcontents", custom=True
)

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_BETA_DEFAULT_CLASS = "storageclass.beta.kubernetes.io/is-default-class"


@dataclass(frozen=True, slots=True)
class AvailablePV:
    """What more it takes to match a PersistentVolume to a Pending claim."""

    criteria: MatchCriteria
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class PersistentVolume:
    driver: str
    handle: str
    storage_class: str
    size: int
    topology: Topology | None
    """Its node affinity."""
    claim_key: str
    claim_uid: str
    created: float
    """Unix time."""
    retained: bool
    """Its space outlasts it."""
    available: AvailablePV | None
    """Read only while it is Available."""
    node_name: str = ""
    """The node that its affinity names by `matchFields`, which `topology` leaves out."""
    moves: tuple[Step, ...] = ()


@dataclass(frozen=True, slots=True)
class SnapshotContent:
    handle: str
    source_handle: str
    """Its volume's. Empty if it was made by hand."""
    topology: Topology | None


@dataclass(frozen=True, slots=True)
class StorageClass:
    provisioner: str
    parameters: Mapping[str, str]
    waits_for_pod: bool
    topology: Topology | None
    """Its allowedTopologies."""
    default_since: str
    """If it is a default class, its creation time: the newest one wins."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    ready: bool
    content: str
    restore_size: int
    deleting: bool


def read_persistent_volume(volume: Fields) -> PersistentVolume:
    metadata, spec = volume.child("metadata"), volume.child("spec")
    csi, claim = spec.child("csi"), spec.child("claimRef")
    storage_class = metadata.child("annotations").text(CLASS_ANNOTATION)
    available = volume.child("status").text("phase") == "Available"
    return PersistentVolume(
        driver=sys.intern(csi.text("driver")),
        handle=csi.text("volumeHandle"),
        storage_class=sys.intern(storage_class or spec.text("storageClassName")),
        size=parse_quantity(spec.child("capacity").text("storage") or "0"),
        topology=_read_affinity(spec.child("nodeAffinity").child("required")),
        claim_key=f"{claim.text('namespace')}/{claim.text('name')}" if claim else "",
        claim_uid=claim.text("uid"),
        created=metadata.moment("creationTimestamp"),
        retained=spec.text("persistentVolumeReclaimPolicy") != "Delete",
        available=_read_available(volume) if available else None,
        node_name=_read_node_name(spec.child("nodeAffinity").child("required")),
        moves=read_steps(metadata.child("annotations").text(MOVES)),
    )


def _read_node_name(required: Fields) -> str:
    terms = required.children("nodeSelectorTerms")
    fields = (each for term in terms for each in term.children("matchFields"))
    names = [n for each in fields if each.text("operator") == "In" for n in each.texts("values")]
    return names[0] if len(names) == 1 else ""


def _read_affinity(required: Fields) -> Topology | None:
    """matchFields is left out, so the result may admit more nodes."""
    criteria = required.children("nodeSelectorTerms")
    return _shared(read_topology(criteria)) if criteria else None


@functools.lru_cache(maxsize=8192)
def _shared(topology: Topology) -> Topology:
    """So that a node's volumes have one copy."""
    return topology


def _read_available(volume: Fields) -> AvailablePV | None:
    leaving = volume.child("metadata").has("deletionTimestamp")
    return (
        None if leaving else AvailablePV(read_criteria(volume.child("spec")), read_labels(volume))
    )


def read_storage_class(storage_class: Fields) -> StorageClass:
    metadata = storage_class.child("metadata")
    annotations = metadata.child("annotations")
    is_default = "true" in (annotations.text(DEFAULT_CLASS), annotations.text(_BETA_DEFAULT_CLASS))
    allowed = storage_class.children("allowedTopologies")
    created = str(metadata.data.get("creationTimestamp") or "not yet")
    return StorageClass(
        storage_class.text("provisioner"),
        storage_class.text_map("parameters"),
        waits_for_pod=storage_class.text("volumeBindingMode") == "WaitForFirstConsumer",
        topology=read_topology(allowed, "matchLabelExpressions") or None,
        default_since=created if is_default else "",
    )


def read_snapshot(snapshot: Fields) -> Snapshot:
    status = snapshot.child("status")
    size = status.data.get("restoreSize") or 0  # The schema allows a bare number.
    return Snapshot(
        status.flag("readyToUse"),
        status.text("boundVolumeSnapshotContentName"),
        parse_quantity(str(size)),
        snapshot.child("metadata").has("deletionTimestamp"),
    )


def read_snapshot_content(content: Fields) -> SnapshotContent:
    spec = content.child("spec")
    source, criteria = spec.child("source"), spec.children("nodeAffinity")
    return SnapshotContent(
        content.child("status").text("snapshotHandle") or source.text("snapshotHandle"),
        source.text("volumeHandle"),
        read_topology(criteria, "matchLabelExpressions") or None,
    )
