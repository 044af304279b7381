"""A VM needs a storage that is available, takes images and has room."""

from extender.engine.ledger import Room, Supply
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, Plugin, PluginResult, Refusal
from extender.kube.quantity import format_bytes
from extender.machines.proxmox.inventory import Storage
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot, ScratchLedger


def _own_fault(storage: Storage | None) -> str:
    if not storage:
        return "is not on the node"
    if storage.status != "available":
        return "is not available"
    return "" if "images" in storage.content else "does not take images"


class StorageAssessment(PluginResult):
    def __init__(self, request: Request, snapshot: ClusterSnapshot, rooms: dict[str, Room]) -> None:
        super().__init__()
        self._request, self._snapshot, self._rooms = request, snapshot, rooms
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
        """The usable storage with most room, if there is one. A boundless one comes last."""
        at, storages = self._snapshot.index.add(node), self._snapshot.inventory.storages_on[node]
        names = [self._request.storage] if self._request.storage else sorted(storages)

        def merit(name: str) -> tuple[bool, bool, int]:
            room = self._rooms[name]
            free = room.after_tentative[at]
            return room.wanted[at] <= free, not storages[name].is_boundless, free

        return max((each for each in names if not self._fault(node, each)), key=merit, default="")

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
        room = self._rooms.get(self.choice_on(node))
        return bool(room and room.fits(room.after_tentative)[self._snapshot.index.add(node)])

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
        room = self._rooms[name]
        text = f"{name} has {format_bytes(max(int(room.after_tentative[at]), 0))} free"
        held = int(room.after_assumed[at] - room.after_tentative[at])
        return f"{text} after {format_bytes(held)} held" if held else text


class Storages(Plugin[Request]):
    """Each storage name is a resource. A hold on a shared one counts on every node that has it."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> StorageAssessment:
        snapshot, ledger = self._snapshot, ScratchLedger(self._snapshot)
        inventory = snapshot.inventory
        for node in inventory.nodes:
            storages = inventory.storages_on[node].items()
            ledger.report(node, {name: Supply(s.free) for name, s in storages})
        shared = {each.storage for each in inventory.storages if each.shared}
        for each in snapshot.promised():
            placement, guest = each.placement, each.guest
            everywhere = placement.storage in shared
            # The storage's own figures have what the guest has so far.
            made = int(guest.maxdisk) if guest and (everywhere or guest.node == each.node) else 0
            nodes = snapshot.index.known() if everywhere else snapshot.index.only([each.node])
            ledger.hold_for(placement, {placement.storage: max(placement.disk - made, 0)}, nodes)
        # A full storage has no room even for a disk of no stated size.
        wanted = dict.fromkeys((s.storage for s in inventory.storages), request.disk_gib << 30 or 1)
        return StorageAssessment(request, snapshot, ledger.room_for(wanted))
