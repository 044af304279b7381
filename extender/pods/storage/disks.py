"""Raw-disk volumes, each of which takes a whole disk."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from extender.engine.ledger import Promise, fewer_holds, more_room
from extender.engine.nodes import Mask
from extender.engine.plugins import Condition
from extender.engine.signals import Topic
from extender.kube.quantity import format_bytes
from extender.pods.claims import Claim
from extender.pods.plugin import Lookup
from extender.pods.storage.pools import disks_of
from extender.pods.storage.reasons import blocked, not_yet, refusal
from extender.pods.storage.state import DISKS_CHANGED, StorageState
from extender.pods.storage.volumes import ExistingVolume, NewDisk


def disk_node_conditions(claims: Sequence[Claim], state: StorageState) -> Iterator[Condition]:
    if unreadable := state.disk_nodes.unreadable:
        why = "the LocalDiskNode cannot be read; the extender's log has the cause"
        yield Condition(~state.index.only(unreadable), refusal("unreadable", claims, why))
    yield Condition(state.disks_ready.values, refusal("node", claims, "no Ready LocalDiskNode"))


def existing_disk_condition(disk: ExistingVolume, state: StorageState, lookup: Lookup) -> Condition:
    volume = lookup.find(state.disk_volumes, disk.name)
    if not volume or not volume.nodes:
        why = f"its LocalDiskVolume {disk.name} does not exist, or names no node"
        raise blocked("volume", disk.claim, why)
    why = "its disk is not there"
    return Condition(state.index.only(volume.nodes), refusal("replica", disk.claim, why))


class DiskRoom:
    """Whether each node has a disk for every request, the pod's own and those promised already.

    The driver gives each request the smallest disk that fits. In whatever order they come, that
    serves them all exactly if, for every size, there are as many disks as requests of at least it.
    """

    def __init__(self, disks: Sequence[NewDisk], priority: int, state: StorageState) -> None:
        self._state = state
        self.conditions: list[Condition] = []
        self.topics: set[Topic] = {DISKS_CHANGED}
        needs = {disk.name: disk.amounts for disk in disks}
        by_class: dict[str, list[NewDisk]] = defaultdict(list)
        for disk in disks:
            by_class[disk.disk_class].append(disk)
        for disk_class, members in by_class.items():
            resource = disks_of(disk_class)
            promises = list(state.ledger.promises(resource, needs, priority))
            fits = self._enough(members, [each for each in promises if each.firm])
            spare = self._enough(members, promises)
            claims = [disk.claim for disk in members]
            sizes = ", ".join(format_bytes(disk.size) for disk in members)
            why = f"not enough free {disk_class} disks for {sizes}"
            held = not_yet("held", claims, "the disks are held for other claims being placed")
            self.conditions += [
                Condition(
                    fits,
                    refusal("disk", claims, why),
                    figures=partial(self._figures, disk_class, sizes),
                ),
                Condition(spare, held, True),
            ]
            self.topics.add(more_room(resource))
            if (fits & ~spare).any():
                self.topics.add(fewer_holds(resource))

    def _figures(self, disk_class: str, wanted: str, at: int) -> str:
        sizes = (int(column.values[at]) for column in self._state.free_disks[disk_class])
        free = ", ".join(format_bytes(size) for size in sizes if size)
        return f"needs disks of {wanted}; available: {free or 'none'}"

    def _enough(self, own: Sequence[NewDisk], others: Sequence[Promise]) -> Mask:
        state, disk_class = self._state, own[0].disk_class
        largest = max(disk.size for disk in own)
        # Counts from the largest size down: each threshold adds the requests of that size.
        # A request counts as the smallest disk that fits it, so tenants add no thresholds.
        asked: dict[int, list[Promise]] = defaultdict(list)
        sizes = state.disk_sizes(disk_class) if others else []
        for promise in others:
            fitting = sizes[bisect.bisect_left(sizes, promise.amount) :][:1]
            asked[min([*fitting, largest])].append(promise)
        mine = np.zeros(len(state.index), np.int64)
        theirs = np.zeros_like(mine)
        enough = ~state.index.nowhere()
        for size in sorted({*asked, *(disk.size for disk in own)}, reverse=True):
            for disk in own:
                if disk.size == size:
                    mine += 1
                    mine[list(state.ledger.listed_on(disks_of(disk_class), disk.name))] -= 1
            if asked[size]:
                taken = np.concatenate([promise.positions for promise in asked[size]])
                theirs += np.bincount(taken, minlength=len(theirs))
            available = np.zeros_like(mine)
            for column in state.free_disks[disk_class]:
                available += column.values >= size
            enough &= (mine + theirs <= available) | (mine == 0)
        return enough
