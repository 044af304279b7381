"""Stand-ins for HwameiStor's migration controller and its evictor, with the real ones' faults.

Both know nothing of CPU or reservations. An abort undoes nothing, and a replica is Ready before any
file is copied, so `lost` counts the volumes whose last complete replica was pruned.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from extender.sandbox import objects, volume_requests
from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.background import StandIn, unless_gone
from extender.sandbox.candidates import acceptable_nodes
from extender.sandbox.kubelets import is_ready
from extender.sandbox.objects import MIGRATE_STATE
from extender.sandbox.pools import Pool
from extender.sandbox.provisioner import Provisioner
from extender.sandbox.volume_requests import Refused

T = TypeVar("T")

KIND = "LocalVolumeMigrate"
EVICTION = "hwameistor.io/eviction"
RETRY_AFTER = 0.2


class _Aborted(Exception):
    pass


def replica_nodes(volume: Json) -> list[str]:
    return [each["hostname"] for each in volume["spec"].get("config", {}).get("replicas", [])]


def migration(name: str, volume: str, source: str, *targets: str) -> Json:
    spec = {"volumeName": volume, "sourceNode": source, "targetNodesSuggested": list(targets)}
    return objects.new(KIND, name, spec=spec | {"migrateAllVols": True})


class Migrator(StandIn):
    def __init__(self, api: Api, storage: Provisioner) -> None:
        super().__init__(api)
        self.copying = True
        """Clear it to hold each migration in SyncReplica."""
        self.copy: Callable[[str, str, str], Awaitable[object]] | None = None
        """Copies real files, given the volume, the source and the target."""
        self.seen: list[Json] = []
        """Each migration as it was created."""
        self.lost: list[str] = []
        self._storage = storage
        self._partial: set[tuple[str, str]] = set()
        """Volume and node."""
        self._working: set[str] = set()
        self._active = ""
        self._listeners[KIND] = self._on_migration

    def _on_migration(self, change: str, raw: Json) -> None:
        name = raw["metadata"]["name"]
        if change == "ADDED" and name not in self._working:
            self._working.add(name)
            self.seen.append(raw)
            self._spawn(self._migrate(raw))

    async def _migrate(self, raw: Json) -> None:
        name, named = raw["metadata"]["name"], raw["spec"]["volumeName"]
        source = raw["spec"]["sourceNode"]
        await self._annotate(named, "migrateStarted")  # Before any check.
        try:
            volumes, target = await self._retry(raw, lambda: self._submit(raw))
            await self._status(
                raw, state="Submitted", targetNode=target, volumes=volumes, message=""
            )
            await self._set_group(named, add=target)
            await self._status(raw, state="AddReplica")
            added = [each for each in volumes if await self._add_replica(each, target)]
            await self._status(raw, state="SyncReplica")
            await self._retry(raw, lambda: self._sync(added, source, target))
            await self._status(raw, state="PruneReplica")
            await self._retry(raw, lambda: self._prune(volumes, source))
            await self._set_group(named, drop=source)
            await self._annotate(named, "migrateCompleted")
            await self._status(raw, state="Completed")
        except _Aborted:
            await self._status(raw, state="Aborted")
        self._active = "" if self._active == name else self._active
        self._working.discard(name)
        with unless_gone():
            await self._api.delete(KIND, name)

    async def _retry(self, raw: Json, step: Callable[[], Awaitable[T]]) -> T:
        """There is no failed state, and no time limit."""
        while True:
            try:
                current = await self._api.get(KIND, raw["metadata"]["name"])
            except Rejected:  # One that is deleted without an abort is made again.
                spec, name = raw["spec"], raw["metadata"]["name"]
                current = await self._api.create(objects.new(KIND, name, spec=spec))
            if current["spec"].get("abort"):
                raise _Aborted
            try:
                return await step()
            except Refused as refused:
                await self._status(raw, message=str(refused))
            await asyncio.sleep(RETRY_AFTER)

    async def _submit(self, raw: Json) -> tuple[list[str], str]:
        spec = raw["spec"]
        volume = await volume_requests.fetch(self._api, "LocalVolume", spec["volumeName"])
        name, group = spec["volumeName"], volume["spec"].get("volumegroup")
        if volume["status"].get("publishedNode") == spec["sourceNode"]:
            raise Refused("the volume is still in use")  # The rest of its group goes unchecked.
        if volume["status"].get("rawblock") and not volume["spec"]["convertible"]:
            raise Refused("a raw block volume cannot be migrated")
        for replica in await self._api.items("LocalVolumeReplica"):
            if replica["spec"]["volumeName"] == name and replica["status"]["state"] != "Ready":
                raise Refused("a replica is not ready")
        every = {each["metadata"]["name"]: each for each in await self._api.items("LocalVolume")}
        mates = [n for n, v in every.items() if n == name or (group and _group(v) == group)]
        claims = await self._api.items("PersistentVolumeClaim")
        of_pod = {*mates, *await self._volumes_of_its_pods(name, claims)} & every.keys()
        nodes = [
            node
            for node in spec["targetNodesSuggested"] or self._storage.pools
            if node not in replica_nodes(volume)
            and self._has_room(node, [*map(every.__getitem__, of_pod)])
        ]
        claim = next((each for each in claims if each["spec"].get("volumeName") == name), None)
        forbid = raw["metadata"].get("annotations", {}).get("hwameistor.io/replica-affinity")
        if claim and forbid != "forbid":
            acceptable = await acceptable_nodes(self._api, claim)
            nodes = [node for node in nodes if node in acceptable]
        if not nodes:
            raise Refused("invalid target node")
        if self._active:
            raise Refused("too many migrations are running")
        self._active = raw["metadata"]["name"]
        emptiest = max(sorted(nodes), key=lambda node: self._pool(node, volume).free)
        return mates if spec.get("migrateAllVols", True) else [name], emptiest

    async def _volumes_of_its_pods(self, name: str, claims: list[Json]) -> set[str]:
        bound = {
            (each["metadata"]["namespace"], each["metadata"]["name"]): each["spec"].get(
                "volumeName"
            )
            for each in claims
        }
        found: set[str] = set()
        for pod in await self._api.items("Pod"):
            keys = ((pod["metadata"]["namespace"], c) for c in volume_requests.claims_of(pod))
            volumes = {bound.get(key) or "" for key in keys}
            found |= volumes if name in volumes else set()
        return found

    def _pool(self, node: str, volume: Json) -> Pool:
        pool_class = volume["spec"]["poolName"].removeprefix("LocalStorage_Pool")
        return self._storage.pools.get(node, {}).get(pool_class, Pool(0))

    def _has_room(self, node: str, volumes: list[Json]) -> bool:
        """For all of them, even those that are there already."""

        def total(like: Json) -> int:
            same = (v for v in volumes if self._pool(node, v) is self._pool(node, like))
            return sum(each["spec"]["requiredCapacityBytes"] for each in same) or 1

        return all(
            self._pool(node, v).fits(total(v), v["spec"].get("thin", False)) for v in volumes
        )

    async def _add_replica(self, name: str, target: str) -> bool:
        """The replica that an abort has left is taken for the new one, and for complete."""
        volume = await self._api.get("LocalVolume", name)
        spec, pool = volume["spec"], self._pool(target, volume)
        if replica_nodes(volume)[1:] and not spec["convertible"]:
            return False
        size, thin = spec["requiredCapacityBytes"], spec.get("thin", False)
        if not pool.fits(size, thin):  # Room is not checked again.
            self._storage.overfills.append(name)
        pool.put(name, size, thin)
        self._partial.add((name, target))
        added = {"id": 9, "hostname": target, "ip": "127.0.0.1", "primary": False}
        await self._set_replicas(name, [*spec["config"]["replicas"], added])
        await self._api.create(objects.replica(name, target))
        await self._storage.report(target)
        return True

    async def _sync(self, volumes: list[str], source: str, target: str) -> None:
        nodes = [await volume_requests.fetch(self._api, "Node", each) for each in (source, target)]
        if not self.copying or not all(map(is_ready, nodes)):
            raise Refused("waiting for the copy Job")
        for name in volumes:
            if self.copy:
                await self.copy(name, source, target)
            volume = await self._api.get("LocalVolume", name)
            written_meanwhile = volume["status"].get("publishedNode") == source
            if volume["spec"]["convertible"] or not written_meanwhile:
                self._partial.discard((name, target))

    async def _prune(self, volumes: list[str], source: str) -> None:
        for snapshot in await self._api.items("LocalVolumeSnapshot"):
            if snapshot["spec"]["sourceVolume"] in volumes and not snapshot["spec"].get("thin"):
                raise Refused("the replica has snapshots")
        for name in volumes:
            volume = await self._api.get("LocalVolume", name)
            kept = [r for r in volume["spec"]["config"]["replicas"] if r["hostname"] != source]
            if all((name, each["hostname"]) in self._partial for each in kept):
                self.lost.append(name)
            await self._set_replicas(name, kept)
            with unless_gone():
                await self._api.delete("LocalVolumeReplica", f"{name}-{source}")
            self._pool(source, volume).remove(name)
        await self._storage.report(source)

    async def _set_replicas(self, name: str, replicas: list[Json]) -> None:
        nodes = {"nodes": [each["hostname"] for each in replicas]}
        spec = {"replicaNumber": len(replicas), "config": {"replicas": replicas}}
        await self._api.patch("LocalVolume", name, {"spec": spec | {"accessibility": nodes}})

    async def _set_group(self, volume: str, add: str = "", drop: str = "") -> None:
        if name := _group(await self._api.get("LocalVolume", volume)):
            nodes = (await self._api.get("LocalVolumeGroup", name))["spec"]["accessibility"][
                "nodes"
            ]
            nodes = [each for each in dict.fromkeys([*nodes, add]) if each not in ("", drop)]
            await self._api.patch(
                "LocalVolumeGroup", name, {"spec": {"accessibility": {"nodes": nodes}}}
            )

    async def _annotate(self, volume: str, state: str) -> None:
        with unless_gone():
            patch = {"metadata": {"annotations": {MIGRATE_STATE: state}}}
            await self._api.patch("LocalVolume", volume, patch)

    async def _status(self, raw: Json, **status: object) -> None:
        with unless_gone():
            await self._api.patch(KIND, f"{raw['metadata']['name']}/status", {"status": status})


def _group(volume: Json) -> str:
    return str(volume["spec"].get("volumegroup", ""))


class Evictor(StandIn):
    """It stops no pod and suggests no target, and an uncordon does not stop it."""

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._begun: set[str] = set()
        self._listeners |= {"Node": self._on_node, "Pod": self._on_pod}

    def _on_node(self, _change: str, node: Json) -> None:
        name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
        cordoned = node["spec"].get("unschedulable") and labels.get(EVICTION) != "disable"
        if cordoned and name not in self._begun:
            self._begun.add(name)
            self._spawn(self._empty(name, None))

    def _on_pod(self, _change: str, pod: Json) -> None:
        """The node's label does not stop this."""
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        asked = metadata.get("labels", {}).get(EVICTION) == "start"
        evicted = pod.get("status", {}).get("reason") == "Evicted"
        if node and (asked or evicted) and metadata["uid"] not in self._begun:
            self._begun.add(metadata["uid"])
            self._spawn(self._empty(node, pod))

    async def _empty(self, node: str, pod: Json | None) -> None:
        only = None
        if pod:
            namespace, names = pod["metadata"]["namespace"], volume_requests.claims_of(pod)
            claims = [await self._api.get("PersistentVolumeClaim", n, namespace) for n in names]
            only = {each["spec"].get("volumeName") for each in claims}
        while True:
            running = {each["metadata"]["name"] for each in await self._api.items(KIND)}
            volumes = await self._api.items("LocalVolume")
            left = [v["metadata"]["name"] for v in volumes if node in replica_nodes(v)]
            if not (left := [name for name in left if only is None or name in only]):
                return
            if not any(f"evictor-{name}" in running for name in left):
                await self._api.create(migration(f"evictor-{left[0]}", left[0], node))
            await asyncio.sleep(RETRY_AFTER)
