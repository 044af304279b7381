"""New volumes go where there is room."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from extender.engine.ledger import Room, less_in_doubt, more_room
from extender.engine.nodes import Values
from extender.engine.plugins import FilterKind, Lack, NodeFilter
from extender.engine.rules import Stage, rule
from extender.kube.quantity import format_bytes
from extender.pods.cluster.claims import Claim
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.storage import NODE_STATES, Storage
from extender.pods.volumes.volume import NewVolume, PoolKind


def claims_by_pool(cycle: CycleState) -> Iterable[tuple[PoolKind, list[Claim]]]:
    return cycle.capacity.claims_by_pool.items() if cycle.capacity else ()


@rule(
    "pool",
    requires="The node has a Ready pool of the claim's kind",
    waits_for="a pool of that kind",
    remedy="add disks of that class to the node",
    stage=Stage.ROOM,
)
def pool(cycle: CycleState) -> Iterator[NodeFilter]:
    cycle.wake_on(NODE_STATES)
    for kind, claims in claims_by_pool(cycle):
        present = cycle.storage.largest_volume[kind.resource].values > 0
        yield NodeFilter(present, refusal(pool, claims, f"no {kind.label} pool"))
        ready = cycle.storage.ready[kind.resource].values
        yield NodeFilter(ready, refusal(pool, claims, f"the {kind.label} pool is not Ready"))


@rule(
    "capacity",
    requires="The pod's new claims in each pool sum to no more than is free",
    waits_for="free space",
    remedy="delete volumes or snapshots, add disks, or request less",
    stage=Stage.ROOM,
)
def capacity(cycle: CycleState) -> Iterator[NodeFilter]:
    if not cycle.capacity:
        return
    cycle.wake_on(*map(more_room, cycle.capacity.rooms))
    for kind, volumes in cycle.capacity.by_pool.items():
        space = cycle.capacity.rooms[kind.resource]
        yield NodeFilter(
            space.fits(cycle.capacity.at_best(kind.resource)),
            capacity.refusal(partial(_too_little, kind, volumes)),
            figures=partial(_pool_figures, cycle.storage, kind, space),
            lack=Lack(partial(_short_by, cycle.capacity, kind.resource), format_bytes),
        )


def _too_little(kind: PoolKind, volumes: Sequence[NewVolume]) -> str:
    scratch = sum(volume.scratch for volume in volumes)
    total = format_bytes(sum(volume.size for volume in volumes) + scratch)
    why = f"not enough free space in the {kind.label} pool for {total}"
    if scratch:
        why += f", of which {format_bytes(scratch)} is needed only while cloning"
    return refusal(capacity, [volume.claim for volume in volumes], why).reason


def _short_by(room: Capacity, resource: str) -> Values:
    return room.rooms[resource].wanted + room.headroom.get(resource, 0) - room.at_best(resource)


@rule(
    "headroom",
    requires="The pod's new claims leave each pool its `headroom`",
    waits_for="free space beyond the headroom",
    remedy="delete volumes, add disks, request less, or lower the setting",
    stage=Stage.ROOM,
)
def headroom(cycle: CycleState) -> Iterator[NodeFilter]:
    for kind, claims in claims_by_pool(cycle):
        if cycle.capacity and (kept := cycle.capacity.headroom.get(kind.resource)) is not None:
            space, setting = cycle.capacity.rooms[kind.resource], cycle.context.options.headroom
            why = (
                f"it would leave less than the headroom of {setting} free in the {kind.label} pool"
            )
            yield NodeFilter(
                space.fits(cycle.capacity.at_best(kind.resource) - kept),
                refusal(headroom, claims, why),
                figures=partial(_headroom_figures, kept),
                lack=Lack(partial(_short_by, cycle.capacity, kind.resource), format_bytes),
            )


def _headroom_figures(kept: Values, at: int) -> str:
    return f"{format_bytes(int(kept[at]))} is headroom"


def _pool_figures(storage: Storage, kind: PoolKind, room: Room, at: int) -> str:
    unlimited = storage.unlimited.get(kind.resource)
    if unlimited and unlimited.values[at]:
        return f"needs {format_bytes(int(room.wanted[at]))}, free space not known"
    return _space_figures(room, at)


def _space_figures(room: Room, at: int) -> str:
    reserved = int(room.reported[at] - room.after_assumed[at])
    wanted, free = int(room.wanted[at]), max(int(room.after_assumed[at]), 0)
    figures = f"needs {format_bytes(wanted)}, {format_bytes(free)} free"
    return f"{figures} after {format_bytes(reserved)} promised" if reserved else figures


@rule(
    "size",
    requires="Each request is within the driver's and the pool's limits for one volume",
    waits_for="a size within the limits",
    remedy="create the claim anew with another size",
)
def size(cycle: CycleState) -> Iterator[NodeFilter]:
    if cycle.capacity:
        for kind, claims in claims_by_pool(cycle):
            why = f"larger than the {kind.label} pool's limit for one volume"
            yield NodeFilter(cycle.capacity.within_limit[kind], refusal(size, claims, why))


@rule(
    "late-capacity",
    requires="The room is there even if the driver's published capacity lacks the newest volumes",
    waits_for="the driver to publish its capacity again",
    remedy="nothing: it ends within capacityLag",
)
def late_capacity(cycle: CycleState) -> Iterator[NodeFilter]:
    for kind, claims in claims_by_pool(cycle):
        if cycle.capacity and (doubts := cycle.storage.in_doubt.get(kind.resource)):
            space = cycle.capacity.rooms[kind.resource]
            kept = cycle.capacity.headroom.get(kind.resource, 0)
            why = f"the {kind.label} pool's published capacity may not show its latest changes"
            yield NodeFilter(
                space.fits(space.after_assumed - kept),
                not_yet(late_capacity, claims, why),
                FilterKind.PROVISIONAL,
                figures=partial(_doubt_figures, space, doubts.values),
            )


def _doubt_figures(room: Room, doubts: Values, at: int) -> str:
    return f"{_space_figures(room, at)}, and perhaps {format_bytes(int(doubts[at]))} more"


@rule(
    "held",
    requires="The room is not held for other claims that are being placed",
    waits_for="other claims to be provisioned",
    remedy="nothing, unless it lasts: then run doctor",
)
def held(cycle: CycleState) -> Iterator[NodeFilter]:
    if room := cycle.capacity:
        # Reservations come and go all the time, so only the pods that they obstruct hear of them.
        if room.is_obstructed:
            cycle.wake_on(*map(less_in_doubt, room.rooms))
        why = "the room is held for other claims that are being placed"
        yield NodeFilter(
            room.after_tentative, not_yet(held, room.claims, why), FilterKind.PROVISIONAL
        )


@rule(
    "replica-count",
    requires="As many nodes as a new volume has replicas have room for it",
    waits_for="more nodes with room",
    remedy="add storage nodes, or use fewer replicas",
)
def replica_count(cycle: CycleState) -> Iterator[NodeFilter]:
    for volume in filter(cycle.storage.needs_peers, cycle.demand.new):
        count = int(np.count_nonzero(cycle.capacity.after_assumed)) if cycle.capacity else 0
        why = f"it needs {volume.replicas} replicas, and too few Ready nodes have room for one"
        yield NodeFilter(
            cycle.everywhere(count >= volume.replicas),
            refusal(replica_count, volume.claim, why),
            figures=partial(_replica_figures, volume.replicas, count),
        )


def _replica_figures(replicas: int, with_room: int, _at: int) -> str:
    return f"needs {replicas} nodes, {with_room} with room"
