"""Answers for a name that has a placement or a guest already."""

from collections.abc import Iterable

import orjson

from extender.engine.messages import some_of
from extender.machines.proxmox.errors import Refused
from extender.machines.proxmox.inventory import Guest, Inventory
from extender.machines.proxmox.placement import Placement
from extender.machines.proxmox.request import Request


def earlier_placement(request: Request, placements: Iterable[Placement]) -> Placement | None:
    """Raises Refused if its needs were others."""
    earlier = next((each for each in placements if each.name == request.name), None)
    if not earlier:
        return None
    had, has = earlier.needs, request.needs()
    if changes := [key for key in {**had, **has} if had.get(key) != has.get(key)]:
        were = ", ".join(f"{key} {orjson.dumps(had.get(key)).decode()}" for key in changes)
        raise Refused(
            f"{request.name} was placed with other needs ({were}); "
            "delete that placement first, or use another name"
        )
    return earlier


def namesakes(request: Request, inventory: Inventory) -> list[Guest]:
    """The guests that the request may mean. Proxmox lets several have one name."""
    named = [g for g in inventory.guests.values() if g.name == request.name and not g.template]
    by_vmid = [each for each in named if each.vmid == request.vmid]
    return by_vmid or [each for each in named if not each.is_container] or named


def only_one(guests: list[Guest]) -> Guest:
    """Raises Refused."""
    if len(guests) > 1:
        vmids = some_of([str(vmid) for vmid in sorted(each.vmid for each in guests)])
        raise Refused(f"several guests are named {guests[0].name} ({vmids}); give the vmid of one")
    return guests[0]
