"""The size of each node's ZFS cache, the ARC. Proxmox counts it as used, but ZFS gives it back."""

import asyncio
import contextlib

from cachetools import TTLCache

from extender.engine.signals import Clock
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.inventory import Inventory

MAX_AGE = 60.0
"""Proxmox's statistics have one value a minute."""
READING_TIME = 5.0
MOST_NODES = 10_000


class ZfsCacheReader:
    def __init__(self, api: ProxmoxApi, unix_time: Clock) -> None:
        self._api = api
        self._sizes = TTLCache[str, int | None](MOST_NODES, MAX_AGE, unix_time)

    async def read(self, inventory: Inventory) -> dict[str, int]:
        """By node, for those that report it."""
        online = (name for name, node in inventory.nodes.items() if node.online)
        await asyncio.gather(*(self._read(name) for name in online if name not in self._sizes))
        sizes = {name: self._sizes.get(name) for name in inventory.nodes}
        return {name: size for name, size in sizes.items() if size is not None}

    async def _read(self, node: str) -> None:
        size = None
        with contextlib.suppress(TimeoutError):
            size = await asyncio.wait_for(self._api.zfs_cache(node), READING_TIME)
        self._sizes[node] = size
