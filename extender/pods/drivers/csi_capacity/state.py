"""Which classes are this driver's, and the pools behind them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from extender.kube.fields import Fields
from extender.kube.indexes import Index, name_of
from extender.kube.resources import Resource
from extender.kube.store import Store
from extender.pods.cluster.nodes import Node
from extender.pods.drivers.csi_capacity import records
from extender.pods.drivers.csi_capacity.pools import ClassPools
from extender.pods.drivers.csi_capacity.quirks import LOCAL_DRIVERS, quirks_of
from extender.pods.drivers.csi_capacity.records import (
    CSI_DRIVERS,
    STORAGE_CAPACITIES,
    LvmNode,
    StorageCapacity,
)
from extender.pods.volumes.provisioner import Provisioner
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.storage import Storage

T = TypeVar("T")

SECONDS_PER_WRITE = 1.0
"""external-provisioner's default rate for the figures of one driver."""
WRITES_WITHIN_LAG = 30
"""So many fit in the margin that capacityLag has."""
SETTLE_INTERVAL = 0.5
"""Doubts end at no fixed moment, since the lag follows the backlog of all of a driver's pools."""


class CsiCapacityState:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._context = context = storage.context
        self.ignored = context.options.ignored_drivers
        # With the driver off, nothing is asked of the API server.
        watch = context.cache.watch if "*" not in self.ignored else self._unwatched
        self.csi_drivers = watch(CSI_DRIVERS, records.publishes_capacity)
        self.capacities = watch(STORAGE_CAPACITIES, records.read_capacity)
        self.capacities_by_class = Index(self.capacities, "class", lambda _, f: [f.storage_class])
        self.lvm_nodes = watch(records.LVM_NODES, records.read_lvm_node)
        self._lvm_nodes_by_name = Index(self.lvm_nodes, "name", lambda key, _: [name_of(key)])
        self._claims_by_node = Index(
            storage.claims,
            "selected node",
            lambda _, c: [c.selected_node] if c.selected_node and not c.volume_name else (),
        )
        self.volumes_by_handle = Index(
            storage.persistent_volumes,
            "handle",
            lambda _, volume: [volume.handle] if volume.driver in LOCAL_DRIVERS else (),
            context.signals.emit,
        )
        self.provisioners: set[str] = set()
        self.pools: dict[str, ClassPools] = {}
        """By class."""
        self._ahead: Sequence[Provisioner] | None = None
        """The drivers that get claims first. Set once the caches are filled."""
        context.deadlines.every(SETTLE_INTERVAL, self._settle)
        self.csi_drivers.subscribe(lambda *_: self._review())
        storage.classes.subscribe(lambda *_: self._review())
        self.capacities.subscribe(self._on_capacity)
        self.lvm_nodes.subscribe(self._on_lvm_node)
        storage.persistent_volumes.subscribe(self._on_volume)
        context.nodes.subscribe(self._on_node)

    def begin(self, ahead: Sequence[Provisioner]) -> None:
        self._ahead = ahead
        self._review()

    def lvm_node(self, node: str) -> LvmNode | None:
        return next(iter(self._lvm_nodes_by_name[node].values()), None)

    def _lag(self, backlog: int) -> float:
        delay = max(backlog - WRITES_WITHIN_LAG, 0) * SECONDS_PER_WRITE
        return self._context.options.capacity_lag + delay

    def _settle(self) -> None:
        """A figure waits its turn behind the driver's others."""
        drivers = {each: each.classes[name].provisioner for name, each in self.pools.items()}
        backlogs: Counter[str] = Counter()
        for pools, driver in drivers.items():
            backlogs[driver] += pools.backlog
        for pools, driver in drivers.items():
            pools.settle(self._lag(backlogs[driver]))

    def _review(self) -> None:
        if self._ahead is None:
            return
        self.provisioners = {
            name
            for name, publishes in self.csi_drivers.items()
            if publishes and name not in self.ignored and not any(d.owns(name) for d in self._ahead)
        }
        before, self.pools = self.pools, {}
        groups = self._groups()
        for pools in set(before.values()):
            if pools.classes in groups:
                groups.remove(pools.classes)
                self.pools |= dict.fromkeys(pools.classes, pools)
            else:
                pools.close()
        for classes in groups:
            self._open(classes)
        for name in {*before, *self.pools}:
            if before.get(name) is not self.pools.get(name):
                self.storage.reconsider(name)
        self._settle()

    def _groups(self) -> list[Mapping[str, StorageClass]]:
        ours = {
            name: each
            for name, each in self.storage.classes.items()
            if each.provisioner in self.provisioners and each.waits_for_pod
        }
        by_pool = defaultdict(list)
        for name, each in ours.items():
            by_pool[quirks_of(each).pool or name].append(name)
        groups = [set(names) for names in by_pool.values()]
        for listed in self._context.options.shared_pools:
            joined = set[str]().union(*(each for each in groups if not each.isdisjoint(listed)))
            groups = [each for each in groups if each.isdisjoint(listed)] + [joined]
        return [{name: ours[name] for name in sorted(names)} for names in groups if names]

    def _open(self, classes: Mapping[str, StorageClass]) -> None:
        pools = ClassPools(self.storage, classes, self.lvm_node, self._claims_by_node)
        self.pools |= dict.fromkeys(classes, pools)
        capacities = {k: f for name in classes for k, f in self.capacities_by_class[name].items()}
        volumes = self.storage.persistent_volumes.items()
        own = ((name, each) for name, each in volumes if self._pools_of(each) is pools)
        pools.fill(capacities, own, self._lag(len(capacities)))  # Any of them may be queued.

    def _pools_of(self, volume: PersistentVolume | None) -> ClassPools | None:
        pools = self.pools.get(volume.storage_class) if volume else None
        own = volume and pools and pools.classes[volume.storage_class].provisioner == volume.driver
        return pools if own else None

    def _on_capacity(
        self, key: str, old: StorageCapacity | None, new: StorageCapacity | None
    ) -> None:
        before, after = (each and self.pools.get(each.storage_class) for each in (old, new))
        if before and before is not after:
            before.capacity_changed(key, None)
        if after:
            after.capacity_changed(key, new)

    def _on_lvm_node(self, key: str, _old: LvmNode | None, _new: LvmNode | None) -> None:
        for pools in set(self.pools.values()):
            if pools.group_pattern:
                pools.lvm_node_changed(name_of(key))

    def _on_volume(
        self, name: str, old: PersistentVolume | None, new: PersistentVolume | None
    ) -> None:
        before, after = self._pools_of(old), self._pools_of(new)
        if before and old and before is not after:
            # One that only moves to another class keeps its space.
            before.volume_changed(name, replace(old, retained=True) if new else old, None)
        if after:
            after.volume_changed(name, old, new)

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        if not (old and new and old.labels == new.labels):
            for pools in set(self.pools.values()):
                pools.node_changed(name, new)

    def _unwatched(self, resource: Resource, read: Callable[[Fields], T]) -> Store[T]:
        return Store(resource, read, self._context.faults)
