"""A pod goes where its volumes are, or are being made."""

from collections.abc import Iterator

from extender.engine.plugins import Condition
from extender.pods.claims import SELECTED_NODE
from extender.pods.rules import Stage, rule
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.reasons import refusal


@rule(
    "replica",
    requires="Each volume that exists, or is being made, is on the node",
    waits_for="a replica on the node",
    remedy="let the pod run where the volume is, or migrate it",
    stage=Stage.DATA,
    at_bind=True,
)
def replica(case: VolumeCase) -> Iterator[Condition]:
    for existing in case.demand.existing:
        placed = case.storage.placed_volume(existing.name, case.lookup)
        if placed and placed.pins_pod:
            disk = placed.pool.whole_disks
            why = "its disk is not there" if disk else "no replica of its volume is there"
            yield Condition(case.index.only(placed.nodes), refusal(replica, existing.claim, why))
    for new in case.demand.new:
        if placed := case.storage.placed_volume(new.name, case.lookup):
            why = "its volume is already being created on another node"
            yield Condition(case.index.only(placed.nodes), refusal(replica, new.claim, why))


@rule(
    "selected-node",
    requires="A Pending claim's selected node, if it has one, is this node",
    waits_for="provisioning on the selected node",
    remedy="wait; doctor finds a pinned claim",
    stage=Stage.DATA,
    at_bind=True,
)
def selected_node(case: VolumeCase) -> Iterator[Condition]:
    for new in case.demand.new:
        if node := new.claim.selected_node:
            why = f"its {SELECTED_NODE} annotation names another node"
            yield Condition(case.index.only([node]), refusal(selected_node, new.claim, why))
