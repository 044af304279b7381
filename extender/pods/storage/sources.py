"""Restores and clones, as the driver makes them.

What the driver refuses must be refused here: afterwards the claim stays pinned to its node.
"""

from dataclasses import replace

from extender.kube.quantity import format_bytes
from extender.pods.claims import SNAPSHOT_GROUP, Claim
from extender.pods.plugin import Lookup
from extender.pods.storage import pools
from extender.pods.storage.hwameistor import LVM_DRIVER, READY, LocalSnapshot, LocalVolume
from extender.pods.storage.reasons import blocked, refusal
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import NewVolume

CLONE_SNAPSHOT = 2**30
"""A thick clone is copied from a temporary snapshot of this size."""

_SNAPSHOT = (SNAPSHOT_GROUP, "VolumeSnapshot")
_CLAIM = ("", "PersistentVolumeClaim")


def follow_source(new: NewVolume, state: StorageState, lookup: Lookup) -> NewVolume:
    """The volume as its source shapes it. Raises Blocked."""
    source = new.claim.source
    # Any other kind of source is a volume populator's, which fills an ordinary new volume.
    if not source or (kind := (source.api_group, source.kind)) not in (_SNAPSHOT, _CLAIM):
        return new
    if kind == _CLAIM and not new.thin:
        new = replace(new, scratch=CLONE_SNAPSHOT)
    begun = lookup.find(state.volumes, new.name)
    if begun and begun.nodes:  # The driver has accepted the source.
        return replace(new, pool=begun.pool, replicas=1)
    return (_restore if kind == _SNAPSHOT else _clone)(new, source.key, state, lookup)


def _restore(new: NewVolume, key: str, state: StorageState, lookup: Lookup) -> NewVolume:
    claim, what = new.claim, f"its snapshot {key}"
    snapshot = _ready_snapshot(claim, key, state, lookup)
    new = replace(
        new, beside=((snapshot.nodes, refusal("snapshot", claim, f"{what} is not there")),)
    )
    source = lookup.find(state.volumes, snapshot.source_volume)
    if new.thin:
        _check_thin(new, "snapshot", what, snapshot.thin, source.pool if source else new.pool)
        _check_size(claim, "snapshot", what, snapshot.size)
        return new
    what = f"the source volume {snapshot.source_volume} of {what}"
    if not source:
        raise blocked("snapshot", claim, f"{what} no longer exists, and a thick restore needs it")
    if set(source.nodes).isdisjoint(snapshot.nodes):
        why = f"{what} has left the snapshot's node, and a thick restore needs both on one"
        raise blocked("snapshot", claim, why)
    return _copy_of(new, "snapshot", what, source)


def _ready_snapshot(claim: Claim, key: str, state: StorageState, lookup: Lookup) -> LocalSnapshot:
    snapshot = lookup.find(state.snapshots, key)
    if not snapshot:
        raise blocked("snapshot", claim, f"its snapshot {key} does not exist")
    if not snapshot.ready or not snapshot.content:
        raise blocked("snapshot", claim, f"its snapshot {key} is not ready")
    name = snapshot.content
    local = lookup.find(state.local_snapshots, name)
    # A content that was made by hand has a name of its own, and points at the snapshot.
    if not local and (handle := lookup.find(state.snapshot_handles, name)):
        name, local = handle, lookup.find(state.local_snapshots, handle)
    if not local:
        raise blocked("snapshot", claim, f"its snapshot {key} has no LocalVolumeSnapshot {name}")
    if not local.ready:
        why = f"its snapshot {key} is not ready: LocalVolumeSnapshot {name} is not Ready"
        raise blocked("snapshot", claim, why)
    return local


def _clone(new: NewVolume, key: str, state: StorageState, lookup: Lookup) -> NewVolume:
    claim, what = new.claim, f"its clone source {key}"
    source = lookup.find(state.claims, key)
    if not source:
        raise blocked("clone", claim, f"{what} does not exist")
    bound = lookup.find(state.persistent_volumes, source.volume_name)
    if not bound:
        raise blocked("clone", claim, f"{what} is not ready: it has no volume")
    if bound.driver != LVM_DRIVER:
        raise blocked("clone", claim, f"{what} is not a {LVM_DRIVER} volume")
    volume = lookup.find(state.volumes, bound.handle)
    if not volume or volume.state != READY:
        why = f"{what} is not ready: LocalVolume {bound.handle} is not Ready"
        raise blocked("clone", claim, why)
    if new.thin:
        _check_thin(new, "clone", what, volume.thin, volume.pool)
    return _copy_of(new, "clone", what, volume)


def _copy_of(new: NewVolume, rule: str, what: str, source: LocalVolume) -> NewVolume:
    """The copy gets its source's nodes, pool and one replica, whatever its class says."""
    claim = new.claim
    if source.migrating:
        raise blocked("migration", claim, f"{what} is migrating")
    if source.replicas > 1:
        why = f"{what} has {source.replicas} replicas, and the driver copies only volumes with one"
        raise blocked(rule, claim, why)
    _check_size(claim, rule, what, source.size)
    beside = (*new.beside, (source.nodes, refusal(rule, claim, f"{what} is not there")))
    return replace(new, pool=source.pool, replicas=1, beside=beside)


def _check_thin(new: NewVolume, rule: str, what: str, source_is_thin: bool, pool: str) -> None:
    storage_class = f"StorageClass {new.claim.storage_class}"
    if not source_is_thin:
        raise blocked(
            rule, new.claim, f"{what} is thick, and thin {storage_class} needs a thin one"
        )
    if pool != new.pool:
        why = f"{what} is in the {pools.pool_class(pool)} pool, and thin {storage_class} is not"
        raise blocked(rule, new.claim, why)


def _check_size(claim: Claim, rule: str, what: str, size: int) -> None:
    if claim.size < size:
        why = (
            f"it requests {format_bytes(claim.size)}, less than the {format_bytes(size)} of {what}"
        )
        raise blocked(rule, claim, why)
