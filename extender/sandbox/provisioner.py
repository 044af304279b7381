"""A stand-in for HwameiStor's provisioner, storage controller and node agents.

It makes no volumes, only the objects that describe them, in the real order. It refuses and counts
whatever would overfill a pool, and reports each node's usage late.
"""

import asyncio
import contextlib
import copy
import re
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from decimal import Decimal
from http import HTTPStatus
from typing import Any, Self

import aiohttp

from extender.sandbox import objects
from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.candidates import acceptable_nodes
from extender.sandbox.objects import DISK_DRIVER, LVM_DRIVER, SELECTED_NODE
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node
from extender.sandbox.process import POLL_INTERVAL

CONCURRENCY = 16


def bytes_in(quantity: str) -> int:
    """Reads the spellings that the API server gives whole numbers."""
    if match := re.fullmatch(r"(\d+)([kKMGTPE])(i?)", quantity):
        power = "KMGTPE".index(match[2].upper()) + 1
        return int(int(match[1]) * (1024 if match[3] else 1000) ** power)
    return int(Decimal(quantity))


class Provisioner:
    def __init__(self, api: Api, report_delay: float = 0.3) -> None:
        self.report_delay = report_delay
        self.pools: dict[str, dict[str, Pool]] = {}
        """The truth, by node and pool class."""
        self.disks: dict[str, dict[str, Disks]] = {}
        self.pinned: list[str] = []
        """The claims whose replicas the storage controller refused. They keep their node."""
        self.overfills: list[str] = []
        """The claims that were sent to a node without room."""
        self.ignored: set[str] = set()
        """The claims that it leaves as they are."""
        self.working = asyncio.Event()
        """Clear it to stall provisioning."""
        self.working.set()
        self._api = api
        self._reported: dict[str, dict[str, Pool]] = {}
        self._unreported: set[str] = set()
        self._reporting: set[str] = set()
        self._provisioning: dict[str, asyncio.Task[None]] = {}
        self._volume_of: dict[str, str] = {}
        self._slots = asyncio.Semaphore(CONCURRENCY)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: list[BaseException] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        self._spawn(self._watch_claims())
        try:
            yield self
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._failures:
                raise self._failures[0]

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
        await self._api.create(disk_node(name, self.disks[name]))

    async def add_volume(self, claim: str, size: int, nodes: Sequence[str], **options: Any) -> str:
        """A Bound claim with its volume, which takes `objects.local_volume`'s options."""
        name = f"volume-{claim}"
        await self._occupy(name, size, nodes, options.get("pool_class", "HDD"))
        created = await self._api.create(
            objects.local_volume(name, size, nodes, **options),
            *(objects.replica(name, node) for node in nodes),
            objects.persistent_volume(name, size),
            objects.bound_claim(claim, size, name),
        )
        self._volume_of[created["metadata"]["uid"]] = name
        return name

    async def add_snapshot(self, name: str, claim: str, *, ready: bool = True) -> None:
        volume = (await self._api.get("PersistentVolumeClaim", claim))["spec"]["volumeName"]
        spec = (await self._api.get("LocalVolume", volume))["spec"]
        size, nodes = spec["requiredCapacityBytes"], spec["accessibility"]["nodes"]
        await self._occupy(f"snapcontent-{name}", size, nodes, spec["poolName"].split("Pool")[1])
        await self._api.create(
            objects.local_snapshot(name, volume, size, nodes),
            objects.snapshot(name, claim, ready=ready),
        )

    async def report(self, node: str) -> None:
        """Write a node's true usage to its status, now."""
        pools = copy.deepcopy(self.pools.get(node, {}))
        reports = [storage_node(node, pools)] if node in self.pools else []
        reports += [disk_node(node, self.disks[node])] if node in self.disks else []
        for each in reports:
            patch = {"status": {"pools": each["status"]["pools"]}}
            await self._api.patch(each["kind"], f"{node}/status", patch)
        self._reported[node] = pools

    async def _occupy(self, name: str, size: int, nodes: Iterable[str], pool_class: str) -> None:
        for node in nodes:
            self.pools[node][pool_class].put(name, size)
            await self.report(node)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (failure := task.exception()):
            self._failures.append(failure)

    async def _watch_claims(self) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError, Rejected):  # The API server restarts.
                async for change, claim in self._api.watch("PersistentVolumeClaim"):
                    uid = claim["metadata"]["uid"]
                    selected = claim["metadata"].get("annotations", {}).get(SELECTED_NODE)
                    if change == "DELETED":
                        self._spawn(self._delete(uid))
                    elif not selected:
                        self._provisioning.pop(uid, None)
                    elif uid not in self._provisioning and not claim["spec"].get("volumeName"):
                        self._provisioning[uid] = self._spawn(self._provision(claim, selected))
            await asyncio.sleep(POLL_INTERVAL)

    async def _provision(self, claim: Json, selected: str) -> None:
        await self.working.wait()
        async with self._slots:
            storage_class = await self._api.get("StorageClass", claim["spec"]["storageClassName"])
            size = bytes_in(claim["spec"]["resources"]["requests"]["storage"])
            if storage_class["provisioner"] == LVM_DRIVER:
                await self._provision_lvm(claim, selected, size, storage_class["parameters"])
            elif storage_class["provisioner"] == DISK_DRIVER:
                await self._provision_disk(claim, selected, size, storage_class["parameters"])

    async def _provision_lvm(self, claim: Json, selected: str, size: int, parameters: Json) -> None:
        pool_class, replicas = parameters["poolClass"], int(parameters["replicaNumber"])
        thin = parameters.get("thin", "").lower() == "true"
        nodes = [selected]
        if replicas > 1:
            acceptable = await acceptable_nodes(self._api, claim)
            nodes += self._emptiest(acceptable - {selected}, pool_class, size)[: replicas - 1]
            if selected not in acceptable or len(nodes) < replicas:
                self.pinned.append(claim["metadata"]["name"])
                return
        pools = [self.pools.get(node, {}).get(pool_class, Pool(0)) for node in nodes]
        if claim["metadata"]["name"] in self.ignored:
            return
        if not (name := await self._take(claim, pools, size, thin)):
            return
        volume = objects.local_volume(
            name, size, nodes, pool_class=pool_class, placed=False, thin=thin
        )
        status = volume.pop("status")
        await self._api.create(volume)
        config = objects.replica_config(name, size, nodes)
        await self._api.patch("LocalVolume", name, {"spec": {"config": config}})
        self._report_late(nodes)
        await self._api.patch("LocalVolume", f"{name}/status", {"status": status})
        await self._bind(claim, name, size, LVM_DRIVER)

    async def _provision_disk(
        self, claim: Json, selected: str, size: int, parameters: Json
    ) -> None:
        disk_class, size = parameters["diskType"], max(size, int(parameters.get("minCap", 0)))
        disks = self.disks.get(selected, {}).get(disk_class, Disks([]))
        if name := await self._take(claim, [disks], size, thin=False):
            await self._api.create(objects.disk_volume(name, size, selected, disk_class))
            self._report_late([selected])
            await self._bind(claim, name, size, DISK_DRIVER)

    def _emptiest(self, nodes: Iterable[str], pool_class: str, size: int) -> list[str]:
        """The real controller, too, knows only what the nodes have reported."""
        pools = {node: self._reported.get(node, {}).get(pool_class, Pool(0)) for node in nodes}
        fitting = (node for node in sorted(pools) if pools[node].fits(size))
        return sorted(fitting, key=lambda node: -pools[node].free)

    async def _take(self, claim: Json, pools: Sequence[Pool | Disks], size: int, thin: bool) -> str:
        """Returns the new volume's name, or nothing after sending the claim back."""
        if not all(pool.fits(size, thin) for pool in pools):
            self.overfills.append(claim["metadata"]["name"])
            await self._patch_claim(claim, {"metadata": {"annotations": {SELECTED_NODE: None}}})
            return ""
        name = self._volume_of[claim["metadata"]["uid"]] = f"pvc-{claim['metadata']['uid']}"
        for pool in pools:
            pool.put(name, size, thin)
        return name

    async def _bind(self, claim: Json, name: str, size: int, driver: str) -> None:
        volume = objects.persistent_volume(name, size, claim["spec"]["storageClassName"], driver)
        reference = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        await self._api.create(objects.merged(volume, {"spec": {"claimRef": reference}}))
        bound = {"metadata": {"annotations": objects.BIND_COMPLETED}, "spec": {"volumeName": name}}
        await self._patch_claim(claim, bound)
        await self._patch_claim(claim, {"status": {"phase": "Bound"}}, "/status")

    async def _patch_claim(self, claim: Json, patch: Json, subresource: str = "") -> None:
        name, namespace = claim["metadata"]["name"], claim["metadata"]["namespace"]
        with _unless_gone():
            await self._api.patch("PersistentVolumeClaim", name + subresource, patch, namespace)

    async def _delete(self, uid: str) -> None:
        if provisioning := self._provisioning.pop(uid, None):
            await asyncio.wait([provisioning])
        if name := self._volume_of.pop(uid, None):
            for nodes in (self.pools, self.disks):
                for node, pools in nodes.items():
                    if any(pool.remove(name) for pool in pools.values()):
                        self._report_late([node])
            for kind in ("PersistentVolume", "LocalVolume", "LocalDiskVolume"):
                with _unless_gone():
                    await self._api.delete(kind, name)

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


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
