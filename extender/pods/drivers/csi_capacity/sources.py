"""Restores and clones. A local driver makes them beside their source, not on the selected node."""

from typing import Any

from msgspec.structs import replace

from extender.engine.rules import Rule
from extender.kube.quantity import format_exactly
from extender.kube.selectors import Topology
from extender.pods.cluster.node_verdicts import NODES_CHANGED
from extender.pods.drivers.csi_capacity import quirks
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.reasons import blocked, refusal
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.rules import copies
from extender.pods.volumes.volume import NewVolume


def follow_source(new: NewVolume, state: CsiCapacityState, lookup: Lookup) -> NewVolume:
    """Raises Blocked."""
    claim, storage = new.claim, state.storage
    storage_class = state.pools[claim.storage_class].classes[claim.storage_class]
    known = quirks.quirks_of(storage_class.provisioner)
    if key := copies.snapshot_key(claim):
        return _restore(new, storage_class, key, state, lookup)
    if not (key := copies.clone_key(claim)) or not known.local:
        return new
    what = f"its clone source {key}"
    if not known.clones:
        raise blocked(copies.clone, claim, f"{storage_class.provisioner} cannot clone a volume")
    source = copies.cloned_volume(claim, storage, lookup)
    if source.driver != storage_class.provisioner:
        raise blocked(copies.clone, claim, f"{what} is not a {storage_class.provisioner} volume")
    _check_pool(new, storage_class, copies.clone, what, source, state, lookup)
    if source_claim := storage.claims.get(key):
        copies.check_size(claim, copies.clone, what, source_claim.size)
    _check_equal(new, storage_class, copies.clone, what, source.size)
    return _beside(new, source.topology, copies.clone, what, state, lookup)


def _restore(
    new: NewVolume, storage_class: StorageClass, key: str, state: CsiCapacityState, lookup: Lookup
) -> NewVolume:
    storage, what = state.storage, f"its snapshot {key}"
    local = quirks.quirks_of(storage_class.provisioner).local
    snapshot = (
        copies.ready_snapshot(new.claim, storage, lookup)
        if local
        else lookup.find(storage.snapshots, key)
    )
    if not snapshot or not (content := lookup.find(storage.snapshot_contents, snapshot.content)):
        return new
    topology = content.topology
    if local:
        _check_equal(new, storage_class, copies.snapshot, what, snapshot.restore_size)
        # OpenEBS names a snapshot VOLUME@NAME.
        handle = content.source_handle or content.handle.partition("@")[0]
        for source in lookup.all(state.volumes_by_handle, handle).values():
            if source.driver == storage_class.provisioner:
                _check_pool(new, storage_class, copies.snapshot, what, source, state, lookup)
                topology = topology or source.topology
    return _beside(new, topology, copies.snapshot, what, state, lookup)


def _beside(
    new: NewVolume,
    topology: Topology | None,
    rule: Rule[Any],
    what: str,
    state: CsiCapacityState,
    lookup: Lookup,
) -> NewVolume:
    if not topology:
        return new
    lookup.depend_on(NODES_CHANGED)
    nodes = state.storage.context.node_labels.within(topology)
    return replace(new, source_nodes=((nodes, refusal(rule, new.claim, f"{what} is not there")),))


def _check_pool(
    new: NewVolume,
    storage_class: StorageClass,
    rule: Rule[Any],
    what: str,
    source: PersistentVolume,
    state: CsiCapacityState,
    lookup: Lookup,
) -> None:
    if not quirks.quirks_of(storage_class.provisioner).copies_keep:
        return
    theirs = lookup.find(state.storage.classes, source.storage_class)
    if theirs and not quirks.may_copy(theirs, storage_class):
        why = (
            f"{what} is in the pool of StorageClass {source.storage_class}, and a copy stays in it"
        )
        raise blocked(rule, new.claim, why)


def _check_equal(
    new: NewVolume, storage_class: StorageClass, rule: Rule[Any], what: str, size: int
) -> None:
    grows = quirks.quirks_of(storage_class.provisioner).copies_grow
    asked = quirks.rounded(new.claim.size, storage_class)
    if size and not grows and asked != quirks.rounded(size, storage_class):
        why = f"it requests {format_exactly(new.claim.size)}, and {what} needs exactly "
        raise blocked(rule, new.claim, why + format_exactly(size))
