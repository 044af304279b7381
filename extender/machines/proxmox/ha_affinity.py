"""Passes only the nodes on which HA would leave a guest, once it has joined the named rules."""

from collections import Counter
from collections.abc import Iterator, Set

from extender.engine.messages import some_of
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, Plugin, PluginResult, Refusal
from extender.engine.spelling import suggestion
from extender.machines.proxmox.errors import Refused
from extender.machines.proxmox.ha_rules import HaRule
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot

_NEW_GUEST = 0
"""Stands for the request among the vmids."""
_UNLISTED = -1
"""The priority of the nodes that a rule which is not strict leaves out."""


class HaAffinity(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._all_rules = snapshot.readings.ha_rules
        guests = snapshot.inventory.guests
        self._whereabouts = {vmid: (g.name or str(vmid), g.node) for vmid, g in guests.items()}
        for each in snapshot.placements:
            self._whereabouts[each.vmid] = each.name, each.node_with(guests.get(each.vmid))

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        """Raises Refused."""
        result, named = PluginResult(), [self._find(name) for name in request.ha_rules]
        result.notes = lambda: [note for rule in named for note in _notes_on(rule)]
        rules = [
            self._with_future_members(rule, joined=rule in named)
            for rule in self._all_rules.values()
            if not rule.disable and (rule in named or not rule.errors)
        ]
        # As in HA, guests that keep together share all of their other rules.
        companions = _kept_with({_NEW_GUEST}, rules)
        own = [rule for rule in rules if rule.resources & companions]
        _check_compatible(own)
        for rule in own:
            if rule.is_node_affinity:
                result.filters.append(self._on_preferred_nodes(rule))
            elif rule.keeps_apart:
                if len(rule.resources & companions) > 1:
                    raise Refused(f"HA rule {rule.rule} keeps apart guests that keep together")
                others = _kept_with(rule.resources - companions, rules)
                result.filters.append(self._away_from(others, rule))
        result.filters += self._beside(companions, [r.rule for r in own if r.keeps_together])
        return result

    def _find(self, name: str) -> HaRule:
        if not (rule := self._all_rules.get(name)):
            hint = suggestion(name, self._all_rules) or "; until it exists, use apart or together"
            raise Refused(f"there is no HA rule {name}{hint}")
        if not (rule.is_node_affinity or rule.keeps_apart or rule.keeps_together):
            raise Refused(f"HA rule {name} is of a kind that this release does not know")
        return rule

    def _with_future_members(self, rule: HaRule, *, joined: bool) -> HaRule:
        """Proxmox lists a guest only once it exists, so our placements count from the start."""
        placed = {each.vmid for each in self._snapshot.placements if rule.rule in each.ha_rules}
        members = rule.resources | placed | ({_NEW_GUEST} if joined else set())
        return rule.model_copy(update={"resources": members})

    def _on_preferred_nodes(self, rule: HaRule) -> NodeFilter:
        """HA moves a guest to the best priority that is online, whether or not there is room."""
        priorities = {
            name: rule.nodes.get(name, _UNLISTED)
            for name, node in self._snapshot.inventory.nodes.items()
            if node.online and not node.in_maintenance and (name in rule.nodes or not rule.strict)
        }
        best = max(priorities.values(), default=0)
        nodes = sorted(name for name, priority in priorities.items() if priority == best)
        why = f"HA rule {rule.rule} keeps it on {some_of(nodes or sorted(rule.nodes))}"
        return NodeFilter(self._snapshot.index.only(nodes), Refusal("ha-nodes", why))

    def _away_from(self, vmids: Set[int], rule: HaRule) -> NodeFilter:
        index, names_on = self._snapshot.index, dict[str, list[str]]()
        for name, node in self._located(vmids):
            names_on.setdefault(node, []).append(name)
        return NodeFilter(
            ~index.only(names_on),
            Refusal("ha-apart", f"has a guest that HA rule {rule.rule} keeps it apart from"),
            figures=lambda at: some_of(names_on.get(index.names[at], [])),
        )

    def _beside(self, vmids: Set[int], rule_names: list[str]) -> Iterator[NodeFilter]:
        """If they are split, HA gathers them on the node that has most of them."""
        if counts := Counter(node for _, node in self._located(vmids)):
            nodes = sorted(node for node, count in counts.items() if count == max(counts.values()))
            why = f"HA rule {some_of(rule_names)} keeps together on {some_of(nodes)}"
            yield NodeFilter(self._snapshot.index.only(nodes), Refusal("ha-together", why))

    def _located(self, vmids: Set[int]) -> list[tuple[str, str]]:
        """Each one's name and node. A rule may still list a guest that is gone."""
        return [self._whereabouts[vmid] for vmid in sorted(vmids) if vmid in self._whereabouts]


def _kept_with(vmids: Set[int], rules: list[HaRule]) -> set[int]:
    """These guests, and all that a chain of rules keeps together with one of them."""
    found, groups = set(vmids), [rule.resources for rule in rules if rule.keeps_together]
    while touching := [group for group in groups if group & found and not group <= found]:
        found.update(*touching)
    return found


def _check_compatible(rules: list[HaRule]) -> None:
    """Refuses the combinations that Proxmox would refuse when the guest joins them."""
    by_node = [rule for rule in rules if rule.is_node_affinity]
    if len(by_node) > 1:
        names = some_of([rule.rule for rule in by_node])
        raise Refused(f"Proxmox allows a guest one node affinity rule, and it would have {names}")
    if by_node and len(set(by_node[0].nodes.values())) > 1 and len(rules) > 1:
        raise Refused(
            f"HA rule {by_node[0].rule} has several priorities, "
            "so Proxmox allows its guests no resource affinity rule"
        )


def _notes_on(rule: HaRule) -> Iterator[str]:
    if rule.disable:
        yield f"HA rule {rule.rule} is disabled, so it was not applied"
    elif rule.errors:
        yield f"HA rule {rule.rule} was applied, but HA ignores it until its errors are fixed"
