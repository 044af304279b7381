"""A pod goes where its volumes are."""

from collections.abc import Iterator, Sequence

from extender.engine.plugins import Condition
from extender.pods.claims import SELECTED_NODE, Claim
from extender.pods.plugin import Lookup
from extender.pods.storage.groups import check_not_migrating
from extender.pods.storage.hwameistor import MIGRATE_STATE
from extender.pods.storage.reasons import blocked, refusal
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import ExistingVolume


def storage_node_conditions(claims: Sequence[Claim], state: StorageState) -> Iterator[Condition]:
    if unreadable := state.nodes.unreadable:
        why = "the LocalStorageNode cannot be read; the extender's log has the cause"
        yield Condition(~state.index.only(unreadable), refusal("unreadable", claims, why))
    yield Condition(state.present.values, refusal("node", claims, "no LocalStorageNode"))
    why = "the LocalStorageNode is Offline"
    yield Condition(~state.offline.values, refusal("node", claims, why))


def existing_volume_conditions(
    existing: ExistingVolume, state: StorageState, lookup: Lookup
) -> Iterator[Condition]:
    claim, name = existing.claim, existing.name
    volume = lookup.find(state.volumes, name)
    if not volume:
        raise blocked("volume", claim, f"its LocalVolume {name} does not exist")
    if volume.migrating:
        why = f"its volume {name} is migrating ({MIGRATE_STATE} is migrateStarted)"
        raise blocked("migration", claim, why)
    check_not_migrating(claim, volume.group, state, lookup)
    if not volume.replica_nodes:
        raise blocked("volume", claim, f"its volume {name} has not been placed yet")
    if volume.dataset:
        return
    why = "no replica of its volume is there"
    yield Condition(state.index.only(volume.replica_nodes), refusal("replica", claim, why))
    if volume.published_node:
        why = "its volume is still attached (published) to another node"
        yield Condition(state.index.only([volume.published_node]), refusal("attached", claim, why))
    if lagging := lookup.all(state.unattachable_by_volume, name):
        for key in lagging:
            lookup.find(state.replicas, key)  # So that bind reads it afresh before it refuses.
        nodes = state.index.only(replica.node for replica in lagging.values())
        why = "the replica of its volume there is not Ready and synced"
        yield Condition(~nodes, refusal("replica-state", claim, why))


def started_volume_conditions(
    claim: Claim, state: StorageState, lookup: Lookup
) -> Iterator[Condition]:
    """A Pending claim stays where its provisioning has begun."""
    name = claim.future_volume
    volume = lookup.find(state.volumes, name) or lookup.find(state.disk_volumes, name)
    if volume and volume.nodes:
        why = "its volume is already being created on another node"
        yield Condition(state.index.only(volume.nodes), refusal("replica", claim, why))
    if claim.selected_node:
        why = f"its {SELECTED_NODE} annotation names another node"
        selected = state.index.only([claim.selected_node])
        yield Condition(selected, refusal("selected-node", claim, why))
