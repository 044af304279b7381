"""A pod goes where its volumes are, or are being made."""

from collections.abc import Iterator

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Stage, rule
from extender.pods.cluster.claims import SELECTED_NODE
from extender.pods.cluster.node_verdicts import NODES_CHANGED
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import refusal


@rule(
    "replica",
    requires="Each volume that exists, or is being made, is on the node",
    waits_for="a replica on the node",
    remedy="let the pod run where the volume is, or migrate it",
    stage=Stage.DATA,
    at_bind=True,
)
def replica(cycle: CycleState) -> Iterator[NodeFilter]:
    for existing in cycle.demand.existing:
        placed = cycle.storage.placed_volume(existing.name, cycle.lookup)
        if placed and placed.pins_pod:
            disk = placed.pool.whole_disks
            why = "its disk is not there" if disk else "no replica of its volume is there"
            yield NodeFilter(cycle.index.only(placed.nodes), refusal(replica, existing.claim, why))
    for new in cycle.demand.new:
        if placed := cycle.storage.placed_volume(new.name, cycle.lookup):
            why = "its volume is already being created on another node"
            yield NodeFilter(cycle.index.only(placed.nodes), refusal(replica, new.claim, why))


@replica.checked_by(Stage.DATA)
def node_affinity(cycle: CycleState) -> Iterator[NodeFilter]:
    """It repeats kube-scheduler's check, so that explain agrees."""
    for each in cycle.demand.existing:
        if each.topology:
            cycle.wake_on(NODES_CHANGED)
            why = "its PersistentVolume's node affinity names other nodes"
            yield NodeFilter(cycle.storage.within(each.topology), refusal(replica, each.claim, why))


@rule(
    "selected-node",
    requires="A Pending claim's selected node, if it has one, is this node",
    waits_for="provisioning on the selected node",
    remedy="wait; doctor finds a pinned claim",
    stage=Stage.DATA,
    at_bind=True,
)
def selected_node(cycle: CycleState) -> Iterator[NodeFilter]:
    for new in cycle.demand.new:
        if node := new.claim.selected_node:
            why = f"its {SELECTED_NODE} annotation names another node"
            yield NodeFilter(cycle.index.only([node]), refusal(selected_node, new.claim, why))
