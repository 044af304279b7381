"""Volumes that more than one node can attach."""

from collections.abc import Iterator

from extender.engine.budget import BURST_SECONDS, FREE_WAIT, Awaited
from extender.engine.ledger import less_in_doubt, more_room
from extender.engine.nodes import some
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Stage, rule
from extender.kube.quantity import format_bytes
from extender.pods.cluster.assumed import Basis, assumed_with
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.reservations.cache_copies import copy_key
from extender.pods.volumes.rules.room import capacity, held
from extender.pods.volumes.storage import NODE_STATES
from extender.pods.volumes.users import users_changed


@rule(
    "shared",
    requires="The other pods that use a detached volume with several replicas are on the node",
    waits_for="the node of the claim's other pods",
    remedy="let the pod run beside them, or stop them",
    stage=Stage.DATA,
    at_bind=True,
)
def shared(cycle: CycleState) -> Iterator[NodeFilter]:
    for existing in cycle.demand.existing:
        claim, placed = existing.claim, cycle.storage.placed_volume(existing.name)
        if not placed or not placed.pins_pod or len(placed.nodes) == 1 or placed.attached:
            continue
        topic = assumed_with(claim.key)
        cycle.wake_on(users_changed(claim.key), topic)
        if used := [node for node in placed.nodes if cycle.storage.users.runs_on(claim.key, node)]:
            why = "another pod uses it on another node, and it attaches to one at a time"
            yield NodeFilter(cycle.index.only(used), refusal(shared, claim, why))
            continue
        # At bind, only a pod that has got as far is ahead.
        ahead = [Basis.BINDING] if cycle.binding else [Basis.BINDING, Basis.PASSED, Basis.INHERITED]
        sharers = cycle.context.assumed.by_claim[claim.key].values()
        others = (each for each in sharers if each.basis in ahead)
        if first := next((each for each in others if each.pod.uid != cycle.pod.uid), None):
            beside = cycle.index.only([first.node])
            if not first.node:
                cycle.settling.append(
                    Awaited(topic, first.since + BURST_SECONDS, first.since + FREE_WAIT)
                )
            why = "another pod with that claim is being placed, and this one must follow it"
            yield NodeFilter(beside, not_yet(shared, claim, why), FilterKind.PROVISIONAL)


@capacity.checked_by(Stage.ROOM)
def room_for_copies(cycle: CycleState) -> Iterator[NodeFilter]:
    for existing in cycle.demand.existing:
        placed = cycle.storage.placed_volume(existing.name)
        if not placed or placed.pins_pod:
            continue
        own = {copy_key(existing.name): placed.amounts}
        rooms = cycle.storage.ledger.room(own | cycle.demand.needs, cycle.pod.priority)
        cycle.wake_on(NODE_STATES, *map(more_room, placed.amounts))
        after_assumed = after_tentative = cycle.storage.ready[placed.pool.resource].values
        for room in (rooms[resource] for resource in placed.amounts):
            after_assumed = after_assumed & room.fits(room.after_assumed)
            after_tentative = after_tentative & room.fits(room.after_tentative)
        has_copy, size = cycle.index.only(placed.nodes), format_bytes(placed.size)
        why = f"not enough free space in the {placed.pool.label} pool for a copy of {size}"
        yield NodeFilter(has_copy | after_assumed, refusal(capacity, existing.claim, why))
        if some(after_assumed & ~after_tentative):
            cycle.wake_on(*map(less_in_doubt, placed.amounts))
        why = "the room is held for other claims that are being placed"
        yield NodeFilter(
            has_copy | after_tentative, not_yet(held, existing.claim, why), FilterKind.PROVISIONAL
        )
