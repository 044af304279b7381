"""The provisioned sizes of all guests' disks.

A storage reports only what is written, and lists its volumes only to a token that may change them
(VM.Config.Disk). So we read each guest's configuration, and cache the sizes in the state file,
where one-shot commands share them.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from extender.engine.signals import Clock
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.drives import read_drives
from extender.machines.proxmox.errors import Unavailable
from extender.machines.proxmox.inventory import Guest, Inventory
from extender.machines.proxmox.state import DiskRecord, PlacementTable, StateFile

MAX_AGE = 300.0
"""A second disk does not show in the inventory, so even an unchanged guest is read this often."""
READING_TIME = 5.0
"""What is left unread by then is estimated, and the next reading goes on with it."""
CALLS_PER_NODE = 2


@dataclass(frozen=True, slots=True)
class GuestDisks:
    sizes: Mapping[int, Counter[str]]
    """By vmid, then by storage."""
    unread: Mapping[int, str]
    """By vmid: why its sizes are only an estimate."""


def _fingerprint(guest: Guest) -> str:
    """What the inventory shows of a change to its disks, or of a step in its building."""
    shown = guest.node, guest.name, guest.status, guest.lock, guest.maxdisk, guest.maxmem
    return repr(shown)


class DiskReader:
    def __init__(self, cluster: str, api: ProxmoxApi, state: StateFile, unix_time: Clock) -> None:
        self._cluster = cluster
        self._api = api
        self._state = state
        self._unix_time = unix_time
        self._turn = asyncio.Lock()

    async def read(self, inventory: Inventory) -> GuestDisks:
        """Raises Unavailable only for the state file."""
        # The time limit covers the wait for another reading, whose results are ours too.
        deadline = asyncio.get_running_loop().time() + READING_TIME
        async with self._turn:
            records = await self._state.use(self._cluster, lambda table: table.disks.all())
            outdated = self._outdated(inventory, records)
            new, problems = await self._read_configs(outdated, deadline)
            gone = records.keys() - inventory.guests.keys()

            def save(table: PlacementTable) -> None:
                table.disks.update(new, gone)

            if new or gone:
                await self._state.use(self._cluster, save)
        return _disks_of(inventory, records | new, problems)

    def _outdated(self, inventory: Inventory, records: Mapping[int, DiskRecord]) -> list[Guest]:
        """Those that are new or changed come first."""
        changed, old, oldest = [], [], self._unix_time() - MAX_AGE
        for guest in filter(inventory.is_reachable, inventory.guests.values()):
            record = records.get(guest.vmid)
            if not record or record.fingerprint != _fingerprint(guest):
                changed.append(guest)
            elif record.read_at <= oldest:
                old.append(guest)
        return changed + sorted(old, key=lambda guest: records[guest.vmid].read_at)

    async def _read_configs(
        self, guests: list[Guest], deadline: float
    ) -> tuple[dict[int, DiskRecord], dict[int, str]]:
        records: dict[int, DiskRecord] = {}
        problems: dict[int, str] = {}
        queues = defaultdict[str, deque[Guest]](deque)  # By node: one that hangs delays no other.
        for guest in guests:
            queues[guest.node].append(guest)

        async def work(queue: deque[Guest]) -> None:
            while queue:
                guest, now = queue.popleft(), self._unix_time()
                try:
                    sizes = read_drives(await self._api.config(guest)).sizes
                    records[guest.vmid] = DiskRecord(_fingerprint(guest), now, sizes)
                except Unavailable as error:
                    problems[guest.vmid] = str(error)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await asyncio.gather(*map(work, [*queues.values()] * CALLS_PER_NODE))
        return records, problems


def _disks_of(
    inventory: Inventory, records: Mapping[int, DiskRecord], problems: Mapping[int, str]
) -> GuestDisks:
    sizes, unread = {}, {}
    for vmid, guest in inventory.guests.items():
        record, reachable = records.get(vmid), inventory.is_reachable(guest)
        sizes[vmid] = Counter(record.sizes if record else ())
        if not record or (reachable and record.fingerprint != _fingerprint(guest)):
            late = f"no answer in {READING_TIME:g} s" if reachable else f"{guest.node} is offline"
            unread[vmid] = problems.get(vmid, late)
            # The inventory has the size of its boot disk, but not which storage that is on.
            anywhere = inventory.storages_on.get(guest.node, {})
            sizes[vmid] |= Counter(dict.fromkeys(anywhere, int(guest.maxdisk)))
    return GuestDisks(sizes, unread)
