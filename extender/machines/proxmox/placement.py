"""An answer that we gave, and how it follows its guest."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from extender.machines.proxmox.inventory import Guest, Inventory


class Stage(enum.StrEnum):
    HELD = "held"
    """There is no guest yet."""
    BUILDING = "building"
    """The guest exists, but its own figures do not stand for the request yet."""
    BUILT = "built"
    """Nothing is held any more."""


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

    def node_with(self, guest: Guest | None) -> str:
        """A clone may start out on its template's node, and be moved here afterwards."""
        if not guest:
            return self.node
        started = guest.is_started_vm and guest.maxmem
        settled = self.stage is Stage.BUILT or guest.maxmem == self.memory or started
        return guest.node if settled else self.node

    def after(self, inventory: Inventory, moment: float) -> Self | None:
        """What it becomes, given an inventory asked for at that moment. None if it is forgotten."""
        guest, expired = inventory.guests.get(self.vmid), moment >= self.expires
        if not guest:
            return self if self.stage is Stage.HELD and not expired else None
        if guest.is_container:  # Somebody else took the id.
            return None
        # Only then do both strategies count it, so a request of either kind is safe.
        counted = guest.is_started_vm and guest.maxmem >= self.memory and guest.maxcpu >= self.cpus
        if counted or expired or self.stage is Stage.BUILT:
            return replace(self, stage=Stage.BUILT, node=guest.node)
        return replace(self, stage=Stage.BUILDING)
