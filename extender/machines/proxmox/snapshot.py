"""One cluster at one moment, as the plugins see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from extender.engine.ledger import Amounts, Ledger, Phase, Reservation, Room
from extender.engine.nodes import Mask, NodeIndex
from extender.engine.plugins import NodeFilter, Refusal
from extender.engine.signals import Signals
from extender.machines.proxmox.drives import Drives
from extender.machines.proxmox.guest_disks import GuestDisks
from extender.machines.proxmox.ha_rules import HaRule
from extender.machines.proxmox.inventory import Guest, Inventory, Node
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.policy import Policy

_ASKER = "the request"


@dataclass(frozen=True, slots=True)
class Promised:
    placement: Placement
    guest: Guest | None
    node: str


@dataclass(frozen=True, slots=True)
class Readings:
    """What a new placement needs to know, and the inventory does not have."""

    disks: GuestDisks
    zfs_caches: Mapping[str, int]
    may_hide_guests: bool
    template_drives: Drives
    ha_rules: Mapping[str, HaRule]
    """Empty unless the request names one."""


class ClusterSnapshot:
    def __init__(
        self,
        inventory: Inventory,
        readings: Readings,
        placements: Sequence[Placement],
        policy: Policy,
    ) -> None:
        self.inventory = inventory
        self.readings = readings
        self.placements = placements
        self.policy = policy
        self.index = NodeIndex()
        self.index.admit(list(inventory.nodes))

    def nodes_where(self, passes: Callable[[Node], object]) -> Mask:
        return self.index.only(name for name, node in self.inventory.nodes.items() if passes(node))

    def require(self, passes: Callable[[Node], object], rule: str, reason: str) -> NodeFilter:
        return NodeFilter(self.nodes_where(passes), Refusal(rule, reason))

    def promised(self) -> Iterator[Promised]:
        for placement in self.placements:
            if placement.stage is not Stage.BUILT:
                guest = self.inventory.guests.get(placement.vmid)
                yield Promised(placement, guest, placement.node_with(guest))


class ScratchLedger(Ledger):
    """A ledger for one decision. The state file is what lasts, since processes share it."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        super().__init__(snapshot.index, Signals(), clock=lambda: 0.0)

    def hold(self, key: str, amounts: Amounts, nodes: Mask) -> None:
        self.put(key, Reservation(Phase.TENTATIVE, amounts, candidates=nodes))

    def room_for(self, amounts: Amounts) -> dict[str, Room]:
        return self.room({_ASKER: amounts}, priority=0)


def room_filters(room: Room, rule: str, what: str, spell: Callable[[int], str]) -> list[NodeFilter]:
    def figures(at: int) -> str:
        free, held = (
            max(int(room.after_tentative[at]), 0),
            int(room.after_assumed[at] - room.after_tentative[at]),
        )
        text = f"needs {spell(int(room.wanted[at]))}, {spell(free)} free"
        return f"{text} after {spell(held)} held" if held else text

    fits = room.fits(room.after_assumed)
    held = Refusal("held", "the room is held for other placements")
    return [
        NodeFilter(fits, Refusal(rule, f"not enough {what}"), figures=figures),
        NodeFilter(
            room.fits(room.after_tentative),
            held,
            figures=lambda at: "" if room.wanted[at] <= room.after_tentative[at] else figures(at),
        ),
    ]
