"""A stand-in for HwameiStor's node agents. They know the truth, and report it late."""

import asyncio
import copy
from collections.abc import Iterable

from extender.sandbox import objects
from extender.sandbox.api import Api, Json
from extender.sandbox.background import StandIn
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node


class Agents(StandIn):
    def __init__(self, api: Api, report_delay: float) -> None:
        super().__init__(api)
        self.report_delay = report_delay
        self.pools: dict[str, dict[str, Pool]] = {}
        """The truth, by node and pool class."""
        self.disks: dict[str, dict[str, Disks]] = {}
        self._reported: dict[str, dict[str, Pool]] = {}
        self._reported_disks: dict[str, dict[str, Disks]] = {}
        self._unreported: set[str] = set()
        self._reporting: set[str] = set()

    async def add_node(self, name: str, node: Json | None = None, **pools: int | Pool) -> None:
        await self._api.create(node or objects.node(name))
        await self.add_storage_node(name, **pools)

    async def add_storage_node(self, name: str, **pools: int | Pool) -> None:
        """Pools are given by class, such as `HDD=100 * GIB`."""
        self.pools[name] = {
            pool_class: pool if isinstance(pool, Pool) else Pool(pool)
            for pool_class, pool in pools.items()
        }
        self._reported[name] = copy.deepcopy(self.pools[name])
        await self._api.create(storage_node(name, self.pools[name]))

    async def add_disk_node(self, name: str, **sizes: list[int]) -> None:
        self.disks[name] = {disk_class: Disks(each) for disk_class, each in sizes.items()}
        self._reported_disks[name] = copy.deepcopy(self.disks[name])
        await self._api.create(disk_node(name, self.disks[name]))

    async def report(self, node: str) -> None:
        """Write a node's true usage to its status, now."""
        pools = self._reported[node] = copy.deepcopy(self.pools.get(node, {}))
        disks = self._reported_disks[node] = copy.deepcopy(self.disks.get(node, {}))
        reports = [storage_node(node, pools)] if node in self.pools else []
        reports += [disk_node(node, disks)] if node in self.disks else []
        for each in reports:
            patch = {"status": {"pools": each["status"]["pools"]}}
            await self._api.patch(each["kind"], f"{node}/status", patch)

    async def _occupy(self, name: str, size: int, nodes: Iterable[str], pool_class: str) -> None:
        for node in nodes:
            self.pools[node][pool_class].put(name, size)
            await self.report(node)

    def _vacate(self, name: str) -> None:
        for nodes in (self.pools, self.disks):
            for node, pools in nodes.items():
                if any(pool.remove(name) for pool in pools.values()):
                    self._report_late([node])

    def _report_late(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._unreported.add(node)
            if node not in self._reporting:
                self._reporting.add(node)
                self._spawn(self._catch_up(node))

    async def _catch_up(self, node: str) -> None:
        while node in self._unreported:
            await asyncio.sleep(self.report_delay)
            self._unreported.remove(node)
            await self.report(node)
        self._reporting.remove(node)
