"""Places, lists and releases on one cluster."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from extender.engine.signals import Clock
from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.choice import choose
from extender.machines.proxmox.drives import Drives, read_drives
from extender.machines.proxmox.errors import HiddenGuest, Refused, Unavailable
from extender.machines.proxmox.guest_disks import DiskReader
from extender.machines.proxmox.inventory import Guest
from extender.machines.proxmox.inventory_reader import InventoryReader, Survey
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.policy import Policy
from extender.machines.proxmox.repeats import earlier_placement, namesakes, only_one
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot, Readings
from extender.machines.proxmox.state import LOCK_TIMEOUT, PlacementTable, StateFile
from extender.machines.proxmox.vmids import Vmids
from extender.machines.proxmox.zfs_cache import ZfsCacheReader

LISTING_PATIENCE = 5.0
FEW_REQUESTS = 8
"""With more under way, a token that sees every guest does not ask about each vmid."""


class _Filed(NamedTuple):
    new: Placement
    replaced: Placement | None
    """The name's lapsed placement."""


class Cluster:
    def __init__(
        self, name: str, api: ProxmoxApi, state: StateFile, policy: Policy, unix_time: Clock
    ) -> None:
        self.name = name
        self.reader = InventoryReader(name, api, state, policy.hold_timeout, unix_time)
        self._disks = DiskReader(name, api, state, unix_time)
        self._zfs_caches = ZfsCacheReader(api, unix_time)
        self._api = api
        self._state = state
        self._policy = policy
        self._unix_time = unix_time
        self._names = WeakValueDictionary[str, asyncio.Lock]()

    @property
    def under_way(self) -> int:
        return len(self._names)

    async def place(self, request: Request, *, dry_run: bool) -> Answer:
        """Raises Refused and Unavailable."""
        # A repeat must not be given a vmid that the first call is about to take back.
        async with self._names.setdefault(request.name, asyncio.Lock()):
            taken: set[int] = set()
            while True:
                try:
                    survey = await self.reader.fresh()
                except Unavailable:
                    recall = partial(self._recall, request, dry_run)
                    if earlier := await self._state.use(self.name, recall):
                        return earlier
                    raise
                if existing := await self._existing(request, survey, dry_run):
                    return existing
                readings = await self._readings(request, survey)
                decide = partial(self._decide, request, survey, readings, dry_run)
                answer, filed = await self._state.use(self.name, decide)
                if answer.is_repeat or await self._keep_if_free(answer.vmid, filed, survey):
                    return answer
                if answer.vmid in taken:  # A later inventory does not have it either.
                    raise HiddenGuest(answer.vmid)
                taken.add(answer.vmid)

    async def refresh(self) -> None:
        """Reads ahead, so that a request finds guests' disks in the cache. Raises Unavailable."""
        survey = await self.reader.fresh()
        await survey.once("disks", partial(self._disks.read, survey.inventory))

    async def release(self, name: str) -> bool:
        """Whether there was such a placement."""
        return await self._state.use(self.name, lambda table: table.remove(name, self._unix_time()))

    async def placements(self) -> list[Placement]:
        """As last seen, if Proxmox does not answer soon."""
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self.reader.fresh(), LISTING_PATIENCE)
        return await self._state.use(self.name, PlacementTable.all)

    def _recall(self, request: Request, dry_run: bool, table: PlacementTable) -> Answer | None:
        """An earlier answer that stands whatever Proxmox would say of its expiry."""
        now = self._unix_time()
        standing = [each for each in table.all() if each.stage != Stage.HELD or each.expires > now]
        earlier = earlier_placement(request, standing)
        return self._repeat(earlier, None, dry_run, table) if earlier else None

    def _repeat(
        self, earlier: Placement, guest: Guest | None, dry_run: bool, table: PlacementTable
    ) -> Answer:
        """A plan that is made from this answer gets a whole holdTimeout, as the first one did."""
        if earlier.stage is Stage.HELD and not dry_run:
            expires = max(earlier.expires, self._unix_time() + self._policy.hold_timeout)
            table.advance(earlier, replace(earlier, expires=expires))
        return earlier.answer(guest)

    async def _existing(self, request: Request, survey: Survey, dry_run: bool) -> Answer | None:
        """The answer for a name that has a placement or a guest already."""
        guests, named = survey.inventory.guests, namesakes(request, survey.inventory)
        placed = next((each for each in survey.placements if each.name == request.name), None)
        if not placed and not named:
            return None
        drives = Drives(problem="its placement was released just now")  # Else it needs none.
        if named and not (placed and placed.vmid in guests):
            drives = await self._drives_of(named[0], survey)

        def answer(table: PlacementTable) -> Answer | None:
            earlier = earlier_placement(request, table.all())
            if earlier and (earlier.vmid in guests or not named):
                return self._repeat(earlier, guests.get(earlier.vmid), dry_run, table)
            if named:
                return self._adopt(request, only_one(named), drives, None if dry_run else table)
            return None

        return await self._state.use(self.name, answer)

    async def _drives_of(self, guest: Guest, survey: Survey) -> Drives:
        try:
            return read_drives(await survey.once(guest.vmid, partial(self._api.config, guest)))
        except Unavailable as error:
            return Drives(problem=str(error))

    async def _readings(self, request: Request, survey: Survey) -> Readings:
        inventory = survey.inventory
        disks, zfs_caches, may_hide_guests = await asyncio.gather(
            survey.once("disks", partial(self._disks.read, inventory)),
            survey.once("ZFS caches", partial(self._zfs_caches.read, inventory)),
            survey.once("permissions", self._api.may_hide_guests),
        )
        template = inventory.guests.get(request.template or 0)
        drives = await self._drives_of(template, survey) if template else Drives()
        ha_rules = await survey.once("HA rules", self._api.ha_rules) if request.ha_rules else {}
        return Readings(disks, zfs_caches, may_hide_guests, drives, ha_rules)

    def _decide(
        self,
        request: Request,
        survey: Survey,
        readings: Readings,
        dry_run: bool,
        table: PlacementTable,
    ) -> tuple[Answer, _Filed | None]:
        stored, lapsed, now = table.all(), table.lapsed(), self._unix_time()
        guests = survey.inventory.guests
        if earlier := earlier_placement(request, stored):  # Another process has just placed it.
            return self._repeat(earlier, guests.get(earlier.vmid), dry_run, table), None
        own = next((each for each in lapsed if each.name == request.name), None)
        if own and own.vmid in guests and not guests[own.vmid].maxmem:
            raise Refused(
                f"{request.name} was given vmid {own.vmid} earlier, and Proxmox does not name the "
                "guest that has it now; ask again in ten seconds, or delete that placement"
            )
        # Whatever the file says of the others by now, this inventory may not show their guests.
        surveyed = [each for each in survey.placements if not own or each.serial != own.serial]
        serials = {each.serial for each in surveyed}
        since = [replace(each, stage=Stage.HELD) for each in stored if each.serial not in serials]
        snapshot = ClusterSnapshot(survey.inventory, readings, surveyed + since, self._policy)
        resting = table.vmids.used_since(now - self._policy.vmid_rest)
        vmids = Vmids(survey.next_id, survey.id_limit, resting, lapsed)
        answer = choose(request, snapshot, vmids, own)
        if dry_run:
            return answer, None
        where, expires = (answer.node, answer.vmid, answer.storage), now + self._policy.hold_timeout
        linked = answer.full_clone is False
        new = Placement(request.name, *where, request.needs(), now, expires, linked_clone=linked)
        return answer, _Filed(replace(new, serial=table.add(new)), own)

    def _adopt(
        self, request: Request, guest: Guest, drives: Drives, table: PlacementTable | None
    ) -> Answer:
        """It is filed, since a guest loses its name in the inventory while its node is dead."""
        where = guest.node, guest.vmid, drives.main_storage or request.storage or ""
        if table and not guest.is_container and all(e.vmid != guest.vmid for e in table.all()):
            now = self._unix_time()
            table.remove(request.name, now)
            table.add(Placement(request.name, *where, request.needs(), now, now, Stage.BUILT))
        unread = f"the storage of guest {guest.vmid} cannot be read: {drives.problem}"
        notes = [unread] if drives.problem else []
        return Answer(*where, notes=notes, full_clone=True if request.template else None)

    async def _keep_if_free(self, vmid: int, filed: _Filed | None, survey: Survey) -> bool:
        """Asks Proxmox about the vmid itself, and takes the placement back unless it is free."""
        free = False
        try:
            busy = self.under_way > FEW_REQUESTS
            trusted = busy and not await survey.once("permissions", self._api.may_hide_guests)
            free = trusted or not await self._api.is_taken(vmid)
        finally:
            if filed and not free:
                async with asyncio.timeout(LOCK_TIMEOUT):  # The call's own limit may be past.
                    await self._state.use(self.name, lambda table: table.take_back(*filed))
        return free
