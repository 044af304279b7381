"""Raw-disk volumes, each of which takes a whole disk."""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from extender.engine.ledger import Ledger, less_in_doubt, more_room
from extender.engine.nodes import Mask, NodeIndex, some
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Stage, rule
from extender.kube.quantity import format_bytes
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.planning import NewDisk
from extender.pods.drivers.hwameistor.pools import disk_class_of
from extender.pods.drivers.hwameistor.rules.order import order
from extender.pods.drivers.hwameistor.state import DISKS_CHANGED, HwameiStorState
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.rules.room import held
from extender.pods.volumes.volume import PoolKind


class _Request(NamedTuple):
    """Another claim's reservation of a disk."""

    key: str
    size: int
    positions: Sequence[int]


def _requests(
    ledger: Ledger, index: NodeIndex, resource: str, own: Container[str], priority: int
) -> tuple[list[_Request], list[_Request], list[_Request]]:
    """Those whose claim has a node, those kept by a pod's priority, and the tentative ones.

    A pod that has passed, and whose other claim already pins it, is both kept and tentative.
    """
    selected = [
        _Request(key, size, [at])
        for (key, at), size in ledger.unreported(resource).items()
        if key not in own
    ]
    kept = [
        _Request(key, each.amounts[resource], index.positions(each.nodes).tolist())
        for key, each in ledger.with_priority.items()
        if key not in own and resource in each.amounts and priority <= (each.priority or 0)
    ]
    tentative = [
        _Request(key, each.amounts[resource], np.flatnonzero(each.candidates).tolist())
        for key, each in ledger.tentative.items()
        if key not in own and resource in each.amounts and each.candidates is not None
    ]
    return selected, kept, tentative


@rule(
    "disk",
    requires="The node has a free disk for each new raw-disk claim",
    waits_for="a free disk",
    remedy="add a disk, or delete a raw-disk volume",
    stage=Stage.DATA,
)
def disk(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    if not cycle.new_disks:
        return
    state, common = cycle.state, cycle.common
    needs = {each.name: each.amounts for each in cycle.new_disks}
    own_names = {each.name for each in cycle.raw}
    by_pool: dict[PoolKind, list[NewDisk]] = defaultdict(list)
    for each in cycle.new_disks:
        by_pool[each.pool].append(each)
    for pool, own in by_pool.items():
        selected, kept, tentative = _requests(
            common.storage.ledger, cycle.index, pool.resource, needs, common.pod.priority
        )
        after_assumed = _enough(state, own, [*selected, *kept])
        common.wake_on(DISKS_CHANGED, more_room(pool.resource))
        claims, sizes = [d.claim for d in own], ", ".join(format_bytes(d.size) for d in own)
        yield NodeFilter(
            after_assumed,
            refusal(disk, claims, f"not enough free {pool.label} for {sizes}"),
            figures=partial(_figures, state, disk_class_of(pool), sizes),
        )
        if all(claim.selected_node for claim in claims):
            continue
        # Until the node lists a volume, the driver would give its disk to the next claim too.
        unheld, all_listed = cycle.index.known(), cycle.index.known()
        for requests, free_of_them in ((selected, all_listed), (tentative, unheld)):
            for request in requests:
                if request.key not in own_names:
                    free_of_them[request.positions] = False
        if some(after_assumed & ~(unheld & all_listed)):
            common.wake_on(less_in_doubt(pool.resource))
        why = "the disks are held for other claims being placed"
        yield NodeFilter(unheld, not_yet(held, claims, why), FilterKind.PROVISIONAL)
        why = "the LocalDiskNode does not list the volume of an earlier claim"
        yield NodeFilter(all_listed, not_yet(order, claims, why), FilterKind.QUEUED)


def _figures(state: HwameiStorState, disk_class: str, wanted: str, at: int) -> str:
    sizes = (int(column.values[at]) for column in state.free_disks[disk_class])
    free = ", ".join(format_bytes(size) for size in sizes if size)
    return f"needs disks of {wanted}; available: {free or 'none'}"


def _enough(state: HwameiStorState, own: Sequence[NewDisk], others: Sequence[_Request]) -> Mask:
    """Whether each node has a disk for every request, the pod's own and those reserved already.

    The driver gives each request the smallest disk that fits. In whatever order they come, that
    serves them all exactly if, for every size, there are as many disks as requests of at least it.
    """
    pool, largest = own[0].pool, max(each.size for each in own)
    disk_class = disk_class_of(pool)
    # A request counts as the smallest disk that fits it, so tenants add no thresholds.
    asked: dict[int, list[_Request]] = defaultdict(list)
    sizes = state.disk_sizes(disk_class) if others else []
    for request in others:
        first = bisect.bisect_left(sizes, request.size)
        asked[min([*sizes[first : first + 1], largest])].append(request)
    mine = np.zeros(len(state.index), np.int64)
    theirs = np.zeros_like(mine)
    enough = ~state.index.nowhere()
    # Counts from the largest size down: each threshold adds the requests of that size.
    for size in sorted({*asked, *(each.size for each in own)}, reverse=True):
        for each in own:
            if each.size == size:
                mine += 1
                mine[list(state.storage.ledger.listed_on(pool.resource, each.name))] -= 1
        if asked[size]:
            taken = np.concatenate([request.positions for request in asked[size]])
            theirs += np.bincount(taken, minlength=len(theirs))
        available = np.zeros_like(mine)
        for column in state.free_disks[disk_class]:
            available += column.values >= size
        enough &= (mine + theirs <= available) | (mine == 0)
    return enough
