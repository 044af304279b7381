"""What must hold of a volume that exists, for a pod to attach it."""

from collections.abc import Iterator

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Stage, rule
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.records import MIGRATE_STATE, LocalVolume
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.reasons import blocked, refusal
from extender.pods.volumes.volume import ExistingVolume


def _local_volumes(cycle: HwameiStorCycle) -> Iterator[tuple[ExistingVolume, LocalVolume]]:
    for existing in cycle.existing:
        if found := cycle.lookup.find(cycle.state.volumes, existing.name):
            yield existing, found


@rule(
    "migration",
    requires="Neither the volume, its group nor its source is migrating",
    waits_for="the migration to finish",
    remedy="wait; doctor finds a migration that was aborted",
    stage=Stage.NODE,
    at_bind=True,
)
def migration(cycle: HwameiStorCycle) -> tuple[()]:
    for existing, found in _local_volumes(cycle):
        if found.migrating:
            why = f"its volume {existing.name} is migrating ({MIGRATE_STATE} is migrateStarted)"
            raise blocked(migration, existing.claim, why)
        check_not_migrating(cycle.state, cycle.lookup, existing.claim, found.group)
    return ()


def check_not_migrating(state: HwameiStorState, lookup: Lookup, claim: Claim, group: str) -> None:
    """A group migrates as a whole. Raises Blocked."""
    if group and (migrating := lookup.all(state.migrating_by_group, group)):
        why = f"volume {min(migrating)} of its LocalVolumeGroup {group} is migrating"
        raise blocked(migration, claim, why)


@rule(
    "volume",
    requires="A Bound claim's LocalVolume or LocalDiskVolume exists, and names its nodes",
    waits_for="its volume to be placed",
    remedy="check HwameiStor's storage controller",
    stage=Stage.NODE,
    at_bind=True,
)
def volume(cycle: HwameiStorCycle) -> tuple[()]:
    for each in cycle.existing:
        if not (found := cycle.lookup.find(cycle.state.volumes, each.name)):
            raise blocked(volume, each.claim, f"its LocalVolume {each.name} does not exist")
        if not found.replica_nodes and not found.dataset:
            raise blocked(volume, each.claim, f"its volume {each.name} has not been placed yet")
    for new in cycle.new:
        if (earlier := cycle.lookup.find(cycle.state.volumes, new.name)) and earlier.deleting:
            raise blocked(volume, new.claim, f"its earlier LocalVolume {new.name} is being deleted")
    for each in cycle.existing_disks:
        disk = cycle.lookup.find(cycle.state.disk_volumes, each.name)
        if not disk or not disk.nodes:
            why = f"its LocalDiskVolume {each.name} does not exist, or names no node"
            raise blocked(volume, each.claim, why)
    return ()


@rule(
    "incomplete-replica",
    requires="The node's replica is not one that a migration may have left partly copied",
    waits_for="the unfinished copy to be dropped",
    remedy="run doctor, which says how to keep the complete replica",
    stage=Stage.DATA,
    at_bind=True,
)
def incomplete_replica(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for existing, found in _local_volumes(cycle):
        if found.has_unfinished_copy:
            doubtful = cycle.index.only(set(found.replica_nodes) - {found.original_node})
            why = "a migration did not finish, so the replica of its volume there may be incomplete"
            yield NodeFilter(~doubtful, refusal(incomplete_replica, existing.claim, why))


@rule(
    "attached",
    requires="The volume is not published to another node",
    waits_for="the volume to detach",
    remedy="stop the pod that has it attached",
    stage=Stage.DATA,
    at_bind=True,
)
def attached(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for existing, found in _local_volumes(cycle):
        if found.published_node and not found.dataset:
            why = "its volume is still attached (published) to another node"
            published = cycle.index.only([found.published_node])
            yield NodeFilter(published, refusal(attached, existing.claim, why))


@rule(
    "replica-state",
    requires="The node's LocalVolumeReplica is Ready and synced",
    waits_for="the replica to sync",
    remedy="check the LocalVolumeReplica",
    stage=Stage.DATA,
    at_bind=True,
)
def replica_state(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for existing, found in _local_volumes(cycle):
        if found.dataset:
            continue
        replicas = cycle.lookup.all(cycle.state.replicas_by_volume, existing.name)
        unreadable = _unreadable_replicas(cycle, existing.name)
        lagging = {key: each.node for key, each in replicas.items() if not each.attachable}
        for key in lagging:  # So that bind reads it afresh before it refuses.
            cycle.lookup.find(cycle.state.replicas, key)
        if lagging:
            why = "the replica of its volume there is not Ready and synced"
            nodes = cycle.index.only(lagging.values())
            yield NodeFilter(~nodes, refusal(replica_state, existing.claim, why))
        # A migration or a conversion names the new node before its agent creates the replica.
        if unreadable or (replicas and not found.all_replicas_ready):
            why = "the LocalVolumeReplica of its volume there is missing or cannot be read"
            nodes = cycle.index.only(each.node for each in replicas.values())
            yield NodeFilter(nodes, refusal(replica_state, existing.claim, why))


def _unreadable_replicas(cycle: HwameiStorCycle, volume_name: str) -> bool:
    """Whether the volume has any. A replica's name is its volume's, with a suffix."""
    store = cycle.state.replicas
    keys = [key for key in store.unreadable if key.startswith(f"{volume_name}-")]
    cycle.common.wake_on(*((store.resource.kind, key) for key in keys))
    return bool(keys)
