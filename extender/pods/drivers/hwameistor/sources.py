"""Restores and clones, as the driver makes them.

What the driver refuses must be refused here: afterwards the claim stays pinned to its node.
"""

from typing import Any

from msgspec.structs import replace

from extender.engine.rules import Rule
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import pools
from extender.pods.drivers.hwameistor.planning import NewLvmVolume
from extender.pods.drivers.hwameistor.records import LVM_DRIVER, READY, LocalSnapshot, LocalVolume
from extender.pods.drivers.hwameistor.rules.existing import (
    check_not_migrating,
    incomplete_replica,
    migration,
)
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.reasons import blocked, refusal
from extender.pods.volumes.rules import copies

CLONE_SNAPSHOT = 2**30
"""A thick clone is copied from a temporary snapshot of this size."""


def follow_source(new: NewLvmVolume, state: HwameiStorState, lookup: Lookup) -> NewLvmVolume:
    """The volume as its source shapes it. Raises Blocked."""
    snapshot, clone = copies.snapshot_key(new.claim), copies.clone_key(new.claim)
    if not (snapshot or clone):
        return new
    new = replace(new, targets=())
    if clone and not new.pool.thin and not _has_its_snapshot(new, state):
        new = replace(new, scratch=CLONE_SNAPSHOT)
    begun = lookup.find(state.volumes, new.name)
    if begun and begun.nodes:  # The driver has accepted the source.
        return replace(new, pool=pools.lvm_pool(begun.pool, new.pool.thin), replicas=1)
    return _restore(new, snapshot, state, lookup) if snapshot else _clone(new, clone, state, lookup)


def _has_its_snapshot(clone: NewLvmVolume, state: HwameiStorState) -> bool:
    """Node status counts the temporary snapshot before it counts the clone."""
    name = f"snapshot-for-{clone.name}"
    node = state.nodes.get(clone.claim.selected_node)
    return node is not None and any(name in pool.volumes for pool in node.pools.values())


def _restore(new: NewLvmVolume, key: str, state: HwameiStorState, lookup: Lookup) -> NewLvmVolume:
    claim, what = new.claim, f"its snapshot {key}"
    snapshot = _ready_snapshot(claim, key, state, lookup)
    new = replace(
        new,
        source_nodes=((snapshot.nodes, refusal(copies.snapshot, claim, f"{what} is not there")),),
    )
    source = lookup.find(state.volumes, snapshot.source_volume)
    if new.pool.thin:
        _check_thin(
            new, copies.snapshot, what, snapshot.thin, source.pool if source else new.pool.name
        )
        copies.check_size(claim, copies.snapshot, what, snapshot.size)
        return new
    what = f"the source volume {snapshot.source_volume} of {what}"
    if not source:
        raise blocked(
            copies.snapshot, claim, f"{what} no longer exists, and a thick restore needs it"
        )
    if set(source.nodes).isdisjoint(snapshot.nodes):
        why = f"{what} has left the snapshot's node, and a thick restore needs both on one"
        raise blocked(copies.snapshot, claim, why)
    check_not_migrating(state, lookup, claim, source.group)
    return _copy_of(new, copies.snapshot, what, source)


def _ready_snapshot(
    claim: Claim, key: str, state: HwameiStorState, lookup: Lookup
) -> LocalSnapshot:
    name = copies.ready_snapshot(claim, state.storage, lookup).content
    local = lookup.find(state.local_snapshots, name)
    # A content that was made by hand has a name of its own, and points at the snapshot.
    if (
        not local
        and (content := lookup.find(state.storage.snapshot_contents, name))
        and content.handle
    ):
        name, local = content.handle, lookup.find(state.local_snapshots, content.handle)
    if not local:
        raise blocked(
            copies.snapshot, claim, f"its snapshot {key} has no LocalVolumeSnapshot {name}"
        )
    if not local.ready:
        why = f"its snapshot {key} is not ready: LocalVolumeSnapshot {name} is not Ready"
        raise blocked(copies.snapshot, claim, why)
    return local


def _clone(new: NewLvmVolume, key: str, state: HwameiStorState, lookup: Lookup) -> NewLvmVolume:
    claim, what = new.claim, f"its clone source {key}"
    bound = copies.cloned_volume(claim, state.storage, lookup)
    if bound.driver != LVM_DRIVER:
        raise blocked(copies.clone, claim, f"{what} is not a {LVM_DRIVER} volume")
    volume = lookup.find(state.volumes, bound.handle)
    if not volume or volume.state != READY:
        why = f"{what} is not ready: LocalVolume {bound.handle} is not Ready"
        raise blocked(copies.clone, claim, why)
    if new.pool.thin:
        _check_thin(new, copies.clone, what, volume.thin, volume.pool)
    check_not_migrating(state, lookup, claim, volume.group)
    return _copy_of(new, copies.clone, what, volume)


def _copy_of(new: NewLvmVolume, rule: Rule[Any], what: str, source: LocalVolume) -> NewLvmVolume:
    """The copy gets its source's nodes, pool and one replica, whatever its class says."""
    claim = new.claim
    if source.migrating:
        raise blocked(migration, claim, f"{what} is migrating")
    if source.has_unfinished_copy:
        why = f"{what} has a replica that may be incomplete, since a migration did not finish"
        raise blocked(incomplete_replica, claim, why)
    if source.replicas > 1:
        why = f"{what} has {source.replicas} replicas, and the driver copies only volumes with one"
        raise blocked(rule, claim, why)
    copies.check_size(
        claim, rule, what, pools.rounded(source.size) if new.pool.thin else source.size
    )
    nodes = (*new.source_nodes, (source.nodes, refusal(rule, claim, f"{what} is not there")))
    return replace(
        new, pool=pools.lvm_pool(source.pool, new.pool.thin), replicas=1, source_nodes=nodes
    )


def _check_thin(
    new: NewLvmVolume, rule: Rule[Any], what: str, source_is_thin: bool, pool: str
) -> None:
    storage_class = f"StorageClass {new.claim.storage_class}"
    if not source_is_thin:
        raise blocked(
            rule, new.claim, f"{what} is thick, and thin {storage_class} needs a thin one"
        )
    if pool != new.pool.name:
        why = f"{what} is in the {pools.pool_class(pool)} pool, and thin {storage_class} is not"
        raise blocked(rule, new.claim, why)
