"""Volumes that more than one node can attach."""

from collections.abc import Iterator

from extender.engine.budget import AT_ONCE, BRIEF, Awaited
from extender.engine.ledger import less_in_doubt, more_room
from extender.engine.nodes import some
from extender.engine.plugins import Condition
from extender.kube.quantity import format_bytes
from extender.pods.cluster.assumed import Basis, assumed_with
from extender.pods.rules import Stage, rule
from extender.pods.volumes.case import VolumeCase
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
def shared(case: VolumeCase) -> Iterator[Condition]:
    for existing in case.demand.existing:
        claim, placed = existing.claim, case.storage.placed_volume(existing.name)
        if not placed or not placed.pins_pod or len(placed.nodes) == 1 or placed.attached:
            continue
        topic = assumed_with(claim.key)
        case.wake_on(users_changed(claim.key), topic)
        if used := [node for node in placed.nodes if case.storage.users.runs_on(claim.key, node)]:
            why = "another pod uses it on another node, and it attaches to one at a time"
            yield Condition(case.index.only(used), refusal(shared, claim, why))
            continue
        # At bind, only a pod that has got as far is ahead.
        ahead = [Basis.BINDING] if case.binding else [Basis.BINDING, Basis.PASSED, Basis.INHERITED]
        others = (each for each in case.context.assumed.using(claim.key) if each.basis in ahead)
        if first := next((each for each in others if each.pod.uid != case.pod.uid), None):
            beside = case.index.only([first.node])
            if not first.node:
                case.settling.append(Awaited(topic, first.since + AT_ONCE, first.since + BRIEF))
            why = "another pod with that claim is being placed, and this one must follow it"
            yield Condition(beside, not_yet(shared, claim, why), provisional=True)


@capacity.checked_by(Stage.ROOM)
def room_for_copies(case: VolumeCase) -> Iterator[Condition]:
    for existing in case.demand.existing:
        placed = case.storage.placed_volume(existing.name)
        if not placed or placed.pins_pod:
            continue
        own = {copy_key(existing.name): placed.amounts}
        rooms = case.storage.ledger.room(own | case.demand.needs, case.pod.priority)
        case.wake_on(NODE_STATES, *map(more_room, placed.amounts))
        after_charges = after_holds = case.storage.ready[placed.pool.resource].values
        for room in (rooms[resource] for resource in placed.amounts):
            after_charges = after_charges & room.fits(room.after_charges)
            after_holds = after_holds & room.fits(room.after_holds)
        has_copy, size = case.index.only(placed.nodes), format_bytes(placed.size)
        why = f"not enough free space in the {placed.pool.label} pool for a copy of {size}"
        yield Condition(has_copy | after_charges, refusal(capacity, existing.claim, why))
        if some(after_charges & ~after_holds):
            case.wake_on(*map(less_in_doubt, placed.amounts))
        why = "the room is held for other claims that are being placed"
        yield Condition(
            has_copy | after_holds, not_yet(held, existing.claim, why), provisional=True
        )
