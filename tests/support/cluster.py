"""A real control plane as one test sees it."""

import asyncio
import contextlib

import aiohttp

from extender.sandbox import objects
from extender.sandbox.crds import CUSTOM_KINDS
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import Outcome, outcomes
from extender.sandbox.provisioner import Provisioner
from tests.support.waiting import eventually

WIPED = [
    *("Pod", "PersistentVolumeClaim", "PersistentVolume", "StorageClass", "Node", "Event"),
    *("StatefulSet", "PodDisruptionBudget", "VolumeAttachment", "CSIDriver", "CSIStorageCapacity"),
    *CUSTOM_KINDS,
]


class Cluster:
    def __init__(self, plane, api, storage):
        self.plane = plane
        self.api = api
        self.storage = storage
        self.extender = None
        self.scheduler = None

    async def start(self, *flags, scheduler=True, adjust=None):
        self.extender = await self.plane.start_extender(*flags)
        if scheduler:
            self.start_scheduler(adjust)

    def start_scheduler(self, adjust=None):
        self.scheduler = self.plane.start_scheduler(self.extender.url, adjust)

    async def restart_extender(self):
        """Kills it, so that it has no time to write anything down."""
        self.extender.kill()
        await self.extender.launch()

    async def stop_and_delete_pods(self):
        """With their claims, so that another scheduler can be given the same."""
        for process in filter(None, (self.extender, self.scheduler)):
            process.kill()
        self.extender = self.scheduler = None
        await asyncio.gather(self.api.delete("Pod"), self.api.delete("PersistentVolumeClaim"))

    async def create_all(self, raws):
        await asyncio.gather(*(self.api.create(raw) for raw in raws))

    async def add_nodes(self, count, gib, cpu="64"):
        names = [f"n{number}" for number in range(count)]
        await asyncio.gather(
            *(self.storage.add_node(name, objects.node(name, cpu), HDD=gib * GIB) for name in names)
        )
        return names

    async def submit(self, claims, **spec):
        """A pod for each claim, all at once. Returns their names."""
        names = [claim["metadata"]["name"] for claim in claims]
        await self.create_all(claims)
        await self.create_all(objects.pod(name, name, **spec) for name in names)
        return names

    async def bound(self, count, timeout=120):
        """Waits until at least so many pods are bound, and returns each one's node."""

        async def enough():
            nodes = {
                name: each.node for name, each in (await outcomes(self.api)).items() if each.node
            }
            return nodes if len(nodes) >= count else None

        return await eventually(enough, f"{count} pods to be bound", timeout)

    async def annotations(self):
        """Each claim's."""
        claims = await self.api.items("PersistentVolumeClaim")
        return {c["metadata"]["name"]: c["metadata"].get("annotations", {}) for c in claims}

    async def selected_nodes(self):
        """The node of each claim that has one."""
        found = await self.annotations()
        return {name: each[SELECTED_NODE] for name, each in found.items() if SELECTED_NODE in each}

    async def selected(self, count):
        """Waits until at least so many claims have a node, and returns each one's."""

        async def enough():
            nodes = await self.selected_nodes()
            return nodes if len(nodes) >= count else None

        return await eventually(enough, f"{count} claims to have a node")

    async def attempted(self, names):
        """Waits until kube-scheduler has bound or turned back each pod, and returns how."""

        async def all_attempted():
            found = await outcomes(self.api)
            done = all(found[name] != Outcome() for name in names)
            return done and {name: found[name] for name in names}

        return await eventually(all_attempted, f"an attempt to schedule {', '.join(names)}")

    async def post(self, verb, **body):
        async with aiohttp.request("POST", f"{self.extender.url}/{verb}", json=body) as response:
            return await response.json()

    async def metric(self, name):
        async with aiohttp.request("GET", f"{self.extender.probe_url}/metrics") as response:
            lines = (await response.text()).splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{"))
        )

    async def event(self, reason):
        async def posted():
            return [each for each in await self.api.items("Event") if each["reason"] == reason]

        return (await eventually(posted, f"a {reason} Event"))[0]

    async def metric_reaches(self, name, value):
        async def reached():
            return await self.metric(name) == value

        await eventually(reached, f"{name} to be {value}")


@contextlib.asynccontextmanager
async def borrowed(plane):
    """Ends the processes that the test starts, and deletes the objects that it leaves."""
    permanent = len(plane.processes)
    async with plane.api() as api:
        try:
            await api.create(
                objects.storage_class("hdd"),
                objects.storage_class("thin", thin="true"),
                objects.disk_class("raw"),
                objects.storage_class("mirrored", replicaNumber="2"),
            )
            async with Provisioner(api).running() as storage:
                yield Cluster(plane, api, storage)
        finally:
            started, plane.processes[permanent:] = plane.processes[permanent:], []
            for process in started:
                process.kill()
            await asyncio.gather(*(api.delete(kind) for kind in WIPED))
            for kind in ("Pod", "PersistentVolumeClaim"):  # Tests list them across namespaces.
                for namespace in {each["metadata"]["namespace"] for each in await api.items(kind)}:
                    await api.delete(kind, "", namespace)
    for process in started:
        if process.name.startswith("extender"):
            assert '"level": "error"' not in process.log.read_text()
