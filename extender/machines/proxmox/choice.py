"""Chooses a node, a storage and a vmid. It reads memory and changes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Mask
from extender.engine.plugins import Assessment, Plugin
from extender.engine.spelling import suggestion
from extender.engine.verdicts import Advice, Verdict, verdicts_of
from extender.machines.proxmox.errors import Refused, lacking
from extender.machines.proxmox.id_patterns import LAST_ID
from extender.machines.proxmox.request import Request, id_pattern, id_range, matcher
from extender.machines.proxmox.snapshot import ClusterSnapshot
from extender.machines.proxmox.storages import Storages
from extender.machines.proxmox.strategies import LeastLoaded, Spread

ADVICE: Advice = {
    "offline": ("the node to be online", "bring it back"),
    "maintenance": ("the maintenance to end", "disable the node's HA maintenance mode"),
    "cpu": ("free CPUs", "stop a VM, request fewer, or raise cpuOvercommit"),
    "memory": ("free memory", "remove a guest, request less, or allow more overcommit"),
    "held": ("other placements to be built", "release those that will not be"),
    "storage": ("a storage for images", "enable one on the node, or name another"),
    "disk": ("room on a storage", "free some, or request less"),
}


@dataclass(frozen=True, slots=True)
class Answer:
    node: str
    vmid: int
    storage: str
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def is_repeat(self) -> bool:
        """No node was judged, since the name has a placement already."""
        return not self.verdicts


def _disabled(request: Request, snapshot: ClusterSnapshot) -> frozenset[str]:
    return frozenset() if request.spreads else snapshot.policy.disabled


def _allowed(request: Request, snapshot: ClusterSnapshot) -> tuple[str, ...]:
    return request.allowed_nodes or snapshot.policy.allowed_nodes


class Eligibility(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> Assessment:
        assessment, require = Assessment(), self._snapshot.require
        add, disabled = assessment.conditions.append, _disabled(request, self._snapshot)
        if request.node and "NodeName" not in disabled:
            why = f"not the requested node, {request.node}"
            add(require(lambda node: node.node == request.node, "node", why))
        if allowed := _allowed(request, self._snapshot):
            add(require(lambda node: node.node in allowed, "allowed-nodes", "not in allowedNodes"))
        if request.node_regex and "NodeRegex" not in disabled:
            matches = matcher(request.node_regex)
            add(require(lambda node: matches(node.node), "node-regex", "does not match nodeRegex"))
        add(require(lambda node: node.online, "offline", "offline"))
        add(require(lambda node: node.hastate != "maintenance", "maintenance", "in maintenance"))
        add(require(lambda node: node.has_figures, "hidden", f"no figures: {lacking('Sys.Audit')}"))
        return assessment


def choose(request: Request, snapshot: ClusterSnapshot, next_id: int) -> Answer:
    """Raises Refused."""
    nodes = snapshot.inventory.nodes
    # Ties go by the order of allowedNodes, and else by name.
    listed = (name for name in _allowed(request, snapshot) if name in nodes)
    candidates = Candidates(snapshot.index, list(dict.fromkeys([*listed, *sorted(nodes)])))
    offered = candidates.mask()
    plugins: list[Plugin[Request]] = [
        Eligibility(snapshot),
        Spread(snapshot) if request.spreads else LeastLoaded(snapshot),
    ]
    storages = Storages(snapshot).assess(request, offered)
    decision = Decision(offered, [*(each.assess(request, offered) for each in plugins), storages])
    verdicts = verdicts_of(decision, candidates, snapshot.index, ADVICE)
    if node := decision.best(candidates):
        vmid = _free_vmid(request, snapshot, next_id, verdicts)
        return Answer(node, vmid, storages.choice_on(node), verdicts)
    named = [request.node] if request.node else _allowed(request, snapshot)
    unknown = (f": there is no node {n}{suggestion(n, nodes)}" for n in named if n not in nodes)
    raise Refused(f"no node can take {request.name}{next(unknown, '')}", verdicts)


def _free_vmid(
    request: Request, snapshot: ClusterSnapshot, next_id: int, verdicts: list[Verdict]
) -> int:
    users = {each.vmid: f"placement {each.name}" for each in snapshot.placements}
    users |= {vmid: f"guest {g.type}/{vmid}" for vmid, g in snapshot.inventory.guests.items()}
    disabled = _disabled(request, snapshot)
    ids: Iterable[int]
    if request.vmid:
        ids, none = [request.vmid], f"vmid {request.vmid} belongs to {users.get(request.vmid)}"
    elif request.vmid_range and "Range" not in disabled:
        ids, none = id_range(request.vmid_range), f"vmidRange {request.vmid_range} has no free vmid"
    elif request.vmid_regex and "Regex" not in disabled:
        ids = id_pattern(request.vmid_regex).ids_from(next_id)
        none = f"no free vmid from {next_id} up matches vmidRegex"
    else:
        ids, none = range(next_id, LAST_ID + 1), f"there is no free vmid from {next_id} up"
    for vmid in ids:
        if vmid not in users:
            return vmid
    raise Refused(none, verdicts)
