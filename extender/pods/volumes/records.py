"""What we read of Kubernetes' own storage objects."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields
from extender.kube.resources import Resource

SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
SNAPSHOTS = Resource("VolumeSnapshot", f"{SNAPSHOT_GROUP}/v1", "volumesnapshots", custom=True)
SNAPSHOT_CONTENTS = Resource(
    "VolumeSnapshotContent", f"{SNAPSHOT_GROUP}/v1", "volumesnapshotcontents", custom=True
)

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"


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
