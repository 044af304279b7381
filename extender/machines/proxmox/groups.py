"""Strict groups and pins, by our own placements and by ProxLB's tags."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from extender.engine.messages import some_of
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, Plugin, PluginResult, Refusal
from extender.machines.proxmox.placement import Stage
from extender.machines.proxmox.request import APART_TAG, PIN_TAG, TOGETHER_TAG, Request
from extender.machines.proxmox.snapshot import ClusterSnapshot


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    node: str
    tags: frozenset[str]


def _named_by(tags: Iterable[str], prefix: str) -> list[str]:
    return sorted(tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix))


class Groups(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        result, tags = PluginResult(), self._tags_for(request.needs())
        if pins := self._pins(tags):
            why = f"the template's tags pin it to {some_of(pins)}"
            result.filters.append(self._filter(pins, "pin", why))
        members = self._members() if tags else []
        for group in _named_by(tags, APART_TAG):
            result.filters.append(self._apart(group, members))
        for group in _named_by(tags, TOGETHER_TAG):
            result.filters += self._together(group, members)
        return result

    def _apart(self, group: str, members: list[_Member]) -> NodeFilter:
        names_on: dict[str, list[str]] = {}
        for each in members:
            if APART_TAG + group in each.tags:
                for node in (each.node, *self._destinations(each)):
                    names_on.setdefault(node, []).append(each.name)
        return NodeFilter(
            ~self._snapshot.index.only(names_on),
            Refusal("apart", f"has a member of {group}, which keeps apart"),
            figures=partial(self._names_at, names_on),
        )

    def _together(self, group: str, members: list[_Member]) -> Iterator[NodeFilter]:
        joined = (each for each in members if TOGETHER_TAG + group in each.tags)
        if nodes := sorted({n for each in joined for n in self._destinations(each) or [each.node]}):
            yield self._filter(nodes, "together", f"{group} keeps together on {some_of(nodes)}")

    def _filter(self, nodes: list[str], rule: str, reason: str) -> NodeFilter:
        return NodeFilter(self._snapshot.index.only(nodes), Refusal(rule, reason))

    def _names_at(self, names_on: Mapping[str, list[str]], at: int) -> str:
        names = names_on.get(self._snapshot.index.names[at])
        return some_of(names) if names else ""

    def _destinations(self, member: _Member) -> list[str]:
        """Where ProxLB will move a member that is off its pins."""
        pins = self._pins(member.tags)
        return [] if member.node in pins else pins

    def _pins(self, tags: frozenset[str]) -> list[str]:
        """As for ProxLB, a pin to an unknown node means nothing."""
        return [name for name in self._snapshot.inventory.nodes if PIN_TAG + name.lower() in tags]

    def _tags_for(self, needs: Mapping[str, Any]) -> frozenset[str]:
        """A clone inherits its template's."""
        template = self._snapshot.inventory.guests.get(needs.get("template", 0))
        return frozenset(
            [
                *(template.tags if template else ()),
                *(APART_TAG + group for group in needs.get("apart", ())),
                *(TOGETHER_TAG + group for group in needs.get("together", ())),
            ]
        )

    def _members(self) -> list[_Member]:
        guests = self._snapshot.inventory.guests
        members = {
            vmid: _Member(guest.name or str(vmid), guest.node, guest.tags)
            for vmid, guest in guests.items()
            if not guest.template
        }
        for each in self._snapshot.placements:
            guest = guests.get(each.vmid)
            # Once it is built, its guest's own tags stand for the template's.
            needs = {**each.needs, "template": 0} if each.stage is Stage.BUILT else each.needs
            tags = self._tags_for(needs).union(guest.tags if guest else ())
            members[each.vmid] = _Member(each.name, each.node_with(guest), tags)
        return list(members.values())
