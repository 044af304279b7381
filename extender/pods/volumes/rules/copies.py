"""A restore or a clone goes beside its source. Its driver says where that is."""

from collections.abc import Iterator

from extender.engine.plugins import Condition
from extender.pods.claims import Claim
from extender.pods.plugin import Lookup
from extender.pods.rules import Stage, rule
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.reasons import blocked
from extender.pods.volumes.records import SNAPSHOT_GROUP, PersistentVolume, Snapshot
from extender.pods.volumes.storage import Storage


@rule(
    "snapshot",
    requires="A restore's snapshot is ready, on the node, and one that the driver can restore",
    waits_for="a usable snapshot",
    remedy="wait for it, or correct the claim's source or size",
    stage=Stage.DATA,
)
def snapshot(case: VolumeCase) -> Iterator[Condition]:
    return _beside_sources(case, snapshot.name)


@rule(
    "clone",
    requires="A clone's source is ready, on the node, and one that the driver can copy",
    waits_for="a usable clone source",
    remedy="wait for it, or correct the claim's source or size",
    stage=Stage.DATA,
)
def clone(case: VolumeCase) -> Iterator[Condition]:
    return _beside_sources(case, clone.name)


def _beside_sources(case: VolumeCase, name: str) -> Iterator[Condition]:
    for new in case.demand.new:
        for nodes, refusal in new.source_nodes:
            if refusal.rule == name:
                yield Condition(case.index.only(nodes), refusal)


# Any other kind of source is a volume populator's, which fills an ordinary new volume.


def snapshot_key(claim: Claim) -> str:
    """Empty unless it is a restore."""
    return claim.source_of_kind(SNAPSHOT_GROUP, "VolumeSnapshot")


def clone_key(claim: Claim) -> str:
    """Empty unless it is a clone."""
    return claim.source_of_kind("", "PersistentVolumeClaim")


def ready_snapshot(claim: Claim, storage: Storage, lookup: Lookup) -> Snapshot:
    """Raises Blocked."""
    key = snapshot_key(claim)
    found = lookup.find(storage.snapshots, key)
    if not found:
        raise blocked(snapshot, claim, f"its snapshot {key} does not exist")
    if not found.ready or not found.content:
        raise blocked(snapshot, claim, f"its snapshot {key} is not ready")
    return found


def cloned_volume(claim: Claim, storage: Storage, lookup: Lookup) -> PersistentVolume:
    """Raises Blocked."""
    key = clone_key(claim)
    source = lookup.find(storage.claims, key)
    if not source:
        raise blocked(clone, claim, f"its clone source {key} does not exist")
    bound = lookup.find(storage.persistent_volumes, source.volume_name)
    if not bound:
        raise blocked(clone, claim, f"its clone source {key} is not ready: it has no volume")
    return bound
