"""Works out a claim's reservation from its record. Nothing here changes any state.

| Facts                                              | Phase       | Counts on   |
|----------------------------------------------------|-------------|-------------|
| We passed its pod, or chose its replicas' nodes    | Tentative   | Those nodes |
| Its pod is nominated                               | Nominated   | That node   |
| It names a node, or its pod's other volume pins it | Assumed     | Those nodes |
| Its volume exists                                  | Provisioned | Its nodes   |

Time alone frees no room that a waiting pod's claim can still take. The time limits below apply
only to what no pod waits for, or what a tenant could otherwise keep for ever without using it.
"""

import math

from msgspec.structs import replace

from extender.engine.ledger import Phase, Reservation
from extender.engine.nodes import Mask, some
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.reservations.records import ClaimRecord, Destination, Outcome, Stall
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume, PlacedVolume

PATIENCE = 3
"""In holdTimeouts: how long a volume that has its nodes may take before it counts as stalled."""
ABOVE_ALL_PRIORITIES = 2**63


def outcome_of(record: ClaimRecord, storage: Storage, now: float) -> Outcome:
    if record.placed or record.selected_node:
        outcome = _with_nodes(record, storage, now)
    else:
        outcome = _at_destination(record, storage, now)
    known, answer = outcome.reservation, record.answer
    if answer:
        # A nomination yields to higher priorities. An answer for the same node must not.
        yields = known and known.priority not in (None, ABOVE_ALL_PRIORITIES)
        if known and yields and _covers(answer.nodes, known, storage):
            known = None
        reservation = replace(
            known or Reservation(Phase.TENTATIVE, answer.volume.amounts),
            candidates=answer.nodes,
            likeliest=answer.likeliest,
            decided_at=answer.given_at,
        )
        return replace(outcome, reservation=reservation)
    if known and (peers := _possible_peers(record, storage, now)) is not None:
        ends = min(outcome.valid_until, peers_due(record, storage))
        return replace(outcome, reservation=replace(known, candidates=peers), valid_until=ends)
    return outcome


def patience(storage: Storage) -> float:
    return PATIENCE * storage.context.options.hold_timeout


def peers_due(record: ClaimRecord, storage: Storage) -> float:
    """When the driver should have named the nodes of all the replicas."""
    return record.settled_at + storage.context.options.hold_timeout


def _with_nodes(record: ClaimRecord, storage: Storage, now: float) -> Outcome:
    """The claim names a node, or the driver's volume does."""
    placed, planned, selected = record.placed, record.planned, record.selected_node
    volume: NewVolume | PlacedVolume | None = placed or planned
    if not volume:
        return Outcome()
    amounts = planned.amounts if planned and planned.scratch else volume.amounts
    # A report can take over the scratch space, and then the plan changes.
    scratch_on = (selected,) if planned and planned.scratch else ()
    orphan = placed.not_provisioned if placed and not selected else None
    if placed and placed.confirmed and not orphan:
        return Outcome(Reservation(Phase.PROVISIONED, amounts, placed.nodes), depends_on=scratch_on)

    to_come = planned.targets if planned and storage.needs_peers(planned) else ()
    named = tuple(dict.fromkeys((*(placed.nodes if placed else [selected]), *to_come)))
    overdue_at = record.settled_at + patience(storage)
    ends = record.unwanted_since + patience(storage)
    if orphan:  # By its age, so that our restarts renew nothing.
        ends = min(ends, now + patience(storage) - (storage.context.unix_time() - orphan.created))

    nodes = tuple(node for node in named if storage.could_make(volume, node))
    if not nodes:
        return Outcome(stall=Stall.TOO_LARGE if selected else None, depends_on=named)
    if ends <= now:
        return Outcome(stall=Stall.UNWANTED if selected or orphan else None)
    # A status without room may just be out of date, but only if we saw room there a while ago.
    if selected and not (record.approved and now < overdue_at):
        nodes = tuple(node for node in nodes if storage.has_room_for(record.name, volume, node))
    reservation = Reservation(Phase.ASSUMED, amounts, nodes) if nodes else None
    slow = bool(selected and nodes) and overdue_at <= now
    valid_until = min(ends, overdue_at) if now < overdue_at else ends
    return Outcome(reservation, Stall.SLOW if slow else None, named, valid_until)


def _possible_peers(record: ClaimRecord, storage: Storage, now: float) -> Mask | None:
    """Where a driver that picks the other replicas' nodes by itself may put them."""
    planned = record.planned
    if not planned or planned.targets or not storage.needs_peers(planned):
        return None
    if peers_due(record, storage) <= now:
        return None
    with_room = Capacity([planned], 0, storage).by_status
    earlier = storage.ledger.tentative.get(record.name)
    if not earlier:
        return with_room
    # The driver may act on an older report than ours, so no node drops out.
    were = storage.ledger.candidates_of(earlier)
    gained = with_room & ~were & ~storage.index.only(earlier.nodes)
    return were | gained if some(gained) else earlier.candidates


def _at_destination(record: ClaimRecord, storage: Storage, now: float) -> Outcome:
    """The claim has no node, but one of its pods is nominated for one or pinned to one."""
    if not record.destinations:
        return Outcome()
    destination = max(
        record.destinations.values(),
        key=lambda each: (each.nominated_at is not None, each.pod.priority),
    )
    volume, priority = destination.volumes[record.name], destination.pod.priority
    if destination.nominated_at is not None:
        (node,), ends = destination.nodes, destination.nominated_at + patience(storage)
        if ends <= now:
            return Outcome(stall=Stall.VICTIMS_STAY)
        possible = all(storage.could_make(each, node) for each in destination.volumes.values())
        nominated = Reservation(Phase.NOMINATED, volume.amounts, (node,), priority)
        return Outcome(nominated if possible else None, None, (node,), ends)

    if record.allowance and record.allowance.in_backoff(now):
        return Outcome()
    # A pod that has never passed may never do so. It keeps its room only as a nominee would.
    ends = math.inf if record.approved else record.settled_at + patience(storage)
    priority = ABOVE_ALL_PRIORITIES if record.approved else priority
    nodes = _with_room(destination, volume, priority, storage)
    if nodes and ends <= now:
        return Outcome(stall=Stall.POD_STUCK, depends_on=destination.nodes)
    pinned = Reservation(Phase.ASSUMED, volume.amounts, nodes, priority) if nodes else None
    return Outcome(pinned, None, destination.nodes, ends if now < ends else math.inf)


def _with_room(
    destination: Destination, volume: NewVolume, priority: int, storage: Storage
) -> tuple[str, ...]:
    """Only where all of the pod's claims fit, or two pinned pods could block each other."""
    rooms = storage.ledger.room(destination.needs, priority).values()
    fitting = [
        node
        for node in destination.nodes
        if storage.could_make(volume, node)
        for at in [storage.index.find(node)]
        if all(room.wanted[at] <= room.after_assumed[at] for room in rooms)
    ]
    if set(fitting).intersection(volume.targets):
        return tuple(node for node in volume.targets if storage.could_make(volume, node))
    return tuple(fitting[: volume.replicas])


def _covers(nodes: Mask, reservation: Reservation, storage: Storage) -> bool:
    return some(storage.index.resized(nodes) & storage.index.only(reservation.nodes))
