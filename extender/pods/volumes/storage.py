"""Kubernetes' storage objects, and what the drivers report: pools, and volumes that are placed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from extender.engine.ledger import Supply
from extender.engine.nodes import Column
from extender.kube import resources
from extender.kube.store import Store
from extender.pods.context import Context
from extender.pods.plugin import Lookup
from extender.pods.volumes import records
from extender.pods.volumes.volume import READY, NewVolume, PlacedVolume, Pool, PoolKind

T = TypeVar("T")

NODE_STATES = ("storage nodes", "")
"""A node's storage came or went, or changed in anything but its usage."""


class Storage:
    def __init__(self, context: Context) -> None:
        watch, index = context.cache.watch, context.index
        self.context = context
        self.index = index
        self.ledger = context.ledger

        self.claims = context.claims
        self.persistent_volumes = watch(
            resources.PERSISTENT_VOLUMES, records.read_persistent_volume
        )
        self.classes = watch(resources.STORAGE_CLASSES, records.read_storage_class)
        self.snapshots = watch(records.SNAPSHOTS, records.read_snapshot)
        self.snapshot_handles = watch(records.SNAPSHOT_CONTENTS, records.read_snapshot_handle)

        self.largest_volume: dict[str, Column[np.int64]] = defaultdict(
            lambda: Column(index, np.int64)
        )
        """By a pool's resource; zero where a node lacks the pool."""
        self.ready: dict[str, Column[np.bool_]] = defaultdict(lambda: Column(index, np.bool_))
        self._pools: dict[str, dict[str, Mapping[PoolKind, Pool]]] = defaultdict(dict)
        """By reporter and node."""
        self._volumes: list[tuple[Store[Any], Callable[[Any], PlacedVolume | None]]] = []
        self.on_report: list[Callable[[str], None]] = []
        """They get the node."""
        self.on_volume: list[Callable[[str, bool], None]] = []
        """They get its name, and whether it was placed before."""

    def report(
        self,
        reporter: str,
        node: str,
        pools: Mapping[PoolKind, Pool],
        counts: Mapping[str, Supply] | None = None,
    ) -> None:
        """Replaces what that reporter said of the node. `counts` has each `counted_in`."""
        supplies = dict(counts or {})
        for kind, pool in pools.items():
            free = max(pool.free_disks, default=0) if kind.whole_disks else pool.free
            supplies[kind.resource] = Supply(free, pool.listed)
        self.ledger.report(node, supplies, reporter)
        at, earlier = self.index.add(node), self._pools[reporter].pop(node, {})
        if pools:
            self._pools[reporter][node] = pools
        for kind in {*earlier, *pools}:
            now = pools.get(kind)
            shape = (now.limit, now.state == READY) if now else (0, False)
            limits, ready = (
                self.largest_volume[kind.resource].values,
                self.ready[kind.resource].values,
            )
            if shape != (limits[at], ready[at]):
                limits[at], ready[at] = shape
                self.context.signals.emit(NODE_STATES)
        for listener in self.on_report:
            listener(node)

    def follow(self, volumes: Store[T], placed: Callable[[T], PlacedVolume | None]) -> None:
        """The store has a driver's volumes, by their volumeHandle."""
        self._volumes.append((volumes, placed))

        def changed(name: str, old: T | None, _new: T | None) -> None:
            was_placed = old is not None and placed(old) is not None
            for listener in self.on_volume:
                listener(name, was_placed)

        volumes.subscribe(changed)

    def pools(self) -> Iterator[tuple[str, PoolKind, Pool]]:
        """Each with its node."""
        for by_node in self._pools.values():
            for node, pools in by_node.items():
                yield from ((node, kind, pool) for kind, pool in pools.items())

    def placed_volume(self, name: str, lookup: Lookup | None = None) -> PlacedVolume | None:
        for store, placed in self._volumes:
            if (record := lookup.find(store, name) if lookup else store.get(name)) is not None:
                return placed(record)
        return None

    def needs_peers(self, volume: NewVolume) -> bool:
        """Whether the driver has yet to pick other nodes for its replicas."""
        return volume.replicas > 1 and not self.placed_volume(volume.name)

    def could_make(self, volume: NewVolume | PlacedVolume, node: str) -> bool:
        """Whether it would fit there if the node had nothing else."""
        limit = self.largest_volume[volume.pool.resource].values[self.index.find(node)]
        return bool(limit) and volume.size <= int(limit)

    def has_room_for(self, name: str, volume: NewVolume | PlacedVolume, node: str) -> bool:
        """Whether the driver, which sees only the node's status, would make it there now."""
        at = self.index.find(node)
        usable = self.could_make(volume, node) and self.ready[volume.pool.resource].values[at]
        return bool(usable) and self.ledger.reported_fits(name, volume.amounts, at)
