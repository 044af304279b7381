"""A stand-in for a local CSI driver that publishes its capacity, with its external-provisioner.

Each figure is measured after a create, a failure or a delete, and is written some time later, if it
has changed. A create on a full pool fails with ResourceExhausted.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extender.sandbox import objects
from extender.sandbox.api import Api, Json
from extender.sandbox.background import StandIn, request_of, selected_node, unless_gone

DRIVER = "topolvm.io"
NODE_KEY = "topology.topolvm.io/node"


def csi_driver(name: str = DRIVER, *, publishes: bool = True) -> Json:
    spec = {"storageCapacity": publishes, "attachRequired": False}
    return objects.new("CSIDriver", name, spec=spec)


def csi_class(name: str = "lvm", driver: str = DRIVER, **parameters: str) -> Json:
    return objects.storage_class(name, driver, poolClass=None, replicaNumber=None, **parameters)


def figure(name: str, storage_class: str, labels: Mapping[str, str], free: int) -> Json:
    topology = {"matchLabels": dict(labels)}
    fields = {"storageClassName": storage_class, "nodeTopology": topology, "capacity": str(free)}
    return objects.new("CSIStorageCapacity", name, **fields)


def lvm_node(name: str, free: Mapping[str, int]) -> Json:
    """OpenEBS LVM's list of a node's volume groups."""
    groups = [{"name": group, "free": str(size)} for group, size in free.items()]
    return objects.new("LVMNode", name, volumeGroups=groups)


def local_persistent_volume(
    name: str, size: int, storage_class: str, labels: Mapping[str, str], driver: str = DRIVER
) -> Json:
    expressions = [{"key": k, "operator": "In", "values": [v]} for k, v in labels.items()]
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}}
    spec = {"nodeAffinity": affinity, "persistentVolumeReclaimPolicy": "Delete"}
    volume = objects.persistent_volume(name, size, storage_class, driver, f"id-{name}")
    return objects.merged(volume, {"spec": spec})


@dataclass(eq=False)
class CsiPool:
    name: str
    total: int
    labels: Mapping[str, str]
    classes: Sequence[str]
    volumes: dict[str, int] = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def free(self) -> int:
        return self.total - sum(self.volumes.values())


class CsiDriver(StandIn):
    def __init__(self, api: Api, lateness: float = 5.0) -> None:
        super().__init__(api)
        self.lateness = lateness
        self.failed: list[str] = []
        """A claim's name for each create that failed."""
        self._pools: dict[tuple[str, str], CsiPool] = {}
        """By class and node."""
        self._busy: set[str] = set()
        self._made: dict[str, CsiPool] = {}
        self._listeners["PersistentVolumeClaim"] = self._on_claim

    async def install(self, *classes: str) -> None:
        await self._api.create(csi_driver(), *map(csi_class, classes or ["lvm"]))

    async def add_pool(
        self, nodes: Sequence[str], size: int, classes: Sequence[str] = ("lvm",)
    ) -> CsiPool:
        """Creates the nodes too. Several share the one pool."""
        await self._api.create(*(objects.node(each, labels={NODE_KEY: nodes[0]}) for each in nodes))
        return await self.publish_pool(nodes, size, classes)

    async def publish_pool(
        self, nodes: Sequence[str], size: int, classes: Sequence[str] = ("lvm",)
    ) -> CsiPool:
        """For nodes that exist, and whose NODE_KEY label names the first of them."""
        pool = CsiPool(nodes[0], size, {NODE_KEY: nodes[0]}, classes)
        for each in classes:
            self._pools |= {(each, node): pool for node in nodes}
            await self._api.create(figure(f"{each}-{pool.name}", each, pool.labels, size))
        return pool

    def _on_claim(self, change: str, claim: Json) -> None:
        uid, spec = claim["metadata"]["uid"], claim["spec"]
        pool = self._pools.get((spec.get("storageClassName"), selected_node(claim)))
        if change == "DELETED":
            self._spawn(self._delete(f"pvc-{uid}"))
        elif not pool:
            self._busy.discard(uid)
        elif uid not in self._busy and not spec.get("volumeName"):
            self._busy.add(uid)
            self._spawn(self._create(claim, pool))

    async def _create(self, claim: Json, pool: CsiPool) -> None:
        name, size = f"pvc-{claim['metadata']['uid']}", objects.rounded(request_of(claim))
        storage_class = claim["spec"]["storageClassName"]
        pool = await self._pool_of_source(claim) or pool
        if size > pool.free:
            self.failed.append(claim["metadata"]["name"])
            self._measure(pool)
            await self._send_back(claim)
            return
        pool.volumes[name], self._made[name] = size, pool
        self._measure(pool)
        volume = local_persistent_volume(name, request_of(claim), storage_class, pool.labels)
        await self._bind(claim, volume)

    async def _pool_of_source(self, claim: Json) -> CsiPool | None:
        """A copy is made beside its source, whichever node was selected."""
        if not (source := claim["spec"].get("dataSource")):
            return None
        raw = await self._api.get(source["kind"], source["name"])
        if source["kind"] == "VolumeSnapshot":
            name = raw["spec"]["source"]["persistentVolumeClaimName"]
            raw = await self._api.get("PersistentVolumeClaim", name)
        return self._made[raw["spec"]["volumeName"]]

    async def _delete(self, name: str) -> None:
        if (pool := self._made.pop(name, None)) and not await self._is_retained(name):
            del pool.volumes[name]
            self._measure(pool)
            with unless_gone():
                await self._api.delete("PersistentVolume", name)

    def _measure(self, pool: CsiPool) -> None:
        self._spawn(self._publish(pool, pool.free))

    async def _publish(self, pool: CsiPool, free: int) -> None:
        await asyncio.sleep(self.lateness)
        async with pool.turn:
            for each in pool.classes:
                patch = {"capacity": str(free)}
                await self._api.patch("CSIStorageCapacity", f"{each}-{pool.name}", patch)
