"""Chooses a vmid."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from extender.machines.proxmox.errors import Refused
from extender.machines.proxmox.placement import Placement
from extender.machines.proxmox.request import Request, id_pattern, id_range
from extender.machines.proxmox.snapshot import ClusterSnapshot

_VMID_FIELDS = ("vmid", "vmidRange", "vmidRegex")


@dataclass(frozen=True, slots=True)
class Vmids:
    next_id: int | None
    """None if the datacenter's range is full."""
    limit: int
    """The first above that range."""
    resting: Container[int]
    """Backups, HA rules and monitoring may still take these for their last guests."""
    lapsed: Sequence[Placement]
    """A saved plan may still create a VM with one of their vmids."""

    def choose(self, request: Request, snapshot: ClusterSnapshot, disabled: Container[str]) -> int:
        """Raises Refused."""
        users = {each.vmid: f"placement {each.name}" for each in snapshot.placements}
        users |= {vmid: f"guest {g.type}/{vmid}" for vmid, g in snapshot.inventory.guests.items()}
        if request.vmid in users:
            raise Refused(f"vmid {request.vmid} belongs to {users[request.vmid]}")
        if request.vmid:
            return request.vmid
        if (own := self._earlier_vmid(request)) and own not in users:
            return own
        ids, none = self._wanted(request, disabled)
        lapsed_at = {each.vmid: each.expires for each in self.lapsed}
        last_resorts, passed_over = [], False
        for vmid in ids:
            if vmid in users:
                continue
            if vmid in self.resting:
                passed_over = True
            elif vmid in lapsed_at:
                last_resorts.append(vmid)
            else:
                return vmid
        if last_resorts:
            return min(last_resorts, key=lapsed_at.__getitem__)
        raise Refused(f"{none}, but for those that rest (vmidRest)" if passed_over else none)

    def _earlier_vmid(self, request: Request) -> int | None:
        """That of the name's lapsed placement, if the request still asks for the same vmids."""
        needs = request.needs()
        for each in self.lapsed:
            if each.name == request.name:
                same = all(each.needs.get(key) == needs.get(key) for key in _VMID_FIELDS)
                return each.vmid if same else None
        return None

    def _wanted(self, request: Request, disabled: Container[str]) -> tuple[Iterable[int], str]:
        """With what to say if none of them is free."""
        if request.vmid_range and "Range" not in disabled:
            return id_range(request.vmid_range), f"vmidRange {request.vmid_range} has no free vmid"
        if not (first := self.next_id):
            return (), "the datacenter's next-id range is full; widen it, or give a vmidRange"
        if request.vmid_regex and "Regex" not in disabled:
            matching = id_pattern(request.vmid_regex).ids_from(first)
            return matching, f"no free vmid from {first} up matches vmidRegex"
        none = f"there is no free vmid from {first} to the end of the datacenter's next-id range"
        return range(first, max(self.limit, first + 1)), none
