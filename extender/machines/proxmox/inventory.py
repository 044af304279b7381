"""What we read of /cluster/resources."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from extender.engine.messages import first_fault
from extender.machines.proxmox.errors import Unavailable, lacking

LARGEST = 2**56


def _words(value: Any) -> frozenset[str]:
    return frozenset(re.findall(r"[^;,\s]+", str(value).lower()))


# Any number may come as a string, and a count of CPUs may be fractional.
Figure = Annotated[float, Field(ge=0, le=LARGEST)]
DiskSize = Annotated[float, Field(ge=0, allow_inf_nan=False)]
"""s3fs reports 16 EiB."""
Sample = Annotated[float, Field(allow_inf_nan=False)]
"""Of live use. The guest's own driver may be its source, so it can be negative."""
Cpus = Annotated[float, Field(ge=0, le=2**20)]
Words = Annotated[frozenset[str], BeforeValidator(_words)]


class _Row(BaseModel, frozen=True, coerce_numbers_to_str=True):
    node: str
    status: str = "unknown"

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value not in ("", None)}


class Node(_Row, frozen=True):
    hastate: str = ""
    arch: str = Field("x86_64", alias="host-arch")
    cpu: Figure = 0
    """The share in use."""
    maxcpu: Cpus = 0
    mem: Figure = 0
    maxmem: Figure = 0

    @property
    def online(self) -> bool:
        return self.status == "online"

    @property
    def in_maintenance(self) -> bool:
        return self.hastate == "maintenance"

    @property
    def has_figures(self) -> bool:
        return bool(self.maxcpu and self.maxmem)


class Guest(_Row, frozen=True):
    """One that is new, or on a dead node, has no figures."""

    type: str
    vmid: int
    name: str = ""
    template: bool = False
    maxcpu: Cpus = 0
    maxmem: Figure = 0
    maxdisk: DiskSize = 0
    """Of its boot disk alone."""
    cpu: Sample = 0
    mem: Sample = 0
    memhost: Sample = 0
    """What a VM takes of its host's memory, from Proxmox 9.0. `mem` may be the view from inside."""
    lock: str = ""
    tags: Words = frozenset()

    @property
    def is_container(self) -> bool:
        return self.type == "lxc"

    @property
    def is_started(self) -> bool:
        """A VM's status is QEMU's own, and in all of those, paused too, it holds its memory."""
        return not self.template and self.status != "stopped"

    @property
    def untouched_memory(self) -> int:
        """What it may yet take from its host without a restart. 0 if Proxmox does not say."""
        in_use = self.mem if self.is_container else self.memhost
        return int(max(self.maxmem - in_use, 0)) if self.is_started and in_use > 0 else 0


class Storage(_Row, frozen=True):
    storage: str
    plugintype: str = ""
    content: Words = frozenset()
    shared: bool = False
    disk: DiskSize = 0
    maxdisk: DiskSize = 0

    @property
    def free(self) -> int:
        return int(min(max(self.maxdisk - self.disk, 0), LARGEST))

    @property
    def is_boundless(self) -> bool:
        """Its size is a placeholder."""
        return self.maxdisk >= LARGEST


@dataclass
class Inventory:
    nodes: dict[str, Node] = field(default_factory=dict)
    guests: dict[int, Guest] = field(default_factory=dict)
    storages: list[Storage] = field(default_factory=list)

    @cached_property
    def storages_on(self) -> dict[str, dict[str, Storage]]:
        """By node, then by name."""
        found: dict[str, dict[str, Storage]] = {name: {} for name in self.nodes}
        for each in self.storages:
            found.setdefault(each.node, {})[each.storage] = each
        return found

    def is_reachable(self, guest: Guest) -> bool:
        """Proxmox forwards calls about a guest to its node."""
        return guest.node in self.nodes and self.nodes[guest.node].online


def read_inventory(rows: Any) -> Inventory:
    """Raises Unavailable. A row is never skipped for being unreadable: it may take up room."""
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise Unavailable("the reply to /cluster/resources is not a list of resources")
    inventory = Inventory()
    for row in rows:
        try:
            match row.get("type"):
                case "node":
                    node = Node.model_validate(row)
                    inventory.nodes[node.node] = node
                case "qemu" | "lxc":
                    guest = Guest.model_validate(row)
                    inventory.guests[guest.vmid] = guest
                case "storage":
                    inventory.storages.append(_storage(row))
        except ValidationError as error:
            path, cause = first_fault(error)
            where = f"{path[0]} of {row.get('id', row['type'])}"
            raise Unavailable(f"cannot read {where} in /cluster/resources: {cause}") from error
    _check_privileges(inventory)
    return inventory


def _storage(row: dict[str, Any]) -> Storage:
    """One with senseless sizes is out of use, which stops no placement on the others."""
    try:
        return Storage.model_validate(row)
    except ValidationError:
        return Storage.model_validate(row | {"disk": 0, "maxdisk": 0, "status": "unknown"})


def _check_privileges(inventory: Inventory) -> None:
    """Proxmox hides what a token may not see, without saying so."""
    online = [node for node in inventory.nodes.values() if node.online]
    hidden = {
        "Sys.Audit": not any(node.has_figures for node in online),
        "Datastore.Audit": not inventory.storages,
    }
    if not inventory.nodes:
        raise Unavailable(f"Proxmox lists no nodes; perhaps {lacking('Sys.Audit')}")
    if online and any(hidden.values()):
        privileges = " and ".join(name for name, is_hidden in hidden.items() if is_hidden)
        raise Unavailable(f"Proxmox hides its figures: {lacking(privileges)}")
