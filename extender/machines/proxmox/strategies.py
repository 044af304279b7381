"""The two ways to count a node's room and to rank it."""

import math
from abc import abstractmethod
from collections import Counter, defaultdict
from fractions import Fraction

from msgspec.structs import replace

from extender.engine.ledger import Room, Supply
from extender.engine.nodes import Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.engine.scores import ranked
from extender.kube.quantity import format_bytes
from extender.machines.proxmox.inventory import Guest, Node
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot, ScratchLedger, room_filters

MEMORY, MILLICPUS = "memory", "millicpus"


def resource_score(node: Node) -> float:
    """k8s-proxmox's NodeResource. An idle node beats any that is not."""
    if not node.has_figures:
        return 0
    load = (node.cpu / node.maxcpu) * (node.mem / node.maxmem)
    return (1 / load) // 1 if load > 1e-300 else math.inf


def _spelt(score: float) -> str:
    return "idle" if math.isinf(score) else f"NodeResource {score:.0f}"


def _size_of(guest: Guest) -> dict[str, int]:
    return {MEMORY: int(guest.maxmem), MILLICPUS: round(guest.maxcpu * 1000)}


class _Strategy(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    @abstractmethod
    def _counts(self, guest: Guest) -> bool: ...

    @abstractmethod
    def _limits(self, node: Node) -> dict[str, int]: ...

    def _rooms(self, request: Request) -> dict[str, Room]:
        snapshot, ledger = self._snapshot, ScratchLedger(self._snapshot)
        used = defaultdict[str, Counter[str]](Counter)
        for counted in filter(self._counts, snapshot.inventory.guests.values()):
            for what, amount in _size_of(counted).items():
                used[counted.node][what] += amount
        for name, node in snapshot.inventory.nodes.items():
            limits = self._limits(node).items()
            ledger.report(name, {what: Supply(limit - used[name][what]) for what, limit in limits})
        for each in snapshot.promised():
            placement, guest = each.placement, each.guest
            size = Counter({MEMORY: placement.memory, MILLICPUS: placement.cpus * 1000})
            # A fresh clone has its template's size: the larger of the two counts, once.
            if guest and guest.node == each.node:
                size |= Counter(_size_of(guest))
                if self._counts(guest):
                    size -= Counter(_size_of(guest))
            ledger.hold_for(placement, size, snapshot.index.only([each.node]))
        return ledger.room_for({MEMORY: request.memory_mib << 20, MILLICPUS: request.cpus * 1000})


class LeastLoaded(_Strategy):
    """The k8s-proxmox scheduler."""

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        snapshot, disabled = self._snapshot, self._snapshot.policy.disabled
        rooms = self._rooms(request)
        scores = {
            name: 0 if "NodeResource" in disabled else resource_score(node)
            for name, node in snapshot.inventory.nodes.items()
        }
        keys = {
            n: (s, rooms[MEMORY].after_tentative[snapshot.index.add(n)]) for n, s in scores.items()
        }
        result = PluginResult(ranked(keys, snapshot.index))
        if "CPUOvercommit" not in disabled:
            result.filters += room_filters(
                rooms[MILLICPUS], "cpu", "CPU", lambda milli: f"{milli / 1000:g} vCPU"
            )
        if "MemoryOvercommit" not in disabled:
            result.filters += room_filters(
                rooms[MEMORY], "memory", "memory below the limit", format_bytes
            )
        if "NodeResource" not in disabled:
            result.remark = lambda at: _spelt(scores[snapshot.index.names[at]])
        return result

    def _counts(self, guest: Guest) -> bool:
        return guest.is_started_vm

    def _limits(self, node: Node) -> dict[str, int]:
        policy = self._snapshot.policy
        return {
            # Memory must stay below its limit, while CPUs may reach theirs.
            MEMORY: math.ceil(Fraction(str(policy.memory_overcommit)) * int(node.maxmem)) - 1,
            MILLICPUS: int(Fraction(str(policy.cpu_overcommit)) * round(node.maxcpu * 1000)),
        }


class Spread(_Strategy):
    """The scheduler of Cluster API's Proxmox provider, CAPMOX."""

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        snapshot, room = self._snapshot, self._rooms(request)[MEMORY]
        if not snapshot.policy.memory_adjustment:
            room = replace(room, after_tentative=room.after_assumed)
        members = self._members(request.group or "")

        def key(name: str) -> tuple[bool, int, int]:
            # An exact fit is the last resort, and members do not count there.
            reservable = int(room.after_tentative[snapshot.index.add(name)])
            roomy = reservable > request.memory_mib << 20
            return roomy, -members[name] * roomy, reservable

        nodes = snapshot.inventory.nodes
        result = PluginResult(ranked({name: key(name) for name in nodes}, snapshot.index))
        result.filters += room_filters(room, "memory", "reservable memory", format_bytes)
        if request.group:
            names = snapshot.index.names
            result.remark = lambda at: f"{members[names[at]]} of group {request.group}"
        return result

    def _counts(self, guest: Guest) -> bool:
        counted = guest.is_container or not guest.template
        return counted and bool(self._snapshot.policy.memory_adjustment)

    def _limits(self, node: Node) -> dict[str, int]:
        adjustment = self._snapshot.policy.memory_adjustment
        return {MEMORY: int(node.maxmem / 100 * adjustment if adjustment else node.maxmem)}

    def _members(self, group: str) -> Counter[str]:
        """How many each node has. Tags, and so groups, ignore letter case."""
        guests, tag = self._snapshot.inventory.guests, group.lower()
        nodes = {g.vmid: g.node for g in guests.values() if tag in g.tags and not g.template}
        for each in self._snapshot.placements:
            if tag and each.group.lower() == tag:
                nodes[each.vmid] = each.node_with(guests.get(each.vmid))
        return Counter(nodes.values())
