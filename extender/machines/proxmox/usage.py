"""What guests, holds and the host itself take of each node's memory and CPUs."""

from collections import Counter, defaultdict
from collections.abc import Callable

from extender.engine.ledger import Room, Supply
from extender.machines.proxmox.inventory import Guest, Node
from extender.machines.proxmox.snapshot import ClusterSnapshot, ScratchLedger

MEMORY, MILLICPUS = "memory", "millicpus"
MIB = 2**20
ZFS_KEEPS, ZFS_MAY_TAKE = 1 / 32, 1 / 2
"""Of a node's memory: the defaults of zfs_arc_min and, up to Proxmox 8, of zfs_arc_max."""

Counts = Callable[[Guest], bool]
"""Which guests a limit counts."""


def is_started(guest: Guest) -> bool:
    return guest.is_started


class Usage:
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def room(
        self, resource: str, wanted: int, limit: Callable[[Node], int], counts: Counts
    ) -> Room:
        """Each node's limit, less its guests or else its real use, and less what is held."""
        snapshot, ledger = self._snapshot, ScratchLedger(self._snapshot)
        configured, yet_to_touch = Counter[str](), Counter[str]()
        for guest in filter(counts, snapshot.inventory.guests.values()):
            configured[guest.node] += self._amount_of(guest, resource)
            if resource == MEMORY:
                yet_to_touch[guest.node] += guest.untouched_memory
        for name, node in snapshot.inventory.nodes.items():
            real = self._memory_in_use(node) + yet_to_touch[name] if resource == MEMORY else 0
            used = max(configured[name], real // MIB * MIB)
            ledger.report(name, {resource: Supply(limit(node) - used)})
        for name, held in self.held(counts).items():
            ledger.hold(name, {resource: held[resource]}, snapshot.index.only([name]))
        return ledger.room_for({resource: wanted})[resource]

    def held(self, counts: Counts) -> defaultdict[str, Counter[str]]:
        """By node: what unbuilt placements will add to the guests that are counted."""
        held = defaultdict[str, Counter[str]](Counter)
        for each in self._snapshot.promised():
            placement, guest = each.placement, each.guest
            size = Counter({MEMORY: placement.memory, MILLICPUS: placement.cpus * 1000})
            # A fresh clone has its template's size: the larger of the two counts, once.
            if guest and guest.node == each.node:
                actual = Counter({what: self._amount_of(guest, what) for what in size})
                size |= actual
                if counts(guest):
                    size -= actual
            held[each.node] += size
        return held

    def reported_cache(self, node: Node) -> int:
        """What ZFS would give back, as far as Proxmox says."""
        size = self._snapshot.readings.zfs_caches.get(node.node, 0)
        return int(min(max(size - node.maxmem * ZFS_KEEPS, 0), node.mem))

    def assumed_cache(self, node: Node) -> int:
        """Before 9.0 Proxmox does not report it, and a host that is half cache would look full."""
        storages = self._snapshot.inventory.storages_on[node.node].values()
        has_zfs = any(each.plugintype == "zfspool" for each in storages)
        unknown = has_zfs and node.node not in self._snapshot.readings.zfs_caches
        return int(min(node.maxmem * ZFS_MAY_TAKE, node.mem)) if unknown else 0

    def _memory_in_use(self, node: Node) -> int:
        return int(node.mem) - self.reported_cache(node) - self.assumed_cache(node)

    def _amount_of(self, guest: Guest, resource: str) -> int:
        if resource == MEMORY:
            return int(guest.maxmem)
        cpus, node = guest.maxcpu, self._snapshot.inventory.nodes.get(guest.node)
        # A container without a CPU limit is listed with all of its node's CPUs.
        if guest.is_container and node and cpus >= node.maxcpu:
            cpus = max(min(guest.cpu, 1) * node.maxcpu, 1)
        return round(cpus * 1000)
