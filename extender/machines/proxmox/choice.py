"""Chooses a node, a storage and a vmid. It reads memory and changes nothing."""

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.engine.spelling import suggestion
from extender.engine.verdicts import Advice, verdicts_of
from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.errors import Refused, lacking
from extender.machines.proxmox.groups import Groups
from extender.machines.proxmox.ha_affinity import HaAffinity
from extender.machines.proxmox.id_patterns import matcher
from extender.machines.proxmox.limits import Limits
from extender.machines.proxmox.placement import Placement
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot
from extender.machines.proxmox.storages import Storages
from extender.machines.proxmox.strategies import LeastLoaded, Spread
from extender.machines.proxmox.templates import Cloning, can_link, template_of
from extender.machines.proxmox.vmids import Vmids

ADVICE: Advice = {
    "offline": ("the node to be online", "bring it back"),
    "maintenance": ("the maintenance to end", "end it in HA, or in maintenanceNodes"),
    "cpu-count": ("a node with that many CPUs", "request fewer cores or sockets"),
    "template": ("a node that can clone it", "put it on shared storage, or copy it to the node"),
    "apart": ("a node without a member", "add a node, or release a member"),
    "together": ("its group's node to take it", "make room there, or move the group"),
    "ha-nodes": ("room on the HA rule's nodes", "make room there, or change the rule's nodes"),
    "ha-apart": ("a node without a guest of the HA rule", "add a node, or remove such a guest"),
    "ha-together": ("the HA rule's node to take it", "make room there, or move the rule's guests"),
    "cpu": ("free CPUs", "stop a guest, request fewer, or raise cpuOvercommit"),
    "memory": ("free memory", "remove a guest, request less, or allow more overcommit"),
    "held": ("other placements to be built", "release those that will not be"),
    "storage": ("a storage for images", "enable one on the node, or name another"),
    "disk": ("room on a storage", "free some, request less, or raise diskOvercommit"),
}


def _disabled(request: Request, snapshot: ClusterSnapshot) -> frozenset[str]:
    return frozenset() if request.spreads else snapshot.policy.disabled


def _allowed(request: Request, snapshot: ClusterSnapshot) -> tuple[str, ...]:
    return request.allowed_nodes or snapshot.policy.allowed_nodes


class Eligibility(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        result, require = PluginResult(), self._snapshot.require
        add, disabled = result.filters.append, _disabled(request, self._snapshot)
        if request.node and "NodeName" not in disabled:
            why = f"not the requested node, {request.node}"
            add(require(lambda node: node.node == request.node, "node", why))
        if allowed := _allowed(request, self._snapshot):
            add(require(lambda node: node.node in allowed, "allowed-nodes", "not in allowedNodes"))
        if request.node_regex and "NodeRegex" not in disabled:
            matches = matcher(request.node_regex)
            add(require(lambda node: matches(node.node), "node-regex", "does not match nodeRegex"))
        add(require(lambda node: node.online, "offline", "offline"))
        add(require(lambda node: not node.in_maintenance, "maintenance", "in maintenance"))
        listed, nodes = self._snapshot.policy.maintenance_nodes, self._snapshot.inventory.nodes
        why = "in maintenance, by maintenanceNodes"
        add(require(lambda node: node.node not in listed, "maintenance", why))
        result.notes = lambda: [
            f"maintenanceNodes: there is no node {name}{suggestion(name, nodes)}"
            for name in listed
            if name not in nodes
        ]
        add(require(lambda node: node.has_figures, "hidden", f"no figures: {lacking('Sys.Audit')}"))
        why = f"fewer CPUs than the VM's {request.cpus} vCPUs, so it cannot start there"
        add(require(lambda node: node.maxcpu >= request.cpus, "cpu-count", why))
        return result


def choose(
    request: Request, snapshot: ClusterSnapshot, vmids: Vmids, lapsed: Placement | None
) -> Answer:
    """`lapsed` is the name's earlier placement, whose answer wins if it fits. Raises Refused."""
    earlier = lapsed if lapsed and lapsed.needs == request.needs() else None
    template = template_of(request, snapshot.inventory)
    nodes = snapshot.inventory.nodes
    # Ties go by the order of allowedNodes, and else by name.
    listed = (name for name in _allowed(request, snapshot) if name in nodes)
    candidates = Candidates(snapshot.index, list(dict.fromkeys([*listed, *sorted(nodes)])))
    offered = candidates.mask()
    limits = Limits(snapshot)
    plugins: list[Plugin[Request]] = [
        Eligibility(snapshot),
        *([Cloning(snapshot, template)] if template else []),
        Groups(snapshot),
        *([HaAffinity(snapshot)] if request.ha_rules else []),
        limits,
        Spread(snapshot) if request.spreads else LeastLoaded(snapshot),
    ]
    storages = Storages(snapshot, (earlier.node, earlier.storage) if earlier else None).assess(
        request, offered
    )
    decision = Decision(offered, [*(each.assess(request, offered) for each in plugins), storages])
    verdicts = verdicts_of(decision, candidates, snapshot.index, ADVICE)
    if node := decision.best(candidates):
        if earlier and earlier.node in candidates.among(decision.passed):
            node = earlier.node
        try:
            vmid = vmids.choose(request, snapshot, _disabled(request, snapshot))
        except Refused as refused:
            raise Refused(str(refused), verdicts) from None
        notes = [note for each in decision.results for note in each.notes()]
        notes += [*limits.notes_on(node, request), *storages.notes_on(node)]
        storage = storages.choice_on(node)
        if earlier and (earlier.node, earlier.vmid, earlier.storage) != (node, vmid, storage):
            was = f"node {earlier.node}, vmid {earlier.vmid}, storage {earlier.storage}"
            notes.append(f"its hold had ended, and the earlier answer no longer fits: {was}")
        full_clone = not can_link(template, snapshot, storage) if template else None
        return Answer(node, vmid, storage, verdicts, notes, full_clone)
    named = [request.node] if request.node else _allowed(request, snapshot)
    unknown = (f": there is no node {n}{suggestion(n, nodes)}" for n in named if n not in nodes)
    raise Refused(f"no node can take {request.name}{next(unknown, '')}", verdicts)
