"""HwameiStor's own rules. Within a stage they apply in this order."""

from collections.abc import Sequence

from extender.engine.rules import Rule
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.rules import (
    chosen_nodes,
    disks,
    existing,
    groups,
    nodes,
    order,
    replicas,
)

RULES: Sequence[Rule[HwameiStorCycle]] = [
    nodes.readable,
    nodes.node,
    existing.migration,
    existing.volume,
    groups.neighbour,
    existing.incomplete_replica,
    existing.attached,
    existing.replica_state,
    groups.group,
    groups.split,
    disks.disk,
    nodes.ready,
    nodes.thin_pool,
    nodes.thin_pool_full,
    nodes.volume_count,
    groups.room_in_group,
    order.order,
    chosen_nodes.chosen_nodes,
    replicas.annotations,
    replicas.controller,
    replicas.peers_are_safe,
]
