"""The storage objects in the cache, and the storage nodes as arrays."""

from collections import defaultdict

import numpy as np

from extender.engine.nodes import Column
from extender.kube import resources
from extender.pods import claims
from extender.pods.context import Context
from extender.pods.storage import hwameistor
from extender.pods.storage.hwameistor import StorageNode
from extender.pods.storage.pools import supplies_of

NODE_STATES = ("storage nodes", "")
"""A storage node came or went, or changed in anything but its usage."""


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

        self.present = Column(index, np.bool_)
        self.ready = Column(index, np.bool_)
        self.offline = Column(index, np.bool_)
        self.largest_volume: dict[str, Column[np.int64]] = defaultdict(
            lambda: Column(index, np.int64)
        )
        """By pool; zero where a node lacks the pool."""
        self.nodes.subscribe(self._on_node)

    def _on_node(self, name: str, old: StorageNode | None, new: StorageNode | None) -> None:
        at = self.index.add(name)
        self.ledger.report(name, supplies_of(new) if new else {})
        if _shape(old) == _shape(new):
            return
        state, limits = _shape(new) or ("", {})
        self.present.values[at] = new is not None
        self.ready.values[at] = state == hwameistor.READY
        self.offline.values[at] = state == hwameistor.OFFLINE
        for pool in {*self.largest_volume, *limits}:
            self.largest_volume[pool].values[at] = limits.get(pool, 0)
        self._context.signals.emit(NODE_STATES)


def _shape(node: StorageNode | None) -> tuple[str, dict[str, int]] | None:
    if not node:
        return None
    return node.state, {name: pool.largest_volume for name, pool in node.pools.items()}
