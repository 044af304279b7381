"""A VM needs a storage that is available, takes images and has room.

Room has two limits: the space that is free now, and what may still be provisioned. A thin disk
takes from the first only as it is written.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from extender.engine.ledger import Room, Supply
from extender.engine.messages import some_of
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, Plugin, PluginResult, Refusal
from extender.kube.quantity import format_bytes
from extender.machines.proxmox.errors import lacking
from extender.machines.proxmox.inventory import LARGEST, Storage
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot, ScratchLedger


def _own_fault(storage: Storage | None) -> str:
    if not storage:
        return "is not on the node"
    if storage.status != "available":
        return "is not available"
    return "" if "images" in storage.content else "does not take images"


@dataclass(frozen=True, slots=True)
class _StorageRoom:
    """One storage name, on every node."""

    free: Room
    unprovisioned: Room

    def tighter_at(self, at: int) -> Room:
        return min(self.free, self.unprovisioned, key=lambda room: room.after_tentative[at])


class StorageResult(PluginResult):
    def __init__(
        self,
        request: Request,
        snapshot: ClusterSnapshot,
        rooms: dict[str, _StorageRoom],
        preferred: tuple[str, str] | None,
    ) -> None:
        super().__init__()
        self._request, self._snapshot, self._rooms = request, snapshot, rooms
        self._preferred = preferred
        self._template = snapshot.inventory.guests.get(request.template or 0)
        which = f"storage {request.storage}" if request.storage else "storage"
        unusable = (
            f"{which} cannot be used" if request.storage else "no available storage takes images"
        )
        self.filters += [
            NodeFilter(
                snapshot.nodes_where(lambda node: self.choice_on(node.node)),
                Refusal("storage", unusable),
                figures=self._fault_on,
            ),
            NodeFilter(
                snapshot.nodes_where(lambda node: self._fits_on(node.node)),
                Refusal(
                    "disk", f"not enough room on {which if request.storage else 'any storage'}"
                ),
                figures=self._figures,
            ),
        ]

    def choice_on(self, node: str) -> str:
        """The preferred storage if it fits, else the one with most room. Boundless comes last."""
        at, storages = self._snapshot.index.add(node), self._snapshot.inventory.storages_on[node]
        names = [self._request.storage] if self._request.storage else sorted(storages)

        def merit(name: str) -> tuple[bool, bool, bool, int]:
            room = self._rooms[name].tighter_at(at)
            free, bounded = room.after_tentative[at], not storages[name].is_boundless
            return room.wanted[at] <= free, (node, name) == self._preferred, bounded, free

        return max((each for each in names if not self._fault(node, each)), key=merit, default="")

    def notes_on(self, node: str) -> list[str]:
        """Which disks on the chosen storage could not be counted."""
        name, inventory, notes = self.choice_on(node), self._snapshot.inventory, []
        readings, shared = self._snapshot.readings, inventory.storages_on[node][name].shared
        unread = {
            str(vmid): problem
            for vmid, problem in readings.disks.unread.items()
            if shared or inventory.guests[vmid].node == node
        }
        if unread:
            notes.append(
                f"{name} may have more provisioned than was counted: the disks of guest "
                f"{some_of(list(unread))} cannot be read ({next(iter(unread.values()))})"
            )
        if readings.may_hide_guests:
            cause = lacking("VM.Audit on /vms")
            notes.append(f"guests that are not listed, and their disks, were not counted: {cause}")
        return notes

    def _fault(self, node: str, name: str) -> str:
        storages_on = self._snapshot.inventory.storages_on
        fault = _own_fault(storages_on[node].get(name))
        if fault or not self._template or node == self._template.node:
            return fault
        if not storages_on[node][name].shared:
            return "is not shared, so a clone from another node cannot use it"
        at_home = storages_on.get(self._template.node, {}).get(name)
        return "is not available on the template's node" if _own_fault(at_home) else ""

    def _fits_on(self, node: str) -> bool:
        rooms, at = self._rooms.get(self.choice_on(node)), self._snapshot.index.add(node)
        room = rooms.tighter_at(at) if rooms else None
        return bool(room and room.wanted[at] <= room.after_tentative[at])

    def _fault_on(self, at: int) -> str:
        node = self._snapshot.index.names[at]
        if self._request.storage:
            fault = self._fault(node, self._request.storage)
            return f"it {fault}" if fault else ""
        storages = self._snapshot.inventory.storages_on[node].items()
        otherwise_usable = (
            [] if self.choice_on(node) else [n for n, s in storages if not _own_fault(s)]
        )
        return "; ".join(f"{name} {self._fault(node, name)}" for name in otherwise_usable)

    def _figures(self, at: int) -> str:
        name = self.choice_on(self._snapshot.index.names[at])
        room = self._rooms[name].tighter_at(at)
        text = f"{name} has {format_bytes(max(int(room.after_tentative[at]), 0))} free"
        if room is self._rooms[name].unprovisioned:
            ratio = self._snapshot.policy.disk_overcommit
            text = f"{text.removesuffix('free')}left to provision at diskOvercommit {ratio:g}"
        held = int(room.after_assumed[at] - room.after_tentative[at])
        return f"{text} after {format_bytes(held)} held" if held else text


class Storages(Plugin[Request]):
    """Each storage name is a resource. A hold on a shared one counts on every node that has it."""

    def __init__(self, snapshot: ClusterSnapshot, preferred: tuple[str, str] | None) -> None:
        """`preferred` is a node and a storage."""
        self._snapshot = snapshot
        self._preferred = preferred
        self._sizes = snapshot.readings.disks.sizes
        self._shared = {each.storage for each in snapshot.inventory.storages if each.shared}

    def assess(self, request: Request, offered: Mask) -> StorageResult:
        free, unprovisioned = ScratchLedger(self._snapshot), ScratchLedger(self._snapshot)
        self._report(free, unprovisioned)
        self._hold(free, unprovisioned)
        # A full storage has no room even for a disk of no stated size.
        size = self._size_of(request.disk_gib << 30, request.template or 0) or 1
        wanted = dict.fromkeys((each.storage for each in self._snapshot.inventory.storages), size)
        now, in_time = free.room_for(wanted), unprovisioned.room_for(wanted)
        rooms = {name: _StorageRoom(now[name], in_time[name]) for name in wanted}
        return StorageResult(request, self._snapshot, rooms, self._preferred)

    def _report(self, free: ScratchLedger, unprovisioned: ScratchLedger) -> None:
        inventory, ratio = self._snapshot.inventory, self._snapshot.policy.disk_overcommit
        on_node, in_cluster = defaultdict[str, Counter[str]](Counter), Counter[str]()
        for vmid, guest in inventory.guests.items():
            for name, size in self._sizes[vmid].items():
                on_node[guest.node][name] += size
                in_cluster[name] += size

        def left(storage: Storage) -> int:
            provisioned = (in_cluster if storage.shared else on_node[storage.node])[storage.storage]
            return int(min(max(storage.maxdisk * ratio - provisioned, 0), LARGEST))

        for node in inventory.nodes:
            storages = inventory.storages_on[node].items()
            free.report(node, {name: Supply(each.free) for name, each in storages})
            unprovisioned.report(node, {name: Supply(left(each)) for name, each in storages})

    def _hold(self, free: ScratchLedger, unprovisioned: ScratchLedger) -> None:
        index = self._snapshot.index
        for each in self._snapshot.promised():
            placement, guest, storage = each.placement, each.guest, each.placement.storage
            size, everywhere = (
                self._size_of(placement.disk, placement.template),
                storage in self._shared,
            )
            # What the guest has there so far is in the storage's own figures, or counted above.
            provisioned = allocated = 0
            if guest and (everywhere or guest.node == each.node):
                provisioned = self._sizes[guest.vmid][storage]
                allocated = min(int(guest.maxdisk), provisioned)
            nodes = index.known() if everywhere else index.only([each.node])
            free.hold(str(placement.serial), {storage: max(size - allocated, 0)}, nodes)
            unprovisioned.hold(str(placement.serial), {storage: max(size - provisioned, 0)}, nodes)

    def _size_of(self, requested: int, template: int) -> int:
        """A clone has at least its template's disks."""
        if template in self._snapshot.readings.disks.unread:
            return max(
                requested, min(int(self._snapshot.inventory.guests[template].maxdisk), LARGEST)
            )
        return max(requested, min(sum(self._sizes.get(template, {}).values()), LARGEST))
