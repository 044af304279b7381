"""What we read of HwameiStor's objects."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from extender.kube.fields import Fields
from extender.kube.resources import Resource
from extender.pods.volumes.volume import LARGEST_FIGURE, NotProvisioned

LVM_DRIVER = "lvm.hwameistor.io"
DISK_DRIVER = "disk.hwameistor.io"

MIGRATE_STATE = "hwameistor.io/volume-migrate-state"
DATASET = "hwameistor.io/acceleration-dataset"
READY = "Ready"
OFFLINE = "Offline"


def _resource(kind: str) -> Resource:
    return Resource(kind, "hwameistor.io/v1alpha1", f"{kind.lower()}s", custom=True)


STORAGE_NODES = _resource("LocalStorageNode")
LOCAL_VOLUMES = _resource("LocalVolume")
LOCAL_SNAPSHOTS = _resource("LocalVolumeSnapshot")
REPLICAS = _resource("LocalVolumeReplica")
GROUPS = _resource("LocalVolumeGroup")
MIGRATIONS = _resource("LocalVolumeMigrate")
DISK_NODES = _resource("LocalDiskNode")
DISK_VOLUMES = _resource("LocalDiskVolume")


@dataclass(frozen=True, slots=True)
class PoolStatus:
    total_bytes: int
    free_bytes: int
    free_slots: int
    largest_volume: int
    volumes: frozenset[str]
    thin_total: int
    thin_free: int | None
    """None without a thin pool whose figures can be read."""
    thin_volumes: frozenset[str]
    thin_data_percent: float
    """How much of the thin pool's real space has been written, whatever is provisioned."""
    thin_metadata_percent: float

    @property
    def thin_percent(self) -> float:
        """Writes fail when either the data or the metadata reaches 100."""
        return max(self.thin_data_percent, self.thin_metadata_percent)


@dataclass(frozen=True, slots=True)
class StorageNode:
    state: str
    pools: Mapping[str, PoolStatus]


@dataclass(frozen=True, slots=True)
class LocalVolume:
    pool: str
    size: int
    thin: bool
    replicas: int
    group: str
    state: str
    replica_nodes: tuple[str, ...]
    """Empty until the volume is placed."""
    accessible_nodes: tuple[str, ...]
    published_node: str
    migrating: bool
    dataset: bool
    allocated: int
    convertible: bool
    deleting: bool
    """Its deletion has been asked for."""
    not_provisioned: NotProvisioned | None
    original_node: str
    """Where the volume was created, unless a migration has since dropped that replica."""
    all_replicas_ready: bool
    """The controller has seen a Ready LocalVolumeReplica for each of `replica_nodes`."""
    raw_block: bool
    """It has been attached as a block device at some time."""

    @property
    def has_unfinished_copy(self) -> bool:
        """Whether a migration has added a replica that may be empty or partly copied.

        Without DRBD only a migration gives a volume a second replica, and that one reports Ready
        and synced before any file is copied. Aborting the migration leaves it in place.
        """
        return len(self.replica_nodes) > 1 and not self.convertible and not self.dataset

    @property
    def nodes(self) -> tuple[str, ...]:
        """Where it is, or else where it is going."""
        return self.replica_nodes or self.accessible_nodes[: self.replicas or None]


@dataclass(frozen=True, slots=True)
class LocalSnapshot:
    ready: bool
    nodes: tuple[str, ...]
    source_volume: str
    thin: bool
    size: int


@dataclass(frozen=True, slots=True)
class Replica:
    volume: str
    node: str
    attachable: bool


@dataclass(frozen=True, slots=True)
class Group:
    claims: frozenset[str]
    """Their keys. It may have more volumes, but the driver finds it only by these."""
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class DiskPool:
    total_bytes: int
    largest_disk: int
    free_disks: tuple[int, ...]
    """Their sizes, largest first."""
    volumes: frozenset[str]


@dataclass(frozen=True, slots=True)
class DiskNode:
    ready: bool
    pools: Mapping[str, DiskPool]
    """By disk class."""


@dataclass(frozen=True, slots=True)
class DiskVolume:
    disk_class: str
    size: int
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


def _read_pool(pool: Fields) -> PoolStatus:
    total = _figure(pool, "totalCapacityBytes")
    thin_pool = pool.child("thinPool")
    data, metadata = _percent(thin_pool, "dataPercent"), _percent(thin_pool, "metadataPercent")
    thin_total = 0 if data is None or metadata is None else _thin_total(thin_pool)
    return PoolStatus(
        total_bytes=total,
        free_bytes=total - _figure(pool, "usedCapacityBytes"),
        free_slots=_figure(pool, "totalVolumeCount") - _figure(pool, "usedVolumeCount"),
        largest_volume=_figure(pool, "volumeCapacityBytesLimit") or total,
        volumes=frozenset(pool.texts("volumes")),
        thin_total=thin_total,
        thin_free=thin_total - _figure(thin_pool, "totalProvisionedSize") if thin_total else None,
        thin_volumes=frozenset(thin_pool.texts("thinVolumes")),
        thin_data_percent=data or 0,
        thin_metadata_percent=metadata or 0,
    )


def _percent(thin_pool: Fields, key: str) -> float | None:
    """A percentage as `lvs` prints it in any locale. 0 if it is absent, None if it is malformed."""
    text = thin_pool.text(key).strip().replace(",", ".") or "0"
    return min(float(text), 100) if re.fullmatch(r"\d{1,9}(\.\d{0,20})?", text) else None


def _thin_total(thin_pool: Fields) -> int:
    size, ratio = _figure(thin_pool, "size"), thin_pool.text("overProvisionRatio") or "1.0"
    if not size or not re.fullmatch(r"(\d{1,9}(\.\d{0,20})?|\.\d{1,20})([eE][+-]?\d)?", ratio):
        return 0
    return min(int(size * Fraction(ratio)), LARGEST_FIGURE)


def read_local_volume(volume: Fields) -> LocalVolume:
    spec, status = volume.child("spec"), volume.child("status")
    metadata = volume.child("metadata")
    annotations = metadata.child("annotations")
    allocated = _figure(status, "allocatedCapacityBytes")
    made = allocated or status.text("state") == READY
    replicas = spec.child("config").children("replicas")
    # Replicas are appended, and one that a migration adds is not primary.
    original = replicas[0].text("hostname") if replicas and replicas[0].flag("primary") else ""
    # The state stays Ready for a moment after a replica is added, but the list lacks it.
    seen_ready = status.texts("replicas") or replicas
    return LocalVolume(
        pool=sys.intern(spec.text("poolName")),
        size=_figure(spec, "requiredCapacityBytes"),
        thin=spec.flag("thin"),
        replicas=spec.integer("replicaNumber") or len(replicas),
        group=spec.text("volumegroup"),
        state=sys.intern(status.text("state")),
        replica_nodes=tuple(sys.intern(each.required_text("hostname")) for each in replicas),
        accessible_nodes=_accessible_nodes(spec),
        published_node=sys.intern(status.text("publishedNode")),
        migrating=annotations.text(MIGRATE_STATE) == "migrateStarted",
        dataset=annotations.text(DATASET) == "true",
        allocated=allocated,
        convertible=spec.flag("convertible"),
        deleting=spec.flag("delete"),
        not_provisioned=None if made else _not_provisioned(metadata),
        original_node=sys.intern(original),
        all_replicas_ready=status.text("state") == READY and len(seen_ready) >= len(replicas),
        raw_block=status.flag("rawblock"),
    )


def local_volume_fallback(volume: Fields) -> LocalVolume:
    """An unreadable volume has no nodes, but its migration still holds up the rest of its group."""
    group = {"volumegroup": volume.child("spec").text("volumegroup")}
    bare = read_local_volume(Fields({"metadata": volume.child("metadata").data, "spec": group}))
    return replace(bare, not_provisioned=None, dataset=False)


def _not_provisioned(metadata: Fields) -> NotProvisioned:
    return NotProvisioned(metadata.text("uid"), metadata.moment("creationTimestamp") or math.inf)


def read_local_snapshot(snapshot: Fields) -> LocalSnapshot:
    spec, status = snapshot.child("spec"), snapshot.child("status")
    return LocalSnapshot(
        ready=status.text("state") == READY,
        nodes=_accessible_nodes(spec),
        source_volume=spec.text("sourceVolume"),
        thin=spec.flag("thin"),
        size=_figure(status, "allocatedCapacityBytes"),
    )


def read_replica(replica: Fields) -> Replica:
    spec, status = replica.child("spec"), replica.child("status")
    attachable = status.text("state") == READY and status.flag("synced")
    return Replica(spec.text("volumeName"), sys.intern(spec.text("nodeName")), attachable)


def read_group(group: Fields) -> Group:
    return replace(group_fallback(group), nodes=_accessible_nodes(group.child("spec")))


def group_fallback(group: Fields) -> Group:
    """An unreadable group has no nodes, so the claims that would join it wait."""
    spec = group.child("spec")
    keys = (f"{spec.text('namespace')}/{each.text('pvc')}" for each in spec.children("volumes"))
    return Group(frozenset(keys), ())


def read_disk_node(node: Fields) -> DiskNode:
    status = node.child("status")
    pools = status.child("pools")
    return DiskNode(
        status.text("state") == READY,
        {
            name.removeprefix("LocalDisk_Pool"): _read_disk_pool(pools.child(name))
            for name in pools.data
        },
    )


def _read_disk_pool(pool: Fields) -> DiskPool:
    free = (disk for disk in pool.children("disks") if disk.text("state") == "Available")
    sizes = sorted((_figure(disk, "capacityBytes") for disk in free), reverse=True)
    every = [_figure(disk, "capacityBytes") for disk in pool.children("disks")]
    return DiskPool(
        sum(every), max(every, default=0), tuple(sizes), frozenset(pool.texts("volumes"))
    )


def read_disk_volume(volume: Fields) -> DiskVolume:
    spec = volume.child("spec")
    size = max(_figure(spec, "requiredCapacityBytes"), 1)
    return DiskVolume(sys.intern(spec.text("diskType")), size, _accessible_nodes(spec)[:1])
