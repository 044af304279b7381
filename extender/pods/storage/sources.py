"""A restore or a clone goes where its source is."""

from collections.abc import Iterator

from extender.engine.plugins import Condition
from extender.pods.claims import SNAPSHOT_GROUP, Claim
from extender.pods.plugin import Lookup
from extender.pods.storage.hwameistor import LVM_DRIVER, READY
from extender.pods.storage.reasons import blocked, refusal
from extender.pods.storage.state import StorageState


def source_conditions(claim: Claim, state: StorageState, lookup: Lookup) -> Iterator[Condition]:
    """Any other kind of source is a volume populator's, which fills an ordinary new volume."""
    source = claim.source
    if source and (source.api_group, source.kind) == (SNAPSHOT_GROUP, "VolumeSnapshot"):
        yield _restore(claim, source.key, state, lookup)
    elif source and (source.api_group, source.kind) == ("", "PersistentVolumeClaim"):
        yield _clone(claim, source.key, state, lookup)


def _restore(claim: Claim, key: str, state: StorageState, lookup: Lookup) -> Condition:
    snapshot = lookup.find(state.snapshots, key)
    if not snapshot:
        raise blocked("snapshot", claim, f"its snapshot {key} does not exist")
    if not snapshot.ready or not snapshot.content:
        raise blocked("snapshot", claim, f"its snapshot {key} is not ready")
    local = lookup.find(state.local_snapshots, snapshot.content)
    if not local:
        why = f"its snapshot {key} has no LocalVolumeSnapshot {snapshot.content}"
        raise blocked("snapshot", claim, why)
    if not local.ready:
        why = (
            f"its snapshot {key} is not ready: LocalVolumeSnapshot {snapshot.content} is not Ready"
        )
        raise blocked("snapshot", claim, why)
    why = f"its snapshot {key} is not there"
    return Condition(state.index.only(local.nodes), refusal("snapshot", claim, why))


def _clone(claim: Claim, key: str, state: StorageState, lookup: Lookup) -> Condition:
    source = lookup.find(state.claims, key)
    if not source:
        raise blocked("clone", claim, f"its clone source {key} does not exist")
    bound = lookup.find(state.persistent_volumes, source.volume_name)
    if not bound:
        raise blocked("clone", claim, f"its clone source {key} is not ready: it has no volume")
    if bound.driver != LVM_DRIVER:
        raise blocked("clone", claim, f"its clone source {key} is not a {LVM_DRIVER} volume")
    volume = lookup.find(state.volumes, bound.handle)
    if not volume or volume.state != READY:
        why = f"its clone source {key} is not ready: LocalVolume {bound.handle} is not Ready"
        raise blocked("clone", claim, why)
    if volume.migrating:
        raise blocked("migration", claim, f"its clone source {key} is migrating")
    why = f"its clone source {key} is not there"
    return Condition(state.index.only(volume.nodes), refusal("clone", claim, why))
