"""The rules for any volume. Within a stage they apply in this order, before a driver's own."""

from collections.abc import Sequence

from extender.engine.rules import Rule
from extender.pods.volumes import available, demand
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.rules import copies, location, progress, room, sharing

RULES: Sequence[Rule[CycleState]] = [
    demand.CLAIM,
    demand.CLASS,
    available.AVAILABLE,
    location.replica,
    location.selected_node,
    sharing.shared,
    copies.snapshot,
    copies.clone,
    progress.starting,
    progress.stalled,
    location.node_affinity,
    room.pool,
    room.capacity,
    room.headroom,
    sharing.room_for_copies,
    room.size,
    room.late_capacity,
    room.held,
    room.replica_count,
]
