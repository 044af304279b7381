"""An answer that we gave, and how it follows its guest."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.inventory import Guest, Inventory


class Stage(enum.StrEnum):
    HELD = "held"
    """There is no guest yet."""
    BUILDING = "building"
    """The guest exists, but its own figures do not stand for the request yet."""
    BUILT = "built"
    """Nothing is held any more."""
    LAPSED = "lapsed"
    """Its VM was never built. It holds no room and is not listed, but a saved plan may still
    have its answer, so the vmid is given to others last and the name gets that answer again."""


@dataclass(frozen=True, slots=True)
class Placement:
    name: str
    node: str
    vmid: int
    storage: str
    needs: Mapping[str, Any]
    """The request's fields."""
    created: float
    expires: float
    """Unix time, since it outlives the process."""
    stage: Stage = Stage.HELD
    serial: int = 0
    """Tells it from an earlier one of the same name."""
    linked_clone: bool = False
    """Whether a linked clone of its template ends up on `storage`."""

    @property
    def cpus(self) -> int:
        return int(self.needs["cores"] * self.needs["sockets"])

    @property
    def memory(self) -> int:
        return int(self.needs["memoryMiB"]) << 20

    @property
    def disk(self) -> int:
        return int(self.needs.get("diskGiB", 0)) << 30

    @property
    def group(self) -> str:
        return str(self.needs.get("group", ""))

    @property
    def template(self) -> int:
        return int(self.needs.get("template", 0))

    @property
    def ha_rules(self) -> Sequence[str]:
        return tuple(self.needs.get("haRules", ()))

    def answer(self, guest: Guest | None) -> Answer:
        full_clone = not self.linked_clone if self.template else None
        return Answer(self.node_with(guest), self.vmid, self.storage, full_clone=full_clone)

    def node_with(self, guest: Guest | None) -> str:
        """A clone may start out on its template's node, and be moved here afterwards."""
        if not guest:
            return self.node
        started = guest.is_started and guest.maxmem
        settled = self.stage is Stage.BUILT or guest.maxmem == self.memory or started
        return guest.node if settled else self.node

    def after(self, inventory: Inventory, moment: float, hold_timeout: float) -> Self | None:
        """What it becomes, given an inventory asked for at that moment. None if it is forgotten."""
        guest, expired = inventory.guests.get(self.vmid), moment >= self.expires
        if not guest:
            if self.stage is Stage.BUILT:
                return None
            holds = self.stage is Stage.HELD and not expired
            return self if holds else replace(self, stage=Stage.LAPSED)
        if guest.is_container:  # Somebody else took the id.
            return None
        if self.stage is Stage.LAPSED:
            # Proxmox offers the vmid to anyone, so only the name shows that the plan was applied.
            if guest.name != self.name:
                return None if guest.maxmem else self
            revived = replace(self, stage=Stage.BUILDING, expires=moment + hold_timeout)
            return revived.after(inventory, moment, hold_timeout)
        # Only then do both strategies count it, so a request of either kind is safe.
        counted = guest.is_started and guest.maxmem >= self.memory and guest.maxcpu >= self.cpus
        if counted or expired or self.stage is Stage.BUILT:
            return replace(self, stage=Stage.BUILT, node=guest.node)
        return replace(self, stage=Stage.BUILDING)
