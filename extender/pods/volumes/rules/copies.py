"""A restore or a clone goes beside its source. Its driver says where that is."""

from collections.abc import Iterator
from typing import Any

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Rule, Stage, rule
from extender.kube.quantity import format_exactly
from extender.pods.cluster.claims import CLONE_SOURCE, SNAPSHOT_SOURCE, Claim
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import blocked
from extender.pods.volumes.records import PersistentVolume, Snapshot
from extender.pods.volumes.storage import Storage


@rule(
    "snapshot",
    requires="A restore's snapshot is ready, on the node, and one that the driver can restore",
    waits_for="a usable snapshot",
    remedy="wait for it, or correct the claim's source or size",
    stage=Stage.DATA,
)
def snapshot(cycle: CycleState) -> Iterator[NodeFilter]:
    return _beside_sources(cycle, snapshot.name)


@rule(
    "clone",
    requires="A clone's source is ready, on the node, and one that the driver can copy",
    waits_for="a usable clone source",
    remedy="wait for it, or correct the claim's source or size",
    stage=Stage.DATA,
)
def clone(cycle: CycleState) -> Iterator[NodeFilter]:
    return _beside_sources(cycle, clone.name)


def _beside_sources(cycle: CycleState, name: str) -> Iterator[NodeFilter]:
    for new in cycle.demand.new:
        for nodes, refusal in new.source_nodes:
            if refusal.rule == name:
                yield NodeFilter(cycle.index.only(nodes), refusal)


def snapshot_key(claim: Claim) -> str:
    """Empty unless it is a restore."""
    return claim.source_of_kind(*SNAPSHOT_SOURCE)


def clone_key(claim: Claim) -> str:
    """Empty unless it is a clone."""
    return claim.source_of_kind(*CLONE_SOURCE)


def ready_snapshot(claim: Claim, storage: Storage, lookup: Lookup) -> Snapshot:
    """Raises Blocked."""
    key = snapshot_key(claim)
    found = lookup.find(storage.snapshots, key)
    if not found:
        raise blocked(snapshot, claim, f"its snapshot {key} does not exist")
    if not found.ready or not found.content:
        raise blocked(snapshot, claim, f"its snapshot {key} is not ready")
    if found.deleting:
        raise blocked(snapshot, claim, f"its snapshot {key} is being deleted")
    check_size(claim, snapshot, f"its snapshot {key}", found.restore_size)
    return found


def cloned_volume(claim: Claim, storage: Storage, lookup: Lookup) -> PersistentVolume:
    """Raises Blocked."""
    key = clone_key(claim)
    source = lookup.find(storage.claims, key)
    if not source:
        raise blocked(clone, claim, f"its clone source {key} does not exist")
    if source.terminating:
        raise blocked(clone, claim, f"its clone source {key} is being deleted")
    bound = lookup.find(storage.persistent_volumes, source.volume_name)
    if not bound:
        raise blocked(clone, claim, f"its clone source {key} is not ready: it has no volume")
    return bound


def check_size(claim: Claim, refusing: Rule[Any], source: str, least: int) -> None:
    """The source's size is rounded up, and the request is not. Raises Blocked."""
    if claim.size < least:
        requested, needed = format_exactly(claim.size), format_exactly(least)
        why = f"it requests {requested}, and {source} needs at least {needed}"
        raise blocked(refusing, claim, why)
