"""Places, lists and releases on one cluster."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from extender.engine.signals import Clock
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.choice import Answer, choose
from extender.machines.proxmox.drives import Drives, read_drives
from extender.machines.proxmox.errors import HiddenGuest, Unavailable
from extender.machines.proxmox.inventory import Guest
from extender.machines.proxmox.inventory_reader import InventoryReader, Survey
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.policy import Policy
from extender.machines.proxmox.repeats import earlier_placement, namesakes, only_one
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot
from extender.machines.proxmox.state import LOCK_TIMEOUT, PlacementTable, StateFile
from extender.machines.proxmox.vmids import Vmids

LISTING_PATIENCE = 5.0
FEW_REQUESTS = 8
"""With more under way, a token that sees every guest does not ask about each vmid."""


class Cluster:
    def __init__(
        self, name: str, api: ProxmoxApi, state: StateFile, policy: Policy, unix_time: Clock
    ) -> None:
        self.name = name
        self.reader = InventoryReader(name, api, state, unix_time)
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
                    if earlier := await self._state.use(self.name, partial(self._recall, request)):
                        return earlier
                    raise
                decide = partial(
                    self._decide, request, survey, await self._drives_for(request, survey), dry_run
                )
                answer, new = await self._state.use(self.name, decide)
                if answer.is_repeat or await self._keep_if_free(answer.vmid, new, survey):
                    return answer
                if answer.vmid in taken:  # A later inventory does not have it either.
                    raise HiddenGuest(answer.vmid)
                taken.add(answer.vmid)

    async def release(self, name: str) -> bool:
        """Whether there was such a placement."""
        return await self._state.use(self.name, lambda table: table.remove(name, self._unix_time()))

    async def placements(self) -> list[Placement]:
        """As last seen, if Proxmox does not answer soon."""
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self.reader.fresh(), LISTING_PATIENCE)
        return await self._state.use(self.name, PlacementTable.all)

    def _recall(self, request: Request, table: PlacementTable) -> Answer | None:
        """An earlier answer that stands whatever Proxmox would say of its expiry."""
        now = self._unix_time()
        standing = [each for each in table.all() if each.stage != Stage.HELD or each.expires > now]
        earlier = earlier_placement(request, standing)
        return Answer(earlier.node, earlier.vmid, earlier.storage) if earlier else None

    async def _drives_for(self, request: Request, survey: Survey) -> Drives:
        """Those of the guest with that name, or else of the template."""

        async def read(guest: Guest) -> Drives:
            try:
                return read_drives(await self._api.config(guest))
            except Unavailable as error:
                return Drives(problem=str(error))

        guests = survey.inventory.guests
        if any(each.name == request.name and each.vmid in guests for each in survey.placements):
            return Drives(problem="its placement was released just now")  # Else it needs none.
        guest = next(iter(namesakes(request, survey.inventory)), guests.get(request.template or 0))
        return await survey.once(guest.vmid, partial(read, guest)) if guest else Drives()

    def _decide(
        self, request: Request, survey: Survey, drives: Drives, dry_run: bool, table: PlacementTable
    ) -> tuple[Answer, Placement | None]:
        stored, now = table.all(), self._unix_time()
        earlier, named = earlier_placement(request, stored), namesakes(request, survey.inventory)
        guest = survey.inventory.guests.get(earlier.vmid) if earlier else None
        if earlier and (guest or not named):
            return Answer(earlier.node_with(guest), earlier.vmid, earlier.storage), None
        if named:
            return self._adopt(request, only_one(named), drives, None if dry_run else table), None
        # Whatever the file says of the others by now, this inventory may not show their guests.
        surveyed = {each.serial for each in survey.placements}
        since = [replace(each, stage=Stage.HELD) for each in stored if each.serial not in surveyed]
        snapshot = ClusterSnapshot(survey.inventory, [*survey.placements, *since], self._policy)
        resting = table.vmids.used_since(now - self._policy.vmid_rest)
        answer = choose(request, snapshot, Vmids(survey.next_id, survey.id_limit, resting), drives)
        if dry_run:
            return answer, None
        where = answer.node, answer.vmid, answer.storage
        new = Placement(request.name, *where, request.needs(), now, now + self._policy.hold_timeout)
        return answer, replace(new, serial=table.add(new))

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
        return Answer(*where, notes=[unread] if drives.problem else [])

    async def _keep_if_free(self, vmid: int, new: Placement | None, survey: Survey) -> bool:
        """Asks Proxmox about the vmid itself, and takes the placement back unless it is free."""
        free = False
        try:
            busy = self.under_way > FEW_REQUESTS
            trusted = busy and not await survey.once("permissions", self._api.may_hide_guests)
            free = trusted or not await self._api.is_taken(vmid)
        finally:
            if new and not free:
                async with asyncio.timeout(LOCK_TIMEOUT):  # The call's own limit may be past.
                    await self._state.use(self.name, lambda table: table.advance(new, None))
        return free
