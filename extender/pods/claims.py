"""What we read of Kubernetes' own storage objects."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import orjson

from extender.engine.nodes import LONGEST_NAME
from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.resources import Resource

SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
SNAPSHOTS = Resource("VolumeSnapshot", f"{SNAPSHOT_GROUP}/v1", "volumesnapshots", custom=True)
SNAPSHOT_CONTENTS = Resource(
    "VolumeSnapshotContent", f"{SNAPSHOT_GROUP}/v1", "volumesnapshotcontents", custom=True
)

AFFINITY = "hwameistor.io/affinity-annotations"
TOLERATIONS = "hwameistor.io/tolerations-annotations"
SKIP_AFFINITY = "hwameistor.io/skip-affinity-annotations"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
# Deprecated, but Kubernetes still lets it override spec.storageClassName.
CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"

MOST_SHARED = 4096
"""Characters. A longer text is not cached, where it would outlive its object."""


class AffinityAndTolerations(NamedTuple):
    """A pod's affinity and tolerations, as JSON with sorted keys. Each is empty if not set."""

    affinity: str = ""
    tolerations: str = ""

    def over(self, other: Self) -> Self:
        return type(self)(self.affinity or other.affinity, self.tolerations or other.tolerations)


def affinity_and_tolerations(
    affinity: str | bytes, tolerations: str | bytes
) -> AffinityAndTolerations:
    read = _shared if len(affinity) + len(tolerations) <= MOST_SHARED else _shared.__wrapped__
    return read(affinity, tolerations)


@functools.lru_cache(maxsize=4096)
def _shared(affinity: str | bytes, tolerations: str | bytes) -> AffinityAndTolerations:
    """Cached so that the pods and claims of one workload share one copy."""
    return AffinityAndTolerations(_canonical(affinity), _canonical(tolerations))


def _canonical(text: str | bytes) -> str:
    try:
        value = orjson.loads(text)
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode() if value else ""
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return str(text)


@dataclass(frozen=True, slots=True)
class DataSource:
    api_group: str
    kind: str
    key: str


@dataclass(frozen=True, slots=True)
class Claim:
    key: str
    uid: str
    storage_class: str
    size: int
    phase: str
    volume_name: str
    selected_node: str
    source: DataSource | None
    owner_uid: str
    terminating: bool
    preferences: AffinityAndTolerations
    skips_preferences: bool

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def future_volume(self) -> str:
        """The name that its volume gets if one is provisioned for it."""
        return f"pvc-{self.uid}"


@dataclass(frozen=True, slots=True)
class PersistentVolume:
    driver: str
    handle: str


@dataclass(frozen=True, slots=True)
class StorageClass:
    provisioner: str
    parameters: Mapping[str, str]
    waits_for_pod: bool
    default_since: str
    """If it is a default class, its creation time: the newest one wins."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    ready: bool
    content: str


def read_claim(claim: Fields) -> Claim:
    metadata, spec = claim.child("metadata"), claim.child("spec")
    annotations = metadata.child("annotations")
    namespace = metadata.text("namespace")
    owners = metadata.children("ownerReferences")
    return Claim(
        key=f"{namespace}/{metadata.text('name')}",
        uid=metadata.required_text("uid"),
        storage_class=sys.intern(
            annotations.text(CLASS_ANNOTATION)[: LONGEST_NAME + 1] or spec.text("storageClassName")
        ),
        size=parse_quantity(spec.child("resources").child("requests").text("storage") or "0"),
        phase=sys.intern(claim.child("status").text("phase") or "Pending"),
        volume_name=spec.text("volumeName"),
        selected_node=sys.intern(annotations.text(SELECTED_NODE)[: LONGEST_NAME + 1]),
        source=_read_source(spec.child("dataSourceRef") or spec.child("dataSource"), namespace),
        owner_uid=next((owner.text("uid") for owner in owners if owner.flag("controller")), ""),
        terminating=metadata.has("deletionTimestamp"),
        preferences=affinity_and_tolerations(
            annotations.text(AFFINITY), annotations.text(TOLERATIONS)
        ),
        skips_preferences=annotations.text(SKIP_AFFINITY) == "true",
    )


def _read_source(source: Fields, namespace: str) -> DataSource | None:
    if not source:
        return None
    key = f"{source.text('namespace') or namespace}/{source.required_text('name')}"
    return DataSource(source.text("apiGroup"), source.text("kind"), key)


def read_persistent_volume(volume: Fields) -> PersistentVolume:
    csi = volume.child("spec").child("csi")
    return PersistentVolume(sys.intern(csi.text("driver")), csi.text("volumeHandle"))


def read_storage_class(storage_class: Fields) -> StorageClass:
    metadata = storage_class.child("metadata")
    is_default = metadata.child("annotations").text(DEFAULT_CLASS) == "true"
    created = str(metadata.data.get("creationTimestamp") or "not yet")
    return StorageClass(
        storage_class.text("provisioner"),
        storage_class.text_map("parameters"),
        waits_for_pod=storage_class.text("volumeBindingMode") == "WaitForFirstConsumer",
        default_since=created if is_default else "",
    )


def read_snapshot(snapshot: Fields) -> Snapshot:
    status = snapshot.child("status")
    return Snapshot(status.flag("readyToUse"), status.text("boundVolumeSnapshotContentName"))


def read_snapshot_handle(content: Fields) -> str:
    given = content.child("spec").child("source").text("snapshotHandle")
    return content.child("status").text("snapshotHandle") or given
