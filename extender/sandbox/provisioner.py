"""A stand-in for HwameiStor's two CSI drivers, and the external-provisioner beside them.

It makes no volumes, only the objects that describe them, in the real order and with the real
faults. It counts whatever overfills a pool or shares a disk.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from extender.sandbox import controller, objects, volume_requests
from extender.sandbox.agents import Agents
from extender.sandbox.api import Api, Json
from extender.sandbox.background import request_of, selected_node, unless_gone
from extender.sandbox.objects import DISK_DRIVER, LVM_DRIVER
from extender.sandbox.pools import Disks, Pool
from extender.sandbox.volume_requests import Refused, Request

T = TypeVar("T")

CONCURRENCY = 16
RETRY_AFTER = 0.5
_DELETED_WITH_CLAIM = {"spec": {"persistentVolumeReclaimPolicy": "Delete"}}
_COPIED = ("VolumeSnapshot", "PersistentVolumeClaim")


class Provisioner(Agents):
    def __init__(self, api: Api, report_delay: float = 0.3) -> None:
        super().__init__(api, report_delay)
        self.beside_leader = False
        """If not, as in most clusters, the driver takes every pool to be empty."""
        self.pinned: list[str] = []
        """The claims that were refused, or whose volume cannot be placed. They keep their node."""
        self.overfills: list[str] = []
        """The claims that were sent to a node without room, or were given a disk in use."""
        self.ignored: set[str] = set()
        """The claims that it does not get round to, for as long as they are in here."""
        self.working = asyncio.Event()
        """Clear it to stall provisioning."""
        self.working.set()
        self._listeners |= {"PersistentVolumeClaim": self._on_claim, "Pod": self._on_pod}
        self._provisioning: dict[str, asyncio.Task[None]] = {}
        self._deleted: set[str] = set()
        self._volume_of: dict[str, str] = {}
        self._pods_of: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
        """By namespace and claim: each pod's claims."""
        self._groups: dict[tuple[str, str], Json] = {}
        """By namespace and listed claim."""
        self._slots = asyncio.Semaphore(CONCURRENCY)

    async def add_volume(self, claim: str, size: int, nodes: Sequence[str], **options: Any) -> str:
        """A Bound claim with its volume, which takes `objects.local_volume`'s options."""
        name = f"volume-{claim}"
        await self._occupy(name, size, nodes, options.get("pool_class", "HDD"))
        if group := options.get("group"):
            await self._add_group(objects.volume_group(group, [claim], nodes))
        created = await self._api.create(
            objects.local_volume(name, size, nodes, **options),
            *(objects.replica(name, node) for node in nodes),
            objects.merged(objects.persistent_volume(name, size), _DELETED_WITH_CLAIM),
            objects.bound_claim(claim, size, name, "mirrored" if nodes[1:] else "hdd"),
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
            objects.snapshot(name, claim, size, ready=ready),
        )

    async def remove_snapshot(self, content: str) -> None:
        self._vacate(content)
        with unless_gone():
            await self._api.delete("LocalVolumeSnapshot", content)

    def _on_pod(self, change: str, pod: Json) -> None:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        for claim in (claims := volume_requests.claims_of(pod)):
            if change == "DELETED":
                self._pods_of[namespace, claim].pop(name, None)
            else:
                self._pods_of[namespace, claim][name] = claims

    def _on_claim(self, change: str, claim: Json) -> None:
        uid, source = claim["metadata"]["uid"], claim["spec"].get("dataSourceRef")
        if change == "DELETED":
            self._spawn(self._delete(claim))
        elif not selected_node(claim):
            self._provisioning.pop(uid, None)
        elif source and source["kind"] not in _COPIED:
            return  # It is left to a populator.
        elif uid not in self._provisioning and not claim["spec"].get("volumeName"):
            self._provisioning[uid] = self._spawn(self._provision(claim))

    async def _provision(self, claim: Json) -> None:
        with contextlib.suppress(Refused):
            storage_class = await self._persist(claim, partial(self._class_of, claim))
            if storage_class["provisioner"] == LVM_DRIVER:
                await self._provision_lvm(Request.of(claim, storage_class))
            elif storage_class["provisioner"] == DISK_DRIVER:
                await self._provision_disk(claim, storage_class["parameters"])

    async def _persist(self, claim: Json, step: Callable[[], Awaitable[T]]) -> T:
        """Repeats the step until it works. Raises Refused once the claim has lost its node."""
        uid, name = claim["metadata"]["uid"], claim["metadata"]["name"]
        while self._provisioning.get(uid) is asyncio.current_task() and uid not in self._deleted:
            await self.working.wait()
            try:
                if name not in self.ignored:
                    async with self._slots:
                        return await step()
            except Refused:
                self.pinned += [] if name in self.pinned else [name]
            await asyncio.sleep(RETRY_AFTER)
        raise Refused("nobody asks for it any more")

    async def _class_of(self, claim: Json) -> Json:
        node = selected_node(claim)
        if node not in self.pools and node not in self.disks:
            await volume_requests.fetch(self._api, "Node", node)
        name = claim["spec"].get("storageClassName", "")
        return await volume_requests.fetch(self._api, "StorageClass", name)

    async def _provision_lvm(self, own: Request) -> None:
        claim, name, size = own.claim, own.name, own.size
        group = await self._persist(claim, partial(self._group_for, own))
        accessible = list(group["spec"]["accessibility"]["nodes"])
        volume = objects.local_volume(
            name, size, accessible, pool_class=own.pool_class, thin=own.thin
        )
        status, metadata = volume.pop("status"), claim["metadata"]
        spec = {"config": None, "replicaNumber": own.replicas}
        spec |= {"pvcName": metadata["name"], "pvcNamespace": metadata["namespace"]}
        spec |= {"volumegroup": group["metadata"]["name"]}
        await self._api.create(objects.merged(volume, {"spec": spec}))

        async def place() -> list[str]:
            try:
                return await controller.replica_nodes(self._api, self._reported, own, accessible)
            except Refused:
                creating = {"status": {"state": "Creating", "rawblock": False}}
                await self._api.patch("LocalVolume", f"{name}/status", creating)
                raise

        # If the claim goes meanwhile, nothing deletes the volume.
        nodes = await self._persist(claim, place)
        pools = [self.pools.get(node, {}).get(own.pool_class, Pool(0)) for node in nodes]
        if not all(pool.fits(size, own.thin) for pool in pools):
            self.overfills.append(metadata["name"])
            await self._remove(claim, name)
            await self._send_back(claim)
            return
        self._volume_of[metadata["uid"]] = name
        for pool in pools:
            pool.put(name, size, own.thin)
        placed = {"config": objects.replica_config(name, size, nodes)}
        await self._api.patch("LocalVolume", name, {"spec": placed})
        self._report_late(nodes)
        await self._api.patch("LocalVolume", f"{name}/status", {"status": status})
        await self._bind(claim, self._persistent_volume(claim, size, LVM_DRIVER))

    async def _group_for(self, own: Request) -> Json:
        namespace, name = own.claim["metadata"]["namespace"], own.claim["metadata"]["name"]
        pods = self._pods_of[namespace, name]
        of_pod = await volume_requests.of_the_pod(
            self._api, own, pods[min(pods)] if pods else [name]
        )
        nodes = await volume_requests.source_nodes(self._api, own)
        for each in of_pod:
            if group := self._groups.get((namespace, each.claim["metadata"]["name"])):
                if selected_node(own.claim) not in group["spec"]["accessibility"]["nodes"]:
                    raise Refused("the selected node is not in the group")
                return group
        if not nodes:
            reports: controller.Reports = self._reported
            selected = selected_node(own.claim)
            if own.replicas == 1 and selected in reports:  # Spares a large cluster the sorting.
                reports = {selected: reports[selected]}
            reports = reports if self.beside_leader else controller.as_empty(reports)
            nodes = await controller.group_nodes(self._api, reports, own, of_pod)
        # The controller can rewrite a new group's nodes in alphabetical order.
        group = objects.volume_group(f"group-{own.name}", [name], sorted(nodes))
        return await self._add_group(objects.merged(group, {"spec": {"namespace": namespace}}))

    async def _add_group(self, group: Json) -> Json:
        """Until the write is done, the pod's other claims make groups of their own."""
        await self._api.create(group)
        self._groups[group["spec"]["namespace"], group["spec"]["volumes"][0]["pvc"]] = group
        return group

    async def _provision_disk(self, claim: Json, parameters: Json) -> None:
        node, disk_class = selected_node(claim), parameters["diskType"]
        least = parameters.get("minCap", "")
        size = max(request_of(claim), int(least) if least.isdigit() else 0)

        async def pick() -> int:
            """It reserves nothing, so until the node reports, the next claim gets the same disk."""
            reported = self._reported_disks.get(node, {}).get(disk_class, Disks([]))
            if (at := reported.smallest_for(size)) is None:
                raise Refused("there is no suitable disk")
            return at

        at = await self._persist(claim, pick)
        disks, uid = self.disks[node][disk_class], claim["metadata"]["uid"]
        if at in disks.taken.values():
            self.overfills.append(claim["metadata"]["name"])
        name = self._volume_of[uid] = f"pvc-{uid}"
        disks.taken[name] = at
        await self._api.create(objects.disk_volume(name, size, node, disk_class))
        self._report_late([node])
        await self._bind(claim, self._persistent_volume(claim, size, DISK_DRIVER))

    def _persistent_volume(self, claim: Json, size: int, driver: str) -> Json:
        name = self._volume_of[claim["metadata"]["uid"]]
        volume = objects.persistent_volume(name, size, claim["spec"]["storageClassName"], driver)
        return objects.merged(volume, _DELETED_WITH_CLAIM)

    async def _delete(self, claim: Json) -> None:
        uid = claim["metadata"]["uid"]
        self._deleted.add(uid)
        if provisioning := self._provisioning.get(uid):
            await asyncio.wait([provisioning])
        if (name := self._volume_of.pop(uid, None)) and not await self._is_retained(name):
            await self._remove(claim, name)

    async def _remove(self, claim: Json, name: str) -> None:
        self._vacate(name)
        deleting = dict.fromkeys(("PersistentVolume", "LocalVolume", "LocalDiskVolume"), name)
        key = claim["metadata"]["namespace"], claim["metadata"]["name"]
        if group := self._groups.pop(key, None):
            deleting["LocalVolumeGroup"] = group["metadata"]["name"]
        for kind, each in deleting.items():
            with unless_gone():
                await self._api.delete(kind, each)
