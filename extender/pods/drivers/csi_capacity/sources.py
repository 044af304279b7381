"""Restores and clones. A local driver makes them beside their source, not on the selected node."""

from typing import Any

from msgspec.structs import replace

from extender.engine.rules import Rule
from extender.kube.quantity import format_exactly
from extender.kube.selectors import Topology
from extender.pods.cluster.node_verdicts import NODES_CHANGED
from extender.pods.drivers.csi_capacity.quirks import LOCAL_DRIVERS, quirks_of
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.reasons import blocked, refusal
from extender.pods.volumes.records import PersistentVolume
from extender.pods.volumes.rules import copies
from extender.pods.volumes.volume import NewVolume


class Copy:
    """A new volume that has a source. Its methods raise Blocked if the driver would refuse it."""

    def __init__(self, new: NewVolume, state: CsiCapacityState, lookup: Lookup) -> None:
        self._new, self._claim, self._state, self._lookup = new, new.claim, state, lookup
        self._storage, pools = state.storage, state.pools[new.claim.storage_class]
        self._driver = pools.classes[new.claim.storage_class].provisioner
        self._quirks = pools.quirks[new.claim.storage_class]

    def beside_its_source(self) -> NewVolume:
        if key := copies.snapshot_key(self._claim):
            rule, what = copies.snapshot, f"its snapshot {key}"
            topology = self._snapshot_topology(key, what)
        elif (key := copies.clone_key(self._claim)) and self._driver in LOCAL_DRIVERS:
            rule, what = copies.clone, f"its clone source {key}"
            topology = self._clone_topology(key, what)
        else:
            return self._new
        if not topology:
            return self._new
        self._lookup.depend_on(NODES_CHANGED)
        nodes = self._storage.context.node_labels.within(topology)
        elsewhere = refusal(rule, self._claim, f"{what} is not there")
        return replace(self._new, source_nodes=((nodes, elsewhere),))

    def _clone_topology(self, key: str, what: str) -> Topology | None:
        claim = self._claim
        if not self._quirks.clones:
            raise blocked(copies.clone, claim, f"{self._driver} cannot clone a volume")
        source = copies.cloned_volume(claim, self._storage, self._lookup)
        if source.driver != self._driver:
            raise blocked(copies.clone, claim, f"{what} is not a {self._driver} volume")
        self._check_pool(copies.clone, what, source)
        if source_claim := self._storage.claims.get(key):
            copies.check_size(claim, copies.clone, what, source_claim.size)
        self._check_equal_size(copies.clone, what, source.size)
        return source.topology

    def _snapshot_topology(self, key: str, what: str) -> Topology | None:
        storage, lookup, local = self._storage, self._lookup, self._driver in LOCAL_DRIVERS
        snapshot = (
            copies.ready_snapshot(self._claim, storage, lookup)
            if local
            else lookup.find(storage.snapshots, key)
        )
        content = lookup.find(storage.snapshot_contents, snapshot.content) if snapshot else None
        if not snapshot or not content:
            return None
        topology = content.topology
        if local:
            self._check_equal_size(copies.snapshot, what, snapshot.restore_size)
            # OpenEBS names a snapshot VOLUME@NAME.
            handle = content.source_handle or content.handle.partition("@")[0]
            for source in lookup.all(self._state.volumes_by_handle, handle).values():
                if source.driver == self._driver:
                    self._check_pool(copies.snapshot, what, source)
                    topology = topology or source.topology
        return topology

    def _check_pool(self, rule: Rule[Any], what: str, source: PersistentVolume) -> None:
        kept, name = self._quirks.copies_keep, source.storage_class
        theirs = self._lookup.find(self._storage.classes, name) if kept else None
        if theirs and quirks_of(theirs).copies_keep != kept:
            why = f"{what} is in the pool of StorageClass {name}, and a copy stays in it"
            raise blocked(rule, self._claim, why)

    def _check_equal_size(self, rule: Rule[Any], what: str, size: int) -> None:
        asked, rounds = self._claim.size, self._quirks.rounds
        if size and not self._quirks.copies_grow and rounds(asked, False) != rounds(size, False):
            why = f"it requests {format_exactly(asked)}, and {what} needs exactly "
            raise blocked(rule, self._claim, why + format_exactly(size))
