"""The storage objects in the cache, and the storage nodes as arrays."""

from collections import defaultdict

import numpy as np

from extender.engine.ledger import Amounts
from extender.engine.nodes import Column
from extender.kube import resources
from extender.kube.indexes import Index
from extender.pods import claims
from extender.pods.claims import Claim
from extender.pods.context import Context
from extender.pods.storage import hwameistor
from extender.pods.storage.hwameistor import DiskNode, DiskVolume, LocalVolume, StorageNode
from extender.pods.storage.pools import rounded, supplies_of
from extender.pods.storage.volumes import NewDisk, NewVolume

NODE_STATES = ("storage nodes", "")
"""A storage node came or went, or changed in anything but its usage."""
DISKS_CHANGED = ("free disks", "")


class StorageState:
    def __init__(self, context: Context) -> None:
        watch, index = context.cache.watch, context.index
        self._context = context
        self.index = index
        self.ledger = context.ledger

        self.claims = context.claims
        self.persistent_volumes = watch(resources.PERSISTENT_VOLUMES, claims.read_persistent_volume)
        self.classes = watch(resources.STORAGE_CLASSES, claims.read_storage_class)
        self.snapshots = watch(claims.SNAPSHOTS, claims.read_snapshot)
        self.nodes = watch(hwameistor.STORAGE_NODES, hwameistor.read_storage_node)
        self.volumes = watch(hwameistor.LOCAL_VOLUMES, hwameistor.read_local_volume)
        self.local_snapshots = watch(hwameistor.LOCAL_SNAPSHOTS, hwameistor.read_local_snapshot)
        self.snapshot_handles = watch(claims.SNAPSHOT_CONTENTS, claims.read_snapshot_handle)
        self.replicas = watch(hwameistor.REPLICAS, hwameistor.read_replica)
        self.groups = watch(hwameistor.GROUPS, hwameistor.read_group)
        self.disk_nodes = watch(hwameistor.DISK_NODES, hwameistor.read_disk_node)
        self.disk_volumes = watch(hwameistor.DISK_VOLUMES, hwameistor.read_disk_volume)

        emit = context.signals.emit
        self.groups_by_claim = Index(self.groups, "claim", lambda _, group: group.claims, emit)
        self.migrating_by_group = Index(
            self.volumes, "migrating group", lambda _, v: [v.group] if v.migrating else (), emit
        )
        self.unattachable_by_volume = Index(
            self.replicas,
            "unattachable volume",
            lambda _, r: () if r.attachable else [r.volume],
            emit,
        )

        self.present = Column(index, np.bool_)
        self.ready = Column(index, np.bool_)
        self.offline = Column(index, np.bool_)
        self.largest_volume: dict[str, Column[np.int64]] = defaultdict(
            lambda: Column(index, np.int64)
        )
        """By pool; zero where a node lacks the pool."""
        self.has_thin_pool: dict[str, Column[np.bool_]] = defaultdict(
            lambda: Column(index, np.bool_)
        )
        self.disks_ready = Column(index, np.bool_)
        self.free_disks: dict[str, list[Column[np.int64]]] = defaultdict(list)
        """By class: each node's largest free disk, its second largest, and so on."""
        self._disk_sizes: dict[str, list[int]] = {}
        self.nodes.subscribe(self._on_node)
        self.disk_nodes.subscribe(self._on_disk_node)

    def driver_of(self, claim: Claim) -> str:
        if volume := self.persistent_volumes.get(claim.volume_name):
            return volume.driver
        storage_class = self.classes.get(claim.storage_class)
        return storage_class.provisioner if storage_class else ""

    def made(self, name: str) -> LocalVolume | DiskVolume | None:
        """The volume of that name, once it says which nodes it is on."""
        volume = self.volumes.get(name) or self.disk_volumes.get(name)
        return volume if volume and volume.nodes else None

    def needs_peers(self, volume: NewVolume) -> bool:
        """Whether the storage controller has yet to pick other nodes for its replicas."""
        return volume.replicas > 1 and not self.made(volume.name)

    def disk_sizes(self, disk_class: str) -> list[int]:
        """Those of the free disks, in order."""
        if disk_class not in self._disk_sizes:
            columns = [column.values for column in self.free_disks[disk_class]]
            self._disk_sizes[disk_class] = np.unique(columns).tolist()
        return self._disk_sizes[disk_class]

    def could_make(self, volume: NewVolume | NewDisk | LocalVolume, node: str) -> bool:
        """Whether it would fit there if the node had nothing else."""
        if isinstance(volume, NewDisk):
            disk_node = self.disk_nodes.get(node)
            disks = disk_node.pools.get(volume.disk_class) if disk_node else None
            return disks is not None and volume.size <= disks.largest_disk
        storage = self.nodes.get(node)
        if not storage or not (pool := storage.pools.get(volume.pool)):
            return False
        total = pool.thin_total if volume.thin else pool.total_bytes
        return rounded(volume.size) <= min(total, pool.largest_volume)

    def has_room_for(
        self, name: str, volume: NewVolume | NewDisk | LocalVolume, amounts: Amounts, node: str
    ) -> bool:
        """Whether the driver, which sees only the node's status, would make it there now."""
        if not self.could_make(volume, node):
            return False
        at = self.index.add(node)
        if not isinstance(volume, NewDisk):
            return bool(self.ready.values[at]) and self.ledger.reported_fits(name, amounts, at)
        largest = self.free_disks[volume.disk_class][:1]
        free = any(column.values[at] >= volume.size for column in largest)
        listed = at in self.ledger.listed_on(next(iter(amounts)), name)
        return bool(self.disks_ready.values[at]) and (free or listed)

    def _report(self, name: str) -> int:
        self.ledger.report(name, supplies_of(self.nodes.get(name), self.disk_nodes.get(name)))
        return self.index.add(name)

    def _on_node(self, name: str, old: StorageNode | None, new: StorageNode | None) -> None:
        at = self._report(name)
        if _shape(old) == _shape(new):
            return
        state, pools = _shape(new) or ("", {})
        self.present.values[at] = new is not None
        self.ready.values[at] = state == hwameistor.READY
        self.offline.values[at] = state == hwameistor.OFFLINE
        for pool in {*self.largest_volume, *pools}:
            limit, thin = pools.get(pool, (0, False))
            self.largest_volume[pool].values[at] = limit
            self.has_thin_pool[pool].values[at] = thin
        self._context.signals.emit(NODE_STATES)

    def _on_disk_node(self, name: str, _old: DiskNode | None, new: DiskNode | None) -> None:
        at = self._report(name)
        self._disk_sizes.clear()
        pools = new.pools if new else {}
        for disk_class in {*self.free_disks, *pools}:
            sizes = pools[disk_class].free_disks if disk_class in pools else ()
            columns = self.free_disks[disk_class]
            columns += (Column(self.index, np.int64) for _ in sizes[len(columns) :])
            for rank, column in enumerate(columns):
                column.values[at] = sizes[rank] if rank < len(sizes) else 0
        self._context.signals.emit(DISKS_CHANGED)
        if self.disks_ready.values[at] != (ready := bool(new and new.ready)):
            self.disks_ready.values[at] = ready
            self._context.signals.emit(NODE_STATES)


def _shape(node: StorageNode | None) -> tuple[str, dict[str, tuple[int, bool]]] | None:
    if not node:
        return None
    pools = node.pools.items()
    return node.state, {name: (p.largest_volume, p.thin_free is not None) for name, p in pools}
