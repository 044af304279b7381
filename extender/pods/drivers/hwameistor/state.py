"""HwameiStor's objects in the cache, and its nodes as arrays."""

from collections import defaultdict

import numpy as np

from extender.engine.nodes import Column
from extender.kube.indexes import Index
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import pools, records
from extender.pods.drivers.hwameistor.records import DiskNode, StorageNode
from extender.pods.volumes.storage import NODE_STATES, Storage

DISKS_CHANGED = ("free disks", "")


class HwameiStorState:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.index = index = storage.index
        watch, self._emit = storage.context.cache.watch, storage.context.signals.emit

        self.nodes = watch(records.STORAGE_NODES, records.read_storage_node)
        self.volumes = watch(records.LOCAL_VOLUMES, records.read_local_volume)
        self.local_snapshots = watch(records.LOCAL_SNAPSHOTS, records.read_local_snapshot)
        self.replicas = watch(records.REPLICAS, records.read_replica)
        self.groups = watch(records.GROUPS, records.read_group)
        self.disk_nodes = watch(records.DISK_NODES, records.read_disk_node)
        self.disk_volumes = watch(records.DISK_VOLUMES, records.read_disk_volume)
        self.volumes.fallback = records.local_volume_fallback
        self.groups.fallback = records.group_fallback

        emit = self._emit
        self.groups_by_claim = Index(self.groups, "claim", lambda _, group: group.claims, emit)
        self.migrating_by_group = Index(
            self.volumes, "migrating group", lambda _, v: [v.group] if v.migrating else (), emit
        )
        self.migrating = Index(self.volumes, "migrating", lambda _, v: [""] if v.migrating else ())
        """All of them, under the one empty term."""
        self.replicas_by_volume = Index(self.replicas, "replica of", lambda _, r: [r.volume], emit)

        self.present = Column(index, np.bool_)
        self.ready = Column(index, np.bool_)
        self.offline = Column(index, np.bool_)
        self.disks_ready = Column(index, np.bool_)
        self.free_disks: dict[str, list[Column[np.int64]]] = defaultdict(list)
        """By class: each node's largest free disk, its second largest, and so on."""
        self._disk_sizes: dict[str, list[int]] = {}
        self.nodes.subscribe(self._on_node)
        self.disk_nodes.subscribe(self._on_disk_node)
        storage.follow(self.volumes, pools.placed_lvm_volume)
        storage.follow(self.disk_volumes, pools.placed_disk)

    def provisioner_of(self, claim: Claim) -> str:
        if volume := self.storage.persistent_volumes.get(claim.volume_name):
            return volume.driver
        storage_class = self.storage.classes.get(claim.storage_class)
        return storage_class.provisioner if storage_class else ""

    def disk_sizes(self, disk_class: str) -> list[int]:
        """Those of the free disks, in order."""
        if disk_class not in self._disk_sizes:
            columns = [column.values for column in self.free_disks[disk_class]]
            self._disk_sizes[disk_class] = np.unique(columns).tolist()
        return self._disk_sizes[disk_class]

    def _on_node(self, name: str, old: StorageNode | None, new: StorageNode | None) -> None:
        at, state = self.index.add(name), new.state if new else None
        self.present.values[at] = new is not None
        self.ready.values[at] = state == records.READY
        self.offline.values[at] = state == records.OFFLINE
        if not old or old.state != state:
            self._emit(NODE_STATES)
        self.storage.report(records.LVM_DRIVER, name, *(pools.lvm_pools(new) if new else ({}, {})))

    def _on_disk_node(self, name: str, _old: DiskNode | None, new: DiskNode | None) -> None:
        at, by_class = self.index.add(name), new.pools if new else {}
        self._disk_sizes.clear()
        for disk_class in {*self.free_disks, *by_class}:
            sizes = by_class[disk_class].free_disks if disk_class in by_class else ()
            columns = self.free_disks[disk_class]
            columns += (Column(self.index, np.int64) for _ in sizes[len(columns) :])
            for rank, column in enumerate(columns):
                column.values[at] = sizes[rank] if rank < len(sizes) else 0
        self._emit(DISKS_CHANGED)
        if self.disks_ready.values[at] != (ready := bool(new and new.ready)):
            self.disks_ready.values[at] = ready
            self._emit(NODE_STATES)
        self.storage.report(records.DISK_DRIVER, name, pools.disk_pools(new) if new else {})
