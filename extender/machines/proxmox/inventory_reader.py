"""Reads a cluster, and brings its placements up to date."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from extender.engine.signals import Clock
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.errors import HiddenGuest, Unavailable
from extender.machines.proxmox.id_patterns import FIRST_ID
from extender.machines.proxmox.inventory import Inventory
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.state import PlacementTable, StateFile

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Survey:
    inventory: Inventory
    next_id: int | None
    id_limit: int
    placements: list[Placement]
    """As of the inventory. The state file may be further on by now, and then does not match it."""
    _calls: dict[Hashable, asyncio.Task[Any]] = field(default_factory=dict)

    async def once(self, key: Hashable, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A further call that all who share this survey share too, its failure included."""
        if key not in self._calls:
            self._calls[key] = asyncio.create_task(call())
        result: T = await asyncio.shield(self._calls[key])
        return result


class InventoryReader:
    def __init__(
        self, cluster: str, api: ProxmoxApi, state: StateFile, hold_timeout: float, unix_time: Clock
    ) -> None:
        self.latest: Survey | None = None
        self.problem = "not read yet"
        self._cluster = cluster
        self._api = api
        self._state = state
        self._hold_timeout = hold_timeout
        self._unix_time = unix_time
        self._turn = asyncio.Lock()
        self._begun = 0
        self._finished = 0

    async def fresh(self) -> Survey:
        """One that began after this call. Callers that queue share it. Raises Unavailable."""
        begun_before = self._begun
        async with self._turn:
            if self._finished <= begun_before:
                self._begun += 1
                try:
                    self.latest, self.problem = await self._survey_twice(), ""
                except Unavailable as error:
                    self.problem = str(error)
                self._finished = self._begun
            if self.problem or not self.latest:
                raise Unavailable(self.problem)
            return self.latest

    async def _survey_twice(self) -> Survey:
        try:
            return await self._survey()
        except HiddenGuest:  # It may just be new.
            return await self._survey()

    async def _survey(self) -> Survey:
        # Read first, so that none of them was moved on by an inventory later than ours.
        earlier, lapsed, in_use = await self._state.use(
            self._cluster, lambda t: (t.all(), t.lapsed(), t.vmids.in_use())
        )
        moment = self._unix_time()
        next_id, id_limit = await asyncio.gather(self._api.next_id(), self._api.id_limit())
        inventory = await self._api.inventory()
        changes = [(p, p.after(inventory, moment, self._hold_timeout)) for p in earlier + lapsed]
        current = [new for _, new in changes if new and new.stage is not Stage.LAPSED]

        # Without VM.Audit guests are left out silently. An id that nextid skipped gives that away.
        known = inventory.guests.keys() | {each.vmid for each in earlier}
        below = range((next_id or FIRST_ID) - 1, FIRST_ID - 1, -1)
        skipped = next(([vmid] for vmid in below if vmid not in known), [])
        dropped = known - inventory.guests.keys() - {each.vmid for each in current}
        await asyncio.gather(*map(self._expect_free, [*skipped, *dropped]))
        appeared, freed = inventory.guests.keys() - in_use, in_use - inventory.guests.keys()

        def advance(table: PlacementTable) -> None:
            for old, new in changes:
                table.advance(old, new)
            table.vmids.mark(appeared, None)
            table.vmids.mark(freed | dropped, moment)

        if appeared or freed or any(old != new for old, new in changes):
            await self._state.use(self._cluster, advance)
        return Survey(inventory, next_id, id_limit, current)

    async def _expect_free(self, vmid: int) -> None:
        if await self._api.is_taken(vmid):
            raise HiddenGuest(vmid)
