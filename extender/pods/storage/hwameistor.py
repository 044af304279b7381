"""What we read of HwameiStor's objects."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields
from extender.kube.resources import Resource

LVM_DRIVER = "lvm.hwameistor.io"
DISK_DRIVER = "disk.hwameistor.io"

MIGRATE_STATE = "hwameistor.io/volume-migrate-state"
DATASET = "hwameistor.io/acceleration-dataset"
READY = "Ready"
OFFLINE = "Offline"

# Far above any real pool, and low enough that no sum or score overflows 64 bits.
LARGEST_FIGURE = 2**52


def _resource(kind: str) -> Resource:
    return Resource(kind, "hwameistor.io/v1alpha1", f"{kind.lower()}s", custom=True)


STORAGE_NODES = _resource("LocalStorageNode")
LOCAL_VOLUMES = _resource("LocalVolume")
LOCAL_SNAPSHOTS = _resource("LocalVolumeSnapshot")


@dataclass(frozen=True, slots=True)
class Pool:
    free_bytes: int
    free_slots: int
    largest_volume: int
    volumes: frozenset[str]


@dataclass(frozen=True, slots=True)
class StorageNode:
    state: str
    pools: Mapping[str, Pool]


@dataclass(frozen=True, slots=True)
class LocalVolume:
    pool: str
    size: int
    thin: bool
    state: str
    replica_nodes: tuple[str, ...]
    """Empty until the volume is placed."""
    accessible_nodes: tuple[str, ...]
    published_node: str
    migrating: bool
    dataset: bool

    @property
    def nodes(self) -> tuple[str, ...]:
        """Where it is, or else where it is going."""
        return self.replica_nodes or self.accessible_nodes


@dataclass(frozen=True, slots=True)
class LocalSnapshot:
    ready: bool
    nodes: tuple[str, ...]


def _figure(fields: Fields, key: str) -> int:
    return min(max(fields.integer(key), 0), LARGEST_FIGURE)


def _accessible_nodes(spec: Fields) -> tuple[str, ...]:
    return tuple(map(sys.intern, spec.child("accessibility").texts("nodes")))


def read_storage_node(node: Fields) -> StorageNode:
    status = node.child("status")
    pools = status.child("pools")
    return StorageNode(
        status.text("state"), {name: _read_pool(pools.child(name)) for name in pools.data}
    )


def _read_pool(pool: Fields) -> Pool:
    total = _figure(pool, "totalCapacityBytes")
    return Pool(
        free_bytes=total - _figure(pool, "usedCapacityBytes"),
        free_slots=_figure(pool, "totalVolumeCount") - _figure(pool, "usedVolumeCount"),
        largest_volume=_figure(pool, "volumeCapacityBytesLimit") or total,
        volumes=frozenset(pool.texts("volumes")),
    )


def read_local_volume(volume: Fields) -> LocalVolume:
    spec, status = volume.child("spec"), volume.child("status")
    annotations = volume.child("metadata").child("annotations")
    replicas = spec.child("config").children("replicas")
    return LocalVolume(
        pool=sys.intern(spec.text("poolName")),
        size=_figure(spec, "requiredCapacityBytes"),
        thin=spec.flag("thin"),
        state=sys.intern(status.text("state")),
        replica_nodes=tuple(sys.intern(each.required_text("hostname")) for each in replicas),
        accessible_nodes=_accessible_nodes(spec),
        published_node=sys.intern(status.text("publishedNode")),
        migrating=annotations.text(MIGRATE_STATE) == "migrateStarted",
        dataset=annotations.text(DATASET) == "true",
    )


def read_local_snapshot(snapshot: Fields) -> LocalSnapshot:
    return LocalSnapshot(
        ready=snapshot.child("status").text("state") == READY,
        nodes=_accessible_nodes(snapshot.child("spec")),
    )
