"""Places, lists and releases on one cluster."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import orjson

from extender.engine.signals import Clock
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.choice import Answer, choose
from extender.machines.proxmox.errors import HiddenGuest, Refused, Unavailable
from extender.machines.proxmox.inventory_reader import InventoryReader, Survey
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.policy import Policy
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot
from extender.machines.proxmox.state import LOCK_TIMEOUT, PlacementTable, StateFile

LISTING_PATIENCE = 5.0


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
                decide = partial(self._decide, request, survey, dry_run)
                answer, new = await self._state.use(self.name, decide)
                if answer.is_repeat or await self._keep_if_free(answer.vmid, new):
                    return answer
                if answer.vmid in taken:  # A later inventory does not have it either.
                    raise HiddenGuest(answer.vmid)
                taken.add(answer.vmid)

    async def release(self, name: str) -> bool:
        """Whether there was such a placement."""
        return await self._state.use(self.name, lambda table: table.remove(name))

    async def placements(self) -> list[Placement]:
        """As last seen, if Proxmox does not answer soon."""
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self.reader.fresh(), LISTING_PATIENCE)
        return await self._state.use(self.name, PlacementTable.all)

    def _recall(self, request: Request, table: PlacementTable) -> Answer | None:
        """An earlier answer that stands whatever Proxmox would say of its expiry."""
        now = self._unix_time()
        standing = [each for each in table.all() if each.stage != Stage.HELD or each.expires > now]
        return _repeated(request, standing)

    def _decide(
        self, request: Request, survey: Survey, dry_run: bool, table: PlacementTable
    ) -> tuple[Answer, Placement | None]:
        stored = table.all()
        if answer := _repeated(request, stored):
            return answer, None
        # Whatever the file says of the others by now, this inventory may not show their guests.
        surveyed = {each.serial for each in survey.placements}
        since = [replace(each, stage=Stage.HELD) for each in stored if each.serial not in surveyed]
        snapshot = ClusterSnapshot(survey.inventory, [*survey.placements, *since], self._policy)
        answer = choose(request, snapshot, survey.next_id)
        if dry_run:
            return answer, None
        now = self._unix_time()
        where = answer.node, answer.vmid, answer.storage
        new = Placement(request.name, *where, request.needs(), now, now + self._policy.hold_timeout)
        return answer, replace(new, serial=table.add(new))

    async def _keep_if_free(self, vmid: int, new: Placement | None) -> bool:
        """Asks Proxmox about the vmid itself, and takes the placement back unless it is free."""
        free = False
        try:
            free = not await self._api.is_taken(vmid)
        finally:
            if new and not free:
                async with asyncio.timeout(LOCK_TIMEOUT):  # The call's own limit may be past.
                    await self._state.use(self.name, lambda table: table.advance(new, None))
        return free


def _repeated(request: Request, placements: list[Placement]) -> Answer | None:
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
    return Answer(earlier.node, earlier.vmid, earlier.storage)
