"""The limits on a node's CPUs and memory.

Each strategy brings a default limit on memory. A limit that the operator sets holds under both.
"""

import math
from fractions import Fraction

from extender.engine.ledger import Room, Supply
from extender.engine.nodes import Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.kube.quantity import format_bytes
from extender.machines.proxmox.inventory import Guest, Node
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot, ScratchLedger, room_filters
from extender.machines.proxmox.usage import MEMORY, MILLICPUS, Usage, is_started


def reserves_memory(guest: Guest) -> bool:
    """As CAPMOX counts: stopped guests too, and templates of containers."""
    return guest.is_container or not guest.template


def _vcpus(millicpus: int) -> str:
    return f"{millicpus / 1000:g} vCPU"


class Limits(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._policy = snapshot.policy
        self._usage = Usage(snapshot)

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        result, policy = PluginResult(), self._policy
        if "CPUOvercommit" not in policy.disabled:
            result.filters += room_filters(self._cpus(request), "cpu", "CPU", _vcpus)
        if request.spreads or policy.memory_adjustment is not None:
            room = self.reservable_memory(request)
            result.filters += room_filters(room, "memory", "reservable memory", format_bytes)
        applies = not request.spreads or policy.memory_overcommit is not None
        if applies and "MemoryOvercommit" not in policy.disabled:
            room = self.running_memory(request)
            result.filters += room_filters(room, "memory", "memory below the limit", format_bytes)
        return result

    def notes_on(self, name: str, request: Request) -> list[str]:
        node = self._snapshot.inventory.nodes[name]
        if (cache := self._usage.assumed_cache(node)) and node.mem + request.memory > node.maxmem:
            return [
                f"{name} has {format_bytes(int(node.mem))} in use and does not report its ZFS "
                f"cache, so {format_bytes(cache)} of that is taken to be cache"
            ]
        return []

    def running_memory(self, request: Request) -> Room:
        """memoryOvercommit, from k8s-proxmox. Memory must stay below it, and not just reach it."""
        ratio = Fraction(str(self._policy.memory_overcommit or 1))

        def limit(node: Node) -> int:
            return math.ceil(ratio * int(node.maxmem)) - 1

        return self._usage.room(MEMORY, request.memory, limit, is_started)

    def reservable_memory(self, request: Request) -> Room:
        """memoryAdjustment, from CAPMOX. With 0, only the node's whole memory is a limit."""
        percent = 100 if self._policy.memory_adjustment is None else self._policy.memory_adjustment
        if percent:
            return self._usage.room(
                MEMORY, request.memory, lambda n: int(n.maxmem / 100 * percent), reserves_memory
            )
        ledger = ScratchLedger(self._snapshot)
        for name, node in self._snapshot.inventory.nodes.items():
            ledger.report(name, {MEMORY: Supply(int(node.maxmem))})
        return ledger.room_for({MEMORY: request.memory})[MEMORY]

    def _cpus(self, request: Request) -> Room:
        ratio = Fraction(str(self._policy.cpu_overcommit))
        return self._usage.room(
            MILLICPUS,
            request.cpus * 1000,
            lambda n: int(ratio * round(n.maxcpu * 1000)),
            is_started,
        )
