"""How long a pod that has been refused several times takes to move once it can."""

import asyncio
import time
from functools import partial

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import decided
from tests.support.waiting import eventually

REFUSALS = 4
# Past the short backoff of older versions, as a pod that has really been waiting is.
REST = 1.2


async def _refuse_repeatedly(cluster, name):
    await decided(cluster.api, [name])
    for number in range(REFUSALS - 1):
        before = _refusals(cluster, name)
        await cluster.api.patch("Pod", name, {"metadata": {"annotations": {"poke": str(number)}}})
        await eventually(lambda before=before: _refusals(cluster, name) > before)
    await asyncio.sleep(REST)


def _refusals(cluster, name):
    return cluster.extender.log.read_text().count(f'"default/{name}", "passed": 0')


async def first_seen(api, kind, name, done):
    async for _, raw in api.watch(kind, fieldSelector=f"metadata.name={name}"):
        if done(raw):
            return time.perf_counter()
    raise RuntimeError("the watch ended")


async def _time(cluster, name, change, *ends):
    await _refuse_repeatedly(cluster, name)
    watches = [
        asyncio.create_task(first_seen(cluster.api, kind, name, done)) for kind, done in ends
    ]
    await asyncio.sleep(0.1)
    start = time.perf_counter()
    await change()
    return [(end - start) * 1000 for end in await asyncio.gather(*watches)]


async def measure(cluster, rounds):
    """Milliseconds from the change to its effect, by what is timed."""
    api, storage = cluster.api, cluster.storage
    await cluster.add_nodes(10, 1)
    await cluster.start("--log-level=debug")
    bound = ("Pod", lambda pod: pod["spec"].get("nodeName"))
    selected = (
        "PersistentVolumeClaim",
        lambda claim: SELECTED_NODE in claim["metadata"].get("annotations", {}),
    )
    samples = []
    for number in range(rounds):
        new, old, pair = f"new{number}", f"old{number}", f"pair{number}"
        await cluster.submit([objects.claim(new, "10Gi")])

        async def grow():
            storage.pools["n0"]["HDD"].total += 10 * GIB
            await storage.report("n0")

        times = await _time(cluster, new, grow, selected, bound)

        size, nodes = 4 * objects.MIB, ["n1", "n2"]
        volume = await storage.add_volume(old, size, nodes, migrating=True)
        await api.create(objects.pod(old, old))
        finish = partial(api.patch, "LocalVolume", volume, {"metadata": {"annotations": None}})
        times += await _time(cluster, old, finish, bound)

        volume = await storage.add_volume(pair, size, nodes, published="n1")
        await api.create(objects.pod(pair, pair, nodeSelector={"kubernetes.io/hostname": "n2"}))
        detached = {"status": {"publishedNode": None}}
        detach = partial(api.patch, "LocalVolume", f"{volume}/status", detached)
        samples.append([*times, *await _time(cluster, pair, detach, bound)])
    names = [
        "room appears to node selected",
        "room appears to pod bound",
        "migration ends to pod bound",
        "detach to pod bound",
    ]
    return dict(zip(names, zip(*samples, strict=True), strict=True))
