"""The two ways to rank the nodes that are within the limits."""

import math
from collections import Counter

from extender.engine.nodes import Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.engine.scores import ranked
from extender.machines.proxmox.inventory import Node
from extender.machines.proxmox.limits import Limits, reserves_memory
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot
from extender.machines.proxmox.usage import MEMORY, MILLICPUS, Usage, is_started


def resource_score(node: Node, cache: int, held: Counter[str]) -> float:
    """k8s-proxmox's NodeResource, as if all that is held were in full use. Idle beats all."""
    if not node.has_figures:
        return 0
    cpu = node.cpu + held[MILLICPUS] / 1000 / node.maxcpu
    memory = node.mem - cache + held[MEMORY]
    load = (cpu / node.maxcpu) * (memory / node.maxmem)
    return (1 / load) // 1 if load > 1e-300 else math.inf


def _spelt(score: float) -> str:
    return "idle" if math.isinf(score) else f"NodeResource {score:.0f}"


class LeastLoaded(Plugin[Request]):
    """The k8s-proxmox scheduler."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        snapshot, usage = self._snapshot, Usage(self._snapshot)
        enabled, held = "NodeResource" not in snapshot.policy.disabled, usage.held(is_started)
        scores = {
            name: resource_score(node, usage.reported_cache(node), held[name]) if enabled else 0
            for name, node in snapshot.inventory.nodes.items()
        }
        left = Limits(snapshot).running_memory(request).after_tentative
        keys = {name: (score, left[snapshot.index.add(name)]) for name, score in scores.items()}
        result = PluginResult(ranked(keys, snapshot.index))
        if enabled:
            result.remark = lambda at: _spelt(scores[snapshot.index.names[at]])
        return result


class Spread(Plugin[Request]):
    """The scheduler of Cluster API's Proxmox provider, CAPMOX."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        snapshot, room = self._snapshot, Limits(self._snapshot).reservable_memory(request)
        members, held = self._members(request.group or ""), Usage(snapshot).held(reserves_memory)

        def key(name: str) -> tuple[bool, int, int]:
            at = snapshot.index.add(name)
            # An exact fit is the last resort, and members do not count there.
            roomy = int(room.after_tentative[at]) > request.memory
            # Holds count in the ranking even where the limit ignores them.
            return roomy, -members[name] * roomy, int(room.reported[at]) - held[name][MEMORY]

        nodes = snapshot.inventory.nodes
        result = PluginResult(ranked({name: key(name) for name in nodes}, snapshot.index))
        if request.group:
            names = snapshot.index.names
            result.remark = lambda at: f"{members[names[at]]} of group {request.group}"
        return result

    def _members(self, group: str) -> Counter[str]:
        """How many each node has. Tags, and so groups, ignore letter case."""
        guests, tag = self._snapshot.inventory.guests, group.lower()
        nodes = {g.vmid: g.node for g in guests.values() if tag in g.tags and not g.template}
        for each in self._snapshot.placements:
            if tag and each.group.lower() == tag:
                nodes[each.vmid] = each.node_with(guests.get(each.vmid))
        return Counter(nodes.values())
